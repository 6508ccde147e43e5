//! From a config's `[adapter]` to the space that is trained and the point at which training starts.

use std::collections::BTreeSet;
use std::path::Path;

use rand_distr::{Distribution, StandardNormal};
use serde_json::json;

use crate::adapter::critic::CriticSpec;
use crate::adapter::esft::Selection;
use crate::adapter::{Adapter, AdapterKind, Blend, Form, Full, Lora, Site, Slot, Space, Spread, Targets};
use crate::backend::Kernels;
use crate::config::{AdapterSettings, Config};
use crate::distributed::{Partition, Ranks};
use crate::error::{Result, suggest};
use crate::model::{Architecture, Decoder};
use crate::monitor::Monitor;
use crate::pretrained::Pretrained;
use crate::random::stream;

/// All that can be settled before the model is loaded.
pub struct Plan<'a> {
    settings: &'a AdapterSettings,
    pub sites: Vec<Site>,
    /// What full tuning replaces.
    slots: Vec<Slot>,
    /// The ingredients of a mix, by name.
    experts: Vec<(String, Adapter)>,
    /// The adapter that training goes on from.
    start: Option<&'a Adapter>,
    /// The layers that are adapted, unless it is the whole model.
    layers: Option<Vec<usize>>,
    pub critic: Option<CriticSpec>,
    pub selection: Option<Selection>,
}

impl<'a> Plan<'a> {
    /// The experts of a mix, by name. The run's own folder, `out`, may lie among them, and is not one of them.
    pub fn experts(config: &Config, out: &Path, monitor: &dyn Monitor) -> Result<Vec<(String, Adapter)>> {
        let settings = &config.settings.adapter;
        let mut folders = Vec::new();
        for folder in &settings.experts {
            let holds_experts = folder.is_dir() && Adapter::find(folder).is_none();
            folders.extend(if holds_experts { Adapter::list(folder, monitor)? } else { vec![folder.clone()] });
        }
        if let Ok(own) = out.canonicalize() {
            folders.retain(|folder| folder.canonicalize().ok().as_ref() != Some(&own));
        }
        if settings.kind == AdapterKind::Mix && folders.is_empty() {
            return Err(config.fault(
                "adapter.experts",
                "the run is its own only expert",
                "list the folders of other experts",
            ));
        }
        Adapter::load_named(folders.iter().map(Path::new))
    }

    pub fn new(config: &'a Config, architecture: &Architecture, experts: Vec<(String, Adapter)>) -> Result<Self> {
        let (settings, count) = (&config.settings.adapter, architecture.layers());
        if let Some(layer) = settings.layers.iter().flatten().find(|&&layer| layer >= count) {
            let remedy = format!("choose layers from 0 to {}", count - 1);
            return Err(config.fault("adapter.layers", format!("the model has no layer {layer}"), remedy));
        }
        let mut layers = settings.layers.clone();
        if let Some(top) = settings.top_layers {
            let layers = layers.get_or_insert_with(|| (0..count).collect());
            layers.retain(|layer| count - layer <= top);
            if layers.is_empty() && top > 0 {
                return Err(config.fault(
                    "adapter.top_layers",
                    "none of `adapter.layers` is among them",
                    "keep one of the two keys",
                ));
            }
        }
        if let Some(weights) = settings.weights.as_ref().filter(|weights| weights.len() != experts.len()) {
            let names: Vec<&str> = experts.iter().map(|(name, _)| &name[..]).collect();
            let remedy = format!("give one for each of {}, in this order", names.join(", "));
            return Err(config.fault("adapter.weights", format!("there are {} weights", weights.len()), remedy));
        }
        let all = Vec::from_iter(architecture.sites().filter(|site| is_in_layers(&layers, Some(site.layer))));
        let sites = match settings.kind {
            AdapterKind::Svf | AdapterKind::Lora => targeted(config, all)?,
            AdapterKind::Mix => {
                all.into_iter().filter(|site| experts.iter().any(|(_, expert)| expert.adapts(site))).collect()
            }
            AdapterKind::Full | AdapterKind::Experts => all,
        };
        Ok(Self { settings, sites, slots: Vec::new(), experts, start: None, layers, critic: None, selection: None })
    }

    /// Limits the plan to these experts.
    pub fn select(&mut self, mut selection: Selection, config: &Config) -> Result<()> {
        selection
            .experts
            .iter_mut()
            .filter(|(layer, _)| !is_in_layers(&self.layers, Some(**layer)))
            .for_each(|(_, ids)| ids.clear());
        self.sites.retain(|site| selection.holds(site) || selection.non_expert_modules && !site.in_expert());
        if self.sites.is_empty() {
            return Err(config.fault("adapter.layers", "no selected expert is in these layers", "choose other layers"));
        }
        self.selection = Some(selection);
        Ok(())
    }

    /// Has training go on from `start`.
    pub fn start_from(&mut self, start: &'a Adapter, config: &Config, architecture: &Architecture) -> Result<()> {
        let (settings, is_full) = (self.settings, self.settings.kind == AdapterKind::Full);
        let adapted = architecture.sites().filter(|site| start.adapts(site)).map(|site| site.name);
        let has_same_sites = adapted.eq(self.sites.iter().map(|site| site.name.clone()));
        let is_frozen = |slot: &Slot| !is_in_layers(&self.layers, slot.layer) && start.tensors.contains_key(&slot.name);
        let sizes = |spec: &CriticSpec| [spec.q_heads, spec.width, spec.hidden, spec.vocabulary];
        let other_heads = start.critic.as_ref().map(|critic| &critic.spec).zip(self.critic.as_ref());
        let other_heads = other_heads.filter(|(old, new)| sizes(old) != sizes(new)).map(|(old, _)| old);
        let (problem, remedy) = match start.manifest.lora {
            _ if let Some(CriticSpec { q_heads, width, .. }) = other_heads => (
                "its value heads have other sizes",
                format!("use its model, with `method.two_qs = {}` and `method.head_size = {width}`", *q_heads == 2),
            ),
            _ if start.manifest.kind != settings.kind => {
                ("it is of another kind", format!("set `adapter.kind = {}`", json!(start.manifest.kind)))
            }
            Some(Lora { rank, alpha }) if (rank, alpha) != (settings.rank, settings.alpha) => {
                ("it has another rank or alpha", format!("set `adapter.rank = {rank}` and `adapter.alpha = {alpha}`"))
            }
            _ if (is_full && architecture.tensors().iter().any(is_frozen))
                || (!settings.kind.is_dense() && !has_same_sites) =>
            {
                (
                    "it is on other matrices",
                    "set `adapter.targets` and `adapter.layers` to those that `temper inspect` shows".into(),
                )
            }
            _ if settings.kind == AdapterKind::Experts && start.manifest.selection != self.selection => {
                ("it has other experts", "leave out `adapter.selection` and its two flags, and it keeps its own".into())
            }
            _ => {
                architecture.check_experts(start)?;
                self.start = Some(start);
                return Ok(());
            }
        };
        Err(config.fault("adapter.start", problem, remedy))
    }

    /// Settles which tensors are replaced. Only the checkpoint shows whether the head is a tensor of its own.
    pub fn take_tensors(&mut self, architecture: &Architecture) {
        let is_taken = |slot: &Slot| self.settings.kind == AdapterKind::Full && is_in_layers(&self.layers, slot.layer);
        self.slots = match self.selection.as_ref().filter(|_| self.settings.kind.is_dense()) {
            Some(selection) => architecture.selected(selection),
            None => architecture.tensors().into_iter().filter(is_taken).collect(),
        };
    }

    /// The sites that need decomposing.
    pub fn stretched(&self) -> &[Site] {
        if matches!(self.settings.kind, AdapterKind::Svf | AdapterKind::Mix) { &self.sites } else { &[] }
    }

    /// The numbers that a forward pass holds for one adapter.
    pub fn size(&self) -> f64 {
        let of_site = |site: &Site| match self.settings.kind {
            AdapterKind::Lora => (site.inputs + site.outputs) as f64 * self.settings.rank as f64,
            AdapterKind::Svf | AdapterKind::Mix => site.rank() as f64,
            AdapterKind::Full | AdapterKind::Experts => 0.0,
        };
        self.sites.iter().map(of_site).chain(self.slots.iter().map(|slot| slot.len() as f64)).sum()
    }

    pub fn describe(&self) -> String {
        let (size, matrices) = (self.size(), self.sites.len());
        let own = match self.settings.kind {
            AdapterKind::Full if self.slots.is_empty() => "none".to_owned(),
            AdapterKind::Svf => format!("{size} singular values of {matrices} matrices"),
            AdapterKind::Lora => format!("{size} numbers of rank {} on {matrices} matrices", self.settings.rank),
            AdapterKind::Full | AdapterKind::Experts => format!("all {size} numbers of {} tensors", self.slots.len()),
            AdapterKind::Mix => {
                format!("a mix of {}", Vec::from_iter(self.experts.iter().map(|(name, _)| &name[..])).join(", "))
            }
        };
        self.critic.iter().fold(own, |own, spec| {
            format!("{own}; value heads with {} trained numbers", spec.len() - spec.target_len())
        })
    }

    /// A hash of the experts, which tells whether they have changed.
    pub fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for (name, values) in self.experts.iter().flat_map(|(_, expert)| &expert.tensors) {
            hasher.update(name.as_bytes()).update(bytemuck::cast_slice(values));
        }
        hasher.finalize().to_hex()[..16].to_owned()
    }

    fn lora(&self) -> Option<Lora> {
        (self.settings.kind == AdapterKind::Lora)
            .then_some(Lora { rank: self.settings.rank, alpha: self.settings.alpha })
    }

    /// Which rank holds which of the parameters.
    pub fn partition(&self, architecture: &Architecture, ranks: &Ranks) -> Partition {
        let (owners, sites) =
            (architecture.owners(ranks), self.sites.iter().filter(|_| !self.settings.kind.is_dense()));
        let of_sites = sites.map(|site| (site.parameters(self.lora()), architecture.owner(site, ranks)));
        Partition::new(
            ranks,
            of_sites.chain(self.slots.iter().map(|slot| (slot.len(), owners.get(&slot.name).copied()))),
        )
    }

    /// This rank's part of the space, and of the start.
    pub fn realise<B: Kernels>(
        self,
        model: &Pretrained<B>,
        seed: u64,
        monitor: &dyn Monitor,
    ) -> Result<(Space<B>, Vec<f32>)> {
        let &AdapterSettings { kind, init_mean, init_std, rank, alpha, per_matrix, normalize, .. } = self.settings;
        let Decoder { architecture, ranks, .. } = &model.decoder;
        self.start.iter().try_for_each(|start| start.check_fit(&model.identity, &self.sites, &self.slots))?;
        let partition = self.partition(architecture, ranks);
        let sites = Vec::from_iter(self.sites.iter().filter(|site| architecture.holds(site, ranks)).cloned());
        let (form, mut initial) = match kind {
            AdapterKind::Svf => {
                let noise = StandardNormal.sample_iter(stream(seed, "initial logits", &[])).take(self.size() as usize);
                let logits = noise.map(|noise: f64| (init_mean + init_std * noise) as f32).collect();
                (Form::Svf(model.factors.svf(&sites, monitor)?), partition.own(logits))
            }
            AdapterKind::Lora => (Form::Lora(Lora { rank, alpha }), Lora { rank, alpha }.initial(&sites, seed)),
            AdapterKind::Full | AdapterKind::Experts => {
                let slots = architecture.held(self.slots.clone(), ranks);
                let mut values = Vec::with_capacity(slots.iter().map(Slot::len).sum());

                for slot in &slots {
                    match self.start.as_ref().and_then(|start| start.tensors.get(&slot.name)) {
                        Some(tuned) => values.extend(tuned),
                        None => values.extend(model.factors.originals.read(&slot.name)?.to_f32()),
                    }
                }
                (Form::Full(Full { kind, slots, storage: model.decoder.storage }), values)
            }
            AdapterKind::Mix => {
                let weights = self
                    .settings
                    .weights
                    .clone()
                    .unwrap_or_else(|| vec![1.0 / self.experts.len() as f64; self.experts.len()]);
                let set: Vec<f32> = weights.into_iter().map(|weight| weight as f32).collect();
                let space = model.mixes(&self.experts, Blend { per_matrix, normalize }, monitor)?;
                (space.form, set.repeat(if per_matrix { self.sites.len() } else { 1 }))
            }
        };
        if let Some(start) = self.start.as_ref().filter(|_| !kind.is_dense()) {
            initial = start.flatten(&sites);
        }
        if let Some(spec) = &self.critic {
            let earlier = self.start.and_then(|start| start.critic.as_ref());
            initial.extend(earlier.map_or_else(|| Ok(spec.initial(seed)), |critic| critic.parameters())?);
        }
        let spread = (ranks.experts.size > 1).then_some(Spread { sites: self.sites, slots: self.slots, partition });
        Ok((Space { critic: self.critic, spread, ..model.space(sites, form) }, initial))
    }
}

/// Those of `all` that `adapter.targets` names. A name that finds nothing is a mistake, though PEFT would pass over it.
fn targeted(config: &Config, all: Vec<Site>) -> Result<Vec<Site>> {
    let targets = &config.settings.adapter.targets;
    let parts = Vec::from_iter(BTreeSet::from_iter(all.iter().map(Site::part)));
    let stray = match targets {
        Targets::Names(names) => names.iter().find(|name| !all.iter().any(|site| site.is_called(name))),
        _ => None,
    };
    if let Some(name) = stray {
        return Err(config.fault(
            "adapter.targets",
            format!("the chosen layers have no matrix `{name}`"),
            suggest(name, &parts),
        ));
    }
    Some(targets.choose(all.iter().cloned())).filter(|sites| !sites.is_empty()).ok_or_else(|| {
        let remedy = format!("list some of {}, or match whole names such as `{}`", parts.join(", "), all[0].name);
        config.fault("adapter.targets", "it finds no matrix", remedy)
    })
}

fn is_in_layers(layers: &Option<Vec<usize>>, layer: Option<usize>) -> bool {
    layers.as_ref().is_none_or(|layers| layer.is_some_and(|layer| layers.contains(&layer)))
}
