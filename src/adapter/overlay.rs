//! Adapters as a forward pass sees them.

use std::collections::HashMap;
use std::sync::Arc;

use burn_tensor::Tensor;

use super::critic::Critic;
use super::{Dropout, Site};
use crate::backend::ops::{self, LowRank};
use crate::backend::{Gradient, Kernels, Part, Rows, Rule, indices};

/// One adapter, or a population of them whose members each serve some rows of a batch. The default changes nothing.
#[derive(Clone)]
pub struct Overlay<B: Kernels> {
    /// By the site's name.
    pub(super) stretches: HashMap<String, Stretch<B>>,
    /// The members' factors side by side. A member's row of `gates` is its scale at its own ranks, and else 0.
    pub(super) low_ranks: HashMap<String, LowRank<B>>,
    /// Replacements, by the tensor's name.
    pub(super) matrices: HashMap<String, Part<B, B::Weight>>,
    pub(super) vectors: HashMap<String, Part<B>>,
    pub critic: Option<Critic<B>>,
    /// Whether it stands for the untouched model. A rank's part of an adapter may be empty without doing so.
    pub is_base: bool,
    /// `None` unless it is being trained.
    pub(super) training: Option<Training<B>>,
}

#[derive(Clone)]
pub(super) struct Training<B: Kernels> {
    /// In the order of the parameters.
    pub gradients: Vec<Gradient<B>>,
    pub first_layer: usize,
    pub dropout: Option<Dropout>,
}

#[derive(Clone)]
pub(super) struct Stretch<B: Kernels> {
    pub basis: B::Weight,
    /// A row of `ρ - 1` for each member.
    pub deltas: Part<B>,
}

/// For each row of a batch, its member of the overlay and the key of its random draws.
pub struct Callers {
    pub members: Vec<u32>,
    pub keys: Arc<[u64]>,
}

impl Callers {
    pub fn of_rows(&self, rows: &[u32]) -> Self {
        let rows = rows.iter().map(|&row| row as usize);
        Self {
            members: rows.clone().map(|row| self.members[row]).collect(),
            keys: rows.map(|row| self.keys[row]).collect(),
        }
    }
}

impl<B: Kernels> Default for Overlay<B> {
    fn default() -> Self {
        Self {
            stretches: HashMap::new(),
            low_ranks: HashMap::new(),
            matrices: HashMap::new(),
            vectors: HashMap::new(),
            critic: None,
            is_base: true,
            training: None,
        }
    }
}

impl<B: Kernels> Overlay<B> {
    /// Makes a part of `value`, with the next of the gradients if the overlay is being trained.
    pub(super) fn part<V>(&mut self, value: V, shape: [usize; 2]) -> Part<B, V> {
        let gradient = self.training.as_mut().map(|training| training.gradients.push_mut(Gradient::new(shape)).clone());
        Part::new(value, gradient)
    }

    /// No backward pass need go below it.
    pub fn first_trained_layer(&self) -> usize {
        self.training.as_ref().map_or(0, |training| training.first_layer)
    }

    /// The matrix that stands for the model's `own` of this name.
    pub fn matrix<'a>(&'a self, name: &str, own: &'a Part<B, B::Weight>) -> &'a Part<B, B::Weight> {
        self.matrices.get(name).unwrap_or(own)
    }

    pub fn vector(&self, name: &str, own: &Rows<B>) -> Part<B> {
        self.vectors.get(name).cloned().unwrap_or_else(|| Part::frozen(own.clone()))
    }

    /// `x W'ᵀ`, where `W'` is the `weight` of `site` as adapted by each row's member.
    pub fn linear(&self, site: &Site, weight: &Part<B, B::Weight>, x: Rows<B>, rows: &Callers) -> Ruled<B> {
        let by_row = |table: &Rows<B>| match table.dims() {
            [1, _] => table.clone(),
            _ => table.clone().select(0, indices(&rows.members, &table.device())),
        };
        let product = |x| {
            let Some(term) = self.low_ranks.get(&site.name) else { return boxed(ops::product(x, weight)) };
            let mut term = LowRank { gates: by_row(&term.gates), ..term.clone() };
            if let Some(dropout) = self.training.as_ref().and_then(|training| training.dropout) {
                let (site, keys) = (site.clone(), Arc::clone(&rows.keys));
                term.mask = Some(Arc::new(move || dropout.mask(&site, &keys)));
            }
            boxed(ops::product_with(x, weight, term))
        };
        let Some(Stretch { basis, deltas }) = self.stretches.get(&site.name) else { return product(x) };
        let stretch = |x| boxed(ops::stretch(x, basis, Part { value: by_row(&deltas.value), ..deltas.clone() }));
        if site.is_tall() { followed(stretch(x), product) } else { followed(product(x), stretch) }
    }

    /// Whether it can be a member of [`Self::joined`].
    pub fn is_light(&self) -> bool {
        self.matrices.is_empty() && self.vectors.is_empty() && self.critic.is_none()
    }

    /// A population of single adapters of any light kinds and on any matrices. What a member does not adapt gets exact zeros added.
    pub fn joined(members: &[Self]) -> Self {
        let mut all = Self { is_base: false, ..Self::default() };
        for (name, Stretch { basis, deltas }) in members.iter().flat_map(|member| &member.stretches) {
            all.stretches.entry(name.clone()).or_insert_with(|| {
                let row = |member: &Self| {
                    member.stretches.get(name).map_or_else(|| deltas.value.zeros_like(), |own| own.deltas.value.clone())
                };
                Stretch {
                    basis: basis.clone(),
                    deltas: Part::frozen(Tensor::cat(members.iter().map(row).collect(), 0)),
                }
            });
        }
        for name in members.iter().flat_map(|member| member.low_ranks.keys()) {
            all.low_ranks.entry(name.clone()).or_insert_with(|| {
                let terms = Vec::from_iter(
                    members.iter().enumerate().filter_map(|(index, member)| Some((index, member.low_ranks.get(name)?))),
                );
                let side_by_side = |part: &dyn Fn(usize, &LowRank<B>) -> Rows<B>, axis| {
                    Tensor::cat(terms.iter().map(|&(index, term)| part(index, term)).collect(), axis)
                };
                let gates = |own: usize, term: &LowRank<B>| {
                    Tensor::cat(
                        (0..members.len()).map(|member| term.gates.clone() * f32::from(member == own)).collect(),
                        0,
                    )
                };
                LowRank {
                    down: Part::frozen(side_by_side(&|_, term| term.down.value.clone(), 1)),
                    up: Part::frozen(side_by_side(&|_, term| term.up.value.clone(), 0)),
                    gates: side_by_side(&gates, 1),
                    mask: None,
                }
            });
        }
        all
    }
}

/// An output, and what takes its gradient back to the input.
pub type Ruled<B> = (Rows<B>, Box<dyn Rule<B, 1>>);

fn boxed<B: Kernels>((y, rule): (Rows<B>, impl Rule<B, 1>)) -> Ruled<B> {
    (y, Box::new(rule))
}

fn followed<B: Kernels>((middle, first): Ruled<B>, next: impl FnOnce(Rows<B>) -> Ruled<B>) -> Ruled<B> {
    let (y, second) = next(middle);
    boxed((y, move |grad| {
        let [grad] = second(grad);
        first(grad)
    }))
}
