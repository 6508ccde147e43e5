//! Times the work that a file describes, and prints `{"seconds": [...]}`. `compare.py` makes the files and runs this.
//!
//! The arguments are `FILE PRECISION REPEATS [KEY=VALUE]...`. A config is timed by its steps, and a file of prompts by
//! generating from all of them. With `physics` for the precision, the config is one of column physics.

use std::error::Error;
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;

use temper::{Config, ErrorKind, GenerateOptions, Model, Monitor, Precision, Prompt, Stage, Start, Summary, physics};

type Seconds = Result<Vec<f64>, Box<dyn Error>>;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let [file, precision, repeats, keys @ ..] = &arguments[..] else {
        return Err("run benches/compare.py, which gives this its input".into());
    };
    let mut overrides: Vec<&str> = keys.iter().map(String::as_str).collect();
    let seconds = if !file.ends_with(".toml") {
        time_generation(file, serde_json::from_value(precision.clone().into())?, repeats.parse()?)?
    } else if precision == "physics" {
        let config = physics::Config::load(file, &overrides)?;
        time_steps(repeats.parse()?, |folder, stopwatch| physics::train(&config, folder, Start::New, stopwatch))?
    } else {
        let precision = format!("model.precision={precision}");
        overrides.push(&precision);
        let config = Config::load(file, &overrides)?;
        time_steps(repeats.parse()?, |folder, stopwatch| temper::train(&config, folder, Start::New, stopwatch))?
    };
    println!("{}", serde_json::json!({ "seconds": seconds }));
    Ok(())
}

/// Notes when each step of a real run ends, and stops the run once it has enough. The first step warms up.
struct Stopwatch {
    ends: Mutex<Vec<Instant>>,
    repeats: usize,
}

impl Monitor for Stopwatch {
    fn progress(&self, stage: Stage, done: u64, _: u64) {
        if matches!(stage, Stage::Train(_)) && done > 0 {
            self.ends.lock().unwrap().push(Instant::now());
        }
    }

    fn should_stop(&self) -> bool {
        self.ends.lock().unwrap().len() > self.repeats
    }
}

/// Returns the seconds that each step of `train` takes, after the first.
fn time_steps(repeats: usize, train: impl Fn(&Path, &Stopwatch) -> temper::Result<Summary>) -> Seconds {
    let folder = tempfile::tempdir()?;
    let stopwatch = Stopwatch { ends: Mutex::default(), repeats };
    match train(folder.path(), &stopwatch) {
        Err(error) if error.kind() != ErrorKind::Interrupted => Err(error.into()),
        _ => Ok(stopwatch.ends.into_inner()?.windows(2).map(|ends| (ends[1] - ends[0]).as_secs_f64()).collect()),
    }
}

/// Returns the seconds that each repeat takes to generate from the prompts at `path`, after one pass to warm up.
fn time_generation(path: &str, precision: Precision, repeats: usize) -> Seconds {
    #[derive(serde::Deserialize)]
    struct Row {
        prompt: String,
        model: String,
        new_tokens: usize,
    }
    let rows = std::fs::read_to_string(path)?.lines().map(serde_json::from_str).collect::<Result<Vec<Row>, _>>()?;
    let first = rows.first().ok_or("there are no prompts")?;
    let prompts: Vec<Prompt> = rows.iter().map(|row| Prompt::raw(&row.prompt)).collect();
    let model = Model::load(&first.model, precision, &())?;
    let mut options = GenerateOptions::default();
    options.min_new_tokens = first.new_tokens;
    options.max_new_tokens = first.new_tokens;
    let mut seconds = Vec::new();
    for _ in 0..=repeats {
        let started = Instant::now();
        let replies = model.generate(&prompts, None, &options, &())?;
        seconds.push(started.elapsed().as_secs_f64());
        assert!(replies.iter().all(|reply| reply.token_ids.len() == first.new_tokens));
    }
    Ok(seconds.split_off(1))
}
