//! Steered generation, on the random walks in `datasets/walks`.

use std::collections::BTreeMap;

use temper::{Adapter, Attempt, Config, Reward, RewardError, Split, Start};

use super::*;

/// How near a walk is to the shortest from its start, as `scripts/random_walks.py` has it.
struct Optimality(BTreeMap<String, Vec<String>>);

impl Reward for Optimality {
    fn reward(&self, attempt: &Attempt) -> Result<f64, RewardError> {
        let (mut at, mut reached, mut shortest) = (attempt.input, vec![attempt.input], 1);
        while !reached.contains(&"a") {
            (reached, shortest) =
                (reached.iter().flat_map(|node| &self.0[*node]).map(String::as_str).collect(), shortest + 1);
        }
        for (length, next) in (2..10).zip(attempt.reply.split_inclusive(|_| true)) {
            match self.0[at].iter().find(|node| *node == next) {
                Some(goal) if goal == "a" => return Ok(f64::from(10 - length) / f64::from(10 - shortest)),
                Some(node) => at = node,
                None => break,
            }
        }
        Ok(0.0)
    }
}

#[test]
fn steering_finds_the_shortest_walks() {
    for seed in 0..3 {
        let config = |beta: u32| {
            let keys = [format!("seed={seed}"), format!("method.beta={beta}")];
            let edges = serde_json::from_slice(&fs::read(repo_path("datasets/walks/edges.json")).unwrap()).unwrap();
            Config::load(repo_path("configs/walks.toml"), &keys.each_ref().map(String::as_str))
                .unwrap()
                .with_reward(Optimality(edges))
        };
        let run = TempDir::new().unwrap();
        temper::train(&config(4), run.path(), Start::New, &()).unwrap();
        let adapter = Adapter::load(run.path()).unwrap();
        let scores =
            [0, 1, 4, 100].map(|beta| temper::evaluate(&config(beta), Some(&adapter), Split::Test, &()).unwrap().score);
        println!("seed {seed}: {scores:.3?}");
        assert!(scores[3] >= 0.9 && scores[2] >= 0.8 && scores[1] >= scores[0] + 0.1, "seed {seed}: {scores:?}");
    }
}

/// Has a short run in `run`, which saved a mask and other settings with its heads.
fn walked() -> TestDir {
    let desk = TestDir::empty();
    desk.copy_model("walks", "model");
    desk.copy(&repo_path("datasets/walks"), ".");
    let config = r#"
        model = { source = "model", init = "random" }
        task = { train = "train.jsonl", max_new_tokens = 9 }
        method = { kind = "ilql", mask = "edges.json", beta = 2, temperature = 0.8, top_k = 5 }
        train = { steps = 30, metric = "loss" }
    "#;
    desk.write("walks.toml", config);
    let outcome = desk.ok("train walks.toml --out run");
    let (_, suggested) = outcome.stdout.split_once(" generate ").unwrap();
    assert_eq!(desk.ok(&format!("generate {suggested}")).stdout.matches("[beta ").count(), 3);
    desk
}

#[test]
fn what_was_saved_with_the_heads_steers_unless_a_flag_says_otherwise() {
    let desk = walked();
    let walks = |flags: &str| desk.ok(&format!("generate --input validation.jsonl --max-new-tokens 9 {flags}")).stdout;
    let tuned = |flags: &str| walks(&format!("--model run/model --adapter run {flags}"));
    let greedy = tuned("--as-trained=false");
    assert_eq!(greedy, tuned("--raw --beta 2 --temperature 0 --mask edges.json"));
    assert_eq!(tuned(""), tuned("--as-trained=false --temperature 0.8 --top-k 5"));
    assert!(tuned("") == tuned("--as-trained") && tuned("") != greedy && tuned("") != tuned("--beta 0"));
    desk.ok("export --model run/model --adapter run --format merged --out merged");
    assert_eq!(walks("--model merged"), tuned(""));

    let swept = json_lines(&tuned("--beta 0,2 --json"));
    let second = swept.iter().skip(1).step_by(2).map(|row| format!("{}\n", row["text"].as_str().unwrap()));
    assert!(swept[1]["beta"] == 2.0 && second.collect::<String>() == tuned("--as-trained"));
}

#[test]
fn a_mask_allows_only_its_transitions_with_or_without_heads() {
    let (desk, hot) = (walked(), "generate --model run/model --input validation.jsonl --raw --temperature 5 --top-k 0");
    let (edges, starts) = (desk.json("edges.json"), json_lines(&desk.text("validation.jsonl")));
    let keeps_to_edges = |flags: &str| {
        desk.ok(&format!("{hot} {flags}")).stdout.lines().zip(&starts).all(|(reply, start)| {
            let walk = format!("{}{reply}", start["prompt"].as_str().unwrap());
            (1..walk.len())
                .all(|at| edges[&walk[at - 1..at]].as_array().is_some_and(|to| to.contains(&walk[at..=at].into())))
        })
    };
    assert!(
        !keeps_to_edges("")
            && keeps_to_edges("--adapter run")
            && keeps_to_edges("--mask edges.json --min-new-tokens 9")
    );
    for (mask, part) in
        [(r#"{"a": []}"#, "no list"), (r#"{"ab": ["a"]}"#, "\"ab\""), (r#"{"a": [23]}"#, "23"), ("[]", "line 1")]
    {
        desk.write("mask.json", mask);
        desk.run(&format!("{hot} --mask mask.json")).assert_refused(&["mask.json", part]);
    }
}

#[cfg(unix)]
#[test]
fn eval_sweeps_beta_and_compares_each_with_the_first() {
    let desk = walked();
    desk.run("eval walks.toml --adapter run --beta 0,4").assert_refused(&["task.command"]);
    desk.write("grade.sh", r#"while read -r line; do case "$line" in *'a","row"'*) echo 1;; *) echo 0;; esac; done"#);
    let judged = r#"eval walks.toml --set 'task.command=["sh", "grade.sh"]' --set train.metric=reward --set task.test=test.jsonl --json"#;
    let swept = desk.ok(&format!("{judged} --adapter run --beta 0,10 --outputs out.jsonl")).rows();
    assert!(swept[0]["difference"].is_null() && number(&swept[1]["difference"]["low"]) > 0.0, "{swept:?}");
    assert_eq!(desk.ok(&format!("{judged} --adapter run --set method.beta=10")).json()["score"], swept[1]["score"]);
    assert_eq!(desk.ok(&format!("{judged} --predictions out-beta-0.jsonl")).json()["score"], swept[0]["score"]);
    desk.write("unrated.csv", "text\nb\n");
    desk.ok(&format!("{judged} --adapter run --set task.test=unrated.csv --outputs one.jsonl"));
    assert_eq!(desk.json("one.jsonl")["input"], "b", "a text without a rating is a prompt");
    desk.run(&format!("{judged} --beta 1")).assert_refused(&["no value heads"]);
}
