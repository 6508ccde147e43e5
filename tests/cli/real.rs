//! SmolLM2-135M-Instruct, which is downloaded if need be. The long runs also need the files of `docs/results.md`.

use super::*;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Puts one part of what `transformers` computed through a command, and pairs its rows with the command's.
fn beside_reference(part: &str, command: &str) -> (Value, Vec<(Value, Value)>) {
    let reference: Value =
        serde_json::from_slice(&fs::read(repo_path("tests/reference/smollm2.json")).unwrap()).unwrap();
    let (desk, expected) = (TestDir::empty(), reference[part].as_array().unwrap().clone());
    desk.write_rows("in.jsonl", expected.clone());
    let found =
        CommandOutput::capture(&mut desk.online_command(&format!("{command} --model {MODEL} --input in.jsonl --json")))
            .ok()
            .rows();
    assert_eq!(found.len(), expected.len());
    found.iter().zip(&expected).for_each(|(found, expected)| assert_eq!(found["token_ids"], expected["token_ids"]));
    (reference, found.into_iter().zip(expected).collect())
}

/// The error of each token's log-probability, and the mean error of `transformers` in bf16.
fn errors(precision: &str) -> (Vec<f64>, f64) {
    let (reference, rows) = beside_reference("scores", &format!("score --precision {precision}"));
    let pairs = rows
        .iter()
        .flat_map(|(found, expected)| numbers(&found["logprobs"]).into_iter().zip(numbers(&expected["logprobs"])));
    (pairs.map(|(found, expected)| (found - expected).abs()).collect(), number(&reference["bf16_mean_error"]))
}

#[test]
#[ignore = "needs the real model"]
fn quick_f32_log_probabilities_match_transformers() {
    let (errors, _) = errors("f32");
    println!("largest error of {} tokens: {:e}", errors.len(), errors.iter().copied().fold(0.0, f64::max));
    assert!(errors.len() > 100 && errors.iter().all(|&error| error <= 1e-3));
}

#[test]
#[ignore = "needs the real model"]
fn quick_bf16_is_as_close_as_that_of_transformers() {
    let (errors, allowed) = errors("bf16");
    let mean = errors.iter().sum::<f64>() / errors.len() as f64;
    println!("mean error {mean:.4}, against {allowed:.4}");
    assert!(mean <= allowed);
}

#[test]
#[ignore = "needs the real model"]
fn quick_int8_raises_the_perplexity_by_under_two_percent() {
    let (_, rows) = beside_reference("scores", "score --precision int8");
    let losses = rows
        .iter()
        .flat_map(|(found, expected)| numbers(&expected["logprobs"]).into_iter().zip(numbers(&found["logprobs"])));
    let losses = Vec::from_iter(losses.map(|(exact, found)| exact - found));
    let ratio = (losses.iter().sum::<f64>() / losses.len() as f64).exp();
    println!("perplexity times {ratio:.4}");
    assert!(ratio < 1.02);
}

#[test]
#[ignore = "needs the real model"]
fn quick_greedy_replies_match_transformers() {
    let (_, rows) = beside_reference("generations", "generate --precision f32 --max-new-tokens 48");
    rows.iter().for_each(|(found, expected)| assert_eq!(found["text"], expected["text"]));
}

/// Trains a shipped config, and returns its summary.
fn train(name: &str) -> Value {
    let desk = TestDir::empty();
    println!(
        "{}",
        CommandOutput::capture(desk.online_command("train --out run").arg(repo_path(&format!("configs/{name}.toml"))))
            .ok()
            .stdout
    );
    desk.json("run/summary.json")
}

#[test]
#[ignore = "needs the real model"]
fn quick_the_quickstart_proves_a_gain_and_ships_it() {
    let desk = TestDir::empty();
    CommandOutput::capture(desk.online_command("train --out run").arg(repo_path("configs/quickstart.toml"))).ok();
    let summary = desk.json("run/summary.json");
    assert!(
        number(&summary["difference"]["low"]) > 0.1 && number(&summary["unconstrained_agreement"]) >= 0.97,
        "{summary}"
    );

    let rows = quoted_repo_path("datasets/support/test.jsonl");
    let generated = CommandOutput::capture(
        &mut desk.online_command(&format!("generate --model {MODEL} --adapter run --input {rows} --json")),
    );
    let texts = |rows: Vec<Value>| Vec::from_iter(rows.into_iter().map(|mut row| row["text"].take()));
    assert_eq!(texts(generated.ok().rows()), texts(json_lines(&desk.text("run/outputs/test-tuned.jsonl"))));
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
    let desk = TestDir::empty();
    CommandOutput::capture(desk.online_command("train --out run").arg(repo_path("configs/chat.toml"))).ok();
    let replies = json_lines(&desk.text("run/outputs/validation-tuned.jsonl"));
    let is_closed = |row: &&Value| row["finish_reason"] == "stop" && row["text"].as_str().unwrap().ends_with("!!!");
    assert!(replies.iter().filter(is_closed).count() * 5 >= replies.len() * 4 && replies.len() == 50);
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
    let desk = TestDir::empty();
    let run = |words: &str| CommandOutput::capture(&mut desk.online_command(words)).ok();
    let config = |name: &str| {
        shlex::try_quote(repo_path(&format!("configs/{name}.toml")).to_str().unwrap()).unwrap().into_owned()
    };
    let tuned = |folder: &str| number(&desk.json(&format!("{folder}/summary.json"))["tuned"]["score"]);
    let arc = fs::read_to_string(repo_path("data/arc/ARC-Easy-test.jsonl")).unwrap();
    desk.write_rows("arc.jsonl", json_lines(&arc).into_iter().take(ROUTED));
    let experts = [("topics", ""), ("reviews", ""), ("arc", "--set task.test=arc.jsonl")];
    for (name, flags) in experts {
        run(&format!("train {} {flags} --out experts/{name}", config(name)));
    }
    assert!(number(&desk.json("experts/topics/summary.json")["difference"]["mean"]) >= 0.15);

    run(&format!("train {} --set 'adapter.experts=[\"experts\"]' --out searched", config("few-shot")));
    run(&format!("mix --model {MODEL} experts/arc experts/reviews experts/topics --prompt-from topics --out uniform"));
    let uniform = number(&run(&format!("eval {} --adapter uniform --json", config("few-shot"))).json()["score"]);
    println!("expert {}, searched mix {}, uniform mix {uniform}", tuned("experts/topics"), tuned("searched"));
    assert!(tuned("searched") > uniform && tuned("searched") >= tuned("experts/topics") - 0.05);

    run("classifier experts");
    let tested = |name: &str| {
        json_lines(&desk.text(&format!("experts/{name}/outputs/test-base.jsonl"))).into_iter().take(ROUTED)
    };
    desk.write_rows(
        "mixed.jsonl",
        experts.iter().flat_map(|(name, _)| tested(name)).map(|row| json!({ "prompt": row["input"] })),
    );
    let rows =
        run(&format!("generate --model {MODEL} --experts experts --input mixed.jsonl --max-new-tokens 1 --json"))
            .rows();
    let right = rows.iter().enumerate().filter(|(index, row)| row["expert"] == experts[index / ROUTED].0).count();
    println!("{right} of {} rows went to their own expert", rows.len());
    assert!(rows.len() == 3 * ROUTED && right * 10 >= rows.len() * 9);
}
