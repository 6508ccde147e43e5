//! A weight matrix in the host's memory, on its way from a file to a backend, and the rounding of its values.

use std::ops::Range;

use bytemuck::Pod;
use half::bf16;
use rayon::prelude::*;

/// Adding this, 1.5 · 2²³, rounds a small f32 to the nearest integer, and leaves that integer in the low bits of the
/// sum.
pub const ROUND_TO_INTEGER: f32 = 12_582_912.0;

/// The number format in which a backend stores frozen weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum WeightDtype {
    F32,
    Bf16,
    /// Symmetric 8-bit quantization with one scale for each row.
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

/// The values of a tensor in the host's memory.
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

    /// Concatenates ranges of `sources`, which must all have the same dtype.
    pub fn concat_ranges(sources: &[Self], ranges: &[SourceRange]) -> Self {
        fn concat<T: Pod>(sources: &[HostData], ranges: &[SourceRange]) -> Vec<T> {
            let mut values = Vec::with_capacity(ranges.iter().map(|part| part.range.len()).sum());
            for SourceRange { source, range } in ranges {
                values.extend_from_slice(&bytemuck::cast_slice(sources[*source].bytes())[range.clone()]);
            }
            values
        }
        match sources[0] {
            Self::F32(_) => Self::F32(concat(sources, ranges)),
            Self::Bf16(_) => Self::Bf16(concat(sources, ranges)),
        }
    }
}

/// One part of what [`HostData::concat_ranges`] concatenates.
pub struct SourceRange {
    /// The index of the source.
    pub source: usize,
    /// The range of that source's values.
    pub range: Range<usize>,
}

/// A row-major `[rows, columns]` matrix. A vector is a matrix of one row.
#[derive(Debug, Clone)]
pub struct HostMatrix {
    pub rows: usize,
    pub columns: usize,
    pub values: HostData,
}

/// A matrix in int8. An element stands for its value times the scale of its row.
pub struct QuantizedMatrix {
    /// `[rows, columns]`.
    pub values: Vec<i8>,
    /// `[rows]`.
    pub scales: Vec<f32>,
}

impl HostMatrix {
    pub fn from_f32(values: Vec<f32>, columns: usize) -> Self {
        Self { rows: values.len() / columns, columns, values: HostData::F32(values) }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        match &self.values {
            HostData::F32(values) => values.clone(),
            HostData::Bf16(values) => values.iter().map(|&value| bf16_to_f32(value)).collect(),
        }
    }

    pub fn transposed(self) -> Self {
        let values = match &self.values {
            HostData::F32(values) => HostData::F32(transposed(values, self.columns)),
            HostData::Bf16(values) => HostData::Bf16(transposed(values, self.columns)),
        };
        Self { rows: self.columns, columns: self.rows, values }
    }

    /// Returns a matrix with only these rows.
    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        let range = rows.start * self.columns..rows.end * self.columns;
        let values = match &self.values {
            HostData::F32(values) => HostData::F32(values[range].to_vec()),
            HostData::Bf16(values) => HostData::Bf16(values[range].to_vec()),
        };
        Self { rows: rows.len(), columns: self.columns, values }
    }

    /// Rounds the values to `dtype`. They remain floats: for int8 they are quantized, and dequantized again to f32.
    pub fn cast(self, dtype: WeightDtype) -> Self {
        let values = match (&self.values, dtype) {
            (HostData::F32(_), WeightDtype::F32) | (HostData::Bf16(_), WeightDtype::Bf16) => return self,
            (HostData::F32(values), WeightDtype::Bf16) => {
                HostData::Bf16(values.iter().copied().map(bf16::from_f32).collect())
            }
            (HostData::Bf16(_), WeightDtype::F32) => HostData::F32(self.to_f32()),
            (_, WeightDtype::Int8) => {
                let quantized = self.quantize_int8();
                let mut dequantized = Vec::with_capacity(quantized.values.len());
                for (row, scale) in quantized.values.chunks(self.columns).zip(quantized.scales) {
                    dequantized.extend(row.iter().map(|&value| f32::from(value) * scale));
                }
                HostData::F32(dequantized)
            }
        };
        Self { values, ..self }
    }

    /// Quantizes each row with [`quantize_symmetric`].
    pub fn quantize_int8(&self) -> QuantizedMatrix {
        let mut quantized = vec![0; self.rows * self.columns];
        let rows = quantized.par_chunks_mut(self.columns).enumerate();
        let scales = rows.map_init(Vec::new, |row_in_f32, (row, out)| {
            let range = row * self.columns..(row + 1) * self.columns;
            match &self.values {
                HostData::F32(values) => quantize_symmetric(&values[range], out),
                HostData::Bf16(values) => {
                    row_in_f32.clear();
                    row_in_f32.extend(values[range].iter().map(|&value| bf16_to_f32(value)));
                    quantize_symmetric(row_in_f32, out)
                }
            }
        });
        let scales = scales.collect();
        QuantizedMatrix { values: quantized, scales }
    }
}

/// Returns the transpose of row-major `values` with this many `columns`.
fn transposed<T: Pod + Send + Sync>(values: &[T], columns: usize) -> Vec<T> {
    // A task takes a band of this many columns, so that no cache line is fetched twice.
    const BAND: usize = 32;
    let rows = values.len() / columns;
    let mut out = bytemuck::zeroed_vec(values.len());
    out.par_chunks_mut(BAND * rows).enumerate().for_each(|(band, out_band)| {
        for (row, row_values) in values.chunks(columns).enumerate() {
            for (out_row, value) in out_band.chunks_mut(rows).zip(&row_values[band * BAND..]) {
                out_row[row] = *value;
            }
        }
    });
    out
}

/// Converts to f32. Unlike `half`'s conversion it has no branch, so it vectorises.
fn bf16_to_f32(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

/// Quantizes `values` to integers from -127 to 127, and returns their scale, `absmax / 127`. A NaN makes the scale NaN.
#[inline(always)]
pub fn quantize_symmetric(values: &[f32], out: &mut [i8]) -> f32 {
    // This floor keeps the inverse of the scale finite, and the products normal.
    const MIN_ABSMAX: f32 = 1e-20;
    // Magnitudes are compared by their bits, as integers, because that vectorises.
    let absmax_bits =
        values.iter().fold(MIN_ABSMAX.to_bits() as i32, |max, value| max.max(value.abs().to_bits() as i32));
    let absmax = f32::from_bits(absmax_bits as u32);
    let inverse_scale = 127.0 / absmax;
    for (out, value) in out.iter_mut().zip(values) {
        *out = (value * inverse_scale + ROUND_TO_INTEGER).to_bits() as i8;
    }
    absmax / 127.0
}
