//! Training on int8 and int4 weights, and what becomes of such an adapter.

use super::*;

/// Trains an adapter into the folder `out`.
fn train(dir: &TestDir, precision: &str, kind: &str, out: &str) {
    let rate = if kind == "svf" { 0.3 } else { 0.02 };
    let keys = format!("--set model.precision={precision} --set adapter.kind={kind} --set train.learning_rate={rate}");
    dir.ok(&format!("train chat.toml {keys} --set train.generate_rows=0 --out {out}"));
}

/// Scores `text.jsonl` with exactly these `flags`.
fn scored(dir: &TestDir, flags: &str) -> CommandOutput {
    dir.ok(&format!("score --input text.jsonl --json {flags}"))
}

fn logprobs(output: &CommandOutput) -> Vec<f64> {
    numbers(&output.json()["logprobs"])
}

fn mean_abs_diff(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f64>() / a.len() as f64
}

#[test]
fn adapters_learn_over_int8_and_int4_and_record_it() {
    let dir = TestDir::with_chats();
    for precision in ["int8", "int4"] {
        for kind in ["svf", "lora"] {
            let run = format!("{kind}-{precision}");
            train(&dir, precision, kind, &run);
            let summary = dir.json(&format!("{run}/summary.json"));
            assert!(number(&summary["difference"]["mean"]) < -0.5, "{summary}");
            assert_eq!(dir.json(&format!("{run}/adapter/adapter.json"))["precision"], precision);
            if precision == "int8" {
                let in_f32 = number(&dir.ok(&format!("eval chat.toml --adapter {run} --json")).json()["score"]);
                assert!((in_f32 - number(&summary["tuned"]["score"])).abs() < 0.1, "{summary}");
            }
        }
        dir.run(&format!("train chat.toml --set model.precision={precision} --set adapter.kind=full"))
            .assert_refused(&["model.precision", precision, "frozen"]);
    }
}

#[test]
fn an_adapter_runs_on_the_weights_that_it_was_trained_on_unless_told_otherwise() {
    let dir = TestDir::with_chats();
    train(&dir, "int4", "lora", "run");
    let by_default = scored(&dir, "--adapter run");
    assert_eq!(by_default.stdout, scored(&dir, "--adapter run --precision int4").stdout);
    assert!(!by_default.stderr.contains("warning"), "{}", by_default.stderr);

    let in_floats = scored(&dir, "--adapter run --precision auto");
    assert_ne!(in_floats.stdout, by_default.stdout);
    assert!(in_floats.stderr.contains("trained on int4"), "{}", in_floats.stderr);
}

#[test]
fn a_merged_export_has_the_rounded_weights_that_its_run_measured() {
    // GPT-2 stores its matrices transposed, and Mixtral has routers, which are not rounded.
    for model in ["llama", "gpt2", "mixtral"] {
        let dir = TestDir::with_chats();
        fs::remove_dir_all(dir.path("model")).unwrap();
        dir.copy_model(model, "model");
        for kind in ["svf", "lora"] {
            train(&dir, "int4", kind, kind);
            dir.ok(&format!("export --adapter {kind} --format merged --out {kind}-merged"));
            let measured = logprobs(&scored(&dir, &format!("--adapter {kind}")));
            // What remains is the rounding of the activations, which an export in floats does not have.
            let of_export = mean_abs_diff(&dir.logprobs(&format!("--model {kind}-merged")), &measured);
            let on_original_weights = mean_abs_diff(&dir.logprobs(&format!("--adapter {kind}")), &measured);
            assert!(of_export < 0.4 * on_original_weights, "{model} {kind}: {of_export} and {on_original_weights}");
            assert!(dir.text(&format!("{kind}-merged/README.md")).contains("rounded to Temper's int4"));
        }
    }
}

#[test]
fn a_lora_for_peft_warns_that_it_leaves_its_int4_weights_behind() {
    let dir = TestDir::with_chats();
    train(&dir, "int4", "lora", "run");
    let exported = dir.ok("export --adapter run --format peft --out lora");
    assert!(exported.stderr.contains("--format merged exports what the run measured"), "{}", exported.stderr);
    dir.run("export --adapter run --format merged --precision int4 --out merged").assert_refused(&["floats"]);
}

#[test]
fn threads_and_resuming_change_no_byte() {
    for (precision, kind) in [("int8", "svf"), ("int4", "svf"), ("int4", "lora")] {
        let dir = TestDir::with_chats();
        let train = format!("train chat.toml --set model.precision={precision} --set adapter.kind={kind}");
        dir.ok(&format!("{train} --set train.steps=6 --threads 1 --out whole"));
        dir.ok(&format!("{train} --set train.steps=3 --threads 3 --out parts"));
        dir.ok("train parts/config.toml --resume --set train.steps=6");
        assert_eq!(dir.json("whole/summary.json")["best_step"], 6);
        for file in ["metrics.jsonl", "adapter/adapter.safetensors"] {
            let what = format!("{precision} {kind} {file}");
            assert_eq!(dir.read(&format!("whole/{file}")), dir.read(&format!("parts/{file}")), "{what}");
        }
    }
}

#[test]
fn a_model_that_does_not_fit_is_refused_with_the_precision_that_would() {
    let dir = TestDir::empty();
    let refusal = |gigabytes: &str, args: &str| {
        let mut command = dir.command(&format!("bench --shape llama3-8b --plan {args}"));
        let output = CommandOutput::capture(command.env("TEMPER_MEMORY_GB", gigabytes));
        output.stdout + &output.stderr
    };
    for (gigabytes, advice) in [("14", "use precision int8"), ("8", "use precision int4"), ("4", "even in int4")] {
        let message = refusal(gigabytes, "generate-1");
        assert!(message.contains(advice), "{message}");
    }
    for (gigabytes, workload) in [("8", "lora-step"), ("12", "svf-step")] {
        let plan = refusal(gigabytes, &format!("{workload} --set model.precision=int4"));
        assert!(plan.starts_with(workload) && !plan.contains("but"), "{plan}");
    }
}
