//! What a trained adapter makes of one input.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use crate::adapter::PromptFormat;
use crate::linear::{Calibration, LabelMode};
use crate::task::LabelPrediction;

/// An adapter's answer to one input. As JSON, it is a line of `temper predict --json`.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Prediction {
    /// The answer of a `choice` task.
    Choice {
        /// The label.
        label: String,
        /// The probability that this label is right.
        probability: f64,
        /// The probability of every label. They add up to 1.
        probabilities: BTreeMap<String, f64>,
    },
    /// The answer of a `multi_label` task.
    MultiLabel {
        /// The labels that the input has.
        labels: Vec<String>,
        /// For every label, the probability that the input has it.
        probabilities: BTreeMap<String, f64>,
    },
    /// The answer of a `json` task.
    Json {
        /// The value, which is valid under the task's schema. It is null if the reply could not be completed.
        value: Value,
    },
    /// The answer of any other task.
    Text {
        /// The reply.
        text: String,
    },
}

impl Prediction {
    pub(super) fn from_labels(
        LabelPrediction { labels: chosen, mut logits }: LabelPrediction,
        labels: &[String],
        mode: LabelMode,
        calibration: Option<Calibration>,
    ) -> Self {
        if let Some(calibration) = calibration {
            calibration.apply(&mut logits);
        }
        // Further digits would be noise, and would fill most of a file.
        let rounded = |probability: f64| format!("{probability:.7e}").parse().unwrap_or(probability);
        let by_index: Vec<f64> = mode.probabilities(&logits).into_iter().map(rounded).collect();
        let probabilities = labels.iter().cloned().zip(by_index.iter().copied()).collect();
        match mode {
            LabelMode::Single => {
                Self::Choice { label: labels[chosen[0]].clone(), probability: by_index[chosen[0]], probabilities }
            }
            LabelMode::Multi => Self::MultiLabel {
                labels: chosen.into_iter().map(|index| labels[index].clone()).collect(),
                probabilities,
            },
        }
    }

    /// Returns the names of the fields that the predictions of an adapter with this `format` have.
    pub(super) fn field_names(format: &PromptFormat) -> &'static [&'static str] {
        match format.label_mode() {
            Some(LabelMode::Single) => &["label", "probability", "probabilities"],
            Some(LabelMode::Multi) => &["labels", "probabilities"],
            None if format.schema.is_some() => &["value"],
            None => &["text"],
        }
    }
}
