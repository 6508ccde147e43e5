//! Mixture-of-experts models: scoring and selecting their experts, and training only those.

use std::collections::BTreeMap;

use safetensors::SafeTensors;

use super::*;

const TRAIN: &str = "train chat.toml --set train.generate_rows=0";

/// Returns [`TestDir::with_chats`] with this tiny model in `model`.
fn test_dir(model: &str) -> TestDir {
    let dir = TestDir::with_chats();
    fs::remove_dir_all(dir.path("model")).unwrap();
    dir.copy_model(model, "model");
    dir
}

/// Returns the bytes of each tensor of a safetensors file.
fn tensors(dir: &TestDir, name: &str) -> BTreeMap<String, Vec<u8>> {
    let bytes = dir.read(name);
    SafeTensors::deserialize(&bytes)
        .unwrap()
        .tensors()
        .into_iter()
        .map(|(name, view)| (name, view.data().to_vec()))
        .collect()
}

/// Returns the names of the tensors that the adapter in `run` changes by so much as a bit.
fn changed(dir: &TestDir, run: &str) -> Vec<String> {
    dir.ok(&format!("export --model model --format merged --precision f32 --out {run}-before"));
    dir.ok(&format!("export --model model --adapter {run} --format merged --out {run}-after"));
    let [before, after] = ["before", "after"].map(|when| tensors(dir, &format!("{run}-{when}/model.safetensors")));
    before.into_iter().filter(|(name, bytes)| after[name] != *bytes).map(|(name, _)| name).collect()
}

#[test]
fn a_run_scores_selects_and_trains_in_one_go_and_resumes_without_scoring() {
    let dir = test_dir("granitemoe");
    let train = format!("{TRAIN} --set adapter.kind=experts --set train.learning_rate=0.01");
    dir.ok(&format!("{train} --threads 1 --out whole"));
    dir.ok("routing score chat.toml --out scored");
    for name in ["expert_scores.json", "expert_cfg.json", "experts.svg"] {
        assert_eq!(dir.text(&format!("whole/{name}")), dir.text(&format!("scored/{name}")));
    }
    let scores = dir.json("scored/expert_scores.json");
    for row in ["token_scores", "gate_scores"].iter().flat_map(|kind| scores[kind].as_object().unwrap().values()) {
        assert!((row.as_object().unwrap().values().map(number).sum::<f64>() - 1.0).abs() < 1e-6, "{row}");
    }
    let summary = dir.json("whole/summary.json");
    assert!(number(&summary["difference"]["mean"]) < -1.0, "{summary}");
    assert_eq!(dir.ok("eval chat.toml --adapter whole --json").json()["score"], summary["tuned"]["score"]);
    assert_eq!(dir.ok("inspect whole/adapter --json").json()["kind"], "experts");

    dir.ok(&format!("{train} --threads 3 --set train.steps=3 --out parts"));
    dir.ok("train parts/config.toml --set train.steps=6 --resume");
    dir.ok(&format!("{train} --set adapter.selection=scored --out given"));
    for run in ["parts", "given"] {
        assert!(
            dir.read(&format!("{run}/adapter/adapter.safetensors")) == dir.read("whole/adapter/adapter.safetensors"),
            "{run}"
        );
    }
    dir.ok("routing score chat.toml --set adapter.threshold=2 --set adapter.score_tokens=1 --out brief");
    assert!(number(&dir.json("brief/expert_scores.json")["tokens"]) < number(&scores["tokens"]));
    dir.ok("routing select scored --by gate --threshold 2 --out all");
    assert_eq!(dir.json("all/expert_cfg.json")["experts"]["1"].as_array().unwrap().len(), 5);
    dir.ok(&format!("{train} --set adapter.start=whole --out more"));
    dir.run(&format!("{train} --set adapter.start=whole --set adapter.selection=all/expert_cfg.json"))
        .assert_refused(&["other experts"]);
}

#[test]
fn only_what_is_selected_changes_even_with_weight_decay() {
    let dir = test_dir("deepseek-v2-lite");
    dir.write("few.json", r#"{"experts": {"1": [4, 0]}}"#);
    let train = format!(
        "{TRAIN} --set adapter.selection=few.json --set train.weight_decay=0.1 --set train.learning_rate=0.003"
    );
    let weight_names = |parts: &[&str]| {
        let matrices = parts.iter().flat_map(|part| {
            ["down", "gate", "up"].map(|matrix| format!("model.layers.1.mlp.{part}.{matrix}_proj.weight"))
        });
        matrices.collect::<Vec<_>>()
    };
    for (run, keys, parts) in [
        ("plain", "adapter.kind=experts", &["experts.0", "experts.4"][..]),
        (
            "shared",
            "adapter.kind=experts --set adapter.shared_experts=true",
            &["experts.0", "experts.4", "shared_experts"],
        ),
        ("svf", "adapter.targets=selected", &["experts.0", "experts.4"]),
        ("lora", "adapter.targets=selected --set adapter.kind=lora", &["experts.0", "experts.4"]),
    ] {
        dir.ok(&format!("{train} --set {keys} --out {run}"));
        assert_eq!(changed(&dir, run), weight_names(parts), "{run}");
    }
    // A mix names no selection, so it is read off its matrices.
    dir.ok("mix --model model svf --out blend");
    dir.ok(&format!("{TRAIN} --set adapter.targets=selected --set adapter.start=blend --out more"));
    assert_eq!(dir.json("more/adapter/adapter.json")["selection"]["experts"], json!({ "1": [0, 4] }));
    dir.ok(&format!("{train} --set adapter.kind=experts --set adapter.non_expert_modules=true --out rest"));
    let changed = changed(&dir, "rest");
    let frozen = weight_names(&["experts.1", "experts.2", "experts.3", "experts.5", "shared_experts"]);
    assert!(
        tensors(&dir, "model/model.safetensors").keys().all(|name| changed.contains(name) != frozen.contains(name))
    );
}

#[test]
fn every_export_of_experts_is_the_model_that_was_trained() {
    for model in ["granitemoe", "mixtral"] {
        check_exports(&test_dir(model));
    }
}

fn check_exports(dir: &TestDir) {
    dir.edit_json("model/config.json", |config| {
        config["auto_map"] = json!({ "AutoModel": "own_code.Model", "A": "../b.C" })
    });
    dir.write("model/own_code.py", "code");
    dir.ok("export --model model --format merged --out copy");
    assert_eq!(dir.text("copy/own_code.py"), "code");
    assert!(tensors(dir, "copy/model.safetensors") == tensors(dir, "model/model.safetensors"));
    for kind in ["experts", "lora", "svf"] {
        dir.ok(&format!("{TRAIN} --set adapter.kind={kind} --set train.learning_rate=0.02 --out {kind}"));
        let expected = dir.logprobs(&format!("--model model --adapter {kind}"));
        dir.ok(&format!("export --model model --adapter {kind} --format merged --out {kind}-merged"));
        assert!(max_abs_diff(&dir.logprobs(&format!("--model {kind}-merged")), &expected) < 1e-4, "{kind}");
        assert!(max_abs_diff(&dir.logprobs("--model model"), &expected) > 0.01, "{kind}");
        dir.run(&format!("export --model model --adapter {kind} --format peft --out peft"))
            .assert_refused(&["--format merged"]);
    }
}

#[test]
fn the_folders_of_esft_are_written_and_read_strictly() {
    let dir = test_dir("olmoe");
    dir.ok(&format!("{TRAIN} --set adapter.kind=experts --set train.learning_rate=0.01 --out run"));
    dir.ok("export --model model --adapter run --format esft --out esft");
    let expected = dir.logprobs("--model model --adapter run");
    assert_eq!(dir.logprobs("--model model --adapter esft"), expected);

    // As older runs left them: a file for each rank, and names without `model.`.
    let bytes = dir.read("esft/experts.safetensors");
    fs::remove_file(dir.path("esft/experts.safetensors")).unwrap();
    for (index, (name, view)) in SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().enumerate() {
        assert_eq!(view.shape().len(), 2);
        dir.write(
            &format!("esft/{index}.safetensors"),
            safetensors::serialize([(&name["model.".len()..], view)], None).unwrap(),
        );
    }
    assert_eq!(dir.logprobs("--model model --adapter esft"), expected);
    let score = || dir.run("score --model model --adapter esft --input text.jsonl");
    dir.edit_json("esft/expert_cfg.json", |config| config["experts"]["1"] = json!([]));
    score().assert_refused(&["expert_cfg.json", "does not select", "layers.1."]);
    dir.edit_json("esft/expert_cfg.json", |config| config["experts"]["1"] = json!([0, 1, 2, 3, 4]));
    score().assert_refused(&["expert_cfg.json", "lacks", "layers.1."]);
}

#[test]
fn experts_learn_by_reward_too() {
    let dir = test_dir("qwen3-moe");
    dir.ok("train task.toml --set adapter.kind=experts --set adapter.threshold=0.6 --set train.learning_rate=0.02 --out run");
    assert!(number(&dir.json("run/summary.json")["difference"]["mean"]) > 0.1, "{}", dir.text("run/summary.json"));
}

#[test]
fn the_balance_loss_evens_out_the_routers_however_a_step_is_divided() {
    let dir = test_dir("mixtral");
    let balances = |run: &str, keys: &str| {
        dir.ok(&format!("{TRAIN} --set adapter.kind=full --set model.precision=f32 --set train.learning_rate=0.01 {keys} --out {run}"));
        dir.read_rows(&format!("{run}/metrics.jsonl"))
            .iter()
            .filter_map(|line| line["loss_balance"].as_f64())
            .collect::<Vec<_>>()
    };
    let strong = balances("strong", "--set method.balance=10");
    let weak = balances("faint", "--set method.balance=0.0001");
    // Two layers, of which each has a loss of about 1.
    assert!((strong[0] / 10.0 - weak[0] / 0.0001).abs() < 1e-4, "{strong:?}");
    assert!((20.0..30.0).contains(&strong[0]), "{strong:?}");
    assert!(strong[5] / 10.0 < weak[5] / 0.0001, "{strong:?} {weak:?}");
    let divided =
        balances("divided", "--set method.balance=10 --set train.micro_batch_tokens=1 --set train.recompute=true");
    assert!(max_abs_diff(&divided[..2], &strong[..2]) < 1e-3);
}

#[test]
fn a_wrong_selection_or_a_dense_model_is_refused_before_any_work() {
    let dir = test_dir("qwen2-moe");
    fs::remove_file(dir.path("model/model.safetensors")).unwrap();
    for (selection, part) in [
        (r#"{"experts": {"0": [4]}}"#, "no expert 4"),
        (r#"{"experts": {}}"#, "layer 0 is missing"),
        (r#"{"experts": {"0": [1], "1": [1]}}"#, "no layer 1 with experts"),
        (r#"{"experts": {"0": [1, 1]}}"#, "twice"),
        (r#"{"experts": {"0": []}}"#, "nothing is selected"),
        (r#"{"experts": {"0": [-1]}}"#, "line 1"),
    ] {
        dir.write("few.json", selection);
        dir.run(&format!("{TRAIN} --set adapter.kind=experts --set adapter.selection=few.json"))
            .assert_refused(&["few.json", part]);
    }
    dir.copy_model("llama", "dense");
    for key in ["adapter.kind=experts", "adapter.targets=selected", "method.balance=0.1"] {
        dir.run(&format!("{TRAIN} --set model.source=dense --set {key}")).assert_refused(&["is dense"]);
        dir.run(&format!("inspect chat.toml --set model.source=dense --set {key}")).assert_refused(&["is dense"]);
    }
    dir.run("routing score chat.toml --set model.source=dense --out scored").assert_refused(&["is dense"]);
    assert!(!dir.path("runs").exists());
    assert!(!dir.path("scored").exists());
}

#[test]
fn routing_logs_are_read_with_their_ranks_and_checked() {
    let dir = TestDir::empty();
    let select = "routing select logs --experts 3 --per-token 2 --out";
    dir.write("logs/rank_0/expert_weights_4.txt", "2\t0\t\t0.5\t0.25\n");
    dir.write("logs/rank_1/expert_weights_4.txt", "2\t1\t\t0.25\t0.125\r\n");
    dir.ok(&format!("{select} out"));
    assert_eq!(
        dir.json("out/expert_scores.json")["gate_scores"],
        json!({ "4": { "0": 0.125, "1": 0.0625, "2": 0.375 } })
    );
    assert_eq!(dir.json("out/expert_cfg.json")["experts"], json!({ "4": [2] }));
    for (line, part) in
        [("3\t0\t\t1\t1", "expert 3"), ("1\t1\t\t1\t1", "different"), ("1\t0\t\t1", "cut off"), ("", "no routing")]
    {
        dir.write("logs/expert_weights_5.txt", line);
        dir.run(&format!("{select} bad")).assert_refused(&["expert_weights_5.txt", part]);
    }
}

#[test]
#[ignore = "needs data/esft_routing"]
fn long_the_published_scores_and_selections_follow_from_the_logs() {
    let dir = TestDir::empty();
    dir.copy(&repo_path("data/esft_routing"), "logs");
    dir.ok("routing select logs --experts 64 --per-token 6 --out found");
    let found = dir.json("found/expert_scores.json");
    let published = dir.json("logs/summary.json");
    let mut largest = 0.0f64;
    for (kind, layer) in
        ["token_scores", "gate_scores"].into_iter().flat_map(|kind| ["1", "9", "17", "26"].map(|layer| (kind, layer)))
    {
        let [found, published] = [&found, &published]
            .map(|all| (0..64).map(|id| number(&all[kind][layer][id.to_string()])).collect::<Vec<_>>());
        largest = largest.max(max_abs_diff(&found, &published));
        assert_eq!(
            dir.json("found/expert_cfg.json")["experts"][layer],
            dir.json("logs/expert_config.json")["experts"][layer]
        );
    }
    println!("largest difference of a score: {largest:e}");
    assert!(largest <= 1e-4);
    dir.ok("routing select logs/summary.json --out all");
    assert_eq!(dir.json("all/expert_cfg.json")["experts"], dir.json("logs/expert_config.json")["experts"]);
}
