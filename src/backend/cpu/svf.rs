//! SVF's mapping from logits to changes of singular values on the host, in f64.

use crate::backend::parameter_ops::{MIN_SINGULAR_VALUE, MIN_SVF_LOGIT};

/// One matrix's mask `m = sigmoid(z)`, with the mean `m̄` that normalises it.
pub struct SvfMask<'a> {
    singular_values: &'a [f32],
    mask: Vec<f64>,
    singular_value_sum: f64,
    /// The mean of the mask, weighted by the singular values.
    pub mean: f64,
}

impl<'a> SvfMask<'a> {
    pub fn new(singular_values: &'a [f32], logits: &[f32]) -> Self {
        let sigmoid = |&logit: &f32| 1.0 / (1.0 + (-f64::from(logit.max(MIN_SVF_LOGIT))).exp());
        let mask: Vec<f64> = logits.iter().map(sigmoid).collect();
        let singular_value_sum: f64 = singular_values.iter().copied().map(weight_of).sum();
        let masked_sum: f64 = singular_values.iter().zip(&mask).map(|(&value, m)| weight_of(value) * m).sum();
        Self { singular_values, mask, singular_value_sum, mean: masked_sum / singular_value_sum }
    }

    /// Returns `ρ - 1` for each singular value, where `ρ = m / m̄`.
    pub fn delta(&self) -> impl Iterator<Item = f64> {
        self.mask.iter().map(|m| m / self.mean - 1.0)
    }

    /// Returns the gradient of the logits, given that of [`Self::delta`].
    pub fn backward(&self, grad_delta: &[f32]) -> Vec<f32> {
        let through_mean: f64 =
            grad_delta.iter().zip(&self.mask).map(|(&grad, m)| f64::from(grad) * m / self.mean).sum();
        let mut grad_logits = Vec::with_capacity(grad_delta.len());
        for ((&grad, m), &singular_value) in grad_delta.iter().zip(&self.mask).zip(self.singular_values) {
            let centred = f64::from(grad) - through_mean * weight_of(singular_value) / self.singular_value_sum;
            grad_logits.push((centred * m * (1.0 - m) / self.mean) as f32);
        }
        grad_logits
    }
}

fn weight_of(singular_value: f32) -> f64 {
    f64::from(singular_value.max(MIN_SINGULAR_VALUE))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SINGULAR_VALUES: [f32; 4] = [5.0, 3.0, 1.5, 0.25];

    #[test]
    fn the_sum_of_the_singular_values_is_kept() {
        let delta: Vec<f64> = SvfMask::new(&SINGULAR_VALUES, &[1.0, -2.0, 0.3, 4.0]).delta().collect();
        assert!(delta[0] > 0.1 && delta[1] < -0.1);
        let change: f64 = SINGULAR_VALUES.iter().zip(delta).map(|(&value, delta)| f64::from(value) * delta).sum();
        assert!(change.abs() < 1e-6);
    }
}
