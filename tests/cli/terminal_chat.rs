//! `chat`, with its messages on standard input.

use super::*;

fn run_chat(dir: &TestDir, flags: &str, input: &str) -> CommandOutput {
    dir.write("input.txt", input);
    CommandOutput::capture(dir.command(&format!("chat {flags}")).stdin(fs::File::open(dir.path("input.txt")).unwrap()))
}

#[test]
fn each_reply_is_that_of_generate_to_the_conversation_so_far() {
    let dir = TestDir::new();
    let input = "Hi\r\nMistake\n/undo\n\nTwo\\\nlines\n/clear\nHi\n/exit\nUnread\n";
    let replies = run_chat(&dir, "--model model --system Brief --max-new-tokens 12 --json", input).ok().rows();
    assert_eq!(replies.len(), 4);
    assert_eq!(replies[3], replies[0]);

    let turn = |role: &str, content: &Value| json!({ "role": role, "content": content });
    let turns =
        [turn("user", &json!("Hi")), turn("assistant", &replies[0]["text"]), turn("user", &json!("Two\nlines"))];
    dir.write_rows("turns.jsonl", [json!({ "messages": turns })]);
    assert_eq!(
        dir.ok("generate --model model --system Brief --max-new-tokens 12 --input turns.jsonl --json").json(),
        replies[2]
    );

    // What is streamed is the same text, in which no control character can drive the terminal.
    let streamed = run_chat(&dir, "--model model --system Brief --max-new-tokens 12", "Hi\n").ok().stdout;
    let escape =
        |c: char| if c.is_control() && !"\n\t".contains(c) { c.escape_default().to_string() } else { c.into() };
    assert_eq!(streamed, replies[0]["text"].as_str().unwrap().chars().map(escape).collect::<String>() + "\n");
    run_chat(&dir, "--model model", "/claer\n").assert_refused(&["/clear"]);
    run_chat(&dir, "--model model", "/compare\n").assert_refused(&["--adapter"]);
}

#[test]
fn the_base_model_answers_the_same_prompt_beside_the_adapter() {
    let dir = TestDir::new();
    dir.ok("train task.toml --out run");
    let [base, tuned] = ["base", "tuned"].map(|name| dir.read_rows(&format!("run/outputs/test-{name}.jsonl")));
    assert_ne!(base[1]["text"], tuned[1]["text"]);
    let output = run_chat(&dir, "--adapter run", "row 200\n/compare\nrow 201\n").ok();
    let text = |row: &Value| row["text"].as_str().unwrap().to_owned();
    assert_eq!(
        output.stdout,
        format!("{}\n[adapter] {}\n[base] {}\n", text(&tuned[0]), text(&tuned[1]), text(&base[1]))
    );

    let dir = classification::with_topics();
    dir.ok("train head.toml --out run");
    let line = run_chat(&dir, "--adapter run --compare --json", "iron zinc\n").ok().json();
    assert_eq!(line["text"], "metal");
    assert!(line["base"]["text"].is_string());
}
