//! Files of every released format version, in `tests/stored`. They are never written again: a new version gets a new
//! folder.

use temper::physics::{Columns, Model};

use super::*;

/// Returns a directory with the files of version 1, their models, and `expected.json`: what that version computed.
fn test_dir() -> TestDir {
    let dir = TestDir::empty();
    dir.copy(&repo_path("tests/stored/1"), ".");
    dir.copy_model("llama", "model");
    dir.copy_model("granitemoe", "sparse");
    dir
}

fn last_step(dir: &TestDir, run: &str) -> Value {
    dir.step_metrics(run).pop().unwrap()
}

#[test]
fn adapters_of_version_1_give_their_log_probabilities() {
    let dir = test_dir();
    let expected = dir.json("expected.json");
    for (name, model) in [("run", "model"), ("lora", "model"), ("esft", "sparse")] {
        let found = dir.logprobs(&format!("--model {model} --adapter {name}"));
        let expected = numbers(&expected[name]);
        assert!(max_abs_diff(&found, &expected) < 1e-4, "{name}");
        assert!(max_abs_diff(&dir.logprobs(&format!("--model {model}")), &expected) > 1e-2, "{name}");
    }
}

#[test]
fn value_heads_of_version_1_steer_from_a_run_and_from_an_export() {
    let dir = test_dir();
    let expected = dir.json("expected.json");
    for name in ["ilql", "steered"] {
        let reply = |beta: u32| {
            let flags = "--model model --precision f32 --min-new-tokens 6 --max-new-tokens 6 --temperature 0 --json";
            dir.ok(&format!("generate {flags} --adapter {name} --beta {beta} row")).json()["token_ids"].take()
        };
        assert!(reply(10) == expected["steered"], "{name}");
        assert!(reply(0) != expected["steered"], "{name}");
    }
}

#[test]
fn expert_scores_of_version_1_give_their_selection() {
    let dir = test_dir();
    dir.ok("routing select esft --threshold 0.01 --out again");
    assert_eq!(dir.json("again/expert_cfg.json"), dir.json("esft/expert_cfg.json"));
}

#[test]
fn checkpoints_of_ilql_and_of_a_search_of_version_1_resume() {
    let dir = test_dir();
    let expected = dir.json("expected.json");
    dir.ok("train ilql/config.toml --resume --set train.steps=14");
    assert!((number(&last_step(&dir, "ilql")["loss"]) - number(&expected["ilql_loss"])).abs() < 1e-4);
    dir.ok("train search/config.toml --resume --set train.steps=3");
    assert!((number(&last_step(&dir, "search")["fitness"]["mean"]) - number(&expected["fitness"])).abs() < 1e-4);
}

#[test]
fn a_checkpoint_of_version_1_resumes() {
    let dir = test_dir();
    let expected = dir.json("expected.json");
    assert_eq!(dir.ok("inspect run --json").json()["summary"]["steps"], 4);
    dir.ok("train run/config.toml --resume --set train.steps=6");
    let losses = dir.logged("run", "loss");
    assert!(max_abs_diff(&losses, &numbers(&expected["losses"])) < 1e-4);
}

#[test]
fn defaults_in_a_runs_config_of_version_1_follow_their_keys() {
    let dir = test_dir();
    dir.ok("train run/config.toml --set adapter.kind=lora --out again");
    let config: Value = toml::from_str(&dir.text("again/config.toml")).unwrap();
    // The rate was not the default, and so was the user's.
    assert_eq!(config["adapter"]["targets"], "both", "{config}");
    assert_eq!(config["train"]["learning_rate"], 0.1, "{config}");
}

#[test]
fn a_checkpoint_of_the_other_kind_of_run_is_named_for_what_it_is() {
    let dir = test_dir();
    dir.run("train run/config.toml --resume --out column").assert_refused(&["column physics", "temper physics train"]);
    dir.run("physics train column/config.toml --resume --out run")
        .assert_refused(&["a language model", "temper train"]);
}

#[test]
fn column_physics_of_version_1_gives_its_tendencies_and_resumes() {
    let dir = test_dir();
    let expected = dir.json("expected.json");
    let s = &[300.0, 306.0, 315.0, 327.0, 342.0];
    let q = &[0.015, 0.01, 0.005, 0.0015, 5e-5];
    let columns = Columns::new(s, q, &[20.0], &[100.0], &[500.0]);
    let found = Model::load(dir.path("physics.safetensors")).unwrap().tendencies(columns, 900.0).unwrap();
    assert!(max_abs_diff(&found.s, &numbers(&expected["heating"])) < 1e-9);
    assert!(found.s.iter().any(|heating| heating.abs() > 1e-6));
    dir.ok("physics train column/config.toml --resume --set train.steps=6");
    assert!((number(&last_step(&dir, "column")["loss"]) - number(&expected["column_loss"])).abs() < 1e-4);
}
