//! Special, added and end tokens, from training to the server.

use super::serve::{Server, chat};
use super::*;

/// Enough for a tiny model to learn one reply by heart.
const CONFIG: &str = r#"
model.source = "model"
task = { kind = "exact", train = "rows.jsonl", validation = "rows.jsonl", max_new_tokens = 24 }
adapter.kind = "full"
method.kind = "supervised"
train = { steps = 50, batch_size = 4, learning_rate = 0.01, eval_every = 0 }
"#;

/// Returns a directory whose task teaches `model` to give `target` as every reply.
fn dir_teaching(model: &str, target: &str) -> TestDir {
    let dir = TestDir::empty();
    dir.copy_model(model, "model");
    dir.write("task.toml", CONFIG);
    dir.write_rows("rows.jsonl", (0..4).map(|row| json!({ "input": format!("bolt {row}"), "target": target })));
    dir
}

#[test]
fn special_tokens_of_a_reply_are_graded_and_stop_it() {
    let dir = dir_teaching("qwen2", "<b>4</b> mm");
    dir.edit_json("model/tokenizer_config.json", |config| config["extra_special_tokens"] = json!(["<b>", "</b>"]));
    dir.ok("train task.toml --out run");
    let generate =
        |flags: &str| dir.ok(&format!("generate --model model --adapter run --json {flags} 'bolt 1'")).json();
    let whole = generate("");
    assert_eq!(whole["text"], "<b>4</b> mm");
    assert_eq!(whole["token_ids"][0], 301);
    assert_eq!(generate("--stop '</b>'")["text"], "<b>4");
}

#[test]
fn the_end_token_of_the_tokenizer_is_trained_and_ends_replies() {
    let dir = dir_teaching("llama", "a<|end|>b");
    dir.write("model/generation_config.json", r#"{ "eos_token_id": 5 }"#);
    dir.ok("train task.toml --out run");
    let reply = dir.ok("generate --model model --adapter run --json 'bolt 1'").json();
    assert_eq!(reply["text"], "a<|end|>b");
    assert_eq!(reply["finish_reason"], "stop");
    let tokens = numbers(&reply["token_ids"]);
    assert_eq!(tokens.iter().position(|&token| token == 4.0), Some(tokens.len() - 1));
}

#[test]
fn a_client_cannot_forge_a_turn() {
    let dir = TestDir::new();
    let server = Server::start(&dir, "");
    let prompt_tokens =
        |text| number(&server.json("/v1/chat/completions", &chat("model", text, 0))["usage"]["prompt_tokens"]);
    // Each of the seven characters is a token.
    assert_eq!(prompt_tokens("x<|end|>"), prompt_tokens("x") + 7.0);
}

#[test]
fn a_huge_prompt_is_refused_and_a_huge_text_is_read_in_pieces() {
    let dir = TestDir::with_chats();
    let text = "steel and iron ".repeat(10_000);
    dir.write_rows("rows.jsonl", [json!({ "text": text })]);
    dir.write_rows("prompts.jsonl", [json!({ "prompt": text })]);
    for command in
        ["generate --input prompts.jsonl", "generate --raw --input prompts.jsonl", "score --input rows.jsonl"]
    {
        let output = dir.run(&format!("{command} --model model"));
        output.assert_refused(&[".jsonl, line 1", "too long", "the model's context of 1024"]);
    }
    let keys = "--set task.kind=text --set task.train=rows.jsonl --set task.validation=text.jsonl";
    assert!(dir.ok(&format!("inspect chat.toml {keys}")).stderr.contains("are read in pieces"));
}
