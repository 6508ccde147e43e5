//! Adapters as a forward pass sees them.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use burn::tensor::Tensor;

use super::classification_head::{ClassificationHead, TrainedHead};
use super::svf_delta::{InferenceWork, SvfDelta, max_merged_bytes};
use super::value_heads::ValueHeads;
use super::{Dropout, GradRegistry, TargetModule};
use crate::backend::ops::{self, LoraWeights};
use crate::backend::{
    BackwardFn, DeviceProfile, GenericLinearFn, MaybeAutodiff, Param, TransformerOps, WeightDtype, index_tensor,
};

/// One adapter, or several that each serve some rows of a batch. The default is the base model.
///
/// The model is immutable, and takes this as an argument. Each map is keyed by the name of a layer or a tensor.
#[derive(Clone)]
pub struct ActiveAdapters<B: TransformerOps> {
    pub(super) svf: HashMap<String, SvfDelta<B>>,
    /// The adapters' factors, concatenated along the rank. An adapter's row of `scaling` is its scale at its own
    /// ranks, and 0 elsewhere.
    pub(super) lora: HashMap<String, LoraWeights<B>>,
    pub(super) custom: HashMap<String, CustomLayer<B>>,
    /// The replacements of full fine-tuning.
    pub(super) matrices: HashMap<String, Param<B, B::Weight>>,
    pub(super) vectors: HashMap<String, Param<B>>,
    pub value_heads: Option<ValueHeads<B>>,
    /// The classification head in inference, and in training.
    pub classification_head: Option<Arc<ClassificationHead>>,
    pub trained_head: Option<TrainedHead<B>>,
    /// Whether it stands for the base model. A rank's shard of an adapter may be empty without doing so.
    pub is_base: bool,
    pub(super) grads: GradRegistry<B>,
    pub(super) first_trained_layer: usize,
    pub(super) dropout: Option<Dropout>,
}

#[derive(Clone)]
pub(super) struct CustomLayer<B: TransformerOps> {
    pub forward: Arc<dyn GenericLinearFn<B>>,
    /// Under their names within the layer.
    pub parameters: Vec<(String, Param<B>)>,
}

/// For each row of a batch, the index of its adapter and the key of its dropout mask.
pub struct RowAdapterIds {
    pub adapter_ids: Vec<u32>,
    pub dropout_keys: Arc<[u64]>,
}

impl RowAdapterIds {
    pub fn select(&self, rows: &[u32]) -> Self {
        Self {
            adapter_ids: rows.iter().map(|&row| self.adapter_ids[row as usize]).collect(),
            dropout_keys: rows.iter().map(|&row| self.dropout_keys[row as usize]).collect(),
        }
    }

    /// Gives each row of the batch its adapter's row of `per_adapter`. A single row is left to broadcast.
    fn gather<B: TransformerOps>(&self, per_adapter: &Tensor<B, 2>) -> Tensor<B, 2> {
        match per_adapter.dims() {
            [1, _] => per_adapter.clone(),
            _ => per_adapter.clone().select(0, index_tensor(&self.adapter_ids, &per_adapter.device())),
        }
    }
}

impl<B: TransformerOps> Default for ActiveAdapters<B> {
    fn default() -> Self {
        Self {
            svf: HashMap::new(),
            lora: HashMap::new(),
            custom: HashMap::new(),
            matrices: HashMap::new(),
            vectors: HashMap::new(),
            value_heads: None,
            classification_head: None,
            trained_head: None,
            is_base: true,
            grads: GradRegistry::Inference,
            first_trained_layer: 0,
            dropout: None,
        }
    }
}

impl<B: TransformerOps> ActiveAdapters<B> {
    /// Returns one that changes nothing yet, and is about to have an adapter installed.
    pub fn empty() -> Self {
        Self { is_base: false, ..Self::default() }
    }

    /// Returns the lowest layer that has a trained parameter. No backward pass needs to go below it.
    pub fn first_trained_layer(&self) -> usize {
        self.first_trained_layer
    }

    /// Returns the replacement for the model's matrix of this name, or else the `base` matrix.
    pub fn matrix<'a>(&'a self, name: &str, base: &'a Param<B, B::Weight>) -> &'a Param<B, B::Weight> {
        self.matrices.get(name).unwrap_or(base)
    }

    /// Returns the replacement for the model's vector of this name, or else the `base` vector.
    pub fn vector(&self, name: &str, base: &Tensor<B, 2>) -> Param<B> {
        self.vectors.get(name).cloned().unwrap_or_else(|| Param::frozen(base.clone()))
    }

    /// Returns whether any adapter changes or replaces the weight of `module`.
    pub fn changes(&self, module: &TargetModule) -> bool {
        let name = &module.name;
        let is_adapted = self.svf.contains_key(name) || self.lora.contains_key(name) || self.custom.contains_key(name);
        is_adapted || self.matrices.contains_key(&module.weight_name())
    }

    /// Returns the same adapters for `work` without gradients. On a GPU with memory to spare, a single SVF adapter is
    /// merged into copies of the weights if that saves more time than it takes.
    ///
    /// A processor never merges, since its results would then depend on how much work is asked for at once.
    pub fn for_inference(&self, work: InferenceWork, dtype: WeightDtype, profile: DeviceProfile) -> Cow<'_, Self> {
        let gains = |svf: &&SvfDelta<B>| svf.is_worth_merging(work, dtype, profile);
        let merged_bytes: f64 = self.svf.values().filter(gains).map(|svf| svf.merged_bytes(dtype)).sum();
        if merged_bytes == 0.0 || merged_bytes > max_merged_bytes(profile) {
            return Cow::Borrowed(self);
        }
        let mut merging = self.clone();
        for svf in merging.svf.values_mut() {
            if svf.is_worth_merging(work, dtype, profile) {
                svf.merge_when_used(dtype);
            }
        }
        Cow::Owned(merging)
    }

    /// Runs the custom adapter of `module` around the `base` layer, or that layer alone if there is none.
    pub fn custom_linear<T: MaybeAutodiff<B>>(
        &self,
        module: &TargetModule,
        x: Tensor<T, 2>,
        base: impl Fn(Tensor<T, 2>) -> Tensor<T, 2>,
    ) -> Tensor<T, 2> {
        let Some(layer) = self.custom.get(&module.name) else { return base(x) };
        let parameters = layer.parameters.iter().map(|(name, param)| (name.clone(), T::parameter(param))).collect();
        T::instantiate(&*layer.forward).call(ops::to_f32::<B, T>(x), parameters, &base)
    }

    /// Computes `x W'ᵀ`, where `W'` is the `weight` of `module` as each row's SVF or LoRA adapter changes it.
    pub fn linear_with_backward(
        &self,
        module: &TargetModule,
        weight: &Param<B, B::Weight>,
        x: Tensor<B, 2>,
        rows: &RowAdapterIds,
    ) -> WithBackward<B> {
        let linear = |x| self.lora_or_base(module, weight, x, rows);
        let Some(svf) = self.svf.get(&module.name) else { return linear(x) };
        if let Some(merged) = svf.merged_weight(module, weight) {
            return self.lora_or_base(module, merged, x, rows);
        }
        let SvfDelta { singular_vectors, delta, .. } = svf;
        let delta = Param { value: rows.gather(&delta.value), ..delta.clone() };
        let svf = |x| boxed(ops::svf_with_backward(x, singular_vectors, delta));
        if module.is_tall() { compose(svf(x), linear) } else { compose(linear(x), svf) }
    }

    fn lora_or_base(
        &self,
        module: &TargetModule,
        weight: &Param<B, B::Weight>,
        x: Tensor<B, 2>,
        rows: &RowAdapterIds,
    ) -> WithBackward<B> {
        let Some(lora) = self.lora.get(&module.name) else { return boxed(ops::linear_with_backward(x, weight)) };
        let mut lora = LoraWeights { scaling: rows.gather(&lora.scaling), ..lora.clone() };
        if let Some(dropout) = self.dropout {
            let module = module.clone();
            let keys = Arc::clone(&rows.dropout_keys);
            lora.dropout_mask = Some(Arc::new(move || dropout.mask(&module, &keys)));
        }
        boxed(ops::lora_with_backward(x, weight, lora))
    }

    /// Whether it can share a batch with others, through [`Self::stack`].
    #[cfg_attr(not(feature = "serve"), allow(dead_code))]
    pub fn is_batchable(&self) -> bool {
        let has_head = self.value_heads.is_some() || self.classification_head.is_some();
        self.matrices.is_empty() && self.vectors.is_empty() && self.custom.is_empty() && !has_head
    }

    /// Joins single SVF and LoRA adapters on any layers, so that a row's adapter id picks one of them. A layer that an
    /// adapter leaves alone gets exact zeros added.
    #[cfg_attr(not(feature = "serve"), allow(dead_code))]
    pub fn stack(adapters: &[Self]) -> Self {
        let mut stacked = Self::empty();
        for adapter in adapters {
            for (name, first) in &adapter.svf {
                stacked.svf.entry(name.clone()).or_insert_with(|| stack_svf(adapters, name, first));
            }
            for name in adapter.lora.keys() {
                stacked.lora.entry(name.clone()).or_insert_with(|| stack_lora(adapters, name));
            }
        }
        stacked
    }
}

fn stack_svf<B: TransformerOps>(adapters: &[ActiveAdapters<B>], name: &str, first: &SvfDelta<B>) -> SvfDelta<B> {
    let mut rows = Vec::new();
    for adapter in adapters {
        rows.push(match adapter.svf.get(name) {
            Some(svf) => svf.delta.value.clone(),
            None => first.delta.value.zeros_like(),
        });
    }
    SvfDelta { delta: Param::frozen(Tensor::cat(rows, 0)), merged: None, ..first.clone() }
}

fn stack_lora<B: TransformerOps>(adapters: &[ActiveAdapters<B>], name: &str) -> LoraWeights<B> {
    let mut a_transposed = Vec::new();
    let mut b_transposed = Vec::new();
    let mut scaling = Vec::new();
    for (adapter_id, adapter) in adapters.iter().enumerate() {
        let Some(lora) = adapter.lora.get(name) else { continue };
        a_transposed.push(lora.a_transposed.value.clone());
        b_transposed.push(lora.b_transposed.value.clone());
        let rows = (0..adapters.len()).map(|row| lora.scaling.clone() * f32::from(row == adapter_id));
        scaling.push(Tensor::cat(rows.collect(), 0)); // [num_adapters, rank]
    }
    LoraWeights {
        a_transposed: Param::frozen(Tensor::cat(a_transposed, 1)),
        b_transposed: Param::frozen(Tensor::cat(b_transposed, 0)),
        scaling: Tensor::cat(scaling, 1),
        dropout_mask: None,
    }
}

/// An output and its backward rule, as JAX's `vjp` returns them.
pub type WithBackward<B> = (Tensor<B, 2>, Box<dyn BackwardFn<B, 1>>);

fn boxed<B: TransformerOps>((output, backward): (Tensor<B, 2>, impl BackwardFn<B, 1>)) -> WithBackward<B> {
    (output, Box::new(backward))
}

/// Applies `second` to the output of `first`, and chains their backward rules.
fn compose<B: TransformerOps>(
    first: WithBackward<B>,
    second: impl FnOnce(Tensor<B, 2>) -> WithBackward<B>,
) -> WithBackward<B> {
    let (intermediate, first_backward) = first;
    let (output, second_backward) = second(intermediate);
    let backward = move |grad| {
        let [grad_intermediate] = second_backward(grad);
        first_backward(grad_intermediate)
    };
    boxed((output, backward))
}
