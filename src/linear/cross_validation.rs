//! Fits a calibrated linear model, and scores each of its rows by a model that was fitted without that row.

use rayon::prelude::*;

use super::calibration::Calibration;
use super::label_mode::LabelMode;
use super::model::{LinearModel, ModelShape};
use super::svm::{self, LabelledFeatures};
use crate::util::error::Result;
use crate::util::monitor::{Monitor, Stage};

const NUM_FOLDS: usize = 5;
/// The scale that makes the scores of a support vector machine roughly logits. Few rows leave it nearly as it is.
const USUAL_SCALE: Calibration = Calibration { scale: 4.0, bias: 0.0 };

pub struct CrossValidated {
    /// The model of all rows, calibrated on the out-of-fold logits.
    pub model: LinearModel,
    /// The calibrated logits of each row, from the model of the other folds.
    pub out_of_fold_logits: Vec<Vec<f32>>,
}

/// Fits a model to `rows` and `extra_rows`. The extra rows are never held out.
pub fn fit_cross_validated(
    rows: &[LabelledFeatures],
    extra_rows: &[LabelledFeatures],
    shape: ModelShape,
    mode: LabelMode,
    monitor: &dyn Monitor,
) -> Result<CrossValidated> {
    // The rows of each label are dealt to the folds in turn.
    let mut by_label: Vec<usize> = (0..rows.len()).collect();
    by_label.sort_by_key(|&index| &rows[index].labels);
    let fit_without = |fold: usize| {
        monitor.progress(Stage::Fit, fold as u64, NUM_FOLDS as u64 + 1);
        let kept = by_label.iter().enumerate().filter(|(position, _)| position % NUM_FOLDS != fold);
        let kept: Vec<&LabelledFeatures> = kept.map(|(_, &index)| &rows[index]).chain(extra_rows).collect();
        let mut model = svm::fit(&kept, shape, monitor)?;
        model.calibrate(USUAL_SCALE);
        Ok(model)
    };

    let mut out_of_fold_logits = vec![Vec::new(); rows.len()];
    for fold in 0..NUM_FOLDS {
        let model = fit_without(fold)?;
        let held_out: Vec<usize> = by_label.iter().copied().skip(fold).step_by(NUM_FOLDS).collect();
        let logits: Vec<Vec<f32>> = held_out.par_iter().map(|&index| model.logits(&rows[index].features)).collect();
        for (index, logits) in held_out.into_iter().zip(logits) {
            out_of_fold_logits[index] = logits;
        }
    }
    // No row is in this fold.
    let mut model = fit_without(NUM_FOLDS)?;
    monitor.progress(Stage::Fit, NUM_FOLDS as u64 + 1, NUM_FOLDS as u64 + 1);

    let labels: Vec<Vec<usize>> = rows.iter().map(|row| row.labels.clone()).collect();
    let calibration = Calibration::fit(&out_of_fold_logits, &labels, mode);
    model.calibrate(calibration);
    for logits in &mut out_of_fold_logits {
        calibration.apply(logits);
    }
    Ok(CrossValidated { model, out_of_fold_logits })
}
