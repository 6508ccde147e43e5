//! Training with ILQL: its rows, its adapters, and its runs.

use super::*;

const CONFIG: &str = r#"
model.source = "model"
task = { train = "rated.jsonl", validation = "rated.jsonl" }
method = { kind = "ilql", head_size = 16, head_learning_rate = 0.02, alpha = 0.5 }
train = { steps = 20, batch_size = 8, eval_every = 10 }
"#;

/// Returns a directory with this tiny model, `ilql.toml`, and texts whose last word decides their rating.
pub fn test_dir(model: &str) -> TestDir {
    let dir = TestDir::empty();
    dir.copy_model(model, "model");
    dir.write("ilql.toml", CONFIG);
    let row =
        |row: usize| json!({ "text": format!("{row} is {}", ["bad", "fine"][row % 2]), "rating": 1 + 4 * (row % 2) });
    dir.write_rows("rated.jsonl", (0..16).map(row));
    dir
}

/// Writes a file of rows, and returns its first example as `temper inspect` shows it.
fn first_example(dir: &TestDir, name: &str, content: &str, flags: &str) -> Value {
    dir.write(name, content);
    let args = format!("inspect ilql.toml --set task.train={name} --set task.validation={name} {flags} --json");
    dir.ok(&args).json()["examples"][0].take()
}

#[test]
fn every_layout_of_a_rated_row_is_recognised() {
    let dir = test_dir("llama");
    let turns = r#"[{"role": "user", "content": "A"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "C"}, {"role": "assistant", "content": "d"}]"#;
    let chat = "<s><|user|>\nA<|end|>\n<|assistant|>\n⟦b<|end|>⟧\n";
    for (name, content, flags, expected) in [
        ("a.jsonl", r#"{"text": "Fine.", "reward": -0.5}"#, "", "<s>⟦Fine.<|end|>⟧"),
        ("a.json", r#"[{"text": "Fine.<|end|>", "label": -0.5}]"#, "", "<s>⟦Fine.<|end|>⟧"),
        ("a.csv", "Review;Stars\r\nFine.;-0,5\r\n", "", "<s>⟦Fine.<|end|>⟧"),
        (
            "a.tsv",
            "id\tbody\tmood\n1\tFine.\t-.5\n",
            "--set task.input=body --set task.reward=mood",
            "<s>⟦Fine.<|end|>⟧",
        ),
        ("b.jsonl", r#"{"prompt": "th", "output": "e", "score": "-0.5"}"#, "", "<s>th⟦e<|end|>⟧"),
        ("c.jsonl", r#"{"input": "A", "text": " b", "score": -0.5}"#, "", "<s>A⟦ b<|end|>⟧"),
        ("d.jsonl", r#"{"prompt": "", "output": "b", "score": -0.5}"#, "", "<s>⟦b<|end|>⟧"),
        ("e.jsonl", r#"{"dialogue": ["A", "b", "C", "d"], "reward": -0.5}"#, "", "<s>A⟦b⟧C⟦d<|end|>⟧"),
        ("e.csv", "dialogue,reward\n\"[\"\"A\"\", \"\"b\"\"]\",-0.5\n", "--set task.kind=chat", chat),
        ("f.jsonl", r#"{"prompt": "A", "response": "b", "rating": -0.5}"#, "--set task.kind=chat", chat),
        (
            "g.jsonl",
            &format!(r#"{{"messages": {turns}, "reward": -0.5}}"#),
            "",
            &format!("{chat}<|user|>\nC<|end|>\n<|assistant|>\n⟦d<|end|>⟧\n"),
        ),
        ("i.csv", "id,user,Summary,Text,label,Score\n1,bob,Good,Fine.,1,-0.5\n", "", "<s>⟦Fine.<|end|>⟧"),
        ("j.jsonl", r#"{"prompt": "A", "target": "gold", "text": "b", "reward": -0.5}"#, "", "<s>A⟦b<|end|>⟧"),
        ("j.jsonl", r#"{"prompt": "A", "text": "b", "reward": -0.5}"#, "--set task.input=prompt", "<s>A⟦b<|end|>⟧"),
        ("k.jsonl", r#"{"instruction": "A", "input": "B", "output": "c", "reward": -0.5}"#, "", "<s>A\n\nB⟦c<|end|>⟧"),
        ("l.jsonl", r#"{"samples": ["A", "b"], "rewards": -0.5}"#, "", "<s>A⟦b<|end|>⟧"),
        (
            "m.jsonl",
            r#"{"prompt": [{"role": "user", "content": "A"}], "completion": [{"role": "assistant", "content": "b"}], "label": -0.5}"#,
            "",
            chat,
        ),
        (
            "n.jsonl",
            r#"{"text": "345678", "reward": -0.5}"#,
            "--set train.max_length=3 --set method.too_long=cut_start",
            "7⟦8<|end|>⟧",
        ),
        (
            "h.jsonl",
            r#"{"text": "12345678", "reward": -0.5}"#,
            "--set train.max_length=4 --set method.too_long=cut",
            "<s>⟦1234⟧",
        ),
    ] {
        let example = first_example(&dir, name, content, flags);
        assert_eq!(example["text"], expected, "{name}");
        assert_eq!(example["rating"], -0.5, "{name}");
    }
    let parquet = quoted_repo_path("tests/reference/rows.parquet");
    assert_eq!(
        dir.ok(&format!("inspect ilql.toml --set task.train={parquet} --set task.validation={parquet} --json")).json()
            ["ratings"]["mean"],
        1.5
    );
}

#[test]
fn bad_rows_and_settings_are_refused_with_their_location() {
    let dir = test_dir("llama");
    for (row, parts) in [
        (r#"{"text": "a"}"#, &["bad.jsonl", "task.reward"][..]),
        (r#"{"text": "a", "reward": "NaN"}"#, &["line 1", "not a finite number"]),
        (r#"{"text": "a", "reward": null}"#, &["line 1", "null"]),
        (r#"{"dialogue": ["a", "b", "c"], "reward": 1}"#, &["line 1", "even number"]),
        (r#"{"prompt": "a", "reward": 1}"#, &["line 1", "task.target"]),
        (r#"{"words": "a", "reward": 1}"#, &["line 1", "task.input"]),
    ] {
        dir.write("bad.jsonl", row);
        dir.run("train ilql.toml --set task.train=bad.jsonl").assert_refused(parts);
    }
    for (key, part) in [
        ("task.input=txet", "did you mean `text`"),
        ("method.tau=1", "below 1"),
        ("method.alpha=0", "above 0"),
        ("task.kind=choice", "rated texts"),
        ("train.metric=reward", "task.command"),
        ("method.mask=none.json", "no such file"),
    ] {
        dir.run(&format!("train ilql.toml --set {key}")).assert_refused(&[part]);
    }
    assert!(!dir.path("runs").exists());
}

#[test]
fn the_heads_learn_the_ratings_with_every_adapter() {
    for (model, keys, parts) in [
        ("gpt2", "", json!(["c_attn", "c_fc", "c_proj"])),
        ("gpt-neox", "--set adapter.kind=svf --set method.two_qs=false", json!(["dense_4h_to_h", "dense_h_to_4h"])),
        ("llama", "--set adapter.top_layers=0 --set model.precision=int8", json!([])),
        ("qwen3", "--set adapter.kind=full --set adapter.top_layers=1", json!(null)),
    ] {
        let dir = test_dir(model);
        dir.ok(&format!("train ilql.toml {keys} --out run"));
        let summary = dir.json("run/summary.json");
        let adapter = dir.ok("inspect run/adapter --json").json();
        // The ratings are 1 and 5, so to expect their mean is to be out by 2.
        assert_eq!(summary["metric"], "value_error", "{summary}");
        assert_eq!(summary["base"]["score"], 4.0, "{summary}");
        assert!(number(&summary["tuned"]["score"]) < 1.0, "{model}: {summary}");
        assert!(adapter["parts"] == parts || adapter["layers"] == json!([1]), "{adapter}");
        assert_eq!(
            dir.ok(&format!("eval ilql.toml {keys} --adapter run --json")).json()["score"],
            summary["tuned"]["score"]
        );
        let line = dir.read_rows("run/metrics.jsonl").into_iter().rfind(|line| line["loss_q"].is_number()).unwrap();
        let [loss, q, v, cql, awac] =
            ["loss", "loss_q", "loss_v", "loss_cql", "loss_awac"].map(|key| number(&line[key]));
        assert!((q + v + 0.1 * cql + awac - loss).abs() < 1e-9, "{line}");
        assert_eq!(line["q"].as_array().unwrap().len(), adapter["value_heads"]["q_heads"]);
    }
}

#[test]
fn targets_move_only_on_their_schedule_and_slow_ones_are_warned_of() {
    let dir = test_dir("gpt2");
    dir.ok("train ilql.toml --set train.steps=7 --set train.eval_every=1 --set adapter.top_layers=0 --set method.sync_every=3 --out run");
    let lines = dir.read_rows("run/metrics.jsonl");
    let scores = lines.iter().filter_map(|line| line["score"].as_f64()).collect::<Vec<_>>();
    assert_eq!((1..8).filter(|&step| scores[step] != scores[step - 1]).collect::<Vec<_>>(), [3, 6]);
    dir.ok("train ilql.toml --set method.alpha=0.001 --out slow").assert_warns("barely move");
    dir.write_rows("rated.jsonl", ["a", "b", "c"].map(|text| json!({ "text": text, "rating": 0.1 })));
    dir.ok("train ilql.toml --out flat").assert_warns("same rating");
}

#[test]
fn a_resumed_run_is_the_unbroken_one_on_any_threads_and_another_can_start_from_it() {
    let dir = test_dir("gpt-neox");
    dir.ok("train ilql.toml --threads 1 --out whole");
    dir.ok("train ilql.toml --threads 3 --set train.steps=10 --out parts");
    dir.ok("train parts/config.toml --threads 2 --set train.steps=20 --resume");
    for name in ["metrics.jsonl", "adapter/adapter.safetensors", "adapter/adapter.json"] {
        assert!(dir.read(&format!("whole/{name}")) == dir.read(&format!("parts/{name}")), "{name}");
    }
    let started = "train ilql.toml --set adapter.start=whole";
    let score = number(&dir.json("whole/summary.json")["tuned"]["score"]);
    dir.ok(&format!("{started} --out started"));
    assert_eq!(dir.json("started/summary.json")["base"]["score"], score);
    dir.run(&format!("{started} --set method.two_qs=false --out one"))
        .assert_refused(&["value heads", "two_qs = true"]);
}

#[test]
fn heads_go_with_every_export_and_prompts_open_as_the_texts_did() {
    let dir = test_dir("gpt2");
    dir.edit_json("model/tokenizer.json", |tokenizer| tokenizer["post_processor"] = Value::Null);
    dir.ok("train ilql.toml --out run");
    let reply = |flags: &str| {
        dir.ok(&format!("generate --precision f32 --max-new-tokens 8 --json {flags}")).json()["token_ids"].clone()
    };
    let expected = reply("--model model --adapter run '3 is'");
    assert_ne!(reply("--model model --adapter run --beta 0 '3 is'"), expected);
    assert_eq!(reply("--model model --adapter run ''"), reply("--model model --adapter run '<s>'"));
    for (format, flags) in [("merged", "--model merged"), ("peft", "--model model --adapter peft")] {
        dir.ok(&format!("export --model model --adapter run --format {format} --out {format}"));
        assert_eq!(
            [reply(&format!("{flags} '3 is'")), reply(&format!("{flags} '<s>3 is'"))],
            [expected.clone(), expected.clone()]
        );
    }
    let chosen =
        |beta| dir.ok(&format!("generate --model merged --choice bad --choice fine --beta={beta} '3 is'")).stdout;
    assert_ne!(chosen(1000), chosen(-1000));
    dir.run("generate --model peft Hi").assert_refused(&["a LoRA", "as the adapter"]);
}

#[test]
fn a_model_without_weights_is_random_only_on_request() {
    let dir = test_dir("gpt2");
    fs::remove_file(dir.path("model/model.safetensors")).unwrap();
    dir.run("train ilql.toml").assert_refused(&["model.safetensors", "model.init"]);
    let weights = [("a", 0), ("b", 0), ("c", 1)].map(|(out, seed)| {
        dir.ok(&format!("train ilql.toml --set model.init=random --set seed={seed} --set train.steps=1 --out {out}"));
        dir.read(&format!("{out}/model/model.safetensors"))
    });
    assert!(weights[0] == weights[1]);
    assert!(weights[0] != weights[2]);
    dir.run("generate --model c/model --adapter a Hi").assert_refused(&["another model"]);
}
