//! The matrix products against sums in f64.

use half::bf16;

use super::harness::on_threads;
use crate::backend::cpu::gemm::Gemm;
use crate::backend::cpu::isa::{Isa, with_simd};
use crate::backend::cpu::packed_weight::{PackedWeight, TILE};
use crate::backend::cpu::sgemm::{Sgemm, Transpose};
use crate::backend::matrix::quantize_symmetric;
use crate::backend::tests::{assert_close, noise};
use crate::backend::{HostMatrix, WeightDtype};

/// The shape of a product `[rows, depth] × [depth, width]`.
#[derive(Debug, Clone, Copy)]
struct Shape {
    rows: usize,
    depth: usize,
    width: usize,
}

impl Shape {
    /// Returns shapes with 1 to 13 rows, which leave every remainder of the microkernels' blocks of rows.
    fn every_row_remainder(depth: usize, width: usize) -> impl Iterator<Item = Self> {
        (1..=13).map(move |rows| Self { rows, depth, width })
    }

    /// Returns the row-major `[rows, width]` matrix of `element(row, column)`.
    fn tabulate(self, element: impl Fn(usize, usize) -> f32) -> Vec<f32> {
        (0..self.rows * self.width).map(|index| element(index / self.width, index % self.width)).collect()
    }
}

/// A [`Shape`] for [`Gemm`], whose weight is `[width, depth]`, or `[depth, width]` if `transposed`.
#[derive(Debug, Clone, Copy)]
struct GemmCase {
    shape: Shape,
    transposed: bool,
}

impl GemmCase {
    fn both_directions(shape: Shape) -> [Self; 2] {
        [Self { shape, transposed: false }, Self { shape, transposed: true }]
    }

    fn weight_matrix(self, values: Vec<f32>) -> HostMatrix {
        HostMatrix::from_f32(values, if self.transposed { self.shape.width } else { self.shape.depth })
    }

    /// Returns the index of the weight in one `term` of the sum for one `column` of the output.
    fn weight_index(self, term: usize, column: usize) -> usize {
        if self.transposed { term * self.shape.width + column } else { column * self.shape.depth + term }
    }

    fn run(self, isa: Isa, weight: &PackedWeight, x: &[f32], addend: Option<&[f32]>) -> Vec<f32> {
        let gemm = Gemm { weight, transposed: self.transposed, input_scale: None, addend };
        with_simd!(isa, |simd| gemm.run(simd, x))
    }
}

/// Returns random values that bf16 holds exactly, so that every float mode computes the same sum.
fn bf16_noise(len: usize, name: &str) -> Vec<f32> {
    noise(len, name).into_iter().map(|value| bf16::from_f32(value).to_f32()).collect()
}

#[test]
fn float_gemm_matches_plain_sums() {
    // These have ragged edges, more than one block of the depth, and more than one block of rows.
    let shapes = Shape::every_row_remainder(33, 47).chain([
        Shape { rows: 3, depth: 1, width: 1 },
        Shape { rows: 2, depth: 64, width: 32 },
        Shape { rows: 140, depth: 1571, width: 35 },
        Shape { rows: 5, depth: 70, width: 1571 },
        Shape { rows: 50, depth: 70, width: 300 },
    ]);
    for case in shapes.flat_map(GemmCase::both_directions) {
        let Shape { rows, depth, width } = case.shape;
        let x = bf16_noise(rows * depth, "x");
        let w = bf16_noise(depth * width, "w");
        let expected = case.shape.tabulate(|row, column| {
            let product = |term| f64::from(x[row * depth + term]) * f64::from(w[case.weight_index(term, column)]);
            (0..depth).map(product).sum::<f64>() as f32
        });
        for dtype in [WeightDtype::F32, WeightDtype::Bf16] {
            let weight = PackedWeight::new(case.weight_matrix(w.clone()), dtype);
            for isa in Isa::available() {
                let found = case.run(isa, &weight, &x, None);
                assert_close(&found, &expected, 3e-6, &format!("{} {dtype:?} {case:?}", isa.name()));
            }
        }
    }
}

/// Returns the dot product of `x`, quantized tile by tile, with the int8 `weight(term)`.
fn quantized_dot(x: &[f32], weight: impl Fn(usize) -> i8) -> f32 {
    let mut sum = 0.0;
    for (tile, values) in x.chunks(TILE).enumerate() {
        let mut quantized = vec![0; values.len()];
        let scale = quantize_symmetric(values, &mut quantized);
        let products = (tile * TILE..).zip(quantized).map(|(term, x)| f64::from(x) * f64::from(weight(term)));
        sum += f64::from(scale) * products.sum::<f64>();
    }
    sum as f32
}

#[test]
fn int8_gemm_matches_plain_sums_of_the_quantized_values() {
    let shapes = Shape::every_row_remainder(33, 47).chain([
        Shape { rows: 3, depth: 1, width: 1 },
        Shape { rows: 14, depth: 1571, width: 35 },
        Shape { rows: 5, depth: 70, width: 1571 },
    ]);
    for case in shapes.flat_map(GemmCase::both_directions) {
        let Shape { rows, depth, width } = case.shape;
        let x = noise(rows * depth, "x");
        let addend = noise(rows * width, "start");
        let matrix = case.weight_matrix(noise(depth * width, "w"));
        let quantized = matrix.quantize_int8();
        let expected = case.shape.tabulate(|row, column| {
            let x = &x[row * depth..][..depth];
            let weight = |term| quantized.values[case.weight_index(term, column)];
            // A scale belongs to a row of the weight, which is an input of the transposed product.
            let product = if case.transposed {
                let scaled_x: Vec<f32> = x.iter().zip(&quantized.scales).map(|(x, scale)| x * scale).collect();
                quantized_dot(&scaled_x, weight)
            } else {
                quantized_dot(x, weight) * quantized.scales[column]
            };
            product + addend[row * width + column]
        });
        let weight = PackedWeight::new(matrix, WeightDtype::Int8);
        for isa in Isa::available() {
            let found = case.run(isa, &weight, &x, Some(&addend));
            assert_close(&found, &expected, 3e-6, &format!("{} {case:?}", isa.name()));
        }
    }
}

#[test]
fn quantization_rounds_to_the_nearest_and_survives_extremes() {
    let rows = [[254.0, -254.0, 3.1, -2.9], [0.0; 4], [1e-44, 3e38, -1e38, 0.0]];
    let quantized = HostMatrix::from_f32(rows.concat(), 4).quantize_int8();
    assert_eq!(quantized.values, [[127, -127, 2, -1], [0; 4], [0, 127, -42, 0]].concat());
    assert_eq!(quantized.scales[0], 2.0);
    assert!(quantized.scales.iter().all(|scale| scale.is_normal()));
}

#[test]
fn a_gemm_row_has_the_same_bits_alone_and_in_a_batch_on_any_number_of_threads() {
    let shape = Shape { rows: 31, depth: 200, width: 200 };
    let x = noise(shape.rows * shape.depth, "x");
    for case in GemmCase::both_directions(shape) {
        for dtype in [WeightDtype::F32, WeightDtype::Bf16, WeightDtype::Int8] {
            let weight = PackedWeight::new(case.weight_matrix(noise(shape.depth * shape.width, "w")), dtype);
            for isa in Isa::available() {
                let alone: Vec<f32> = x.chunks(shape.depth).flat_map(|row| case.run(isa, &weight, row, None)).collect();
                for num_threads in [1, 3] {
                    let batched = on_threads(num_threads, || case.run(isa, &weight, &x, None));
                    assert_eq!(batched, alone, "{} {dtype:?} {case:?}", isa.name());
                }
            }
        }
    }
}

#[test]
fn sgemm_matches_plain_sums_on_any_number_of_threads() {
    let shapes = Shape::every_row_remainder(9, 47).chain([
        Shape { rows: 1, depth: 1, width: 1 },
        Shape { rows: 8, depth: 200, width: 400 },
        Shape { rows: 101, depth: 230, width: 8 },
        Shape { rows: 50, depth: 8, width: 416 },
    ]);
    for shape in shapes {
        let Shape { rows, depth, width } = shape;
        let a = noise(rows * depth, "a");
        let b = noise(depth * width, "b");
        let addend = noise(rows * width, "start");
        for transpose_a in [Transpose::No, Transpose::Yes] {
            let a_at = |row: usize, term: usize| match transpose_a {
                Transpose::No => a[row * depth + term],
                Transpose::Yes => a[term * rows + row],
            };
            let expected = shape.tabulate(|row, column| {
                let product = |term| f64::from(a_at(row, term)) * f64::from(b[term * width + column]);
                (0..depth).map(product).sum::<f64>() as f32 + addend[row * width + column]
            });
            let sgemm = Sgemm { a: &a, b: &b, transpose_a, depth };
            for isa in Isa::available() {
                let run_on = |num_threads| {
                    let mut out = addend.clone();
                    on_threads(num_threads, || with_simd!(isa, |simd| sgemm.add_to(simd, &mut out)));
                    out
                };
                let what = format!("{} {transpose_a:?} {shape:?}", isa.name());
                let found = run_on(1);
                assert_eq!(run_on(3), found, "{what}");
                assert_close(&found, &expected, 3e-6, &what);
            }
        }
    }
}
