//! Makes probabilities mean what they say: temperature scaling for one label, and Platt scaling for several.

use serde::{Deserialize, Serialize};

use super::label_mode::{LabelMode, sigmoid};

/// The most rows that a calibration is fitted to. Two numbers need no more.
const MAX_ROWS: usize = 10_000;
/// The weight of a Gaussian prior around no change. Without it, rows that are all right would give an infinite scale.
const PRIOR_WEIGHT: f64 = 1.0;
/// A positive scale keeps the order of the labels.
const MIN_SCALE: f64 = 0.01;
const NEWTON_STEPS: usize = 30;
const NUM_BINS: usize = 10;

/// The map `scale * logit + bias`. The bias is 0 where a row has one label, since a softmax ignores it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Calibration {
    /// The inverse of the temperature.
    pub scale: f32,
    pub bias: f32,
}

/// The loss at some `[scale, bias]`, with its first and second derivatives.
#[derive(Default)]
struct Quadratic {
    loss: f64,
    gradient: [f64; 2],
    hessian: [[f64; 2]; 2],
}

impl Calibration {
    /// Minimises the cross-entropy of the rows' `labels` under their `logits`, by Newton's method.
    pub fn fit(logits: &[Vec<f32>], labels: &[Vec<usize>], mode: LabelMode) -> Self {
        let stride = logits.len().div_ceil(MAX_ROWS).max(1);
        let evaluate = |point: [f64; 2]| {
            let mut sum = Quadratic::prior(point);
            for (logits, labels) in logits.iter().zip(labels).step_by(stride) {
                match mode {
                    LabelMode::Single => sum.add_softmax(point, logits, labels[0]),
                    LabelMode::Multi => sum.add_sigmoids(point, logits, labels),
                }
            }
            sum
        };

        let mut point = [1.0, 0.0];
        let mut current = evaluate(point);
        let mut step_size = 1.0;
        for _ in 0..NEWTON_STEPS {
            let [scale_step, bias_step] = current.newton_step();
            if scale_step.abs() + bias_step.abs() < 1e-5 {
                break;
            }
            let candidate = [(point[0] - step_size * scale_step).max(MIN_SCALE), point[1] - step_size * bias_step];
            let next = evaluate(candidate);
            if next.loss < current.loss {
                point = candidate;
                current = next;
                step_size = 1.0;
            } else {
                step_size /= 2.0;
            }
        }
        Self { scale: point[0] as f32, bias: point[1] as f32 }
    }

    pub fn apply(self, logits: &mut [f32]) {
        for logit in logits {
            *logit = self.scale * *logit + self.bias;
        }
    }
}

impl Quadratic {
    fn prior([scale, bias]: [f64; 2]) -> Self {
        Self {
            loss: 0.5 * PRIOR_WEIGHT * ((scale - 1.0).powi(2) + bias.powi(2)),
            gradient: [PRIOR_WEIGHT * (scale - 1.0), PRIOR_WEIGHT * bias],
            hessian: [[PRIOR_WEIGHT, 0.0], [0.0, PRIOR_WEIGHT]],
        }
    }

    fn add_softmax(&mut self, [scale, _]: [f64; 2], logits: &[f32], label: usize) {
        let max_logit = logits.iter().copied().fold(f32::MIN, f32::max);
        let mut total = 0.0;
        let mut first_moment = 0.0;
        let mut second_moment = 0.0;
        for &logit in logits {
            let shifted = f64::from(logit - max_logit);
            let weight = (scale * shifted).exp();
            total += weight;
            first_moment += weight * shifted;
            second_moment += weight * shifted * shifted;
        }
        let mean = first_moment / total;
        let of_label = f64::from(logits[label] - max_logit);
        self.loss += total.ln() - scale * of_label;
        self.gradient[0] += mean - of_label;
        self.hessian[0][0] += second_moment / total - mean * mean;
    }

    fn add_sigmoids(&mut self, [scale, bias]: [f64; 2], logits: &[f32], labels: &[usize]) {
        for (label, &logit) in logits.iter().enumerate() {
            let input = [f64::from(logit), 1.0];
            let calibrated = scale * input[0] + bias;
            let target = f64::from(labels.contains(&label));
            let probability = sigmoid(calibrated);
            self.loss += calibrated.max(0.0) + (-calibrated.abs()).exp().ln_1p() - target * calibrated;
            for row in 0..2 {
                self.gradient[row] += (probability - target) * input[row];
                for column in 0..2 {
                    self.hessian[row][column] += probability * (1.0 - probability) * input[row] * input[column];
                }
            }
        }
    }

    /// Solves `hessian · step = gradient`. The prior keeps the Hessian invertible.
    fn newton_step(&self) -> [f64; 2] {
        let [[a, b], [c, d]] = self.hessian;
        let [first, second] = self.gradient;
        let determinant = a * d - b * c;
        [(d * first - b * second) / determinant, (a * second - c * first) / determinant]
    }
}

/// Returns the expected calibration error of answers, each given as its probability and whether it was right.
///
/// It is the mean gap between probability and accuracy, in ten bins of equal width.
pub fn expected_calibration_error(answers: impl Iterator<Item = (f64, bool)>) -> f64 {
    let mut gaps = [0.0; NUM_BINS];
    let mut count = 0.0;
    for (probability, is_right) in answers {
        let bin = ((probability * NUM_BINS as f64) as usize).min(NUM_BINS - 1);
        gaps[bin] += probability - f64::from(is_right);
        count += 1.0;
    }
    gaps.iter().map(|gap| gap.abs()).sum::<f64>() / count
}
