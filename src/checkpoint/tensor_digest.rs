//! The hash by which an adapter recognises the base weights that it was trained on.

use bytemuck::cast_slice;

use crate::backend::{HostData, HostMatrix};

/// How many f32 values are converted to bf16 at a time for hashing.
const CHUNK_LEN: usize = 1 << 16;

/// A hash of a tensor's shape and values. It depends neither on the file nor on which dtype holds the same values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TensorDigest(pub blake3::Hash);

impl TensorDigest {
    /// Hashes a matrix. Values that are all exact in bf16 are hashed as bf16, however they are stored.
    pub fn from_matrix(matrix: &HostMatrix) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(cast_slice(&[matrix.rows as u64, matrix.columns as u64]));
        match &matrix.values {
            HostData::Bf16(values) => {
                hasher.update(cast_slice(values));
            }
            HostData::F32(values) if values.iter().all(|&value| is_exact_in_bf16(value)) => {
                for chunk in values.chunks(CHUNK_LEN) {
                    let bf16_bits: Vec<u16> = chunk.iter().map(|value| (value.to_bits() >> 16) as u16).collect();
                    hasher.update(cast_slice(&bf16_bits));
                }
            }
            HostData::F32(values) => {
                hasher.update(cast_slice(values));
            }
        }
        Self(hasher.finalize())
    }
}

/// A bf16 is the upper half of an f32, so the lower half must be zero.
fn is_exact_in_bf16(value: f32) -> bool {
    value.to_bits() & 0xffff == 0
}
