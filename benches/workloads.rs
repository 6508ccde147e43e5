//! Times one workload on SmolLM2-135M-Instruct and prints `{"seconds": [...]}`. `compare.py` makes the inputs.
//!
//! Usage: `cargo bench --bench workloads -- svf-step CONFIG.toml`, or `-- generate-N PROMPTS.jsonl`.

use std::error::Error;
use std::sync::Mutex;
use std::time::Instant;

use temper::{Config, ErrorKind, GenerateOptions, Model, Monitor, Precision, Prompt, Stage, Start};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const NEW_TOKENS: usize = 64;
/// Timed runs, after one that warms up.
const REPEATS: usize = 3;

type Seconds = Result<Vec<f64>, Box<dyn Error>>;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let seconds = match &arguments[..] {
        [workload, config] if workload == "svf-step" => svf_step(config)?,
        [workload, prompts] if workload.starts_with("generate-") => generate(prompts)?,
        _ => return Err("give a workload and its input, or run benches/compare.py".into()),
    };
    println!("{}", serde_json::json!({ "seconds": seconds }));
    Ok(())
}

/// Notes when each step of a real run ends, and stops the run once it has enough.
#[derive(Default)]
struct Stopwatch(Mutex<Vec<Instant>>);

impl Monitor for Stopwatch {
    fn progress(&self, stage: Stage, done: u64, _: u64) {
        if matches!(stage, Stage::Train(_)) && done > 0 {
            self.0.lock().unwrap().push(Instant::now());
        }
    }

    fn should_stop(&self) -> bool {
        self.0.lock().unwrap().len() > REPEATS
    }
}

fn svf_step(config: &str) -> Seconds {
    let (folder, stopwatch) = (tempfile::tempdir()?, Stopwatch::default());
    match temper::train(&Config::load(config, &[])?, folder.path(), Start::New, &stopwatch) {
        Err(error) if error.kind() != ErrorKind::Interrupted => Err(error.into()),
        _ => Ok(stopwatch.0.into_inner()?.windows(2).map(|ends| (ends[1] - ends[0]).as_secs_f64()).collect()),
    }
}

fn generate(path: &str) -> Seconds {
    let mut prompts = Vec::new();
    for line in std::fs::read_to_string(path)?.lines() {
        let row: serde_json::Value = serde_json::from_str(line)?;
        prompts.push(Prompt::Raw(row["prompt"].as_str().ok_or("a row has no prompt")?.to_owned()));
    }
    let model = Model::load(MODEL, Precision::Bf16, &())?;
    let mut options = GenerateOptions::default();
    (options.min_new_tokens, options.max_new_tokens) = (NEW_TOKENS, NEW_TOKENS);
    let mut seconds = Vec::new();
    for _ in 0..=REPEATS {
        let started = Instant::now();
        let replies = model.generate(&prompts, None, &options, &())?;
        seconds.push(started.elapsed().as_secs_f64());
        assert!(replies.iter().all(|reply| reply.token_ids.len() == NEW_TOKENS));
    }
    Ok(seconds.split_off(1))
}
