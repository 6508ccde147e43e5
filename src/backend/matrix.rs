//! A weight matrix on the host, on its way from a file to a backend.

use std::ops::Range;

use bytemuck::Pod;
use half::bf16;
use rayon::prelude::*;

/// The number format in which frozen weights are held.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WeightDtype {
    F32,
    Bf16,
    /// Bytes, with a scale for each row.
    Int8,
}

impl WeightDtype {
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
        }
    }
}

/// A row-major matrix. A vector is a matrix of one row.
#[derive(Debug, Clone)]
pub struct HostMatrix {
    pub rows: usize,
    pub columns: usize,
    pub values: HostData,
}

#[derive(Debug, Clone)]
pub enum HostData {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
}

impl HostData {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::F32(values) => bytemuck::cast_slice(values),
            Self::Bf16(values) => bytemuck::cast_slice(values),
        }
    }

    /// Stretches of `pieces`, each by its piece's number and its place there, end to end. The pieces share one number format.
    pub fn concat_ranges(pieces: &[Self], stretches: &[(usize, Range<usize>)]) -> Self {
        fn join<T: Pod>(pieces: &[HostData], stretches: &[(usize, Range<usize>)]) -> Vec<T> {
            let part =
                |(piece, range): &(usize, Range<usize>)| &bytemuck::cast_slice(pieces[*piece].bytes())[range.clone()];
            stretches.iter().map(part).collect::<Vec<&[T]>>().concat()
        }
        match pieces[0] {
            Self::F32(_) => Self::F32(join(pieces, stretches)),
            Self::Bf16(_) => Self::Bf16(join(pieces, stretches)),
        }
    }
}

/// Of row-major `values`. A band of columns at a time, so that no cache line is fetched twice.
pub fn transposed<T: Pod + Send + Sync>(values: &[T], columns: usize) -> Vec<T> {
    const BAND: usize = 32;
    let (rows, mut out) = (values.len() / columns, bytemuck::zeroed_vec(values.len()));
    out.par_chunks_mut(BAND * rows).enumerate().for_each(|(band, out)| {
        for (row, values) in values.chunks(columns).enumerate() {
            out.chunks_mut(rows).zip(&values[band * BAND..]).for_each(|(column, value)| column[row] = *value);
        }
    });
    out
}

impl HostMatrix {
    pub fn transposed(self) -> Self {
        let values = match &self.values {
            HostData::F32(values) => HostData::F32(transposed(values, self.columns)),
            HostData::Bf16(values) => HostData::Bf16(transposed(values, self.columns)),
        };
        Self { rows: self.columns, columns: self.rows, values }
    }

    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        let values =
            HostData::concat_ranges(&[self.values], &[(0, rows.start * self.columns..rows.end * self.columns)]);
        Self { rows: rows.len(), columns: self.columns, values }
    }

    pub fn from_f32(values: Vec<f32>, columns: usize) -> Self {
        Self { rows: values.len() / columns, columns, values: HostData::F32(values) }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        match &self.values {
            HostData::F32(values) => values.clone(),
            HostData::Bf16(values) => values.iter().map(|&value| widen(value)).collect(),
        }
    }

    /// With its values as floats in `storage`, to which they are rounded.
    pub fn cast(self, storage: WeightDtype) -> Self {
        let values = match (&self.values, storage) {
            (HostData::F32(values), WeightDtype::Bf16) => {
                HostData::Bf16(values.iter().copied().map(bf16::from_f32).collect())
            }
            (HostData::Bf16(_), WeightDtype::F32) => HostData::F32(self.to_f32()),
            (_, WeightDtype::Int8) => {
                let (bytes, scales) = self.quantize_int8();
                let rows = bytes.chunks(self.columns).zip(scales);
                HostData::F32(
                    rows.flat_map(|(row, scale)| row.iter().map(move |&byte| f32::from(byte) * scale)).collect(),
                )
            }
            _ => return self,
        };
        Self { values, ..self }
    }

    /// Its values as bytes, and each row's scale.
    pub fn quantize_int8(&self) -> (Vec<i8>, Vec<f32>) {
        let mut bytes = vec![0; self.rows * self.columns];
        let scales = bytes.par_chunks_mut(self.columns).enumerate().map_init(Vec::new, |widened, (row, bytes)| {
            let row = row * self.columns..(row + 1) * self.columns;
            match &self.values {
                HostData::F32(values) => quantise(&values[row], bytes),
                HostData::Bf16(values) => {
                    widened.clear();
                    widened.extend(values[row].iter().map(|&value| widen(value)));
                    quantise(widened, bytes)
                }
            }
        });
        let scales = scales.collect();
        (bytes, scales)
    }
}

/// Unlike `half`'s conversion it has no branch, so it vectorises.
fn widen(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

/// Rounds `values` to whole multiples, from -127 to 127, of the scale that it returns. A NaN makes the scale NaN.
#[inline(always)]
pub fn quantise(values: &[f32], bytes: &mut [i8]) -> f32 {
    // Adding this rounds to a whole number and leaves that number in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // Compared as integers, which vectorises. The floor keeps the inverse finite, and the products normal.
    let largest =
        values.iter().fold(1e-20f32.to_bits() as i32, |largest, value| largest.max(value.abs().to_bits() as i32));
    let (scale, inverse) = (f32::from_bits(largest as u32) / 127.0, 127.0 / f32::from_bits(largest as u32));
    for (byte, value) in bytes.iter_mut().zip(values) {
        *byte = (value * inverse + ROUNDER).to_bits() as i8;
    }
    scale
}
