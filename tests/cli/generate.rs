//! `generate`, `score` and `inspect`.

use super::*;

const HELLO: &str = "generate --model model --json --max-new-tokens 12 Hello";

#[test]
fn rows_are_answered_in_order_and_as_they_would_be_alone() {
    let dir = TestDir::new();
    let prompts = ["Hello", "What is steel?", "Hello"];
    let as_messages = json!({ "messages": [{ "role": "user", "content": "What is steel?" }] });
    dir.write_rows("in.jsonl", prompts.map(|prompt| json!({ "prompt": prompt })).into_iter().chain([as_messages]));
    let rows = dir.ok("generate --model model --input in.jsonl --max-new-tokens 12 --json").rows();
    let alone = |prompt| dir.ok(&format!("generate --model model --max-new-tokens 12 --json '{prompt}'")).json();
    assert_eq!(rows, ["Hello", "What is steel?", "Hello", "What is steel?"].map(alone));
    assert_ne!(rows[0], rows[1]);
    assert_eq!(rows[0].as_object().unwrap().keys().collect::<Vec<_>>(), ["text", "token_ids", "finish_reason"]);
    assert_eq!(numbers(&rows[0]["token_ids"]).len(), 12);
    assert_eq!(rows[0]["finish_reason"], "length");
}

#[test]
fn a_raw_prompt_and_a_prefill_are_the_text_that_they_stand_for() {
    let dir = TestDir::new();
    let raw = "generate --model model --json --max-new-tokens 12 --raw '<|user|>\nHello<|end|>\n<|assistant|>\nYes,'";
    assert_eq!(dir.ok(raw).json(), dir.ok(&format!("{HELLO} --prefill Yes,")).json());
    assert_ne!(dir.ok(raw).json(), dir.ok(HELLO).json());
}

#[test]
fn any_end_token_ends_a_reply_once_it_is_long_enough() {
    let dir = TestDir::new();
    let free = numbers(&dir.ok(HELLO).json()["token_ids"]);
    let end = (2..).find(|&index| !free[..index].contains(&free[index])).unwrap();
    dir.edit_json("model/generation_config.json", |config| config["eos_token_id"] = json!([5, free[end] as u32]));

    let ended = dir.ok(HELLO).json();
    assert_eq!(numbers(&ended["token_ids"]), free[..=end].to_vec());
    assert_eq!(ended["finish_reason"], "stop");
    let forced = numbers(&dir.ok(&format!("{HELLO} --min-new-tokens 12")).json()["token_ids"]);
    assert_eq!(forced.len(), 12);
    assert!(forced[..end] == free[..end]);
    assert!(!forced.contains(&free[end]));
}

#[test]
fn a_stop_string_cuts_the_reply() {
    let dir = TestDir::new();
    let long = "generate --model model --json --max-new-tokens 40 Hello";
    let free = dir.ok(long).json();
    let text = free["text"].as_str().unwrap();
    let stop = text.chars().skip(3).find(char::is_ascii_alphanumeric).unwrap();
    let cut = dir.ok(&format!("{long} --stop never-written --stop {stop}")).json();
    assert_eq!(cut["text"], json!(text.split(stop).next()));
    assert_eq!(cut["finish_reason"], "stop");
    assert!(numbers(&cut["token_ids"]).len() < 40);
}

#[test]
fn sampling_follows_its_seed_and_narrows_to_greedy() {
    let dir = TestDir::new();
    let reply_with = |flags: &str| dir.ok(&format!("{HELLO} {flags}")).json();
    assert_eq!(reply_with("--temperature 1 --seed 3"), reply_with("--temperature 1 --seed 3 --threads 1"));
    assert_ne!(reply_with("--temperature 1 --seed 3"), reply_with("--temperature 1 --seed 4"));
    assert_eq!(reply_with("--temperature 1 --top-k 1"), reply_with(""));
    assert_eq!(reply_with("--temperature 1 --top-p 0.0001"), reply_with(""));
}

#[test]
fn choices_allow_nothing_else() {
    let dir = TestDir::new();
    dir.write_rows("in.jsonl", (0..40).map(|row| json!({ "prompt": format!("row {row}") })));
    let output = dir.ok("generate --model model --input in.jsonl --temperature 5 --choice card --choice 'card lost'");
    assert_eq!(output.stdout.lines().collect::<std::collections::BTreeSet<_>>(), ["card", "card lost"].into());
}

#[test]
fn scores_have_a_log_probability_for_each_token_after_the_first() {
    let dir = TestDir::new();
    dir.write_rows("in.jsonl", ["Hello there, world.", ""].map(|text| json!({ "text": text })));
    let rows = dir.ok("score --model model --input in.jsonl --json").rows();
    let ids = numbers(&rows[0]["token_ids"]);
    let logprobs = numbers(&rows[0]["logprobs"]);
    assert_eq!(ids[0], 0.0);
    assert!(logprobs.len() + 1 == ids.len());
    assert!(logprobs.iter().all(|&value| value < 0.0));
    assert_eq!(rows[1], json!({ "token_ids": [0], "logprobs": [] }));
}

#[test]
fn inspect_describes_models_and_configs() {
    let dir = TestDir::new();
    let model = dir.ok("inspect model --json").json();
    assert_eq!(
        [&model["family"], &model["layers"], &model["end_tokens"]],
        [&json!("llama"), &json!(2), &json!([5, 4])]
    );
    assert_eq!(dir.ok("inspect task.toml --json").json()["rows"], json!({ "train": 40, "validation": 20, "test": 30 }));
    assert!(dir.ok("inspect task.toml").stdout.contains("<s><|user|>\nrow 0<|end|>\n<|assistant|>\n⟦yes<|end|>⟧"));
}

#[test]
fn a_model_without_a_template_is_prompted_plainly() {
    let dir = TestDir::new();
    dir.edit_json("model/tokenizer_config.json", |config| {
        drop(config.as_object_mut().unwrap().remove("chat_template"))
    });
    dir.ok(HELLO).assert_warns("chat template");
}

/// Each instruction set that this processor has, forced in turn, through a whole run.
#[cfg(not(any(feature = "ndarray", feature = "wgpu", feature = "cuda")))]
#[test]
fn every_instruction_set_trains_and_scores_alike() {
    let dir = TestDir::new();
    let forced = |name: &str, args: &str| CommandOutput::capture(dir.command(args).env("TEMPER_ISA", name));
    let scores = |name: &str| {
        forced(name, &format!("train task.toml --set train.steps=4 --out {name}")).ok();
        let scored = forced(name, &format!("score --model model --adapter {name} --input test.jsonl --json")).ok();
        scored.rows().iter().flat_map(|row| numbers(&row["logprobs"])).collect::<Vec<_>>()
    };
    let expected = scores("portable");
    for name in ["avx512bf16", "avx512vnni", "avx512", "avxvnni", "avx2", "neondot", "neon"] {
        if forced(name, "--version").stdout.contains(&format!("({name})")) {
            assert!(scores(name).iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-3), "{name}");
        } else {
            forced(name, HELLO).assert_refused(&["TEMPER_ISA", "portable"]);
        }
    }
}

#[test]
fn the_library_prompts_an_adapter_as_the_command_does() {
    use temper::{Adapter, GenerateOptions, Model, Precision, Prompt};

    let dir = TestDir::new();
    dir.ok("train task.toml --set train.steps=2 --set task.system=Judge. --out run");
    let expected = dir.ok("generate --model model --adapter run --as-trained --json 'row 7'").json();
    let model = Model::load(dir.path("model").to_str().unwrap(), Precision::Auto, &()).unwrap();
    let adapter = Adapter::load(dir.path("run")).unwrap();
    let prompts = [Prompt::as_trained(&adapter, "row 7")];
    let replies = model.generate(&prompts, Some(&adapter), &GenerateOptions::as_trained(&adapter), &()).unwrap();
    assert_eq!(json!(replies[0]), expected);
    assert!(["yes", "no", "maybe"].contains(&&replies[0].text[..]));
}
