//! The sizes and settings of ILQL's value heads, and the names and order of their parameters.

use std::collections::BTreeMap;

use burn::tensor::backend::Backend;
use rand::RngExt;
use serde::{Deserialize, Serialize};

use crate::adapter::ParamSpec;
use crate::optim::{NamedTensors, ParameterInfo, UpdateRule};
use crate::util::random::stream;

/// How the names of the heads' tensors begin. The names are those of trlX.
pub const PREFIX: &str = "ilql_heads.";

/// For a token, the tokens that may follow it. Any token may follow one that is not listed.
pub type TransitionMask = BTreeMap<u32, Vec<u32>>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ValueHeadsConfig {
    /// The number of Q heads.
    pub q_heads: usize,
    /// The model's hidden size.
    pub hidden: usize,
    /// The width between a head's two layers.
    pub width: usize,
    /// The model's vocabulary size.
    pub vocabulary: usize,
    /// `None` for heads from another tool.
    pub returns: Option<ReturnScaling>,
    pub decoding: IlqlDecoding,
}

/// The affine map between the rows' ratings and the returns that were learned.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct ReturnScaling {
    pub offset: f64,
    pub scale: f64,
}

impl ReturnScaling {
    pub fn to_return(self, rating: f64) -> f64 {
        (rating - self.offset) / self.scale
    }

    pub fn to_rating(self, value: f64) -> f64 {
        self.offset + self.scale * value
    }
}

/// How a model with these heads is meant to generate.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct IlqlDecoding {
    /// The weight of the advantage `Q - V` in the logits.
    pub beta: f32,
    pub temperature: f32,
    pub top_k: Option<usize>,
    /// Whether prompts go without a chat template.
    pub raw: bool,
    /// Whether raw prompts follow a BOS token, as whole texts do in training.
    pub opens_with_start: bool,
    pub transitions: TransitionMask,
}

impl Default for IlqlDecoding {
    /// Returns the defaults of trlX.
    fn default() -> Self {
        Self {
            beta: 1.0,
            temperature: 1.0,
            top_k: Some(20),
            raw: true,
            opens_with_start: false,
            transitions: TransitionMask::new(),
        }
    }
}

/// The tensors of one head. It iterates over them in the order of the flat parameters.
pub struct HeadSpec {
    pub input_weight: ParamSpec,
    pub input_bias: ParamSpec,
    pub output_weight: ParamSpec,
    pub output_bias: ParamSpec,
}

impl IntoIterator for HeadSpec {
    type Item = ParamSpec;
    type IntoIter = std::array::IntoIter<ParamSpec, 4>;

    fn into_iter(self) -> Self::IntoIter {
        [self.input_weight, self.input_bias, self.output_weight, self.output_bias].into_iter()
    }
}

/// The flat parameters are V, then the Q heads, and last their targets, which no gradient moves.
impl ValueHeadsConfig {
    fn head(&self, name: &str, out_features: usize) -> HeadSpec {
        let spec =
            |part: &str, shape: Vec<usize>| ParamSpec { name: format!("{PREFIX}{name}.{part}"), layer: None, shape };
        HeadSpec {
            input_weight: spec("0.weight", vec![self.width, self.hidden]),
            input_bias: spec("0.bias", vec![self.width]),
            output_weight: spec("2.weight", vec![out_features, self.width]),
            output_bias: spec("2.bias", vec![out_features]),
        }
    }

    pub(super) fn v_head(&self) -> HeadSpec {
        self.head("v_head", 1)
    }

    pub(super) fn online(&self) -> impl Iterator<Item = HeadSpec> {
        (0..self.q_heads).map(|index| self.head(&format!("q_heads.{index}"), self.vocabulary))
    }

    pub(super) fn targets(&self) -> impl Iterator<Item = HeadSpec> {
        (0..self.q_heads).map(|index| self.head(&format!("target_q_heads.{index}"), self.vocabulary))
    }

    /// Lists the tensors that an adapter keeps: those of V and of the targets.
    pub fn saved_tensors(&self) -> Vec<ParamSpec> {
        self.v_head().into_iter().chain(self.targets().flatten()).collect()
    }

    /// Lists the tensors that have a gradient: those of V and of the Q heads.
    pub fn trained_tensors(&self) -> Vec<ParamSpec> {
        self.v_head().into_iter().chain(self.online().flatten()).collect()
    }

    /// Lists all parameters. The trained ones get `update`.
    pub fn parameter_infos(&self, update: UpdateRule) -> Vec<ParameterInfo> {
        let info = |spec: ParamSpec, update| ParameterInfo::new(&spec.name, spec.shape_2d(), update);
        let trained = self.trained_tensors().into_iter().map(|spec| info(spec, update));
        let targets = self.targets().flatten().map(|spec| info(spec, UpdateRule::Frozen));
        trained.chain(targets).collect()
    }

    pub fn num_target_parameters(&self) -> usize {
        self.targets().flatten().map(|spec| spec.num_elements()).sum()
    }

    pub fn num_parameters(&self) -> usize {
        self.trained_tensors().iter().map(ParamSpec::num_elements).sum::<usize>() + self.num_target_parameters()
    }

    /// Returns the initial flat parameters, in which the targets equal their Q heads. The output layers start at zero,
    /// so new heads do not steer, and a token that the rows lack has no chance value.
    pub fn initial_values(&self, seed: u64) -> Vec<f32> {
        let bound = (self.hidden as f32).sqrt().recip();
        let mut values = Vec::with_capacity(self.num_parameters());
        for head in [self.v_head()].into_iter().chain(self.online()).chain(self.online()) {
            let mut rng = stream(seed, &head.input_weight.name, &[]);
            let num_random = head.input_weight.num_elements() + head.input_bias.num_elements();
            values.extend((0..num_random).map(|_| rng.random_range(-bound..bound)));
            let num_zeros = head.output_weight.num_elements() + head.output_bias.num_elements();
            values.resize(values.len() + num_zeros, 0.0);
        }
        values
    }

    /// Applies the Polyak update, which moves each target network by the fraction `alpha` towards its Q head.
    pub fn update_targets<B: Backend>(&self, parameters: &mut NamedTensors<B>, alpha: f32) {
        for (online, target) in self.online().flatten().zip(self.targets().flatten()) {
            let updated = parameters.get(&online.name) * alpha + parameters.get(&target.name) * (1.0 - alpha);
            parameters.insert(&target.name, updated);
        }
    }
}
