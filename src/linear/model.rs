//! A linear model with one output for each label, over dense and sparse features.

use super::calibration::Calibration;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SparseFeature {
    pub index: u32,
    pub value: f32,
}

/// The features of one row.
#[derive(Debug, Clone, Default)]
pub struct Features {
    pub dense: Vec<f32>,
    pub sparse: Vec<SparseFeature>,
}

#[derive(Debug, Clone, Copy)]
pub struct ModelShape {
    pub num_labels: usize,
    pub num_dense: usize,
    pub num_sparse: usize,
}

#[derive(Debug, Clone)]
pub struct LinearModel {
    /// `[num_labels, num_dense]`.
    pub dense_weight: Vec<f32>,
    /// `[num_sparse, num_labels]`.
    pub sparse_weight: Vec<f32>,
    /// `[num_labels]`.
    pub bias: Vec<f32>,
}

impl LinearModel {
    pub fn logits(&self, features: &Features) -> Vec<f32> {
        let num_dense = features.dense.len();
        let mut logits = self.sparse_logits(&features.sparse);
        for (label, logit) in logits.iter_mut().enumerate() {
            *logit += self.bias[label] + dot(&self.dense_weight[label * num_dense..][..num_dense], &features.dense);
        }
        logits
    }

    /// Returns what the sparse features add to each logit.
    pub fn sparse_logits(&self, features: &[SparseFeature]) -> Vec<f32> {
        let num_labels = self.bias.len();
        let mut logits = vec![0.0; num_labels];
        for feature in features {
            let weights = &self.sparse_weight[feature.index as usize * num_labels..][..num_labels];
            add_scaled(&mut logits, weights, feature.value);
        }
        logits
    }

    /// Changes the weights so that the logits come out calibrated.
    pub fn calibrate(&mut self, calibration: Calibration) {
        for weight in self.dense_weight.iter_mut().chain(&mut self.sparse_weight) {
            *weight *= calibration.scale;
        }
        calibration.apply(&mut self.bias);
    }
}

/// Returns the dot product. Its partial sums are independent, so the compiler can vectorise it.
pub(super) fn dot(left: &[f32], right: &[f32]) -> f32 {
    const LANES: usize = 32;
    let (left_chunks, left_rest) = left.as_chunks::<LANES>();
    let (right_chunks, right_rest) = right.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (left, right) in left_chunks.iter().zip(right_chunks) {
        for lane in 0..LANES {
            sums[lane] += left[lane] * right[lane];
        }
    }
    sums.iter().sum::<f32>() + left_rest.iter().zip(right_rest).map(|(left, right)| left * right).sum::<f32>()
}

/// Adds `scale * values` to `sum`.
pub(super) fn add_scaled(sum: &mut [f32], values: &[f32], scale: f32) {
    for (sum, value) in sum.iter_mut().zip(values) {
        *sum += scale * value;
    }
}
