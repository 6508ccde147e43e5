//! Mixing, dispatching, transferring and importing experts.

use std::collections::BTreeMap;

use super::*;

impl TestDir {
    /// Creates what [`Self::new`] does, and the runs `experts/digits` and `experts/words`. Each learned another label,
    /// from inputs of its own kind.
    pub fn with_experts() -> Self {
        let dir = Self::new();
        for (name, label, unit) in [("digits", "no", "7 30 "), ("words", "maybe", "the steel ")] {
            let rows = |range: std::ops::Range<usize>| {
                range.map(|row| json!({ "text": format!("{}{row}", unit.repeat(2 + row % 3)), "label": label }))
            };
            let mut args = format!(
                "train task.toml --out experts/{name} --set 'adapter.description=Rows of {name}' --set 'task.labels=[\"maybe\", \"no\", \"yes\"]'"
            );
            for (split, range) in [("train", 0..30), ("validation", 30..40), ("test", 900..910)] {
                dir.write_rows(&format!("{name}/{split}.jsonl"), rows(range));
                args += &format!(" --set task.{split}={name}/{split}.jsonl");
            }
            dir.ok(&args);
            assert!(number(&dir.json(&format!("experts/{name}/summary.json"))["best_step"]) > 0.0);
        }
        dir
    }

    /// Returns what `temper score` prints for the test rows.
    pub fn scores(&self, flags: &str) -> String {
        self.ok(&format!("score --model model --input test.jsonl --json {flags}")).stdout
    }

    /// Returns the tensors of the adapter in `folder`.
    fn tensors(&self, folder: &str) -> BTreeMap<String, Vec<f32>> {
        let bytes = self.read(&format!("{folder}/adapter.safetensors"));
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors.into_iter().map(|(name, view)| (name, bytemuck::pod_collect_to_vec(view.data()))).collect()
    }
}

#[test]
fn a_mix_is_an_adapter_of_its_own_and_one_weight_is_that_expert() {
    let dir = TestDir::with_experts();
    let [base, digits, words] =
        ["", "--adapter experts/digits", "--adapter experts/words"].map(|flags| dir.scores(flags));
    for (out, experts) in [
        ("one", "experts/digits=0 experts/words=1"),
        ("normalised", "experts/digits=5 experts/words=0 --normalize"),
        ("none", "experts/digits=0 experts/words=0 --normalize"),
        ("against", "experts/words=-1"),
        ("even", "experts/digits experts/words"),
    ] {
        dir.ok(&format!("mix --model model {experts} --out {out}"));
    }
    dir.run("mix --model model experts/digits=1 experts/words --out new").assert_refused(&["only some"]);
    dir.run("mix --model model experts/digits --out one").assert_refused(&["one", "--out"]);
    fs::remove_dir_all(dir.path("experts")).unwrap();

    assert_eq!(
        ["one", "normalised", "none"].map(|mix| dir.scores(&format!("--adapter {mix}"))),
        [&*words, &digits, &base]
    );
    assert!(
        ["against", "even"]
            .iter()
            .all(|mix| ![&base, &digits, &words].contains(&&dir.scores(&format!("--adapter {mix}"))))
    );
    assert_eq!(dir.ok("inspect even --json").json()["made_from"], json!({ "mix": { "digits": 0.5, "words": 0.5 } }));
}

#[test]
fn each_row_is_answered_as_its_expert_alone_would_and_other_is_the_base_model() {
    let dir = TestDir::with_experts();
    dir.write_rows("others.jsonl", (0..50).map(|row| json!({ "text": format!("ÆØ ¿{}?", "é".repeat(1 + row % 7)) })));
    dir.ok("classifier experts --other others.jsonl --set train.learning_rate=0.1 --set train.steps=100");
    let rows = dir.text("experts/.classifier/train.jsonl") + &dir.text("experts/.classifier/validation.jsonl");
    assert!(rows.contains("steel 29"), "no test row may be among them");
    assert!(rows.contains("\"other\""), "no test row may be among them");
    assert!(!rows.contains("90"), "no test row may be among them");

    let prompts = ["7 30 7 30 55", "ÆØ ¿ééé?", "the steel the steel 55", "ÆØ ¿é?", "7 30 7 30 7 30 56"];
    dir.write_rows("in.jsonl", prompts.map(|prompt| json!({ "prompt": prompt })));
    let generate = |flags: &str| {
        dir.ok(&format!("generate --model model --input in.jsonl --json --max-new-tokens 8 --temperature 1 {flags}"))
            .rows()
    };
    for dispatch in ["", "--dispatch prompt"] {
        let rows = generate(&format!("--experts experts {dispatch}"));
        for (index, row) in rows.iter().enumerate() {
            let name = row["expert"].as_str().unwrap();
            let alone = generate(&if name == "other" { String::new() } else { format!("--adapter experts/{name}") });
            assert_eq!(row["token_ids"], alone[index]["token_ids"], "{name}");
        }
        let chosen = rows.iter().map(|row| row["expert"].as_str().unwrap()).collect::<Vec<_>>();
        assert!(!dispatch.is_empty() || chosen == ["digits", "other", "words", "other", "digits"], "{chosen:?}");
    }
    assert_eq!(dir.ok("generate --model model --experts experts --as-trained '7 30 7 30 55'").stdout, "[digits] no\n");

    // The first pass sees nothing of the task's own prompt.
    dir.write("mixed.jsonl", dir.text("digits/validation.jsonl") + &dir.text("words/validation.jsonl"));
    let evaluate = |flags: &str| {
        dir.ok(&format!("eval task.toml --set task.test=mixed.jsonl --experts experts --json {flags}")).json()
    };
    assert_eq!(
        evaluate("--outputs mixed-out.jsonl"),
        json!({ "metric": "accuracy", "score": 1.0, "n": 20, "experts": { "digits": 10, "words": 10 } })
    );
    assert_eq!(dir.read_rows("mixed-out.jsonl")[0]["expert"], "digits");
    assert_eq!(
        evaluate("--set 'task.prompt={input} ÆØ ¿ééé?' --set task.prefill=Well")["experts"],
        json!({ "digits": 10, "words": 10 })
    );
}

#[test]
fn dispatch_is_scored_as_it_is_served() {
    let dir = TestDir::with_experts();
    // A row that goes to `words` can no longer get the task's label.
    dir.edit_json("experts/words/adapter/adapter.json", |manifest| manifest["usage"]["labels"] = json!(["up", "down"]));
    dir.ok("classifier experts --set train.learning_rate=0.1");
    dir.write(
        "mixed.jsonl",
        dir.text("digits/test.jsonl") + &dir.text("words/test.jsonl") + r#"{"text": "Tell me a joke", "label": "no"}"#,
    );
    dir.ok("eval task.toml --set task.test=mixed.jsonl --experts experts --outputs judged.jsonl");
    let evaluation = dir.read_rows("judged.jsonl");
    let served = dir.ok("generate --model model --experts experts --input mixed.jsonl --json").rows();
    let answers =
        |rows: &[Value]| rows.iter().map(|row| [row["expert"].clone(), row["text"].clone()]).collect::<Vec<_>>();
    assert_eq!(answers(&evaluation), answers(&served));
    assert!(evaluation.iter().any(|row| row["expert"] == "words"));
    assert!(evaluation.iter().all(|row| row["expert"] != "words" || row["score"] == 0.0));
}

#[test]
fn a_folder_of_experts_is_checked() {
    let dir = TestDir::with_experts();
    let dispatch = |flags: &str| dir.run(&format!("generate --model model --max-new-tokens 1 Hello --experts {flags}"));
    dispatch("expert").assert_refused(&["expert", "cannot be read"]);
    dispatch("experts/words").assert_refused(&["a single expert"]);
    for flags in ["experts", "experts --dispatch classifier"] {
        dispatch(flags).assert_refused(&["no classifier", "temper classifier"]);
    }

    dir.ok("classifier experts --set train.steps=1");
    dir.run("classifier experts").assert_refused(&["already exists", "--resume"]);
    dir.ok("classifier experts --set train.steps=2 --resume");
    dir.edit_json("experts/classifier/summary.json", |summary| summary["tuned"] = json!({ "score": 0.05, "n": 90 }));
    dispatch("experts").assert_refused(&["classifier", "worse than chance"]);
    dir.ok("mix --model model experts/words --out experts/third");
    dispatch("experts --dispatch prompt").assert_refused(&["third", "adapter.json", "no description"]);
    dir.edit_json("experts/third/adapter.json", |manifest| manifest["description"] = json!("More"));
    dispatch("experts").assert_refused(&["classifier", "are now digits, third, words, other"]);
    assert!(dispatch("experts --dispatch prompt").ok().stdout.starts_with('['));
    fs::remove_dir_all(dir.path("experts/classifier")).unwrap();
    dir.run("classifier experts").assert_refused(&["third", "config.toml"]);
}

#[test]
fn a_mix_can_be_trained_among_its_experts_and_keeps_an_edited_description() {
    let dir = TestDir::with_experts();
    dir.ok("train task.toml --set adapter.kind=mix --set 'adapter.experts=[\"experts\"]' --set train.steps=1 --out experts/mix");
    dir.edit_json("experts/mix/adapter/adapter.json", |manifest| manifest["description"] = json!("Edited"));
    dir.ok("train experts/mix/config.toml --set train.steps=2 --resume");
    assert_eq!(dir.json("experts/mix/adapter/adapter.json")["description"], "Edited");

    dir.copy_altered_model("sibling");
    dir.ok("train task.toml --set model.source=sibling --set adapter.description=Strange --set train.steps=1 --out experts/strange");
    dir.run("classifier experts").assert_refused(&["strange", "another model"]);
}

#[test]
fn a_conversation_gets_the_trained_prompt_too() {
    let dir = TestDir::new();
    dir.ok("train task.toml --set task.kind=exact --set 'task.prompt=Say {input}!' --set train.steps=0 --out run");
    dir.write_rows("in.jsonl", [json!({ "messages": [{ "role": "user", "content": "hi" }] })]);
    let trained = dir.ok("generate --model model --adapter run --as-trained --input in.jsonl").stdout;
    assert_eq!(trained, dir.ok("generate --model model --max-new-tokens 32 'Say hi!'").stdout);
}

#[test]
fn an_expert_moves_to_another_model_only_when_asked_and_only_if_it_fits() {
    let dir = TestDir::new();
    dir.copy_altered_model("sibling");
    dir.copy_model("qwen2", "deeper");
    dir.copy_model("qwen3", "wider");
    for kind in ["svf", "lora"] {
        dir.ok(&format!("train task.toml --set adapter.kind={kind} --set train.learning_rate=0.03 --out {kind}"));
        dir.run(&format!("generate --model sibling --adapter {kind} Hello"))
            .assert_refused(&["another model", "temper transfer"]);
        dir.ok(&format!("transfer {kind} --model sibling --out {kind}-moved")).assert_warns("temper eval");
        dir.ok(&format!("generate --model sibling --adapter {kind}-moved --as-trained Hello"));
        assert_eq!(dir.tensors(&format!("{kind}-moved")), dir.tensors(&format!("{kind}/adapter")));
        dir.run(&format!("transfer {kind} --model deeper --out new")).assert_refused(&["another shape", "3 layers"]);
        dir.run(&format!("transfer {kind} --model wider --out new"))
            .assert_refused(&["another shape", "model.layers.0."]);
    }
    assert!(!dir.path("new").exists());
}

#[test]
fn the_references_files_are_imported_by_their_content() {
    let dir = TestDir::new();
    let names =
        (0..2).flat_map(|layer| ["gate", "up", "down"].map(|part| format!("model.layers.{layer}.mlp.{part}_proj")));
    // The logits follow a formula, which has an offset from the matrix `second_from` on. Only the combination has one.
    for (file, second_from) in [("policy_params", 6), ("learnable_params", 6), ("combination", 2)] {
        dir.write("expert.bin", fs::read(repo_path(&format!("tests/reference/{file}.pt"))).unwrap());
        dir.ok(&format!("import expert.bin --model model --out {file}"));
        let tensors = dir.tensors(file);
        assert_eq!(tensors.len(), 6);
        for (matrix, name) in names.clone().enumerate() {
            let expected = (0..40)
                .map(|index| ((index + 3 * matrix + 5 * usize::from(matrix >= second_from)) % 16) as f32 / 8.0 - 1.0);
            assert!(
                tensors[&name].iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-12),
                "{file} {name}"
            );
        }
        assert_ne!(dir.scores(&format!("--adapter {file}")), dir.scores(""));
    }
    dir.copy_model("qwen3", "wider");
    dir.run("import expert.bin --model wider --out new").assert_refused(&[
        "expert.bin",
        "40 numbers",
        "48 singular values",
    ]);
    dir.write("cut.pt", &dir.read("expert.bin")[..900]);
    dir.run("import cut.pt --model model --out new").assert_refused(&["cut.pt", "cannot be read as a PyTorch file"]);
}

#[test]
fn a_pickle_is_never_run() {
    let dir = TestDir::new();
    // Python would load this as {"a": os.mkdir("ran")}.
    dir.write("trap.pt", b"\x80\x02}X\x01\x00\x00\x00acos\nmkdir\nX\x03\x00\x00\x00ran\x85Rs.");
    dir.run("import trap.pt --model model --out new").assert_refused(&["trap.pt"]);
    assert!(!dir.path("ran").exists());
    assert!(!dir.path("new").exists());
}
