//! How rows become splits, and how replies are graded.

use super::*;

/// Grades each reply against the target beside it, without a model, and checks the verdict.
#[track_caller]
pub fn assert_verdicts(task: &str, cases: &[(&str, &str, bool)]) {
    let desk = TestDir::empty();
    desk.write("task.toml", format!("[task]\ntest = 'test.jsonl'\n{task}"));
    desk.write_rows("test.jsonl", cases.iter().map(|(_, target, _)| json!({ "question": "?", "answer": target })));
    desk.write_rows("replies.jsonl", cases.iter().map(|(reply, ..)| json!({ "text": reply })));
    desk.ok("eval task.toml --predictions replies.jsonl --outputs graded.jsonl");
    let graded = json_lines(&desk.text("graded.jsonl"));
    assert_eq!(graded.len(), cases.len());
    for (case, row) in cases.iter().zip(graded) {
        assert_eq!(row["score"], f64::from(case.2), "{case:?}");
    }
}

#[test]
fn exact_compares_the_reply_or_what_the_pattern_finds() {
    assert_verdicts(
        "kind = 'exact'",
        &[(" Paris\n", "Paris", true), ("paris", "Paris", false), ("Paris.", "Paris", false)],
    );
    assert_verdicts("kind = 'exact'\nignore_case = true", &[("paris", "Paris", true)]);
    assert_verdicts(
        "kind = 'exact'\npattern = '(?i)positive|negative'",
        &[
            ("Positive, not negative", "positive", true),
            ("negative or positive", "positive", false),
            ("", "positive", false),
        ],
    );
    assert_verdicts(
        r"kind = 'exact'
        pattern = 'is (\w+)'",
        &[("It is Rome, I think", "Rome", true)],
    );
}

#[test]
fn number_reads_both_sides_as_people_write_them() {
    assert_verdicts(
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
    assert_verdicts(
        "kind = 'math'",
        &[(r"\boxed{1.5}", solution, true), ("150", solution, false), ("", "0", false), ("x = 2", "2", true)],
    );
}

#[test]
fn a_marker_in_the_prefill_counts() {
    assert_verdicts("kind = 'number'\nprefill = 'The answer is'", &[(" 18, since 9 sell at $2.", "18", true)]);
    assert_verdicts("kind = 'math'\nprefill = '\\boxed{'", &[(r"\frac{1}{2}}$ of 3", "0.5", true)]);
}

#[test]
fn options_are_lettered_by_position_in_every_layout() {
    let desk = TestDir::new();
    let rows = [
        json!({ "question": "Q?", "choices": { "text": ["x", "y", "z"], "label": ["1", "2", "3"] }, "answerKey": "2" }),
        json!({ "question": { "stem": "Q?", "choices": [{ "text": "x", "label": "A" }, { "text": "y", "label": "B" }, { "text": "z", "label": "C" }] }, "answerKey": "B" }),
        json!({ "question": "Q?", "choices": ["x", "y", "z"], "answerKey": "y" }),
    ];
    desk.write_rows("test.jsonl", rows.clone());
    desk.write("arc.toml", "model.source = 'model'\ntask = { kind = 'multiple_choice', test = 'test.jsonl' }");
    for example in desk.ok("inspect arc.toml --json").json()["examples"].as_array().unwrap() {
        assert!(
            example["target"] == "B" && example["prompt"].as_str().unwrap().contains("Q?\nOptions:\nA. x\nB. y\nC. z<"),
            "{example}"
        );
    }
    desk.write("test.jsonl", rows[0].to_string().replace(":\"2\"", ":\"4\""));
    desk.run("inspect arc.toml").assert_refused(&["test.jsonl, line 1", "none of the 3 options"]);
}

#[test]
fn one_gzipped_file_is_split_by_its_ids() {
    use std::io::Write;
    let desk = TestDir::new();
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    (1..=9).for_each(|id| {
        writeln!(packer, "{}", json!({ "task_id": format!("Set/{id}"), "text": id, "label": id % 2 })).unwrap()
    });
    let packed = packer.finish().unwrap();
    desk.write("all.jsonl.gz", &packed);
    let files = ["train", "validation", "test"].map(|split| format!("{split} = 'all.jsonl.gz'\n")).concat();
    desk.write(
        "ids.toml",
        format!(
            "model.source = 'model'\n[task]\n{files}ids = {{ train = [5, 9], validation = [4, 4], test = [2, 3] }}"
        ),
    );
    assert_eq!(desk.ok("inspect ids.toml --json").json()["rows"], json!({ "train": 5, "validation": 1, "test": 2 }));
    assert_eq!(desk.ok("eval ids.toml --set task.ids.test=[1,3] --set task.validation= --json").json()["n"], 3);
    desk.write("all.jsonl.gz", &packed[..40]);
    desk.run("inspect ids.toml").assert_refused(&["all.jsonl.gz", "cannot be unpacked"]);
}

#[test]
fn every_evaluation_keeps_its_outputs_and_can_be_compared_with() {
    let desk = TestDir::new();
    desk.ok("train task.toml");
    assert!(desk.ok("eval task.toml").stderr.contains("task-test-1.jsonl"));
    let compared = desk.ok("eval task.toml --adapter runs/task --against runs/task-test-1.jsonl --json").json();
    assert_eq!(compared["difference"], desk.json("runs/task/summary.json")["difference"]);
    assert_eq!(desk.text("runs/task-test-2.jsonl"), desk.text("runs/task/outputs/test-tuned.jsonl"));
    desk.run("eval task.toml --split train --against runs/task-test-1.jsonl")
        .assert_refused(&["task-test-1.jsonl", "30 rows"]);
    desk.write_rows("reversed.jsonl", json_lines(&desk.text("runs/task-test-1.jsonl")).into_iter().rev());
    assert_eq!(desk.ok("eval task.toml --adapter runs/task --against reversed.jsonl --json").json(), compared);
}

#[test]
fn validation_rows_are_split_off_when_there_are_none() {
    let desk = TestDir::new();
    let rows: String = (0..50).map(|row| format!("\"row, {row}\",{}\r\n", row % 2)).collect();
    desk.write("rows.csv", format!("sentence,label\r\n{rows}"));
    desk.write("csv.toml", "model.source = 'model'\ntask.train = 'rows.csv'");
    assert_eq!(desk.ok("inspect csv.toml --json").json()["rows"], json!({ "train": 45, "validation": 5, "test": 0 }));
    assert!(desk.ok("train csv.toml --set train.steps=1").stdout.contains("5 validation rows"));
}

#[test]
fn paths_are_relative_to_the_file_unless_they_are_set() {
    let desk = TestDir::new();
    desk.write("inner/task.toml", "model.source = '../model'\ntask.test = '../test.jsonl'");
    assert_eq!(desk.ok("eval inner/task.toml --json").json()["n"], 30);
    assert_eq!(desk.ok("eval inner/task.toml --json --set task.test=train.jsonl").json()["n"], 40);
}

#[test]
fn every_shipped_config_is_valid() {
    for entry in fs::read_dir(repo_path("configs")).unwrap() {
        let path = entry.unwrap().path();
        match path.file_name().unwrap().to_string_lossy().starts_with("physics") {
            true => drop(temper::physics::Config::load(path, &[]).unwrap()),
            false => drop(temper::Config::load(path, &[]).unwrap()),
        }
    }
}
