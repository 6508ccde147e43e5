//! The value heads of ILQL (Snell et al., 2023), which read a model's final hidden states.
//!
//! Each is two linear layers around a ReLU. V has one output. A Q head has one for each token, and a target: a slow
//! copy of itself. Only the targets steer generation, so they and V are what is saved.

mod heads;
mod stored;

use std::collections::BTreeMap;

pub use heads::{Critic, Head};
use rand::RngExt;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
pub use stored::{SETTINGS, StoredCritic, TENSORS};

use super::Slot;
use crate::random::stream;

/// How the names of its tensors begin. They are those of trlX.
const PREFIX: &str = "ilql_heads.";

/// For a token, those that may follow it. Any may follow one that is not listed.
pub type Transitions = BTreeMap<u32, Vec<u32>>;

/// All about a critic but its numbers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CriticSpec {
    pub q_heads: usize,
    pub hidden: usize,
    /// Between a head's two layers.
    pub width: usize,
    pub vocabulary: usize,
    /// `None` for heads from another tool.
    pub returns: Option<Returns>,
    pub decoding: Decoding,
}

/// How the returns that were learned stand to the rows' ratings.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Returns {
    pub offset: f64,
    pub scale: f64,
}

impl Returns {
    pub fn of_rating(self, rating: f64) -> f64 {
        (rating - self.offset) / self.scale
    }

    pub fn as_rating(self, value: f64) -> f64 {
        self.offset + self.scale * value
    }
}

/// How a model with these heads is meant to generate.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Decoding {
    pub beta: f32,
    pub temperature: f32,
    pub top_k: Option<usize>,
    /// Whether prompts go without a chat template.
    pub raw: bool,
    /// Whether raw prompts follow a start token, as whole texts do in training.
    pub opens_with_start: bool,
    pub transitions: Transitions,
}

impl Default for Decoding {
    /// Those of trlX.
    fn default() -> Self {
        Self {
            beta: 1.0,
            temperature: 1.0,
            top_k: Some(20),
            raw: true,
            opens_with_start: false,
            transitions: Transitions::new(),
        }
    }
}

/// The parameters are V, then the Q heads, and last their targets, which no gradient moves.
impl CriticSpec {
    /// The first layer's weight and bias, and then the second's.
    fn head(&self, name: &str, outputs: usize) -> [Slot; 4] {
        let (hidden, width) = (self.hidden, self.width);
        [
            ("0.weight", vec![width, hidden]),
            ("0.bias", vec![width]),
            ("2.weight", vec![outputs, width]),
            ("2.bias", vec![outputs]),
        ]
        .map(|(part, shape)| Slot { name: format!("{PREFIX}{name}.{part}"), layer: None, shape })
    }

    fn v_head(&self) -> [Slot; 4] {
        self.head("v_head", 1)
    }

    fn group(&self, name: &'static str) -> impl Iterator<Item = [Slot; 4]> {
        (0..self.q_heads).map(move |index| self.head(&format!("{name}.{index}"), self.vocabulary))
    }

    fn online(&self) -> impl Iterator<Item = [Slot; 4]> {
        self.group("q_heads")
    }

    fn targets(&self) -> impl Iterator<Item = [Slot; 4]> {
        self.group("target_q_heads")
    }

    /// The tensors that are saved.
    pub fn saved(&self) -> Vec<Slot> {
        self.v_head().into_iter().chain(self.targets().flatten()).collect()
    }

    pub fn target_len(&self) -> usize {
        self.targets().flatten().map(|slot| slot.len()).sum()
    }

    pub fn len(&self) -> usize {
        self.v_head().iter().map(Slot::len).sum::<usize>() + 2 * self.target_len()
    }

    /// The second layers start at zero, so new heads do not steer, and a token that the rows lack has no chance value.
    pub fn initial(&self, seed: u64) -> Vec<f32> {
        let (mut parameters, bound) = (Vec::with_capacity(self.len()), (self.hidden as f32).sqrt().recip());
        for [weight, bias, second @ ..] in [self.v_head()].into_iter().chain(self.online()).chain(self.online()) {
            let mut stream = stream(seed, &weight.name, &[]);
            parameters.extend((0..weight.len() + bias.len()).map(|_| stream.random_range(-bound..bound)));
            parameters.resize(parameters.len() + second.iter().map(Slot::len).sum::<usize>(), 0.0);
        }
        parameters
    }

    /// Moves the targets, with which `parameters` end, by the share `alpha` of the way to their Q heads.
    pub fn synchronise(&self, parameters: &mut [f32], alpha: f32) {
        let (start, len) = (parameters.len() - 2 * self.target_len(), self.target_len());
        let (online, targets) = parameters[start..].split_at_mut(len);
        targets.par_chunks_mut(1 << 16).zip(online.par_chunks(1 << 16)).for_each(|(targets, online)| {
            targets
                .iter_mut()
                .zip(online)
                .for_each(|(target, online)| *target = alpha * online + (1.0 - alpha) * *target);
        });
    }
}
