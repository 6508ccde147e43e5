//! From a checkpoint's tensors to a decoder. Only this file and `architecture` know the tensors' names.

use std::collections::{BTreeMap, HashMap};

use rayon::prelude::*;

use super::decoder::{Block, Named, Projection};
use super::{Architecture, Decoder};
use crate::adapter::Slot;
use crate::backend::{Kernels, Rows, Storage, from_host};
use crate::checkpoint::{Digest, Weights};
use crate::error::Result;
use crate::monitor::{Monitor, Stage, check_stop};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const FINAL_NORM: &str = "model.norm.weight";
const BLOCK_NORMS: [&str; 2] = ["input_layernorm", "post_attention_layernorm"];
const QK_NORMS: [&str; 2] = ["self_attn.q_norm", "self_attn.k_norm"];

fn in_layer(layer: usize, part: &str) -> String {
    format!("model.layers.{layer}.{part}.weight")
}

impl Architecture {
    /// Every tensor.
    pub fn tensors(&self) -> Vec<Slot> {
        let slot = |name: &str, shape| Slot { name: name.to_owned(), layer: None, shape };
        let table = vec![self.vocabulary, self.hidden];
        let mut tensors = vec![slot(EMBEDDING, table.clone()), slot(FINAL_NORM, vec![self.hidden])];
        tensors.extend((!self.tied_head).then(|| slot(HEAD, table)));
        tensors.extend((0..self.layers()).flat_map(|layer| self.block_tensors(layer)));
        tensors
    }

    fn block_tensors(&self, layer: usize) -> Vec<Slot> {
        let mut tensors = Vec::from(BLOCK_NORMS.map(|part| (in_layer(layer, part), vec![self.hidden])));
        if self.qk_norm {
            tensors.extend(QK_NORMS.map(|part| (in_layer(layer, part), vec![self.heads.width])));
        }
        for (site, has_bias) in self.projections(layer) {
            tensors.push((site.weight_name(), vec![site.outputs, site.inputs]));
            tensors.extend(has_bias.then(|| (format!("{}.bias", site.name), vec![site.outputs])));
        }
        tensors.into_iter().map(|(name, shape)| Slot { name, layer: Some(layer), shape }).collect()
    }
}

/// Checks that the tensors are those which the architecture implies: none missing, none left over.
///
/// A tied table may be saved under either name or under both, and is left under the embedding's alone. Two tables that
/// differ are not tied, whatever the config says. Only to tell that is anything read.
pub fn audit(architecture: &mut Architecture, weights: &mut Weights) -> Result<()> {
    if architecture.tied_head && weights.contains(HEAD) {
        let digest = |name| Ok(Digest::of(&weights.read(name, &[architecture.vocabulary, architecture.hidden])?));
        architecture.tied_head = !weights.contains(EMBEDDING) || digest(EMBEDDING)? == digest(HEAD)?;
        if architecture.tied_head {
            weights.rename(HEAD, EMBEDDING);
        }
    }
    let expected: BTreeMap<_, _> = architecture.tensors().into_iter().map(|slot| (slot.name, slot.shape)).collect();
    expected.iter().try_for_each(|(name, shape)| weights.check(name, shape))?;
    // Old checkpoints carry their rotary frequencies, which follow from the config.
    match weights.names().find(|name| !expected.contains_key(*name) && !name.ends_with("rotary_emb.inv_freq")) {
        None => Ok(()),
        Some(name) => Err(weights.fault(
            name,
            "config.json describes no such tensor",
            "check that config.json and the weights come from the same model",
        )),
    }
}

/// A hash of all of a model's weights. A head that repeats the embedding adds nothing to it.
pub fn identify(digests: &HashMap<String, Digest>) -> String {
    let mut fingerprint = blake3::Hasher::new();
    for (name, digest) in digests.iter().collect::<BTreeMap<_, _>>() {
        if name != HEAD || digests.get(EMBEDDING) != Some(digest) {
            fingerprint.update(name.as_bytes()).update(digest.0.as_bytes());
        }
    }
    fingerprint.finalize().to_hex()[..16].to_owned()
}

impl<B: Kernels> Decoder<B> {
    /// Also returns the digest of each tensor as it is in the checkpoint, before any rounding to `storage`.
    pub fn load(
        architecture: Architecture,
        weights: &Weights,
        storage: Storage,
        device: B::Device,
        monitor: &dyn Monitor,
    ) -> Result<(Self, HashMap<String, Digest>)> {
        let mut loader =
            Loader::<B> { weights, storage, device: &device, loaded: HashMap::new(), digests: HashMap::new() };
        let count = architecture.layers() as u64;
        monitor.progress(Stage::Load, 0, count);

        let mut outside = architecture.tensors().into_iter().filter(|slot| slot.layer.is_none());
        outside.try_for_each(|slot| loader.read(vec![slot]))?;
        let embed_tokens = loader.matrix(EMBEDDING);
        let lm_head = match architecture.tied_head {
            true => Named(EMBEDDING.to_owned(), embed_tokens.1.clone()),
            false => loader.matrix(HEAD),
        };
        let norm = loader.vector(FINAL_NORM);

        let mut layers = Vec::new();
        for layer in 0..architecture.layers() {
            check_stop(monitor)?;
            loader.read(architecture.block_tensors(layer))?;
            layers.push(loader.block(&architecture, layer));
            monitor.progress(Stage::Load, layer as u64 + 1, count);
        }
        let digests = loader.digests;
        Ok((Self { architecture, storage, device, embed_tokens, layers, norm, lm_head }, digests))
    }
}

struct Loader<'a, B: Kernels> {
    weights: &'a Weights,
    storage: Storage,
    device: &'a B::Device,
    loaded: HashMap<String, Loaded<B>>,
    digests: HashMap<String, Digest>,
}

enum Loaded<B: Kernels> {
    Matrix(B::Weight),
    Vector(Rows<B>),
}

impl<B: Kernels> Loader<'_, B> {
    fn read(&mut self, tensors: Vec<Slot>) -> Result<()> {
        let (weights, storage, device) = (self.weights, self.storage, self.device);
        let read = tensors.into_par_iter().map(|Slot { name, shape, .. }| {
            let matrix = weights.read(&name, &shape)?;
            let digest = Digest::of(&matrix);
            let loaded = match shape[..] {
                [len] => Loaded::Vector(from_host(matrix.to_f32(), len, device)),
                _ => Loaded::Matrix(B::weight(matrix, storage, device)),
            };
            Ok((name, loaded, digest))
        });
        for result in read.collect::<Vec<Result<_>>>() {
            let (name, loaded, digest) = result?;
            self.digests.insert(name.clone(), digest);
            self.loaded.insert(name, loaded);
        }
        Ok(())
    }

    fn matrix(&mut self, name: &str) -> Named<B::Weight> {
        match self.loaded.remove(name) {
            Some(Loaded::Matrix(matrix)) => Named(name.to_owned(), matrix),
            _ => unreachable!("`{name}` was read as a matrix"),
        }
    }

    fn vector(&mut self, name: &str) -> Named<Rows<B>> {
        match self.loaded.remove(name) {
            Some(Loaded::Vector(vector)) => Named(name.to_owned(), vector),
            _ => unreachable!("`{name}` was read as a vector"),
        }
    }

    fn block(&mut self, architecture: &Architecture, layer: usize) -> Block<B> {
        let [input_layernorm, post_attention_layernorm] = BLOCK_NORMS.map(|part| self.vector(&in_layer(layer, part)));
        let qk_norms = architecture.qk_norm.then(|| QK_NORMS.map(|part| self.vector(&in_layer(layer, part))));
        let projections = architecture.projections(layer).map(|(site, has_bias)| Projection {
            weight: self.matrix(&site.weight_name()),
            bias: has_bias.then(|| self.vector(&format!("{}.bias", site.name))),
            site,
        });
        Block { input_layernorm, projections, qk_norms, post_attention_layernorm }
    }
}
