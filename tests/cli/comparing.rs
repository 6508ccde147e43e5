//! `compare` and `sweep`.

use super::classification::with_topics;
use super::*;

#[test]
fn runs_are_compared_on_their_shared_rows_with_the_settings_that_differ() {
    let dir = with_topics();
    dir.ok("train task.toml --out runs/a --set train.steps=2");
    dir.ok("train head.toml --out runs/b");
    let comparison = dir.ok("compare runs --json").json();
    assert_eq!(comparison["n"], 30);
    let [first, second] = [&comparison["runs"][0], &comparison["runs"][1]];
    assert_eq!(first["score"], dir.json("runs/a/summary.json")["tuned"]["score"]);
    let against = dir.ok("eval head.toml --adapter runs/b --against runs/a --json").json();
    assert_eq!(second["difference"], against["difference"]);
    assert_eq!([&first["settings"]["train.steps"], &second["settings"]["train.steps"]], [2, 1]);
    assert!(second["settings"].get("model.source").is_none());
    assert!(dir.ok("compare runs/a runs/b").stdout.contains("train.steps"));

    dir.write_rows("test.jsonl", dir.read_rows("test.jsonl").into_iter().skip(10));
    dir.ok("train head.toml --out runs/c");
    let output = dir.ok("compare runs/b runs/c --json");
    output.assert_warns("10 of its 30 rows");
    assert_eq!(output.json()["n"], 20);
    dir.run("compare runs/a").assert_refused(&["at least two"]);
    dir.run("compare runs/a model").assert_refused(&["model", "no finished run"]);
}

#[test]
fn a_sweep_picks_on_validation_rows_and_goes_on_where_it_stopped() {
    let dir = TestDir::new();
    // The test rows reward the opposite of what is learned, and must not sway the choice.
    dir.write_rows("test.jsonl", (200..210).map(|index| json!({ "text": format!("row {index}"), "label": "maybe" })));
    let sweep =
        "sweep task.toml --set method.kind=supervised --set train.metric=loss --out sweep --json --grid seed=0,1";
    dir.ok(&format!("{sweep} --grid train.learning_rate=0.0001"));
    let finished = dir.read("sweep/seed=0+train.learning_rate=0.0001/summary.json");
    fs::remove_file(dir.path("sweep/seed=1+train.learning_rate=0.0001/summary.json")).unwrap();

    let result = dir.ok(&format!("{sweep} --grid train.learning_rate=0.0001,0.1")).json();
    assert_eq!(dir.read("sweep/seed=0+train.learning_rate=0.0001/summary.json"), finished);
    let best = &result["candidates"][0];
    assert_eq!(best["settings"], json!({ "train.learning_rate": "0.1" }));
    let scores = numbers(&json!(column(best["runs"].as_array().unwrap(), "validation")));
    assert_eq!(number(&best["validation"]), (scores[0] + scores[1]) / 2.0);
    assert!(result["best"].as_str().unwrap().ends_with("train.learning_rate=0.1"));
    assert_eq!(dir.ok("compare sweep --json").json()["runs"].as_array().unwrap().len(), 4);
}

#[test]
fn a_mistake_in_the_grid_is_refused_before_any_training() {
    let dir = TestDir::new();
    for (grid, cause) in [
        ("train.learning_rat=0.1,0.2", "learning_rate"),
        ("train.steps=2,many", "train.steps"),
        ("train.steps=2,2", "twice"),
        ("adapter.rank=2,4", "no effect"),
        ("train.metric=loss,accuracy", "different"),
    ] {
        dir.run(&format!("sweep task.toml --out sweep --grid {grid}")).assert_refused(&[cause]);
        assert!(!dir.path("sweep").exists());
    }
}
