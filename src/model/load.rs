//! From a checkpoint's tensors to a decoder.

use std::collections::HashMap;

use rayon::prelude::*;

use super::decoder::{Block, Named, Norm, Projection};
use super::design::QK_NORMS;
use super::{Architecture, Decoder};
use crate::adapter::Slot;
use crate::backend::{Kernels, Rows, Storage, from_host};
use crate::checkpoint::{Digest, Weights};
use crate::error::Result;
use crate::monitor::{Monitor, Stage, check_stop};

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
        let (design, [embedding, head]) = (architecture.design, architecture.design.tables());
        let embed_tokens = loader.matrix(&embedding);
        let lm_head =
            if architecture.tied_head { Named(embedding, embed_tokens.1.clone()) } else { loader.matrix(&head) };
        let embed_positions = design.positions.map(|part| loader.matrix(&(design.outside(part) + ".weight")));
        let norm = loader.norm(&design.outside(design.final_norm));
        let mut layers = Vec::new();
        for layer in 0..architecture.layers() {
            check_stop(monitor)?;
            loader.read(architecture.block_tensors(layer))?;
            layers.push(loader.block(&architecture, layer));
            monitor.progress(Stage::Load, layer as u64 + 1, count);
        }
        let digests = loader.digests;
        Ok((Self { architecture, storage, device, embed_tokens, embed_positions, layers, norm, lm_head }, digests))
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

    fn vector(&mut self, name: String) -> Option<Named<Rows<B>>> {
        let Loaded::Vector(vector) = self.loaded.remove(&name)? else { unreachable!("`{name}` was read as a vector") };
        Some(Named(name, vector))
    }

    fn norm(&mut self, name: &str) -> Norm<B> {
        let gain = self.vector(format!("{name}.weight")).expect("the gain of every norm was read");
        Norm { gain, bias: self.vector(format!("{name}.bias")) }
    }

    fn block(&mut self, architecture: &Architecture, layer: usize) -> Block<B> {
        let mut norms = |parts: [&str; 2]| parts.map(|part| self.norm(&architecture.design.in_layer(layer, part)));
        let (norms, qk_norms) = (norms(architecture.design.norms), architecture.qk_norm.then(|| norms(QK_NORMS)));
        let [qkv, mut attention_output, widening, mut narrowing] = architecture.projections(layer).map(|group| {
            Vec::from_iter(group.into_iter().map(|(site, _)| Projection {
                weight: self.matrix(&site.weight_name()),
                bias: self.vector(format!("{}.bias", site.name)),
                site,
            }))
        });
        let (attention_output, narrowing) = (attention_output.remove(0), narrowing.remove(0));
        Block { norms, qkv, qk_norms, attention_output, widening, narrowing }
    }
}
