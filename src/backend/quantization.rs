//! The int8 and int4 formats of frozen weights, which every backend shares.
//!
//! A row of a matrix is quantized in up to three steps:
//!
//! 1. Each whole group of [`GROUP_SIZE`] values is rotated by a Hadamard matrix `H`, as in QuaRot. A product rotates its
//!    activations too, and `(x H) (W H)ᵀ` equals `x Wᵀ`. The rotation spreads an outlier of either side over its group.
//!    A shorter group at the end of a row is not rotated.
//! 2. The row gets one f32 scale, and each value becomes a byte that stands for `(byte - ZERO_POINT) * scale`.
//! 3. In int4, each group keeps only 16 evenly spaced bytes, which a [`Int4Grid`] describes, and each value becomes the
//!    index of one of those. This is QServe's two-level scheme. It takes 4.5 bits for a value, and unpacks exactly to
//!    bytes, so one integer product serves both formats.

use std::array::from_fn;

use rayon::prelude::*;

/// The number of consecutive values of a row that are rotated together, and that share an [`Int4Grid`].
pub const GROUP_SIZE: usize = 32;
/// The byte that stands for zero. Weights are unsigned because x86's integer dot products take one operand so.
pub const ZERO_POINT: u8 = 128;
/// The factor `1 / √GROUP_SIZE`, which makes the Hadamard matrix orthogonal.
pub const HADAMARD_NORM: f32 = 0.176_776_69;
/// Adding this, 1.5 · 2²³, rounds a small f32 to the nearest integer, and leaves that integer in the low bits of the
/// sum.
pub const ROUND_TO_INTEGER: f32 = 12_582_912.0;
/// The least magnitude that a scale is fitted to. It keeps the inverse of the scale finite, and the products normal.
pub const MIN_ABSMAX: f32 = 1e-20;

/// The largest index in int4.
const MAX_INDEX: f32 = 15.0;
/// The largest step of an [`Int4Grid`], with which it spans all bytes.
const MAX_STEP: f32 = 17.0;

/// The number of bits of a quantized value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bits {
    Eight,
    Four,
}

/// The 16 bytes that one group can hold in int4: `lowest + step * index`. The last is at most 255.
#[derive(Debug, Clone, Copy, Default)]
pub struct Int4Grid {
    pub step: u8,
    pub lowest: u8,
}

/// A matrix in int8 or int4, before a backend packs it.
pub struct QuantizedMatrix {
    pub columns: usize,
    /// `[rows, columns]`: bytes in int8, and indices from 0 to 15 in int4.
    pub codes: Vec<u8>,
    /// `[rows]`.
    pub scales: Vec<f32>,
    /// `[rows, columns.div_ceil(GROUP_SIZE)]` in int4.
    pub grids: Option<Vec<Int4Grid>>,
}

impl QuantizedMatrix {
    /// Quantizes the rows that `read_row(row, out)` writes.
    pub fn from_rows(rows: usize, columns: usize, bits: Bits, read_row: impl Fn(usize, &mut [f32]) + Sync) -> Self {
        let groups_per_row = columns.div_ceil(GROUP_SIZE);
        let mut codes = vec![0; rows * columns];
        let mut grids = vec![Int4Grid::default(); rows * groups_per_row];
        let outputs = codes.par_chunks_mut(columns).zip(grids.par_chunks_mut(groups_per_row)).enumerate();
        let scales = outputs.map_init(
            || vec![0.0; columns],
            |values, (row, (codes, grids))| {
                read_row(row, values);
                rotate_row(values);
                let scale = scale_to_bytes(values);
                match bits {
                    Bits::Eight => round_to_bytes(values, codes),
                    Bits::Four => round_to_grids(values, codes, grids),
                }
                scale
            },
        );
        let scales = scales.collect();
        Self { columns, codes, scales, grids: (bits == Bits::Four).then_some(grids) }
    }

    /// Returns the byte of one value, which int4 looks up in the value's grid.
    pub fn byte(&self, row: usize, column: usize) -> u8 {
        let code = self.codes[row * self.columns + column];
        let Some(grids) = &self.grids else { return code };
        let grid = grids[row * self.columns.div_ceil(GROUP_SIZE) + column / GROUP_SIZE];
        grid.lowest + grid.step * code
    }

    /// Returns the `[rows, columns]` values that the matrix stands for, with the rotation undone.
    pub fn dequantize(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.codes.len()];
        values.par_chunks_mut(self.columns).zip(&self.scales).enumerate().for_each(|(row, (values, &scale))| {
            for (column, value) in values.iter_mut().enumerate() {
                *value = dequantize_byte(self.byte(row, column), scale);
            }
            rotate_row(values);
        });
        values
    }
}

/// Returns the rotated value that a `byte` stands for in a row with this `scale`.
#[inline(always)]
pub fn dequantize_byte(byte: u8, scale: f32) -> f32 {
    (f32::from(byte) - f32::from(ZERO_POINT)) * scale
}

/// Rotates each whole group of a row by the fast Walsh-Hadamard transform. The rotation is its own inverse.
pub fn rotate_row(row: &mut [f32]) {
    fn butterfly<const STRIDE: usize>(values: [f32; GROUP_SIZE]) -> [f32; GROUP_SIZE] {
        from_fn(|i| values[i ^ STRIDE] + if i & STRIDE == 0 { values[i] } else { -values[i] })
    }
    let (groups, _) = row.as_chunks_mut::<GROUP_SIZE>();
    for group in groups {
        let scaled = group.map(|value| value * HADAMARD_NORM);
        *group = butterfly::<16>(butterfly::<8>(butterfly::<4>(butterfly::<2>(butterfly::<1>(scaled)))));
    }
}

/// Maps `values` to the range from 1 to 255, without rounding them, and returns the scale. A NaN makes the scale NaN.
fn scale_to_bytes(values: &mut [f32]) -> f32 {
    // Magnitudes are compared by their bits, as integers, because that vectorises.
    let mut absmax_bits = MIN_ABSMAX.to_bits() as i32;
    for value in values.iter() {
        absmax_bits = absmax_bits.max(value.abs().to_bits() as i32);
    }
    let absmax = f32::from_bits(absmax_bits as u32);
    let inverse_scale = 127.0 / absmax;
    for value in values {
        *value = *value * inverse_scale + f32::from(ZERO_POINT);
    }
    absmax / 127.0
}

fn round_to_bytes(values: &[f32], codes: &mut [u8]) {
    for (code, value) in codes.iter_mut().zip(values) {
        *code = (value + ROUND_TO_INTEGER).to_bits() as u8;
    }
}

/// Fits a grid to each group of `values`, which lie between 1 and 255, and writes each value's index in its grid.
fn round_to_grids(values: &[f32], codes: &mut [u8], grids: &mut [Int4Grid]) {
    for ((values, codes), grid) in values.chunks(GROUP_SIZE).zip(codes.chunks_mut(GROUP_SIZE)).zip(grids) {
        // A shorter group repeats its values.
        let group = values.first_chunk().copied().unwrap_or_else(|| from_fn(|i| values[i % values.len()]));
        let fit = best_fit(&group);
        *grid = Int4Grid { step: fit.step as u8, lowest: fit.lowest as u8 };
        round_to_bytes(&fit.indices, codes);
    }
}

/// A grid for one group, with the index of each value in it. All three are whole numbers.
struct Fit {
    step: f32,
    lowest: f32,
    indices: [f32; GROUP_SIZE],
    squared_error: f32,
}

/// Returns the grid with the least squared error, among those whose step is near the one that spans the group.
fn best_fit(values: &[f32; GROUP_SIZE]) -> Fit {
    let min = reduce(*values, |a, b| if a < b { a } else { b });
    let max = reduce(*values, |a, b| if a > b { a } else { b });
    // A slightly narrower grid clips the extremes a little, and serves all the other values better.
    let spanning_step = round((max - min) / (MAX_INDEX + 0.5));
    let fit_with = |step: f32| fit_with_step(values, limit(step, 1.0, MAX_STEP), (min + max) / 2.0);
    let mut best = fit_with(spanning_step);
    for step in [spanning_step - 1.0, spanning_step + 1.0] {
        let fit = fit_with(step);
        if fit.squared_error < best.squared_error {
            best = fit;
        }
    }
    best
}

/// Starts from the grid around `centre`, and moves it by the mean error, twice.
fn fit_with_step(values: &[f32; GROUP_SIZE], step: f32, centre: f32) -> Fit {
    let place = |lowest: f32| limit(round(lowest), 0.0, 255.0 - MAX_INDEX * step);
    let inverse_step = step.recip();
    let mut lowest = place(centre - MAX_INDEX * step / 2.0);
    let mut indices = [0.0; GROUP_SIZE];
    let mut remainders = [0.0; GROUP_SIZE];
    for _ in 0..2 {
        for i in 0..GROUP_SIZE {
            indices[i] = round(limit((values[i] - lowest) * inverse_step, 0.0, MAX_INDEX));
            remainders[i] = values[i] - indices[i] * step;
        }
        lowest = place(reduce(remainders, |a, b| a + b) / GROUP_SIZE as f32);
    }
    let squared_error = reduce(remainders.map(|remainder| (remainder - lowest) * (remainder - lowest)), |a, b| a + b);
    Fit { step, lowest, indices, squared_error }
}

/// Combines the values pairwise, in an order that vectorises.
#[inline(always)]
fn reduce(mut values: [f32; GROUP_SIZE], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [16, 8, 4, 2, 1] {
        for i in 0..half {
            values[i] = combine(values[i], values[i + half]);
        }
    }
    values[0]
}

/// Rounds a small value to the nearest integer. Unlike `f32::round`, it needs no call on any processor.
#[inline(always)]
fn round(value: f32) -> f32 {
    (value + ROUND_TO_INTEGER) - ROUND_TO_INTEGER
}

/// Clamps `value`. Unlike `f32::clamp`, it maps a NaN to `min`, so a grid is valid whatever the weights are.
#[inline(always)]
fn limit(value: f32, min: f32, max: f32) -> f32 {
    let at_least_min = if value > min { value } else { min };
    if at_least_min < max { at_least_min } else { max }
}
