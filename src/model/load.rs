//! From a checkpoint's tensors to a decoder. Only this file and `architecture` know the tensors' names.

use std::collections::{BTreeMap, HashMap};

use rayon::prelude::*;

use super::decoder::{Block, Projection};
use super::{Architecture, Decoder};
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
    /// The name and shape of every tensor.
    pub(super) fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let table = vec![self.vocabulary, self.hidden];
        let mut tensors = vec![(EMBEDDING.to_owned(), table.clone()), (FINAL_NORM.to_owned(), vec![self.hidden])];
        tensors.extend((!self.tied_head).then(|| (HEAD.to_owned(), table)));
        tensors.extend((0..self.layers()).flat_map(|layer| self.block_tensors(layer)));
        tensors
    }

    fn block_tensors(&self, layer: usize) -> Vec<(String, Vec<usize>)> {
        let mut tensors = Vec::from(BLOCK_NORMS.map(|part| (in_layer(layer, part), vec![self.hidden])));
        if self.qk_norm {
            tensors.extend(QK_NORMS.map(|part| (in_layer(layer, part), vec![self.heads.width])));
        }
        for (site, has_bias) in self.projections(layer) {
            tensors.push((site.weight_name(), vec![site.outputs, site.inputs]));
            tensors.extend(has_bias.then(|| (format!("{}.bias", site.name), vec![site.outputs])));
        }
        tensors
    }
}

/// Checks, without reading any, that the tensors are those which the architecture implies: none missing, none left over.
pub fn audit(architecture: &Architecture, weights: &Weights) -> Result<()> {
    let mut expected: BTreeMap<_, _> = architecture.tensors().into_iter().collect();
    // A tied table may be saved under either name, or under both.
    if architecture.tied_head && weights.contains(HEAD) {
        expected.insert(HEAD.to_owned(), expected[EMBEDDING].clone());
        expected.retain(|name, _| name != EMBEDDING || weights.contains(EMBEDDING));
    }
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

        let table = vec![architecture.vocabulary, architecture.hidden];
        let mut tables = [EMBEDDING, HEAD].into_iter().filter(|name| weights.contains(name));
        tables.try_for_each(|name| loader.read(vec![(name.to_owned(), table.clone())]))?;
        let (embed_tokens, lm_head) = loader.tables();
        loader.read(vec![(FINAL_NORM.to_owned(), vec![architecture.hidden])])?;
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
    fn read(&mut self, tensors: Vec<(String, Vec<usize>)>) -> Result<()> {
        let (weights, storage, device) = (self.weights, self.storage, self.device);
        let read = tensors.into_par_iter().map(|(name, shape)| {
            let matrix = weights.read(&name, &shape)?;
            let digest = Digest::of(&matrix);
            let loaded = match shape[..] {
                [len] => Loaded::Vector(from_host(matrix.to_f32(), len, device)),
                _ => Loaded::Matrix(B::weight(&matrix.cast(storage), device)),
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

    fn matrix(&mut self, name: &str) -> B::Weight {
        match self.loaded.remove(name) {
            Some(Loaded::Matrix(matrix)) => matrix,
            _ => unreachable!("`{name}` was read as a matrix"),
        }
    }

    fn vector(&mut self, name: &str) -> Rows<B> {
        match self.loaded.remove(name) {
            Some(Loaded::Vector(vector)) => vector,
            _ => unreachable!("`{name}` was read as a vector"),
        }
    }

    /// The embedding and the head: one table if the checkpoint has one, or the same one twice.
    fn tables(&mut self) -> (B::Weight, B::Weight) {
        let [embedding, head] = [EMBEDDING, HEAD].map(|name| self.digests.get(name).copied());
        if embedding.is_some() && head.is_some() && embedding != head {
            return (self.matrix(EMBEDDING), self.matrix(HEAD));
        }
        let table = self.matrix(if embedding.is_some() { EMBEDDING } else { HEAD });
        self.loaded.remove(HEAD);
        if let Some(digest) = self.digests.remove(HEAD) {
            self.digests.insert(EMBEDDING.to_owned(), digest);
        }
        (table.clone(), table)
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
