//! Kills, full disks, damage, divergence and oversized inputs.

use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use rand::{RngExt, SeedableRng};

use super::runs::results;
use super::*;

const RUN: &str = "train task.toml --set train.steps=40 --set train.learning_rate=0.01";

fn damage(desk: &TestDir, name: &str, from_end: usize) {
    let mut bytes = desk.read(name);
    *bytes.iter_mut().nth_back(from_end).unwrap() ^= 1;
    desk.write(name, bytes);
}

#[test]
fn fifty_kills_at_random_moments_lose_nothing() {
    let (desk, mut random) = (TestDir::new(), rand_chacha::ChaCha8Rng::seed_from_u64(0));
    let started = std::time::Instant::now();
    desk.ok(&format!("{RUN} --out whole"));
    let (span, mut kills, mut run) = (started.elapsed() / 2, 0, 0);
    let command = |run: usize| {
        let resume = if desk.path(&format!("{run}/checkpoint.safetensors")).exists() { "--resume" } else { "" };
        desk.command(&format!("{RUN} --out {run} {resume}"))
    };
    while kills < 50 {
        let mut child = command(run).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(span.mul_f64(random.random::<f64>().powi(2)) + Duration::from_millis(1));
        match child.kill().and_then(|()| child.wait()).unwrap().code() {
            None => kills += 1,
            Some(status) => {
                assert_eq!((status, results(&desk, &run.to_string())), (0, results(&desk, "whole")));
                run += 1;
            }
        }
    }
    CommandOutput::capture(&mut command(run)).ok();
    assert_eq!(results(&desk, &run.to_string()), results(&desk, "whole"));
    assert!(
        fs::read_dir(desk.path(&run.to_string())).unwrap().all(|entry| !entry
            .unwrap()
            .file_name()
            .to_string_lossy()
            .starts_with(".tmp"))
    );
}

#[test]
#[cfg(unix)]
fn a_run_that_cannot_write_says_so_and_goes_on_later() {
    let desk = TestDir::new();
    desk.ok(&format!("{RUN} --out whole"));
    // A limit on the size of files stands in for a full disk. The larger one lets some steps through.
    for blocks in [2, 18] {
        let (own, mut shell) = (desk.command(&format!("{RUN} --out {blocks}")), Command::new("sh"));
        shell.current_dir(desk.path("")).envs(own.get_envs().filter_map(|(name, value)| Some((name, value?))));
        shell
            .args(["-c", &format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$0\" \"$@\"")])
            .arg(own.get_program())
            .args(own.get_args());
        CommandOutput::capture(&mut shell).assert_fails(1, &["cannot be written", "disk has room"]);
        desk.ok(&format!("{RUN} --out {blocks} {}", if blocks > 2 { "--resume" } else { "" }));
        assert_eq!(results(&desk, &blocks.to_string()), results(&desk, "whole"));
    }
}

#[test]
fn a_damaged_checkpoint_gives_way_to_the_one_before() {
    let desk = TestDir::new();
    desk.ok(&format!("{RUN} --out whole"));
    desk.copy(&desk.path("whole"), "both");
    let header =
        desk.read("whole/checkpoint.safetensors").windows(8).rev().position(|bytes| bytes == br#"step\":4"#).unwrap();
    for (run, from_end) in [("numbers", 5), ("header", header)] {
        desk.copy(&desk.path("whole"), run);
        damage(&desk, &format!("{run}/checkpoint.safetensors"), from_end);
        desk.ok(&format!("{RUN} --out {run} --resume")).assert_warns("the checkpoint before it");
        assert_eq!(results(&desk, run), results(&desk, "whole"));
    }
    ["both/checkpoint.safetensors", "both/checkpoint.previous.safetensors"]
        .iter()
        .for_each(|name| damage(&desk, name, 5));
    desk.run(&format!("{RUN} --out both --resume")).assert_refused(&["checkpoint.safetensors", "damaged"]);
    assert_eq!(results(&desk, "both"), results(&desk, "whole"));
}

#[test]
fn of_two_runs_aimed_at_one_folder_one_is_refused() {
    let desk = TestDir::new();
    desk.ok(&format!("{RUN} --out whole"));
    let mut outcomes = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| desk.run(&format!("{RUN} --out one")))).map(|run| run.join().unwrap())
    });
    outcomes.sort_by_key(|outcome| outcome.status);
    outcomes[1].assert_refused(&["one", "--out"]);
    assert_eq!((outcomes[0].status, results(&desk, "one")), (Some(0), results(&desk, "whole")));
}

#[test]
fn a_diverging_run_stops_and_keeps_its_last_good_checkpoint() {
    let desk = TestDir::with_chats();
    let keys = "--set train.learning_rate=1e6 --set train.weight_decay=1e3 --set train.checkpoint_every=1";
    let words = format!(
        "train chat.toml --set adapter.kind=full {keys} --set train.steps=9 --set train.eval_every=0 --out run"
    );
    desk.run(&words).assert_fails(1, &["not finite", "train.learning_rate"]);
    let last = json_lines(&desk.text("run/metrics.jsonl")).pop().unwrap();
    assert!(number(&last["loss"]).is_finite());
    assert_eq!(number(&desk.ok("inspect run --json").json()["step"]) + 1.0, number(&last["step"]));
    assert_eq!(desk.logprobs("--model model --adapter run"), desk.logprobs("--model model"));
}

#[test]
fn inputs_past_the_limits_are_refused() {
    let desk = TestDir::new();
    desk.write("big.toml", "# filler\n".repeat(200_000));
    desk.run("train big.toml").assert_refused(&["big.toml", "limit"]);
    desk.write("deep.toml", format!("seed = {}", "[".repeat(100_000)));
    desk.run("train deep.toml").assert_refused(&["deep.toml, line 1"]);
    desk.write("deep.jsonl", format!("{{\"text\": {}", "[".repeat(100_000)));
    desk.run("score --model model --input deep.jsonl").assert_refused(&["deep.jsonl, line 1", "recursion limit"]);
    desk.write_rows("long.jsonl", [json!({ "text": "a" }), json!({ "text": "a".repeat(34_000_000) })]);
    desk.run("score --model model --input long.jsonl").assert_refused(&["long.jsonl, line 2", "limit"]);
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    packer.write_all(&vec![b' '; 1 << 20]).unwrap();
    desk.write("bomb.jsonl.gz", packer.finish().unwrap().repeat(300));
    desk.run("score --model model --input bomb.jsonl.gz").assert_refused(&["bomb.jsonl.gz", "limit"]);
}
