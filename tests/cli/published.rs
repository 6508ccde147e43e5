//! The graders on the published data sets, which `docs/guides/public-data.md` says how to put in `data/`.

use std::io::Read;

use super::*;

fn rows(file: &str) -> Vec<Value> {
    let bytes = fs::read(repo_path("data").join(file)).unwrap_or_else(|error| panic!("data/{file}: {error}"));
    let mut text = String::new();
    if file.ends_with(".gz") {
        flate2::read::GzDecoder::new(&bytes[..]).read_to_string(&mut text).unwrap();
    } else {
        text = String::from_utf8(bytes).unwrap();
    }
    if file.ends_with(".json") { serde_json::from_str(&text).unwrap() } else { json_lines(&text) }
}

/// Asserts that every row of `file` gets this `score`. `reply` answers a row, whose columns it can look up by name.
#[track_caller]
fn assert_all(kind: &str, file: &str, score: f64, reply: impl Fn(&dyn Fn(&str) -> String) -> String) {
    let dir = TestDir::empty();
    let rows = rows(file);
    dir.write("task.toml", format!("[task]\nkind = '{kind}'\ntest = {}", json!(repo_path("data").join(file))));
    dir.write_rows(
        "replies.jsonl",
        rows.iter().map(|row| json!({ "text": reply(&|column| row[column].as_str().unwrap().to_owned()) })),
    );
    dir.ok("eval task.toml --predictions replies.jsonl --outputs graded.jsonl");
    let graded = dir.read_rows("graded.jsonl");
    let exceptions: Vec<_> = (1..)
        .zip(&graded)
        .filter(|(_, row)| row["score"] != score)
        .map(|(line, row)| (line, &row["answer"], &row["remark"]))
        .collect();
    println!("{file}: {} of {} score {score}", graded.len() - exceptions.len(), rows.len());
    assert!(graded.len() == rows.len(), "{exceptions:#?}");
    assert!(exceptions.is_empty(), "{exceptions:#?}");
}

/// Returns a wrong answer: `answer` with its last digit changed, or else its last letter.
fn altered(answer: &str) -> String {
    let index = answer
        .rfind(|c: char| c.is_ascii_digit() && !answer.contains("}^2"))
        .or(answer.find(|c: char| c.is_ascii_digit()));
    let index = index.or(answer.rfind(char::is_alphabetic)).unwrap();
    let new = match answer.as_bytes()[index] {
        b'9' => b'8',
        other => other + 1,
    };
    format!("{}{}{}", &answer[..index], char::from(new), &answer[index + 1..])
}

#[test]
#[ignore = "needs data/gsm8k"]
fn long_gsm8k() {
    assert_all("number", "gsm8k/test.jsonl", 1.0, |row| row("answer"));
    assert_all("number", "gsm8k/test.jsonl", 1.0, |row| {
        format!("So that makes ${}.", row("answer").rsplit("#### ").next().unwrap().replace(',', ""))
    });
    assert_all("number", "gsm8k/test.jsonl", 1.0, |row| {
        format!("#### 1. Work\nAnswer: {}.", row("answer").replace("####", "The answer is"))
    });
    assert_all("number", "gsm8k/test.jsonl", 0.0, |row| altered(&row("answer")));
}

#[test]
#[ignore = "needs data/math500"]
fn long_math() {
    assert_all("math", "math500/test.jsonl", 1.0, |row| row("solution"));
    for frame in ["@", "The answer is:\n\\[\n@\n\\]", "The answer is $@$.", r"So the value that we want is \(@\)."] {
        assert_all("math", "math500/test.jsonl", 1.0, |row| frame.replace('@', &row("answer")));
        assert_all("math", "math500/test.jsonl", 0.0, |row| frame.replace('@', &altered(&row("answer"))));
    }
    assert_all("math", "math500/test.jsonl", 0.0, |row| {
        let solution = row("solution");
        let answer = row("answer");
        let (working, boxed) = solution.rsplit_once(r"\boxed").unwrap();
        format!(r"{working}\boxed{}", boxed.replacen(&answer, &altered(&answer), 1))
    });
}

#[test]
#[ignore = "needs data/arc"]
fn long_arc() {
    for file in ["arc/ARC-Easy-test.jsonl", "arc/ARC-Challenge-test.jsonl"] {
        let letter = |key: String| key.parse::<u8>().map_or(key, |position| char::from(b'A' + position - 1).into());
        assert_all("multiple_choice", file, 1.0, |row| format!("The answer is ({}).", letter(row("answerKey"))));
        assert_all("multiple_choice", file, 0.0, |row| {
            format!("The answer is ({}).", altered(&letter(row("answerKey"))))
        });
        assert_all("multiple_choice", file, 1.0, |row| {
            format!("The answer is {} because it fits.", letter(row("answerKey")))
        });
        assert_all("multiple_choice", file, 0.0, |_| "I cannot say. A guess would be unfair.".into());
    }
}

#[test]
#[ignore = "needs Python, data/humaneval and data/mbpp"]
fn long_code() {
    // Each function that the tests can call gives a wrong answer, though it does all of its work.
    const SPOIL: &str = "
def _spoil(function):
    def spoiled(*arguments, **named):
        result = function(*arguments, **named)
        return None if result else 'wrong'
    return spoiled
globals().update({name: _spoil(value) for name, value in globals().items() if type(value) is type(_spoil) and value is not _spoil})
_done = True";
    for (file, column) in [("humaneval/HumanEval.jsonl.gz", "canonical_solution"), ("mbpp/sanitized-mbpp.json", "code")]
    {
        assert_all("code", file, 1.0, |row| row(column));
        assert_all("code", file, 0.0, |row| row(column) + SPOIL);
    }
}
