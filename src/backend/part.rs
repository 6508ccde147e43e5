//! Tensors that an operation uses beside its activations, and where their gradients go.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn_tensor::backend::Backend;
use burn_tensor::{IndexingUpdateOp, Tensor};

use super::{Kernels, Matrix, Rows, Storage, from_host, indices, to_host};
use crate::distributed::Group;

/// A weight, a gain or a factor. It is trained if it has somewhere to put a gradient.
#[derive(Clone)]
pub struct Part<B: Backend, V = Rows<B>> {
    pub value: V,
    pub gradient: Option<Gradient<B>>,
    /// If this is only some rows of a matrix. Such a part is never trained.
    pub cut: Option<Cut>,
}

/// The ranks that share out a matrix of this many rows.
#[derive(Clone)]
pub struct Cut {
    ranks: Group,
    rows: usize,
}

impl Cut {
    /// `None` for one rank, or if some would get no row.
    pub fn new(ranks: &Group, rows: usize) -> Option<Self> {
        (2..=rows).contains(&ranks.size).then(|| Self { ranks: ranks.clone(), rows })
    }

    pub fn own(&self) -> Range<usize> {
        self.ranks.part(self.rows)
    }
}

/// The ranks' columns, side by side.
pub fn joined<B: Backend>(own: Rows<B>, ranks: &Group) -> Rows<B> {
    let ([rows, _], device) = (own.dims(), own.device());
    let (parts, mut all) = (ranks.gather_values(&to_host(own)), Vec::new());
    for row in 0..rows {
        parts.iter().for_each(|part| all.extend_from_slice(&part[row * part.len() / rows..][..part.len() / rows]));
    }
    let width = all.len() / rows;
    from_host(all, width, &device)
}

impl<B: Backend, V> Part<B, V> {
    pub fn new(value: V, gradient: Option<Gradient<B>>) -> Self {
        Self { value, gradient, cut: None }
    }

    pub fn frozen(value: V) -> Self {
        Self::new(value, None)
    }
}

/// Each output is one rank's whole sum, so a cut changes no bit of a result.
impl<B: Kernels> Part<B, B::Weight> {
    /// This rank's rows of a frozen matrix.
    pub fn shared(matrix: Matrix, storage: Storage, ranks: &Group, device: &B::Device) -> Self {
        let cut = Cut::new(ranks, matrix.rows);
        let own = cut.iter().fold(matrix, |matrix, cut| matrix.only(cut.own()));
        Self { value: B::weight(own, storage, device), gradient: None, cut }
    }

    /// `x Wᵀ`.
    pub fn project(&self, x: Rows<B>) -> Rows<B> {
        self.cut.iter().fold(B::project(x, &self.value), |own, cut| joined(own, &cut.ranks))
    }

    pub fn rows(&self, wanted: &[u32]) -> Rows<B> {
        let Some(cut) = &self.cut else { return B::weight_rows(&self.value, wanted) };
        let own = cut.own();
        let nearest = wanted.iter().map(|&row| ((row as usize).clamp(own.start, own.end - 1) - own.start) as u32);
        let found = B::weight_rows(&self.value, &Vec::from_iter(nearest));
        let ([_, width], device, mut values) = (found.dims(), found.device(), to_host(found));
        for (values, _) in values.chunks_mut(width).zip(wanted).filter(|&(_, &row)| !own.contains(&(row as usize))) {
            values.fill(0.0);
        }
        cut.ranks.sum(&mut values);
        from_host(values, width, &device)
    }
}

/// A sum that backward passes add to, however many a step takes. Clones share it.
#[derive(Clone)]
pub struct Gradient<B: Backend> {
    sum: Arc<Mutex<Option<Rows<B>>>>,
    shape: [usize; 2],
    /// If there are any, what is added has only these rows of the whole.
    rows: Option<Arc<[u32]>>,
}

impl<B: Backend> Gradient<B> {
    pub fn new(shape: [usize; 2]) -> Self {
        Self { sum: Arc::default(), shape, rows: None }
    }

    /// The gradient of some rows of the same tensor, which may repeat.
    pub fn of_rows(&self, rows: &[u32]) -> Self {
        Self { rows: Some(rows.into()), ..self.clone() }
    }

    fn sum(&self) -> MutexGuard<'_, Option<Rows<B>>> {
        self.sum.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, term: Rows<B>) {
        self.add_with(|sum| sum.into_iter().fold(term, |term, sum| sum + term));
    }

    /// `add` is given the sum so far, so that a large term need never exist on its own.
    pub fn add_with(&self, add: impl FnOnce(Option<Rows<B>>) -> Rows<B>) {
        // The lock is not held during `add`, whose thread may be lent to other work meanwhile.
        let before = self.sum().take();
        let after = match &self.rows {
            None => add(before),
            Some(rows) => {
                let term = add(None);
                let whole = before.unwrap_or_else(|| Tensor::zeros(self.shape, &term.device()));
                whole.select_assign(0, indices(rows, &term.device()), term, IndexingUpdateOp::Add)
            }
        };
        *self.sum() = Some(after);
    }

    /// The sum, which starts again from nothing.
    pub fn take(&self, device: &B::Device) -> Rows<B> {
        self.sum().take().unwrap_or_else(|| Tensor::zeros(self.shape, device))
    }
}
