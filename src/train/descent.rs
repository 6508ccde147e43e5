//! From a step's gradient to its update: the schedule of the learning rate, and AdamW.

use std::f64::consts::PI;

use super::Lesson;
use crate::adapter::Overlay;
use crate::backend::Kernels;
use crate::config::{Schedule, TrainSettings};
use crate::distributed::Partition;
use crate::error::{Error, Result};
use crate::search::Position;
use crate::search::adam::{Adam, clipping, norm};

/// The rate of `step`, counted from 1, as the schedules of `transformers` have it: it rises from 0 during the warm-up,
/// and would reach 0 again one step after the last.
pub fn rate(train: &TrainSettings, step: usize) -> f64 {
    share(train, step) * train.learning_rate
}

fn share(train: &TrainSettings, step: usize) -> f64 {
    scheduled(train.schedule, step, train.warmup_steps, train.steps)
}

/// That rate as a share of its height.
pub fn scheduled(schedule: Schedule, step: usize, warmup: usize, steps: usize) -> f64 {
    let [done, warmup, steps] = [step - 1, warmup, steps].map(|count| count as f64);
    let progress = (done - warmup) / (steps - warmup);
    match schedule {
        _ if done < warmup => done / warmup,
        Schedule::Constant => 1.0,
        Schedule::Linear => 1.0 - progress,
        Schedule::Cosine => (1.0 + (PI * progress).cos()) / 2.0,
    }
}

/// Adds up the gradients of all ranks, and returns the norm if it can be followed.
pub fn reduce(gradient: &mut [f32], partition: &Partition, step: usize) -> Result<f64> {
    let norm = partition.reduce(gradient, norm);
    if !(norm as f32).powi(2).is_finite() {
        let remedy = "start a new run with a lower `train.learning_rate`; the best result so far is kept";
        return Err(Error::diverged(format!("step {step}"), "the gradient is not finite", remedy));
    }
    Ok(norm)
}

/// Moves `position` against the gradient in `overlay`, and returns that gradient's norm.
pub(super) fn descend<B: Kernels>(lesson: &Lesson<B>, overlay: Overlay<B>, position: &mut Position) -> Result<f64> {
    let Lesson { space, settings, step, .. } = *lesson;
    let mut gradient = space.gradient(&position.parameters, overlay);
    let norm = reduce(&mut gradient, &space.partition(), step)?;
    let TrainSettings { betas, max_grad_norm, weight_decay, .. } = settings.train;
    let (own, of_critic) = gradient.split_at(space.split(&position.parameters).0.len());
    let (scale, decayed) = (clipping(norm, max_grad_norm), &space.decayed(own.len()));
    let adam = Adam { rate: rate(&settings.train, step), betas, scale, weight_decay, decayed };
    adam.update(position, 0, own, step);
    let rate = share(&settings.train, step) * settings.method.head_learning_rate;
    Adam { rate, decayed: &[], ..adam }.update(position, own.len(), of_critic, step);
    Ok(norm)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_warms_up_and_then_follows_its_schedule() {
        for (schedule, expected) in [
            (Schedule::Constant, [0.0, 2.0, 4.0, 4.0, 4.0]),
            (Schedule::Linear, [0.0, 2.0, 4.0, 8.0 / 3.0, 4.0 / 3.0]),
            (Schedule::Cosine, [0.0, 2.0, 4.0, 3.0, 1.0]),
        ] {
            let train =
                TrainSettings { schedule, learning_rate: 4.0, warmup_steps: 2, steps: 5, ..TrainSettings::default() };
            assert!(
                (1..).zip(expected).all(|(step, expected)| (rate(&train, step) - expected).abs() < 1e-12),
                "{schedule:?}"
            );
        }
    }
}
