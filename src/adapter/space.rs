//! A kind of adapter on chosen matrices, as a space of flat vectors that any method can move in.

use std::collections::HashMap;
use std::ops::Range;

use rayon::prelude::*;
use serde_json::{Value, json};

use super::critic::{Critic, CriticSpec, StoredCritic};
use super::overlay::Training;
use super::{Adapter, BaseModel, Dropout, Full, Lora, Mix, Originals, Overlay, Site, Slot, Svf};
use crate::backend::{Kernels, to_host};
use crate::distributed::{Group, Partition, Ranks};
use crate::error::Result;

pub struct Space<B: Kernels> {
    /// Those that this rank holds, as is everything in the form.
    pub sites: Vec<Site>,
    pub form: Form<B>,
    /// The whole adapter, if other ranks hold some of it.
    pub spread: Option<Spread>,
    /// Its parameters follow those of the form.
    pub critic: Option<CriticSpec>,
    pub device: B::Device,
}

/// An adapter whose experts are spread over several ranks.
pub struct Spread {
    pub sites: Vec<Site>,
    pub slots: Vec<Slot>,
    pub partition: Partition,
}

pub enum Form<B: Kernels> {
    Svf(Svf<B>),
    Mix(Svf<B>, Mix),
    Lora(Lora),
    Full(Full),
}

impl<B: Kernels> Space<B> {
    pub fn overlay(&self, parameters: &[f32]) -> Overlay<B> {
        self.population(&[parameters])
    }

    /// An overlay in which a sequence's member number picks its adapter. Full tuning allows only one.
    pub fn population(&self, members: &[&[f32]]) -> Overlay<B> {
        self.cover(Overlay::default(), members)
    }

    /// An overlay that backward passes leave their gradients in, for [`Self::gradient`].
    pub fn trainable(&self, parameters: &[f32], dropout: Option<Dropout>) -> Overlay<B> {
        let (sites, slots) = self.whole();
        let first_layer = match &self.form {
            Form::Full(_) => slots.iter().map(|slot| slot.layer.unwrap_or(0)).min(),
            _ => sites.iter().map(|site| site.layer).min(),
        };
        let training = Training { gradients: Vec::new(), first_layer: first_layer.unwrap_or(usize::MAX), dropout };
        self.cover(Overlay { training: Some(training), ..Overlay::default() }, &[parameters])
    }

    /// What is adapted, on whichever rank.
    fn whole(&self) -> (&[Site], &[Slot]) {
        match (&self.spread, &self.form) {
            (Some(spread), _) => (&spread.sites, &spread.slots),
            (None, Form::Full(full)) => (&self.sites, &full.slots),
            (None, _) => (&self.sites, &[]),
        }
    }

    pub fn partition(&self) -> Partition {
        self.spread.as_ref().map(|spread| spread.partition.clone()).unwrap_or_default()
    }

    /// The parameters of the form, and those of the critic.
    pub fn split<'a>(&self, parameters: &'a [f32]) -> (&'a [f32], &'a [f32]) {
        parameters.split_at(parameters.len() - self.critic.as_ref().map_or(0, CriticSpec::len))
    }

    fn cover(&self, mut overlay: Overlay<B>, members: &[&[f32]]) -> Overlay<B> {
        let (of_critic, is_trained) = (self.split(members[0]).1, overlay.training.is_some());
        overlay.is_base = false;
        overlay.critic = self.critic.as_ref().map(|spec| Critic::new(spec, of_critic, is_trained, &self.device));
        let members = &Vec::from_iter(members.iter().map(|member| self.split(member).0));
        match &self.form {
            Form::Svf(svf) => svf.cover(&mut overlay, members, &self.device),
            Form::Mix(svf, mix) => {
                let logits: Vec<Vec<f32>> = members.par_iter().map(|weights| mix.logits(weights)).collect();
                svf.cover(&mut overlay, &Vec::from_iter(logits.iter().map(Vec::as_slice)), &self.device);
            }
            Form::Lora(lora) => lora.cover(&mut overlay, &self.sites, members, &self.device),
            Form::Full(full) => {
                let values: Vec<&[f32]> = full.ranges().map(|(_, range)| &members[0][range]).collect();
                full.cover(&mut overlay, &values, &Ranks::default(), &self.device);
            }
        }
        overlay
    }

    /// The gradient of the parameters, from all backward passes through `overlay`. It ends before a critic's targets.
    pub fn gradient(&self, parameters: &[f32], overlay: Overlay<B>) -> Vec<f32> {
        let (mut of_parts, parameters) = (Vec::with_capacity(parameters.len()), self.split(parameters).0);
        for gradient in overlay.training.into_iter().flat_map(|training| training.gradients) {
            let sum = gradient.take(&self.device);
            of_parts.extend(to_host(if let Form::Lora(_) = self.form { sum.transpose() } else { sum }));
        }
        let mut gradient = match &self.form {
            Form::Svf(svf) => svf.gradient(parameters, &of_parts),
            Form::Mix(svf, mix) => mix.gradient(parameters, &svf.gradient(&mix.logits(parameters), &of_parts)),
            Form::Lora(_) | Form::Full(_) => of_parts,
        };
        overlay.critic.iter().for_each(|critic| critic.take_gradients(&mut gradient, &self.device));
        gradient
    }

    /// The `len` parameters that give exactly the base model.
    pub fn base(&self, len: usize, originals: &Originals) -> Result<Vec<f32>> {
        let mut parameters = vec![0.0; len];
        if let Form::Full(full) = &self.form {
            for (slot, range) in full.ranges() {
                parameters[range].copy_from_slice(&originals.read(&slot.name)?.to_f32());
            }
        }
        Ok(parameters)
    }

    /// Those of the form's `len` parameters that weight decay shrinks: all but gains and biases.
    pub fn decayed(&self, len: usize) -> Vec<Range<usize>> {
        match &self.form {
            Form::Full(full) => {
                full.ranges().filter(|(slot, _)| slot.shape.len() > 1).map(|(_, range)| range).collect()
            }
            _ => std::iter::once(0..len).collect(),
        }
    }

    /// The `ρ - 1` of each matrix whose singular values are changed, on whichever of the `ranks` that share the experts.
    pub fn stretches(&self, parameters: &[f32], ranks: &Group) -> Vec<(&Site, Vec<f64>)> {
        let own = match &self.form {
            Form::Svf(svf) => svf.deltas(parameters),
            Form::Mix(svf, mix) => svf.deltas(&mix.logits(self.split(parameters).0)),
            Form::Lora(_) | Form::Full(_) => Vec::new(),
        };
        let mut all: HashMap<String, Vec<f64>> = ranks.gather(own).into_iter().collect();
        self.whole().0.iter().filter_map(|site| Some((site, all.remove(&site.name)?))).collect()
    }

    /// The experts' weights, if this is a mix.
    pub fn weights(&self, parameters: &[f32]) -> Option<Value> {
        let Form::Mix(_, mix) = &self.form else { return None };
        Some(mix.describe(self.split(parameters).0))
    }

    /// The adapter to save, from the parameters of all ranks. That of a mix is an ordinary expert, which needs none of its ingredients.
    pub fn adapter(&self, model: &BaseModel, all: &[f32]) -> Adapter {
        let ((mut parameters, of_critic), (sites, slots)) = (self.split(all), self.whole());
        let mut adapter = match &self.form {
            Form::Svf(_) => Adapter::new(model, None, sites, parameters),
            Form::Mix(_, mix) => Adapter::new(model, None, sites, &mix.logits(parameters)),
            Form::Lora(lora) => Adapter::new(model, Some(*lora), sites, parameters),
            Form::Full(full) => {
                let take = |slot: &Slot| Some((slot.name.clone(), parameters.split_off(..slot.len())?.to_vec()));
                Adapter::of_tensors(model, full.kind, None, slots.iter().filter_map(take).collect())
            }
        };
        adapter.manifest.made_from = self.weights(all).map(|weights| json!({ "mix": weights }));
        adapter.critic = self.critic.as_ref().map(|spec| StoredCritic::of_parameters(spec, of_critic));
        adapter
    }
}
