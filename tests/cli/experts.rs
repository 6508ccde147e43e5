//! Mixing, dispatching, transferring and importing experts.

use std::collections::BTreeMap;

use super::*;

impl TestDir {
    /// The folder `experts` with `digits` and `words`, which learned other answers from inputs of their own kind.
    pub fn with_experts() -> Self {
        let desk = Self::new();
        for (name, label, unit) in [("digits", "no", "7 30 "), ("words", "maybe", "the steel ")] {
            let rows = |range: std::ops::Range<usize>| {
                range.map(|row| json!({ "text": format!("{}{row}", unit.repeat(2 + row % 3)), "label": label }))
            };
            let mut words = format!(
                "train task.toml --out experts/{name} --set 'adapter.description=Rows of {name}' --set 'task.labels=[\"maybe\", \"no\", \"yes\"]'"
            );
            for (split, range) in [("train", 0..30), ("validation", 30..40), ("test", 900..910)] {
                desk.write_rows(&format!("{name}/{split}.jsonl"), rows(range));
                words += &format!(" --set task.{split}={name}/{split}.jsonl");
            }
            desk.ok(&words);
            assert!(number(&desk.json(&format!("experts/{name}/summary.json"))["best_step"]) > 0.0);
        }
        desk
    }

    pub fn scores(&self, flags: &str) -> String {
        self.ok(&format!("score --model model --input test.jsonl --json {flags}")).stdout
    }

    fn tensors(&self, folder: &str) -> BTreeMap<String, Vec<f32>> {
        let bytes = self.read(&format!("{folder}/adapter.safetensors"));
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors.into_iter().map(|(name, view)| (name, bytemuck::pod_collect_to_vec(view.data()))).collect()
    }
}

#[test]
fn a_mix_is_an_adapter_of_its_own_and_one_weight_is_that_expert() {
    let desk = TestDir::with_experts();
    let [base, digits, words] =
        ["", "--adapter experts/digits", "--adapter experts/words"].map(|flags| desk.scores(flags));
    for (out, experts) in [
        ("one", "experts/digits=0 experts/words=1"),
        ("normalised", "experts/digits=5 experts/words=0 --normalize"),
        ("none", "experts/digits=0 experts/words=0 --normalize"),
        ("against", "experts/words=-1"),
        ("even", "experts/digits experts/words"),
    ] {
        desk.ok(&format!("mix --model model {experts} --out {out}"));
    }
    desk.run("mix --model model experts/digits=1 experts/words --out new").assert_refused(&["only some"]);
    desk.run("mix --model model experts/digits --out one").assert_refused(&["one", "--out"]);
    fs::remove_dir_all(desk.path("experts")).unwrap();

    assert_eq!(
        ["one", "normalised", "none"].map(|mix| desk.scores(&format!("--adapter {mix}"))),
        [&*words, &digits, &base]
    );
    assert!(
        ["against", "even"]
            .iter()
            .all(|mix| ![&base, &digits, &words].contains(&&desk.scores(&format!("--adapter {mix}"))))
    );
    assert_eq!(desk.ok("inspect even --json").json()["made_from"], json!({ "mix": { "digits": 0.5, "words": 0.5 } }));
}

#[test]
fn each_row_is_answered_as_its_expert_alone_would_and_other_is_the_base_model() {
    let desk = TestDir::with_experts();
    desk.write_rows("others.jsonl", (0..50).map(|row| json!({ "text": format!("ÆØ ¿{}?", "é".repeat(1 + row % 7)) })));
    desk.ok("classifier experts --other others.jsonl --set train.learning_rate=0.1 --set train.steps=100");
    let rows = desk.text("experts/.classifier/train.jsonl") + &desk.text("experts/.classifier/validation.jsonl");
    assert!(
        rows.contains("steel 29") && rows.contains("\"other\"") && !rows.contains("90"),
        "no test row may be among them"
    );

    let prompts = ["7 30 7 30 55", "ÆØ ¿ééé?", "the steel the steel 55", "ÆØ ¿é?", "7 30 7 30 7 30 56"];
    desk.write_rows("in.jsonl", prompts.map(|prompt| json!({ "prompt": prompt })));
    let generate = |flags: &str| {
        desk.ok(&format!("generate --model model --input in.jsonl --json --max-new-tokens 8 --temperature 1 {flags}"))
            .rows()
    };
    for dispatch in ["", "--dispatch prompt"] {
        let rows = generate(&format!("--experts experts {dispatch}"));
        for (index, row) in rows.iter().enumerate() {
            let name = row["expert"].as_str().unwrap();
            let alone = generate(&if name == "other" { String::new() } else { format!("--adapter experts/{name}") });
            assert_eq!(row["token_ids"], alone[index]["token_ids"], "{name}");
        }
        let chosen = Vec::from_iter(rows.iter().map(|row| row["expert"].as_str().unwrap()));
        assert!(!dispatch.is_empty() || chosen == ["digits", "other", "words", "other", "digits"], "{chosen:?}");
    }
    assert_eq!(desk.ok("generate --model model --experts experts --as-trained '7 30 7 30 55'").stdout, "[digits] no\n");

    // The first pass sees nothing of the task's own prompt.
    desk.write("mixed.jsonl", desk.text("digits/validation.jsonl") + &desk.text("words/validation.jsonl"));
    let evaluate = |flags: &str| {
        desk.ok(&format!("eval task.toml --set task.test=mixed.jsonl --experts experts --json {flags}")).json()
    };
    assert_eq!(
        evaluate("--outputs mixed-out.jsonl"),
        json!({ "metric": "accuracy", "score": 1.0, "n": 20, "experts": { "digits": 10, "words": 10 } })
    );
    assert_eq!(json_lines(&desk.text("mixed-out.jsonl"))[0]["expert"], "digits");
    assert_eq!(
        evaluate("--set 'task.prompt={input} ÆØ ¿ééé?' --set task.prefill=Well")["experts"],
        json!({ "digits": 10, "words": 10 })
    );
}

#[test]
fn dispatch_is_scored_as_it_is_served() {
    let desk = TestDir::with_experts();
    // A row that goes to `words` can no longer get the task's label.
    desk.edit_json("experts/words/adapter/adapter.json", |manifest| {
        manifest["usage"]["labels"] = json!(["up", "down"])
    });
    desk.ok("classifier experts --set train.learning_rate=0.1");
    desk.write(
        "mixed.jsonl",
        desk.text("digits/test.jsonl")
            + &desk.text("words/test.jsonl")
            + r#"{"text": "Tell me a joke", "label": "no"}"#,
    );
    desk.ok("eval task.toml --set task.test=mixed.jsonl --experts experts --outputs judged.jsonl");
    let judged = json_lines(&desk.text("judged.jsonl"));
    let served = desk.ok("generate --model model --experts experts --input mixed.jsonl --json").rows();
    let answers = |rows: &[Value]| Vec::from_iter(rows.iter().map(|row| [row["expert"].clone(), row["text"].clone()]));
    assert_eq!(answers(&judged), answers(&served));
    assert!(judged.iter().any(|row| row["expert"] == "words"));
    assert!(judged.iter().all(|row| row["expert"] != "words" || row["score"] == 0.0));
}

#[test]
fn a_folder_of_experts_is_checked() {
    let desk = TestDir::with_experts();
    let dispatch =
        |flags: &str| desk.run(&format!("generate --model model --max-new-tokens 1 Hello --experts {flags}"));
    dispatch("expert").assert_refused(&["expert", "cannot be read"]);
    dispatch("experts/words").assert_refused(&["a single expert"]);
    for flags in ["experts", "experts --dispatch classifier"] {
        dispatch(flags).assert_refused(&["no classifier", "temper classifier"]);
    }

    desk.ok("classifier experts --set train.steps=1");
    desk.run("classifier experts").assert_refused(&["already exists", "--resume"]);
    desk.ok("classifier experts --set train.steps=2 --resume");
    desk.edit_json("experts/classifier/summary.json", |summary| summary["tuned"] = json!({ "score": 0.05, "n": 90 }));
    dispatch("experts").assert_refused(&["classifier", "worse than chance"]);
    desk.ok("mix --model model experts/words --out experts/third");
    dispatch("experts").assert_refused(&["third", "adapter.json", "no description"]);
    desk.edit_json("experts/third/adapter.json", |manifest| manifest["description"] = json!("More"));
    dispatch("experts").assert_refused(&["classifier", "are now digits, third, words, other"]);
    assert!(dispatch("experts --dispatch prompt").ok().stdout.starts_with('['));
    fs::remove_dir_all(desk.path("experts/classifier")).unwrap();
    desk.run("classifier experts").assert_refused(&["third", "config.toml"]);
}

#[test]
fn a_mix_can_be_trained_among_its_experts_and_keeps_an_edited_description() {
    let desk = TestDir::with_experts();
    desk.ok("train task.toml --set adapter.kind=mix --set 'adapter.experts=[\"experts\"]' --set train.steps=1 --out experts/mix");
    desk.edit_json("experts/mix/adapter/adapter.json", |manifest| manifest["description"] = json!("Edited"));
    desk.ok("train experts/mix/config.toml --set train.steps=2 --resume");
    assert_eq!(desk.json("experts/mix/adapter/adapter.json")["description"], "Edited");

    desk.copy_altered_model("sibling");
    desk.ok("train task.toml --set model.source=sibling --set adapter.description=Strange --set train.steps=1 --out experts/strange");
    desk.run("classifier experts").assert_refused(&["strange", "another model"]);
}

#[test]
fn a_conversation_gets_the_trained_prompt_too() {
    let desk = TestDir::new();
    desk.ok("train task.toml --set task.kind=exact --set 'task.prompt=Say {input}!' --set train.steps=0 --out run");
    desk.write_rows("in.jsonl", [json!({ "messages": [{ "role": "user", "content": "hi" }] })]);
    let trained = desk.ok("generate --model model --adapter run --as-trained --input in.jsonl").stdout;
    assert_eq!(trained, desk.ok("generate --model model --max-new-tokens 32 'Say hi!'").stdout);
}

#[test]
fn an_expert_moves_to_another_model_only_when_asked_and_only_if_it_fits() {
    let desk = TestDir::new();
    desk.copy_altered_model("sibling");
    desk.copy_model("qwen2", "deeper");
    desk.copy_model("qwen3", "wider");
    for kind in ["svf", "lora"] {
        desk.ok(&format!("train task.toml --set adapter.kind={kind} --set train.learning_rate=0.03 --out {kind}"));
        desk.run(&format!("generate --model sibling --adapter {kind} Hello"))
            .assert_refused(&["another model", "temper transfer"]);
        desk.ok(&format!("transfer {kind} --model sibling --out {kind}-moved")).assert_warns("temper eval");
        desk.ok(&format!("generate --model sibling --adapter {kind}-moved --as-trained Hello"));
        assert_eq!(desk.tensors(&format!("{kind}-moved")), desk.tensors(&format!("{kind}/adapter")));
        desk.run(&format!("transfer {kind} --model deeper --out new")).assert_refused(&["another shape", "3 layers"]);
        desk.run(&format!("transfer {kind} --model wider --out new"))
            .assert_refused(&["another shape", "model.layers.0."]);
    }
    assert!(!desk.path("new").exists());
}

#[test]
fn the_references_files_are_imported_by_their_content() {
    let desk = TestDir::new();
    let names =
        (0..2).flat_map(|layer| ["gate", "up", "down"].map(|part| format!("model.layers.{layer}.mlp.{part}_proj")));
    for (file, second_from) in [("policy_params", 6), ("learnable_params", 6), ("combination", 2)] {
        desk.write("expert.bin", fs::read(repo_path(&format!("tests/reference/{file}.pt"))).unwrap());
        desk.ok(&format!("import expert.bin --model model --out {file}"));
        let tensors = desk.tensors(file);
        assert_eq!(tensors.len(), 6);
        for (matrix, name) in names.clone().enumerate() {
            let expected = (0..40)
                .map(|index| ((index + 3 * matrix + 5 * usize::from(matrix >= second_from)) % 16) as f32 / 8.0 - 1.0);
            assert!(
                tensors[&name].iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-12),
                "{file} {name}"
            );
        }
        assert_ne!(desk.scores(&format!("--adapter {file}")), desk.scores(""));
    }
    desk.copy_model("qwen3", "wider");
    desk.run("import expert.bin --model wider --out new").assert_refused(&[
        "expert.bin",
        "40 numbers",
        "48 singular values",
    ]);
    desk.write("cut.pt", &desk.read("expert.bin")[..900]);
    desk.run("import cut.pt --model model --out new").assert_refused(&["cut.pt", "cannot be read as a PyTorch file"]);
}

#[test]
fn a_pickle_is_never_run() {
    let desk = TestDir::new();
    // Python would load this as {"a": os.mkdir("ran")}.
    desk.write("trap.pt", b"\x80\x02}X\x01\x00\x00\x00acos\nmkdir\nX\x03\x00\x00\x00ran\x85Rs.");
    desk.run("import trap.pt --model model --out new").assert_refused(&["trap.pt"]);
    assert!(!desk.path("ran").exists() && !desk.path("new").exists());
}
