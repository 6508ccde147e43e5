//! The kernels in plain Burn tensors, for any backend.

mod attention;
mod half;
mod parameter_ops;

use burn::tensor::activation::{log_softmax, relu, sigmoid};
use burn::tensor::backend::Backend;
use burn::tensor::{DType, FloatDType, IndexingUpdateOp, Tensor};

use super::{
    Activation, AttentionLayout, GELU_TANH_CUBIC, GELU_TANH_LINEAR, HeadConfig, HostMatrix, NORMAL_PDF_AT_ZERO, Qkv,
    RoutedRow, SwigluGrads, TokenLogProbs, TransformerOps, WeightDtype, from_host, index_tensor, to_host,
};

/// A backend that has no kernels of its own.
pub trait Portable: super::DeviceInfo {
    const IS_ON_HOST: bool = false;
}

#[cfg(any(test, feature = "ndarray"))]
impl Portable for burn_ndarray::NdArray {
    const IS_ON_HOST: bool = true;
}
#[cfg(feature = "wgpu")]
impl Portable for burn_wgpu::Wgpu {}
#[cfg(feature = "cuda")]
impl Portable for burn_cuda::Cuda {}

impl<B: Portable> TransformerOps for B {
    type Weight = Tensor<B, 2>;
    type LayerKvCache = Option<attention::Cache<B>>;
    type AttentionPlan = attention::Plan<B>;

    fn bytes_per_weight(_: WeightDtype) -> usize {
        if B::IS_ON_HOST { size_of::<f32>() } else { 0 }
    }

    fn pack_weight(matrix: HostMatrix, storage: WeightDtype, device: &B::Device) -> Tensor<B, 2> {
        half::held(matrix, storage, device)
    }

    fn pack_master_weight(master: Tensor<B, 2>, dtype: WeightDtype) -> Tensor<B, 2> {
        let device = master.device();
        match dtype {
            WeightDtype::F32 => master,
            WeightDtype::Bf16 if B::supports_dtype(&device, DType::BF16) => master.cast(FloatDType::BF16),
            // The device cannot round to this format, so the host does.
            WeightDtype::Bf16 | WeightDtype::Int8 => {
                let [_, in_features] = master.dims();
                Self::pack_weight(HostMatrix::from_f32(to_host(master), in_features), dtype, &device)
            }
        }
    }

    fn packed_embedding(weight: &Tensor<B, 2>, rows: &[u32]) -> Tensor<B, 2> {
        half::widened(weight.clone().select(0, index_tensor(rows, &weight.device())))
    }

    fn packed_linear(x: Tensor<B, 2>, weight: &Tensor<B, 2>) -> Tensor<B, 2> {
        half::multiplied(x, weight.clone().transpose())
    }

    fn linear_backward_input(x: Tensor<B, 2>, weight: &Tensor<B, 2>) -> Tensor<B, 2> {
        half::multiplied(x, weight.clone())
    }

    fn svf_residual(
        x: Tensor<B, 2>,
        coordinates: Tensor<B, 2>,
        delta: Tensor<B, 2>,
        basis: &Tensor<B, 2>,
    ) -> Tensor<B, 2> {
        x + half::multiplied(coordinates * delta, basis.clone())
    }

    fn addmm(start: Option<Tensor<B, 2>>, a: Tensor<B, 2>, b: Tensor<B, 2>) -> Tensor<B, 2> {
        start.into_iter().fold(a.matmul(b), |product, start| start + product)
    }

    fn addmm_transposed(start: Option<Tensor<B, 2>>, a: Tensor<B, 2>, b: Tensor<B, 2>) -> Tensor<B, 2> {
        Self::addmm(start, a.transpose(), b)
    }

    fn mul_sum_rows(a: Tensor<B, 2>, b: Tensor<B, 2>) -> Tensor<B, 2> {
        (a * b).sum_dim(0)
    }

    fn moe_combine(parts: &[Tensor<B, 2>], picks: &[RoutedRow], per_row: usize) -> Tensor<B, 2> {
        let weights = from_host::<B>(picks.iter().map(|pick| pick.weight).collect(), per_row, &parts[0].device());
        (picked(parts, picks, per_row) * weights.unsqueeze_dim(2)).sum_dim(1).squeeze_dim(1)
    }

    fn moe_combine_backward(parts: &[Tensor<B, 2>], picks: &[RoutedRow], x: Tensor<B, 2>) -> Tensor<B, 2> {
        (picked(parts, picks, picks.len() / x.dims()[0]) * x.unsqueeze_dim(1)).sum_dim(2).squeeze_dim(2)
    }

    fn add_bias(x: Tensor<B, 2>, row: Tensor<B, 2>) -> Tensor<B, 2> {
        x + row
    }

    fn subtract_mean(x: Tensor<B, 2>) -> Tensor<B, 2> {
        x.clone() - x.mean_dim(1)
    }

    fn rms_norm(x: Tensor<B, 2>, gain: Tensor<B, 2>, epsilon: f32) -> Tensor<B, 2> {
        x.clone() / root_mean_square(x, epsilon) * gain
    }

    fn rms_norm_backward(x: Tensor<B, 2>, gain: Tensor<B, 2>, epsilon: f32, grad: Tensor<B, 2>) -> Tensor<B, 2> {
        let size = root_mean_square(x.clone(), epsilon);
        let (unit, grad) = (x / size.clone(), grad * gain);
        (grad.clone() - unit.clone() * (unit * grad).mean_dim(1)) / size
    }

    fn activation(x: Tensor<B, 2>, activation: Activation) -> Tensor<B, 2> {
        match activation {
            Activation::Relu => relu(x),
            _ => opening(x.clone(), activation) * x,
        }
    }

    fn activation_backward(x: Tensor<B, 2>, activation: Activation, grad: Tensor<B, 2>) -> Tensor<B, 2> {
        let ([a, b], open, square) =
            ([GELU_TANH_LINEAR, GELU_TANH_CUBIC], opening(x.clone(), activation), x.clone() * x.clone());
        let slope = match activation {
            Activation::Relu => return open * grad,
            Activation::Gelu => (square * -0.5).exp() * NORMAL_PDF_AT_ZERO,
            Activation::GeluTanh => open.clone() * (open.clone().neg() + 1.0) * (square * (3.0 * b) + a),
        };
        (open + x * slope) * grad
    }

    fn swiglu(gate: Tensor<B, 2>, up: Tensor<B, 2>) -> Tensor<B, 2> {
        sigmoid(gate.clone()) * gate * up
    }

    fn swiglu_backward(gate: Tensor<B, 2>, up: Tensor<B, 2>, grad: Tensor<B, 2>) -> SwigluGrads<B> {
        let open = sigmoid(gate.clone());
        let silu = gate * open.clone();
        let slope = open.clone() + silu.clone() * (open.neg() + 1.0);
        SwigluGrads { grad_gate: grad.clone() * up * slope, grad_up: grad * silu }
    }

    fn rope(x: Tensor<B, 2>, width: usize, cos: Tensor<B, 2>, sin: Tensor<B, 2>) -> Tensor<B, 2> {
        let ([tokens, columns], [_, half]) = (x.dims(), cos.dims());
        let [cos, sin] = [cos, sin].map(|table| table.reshape([tokens, 1, half]));
        let x = x.reshape([tokens, columns / width, width]);
        let (first, second) = (x.clone().narrow(2, 0, half), x.clone().narrow(2, half, half));
        let mut parts = vec![first.clone() * cos.clone() - second.clone() * sin.clone(), second * cos + first * sin];
        parts.extend((width > 2 * half).then(|| x.narrow(2, 2 * half, width - 2 * half)));
        Tensor::cat(parts, 2).reshape([tokens, columns])
    }

    fn log_softmax_rows(logits: Tensor<B, 2>) -> Tensor<B, 2> {
        log_softmax(logits, 1)
    }

    fn token_log_probs(logits: Tensor<B, 2>, taken: &[u32]) -> TokenLogProbs<B> {
        let (taken, all) = (index_tensor(taken, &logits.device()).unsqueeze_dim(1), log_softmax(logits, 1));
        let own = all.clone().gather(1, taken.clone());
        let is_likeliest = all.clone().argmax(1).equal(taken.clone()).float();
        let slope = all.exp().neg().scatter(1, taken, own.ones_like(), IndexingUpdateOp::Add);
        TokenLogProbs { log_prob: own, is_argmax: is_likeliest, grad_logits: slope }
    }

    fn exp(x: Tensor<B, 2>) -> Tensor<B, 2> {
        x.exp()
    }

    fn attention_plan(layout: &AttentionLayout, heads: HeadConfig, device: &B::Device) -> Self::AttentionPlan {
        attention::Plan::new(layout, heads, device)
    }

    fn paged_attention(
        qkv: Qkv<Tensor<B, 2>>,
        plan: &Self::AttentionPlan,
        window: Option<usize>,
        cache: &mut Self::LayerKvCache,
    ) -> Tensor<B, 2> {
        plan.attend([qkv.q, qkv.k, qkv.v], window, cache)
    }

    fn paged_attention_backward(
        qkv: Qkv<Tensor<B, 2>>,
        plan: &Self::AttentionPlan,
        window: Option<usize>,
        grad: Tensor<B, 2>,
    ) -> Qkv<Tensor<B, 2>> {
        let [q, k, v] = plan.attend_grad([qkv.q, qkv.k, qkv.v], window, grad);
        Qkv { q, k, v }
    }
}

fn root_mean_square<B: Backend>(x: Tensor<B, 2>, epsilon: f32) -> Tensor<B, 2> {
    ((x.clone() * x).mean_dim(1) + epsilon).sqrt()
}

/// The share of each value that `activation` lets through.
fn opening<B: Backend>(x: Tensor<B, 2>, activation: Activation) -> Tensor<B, 2> {
    let [a, b] = [GELU_TANH_LINEAR, GELU_TANH_CUBIC];
    match activation {
        Activation::Relu => x.greater_elem(0.0).float(),
        Activation::Gelu => ((x * std::f32::consts::FRAC_1_SQRT_2).erf() + 1.0) * 0.5,
        Activation::GeluTanh => sigmoid((x.clone() * x.clone() * b + a) * x),
    }
}

/// As `[rows, per_row, width]`.
fn picked<B: Backend>(parts: &[Tensor<B, 2>], picks: &[RoutedRow], per_row: usize) -> Tensor<B, 3> {
    let lengths = parts.iter().map(|part| part.dims()[0] as u32);
    let starts = Vec::from_iter(lengths.scan(0, |end, len| Some(std::mem::replace(end, *end + len))));
    let rows = Vec::from_iter(picks.iter().map(|pick| starts[pick.tensor_index as usize] + pick.row));
    let all = Tensor::cat(parts.to_vec(), 0).select(0, index_tensor(&rows, &parts[0].device()));
    all.reshape([picks.len() / per_row, per_row, parts[0].dims()[1]])
}
