//! Learning-rate schedules, as `transformers` defines them.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

/// How the learning rate changes after the warm-up. The names of the variants are the values of `train.schedule`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Schedule {
    Constant,
    Linear,
    Cosine,
}

impl Schedule {
    /// Whether the learning rate of a step depends on the run's length, and so jumps if a resumed run is made longer.
    pub fn depends_on_total_steps(self) -> bool {
        match self {
            Self::Constant => false,
            Self::Linear | Self::Cosine => true,
        }
    }
}

/// A [`Schedule`] fitted to the length of a run.
#[derive(Debug, Clone, Copy)]
pub struct LrScheduler {
    pub schedule: Schedule,
    pub warmup_steps: usize,
    pub total_steps: usize,
}

impl LrScheduler {
    /// Returns the factor on the peak learning rate at `step`, which is counted from 1. It rises from 0 during the
    /// warm-up. A decaying schedule would reach 0 one step after the last.
    pub fn lr_factor(&self, step: usize) -> f64 {
        let steps_done = (step - 1) as f64;
        let warmup_steps = self.warmup_steps as f64;
        if steps_done < warmup_steps {
            return steps_done / warmup_steps;
        }
        let progress = (steps_done - warmup_steps) / (self.total_steps as f64 - warmup_steps);
        match self.schedule {
            Schedule::Constant => 1.0,
            Schedule::Linear => 1.0 - progress,
            Schedule::Cosine => (1.0 + (PI * progress).cos()) / 2.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_learning_rate_warms_up_and_then_follows_its_schedule() {
        for (schedule, expected) in [
            (Schedule::Constant, [0.0, 0.5, 1.0, 1.0, 1.0]),
            (Schedule::Linear, [0.0, 0.5, 1.0, 2.0 / 3.0, 1.0 / 3.0]),
            (Schedule::Cosine, [0.0, 0.5, 1.0, 0.75, 0.25]),
        ] {
            let scheduler = LrScheduler { schedule, warmup_steps: 2, total_steps: 5 };
            for (step, expected) in (1..).zip(expected) {
                assert!((scheduler.lr_factor(step) - expected).abs() < 1e-12, "{schedule:?} at step {step}");
            }
        }
    }
}
