//! A weight matrix in the host's memory, on its way from a file to a backend, and the rounding of its values.

use std::ops::Range;

use bytemuck::Pod;
use half::bf16;
use rayon::prelude::*;

use super::quantization::{Bits, QuantizedMatrix};

/// The number format in which a backend stores frozen weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum WeightDtype {
    F32,
    Bf16,
    /// Symmetric 8-bit quantization with one scale for each row, after a Hadamard rotation.
    Int8,
    /// As `Int8`, but each group of 32 values of a row keeps only 16 evenly spaced levels.
    Int4,
}

impl WeightDtype {
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        }
    }

    /// Returns `None` for a float dtype.
    pub(super) fn bits(self) -> Option<Bits> {
        match self {
            Self::F32 | Self::Bf16 => None,
            Self::Int8 => Some(Bits::Eight),
            Self::Int4 => Some(Bits::Four),
        }
    }

    pub fn is_quantized(self) -> bool {
        self.bits().is_some()
    }

    /// Returns the dtype that a model in this one has for what four bits would harm too much: the embeddings, the LM
    /// head and SVF's singular vectors.
    pub fn at_least_8_bits(self) -> Self {
        if self == Self::Int4 { Self::Int8 } else { self }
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

    /// Rounds the values to `dtype`. They remain floats: for int8 and int4 they are quantized, and dequantized again to
    /// f32.
    pub fn cast(self, dtype: WeightDtype) -> Self {
        let values = match (&self.values, dtype) {
            (HostData::F32(_), WeightDtype::F32) | (HostData::Bf16(_), WeightDtype::Bf16) => return self,
            (HostData::F32(values), WeightDtype::Bf16) => {
                HostData::Bf16(values.iter().copied().map(bf16::from_f32).collect())
            }
            (HostData::Bf16(_), WeightDtype::F32) => HostData::F32(self.to_f32()),
            (_, WeightDtype::Int8) => HostData::F32(self.quantize(Bits::Eight).dequantize()),
            (_, WeightDtype::Int4) => HostData::F32(self.quantize(Bits::Four).dequantize()),
        };
        Self { values, ..self }
    }

    /// Quantizes the matrix row by row, so that it is never held in f32 as a whole.
    pub fn quantize(&self, bits: Bits) -> QuantizedMatrix {
        QuantizedMatrix::from_rows(self.rows, self.columns, bits, |row, out| {
            let range = row * self.columns..(row + 1) * self.columns;
            match &self.values {
                HostData::F32(values) => out.copy_from_slice(&values[range]),
                HostData::Bf16(values) => {
                    for (out, &value) in out.iter_mut().zip(&values[range]) {
                        *out = bf16_to_f32(value);
                    }
                }
            }
        })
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
