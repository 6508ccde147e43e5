//! From a checkpoint's tensors to a decoder.

use std::collections::HashMap;

use rayon::prelude::*;

use super::block::{Block, Named, Norm, Projection};
use super::{Architecture, Decoder};
use crate::adapter::{Role, Slot};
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
        let mut loader = Loader::<B> { weights, device: &device, loaded: HashMap::new(), digests: HashMap::new() };
        let count = architecture.layers() as u64;
        monitor.progress(Stage::Load, 0, count);

        let mut outside = architecture.tensors().into_iter().filter(|slot| slot.layer.is_none());
        outside.try_for_each(|slot| loader.read(vec![slot], storage))?;
        let (design, [embedding, head]) = (architecture.design, architecture.design.tables());
        let embed_tokens = loader.matrix(&embedding);
        let lm_head =
            if architecture.tied_head { Named(embedding, embed_tokens.1.clone()) } else { loader.matrix(&head) };
        let embed_positions = design.positions.map(|part| loader.matrix(&(design.outside(part) + ".weight")));
        let norm = loader.norm(&design.outside(design.final_norm));
        let mut layers = Vec::new();
        for layer in 0..architecture.layers() {
            check_stop(monitor)?;
            // A router is small, and the least rounding of its logits can send a token elsewhere.
            let routers = architecture.projections(layer).into_iter().filter(|(site, _)| site.role == Role::Router);
            let routers = Vec::from_iter(routers.map(|(site, _)| site.weight_name()));
            let (exact, others) =
                architecture.block_tensors(layer).into_iter().partition(|slot| routers.contains(&slot.name));
            loader.read(exact, Storage::F32).and_then(|()| loader.read(others, storage))?;
            layers.push(loader.block(&architecture, layer));
            monitor.progress(Stage::Load, layer as u64 + 1, count);
        }
        let digests = loader.digests;
        Ok((Self { architecture, storage, device, embed_tokens, embed_positions, layers, norm, lm_head }, digests))
    }
}

struct Loader<'a, B: Kernels> {
    weights: &'a Weights,
    device: &'a B::Device,
    loaded: HashMap<String, Loaded<B>>,
    digests: HashMap<String, Digest>,
}

enum Loaded<B: Kernels> {
    Matrix(B::Weight),
    Vector(Rows<B>),
}

impl<B: Kernels> Loader<'_, B> {
    fn read(&mut self, tensors: Vec<Slot>, storage: Storage) -> Result<()> {
        let (weights, device) = (self.weights, self.device);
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
        let mut norm = |part: &str| self.norm(&architecture.design.in_layer(layer, part));
        let norms = architecture.design.norms.map(&mut norm);
        let attention_norms = architecture.attention_norms().into_iter().map(|(part, _)| norm(part)).collect();
        let mut block = Block {
            norms,
            attention_norms,
            attention: Vec::new(),
            mlp: Vec::new(),
            routers: Vec::new(),
            experts: Vec::new(),
        };
        for (site, _) in architecture.projections(layer) {
            let group = match site.role {
                Role::Attention => &mut block.attention,
                Role::Mlp | Role::SharedExpert => &mut block.mlp,
                Role::Router => &mut block.routers,
                Role::Expert(id) => {
                    block.experts.resize_with(id + 1, Vec::new);
                    &mut block.experts[id]
                }
            };
            group.push(Projection {
                weight: self.matrix(&site.weight_name()),
                bias: self.vector(format!("{}.bias", site.name)),
                site,
            });
        }
        block
    }
}
