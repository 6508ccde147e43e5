//! Files of every released format version, in `tests/stored`. They are never written again: a new version gets a new folder.

use temper::physics::{Columns, Model};

use super::*;

fn desk() -> (TestDir, Value) {
    let desk = TestDir::empty();
    desk.copy(&repo_path("tests/stored/1"), ".");
    desk.copy_model("llama", "model");
    desk.copy_model("granitemoe", "sparse");
    let expected = desk.json("expected.json");
    (desk, expected)
}

fn last_step(desk: &TestDir, run: &str) -> Value {
    json_lines(&desk.text(&format!("{run}/metrics.jsonl"))).into_iter().rfind(|line| line["split"].is_null()).unwrap()
}

#[test]
fn adapters_of_version_1_give_their_log_probabilities() {
    let (desk, expected) = desk();
    for (name, model) in [("run", "model"), ("lora", "model"), ("esft", "sparse")] {
        let (found, expected) = (desk.logprobs(&format!("--model {model} --adapter {name}")), numbers(&expected[name]));
        assert!(
            max_abs_diff(&found, &expected) < 1e-4
                && max_abs_diff(&desk.logprobs(&format!("--model {model}")), &expected) > 1e-2,
            "{name}"
        );
    }
}

#[test]
fn value_heads_of_version_1_steer_from_a_run_and_from_an_export() {
    let (desk, expected) = desk();
    for name in ["ilql", "steered"] {
        let reply = |beta: u32| {
            let flags = "--model model --precision f32 --min-new-tokens 6 --max-new-tokens 6 --temperature 0 --json";
            desk.ok(&format!("generate {flags} --adapter {name} --beta {beta} row")).json()["token_ids"].take()
        };
        assert!(reply(10) == expected["steered"] && reply(0) != expected["steered"], "{name}");
    }
}

#[test]
fn expert_scores_of_version_1_give_their_selection() {
    let (desk, _) = desk();
    desk.ok("routing select esft --threshold 0.01 --out again");
    assert_eq!(desk.json("again/expert_cfg.json"), desk.json("esft/expert_cfg.json"));
}

#[test]
fn checkpoints_of_ilql_and_of_a_search_of_version_1_resume() {
    let (desk, expected) = desk();
    desk.ok("train ilql/config.toml --resume --set train.steps=14");
    assert!((number(&last_step(&desk, "ilql")["loss"]) - number(&expected["ilql_loss"])).abs() < 1e-4);
    desk.ok("train search/config.toml --resume --set train.steps=3");
    assert!((number(&last_step(&desk, "search")["fitness"]["mean"]) - number(&expected["fitness"])).abs() < 1e-4);
}

#[test]
fn a_checkpoint_of_version_1_resumes() {
    let (desk, expected) = desk();
    assert_eq!(desk.ok("inspect run --json").json()["summary"]["steps"], 4);
    desk.ok("train run/config.toml --resume --set train.steps=6");
    let losses = Vec::from_iter(
        json_lines(&desk.text("run/metrics.jsonl"))
            .iter()
            .filter(|line| line["split"].is_null())
            .map(|line| number(&line["loss"])),
    );
    assert!(max_abs_diff(&losses, &numbers(&expected["losses"])) < 1e-4);
}

#[test]
fn defaults_in_a_runs_config_of_version_1_follow_their_keys() {
    let (desk, _) = desk();
    desk.ok("train run/config.toml --set adapter.kind=lora --out again");
    let config: Value = toml::from_str(&desk.text("again/config.toml")).unwrap();
    // The rate was not the default, and so was the user's.
    assert!(config["adapter"]["targets"] == "both" && config["train"]["learning_rate"] == 0.1, "{config}");
}

#[test]
fn a_checkpoint_of_the_other_kind_of_run_is_named_for_what_it_is() {
    let (desk, _) = desk();
    desk.run("train run/config.toml --resume --out column").assert_refused(&["column physics", "temper physics train"]);
    desk.run("physics train column/config.toml --resume --out run")
        .assert_refused(&["a language model", "temper train"]);
}

#[test]
fn column_physics_of_version_1_gives_its_tendencies_and_resumes() {
    let (desk, expected) = desk();
    let (s, q) = (&[300.0, 306.0, 315.0, 327.0, 342.0], &[0.015, 0.01, 0.005, 0.0015, 5e-5]);
    let columns = Columns::new(s, q, &[20.0], &[100.0], &[500.0]);
    let found = Model::load(desk.path("physics.safetensors")).unwrap().tendencies(columns, 900.0).unwrap();
    assert!(
        max_abs_diff(&found.s, &numbers(&expected["heating"])) < 1e-9
            && found.s.iter().any(|heating| heating.abs() > 1e-6)
    );
    desk.ok("physics train column/config.toml --resume --set train.steps=6");
    assert!((number(&last_step(&desk, "column")["loss"]) - number(&expected["column_loss"])).abs() < 1e-4);
}
