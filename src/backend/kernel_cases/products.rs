//! Packed weights, and the matrix products.

use burn::tensor::Tensor;

use super::case::{BF16_TOLERANCE, Inputs, KernelResult};
use crate::backend::{RowGroup, TransformerOps, WeightDtype, contiguous};

/// The second shape's rows fill neither a word of bf16 nor one of int8.
const WEIGHT_SHAPES: [[usize; 2]; 2] = [[70, 38], [67, 37]];
/// Allows for operands that tensor cores have rounded to TF32, which has 11 bits.
const TF32_TOLERANCE: f32 = 2e-3;

pub fn cases<B: TransformerOps>(inputs: &Inputs<B>) -> Vec<KernelResult> {
    vec![small_products(inputs), large_products(inputs), adapter_products(inputs), grouped_products(inputs)]
}

/// Returns the result of everything that reads a weight, for inputs of `num_rows`.
fn use_weight<B: TransformerOps>(inputs: &Inputs<B>, shape: [usize; 2], num_rows: &[usize]) -> Vec<Tensor<B, 2>> {
    let [out_features, in_features] = shape;
    // As the second of a stack, the weight does not begin where its buffer does.
    let weights = ["other weight", "weight"].map(|name| inputs.weight(shape, name));
    let weight = B::stack_weights(weights.into(), &inputs.device).remove(1);
    let mut outputs = vec![B::packed_embedding(&weight, &[out_features as u32 - 1, 0, 33, 33])];
    for &rows in num_rows {
        let x = inputs.activation([rows, in_features], 1.0, "x");
        let coordinates = inputs.activation([rows, out_features], 1.0, "coordinates");
        outputs.push(B::packed_linear(x.clone(), &weight));
        outputs.push(B::packed_linear(inputs.f32([rows, in_features], "hidden"), &weight));
        outputs.push(B::linear_backward_input(inputs.f32([rows, out_features], "grad"), &weight));
        outputs.push(B::svf_residual(x, coordinates, inputs.f32([1, out_features], "delta"), &weight));
    }
    outputs
}

fn small_products<B: TransformerOps>(inputs: &Inputs<B>) -> KernelResult {
    let outputs = WEIGHT_SHAPES.into_iter().flat_map(|shape| use_weight(inputs, shape, &[1, 7, 67])).collect();
    inputs.result("small products", outputs)
}

/// On a card with tensor cores, these products are large enough to go to them. From a size of 2,048 the
/// autotuner also tries the kernels that a real model gets.
fn large_products<B: TransformerOps>(inputs: &Inputs<B>) -> KernelResult {
    inputs.result("large products", use_weight(inputs, [2056, 72], &[131]))
}

/// The products of LoRA and of a trained matrix's gradient. The last is large enough for tensor cores.
fn adapter_products<B: TransformerOps>(inputs: &Inputs<B>) -> KernelResult {
    let x = inputs.activation([67, 130], 1.0, "x");
    let low_rank = inputs.f32([67, 3], "low rank");
    let small = vec![
        B::addmm(None, x.clone(), inputs.f32([130, 3], "A")),
        B::addmm(Some(x.clone()), low_rank.clone(), inputs.f32([3, 130], "B")),
        B::addmm_transposed(Some(inputs.f32([3, 130], "sum")), low_rank, x),
    ];
    let grad = contiguous(inputs.f32([257, 264], "grad"));
    let large = B::addmm_transposed(None, grad, inputs.activation([257, 272], 1.0, "x"));
    let mut result = inputs.result("adapter products", [small, vec![large]].concat());
    result.tolerance = if inputs.precision == WeightDtype::F32 { TF32_TOLERANCE } else { BF16_TOLERANCE };
    result
}

/// Three of four experts get rows: first as few as in decoding, and then more than fill a tile.
fn grouped_products<B: TransformerOps>(inputs: &Inputs<B>) -> KernelResult {
    let mut outputs = Vec::new();
    for shape @ [out_features, in_features] in WEIGHT_SHAPES {
        let weights = (0..4).map(|expert| inputs.weight(shape, &format!("expert {expert}"))).collect();
        let weights = B::stack_weights(weights, &inputs.device);
        for rows_by_expert in [[1, 0, 2, 1], [70, 3, 0, 9]] {
            let mut groups = Vec::new();
            for (weight, num_rows) in weights.iter().zip(rows_by_expert).filter(|&(_, num_rows)| num_rows > 0) {
                groups.push(RowGroup { weight: weight.clone(), num_rows });
            }
            let rows = rows_by_expert.iter().sum();
            outputs.push(B::grouped_linear(inputs.f32([rows, in_features], "x"), &groups));
            outputs.push(B::grouped_linear_backward_input(inputs.f32([rows, out_features], "grad"), &groups));
        }
    }
    inputs.result("grouped products", outputs)
}
