//! Bad input gets one message with its location and a help, before any work is done.

use super::*;

const HELLO: &str = "generate --model model Hello";

#[test]
fn a_missing_or_cut_off_weight_file_is_named() {
    let dir = TestDir::new();
    let whole = dir.read("model/model.safetensors");
    for length in [0, 5, 100, whole.len() - 1] {
        dir.write("model/model.safetensors", &whole[..length]);
        dir.run(HELLO).assert_refused(&["model.safetensors", &format!("cut off at byte {length}")]);
    }
    fs::remove_file(dir.path("model/model.safetensors")).unwrap();
    dir.run(HELLO).assert_refused(&["model.safetensors", "missing"]);

    dir.copy_model("mistral", "sharded");
    fs::remove_file(dir.path("sharded/model-00002-of-00003.safetensors")).unwrap();
    dir.run("generate --model sharded Hello").assert_refused(&["model-00002-of-00003.safetensors", "missing"]);
}

#[test]
fn what_a_models_config_asks_for_is_honoured_or_refused_by_name() {
    for (field, value, parts) in [
        ("model_type", json!("t5"), &["config.json", "t5", "not supported", "llama"][..]),
        ("hidden_act", json!("gelu"), &["config.json", "hidden_act"]),
        ("quantization_config", json!({ "bits": 4 }), &["config.json", "quantization_config"]),
        ("attn_logit_softcapping", json!(30.0), &["config.json", "attn_logit_softcapping"]),
        ("rope_parameters", json!({ "rope_type": "dynamic", "factor": 2.0 }), &["config.json", "dynamic"]),
        ("num_key_value_heads", json!(0), &["config.json", "num_key_value_heads"]),
        ("intermediate_size", json!(64), &["model.safetensors", "mlp.", "64"]),
        ("num_hidden_layers", json!(1), &["model.safetensors", "model.layers.1."]),
    ] {
        let dir = TestDir::new();
        dir.edit_json("model/config.json", |config| config[field] = value);
        dir.run(HELLO).assert_refused(parts);
    }
}

#[test]
fn bad_rows_are_named_by_file_and_line() {
    let dir = TestDir::new();
    dir.run("train task.toml --set task.input=txt").assert_refused(&[
        "train.jsonl",
        "no column `txt`",
        "did you mean `text`?",
    ]);
    let good = dir.text("test.jsonl");
    for (row, problem) in [
        ("{\"text\": \"cut".to_owned(), "not valid JSON"),
        (json!({ "text": "a" }).to_string(), "`label` is missing"),
        (json!({ "text": "a", "label": "yess" }).to_string(), "did you mean `yes`?"),
        (json!({ "text": "long ".repeat(2000), "label": "no" }).to_string(), "the prompt is too long"),
    ] {
        dir.write("test.jsonl", format!("{good}{row}\n"));
        dir.run("train task.toml").assert_refused(&["test.jsonl, line 31", problem]);
    }
    assert!(!dir.path("runs").exists());
}

#[test]
fn an_over_long_prompt_is_refused_and_not_cut() {
    let dir = TestDir::new();
    dir.run("train task.toml --set train.max_length=8").assert_refused(&["train.jsonl, line 1", "`train.max_length`"]);
    dir.write_rows(
        "in.jsonl",
        ["short".into(), "long ".repeat(2000)].map(|text| json!({ "prompt": text, "text": text })),
    );
    for command in ["generate", "score"] {
        dir.run(&format!("{command} --model model --input in.jsonl")).assert_refused(&[
            "in.jsonl, line 2",
            "too long",
            "1024",
        ]);
    }
}

#[test]
fn an_adapter_is_used_only_whole_and_with_its_own_model() {
    let dir = TestDir::new();
    dir.ok("train task.toml --set train.steps=1 --out run");
    let with_adapter = |adapter: &str| dir.run(&format!("{HELLO} --adapter {adapter}"));
    with_adapter("rnu").assert_refused(&["rnu", "no such folder"]);

    dir.copy_altered_model("altered");
    dir.copy_model("qwen2", "other");
    for model in ["altered", "other"] {
        dir.run(&format!("generate --model {model} --adapter run Hello"))
            .assert_refused(&["adapter.json", "made for another model"]);
    }

    let tensors = dir.read("run/adapter/adapter.safetensors");
    dir.write("run/adapter/adapter.safetensors", &tensors[..tensors.len() / 2]);
    with_adapter("run").assert_refused(&["adapter.safetensors", "cut off"]);
    dir.edit_json("run/adapter/adapter.json", |manifest| manifest["format_version"] = json!(99));
    with_adapter("run").assert_refused(&["adapter.json", "version 99", "upgrade"]);
}

#[test]
fn config_mistakes_name_their_key() {
    let dir = TestDir::new();
    for (setting, parts) in [
        ("train.step=3", &["--set train.step", "did you mean `steps`?"][..]),
        ("train.samples=3", &["`method.samples`"]),
        ("train.steps=-1", &["train.steps", "a whole number"]),
        ("train.learning_rate=nan", &["train.learning_rate", "out of range"]),
        ("task.kind=choise", &["did you mean `choice`?"]),
        ("task.pattern=a", &["task.pattern", "applies only to"]),
        ("method.temperature=0", &["method.temperature", "samples = 1"]),
        ("adapter.layers=[2]", &["adapter.layers", "from 0 to 1"]),
        ("task.test=absent.csv", &["absent.csv", "no such file"]),
        ("steps", &["KEY=VALUE"]),
    ] {
        dir.run(&format!("train task.toml --set {setting}")).assert_refused(parts);
    }
    dir.write("typo.toml", "[train]\n\nlearning_rte = 0.1");
    dir.run("train typo.toml").assert_refused(&["typo.toml, line 3", "did you mean `learning_rate`?"]);
    dir.write("typo.toml", "\nseed = one");
    dir.run("train typo.toml").assert_refused(&["typo.toml, line 2"]);
}

#[test]
fn work_that_cannot_fit_in_memory_is_refused() {
    let dir = TestDir::new();
    for args in ["train task.toml", "eval task.toml", HELLO] {
        CommandOutput::capture(dir.command(args).env("TEMPER_MEMORY_GB", "0.01"))
            .assert_refused(&["the work needs about", "but only"]);
    }
    dir.run("train task.toml --set method.samples=1000000000000").assert_refused(&["the work needs about"]);
    assert!(!dir.path("runs").exists());
}

#[test]
fn predictions_must_match_the_split() {
    TestDir::new().run("eval task.toml --predictions train.jsonl").assert_refused(&[
        "train.jsonl",
        "40 rows",
        "has 30",
    ]);
}
