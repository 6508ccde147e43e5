//! A classification head on the host, where inference runs it. It costs far less than one token of the model.

use std::collections::BTreeSet;

use super::config::{ClassificationHeadConfig, LAST_TOKEN_SQUARED_NORM, MEAN_SQUARED_NORM, NGRAM_SQUARED_NORM};
use crate::data::python_json;
use crate::linear::{Calibration, Features, LabelMode, LinearModel, NgramVocabulary, inverse_document_frequency};
use crate::optim::UpdateRule;

/// Keeps a division by a norm finite.
pub(super) const NORM_EPSILON: f32 = 1e-12;

#[derive(Debug, Clone)]
pub struct ClassificationHead {
    pub config: ClassificationHeadConfig,
    /// The weight of each token id in the mean of a text's hidden states.
    pub token_weights: Vec<f32>,
    pub scaler: FeatureScaler,
    pub vocabulary: NgramVocabulary,
    pub model: LinearModel,
    /// Centres what the n-grams add to each logit. Fine-tuning leaves the n-grams out, and so starts from logits that
    /// are right on average.
    pub ngram_bias: Vec<f32>,
}

/// Returns a weight for each token id that is the higher the fewer of the `texts` have it: a power of its inverse document
/// frequency. Words such as "the" then count for little in a mean.
pub fn fit_token_weights(texts: &[&[u32]], vocab_size: usize) -> Vec<f32> {
    const IDF_POWER: f64 = 1.5;
    let mut num_texts_by_token = vec![0_u32; vocab_size];
    for text in texts {
        for token in BTreeSet::from_iter(*text) {
            num_texts_by_token[*token as usize] += 1;
        }
    }
    let weight = |num_texts| inverse_document_frequency(num_texts, texts.len()).powf(IDF_POWER) as f32;
    num_texts_by_token.into_iter().map(weight).collect()
}

/// Standardises pooled hidden states, like scikit-learn's `StandardScaler`.
#[derive(Debug, Clone)]
pub struct FeatureScaler {
    pub mean: Vec<f32>,
    /// The inverse of each feature's standard deviation.
    pub scale: Vec<f32>,
}

impl FeatureScaler {
    /// Measures the `rows`, of which there is at least one.
    pub fn fit(rows: &[Vec<f32>]) -> Self {
        let num_features = rows[0].len();
        let mut means = vec![0.0_f64; num_features];
        let mut mean_squares = vec![0.0_f64; num_features];
        for row in rows {
            for (index, &value) in row.iter().enumerate() {
                means[index] += f64::from(value) / rows.len() as f64;
                mean_squares[index] += f64::from(value).powi(2) / rows.len() as f64;
            }
        }
        let variances: Vec<f64> = means.iter().zip(mean_squares).map(|(mean, square)| square - mean * mean).collect();
        // A feature that hardly varies here must not swamp the others on a new text.
        let floor = 1e-3 * variances.iter().sum::<f64>().abs() / num_features as f64 + 1e-10;
        Self {
            mean: means.into_iter().map(|mean| mean as f32).collect(),
            scale: variances.into_iter().map(|variance| (variance + floor).sqrt().recip() as f32).collect(),
        }
    }

    /// Standardises a text's pooled states, and scales the means and the last token's states to their norms.
    pub fn transform(&self, pooled: &[f32], config: &ClassificationHeadConfig) -> Vec<f32> {
        let mut features: Vec<f32> = pooled
            .iter()
            .zip(&self.mean)
            .zip(&self.scale)
            .map(|((value, mean), scale)| (value - mean) * scale)
            .collect();
        let (of_mean, of_last_token) = features.split_at_mut(config.num_mean_features());
        scale_to_squared_norm(of_mean, MEAN_SQUARED_NORM);
        scale_to_squared_norm(of_last_token, LAST_TOKEN_SQUARED_NORM);
        features
    }
}

fn scale_to_squared_norm(values: &mut [f32], squared_norm: f32) {
    let sum_of_squares: f32 = values.iter().map(|value| value * value).sum();
    let scale = (squared_norm / (sum_of_squares + NORM_EPSILON)).sqrt();
    for value in values {
        *value *= scale;
    }
}

impl ClassificationHeadConfig {
    /// Scales each token's state in each layer to length 1. `hidden` is `[num_tokens, num_layers * hidden_size]`.
    pub fn normalize_states(&self, hidden: &mut [f32]) {
        for state in hidden.chunks_mut(self.hidden_size) {
            scale_to_squared_norm(state, 1.0);
        }
    }

    /// Returns the weighted mean of the `rows` of the normalised `hidden` states, and then the last row's deepest states.
    pub fn pool(&self, hidden: &[f32], rows: &[u32], weights: &[f32]) -> Vec<f32> {
        let width = self.num_mean_features();
        let states_of = |row: u32| &hidden[row as usize * width..][..width];
        let total_weight: f32 = weights.iter().sum();
        let mut pooled = Vec::with_capacity(self.shape().num_dense);
        pooled.resize(width, 0.0);
        for (&row, weight) in rows.iter().zip(weights) {
            let share = weight / total_weight;
            for (sum, value) in pooled.iter_mut().zip(states_of(row)) {
                *sum += share * value;
            }
        }
        pooled.extend(&states_of(rows[rows.len() - 1])[width - self.num_last_token_features()..]);
        pooled
    }
}

impl ClassificationHead {
    /// Returns the logit of each label for a text and its pooled hidden states.
    pub fn logits(&self, pooled: &[f32], text: &str) -> Vec<f32> {
        let features = Features {
            dense: self.scaler.transform(pooled, &self.config),
            sparse: self.vocabulary.features(text, NGRAM_SQUARED_NORM),
        };
        let mut logits = self.model.logits(&features);
        for (logit, bias) in logits.iter_mut().zip(&self.ngram_bias) {
            *logit += bias;
        }
        logits
    }

    /// Changes the weights so that the logits come out calibrated.
    pub fn calibrate(&mut self, calibration: Calibration) {
        self.model.calibrate(calibration);
        for bias in &mut self.ngram_bias {
            *bias *= calibration.scale;
        }
    }

    /// Cuts the head from `flat`, which has the tensors of [`ClassificationHeadConfig::parameter_infos`].
    pub fn from_flat(config: ClassificationHeadConfig, mut flat: &[f32]) -> Self {
        let mut infos = config.parameter_infos(UpdateRule::Frozen).into_iter();
        let mut next = || {
            let len = infos.next().expect("each tensor is taken once").num_elements();
            flat.split_off(..len).expect("the flat vector covers every tensor").to_vec()
        };
        let dense_weight = next();
        let bias = next();
        let sparse_weight = next();
        let ngram_bias = next();
        let hashes = next().into_iter().map(|hash| hash as u32).collect();
        let vocabulary = NgramVocabulary { hashes, idf: next() };
        let scaler = FeatureScaler { mean: next(), scale: next() };
        let model = LinearModel { dense_weight, sparse_weight, bias };
        Self { config, token_weights: next(), scaler, vocabulary, model, ngram_bias }
    }

    /// Returns the values of each tensor of [`ClassificationHeadConfig::parameter_infos`].
    pub fn tensors(&self) -> Vec<Vec<f32>> {
        vec![
            self.model.dense_weight.clone(),
            self.model.bias.clone(),
            self.model.sparse_weight.clone(),
            self.ngram_bias.clone(),
            self.vocabulary.hashes.iter().map(|&hash| hash as f32).collect(),
            self.vocabulary.idf.clone(),
            self.scaler.mean.clone(),
            self.scaler.scale.clone(),
            self.token_weights.clone(),
        ]
    }
}

/// Returns the reply that names the `chosen` of `labels`: the one label, or a JSON list of them.
pub fn reply_with_labels(labels: &[String], chosen: &[usize], mode: LabelMode) -> String {
    match mode {
        LabelMode::Single => labels[chosen[0]].clone(),
        LabelMode::Multi => python_json::dumps(&chosen.iter().map(|&label| labels[label].as_str()).collect()),
    }
}
