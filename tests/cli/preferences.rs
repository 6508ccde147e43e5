//! DPO, and the layouts of preference pairs.

use super::*;

const CONFIG: &str = "model.source = 'model'
task = { kind = 'preference', train = 'pairs.jsonl', test = 'held-out.jsonl', max_new_tokens = 4 }
train = { steps = 8, batch_size = 4, learning_rate = 0.003, eval_every = 4 }";

fn pair(index: usize) -> Value {
    let chosen = ["Yes, it is.", "Yes, very."][index % 2];
    json!({ "prompt": format!("Is bar {index} hot?"), "chosen": chosen, "rejected": "No." })
}

/// Returns a directory with the preference task `pairs.toml`, in which agreeing is always preferred.
pub fn with_pairs() -> TestDir {
    let dir = TestDir::new();
    dir.write("pairs.toml", CONFIG);
    dir.write_rows("pairs.jsonl", (0..40).map(pair));
    dir.write_rows("held-out.jsonl", (100..130).map(pair));
    dir
}

#[test]
fn ten_steps_follow_the_losses_of_trl() {
    let dir = with_pairs();
    let reference: Value = serde_json::from_slice(&fs::read(repo_path("tests/reference/dpo.json")).unwrap()).unwrap();
    dir.write_rows("trl.jsonl", reference["pairs"].as_array().unwrap().clone());
    dir.write("trl.jinja", reference["template"].as_str().unwrap());
    let train = format!(
        "train pairs.toml --set task.train=trl.jsonl --set task.validation=trl.jsonl --set model.template=trl.jinja \
         --set model.precision=f32 --set method.beta={} --set train.steps=10 --set train.generate_rows=0",
        reference["beta"]
    );
    let start = quoted_repo_path("tests/reference/peft-plain");
    let lora = format!("--set adapter.rank=2 --set adapter.alpha=3 --set adapter.start={start}");
    for (kind, flags) in [("full", ""), ("lora", lora.as_str())] {
        let rate = &reference["rates"][kind];
        dir.ok(&format!("{train} {flags} --set adapter.kind={kind} --set train.learning_rate={rate} --out {kind}"));
        for key in ["loss", "reward_chosen", "reward_margin"] {
            let max_diff = max_abs_diff(&dir.logged(kind, key), &numbers(&reference[kind][key]));
            println!("{kind} {key}: {max_diff:.1e}");
            assert!(max_diff < 1e-4, "{kind} {key}: {:?}", dir.logged(kind, key));
        }
    }
}

#[test]
fn a_preference_is_learned_and_reported_with_the_length_of_the_replies() {
    let dir = with_pairs();
    let output = dir.ok("train pairs.toml --out run");
    let summary = dir.json("run/summary.json");
    assert_eq!(summary["metric"], "preference_accuracy");
    assert_eq!(summary["base"], json!({ "score": 0.5, "n": 30 }));
    assert_eq!(summary["tuned"]["score"], 1.0);
    assert!(number(&summary["difference"]["low"]) > 0.0, "{summary}");
    assert!(number(&summary["tuned_metrics"]["reward_margin"]) > 0.0, "{summary}");
    assert!(output.stdout.contains("reply_tokens"), "{}", output.stdout);
    let evaluation = dir.ok("eval pairs.toml --adapter run --against run/outputs/test-base.jsonl --json").json();
    assert_eq!(evaluation["metrics"], summary["tuned_metrics"]);
    assert_eq!(evaluation["difference"], summary["difference"]);
    dir.ok("export --adapter run --format merged --out merged");
}

#[test]
fn dpo_resumes_to_the_same_bytes() {
    with_pairs().assert_resumes_exactly("train pairs.toml --set adapter.dropout=0.1", &[]);
}

#[test]
fn every_layout_is_recognised_and_gives_the_same_run() {
    fn turn(role: &str, content: &Value) -> Value {
        json!({ "role": role, "content": content })
    }
    fn whole(pair: &Value, side: &str) -> Value {
        json!([turn("user", &pair["prompt"]), turn("assistant", &pair[side])])
    }
    type Layout = fn(&Value) -> Value;
    let layouts: [(&str, Layout); 7] = [
        ("standard", Value::clone),
        ("conversational", |pair| {
            json!({
                "prompt": [turn("user", &pair["prompt"])],
                "chosen": [turn("assistant", &pair["chosen"])],
                "rejected": [turn("assistant", &pair["rejected"])],
            })
        }),
        ("implicit", |pair| json!({ "chosen": whole(pair, "chosen"), "rejected": whole(pair, "rejected") })),
        ("repeated", |pair| {
            json!({
                "prompt": pair["prompt"], "chosen": whole(pair, "chosen"), "rejected": whole(pair, "rejected"),
                "messages": whole(pair, "chosen"), "score_chosen": 8.5, "score_rejected": 3.0,
            })
        }),
        ("transcript", |pair| {
            let text = |key: &str| pair[key].as_str().unwrap();
            let side = |key| format!("\n\nHuman: {}\n\nAssistant: {}", text("prompt"), text(key));
            json!({ "chosen": side("chosen"), "rejected": side("rejected") })
        }),
        ("sharegpt", |pair| {
            json!({
                "conversations": [{ "from": "human", "value": pair["prompt"] }],
                "chosen": { "from": "gpt", "value": pair["chosen"] },
                "rejected": { "from": "gpt", "value": pair["rejected"] },
            })
        }),
        (
            "alpaca",
            |pair| json!({ "instruction": pair["prompt"], "input": "", "chosen": pair["chosen"], "rejected": pair["rejected"] }),
        ),
    ];
    let dir = TestDir::new();
    for (name, layout) in layouts {
        dir.write_rows(&format!("{name}.jsonl"), (0..20).map(|index| layout(&pair(index))));
        dir.ok(&format!("init {name}.jsonl --model model"));
        assert!(dir.text(&format!("{name}.toml")).contains("kind = \"dpo\""), "{name}");
        dir.ok(&format!("train {name}.toml --set train.steps=2 --set train.generate_rows=0 --out {name}"));
        assert_eq!(dir.logged(name, "reward_margin"), dir.logged("standard", "reward_margin"), "{name}");
    }
    assert!(dir.logged("standard", "reward_margin")[1] > 0.0);
}

#[test]
fn two_plain_texts_have_their_common_words_as_the_prompt() {
    let dir = with_pairs();
    dir.write_rows(
        "texts.jsonl",
        (0..20).map(|i| json!({ "chosen": format!("Bar {i} is hot."), "rejected": format!("Bar {i} is hard.") })),
    );
    let output = dir.ok("inspect pairs.toml --set task.train=texts.jsonl --set task.test= --json");
    let text = output.json()["examples"][0]["text"].as_str().unwrap().to_owned();
    assert!(text.contains(" is<|end|>") && text.contains("⟦hot.<|end|>⟧"), "{text}");
    assert_eq!(output.json()["examples"][1]["side"], "rejected");
}

#[test]
fn faulty_pairs_are_named_with_their_line() {
    let dir = with_pairs();
    let inspect_with = |row: Value| {
        dir.write_rows("pairs.jsonl", (0..20).map(pair).chain([row]));
        dir.run("inspect pairs.toml")
    };
    inspect_with(json!({ "prompt": "Same?", "chosen": "Yes.", "rejected": "Yes." })).ok().assert_warns("line 21");
    inspect_with(json!({ "prompt": "Blank?", "chosen": "Yes.", "rejected": " " }))
        .assert_refused(&["line 21", "`rejected` has no reply"]);
    let side =
        |question: &str| json!([{ "role": "user", "content": question }, { "role": "assistant", "content": "Yes." }]);
    inspect_with(json!({ "chosen": side("Hot?"), "rejected": side("Cold?") }))
        .assert_refused(&["line 21", "answer different prompts"]);
    dir.run("train pairs.toml --set method.kind=supervised").assert_refused(&["method.kind", "only dpo"]);
    dir.run("train pairs.toml --set method.beta=0").assert_refused(&["method.beta"]);
}

#[test]
fn a_pair_with_one_side_too_long_is_left_out_whole() {
    let dir = with_pairs();
    let long = json!({ "prompt": "Long?", "chosen": "Yes.", "rejected": "no ".repeat(60) });
    let train = "train pairs.toml --set task.validation=held-out.jsonl --set task.test= --set train.max_length=50 \
                 --set method.too_long=drop --set train.steps=2";
    dir.ok(&format!("{train} --out without"));
    dir.write_rows("pairs.jsonl", (0..40).map(pair).chain([long]));
    dir.ok(&format!("{train} --out with")).assert_warns("line 41");
    assert_eq!(dir.logged("with", "loss"), dir.logged("without", "loss"));
}
