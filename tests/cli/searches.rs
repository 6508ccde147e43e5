//! Every method on every kind of adapter.

use super::runs::results;
use super::*;

const MIX: &str = "--set adapter.kind=mix --set 'adapter.experts=[\"experts\"]'";

#[test]
fn every_method_improves_every_adapter_and_resumes_exactly() {
    let dir = TestDir::with_experts();
    dir.ok("train task.toml --out experts/rows");
    let adapters = [
        ("svf", "--set method.sigma=0.5 --set method.bounds=[-2,2]"),
        ("lora", "--set adapter.kind=lora --set method.sigma=0.05 --set method.bounds=[-0.2,0.2]"),
        ("mix", MIX),
    ];
    for (adapter, flags) in adapters {
        for method in ["reinforce", "random_shooting", "cem", "es"] {
            let run = format!("{adapter}-{method}");
            let rate = if adapter == "lora" { 0.02 } else { 0.2 };
            let args = format!(
                "train task.toml {flags} --set method.kind={method} --set train.learning_rate={rate} --set train.batch_size=8"
            );
            dir.ok(&format!("{args} --out {run}"));
            let summary = dir.json(&format!("{run}/summary.json"));
            assert!(number(&summary["difference"]["low"]) > 0.0, "{run}: {summary}");
            assert_eq!(
                dir.ok(&format!("eval task.toml --adapter {run} --json")).json()["score"],
                summary["tuned"]["score"]
            );

            dir.ok(&format!("{args} --set train.steps=4 --threads 1 --out {run}-halves"));
            let resumed = dir.ok(&format!("train {run}-halves/config.toml --set train.steps=12 --resume"));
            assert!(!resumed.stderr.contains("no effect"), "{}", resumed.stderr);
            assert_eq!(results(&dir, &format!("{run}-halves")), results(&dir, &run), "{run}");
        }
    }
}

#[test]
fn cem_finds_the_right_expert_by_score_and_by_likelihood() {
    let dir = TestDir::with_experts();
    for (fitness, options) in
        [("score", ""), ("likelihood", "--set adapter.per_matrix=true --set adapter.normalize=false")]
    {
        let task = "--set task.train=words/train.jsonl --set task.validation=words/validation.jsonl --set 'task.labels=[\"maybe\", \"no\", \"yes\"]'";
        dir.ok(&format!("train task.toml {MIX} {task} {options} --set method.kind=cem --set method.fitness={fitness} --out {fitness}"));
        let last = dir
            .read_rows(&format!("{fitness}/metrics.jsonl"))
            .into_iter()
            .rfind(|line| line["winner"].is_number())
            .unwrap();
        assert!(number(&last["weights"]["words"]) > number(&last["weights"]["digits"]) + 0.3, "{last}");
        let mut keys = vec!["fitness", "cem_mean", "cem_deviation"];
        if fitness == "score" {
            keys.push("log_likelihood");
        }
        for key in keys {
            let [min, mean, max, std] = ["min", "mean", "max", "std"].map(|part| number(&last[key][part]));
            assert!(min <= mean + 1e-9, "{key} in {last}");
            assert!(mean <= max + 1e-9, "{key} in {last}");
            assert!(std >= 0.0, "{key} in {last}");
        }
    }
}

#[test]
fn likelihood_teaches_free_replies_that_are_never_right_at_first() {
    let dir = TestDir::new();
    let settings = "--set task.kind=exact --set task.max_new_tokens=4 --set method.kind=es --set train.batch_size=40";
    dir.ok(&format!("train task.toml {settings} --set train.steps=1 --out flat")).assert_warns("likelihood");
    dir.ok(&format!("train task.toml {settings} --set method.fitness=likelihood --out run"));
    let means = dir
        .read_rows("run/metrics.jsonl")
        .iter()
        .filter_map(|line| line["fitness"]["mean"].as_f64())
        .collect::<Vec<_>>();
    assert!(means[11] > means[0] + 1.0, "{means:?}");
}

#[test]
fn shots_pick_the_step_and_are_kept_out_of_the_test() {
    let dir = TestDir::new();
    dir.write(
        "few.toml",
        "model.source = 'model'\ntask = { test = 'test.jsonl', shots = 10 }\nmethod.kind = 'cem'\ntrain.steps = 3",
    );
    dir.ok("train few.toml --out run");
    let inputs = |name: &str| {
        dir.read_rows(&format!("run/outputs/{name}.jsonl")).iter().map(|row| row["input"].clone()).collect::<Vec<_>>()
    };
    let shots = inputs("train-step-3");
    let test = inputs("test-tuned");
    assert_eq!(shots.len(), 10);
    assert_eq!(test.len(), 20);
    assert!(shots.iter().all(|shot| !test.contains(shot)));
    assert_eq!(inputs("train-step-0"), shots);
    dir.run("train few.toml --set task.shots=30").assert_refused(&["task.shots", "only 30 rows"]);
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let dir = TestDir::with_experts();
    dir.ok("train task.toml --set adapter.kind=lora --set train.steps=1 --out lora");
    for (settings, parts) in [
        ("method.kind=cem --set method.population=9", &["method.elite_ratio", "1 of 9"][..]),
        ("method.kind=es --set method.population=9", &["method.population", "even"]),
        ("method.kind=cem --set method.bounds=[1,0]", &["method.bounds"]),
        ("method.kind=cem --set method.moving_average=1", &["method.moving_average"]),
        ("adapter.kind=mix", &["adapter.experts"]),
        ("adapter.kind=mix --set 'adapter.experts=[\"expert\"]'", &["expert", "no such folder"]),
        ("adapter.kind=mix --set 'adapter.experts=[\"experts\", \"lora\"]'", &["lora", "cannot be mixed"]),
        ("adapter.kind=mix --set 'adapter.experts=[\"experts\", \"experts/words\"]'", &["words", "more than once"]),
        (
            "adapter.kind=mix --set 'adapter.experts=[\"experts\"]' --set adapter.weights=[1]",
            &["adapter.weights", "digits, words"],
        ),
    ] {
        dir.run(&format!("train task.toml --set {settings}")).assert_refused(parts);
    }
    dir.ok("train task.toml --set method.sigma=1 --set train.steps=1")
        .assert_warns("method.sigma: the key has no effect");
}

#[test]
fn a_custom_search_is_asked_told_and_checked() {
    use temper::{Config, Position, Search, Start};

    /// Tries raising each of the first logits, and keeps count of its steps.
    struct Sweep {
        /// The number of parameters that each candidate lacks. Any but 0 is a mistake, which must be refused.
        num_missing: usize,
    }

    impl Search for Sweep {
        fn ask(&self, position: &Position, _: usize, index: usize) -> Vec<f32> {
            let mut candidate = position.parameters[self.num_missing..].to_vec();
            candidate[index] += 2.0;
            candidate
        }

        fn tell(&self, position: &mut Position, step: usize, fitness: &[f64]) {
            assert_eq!(position.mean[0], step as f32 - 1.0);
            assert_eq!(fitness.len(), 5);
            position.parameters =
                self.ask(position, step, (0..5).max_by(|&a, &b| fitness[a].total_cmp(&fitness[b])).unwrap());
            position.mean[0] += 1.0;
        }
    }

    let dir = TestDir::new();
    let train = |keys: &[&str], search, out: &str, start| {
        let keys =
            [&["method.kind=random_shooting", "method.population=5", "method.fitness=likelihood"], keys].concat();
        temper::train(&Config::load(dir.path("task.toml"), &keys)?.with_search(search)?, dir.path(out), start, &())
    };
    train(&["train.steps=2"], Sweep { num_missing: 0 }, "run", Start::New).unwrap();
    assert_eq!(train(&["train.steps=4"], Sweep { num_missing: 0 }, "run", Start::Resume).unwrap().steps, 4);
    assert!(
        train(&[], Sweep { num_missing: 1 }, "short", Start::New)
            .unwrap_err()
            .to_string()
            .contains("240 finite numbers")
    );
    assert!(
        train(&["method.kind=reinforce"], Sweep { num_missing: 0 }, "other", Start::New)
            .unwrap_err()
            .to_string()
            .contains("method.kind")
    );
}
