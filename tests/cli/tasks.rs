//! How rows become splits, and how replies are graded.

use super::*;

/// Grades replies without a model, under the `[task]` keys in `task`. Each case is `(reply, target, is_right)`.
#[track_caller]
pub fn assert_grades(task: &str, cases: &[(&str, &str, bool)]) {
    let dir = TestDir::empty();
    dir.write("task.toml", format!("[task]\ntest = 'test.jsonl'\n{task}"));
    dir.write_rows("test.jsonl", cases.iter().map(|(_, target, _)| json!({ "question": "?", "answer": target })));
    dir.write_rows("replies.jsonl", cases.iter().map(|(reply, ..)| json!({ "text": reply })));
    dir.ok("eval task.toml --predictions replies.jsonl --outputs graded.jsonl");
    let graded = dir.read_rows("graded.jsonl");
    assert_eq!(graded.len(), cases.len());
    for (&(reply, target, is_right), row) in cases.iter().zip(graded) {
        assert_eq!(row["score"], f64::from(is_right), "{reply:?} for {target:?}");
    }
}

#[test]
fn exact_compares_the_reply_or_what_the_pattern_finds() {
    assert_grades(
        "kind = 'exact'",
        &[(" Paris\n", "Paris", true), ("paris", "Paris", false), ("Paris.", "Paris", false)],
    );
    assert_grades("kind = 'exact'\nignore_case = true", &[("paris", "Paris", true)]);
    assert_grades(
        "kind = 'exact'\npattern = '(?i)positive|negative'",
        &[
            ("Positive, not negative", "positive", true),
            ("negative or positive", "positive", false),
            ("", "positive", false),
        ],
    );
    assert_grades(
        r"kind = 'exact'
        pattern = 'is (\w+)'",
        &[("It is Rome, I think", "Rome", true)],
    );
}

#[test]
fn number_reads_both_sides_as_people_write_them() {
    assert_grades(
        "kind = 'number'",
        &[
            ("That makes $1,200.", "4 * 300 = 1200\n#### 1,200", true),
            ("200", "#### 1,200", false),
            ("3", "#### -3", false),
            ("18.0", "18", true),
            ("I do not know", "0", false),
        ],
    );
}

#[test]
fn math_takes_its_target_from_an_answer_or_a_solution() {
    let solution = r"Halving 3 gives $\boxed{\frac{3}{2}}$ after 1 step.";
    assert_grades(
        "kind = 'math'",
        &[(r"\boxed{1.5}", solution, true), ("150", solution, false), ("", "0", false), ("x = 2", "2", true)],
    );
}

#[test]
fn a_marker_in_the_prefill_counts() {
    assert_grades("kind = 'number'\nprefill = 'The answer is'", &[(" 18, since 9 sell at $2.", "18", true)]);
    assert_grades("kind = 'math'\nprefill = '\\boxed{'", &[(r"\frac{1}{2}}$ of 3", "0.5", true)]);
}

#[test]
fn options_are_lettered_by_position_in_every_layout() {
    let dir = TestDir::new();
    let rows = [
        json!({ "question": "Q?", "choices": { "text": ["x", "y", "z"], "label": ["1", "2", "3"] }, "answerKey": "2" }),
        json!({ "question": { "stem": "Q?", "choices": [{ "text": "x", "label": "A" }, { "text": "y", "label": "B" }, { "text": "z", "label": "C" }] }, "answerKey": "B" }),
        json!({ "question": "Q?", "choices": ["x", "y", "z"], "answerKey": "y" }),
    ];
    dir.write_rows("test.jsonl", rows.clone());
    dir.write("arc.toml", "model.source = 'model'\ntask = { kind = 'multiple_choice', test = 'test.jsonl' }");
    for example in dir.ok("inspect arc.toml --json").json()["examples"].as_array().unwrap() {
        assert_eq!(example["target"], "B", "{example}");
        assert!(example["prompt"].as_str().unwrap().contains("Q?\nOptions:\nA. x\nB. y\nC. z<"), "{example}");
    }
    dir.write("test.jsonl", rows[0].to_string().replace(":\"2\"", ":\"4\""));
    dir.run("inspect arc.toml").assert_refused(&["test.jsonl, line 1", "none of the 3 options"]);
}

#[test]
fn one_gzipped_file_is_split_by_its_ids() {
    use std::io::Write;
    let dir = TestDir::new();
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    for id in 1..=9 {
        writeln!(encoder, "{}", json!({ "task_id": format!("Set/{id}"), "text": id, "label": id % 2 })).unwrap();
    }
    let compressed = encoder.finish().unwrap();
    dir.write("all.jsonl.gz", &compressed);
    let files = ["train", "validation", "test"].map(|split| format!("{split} = 'all.jsonl.gz'\n")).concat();
    dir.write(
        "ids.toml",
        format!(
            "model.source = 'model'\n[task]\n{files}ids = {{ train = [5, 9], validation = [4, 4], test = [2, 3] }}"
        ),
    );
    assert_eq!(dir.ok("inspect ids.toml --json").json()["rows"], json!({ "train": 5, "validation": 1, "test": 2 }));
    assert_eq!(dir.ok("eval ids.toml --set task.ids.test=[1,3] --set task.validation= --json").json()["n"], 3);
    dir.write("all.jsonl.gz", &compressed[..40]);
    dir.run("inspect ids.toml").assert_refused(&["all.jsonl.gz", "cannot be unpacked"]);
}

#[test]
fn every_evaluation_keeps_its_outputs_and_can_be_compared_with() {
    let dir = TestDir::new();
    dir.ok("train task.toml");
    assert!(dir.ok("eval task.toml").stderr.contains("task-test-1.jsonl"));
    let compared = dir.ok("eval task.toml --adapter runs/task --against runs/task-test-1.jsonl --json").json();
    assert_eq!(compared["difference"], dir.json("runs/task/summary.json")["difference"]);
    assert_eq!(dir.replies("runs/task-test-2.jsonl"), dir.replies("runs/task/outputs/test-tuned.jsonl"));
    dir.run("eval task.toml --split train --against runs/task-test-1.jsonl")
        .assert_refused(&["task-test-1.jsonl", "30 rows"]);
    dir.write_rows("reversed.jsonl", dir.read_rows("runs/task-test-1.jsonl").into_iter().rev());
    assert_eq!(dir.ok("eval task.toml --adapter runs/task --against reversed.jsonl --json").json(), compared);
}

#[test]
fn validation_rows_are_split_off_when_there_are_none() {
    let dir = TestDir::new();
    let rows: String = (0..50).map(|row| format!("\"row, {row}\",{}\r\n", row % 2)).collect();
    dir.write("rows.csv", format!("sentence,label\r\n{rows}"));
    dir.write("csv.toml", "model.source = 'model'\ntask.train = 'rows.csv'");
    assert_eq!(dir.ok("inspect csv.toml --json").json()["rows"], json!({ "train": 45, "validation": 5, "test": 0 }));
    assert!(dir.ok("train csv.toml --set train.steps=1").stdout.contains("5 validation rows"));
}

#[test]
fn paths_are_relative_to_the_file_unless_they_are_set() {
    let dir = TestDir::new();
    dir.write("inner/task.toml", "model.source = '../model'\ntask.test = '../test.jsonl'");
    assert_eq!(dir.ok("eval inner/task.toml --json").json()["n"], 30);
    assert_eq!(dir.ok("eval inner/task.toml --json --set task.test=train.jsonl").json()["n"], 40);
}

#[test]
fn every_shipped_config_is_valid() {
    for entry in fs::read_dir(repo_path("configs")).unwrap() {
        let path = entry.unwrap().path();
        if path.file_name().unwrap().to_string_lossy().starts_with("physics") {
            temper::physics::Config::load(path, &[]).unwrap();
        } else if path.extension().unwrap() == "toml" {
            temper::Config::load(path, &[]).unwrap();
        }
    }
}
