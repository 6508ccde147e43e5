//! What all layers share during one forward pass.

use std::sync::{Arc, Mutex};

use burn::tensor::{DType, Tensor};

use super::config::ModelConfig;
use super::expert_parallel::ExpertParallel;
use super::linear::RowAdapters;
use super::recurrent_states::RecurrentPlan;
use super::router::{AuxLoss, RouterOutput};
use crate::backend::{CosSin, MaybeAutodiff, TransformerOps, index_tensor, ops};
use crate::distributed::ProcessGroup;

/// The inputs of a forward pass over one batch, in the forms that the layers read.
pub(super) struct ForwardContext<'a, B: TransformerOps> {
    pub config: &'a ModelConfig,
    /// The dtype of the activations within a block. The residual stream is f32.
    pub activation_dtype: DType,
    /// The token of each row.
    pub input_ids: Vec<u32>,
    /// The position of each row in its sequence.
    pub position_ids: Vec<u32>,
    /// Says which rows attend to which, and so stands in for the attention mask.
    pub attention_plan: Arc<B::AttentionPlan>,
    /// The plan of the layers with a sliding window, if they have pages of their own in a KV cache.
    pub sliding_attention_plan: Option<Arc<B::AttentionPlan>>,
    /// RoPE's rotations, if the model has RoPE.
    pub cos_sin: Option<CosSin<B>>,
    /// Those of the layers with a sliding window, if they are others.
    pub sliding_cos_sin: Option<CosSin<B>>,
    /// Set if the model has recurrent layers.
    pub recurrent_plan: Option<RecurrentPlan>,
    /// The adapters of all rows.
    pub adapters: RowAdapters<'a, B>,
    /// The rows whose final hidden states the caller wants.
    pub output_rows: Vec<u32>,
    /// The adapters of `output_rows` alone.
    pub output_adapters: RowAdapters<'a, B>,
    /// The ranks that divide the attention heads among them.
    pub tensor_parallel: &'a ProcessGroup,
    /// The way to the experts, if they are spread over several ranks.
    pub expert_parallel: Option<&'a Arc<ExpertParallel<B>>>,
    /// The load-balancing loss, if the batch asks for one.
    pub aux_loss: Option<Arc<AuxLoss>>,
    /// Collects the output of each sparse layer's router in turn, if the caller wants them.
    pub router_outputs: Option<Mutex<Vec<RouterOutput>>>,
}

impl<B: TransformerOps> ForwardContext<'_, B> {
    pub fn recurrent_plan(&self) -> &RecurrentPlan {
        self.recurrent_plan.as_ref().expect("a model with recurrent layers has a plan for them")
    }

    /// Maps `[rows, features]` to `[output_rows, features]`.
    pub fn select_output_rows<T: MaybeAutodiff<B>>(&self, x: Tensor<T, 2>) -> Tensor<T, 2> {
        let rows = index_tensor(&self.output_rows, &x.device());
        ops::to_f32::<B, T>(x).select(0, rows)
    }
}
