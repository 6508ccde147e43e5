//! What the graders make of thinking blocks and of numbered answers, and that they leave no process behind.

use super::tasks::assert_grades;
use super::*;

#[test]
fn only_what_follows_the_thinking_is_graded() {
    for kind in ["exact'", "exact'\npattern = '[0-9]+'", "number'", "math'"] {
        assert_grades(
            &format!("kind = '{kind}"),
            &[
                ("<think>The answer is \\boxed{3}.</think>\n\n8", "8", true),
                ("The prompt opened this, and the answer is 3.\n</think>\n8", "8", true),
                ("8", "<think>The answer is \\boxed{3}.</think>\n8", true),
                ("<think>The answer is \\boxed{8}.</think>3", "8", false),
                ("<think>The answer is \\boxed{8}.</think>", "8", false),
                ("<think>The answer is \\boxed{8}", "8", false),
            ],
        );
    }
    assert_grades("kind = 'choice'", &[("<think>no</think> yes", "yes", true), ("<think>no", "no", false)]);
    assert_grades(
        "kind = 'number'\nprefill = '<think>The answer is'",
        &[(" 3? No.</think>Of 2 kinds there are 8", "8", true), (" 8", "8", false)],
    );
    assert_grades("kind = 'number'\nprefill = '<think></think>The answer is'", &[(" 8, in 2 bags", "8", true)]);
}

#[test]
fn a_pick_within_the_thinking_is_none() {
    let dir = TestDir::empty();
    dir.write("task.toml", "task = { kind = 'multiple_choice', test = 'test.jsonl' }");
    let replies = ["<think>The answer is A.</think>\nB", "<think>The answer is B.", "Answer: B</think>Answer: A"];
    let row = json!({ "question": "?", "choices": ["oak", "elm"], "answer": "<think>Not oak.</think>B" });
    dir.write_rows("test.jsonl", replies.map(|_| row.clone()));
    dir.write_rows("replies.jsonl", replies.map(|reply| json!({ "text": reply })));
    dir.ok("eval task.toml --predictions replies.jsonl --outputs graded.jsonl");
    let scores = dir.read_rows("graded.jsonl").iter().map(|row| number(&row["score"])).collect::<Vec<_>>();
    assert_eq!(scores, [1.0, 0.0, 0.0]);
}

#[test]
fn a_target_that_only_thinks_is_refused() {
    let dir = TestDir::empty();
    dir.write("task.toml", "task = { kind = 'exact', test = 'test.jsonl' }");
    dir.write_rows("test.jsonl", [json!({ "text": "?", "answer": "<think>It is 8" })]);
    dir.run("eval task.toml --predictions test.jsonl")
        .assert_refused(&["test.jsonl, line 1", "no answer after its thinking"]);
}

#[cfg(unix)]
#[test]
fn a_users_grader_gets_the_thinking_too() {
    let dir = rewards::graded_by(r#"case "$line" in *'<think>a</think>b'*) echo 1;; *) echo 0;; esac"#);
    dir.write_rows("replies.jsonl", vec![json!({ "text": "<think>a</think>b" }); 30]);
    assert_eq!(dir.ok("eval task/own.toml --predictions replies.jsonl --json").json()["score"], 1.0);
}

#[test]
fn letter_case_is_folded_in_every_script() {
    assert_grades(
        "kind = 'exact'\nignore_case = true",
        &[("STRASSE", "Straße", true), ("İZMİR", "izmir", true), ("ılık", "ilik", false)],
    );
}

/// Returns a directory whose test rows, and training rows if there are any, have these options and answers.
fn questions(choices: &Value, test: Value, train: Value) -> TestDir {
    let dir = TestDir::empty();
    let mut config = String::from("[task]\nkind = 'multiple_choice'\n");
    for (split, answers) in [("test", test), ("train", train)] {
        let Value::Array(answers) = answers else { continue };
        let rows = answers.iter().enumerate().map(|(index, answer)| {
            json!({ "question": format!("{split} {index}"), "choices": choices, "answer": answer, "text": "A" })
        });
        dir.write_rows(&format!("{split}.jsonl"), rows);
        config += &format!("{split} = '{split}.jsonl'\n");
    }
    dir.write("task.toml", config + "input = 'question'");
    dir
}

const EVAL: &str = "eval task.toml --predictions test.jsonl --outputs graded.jsonl";

#[test]
fn the_data_settles_what_a_number_means() {
    let trees = json!(["oak", "elm", "ash"]);
    let labelled = json!({ "text": ["2", "3", "9"], "label": ["1", "2", "3"] });
    for (choices, test, train, letters) in [
        (&trees, json!([1, 0]), json!(null), "BA"),
        (&trees, json!([1, 3]), json!(null), "AC"),
        (&trees, json!(["1", "0"]), json!(null), "BA"),
        (&trees, json!(["1.0", 3.0]), json!(null), "AC"),
        (&trees, json!([1, "C", "oak", 0]), json!(null), "BCAA"),
        (&trees, json!([1, 2]), json!([0, 1]), "BC"),
        (&trees, json!([1, 2]), json!([3, 1]), "AB"),
        (&json!([2, 1, 7]), json!([2, 7]), json!(null), "AC"),
        (&json!([2, 1, 7]), json!([2, 0]), json!(null), "CA"),
        (&json!(["2", "1", "none"]), json!(["2", "none"]), json!(null), "AC"),
        (&json!(["B", "A", "AB"]), json!(["B", "AB"]), json!(null), "AC"),
        (&labelled, json!(["2", "1"]), json!(null), "BA"),
        (&labelled, json!(["2", "9"]), json!(null), "AC"),
        (&labelled, json!([1, 0]), json!(null), "BA"),
    ] {
        let dir = questions(choices, test.clone(), train);
        dir.ok(EVAL);
        let graded = dir.read_rows("graded.jsonl");
        let targets = graded.iter().map(|row| row["target"].as_str().unwrap()).collect::<String>();
        assert_eq!(targets, letters, "{choices} {test}");
    }
}

#[test]
fn a_number_that_could_mean_two_options_is_refused() {
    let trees = json!(["oak", "elm", "ash"]);
    let labelled = json!({ "text": ["2", "3", "9"], "label": ["1", "2", "3"] });
    for (choices, test, problem) in [
        (&trees, json!([1, 2]), "line 1: the answer \"1\" could be option B counted from 0 or A counted from 1"),
        (&trees, json!([1, 0, 3]), "line 3: the answers follow no one rule"),
        (&json!([1, 0, 7]), json!([0, 1]), "line 1: the answer \"0\" could be option B as an option's text or A"),
        (&labelled, json!(["2", "3"]), "could be option B as a label or A as an option's text"),
    ] {
        questions(choices, test, json!(null)).run(EVAL).assert_refused(&["test.jsonl", problem, "as letters"]);
    }
}

#[cfg(target_os = "linux")]
pub mod processes {
    use std::process::{Child, Stdio};
    use std::time::Duration;

    use super::*;

    /// Polls `find` until it gives a value. The limit on tries is only there so that a failure ends.
    #[track_caller]
    pub fn wait_for<T>(mut find: impl FnMut() -> Option<T>) -> T {
        for _ in 0..6000 {
            if let Some(found) = find() {
                return found;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        panic!("it never happened");
    }

    /// Sends `signal` to Temper, and waits until it and all of `processes` have ended.
    #[track_caller]
    pub fn assert_all_end(mut temper: Child, signal: &str, processes: &[u32]) {
        let is_alive =
            |id: &u32| fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|stat| !stat.contains(") Z"));
        assert!(processes.iter().all(is_alive));
        assert!(Command::new("kill").args(["-s", signal, &temper.id().to_string()]).status().unwrap().success());
        assert!(!wait_for(|| temper.try_wait().unwrap()).success());
        wait_for(|| if processes.iter().any(is_alive) { None } else { Some(()) });
    }

    #[test]
    fn a_hung_grader_and_its_children_end_with_temper() {
        let script = "trap '' HUP INT TERM
            sleep 600 & child=$!
            setsid sleep 600 & apart=$!
            orphan=$(sleep 600 > /dev/null & echo $!)
            echo $$ $child $apart $orphan > ids.new && mv ids.new ids
            wait";
        for signal in ["INT", "TERM", "KILL"] {
            let dir = rewards::graded_by(script);
            let mut command = dir.command("train task/own.toml --out run --set task.timeout=600");
            let temper = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            let ids = wait_for(|| fs::read_to_string(dir.path("task/ids")).ok());
            let ids = ids.split_whitespace().map(|id| id.parse().unwrap()).collect::<Vec<_>>();
            assert_eq!(ids.len(), 4);
            assert_all_end(temper, signal, &ids);
        }
    }
}

#[test]
fn an_integer_past_64_bits_keeps_its_digits_in_json() {
    let dir = TestDir::new();
    dir.write("test.jsonl", r#"{"text": "Count.", "label": 1000000000000000000000000000001}"#);
    for (reply, score) in [("1000000000000000000000000000001", 1.0), ("1000000000000000000000000000000", 0.0)] {
        dir.write_rows("replies.jsonl", [json!({ "text": reply })]);
        let output = dir.ok("eval task.toml --set task.kind=number --predictions replies.jsonl --json");
        assert_eq!(output.json()["score"], score);
    }
}
