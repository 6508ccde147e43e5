//! [`TransformerOps`] for the CPU. Each method unwraps its tensors and calls a kernel on the current instruction set.

use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use burn_flex::{Flex, FlexDevice};
use rayon::prelude::*;

use super::attention::{AttentionPlan, LayerKvCache, attention};
use super::attention_backward::attention_backward;
use super::buffer::par_zeros;
use super::contiguous::{Contiguous, VALUES_PER_TASK, from_row_fn, map_rows, to_tensor};
use super::gemm::Gemm;
use super::isa::{Isa, with_simd};
use super::packed_weight::PackedWeight;
use super::sgemm::{Sgemm, Transpose};
use super::simd::Simd;
use super::{math, rowwise};
use crate::backend::{
    Activation, AttentionLayout, HeadConfig, HostMatrix, Qkv, RoutedRow, SwigluGrads, TokenLogProbs, TransformerOps,
    WeightDtype, to_host,
};

impl TransformerOps for Flex {
    type Weight = Arc<PackedWeight>;
    type LayerKvCache = LayerKvCache;
    type AttentionPlan = AttentionPlan;

    fn pack_weight(matrix: HostMatrix, dtype: WeightDtype, _device: &FlexDevice) -> Self::Weight {
        Arc::new(PackedWeight::new(matrix, dtype))
    }

    fn pack_master_weight(master: Tensor<Self, 2>, dtype: WeightDtype) -> Self::Weight {
        let [_, in_features] = master.dims();
        Self::pack_weight(HostMatrix::from_f32(to_host(master), in_features), dtype, &FlexDevice)
    }

    fn packed_embedding(weight: &Self::Weight, ids: &[u32]) -> Tensor<Self, 2> {
        from_row_fn(ids.len(), weight.in_features, |row, out| weight.copy_row(ids[row] as usize, out))
    }

    fn packed_linear(x: Tensor<Self, 2>, weight: &Self::Weight) -> Tensor<Self, 2> {
        run_gemm(x, Gemm { weight, transposed: false, input_scale: None, addend: None })
    }

    fn linear_backward_input(grad_output: Tensor<Self, 2>, weight: &Self::Weight) -> Tensor<Self, 2> {
        run_gemm(grad_output, Gemm { weight, transposed: true, input_scale: None, addend: None })
    }

    fn svf_residual(
        x: Tensor<Self, 2>,
        coordinates: Tensor<Self, 2>,
        delta: Tensor<Self, 2>,
        basis: &Self::Weight,
    ) -> Tensor<Self, 2> {
        let x = Contiguous::new(x);
        let delta = Contiguous::new(delta);
        let gemm =
            Gemm { weight: basis, transposed: true, input_scale: Some(delta.values()), addend: Some(x.values()) };
        run_gemm(coordinates, gemm)
    }

    fn addmm(addend: Option<Tensor<Self, 2>>, a: Tensor<Self, 2>, b: Tensor<Self, 2>) -> Tensor<Self, 2> {
        run_sgemm(addend, a, Transpose::No, b)
    }

    fn addmm_transposed(addend: Option<Tensor<Self, 2>>, a: Tensor<Self, 2>, b: Tensor<Self, 2>) -> Tensor<Self, 2> {
        run_sgemm(addend, a, Transpose::Yes, b)
    }

    fn mul_sum_rows(a: Tensor<Self, 2>, b: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let a = Contiguous::new(a);
        let b = Contiguous::new(b);
        let mut sums = vec![0.0; a.width];
        // The threads divide the columns, which leaves the order of each sum as it is.
        let columns_per_task = a.width.div_ceil(rayon::current_num_threads()).max(VALUES_PER_TASK.div_ceil(a.rows));
        sums.par_chunks_mut(columns_per_task).enumerate().for_each(|(task, sums)| {
            let first_column = task * columns_per_task;
            for (a_row, b_row) in a.values().chunks(a.width).zip(b.values().chunks(a.width)) {
                for ((sum, a), b) in sums.iter_mut().zip(&a_row[first_column..]).zip(&b_row[first_column..]) {
                    *sum += a * b;
                }
            }
        });
        to_tensor(sums, a.width)
    }

    fn moe_combine(expert_outputs: &[Tensor<Self, 2>], routes: &[RoutedRow], top_k: usize) -> Tensor<Self, 2> {
        let expert_outputs: Vec<Contiguous> = expert_outputs.iter().cloned().map(Contiguous::new).collect();
        from_row_fn(
            routes.len() / top_k,
            expert_outputs[0].width,
            #[inline(always)]
            |token, out| {
                for route in &routes[token * top_k..][..top_k] {
                    let expert_output = expert_outputs[route.tensor_index as usize].row(route.row as usize);
                    for (out, value) in out.iter_mut().zip(expert_output) {
                        *out += route.weight * value;
                    }
                }
            },
        )
    }

    fn moe_combine_backward(
        expert_outputs: &[Tensor<Self, 2>],
        routes: &[RoutedRow],
        grad_output: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        let expert_outputs: Vec<Contiguous> = expert_outputs.iter().cloned().map(Contiguous::new).collect();
        let grad_output = Contiguous::new(grad_output);
        let top_k = routes.len() / grad_output.rows;
        let grad_weights = routes.par_iter().enumerate().with_min_len(64).map(|(index, route)| {
            let expert_output = expert_outputs[route.tensor_index as usize].row(route.row as usize);
            math::dot(expert_output, grad_output.row(index / top_k))
        });
        to_tensor(grad_weights.collect(), top_k)
    }

    fn add_bias(x: Tensor<Self, 2>, bias: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let bias = Contiguous::new(bias);
        let mut values = to_host(x);
        values.par_chunks_mut(bias.width).with_min_len(VALUES_PER_TASK.div_ceil(bias.width)).for_each(|row| {
            for (value, bias) in row.iter_mut().zip(bias.values()) {
                *value += bias;
            }
        });
        to_tensor(values, bias.width)
    }

    fn add_residual(x: Tensor<Self, 2>, residual: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let residual = Contiguous::new(residual);
        let mut values = to_host(x);
        let chunks = values.par_chunks_mut(VALUES_PER_TASK).zip(residual.values().par_chunks(VALUES_PER_TASK));
        chunks.with_min_len(4).for_each(|(values, residual)| {
            for (value, residual) in values.iter_mut().zip(residual) {
                *value += residual;
            }
        });
        to_tensor(values, residual.width)
    }

    fn subtract_mean(x: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let x = Contiguous::new(x);
        map_rows!(x, |row, out| rowwise::subtract_mean(x.row(row), out))
    }

    fn rms_norm(x: Tensor<Self, 2>, weight: Tensor<Self, 2>, eps: f32, _dtype: DType) -> Tensor<Self, 2> {
        let [x, weight] = [x, weight].map(Contiguous::new);
        map_rows!(x, |row, out| rowwise::rms_norm(x.row(row), weight.values(), eps, out))
    }

    fn rms_norm_backward(
        x: Tensor<Self, 2>,
        weight: Tensor<Self, 2>,
        eps: f32,
        grad_output: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        let [x, weight, grad] = [x, weight, grad_output].map(Contiguous::new);
        map_rows!(x, |row, out| rowwise::rms_norm_backward(x.row(row), weight.values(), eps, grad.row(row), out))
    }

    fn activation(x: Tensor<Self, 2>, activation: Activation) -> Tensor<Self, 2> {
        let x = Contiguous::new(x);
        map_rows!(x, |row, out| rowwise::activation(x.row(row), activation, out))
    }

    fn activation_backward(
        x: Tensor<Self, 2>,
        activation: Activation,
        grad_output: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        let [x, grad] = [x, grad_output].map(Contiguous::new);
        map_rows!(x, |row, out| rowwise::activation_backward(x.row(row), activation, grad.row(row), out))
    }

    fn swiglu(gate: Tensor<Self, 2>, up: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let [gate, up] = [gate, up].map(Contiguous::new);
        map_rows!(gate, |row, out| rowwise::swiglu(gate.row(row), up.row(row), out))
    }

    fn swiglu_backward(gate: Tensor<Self, 2>, up: Tensor<Self, 2>, grad_output: Tensor<Self, 2>) -> SwigluGrads<Self> {
        let grad_up = Self::swiglu(gate.clone(), grad_output.clone());
        let [gate, up, grad] = [gate, up, grad_output].map(Contiguous::new);
        let grad_gate =
            map_rows!(gate, |row, out| rowwise::swiglu_backward_gate(gate.row(row), up.row(row), grad.row(row), out));
        SwigluGrads { grad_gate, grad_up }
    }

    fn rope(x: Tensor<Self, 2>, head_dim: usize, cos: Tensor<Self, 2>, sin: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let [x, cos, sin] = [x, cos, sin].map(Contiguous::new);
        map_rows!(x, |row, out| rowwise::rope(x.row(row), head_dim, cos.row(row), sin.row(row), out))
    }

    fn log_softmax_rows(logits: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let logits = Contiguous::new(logits);
        map_rows!(logits, |row, out| rowwise::log_softmax(logits.row(row), out))
    }

    fn token_log_probs(logits: Tensor<Self, 2>, targets: &[u32]) -> TokenLogProbs<Self> {
        let [_, vocab_size] = logits.dims();
        // Each row of logits is overwritten with its gradient.
        let mut grad_logits = to_host(logits);
        let scores = grad_logits.par_chunks_mut(vocab_size).zip(targets).map(|(row, &target)| {
            let score = with_simd!(Isa::current(), |simd| simd.enable(
                #[inline(always)]
                || rowwise::score_target_in_place(row, target as usize)
            ));
            (score.log_prob, f32::from(score.is_argmax))
        });
        let (log_prob, is_argmax) = scores.unzip();
        TokenLogProbs {
            log_prob: to_tensor(log_prob, 1),
            is_argmax: to_tensor(is_argmax, 1),
            grad_logits: to_tensor(grad_logits, vocab_size),
        }
    }

    fn exp(x: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let x = Contiguous::new(x);
        map_rows!(x, |row, out| rowwise::exp_each(x.row(row), out))
    }

    fn softcap(x: Tensor<Self, 2>, cap: f32) -> Tensor<Self, 2> {
        let x = Contiguous::new(x);
        map_rows!(x, |row, out| rowwise::softcap(x.row(row), cap, out))
    }

    fn attention_plan(
        layout: &AttentionLayout,
        heads: HeadConfig,
        softcap: Option<f32>,
        _dtype: DType,
        _device: &FlexDevice,
    ) -> AttentionPlan {
        AttentionPlan { layout: layout.clone(), heads, softcap }
    }

    fn paged_attention(
        qkv: Qkv<Tensor<Self, 2>>,
        plan: &AttentionPlan,
        sliding_window: Option<usize>,
        cache: &mut LayerKvCache,
    ) -> Tensor<Self, 2> {
        let Qkv { q, k, v } = qkv.map(Contiguous::new);
        let qkv = Qkv { q: q.values(), k: k.values(), v: v.values() };
        let output = with_simd!(Isa::current(), |simd| attention(simd, plan, qkv, sliding_window, cache));
        to_tensor(output, q.width)
    }

    fn paged_attention_backward(
        qkv: Qkv<Tensor<Self, 2>>,
        plan: &AttentionPlan,
        sliding_window: Option<usize>,
        grad_output: Tensor<Self, 2>,
    ) -> Qkv<Tensor<Self, 2>> {
        let Qkv { q, k, v } = qkv.map(Contiguous::new);
        let qkv = Qkv { q: q.values(), k: k.values(), v: v.values() };
        let grad = Contiguous::new(grad_output);
        let grads =
            with_simd!(Isa::current(), |simd| attention_backward(simd, plan, qkv, sliding_window, grad.values()));
        Qkv { q: to_tensor(grads.q, q.width), k: to_tensor(grads.k, k.width), v: to_tensor(grads.v, v.width) }
    }
}

/// Multiplies `x`, `[rows, depth]`, with a packed weight. Returns `[rows, width]`.
fn run_gemm(x: Tensor<Flex, 2>, gemm: Gemm) -> Tensor<Flex, 2> {
    let x = Contiguous::new(x);
    assert_eq!(x.width, gemm.depth(), "the activations do not fit the matrix");
    to_tensor(gemm.run(Isa::current(), x.values()), gemm.width())
}

/// Returns `addend + a b` or `addend + aᵀ b`. The sum is built in the memory of `addend`.
fn run_sgemm(
    addend: Option<Tensor<Flex, 2>>,
    a: Tensor<Flex, 2>,
    transpose_a: Transpose,
    b: Tensor<Flex, 2>,
) -> Tensor<Flex, 2> {
    let a = Contiguous::new(a);
    let b = Contiguous::new(b);
    let (rows, depth) = match transpose_a {
        Transpose::No => (a.rows, a.width),
        Transpose::Yes => (a.width, a.rows),
    };
    assert_eq!(depth, b.rows, "the factors do not fit each other");
    let mut output = match addend {
        Some(addend) => to_host(addend),
        None => par_zeros(rows * b.width),
    };
    let sgemm = Sgemm { a: a.values(), b: b.values(), transpose_a, depth };
    with_simd!(Isa::current(), |simd| sgemm.add_to(simd, &mut output));
    to_tensor(output, b.width)
}
