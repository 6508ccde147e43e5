//! The tensors of a checkpoint: how they map onto a config's parameters, random ones, and their fingerprint.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use rand_distr::{Distribution, StandardNormal};

use super::config::{ModelConfig, MoeConfig};
use super::weight_names::{GATED_DELTA_NET, GatedMlpNames};
use crate::adapter::{Adapter, BaseWeights, ParamSpec};
use crate::backend::HostData;
use crate::checkpoint::{LazyTensor, TensorDigest, Weights, text_tower_name};
use crate::util::error::Result;
use crate::util::random::stream;

/// Older checkpoints carry causal masks and rotary frequencies, which follow from the config. Their names end so.
const IGNORED_BUFFERS: [&str; 4] = ["rotary_emb.inv_freq", ".attn.bias", ".attention.bias", ".masked_bias"];

/// A tensor as a checkpoint of the model's family holds it.
pub struct CheckpointTensor {
    pub name: String,
    pub shape: Vec<usize>,
    /// The parameters that it is made of, end to end. Only a tensor of stacked experts has more than one.
    pub params: Vec<ParamSpec>,
    /// Whether it is a matrix that is stored as `[in_features, out_features]`.
    pub is_transposed: bool,
}

impl ModelConfig {
    /// Returns [`Self::param_specs`] as a checkpoint holds them.
    pub fn checkpoint_tensors(&self) -> Vec<CheckpointTensor> {
        let mut params = self.param_specs();
        let stacked = match &self.moe {
            Some(moe) => self.extract_stacked_experts(moe, &mut params),
            None => Vec::new(),
        };

        let mut tensors = Vec::new();
        for param in params {
            let is_transposed = self.weight_names.is_transposed && param.layer.is_some() && param.shape.len() == 2;
            let mut shape = param.shape.clone();
            if is_transposed {
                shape.reverse();
            }
            tensors.push(CheckpointTensor { name: param.name.clone(), shape, params: vec![param], is_transposed });
        }
        tensors.extend(stacked);
        tensors
    }

    /// If the family stacks its routed experts, moves their weights out of `params` and into two tensors for each
    /// layer.
    fn extract_stacked_experts(&self, moe: &MoeConfig, params: &mut Vec<ParamSpec>) -> Vec<CheckpointTensor> {
        let Some(stacked) = &moe.names.stacked else {
            return Vec::new();
        };
        let num_experts = moe.router.num_experts;
        let names = moe.names.projections;

        let mut tensors = Vec::new();
        for &layer in &moe.layers {
            let experts = self.weight_names.in_layer(layer, moe.names.experts);
            let mut stack = |name: &str, projections: &[&str], shape: Vec<usize>| {
                let is_stacked = |param: &mut ParamSpec| {
                    param.name.starts_with(&experts) && projections.iter().any(|name| param.name.contains(name))
                };
                tensors.push(CheckpointTensor {
                    name: self.weight_names.in_layer(layer, name) + ".weight",
                    shape,
                    params: params.extract_if(.., is_stacked).collect(),
                    is_transposed: false,
                });
            };
            let gate_up_shape = vec![num_experts, 2 * moe.intermediate_size, self.hidden_size];
            stack(stacked.gate_up_proj, &[names.gate_proj, names.up_proj], gate_up_shape);
            stack(stacked.down_proj, &[names.down_proj], vec![num_experts, self.hidden_size, moe.intermediate_size]);
        }
        tensors
    }

    /// Gives `weights` the names and the orientation of [`Self::param_specs`], and refuses missing, misshapen and
    /// unexpected tensors.
    ///
    /// This may clear `tie_word_embeddings`. No values are read but those that it takes to decide that.
    pub fn validate_state_dict(&mut self, weights: &mut Weights) -> Result<()> {
        self.normalise_names(weights);
        self.resolve_tied_embeddings(weights)?;
        if let Some(moe) = &self.moe {
            self.split_fused_experts(moe, weights)?;
        }

        for CheckpointTensor { name, shape, params, is_transposed } in self.checkpoint_tensors() {
            let is_stacked = params.iter().any(|param| param.name != name);
            if is_stacked && params.iter().all(|param| weights.contains(&param.name)) {
                continue;
            }
            weights.check(&name, &shape)?;
            if is_transposed {
                weights.transpose(&name);
            } else if is_stacked {
                weights.split_tensor(&name, params.into_iter().map(|param| (param.name, param.shape)));
            }
        }

        let mut expected = BTreeSet::new();
        for param in self.param_specs() {
            weights.check(&param.name, &param.shape)?;
            expected.insert(param.name);
        }
        if let Some(name) = weights.names().find(|name| !expected.contains(*name)) {
            let help = "check that config.json and the weights come from the same model";
            return Err(weights.tensor_error(name, "config.json describes no such tensor", help));
        }
        Ok(())
    }

    /// Splits the two tensors in which `transformers` 5 holds all experts of a layer, if the checkpoint has them. It
    /// does if it was saved with `save_original_format=False`.
    fn split_fused_experts(&self, moe: &MoeConfig, weights: &mut Weights) -> Result<()> {
        let num_experts = moe.router.num_experts;
        let GatedMlpNames { gate_proj, up_proj, down_proj } = moe.names.projections;
        for &layer in &moe.layers {
            let in_layer = |name: &str| self.weight_names.in_layer(layer, name);
            let mut modules = ["mlp.experts", moe.names.experts].map(in_layer).into_iter();
            let Some(experts) = modules.find(|experts| weights.contains(&format!("{experts}.gate_up_proj"))) else {
                continue;
            };
            let mut split = |tensor: &str, projections: &[&str], [rows, columns]: [usize; 2]| -> Result<()> {
                let fused_name = format!("{experts}.{tensor}");
                weights.check(&fused_name, &[num_experts, projections.len() * rows, columns])?;
                let mut parts = Vec::new();
                for id in 0..num_experts {
                    let expert = in_layer(&moe.names.expert(id));
                    parts.extend(
                        projections.iter().map(|name| (format!("{expert}.{name}.weight"), vec![rows, columns])),
                    );
                }
                weights.split_tensor(&fused_name, parts.into_iter());
                Ok(())
            };
            split("gate_up_proj", &[gate_proj, up_proj], [moe.intermediate_size, self.hidden_size])?;
            split("down_proj", &[down_proj], [self.hidden_size, moe.intermediate_size])?;
            for router in ["mlp.gate.weight", "block_sparse_moe.router.weight"] {
                weights.rename(&in_layer(router), &format!("{}.weight", in_layer(moe.names.router)));
            }
        }
        Ok(())
    }

    /// Drops ignored buffers and all but the text tower, and adds the prefix that a checkpoint lacks if it was saved
    /// without its LM head.
    fn normalise_names(&self, weights: &mut Weights) {
        let names = self.weight_names;
        let lm_head = names.lm_head_weight();
        weights.rename_all(text_tower_name);
        let lacks_prefix = weights.contains(&format!("{}.weight", names.embed_tokens));
        weights.rename_all(|name| {
            if IGNORED_BUFFERS.iter().any(|suffix| name.ends_with(suffix)) {
                None
            } else if name == lm_head || name == "lm_head.weight" {
                Some(lm_head.clone())
            } else if lacks_prefix {
                Some(names.with_prefix(name))
            } else {
                Some(name.to_owned())
            }
        });
    }

    /// Leaves a tied embedding under the embedding's name alone. It may have been saved under that name, the LM
    /// head's, or both. Two tensors that differ are not tied, whatever the config says.
    fn resolve_tied_embeddings(&mut self, weights: &mut Weights) -> Result<()> {
        let embed_tokens = self.weight_names.embed_tokens_weight();
        let lm_head = self.weight_names.lm_head_weight();
        if !self.tie_word_embeddings || !weights.contains(&lm_head) {
            return Ok(());
        }
        let shape = [self.vocab_size, self.hidden_size];
        let digest = |name| weights.read(name, &shape).map(|matrix| TensorDigest::from_matrix(&matrix));
        if weights.contains(&embed_tokens) && digest(&embed_tokens)? != digest(&lm_head)? {
            self.tie_word_embeddings = false;
        } else {
            weights.rename(&lm_head, &embed_tokens);
        }
        Ok(())
    }

    /// Returns weights to train from scratch, from the distributions that `transformers` uses. Each tensor is drawn
    /// when it is read. `source` is for error messages.
    pub fn random_weights(&self, source: &Path, seed: u64) -> Weights {
        let lazy_tensor = |param: ParamSpec| {
            let mut std = self.initializer_range;
            if param.name.ends_with("c_proj.weight") {
                // GPT-2 keeps its residual stream from growing with the depth.
                std /= (2.0 * self.num_layers() as f32).sqrt();
            }
            let is_zero_centered =
                self.weight_names.has_zero_centered_norms && !param.name.contains(GATED_DELTA_NET.norm);
            let norm_weight = if is_zero_centered { 0.0 } else { 1.0 };
            let name = param.name.clone();
            let shape = param.shape.clone();
            (
                name,
                LazyTensor::from_fn(source, shape, move || {
                    Ok(HostData::F32(initial_values(&param, std, norm_weight, seed)))
                }),
            )
        };
        Weights::new(source, self.param_specs().into_iter().map(lazy_tensor).collect())
    }

    /// Refuses a LoRA whose copies of the embedding or the LM head are not this model's. PEFT saves them after
    /// `resize_token_embeddings`, so they may have more or fewer rows.
    pub fn check_embedding_copies(&self, adapter: &Adapter, base_weights: &BaseWeights) -> Result<()> {
        const HELP: &str = "merge it with PEFT's `merge_and_unload`, and give the result as the model";
        let embed_tokens = self.weight_names.embed_tokens_weight();
        let lm_head = self.weight_names.lm_head_weight();
        for (name, copy) in &adapter.embedding_copies {
            if *name != embed_tokens && *name != lm_head {
                return Err(adapter.tensor_error(name, "it is no LoRA factor of a block's matrix", HELP));
            }
            let base = base_weights.read(if self.tie_word_embeddings { &embed_tokens } else { name })?;
            // PEFT may have loaded the model in 16 bits.
            let is_close = |(copy, base): (f32, f32)| (copy - base).abs() <= base.abs() / 256.0 + 1e-7;
            if copy.columns != base.columns || !copy.to_f32().into_iter().zip(base.to_f32()).all(is_close) {
                return Err(adapter.tensor_error(name, "it is not the model's own, so it was trained too", HELP));
            }
        }
        Ok(())
    }

    /// Returns a hash of all of a model's weights. An LM head that repeats the embedding adds nothing to it.
    pub fn fingerprint(&self, digests: &HashMap<String, TensorDigest>) -> String {
        let embed_tokens_digest = digests.get(&self.weight_names.embed_tokens_weight());
        let lm_head = self.weight_names.lm_head_weight();
        let sorted: BTreeMap<_, _> = digests.iter().collect();

        let mut hasher = blake3::Hasher::new();
        for (name, digest) in sorted {
            let repeats_embedding = *name == lm_head && embed_tokens_digest == Some(digest);
            if !repeats_embedding {
                hasher.update(name.as_bytes()).update(digest.0.as_bytes());
            }
        }
        hasher.finalize().to_hex()[..16].to_owned()
    }
}

/// Returns `norm_weight` for the weight of a norm, zeros for another vector, and else normal noise with deviation `std`.
fn initial_values(param: &ParamSpec, std: f32, norm_weight: f32, seed: u64) -> Vec<f32> {
    match param.shape[..] {
        [len] if param.name.ends_with(".weight") => vec![norm_weight; len],
        [len] => vec![0.0; len],
        _ => {
            let rng = stream(seed, &format!("initial {}", param.name), &[]);
            StandardNormal.sample_iter(rng).take(param.num_elements()).map(|noise: f32| std * noise).collect()
        }
    }
}
