//! The forms in which checkpoints and configs are published, and every method on models with recurrent layers.

use std::collections::BTreeMap;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::*;

/// The shape and the bytes of each tensor, all of which are bf16.
type Tensors = BTreeMap<String, (Vec<usize>, Vec<u8>)>;

fn read_tensors(dir: &TestDir, file: &str) -> Tensors {
    let bytes = dir.read(file);
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    tensors.map(|(name, view)| (name, (view.shape().to_vec(), view.data().to_vec()))).collect()
}

fn write_tensors(dir: &TestDir, file: &str, tensors: &Tensors) {
    let views = tensors
        .iter()
        .map(|(name, (shape, bytes))| (name, TensorView::new(Dtype::BF16, shape.clone(), bytes).unwrap()));
    dir.write(file, safetensors::serialize(views, None).unwrap());
}

/// Copies a tiny model to `folder`, and applies `changes` to its config. A null removes a field.
fn copy_with_config(dir: &TestDir, name: &str, folder: &str, changes: &Value) {
    dir.copy_model(name, folder);
    dir.edit_json(&format!("{folder}/config.json"), |config| {
        let fields = config.as_object_mut().unwrap();
        fields.extend(changes.as_object().unwrap().clone());
        fields.retain(|field, _| !changes.get(field).is_some_and(Value::is_null));
    });
}

#[test]
fn the_older_spellings_of_published_configs_give_the_same_model() {
    let dir = TestDir::with_chats();
    let gemma3 = json!({
        "rope_parameters": null, "layer_types": null, "hidden_activation": null, "tie_word_embeddings": null,
        "rope_theta": 3000.0, "rope_local_base_freq": 100.0, "rope_scaling": { "rope_type": "linear", "factor": 2.0 },
        "sliding_window_pattern": 6, "cache_implementation": "hybrid",
    });
    let olmo3 = json!({
        "rope_parameters": null, "rope_theta": 700.0,
        "rope_scaling": { "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256 },
    });
    let phi3 = json!({
        "rope_parameters": null, "rope_theta": 300.0, "partial_rotary_factor": 0.75, "lm_head_bias": false,
        "rope_scaling": { "type": "longrope", "short_factor": [1.1, 1.3, 1.6], "long_factor": [1.5, 3.0, 7.0] },
    });
    let lfm2 = json!({
        "layer_types": null, "intermediate_size": null, "rope_parameters": null, "tie_word_embeddings": null,
        "full_attn_idxs": [1], "block_ff_dim": 40, "theta": 1e6, "tie_embedding": true, "block_use_swiglu": true,
    });
    let qwen3_5 = json!({ "layer_types": null, "full_attention_interval": 2, "attn_output_gate": true });
    for (name, changes) in [("gemma3", gemma3), ("olmo3", olmo3), ("phi3", phi3), ("lfm2", lfm2), ("qwen3.5", qwen3_5)]
    {
        dir.copy_model(name, name);
        copy_with_config(&dir, name, &format!("{name}-older"), &changes);
        assert_eq!(dir.logprobs(&format!("--model {name}-older")), dir.logprobs(&format!("--model {name}")), "{name}");
    }
}

#[test]
fn a_field_that_would_change_the_result_is_refused_by_name() {
    let dir = TestDir::with_chats();
    let cases = [
        ("granite4", "layer_types", json!(["attention", "mamba"])),
        ("gemma3", "use_bidirectional_attention", json!(true)),
        ("gemma3", "attn_logit_softcapping", json!(50.0)),
        ("smollm3", "no_rope_layers", json!([1])),
        ("phi3", "lm_head_bias", json!(true)),
        ("lfm2", "conv_L_cache", json!(1)),
        ("lfm2", "block_use_swiglu", json!(false)),
        ("qwen3.5", "linear_num_key_heads", json!(4)),
        ("qwen3.5", "layer_types", json!(["linear_attention", "sliding_attention", "linear_attention"])),
    ];
    for (index, (name, field, value)) in cases.into_iter().enumerate() {
        copy_with_config(&dir, name, &index.to_string(), &json!({ field: value }));
        dir.run(&format!("score --model ./{index} --input text.jsonl")).assert_refused(&[&format!("`{field}`")]);
    }
}

#[test]
fn a_multimodal_checkpoint_is_tuned_as_its_text_model_and_exported_whole() {
    let wrappers = [
        ("gemma3", "gemma3", "language_model.model.", "vision_tower.patches", "model.language_model.layers"),
        ("qwen3.5", "qwen3_5", "model.language_model.", "model.visual.patches", "model.layers"),
    ];
    for (name, model_type, prefix, vision_tensor, peft_prefix) in wrappers {
        let dir = TestDir::with_chats();
        dir.copy_model(name, "text");
        dir.copy_model(name, "whole");
        let text_config = dir.json("text/config.json");
        let config = json!({ "model_type": model_type, "text_config": text_config, "vision_config": { "depth": 1 } });
        dir.write("whole/config.json", config.to_string());
        dir.write("whole/preprocessor_config.json", "{}");
        let text_tensors = read_tensors(&dir, "text/model.safetensors").into_iter();
        let mut tensors: Tensors =
            text_tensors.map(|(name, tensor)| (name.replacen("model.", prefix, 1), tensor)).collect();
        tensors.insert(vision_tensor.to_owned(), (vec![2, 1, 3, 1], (1..=12).collect()));
        write_tensors(&dir, "whole/model.safetensors", &tensors);

        dir.ok(
            "train chat.toml --set model.source=whole --set adapter.kind=lora --set train.learning_rate=0.01 --out run",
        );
        let tuned = dir.logprobs("--model text --adapter run");
        assert!(max_abs_diff(&tuned, &dir.logprobs("--model whole")) > 0.05);
        dir.ok("export --adapter run --format merged --out merged");
        dir.ok("export --adapter run --format peft --out peft");
        dir.ok("export --model text --adapter run --format merged --out merged-text");
        assert_eq!(dir.logprobs("--model merged"), dir.logprobs("--model merged-text"), "{name}");
        assert_eq!(dir.logprobs("--model whole --adapter peft"), tuned, "{name}");
        let targets = dir.json("peft/adapter_config.json")["target_modules"].clone();
        assert!(targets[0].as_str().unwrap().starts_with(peft_prefix), "{targets}");

        dir.ok("export --model whole --format merged --out copy");
        assert_eq!(read_tensors(&dir, "copy/model.safetensors"), tensors);
        assert!(dir.path("copy/preprocessor_config.json").exists());
    }
}

#[test]
fn experts_that_are_fused_as_in_memory_give_the_same_model() {
    let dir = TestDir::with_chats();
    dir.copy_model("mixtral", "separate");
    dir.copy_model("mixtral", "fused");
    let mut tensors = read_tensors(&dir, "separate/model.safetensors");
    for layer in 0..2 {
        let block = format!("model.layers.{layer}.block_sparse_moe");
        let mut fuse = |name: &str, projections: &[&str], shape: Vec<usize>| {
            let mut bytes = Vec::new();
            for id in 0..4 {
                for projection in projections {
                    bytes.extend(tensors.remove(&format!("{block}.experts.{id}.{projection}.weight")).unwrap().1);
                }
            }
            tensors.insert(format!("model.layers.{layer}.mlp.experts.{name}"), (shape, bytes));
        };
        fuse("gate_up_proj", &["w1", "w3"], vec![4, 28, 24]);
        fuse("down_proj", &["w2"], vec![4, 24, 14]);
        let router = tensors.remove(&format!("{block}.gate.weight")).unwrap();
        tensors.insert(format!("model.layers.{layer}.mlp.gate.weight"), router);
    }
    write_tensors(&dir, "fused/model.safetensors", &tensors);
    assert_eq!(dir.logprobs("--model fused"), dir.logprobs("--model separate"));
}

#[test]
fn a_gguf_file_reads_back_as_the_model_that_was_trained() {
    for name in ["granite4", "gemma3", "lfm2", "qwen3.5"] {
        let dir = TestDir::new();
        dir.copy_model(name, name);
        let keys = "--set method.kind=supervised --set train.metric=loss --set model.precision=f32";
        dir.ok(&format!("train task.toml --set model.source={name} {keys} --out run"));
        let score =
            &dir.ok("export --adapter run --format gguf --quantize f32 --score --json --out gguf").json()["score"];
        assert!((number(&score["export"]) - number(&score["run"])).abs() < 1e-5, "{name}: {score}");
    }
}

#[test]
fn models_with_recurrent_layers_learn_by_reinforce_with_a_head_and_from_scratch() {
    for name in ["lfm2", "qwen3.5"] {
        let dir = TestDir::new();
        dir.copy_model(name, name);
        let recipes = [
            "--set adapter.kind=lora --set method.kind=reinforce --set train.learning_rate=0.03",
            "--set adapter.head=true --set adapter.kind=lora --set method.kind=supervised --set train.learning_rate=0.001",
            "--set model.init=random --set adapter.kind=full --set method.kind=supervised --set train.learning_rate=0.02",
        ];
        for (index, keys) in recipes.into_iter().enumerate() {
            dir.ok(&format!("train task.toml --set model.source={name} {keys} --out run{index}"));
            let summary = dir.json(&format!("run{index}/summary.json"));
            assert!(number(&summary["tuned"]["score"]) >= 0.8, "{name} {keys}: {summary}");
        }
    }
}
