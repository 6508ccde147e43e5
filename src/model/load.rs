//! From a checkpoint's tensors to a decoder.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use rayon::prelude::*;

use burn::tensor::Tensor;

use super::block::{Block, Named, NamedMatrix, Norm, Projection};
use super::exchange::Exchange;
use super::{Decoder, ModelConfig};
use crate::adapter::{ModuleKind, ParamSpec};
use crate::backend::{Param, TransformerOps, WeightDtype, from_host};
use crate::checkpoint::{TensorDigest, Weights};
use crate::distributed::ParallelGroups;
use crate::util::error::Result;
use crate::util::monitor::{Monitor, Stage, check_stop};

impl<B: TransformerOps> Decoder<B> {
    /// Only this rank's part is kept. Also returns the digest of each tensor as it is in the checkpoint, before any rounding to `storage`.
    pub fn load(
        architecture: ModelConfig,
        weights: &Weights,
        storage: WeightDtype,
        ranks: ParallelGroups,
        device: B::Device,
        monitor: &dyn Monitor,
    ) -> Result<(Self, HashMap<String, TensorDigest>)> {
        let mut loader =
            Loader::<B> { weights, ranks: &ranks, device: &device, loaded: HashMap::new(), digests: HashMap::new() };
        let count = architecture.num_layers() as u64;
        monitor.progress(Stage::Load, 0, count);

        let mut outside = architecture.param_specs().into_iter().filter(|slot| slot.layer.is_none());
        outside.try_for_each(|slot| loader.read(vec![slot], storage))?;
        let (design, [embedding, head]) = (architecture.weight_names, architecture.weight_names.tables());
        let embed_tokens = loader.matrix(&embedding);
        let lm_head = if architecture.tie_word_embeddings {
            Named(embedding, embed_tokens.1.clone())
        } else {
            loader.matrix(&head)
        };
        let embed_positions = design.positions.map(|part| loader.matrix(&(design.outside(part) + ".weight")));
        let norm = loader.norm(&design.outside(design.final_norm));
        let (mut layers, held) = (BTreeMap::new(), architecture.local_params(architecture.param_specs(), &ranks));
        for layer in ranks.pipeline.shard_range(architecture.num_layers()) {
            check_stop(monitor)?;
            // A router is small, and the least rounding of its logits can send a token elsewhere.
            let routers =
                architecture.projections(layer).into_iter().filter(|(site, _)| site.kind == ModuleKind::Router);
            let routers = Vec::from_iter(routers.map(|(site, _)| site.weight_name()));
            let (exact, others) = held
                .iter()
                .filter(|slot| slot.layer == Some(layer))
                .cloned()
                .partition(|slot| routers.contains(&slot.name));
            loader.read(exact, WeightDtype::F32).and_then(|()| loader.read(others, storage))?;
            layers.insert(layer, loader.block(&architecture, layer));
            monitor.progress(Stage::Load, layer as u64 + 1, count);
        }
        monitor.progress(Stage::Load, count, count);

        let own = loader.digests.into_iter().map(|(name, digest)| (name, *digest.0.as_bytes()));
        let all = ranks.experts.all_gather_objects(ranks.pipeline.all_gather_objects(own.collect()));
        let digests = all.into_iter().map(|(name, bytes)| (name, TensorDigest(bytes.into()))).collect();
        let exchange = architecture.moe.as_ref().filter(|_| ranks.experts.size > 1).map(|sparse| {
            Arc::new(Exchange {
                ranks: ranks.experts.clone(),
                experts: layers.values().map(|block| Arc::clone(&block.experts)).collect(),
                count: sparse.router.num_experts,
                hidden: architecture.hidden_size,
                device: device.clone(),
                overlay: Default::default(),
            })
        });
        Ok((
            Self {
                config: architecture,
                weight_dtype: storage,
                device,
                ranks,
                embed_tokens,
                embed_positions,
                layers,
                norm,
                lm_head,
                exchange,
            },
            digests,
        ))
    }
}

struct Loader<'a, B: TransformerOps> {
    weights: &'a Weights,
    ranks: &'a ParallelGroups,
    device: &'a B::Device,
    loaded: HashMap<String, Loaded<B>>,
    digests: HashMap<String, TensorDigest>,
}

enum Loaded<B: TransformerOps> {
    Matrix(Param<B, B::Weight>),
    Vector(Tensor<B, 2>),
}

impl<B: TransformerOps> Loader<'_, B> {
    fn read(&mut self, tensors: Vec<ParamSpec>, storage: WeightDtype) -> Result<()> {
        let Self { weights, ranks, device, .. } = *self;
        let read = tensors.into_par_iter().map(|slot| {
            let (sharers, ParamSpec { name, shape, .. }) = (slot.process_group(ranks), slot);
            let matrix = weights.read(&name, &shape)?;
            let digest = TensorDigest::from_matrix(&matrix);
            let loaded = match shape[..] {
                [len] => Loaded::Vector(from_host(matrix.to_f32(), len, device)),
                _ => Loaded::Matrix(Param::sharded(matrix, storage, sharers, device)),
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

    fn matrix(&mut self, name: &str) -> NamedMatrix<B> {
        match self.loaded.remove(name) {
            Some(Loaded::Matrix(matrix)) => Named(name.to_owned(), matrix),
            _ => unreachable!("`{name}` was read as a matrix"),
        }
    }

    fn vector(&mut self, name: String) -> Option<Named<Tensor<B, 2>>> {
        let Loaded::Vector(vector) = self.loaded.remove(&name)? else { unreachable!("`{name}` was read as a vector") };
        Some(Named(name, vector))
    }

    fn norm(&mut self, name: &str) -> Norm<B> {
        let gain = self.vector(format!("{name}.weight")).expect("the gain of every norm was read");
        Norm { gain, bias: self.vector(format!("{name}.bias")) }
    }

    fn block(&mut self, architecture: &ModelConfig, layer: usize) -> Block<B> {
        let mut norm = |part: &str| self.norm(&architecture.weight_names.in_layer(layer, part));
        let norms = architecture.weight_names.norms.map(&mut norm);
        let attention_norms = architecture.attention_norms().into_iter().map(|(part, _)| norm(part)).collect();
        let [mut attention, mut mlp, mut routers] = [(); 3].map(|()| Vec::new());
        let mut experts = Vec::new();
        for (site, _) in
            architecture.projections(layer).into_iter().filter(|(site, _)| architecture.is_local(site, self.ranks))
        {
            let group = match site.kind {
                ModuleKind::Attention => &mut attention,
                ModuleKind::Mlp | ModuleKind::SharedExpert => &mut mlp,
                ModuleKind::Router => &mut routers,
                ModuleKind::Expert(id) => {
                    experts.resize_with(id + 1, Vec::new);
                    &mut experts[id]
                }
            };
            group.push(Projection {
                weight: self.matrix(&site.weight_name()),
                bias: self.vector(format!("{}.bias", site.name)),
                site,
            });
        }
        Block { norms, attention_norms, attention, mlp, routers, experts: Arc::new(experts) }
    }
}
