//! Kills, full disks, damage, divergence and oversized inputs.

use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use rand::{RngExt, SeedableRng};

use super::runs::results;
use super::*;

const RUN: &str = "train task.toml --set train.steps=40 --set train.learning_rate=0.01";

/// Flips one bit of the file `name`, in the byte that is `from_end` bytes before its last.
fn flip_bit(dir: &TestDir, name: &str, from_end: usize) {
    let mut bytes = dir.read(name);
    *bytes.iter_mut().nth_back(from_end).unwrap() ^= 1;
    dir.write(name, bytes);
}

#[test]
fn fifty_kills_at_random_moments_lose_nothing() {
    let dir = TestDir::new();
    let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
    let started = std::time::Instant::now();
    dir.ok(&format!("{RUN} --out whole"));
    let longest_wait = started.elapsed() / 2;
    let mut kills = 0;
    let mut run = 0;
    let command = |run: usize| {
        let resume = if dir.path(&format!("{run}/checkpoint.safetensors")).exists() { "--resume" } else { "" };
        dir.command(&format!("{RUN} --out {run} {resume}"))
    };
    while kills < 50 {
        let mut child = command(run).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(longest_wait.mul_f64(rng.random::<f64>().powi(2)) + Duration::from_millis(1));
        // A run that was killed has no exit code. One that ended first is checked, and the next begins.
        match child.kill().and_then(|()| child.wait()).unwrap().code() {
            None => kills += 1,
            Some(status) => {
                assert_eq!(status, 0);
                assert_eq!(results(&dir, &run.to_string()), results(&dir, "whole"));
                run += 1;
            }
        }
    }
    CommandOutput::capture(&mut command(run)).ok();
    assert_eq!(results(&dir, &run.to_string()), results(&dir, "whole"));
    for entry in fs::read_dir(dir.path(&run.to_string())).unwrap() {
        assert!(!entry.unwrap().file_name().to_string_lossy().starts_with(".tmp"));
    }
}

#[test]
#[cfg(unix)]
fn a_run_that_cannot_write_says_so_and_goes_on_later() {
    let dir = TestDir::new();
    dir.ok(&format!("{RUN} --out whole"));
    // A limit on the size of files stands in for a full disk. The larger one lets some steps through.
    for blocks in [2, 18] {
        let limit = format!("trap '' XFSZ; ulimit -f {blocks}");
        let mut shell = dir.command_after(&limit, &format!("{RUN} --out {blocks}"));
        CommandOutput::capture(&mut shell).assert_fails(1, &["cannot be written", "disk has room"]);
        dir.ok(&format!("{RUN} --out {blocks} {}", if blocks > 2 { "--resume" } else { "" }));
        assert_eq!(results(&dir, &blocks.to_string()), results(&dir, "whole"));
    }
}

#[test]
fn a_damaged_checkpoint_gives_way_to_the_one_before() {
    let dir = TestDir::new();
    dir.ok(&format!("{RUN} --out whole"));
    dir.copy(&dir.path("whole"), "both");
    let header =
        dir.read("whole/checkpoint.safetensors").windows(8).rev().position(|bytes| bytes == br#"step\":4"#).unwrap();
    for (run, from_end) in [("numbers", 5), ("header", header)] {
        dir.copy(&dir.path("whole"), run);
        flip_bit(&dir, &format!("{run}/checkpoint.safetensors"), from_end);
        dir.ok(&format!("{RUN} --out {run} --resume")).assert_warns("the checkpoint before it");
        assert_eq!(results(&dir, run), results(&dir, "whole"));
    }
    flip_bit(&dir, "both/checkpoint.safetensors", 5);
    flip_bit(&dir, "both/checkpoint.previous.safetensors", 5);
    dir.run(&format!("{RUN} --out both --resume")).assert_refused(&["checkpoint.safetensors", "damaged"]);
    assert_eq!(results(&dir, "both"), results(&dir, "whole"));
}

#[test]
fn of_two_runs_aimed_at_one_folder_one_is_refused() {
    let dir = TestDir::new();
    dir.ok(&format!("{RUN} --out whole"));
    let mut outputs = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| dir.run(&format!("{RUN} --out one")))).map(|run| run.join().unwrap())
    });
    outputs.sort_by_key(|output| output.status);
    let [winner, loser] = outputs;
    loser.assert_refused(&["one", "--out"]);
    assert_eq!(winner.status, Some(0));
    assert_eq!(results(&dir, "one"), results(&dir, "whole"));
}

#[test]
fn a_diverging_run_stops_and_keeps_its_last_good_checkpoint() {
    let dir = TestDir::with_chats();
    let keys = "--set train.learning_rate=1e6 --set train.weight_decay=1e3 --set train.checkpoint_every=1";
    let args = format!(
        "train chat.toml --set adapter.kind=full {keys} --set train.steps=9 --set train.eval_every=0 --out run"
    );
    dir.run(&args).assert_fails(1, &["not finite", "train.learning_rate"]);
    let last = dir.read_rows("run/metrics.jsonl").pop().unwrap();
    assert!(number(&last["loss"]).is_finite());
    assert_eq!(number(&dir.ok("inspect run --json").json()["step"]) + 1.0, number(&last["step"]));
    assert_eq!(dir.logprobs("--model model --adapter run"), dir.logprobs("--model model"));
}

#[test]
fn inputs_past_the_limits_are_refused() {
    let dir = TestDir::new();
    dir.write("big.toml", "# filler\n".repeat(200_000));
    dir.run("train big.toml").assert_refused(&["big.toml", "limit"]);
    dir.write("deep.toml", format!("seed = {}", "[".repeat(100_000)));
    dir.run("train deep.toml").assert_refused(&["deep.toml, line 1"]);
    dir.write("deep.jsonl", format!("{{\"text\": {}", "[".repeat(100_000)));
    dir.run("score --model model --input deep.jsonl").assert_refused(&["deep.jsonl, line 1", "recursion limit"]);
    dir.write_rows("long.jsonl", [json!({ "text": "a" }), json!({ "text": "a".repeat(34_000_000) })]);
    dir.run("score --model model --input long.jsonl").assert_refused(&["long.jsonl, line 2", "limit"]);
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    encoder.write_all(&vec![b' '; 1 << 20]).unwrap();
    dir.write("bomb.jsonl.gz", encoder.finish().unwrap().repeat(300));
    dir.run("score --model model --input bomb.jsonl.gz").assert_refused(&["bomb.jsonl.gz", "limit"]);
}
