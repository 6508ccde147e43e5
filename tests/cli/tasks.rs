//! How rows become splits, and how replies are graded.

use super::*;

/// Grades each reply against the target beside it, without a model, and checks the verdict.
#[track_caller]
fn assert_verdicts(task: &str, cases: &[(&str, &str, bool)]) {
    let desk = Desk::empty();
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
fn validation_rows_are_split_off_when_there_are_none() {
    let desk = Desk::new();
    let rows: String = (0..50).map(|row| format!("\"row, {row}\",{}\r\n", row % 2)).collect();
    desk.write("rows.csv", format!("sentence,label\r\n{rows}"));
    desk.write("csv.toml", "model.source = 'model'\ntask.train = 'rows.csv'");
    assert_eq!(desk.ok("inspect csv.toml --json").json()["rows"], json!({ "train": 45, "validation": 5, "test": 0 }));
    assert!(desk.ok("train csv.toml --set train.steps=1").out.contains("5 validation rows"));
}

#[test]
fn paths_are_relative_to_the_file_unless_they_are_set() {
    let desk = Desk::new();
    desk.write("inner/task.toml", "model.source = '../model'\ntask.test = '../test.jsonl'");
    assert_eq!(desk.ok("eval inner/task.toml --json").json()["n"], 30);
    assert_eq!(desk.ok("eval inner/task.toml --json --set task.test=train.jsonl").json()["n"], 40);
}

#[test]
fn test_rows_that_were_trained_on_are_pointed_out() {
    Desk::new().ok("eval task.toml --set task.test=train.jsonl").warns("40 of the 40 test rows");
}

#[test]
fn every_shipped_config_is_valid() {
    for entry in fs::read_dir(project("configs")).unwrap() {
        temper::Config::load(entry.unwrap().path(), &[]).unwrap();
    }
}
