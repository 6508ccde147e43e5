//! A second run: from an adapter, from a run's own config, or after the first was stopped.

use super::*;

/// Returns the inputs in a run's file of outputs.
fn inputs(dir: &TestDir, file: &str) -> Vec<Value> {
    column(&dir.read_rows(file), "input")
}

#[test]
fn a_run_is_judged_against_its_start_and_never_saves_a_worse_adapter() {
    let dir = TestDir::new();
    dir.ok("train task.toml --set task.system=Answer. --out first");
    let first = dir.json("first/summary.json");
    assert!(number(&first["difference"]["low"]) > 0.0);
    // These rows teach the wrong label, under another prompt.
    dir.write_rows("wrong.jsonl", (300..340).map(|row| json!({ "text": format!("row {row}"), "label": "maybe" })));
    let keys =
        "--set task.train=wrong.jsonl --set 'task.labels=[\"maybe\", \"no\", \"yes\"]' --set adapter.start=first";
    let output = dir.ok(&format!("train task.toml {keys} --out second"));
    output.assert_warns("the start adapter is kept");
    let second = dir.json("second/summary.json");
    assert!(second["base"] == first["tuned"]);
    assert!(second["tuned"] == first["tuned"]);
    assert_eq!(second["difference"]["mean"], 0.0);
    assert_eq!(second["base_is_start_adapter"], true);
    assert!(output.stdout.contains("  start "));
    for file in ["adapter.json", "adapter.safetensors"] {
        assert_eq!(dir.read(&format!("second/adapter/{file}")), dir.read(&format!("first/adapter/{file}")), "{file}");
    }
}

#[test]
fn a_merged_model_is_judged_with_its_own_prompt_and_a_start_for_other_labels_with_the_runs() {
    let dir = TestDir::new();
    dir.ok("train task.toml --set task.system=Answer. --set task.prefill=So --out first");
    dir.ok("export --model model --adapter first --format merged --out merged");
    dir.ok("train task.toml --set model.source=merged --set train.steps=0 --out second");
    assert_eq!(dir.replies("second/outputs/test-base.jsonl"), dir.replies("first/outputs/test-tuned.jsonl"));
    assert_eq!(dir.json("second/adapter/adapter.json")["usage"], dir.json("first/adapter/adapter.json")["usage"]);
    let generate = |flags: &str| dir.ok(&format!("generate --input test.jsonl --model {flags}")).stdout;
    assert_eq!(generate("merged"), generate("model --adapter first"));

    dir.run("train task.toml --set adapter.start=first --set task.validation=")
        .assert_refused(&["task.validation", "trained on all"]);
    let colours = (500..540).map(|row| json!({ "text": format!("row {row}"), "label": (["red", "blue"][row % 2]) }));
    dir.write_rows("colours.jsonl", colours);
    let keys = "--set task.train=colours.jsonl --set task.validation= --set task.test= --set train.steps=0";
    dir.ok(&format!("train task.toml --set adapter.start=first {keys} --out third"));
    let replies = dir.read_rows("third/outputs/validation-base.jsonl");
    assert!(replies.iter().all(|row| row["text"] == "red" || row["text"] == "blue"));
    assert_eq!(dir.json("third/adapter/adapter.json")["usage"]["labels"], json!(["blue", "red"]));
}

#[test]
fn a_continued_run_is_judged_on_rows_that_its_start_never_learned() {
    let dir = TestDir::new();
    let rows = |count| {
        (0..count).map(|row| json!({ "text": format!("row {row}"), "label": if row % 9 == 0 { "yes" } else { "no" } }))
    };
    dir.write_rows("train.jsonl", rows(100));
    dir.write_rows("test.jsonl", rows(230).skip(200));
    dir.ok("train task.toml --set task.validation=test.jsonl --set task.test= --out first");
    // The next week there are more rows, and no files of their own for validation.
    dir.write_rows("train.jsonl", rows(140));
    dir.write_rows(
        "test.jsonl",
        rows(260)
            .skip(90)
            .filter(|row| row["text"].as_str().unwrap().len() != 7 || row["text"].as_str() >= Some("row 200")),
    );
    let mut start = "first";
    for out in ["second", "third"] {
        dir.ok(&format!("train task.toml --set task.validation= --set seed=5 --set adapter.start={start} --out {out}"));
        let numbers = |file: &str| {
            let inputs = inputs(&dir, &format!("{out}/outputs/{file}.jsonl"));
            inputs.iter().map(|input| input.as_str().unwrap()[4..].parse::<usize>().unwrap()).collect::<Vec<_>>()
        };
        let validation = numbers("validation-step-0");
        assert_eq!(validation.len(), 13, "{validation:?}");
        assert!(validation.iter().all(|&row| row >= 100), "{validation:?}");
        assert_eq!(numbers("test-tuned"), (230..260).collect::<Vec<_>>());
        assert_eq!(dir.json(&format!("{out}/summary.json"))["repeated_rows"]["test"], 40);
        start = out;
    }
    let evaluation = dir.ok("eval task.toml --adapter first --json").json();
    assert_eq!(evaluation["n"], 60, "{evaluation}");
    assert_eq!(evaluation["repeated_rows"], 10, "{evaluation}");
    dir.write_rows("old.jsonl", rows(20));
    assert_eq!(
        dir.ok("eval task.toml --adapter first --set task.test=old.jsonl --json").json()["on_training_rows"],
        true
    );
}

#[test]
fn defaults_in_a_runs_config_follow_the_keys_that_they_depend_on() {
    let dir = TestDir::new();
    dir.write(
        "task.toml",
        dir.text("task.toml").replace("learning_rate = 0.1\n", "").replace("steps = 12", "epochs = 1"),
    );
    dir.ok("train task.toml --set 'task.system=Say {labels}' --out first");
    let filled = |out: &str, flags: &str| {
        let output = dir.ok(&format!("train {flags} --out {out}"));
        assert!(!output.stderr.contains("no effect"), "{}", output.stderr);
        toml::from_str::<Value>(&dir.text(&format!("{out}/config.toml"))).unwrap()
    };
    let direct =
        filled("direct", "task.toml --set 'task.system=Say {labels}' --set adapter.kind=lora --set train.batch_size=8");
    assert_eq!(direct["train"]["learning_rate"], 0.0005);
    assert_eq!(direct["adapter"]["targets"], "both");
    assert_eq!(direct["train"]["steps"], 5);
    assert_eq!(filled("set", "first/config.toml --set adapter.kind=lora --set train.batch_size=8"), direct);

    // A value that the user has changed in the file is theirs.
    let edited = dir.text("first/config.toml").replacen("learning_rate = 0.01", "learning_rate = 0.002", 1);
    dir.write("edited.toml", edited.replacen("kind = \"svf\"", "kind = \"lora\"", 1));
    let edited = filled("edited", "edited.toml");
    assert_eq!(edited["train"]["learning_rate"], 0.002);
    assert_eq!(edited["adapter"]["targets"], "both");

    dir.write("train.jsonl", dir.text("train.jsonl") + "{\"text\": \"row 50\", \"label\": \"never\"}\n");
    filled("later", "first/config.toml");
    assert_eq!(dir.json("later/adapter/adapter.json")["usage"]["system"], "Say maybe, never, no, yes");
}

#[test]
fn resuming_refuses_a_changed_model_or_template() {
    let dir = TestDir::new();
    dir.ok("train task.toml --set train.steps=2 --out run");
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
        dir.edit_json(&format!("model/{file}"), edit);
        dir.run("train run/config.toml --resume --set train.steps=3").assert_refused(&[part, "restore"]);
        dir.copy_model("llama", "model");
    }
    dir.edit_json("model/config.json", |config| config["transformers_version"] = "9".into());
    dir.ok("train run/config.toml --resume --set train.steps=3");
}

#[test]
fn a_run_that_was_killed_before_its_first_checkpoint_resumes_or_restarts() {
    let dir = TestDir::new();
    dir.ok("train task.toml --out whole");
    for (out, command) in
        [("resumed", "train resumed/config.toml --resume"), ("restarted", "train task.toml --out restarted")]
    {
        for file in [".lock", "metrics.jsonl", ".tmpAbc123"] {
            dir.write(&format!("{out}/{file}"), "");
        }
        dir.write(&format!("{out}/config.toml"), dir.read("whole/config.toml"));
        dir.ok(command);
        assert_eq!(runs::results(&dir, out), runs::results(&dir, "whole"));
    }
    dir.write("own/config.toml", dir.read("task.toml"));
    dir.run("train task.toml --out own").assert_refused(&["other than an empty folder"]);
}

#[test]
fn a_refusal_for_memory_names_the_key_that_needs_it() {
    let dir = TestDir::new();
    for (command, location) in [
        ("train task.toml --set method.samples=900000000", "--set method.samples:"),
        (
            "train task.toml --set adapter.kind=lora --set adapter.rank=4096 --set method.kind=es --set method.population=65536",
            "--set method.population:",
        ),
        ("serve --model model --port 0 --max-queue 65535 --max-tokens 1000", "--max-tokens and --max-queue:"),
    ] {
        CommandOutput::capture(dir.command(command).env("TEMPER_MEMORY_GB", "0.5"))
            .assert_refused(&[location, "memory"]);
    }
}
