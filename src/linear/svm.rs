//! A linear support vector machine for each label against the rest, like scikit-learn's `LinearSVC`.
//!
//! Each minimises `|w|² / 2 + Σ C max(0, 1 - y w·x)²` by dual coordinate descent with shrinking (Hsieh et al., 2008).
//! The bias is the weight of a feature that is always 1. The labels are independent of each other, so the result does
//! not depend on the number of threads.

use rand::seq::SliceRandom;
use rayon::prelude::*;

use super::model::{Features, LinearModel, ModelShape, add_scaled, dot};
use crate::util::error::Result;
use crate::util::monitor::{Monitor, check_stop};
use crate::util::random::stream;

/// `C`, for features whose squared norm is between 1 and 2.
const COST: f32 = 2.0;
/// The most by which the rows of a rare label outweigh the others.
const MAX_CLASS_WEIGHT: f32 = 10.0;
/// A label is fitted when no row's projected gradient is larger than this.
const TOLERANCE: f32 = 0.05;
const MAX_EPOCHS: u64 = 200;
/// The labels that take their turns on a row while it is in the processor's cache.
const MAX_LABELS_PER_BLOCK: usize = 8;

/// A row to learn from.
pub struct LabelledFeatures {
    pub features: Features,
    /// The indices of its labels.
    pub labels: Vec<usize>,
}

pub(super) fn fit(rows: &[&LabelledFeatures], shape: ModelShape, monitor: &dyn Monitor) -> Result<LinearModel> {
    let mut problems: Vec<BinarySvm> = Vec::new();
    for (label, class_weight) in class_weights(rows, shape.num_labels).into_iter().enumerate() {
        problems.push(BinarySvm::new(label, class_weight, shape));
    }
    let squared_norms: Vec<f32> = rows.iter().map(|row| squared_norm(&row.features)).collect();
    let block_size = shape.num_labels.div_ceil(rayon::current_num_threads()).min(MAX_LABELS_PER_BLOCK);
    problems.par_chunks_mut(block_size).try_for_each(|block| solve(block, rows, &squared_norms, monitor))?;

    let mut sparse_weight = Vec::with_capacity(shape.num_sparse * shape.num_labels);
    for index in 0..shape.num_sparse {
        sparse_weight.extend(problems.iter().map(|problem| problem.sparse_weight[index]));
    }
    Ok(LinearModel {
        dense_weight: problems.iter().flat_map(|problem| &problem.dense_weight).copied().collect(),
        sparse_weight,
        bias: problems.iter().map(|problem| problem.bias).collect(),
    })
}

/// Returns for each label the factor on the cost of its own rows. It is above 1 for a label that is rarer than average.
fn class_weights(rows: &[&LabelledFeatures], num_labels: usize) -> Vec<f32> {
    let mut counts = vec![0.0_f32; num_labels];
    for &label in rows.iter().flat_map(|row| &row.labels) {
        counts[label] += 1.0;
    }
    let mean_count = counts.iter().sum::<f32>() / num_labels as f32;
    counts.into_iter().map(|count| (mean_count / count.max(1.0)).clamp(1.0, MAX_CLASS_WEIGHT)).collect()
}

/// Returns the squared norm of a row, with the feature of the bias.
fn squared_norm(features: &Features) -> f32 {
    let of_sparse: f32 = features.sparse.iter().map(|feature| feature.value * feature.value).sum();
    1.0 + dot(&features.dense, &features.dense) + of_sparse
}

fn solve(
    block: &mut [BinarySvm],
    rows: &[&LabelledFeatures],
    squared_norms: &[f32],
    monitor: &dyn Monitor,
) -> Result<()> {
    let mut unsolved: Vec<(&mut BinarySvm, DualState)> =
        block.iter_mut().map(|problem| (problem, DualState::new(rows.len()))).collect();
    let mut order: Vec<usize> = (0..rows.len()).collect();
    for epoch in 0..MAX_EPOCHS {
        check_stop(monitor)?;
        order.shuffle(&mut stream(0, "svm", &[epoch]));
        for &index in &order {
            for (problem, dual) in &mut unsolved {
                if !dual.is_shrunk[index] {
                    problem.update(dual, index, rows[index], squared_norms[index]);
                }
            }
        }
        unsolved.retain_mut(|(_, dual)| !dual.finish_epoch());
        if unsolved.is_empty() {
            break;
        }
    }
    Ok(())
}

/// The weights of one label.
struct BinarySvm {
    label: usize,
    class_weight: f32,
    dense_weight: Vec<f32>,
    sparse_weight: Vec<f32>,
    bias: f32,
}

/// The state of the solver for one label.
struct DualState {
    /// The dual variable of each row.
    alphas: Vec<f32>,
    /// Whether a row lies so far beyond the margin that it is passed over for now.
    is_shrunk: Vec<bool>,
    /// Whether the current epoch began with no row shrunk.
    visits_all_rows: bool,
    /// The largest projected gradient of the current epoch, and of the one before it.
    violation: f32,
    previous_violation: f32,
}

impl DualState {
    fn new(num_rows: usize) -> Self {
        Self {
            alphas: vec![0.0; num_rows],
            is_shrunk: vec![false; num_rows],
            visits_all_rows: true,
            violation: 0.0,
            previous_violation: f32::INFINITY,
        }
    }

    /// Returns whether the label is fitted, which only an epoch over all rows can tell.
    fn finish_epoch(&mut self) -> bool {
        let has_converged = self.violation < TOLERANCE;
        if has_converged && self.visits_all_rows {
            return true;
        }
        if has_converged {
            self.is_shrunk.fill(false);
        }
        self.visits_all_rows = !self.is_shrunk.contains(&true);
        self.previous_violation = std::mem::take(&mut self.violation);
        false
    }
}

impl BinarySvm {
    fn new(label: usize, class_weight: f32, shape: ModelShape) -> Self {
        let dense_weight = vec![0.0; shape.num_dense];
        Self { label, class_weight, dense_weight, sparse_weight: vec![0.0; shape.num_sparse], bias: 0.0 }
    }

    /// Minimises the dual objective over the variable of the row at `index`.
    fn update(&mut self, dual: &mut DualState, index: usize, row: &LabelledFeatures, squared_norm: f32) {
        let Features { dense, sparse } = &row.features;
        let has_label = row.labels.contains(&self.label);
        let sign = if has_label { 1.0 } else { -1.0 };
        let diagonal = 0.5 / if has_label { COST * self.class_weight } else { COST };

        let of_sparse: f32 =
            sparse.iter().map(|feature| self.sparse_weight[feature.index as usize] * feature.value).sum();
        let score = self.bias + dot(&self.dense_weight, dense) + of_sparse;
        let alpha = dual.alphas[index];
        let gradient = sign * score - 1.0 + diagonal * alpha;
        if alpha == 0.0 && gradient >= 0.0 {
            dual.is_shrunk[index] = gradient > dual.previous_violation;
            return;
        }
        dual.violation = dual.violation.max(gradient.abs());

        let new_alpha = (alpha - gradient / (squared_norm + diagonal)).max(0.0);
        dual.alphas[index] = new_alpha;
        let step = sign * (new_alpha - alpha);
        self.bias += step;
        add_scaled(&mut self.dense_weight, dense, step);
        for feature in sparse {
            self.sparse_weight[feature.index as usize] += step * feature.value;
        }
    }
}
