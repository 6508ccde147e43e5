//! The cases that every backend shares, and what is particular to a GPU.

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};
use burn_ndarray::NdArray;

use crate::backend::gpu::hadamard::rotate;
use crate::backend::gpu::matmul::{Orientation, tensor_cores};
use crate::backend::gpu::transformer_ops::{raw, wrap};
use crate::backend::gpu::weight::GpuWeight;
use crate::backend::tests::{assert_close, noise};
use crate::backend::{
    AllowedColumns, DefaultBackend as Gpu, HostMatrix, SampleRequest, SamplingParams, TransformerOps, WeightDtype,
    from_host, kernel_cases, to_host,
};

const DTYPES: [WeightDtype; 4] = [WeightDtype::F32, WeightDtype::Bf16, WeightDtype::Int8, WeightDtype::Int4];
const OUT_FEATURES: usize = 70;
/// This fills neither a word of bf16 nor one of int8.
const IN_FEATURES: usize = 37;

/// Returns a `[rows, columns]` matrix of noise, as a transposed view.
fn strided_noise<B: Backend>(rows: usize, columns: usize, name: &str) -> Tensor<B, 2> {
    from_host::<B>(noise(rows * columns, name), rows, &Default::default()).transpose()
}

fn matrix() -> HostMatrix {
    HostMatrix::from_f32(noise(OUT_FEATURES * IN_FEATURES, "weight"), IN_FEATURES)
}

fn packed<B: TransformerOps>(dtype: WeightDtype) -> B::Weight {
    B::pack_weight(matrix(), dtype, &Default::default())
}

#[test]
fn every_kernel_agrees_with_its_plain_body() {
    let found = kernel_cases::run_all::<Gpu>(&Default::default());
    let expected = kernel_cases::run_all::<NdArray>(&Default::default());
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.into_iter().zip(expected) {
        assert_eq!(found.outputs.len(), expected.outputs.len());
        for (index, (output, reference)) in found.outputs.iter().zip(&expected.outputs).enumerate() {
            assert_close(output, reference, found.tolerance, &format!("{}, output {index}", found.name));
        }
    }
}

/// With f32 activations, the products with a weight of any dtype must be exact to f32.
#[test]
fn a_weight_agrees_in_one_buffer_and_in_several() {
    fn run<B: TransformerOps>(weight: &B::Weight) -> Vec<f32> {
        let mut results = vec![B::packed_embedding(weight, &[69, 0, 33, 33])];
        for rows in [1, 67] {
            let x = strided_noise::<B>(rows, IN_FEATURES, "x");
            let y = strided_noise::<B>(rows, OUT_FEATURES, "y");
            results.push(B::packed_linear(x.clone(), weight));
            results.push(B::linear_backward_input(y.clone(), weight));
            results.push(B::svf_residual(x, y, strided_noise(1, OUT_FEATURES, "delta"), weight));
        }
        results.into_iter().flat_map(to_host).collect()
    }
    for dtype in DTYPES {
        let split = GpuWeight::upload(matrix(), dtype, 900, &Default::default());
        assert!(split.blocks.len() > 2);
        for weight in [packed::<Gpu>(dtype), split] {
            assert_close(&run::<Gpu>(&weight), &run::<NdArray>(&packed::<NdArray>(dtype)), 1e-5, dtype.name());
        }
    }
}

#[test]
fn weights_stay_packed_on_the_device() {
    let row_bytes = |dtype| packed::<Gpu>(dtype).blocks[0].handle.size_in_used() as usize / OUT_FEATURES;
    // A row is padded to whole words, and a quantized one has a scale. In int4 it has two grids as well.
    assert_eq!(DTYPES.map(row_bytes), [4 * 37, 2 * 38, 40 + 4, 20 + 4 + 4]);

    let activation = Gpu::cast(strided_noise(3, 38, "x"), Gpu::activation_dtype(WeightDtype::Int8));
    assert_eq!(raw(activation).handle.size_in_used(), 3 * 38 * 2);
}

#[test]
fn a_master_weight_is_rounded_as_on_the_host() {
    fn run<B: TransformerOps>(dtype: WeightDtype) -> Vec<f32> {
        // The first two values lie halfway between two bf16s.
        let mut values = vec![f32::from_bits(0x3f80_8000), f32::from_bits(0x3f81_8000)];
        values.extend(noise(3 * IN_FEATURES - 2, "master"));
        let master = from_host::<B>(values, 3, &Default::default()).transpose();
        to_host(B::packed_embedding(&B::pack_master_weight(master, dtype), &[0, 1, 2]))
    }
    for dtype in DTYPES {
        if dtype.is_quantized() {
            // Rotating a row back adds in another order than on the host. A step of int8 is thousands of times this.
            assert_close(&run::<Gpu>(dtype), &run::<NdArray>(dtype), 1e-6, dtype.name());
        } else {
            assert_eq!(run::<Gpu>(dtype), run::<NdArray>(dtype), "{dtype:?}");
        }
    }
}

/// Tensor cores read these buffers as Burn's bf16. This only reads one back, so it runs on a device without that type.
#[test]
fn burn_reads_the_bf16_that_the_kernels_write() {
    let values = noise(5 * 6, "x");
    let converted = Gpu::cast(from_host(values.clone(), 6, &Default::default()), DType::BF16);
    assert_eq!(to_host(converted), HostMatrix::from_f32(values, 6).cast(WeightDtype::Bf16).to_f32());
}

/// Burn picks a kernel that the device has, so this runs without tensor cores too. With them, f32 is rounded to TF32.
#[test]
fn burns_product_agrees_on_every_dtype_of_weight() {
    for dtype in DTYPES {
        let weight = packed::<Gpu>(dtype);
        let reference = packed::<NdArray>(dtype);
        // The product is with the stored values, whose input features are rotated if they are quantized.
        let rotated = |x| if dtype.is_quantized() { rotate(None, &x, DType::F32) } else { x };
        let stored_product =
            |x, orientation| tensor_cores::product(&x, &weight.blocks[0], orientation, DType::F32, DType::F32);
        let product = |x: Tensor<Gpu, 2>, orientation| {
            to_host::<Gpu, 2>(wrap(match orientation {
                Orientation::Transposed => stored_product(rotated(raw(x)), orientation),
                Orientation::Plain => rotated(stored_product(raw(x), orientation)),
            }))
        };
        let forward = NdArray::packed_linear(strided_noise(67, IN_FEATURES, "x"), &reference);
        let found = product(strided_noise(67, IN_FEATURES, "x"), Orientation::Transposed);
        assert_close(&found, &to_host(forward), 2e-3, "forward");
        let backward = NdArray::linear_backward_input(strided_noise(67, OUT_FEATURES, "y"), &reference);
        let found = product(strided_noise(67, OUT_FEATURES, "y"), Orientation::Plain);
        assert_close(&found, &to_host(backward), 2e-3, "backward");
    }
}

/// The autotuner's key has the alignment of the contiguous dimension, so the token count must not become that.
#[test]
fn a_transposed_operand_keeps_its_tokens_out_of_the_contiguous_dimension() {
    let grad_transposed = raw(strided_noise::<Gpu>(8, 67, "grad")); // [rank, tokens]
    let converted = tensor_cores::convert_keeping_layout(&grad_transposed, DType::BF16);
    assert_eq!(converted.meta.strides()[..], [1, 8]);
}

#[test]
fn a_grid_may_need_more_cubes_than_fit_along_one_axis() {
    fn run<B: TransformerOps>() -> Vec<f32> {
        to_host(B::rms_norm(strided_noise(32_771, 3, "x"), strided_noise(1, 3, "weight"), 0.01, DType::F32))
    }
    assert_close(&run::<Gpu>(), &run::<NdArray>(), 1e-5, "RMSNorm");
}

#[test]
fn logits_that_are_not_finite_give_no_sample() {
    let logits = vec![1.0, f32::NAN, f32::INFINITY, 0.0, f32::NEG_INFINITY, f32::NEG_INFINITY, f32::NEG_INFINITY, 0.0];
    let plain = SamplingParams { temperature: 1.0, top_k: None, top_p: None };
    for params in [plain, SamplingParams { top_k: Some(1), top_p: Some(0.9), ..plain }] {
        let request = |row, allowed| SampleRequest { row, params, allowed, uniform: 0.5, with_log_prob: true };
        let mut requests: Vec<_> = (0..4).map(|row| request(row, AllowedColumns::AllExcept(Vec::new()))).collect();
        requests.push(request(0, AllowedColumns::Only(vec![0])));
        requests.push(request(3, AllowedColumns::Only(Vec::new())));
        let sampled = Gpu::sample(from_host(logits.clone(), 2, &Default::default()), &requests);
        let columns: Vec<_> = sampled.into_iter().map(|sampled| sampled.map(|sampled| sampled.column)).collect();
        assert_eq!(columns, [None, None, None, Some(1), Some(0), None]);
    }
}
