//! Opens the shard of every rank, and checks that all are there and were saved at one step.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::layout::{ParallelSizes, Rank, ShardLayout};
use crate::checkpoint::lazy_tensor::LazyTensor;
use crate::checkpoint::pytorch::TorchFile;
use crate::util::error::{Error, Result};

/// The prefixes that wrappers around the model add to its tensors' names. They differ between stages and precisions.
const WRAPPER_PREFIXES: [&str; 3] = ["model.", "module.", "language_model."];

/// The help for shards that do not fit each other or the YAML.
pub const SAME_SAVE_HELP: &str = "take every rank's file and the YAML from one and the same save";

/// The shards of all ranks.
pub struct Shards {
    /// The folder that holds the ranks, or the archive, for messages.
    pub path: PathBuf,
    /// The shards, indexed by pipeline stage and then by tensor-parallel rank.
    pub stages: Vec<Vec<Shard>>,
}

/// The tensors of one rank.
pub struct Shard {
    /// The path for messages, in which an unpacked file goes by the name of its archive.
    pub display_path: PathBuf,
    /// The tensors by their names without [`WRAPPER_PREFIXES`].
    pub tensors: BTreeMap<String, LazyTensor>,
    global_step: Option<i64>,
}

impl Shards {
    /// Opens the shards of a model that has `num_layers` layers in all.
    pub fn open(layout: &ShardLayout, num_layers: usize) -> Result<Self> {
        let first = Shard::open(&layout.shard_path(Rank::FIRST, None)?, layout)?;
        let sizes = first.infer_parallel_sizes(num_layers)?;
        if sizes.pp_size > 1 && !layout.has_pipeline_dirs() {
            let layers_in_shard = num_layers / sizes.pp_size;
            let problem = format!("it has {layers_in_shard} layers, and the YAML's `num_layers` is {num_layers}");
            return Err(first.error(problem, SAME_SAVE_HELP));
        }
        for (rank, dir_name) in &layout.rank_dirs {
            if rank.pp_rank >= sizes.pp_size || rank.tp_rank >= sizes.tp_size {
                let problem = format!("the rank {dir_name} is one too many; the first shard's sizes call for {sizes}");
                return Err(Error::input(layout.path.display(), problem, SAME_SAVE_HELP));
            }
        }

        let mut stages = Vec::new();
        for pp_rank in 0..sizes.pp_size {
            let mut stage = Vec::new();
            for tp_rank in 0..sizes.tp_size {
                let shard = Shard::open(&layout.shard_path(Rank { pp_rank, tp_rank }, Some(sizes))?, layout)?;
                shard.check_same_step(&first)?;
                stage.push(shard);
            }
            stages.push(stage);
        }
        Ok(Self { path: layout.path.clone(), stages })
    }
}

impl Shard {
    fn open(path: &Path, layout: &ShardLayout) -> Result<Self> {
        let display_path = layout.path.join(path.strip_prefix(layout.root()).unwrap_or(path));
        let file = TorchFile::open(path)?;
        let mut tensors = BTreeMap::new();
        for (name, tensor) in file.tensors {
            if name.ends_with("_extra_state") {
                continue;
            }
            let dtype = tensor.dtype;
            let shape = tensor.shape.clone();
            let unpacked_dir = layout.unpacked_dir.clone();
            let loader = move || {
                // An unpacked archive must stay on disk for as long as one of its tensors may be read.
                let _keep_alive = &unpacked_dir;
                tensor.load()
            };
            tensors.insert(strip_wrappers(&name).to_owned(), LazyTensor::new(&display_path, dtype, shape, loader));
        }
        Ok(Self { display_path, tensors, global_step: file.global_step })
    }

    /// Infers the TP and PP sizes from how much of the model this shard has. Those in the YAML may be from before the
    /// checkpoint was resharded.
    fn infer_parallel_sizes(&self, num_layers: usize) -> Result<ParallelSizes> {
        // The attention output projection is row-parallel: [hidden_size, hidden_size / tp_size].
        let Some(o_proj) = self.tensors.get("encoder.layers.0.self_attention.dense.weight") else {
            return Err(self.unsupported_variant_error());
        };
        let layer_indices: BTreeSet<&str> =
            self.tensors.keys().filter_map(|name| name.strip_prefix("encoder.layers.")?.split('.').next()).collect();
        let layers_in_shard = layer_indices.len();
        if let &[hidden_size, columns] = o_proj.shape.as_slice()
            && hidden_size > 0
            && hidden_size.is_multiple_of(columns)
            && num_layers.is_multiple_of(layers_in_shard)
        {
            return Ok(ParallelSizes { pp_size: num_layers / layers_in_shard, tp_size: hidden_size / columns });
        }
        let shape = &o_proj.shape;
        let problem =
            format!("its {layers_in_shard} layers with matrices of {shape:?} are no share of the YAML's {num_layers}");
        Err(self.error(problem, SAME_SAVE_HELP))
    }

    fn unsupported_variant_error(&self) -> Error {
        if self.tensors.keys().any(|name| name.starts_with("model0.")) {
            return self.error(
                "an interleaved (virtual) pipeline is not supported",
                "have NeMo save the model without `virtual_pipeline_model_parallel_size`",
            );
        }
        self.error(
            "it has no `encoder.layers.0.self_attention.dense.weight`, so this variant is not supported",
            "give a checkpoint of NeMo's Megatron GPT that was trained without Megatron Core or Transformer Engine",
        )
    }

    fn check_same_step(&self, first: &Shard) -> Result<()> {
        if self.global_step == first.global_step {
            return Ok(());
        }
        let step_text = |shard: &Shard| shard.global_step.map_or("none".to_owned(), |step| step.to_string());
        let problem = format!(
            "the shards are of different steps: this one of {}, and {} of {}",
            step_text(self),
            first.display_path.display(),
            step_text(first)
        );
        Err(self.error(problem, SAME_SAVE_HELP))
    }

    fn error(&self, problem: impl std::fmt::Display, help: &str) -> Error {
        Error::input(self.display_path.display(), problem, help)
    }
}

fn strip_wrappers(mut name: &str) -> &str {
    while let Some(rest) = WRAPPER_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)) {
        name = rest;
    }
    name
}
