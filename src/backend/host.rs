//! Copies between the host's memory and tensors, and the thread pool on which kernels run.

use burn::tensor::backend::Backend;
use burn::tensor::{Int, Tensor, TensorData};

/// Runs `work` on a thread of the rayon pool. Otherwise each kernel would be handed to the pool and waited for.
pub fn on_thread_pool<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    rayon::scope(|_| work())
}

/// Makes a `[values.len() / num_columns, num_columns]` tensor from row-major values.
pub fn from_host<B: Backend>(values: Vec<f32>, num_columns: usize, device: &B::Device) -> Tensor<B, 2> {
    let shape = [values.len() / num_columns, num_columns];
    Tensor::from_data(TensorData::new(values, shape), device)
}

/// Returns a tensor's values in row-major order. On a GPU this waits for the device.
pub fn to_host<B: Backend, const D: usize>(x: Tensor<B, D>) -> Vec<f32> {
    x.into_data().convert::<f32>().into_vec().expect("the data was just converted to f32")
}

/// Makes the integer tensor that `select` and its relatives take.
pub fn index_tensor<B: Backend>(indices: &[u32], device: &B::Device) -> Tensor<B, 1, Int> {
    let indices: Vec<i32> = indices.iter().map(|&index| index as i32).collect();
    let shape = [indices.len()];
    Tensor::from_data(TensorData::new(indices, shape), device)
}

/// Concatenates tensors as `Tensor::cat` does, but returns a single one without copying it.
pub fn concat<B: Backend>(mut tensors: Vec<Tensor<B, 2>>, dim: usize) -> Tensor<B, 2> {
    if tensors.len() == 1 { tensors.remove(0) } else { Tensor::cat(tensors, dim) }
}

/// Copies a transposed or sliced view into row-major order once, so that kernels need not do so at every use.
pub fn contiguous<B: Backend>(x: Tensor<B, 2>) -> Tensor<B, 2> {
    let [rows, columns] = x.dims();
    x.reshape([rows * columns]).reshape([rows, columns])
}
