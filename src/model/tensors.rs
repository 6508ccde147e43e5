//! The tensors of an architecture: found in a checkpoint or drawn at random, and their fingerprint.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use rand_distr::{Distribution, StandardNormal};

use super::ModelConfig;
use super::sparse::{ExpertNames, MoeConfig};
use crate::adapter::{Adapter, BaseWeights, ParamSpec};
use crate::backend::HostData;
use crate::checkpoint::{LazyTensor, TensorDigest, Weights};
use crate::util::error::Result;
use crate::util::random::stream;

/// Older checkpoints carry causal masks and rotary frequencies, which follow from the config.
const STALE: [&str; 4] = ["rotary_emb.inv_freq", ".attn.bias", ".attention.bias", ".masked_bias"];

/// A tensor of a checkpoint.
pub struct CheckpointTensor {
    pub name: String,
    pub shape: Vec<usize>,
    /// The decoder's tensors that it is made of, end to end.
    pub params: Vec<ParamSpec>,
    /// Whether it is a matrix as `[in, out]`.
    pub is_transposed: bool,
}

impl ModelConfig {
    /// [`Self::tensors`] as a checkpoint holds them.
    pub fn checkpoint_tensors(&self) -> Vec<CheckpointTensor> {
        let (mut all, mut slots) = (Vec::new(), self.param_specs());
        if let Some(MoeConfig {
            layers, names: ExpertNames { experts, parts, fused: Some(fused), .. }, router, ..
        }) = &self.moe
        {
            for (layer, (name, parts)) in layers
                .iter()
                .flat_map(|layer| fused.iter().zip([&parts[..2], &parts[2..]]).map(move |kind| (layer, kind)))
            {
                let start = self.weight_names.in_layer(*layer, experts);
                let is_within = |slot: &mut ParamSpec| {
                    slot.name.starts_with(&start) && parts.iter().any(|part| slot.name.contains(part))
                };
                let slots = Vec::from_iter(slots.extract_if(.., is_within));
                let shape = vec![router.num_experts, parts.len() * slots[0].shape[0], slots[0].shape[1]];
                all.push(CheckpointTensor {
                    name: self.weight_names.in_layer(*layer, name) + ".weight",
                    shape,
                    params: slots,
                    is_transposed: false,
                });
            }
        }
        let own = slots.into_iter().map(|slot| {
            let is_transposed = self.weight_names.is_transposed && slot.layer.is_some() && slot.shape.len() == 2;
            let shape = if is_transposed { vec![slot.shape[1], slot.shape[0]] } else { slot.shape.clone() };
            CheckpointTensor { name: slot.name.clone(), shape, params: vec![slot], is_transposed }
        });
        own.chain(all).collect()
    }

    /// Gives the tensors the names and the orientation of [`Self::tensors`], and checks that none is missing or left over.
    ///
    /// A tied table may be saved under either name or under both, and is left under the embedding's alone. Two tables that
    /// differ are not tied, whatever the config says. Only to tell that is anything read.
    pub fn validate_state_dict(&mut self, weights: &mut Weights) -> Result<()> {
        let (design, [embedding, head]) = (self.weight_names, self.weight_names.tables());
        let lacks_trunk = weights.contains(&embedding[design.trunk.len()..]);
        weights.rename_all(|name| match name {
            _ if STALE.iter().any(|end| name.ends_with(end)) => None,
            _ if name == head || name == "lm_head.weight" => Some(head.clone()),
            _ if lacks_trunk => Some(design.outside(name)),
            _ => Some(name.to_owned()),
        });
        if self.tie_word_embeddings && weights.contains(&head) {
            let digest =
                |name| Ok(TensorDigest::from_matrix(&weights.read(name, &[self.vocab_size, self.hidden_size])?));
            self.tie_word_embeddings = !weights.contains(&embedding) || digest(&embedding)? == digest(&head)?;
            if self.tie_word_embeddings {
                weights.rename(&head, &embedding);
            }
        }
        if let Some(name) = weights.names().find(|name| name.ends_with("experts.gate_up_proj")) {
            let remedy = "save the model again with `save_pretrained`, leaving `save_original_format` on";
            return Err(weights.tensor_error(
                name,
                "this is the layout that `transformers` 5 has in memory, not the family's own",
                remedy,
            ));
        }
        for CheckpointTensor { name, shape, params: slots, is_transposed } in self.checkpoint_tensors() {
            weights.check(&name, &shape)?;
            if is_transposed {
                weights.transpose(&name);
            } else if slots[0].name != name {
                weights.split_tensor(&name, slots.into_iter().map(|slot| (slot.name, slot.shape)));
            }
        }
        let expected = BTreeSet::from_iter(self.param_specs().into_iter().map(|slot| slot.name));
        match weights.names().find(|name| !expected.contains(*name)) {
            None => Ok(()),
            Some(name) => Err(weights.tensor_error(
                name,
                "config.json describes no such tensor",
                "check that config.json and the weights come from the same model",
            )),
        }
    }

    /// Weights to train from nothing, from the distributions that `transformers` uses. `source` is for messages.
    pub fn random_weights(&self, source: &Path, seed: u64) -> Weights {
        let entry = |slot: ParamSpec| {
            // GPT-2 keeps its residual stream from growing with the depth.
            let damping =
                if slot.name.ends_with("c_proj.weight") { (2.0 * self.num_layers() as f32).sqrt() } else { 1.0 };
            let (name, shape, deviation) = (slot.name.clone(), slot.shape.clone(), self.initializer_range / damping);
            let draw = move || {
                let noise = StandardNormal.sample_iter(stream(seed, &format!("initial {}", slot.name), &[]));
                Ok(HostData::F32(match slot.shape[..] {
                    [len] => vec![f32::from(slot.name.ends_with(".weight")); len],
                    _ => noise.take(slot.num_elements()).map(|noise: f32| deviation * noise).collect(),
                }))
            };
            (name, LazyTensor::from_fn(source, shape, draw))
        };
        Weights::new(source, self.param_specs().into_iter().map(entry).collect())
    }

    /// Refuses a LoRA whose copies of the embedding or the head are not this model's. PEFT saves them after
    /// `resize_token_embeddings`, so they may have more or fewer rows.
    pub fn check_embedding_copies(&self, adapter: &Adapter, originals: &BaseWeights) -> Result<()> {
        const REMEDY: &str = "merge it with PEFT's `merge_and_unload`, and give the result as the model";
        let [embedding, head] = self.weight_names.tables();
        for (name, copy) in &adapter.embedding_copies {
            if *name != embedding && *name != head {
                return Err(adapter.tensor_error(name, "it is no LoRA factor of a block's matrix", REMEDY));
            }
            let own = originals.read(if self.tie_word_embeddings { &embedding } else { name })?;
            // The model may have been loaded in 16 bits.
            let is_same = |(a, b): (f32, f32)| (a - b).abs() <= b.abs() / 256.0 + 1e-7;
            if copy.columns != own.columns || !copy.to_f32().into_iter().zip(own.to_f32()).all(is_same) {
                return Err(adapter.tensor_error(name, "it is not the model's own, so it was trained too", REMEDY));
            }
        }
        Ok(())
    }

    /// A hash of all of a model's weights. A head that repeats the embedding adds nothing to it.
    pub fn fingerprint(&self, digests: &HashMap<String, TensorDigest>) -> String {
        let ([embedding, head], mut fingerprint) = (self.weight_names.tables(), blake3::Hasher::new());
        for (name, digest) in digests.iter().collect::<BTreeMap<_, _>>() {
            if *name != head || digests.get(&embedding) != Some(digest) {
                fingerprint.update(name.as_bytes()).update(digest.0.as_bytes());
            }
        }
        fingerprint.finalize().to_hex()[..16].to_owned()
    }
}
