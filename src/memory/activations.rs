//! The memory that the activations of one pass over a decoder take.

use burn::tensor::DType;

use crate::adapter::TargetModule;
use crate::backend::{Activation, GpuProfile};
use crate::model::weight_names::MlpNames;
use crate::model::{MAX_LOGIT_COPIES, ModelConfig};

const F32_BYTES: f64 = 4.0;

/// What a forward and a backward pass must keep.
pub struct TrainingPass<'a> {
    /// The matrices that are trained.
    pub modules: &'a [TargetModule],
    /// Whether each trained matrix's input is saved, which the gradients of LoRA and of dense tuning need. SVF saves
    /// that input's coordinates in the singular vectors instead.
    pub saves_inputs: bool,
    /// Whether only each layer's input is saved, and one layer at a time is recomputed.
    pub gradient_checkpointing: bool,
    /// Whether the loss may need the KL divergence or the entropy, and not only the targets' log-probabilities.
    pub needs_distributions: bool,
}

/// A pass over `num_tokens` on one kind of device.
pub struct ActivationSizes<'a> {
    pub model: &'a ModelConfig,
    /// The dtype of the activations within a block.
    pub dtype: DType,
    pub gpu: Option<GpuProfile>,
    pub num_tokens: f64,
    /// The tokens whose logits exist at one time.
    pub chunk_tokens: f64,
}

/// The widths of one token's activations.
struct Widths {
    hidden: f64,
    /// All query heads together.
    queries: f64,
    /// Queries, keys and values together.
    qkv: f64,
    intermediate: f64,
}

impl ActivationSizes<'_> {
    fn widths(&self) -> Widths {
        let heads = self.model.heads;
        Widths {
            hidden: self.model.hidden_size as f64,
            queries: (heads.num_heads * heads.head_dim) as f64,
            qkv: self.model.max_projection_size() as f64,
            intermediate: self.model.active_intermediate_size() as f64,
        }
    }

    /// Returns the bytes of one value within a block. The families that are not like Llama work mostly in f32.
    fn value_bytes(&self) -> f64 {
        let model = self.model;
        let is_like_llama = model.moe.is_none()
            && model.mla.is_none()
            && model.conv_kernel_size().is_none()
            && model.weight_names.norms.before_mlp.is_some()
            && model.activation == Activation::Silu
            && matches!(model.weight_names.mlp, MlpNames::Gated(_));
        if is_like_llama { self.dtype.size() as f64 } else { F32_BYTES }
    }

    /// Returns the temporary activations of one decoder layer's forward pass.
    pub fn layer_forward_bytes(&self) -> f64 {
        let Widths { hidden, queries, qkv, intermediate } = self.widths();
        let by_attention = if self.model.conv_kernel_size().is_some() { 4.0 * qkv } else { 6.0 * queries };
        self.num_tokens * (4.0 * hidden * F32_BYTES + (by_attention + 4.0 * intermediate) * self.value_bytes())
    }

    pub fn scoring_bytes(&self) -> f64 {
        self.layer_forward_bytes() + self.lm_head_bytes(false)
    }

    /// Returns the peak of a forward and a backward pass.
    pub fn training_bytes(&self, pass: TrainingPass) -> f64 {
        let Widths { hidden, queries, intermediate, .. } = self.widths();
        // The layers before the first trained one save nothing.
        let first_trained_layer = pass.modules.iter().map(|module| module.layer).min().unwrap_or(0);
        let num_layers = (self.model.num_layers() - first_trained_layer) as f64;
        let layer_bytes = self.num_tokens * self.saved_bytes_per_token(&pass, num_layers);
        let hidden_state_bytes = self.num_tokens * hidden * F32_BYTES;
        let (saved_bytes, recomputed_bytes) = if pass.gradient_checkpointing {
            (num_layers * hidden_state_bytes, layer_bytes)
        } else {
            (num_layers * layer_bytes, 0.0)
        };
        let lm_head_bytes = self.lm_head_bytes(pass.needs_distributions);

        if self.gpu.is_none() {
            // The host's allocator keeps what is freed, and need not find a use for it in the next phase. The layer that
            // is being differentiated has both activations and their gradients.
            return saved_bytes + recomputed_bytes + 2.0 * self.layer_forward_bytes() + lm_head_bytes;
        }
        // The loss is done before any layer is differentiated, and a layer's MLP is done before its attention.
        let loss_bytes = lm_head_bytes + 3.0 * hidden_state_bytes;
        let block_gradient_bytes = self.num_tokens * F32_BYTES * f64::max(3.0 * intermediate, 4.0 * queries);
        let backward_bytes = recomputed_bytes + block_gradient_bytes + 4.0 * hidden_state_bytes;
        saved_bytes + loss_bytes.max(backward_bytes)
    }

    /// Returns what one layer saves of one token for the backward pass, if `num_layers` are trained.
    fn saved_bytes_per_token(&self, pass: &TrainingPass, num_layers: f64) -> f64 {
        let Widths { hidden, queries, qkv, intermediate } = self.widths();
        let model = self.model;
        let copies_of_qkv = if model.conv_kernel_size().is_some() {
            3.0
        } else if model.qk_norm.is_some() {
            2.0
        } else {
            1.0
        };
        let by_attention = copies_of_qkv * qkv;
        // Any other gated MLP than SwiGLU also saves the activated gate.
        let is_geglu = model.activation != Activation::Silu && matches!(model.weight_names.mlp, MlpNames::Gated(_));
        let by_mlp = if is_geglu { 3.0 * intermediate } else { 2.0 * intermediate };
        let by_adapter = if pass.saves_inputs {
            2.0 * hidden + queries + intermediate
        } else {
            let num_coordinates: f64 = pass.modules.iter().map(|module| module.num_singular_values() as f64).sum();
            (num_coordinates / num_layers).min(3.0 * (hidden + intermediate))
        };
        // Each norm saves its input.
        let num_norms = model.weight_names.norms.all().count() as f64;
        num_norms * hidden * F32_BYTES + (by_attention + by_mlp + by_adapter) * self.value_bytes()
    }

    /// Returns the `[chunk_tokens, vocab_size]` tensors that the LM head holds at once.
    fn lm_head_bytes(&self, needs_distributions: bool) -> f64 {
        // A GPU's kernel takes the logits straight to their gradient.
        let copies = if self.gpu.is_some() && !needs_distributions { 2.0 } else { MAX_LOGIT_COPIES };
        copies * self.chunk_tokens * self.model.logit_bytes_per_token()
    }
}
