//! From a user's files to what is trained: sources, prompts of several columns, marks, tools and bad rows.

use super::*;

/// Returns the text of every example that `inspect` shows for these `[task]` keys, with `rows.jsonl` as all splits.
#[track_caller]
fn trained_texts(dir: &TestDir, task: &str) -> Vec<String> {
    let splits = "train = 'rows.jsonl'\nvalidation = 'rows.jsonl'";
    dir.write("rows.toml", format!("model.source = 'model'\nmethod.kind = 'supervised'\n[task]\n{splits}\n{task}"));
    let info = dir.ok("inspect rows.toml --examples 99 --json").json();
    info["examples"].as_array().unwrap().iter().map(|example| example["text"].as_str().unwrap().to_owned()).collect()
}

/// Returns what stands between the marks of the trained spans.
fn trained_spans(text: &str) -> Vec<&str> {
    text.split(['⟦', '⟧']).skip(1).step_by(2).collect()
}

#[test]
fn a_hub_folder_gives_named_labels_and_no_unlabelled_test_rows() {
    let dir = TestDir::new();
    dir.copy(&repo_path("tests/reference/labelled"), "hub/data");
    let output = dir.ok("init hub --model model");
    assert!(output.stdout.contains("The labels are broken, late."), "{}", output.stdout);
    assert!(output.stderr.contains("left out as `task.test`"), "{}", output.stderr);
    assert_eq!(dir.ok("inspect hub.toml --json").json()["rows"], json!({ "train": 11, "validation": 1, "test": 0 }));
    dir.run("inspect hub.toml --set task.test=hub").assert_refused(&["`label` is null", "leave it out"]);
    assert_eq!(dir.ok("inspect hub.toml --set task.labels=[0,1] --json").json()["labels"], json!(["0", "1"]));

    // Each shard is a split of its own if the config parts them so.
    let shard = |number: usize| format!("hub/data/train-0000{number}-of-00002.parquet");
    let whole = dir.ok(&format!("inspect hub.toml --json --set task.train={}", shard(1)));
    assert!(whole.stderr.contains("all of them are read") && whole.json()["rows"]["train"] == 11);
    let parted =
        dir.ok(&format!("inspect hub.toml --json --set task.train={} --set task.validation={}", shard(0), shard(1)));
    assert_eq!(parted.json()["rows"], json!({ "train": 6, "validation": 6, "test": 0 }));
    fs::remove_file(dir.path(&shard(0))).unwrap();
    dir.ok("inspect hub.toml").assert_warns("only 1 of the 2 shards");
}

#[test]
fn a_prompt_of_several_columns_is_trained_evaluated_and_deployed_alike() {
    let dir = TestDir::new();
    let row = |i: usize| json!({ "premise": format!("It is {{claim}} {i}."), "claim": format!("Day {}", i % 2), "label": i % 2 });
    dir.write_rows("pairs.jsonl", (0..20).map(row));
    let output = dir.ok("init pairs.jsonl --model model --input premise --input claim --json").json();
    assert!(output["example"].as_str().unwrap().contains("premise: It is {claim} 0.\nclaim: Day 0"), "{output}");
    assert!(output["estimated_seconds"].as_f64().unwrap() > 0.0);

    dir.ok("train pairs.toml --set train.steps=2 --out run");
    let outputs = dir.read_rows("run/outputs/validation-tuned.jsonl");
    dir.write_rows(
        "typed.jsonl",
        (0..20).map(|i| json!({ "prompt": format!("premise: It is {{claim}} {i}.\nclaim: Day {}", i % 2) })),
    );
    let generate = |file: &str| dir.ok(&format!("generate --model model --adapter run --input {file} --json")).stdout;
    assert_eq!(generate("pairs.jsonl"), generate("typed.jsonl"));
    // The adapter keeps its own columns under a config that reads fewer.
    dir.ok("eval run/config.toml --adapter run --outputs again.jsonl");
    assert_eq!(dir.read_rows("again.jsonl")[0]["input"], outputs[0]["input"]);

    let with_prompt = |prompt: &str| dir.run(&format!("inspect pairs.toml --set 'task.prompt=Say {prompt}'"));
    with_prompt("{premis} {claim}").assert_refused(&["task.prompt", "did you mean `premise`?"]);
    with_prompt("{premise} {label}").assert_refused(&["would show the model the answer"]);
    assert!(with_prompt("{claim}, {{label}}: {labels}").ok().stdout.contains("Say Day 0, {label}: 0, 1"));
}

#[test]
fn a_passage_reaches_the_model_and_any_listed_answer_is_right() {
    let dir = TestDir::new();
    let answers = [
        json!(["Oslo", "in Oslo"]),
        json!({ "text": ["Oslo", "Oslo", "in Oslo"] }),
        json!({ "value": "Oslo", "aliases": ["in Oslo"] }),
    ];
    let rows = answers.iter().enumerate().map(
        |(i, answers)| json!({ "context": "It is in Oslo.", "question": format!("Where is {i}?"), "answers": answers }),
    );
    dir.write_rows("rows.jsonl", rows);
    for text in trained_texts(&dir, "kind = 'exact'") {
        assert!(text.contains("It is in Oslo.\n\nWhere is") && trained_spans(&text)[0].starts_with("Oslo"), "{text}");
    }
    dir.write_rows("replies.jsonl", ["in Oslo", "in Oslo", "Bern"].map(|text| json!({ "text": text })));
    dir.ok("eval rows.toml --split train --predictions replies.jsonl --outputs graded.jsonl");
    let scores: Vec<f64> = dir.read_rows("graded.jsonl").iter().map(|row| number(&row["score"])).collect();
    assert_eq!(scores, [1.0, 1.0, 0.0]);
}

#[test]
fn an_object_or_a_list_is_trained_as_json() {
    let dir = TestDir::new();
    dir.write("rows.jsonl", "{\"instruction\": \"Count.\", \"input\": NaN, \"output\": {\"cups\": 2, \"é\": null}}\n{\"instruction\": \"Tag.\", \"output\": [\"a\", \"b\"]}");
    let texts = trained_texts(&dir, "kind = 'chat'");
    assert!(trained_spans(&texts[0])[0].starts_with(r#"{"cups": 2, "é": null}"#), "{texts:?}");
    assert!(trained_spans(&texts[1])[0].starts_with(r#"["a", "b"]"#), "{texts:?}");
}

#[test]
fn no_marked_turn_or_row_is_trained() {
    let dir = TestDir::new();
    let marks = [
        ("loss", json!(false)),
        ("loss_mask", json!(0)),
        ("trainable", json!("False")),
        ("training", json!(false)),
        ("masked", json!(true)),
        ("weight", json!(0.0)),
    ];
    let turn = |role: &str, content: &str| json!({ "role": role, "content": content });
    let conversation = |(name, value): &(&str, Value)| {
        let mut wrong = turn("assistant", "WRONG");
        wrong[*name] = value.clone();
        json!({ "messages": [turn("user", name), wrong, turn("user", "Again."), turn("assistant", "right")] })
    };
    dir.write_rows("rows.jsonl", marks.iter().map(conversation));
    let texts = trained_texts(&dir, "kind = 'chat'");
    assert_eq!(texts.len(), marks.len());
    assert!(texts.iter().all(|text| text.contains("WRONG") && !trained_spans(text).concat().contains("WRONG")));

    let row_marks = [
        ("label", json!(false), json!(true)),
        ("label", json!("FALSE"), json!("TRUE")),
        ("kto_tag", json!(false), json!(true)),
        ("skip", json!(1), json!(0)),
    ];
    for (name, bad, good) in row_marks {
        dir.write_rows(
            "rows.jsonl",
            [
                json!({ "messages": [turn("user", "a"), turn("assistant", "WRONG")], name: bad }),
                json!({ "messages": [turn("user", "b"), turn("assistant", "right")], name: good }),
            ],
        );
        let texts = trained_texts(&dir, "kind = 'chat'");
        assert!(texts.len() == 1 && texts[0].contains("right"), "{name}: {texts:?}");
        assert_eq!(trained_texts(&dir, "kind = 'chat'\ntrain_flag = ''").len(), 2);
    }
    dir.write_rows(
        "rows.jsonl",
        [0, 1].map(|label| json!({ "prompt": format!("Is it {label}?"), "completion": "so", "label": label })),
    );
    assert_eq!(trained_texts(&dir, "kind = 'chat'\ntrain_flag = 'label'").len(), 1);
    assert_eq!(trained_texts(&dir, "kind = 'chat'").len(), 2);
    dir.ok("inspect rows.toml").assert_warns("task.train_flag");
}

#[test]
fn thoughts_and_calls_reach_the_template_as_they_were_meant() {
    let dir = TestDir::new();
    let template = "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>\
        {% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}\
        {% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}{% endfor %}\
        {% if add_generation_prompt %}<assistant>{% endif %}";
    dir.write("model/chat_template.jinja", template);
    let user = |content: &str| json!({ "role": "user", "content": content });
    let call = |arguments: Value| json!({ "role": "assistant", "tool_calls": [{ "function": { "name": "dim", "arguments": arguments } }] });
    let tools = |properties: Value| json!([{ "name": "dim", "parameters": { "properties": properties } }]);
    let encoded_twice = json!(json!(json!({ "lamp": 1 }).to_string()).to_string());
    dir.write_rows("rows.jsonl", [
        json!({ "messages": [user("a"), { "role": "assistant", "reasoning": "hm", "content": "so" }] }),
        json!({ "messages": [user("b"), { "role": "assistant", "content": [{ "type": "thinking", "thinking": "hm" }, { "text": "so" }] }] }),
        json!({ "prompt": "c", "completion": "so", "reasoning": "hm" }),
        json!({ "conversations": [user("d"), { "from": "function_call", "value": "<think>hm</think>\n{\"name\": \"dim\", \"arguments\": {\"lamp\": 1}}" }] }),
        json!({ "messages": [user("e"), call(encoded_twice)] }),
        json!({ "messages": [user("f"), call(json!({ "lamp": 1, "plant": null }))], "tools": tools(json!({ "lamp": {}, "plant": null })) }),
        json!({ "messages": [user("g"), call(json!({ "lamp": null }))], "tools": tools(json!({ "lamp": { "default": null } })) }),
    ]);
    let texts = trained_texts(&dir, "kind = 'chat'");
    let expected = [
        "(hm)so",
        "(hm)so",
        "(hm)so",
        r#"<think>hm</think>{"lamp": 1}"#,
        r#"{"lamp": 1}"#,
        r#"{"lamp": 1}"#,
        r#"{"lamp": null}"#,
    ];
    assert_eq!(texts.len(), expected.len());
    for (text, expected) in texts.iter().zip(expected) {
        assert!(trained_spans(text)[0].starts_with(expected) && !text.contains("plant"), "{text}");
    }
    assert!(texts[6].contains(r#"{"default": null}"#));
}

#[test]
fn bad_rows_of_every_kind_are_reported_together_and_one_key_skips_them() {
    let dir = TestDir::new();
    let long = json!({ "text": "long ".repeat(2000), "label": "no" });
    dir.write(
        "train.jsonl",
        format!(
            "{}{{\"text\": \"cut\n{{\"text\": \"a\", \"label\": \" \"}}\n{long}\n{long}\n",
            dir.text("train.jsonl")
        ),
    );
    dir.write("test.jsonl", format!("{}{{\"text\": \"b\", \"label\": \"yess\"}}", dir.text("test.jsonl")));
    let places = ["train.jsonl, line 41", "train.jsonl, line 42: `label` is empty", "test.jsonl, line 31"];
    dir.run("inspect task.toml").assert_refused(&[&places[..], &["3 rows", "task.skip_bad_rows"]].concat());

    let skipping = dir.ok("inspect task.toml --set task.skip_bad_rows=true --json");
    skipping.assert_warns("5 bad rows are skipped");
    assert!(places.iter().chain(&["line 44: the prompt is too long"]).all(|place| skipping.stderr.contains(place)));
    assert_eq!(skipping.json()["rows"], json!({ "train": 40, "validation": 20, "test": 30 }));

    dir.write("test.jsonl", format!("{long}\n{}\n{long}\n", json!({ "text": "c", "label": "no" })));
    dir.run("eval task.toml --set \"task.labels=['no','yes']\"").assert_refused(&[
        "2 rows",
        "line 1: the prompt",
        "line 3: the prompt",
    ]);
}

#[test]
fn without_a_terminal_a_question_gives_commands_that_work() {
    let dir = TestDir::new();
    let rows: String = (0..12)
        .map(|i| format!("It is day {i} of the trip.,{},{}\n", ["sun", "rain"][i % 2], ["up", "down"][i / 6]))
        .collect();
    dir.write("it's.csv", format!("note,-sky,the mood\n{rows}"));
    let refusal = dir.run("init \"it's.csv\" --model model");
    refusal.assert_refused(&["what the model is to learn"]);
    assert!(!dir.path("it's.toml").exists());
    let commands: Vec<&str> = refusal.stderr.lines().filter_map(|line| Some(line.split_once(" init ")?.1)).collect();
    for (arguments, labels) in commands.iter().zip([["rain", "sun"], ["down", "up"]]) {
        assert_eq!(
            dir.ok(&format!("init {arguments} --json --out {}.toml", labels[0])).json()["labels"],
            json!(labels)
        );
    }
    assert_eq!(commands.len(), 2);
}
