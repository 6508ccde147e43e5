//! Scores that data leakage, repeated rows or a failure could inflate.

use super::*;

/// A run that can memorise any rows.
const MEMORISE: &str = "train task.toml --set method.kind=supervised --set adapter.kind=full \
    --set train.learning_rate=0.01 --set train.steps=80 --set train.batch_size=16 --set train.eval_every=10";

/// Returns rows whose labels have nothing to do with their texts.
fn random_rows(rows: std::ops::Range<u32>, text: fn(u32) -> String) -> impl Iterator<Item = Value> {
    let label = |row: u32| ["no", "yes"][usize::from(blake3::hash(&row.to_le_bytes()).as_bytes()[0] % 2)];
    rows.map(move |row| json!({ "text": text(row), "label": label(row) }))
}

fn plain_text(row: u32) -> String {
    format!("row {row}")
}

/// Trains with [`MEMORISE`], asserts that the run proves no gain, and returns its summary.
#[track_caller]
fn summary_without_gain(dir: &TestDir, flags: &str) -> Value {
    dir.ok(&format!("{MEMORISE} {flags} --out run"));
    let summary = dir.json("run/summary.json");
    assert!(number(&summary["difference"]["low"]) <= 0.0, "{summary}");
    summary
}

#[test]
fn rows_that_repeat_a_test_row_leave_training_and_are_counted() {
    let dir = TestDir::new();
    dir.write_rows("train.jsonl", random_rows(0..80, plain_text));
    dir.write_rows("validation.jsonl", random_rows(70..100, plain_text));
    dir.write_rows("test.jsonl", random_rows(30..75, |row| format!("Row  {row}.")));
    let summary = summary_without_gain(&dir, "");
    assert_eq!(summary["repeated_rows"], json!({ "train": 45, "validation": 10, "test": 0 }));
    assert_eq!(summary["split"], "test");
    assert_eq!(summary["tuned"]["n"], 45);
    assert!(dir.text("run/report.html").contains("45 training rows that repeat"));
    dir.run("train task.toml --set task.test=train.jsonl")
        .assert_refused(&["task.train", "all 80 training rows repeat test rows"]);
}

#[test]
fn validation_rows_that_were_copied_from_training_leave_it() {
    let dir = TestDir::new();
    dir.write_rows("train.jsonl", random_rows(0..60, plain_text));
    dir.write_rows("validation.jsonl", random_rows(0..30, plain_text));
    let summary = summary_without_gain(&dir, "--set task.test=");
    assert_eq!(summary["split"], "validation", "{summary}");
    assert_eq!(summary["repeated_rows"]["train"], 30, "{summary}");
    let evaluation =
        dir.ok("eval run/config.toml --adapter run --against run/outputs/validation-base.jsonl --json").json();
    assert!(summary["best_step"] != 0, "{evaluation} {summary}");
    assert!(evaluation["difference"] == summary["difference"], "{evaluation} {summary}");
}

#[test]
fn test_rows_never_pick_the_step() {
    let dir = TestDir::new();
    dir.write_rows("train.jsonl", random_rows(0..60, plain_text));
    dir.write_rows("test.jsonl", random_rows(100..130, plain_text));
    let summary = summary_without_gain(&dir, "--set task.validation=test.jsonl");
    assert_eq!(summary["repeated_rows"]["validation"], 30);
    let picked_on = dir.read_rows("run/outputs/validation-step-0.jsonl");
    assert_eq!(picked_on.len(), 6);
    assert!(picked_on.iter().all(|row| row["input"].as_str().unwrap().len() <= "row 59".len()));
}

#[test]
fn training_rows_are_never_called_validation() {
    let dir = TestDir::new();
    dir.write_rows("train.jsonl", random_rows(0..16, plain_text));
    for (out, flags) in
        [("same", "--set task.validation=train.jsonl"), ("shots", "--set task.validation= --set task.shots=16")]
    {
        let output = dir.ok(&format!("{MEMORISE} --set task.test= {flags} --out {out}"));
        let summary = dir.json(&format!("{out}/summary.json"));
        assert_eq!(summary["split"], "train", "{summary}");
        assert!(number(&summary["difference"]["mean"]) > 0.3, "{summary}");
        assert!(number(&summary["difference"]["low"]) < 0.0);
        assert!(output.stdout.contains("prove no gain"));
        assert!(!output.stdout.contains("change"));
        assert!(!dir.text(&format!("{out}/metrics.jsonl")).contains("validation"));
    }
    dir.write_rows("train.jsonl", random_rows(0..76, plain_text));
    let summary = summary_without_gain(&dir, "--set task.test= --set task.validation= --set task.shots=16");
    assert_eq!(summary["split"], "test", "{summary}");
    assert_eq!(summary["tuned"]["n"], 60, "{summary}");
    assert_eq!(summary["picked_on_train"], true, "{summary}");
}

#[test]
fn a_conversation_that_holds_a_test_conversation_leaves_training() {
    let dir = TestDir::with_chats();
    let conversation = |texts: &[&str]| {
        let turns = ["user", "assistant"].into_iter().cycle().zip(texts);
        json!({ "messages": turns.map(|(role, text)| json!({ "role": role, "content": text })).collect::<Value>() })
    };
    dir.write_rows("held.jsonl", [conversation(&["Hi", "Good day"])]);
    dir.write_rows(
        "chat.jsonl",
        [conversation(&["hi!", "Good day", "Bye", "So long"]), conversation(&["Hi", "Hello", "Bye", "So long"])],
    );
    let rows = dir.ok("inspect chat.toml --set task.test=held.jsonl --json").json()["rows"].clone();
    assert_eq!(rows, json!({ "train": 1, "validation": 0, "test": 1 }));
}

#[test]
fn a_reply_that_was_trained_on_does_not_count_in_a_longer_test_conversation() {
    let dir = TestDir::with_chats();
    let turn = |role: &str, text: &str| json!({ "role": role, "content": text });
    let opening = [turn("user", "Hi"), turn("assistant", "A long greeting, learned by heart")];
    let longer = [&opening[..], &[turn("user", "Bye"), turn("assistant", "x")]].concat();
    dir.write_rows("chat.jsonl", [json!({ "messages": opening })]);
    dir.write_rows("held.jsonl", [json!({ "messages": longer })]);
    dir.ok("train chat.toml --set task.test=held.jsonl --set train.steps=0 --out run");
    // The last reply and its end token.
    assert_eq!(dir.read_rows("run/outputs/test-base.jsonl")[0]["tokens"], 2);
}

#[test]
fn the_split_does_not_move_with_the_seed() {
    let dir = TestDir::new();
    for flags in ["--set task.validation=", "--set task.shots=5 --set task.train="] {
        let [first, second] = [1, 2].map(|seed| {
            let split = if flags.contains("shots") { "test" } else { "validation" };
            let _ = fs::remove_file(dir.path("out.jsonl"));
            dir.ok(&format!("eval task.toml {flags} --set seed={seed} --split {split} --outputs out.jsonl"));
            dir.text("out.jsonl")
        });
        assert_eq!(first, second);
    }
}

#[test]
fn repeats_of_a_test_row_do_not_narrow_the_interval() {
    let dir = TestDir::new();
    let difference = |repeats: usize| {
        let rows = (0..5 * repeats).map(|row| row % 5);
        dir.write_rows("test.jsonl", rows.clone().map(|row| json!({ "text": format!("item {row}"), "label": "no" })));
        for (name, right) in [("before", 2), ("after", 3)] {
            dir.write_rows(
                "replies.jsonl",
                rows.clone().map(|row| json!({ "text": if row < right { "no" } else { "yes" } })),
            );
            dir.ok(&format!("eval task.toml --predictions replies.jsonl --outputs {name}-{repeats}.jsonl"));
        }
        let flags = format!("--predictions after-{repeats}.jsonl --against before-{repeats}.jsonl");
        let difference = dir.ok(&format!("eval task.toml {flags} --json")).json()["difference"].clone();
        ["low", "mean", "high"].map(|key| number(&difference[key]))
    };
    assert!(max_abs_diff(&difference(1), &[-0.2387, 0.2, 0.5244]) < 1e-3);
    assert!(max_abs_diff(&difference(40), &difference(2)) < 1e-9);
    assert!(max_abs_diff(&difference(3), &[-0.2387, 0.2, 0.5244]) < 1e-3);
}

#[test]
fn predictions_are_matched_to_their_rows_or_refused() {
    let dir = TestDir::new();
    let rows = dir.read_rows("test.jsonl");
    let mut replies =
        rows.iter().rev().map(|row| json!({ "input": row["text"], "text": row["label"] })).collect::<Vec<_>>();
    dir.write_rows("replies.jsonl", replies.clone());
    assert_eq!(dir.ok("eval task.toml --predictions replies.jsonl --json").json()["score"], 1.0);
    // An id that all rows share tells nothing.
    let with_id = |row: &Value| {
        let mut row = row.clone();
        row["id"] = "same".into();
        row
    };
    dir.write_rows("test.jsonl", rows.iter().map(with_id));
    dir.write_rows("replies.jsonl", replies.iter().map(with_id));
    assert_eq!(dir.ok("eval task.toml --predictions replies.jsonl --json").json()["score"], 1.0);
    replies[0]["input"] = "row 228".into();
    dir.write_rows("replies.jsonl", replies);
    dir.run("eval task.toml --predictions replies.jsonl").assert_refused(&[
        "replies.jsonl",
        "`input` of",
        "test.jsonl, line 30",
    ]);
}

#[test]
fn cut_replies_are_counted() {
    let dir = TestDir::new();
    let task = "task.toml --set task.kind=exact --set task.min_new_tokens=2 --set task.max_new_tokens=2";
    let output = dir.ok(&format!("train {task} --set train.steps=1 --out run"));
    assert_eq!(dir.json("run/summary.json")["cut_replies"], json!({ "base": 30, "tuned": 30 }));
    assert!(output.stdout.contains("base 30, tuned 30"));
    assert!(dir.text("run/report.html").contains("base 30, tuned 30"));
    assert_eq!(dir.ok(&format!("eval {task} --json")).json()["cut_replies"], 30);
}

#[test]
fn replies_that_are_asked_to_be_one_token_are_not_cut() {
    let dir = TestDir::new();
    dir.ok("train task.toml --set task.kind=exact --set task.max_new_tokens=1 --set train.steps=1 --out run");
    assert_eq!(dir.logged("run", "cut_replies"), [0.0]);
    assert!(!dir.text("run/report.html").contains("cut at the limit;"));
    assert!(dir.read_rows("run/outputs/test-base.jsonl").iter().all(|row| row["finish_reason"] == "stop"));
}

#[test]
fn a_thinking_block_that_the_template_opens_must_be_closed() {
    let dir = TestDir::new();
    let turns = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}";
    for (name, opening, score) in [("plain", "", 1.0), ("thinking", "<think>\n", 0.0)] {
        dir.write(name, format!("{turns}{{% if add_generation_prompt %}}{opening}{{% endif %}}"));
        let task = format!("task.toml --set task.kind=exact --set task.max_new_tokens=3 --set model.template={name}");
        // The pattern finds its target in any reply that counts as an answer.
        dir.write_rows("test.jsonl", [json!({ "text": "row 1000", "label": "x" })]);
        dir.ok(&format!("eval {task} --set 'task.pattern=(?s)^.*$' --outputs {name}.jsonl"));
        let row = dir.read_rows(&format!("{name}.jsonl")).remove(0);
        assert_eq!(f64::from(row["answer"].is_string()), score, "{row}");
    }
}

#[test]
fn a_long_conversation_loses_no_trained_token() {
    let dir = TestDir::with_chats();
    let all = dir.trained_tokens("chat.toml");
    assert_eq!(dir.trained_tokens("chat.toml --set train.max_length=12"), all);
    assert_ne!(dir.trained_tokens("chat.toml --set train.max_length=40 --set method.too_long=cut"), all);
}

#[test]
fn an_outputs_file_that_cannot_be_written_is_refused_before_the_work() {
    let dir = TestDir::new();
    dir.run("eval task.toml --set model.source=./absent --outputs test.jsonl/out.jsonl")
        .assert_fails(1, &["cannot be written"]);
}
