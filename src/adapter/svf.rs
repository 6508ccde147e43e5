//! Singular-value fine-tuning, from Transformer² (Sun, Cetin and Tang, 2025).
//!
//! For `W = U diag(s) Vᵀ`, an expert holds one logit `z` for each singular value and multiplies that value by
//! `ρ = m / m̄`, where `m = sigmoid(z)` and `m̄` is the mean of `m` weighted by `s`. The sum of the singular values
//! is thus kept, and any constant `z` gives the base model.
//!
//! No dense weight is rebuilt. The change is a residual, `W (I + V diag(ρ - 1) Vᵀ)` for a tall matrix and
//! `(I + U diag(ρ - 1) Uᵀ) W` for a wide one. The step from `z` to `ρ` is taken on the host in f64, so it is the
//! same on every backend.

use std::sync::Arc;

use rayon::prelude::*;

use super::decompose::Factor;
use super::overlay::Stretch;
use super::{Blend, Mix, Overlay};
use crate::backend::{Kernels, from_host};

/// The decomposed matrices that an expert adapts. Its logits are one flat vector, in this order.
pub struct Svf<B: Kernels> {
    pub(super) factors: Vec<Arc<Factor<B>>>,
}

impl<B: Kernels> Svf<B> {
    /// Of experts with these names and logits.
    pub fn mix(&self, experts: &[(String, Vec<f32>)], blend: Blend) -> Mix {
        Mix::new(self.factors.iter().map(|factor| &factor.singular[..]), experts, blend)
    }

    /// Each matrix's name with its `ρ - 1`.
    pub(super) fn deltas(&self, logits: &[f32]) -> Vec<(String, Vec<f64>)> {
        let deltas = self.split(logits).map(|(factor, z)| Mask::new(&factor.singular, z).delta().collect());
        self.factors.iter().map(|factor| factor.site.name.clone()).zip(deltas).collect()
    }

    /// The gradient of the logits, from that of `ρ - 1`.
    pub(super) fn gradient(&self, logits: &[f32], of_deltas: &[f32]) -> Vec<f32> {
        let parts = self.split(logits).zip(self.split(of_deltas));
        parts.flat_map(|((factor, z), (_, of_delta))| Mask::new(&factor.singular, z).gradient(of_delta)).collect()
    }

    pub(super) fn cover(&self, overlay: &mut Overlay<B>, members: &[&[f32]], device: &B::Device) {
        let delta = |(factor, z): (&Factor<B>, &[f32])| {
            Mask::new(&factor.singular, z).delta().map(|delta| delta as f32).collect()
        };
        let deltas: Vec<Vec<Vec<f32>>> =
            members.par_iter().map(|logits| self.split(logits).map(delta).collect()).collect();
        for (index, factor) in self.factors.iter().enumerate() {
            let (rows, rank) = (deltas.iter().flat_map(|member| &member[index]).copied().collect(), factor.site.rank());
            let deltas = overlay.part(from_host(rows, rank, device), [members.len(), rank]);
            overlay.stretches.insert(factor.site.name.clone(), Stretch { basis: factor.basis.clone(), deltas });
        }
    }

    fn split<'a>(&'a self, mut flat: &'a [f32]) -> impl Iterator<Item = (&'a Factor<B>, &'a [f32])> {
        self.factors.iter().map(move |factor| {
            let part;
            (part, flat) = flat.split_at(factor.site.rank());
            (&**factor, part)
        })
    }
}

/// One matrix's `m`, with what normalises it.
pub(super) struct Mask<'a> {
    singular: &'a [f32],
    mask: Vec<f64>,
    total: f64,
    pub mean: f64,
}

impl<'a> Mask<'a> {
    pub fn new(singular: &'a [f32], logits: &[f32]) -> Self {
        // The bound keeps a mask from vanishing altogether, which would make ρ 0/0.
        let mask: Vec<f64> = logits.iter().map(|&z| 1.0 / (1.0 + (-f64::from(z.max(-60.0))).exp())).collect();
        let total: f64 = singular.iter().map(|&s| f64::from(s)).sum();
        let masked: f64 = singular.iter().zip(&mask).map(|(&s, m)| f64::from(s) * m).sum();
        // A matrix of zeros stays zero under any finite ρ.
        let (total, mean) = if total > 0.0 { (total, masked / total) } else { (1.0, 1.0) };
        Self { singular, mask, total, mean }
    }

    /// `ρ - 1`.
    pub fn delta(&self) -> impl Iterator<Item = f64> {
        self.mask.iter().map(|m| m / self.mean - 1.0)
    }

    fn gradient(&self, of_delta: &[f32]) -> Vec<f32> {
        let through_mean: f64 = of_delta.iter().zip(&self.mask).map(|(&g, m)| f64::from(g) * m / self.mean).sum();
        let terms = of_delta.iter().zip(&self.mask).zip(self.singular);
        terms
            .map(|((&g, m), &s)| {
                ((f64::from(g) - through_mean * f64::from(s) / self.total) * m * (1.0 - m) / self.mean) as f32
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SINGULAR: [f32; 4] = [5.0, 3.0, 1.5, 0.25];

    #[test]
    fn zero_logits_change_nothing_at_all() {
        assert!(Mask::new(&SINGULAR, &[0.0; 4]).delta().eq([0.0; 4]));
    }

    #[test]
    fn the_sum_of_the_singular_values_is_kept() {
        let delta: Vec<f64> = Mask::new(&SINGULAR, &[1.0, -2.0, 0.3, 4.0]).delta().collect();
        assert!(delta[0] > 0.1 && delta[1] < -0.1);
        assert!(SINGULAR.iter().zip(delta).map(|(&s, delta)| f64::from(s) * delta).sum::<f64>().abs() < 1e-6);
    }

    #[test]
    fn extreme_logits_and_zero_matrices_stay_finite() {
        for (singular, logits) in [(SINGULAR, [-1e30; 4]), (SINGULAR, [1e30, -1e30, 0.0, 0.0]), ([0.0; 4], [0.5; 4])] {
            let mask = Mask::new(&singular, &logits);
            assert!(mask.delta().all(f64::is_finite) && mask.gradient(&[1.0; 4]).into_iter().all(f32::is_finite));
        }
    }
}
