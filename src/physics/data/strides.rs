//! Index arithmetic for arrays with several dimensions.

/// Converts a flat index into a row-major array of `shape` to an index for each dimension, as `numpy.unravel_index`
/// does.
pub fn unravel_index(mut flat_index: usize, shape: &[usize]) -> Vec<usize> {
    let mut indices = vec![0; shape.len()];
    for (index, size) in indices.iter_mut().zip(shape).rev() {
        *index = flat_index % size;
        flat_index /= size;
    }
    indices
}

/// Copies a strided view of `values` into a row-major array of `shape`. A stride of 0 broadcasts along its dimension.
pub fn to_row_major(values: &[f64], shape: &[usize], strides: &[usize]) -> Vec<f64> {
    let mut offsets = vec![0];
    for (&size, &stride) in shape.iter().zip(strides) {
        offsets = offsets.iter().flat_map(|offset| (0..size).map(move |index| offset + index * stride)).collect();
    }
    offsets.into_iter().map(|offset| values[offset]).collect()
}
