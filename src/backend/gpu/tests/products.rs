//! Packed weights, and the matrix products.

use burn::tensor::DType;

use super::*;
use crate::backend::gpu::matmul::{MAX_MATVEC_ROWS, Orientation};
use crate::backend::gpu::tensor_cores;
use crate::backend::gpu::transformer_ops::{raw, wrap};
use crate::backend::gpu::weight::GpuWeight;
use crate::backend::{HostMatrix, WeightDtype};

const DTYPES: [WeightDtype; 3] = [WeightDtype::F32, WeightDtype::Bf16, WeightDtype::Int8];
const OUT_FEATURES: usize = 70;
/// This fills neither a word of bf16 nor one of int8.
const IN_FEATURES: usize = 37;

fn matrix() -> HostMatrix {
    HostMatrix::from_f32(noise(OUT_FEATURES * IN_FEATURES, "weight"), IN_FEATURES)
}

fn packed<B: TransformerOps>(dtype: WeightDtype) -> B::Weight {
    B::pack_weight(matrix(), dtype, &Default::default())
}

/// Returns the result of everything that reads a weight.
fn use_weight<B: TransformerOps>(weight: &B::Weight) -> Vec<Tensor<B, 2>> {
    let mut results = vec![B::packed_embedding(weight, &[69, 0, 33, 33])];
    for rows in [1, MAX_MATVEC_ROWS - 1, 67] {
        let x = strided_noise::<B>(rows, IN_FEATURES, "x");
        let y = strided_noise::<B>(rows, OUT_FEATURES, "y");
        results.push(B::packed_linear(x.clone(), weight));
        results.push(B::linear_backward_input(y.clone(), weight));
        results.push(B::svf_residual(x, y, strided_noise(1, OUT_FEATURES, "delta"), weight));
    }
    results
}

#[test]
fn every_dtype_of_weight_agrees() {
    for dtype in DTYPES {
        assert_agree(use_weight(&packed::<Gpu>(dtype)), use_weight(&packed::<NdArray>(dtype)), dtype.name());
    }
}

#[test]
fn a_weight_that_exceeds_one_buffer_agrees() {
    for dtype in DTYPES {
        let weight = GpuWeight::upload(matrix(), dtype, 1400, &Default::default());
        assert!(weight.blocks.len() > 2);
        assert_agree(use_weight(&weight), use_weight(&packed::<NdArray>(dtype)), dtype.name());
    }
}

#[test]
fn bf16_takes_two_bytes_and_int8_one() {
    let row_bytes = |dtype| 4 * packed::<Gpu>(dtype).blocks[0].words.meta.num_elements() / OUT_FEATURES;
    // A row is padded to whole words, and one of int8 has a scale.
    assert_eq!(DTYPES.map(row_bytes), [4 * 37, 2 * 38, 40 + 4]);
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
        assert_eq!(run::<Gpu>(dtype), run::<NdArray>(dtype), "{dtype:?}");
    }
}

#[test]
fn products_of_two_activations_agree() {
    fn run<B: TransformerOps>() -> Vec<Tensor<B, 2>> {
        let a = strided_noise::<B>(67, 19, "a");
        let b = from_host::<B>(noise(19 * 130, "b"), 130, &Default::default());
        vec![
            B::addmm(None, a.clone(), b.clone()),
            B::addmm(Some(strided_noise(67, 130, "addend")), a.clone(), b),
            B::addmm_transposed(Some(strided_noise(19, 3, "sum")), a, strided_noise(67, 3, "grad")),
        ]
    }
    assert_agree(run(), run(), "addmm");
}

/// Burn picks a kernel that the device has, so this runs without tensor cores too. With them, f32 is rounded to TF32.
#[test]
fn burns_product_agrees_on_every_dtype_of_weight() {
    for dtype in DTYPES {
        let weight = packed::<Gpu>(dtype);
        let reference = packed::<NdArray>(dtype);
        let product = |x: Tensor<Gpu, 2>, orientation| {
            to_host::<Gpu, 2>(wrap(tensor_cores::product(&raw(x), &weight.blocks[0], orientation, DType::F32)))
        };
        let forward = NdArray::packed_linear(strided_noise(67, IN_FEATURES, "x"), &reference);
        let found = product(strided_noise(67, IN_FEATURES, "x"), Orientation::Transposed);
        assert_close(&found, &to_host(forward), 2e-3, "forward");
        let backward = NdArray::linear_backward_input(strided_noise(67, OUT_FEATURES, "y"), &reference);
        let found = product(strided_noise(67, OUT_FEATURES, "y"), Orientation::Plain);
        assert_close(&found, &to_host(backward), 2e-3, "backward");
    }
}

/// On a card with tensor cores, these products are large enough to go to them, which round the input to bf16.
#[test]
fn a_large_product_agrees_to_the_precision_of_bf16() {
    fn run<B: TransformerOps>(dtype: WeightDtype) -> Vec<f32> {
        let weight = B::pack_weight(HostMatrix::from_f32(noise(262 * 258, "weight"), 258), dtype, &Default::default());
        let output = B::packed_linear(strided_noise(257, 258, "x"), &weight);
        let grad_x = B::linear_backward_input(strided_noise(257, 262, "grad"), &weight);
        [to_host(output), to_host(grad_x)].concat()
    }
    for dtype in [WeightDtype::Bf16, WeightDtype::Int8] {
        assert_close(&run::<Gpu>(dtype), &run::<NdArray>(dtype), 1e-2, dtype.name());
    }
}

/// This only reads the buffer back, so it runs on a device without bf16 too.
#[test]
fn burn_reads_a_bf16_weight_in_place() {
    let matrix = HostMatrix::from_f32(noise(5 * 6, "weight"), 6);
    let weight = Gpu::pack_weight(matrix.clone(), WeightDtype::Bf16, &Default::default());
    let tensor: Tensor<Gpu, 2> = wrap(tensor_cores::as_tensor(&weight.blocks[0], DType::BF16));
    assert_eq!(tensor.dims(), [5, 6]);
    assert_eq!(to_host(tensor), matrix.cast(WeightDtype::Bf16).to_f32());
}
