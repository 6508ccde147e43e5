//! From a config's `[adapter]` to the space that is trained and the point at which training starts.

use std::path::Path;

use rand_distr::{Distribution, StandardNormal};

use crate::adapter::{Adapter, AdapterKind, Blend, Form, Lora, Site, Space};
use crate::backend::Kernels;
use crate::config::{AdapterSettings, Config};
use crate::error::Result;
use crate::model::Architecture;
use crate::monitor::Monitor;
use crate::pretrained::Pretrained;
use crate::random::stream;

/// All that can be settled before the model is loaded.
pub struct Plan<'a> {
    settings: &'a AdapterSettings,
    pub sites: Vec<Site>,
    /// The ingredients of a mix, by name.
    experts: Vec<(String, Adapter)>,
}

impl<'a> Plan<'a> {
    /// The run's own folder, `out`, may lie among the experts, and is not one of them.
    pub fn new(config: &'a Config, architecture: &Architecture, out: &Path, monitor: &dyn Monitor) -> Result<Self> {
        let (settings, count) = (&config.settings.adapter, architecture.layers());
        if let Some(layer) = settings.layers.iter().flatten().find(|&&layer| layer >= count) {
            let remedy = format!("choose layers from 0 to {}", count - 1);
            return Err(config.fault("adapter.layers", format!("the model has no layer {layer}"), remedy));
        }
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
        let experts = Adapter::load_named(folders.iter().map(Path::new))?;
        if let Some(weights) = settings.weights.as_ref().filter(|weights| weights.len() != experts.len()) {
            let names: Vec<&str> = experts.iter().map(|(name, _)| &name[..]).collect();
            let remedy = format!("give one for each of {}, in this order", names.join(", "));
            return Err(config.fault("adapter.weights", format!("there are {} weights", weights.len()), remedy));
        }
        let is_chosen = |site: &Site| match settings.kind {
            AdapterKind::Mix => experts.iter().any(|(_, expert)| expert.adapts(site)),
            _ => {
                settings.targets.include(site)
                    && settings.layers.as_ref().is_none_or(|layers| layers.contains(&site.layer))
            }
        };
        Ok(Self { settings, sites: architecture.sites().filter(is_chosen).collect(), experts })
    }

    /// The sites that need decomposing.
    pub fn stretched(&self) -> &[Site] {
        if self.settings.kind == AdapterKind::Lora { &[] } else { &self.sites }
    }

    /// The numbers that a forward pass holds for one adapter.
    pub fn size(&self) -> f64 {
        let of_site = |site: &Site| match self.settings.kind {
            AdapterKind::Lora => (site.inputs + site.outputs) as f64 * self.settings.rank as f64,
            _ => site.rank() as f64,
        };
        self.sites.iter().map(of_site).sum()
    }

    pub fn describe(&self) -> String {
        let (size, matrices) = (self.size(), self.sites.len());
        match self.settings.kind {
            AdapterKind::Svf => format!("{size} singular values of {matrices} matrices"),
            AdapterKind::Lora => format!("{size} numbers of rank {} on {matrices} matrices", self.settings.rank),
            AdapterKind::Mix => {
                format!("a mix of {}", Vec::from_iter(self.experts.iter().map(|(name, _)| &name[..])).join(", "))
            }
        }
    }

    /// A hash of the experts, which tells whether they have changed.
    pub fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for (name, values) in self.experts.iter().flat_map(|(_, expert)| &expert.tensors) {
            hasher.update(name.as_bytes()).update(bytemuck::cast_slice(values));
        }
        hasher.finalize().to_hex()[..16].to_owned()
    }

    pub fn realise<B: Kernels>(
        self,
        model: &Pretrained<B>,
        seed: u64,
        monitor: &dyn Monitor,
    ) -> Result<(Space<B>, Vec<f32>)> {
        let &AdapterSettings { kind, init_mean, init_std, rank, alpha, per_matrix, normalize, .. } = self.settings;
        let (form, initial) = match kind {
            AdapterKind::Svf => {
                let noise = StandardNormal.sample_iter(stream(seed, "initial logits", &[])).take(self.size() as usize);
                let logits = noise.map(|noise: f64| (init_mean + init_std * noise) as f32).collect();
                (Form::Svf(model.factors.svf(&self.sites, monitor)?), logits)
            }
            AdapterKind::Lora => (Form::Lora(Lora { rank, alpha }), Lora { rank, alpha }.initial(&self.sites, seed)),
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
        Ok((model.space(self.sites, form), initial))
    }
}
