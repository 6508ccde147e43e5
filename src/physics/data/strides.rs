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

/// Iterates in row-major order over the offsets of a strided view of `shape`. A stride of 0 broadcasts along its
/// dimension.
pub fn strided_offsets(shape: Vec<usize>, strides: Vec<usize>) -> impl Iterator<Item = usize> {
    let count: usize = shape.iter().product();
    let mut indices = vec![0; shape.len()];
    let mut next_offset = 0;
    (0..count).map(move |_| {
        let offset = next_offset;
        for dim in (0..shape.len()).rev() {
            indices[dim] += 1;
            next_offset += strides[dim];
            if indices[dim] < shape[dim] {
                break;
            }
            indices[dim] = 0;
            next_offset -= shape[dim] * strides[dim];
        }
        offset
    })
}
