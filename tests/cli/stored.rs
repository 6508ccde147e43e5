//! Files of every released format version, in `tests/stored`. They are never written again: a new version gets a new folder.

use temper::physics::{Columns, Model};

use super::*;

fn desk() -> (Desk, Value) {
    let desk = Desk::empty();
    desk.copy(&project("tests/stored/1"), ".");
    desk.copy_model("llama", "model");
    let expected = desk.json("expected.json");
    (desk, expected)
}

#[test]
fn adapters_of_version_1_give_their_log_probabilities() {
    let (desk, expected) = desk();
    for name in ["run", "lora"] {
        let (found, expected) = (desk.logprobs(&format!("--model model --adapter {name}")), numbers(&expected[name]));
        assert!(
            largest_gap(&found, &expected) < 1e-4 && largest_gap(&desk.logprobs("--model model"), &expected) > 1e-2,
            "{name}"
        );
    }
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
    assert!(largest_gap(&losses, &numbers(&expected["losses"])) < 1e-4);
}

#[test]
fn column_physics_of_version_1_gives_its_tendencies_and_resumes() {
    let (desk, expected) = desk();
    let (s, q) = (&[300.0, 306.0, 315.0, 327.0, 342.0], &[0.015, 0.01, 0.005, 0.0015, 5e-5]);
    let columns = Columns::new(s, q, &[20.0], &[100.0], &[500.0]);
    let found = Model::load(desk.path("physics.safetensors")).unwrap().tendencies(columns, 900.0).unwrap();
    assert!(
        largest_gap(&found.s, &numbers(&expected["heating"])) < 1e-9
            && found.s.iter().any(|heating| heating.abs() > 1e-6)
    );
    desk.ok("physics train column/config.toml --resume --set train.steps=6");
    let lines = json_lines(&desk.text("column/metrics.jsonl"));
    assert!((number(&lines[lines.len() - 2]["loss"]) - number(&expected["column_loss"])).abs() < 1e-4);
}
