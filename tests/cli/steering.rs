//! Steered generation, on the random walks in `datasets/walks`.

use std::collections::BTreeMap;

use temper::{Adapter, Attempt, Config, Reward, RewardError, Split, Start};

use tempfile::TempDir;

use super::*;

/// Rewards a walk for how near it is to the shortest from its start, as `scripts/random_walks.py` does.
struct Optimality {
    /// For each node, which is one letter, the nodes that it leads to.
    edges: BTreeMap<String, Vec<String>>,
}

const GOAL: &str = "a";
/// A walk of this many nodes has a reward of 0.
const MAX_WALK_LENGTH: i32 = 10;

impl Optimality {
    /// Returns the number of nodes in the shortest walk from `start` to the goal.
    fn shortest_length(&self, start: &str) -> i32 {
        let mut frontier = vec![start];
        let mut length = 1;
        while !frontier.contains(&GOAL) {
            frontier = frontier.iter().flat_map(|node| &self.edges[*node]).map(String::as_str).collect();
            length += 1;
        }
        length
    }
}

impl Reward for Optimality {
    fn reward(&self, attempt: &Attempt) -> Result<f64, RewardError> {
        let shortest = self.shortest_length(attempt.input);
        let mut node = attempt.input.to_owned();
        for (length, letter) in (2..MAX_WALK_LENGTH).zip(attempt.reply.chars()) {
            let next = letter.to_string();
            if !self.edges[&node].contains(&next) {
                break;
            }
            if next == GOAL {
                return Ok(f64::from(MAX_WALK_LENGTH - length) / f64::from(MAX_WALK_LENGTH - shortest));
            }
            node = next;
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
                .with_reward(Optimality { edges })
        };
        let run = TempDir::new().unwrap();
        temper::train(&config(4), run.path(), Start::New, &()).unwrap();
        let adapter = Adapter::load(run.path()).unwrap();
        let scores =
            [0, 1, 4, 100].map(|beta| temper::evaluate(&config(beta), Some(&adapter), Split::Test, &()).unwrap().score);
        println!("seed {seed}: {scores:.3?}");
        let [unsteered, at_beta_1, at_beta_4, at_beta_100] = scores;
        assert!(at_beta_100 >= 0.9, "seed {seed}: {scores:?}");
        assert!(at_beta_4 >= 0.8, "seed {seed}: {scores:?}");
        assert!(at_beta_1 >= unsteered + 0.1, "seed {seed}: {scores:?}");
    }
}

/// Returns a directory with a short run in `run`, which saved a mask and other settings with its heads.
fn dir_with_run() -> TestDir {
    let dir = TestDir::empty();
    dir.copy_model("walks", "model");
    dir.copy(&repo_path("datasets/walks"), ".");
    let config = r#"
        model = { source = "model", init = "random" }
        task = { train = "train.jsonl", max_new_tokens = 9 }
        method = { kind = "ilql", mask = "edges.json", beta = 2, temperature = 0.8, top_k = 5 }
        train = { steps = 30, metric = "loss" }
    "#;
    dir.write("walks.toml", config);
    let output = dir.ok("train walks.toml --out run");
    let (_, suggested) = output.stdout.split_once(" generate ").unwrap();
    assert_eq!(dir.ok(&format!("generate {suggested}")).stdout.matches("[beta ").count(), 3);
    dir
}

#[test]
fn what_was_saved_with_the_heads_steers_unless_a_flag_says_otherwise() {
    let dir = dir_with_run();
    let walks = |flags: &str| dir.ok(&format!("generate --input validation.jsonl --max-new-tokens 9 {flags}")).stdout;
    let tuned = |flags: &str| walks(&format!("--model run/model --adapter run {flags}"));
    let greedy = tuned("--as-trained=false");
    assert_eq!(greedy, tuned("--raw --beta 2 --temperature 0 --mask edges.json"));
    assert_eq!(tuned(""), tuned("--as-trained=false --temperature 0.8 --top-k 5"));
    assert!(tuned("") == tuned("--as-trained"));
    assert!(tuned("") != greedy);
    assert!(tuned("") != tuned("--beta 0"));
    dir.ok("export --model run/model --adapter run --format merged --out merged");
    assert_eq!(walks("--model merged"), tuned(""));

    let swept = json_lines(&tuned("--beta 0,2 --json"));
    let second = swept.iter().skip(1).step_by(2).map(|row| format!("{}\n", row["text"].as_str().unwrap()));
    assert_eq!(swept[1]["beta"], 2.0);
    assert_eq!(second.collect::<String>(), tuned("--as-trained"));
}

#[test]
fn a_mask_allows_only_its_transitions_with_or_without_heads() {
    let dir = dir_with_run();
    let hot = "generate --model run/model --input validation.jsonl --raw --temperature 5 --top-k 0";
    let edges = dir.json("edges.json");
    let starts = dir.read_rows("validation.jsonl");
    let keeps_to_edges = |flags: &str| {
        dir.ok(&format!("{hot} {flags}")).stdout.lines().zip(&starts).all(|(reply, start)| {
            let walk = format!("{}{reply}", start["prompt"].as_str().unwrap());
            (1..walk.len())
                .all(|at| edges[&walk[at - 1..at]].as_array().is_some_and(|to| to.contains(&walk[at..=at].into())))
        })
    };
    assert!(!keeps_to_edges(""));
    assert!(keeps_to_edges("--adapter run"));
    assert!(keeps_to_edges("--mask edges.json --min-new-tokens 9"));
    for (mask, part) in
        [(r#"{"a": []}"#, "no list"), (r#"{"ab": ["a"]}"#, "\"ab\""), (r#"{"a": [23]}"#, "23"), ("[]", "line 1")]
    {
        dir.write("mask.json", mask);
        dir.run(&format!("{hot} --mask mask.json")).assert_refused(&["mask.json", part]);
    }
}

#[cfg(unix)]
#[test]
fn eval_sweeps_beta_and_compares_each_with_the_first() {
    let dir = dir_with_run();
    dir.run("eval walks.toml --adapter run --beta 0,4").assert_refused(&["task.command"]);
    dir.write("grade.sh", r#"while read -r line; do case "$line" in *'a","row"'*) echo 1;; *) echo 0;; esac; done"#);
    let eval = r#"eval walks.toml --set 'task.command=["sh", "grade.sh"]' --set train.metric=reward --set task.test=test.jsonl --json"#;
    let swept = dir.ok(&format!("{eval} --adapter run --beta 0,10 --outputs out.jsonl")).rows();
    assert!(swept[0]["difference"].is_null(), "{swept:?}");
    assert!(number(&swept[1]["difference"]["low"]) > 0.0, "{swept:?}");
    assert_eq!(dir.ok(&format!("{eval} --adapter run --set method.beta=10")).json()["score"], swept[1]["score"]);
    assert_eq!(dir.ok(&format!("{eval} --predictions out-beta-0.jsonl")).json()["score"], swept[0]["score"]);
    dir.write("unrated.csv", "text\nb\n");
    dir.ok(&format!("{eval} --adapter run --set task.test=unrated.csv --outputs one.jsonl"));
    assert_eq!(dir.json("one.jsonl")["input"], "b", "a text without a rating is a prompt");
    dir.run(&format!("{eval} --beta 1")).assert_refused(&["no value heads"]);
}
