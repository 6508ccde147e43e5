//! Full tuning: f32 replacements for whole tensors, which a forward pass sees in the model's own precision.

use std::ops::Range;

use rayon::prelude::*;

use super::{AdapterKind, Overlay};
use crate::backend::{Kernels, Matrix, Part, Storage, from_host};
use crate::distributed::{Group, Ranks};

/// A matrix or a vector of a model.
#[derive(Debug, Clone)]
pub struct Slot {
    /// As in the checkpoint.
    pub name: String,
    /// `None` outside the blocks.
    pub layer: Option<usize>,
    pub shape: Vec<usize>,
}

impl Slot {
    /// The ranks that each hold some of its rows, if it is a matrix.
    pub fn sharers<'a>(&self, ranks: &'a Ranks) -> &'a Group {
        if self.layer.is_some() { &ranks.tensor } else { &ranks.model }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }
}

/// The parameters are the tensors' values, one after another.
pub struct Full {
    /// One of the dense kinds.
    pub kind: AdapterKind,
    pub slots: Vec<Slot>,
    pub storage: Storage,
}

impl Full {
    /// Each tensor, with its place among the parameters.
    pub(super) fn ranges(&self) -> impl Iterator<Item = (&Slot, Range<usize>)> {
        self.slots.iter().scan(0, |end, slot| {
            *end += slot.len();
            Some((slot, *end - slot.len()..*end))
        })
    }

    /// `values` has an entry for each slot.
    pub fn cover<B: Kernels>(&self, overlay: &mut Overlay<B>, values: &[&[f32]], ranks: &Ranks, device: &B::Device) {
        let pack = |(slot, values): (&Slot, &&[f32])| match slot.shape[..] {
            [_, columns] => Some(Part::<B, _>::shared(
                Matrix::from_f32(values.to_vec(), columns),
                self.storage,
                slot.sharers(ranks),
                device,
            )),
            _ => None,
        };
        let matrices: Vec<_> = self.slots.par_iter().zip(values).map(pack).collect();
        for ((slot, values), matrix) in self.slots.iter().zip(values).zip(matrices) {
            if let Some(matrix) = matrix {
                let part = Part { cut: matrix.cut, ..overlay.part(matrix.value, [slot.shape[0], slot.shape[1]]) };
                overlay.matrices.insert(slot.name.clone(), part);
            } else {
                let part = overlay.part(from_host(values.to_vec(), slot.len(), device), [1, slot.len()]);
                overlay.vectors.insert(slot.name.clone(), part);
            }
        }
    }
}
