//! Weighted combinations of singular-value experts.
//!
//! The experts' changes to the singular values are added: `ρ = 1 + Σ wₖ (ρₖ - 1)`. One weight of 1 is thus that expert,
//! all weights 0 are the base model, and a negative weight turns the other way. The sum is written as logits, so a
//! candidate is the very expert that would be saved. The code of Transformer² adds raw logits instead and omits
//! their sigmoid, so that no weights give back an expert.

use serde_json::{Map, Value, json};

use super::svf::Mask;

/// No singular value shrinks further than this factor. Logits cannot express one of 0 or less.
const FLOOR: f64 = 1e-6;
/// No mask is larger, since the logit of 1 is infinite.
const CEILING: f64 = 1.0 - 1e-12;

/// The parameters are a weight for each expert, or such a set for each matrix in turn.
pub struct Mix {
    names: Vec<String>,
    /// For each matrix, the mask of each expert.
    masks: Vec<Vec<Ingredient>>,
    blend: Blend,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Blend {
    pub per_matrix: bool,
    /// Divides each set of weights by the sum of their sizes.
    pub normalize: bool,
}

struct Ingredient {
    /// `ρ - 1`.
    delta: Vec<f64>,
    /// The mean of its mask.
    mean: f64,
}

/// One matrix's mix.
struct Mixed {
    /// `ρ`.
    factors: Vec<f64>,
    /// Takes `ρ` to a mask. Any scale gives the same model; this one returns a lone expert's own logits.
    scale: f64,
}

impl Mix {
    /// From each matrix's singular values, and each expert's name and flat logits.
    pub(super) fn new<'a>(
        singular: impl Iterator<Item = &'a [f32]>,
        experts: &[(String, Vec<f32>)],
        blend: Blend,
    ) -> Self {
        let mut start = 0;
        let masks = singular.map(|singular| {
            let range = start..start + singular.len();
            start = range.end;
            let masks = experts.iter().map(|(_, logits)| Mask::new(singular, &logits[range.clone()]));
            masks.map(|mask| Ingredient { delta: mask.delta().collect(), mean: mask.mean }).collect()
        });
        Self { names: experts.iter().map(|(name, _)| name.clone()).collect(), masks: masks.collect(), blend }
    }

    /// Where a matrix's weights begin, what divides them, and the weights so divided.
    fn weights(&self, parameters: &[f32], matrix: usize) -> (usize, f64, Vec<f64>) {
        let start = if self.blend.per_matrix { matrix * self.names.len() } else { 0 };
        let set = parameters[start..][..self.names.len()].iter().map(|&weight| f64::from(weight));
        let size: f64 = set.clone().map(f64::abs).sum();
        let divisor = if self.blend.normalize && size > 0.0 { size } else { 1.0 };
        (start, divisor, set.map(|weight| weight / divisor).collect())
    }

    pub(super) fn logits(&self, parameters: &[f32]) -> Vec<f32> {
        let of_matrix = |(matrix, masks): (usize, &Vec<Ingredient>)| {
            let Mixed { factors, scale } = Mixed::new(masks, &self.weights(parameters, matrix).2);
            factors.into_iter().map(move |factor| (factor * scale / (1.0 - factor * scale)).ln() as f32)
        };
        self.masks.iter().enumerate().flat_map(of_matrix).collect()
    }

    pub(super) fn gradient(&self, parameters: &[f32], mut of_logits: &[f32]) -> Vec<f32> {
        let mut gradient = vec![0.0; parameters.len()];
        for (matrix, masks) in self.masks.iter().enumerate() {
            let (start, divisor, weights) = self.weights(parameters, matrix);
            let Mixed { factors, scale } = Mixed::new(masks, &weights);
            let of_logits = of_logits.split_off(..factors.len()).expect("a gradient for every matrix");
            let slope = |factor: f64| if factor > FLOOR { 1.0 / (factor * (1.0 - factor * scale)) } else { 0.0 };
            let of_factors: Vec<f64> =
                of_logits.iter().zip(factors).map(|(&g, factor)| f64::from(g) * slope(factor)).collect();
            let of_weights: Vec<f64> = masks.iter().map(|mask| dot(&mask.delta, &of_factors)).collect();
            let through_divisor = if self.blend.normalize { dot(&of_weights, &weights) } else { 0.0 };
            for ((total, of_weight), weight) in gradient[start..].iter_mut().zip(of_weights).zip(weights) {
                *total += (of_weight - through_divisor * weight.signum()) / divisor;
            }
        }
        gradient.into_iter().map(|total: f64| total as f32).collect()
    }

    /// Each expert's weight as it acts, averaged over the matrices.
    pub fn describe(&self, parameters: &[f32]) -> Value {
        let sets: Vec<_> = (0..self.masks.len()).map(|matrix| self.weights(parameters, matrix).2).collect();
        let mean = |expert: usize| sets.iter().map(|set| set[expert]).sum::<f64>() / sets.len() as f64;
        let named = self
            .names
            .iter()
            .enumerate()
            .map(|(expert, name)| (name.clone(), json!((mean(expert) * 1e6).round() / 1e6)));
        Value::Object(named.collect::<Map<_, _>>())
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl Mixed {
    fn new(masks: &[Ingredient], weights: &[f64]) -> Self {
        let terms = || masks.iter().zip(weights);
        let factor = |index: usize| terms().map(|(mask, weight)| weight * mask.delta[index]).sum::<f64>() + 1.0;
        let factors: Vec<f64> = (0..masks[0].delta.len()).map(|index| factor(index).max(FLOOR)).collect();
        let size: f64 = weights.iter().map(|weight| weight.abs()).sum();
        let mean =
            if size > 0.0 { terms().map(|(mask, weight)| weight.abs() * mask.mean).sum::<f64>() / size } else { 0.5 };
        let largest = factors.iter().copied().fold(FLOOR, f64::max);
        Self { factors, scale: if mean * largest < CEILING { mean } else { 0.5 / largest } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::tests::{assert_close, noise};

    const SINGULAR: [f32; 4] = [5.0, 3.0, 1.5, 0.25];

    fn mix(blend: Blend) -> Mix {
        let experts = ["a", "b", "c"].map(|name| (name.to_owned(), noise(8, name)));
        Mix::new([&SINGULAR[..]; 2].into_iter(), &experts, blend)
    }

    fn deltas(logits: &[f32]) -> Vec<f32> {
        logits
            .chunks(4)
            .flat_map(|z| Mask::new(&SINGULAR, z).delta().map(|delta| delta as f32).collect::<Vec<_>>())
            .collect()
    }

    #[test]
    fn one_weight_gives_back_that_expert_to_the_bit() {
        assert_eq!(mix(Blend::default()).logits(&[0.0, 1.0, 0.0]), noise(8, "b"));
        let by_matrix = mix(Blend { per_matrix: true, normalize: true }).logits(&[0.3, 0.0, 0.0, 0.0, 0.0, 7.0]);
        assert_eq!(by_matrix, [&noise(8, "a")[..4], &noise(8, "c")[4..]].concat());
    }

    #[test]
    fn changes_add_with_their_signs() {
        let [a, b] = ["a", "b"].map(|name| deltas(&noise(8, name)));
        let sum = |share: f32| Vec::from_iter(a.iter().zip(&b).map(|(a, b)| share * (0.25 * b - a)));
        for (normalize, share) in [(false, 1.0), (true, 0.8)] {
            let logits = mix(Blend { normalize, per_matrix: false }).logits(&[-1.0, 0.25, 0.0]);
            assert_close(&deltas(&logits), &sum(share), 1e-6, "deltas");
        }
    }

    #[test]
    fn no_weights_give_the_base_model_and_none_give_nan() {
        for normalize in [false, true] {
            let mix = mix(Blend { normalize, per_matrix: false });
            assert_eq!(mix.logits(&[0.0; 3]), [0.0; 8]);
            for weights in [[0.0; 3], [1.0, -1.0, 0.0], [1e-44, 0.0, 0.0], [3e38, 3e38, -3e38], [-50.0, 0.0, 2.0]] {
                let logits = mix.logits(&weights);
                assert!(logits.iter().chain(&deltas(&logits)).all(|value| value.is_finite()), "{weights:?}");
            }
        }
    }
}
