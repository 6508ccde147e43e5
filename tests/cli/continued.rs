//! A second run: from an adapter, from a run's own config, or after the first was stopped.

use super::*;

/// The inputs in a run's file of outputs.
fn inputs(desk: &TestDir, file: &str) -> Vec<Value> {
    json_lines(&desk.text(file)).iter().map(|row| row["input"].clone()).collect()
}

#[test]
fn a_run_is_judged_against_its_start_and_never_saves_a_worse_adapter() {
    let desk = TestDir::new();
    desk.ok("train task.toml --set task.system=Answer. --out first");
    let first = desk.json("first/summary.json");
    assert!(number(&first["difference"]["low"]) > 0.0);
    // These rows teach the wrong label, under another prompt.
    desk.write_rows("wrong.jsonl", (300..340).map(|row| json!({ "text": format!("row {row}"), "label": "maybe" })));
    let keys =
        "--set task.train=wrong.jsonl --set 'task.labels=[\"maybe\", \"no\", \"yes\"]' --set adapter.start=first";
    let outcome = desk.ok(&format!("train task.toml {keys} --out second"));
    outcome.assert_warns("the start adapter is kept");
    let second = desk.json("second/summary.json");
    assert!(
        second["base"] == first["tuned"] && second["tuned"] == first["tuned"] && second["difference"]["mean"] == 0.0
    );
    assert!(second["base_is_start_adapter"] == true && outcome.stdout.contains("  start "));
    for file in ["adapter.json", "adapter.safetensors"] {
        assert_eq!(desk.read(&format!("second/adapter/{file}")), desk.read(&format!("first/adapter/{file}")), "{file}");
    }
}

#[test]
fn a_merged_model_is_judged_with_its_own_prompt_and_a_start_for_other_labels_with_the_runs() {
    let desk = TestDir::new();
    desk.ok("train task.toml --set task.system=Answer. --set task.prefill=So --out first");
    desk.ok("export --model model --adapter first --format merged --out merged");
    desk.ok("train task.toml --set model.source=merged --set train.steps=0 --out second");
    assert_eq!(desk.text("second/outputs/test-base.jsonl"), desk.text("first/outputs/test-tuned.jsonl"));
    assert_eq!(desk.json("second/adapter/adapter.json")["usage"], desk.json("first/adapter/adapter.json")["usage"]);
    let generate = |flags: &str| desk.ok(&format!("generate --input test.jsonl --model {flags}")).stdout;
    assert_eq!(generate("merged"), generate("model --adapter first"));

    desk.run("train task.toml --set adapter.start=first --set task.validation=")
        .assert_refused(&["task.validation", "trained on all"]);
    let colours = (500..540).map(|row| json!({ "text": format!("row {row}"), "label": (["red", "blue"][row % 2]) }));
    desk.write_rows("colours.jsonl", colours);
    let keys = "--set task.train=colours.jsonl --set task.validation= --set task.test= --set train.steps=0";
    desk.ok(&format!("train task.toml --set adapter.start=first {keys} --out third"));
    let replies = json_lines(&desk.text("third/outputs/validation-base.jsonl"));
    assert!(replies.iter().all(|row| row["text"] == "red" || row["text"] == "blue"));
    assert_eq!(desk.json("third/adapter/adapter.json")["usage"]["labels"], json!(["blue", "red"]));
}

#[test]
fn a_continued_run_is_judged_on_rows_that_its_start_never_learned() {
    let desk = TestDir::new();
    let rows = |count| {
        (0..count).map(|row| json!({ "text": format!("row {row}"), "label": if row % 9 == 0 { "yes" } else { "no" } }))
    };
    desk.write_rows("train.jsonl", rows(100));
    desk.write_rows("test.jsonl", rows(230).skip(200));
    desk.ok("train task.toml --set task.validation=test.jsonl --set task.test= --out first");
    // The next week there are more rows, and no files of their own for validation.
    desk.write_rows("train.jsonl", rows(140));
    desk.write_rows(
        "test.jsonl",
        rows(260)
            .skip(90)
            .filter(|row| row["text"].as_str().unwrap().len() != 7 || row["text"].as_str() >= Some("row 200")),
    );
    let mut start = "first";
    for out in ["second", "third"] {
        desk.ok(&format!(
            "train task.toml --set task.validation= --set seed=5 --set adapter.start={start} --out {out}"
        ));
        let numbers = |file: &str| {
            let inputs = inputs(&desk, &format!("{out}/outputs/{file}.jsonl"));
            Vec::from_iter(inputs.iter().map(|input| input.as_str().unwrap()[4..].parse::<usize>().unwrap()))
        };
        let validation = numbers("validation-step-0");
        assert!(validation.len() == 13 && validation.iter().all(|&row| row >= 100), "{validation:?}");
        assert_eq!(numbers("test-tuned"), Vec::from_iter(230..260));
        assert_eq!(desk.json(&format!("{out}/summary.json"))["repeated_rows"]["test"], 40);
        start = out;
    }
    let judged = desk.ok("eval task.toml --adapter first --json").json();
    assert!(judged["n"] == 60 && judged["repeated_rows"] == 10, "{judged}");
    desk.write_rows("old.jsonl", rows(20));
    assert_eq!(
        desk.ok("eval task.toml --adapter first --set task.test=old.jsonl --json").json()["on_training_rows"],
        true
    );
}

#[test]
fn defaults_in_a_runs_config_follow_the_keys_that_they_depend_on() {
    let desk = TestDir::new();
    desk.write(
        "task.toml",
        desk.text("task.toml").replace("learning_rate = 0.1\n", "").replace("steps = 12", "epochs = 1"),
    );
    desk.ok("train task.toml --set 'task.system=Say {labels}' --out first");
    let filled = |out: &str, flags: &str| {
        let outcome = desk.ok(&format!("train {flags} --out {out}"));
        assert!(!outcome.stderr.contains("no effect"), "{}", outcome.stderr);
        toml::from_str::<Value>(&desk.text(&format!("{out}/config.toml"))).unwrap()
    };
    let direct =
        filled("direct", "task.toml --set 'task.system=Say {labels}' --set adapter.kind=lora --set train.batch_size=8");
    assert!(
        direct["train"]["learning_rate"] == 0.0005
            && direct["adapter"]["targets"] == "both"
            && direct["train"]["steps"] == 5
    );
    assert_eq!(filled("set", "first/config.toml --set adapter.kind=lora --set train.batch_size=8"), direct);

    // A value that the user has changed in the file is theirs.
    let edited = desk.text("first/config.toml").replacen("learning_rate = 0.01", "learning_rate = 0.002", 1);
    desk.write("edited.toml", edited.replacen("kind = \"svf\"", "kind = \"lora\"", 1));
    let edited = filled("edited", "edited.toml");
    assert!(edited["train"]["learning_rate"] == 0.002 && edited["adapter"]["targets"] == "both");

    desk.write("train.jsonl", desk.text("train.jsonl") + "{\"text\": \"row 50\", \"label\": \"never\"}\n");
    filled("later", "first/config.toml");
    assert_eq!(desk.json("later/adapter/adapter.json")["usage"]["system"], "Say maybe, never, no, yes");
}

#[test]
fn resuming_refuses_a_changed_model_or_template() {
    let desk = TestDir::new();
    desk.ok("train task.toml --set train.steps=2 --out run");
    type Edit = fn(&mut Value);
    let edits: [(&str, Edit, &str); 3] = [
        ("config.json", |config| config["rms_norm_eps"] = 0.01.into(), "config.json"),
        ("generation_config.json", |config| config["eos_token_id"] = 9.into(), "tokenizer"),
        (
            "tokenizer_config.json",
            |config| config["chat_template"] = format!("Hm{}", config["chat_template"].as_str().unwrap()).into(),
            "chat template",
        ),
    ];
    for (file, edit, part) in edits {
        desk.edit_json(&format!("model/{file}"), edit);
        desk.run("train run/config.toml --resume --set train.steps=3").assert_refused(&[part, "restore"]);
        desk.copy_model("llama", "model");
    }
    desk.edit_json("model/config.json", |config| config["transformers_version"] = "9".into());
    desk.ok("train run/config.toml --resume --set train.steps=3");
}

#[test]
fn a_run_that_was_killed_before_its_first_checkpoint_resumes_or_restarts() {
    let desk = TestDir::new();
    desk.ok("train task.toml --out whole");
    for (out, command) in
        [("resumed", "train resumed/config.toml --resume"), ("restarted", "train task.toml --out restarted")]
    {
        for file in [".lock", "metrics.jsonl", ".tmpAbc123"] {
            desk.write(&format!("{out}/{file}"), "");
        }
        desk.write(&format!("{out}/config.toml"), desk.read("whole/config.toml"));
        desk.ok(command);
        assert_eq!(runs::results(&desk, out), runs::results(&desk, "whole"));
    }
    desk.write("own/config.toml", desk.read("task.toml"));
    desk.run("train task.toml --out own").assert_refused(&["other than an empty folder"]);
}

#[test]
fn a_refusal_for_memory_names_the_key_that_needs_it() {
    let desk = TestDir::new();
    for (command, place) in [
        ("train task.toml --set method.samples=900000000", "--set method.samples:"),
        (
            "train task.toml --set adapter.kind=lora --set adapter.rank=4096 --set method.kind=es --set method.population=65536",
            "--set method.population:",
        ),
        ("serve --model model --port 0 --max-queue 65535 --max-tokens 1000", "--max-tokens and --max-queue:"),
    ] {
        CommandOutput::capture(desk.command(command).env("TEMPER_MEMORY_GB", "0.5")).assert_refused(&[place, "memory"]);
    }
}
