//! The model under training, as a loss sees it.

use burn::tensor::backend::AutodiffBackend;
use burn::tensor::{IndexingUpdateOp, Tensor};

use crate::adapter::value_heads::ValueHeadOutput;
use crate::backend::lm_head::{KlDirection, TokenStats};
use crate::backend::{from_host, index_tensor};
use crate::generate::TargetToken;

/// One token that a [`Policy`] predicts.
#[derive(Debug, Clone, Copy)]
pub struct Target<'a> {
    /// The index of its item in the slice that [`Objective::loss`](crate::Objective::loss) was given.
    pub item: usize,
    /// The index of its sequence, counted through all those items.
    pub sequence: usize,
    /// Its position in that sequence.
    pub position: usize,
    /// Its token id.
    pub token: u32,
    /// The row of the hidden states that predicts it.
    pub(crate) row: u32,
    pub(crate) scored_as: &'a TargetToken,
}

impl Target<'_> {
    /// Whether its softmax covers only the labels of a `choice` task or the tokens that a schema allows, and not the whole vocabulary.
    pub fn is_constrained(&self) -> bool {
        !self.scored_as.allowed.is_empty()
    }
}

/// What [`Policy::token_stats`] computes beside the log-probabilities. Start from the default, which asks for nothing.
#[derive(Debug, Clone, Copy)]
pub struct TokenStatsOptions {
    pub(crate) temperature: f32,
    pub(crate) entropy: bool,
    pub(crate) kl: Option<KlDirection>,
    pub(crate) kl_reference: KlReference,
}

/// The model from which a KL divergence is taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KlReference {
    BaseModel,
    Teacher,
}

impl TokenStatsOptions {
    /// Divides the logits by `temperature`, which must be above 0.
    pub fn with_temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Asks for the entropy.
    pub fn with_entropy(self) -> Self {
        Self { entropy: true, ..self }
    }

    /// Asks for the KL divergence from the base model, which costs a forward pass of that model.
    pub fn with_kl(self, direction: KlDirection) -> Self {
        Self { kl: Some(direction), kl_reference: KlReference::BaseModel, ..self }
    }

    /// Asks for the KL divergence from `method.teacher`, in place of that from the base model. There is none unless
    /// `method.kind` is `"distill"`.
    pub fn with_teacher_kl(self, direction: KlDirection) -> Self {
        Self { kl: Some(direction), kl_reference: KlReference::Teacher, ..self }
    }
}

impl Default for TokenStatsOptions {
    fn default() -> Self {
        Self { temperature: 1.0, entropy: false, kl: None, kl_reference: KlReference::BaseModel }
    }
}

/// A forward pass over one micro-batch. The targets of each call to `token_stats` or `reference_log_probs` are all
/// constrained, or none is.
pub trait PolicyForward<B: AutodiffBackend> {
    fn device(&self) -> B::Device;
    fn hidden_states(&self, targets: &[Target]) -> Tensor<B, 2>;
    fn token_stats(&self, targets: &[Target], options: TokenStatsOptions) -> TokenStats<B>;
    fn reference_log_probs(&self, targets: &[Target]) -> Tensor<B, 1>;
    fn value_heads(&self, targets: &[Target]) -> Option<ValueHeadOutput<B>>;
    fn classification_logits(&self, targets: &[Target], texts: &[&[u32]]) -> Tensor<B, 2>;
}

/// The model with its adapter, after its forward pass over one micro-batch.
///
/// Its tensors have one row for each of [`Self::targets`], of which there is at least one. They are differentiable, and
/// the trainer takes their gradients back to the adapter. The logits of the whole batch are never held in memory.
pub struct Policy<'a, B: AutodiffBackend> {
    forward: &'a dyn PolicyForward<B>,
    targets: Vec<Target<'a>>,
    num_sequences: usize,
}

impl<'a, B: AutodiffBackend> Policy<'a, B> {
    pub(crate) fn new(forward: &'a dyn PolicyForward<B>, targets: Vec<Target<'a>>, num_sequences: usize) -> Self {
        Self { forward, targets, num_sequences }
    }

    /// Returns the targets of all sequences of all items, in order.
    pub fn targets(&self) -> &[Target<'a>] {
        &self.targets
    }

    /// Returns the device of its tensors.
    pub fn device(&self) -> B::Device {
        self.forward.device()
    }

    /// Returns each target's log-probability, `[num_targets]`. Each call runs the LM head, so keep the result.
    pub fn log_probs(&self) -> Tensor<B, 1> {
        self.token_stats(TokenStatsOptions::default()).log_probs
    }

    /// Returns the log-probabilities together with what `options` asks for.
    pub fn token_stats(&self, options: TokenStatsOptions) -> TokenStats<B> {
        let Some(mixed) = MixedTargets::of(&self.targets) else {
            return self.forward.token_stats(&self.targets, options);
        };
        let constrained = self.forward.token_stats(&mixed.constrained, options);
        let unconstrained = self.forward.token_stats(&mixed.unconstrained, options);
        TokenStats {
            log_probs: mixed.merge(constrained.log_probs, unconstrained.log_probs),
            is_argmax: mixed.merge(constrained.is_argmax, unconstrained.is_argmax),
            kl: constrained.kl.zip(unconstrained.kl).map(|(first, second)| mixed.merge(first, second)),
            entropy: constrained.entropy.zip(unconstrained.entropy).map(|(first, second)| mixed.merge(first, second)),
        }
    }

    /// Returns each target's log-probability under the base model, `[num_targets]`, without a gradient. That model
    /// shares its weights with the policy, so this costs a forward pass and no memory.
    pub fn reference_log_probs(&self) -> Tensor<B, 1> {
        let Some(mixed) = MixedTargets::of(&self.targets) else {
            return self.forward.reference_log_probs(&self.targets);
        };
        let constrained = self.forward.reference_log_probs(&mixed.constrained);
        mixed.merge(constrained, self.forward.reference_log_probs(&mixed.unconstrained))
    }

    /// Returns the final hidden state that predicts each target, `[num_targets, hidden_size]`.
    pub fn hidden_states(&self) -> Tensor<B, 2> {
        self.forward.hidden_states(&self.targets)
    }

    /// Runs ILQL's value heads. Returns `None` unless `method.kind` is `"ilql"`.
    pub fn value_heads(&self) -> Option<ValueHeadOutput<B>> {
        self.forward.value_heads(&self.targets)
    }

    /// Runs the classification head on each sequence, whose tokens are `texts`, and returns `[num_sequences, num_labels]`.
    pub(crate) fn classification_logits(&self, texts: &[&[u32]]) -> Tensor<B, 2> {
        self.forward.classification_logits(&self.targets, texts)
    }

    /// Returns the same policy for only some of its targets, or `None` if there are no such targets.
    pub fn select(&self, keep: impl Fn(&Target) -> bool) -> Option<Self> {
        let targets: Vec<Target> = self.targets.iter().copied().filter(|target| keep(target)).collect();
        (!targets.is_empty()).then(|| Self::new(self.forward, targets, self.num_sequences))
    }

    /// Makes a constant `[num_targets]` tensor from a value for each target, such as its item's advantage.
    pub fn per_target(&self, value: impl Fn(&Target) -> f32) -> Tensor<B, 1> {
        let values = self.targets.iter().map(value).collect();
        from_host::<B>(values, 1, &self.device()).reshape([self.targets.len()])
    }

    /// Adds up `[num_targets]` values within each sequence, and returns `[num_sequences]`. A sequence without targets
    /// gets 0.
    pub fn sum_per_sequence(&self, values: Tensor<B, 1>) -> Tensor<B, 1> {
        let device = self.device();
        let sequences: Vec<u32> = self.targets.iter().map(|target| target.sequence as u32).collect();
        let zeros = Tensor::zeros([self.num_sequences], &device);
        zeros.select_assign(0, index_tensor(&sequences, &device), values, IndexingUpdateOp::Add)
    }
}

/// Targets of both kinds, which need different LM heads.
struct MixedTargets<'a> {
    constrained: Vec<Target<'a>>,
    unconstrained: Vec<Target<'a>>,
    /// For each target in the original order, its index in `constrained` followed by `unconstrained`.
    order: Vec<u32>,
}

impl<'a> MixedTargets<'a> {
    /// Returns `None` if the targets are all of one kind.
    fn of(targets: &[Target<'a>]) -> Option<Self> {
        let num_constrained = targets.iter().filter(|target| target.is_constrained()).count();
        if num_constrained == 0 || num_constrained == targets.len() {
            return None;
        }
        let mut mixed = Self { constrained: Vec::new(), unconstrained: Vec::new(), order: Vec::new() };
        for &target in targets {
            if target.is_constrained() {
                mixed.order.push(mixed.constrained.len() as u32);
                mixed.constrained.push(target);
            } else {
                mixed.order.push((num_constrained + mixed.unconstrained.len()) as u32);
                mixed.unconstrained.push(target);
            }
        }
        Some(mixed)
    }

    fn merge<B: AutodiffBackend>(&self, constrained: Tensor<B, 1>, unconstrained: Tensor<B, 1>) -> Tensor<B, 1> {
        let order = index_tensor(&self.order, &constrained.device());
        Tensor::cat(vec![constrained, unconstrained], 0).select(0, order)
    }
}
