//! Weighted combinations of SVF adapters.
//!
//! The adapters' changes to the singular values are added: `ρ = 1 + Σ wₖ (ρₖ - 1)`. A single weight of 1 thus gives
//! that adapter, weights of 0 give the base model, and a negative weight reverses a change. The sum is written as
//! logits, so a candidate is the very adapter that would be saved. The code of Transformer² adds raw logits instead and
//! omits their sigmoid, so that no weights give back one of the adapters.
//!
//! There are only a few weights, so the step from them to the logits is taken on the host, in f64.

use serde_json::{Map, Value, json};

use crate::backend::SvfMask;
use crate::optim::{ParameterInfo, UpdateRule};

/// No singular value shrinks by more than this factor, since logits cannot express a `ρ` of 0 or less.
const MIN_RHO: f64 = 1e-6;
/// No mask is larger than this, since the logit of 1 is infinite.
const MAX_MASK: f64 = 1.0 - 1e-12;

/// A mix of SVF adapters. Its one parameter has a weight for each adapter, in one row or in a row for each matrix.
pub struct Mix {
    names: Vec<String>,
    /// For each matrix, what each adapter does to it.
    components: Vec<Vec<MixComponent>>,
    weighting: MixWeighting,
}

/// How the weights of a [`Mix`] are laid out and scaled.
#[derive(Debug, Clone, Copy, Default)]
pub struct MixWeighting {
    /// Gives each matrix a row of weights. Otherwise all matrices share one row.
    pub per_matrix: bool,
    /// Divides each row of weights by its L1 norm.
    pub normalize: bool,
}

struct MixComponent {
    /// `ρ - 1`.
    delta: Vec<f64>,
    mask_mean: f64,
}

/// The weights that act on one matrix.
struct MatrixWeights {
    /// Where they begin in the flat parameters.
    offset: usize,
    /// What they have been divided by.
    divisor: f64,
    values: Vec<f64>,
}

/// The mix on one matrix.
struct MixedMatrix {
    rho: Vec<f64>,
    /// Takes `ρ` to a mask. Any scale gives the same model; this one returns a lone adapter's own logits.
    scale: f64,
}

impl Mix {
    /// The name of the parameter.
    pub(super) const WEIGHTS: &str = "mix.weights";

    /// Takes each matrix's singular values, and each adapter's name with its flat logits.
    pub fn new<'a>(
        singular_values: impl Iterator<Item = &'a [f32]>,
        adapters: &[(String, Vec<f32>)],
        weighting: MixWeighting,
    ) -> Self {
        let mut components = Vec::new();
        let mut offset = 0;
        for singular_values in singular_values {
            let mut matrix_components = Vec::new();
            for (_, logits) in adapters {
                let mask = SvfMask::new(singular_values, &logits[offset..][..singular_values.len()]);
                matrix_components.push(MixComponent { delta: mask.delta().collect(), mask_mean: mask.mean });
            }
            components.push(matrix_components);
            offset += singular_values.len();
        }
        Self { names: adapters.iter().map(|(name, _)| name.clone()).collect(), components, weighting }
    }

    pub(super) fn parameter_info(&self) -> ParameterInfo {
        let num_rows = if self.weighting.per_matrix { self.components.len() } else { 1 };
        ParameterInfo::new(Self::WEIGHTS, [num_rows, self.names.len()], UpdateRule::Decay)
    }

    fn weights_of(&self, parameters: &[f32], matrix: usize) -> MatrixWeights {
        let offset = if self.weighting.per_matrix { matrix * self.names.len() } else { 0 };
        let raw = parameters[offset..][..self.names.len()].iter().map(|&weight| f64::from(weight));
        let l1_norm: f64 = raw.clone().map(f64::abs).sum();
        let divisor = if self.weighting.normalize && l1_norm > 0.0 { l1_norm } else { 1.0 };
        MatrixWeights { offset, divisor, values: raw.map(|weight| weight / divisor).collect() }
    }

    /// Returns the flat logits of the SVF adapter that these weights make.
    pub(super) fn logits(&self, parameters: &[f32]) -> Vec<f32> {
        let mut logits = Vec::new();
        for (matrix, components) in self.components.iter().enumerate() {
            let MixedMatrix { rho, scale } = MixedMatrix::new(components, &self.weights_of(parameters, matrix).values);
            logits.extend(rho.into_iter().map(|rho| (rho * scale / (1.0 - rho * scale)).ln() as f32));
        }
        logits
    }

    /// Returns the gradient of the weights, given that of [`Self::logits`].
    pub(super) fn backward(&self, parameters: &[f32], mut grad_logits: &[f32]) -> Vec<f32> {
        let mut grad = vec![0.0f64; parameters.len()];
        for (matrix, components) in self.components.iter().enumerate() {
            let weights = self.weights_of(parameters, matrix);
            let MixedMatrix { rho, scale } = MixedMatrix::new(components, &weights.values);
            let grad_logits = grad_logits.split_off(..rho.len()).expect("there is a gradient for every matrix");
            let logit_by_rho = |rho: f64| if rho > MIN_RHO { 1.0 / (rho * (1.0 - rho * scale)) } else { 0.0 };
            let grad_rho: Vec<f64> =
                grad_logits.iter().zip(rho).map(|(&grad, rho)| f64::from(grad) * logit_by_rho(rho)).collect();
            let grad_weights: Vec<f64> = components.iter().map(|component| dot(&component.delta, &grad_rho)).collect();
            let through_divisor = if self.weighting.normalize { dot(&grad_weights, &weights.values) } else { 0.0 };
            for ((sum, grad_weight), weight) in grad[weights.offset..].iter_mut().zip(grad_weights).zip(&weights.values)
            {
                *sum += (grad_weight - through_divisor * weight.signum()) / weights.divisor;
            }
        }
        grad.into_iter().map(|sum| sum as f32).collect()
    }

    /// Returns each adapter's weight as it acts, averaged over the matrices, by the adapter's name.
    pub fn describe(&self, parameters: &[f32]) -> Value {
        let rows: Vec<Vec<f64>> =
            (0..self.components.len()).map(|matrix| self.weights_of(parameters, matrix).values).collect();
        let mut weights = Map::new();
        for (index, name) in self.names.iter().enumerate() {
            let mean = rows.iter().map(|row| row[index]).sum::<f64>() / rows.len() as f64;
            weights.insert(name.clone(), json!((mean * 1e6).round() / 1e6));
        }
        Value::Object(weights)
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl MixedMatrix {
    fn new(components: &[MixComponent], weights: &[f64]) -> Self {
        let terms = || components.iter().zip(weights);
        let rho_at =
            |index: usize| terms().map(|(component, weight)| weight * component.delta[index]).sum::<f64>() + 1.0;
        let rho: Vec<f64> = (0..components[0].delta.len()).map(|index| rho_at(index).max(MIN_RHO)).collect();

        let l1_norm: f64 = weights.iter().map(|weight| weight.abs()).sum();
        let weighted_means: f64 = terms().map(|(component, weight)| weight.abs() * component.mask_mean).sum();
        let mask_mean = if l1_norm > 0.0 { weighted_means / l1_norm } else { 0.5 };
        let max_rho = rho.iter().copied().fold(MIN_RHO, f64::max);
        let scale = if mask_mean * max_rho < MAX_MASK { mask_mean } else { 0.5 / max_rho };
        Self { rho, scale }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::tests::{assert_close, noise};

    const SINGULAR_VALUES: [f32; 4] = [5.0, 3.0, 1.5, 0.25];

    fn mix(weighting: MixWeighting) -> Mix {
        let experts = ["a", "b", "c"].map(|name| (name.to_owned(), noise(8, name)));
        Mix::new([&SINGULAR_VALUES[..]; 2].into_iter(), &experts, weighting)
    }

    fn deltas(logits: &[f32]) -> Vec<f32> {
        logits
            .chunks(4)
            .flat_map(|z| SvfMask::new(&SINGULAR_VALUES, z).delta().map(|delta| delta as f32).collect::<Vec<_>>())
            .collect()
    }

    #[test]
    fn one_weight_gives_back_that_expert_to_the_bit() {
        assert_eq!(mix(MixWeighting::default()).logits(&[0.0, 1.0, 0.0]), noise(8, "b"));
        let by_matrix = mix(MixWeighting { per_matrix: true, normalize: true }).logits(&[0.3, 0.0, 0.0, 0.0, 0.0, 7.0]);
        assert_eq!(by_matrix, [&noise(8, "a")[..4], &noise(8, "c")[4..]].concat());
    }

    #[test]
    fn changes_add_with_their_signs() {
        let [a, b] = ["a", "b"].map(|name| deltas(&noise(8, name)));
        let sum = |share: f32| -> Vec<f32> { a.iter().zip(&b).map(|(a, b)| share * (0.25 * b - a)).collect() };
        for (normalize, share) in [(false, 1.0), (true, 0.8)] {
            let logits = mix(MixWeighting { normalize, per_matrix: false }).logits(&[-1.0, 0.25, 0.0]);
            assert_close(&deltas(&logits), &sum(share), 1e-6, "deltas");
        }
    }

    #[test]
    fn no_weights_give_the_base_model_and_none_give_nan() {
        for normalize in [false, true] {
            let mix = mix(MixWeighting { normalize, per_matrix: false });
            assert_eq!(mix.logits(&[0.0; 3]), [0.0; 8]);
            for weights in [[0.0; 3], [1.0, -1.0, 0.0], [1e-44, 0.0, 0.0], [3e38, 3e38, -3e38], [-50.0, 0.0, 2.0]] {
                let logits = mix.logits(&weights);
                assert!(logits.iter().chain(&deltas(&logits)).all(|value| value.is_finite()), "{weights:?}");
            }
        }
    }
}
