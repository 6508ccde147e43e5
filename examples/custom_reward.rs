//! Trains an expert by a reward that is written in Rust: short replies that end in a full stop.
//!
//!     cargo run --release --example custom_reward

use temper::{Attempt, Config, Reward, RewardError, Start};

struct Brevity;

impl Reward for Brevity {
    fn reward(&self, attempt: &Attempt) -> Result<f64, RewardError> {
        let words = attempt.reply.split_whitespace().count() as f64;
        Ok(f64::from(attempt.reply.trim_end().ends_with('.')) - words / 20.0)
    }
}

fn main() -> temper::Result<()> {
    let keys = [
        "task.kind=command",
        "task.system=Be helpful.",
        "task.max_new_tokens=16",
        "train.steps=10",
        "train.batch_size=4",
    ];
    let config = Config::load("configs/quickstart.toml", &keys)?.with_reward(Brevity);
    let summary = temper::train(&config, "runs/brevity", Start::New, &())?;
    println!("mean reward {:.2}, and before {:.2}", summary.tuned.score, summary.base.score);
    Ok(())
}
