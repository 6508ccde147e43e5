//! The value heads on a device.

use burn::backend::Autodiff;
use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use super::config::{HeadSpec, ValueHeadsConfig};
use crate::adapter::{GradRegistry, ParamSpec};
use crate::backend::lm_head::ChunkedLmHead;
use crate::backend::{
    Activation, HostMatrix, MaybeAutodiff, Param, TransformerOps, WeightDtype, from_host, ops, to_host,
};
use crate::distributed::ProcessGroup;
use crate::optim::NamedTensors;
use crate::util::error::Result;

#[derive(Clone)]
pub struct ValueHeads<B: TransformerOps> {
    pub config: ValueHeadsConfig,
    v_head: ValueHead<B>,
    /// Empty outside training.
    q_heads: Vec<ValueHead<B>>,
    target_q_heads: Vec<ValueHead<B>>,
}

#[derive(Clone)]
struct ValueHead<B: TransformerOps> {
    input: Linear<B>,
    output: Linear<B>,
}

#[derive(Clone)]
struct Linear<B: TransformerOps> {
    weight: Param<B, B::Weight>,
    bias: Param<B>,
}

/// What ILQL's value heads say of each target token, which is the action that was taken. Every tensor is
/// `[num_targets]`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ValueHeadOutput<B: Backend> {
    /// `V(s)`.
    pub v: Tensor<B, 1>,
    /// `Q(s, a)` of each Q head.
    pub q: Vec<Tensor<B, 1>>,
    /// For each Q head, the log-softmax of its values over all tokens, at the action.
    pub q_log_probs: Vec<Tensor<B, 1>>,
    /// The lowest `Q(s, a)` of the target networks. It has no gradient.
    pub target_q: Tensor<B, 1>,
}

impl<B: TransformerOps> ValueHeads<B> {
    /// Makes the heads from parameters on the device. They stay in f32, since a value's small changes are what is
    /// learned.
    pub(in crate::adapter) fn from_parameters(
        config: &ValueHeadsConfig,
        parameters: &NamedTensors<B>,
        grads: &mut GradRegistry<B>,
    ) -> Self {
        let v_head = ValueHead::from_parameters(&config.v_head(), parameters, grads);
        let mut q_heads = Vec::new();
        if grads.is_training() {
            q_heads.extend(config.online().map(|spec| ValueHead::from_parameters(&spec, parameters, grads)));
        }
        let frozen = |spec| ValueHead::from_parameters(&spec, parameters, &mut GradRegistry::Inference);
        Self { config: config.clone(), v_head, q_heads, target_q_heads: config.targets().map(frozen).collect() }
    }

    /// Loads V and the targets for inference, one tensor at a time, with their matrices sharded over `group`.
    pub(super) fn load(
        config: &ValueHeadsConfig,
        read: impl Fn(&ParamSpec) -> Result<HostMatrix>,
        dtype: WeightDtype,
        group: &ProcessGroup,
        device: &B::Device,
    ) -> Result<Self> {
        let load_linear = |weight: &ParamSpec, bias: &ParamSpec| -> Result<Linear<B>> {
            Ok(Linear {
                weight: Param::sharded(read(weight)?, dtype, group, device),
                bias: Param::frozen(from_host(read(bias)?.to_f32(), bias.num_elements(), device)),
            })
        };
        let load_head = |spec: HeadSpec| -> Result<ValueHead<B>> {
            let input = load_linear(&spec.input_weight, &spec.input_bias)?;
            Ok(ValueHead { input, output: load_linear(&spec.output_weight, &spec.output_bias)? })
        };
        Ok(Self {
            config: config.clone(),
            v_head: load_head(config.v_head())?,
            q_heads: Vec::new(),
            target_q_heads: config.targets().map(load_head).collect::<Result<_>>()?,
        })
    }

    /// Returns the lowest target's value of every token, as `[num_rows, vocab_size]`.
    pub fn target_q_all(&self, hidden: &Tensor<B, 2>) -> Tensor<B, 2> {
        let values =
            self.target_q_heads.iter().map(|head| head.output.forward::<B>(head.features::<B>(hidden.clone())));
        values.reduce(Tensor::min_pair).expect("there is at least one Q head")
    }

    /// Returns the lowest target's value of each row's action, on the host.
    pub fn target_q(&self, hidden: &Tensor<B, 2>, actions: &[u32]) -> Vec<f32> {
        to_host(self.target_q_on_device(hidden, actions))
    }

    fn target_q_on_device(&self, hidden: &Tensor<B, 2>, actions: &[u32]) -> Tensor<B, 1> {
        let values =
            self.target_q_heads.iter().map(|head| head.value_at::<B>(head.features::<B>(hidden.clone()), actions));
        values.reduce(Tensor::min_pair).expect("there is at least one Q head")
    }

    /// Runs all heads for training. The values of all tokens exist for `chunk_rows` rows at a time.
    pub fn forward(
        &self,
        hidden: Tensor<Autodiff<B>, 2>,
        actions: &[u32],
        chunk_rows: usize,
    ) -> ValueHeadOutput<Autodiff<B>> {
        let target_q = Tensor::from_inner(self.target_q_on_device(&hidden.clone().inner(), actions));
        let v = self.v_head.value_at(self.v_head.features(hidden.clone()), &vec![0; actions.len()]);
        let mut q = Vec::new();
        let mut q_log_probs = Vec::new();
        for head in &self.q_heads {
            let features = head.features(hidden.clone());
            q.push(head.value_at(features.clone(), actions));
            let mut softmax = ChunkedLmHead::new(head.output.weight.clone(), actions.to_vec(), chunk_rows);
            softmax.bias = Some(head.output.bias.clone());
            q_log_probs.push(softmax.token_stats(features).log_probs);
        }
        ValueHeadOutput { v, q, q_log_probs, target_q }
    }
}

impl<B: TransformerOps> Linear<B> {
    fn forward<T: MaybeAutodiff<B>>(&self, x: Tensor<T, 2>) -> Tensor<T, 2> {
        ops::add_bias::<B, T>(ops::linear::<B, T>(x, &self.weight), &self.bias)
    }
}

impl<B: TransformerOps> ValueHead<B> {
    fn from_parameters(spec: &HeadSpec, parameters: &NamedTensors<B>, grads: &mut GradRegistry<B>) -> Self {
        let mut linear = |weight: &ParamSpec, bias: &ParamSpec| {
            let packed = B::pack_master_weight(parameters.get(&weight.name), WeightDtype::F32);
            Linear {
                weight: Param::new(packed, grads.register(&weight.name, weight.shape_2d())),
                bias: grads.param(&bias.name, parameters.get(&bias.name)),
            }
        };
        Self {
            input: linear(&spec.input_weight, &spec.input_bias),
            output: linear(&spec.output_weight, &spec.output_bias),
        }
    }

    /// Returns the activations between the two layers, `[num_rows, width]`.
    fn features<T: MaybeAutodiff<B>>(&self, hidden: Tensor<T, 2>) -> Tensor<T, 2> {
        ops::activation::<B, T>(self.input.forward(hidden), Activation::Relu)
    }

    /// Returns one output for each row, `[num_rows]`.
    fn value_at<T: MaybeAutodiff<B>>(&self, features: Tensor<T, 2>, outputs: &[u32]) -> Tensor<T, 1> {
        ops::linear_at::<B, T>(features, &self.output.weight, &self.output.bias, outputs).reshape([outputs.len()])
    }
}
