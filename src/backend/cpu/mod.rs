//! The tuned CPU path: Burn's Flex tensors, with Temper's own kernels reading and writing their memory.
#![allow(unsafe_code, reason = "SIMD intrinsics, buffers that are not zeroed, and advice to the allocator")]

pub mod adamw;
mod attention;
mod fresh;
mod isa;
mod packed;
mod pages;
mod parameter_ops;
mod product;
mod rowwise;
mod simd;
pub mod svf;
mod sweep;
#[cfg(test)]
mod tests;
mod unpacked;

use std::sync::Arc;

use burn_flex::{Flex, FlexDevice, FlexTensor};
use rayon::prelude::*;

pub use isa::Isa;
use isa::with_simd;
use packed::Packed;
use product::Product;
use rowwise::{fill_rows, sigmoid};
use simd::Simd;
use unpacked::Unpacked;

use burn::tensor::Tensor;

use super::{
    Activation, AttentionLayout, HeadConfig, HostMatrix, Qkv, RoutedRow, SwigluGrads, TokenLogProbs, TransformerOps,
    WeightDtype, from_host, to_host,
};

#[cfg(target_endian = "big")]
compile_error!("Temper's kernels and file formats assume a little-endian processor");

/// Tells glibc to reuse freed activations. By default it hands them back to the kernel and faults them in again.
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes the allocator's lock and only changes its thresholds.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
        libc::mallopt(libc::M_TOP_PAD, 64 << 20);
    }
}

/// A tensor's values in row-major order, copied only if they were not.
struct Dense {
    tensor: FlexTensor,
    rows: usize,
    width: usize,
}

impl Dense {
    fn new(x: Tensor<Flex, 2>) -> Self {
        let [rows, width] = x.dims();
        Self { tensor: x.into_primitive().tensor().to_contiguous(), rows, width }
    }

    #[inline(always)]
    fn values(&self) -> &[f32] {
        self.tensor.as_slice().expect("activations are f32 and were made contiguous")
    }

    #[inline(always)]
    fn row(&self, row: usize) -> &[f32] {
        &self.values()[row * self.width..][..self.width]
    }

    /// A tensor of the same shape, filled by [`fill_rows`].
    fn alike(&self, fill: impl Fn(usize, &mut [f32]) + Sync) -> Tensor<Flex, 2> {
        tensor(fill_rows(self.rows, self.width, fill), self.width)
    }
}

fn tensor(values: Vec<f32>, width: usize) -> Tensor<Flex, 2> {
    from_host(values, width, &FlexDevice)
}

fn multiply(x: Tensor<Flex, 2>, product: Product) -> Tensor<Flex, 2> {
    let x = Dense::new(x);
    assert_eq!(x.width, product.depth(), "the activations do not fit the matrix");
    tensor(with_simd!(Isa::chosen(), |simd| product.of(simd, x.values())), product.width())
}

fn multiply_unpacked(
    start: Option<Tensor<Flex, 2>>,
    factors: [Tensor<Flex, 2>; 2],
    transposed: bool,
) -> Tensor<Flex, 2> {
    let [a, b] = factors.map(Dense::new);
    let (rows, depth) = if transposed { (a.width, a.rows) } else { (a.rows, a.width) };
    assert_eq!(depth, b.rows, "the factors do not fit each other");
    let mut out = start.map_or_else(|| fresh::zeros(rows * b.width), to_host);
    let product = Unpacked { a: a.values(), b: b.values(), transposed, depth };
    with_simd!(Isa::chosen(), |simd| product.add_to(simd, &mut out));
    tensor(out, b.width)
}

/// Shorthand for a closure that is compiled into its caller, and so for the caller's instruction set.
macro_rules! inlined {
    ($receiver:ident.alike($closure:expr)) => {
        $receiver.alike(
            #[inline(always)]
            $closure,
        )
    };
}

impl TransformerOps for Flex {
    type Weight = Arc<Packed>;
    type LayerKvCache = attention::Cache;
    type AttentionPlan = attention::Plan;

    fn bytes_per_weight(storage: WeightDtype) -> usize {
        match storage {
            WeightDtype::F32 => 4,
            WeightDtype::Bf16 => 2,
            WeightDtype::Int8 => 1,
        }
    }

    fn pack_weight(matrix: HostMatrix, storage: WeightDtype, _: &FlexDevice) -> Arc<Packed> {
        Arc::new(Packed::new(matrix, storage))
    }

    fn pack_master_weight(master: Tensor<Self, 2>, dtype: WeightDtype) -> Arc<Packed> {
        let [_, in_features] = master.dims();
        Self::pack_weight(HostMatrix::from_f32(to_host(master), in_features), dtype, &FlexDevice)
    }

    fn packed_embedding(weight: &Arc<Packed>, rows: &[u32]) -> Tensor<Self, 2> {
        tensor(fill_rows(rows.len(), weight.inputs, |row, out| weight.copy_row(rows[row] as usize, out)), weight.inputs)
    }

    fn packed_linear(x: Tensor<Self, 2>, weight: &Arc<Packed>) -> Tensor<Self, 2> {
        multiply(x, Product { weight, transposed: false, scale: None, start: None })
    }

    fn linear_backward_input(x: Tensor<Self, 2>, weight: &Arc<Packed>) -> Tensor<Self, 2> {
        multiply(x, Product { weight, transposed: true, scale: None, start: None })
    }

    fn svf_residual(
        x: Tensor<Self, 2>,
        coordinates: Tensor<Self, 2>,
        delta: Tensor<Self, 2>,
        basis: &Arc<Packed>,
    ) -> Tensor<Self, 2> {
        let [x, delta] = [x, delta].map(Dense::new);
        multiply(
            coordinates,
            Product { weight: basis, transposed: true, scale: Some(delta.values()), start: Some(x.values()) },
        )
    }

    fn addmm(start: Option<Tensor<Self, 2>>, a: Tensor<Self, 2>, b: Tensor<Self, 2>) -> Tensor<Self, 2> {
        multiply_unpacked(start, [a, b], false)
    }

    fn addmm_transposed(start: Option<Tensor<Self, 2>>, a: Tensor<Self, 2>, b: Tensor<Self, 2>) -> Tensor<Self, 2> {
        multiply_unpacked(start, [a, b], true)
    }

    fn mul_sum_rows(a: Tensor<Self, 2>, b: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let (a, b) = (Dense::new(a), Dense::new(b));
        let mut sums = vec![0.0; a.width];
        for row in 0..a.rows {
            sums.iter_mut().zip(a.row(row)).zip(b.row(row)).for_each(|((sum, a), b)| *sum += a * b);
        }
        tensor(sums, a.width)
    }

    fn moe_combine(parts: &[Tensor<Self, 2>], picks: &[RoutedRow], per_row: usize) -> Tensor<Self, 2> {
        let parts = Vec::from_iter(parts.iter().cloned().map(Dense::new));
        let sums = fill_rows(
            picks.len() / per_row,
            parts[0].width,
            #[inline(always)]
            |row, out| {
                for pick in &picks[row * per_row..][..per_row] {
                    for (out, value) in out.iter_mut().zip(parts[pick.tensor_index as usize].row(pick.row as usize)) {
                        *out += pick.weight * value;
                    }
                }
            },
        );
        tensor(sums, parts[0].width)
    }

    fn moe_combine_backward(parts: &[Tensor<Self, 2>], picks: &[RoutedRow], x: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let (parts, x) = (Vec::from_iter(parts.iter().cloned().map(Dense::new)), Dense::new(x));
        let per_row = picks.len() / x.rows;
        let dots = picks.par_iter().enumerate().with_min_len(64).map(|(index, pick)| {
            rowwise::dot(parts[pick.tensor_index as usize].row(pick.row as usize), x.row(index / per_row))
        });
        tensor(dots.collect(), per_row)
    }

    fn add_bias(x: Tensor<Self, 2>, row: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let (row, mut values) = (Dense::new(row), to_host(x));
        let rows = values.par_chunks_mut(row.width).with_min_len(rowwise::SHARE.div_ceil(row.width));
        rows.for_each(|out| out.iter_mut().zip(row.values()).for_each(|(out, value)| *out += value));
        tensor(values, row.width)
    }

    fn subtract_mean(x: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let x = Dense::new(x);
        inlined!(x.alike(|row, out| rowwise::centre(x.row(row), out)))
    }

    fn rms_norm(x: Tensor<Self, 2>, gain: Tensor<Self, 2>, epsilon: f32) -> Tensor<Self, 2> {
        let [x, gain] = [x, gain].map(Dense::new);
        inlined!(x.alike(|row, out| rowwise::rms_norm(x.row(row), gain.values(), epsilon, out)))
    }

    fn rms_norm_backward(
        x: Tensor<Self, 2>,
        gain: Tensor<Self, 2>,
        epsilon: f32,
        grad: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        let [x, gain, grad] = [x, gain, grad].map(Dense::new);
        inlined!(x.alike(|row, out| rowwise::rms_norm_grad(x.row(row), gain.values(), epsilon, grad.row(row), out)))
    }

    fn activation(x: Tensor<Self, 2>, activation: Activation) -> Tensor<Self, 2> {
        let x = Dense::new(x);
        inlined!(x.alike(|row, out| rowwise::activate::<false>(x.row(row), activation, x.row(row), out)))
    }

    fn activation_backward(x: Tensor<Self, 2>, activation: Activation, grad: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let [x, grad] = [x, grad].map(Dense::new);
        inlined!(x.alike(|row, out| rowwise::activate::<true>(x.row(row), activation, grad.row(row), out)))
    }

    fn swiglu(gate: Tensor<Self, 2>, up: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let [gate, up] = [gate, up].map(Dense::new);
        inlined!(gate.alike(|row, out| {
            for ((out, &gate), up) in out.iter_mut().zip(gate.row(row)).zip(up.row(row)) {
                *out = gate * sigmoid(gate) * up;
            }
        }))
    }

    fn swiglu_backward(gate: Tensor<Self, 2>, up: Tensor<Self, 2>, grad: Tensor<Self, 2>) -> SwigluGrads<Self> {
        let of_up = Self::swiglu(gate.clone(), grad.clone());
        let [gate, up, grad] = [gate, up, grad].map(Dense::new);
        let of_gate = inlined!(gate.alike(|row, out| {
            for (((out, &gate), up), grad) in out.iter_mut().zip(gate.row(row)).zip(up.row(row)).zip(grad.row(row)) {
                let open = sigmoid(gate);
                *out = grad * up * open * (1.0 + gate * (1.0 - open));
            }
        }));
        SwigluGrads { grad_gate: of_gate, grad_up: of_up }
    }

    fn rope(x: Tensor<Self, 2>, width: usize, cos: Tensor<Self, 2>, sin: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let [x, cos, sin] = [x, cos, sin].map(Dense::new);
        inlined!(x.alike(|row, out| rowwise::rotate(x.row(row), width, cos.row(row), sin.row(row), out)))
    }

    fn log_softmax_rows(logits: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let logits = Dense::new(logits);
        inlined!(logits.alike(|row, out| rowwise::log_softmax(logits.row(row), out)))
    }

    fn token_log_probs(logits: Tensor<Self, 2>, taken: &[u32]) -> TokenLogProbs<Self> {
        let (width, mut slopes) = (logits.dims()[1], to_host(logits));
        let scores = slopes.par_chunks_mut(width).zip(taken).map(|(row, &taken)| {
            with_simd!(Isa::chosen(), |simd| simd.enable(
                #[inline(always)]
                || rowwise::log_prob_of(row, taken as usize)
            ))
        });
        let (log_prob, is_argmax) = scores.map(|[log_prob, is_argmax]| (log_prob, is_argmax)).unzip();
        TokenLogProbs {
            log_prob: tensor(log_prob, 1),
            is_argmax: tensor(is_argmax, 1),
            grad_logits: tensor(slopes, width),
        }
    }

    fn exp(x: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let x = Dense::new(x);
        inlined!(x.alike(|row, out| {
            for (out, &x) in out.iter_mut().zip(x.row(row)) {
                *out = rowwise::exp(x);
            }
        }))
    }

    fn attention_plan(layout: &AttentionLayout, heads: HeadConfig, _: &FlexDevice) -> Self::AttentionPlan {
        attention::Plan { layout: layout.clone(), heads }
    }

    fn paged_attention(
        qkv: Qkv<Tensor<Self, 2>>,
        plan: &Self::AttentionPlan,
        window: Option<usize>,
        cache: &mut Self::LayerKvCache,
    ) -> Tensor<Self, 2> {
        let qkv = [qkv.q, qkv.k, qkv.v].map(Dense::new);
        let values = qkv.each_ref().map(Dense::values);
        tensor(with_simd!(Isa::chosen(), |simd| plan.attend(simd, values, window, cache)), qkv[0].width)
    }

    fn paged_attention_backward(
        qkv: Qkv<Tensor<Self, 2>>,
        plan: &Self::AttentionPlan,
        window: Option<usize>,
        grad: Tensor<Self, 2>,
    ) -> Qkv<Tensor<Self, 2>> {
        let (qkv, grad) = ([qkv.q, qkv.k, qkv.v].map(Dense::new), Dense::new(grad));
        let values = qkv.each_ref().map(Dense::values);
        let [q, k, v] = with_simd!(Isa::chosen(), |simd| plan.attend_grad(simd, values, window, grad.values()));
        Qkv { q, k, v }.map(|values| {
            let width = values.len() / grad.rows;
            tensor(values, width)
        })
    }
}
