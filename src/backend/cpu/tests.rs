//! The kernels of every instruction set that this processor has, against plain arithmetic.

use burn_ndarray::NdArray;
use half::bf16;

use super::*;
use crate::backend::tests::{assert_close, forest, noise};

/// Values that bf16 holds exactly, so that every mode computes the same sum.
fn coarse_noise(len: usize, name: &str) -> Vec<f32> {
    noise(len, name).into_iter().map(|value| bf16::from_f32(value).to_f32()).collect()
}

fn product(isa: Isa, weight: &Packed, transposed: bool, x: &[f32]) -> Vec<f32> {
    with_simd!(isa, |simd| Product { weight, transposed, scale: None, start: None }.of(simd, x))
}

fn on_threads<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work)
}

fn cases() -> impl Iterator<Item = (Isa, WeightDtype, bool)> {
    let with_storage = Isa::available()
        .into_iter()
        .flat_map(|isa| [WeightDtype::F32, WeightDtype::Bf16, WeightDtype::Int8].map(|storage| (isa, storage)));
    with_storage.flat_map(|(isa, storage)| [(isa, storage, false), (isa, storage, true)])
}

#[test]
fn products_match_plain_sums() {
    // Ragged edges, every remainder of rows, more than one sweep, and more than one block of rows.
    let shapes = (1..=13).map(|rows| (rows, 33, 47)).chain([(3, 1, 1), (2, 64, 32), (140, 1571, 35), (5, 70, 1571)]);
    for (rows, depth, width) in shapes {
        let (x, w) = (coarse_noise(rows * depth, "x"), coarse_noise(depth * width, "w"));
        for (isa, storage, transposed) in cases().filter(|(_, storage, _)| *storage != WeightDtype::Int8) {
            let at = |k: usize, n: usize| f64::from(if transposed { w[k * width + n] } else { w[n * depth + k] });
            let sum = |cell: usize| {
                (0..depth).map(|k| f64::from(x[cell / width * depth + k]) * at(k, cell % width)).sum::<f64>()
            };
            let expected: Vec<f32> = (0..rows * width).map(|cell| sum(cell) as f32).collect();
            let weight = Packed::new(HostMatrix::from_f32(w.clone(), if transposed { width } else { depth }), storage);
            let what = format!("{isa:?} {storage:?} {transposed} {rows}x{depth}x{width}");
            assert_close(&product(isa, &weight, transposed, &x), &expected, 3e-6, &what);
        }
    }
}

#[test]
fn integer_products_are_those_of_the_rounded_values() {
    use crate::backend::matrix::quantise;
    for (rows, depth, width) in (1..=13).map(|rows| (rows, 33, 47)).chain([(3, 1, 1), (14, 1571, 35), (5, 70, 1571)]) {
        for (isa, _, transposed) in cases().filter(|(_, storage, _)| *storage == WeightDtype::Int8) {
            let matrix = HostMatrix::from_f32(noise(depth * width, "w"), if transposed { width } else { depth });
            let ((w, scales), x, start) =
                (matrix.quantize_int8(), noise(rows * depth, "x"), noise(rows * width, "start"));
            let expected = (0..rows * width).map(|cell| {
                let (row, n) = (cell / width, cell % width);
                let x =
                    Vec::from_iter((0..depth).map(|k| x[row * depth + k] * if transposed { scales[k] } else { 1.0 }));
                let tiles = (0..).step_by(32).zip(x.chunks(32)).map(|(first, tile)| {
                    let mut bytes = vec![0; tile.len()];
                    let scale = quantise(tile, &mut bytes);
                    let term = |(k, byte): (usize, i8)| {
                        f64::from(byte) * f64::from(w[if transposed { k * width + n } else { n * depth + k }])
                    };
                    f64::from(scale) * (first..).zip(bytes).map(term).sum::<f64>()
                });
                tiles.sum::<f64>() as f32 * if transposed { 1.0 } else { scales[n] } + start[cell]
            });
            let weight = &Packed::new(matrix.clone(), WeightDtype::Int8);
            let found =
                with_simd!(isa, |simd| Product { weight, transposed, scale: None, start: Some(&start) }.of(simd, &x));
            assert_close(
                &found,
                &Vec::from_iter(expected),
                3e-6,
                &format!("{isa:?} {transposed} {rows}x{depth}x{width}"),
            );
        }
    }
}

#[test]
fn rounding_to_bytes_is_to_the_nearest_and_survives_extremes() {
    let (bytes, scales) =
        HostMatrix::from_f32(vec![254.0, -254.0, 3.1, -2.9, 0.0, 0.0, 0.0, 0.0, 1e-44, 3e38, -1e38, 0.0], 4)
            .quantize_int8();
    assert_eq!(bytes, [127, -127, 2, -1, 0, 0, 0, 0, 0, 127, -42, 0]);
    assert!(scales[0] == 2.0 && scales.iter().all(|scale| scale.is_normal()));
}

#[test]
fn unpacked_products_match_plain_sums_on_any_threads() {
    let shapes = (1..=13).map(|rows| (rows, 9, 47)).chain([(1, 1, 1), (8, 200, 400), (101, 230, 8), (50, 8, 416)]);
    for ((rows, depth, width), transposed) in shapes.flat_map(|shape| [(shape, false), (shape, true)]) {
        let (a, b, start) = (noise(rows * depth, "a"), noise(depth * width, "b"), noise(rows * width, "start"));
        let term = |row: usize, column: usize, k: usize| {
            f64::from(if transposed { a[k * rows + row] } else { a[row * depth + k] })
                * f64::from(b[k * width + column])
        };
        let sum =
            |cell: usize| (0..depth).map(|k| term(cell / width, cell % width, k)).sum::<f64>() as f32 + start[cell];
        for isa in Isa::available() {
            let [alone, shared] = [1, 3].map(|threads| {
                let (mut out, product) = (start.clone(), Unpacked { a: &a, b: &b, transposed, depth });
                on_threads(threads, || with_simd!(isa, |simd| product.add_to(simd, &mut out)));
                out
            });
            assert_eq!(alone, shared);
            assert_close(
                &alone,
                &Vec::from_iter((0..rows * width).map(sum)),
                3e-6,
                &format!("{isa:?} {rows}x{depth}x{width}"),
            );
        }
    }
}

#[test]
fn a_row_has_the_same_bits_alone_and_on_any_threads() {
    const SIZE: usize = 200;
    let x = noise(31 * SIZE, "x");
    for (isa, storage, transposed) in cases() {
        let weight = Packed::new(HostMatrix::from_f32(noise(SIZE * SIZE, "w"), SIZE), storage);
        let alone: Vec<f32> = x.chunks(SIZE).flat_map(|row| product(isa, &weight, transposed, row)).collect();
        for threads in [1, 3] {
            assert_eq!(on_threads(threads, || product(isa, &weight, transposed, &x)), alone, "{isa:?} {storage:?}");
        }
    }
}

#[test]
fn attention_matches_the_portable_body_on_any_threads() {
    let (layout, device) = (forest(), Default::default());
    for (queries, keys, width, window) in [(6, 2, 64, None), (2, 2, 10, Some(5)), (5, 1, 24, Some(40))] {
        let heads = HeadConfig { num_heads: queries, num_kv_heads: keys, head_dim: width };
        let inputs = [("q", queries), ("k", keys), ("v", keys), ("grad", queries)];
        let inputs = inputs.map(|(name, count)| (noise(layout.slots.len() * count * width, name), count * width));
        let [q, k, v, grad] = inputs.clone().map(|(values, width)| from_host::<NdArray>(values, width, &device));
        let plan = NdArray::attention_plan(&layout, heads, &device);
        let mut expected =
            vec![NdArray::paged_attention(Qkv { q: q.clone(), k: k.clone(), v: v.clone() }, &plan, window, &mut None)];
        let grads = NdArray::paged_attention_backward(Qkv { q, k, v }, &plan, window, grad);
        expected.extend([grads.q, grads.k, grads.v]);

        let ([q, k, v, grad], plan) =
            (inputs.each_ref().map(|(values, _)| &values[..]), attention::Plan { layout: layout.clone(), heads });
        for isa in Isa::available() {
            let compute = || {
                let mut found =
                    vec![with_simd!(isa, |simd| plan.attend(simd, [q, k, v], window, &mut Default::default()))];
                found.extend(with_simd!(isa, |simd| plan.attend_grad(simd, [q, k, v], window, grad)));
                found
            };
            let found = on_threads(1, compute);
            assert_eq!(on_threads(3, compute), found);
            for (found, expected) in found.iter().zip(&expected) {
                assert_close(found, &to_host(expected.clone()), 1e-5, &format!("{isa:?} {heads:?}"));
            }
        }
    }
}

#[test]
fn exp_is_accurate_and_passes_nan_on() {
    for step in -80_000..88_000 {
        let x = step as f32 / 1000.0;
        assert!((f64::from(rowwise::exp(x)) / f64::from(x).exp() - 1.0).abs() < 2.0 * f64::from(f32::EPSILON), "{x}");
    }
    assert_eq!([-81.0, -1e30, f32::NEG_INFINITY, 0.0].map(rowwise::exp), [0.0, 0.0, 0.0, 1.0]);
    assert!(rowwise::exp(f32::NAN).is_nan());
}
