//! Conversations in every layout, as the model sees them.

use super::*;

const PLAIN: &str = "--set model.template=plain";

/// Runs `temper inspect` on a chat task whose rows are in `file`.
fn inspect(dir: &TestDir, file: &str, keys: &str) -> CommandOutput {
    dir.run(&format!("inspect chat.toml --json --set task.train={file} --set task.validation={file} {keys}"))
}

/// Returns `row` as the model sees it, with its trained tokens in `⟦⟧`.
fn rendered(row: Value, keys: &str) -> String {
    let dir = TestDir::with_chats();
    dir.write_rows("rows.jsonl", [row]);
    inspect(&dir, "rows.jsonl", keys).ok().json()["examples"][0]["text"].as_str().unwrap().to_owned()
}

/// Returns messages with these texts, in which the user and the assistant take turns.
fn turns(texts: &[&str]) -> Value {
    let turn = |(index, text)| json!({ "role": if index % 2 == 0 { "user" } else { "assistant" }, "content": text });
    texts.iter().enumerate().map(turn).collect()
}

#[test]
fn every_layout_gives_the_same_sample() {
    let mut messages = turns(&["Add\n\n1 2", "3"]);
    messages.as_array_mut().unwrap().insert(0, json!({ "role": "System ", "content": "S" }));
    for (row, keys) in [
        (json!({ "messages": messages }), ""),
        (json!({ "Messages ": messages.to_string() }), ""),
        (json!({ "dialogue": messages }), "--set task.input=dialogue"),
        (
            json!({ "system": "S", "conversations": [{ "from": "Human", "value": "Add\n\n1 2" }, { "from": "gpt", "value": 3 }] }),
            "",
        ),
        (json!({ "instruction": "Add", "input": "1 2", "output": "3", "text": "unused" }), "--set task.system=S"),
        (json!({ "prompt": "Add\n\n1 2", "completion": 3, "system": "S" }), "--set task.system=other"),
        (json!({ "prompt": [messages[0], messages[1]], "completion": [messages[2]] }), ""),
        (json!({ "question": "Add", "context": "1 2", "answer": 3, "label": "x" }), "--set task.system=S"),
        (
            json!({ "Instruction": "Add", "Input": "1 2", "Output": 3 }),
            "--set task.system=S --set task.input=Instruction",
        ),
        (json!({ "instruction": "", "input": "Add\n\n1 2", "output": "3" }), "--set task.system=S"),
        (json!({ "messages": [messages[0], messages[1]], "completion": "3" }), ""),
        (json!({ "dialogue": messages, "label": "good" }), "--set task.input=dialogue"),
        (json!({ "q": "Add\n\n1 2", "a": "3" }), "--set task.system=S --set task.input=q --set task.target=a"),
    ] {
        assert_eq!(
            rendered(row, keys),
            "<s><|system|>\nS<|end|>\n<|user|>\nAdd\n\n1 2<|end|>\n<|assistant|>\n⟦3<|end|>⟧\n"
        );
    }
}

#[test]
fn parquet_and_csv_hold_conversations_too() {
    let dir = TestDir::with_chats();
    let cells = dir.read_rows("chat.jsonl").into_iter().map(|row| row["messages"].to_string().replace('"', "\"\""));
    dir.write("rows.csv", format!("messages\n{}", cells.map(|cell| format!("\"{cell}\"\n")).collect::<String>()));
    let examples = |file: &str| inspect(&dir, file, "--examples 2").ok().json()["examples"].clone();
    assert!(examples("rows.csv") == examples("chat.jsonl"));
    assert!(examples(&quoted_repo_path("tests/reference/rows.parquet")) == examples("chat.jsonl"));
}

#[test]
fn only_unmasked_replies_are_trained_and_by_position() {
    let mut messages = turns(&["yes", "no", "<|assistant|>\nyes<|end|>", "yes"]);
    messages[1]["mask"] = json!(1);
    let row = json!({ "messages": messages });
    let start = "<s><|user|>\nyes<|end|>\n<|assistant|>\nno<|end|>\n<|user|>\n<|assistant|>\nyes<|end|><|end|>\n<|assistant|>\n";
    assert_eq!(rendered(row.clone(), ""), format!("{start}⟦yes<|end|>⟧\n"));
    let all = rendered(row, "--set method.mask_prompt=false");
    assert!(all.starts_with("<s>⟦<|user|>\nyes<|end|>\n<|assistant|>\n⟧no<|end|>⟦\n<|user|>"), "{all}");
    assert!(all.ends_with("\n⟧"), "{all}");
    let alpaca = json!({ "instruction": " c ", "output": "d\n", "history": [["a", "b"]] });
    assert_eq!(rendered(alpaca, PLAIN), "<s>User: a\n\nAssistant:⟦ b<|end|>⟧User: c\n\nAssistant:⟦ d<|end|>⟧");
}

#[test]
fn tool_calls_are_trained_whether_or_not_the_template_knows_them() {
    let dir = TestDir::with_chats();
    let call = json!({ "name": "f", "arguments": { "x": "<é>" } });
    let turns = [("human", "q"), ("function_call", &call.to_string()), ("observation", "7"), ("gpt", "a")];
    let row = json!({ "conversations": turns.map(|(from, value)| json!({ "from": from, "value": value })), "tools": "[{\"name\": \"f\"}]" });
    let expected = "<s>Tools: [{\"name\": \"f\"}]\n\nUser: q\n\nAssistant:⟦ [{\"name\": \"f\", \"arguments\": {\"x\": \"<é>\"}}]<|end|>⟧\
        Tool: 7\n\nAssistant:⟦ a<|end|>⟧";
    assert_eq!(rendered(row.clone(), PLAIN), expected);

    dir.write_rows("rows.jsonl", [row]);
    inspect(&dir, "rows.jsonl", "").assert_warns("ignores the `tools` of 1 rows");
    dir.write(
        "own.jinja",
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls %}{{ call.function.name }}\
         {{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}",
    );
    let shown = inspect(&dir, "rows.jsonl", "--set model.template=own.jinja").ok().json();
    assert_eq!(
        shown["examples"][0]["text"],
        "[user]q<|end|>[assistant]⟦f{\"x\": \"<é>\"}<|end|>⟧[tool]7<|end|>[assistant]⟦a<|end|>⟧"
    );
    dir.write("deaf.jinja", "{% for m in messages if m.role != 'tool' %}{{ m.content }}{{ eos_token }}{% endfor %}");
    inspect(&dir, "rows.jsonl", "--set model.template=deaf.jinja")
        .assert_warns("leaves text out of 1 rows, the first time from turn 3");
    dir.write("endless.jinja", "{% for m in messages %}{{ m.content }}\n{% endfor %}");
    inspect(&dir, "chat.jsonl", "--set model.template=endless.jinja").assert_warns("cannot learn to stop");
}

#[test]
fn long_rows_follow_their_rule_and_are_counted() {
    let dir = TestDir::with_chats();
    let long = "steel ".repeat(40);
    let rows = [["a", "b"], ["a", &long], [&long, "b"]].map(|texts| json!({ "messages": turns(&texts) }));
    dir.write_rows("rows.jsonl", rows);
    let with_too_long =
        |rule: &str| inspect(&dir, "rows.jsonl", &format!("--set train.max_length=30 --set method.too_long={rule}"));
    with_too_long("cut").assert_warns("2 of 3 train rows have more than 30 tokens: 1 are cut short and 1 left out");
    let cut = &with_too_long("cut").json()["examples"][1];
    assert_eq!(cut["token_ids"].as_array().unwrap().len(), 30);
    assert_eq!(cut["text"].as_str().unwrap().matches("<|end|>").count(), 1);
    with_too_long("drop").assert_warns("0 are cut short and 2 left out");
    with_too_long("refuse").assert_refused(&["rows.jsonl, line 2", "the limit is 30"]);
}

#[test]
fn branches_of_a_conversation_stay_in_one_split_and_repeats_are_noticed() {
    let dir = TestDir::with_chats();
    let row = |index: usize| json!({ "messages": turns(&[&format!("tree {}", index / 3), "a", &format!("branch {index}"), "b"]) });
    dir.write_rows("rows.jsonl", (0..50).map(row));
    dir.write_rows("test.jsonl", [row(7), row(70)]);
    let shown =
        dir.ok("inspect chat.toml --json --set task.train=rows.jsonl --set task.validation= --examples 99").json();
    let texts = shown["examples"]
        .as_array()
        .unwrap()
        .iter()
        .map(|example| example["text"].as_str().unwrap())
        .collect::<Vec<_>>();
    let branches = |tree: usize| texts.iter().filter(|text| text.contains(&format!("tree {tree}<"))).count();
    assert!(texts.len() < 46);
    assert!((0..16).all(|tree| branches(tree) % 3 == 0));
    let output = inspect(&dir, "rows.jsonl", "--set task.test=test.jsonl");
    assert!(output.stderr.contains("Left out: 1 training rows that repeat"), "{}", output.stderr);
}

#[test]
fn a_bad_conversation_is_named_by_its_line_and_turn() {
    let dir = TestDir::with_chats();
    let good = json!({ "messages": turns(&["a", "b"]) });
    let user = json!({ "role": "user", "content": "a" });
    for (row, part) in [
        (json!({ "messages": [user, { "role": "asistant", "content": "b" }] }), "did you mean `assistant`"),
        (json!({ "messages": [user, { "role": "assistant" }] }), "turn 2 has no `content`"),
        (json!({ "messages": turns(&["a", " "]) }), "turn 2 is an empty reply"),
        (json!({ "messages": [{ "role": "user", "content": [{ "type": "image" }] }] }), "not text"),
        (json!({ "messages": [user, { "from": "function_call", "value": "f(" }] }), "tool call"),
        (json!({ "messages": "hello" }), "no JSON list"),
        (json!({ "text": "hello" }), "holds no conversation"),
    ] {
        dir.write_rows("rows.jsonl", [good.clone(), row]);
        inspect(&dir, "rows.jsonl", "").assert_refused(&["rows.jsonl, line 2", part]);
    }
    dir.write_rows("rows.jsonl", [good, json!({ "messages": [user] })]);
    inspect(&dir, "rows.jsonl", "").ok().assert_warns("1 rows have no reply to learn from");
}
