//! Checkpoints of trlX and NeMo, which `scripts/make_ilql_reference.py` made from the tiny GPT-2.

use flate2::Compression;
use flate2::write::GzEncoder;

use super::*;

const CHECKPOINT_NAME: &str = "megatron_gpt-loss=3.10-step=200.ckpt";

/// Returns a directory with each checkpoint and its tokenizer in a folder of its name, and their source in `model`.
pub fn test_dir() -> TestDir {
    let dir = TestDir::empty();
    let from = repo_path("tests/reference/ilql");
    dir.copy(&from, ".");
    dir.copy_model("gpt2", "model");
    for folder in ["whole", "tp4", "tp2-pp2"] {
        dir.copy(&from.join("trlx/tokenizer.json"), &format!("{folder}/tokenizer.json"));
    }
    dir.write_rows("text.jsonl", [json!({ "text": tuning_reference()["text"] })]);
    dir
}

/// Asserts that the greedy tokens at each beta are those that PyTorch gave.
#[track_caller]
fn assert_steers(dir: &TestDir, flags: &str) {
    let expected = dir.json("expected.json");
    let args =
        format!("generate {flags} --precision f32 --beta 0,4,100 --max-new-tokens 12 --json {}", expected["prompt"]);
    let found =
        dir.ok(&args).rows().into_iter().map(|row| (number(&row["beta"]).to_string(), row["token_ids"].clone()));
    assert_eq!(found.collect::<Value>(), expected["steered"], "{flags}");
}

/// Packs a folder of shards as a `.nemo` file.
fn archive(dir: &TestDir, folder: &str) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for name in fs::read_dir(dir.path(folder)).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()) {
        let (from, to) = match &name[..] {
            "megatron.yaml" => (name.clone(), "model_config.yaml".to_owned()),
            "tokenizer.json" => (name.clone(), "0123abcd_tokenizer.json".to_owned()),
            rank => (format!("{rank}/{CHECKPOINT_NAME}"), format!("{rank}/model_weights.ckpt")),
        };
        archive.append_path_with_name(dir.path(&format!("{folder}/{from}")), format!("./{to}")).unwrap();
    }
    archive.into_inner().unwrap()
}

fn replace_in(dir: &TestDir, name: &str, old: &str, new: &str) {
    let text = dir.text(name);
    assert!(text.contains(old));
    dir.write(name, text.replace(old, new));
}

#[test]
fn every_split_is_the_unsplit_model_to_the_bit() {
    let dir = test_dir();
    let mut compressed = GzEncoder::new(Vec::new(), Compression::fast());
    std::io::Write::write_all(&mut compressed, &archive(&dir, "tp4")).unwrap();
    dir.write("plain.nemo", compressed.finish().unwrap());
    dir.write("packed/ilql.nemo", archive(&dir, "tp2-pp2"));
    let expected = dir.logprobs("--model model");
    let one_file = format!("tp4/mp_rank_01/{CHECKPOINT_NAME}");
    for model in ["trlx", "whole", "tp4", "tp2-pp2", "plain.nemo", "packed", "tp4/mp_rank_00", &one_file] {
        assert_eq!(dir.logprobs(&format!("--model {model}")), expected, "{model}");
    }
    for model in ["trlx", "tp2-pp2", "packed/ilql.nemo"] {
        assert_steers(&dir, &format!("--model {model}"));
        assert_eq!(dir.ok(&format!("inspect {model} --json")).json()["value_heads"]["q_heads"], 2);
    }
    dir.run("generate --model tp4 --beta 1 Hi").assert_refused(&["no value heads"]);
}

#[test]
fn an_export_joins_the_shards_and_keeps_the_heads() {
    let dir = test_dir();
    dir.ok("export --model tp2-pp2 --format merged --out joined");
    dir.ok("export --model model --format merged --out direct");
    assert_eq!(dir.read("joined/model.safetensors"), dir.read("direct/model.safetensors"));
    assert_steers(&dir, "--model joined");
    dir.edit_json("joined/ilql.json", |settings| settings["decoding"]["transitions"] = json!({ "7": [301] }));
    dir.run("generate --model joined Hi").assert_refused(&["ilql.json", "transitions"]);
}

#[test]
fn the_latest_of_several_checkpoints_is_taken_and_named() {
    let dir = test_dir();
    dir.write(&format!("whole/{}", CHECKPOINT_NAME.replace("200", "99")), "older, and never opened");
    assert!(
        dir.ok("generate --model whole --raw Hi").stderr.contains(&format!("the latest is used: {CHECKPOINT_NAME}"))
    );
    dir.copy(&dir.path("trlx"), "out/checkpoint_1000/hf_model");
    dir.write("out/checkpoint_999/hf_model/config.json", "older, and never opened");
    assert!(dir.ok("generate --model out Hi").stderr.contains("checkpoint_1000"));
    assert_steers(&dir, "--model out/checkpoint_1000");
}

#[test]
fn the_yaml_is_read_as_nemo_writes_it() {
    let dir = test_dir();
    let yaml = "tp4/megatron.yaml";
    let expected = dir.logprobs("--model tp4");
    replace_in(&dir, yaml, "ffn_hidden_size: 48", "ffn_hidden_size: ${multiply:1.5, ${.hidden_size}}");
    replace_in(&dir, yaml, "tensor_model_parallel_size: 4", "tensor_model_parallel_size: 8\n  clip: .inf");
    dir.write("tp4/config.json", "{}");
    assert_eq!(dir.logprobs("--model tp4"), expected);
    replace_in(&dir, yaml, "kv_channels: null", "bias_activation_fusion: False");
    assert!(
        (1e-6..0.1).contains(&max_abs_diff(&dir.logprobs("--model tp4"), &expected)),
        "the exact GELU differs a little"
    );

    // A training run has its settings above its checkpoints.
    fs::create_dir(dir.path("run")).unwrap();
    fs::rename(dir.path("whole"), dir.path("run/checkpoints")).unwrap();
    fs::rename(dir.path("run/checkpoints/megatron.yaml"), dir.path("run/hparams.yaml")).unwrap();
    fs::rename(dir.path("run/checkpoints/tokenizer.json"), dir.path("run/tokenizer.json")).unwrap();
    replace_in(&dir, "run/hparams.yaml", "\nmodel:", "\ncfg:");
    assert_eq!(dir.logprobs("--model run"), expected);
}

#[test]
fn the_older_files_of_a_tokenizer_will_do() {
    let dir = test_dir();
    let bpe = &dir.json("trlx/tokenizer.json")["model"];
    let line = |pair: &Value| format!("{} {}\n", pair[0].as_str().unwrap(), pair[1].as_str().unwrap());
    dir.write("whole/1f_merges.txt", bpe["merges"].as_array().unwrap().iter().map(line).collect::<String>());
    dir.write("whole/2e_vocab.json", bpe["vocab"].to_string());
    dir.edit_json("whole/tokenizer.json", |tokenizer| tokenizer["post_processor"] = Value::Null);
    let reply =
        || dir.ok("generate --model whole --raw --json '<|endoftext|>Héllo there, 12'").json()["token_ids"].clone();
    let expected = reply();
    fs::remove_file(dir.path("whole/tokenizer.json")).unwrap();
    assert_eq!(reply(), expected);
}

#[test]
fn shards_that_do_not_make_a_model_are_refused_by_name() {
    let shard = &format!("tp4/mp_rank_02/{CHECKPOINT_NAME}");
    let remove = |name: &'static str| move |dir: &TestDir| fs::remove_dir_all(dir.path(name)).unwrap();
    let swap = |name: &'static str| move |dir: &TestDir| dir.write(shard, dir.read(name));
    let edit =
        |old: &'static str, new: &'static str| move |dir: &TestDir| replace_in(dir, "tp4/megatron.yaml", old, new);
    let renamed = |dir: &TestDir| fs::rename(dir.path(shard), dir.path(&shard.replace("200", "100"))).unwrap();
    let flipped = |dir: &TestDir| {
        let mut bytes = dir.read(shard);
        let middle = bytes.len() / 2;
        for byte in &mut bytes[middle..middle + 300] {
            *byte ^= 1;
        }
        dir.write(shard, bytes);
    };
    let check = |model: &str, damage: &dyn Fn(&TestDir), parts: &[&str]| {
        let dir = test_dir();
        damage(&dir);
        dir.run(&format!("generate --model {model} --raw Hi")).assert_refused(parts);
        dir.run(&format!("export --model {model} --format merged --out out")).assert_refused(parts);
        assert!(!dir.path("out").exists());
    };
    check("tp4", &remove("tp4/mp_rank_00"), &["mp_rank_00 is missing"]);
    check("tp4", &remove("tp4/mp_rank_03"), &["mp_rank_03 is missing", "TP 4"]);
    check("tp2-pp2", &remove("tp2-pp2/tp_rank_01_pp_rank_001"), &["tp_rank_01_pp_rank_001 is missing"]);
    check("tp4", &renamed, &["mp_rank_02", "different steps", "step=100"]);
    check("tp4", &swap("stale.shard"), &["mp_rank_02", "different steps", "100", "200"]);
    check("tp4", &swap("drifted.shard"), &["mp_rank_02", "final_layernorm.bias", "replicas disagree"]);
    check("tp4", &|dir| dir.write(shard, &dir.read(shard)[..20_000]), &["mp_rank_02", "cut off"]);
    check("tp4", &flipped, &["mp_rank_02"]);
    check("a.nemo", &|dir| dir.write("a.nemo", &archive(dir, "tp4")[..60_000]), &["a.nemo", "cut off"]);
    check(
        "tp4",
        &edit("kv_channels: null", "position_embedding_type: rope"),
        &["megatron.yaml", "position_embedding_type", "rope"],
    );
    check("tp4", &edit("kv_channels: null", "virtual_pipeline_model_parallel_size: 2"), &["virtual_pipeline"]);
    check("tp4", &edit("num_layers: 2", "num_layers: 4"), &["2 layers", "num_layers"]);
    check("tp4", &edit("ffn_hidden_size: 48", "ffn_hidden_size: 64"), &["dense_h_to_4h", "64"]);
    check("tp4", &edit("hidden_size: 32", "hidden_size: ${.hidden_size}"), &["hidden_size", "worked out"]);
    check("tp4", &|dir| fs::remove_file(dir.path("tp4/megatron.yaml")).unwrap(), &["no YAML file"]);
    check("deep", &|dir| dir.write("deep/pytorch_model/mp_rank_00_model_states.pt", ""), &["DeepSpeed"]);
}

#[test]
fn what_a_pickle_would_call_is_not_called() {
    let dir = test_dir();
    dir.write("trlx/pytorch_model.bin", b"\x80\x02}X\x01\0\0\0acos\nmkdir\nX\x06\0\0\0called\x85Rs.");
    dir.run("generate --model trlx Hi").assert_refused(&["pytorch_model.bin"]);
    assert!(!dir.path("called").exists());
}
