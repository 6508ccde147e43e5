//! A kind of adapter on chosen matrices, as a space of flat vectors that any method can move in.

use burn_autodiff::grads::Gradients;
use burn_tensor::Tensor;
use rayon::prelude::*;
use serde_json::{Value, json};

use super::{Adapter, BaseModel, Lora, Mix, Overlay, Site, Svf};
use crate::backend::{Kernels, Recorded, to_host};

/// In every space, the vector of zeros is exactly the base model.
pub struct Space<B: Kernels> {
    pub sites: Vec<Site>,
    pub form: Form<B>,
    pub device: B::Device,
}

pub enum Form<B: Kernels> {
    Svf(Svf<B>),
    Mix(Svf<B>, Mix),
    Lora(Lora),
}

impl<B: Kernels> Space<B> {
    pub fn overlay(&self, parameters: &[f32]) -> Overlay<B> {
        self.population(&[parameters])
    }

    /// An overlay in which a sequence's member number picks its adapter.
    pub fn population(&self, members: &[&[f32]]) -> Overlay<B> {
        match &self.form {
            Form::Svf(svf) => svf.overlay(members, &self.device, |deltas| deltas),
            Form::Mix(svf, mix) => {
                let logits: Vec<Vec<f32>> = members.par_iter().map(|weights| mix.logits(weights)).collect();
                svf.overlay(&Vec::from_iter(logits.iter().map(Vec::as_slice)), &self.device, |deltas| deltas)
            }
            Form::Lora(lora) => lora.population(&self.sites, members, &self.device),
        }
    }

    /// An overlay whose use is recorded, for [`Self::gradient`].
    pub fn trainable(&self, parameters: &[f32]) -> Overlay<B, Recorded<B>> {
        let leaf = |deltas| Tensor::from_inner(deltas).require_grad();
        match &self.form {
            Form::Svf(svf) => svf.overlay(&[parameters], &self.device, leaf),
            Form::Mix(svf, mix) => svf.overlay(&[&mix.logits(parameters)], &self.device, leaf),
            Form::Lora(lora) => lora.trainable(&self.sites, parameters, &self.device),
        }
    }

    /// The gradient of the parameters from a backward pass through `overlay`.
    pub fn gradient(&self, parameters: &[f32], overlay: &Overlay<B, Recorded<B>>, gradients: &Gradients) -> Vec<f32> {
        let leaves = self.sites.iter().flat_map(|site| overlay.changes[&site.name].leaves());
        let rows = leaves
            .map(|leaf| leaf.grad(gradients).unwrap_or_else(|| leaf.clone().inner().zeros_like()).reshape([1, -1]));
        let of_leaves = to_host(Tensor::cat(rows.collect(), 1));
        match &self.form {
            Form::Svf(svf) => svf.gradient(parameters, &of_leaves),
            Form::Mix(svf, mix) => mix.gradient(parameters, &svf.gradient(&mix.logits(parameters), &of_leaves)),
            Form::Lora(_) => of_leaves,
        }
    }

    /// The experts' weights, if this is a mix.
    pub fn weights(&self, parameters: &[f32]) -> Option<Value> {
        let Form::Mix(_, mix) = &self.form else { return None };
        Some(mix.describe(parameters))
    }

    /// The adapter to save. That of a mix is an ordinary expert, which needs none of its ingredients.
    pub fn adapter(&self, model: &BaseModel, parameters: &[f32]) -> Adapter {
        let mut adapter = match &self.form {
            Form::Svf(_) => Adapter::new(model, None, &self.sites, parameters),
            Form::Mix(_, mix) => Adapter::new(model, None, &self.sites, &mix.logits(parameters)),
            Form::Lora(lora) => Adapter::new(model, Some(*lora), &self.sites, parameters),
        };
        adapter.manifest.made_from = self.weights(parameters).map(|weights| json!({ "mix": weights }));
        adapter
    }
}
