//! Trains with a loss of its own: the focal loss (Lin et al., 2017), which discounts tokens that are already likely.
//!
//!     cargo run --example custom_objective [RUN_FOLDER]
//!
//! Checkpoints, resuming and the paired interval come from the trainer. Stop the program and start it again to see.

use std::error::Error;

use temper::backends::{Backend, Preferred};
use temper::burn::tensor::backend::AutodiffBackend;
use temper::{Config, LossOutput, Objective, Policy, Sequence, Start, StepBatch, StepContext, Summary, Trainer};

struct FocalLoss {
    gamma: f32,
}

impl<B: AutodiffBackend> Objective<B> for FocalLoss {
    type Item = Sequence;

    fn name(&self) -> String {
        format!("focal, gamma {}", self.gamma)
    }

    fn batch(&self, step: &StepContext) -> temper::Result<StepBatch<Sequence>> {
        Ok(StepBatch::per_token(step.references()?))
    }

    fn loss(&self, policy: &Policy<B>, _: &[&Sequence]) -> LossOutput<B> {
        let log_probs = policy.log_probs(); // [num_targets]
        let probs = log_probs.clone().exp();
        let losses = -(1.0f32 - probs.clone()).powf_scalar(self.gamma) * log_probs;
        LossOutput::new(losses.sum()).with_mean("probability", probs)
    }
}

fn train<B: Backend>(run_dir: &str) -> temper::Result<Summary> {
    let config = Config::load("configs/tiny.toml", &[])?;
    Trainer::<B>::new_on(&config).with_objective(FocalLoss { gamma: 2.0 }).fit(run_dir, Start::ResumeOrNew, &())
}

fn main() -> Result<(), Box<dyn Error>> {
    let run_dir = std::env::args().nth(1).unwrap_or_else(|| "runs/focal".into());
    let Summary { base, tuned, difference, .. } = train::<Preferred>(&run_dir)?;
    println!("Test loss on {}: {:.3} before, {:.3} after", Preferred::name(), base.score, tuned.score);
    println!("Change {:+.3} (95% interval {:+.3} to {:+.3})", difference.mean, difference.low, difference.high);
    if difference.high >= 0.0 {
        return Err("the interval includes 0, so the run shows no gain".into());
    }
    Ok(())
}
