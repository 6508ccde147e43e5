//! The tensors of every rank, once it is sure that all ranks are there and of one step.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::Layout;
use crate::checkpoint::{LazyTensor, pytorch};
use crate::util::error::{Error, Result};

/// The wrappers around a model, which differ between stages and precisions.
const WRAPPERS: [&str; 3] = ["model.", "module.", "language_model."];
pub const SAME_SAVE: &str = "take every rank's file and the YAML from one and the same save";

pub struct Shards {
    /// What the user gave.
    pub given: PathBuf,
    /// By pipeline stage, and then by tensor-parallel rank.
    pub stages: Vec<Vec<Shard>>,
}

pub struct Shard {
    /// For messages.
    pub file: PathBuf,
    /// By their names without the wrappers.
    pub tensors: BTreeMap<String, LazyTensor>,
    step: Option<i64>,
}

impl Shard {
    fn open(path: &Path, layout: &Layout) -> Result<Self> {
        let file = layout.given.join(path.strip_prefix(layout.folder()).unwrap_or(path));
        let (saved, mut tensors) = (pytorch::open(path)?, BTreeMap::new());
        for (name, entry) in saved.tensors.into_iter().filter(|(name, _)| !name.ends_with("_extra_state")) {
            let (mut name, unpacked) = (&name[..], layout.unpacked.clone());
            while let Some(rest) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
                name = rest;
            }
            // An unpacked archive stays for as long as one of its tensors may be read.
            let values = move || {
                let _kept = &unpacked;
                (entry.values)()
            };
            tensors.insert(name.to_owned(), LazyTensor::new(&file, entry.dtype, entry.shape, values));
        }
        Ok(Self { file, tensors, step: saved.step })
    }

    /// The numbers of stages and of ranks in each, from how much of the model this shard has. The YAML's own may be
    /// those of a run before the checkpoint was split anew.
    fn parallelism(&self, layers: usize) -> Result<(usize, usize)> {
        let layer = |name: &String| name.strip_prefix("encoder.layers.")?.split('.').next().map(str::to_owned);
        let own = BTreeSet::from_iter(self.tensors.keys().filter_map(layer)).len();
        let refuse = |problem: String, remedy| Err(Error::input(self.file.display(), problem, remedy));
        match self.tensors.get("encoder.layers.0.self_attention.dense.weight").map(|entry| &entry.shape[..]) {
            Some(&[hidden, share]) if hidden > 0 && hidden.is_multiple_of(share) && layers.is_multiple_of(own) => {
                Ok((layers / own, hidden / share))
            }
            Some(shape) => refuse(
                format!("its {own} layers with matrices of {shape:?} are no share of the YAML's {layers}"),
                SAME_SAVE,
            ),
            None if self.tensors.keys().any(|name| name.starts_with("model0.")) => refuse(
                "an interleaved (virtual) pipeline is not supported".into(),
                "have NeMo save the model without `virtual_pipeline_model_parallel_size`",
            ),
            None => refuse(
                "it has no `encoder.layers.0.self_attention.dense.weight`, so this variant is not supported".into(),
                "give a checkpoint of NeMo's Megatron GPT that was trained without Megatron Core or Transformer Engine",
            ),
        }
    }
}

impl Shards {
    pub fn open(layout: &Layout, layers: usize) -> Result<Self> {
        let first = Shard::open(&layout.file((0, 0), None)?, layout)?;
        let sizes @ (stages, ranks) = first.parallelism(layers)?;
        if stages > 1 && !layout.ranks.values().any(|name| name.starts_with("tp_")) {
            let problem = format!("it has {} layers, and the YAML's `num_layers` is {layers}", layers / stages);
            return Err(Error::input(first.file.display(), problem, SAME_SAVE));
        }
        if let Some((_, name)) = layout.ranks.iter().find(|((stage, rank), _)| *stage >= stages || *rank >= ranks) {
            let problem =
                format!("the rank {name} is one too many; the first shard's sizes call for TP {ranks} and PP {stages}");
            return Err(Error::input(layout.given.display(), problem, SAME_SAVE));
        }
        let open = |stage, rank| {
            let shard = Shard::open(&layout.file((stage, rank), Some(sizes))?, layout)?;
            if shard.step == first.step {
                return Ok(shard);
            }
            let [own, other] = [shard.step, first.step].map(|step| step.map_or("none".into(), |step| step.to_string()));
            let problem = format!(
                "the shards are of different steps: this one of {own}, and {} of {other}",
                first.file.display()
            );
            Err(Error::input(shard.file.display(), problem, SAME_SAVE))
        };
        let stages = (0..stages).map(|stage| (0..ranks).map(|rank| open(stage, rank)).collect());
        Ok(Self { given: layout.given.clone(), stages: stages.collect::<Result<_>>()? })
    }
}
