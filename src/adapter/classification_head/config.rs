//! The sizes of a classification head, and the names of its tensors.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::linear::{LabelMode, ModelShape};
use crate::optim::{ParameterInfo, UpdateRule};
use crate::util::error::{RangeCheck, Result, check_ranges};

/// The squared norm that each group of features is scaled to. They were chosen on validation rows of four data sets,
/// and are part of the stored format.
pub const MEAN_SQUARED_NORM: f32 = 0.67;
pub const LAST_TOKEN_SQUARED_NORM: f32 = 0.33;
pub const NGRAM_SQUARED_NORM: f32 = 0.8;

/// The depths at which the hidden states are read, as shares of the layers. The layers above them prepare the next
/// token, add nothing to a head on average, and so are never run.
const DEPTHS: [f64; 5] = [0.0, 0.2, 0.4, 0.6, 0.8];
/// The last token is read at this many of the greatest depths.
const MAX_LAST_TOKEN_LAYERS: usize = 2;

pub(super) const WEIGHT: &str = "classifier.weight";
pub(super) const BIAS: &str = "classifier.bias";
pub(super) const NGRAM_WEIGHT: &str = "classifier.ngram_weight";
pub(super) const NGRAM_BIAS: &str = "classifier.ngram_bias";
pub(super) const NGRAM_HASHES: &str = "classifier.ngram_hashes";
pub(super) const NGRAM_IDF: &str = "classifier.ngram_idf";
pub(super) const FEATURE_MEAN: &str = "classifier.feature_mean";
pub(super) const FEATURE_SCALE: &str = "classifier.feature_scale";
pub(super) const TOKEN_WEIGHTS: &str = "classifier.token_weights";

/// What `adapter.json` holds under `classification_head`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ClassificationHeadConfig {
    pub labels: Vec<String>,
    pub problem_type: LabelMode,
    pub hidden_size: usize,
    pub vocab_size: usize,
    /// The hidden states that are read, in ascending order. As in `transformers`, 0 is the embeddings, and `n` is the
    /// output of the first `n` layers.
    pub layers: Vec<usize>,
    /// The token before each text. Its own state is not read.
    pub start_token_id: u32,
    /// The most tokens that the model reads, the start token included. The n-grams cover the whole text.
    pub max_tokens: usize,
    pub num_ngrams: usize,
}

impl ClassificationHeadConfig {
    /// Returns the hidden states to read in a model with this many layers. The last layer is never among them.
    pub fn default_layers(num_layers: usize) -> Vec<usize> {
        let mut layers =
            DEPTHS.map(|depth| ((depth * num_layers as f64).round() as usize).min(num_layers - 1)).to_vec();
        layers.dedup();
        layers
    }

    /// Returns the number of layers that must be run.
    pub fn depth(&self) -> usize {
        self.layers.last().copied().unwrap_or(0)
    }

    /// Returns the number of features that are means over the tokens. They come first.
    pub fn num_mean_features(&self) -> usize {
        self.layers.len() * self.hidden_size
    }

    pub fn num_last_token_layers(&self) -> usize {
        self.layers.len().min(MAX_LAST_TOKEN_LAYERS)
    }

    pub fn num_last_token_features(&self) -> usize {
        self.num_last_token_layers() * self.hidden_size
    }

    pub fn shape(&self) -> ModelShape {
        ModelShape {
            num_labels: self.labels.len(),
            num_dense: self.num_mean_features() + self.num_last_token_features(),
            num_sparse: self.num_ngrams,
        }
    }

    /// Lists the tensors in the order of the flat parameters. Gradients change only the first two, by `update`.
    pub fn parameter_infos(&self, update: UpdateRule) -> Vec<ParameterInfo> {
        let ModelShape { num_labels, num_dense, num_sparse } = self.shape();
        vec![
            ParameterInfo::new(WEIGHT, [num_labels, num_dense], update),
            ParameterInfo::new(BIAS, [1, num_labels], update),
            ParameterInfo::new(NGRAM_WEIGHT, [num_sparse, num_labels], UpdateRule::Frozen),
            ParameterInfo::new(NGRAM_BIAS, [1, num_labels], UpdateRule::Frozen),
            ParameterInfo::new(NGRAM_HASHES, [1, num_sparse], UpdateRule::Frozen),
            ParameterInfo::new(NGRAM_IDF, [1, num_sparse + 1], UpdateRule::Frozen),
            ParameterInfo::new(FEATURE_MEAN, [1, num_dense], UpdateRule::Frozen),
            ParameterInfo::new(FEATURE_SCALE, [1, num_dense], UpdateRule::Frozen),
            ParameterInfo::new(TOKEN_WEIGHTS, [self.vocab_size, 1], UpdateRule::Frozen),
        ]
    }

    pub fn num_parameters(&self) -> usize {
        self.parameter_infos(UpdateRule::Frozen).iter().map(ParameterInfo::num_elements).sum()
    }

    /// Checks the range of each value, since users may edit the file at `path` that the config came from.
    pub(in crate::adapter) fn check(&self, path: &Path) -> Result<()> {
        const AS_IT_WAS: &str = "as it was";
        let is_size = |size: usize| (1..=1 << 24).contains(&size);
        let are_layers_valid = (1..=1024).contains(&self.layers.len()) && self.layers.is_sorted_by(|a, b| a < b);
        let checks = [
            RangeCheck::new("labels", self.labels.len() > 1, AS_IT_WAS),
            RangeCheck::new("hidden_size", is_size(self.hidden_size), AS_IT_WAS),
            RangeCheck::new("vocab_size", is_size(self.vocab_size), AS_IT_WAS),
            RangeCheck::new("layers", are_layers_valid, AS_IT_WAS),
            RangeCheck::new("max_tokens", is_size(self.max_tokens) && self.max_tokens > 1, "at least 2"),
            RangeCheck::new("num_ngrams", is_size(self.num_ngrams), AS_IT_WAS),
        ];
        check_ranges(checks, |key| format!("{}, key `classification_head.{key}`", path.display()))
    }
}
