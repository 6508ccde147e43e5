//! Tensors that an operation uses beside its activations, and where their gradients go.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn_tensor::backend::Backend;
use burn_tensor::{IndexingUpdateOp, Tensor};

use super::{Rows, indices};

/// A weight, a gain or a factor. It is trained if it has somewhere to put a gradient.
#[derive(Clone)]
pub struct Part<B: Backend, V = Rows<B>> {
    pub value: V,
    pub gradient: Option<Gradient<B>>,
}

impl<B: Backend, V> Part<B, V> {
    pub fn frozen(value: V) -> Self {
        Self { value, gradient: None }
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
