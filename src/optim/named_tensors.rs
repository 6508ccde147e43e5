//! Parameters, gradients or moments on the device, by name.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;
use indexmap::IndexMap;

use crate::backend::{from_host, to_host};

/// Named f32 tensors in a fixed order, like a `state_dict`. A vector is a tensor of one row.
///
/// Stored files, the searches and the all-reduce see them as one flat vector: each tensor's rows, in this order.
#[derive(Debug, Clone)]
pub struct NamedTensors<B: Backend> {
    tensors: IndexMap<String, Tensor<B, 2>>,
}

impl<B: Backend> Default for NamedTensors<B> {
    fn default() -> Self {
        Self { tensors: IndexMap::new() }
    }
}

impl<B: Backend> NamedTensors<B> {
    /// Cuts tensors of the given names and shapes from the front of `flat`, and copies them to the device.
    pub fn from_flat<'a>(
        shapes: impl IntoIterator<Item = (&'a str, [usize; 2])>,
        mut flat: &[f32],
        device: &B::Device,
    ) -> Self {
        let mut tensors = Self::default();
        for (name, [rows, columns]) in shapes {
            let values = flat.split_off(..rows * columns).expect("the flat vector covers every tensor");
            tensors.insert(name, from_host(values.to_vec(), columns, device));
        }
        tensors
    }

    /// Copies all tensors to the host, as one flat vector.
    pub fn to_flat(&self) -> Vec<f32> {
        let mut flat = Vec::with_capacity(self.num_elements());
        for tensor in self.tensors.values() {
            flat.extend(to_host(tensor.clone()));
        }
        flat
    }

    /// Replaces every tensor's values by those in `flat`.
    pub fn load_flat(&mut self, mut flat: &[f32]) {
        for tensor in self.tensors.values_mut() {
            let [rows, columns] = tensor.dims();
            let values = flat.split_off(..rows * columns).expect("the flat vector covers every tensor");
            *tensor = from_host(values.to_vec(), columns, &tensor.device());
        }
    }

    pub fn num_elements(&self) -> usize {
        self.tensors.values().map(|tensor| tensor.shape().num_elements()).sum()
    }

    /// Returns a handle to the tensor of this name, which must exist.
    pub fn get(&self, name: &str) -> Tensor<B, 2> {
        self.tensors.get(name).unwrap_or_else(|| panic!("there is no tensor `{name}`")).clone()
    }

    /// Appends a tensor, or replaces the one of that name in its place.
    pub fn insert(&mut self, name: &str, tensor: Tensor<B, 2>) {
        self.tensors.insert(name.to_owned(), tensor);
    }

    /// Removes the tensor of this name, which must exist, so that its memory has one owner. The order of the others is
    /// not kept.
    pub fn take(&mut self, name: &str) -> Tensor<B, 2> {
        self.tensors.swap_remove(name).unwrap_or_else(|| panic!("there is no tensor `{name}`"))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor<B, 2>)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }
}
