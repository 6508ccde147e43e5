//! The number formats of a GGUF tensor. Values are rounded as `llama-quantize` rounds them.

use half::{bf16, f16};
use rayon::prelude::*;
use serde::Serialize;

/// The number of consecutive values of a row that share a scale.
const BLOCK_LEN: usize = 32;
const SCALE_BYTES: usize = size_of::<f16>();

/// The number format of the matrices in a GGUF file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Quantization {
    /// 32-bit floats, which lose nothing.
    F32,
    /// 16-bit floats with 11 significant bits.
    F16,
    /// 16-bit brain floats with 8 significant bits.
    Bf16,
    /// 8-bit integers, with a scale for each 32 of them.
    Q8_0,
    /// 4-bit integers, with a scale for each 32 of them. The embedding and the LM head are in `Q8_0`.
    Q4_0,
}

impl Quantization {
    /// Returns the name that `--quantize` takes.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
        }
    }

    /// Returns the id of a tensor's type.
    pub(super) fn ggml_type(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::Q4_0 => 2,
            Self::Q8_0 => 8,
            Self::Bf16 => 30,
        }
    }

    /// Returns the `general.file_type` of a file whose matrices are mostly of this type.
    pub(super) fn file_type(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::Q4_0 => 2,
            Self::Q8_0 => 7,
            Self::Bf16 => 32,
        }
    }

    /// Returns this type, or f16 if rows of this length do not divide into its blocks.
    pub(super) fn for_rows_of(self, row_len: usize) -> Self {
        match self {
            Self::Q8_0 | Self::Q4_0 if !row_len.is_multiple_of(BLOCK_LEN) => Self::F16,
            _ => self,
        }
    }

    pub(super) fn num_bytes(self, num_values: usize) -> usize {
        match self {
            Self::F32 => 4 * num_values,
            Self::F16 | Self::Bf16 => 2 * num_values,
            Self::Q8_0 => num_values / BLOCK_LEN * (SCALE_BYTES + BLOCK_LEN),
            Self::Q4_0 => num_values / BLOCK_LEN * (SCALE_BYTES + BLOCK_LEN / 2),
        }
    }

    pub(super) fn encode(self, values: &[f32]) -> Vec<u8> {
        let mut bytes = vec![0; self.num_bytes(values.len())];
        let blocks = bytes.par_chunks_mut(self.num_bytes(BLOCK_LEN)).zip(values.par_chunks(BLOCK_LEN));
        blocks.for_each(|(bytes, values)| match self {
            Self::F32 => encode_each(values, bytes, f32::to_le_bytes),
            Self::F16 => encode_each(values, bytes, |value| f16::from_f32(value).to_le_bytes()),
            Self::Bf16 => encode_each(values, bytes, |value| bf16::from_f32(value).to_le_bytes()),
            Self::Q8_0 => encode_q8_0(values, bytes),
            Self::Q4_0 => encode_q4_0(values, bytes),
        });
        bytes
    }

    pub(super) fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::F32 => bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
            Self::F16 => bytes.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
            Self::Bf16 => bytes.as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
            Self::Q8_0 | Self::Q4_0 => {
                let mut values = Vec::new();
                for block in bytes.chunks(self.num_bytes(BLOCK_LEN)) {
                    let scale = f16::from_le_bytes([block[0], block[1]]).to_f32();
                    let integers = &block[SCALE_BYTES..];
                    if self == Self::Q8_0 {
                        values.extend(integers.iter().map(|&byte| scale * f32::from(byte.cast_signed())));
                    } else {
                        values.extend(integers.iter().map(|&byte| scale * (f32::from(byte & 15) - 8.0)));
                        values.extend(integers.iter().map(|&byte| scale * (f32::from(byte >> 4) - 8.0)));
                    }
                }
                values
            }
        }
    }
}

fn encode_each<const N: usize>(values: &[f32], bytes: &mut [u8], encode: impl Fn(f32) -> [u8; N]) {
    for (bytes, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
        *bytes = encode(value);
    }
}

/// Writes a block's `scale`, and returns what its values are to be multiplied by.
fn write_scale(scale: f32, block: &mut [u8]) -> f32 {
    block[..SCALE_BYTES].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    if scale == 0.0 { 0.0 } else { scale.recip() }
}

fn encode_q8_0(values: &[f32], block: &mut [u8]) {
    let max_magnitude = values.iter().map(|value| value.abs()).fold(0.0, f32::max);
    let inverse_scale = write_scale(max_magnitude / 127.0, block);
    for (byte, value) in block[SCALE_BYTES..].iter_mut().zip(values) {
        *byte = ((value * inverse_scale).round() as i8).cast_unsigned();
    }
}

/// The integers run from -8 to 7, so the value of the largest magnitude becomes -8, whatever its sign. The low halves of
/// the bytes hold the first 16 values.
fn encode_q4_0(values: &[f32], block: &mut [u8]) {
    let extreme =
        values.iter().fold(0.0_f32, |extreme, &value| if value.abs() > extreme.abs() { value } else { extreme });
    let inverse_scale = write_scale(extreme / -8.0, block);
    let nibble = |value: f32| ((value * inverse_scale + 8.5) as u8).min(15);
    for (index, byte) in block[SCALE_BYTES..].iter_mut().enumerate() {
        *byte = nibble(values[index]) | nibble(values[index + BLOCK_LEN / 2]) << 4;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::tests::noise;

    #[test]
    fn each_type_keeps_a_value_to_within_its_step() {
        let mut values = noise(8 * BLOCK_LEN, "weights");
        values[..BLOCK_LEN].fill(0.0);
        let largest = values.iter().map(|value| value.abs()).fold(0.0, f32::max);
        for (tensor_type, relative_error) in [
            (Quantization::F32, 0.0),
            (Quantization::F16, 1.0 / 2048.0),
            (Quantization::Bf16, 1.0 / 256.0),
            (Quantization::Q8_0, 1.0 / 254.0 + 1.0 / 2048.0),
            (Quantization::Q4_0, 1.0 / 8.0 + 1.0 / 2048.0),
        ] {
            let decoded = tensor_type.decode(&tensor_type.encode(&values));
            assert_eq!(decoded.len(), values.len());
            for (decoded, value) in decoded.iter().zip(&values) {
                assert!((decoded - value).abs() <= relative_error * largest, "{tensor_type:?}: {decoded} for {value}");
            }
        }
    }

    #[test]
    fn a_q4_0_block_pairs_each_value_with_the_one_sixteen_places_on() {
        let mut values = [0.0; BLOCK_LEN];
        values[0] = 16.0;
        values[16] = -6.0;
        // The scale is -2, so the two values are -8 and 3, which are stored with 8 added.
        assert_eq!(Quantization::Q4_0.encode(&values)[..4], [0x00, 0xc0, 0xb0, 0x88]);
    }
}
