//! Adapters as a forward pass sees them.

use std::collections::HashMap;
use std::sync::Arc;

use super::critic::Critic;
use super::{Dropout, Site};
use crate::backend::ops::{self, LowRank};
use crate::backend::{Gradient, Kernels, Part, Rows, Rule, indices};

/// One adapter, or a population of them whose members each serve some rows of a batch. The default changes nothing.
#[derive(Clone)]
pub struct Overlay<B: Kernels> {
    /// By the site's name.
    pub(super) changes: HashMap<String, Change<B>>,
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
pub(super) enum Change<B: Kernels> {
    /// `deltas` has a row of `ρ - 1` for each member.
    Stretch { basis: B::Weight, deltas: Part<B> },
    /// The members' factors side by side. A member's row of `gates` is its scale at its own ranks, and else 0.
    LowRank(LowRank<B>),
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
            changes: HashMap::new(),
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
        let plain = |x| boxed(ops::product(x, weight));
        let by_row = |table: &Rows<B>| match table.dims() {
            [1, _] => table.clone(),
            _ => table.clone().select(0, indices(&rows.members, &table.device())),
        };
        match self.changes.get(&site.name) {
            None => plain(x),
            Some(Change::Stretch { basis, deltas }) => {
                let stretch =
                    |x| boxed(ops::stretch(x, basis, Part { value: by_row(&deltas.value), ..deltas.clone() }));
                if site.is_tall() { followed(stretch(x), plain) } else { followed(plain(x), stretch) }
            }
            Some(Change::LowRank(term)) => {
                let mut term = LowRank { gates: by_row(&term.gates), ..term.clone() };
                if let Some(dropout) = self.training.as_ref().and_then(|training| training.dropout) {
                    let (site, keys) = (site.clone(), Arc::clone(&rows.keys));
                    term.mask = Some(Arc::new(move || dropout.mask(&site, &keys)));
                }
                boxed(ops::product_with(x, weight, term))
            }
        }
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
