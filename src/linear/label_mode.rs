//! What a row's logits mean, where it has one label and where it has any number.

use serde::{Deserialize, Serialize};

/// How many labels a row has. The values are those of `problem_type` in `transformers`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum LabelMode {
    /// It has exactly one, and the probabilities are a softmax.
    #[serde(rename = "single_label_classification")]
    Single,
    /// It has any number, and each label has a sigmoid of its own.
    #[serde(rename = "multi_label_classification")]
    Multi,
}

impl LabelMode {
    /// Returns the probability of each label.
    pub fn probabilities(self, logits: &[f32]) -> Vec<f64> {
        if self == Self::Multi {
            return logits.iter().map(|&logit| sigmoid(logit.into())).collect();
        }
        let max_logit = logits[argmax(logits)];
        let weights: Vec<f64> = logits.iter().map(|&logit| f64::from(logit - max_logit).exp()).collect();
        let total: f64 = weights.iter().sum();
        weights.into_iter().map(|weight| weight / total).collect()
    }

    /// Returns the indices of the predicted labels: the likeliest, or all that are likelier than not.
    pub fn decide(self, logits: &[f32]) -> Vec<usize> {
        match self {
            Self::Single => vec![argmax(logits)],
            Self::Multi => (0..logits.len()).filter(|&label| logits[label] > 0.0).collect(),
        }
    }

    /// Returns the probability that a row has exactly these labels.
    pub fn probability_of(self, labels: &[usize], logits: &[f32]) -> f64 {
        let probabilities = self.probabilities(logits);
        if self == Self::Single {
            return probabilities[labels[0]];
        }
        let mut product = 1.0;
        for (label, probability) in probabilities.into_iter().enumerate() {
            product *= if labels.contains(&label) { probability } else { 1.0 - probability };
        }
        product
    }
}

pub fn sigmoid(logit: f64) -> f64 {
    1.0 / (1.0 + (-logit).exp())
}

/// Returns the index of the first of the largest logits.
fn argmax(logits: &[f32]) -> usize {
    let mut best = 0;
    for (index, &logit) in logits.iter().enumerate() {
        if logit > logits[best] {
            best = index;
        }
    }
    best
}
