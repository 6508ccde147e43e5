//! Checkpoints of trlX and NeMo, which `scripts/make_ilql_reference.py` made from the tiny GPT-2.

use flate2::Compression;
use flate2::write::GzEncoder;

use super::*;

const SAVED: &str = "megatron_gpt-loss=3.10-step=200.ckpt";

/// Has each checkpoint in a folder of its name, with its tokenizer, and the model that they came from in `model`.
pub fn desk() -> TestDir {
    let (desk, from) = (TestDir::empty(), repo_path("tests/reference/ilql"));
    desk.copy(&from, ".");
    desk.copy_model("gpt2", "model");
    for folder in ["whole", "tp4", "tp2-pp2"] {
        desk.copy(&from.join("trlx/tokenizer.json"), &format!("{folder}/tokenizer.json"));
    }
    desk.write_rows("text.jsonl", [json!({ "text": tuning_reference()["text"] })]);
    desk
}

/// Greedy tokens at each beta, as PyTorch has them.
#[track_caller]
fn assert_steers(desk: &TestDir, flags: &str) {
    let expected = desk.json("expected.json");
    let words =
        format!("generate {flags} --precision f32 --beta 0,4,100 --max-new-tokens 12 --json {}", expected["prompt"]);
    let found =
        desk.ok(&words).rows().into_iter().map(|row| (number(&row["beta"]).to_string(), row["token_ids"].clone()));
    assert_eq!(Value::from_iter(found), expected["steered"], "{flags}");
}

/// As `model.nemo`, from a folder of shards.
fn archive(desk: &TestDir, folder: &str) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for name in fs::read_dir(desk.path(folder)).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap())
    {
        let (from, to) = match &name[..] {
            "megatron.yaml" => (name.clone(), "model_config.yaml".to_owned()),
            "tokenizer.json" => (name.clone(), "0123abcd_tokenizer.json".to_owned()),
            rank => (format!("{rank}/{SAVED}"), format!("{rank}/model_weights.ckpt")),
        };
        archive.append_path_with_name(desk.path(&format!("{folder}/{from}")), format!("./{to}")).unwrap();
    }
    archive.into_inner().unwrap()
}

fn replace_in(desk: &TestDir, name: &str, old: &str, new: &str) {
    let text = desk.text(name);
    assert!(text.contains(old));
    desk.write(name, text.replace(old, new));
}

#[test]
fn every_split_is_the_unsplit_model_to_the_bit() {
    let desk = desk();
    let mut compressed = GzEncoder::new(Vec::new(), Compression::fast());
    std::io::Write::write_all(&mut compressed, &archive(&desk, "tp4")).unwrap();
    desk.write("plain.nemo", compressed.finish().unwrap());
    desk.write("packed/ilql.nemo", archive(&desk, "tp2-pp2"));
    let (expected, one_file) = (desk.logprobs("--model model"), format!("tp4/mp_rank_01/{SAVED}"));
    for model in ["trlx", "whole", "tp4", "tp2-pp2", "plain.nemo", "packed", "tp4/mp_rank_00", &one_file] {
        assert_eq!(desk.logprobs(&format!("--model {model}")), expected, "{model}");
    }
    for model in ["trlx", "tp2-pp2", "packed/ilql.nemo"] {
        assert_steers(&desk, &format!("--model {model}"));
        assert_eq!(desk.ok(&format!("inspect {model} --json")).json()["value_heads"]["q_heads"], 2);
    }
    desk.run("generate --model tp4 --beta 1 Hi").assert_refused(&["no value heads"]);
}

#[test]
fn an_export_joins_the_shards_and_keeps_the_heads() {
    let desk = desk();
    desk.ok("export --model tp2-pp2 --format merged --out joined");
    desk.ok("export --model model --format merged --out direct");
    assert_eq!(desk.read("joined/model.safetensors"), desk.read("direct/model.safetensors"));
    assert_steers(&desk, "--model joined");
    desk.edit_json("joined/ilql.json", |settings| settings["decoding"]["transitions"] = json!({ "7": [301] }));
    desk.run("generate --model joined Hi").assert_refused(&["ilql.json", "transitions"]);
}

#[test]
fn the_latest_of_several_checkpoints_is_taken_and_named() {
    let desk = desk();
    desk.write(&format!("whole/{}", SAVED.replace("200", "99")), "older, and never opened");
    assert!(desk.ok("generate --model whole --raw Hi").stderr.contains(&format!("the latest is used: {SAVED}")));
    desk.copy(&desk.path("trlx"), "out/checkpoint_1000/hf_model");
    desk.write("out/checkpoint_999/hf_model/config.json", "older, and never opened");
    assert!(desk.ok("generate --model out Hi").stderr.contains("checkpoint_1000"));
    assert_steers(&desk, "--model out/checkpoint_1000");
}

#[test]
fn the_yaml_is_read_as_nemo_writes_it() {
    let (desk, yaml) = (desk(), "tp4/megatron.yaml");
    let expected = desk.logprobs("--model tp4");
    replace_in(&desk, yaml, "ffn_hidden_size: 48", "ffn_hidden_size: ${multiply:1.5, ${.hidden_size}}");
    replace_in(&desk, yaml, "tensor_model_parallel_size: 4", "tensor_model_parallel_size: 8\n  clip: .inf");
    desk.write("tp4/config.json", "{}");
    assert_eq!(desk.logprobs("--model tp4"), expected);
    replace_in(&desk, yaml, "kv_channels: null", "bias_activation_fusion: False");
    assert!(
        (1e-6..0.1).contains(&max_abs_diff(&desk.logprobs("--model tp4"), &expected)),
        "the exact GELU differs a little"
    );

    // A training run has its settings above its checkpoints.
    fs::create_dir(desk.path("run")).unwrap();
    fs::rename(desk.path("whole"), desk.path("run/checkpoints")).unwrap();
    fs::rename(desk.path("run/checkpoints/megatron.yaml"), desk.path("run/hparams.yaml")).unwrap();
    fs::rename(desk.path("run/checkpoints/tokenizer.json"), desk.path("run/tokenizer.json")).unwrap();
    replace_in(&desk, "run/hparams.yaml", "\nmodel:", "\ncfg:");
    assert_eq!(desk.logprobs("--model run"), expected);
}

#[test]
fn the_older_files_of_a_tokenizer_will_do() {
    let desk = desk();
    let pairs = &desk.json("trlx/tokenizer.json")["model"];
    let line = |pair: &Value| format!("{} {}\n", pair[0].as_str().unwrap(), pair[1].as_str().unwrap());
    desk.write("whole/1f_merges.txt", pairs["merges"].as_array().unwrap().iter().map(line).collect::<String>());
    desk.write("whole/2e_vocab.json", pairs["vocab"].to_string());
    desk.edit_json("whole/tokenizer.json", |tokenizer| tokenizer["post_processor"] = Value::Null);
    let reply =
        || desk.ok("generate --model whole --raw --json '<|endoftext|>Héllo there, 12'").json()["token_ids"].clone();
    let expected = reply();
    fs::remove_file(desk.path("whole/tokenizer.json")).unwrap();
    assert_eq!(reply(), expected);
}

#[test]
fn shards_that_do_not_make_a_model_are_refused_by_name() {
    let shard = &format!("tp4/mp_rank_02/{SAVED}");
    let remove = |name: &'static str| move |desk: &TestDir| fs::remove_dir_all(desk.path(name)).unwrap();
    let swap = |name: &'static str| move |desk: &TestDir| desk.write(shard, desk.read(name));
    let edit =
        |old: &'static str, new: &'static str| move |desk: &TestDir| replace_in(desk, "tp4/megatron.yaml", old, new);
    let renamed = |desk: &TestDir| fs::rename(desk.path(shard), desk.path(&shard.replace("200", "100"))).unwrap();
    let flipped = |desk: &TestDir| {
        let mut bytes = desk.read(shard);
        let middle = bytes.len() / 2;
        bytes[middle..middle + 300].iter_mut().for_each(|byte| *byte ^= 1);
        desk.write(shard, bytes);
    };
    let check = |model: &str, damage: &dyn Fn(&TestDir), parts: &[&str]| {
        let desk = desk();
        damage(&desk);
        desk.run(&format!("generate --model {model} --raw Hi")).assert_refused(parts);
        desk.run(&format!("export --model {model} --format merged --out out")).assert_refused(parts);
        assert!(!desk.path("out").exists());
    };
    check("tp4", &remove("tp4/mp_rank_00"), &["mp_rank_00 is missing"]);
    check("tp4", &remove("tp4/mp_rank_03"), &["mp_rank_03 is missing", "TP 4"]);
    check("tp2-pp2", &remove("tp2-pp2/tp_rank_01_pp_rank_001"), &["tp_rank_01_pp_rank_001 is missing"]);
    check("tp4", &renamed, &["mp_rank_02", "different steps", "step=100"]);
    check("tp4", &swap("stale.shard"), &["mp_rank_02", "different steps", "100", "200"]);
    check("tp4", &swap("drifted.shard"), &["mp_rank_02", "final_layernorm.bias", "replicas disagree"]);
    check("tp4", &|desk| desk.write(shard, &desk.read(shard)[..20_000]), &["mp_rank_02", "cut off"]);
    check("tp4", &flipped, &["mp_rank_02"]);
    check("a.nemo", &|desk| desk.write("a.nemo", &archive(desk, "tp4")[..60_000]), &["a.nemo", "cut off"]);
    check(
        "tp4",
        &edit("kv_channels: null", "position_embedding_type: rope"),
        &["megatron.yaml", "position_embedding_type", "rope"],
    );
    check("tp4", &edit("kv_channels: null", "virtual_pipeline_model_parallel_size: 2"), &["virtual_pipeline"]);
    check("tp4", &edit("num_layers: 2", "num_layers: 4"), &["2 layers", "num_layers"]);
    check("tp4", &edit("ffn_hidden_size: 48", "ffn_hidden_size: 64"), &["dense_h_to_4h", "64"]);
    check("tp4", &edit("hidden_size: 32", "hidden_size: ${.hidden_size}"), &["hidden_size", "worked out"]);
    check("tp4", &|desk| fs::remove_file(desk.path("tp4/megatron.yaml")).unwrap(), &["no YAML file"]);
    check("deep", &|desk| desk.write("deep/pytorch_model/mp_rank_00_model_states.pt", ""), &["DeepSpeed"]);
}

#[test]
fn what_a_pickle_would_call_is_not_called() {
    let desk = desk();
    desk.write("trlx/pytorch_model.bin", b"\x80\x02}X\x01\0\0\0acos\nmkdir\nX\x06\0\0\0called\x85Rs.");
    desk.run("generate --model trlx Hi").assert_refused(&["pytorch_model.bin"]);
    assert!(!desk.path("called").exists());
}
