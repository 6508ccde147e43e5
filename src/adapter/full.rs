//! Full tuning: f32 replacements for whole tensors, which a forward pass sees in the model's own precision.

use std::ops::Range;

use rayon::prelude::*;

use super::Overlay;
use crate::backend::{Kernels, Matrix, Storage, from_host};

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
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }
}

/// The parameters are the tensors' values, one after another.
pub struct Full {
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
    pub fn cover<B: Kernels>(&self, overlay: &mut Overlay<B>, values: &[&[f32]], device: &B::Device) {
        let pack = |(slot, values): (&Slot, &&[f32])| match slot.shape[..] {
            [_, columns] => Some(B::weight(Matrix::from_f32(values.to_vec(), columns), self.storage, device)),
            _ => None,
        };
        let matrices: Vec<_> = self.slots.par_iter().zip(values).map(pack).collect();
        for ((slot, values), matrix) in self.slots.iter().zip(values).zip(matrices) {
            if let Some(matrix) = matrix {
                let part = overlay.part(matrix, [slot.shape[0], slot.shape[1]]);
                overlay.matrices.insert(slot.name.clone(), part);
            } else {
                let part = overlay.part(from_host(values.to_vec(), slot.len(), device), [1, slot.len()]);
                overlay.vectors.insert(slot.name.clone(), part);
            }
        }
    }
}
