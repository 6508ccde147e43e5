//! What `init` makes of tables whose names say little, and the questions that it asks.

use std::path::Path;

use serde_json::{Value, json};

use super::{InitOptions, Outcome, Teacher, generate_config};
use crate::adapter::PromptFormat;

const TOPICS: [(&str, [&str; 3]); 3] = [
    ("garden", ["The roses need water", "Weeds cover the lawn", "Prune the hedge and the roses"]),
    ("kitchen", ["The oven stays cold", "Soup boils over on the stove", "Clean the stove and the oven"]),
    ("garage", ["A tyre is flat", "The engine makes a noise", "Check the engine and each tyre"]),
];

fn topic(row: usize) -> &'static str {
    TOPICS[row % 3].0
}

fn sentence(row: usize) -> String {
    format!("{} on day {row}.", TOPICS[row % 3].1[row / 3 % 3])
}

/// Returns one of two labels that the sentence tells nothing of.
fn coin(row: usize) -> &'static str {
    if blake3::hash(&row.to_le_bytes()).as_bytes()[0].is_multiple_of(2) { "open" } else { "done" }
}

/// Returns the kind, the method and each column's role, or the flags of each reading if there is a question.
///
/// Every reading must lead to a config in the end.
fn outcome_of(options: &InitOptions) -> String {
    match generate_config(options, Path::new("a.toml"), "model", None, &()).unwrap() {
        Outcome::Clear(generated) => {
            let config: toml::Table = generated.text.parse().unwrap();
            let read = generated.columns.iter().filter(|column| column.role != "left out");
            let roles: Vec<String> = read.map(|column| format!("{} {}", column.role, column.column)).collect();
            let kind = |section: &str| config[section]["kind"].as_str().unwrap().to_owned();
            format!("{} by {}: {}", kind("task"), kind("method"), roles.join(", "))
        }
        Outcome::Ambiguous(question) => {
            assert!(question.readings.len() > 1 && question.readings.iter().all(|reading| reading.options != *options));
            let outcomes: Vec<String> = question.readings.iter().map(|reading| outcome_of(&reading.options)).collect();
            format!("({})", outcomes.join(" | "))
        }
    }
}

fn outcome_of_file(name: &str, content: String) -> String {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join(name), content).unwrap();
    outcome_of(&InitOptions { data: vec![dir.path().join(name)], ..InitOptions::default() })
}

#[track_caller]
fn assert_outcome(row: impl Fn(usize) -> Value, expected: &str) {
    assert_eq!(outcome_of_file("a.jsonl", (0..90).map(|index| format!("{}\n", row(index))).collect()), expected);
}

#[test]
fn identifiers_dates_and_names_are_left_out_and_the_predictable_labels_win() {
    let row = |i: usize| {
        let person = format!("{} {}", ["Ada", "Bo", "Cy"][i % 3], ["Oak", "Elm"][i % 2].repeat(1 + i / 6));
        json!({ "a": format!("T-{i}"), "b": person, "c": format!("2026-01-{:02} 10:{:02}", 1 + i % 28, i % 60), "d": sentence(i), "e": topic(i), "f": coin(i), "g": 7000 + i })
    };
    assert_outcome(row, "choice by supervised: input d, target e");
    assert_outcome(
        |i| json!({ "state": coin(i), "room": topic(i), "note": sentence(i) }),
        "choice by supervised: input note, target room",
    );
}

#[test]
fn with_a_teacher_only_a_column_of_its_own_labels_is_a_target() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("a.jsonl");
    let row = |i: usize| json!({ "subject": sentence(i), "body": sentence(i + 3), "state": coin(i), "room": topic(i) });
    std::fs::write(&path, (0..90).map(|index| format!("{}\n", row(index))).collect::<String>()).unwrap();
    for (labels, expected) in [
        (vec![], "chat by distill: input subject, input body"),
        (vec!["urgent", "routine"], "choice by distill: input subject, input body"),
        (vec!["open", "done", "lost"], "choice by distill: input subject, input body, target state"),
    ] {
        let labels = labels.into_iter().map(String::from).collect();
        let prompt_format = Some(PromptFormat { labels, ..PromptFormat::default() });
        let teacher = Some(Teacher { source: "teacher".into(), prompt_format });
        assert_eq!(outcome_of(&InitOptions { data: vec![path.clone()], teacher, ..InitOptions::default() }), expected);
    }
}

#[test]
fn labels_in_words_win_over_their_numbers_and_over_a_score() {
    assert_outcome(
        |i| json!({ "text": sentence(i), "label": i % 3, "name": topic(i) }),
        "choice by supervised: input text, target name",
    );
    assert_outcome(
        |i| json!({ "text": sentence(i), "label": coin(i), "score": i as f64 / 97.0 }),
        "choice by supervised: input text, target label",
    );
    assert_outcome(
        |i| json!({ "text": sentence(i), "room": topic(i), "score": i as f64 / 97.0 }),
        "choice by supervised: input text, target room",
    );
}

#[test]
fn hundreds_of_long_labels_are_a_choice_and_get_more_steps_if_they_are_generated() {
    let dir = tempfile::tempdir().unwrap();
    let rows: String = (0..1200).map(|i| format!("{},Home > repairs > part {}\n", sentence(i), i % 300)).collect();
    std::fs::write(dir.path().join("a.csv"), format!("note,path\n{rows}")).unwrap();
    let options =
        InitOptions { data: vec![dir.path().join("a.csv")], generates_labels: true, ..InitOptions::default() };
    let Ok(Outcome::Clear(generated)) = generate_config(&options, Path::new("a.toml"), "model", None, &()) else {
        panic!("no config")
    };
    assert_eq!(generated.summary, "1200 rows of a choice among 300 labels");
    assert!(generated.text.contains("steps = 225") && !generated.text.contains("{labels}"), "{}", generated.text);
}

#[test]
fn every_text_is_read_unless_it_gives_the_answer_away() {
    assert_outcome(
        |i| json!({ "first": sentence(i), "second": sentence(i + 1), "why": format!("It was sent to the {} crew as job {i}.", coin(i)), "label": coin(i) }),
        "choice by supervised: input first, input second, target label",
    );
    let town = |i: usize| ["Oslo", "Bern", "Riga"][i % 3];
    assert_outcome(
        |i| json!({ "story": format!("Train {i} goes to {}.", town(i)), "ask": format!("Where does train {i} go?"), "answer": town(i) }),
        "exact by supervised: input story, input ask, target answer",
    );
    assert_outcome(
        |i| json!({ "id": format!("q{i}"), "title": format!("Line {}", i / 9), "context": sentence(i), "question": format!("Which day is {i}?"), "answers": { "text": [format!("day {i}")], "answer_start": [3] } }),
        "exact by supervised: input context, input question, target answers",
    );
}

#[test]
fn structured_targets_are_json_unless_they_list_answers() {
    assert_outcome(
        |i| json!({ "text": sentence(i), "job": { "room": topic(i), "day": i } }),
        "json by supervised: input text, target job",
    );
    assert_outcome(
        |i| json!({ "text": sentence(i), "tags": [topic(i), coin(i)] }),
        "multi_label by supervised: input text, target tags",
    );
    assert_outcome(
        |i| json!({ "question": sentence(i), "answer": [i, format!("day {i}")] }),
        "exact by supervised: input question, target answer",
    );
    assert_outcome(
        |i| json!({ "row_idx": i, "row": { "note": sentence(i), "room": topic(i) } }),
        "choice by supervised: input row.note, target row.room",
    );
}

#[test]
fn a_label_beside_a_reply_marks_it_if_it_is_true_or_false() {
    let row = |label: fn(bool) -> Value| move |i: usize| json!({ "prompt": sentence(i), "completion": sentence(i + 1), "label": label(coin(i) == "open") });
    assert_outcome(row(|flag| flag.into()), "chat by supervised: input prompt, target completion, also read label");
    assert_outcome(
        row(|flag| u8::from(flag).into()),
        "(chat by supervised: input prompt, target completion | choice by supervised: input prompt, input completion, target label \
         | chat by supervised: input prompt, target completion, also read label)",
    );
}

#[test]
fn two_plausible_readings_are_a_question() {
    assert_outcome(
        |i| json!({ "note": sentence(i), "room": topic(i), "indoors": i % 3 == 1 }),
        "(choice by supervised: input note, target room | choice by supervised: input note, target indoors)",
    );
    assert_outcome(
        |i| json!({ "note": sentence(i), "cost": i as f64 * 1.5 }),
        "(text by ilql: input note, reward cost | number by reinforce: input note, target cost | text by supervised: input note)",
    );
    assert_outcome(
        |i| json!({ "note": sentence(i), "label": coin(i), "follow_up": sentence(i + 4) }),
        "(choice by supervised: input note, target label | choice by supervised: input note, input follow_up, target label)",
    );
    let rows: String = (0..30).map(|i| format!("{},{}\n", sentence(i), topic(i))).collect();
    assert_eq!(
        outcome_of_file("a.csv", format!("Please tell us what went wrong,Room\n{rows}")),
        "(choice by supervised: input Please tell us what went wrong, target Room | choice by supervised: input 1, target 2)"
    );
    let list: Vec<Value> = (0..30).map(|i| json!({ "text": sentence(i) })).collect();
    assert_eq!(
        outcome_of_file("a.json", json!({ "may": list, "june": list }).to_string()),
        "(text by supervised: input text | text by supervised: input text)"
    );
}

#[test]
fn usual_layouts_of_other_data_sets_are_not_mistaken() {
    let person = |i: usize| format!("{} {}", ["Ada", "Bo", "Cy"][i % 3], "Oakenshaw".repeat(1 + i / 3));
    assert_outcome(
        |i| json!({ "Subject": format!("{} {}", topic(i), "x".repeat(i)), "Customer": person(i), "Desk": topic(i) }),
        "choice by supervised: input Subject, target Desk",
    );
    assert_outcome(
        |i| json!({ "Sent": format!("Mon, {} Jan 2026 10:{:02}:00 +0000", 1 + i % 28, i % 60), "note": sentence(i), "intent_id": i % 3 }),
        "choice by supervised: input note, target intent_id",
    );
    assert_outcome(|i| json!({ "text": sentence(i), "meta": { "set": coin(i) } }), "text by supervised: input text");
    assert_outcome(
        |i| json!({ "prompt": sentence(i), "chosen": sentence(i + 1), "rejected": sentence(i + 2) }),
        "preference by dpo: input prompt, target chosen, also read rejected",
    );
    assert_outcome(
        |i| json!({ "sentence": sentence(i), "option1": topic(i), "option2": topic(i + 1), "answer": 1 + i % 2 }),
        "choice by supervised: input sentence, input option1, input option2, target answer",
    );
    assert_outcome(
        |i| json!({ "prompt": sentence(i), "response": sentence(i + 1), "rating": 5 }),
        "chat by supervised: input prompt, target response",
    );
}
