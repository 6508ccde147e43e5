//! Weights as a forward pass sees them, and the accumulators that their gradients are added to.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::tensor::backend::Backend;
use burn::tensor::{IndexingUpdateOp, Tensor};

use super::{HostMatrix, TransformerOps, WeightDtype, from_host, index_tensor, to_host};
use crate::distributed::ProcessGroup;

/// A tensor or a packed weight that an operation uses beside its activations. It is trained if it has an accumulator.
#[derive(Clone)]
pub struct Param<B: Backend, V = Tensor<B, 2>> {
    pub value: V,
    pub grad: Option<GradAccumulator<B>>,
    /// Set if `value` holds only this rank's rows of a matrix. A sharded matrix is never trained.
    pub shard: Option<RowShard>,
}

/// The split of a matrix's rows over the ranks of a process group, for tensor parallelism.
#[derive(Clone)]
pub struct RowShard {
    group: ProcessGroup,
    num_rows: usize,
}

impl RowShard {
    /// Returns `None` for a group of one rank, or if some rank would get no row.
    pub fn new(group: &ProcessGroup, num_rows: usize) -> Option<Self> {
        if group.size < 2 || group.size > num_rows {
            return None;
        }
        Some(Self { group: group.clone(), num_rows })
    }

    pub fn local_rows(&self) -> Range<usize> {
        self.group.shard_range(self.num_rows)
    }
}

/// Concatenates the ranks' tensors along the columns, in the order of the ranks.
pub fn all_gather_columns<B: Backend>(local: Tensor<B, 2>, group: &ProcessGroup) -> Tensor<B, 2> {
    let [num_rows, _] = local.dims();
    let device = local.device();
    let shards = group.all_gather(&to_host(local));
    let mut values = Vec::new();
    for row in 0..num_rows {
        for shard in &shards {
            let shard_columns = shard.len() / num_rows;
            values.extend_from_slice(&shard[row * shard_columns..][..shard_columns]);
        }
    }
    let num_columns = values.len() / num_rows;
    from_host(values, num_columns, &device)
}

impl<B: Backend, V> Param<B, V> {
    pub fn new(value: V, grad: Option<GradAccumulator<B>>) -> Self {
        Self { value, grad, shard: None }
    }

    pub fn frozen(value: V) -> Self {
        Self::new(value, None)
    }
}

impl<B: TransformerOps> Param<B, B::Weight> {
    /// Packs this rank's rows of a frozen matrix. Each output is still one rank's whole sum, so sharding changes no bit
    /// of a result in f32. The gathered outputs are f32, even where activations would be bf16.
    pub fn sharded(matrix: HostMatrix, dtype: WeightDtype, group: &ProcessGroup, device: &B::Device) -> Self {
        let shard = RowShard::new(group, matrix.rows);
        let local = match &shard {
            Some(shard) => matrix.slice_rows(shard.local_rows()),
            None => matrix,
        };
        Self { value: B::pack_weight(local, dtype, device), grad: None, shard }
    }

    /// Computes `x Wᵀ` for the whole matrix.
    pub fn linear(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let local = B::packed_linear(x, &self.value);
        match &self.shard {
            Some(shard) => all_gather_columns(local, &shard.group),
            None => local,
        }
    }

    /// Looks up rows of the whole matrix.
    pub fn select_rows(&self, rows: &[u32]) -> Tensor<B, 2> {
        let Some(shard) = &self.shard else { return B::packed_embedding(&self.value, rows) };

        // As in Megatron's parallel embedding, each rank zeroes the rows that it lacks, and an all-reduce adds them up.
        let local_rows = shard.local_rows();
        let nearest_local = |&row: &u32| (row as usize).clamp(local_rows.start, local_rows.end - 1) - local_rows.start;
        let local_indices: Vec<u32> = rows.iter().map(|row| nearest_local(row) as u32).collect();
        let found = B::packed_embedding(&self.value, &local_indices);
        let [_, num_columns] = found.dims();
        let device = found.device();
        let mut values = to_host(found);
        for (row_values, &row) in values.chunks_mut(num_columns).zip(rows) {
            if !local_rows.contains(&(row as usize)) {
                row_values.fill(0.0);
            }
        }
        shard.group.all_reduce(&mut values);
        from_host(values, num_columns, &device)
    }
}

/// The sum on the device that the backward passes of a step add to, like Megatron's `main_grad`. Clones share it.
#[derive(Clone)]
pub struct GradAccumulator<B: Backend> {
    sum: Arc<Mutex<Option<Tensor<B, 2>>>>,
    shape: [usize; 2],
    /// If set, what is added holds only these rows of the whole gradient.
    rows: Option<Arc<[u32]>>,
}

impl<B: Backend> GradAccumulator<B> {
    pub fn new(shape: [usize; 2]) -> Self {
        Self { sum: Arc::default(), shape, rows: None }
    }

    /// Returns an accumulator for some rows of the same tensor. Rows may repeat.
    pub fn for_rows(&self, rows: &[u32]) -> Self {
        Self { rows: Some(rows.into()), ..self.clone() }
    }

    fn lock(&self) -> MutexGuard<'_, Option<Tensor<B, 2>>> {
        self.sum.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, grad: Tensor<B, 2>) {
        self.add_with(|sum| match sum {
            Some(sum) => sum + grad,
            None => grad,
        });
    }

    /// Gives the sum so far to `add`, which returns the new sum. A large gradient thus never exists on its own.
    pub fn add_with(&self, add: impl FnOnce(Option<Tensor<B, 2>>) -> Tensor<B, 2>) {
        // The lock is not held during `add`, since rayon may lend its thread to other work meanwhile.
        let before = self.lock().take();
        let after = match &self.rows {
            None => add(before),
            Some(rows) => {
                let grad_rows = add(None);
                let device = grad_rows.device();
                let sum = before.unwrap_or_else(|| Tensor::zeros(self.shape, &device));
                sum.select_assign(0, index_tensor(rows, &device), grad_rows, IndexingUpdateOp::Add)
            }
        };
        *self.lock() = Some(after);
    }

    /// Returns the sum, and resets it to zero.
    pub fn take(&self, device: &B::Device) -> Tensor<B, 2> {
        self.lock().take().unwrap_or_else(|| Tensor::zeros(self.shape, device))
    }
}
