//! The matrix products against sums in f64.

use half::bf16;

use super::harness::on_threads;
use crate::backend::cpu::gemm::Gemm;
use crate::backend::cpu::isa::{Isa, with_simd};
use crate::backend::cpu::packed_weight::PackedWeight;
use crate::backend::cpu::sgemm::{Sgemm, Transpose};
use crate::backend::quantization::{ZERO_POINT, rotate_row};
use crate::backend::tests::{assert_close, noise};
use crate::backend::{HostMatrix, WeightDtype};

const DTYPES: [WeightDtype; 4] = [WeightDtype::F32, WeightDtype::Bf16, WeightDtype::Int8, WeightDtype::Int4];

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
        gemm.run(isa, x)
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

/// Returns `x` as the integer microkernel rounds it, by the rule that `QuantizedGroup::new` states.
fn rounded_activations(x: &[f32]) -> Vec<f64> {
    let mut rounded = Vec::new();
    for group in x.chunks(128) {
        let at = |index: usize| group.get(index).copied().unwrap_or(0.0);
        let mut largest_sum = 0.0f32;
        for start in (0..128).step_by(2).filter(|start| start % 8 < 4) {
            let [a, b, c, d] = [start, start + 4, start + 1, start + 5].map(at);
            let magnitudes = (a.abs() + b.abs()) + (c.abs() + d.abs());
            largest_sum = largest_sum.max((magnitudes + ((a + b) + (c + d)).abs()) / 2.0);
        }
        let scale = largest_sum * (1.0 / 126.0);
        let levels = group.iter().map(|value| (value * scale.recip()).round_ties_even());
        rounded.extend(levels.map(|level| f64::from(level) * f64::from(scale)));
    }
    rounded
}

/// Checks a product with a quantized weight on every instruction set, against sums in f64 of the same rounded values.
fn check_integer_gemm(case: GemmCase, dtype: WeightDtype, x: &[f32], matrix: HostMatrix) {
    let Shape { rows, depth, width } = case.shape;
    let addend = noise(rows * width, "start");
    let quantized = matrix.quantize(dtype.bits().unwrap());
    let level = |row, column| f64::from(quantized.byte(row, column)) - f64::from(ZERO_POINT);

    let mut expected = Vec::new();
    for x_row in x.chunks(depth) {
        let mut inputs = x_row.to_vec();
        if case.transposed {
            // A scale belongs to a row of the weight, which is an input of the transposed product.
            inputs.iter_mut().zip(&quantized.scales).for_each(|(input, scale)| *input *= scale);
        } else {
            rotate_row(&mut inputs);
        }
        let inputs = rounded_activations(&inputs);
        let output = |column: usize| {
            let weight = |term| match case.transposed {
                true => level(term, column),
                false => level(column, term) * f64::from(quantized.scales[column]),
            };
            (0..depth).map(|term| inputs[term] * weight(term)).sum::<f64>() as f32
        };
        let mut outputs: Vec<f32> = (0..width).map(output).collect();
        if case.transposed {
            rotate_row(&mut outputs);
        }
        expected.extend(outputs);
    }
    expected.iter_mut().zip(&addend).for_each(|(sum, addend)| *sum += addend);

    let weight = PackedWeight::new(matrix, dtype);
    for isa in Isa::available() {
        let found = case.run(isa, &weight, x, Some(&addend));
        assert_close(&found, &expected, 3e-6, &format!("{} {dtype:?} {case:?}", isa.name()));
    }
}

#[test]
fn integer_gemm_matches_plain_sums_of_the_quantized_values() {
    let shapes = Shape::every_row_remainder(33, 47).chain([
        Shape { rows: 3, depth: 1, width: 1 },
        Shape { rows: 14, depth: 1571, width: 35 },
        Shape { rows: 2, depth: 1571, width: 70 },
        Shape { rows: 5, depth: 70, width: 1571 },
        Shape { rows: 50, depth: 160, width: 300 },
    ]);
    for case in shapes.flat_map(GemmCase::both_directions) {
        let Shape { rows, depth, width } = case.shape;
        for dtype in [WeightDtype::Int8, WeightDtype::Int4] {
            check_integer_gemm(case, dtype, &noise(rows * depth, "x"), case.weight_matrix(noise(depth * width, "w")));
        }
    }
}

/// A matrix of fewer than 32 columns is not rotated, so its weights are all the byte 255. Two of those times
/// activations of 127 would overflow the 16 bits in which AVX2 sums them.
#[test]
fn the_largest_products_do_not_saturate() {
    for case in GemmCase::both_directions(Shape { rows: 4, depth: 28, width: 28 }) {
        let pairs = [[1.0, 1.0], [-1.0, -1.0], [1.0, -1.0], [1.0, 0.0]];
        let x: Vec<f32> = pairs.iter().flat_map(|pair| pair.repeat(14)).collect();
        check_integer_gemm(case, WeightDtype::Int8, &x, case.weight_matrix(vec![1.0; 28 * 28]));
    }
}

#[test]
fn a_nan_among_the_activations_of_an_integer_gemm_spoils_its_row_and_no_other() {
    for case in GemmCase::both_directions(Shape { rows: 2, depth: 200, width: 40 }) {
        let weight = PackedWeight::new(case.weight_matrix(noise(200 * 40, "w")), WeightDtype::Int8);
        let mut x = noise(2 * 200, "x");
        x[150] = f32::NAN;
        for isa in Isa::available() {
            let is_nan: Vec<bool> = case.run(isa, &weight, &x, None).into_iter().map(f32::is_nan).collect();
            assert_eq!(is_nan, [[true; 40], [false; 40]].concat(), "{} {case:?}", isa.name());
        }
    }
}

#[test]
fn a_row_of_a_packed_weight_is_the_rounded_row() {
    let matrix = HostMatrix::from_f32(noise(37 * 70, "w"), 70);
    for dtype in DTYPES {
        let weight = PackedWeight::new(matrix.clone(), dtype);
        let mut found = vec![0.0; 37 * 70];
        for (row, out) in found.chunks_mut(70).enumerate() {
            weight.copy_row(row, out);
        }
        assert_eq!(found, matrix.clone().cast(dtype).to_f32(), "{dtype:?}");
    }
}

#[test]
fn a_gemm_row_has_the_same_bits_alone_and_in_a_batch_on_any_number_of_threads() {
    let shape = Shape { rows: 31, depth: 200, width: 200 };
    let x = noise(shape.rows * shape.depth, "x");
    for case in GemmCase::both_directions(shape) {
        for dtype in DTYPES {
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
