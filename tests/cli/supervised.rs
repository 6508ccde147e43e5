//! Supervised runs, and LoRA and full tuning under every gradient method.

use super::*;

#[test]
fn twenty_steps_follow_the_losses_of_pytorch() {
    let dir = TestDir::with_chats();
    let reference = tuning_reference();
    let keys =
        reference["train"].as_object().unwrap().iter().map(|(key, value)| format!("--set 'train.{key}={value}' "));
    let keys = keys.collect::<String>()
        + "--set model.precision=f32 --set train.generate_rows=0 --set train.micro_batch_tokens=60";
    for (name, expected) in reference["losses"].as_object().unwrap() {
        let (kind, flags) = match &name[..] {
            "lora" => (
                "lora",
                format!(
                    "--set adapter.rank=2 --set adapter.alpha=3 --set adapter.start={}",
                    quoted_repo_path("tests/reference/peft-plain")
                ),
            ),
            model => ("full", format!("--set model.source={}", quoted_repo_path(&format!("models/{model}")))),
        };
        let rate = &reference["rates"][kind];
        dir.ok(&format!(
            "train chat.toml {keys} {flags} --set adapter.kind={kind} --set train.learning_rate={rate} --out {name}"
        ));
        let found = dir.logged(name, "loss");
        let expected = numbers(expected);
        assert!(max_abs_diff(&found, &expected) < 1e-4, "{name}: {found:?}");
        assert!(expected[19] < expected[0] - 1.0, "{name}: {found:?}");
    }
}

#[test]
fn a_model_learns_its_replies_and_to_stop_and_is_judged_both_ways() {
    let dir = TestDir::with_chats();
    let keys = "--set adapter.kind=full --set train.learning_rate=0.01 --set train.steps=60 --set train.eval_every=30";
    let run = dir.ok(&format!("train chat.toml {keys} --set train.metric=rouge_l --out run"));
    let summary = dir.json("run/summary.json");
    assert_eq!(summary["metric"], "rouge_l", "{summary}");
    assert!(summary["tuned"] == json!({ "score": 1.0, "n": 3 }), "{summary}");
    for metric in ["exact_match", "token_f1", "token_accuracy", "finished"] {
        assert_eq!(summary["tuned_metrics"][metric], 1.0, "{metric}");
        assert!(number(&summary["base_metrics"][metric]) < 1.0, "{metric}");
    }
    assert!(number(&summary["tuned_metrics"]["perplexity"]) < 1.2);
    assert!(run.stdout.contains("token_accuracy"));

    let reply = dir.ok("generate --model model --adapter run 'Is the world turning?' --json").json();
    assert_eq!(reply["text"], "Still.");
    assert_eq!(reply["finish_reason"], "stop");
    let evaluation = dir.ok("eval chat.toml --adapter run --against run/outputs/train-base.jsonl --json").json();
    assert_eq!(evaluation["metric"], "loss");
    assert!(evaluation["metrics"] == summary["tuned_metrics"]);
    assert!(number(&evaluation["difference"]["mean"]) < -1.0);
    let graded = dir.ok("eval chat.toml --predictions run/outputs/train-tuned.jsonl --json").json();
    assert_eq!(graded["metric"], "token_f1");
    assert_eq!(graded["score"], 1.0);
}

#[test]
fn every_adapter_learns_a_choice_by_every_gradient_method() {
    for method in ["supervised", "reinforce"] {
        for (kind, rate) in [("svf", 0.3), ("lora", 0.02), ("full", 0.005)] {
            let dir = TestDir::new();
            dir.ok(&format!("train task.toml --set method.kind={method} --set adapter.kind={kind} --set train.learning_rate={rate} --out run"));
            let summary = dir.json("run/summary.json");
            assert!(number(&summary["difference"]["low"]) > 0.0, "{method} {kind}: {summary}");
            assert_eq!(dir.ok("eval task.toml --adapter run --json").json()["score"], summary["tuned"]["score"]);
        }
    }
}

#[test]
fn a_choice_is_learned_among_its_labels_or_so_that_it_is_said_unaided() {
    let dir = TestDir::new();
    let train = "train task.toml --set method.kind=supervised --set adapter.kind=full --set train.learning_rate=0.01";
    dir.ok(&format!("{train} --set train.batch_size=40 --set task.validation=train.jsonl --out among"));
    let before = number(&dir.read_rows("among/metrics.jsonl")[0]["loss"]);
    assert_eq!(dir.logged("among", "tokens")[0], 40.0);
    assert!((dir.logged("among", "loss")[0] - before).abs() < 1e-5);
    dir.ok(&format!(
        "{train} --set method.labels_only=false --set train.metric=loss --set train.steps=30 --out unaided"
    ));
    assert_eq!(dir.ok("generate --model model --adapter unaided 'row 7'").stdout, "no\n");
    dir.run(&format!("{train} --set method.labels_only=true --set method.mask_prompt=false"))
        .assert_refused(&["method.labels_only"]);
}

#[test]
fn threads_resuming_and_recomputing_change_no_byte() {
    for kind in ["lora --set adapter.dropout=0.2", "full"] {
        let dir = TestDir::with_chats();
        let train =
            format!("train chat.toml --set train.batch_size=2 --set train.warmup_steps=2 --set adapter.kind={kind}");
        dir.ok(&format!("{train} --threads 1 --out whole"));
        dir.ok(&format!("{train} --threads 3 --set train.steps=3 --out parts"));
        let resumed = dir.ok("train parts/config.toml --resume --set train.steps=6 --set train.recompute=true");
        assert!(resumed.stderr.contains("recomputing"));
        assert_eq!(dir.json("whole/summary.json")["best_step"], 6);
        for file in ["metrics.jsonl", "adapter/adapter.safetensors"] {
            assert_eq!(dir.read(&format!("whole/{file}")), dir.read(&format!("parts/{file}")), "{kind} {file}");
        }
    }
}

#[test]
fn layers_are_recomputed_when_memory_is_short() {
    let dir = TestDir::with_chats();
    dir.write_rows(
        "long.jsonl",
        (0..400).map(|row| json!({ "prompt": format!("{row} ").repeat(150), "completion": "a" })),
    );
    let train = "train chat.toml --set task.train=long.jsonl --set train.steps=0 --set adapter.kind=lora --set train.batch_size=400 \
        --set train.micro_batch_tokens=1000000";
    let run_with_memory = |gigabytes: &str, out: &str| {
        CommandOutput::capture(dir.command(&format!("{train} {out}")).env("TEMPER_MEMORY_GB", gigabytes))
    };
    let estimated_gigabytes = |output: CommandOutput| -> f64 {
        let stderr = output.ok().stderr;
        let (_, estimate) = stderr.split_once("about ").unwrap();
        estimate.split(' ').next().unwrap().parse().unwrap()
    };
    let [most, least] = ["--out a", "--out b --set train.recompute=true"]
        .map(|flags| estimated_gigabytes(run_with_memory("99", flags)));
    let between = ((most + least) / 2.0).to_string();
    assert!(most > least + 0.15, "{most} {least}");
    assert!(run_with_memory(&between, "--out c").ok().stderr.contains("recomputing"), "{most} {least}");
    run_with_memory(&between, "--out d --set train.recompute=false").assert_refused(&["memory"]);
}

#[test]
fn packed_samples_do_not_see_each_other_unless_they_are_joined() {
    let dir = TestDir::with_chats();
    let train = "train chat.toml --set train.generate_rows=0";
    dir.ok(&format!("{train} --out alone"));
    dir.ok(&format!("{train} --set method.packing=whole --set train.batch_size=1 --out packed"));
    dir.ok(&format!("{train} --set method.random_concat_ratio=1 --set train.batch_size=1 --out joined"));
    assert!(max_abs_diff(&dir.logged("packed", "loss"), &dir.logged("alone", "loss")) < 1e-5);
    assert!(max_abs_diff(&dir.logged("joined", "loss"), &dir.logged("alone", "loss")) > 1e-3);
    assert_eq!(dir.logged("packed", "tokens"), dir.logged("alone", "tokens"));
    assert_eq!(dir.logged("joined", "tokens"), dir.logged("alone", "tokens"));
    dir.ok("inspect chat.toml --set method.packing=cut_and_fill --set train.max_length=50")
        .assert_warns("`cut_and_fill` drops");
}

#[test]
fn an_epoch_trains_every_token_once() {
    let dir = TestDir::with_chats();
    dir.ok("train chat.toml --set train.epochs=2 --set train.batch_size=2 --out run");
    let tokens = dir.logged("run", "tokens");
    let shown = dir.ok("inspect chat.toml --json").json();
    let trained =
        shown["examples"].as_array().unwrap().iter().flat_map(|example| example["trained"].as_array().unwrap());
    let trained = trained.filter(|is_trained| **is_trained == true).count() as f64;
    assert_eq!(tokens.len(), 4);
    assert!(tokens.chunks(2).all(|epoch| epoch[0] + epoch[1] == trained));
    dir.run("train chat.toml --set train.epochs=2 --set train.steps=1")
        .assert_refused(&["train.epochs", "`train.steps` is set too"]);
}

#[test]
fn a_run_stops_early_and_keeps_its_best_step() {
    let dir = TestDir::with_chats();
    dir.write_rows(
        "other.jsonl",
        [json!({ "prompt": "Is the oil hot?", "completion": "Yes, there it rests, quickly." })],
    );
    let keys = "--set adapter.kind=full --set train.learning_rate=0.01 --set task.validation=other.jsonl --set train.eval_every=1";
    dir.ok(&format!("train chat.toml {keys} --set train.steps=200 --set train.patience=3 --out run"));
    let summary = dir.json("run/summary.json");
    assert!(number(&summary["best_step"]) > 0.0, "{summary}");
    assert!(number(&summary["steps"]) == number(&summary["best_step"]) + 3.0, "{summary}");
    let lines = dir.read_rows("run/metrics.jsonl");
    assert_eq!(
        lines.iter().filter_map(|line| line["score"].as_f64()).reduce(f64::min),
        summary["tuned"]["score"].as_f64()
    );
}

#[test]
fn plain_text_is_learned_whole_and_judged_by_its_loss() {
    let dir = TestDir::with_chats();
    dir.write(
        "book.txt",
        (0..20).map(|row| format!("Page {row}.\n{}\n\n", "The steel rests. ".repeat(row + 1))).collect::<String>(),
    );
    let config = "chat.toml --set task.train=book.txt --set task.validation=book.txt --set adapter.kind=lora";
    assert_eq!(dir.trained_tokens(&format!("{config} --set train.max_length=16")), dir.trained_tokens(config));
    let run = dir.ok(&format!("train {config} --set train.max_length=16 --set train.learning_rate=0.01 --out run"));
    let summary = dir.json("run/summary.json");
    assert_eq!(summary["metric"], "loss", "{summary}");
    assert!(number(&summary["difference"]["mean"]) < -1.0, "{summary}");
    let (_, suggested) = run.stdout.split_once(" generate ").unwrap();
    assert_eq!(dir.ok(&format!("generate {suggested}")).stdout, dir.ok(&format!("generate --raw {suggested}")).stdout);
    dir.ok("train run/config.toml --resume");
    dir.run(&format!("train {config} --set method.kind=reinforce")).assert_refused(&["method.kind", "no prompts"]);
}

#[test]
fn targets_are_named_as_in_peft() {
    let dir = TestDir::with_chats();
    let train = "train chat.toml --set adapter.kind=lora --set train.steps=0";
    for (index, (targets, matrices)) in [
        (r#"["q_proj", "1.mlp.up_proj"]"#, 3),
        ("all-linear", 14),
        (r".*0.*\.[kv]_proj", 2),
        ("o_proj", 2),
        (r#"["mlp"]"#, 6),
    ]
    .into_iter()
    .enumerate()
    {
        dir.ok(&format!("{train} --set 'adapter.targets={targets}' --out {index}"));
        assert_eq!(dir.ok(&format!("inspect {index}/adapter --json")).json()["matrices"], matrices, "{targets}");
        dir.ok(&format!("train {index}/config.toml --resume"));
    }
    dir.run(&format!("{train} --set 'adapter.targets=[\"q_prj\"]'"))
        .assert_refused(&["adapter.targets", "did you mean `q_proj`"]);
    dir.run(&format!("{train} --set 'adapter.targets=x.*'")).assert_refused(&["adapter.targets", "finds no matrix"]);
}

#[test]
fn a_run_that_continues_an_adapter_keeps_its_template_and_warns_if_it_only_got_worse() {
    let dir = TestDir::with_chats();
    let train = "train chat.toml --set adapter.kind=lora";
    dir.ok(&format!("{train} --set model.template=plain --set train.learning_rate=0.02 --out first"));
    dir.ok(&format!("{train} --set adapter.start=first --set train.learning_rate=3 --out second"))
        .assert_warns("the start adapter is kept");
    let template = |run: &str| dir.json(&format!("{run}/adapter/adapter.json"))["chat_template"].clone();
    assert!(template("first").is_string());
    assert!(template("second") == template("first"));
    fs::remove_dir_all(dir.path("first")).unwrap();
    dir.ok("train second/config.toml --resume");
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let dir = TestDir::with_chats();
    dir.ok("train chat.toml --set adapter.kind=lora --out lora");
    for (keys, parts) in [
        ("adapter.kind=full --set method.kind=cem", ["adapter.kind", "whole matrices"]),
        ("train.metric=accuracy", ["train.metric", "token_f1"]),
        ("train.metric=rouge_l --set train.generate_rows=0", ["train.generate_rows", "needs replies"]),
        ("method.packing=none --set method.random_concat_ratio=0.2", ["random_concat_ratio", "packed"]),
        ("adapter.kind=lora --set adapter.dropout=1", ["adapter.dropout", "below 1"]),
        ("adapter.start=lora", ["adapter.start", "another kind"]),
        ("adapter.start=lora --set adapter.kind=lora --set adapter.rank=4", ["adapter.start", "`adapter.rank = 8`"]),
        ("task.kind=choice --set 'task={train=\"chat.jsonl\"}'", ["line 1", "task.kind = \"chat\""]),
        ("model.template=missing.jinja", ["model.template", "no file"]),
        ("train.max_length=5 --set method.too_long=cut", ["train.max_length", "no training row"]),
    ] {
        dir.run(&format!("train chat.toml --set {keys}")).assert_refused(&parts);
    }
}
