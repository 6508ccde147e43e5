//! Adapters on their way to other tools, and back.

use super::*;

/// Trains an adapter into the folder of its kind's name, and returns its log-probabilities.
fn trained(dir: &TestDir, kind: &str, keys: &str) -> Vec<f64> {
    let rate = if kind == "svf" { 0.2 } else { 0.003 };
    dir.ok(&format!("train chat.toml --set adapter.kind={kind} --set train.learning_rate={rate} --set train.generate_rows=0 {keys} --out {kind}"));
    let logprobs = dir.logprobs(&format!("--model model --adapter {kind}"));
    assert!(max_abs_diff(&logprobs, &dir.logprobs("--model model")) > 0.05);
    logprobs
}

/// Returns the percentage in a line such as "leaves an error of 3.5% of".
fn reported_error(output: &CommandOutput) -> f64 {
    let (_, rest) = output.stdout.split_once("error of ").unwrap();
    let (percent, _) = rest.split_once('%').unwrap();
    percent.parse().unwrap()
}

#[test]
fn every_export_is_the_model_that_was_trained() {
    for model in ["llama", "llama-bias", "mistral", "gpt2", "gpt-neox", "phi3", "gemma2", "lfm2", "qwen3.5"] {
        let dir = TestDir::with_chats();
        fs::remove_dir_all(dir.path("model")).unwrap();
        dir.copy_model(model, "model");
        for (kind, keys) in
            [("svf", "--set adapter.targets=both"), ("lora", "--set 'adapter.layers=[1]'"), ("full", "")]
        {
            let expected = trained(&dir, kind, keys);
            dir.ok(&format!("export --model model --adapter {kind} --format merged --out {kind}-merged"));
            assert!(max_abs_diff(&dir.logprobs(&format!("--model {kind}-merged")), &expected) < 1e-4, "{model} {kind}");
            assert_eq!(dir.json(&format!("{kind}-merged/config.json"))["dtype"], "float32");
            if kind != "full" {
                assert!(
                    !dir.ok(&format!("export --model model --adapter {kind} --format peft --out {kind}-peft"))
                        .stdout
                        .contains("error")
                );
                assert!(
                    max_abs_diff(&dir.logprobs(&format!("--model model --adapter {kind}-peft")), &expected) < 1e-4,
                    "{model} {kind}"
                );
            }
        }
        let config = dir.json("lora-peft/adapter_config.json");
        assert!(config["target_modules"].as_array().unwrap().iter().all(|name| name.as_str().unwrap().contains(".1.")));
        assert_eq!(config["fan_in_fan_out"], model == "gpt2");
        dir.ok("export --model model --format merged --out copy");
        assert_eq!(dir.logprobs("--model copy --adapter svf"), dir.logprobs("--model model --adapter svf"));
    }
}

#[test]
fn what_a_lower_rank_or_precision_loses_is_reported() {
    let dir = TestDir::with_chats();
    let expected = trained(&dir, "svf", "");
    let reported_error_at = |rank: usize| {
        let output = dir.ok(&format!("export --model model --adapter svf --format peft --rank {rank} --out {rank}"));
        assert_eq!(dir.json(&format!("{rank}/adapter_config.json"))["r"], rank);
        reported_error(&output)
    };
    let coarse = reported_error_at(4);
    let fine = reported_error_at(30);
    assert!(0.0 < fine && fine < coarse && coarse < 100.0, "{coarse} {fine}");
    let logprob_error_at =
        |rank: usize| max_abs_diff(&dir.logprobs(&format!("--model model --adapter {rank}")), &expected);
    assert!(logprob_error_at(30) < logprob_error_at(4));
    let rounded = dir.ok("export --model model --adapter svf --format merged --precision bf16 --out small");
    assert!(reported_error(&rounded) > 0.0);
    assert_eq!(dir.ok("inspect small --json").json()["precision"], "bf16");
}

#[test]
fn a_lora_that_peft_saved_gives_its_log_probabilities() {
    let dir = TestDir::with_chats();
    let folder = quoted_repo_path("tests/reference/peft-varied");
    let found = dir.logprobs(&format!("--model model --adapter {folder}"));
    assert!(max_abs_diff(&found, &numbers(&tuning_reference()["logprobs"])) < 1e-4);
    assert_eq!(dir.ok(&format!("inspect {folder} --json")).json()["parts"], json!(["down_proj", "q_proj"]));
    let other = quoted_repo_path("models/llama-bias");
    dir.run(&format!("score --model {other} --adapter {folder} --input text.jsonl"))
        .assert_refused(&["adapter_model.safetensors", "models/llama"]);
}

#[test]
fn the_template_of_training_goes_with_the_adapter() {
    let dir = TestDir::with_chats();
    trained(&dir, "lora", "--set model.template=plain");
    dir.ok("export --model model --adapter lora --format merged --out merged");
    dir.ok("export --model model --adapter lora --format peft --out peft");
    let reply =
        |flags: &str| dir.ok(&format!("generate --max-new-tokens 12 --json {flags}")).json()["token_ids"].clone();
    let expected = reply("--model model --adapter lora --raw 'User: Hi\n\nAssistant:'");
    for model in ["model --adapter lora", "model --adapter peft", "merged"] {
        assert_eq!(reply(&format!("--model {model} Hi")), expected, "{model}");
    }
    assert_eq!(
        dir.ok("eval chat.toml --adapter lora --json").json()["score"],
        dir.json("lora/summary.json")["tuned"]["score"]
    );
}

#[test]
fn an_export_that_cannot_be_made_is_refused_and_leaves_nothing() {
    let dir = TestDir::with_chats();
    trained(&dir, "full", "");
    trained(&dir, "lora", "");
    dir.copy_altered_model("other");
    for (flags, part) in [
        ("model --format peft", "no adapter"),
        ("model --adapter full --format peft", "--format merged"),
        ("model --adapter lora --format peft --rank 2", "own rank"),
        ("model --adapter lora --format merged --rank 2", "no rank"),
        ("other --adapter full --format merged", "another model"),
    ] {
        dir.run(&format!("export --out out --model {flags}")).assert_refused(&[part]);
        assert!(!dir.path("out").exists());
    }
    dir.run("export --model model --format merged --out none/../other").assert_refused(&["does not exist"]);
    dir.run("export --model model --format merged --out model").assert_refused(&["other than an empty folder"]);

    dir.ok("export --model model --adapter lora --format peft --out peft");
    for (key, value) in
        [("use_dora", json!(true)), ("modules_to_save", json!(["lm_head"])), ("init_lora_weights", json!("pissa"))]
    {
        dir.edit_json("peft/adapter_config.json", |config| config[key] = value);
        dir.run("score --model model --adapter peft --input text.jsonl").assert_refused(&[key, "merge_and_unload"]);
        dir.edit_json("peft/adapter_config.json", |config| config[key] = Value::Null);
    }
}

#[test]
fn rounding_is_no_share_of_an_adapter_that_changes_nothing() {
    let dir = TestDir::new();
    dir.ok("train task.toml --set train.steps=1 --set train.learning_rate=1e-9 --out run")
        .assert_warns("changes nothing");
    let exported = dir.ok("export --model model --adapter run --format merged --precision bf16 --out merged");
    assert_eq!(exported.stdout, "The model in bf16 is in merged.\n");
}

#[test]
fn an_alpha_pattern_with_lookaround_is_honoured() {
    let dir = TestDir::with_chats();
    dir.copy(&repo_path("tests/reference/peft-varied"), "lora");
    let set_alpha_pattern =
        |pattern: Value| dir.edit_json("lora/adapter_config.json", |config| config["alpha_pattern"] = pattern);
    let [plain, with_lookahead, none] =
        [json!({ "down_proj": 9 }), json!({ "(?!q_)[a-z]+_proj": 9 }), json!({})].map(|pattern| {
            set_alpha_pattern(pattern);
            dir.logprobs("--model model --adapter lora")
        });
    assert!(with_lookahead == plain);
    assert!(max_abs_diff(&plain, &none) > 0.01);
    set_alpha_pattern(json!({ "(open": 9 }));
    dir.run("score --model model --adapter lora --input text.jsonl").assert_refused(&["alpha_pattern", "(open"]);
}

#[test]
fn a_lora_with_copies_of_the_embedding_and_the_head_loads_unless_they_were_trained() {
    use safetensors::tensor::TensorView;
    use safetensors::{Dtype, SafeTensors};

    let dir = TestDir::with_chats();
    dir.copy(&repo_path("tests/reference/peft-varied"), "lora");
    let expected = dir.logprobs("--model model --adapter lora");
    dir.ok("export --model model --format merged --precision f32 --out f32");
    let lora = dir.read("lora/adapter_model.safetensors");
    let model = dir.read("f32/model.safetensors");
    let lora = SafeTensors::deserialize(&lora).unwrap();
    let model = SafeTensors::deserialize(&model).unwrap();
    let embedding = model.tensor("model.embed_tokens.weight").unwrap();
    let head = model.tensor("lm_head.weight").unwrap_or(embedding.clone());
    let [rows, columns] = embedding.shape().try_into().unwrap();
    let save_with = |change: f32| {
        // Two tokens were added.
        let copies = [&embedding, &head].map(|original| {
            let mut values: Vec<f32> = bytemuck::pod_collect_to_vec(original.data());
            values[0] += change;
            values.resize((rows + 2) * columns, 0.5);
            values
        });
        let mut tensors = lora.tensors();
        for (name, values) in ["model.embed_tokens", "lm_head"].into_iter().zip(&copies) {
            let view = TensorView::new(Dtype::F32, vec![rows + 2, columns], bytemuck::cast_slice(values)).unwrap();
            tensors.push((format!("base_model.model.{name}.weight"), view));
        }
        dir.write("lora/adapter_model.safetensors", safetensors::serialize(tensors, None).unwrap());
    };
    save_with(0.0);
    assert_eq!(dir.logprobs("--model model --adapter lora"), expected);
    save_with(0.1);
    dir.run("score --model model --adapter lora --input text.jsonl").assert_refused(&["lm_head.weight", "trained too"]);
}

#[test]
fn an_export_has_every_named_template_and_end_token() {
    let dir = TestDir::with_chats();
    dir.write("model/generation_config.json", r#"{ "eos_token_id": 5, "do_sample": true, "repetition_penalty": 1.1 }"#);
    let template = dir.json("model/tokenizer_config.json")["chat_template"].as_str().unwrap().to_owned();
    dir.write("model/chat_template.jinja", &template);
    dir.write("model/additional_chat_templates/tool_use.jinja", format!("{{{{ tools | tojson }}}}{template}"));
    dir.write("model/additional_chat_templates/rag.jinja", "{{ documents }}");
    trained(&dir, "lora", "--set task.system=Calm.");
    dir.ok("export --model model --adapter lora --format merged --out merged");
    let tool_use = dir.text("merged/additional_chat_templates/tool_use.jinja");
    assert!(tool_use.contains("tools | tojson"));
    assert!(tool_use.contains("Calm."));
    assert_eq!(dir.text("merged/additional_chat_templates/rag.jinja"), "{{ documents }}");
    let config = dir.json("merged/generation_config.json");
    assert!(numbers(&config["eos_token_id"]).contains(&4.0), "{config}");
    assert!(config["repetition_penalty"].is_null(), "{config}");
}
