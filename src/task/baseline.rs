//! The rival that a run with labels must beat: a linear model on TF-IDF features of word and character n-grams.

use rayon::prelude::*;

use super::definition::Task;
use super::labelled::{LabelPrediction, LabelledRow};
use super::splits::Split;
use super::suspects::HeldOutRow;
use crate::linear::{
    CrossValidated, Features, LabelMode, LabelledFeatures, LinearModel, ModelShape, NgramVocabulary,
    fit_cross_validated,
};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// The most training rows that the baseline learns from, and the most logits that they may have together.
const MAX_ROWS: usize = 200_000;
const MAX_LOGITS: usize = 1 << 26;

const SQUARED_NORM: f32 = 1.0;

pub struct NgramBaseline<'a> {
    vocabulary: NgramVocabulary,
    model: LinearModel,
    mode: LabelMode,
    /// The rows that it learned from, each scored without itself.
    pub held_out: Vec<HeldOutRow<'a>>,
}

impl<'a> NgramBaseline<'a> {
    /// What a summary calls it.
    pub const NAME: &'static str = "tfidf_linear_svm";

    /// Fits the baseline to the rows of `splits`.
    pub fn fit(task: &'a Task, splits: &[Split], mode: LabelMode, monitor: &dyn Monitor) -> Result<Self> {
        let num_labels = task.labels().len();
        let rows = task.labelled_sample(splits, MAX_ROWS.min(MAX_LOGITS / num_labels));
        let num_available: usize = splits.iter().map(|&split| task.examples(split).len()).sum();
        if rows.len() < num_available {
            monitor.note(&format!("The baseline learns from a sample of {} of the {num_available} rows", rows.len()));
        }
        let texts: Vec<&str> = rows.iter().map(|row| row.example.input.as_str()).collect();
        let vocabulary = NgramVocabulary::fit(&texts, num_labels);
        let labelled_features = |LabelledRow { example, labels }: &LabelledRow| LabelledFeatures {
            features: features_of(&example.input, &vocabulary),
            labels: labels.clone(),
        };
        let features: Vec<LabelledFeatures> = rows.par_iter().map(labelled_features).collect();
        let shape = ModelShape { num_labels, num_dense: 0, num_sparse: vocabulary.hashes.len() };
        let CrossValidated { model, out_of_fold_logits } = fit_cross_validated(&features, &[], shape, mode, monitor)?;
        let held_out = rows.into_iter().zip(out_of_fold_logits).map(|(row, logits)| HeldOutRow { row, logits });
        Ok(Self { vocabulary, model, mode, held_out: held_out.collect() })
    }

    /// Returns its answer to each row of `split`.
    pub fn predict(&self, task: &Task, split: Split) -> Vec<LabelPrediction> {
        let logits_of = |input: &str| self.model.logits(&features_of(input, &self.vocabulary));
        let examples = task.examples(split).par_iter();
        examples.map(|example| LabelPrediction::from_logits(logits_of(&example.input), self.mode)).collect()
    }
}

fn features_of(text: &str, vocabulary: &NgramVocabulary) -> Features {
    Features { dense: Vec::new(), sparse: vocabulary.features(text, SQUARED_NORM) }
}
