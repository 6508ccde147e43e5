//! A classification head under fine-tuning: the part that reads the hidden states, in differentiable operations.

use burn::backend::Autodiff;
use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use super::config::{
    BIAS, ClassificationHeadConfig, FEATURE_MEAN, FEATURE_SCALE, LAST_TOKEN_SQUARED_NORM, MEAN_SQUARED_NORM,
    TOKEN_WEIGHTS, WEIGHT,
};
use super::head::NORM_EPSILON;
use crate::adapter::GradRegistry;
use crate::backend::{Param, TransformerOps, WeightDtype, from_host, index_tensor, ops};
use crate::optim::NamedTensors;

#[derive(Clone)]
pub struct TrainedHead<B: TransformerOps> {
    pub config: ClassificationHeadConfig,
    /// `[num_labels, num_features]`.
    weight: Param<B, B::Weight>,
    /// `[1, num_labels]`.
    bias: Param<B>,
    /// Both are `[1, num_features]`.
    feature_mean: Tensor<B, 2>,
    feature_scale: Tensor<B, 2>,
    /// `[vocab_size, 1]`.
    token_weights: Tensor<B, 2>,
}

impl<B: TransformerOps> TrainedHead<B> {
    /// The names of the tensors that get gradients.
    pub const TRAINED_TENSORS: [&str; 2] = [WEIGHT, BIAS];

    pub(in crate::adapter) fn from_parameters(
        config: &ClassificationHeadConfig,
        parameters: &NamedTensors<B>,
        grads: &mut GradRegistry<B>,
    ) -> Self {
        let weight = parameters.get(WEIGHT);
        let grad_weight = grads.register(WEIGHT, weight.dims());
        Self {
            config: config.clone(),
            weight: Param::new(B::pack_master_weight(weight, WeightDtype::F32), grad_weight),
            bias: grads.param(BIAS, parameters.get(BIAS)),
            feature_mean: parameters.get(FEATURE_MEAN),
            feature_scale: parameters.get(FEATURE_SCALE),
            token_weights: parameters.get(TOKEN_WEIGHTS),
        }
    }

    /// Returns the logits without the n-grams, `[num_texts, num_labels]`.
    ///
    /// `hidden` is `[num_tokens, num_layers * hidden_size]`, and has the tokens of one of the `texts` after another.
    pub fn forward(&self, hidden: Tensor<Autodiff<B>, 2>, texts: &[&[u32]]) -> Tensor<Autodiff<B>, 2> {
        let config = &self.config;
        let device = hidden.device();
        let [num_tokens, width] = hidden.dims();
        let states = hidden.reshape([num_tokens * config.layers.len(), config.hidden_size]);
        let states = with_squared_norm(states, 1.0).reshape([num_tokens, width]);

        let mut membership = vec![0.0; texts.len() * num_tokens]; // [num_texts, num_tokens]
        let mut last_tokens = Vec::new();
        let mut first_token = 0;
        for (is_member, text) in membership.chunks_mut(num_tokens).zip(texts) {
            is_member[first_token..][..text.len()].fill(1.0);
            first_token += text.len();
            last_tokens.push(first_token as u32 - 1);
        }
        let weights = self.token_weights.clone().select(0, index_tensor(&texts.concat(), &device));
        let weights = from_host::<B>(membership, num_tokens, &device) * weights.reshape([1, num_tokens]);
        let shares = weights.clone() / weights.sum_dim(1);
        let num_last = config.num_last_token_features();
        let mean = Tensor::from_inner(shares).matmul(states.clone());
        let last = states.select(0, index_tensor(&last_tokens, &device)).narrow(1, width - num_last, num_last);
        let pooled = Tensor::cat(vec![mean, last], 1); // [num_texts, num_features]

        let centred = pooled - Tensor::from_inner(self.feature_mean.clone());
        let standardised = centred * Tensor::from_inner(self.feature_scale.clone());
        let of_mean = with_squared_norm(standardised.clone().narrow(1, 0, width), MEAN_SQUARED_NORM);
        let of_last = with_squared_norm(standardised.narrow(1, width, num_last), LAST_TOKEN_SQUARED_NORM);
        let features = Tensor::cat(vec![of_mean, of_last], 1);
        ops::add_bias::<B, _>(ops::linear::<B, _>(features, &self.weight), &self.bias)
    }
}

/// Scales each row to this squared norm.
fn with_squared_norm<B: Backend>(rows: Tensor<B, 2>, squared_norm: f32) -> Tensor<B, 2> {
    let sum_of_squares = (rows.clone() * rows.clone()).sum_dim(1) + NORM_EPSILON;
    rows * (sum_of_squares.sqrt().recip() * squared_norm.sqrt())
}
