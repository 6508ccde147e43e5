//! `export --format gguf`, and the model card of every export.
//!
//! `scripts/check_gguf.py` holds the files against llama.cpp and Ollama themselves.

use super::*;

/// Trains the model from random weights, since those of its checkpoint no longer fit once it is wider.
const WIDE_RUN: &str = "train task.toml --set model.init=random --set adapter.kind=full --set train.learning_rate=0.01";

/// Makes the rows of the model's matrices multiples of 32.
fn widen(dir: &TestDir) {
    dir.edit_json("model/config.json", |config| {
        config["hidden_size"] = 64.into();
        config["intermediate_size"] = 96.into();
        config["head_dim"] = 16.into();
    });
}

#[test]
fn each_file_is_the_one_that_llama_cpp_has_been_checked_on() {
    let digests: Value = serde_json::from_slice(&fs::read(repo_path("tests/reference/gguf.json")).unwrap()).unwrap();
    assert!(digests.as_object().unwrap().len() >= 10);
    for (name, case) in digests.as_object().unwrap() {
        let dir = TestDir::empty();
        dir.copy_model(name, "model");
        dir.edit_json("model/config.json", |config| {
            config.as_object_mut().unwrap().extend(case["config"].as_object().unwrap().clone());
        });
        dir.ok("export --model model --format gguf --quantize f32 --out gguf");
        assert_eq!(crc32fast::hash(&dir.read("gguf/model.gguf")), case["crc32"], "{name}");
    }
}

#[test]
fn what_llama_cpp_would_compute_otherwise_is_refused_and_nothing_is_written() {
    let dir = TestDir::new();
    for (name, part) in [
        ("mistral", "`sliding_window`"),
        ("olmoe", "`clip_qkv`"),
        ("qwen3-moe", "dense layers"),
        ("deepseek-v2", "groups"),
    ] {
        dir.copy_model(name, name);
        dir.run(&format!("export --model {name} --format gguf --out gguf")).assert_refused(&[part, "--format merged"]);
    }
    let original = dir.json("model/tokenizer.json");
    for (key, value) in
        [("normalizer", json!({ "type": "Lowercase" })), ("pre_tokenizer", json!({ "type": "Whitespace" }))]
    {
        dir.edit_json("model/tokenizer.json", |tokenizer| {
            *tokenizer = original.clone();
            tokenizer[key] = value;
        });
        dir.run("export --model model --format gguf --out gguf").assert_refused(&[key]);
    }
    dir.run("export --model model --format gguf --precision bf16 --out gguf").assert_refused(&["--quantize"]);
    dir.run("export --model model --format merged --quantize q8_0 --out gguf").assert_refused(&["--format gguf"]);
    assert!(!dir.path("gguf").exists());

    dir.edit_json("mistral/config.json", |config| {
        config["sliding_window"] = 2048.into();
        config["max_position_embeddings"] = 4096.into();
    });
    dir.ok("export --model mistral --format gguf --out gguf").assert_warns("2048 tokens");
}

#[test]
fn the_files_own_weights_are_scored_on_the_runs_rows() {
    let dir = TestDir::new();
    widen(&dir);
    dir.ok(&format!("{WIDE_RUN} --set method.kind=supervised --set train.metric=loss --out run"));
    let export = |quantize: &str| {
        dir.ok(&format!("export --adapter run --format gguf --quantize {quantize} --score --json --out {quantize}"))
            .json()
    };
    let tuned = number(&dir.json("run/summary.json")["tuned"]["score"]);
    let losses = ["f32", "q8_0", "q4_0"].map(|quantize| {
        let score = &export(quantize)["score"];
        assert_eq!([&score["run"], &score["n"]], [&json!(tuned), &json!(30)]);
        (number(&score["export"]) - tuned).abs()
    });
    assert!(losses[0] < 1e-6 && losses[0] < losses[1] && losses[1] < losses[2] && losses[2] < 0.05, "{losses:?}");
    assert!(dir.read("q4_0/model.gguf").len() < dir.read("q8_0/model.gguf").len());
    assert!(dir.text("q4_0/README.md").contains("| This file |"));

    // Without its rows, the run is still exported.
    fs::remove_file(dir.path("test.jsonl")).unwrap();
    dir.ok("export --adapter run --format gguf --out unscored").assert_warns("test.jsonl");
    assert!(dir.path("unscored/model.gguf").exists());
}

#[cfg(unix)]
#[test]
fn an_export_runs_a_runs_command_only_when_it_is_asked_to() {
    let dir = TestDir::new();
    dir.write("grade.sh", "touch ran; while read -r line; do echo 1; done");
    let task = "[task]\nkind = 'command'\ncommand = ['sh', 'grade.sh']\nmax_new_tokens = 2\n";
    dir.write("task.toml", dir.text("task.toml").replace("[task]\n", task));
    dir.ok("train task.toml --set train.steps=1 --out run");
    fs::remove_file(dir.path("ran")).unwrap();
    assert!(dir.ok("export --adapter run --format gguf --out unscored").stderr.contains("--score"));
    assert!(!dir.path("ran").exists());
    assert!(dir.ok("export --adapter run --format gguf --score --out scored").stdout.contains("30 test rows"));
    assert!(dir.path("ran").exists());
}

#[test]
fn the_modelfile_and_the_card_carry_the_run_and_keep_its_text_as_text() {
    let dir = TestDir::new();
    let task = "[task]\nsystem = 'Say \"\"\" {{ .Prompt }}'\nprompt = 'Q: {input}?'\nprefill = 'A:'\n";
    dir.write("task.toml", dir.text("task.toml").replace("[task]\n", task) + "[adapter]\ndescription = '``` <b>'\n");
    dir.ok("train task.toml --out run");
    dir.ok("export --adapter run --format gguf --out gguf");
    let expected = r#"FROM ./model.gguf
TEMPLATE """{{- if .System }}{{ "<|system|>\n" }}{{ .System }}{{ "<|end|>\n<|user|>\n" }}
{{- else }}{{ "<|system|>\nSay \x22\x22\x22 {{ .Prompt }}<|end|>\n<|user|>\n" }}{{ end }}
{{- range $index, $message := .Messages }}
{{- if eq (len (slice $.Messages $index)) 1 }}{{ "Q: " }}{{ .Content }}{{ "?<|end|>\n<|assistant|>\nA:" }}
{{- else if eq .Role "user" }}{{ .Content }}{{ "<|end|>\n<|assistant|>\n" }}
{{- else if eq .Role "assistant" }}{{ .Content }}{{ "<|end|>\n<|user|>\n" }}
{{- end }}
{{- end }}"""
PARAMETER temperature 0
PARAMETER top_k 0
PARAMETER top_p 1
PARAMETER repeat_penalty 1
PARAMETER stop "<|end|>"
PARAMETER stop "</s>"
"#;
    assert_eq!(dir.text("gguf/Modelfile"), expected);

    let gain = format!("{:+.3}", number(&dir.json("run/summary.json")["difference"]["mean"]));
    for format in ["merged", "peft"] {
        dir.ok(&format!("export --adapter run --format {format} --out {format}"));
    }
    for card in ["gguf", "merged", "peft"].map(|folder| dir.text(&format!("{folder}/README.md"))) {
        for part in ["`model`", "40 to train, 20 to validate and 30 to test", &gain, "````text\n``` <b>\n````"] {
            assert!(card.contains(part), "{part} is not in {card}");
        }
        assert!(!card.contains(dir.path("").parent().unwrap().to_str().unwrap()) && !card.contains("row 2"), "{card}");
    }
}
