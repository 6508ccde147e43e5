//! SmolLM2-135M-Instruct, which is downloaded if need be. The long runs also need the files of
//! `docs/guides/public-data.md`.

use super::*;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Returns what `transformers` computed with the model.
fn reference() -> Value {
    serde_json::from_slice(&fs::read(repo_path("tests/reference/smollm2.json")).unwrap()).unwrap()
}

/// What Temper and `transformers` gave for the same input.
struct Pair<T> {
    found: T,
    expected: T,
}

/// Puts the rows of one `part` of the reference through a `command`, and asserts that the token ids agree.
fn run_on_reference(part: &str, command: &str) -> Vec<Pair<Value>> {
    let dir = TestDir::empty();
    let expected = reference()[part].as_array().unwrap().clone();
    dir.write_rows("in.jsonl", expected.clone());
    let args = format!("{command} --model {MODEL} --input in.jsonl --json");
    let found = CommandOutput::capture(&mut dir.online_command(&args)).ok().rows();
    assert_eq!(column(&found, "token_ids"), column(&expected, "token_ids"));
    found.into_iter().zip(expected).map(|(found, expected)| Pair { found, expected }).collect()
}

/// Returns the log-probability of every token of the reference's texts.
fn token_logprobs(precision: &str) -> Vec<Pair<f64>> {
    let mut tokens = Vec::new();
    for row in run_on_reference("scores", &format!("score --precision {precision}")) {
        let pairs = numbers(&row.found["logprobs"]).into_iter().zip(numbers(&row.expected["logprobs"]));
        tokens.extend(pairs.map(|(found, expected)| Pair { found, expected }));
    }
    tokens
}

fn absolute_errors(precision: &str) -> Vec<f64> {
    token_logprobs(precision).iter().map(|token| (token.found - token.expected).abs()).collect()
}

#[test]
#[ignore = "needs the real model"]
fn quick_f32_log_probabilities_match_transformers() {
    let errors = absolute_errors("f32");
    println!("largest error of {} tokens: {:e}", errors.len(), errors.iter().copied().fold(0.0, f64::max));
    assert!(errors.len() > 100);
    assert!(errors.iter().all(|&error| error <= 1e-3));
}

#[test]
#[ignore = "needs the real model"]
fn quick_bf16_is_as_close_as_that_of_transformers() {
    let errors = absolute_errors("bf16");
    let allowed = number(&reference()["bf16_mean_error"]);
    let mean = errors.iter().sum::<f64>() / errors.len() as f64;
    println!("mean error {mean:.4}, against {allowed:.4}");
    assert!(mean <= allowed);
}

#[test]
#[ignore = "needs the real model"]
fn quick_int8_raises_the_perplexity_by_under_two_percent() {
    let losses: Vec<f64> = token_logprobs("int8").iter().map(|token| token.expected - token.found).collect();
    let ratio = (losses.iter().sum::<f64>() / losses.len() as f64).exp();
    println!("perplexity times {ratio:.4}");
    assert!(ratio < 1.02);
}

#[test]
#[ignore = "needs the real model"]
fn quick_greedy_replies_match_transformers() {
    for row in run_on_reference("generations", "generate --precision f32 --max-new-tokens 48") {
        assert_eq!(row.found["text"], row.expected["text"]);
    }
}

/// Trains a shipped config, and returns its summary.
fn train(name: &str) -> Value {
    let dir = TestDir::empty();
    println!(
        "{}",
        CommandOutput::capture(dir.online_command("train --out run").arg(repo_path(&format!("configs/{name}.toml"))))
            .ok()
            .stdout
    );
    dir.json("run/summary.json")
}

#[test]
#[ignore = "needs the real model"]
fn long_the_quickstart_proves_a_gain_and_ships_it() {
    let dir = TestDir::empty();
    CommandOutput::capture(dir.online_command("train --out run").arg(repo_path("configs/quickstart.toml"))).ok();
    let summary = dir.json("run/summary.json");
    assert!(number(&summary["difference"]["low"]) > 0.1, "{summary}");
    assert!(number(&summary["unconstrained_agreement"]) >= 0.97, "{summary}");

    let rows = quoted_repo_path("datasets/support/test.jsonl");
    let generated = CommandOutput::capture(
        &mut dir.online_command(&format!("generate --model {MODEL} --adapter run --input {rows} --json")),
    );
    assert_eq!(column(&generated.ok().rows(), "text"), column(&dir.read_rows("run/outputs/test-tuned.jsonl"), "text"));
}

#[test]
#[ignore = "needs the real model and data/topics"]
fn long_topics_are_learned() {
    assert!(number(&train("topics")["tuned"]["score"]) >= 0.72);
}

#[test]
#[ignore = "needs the real model and data/topics"]
fn long_topics_are_learned_from_their_labels() {
    assert!(number(&train("topics-supervised")["tuned"]["score"]) >= 0.82);
}

#[test]
#[ignore = "needs the real model and data/messages_gsm8k"]
fn long_a_lora_learns_to_close_its_replies() {
    let dir = TestDir::empty();
    CommandOutput::capture(dir.online_command("train --out run").arg(repo_path("configs/chat.toml"))).ok();
    let replies = dir.read_rows("run/outputs/validation-tuned.jsonl");
    let is_closed = |row: &&Value| row["finish_reason"] == "stop" && row["text"].as_str().unwrap().ends_with("!!!");
    assert!(replies.iter().filter(is_closed).count() * 5 >= replies.len() * 4);
    assert_eq!(replies.len(), 50);
}

#[test]
#[ignore = "needs the real model and data/reviews"]
fn long_free_replies_are_learned() {
    assert!(number(&train("reviews")["difference"]["mean"]) >= 0.1);
}

#[test]
#[ignore = "needs the real model, data/topics, data/reviews and data/arc"]
fn long_experts_are_searched_and_dispatched() {
    const ROUTED: usize = 300;
    let dir = TestDir::empty();
    let run = |args: &str| CommandOutput::capture(&mut dir.online_command(args)).ok();
    let config = |name: &str| quoted_repo_path(&format!("configs/{name}.toml"));
    let tuned = |folder: &str| number(&dir.json(&format!("{folder}/summary.json"))["tuned"]["score"]);
    let arc = fs::read_to_string(repo_path("data/arc/ARC-Easy-test.jsonl")).unwrap();
    dir.write_rows("arc.jsonl", json_lines(&arc).into_iter().take(ROUTED));
    let experts = ["topics", "reviews", "arc"];
    for name in experts {
        let flags = if name == "arc" { "--set task.test=arc.jsonl --set train.steps=40" } else { "" };
        run(&format!("train {} --set model.source={MODEL} {flags} --out experts/{name}", config(name)));
    }
    assert!(number(&dir.json("experts/topics/summary.json")["difference"]["mean"]) >= 0.15);

    run(&format!("train {} --set 'adapter.experts=[\"experts\"]' --out searched", config("few-shot")));
    run(&format!("mix --model {MODEL} experts/arc experts/reviews experts/topics --prompt-from topics --out uniform"));
    let uniform = number(&run(&format!("eval {} --adapter uniform --json", config("few-shot"))).json()["score"]);
    println!("expert {}, searched mix {}, uniform mix {uniform}", tuned("experts/topics"), tuned("searched"));
    assert!(tuned("searched") > uniform);
    assert!(tuned("searched") >= tuned("experts/topics") - 0.05);

    run("classifier experts");
    let tested =
        |name: &str| dir.read_rows(&format!("experts/{name}/outputs/test-base.jsonl")).into_iter().take(ROUTED);
    dir.write_rows(
        "mixed.jsonl",
        experts.iter().flat_map(|name| tested(name)).map(|row| json!({ "prompt": row["input"] })),
    );
    let rows =
        run(&format!("generate --model {MODEL} --experts experts --input mixed.jsonl --max-new-tokens 1 --json"))
            .rows();
    let right = rows.iter().enumerate().filter(|(index, row)| row["expert"] == experts[index / ROUTED]).count();
    println!("{right} of {} rows went to their own expert", rows.len());
    assert!(rows.len() == 3 * ROUTED);
    assert!(right * 10 >= rows.len() * 9);
}
