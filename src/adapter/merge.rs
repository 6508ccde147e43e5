//! An adapter's change to one matrix as a product of two factors on the host, which is how it leaves Temper.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, Par};

use super::{Adapter, AdapterKind, BaseWeights, TargetModule};
use crate::backend::SvfMask;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// `up · down`, to be added to a matrix.
pub struct DeltaWeight {
    /// `[outputs, rank]`.
    up: Mat<f32>,
    /// `[rank, inputs]`.
    down: Mat<f32>,
    /// The squared size of what a cut in rank kept and of what it left out. A LoRA is never cut, and has zeros.
    pub squares: [f64; 2],
}

/// On one thread, so that the bits do not depend on the pool.
fn product(a: MatRef<f32>, b: MatRef<f32>) -> Mat<f32> {
    let mut out = Mat::zeros(a.nrows(), b.ncols());
    matmul(&mut out, Accum::Replace, a, b, 1.0, Par::Seq);
    out
}

impl DeltaWeight {
    /// That of an expert or a LoRA which adapts `site`. An expert keeps the `most` directions that it changes most,
    /// which is the best that any product of that rank can do.
    pub fn of(
        adapter: &Adapter,
        site: &TargetModule,
        originals: &BaseWeights,
        most: usize,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let (values, &TargetModule { out_features: outputs, in_features: inputs, .. }) =
            (adapter.tensors_for(site), site);
        if let (AdapterKind::Lora, Some(lora)) = (adapter.manifest.kind, adapter.manifest.lora) {
            let up = Mat::from_fn(outputs, lora.rank, |row, column| lora.scale() * values[1][row * lora.rank + column]);
            let down = MatRef::from_row_major_slice(values[0], lora.rank, inputs).to_owned();
            return Ok(Self { up, down, squares: [0.0; 2] });
        }

        let ((singular, basis), side) = (originals.decomposed(site, monitor)?, site.num_singular_values());
        let delta: Vec<f64> = SvfMask::new(&singular, values[0]).delta().collect();
        let square = |index: &usize| (delta[*index] * f64::from(singular[*index])).powi(2);
        let mut kept = Vec::from_iter(0..side);
        kept.sort_by(|a, b| square(b).total_cmp(&square(a)));
        let lost = kept.split_off(most.min(side));
        let squares = [&kept, &lost].map(|part| part.iter().map(square).sum());

        let vectors = Mat::from_fn(kept.len(), side, |row, column| basis[kept[row] * side + column]);
        let scaled = Mat::from_fn(side, kept.len(), |row, column| vectors[(column, row)] * delta[kept[column]] as f32);
        let weight = originals.read(&site.weight_name())?.to_f32();
        let weight = MatRef::from_row_major_slice(&weight, outputs, inputs);
        Ok(match site.is_tall() {
            true => Self { up: product(weight, scaled.as_ref()), down: vectors, squares },
            false => Self { up: scaled, down: product(vectors.as_ref(), weight), squares },
        })
    }

    pub fn add_to(&self, weight: &mut [f32]) {
        let weight = MatMut::from_row_major_slice_mut(weight, self.up.nrows(), self.down.ncols());
        matmul(weight, Accum::Add, &self.up, &self.down, 1.0, Par::Seq);
    }

    /// LoRA's `A` and `B` row by row, filled up with zeros to this rank, for a scale of 1.
    pub fn factors(&self, rank: usize) -> [Vec<f32>; 2] {
        let rows = |factor: &Mat<f32>, rows: usize, columns: usize| {
            let value =
                |row, column| if row < factor.nrows() && column < factor.ncols() { factor[(row, column)] } else { 0.0 };
            (0..rows * columns).map(|index| value(index / columns, index % columns)).collect()
        };
        [rows(&self.down, rank, self.down.ncols()), rows(&self.up, self.up.nrows(), rank)]
    }
}
