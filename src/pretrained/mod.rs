//! A loaded model, and the overlays that adapters make on it.

mod files;

use std::sync::OnceLock;

pub use files::{HEADS_UNUSED, ModelFiles};

use crate::adapter::critic::{Critic, StoredCritic};
use crate::adapter::{Adapter, AdapterKind, BaseModel, Blend, Factors, Form, Full, Overlay, Site, Space, Usage};
use crate::backend::{Kernels, Storage};
use crate::data::Tokenizer;
use crate::error::Result;
use crate::model::Decoder;
use crate::monitor::Monitor;

/// A loaded model.
pub struct Pretrained<B: Kernels> {
    pub identity: BaseModel,
    pub decoder: Decoder<B>,
    pub tokenizer: Tokenizer,
    /// As [`ModelFiles::usage`].
    pub usage: Usage,
    pub factors: Factors<B>,
    /// The checkpoint's own value heads. They can be as large as the model, so they are loaded only to steer.
    critic: Option<(StoredCritic, OnceLock<Critic<B>>)>,
}

impl<B: Kernels> Pretrained<B> {
    /// As [`ModelFiles::critic_with`].
    pub fn critic_with<'a>(&'a self, adapter: Option<&'a Adapter>) -> Option<&'a StoredCritic> {
        adapter.map_or(self.critic.as_ref().map(|(stored, _)| stored), |adapter| adapter.critic.as_ref())
    }

    /// [`Self::overlay`] with the value heads, if there are any.
    pub fn steering(&self, adapter: Option<&Adapter>, monitor: &dyn Monitor) -> Result<Overlay<B>> {
        let (mut overlay, Decoder { architecture, storage, device, ranks, .. }) =
            (self.overlay(adapter, monitor)?, &self.decoder);
        overlay.critic = match (adapter.map(|adapter| &adapter.critic), &self.critic) {
            (Some(Some(stored)), _) => {
                stored.check_fit(architecture.hidden, architecture.vocabulary)?;
                Some(stored.load(Storage::F32, &ranks.model, device)?)
            }
            (None, Some((stored, loaded))) => {
                let critic = loaded.get().cloned().map_or_else(|| stored.load(*storage, &ranks.model, device), Ok)?;
                Some(loaded.get_or_init(|| critic).clone())
            }
            _ => None,
        };
        Ok(overlay)
    }

    /// The overlay for an adapter of this model, or for the model as it is.
    pub fn overlay(&self, adapter: Option<&Adapter>, monitor: &dyn Monitor) -> Result<Overlay<B>> {
        let Some(adapter) = adapter else { return Ok(Overlay::default()) };
        let Decoder { architecture, ranks, storage, device, .. } = &self.decoder;
        if adapter.manifest.kind.is_dense() {
            architecture.check_experts(adapter)?;
            let mut slots = architecture.tensors();
            adapter.check_fit(&self.identity, &[], &slots)?;
            slots.retain(|slot| adapter.tensors.contains_key(&slot.name));
            let slots = architecture.held(slots, ranks);
            let values: Vec<&[f32]> = slots.iter().map(|slot| &adapter.tensors[&slot.name][..]).collect();
            let mut overlay = Overlay::default();
            overlay.is_base = false;
            Full { kind: adapter.manifest.kind, slots, storage: *storage }.cover(&mut overlay, &values, ranks, device);
            return Ok(overlay);
        }
        let mut sites = Vec::from_iter(architecture.sites().filter(|site| adapter.adapts(site)));
        adapter.check_fit(&self.identity, &sites, &[])?;
        architecture.check_table_copies(adapter, &self.factors.originals)?;
        sites.retain(|site| architecture.holds(site, ranks));
        let parameters = adapter.flatten(&sites);
        let form = match adapter.manifest.lora {
            Some(lora) => Form::Lora(lora),
            None => Form::Svf(self.factors.svf(&sites, monitor)?),
        };
        Ok(self.space(sites, form).overlay(&parameters))
    }

    pub fn space(&self, sites: Vec<Site>, form: Form<B>) -> Space<B> {
        Space { sites, form, spread: None, critic: None, device: self.decoder.device.clone() }
    }

    /// The mixes of named experts, on every matrix that any of them adapts.
    pub fn mixes(&self, experts: &[(String, Adapter)], blend: Blend, monitor: &dyn Monitor) -> Result<Space<B>> {
        let sites = Adapter::stretched(
            &Vec::from_iter(experts.iter().map(|(_, expert)| expert)),
            self.decoder.architecture.sites(),
        );
        for (name, _) in experts.iter().filter(|(_, expert)| expert.critic.is_some()) {
            monitor.warning(&format!("the value heads of {name} are no part of the mix"));
        }
        let logits = experts.iter().map(|(name, expert)| match expert.manifest.kind {
            AdapterKind::Svf => {
                expert.check_fit(&self.identity, &sites, &[]).map(|()| (name.clone(), expert.flatten(&sites)))
            }
            AdapterKind::Lora => Err(expert.fault("a LoRA cannot be mixed", "mix only experts of kind svf")),
            _ => Err(expert.fault("it replaces whole tensors, and cannot be mixed", "mix only experts of kind svf")),
        });
        let (logits, svf) = (logits.collect::<Result<Vec<_>>>()?, self.factors.svf(&sites, monitor)?);
        let mix = svf.mix(&logits, blend);
        Ok(self.space(sites, Form::Mix(svf, mix)))
    }
}
