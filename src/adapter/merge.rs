//! An adapter's change to one weight matrix, as a product of two factors on the host. Exports are made from it.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, Par};

use super::svd::HostSvd;
use super::{Adapter, AdapterKind, BaseWeights, Lora, TargetModule};
use crate::backend::SvfMask;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// The change `ΔW = B A` that merging an adapter adds to a weight matrix.
pub struct DeltaWeight {
    /// `[rank, in_features]`
    a: Mat<f32>,
    /// `[out_features, rank]`, with any scaling already in it.
    b: Mat<f32>,
    /// The squared Frobenius norm of what a truncation in rank kept. It is 0 for a LoRA, which is never truncated.
    pub kept_squared_norm: f64,
    /// The squared Frobenius norm of what that truncation dropped.
    pub dropped_squared_norm: f64,
}

impl DeltaWeight {
    /// Returns the change that an SVF or LoRA `adapter` makes to the `weight` of a `module` which it adapts. That may be
    /// the checkpoint's matrix or a quantized one, and the singular vectors are those of the checkpoint's in both cases.
    ///
    /// SVF is truncated to the `max_rank` singular directions that it changes most, which is the best that any product
    /// of that rank can do.
    pub fn new(
        adapter: &Adapter,
        module: &TargetModule,
        weight: &[f32],
        base_weights: &BaseWeights,
        max_rank: usize,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        match (adapter.manifest.kind, adapter.manifest.lora, adapter.tensors_for(module).as_slice()) {
            (AdapterKind::Lora, Some(lora), [a, b]) => Ok(Self::from_lora(lora, a, b, module)),
            (_, _, [logits]) => Self::from_svf(logits, module, weight, base_weights, max_rank, monitor),
            _ => unreachable!("a LoRA has two tensors for a module, and SVF one"),
        }
    }

    /// `a` is `[rank, in_features]` and `b` is `[out_features, rank]`, both row-major.
    fn from_lora(lora: Lora, a: &[f32], b: &[f32], module: &TargetModule) -> Self {
        Self {
            a: MatRef::from_row_major_slice(a, lora.rank, module.in_features).to_owned(),
            b: Mat::from_fn(module.out_features, lora.rank, |row, column| lora.scale() * b[row * lora.rank + column]),
            kept_squared_norm: 0.0,
            dropped_squared_norm: 0.0,
        }
    }

    /// SVF multiplies each singular value by `1 + δ`. So `ΔW = W V diag(δ) Vᵀ` for a tall matrix, and `U diag(δ) Uᵀ W`
    /// for a wide one.
    fn from_svf(
        logits: &[f32],
        module: &TargetModule,
        weight: &[f32],
        base_weights: &BaseWeights,
        max_rank: usize,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let HostSvd { singular_values, singular_vectors } = base_weights.svd(module, monitor)?;
        let full_rank = module.num_singular_values();
        let delta: Vec<f64> = SvfMask::new(&singular_values, logits).delta().collect();

        let squared_change = |&index: &usize| (delta[index] * f64::from(singular_values[index])).powi(2);
        let mut kept: Vec<usize> = (0..full_rank).collect();
        kept.sort_by(|left, right| squared_change(right).total_cmp(&squared_change(left)));
        let dropped = kept.split_off(max_rank.min(full_rank));
        let kept_squared_norm = kept.iter().map(squared_change).sum();
        let dropped_squared_norm = dropped.iter().map(squared_change).sum();

        // [rank, full_rank]
        let vectors =
            Mat::from_fn(kept.len(), full_rank, |row, column| singular_vectors[kept[row] * full_rank + column]);
        // [full_rank, rank]
        let scaled_vectors =
            Mat::from_fn(full_rank, kept.len(), |row, column| vectors[(column, row)] * delta[kept[column]] as f32);
        let weight = MatRef::from_row_major_slice(weight, module.out_features, module.in_features);
        if module.is_tall() {
            let b = sequential_matmul(weight, scaled_vectors.as_ref());
            Ok(Self { a: vectors, b, kept_squared_norm, dropped_squared_norm })
        } else {
            let a = sequential_matmul(vectors.as_ref(), weight);
            Ok(Self { a, b: scaled_vectors, kept_squared_norm, dropped_squared_norm })
        }
    }

    /// Adds the change to a row-major `weight` of shape `[out_features, in_features]`.
    pub fn add_to(&self, weight: &mut [f32]) {
        let weight = MatMut::from_row_major_slice_mut(weight, self.b.nrows(), self.a.ncols());
        matmul(weight, Accum::Add, &self.b, &self.a, 1.0, Par::Seq);
    }

    /// Returns the `lora_A` of a LoRA with this `rank` and a scaling of 1: `[rank, in_features]`, row-major.
    pub fn lora_a(&self, rank: usize) -> Vec<f32> {
        zero_padded(&self.a, rank, self.a.ncols())
    }

    /// Returns the `lora_B` of a LoRA with this `rank` and a scaling of 1: `[out_features, rank]`, row-major.
    pub fn lora_b(&self, rank: usize) -> Vec<f32> {
        zero_padded(&self.b, self.b.nrows(), rank)
    }
}

/// Multiplies on one thread, so that the bits do not depend on the thread pool.
fn sequential_matmul(left: MatRef<f32>, right: MatRef<f32>) -> Mat<f32> {
    let mut product = Mat::zeros(left.nrows(), right.ncols());
    matmul(&mut product, Accum::Replace, left, right, 1.0, Par::Seq);
    product
}

/// Returns `matrix` in row-major order, padded with zeros to `[num_rows, num_columns]`.
fn zero_padded(matrix: &Mat<f32>, num_rows: usize, num_columns: usize) -> Vec<f32> {
    let mut padded = vec![0.0; num_rows * num_columns];
    for row in 0..matrix.nrows().min(num_rows) {
        for column in 0..matrix.ncols().min(num_columns) {
            padded[row * num_columns + column] = matrix[(row, column)];
        }
    }
    padded
}
