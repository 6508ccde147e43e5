//! The kernels in plain Burn tensors, for any backend.

mod attention;
mod half;

use burn_tensor::activation::{log_softmax, relu, sigmoid};
use burn_tensor::backend::Backend;
use burn_tensor::{IndexingUpdateOp, Tensor};

use super::{
    Activation, GELU_CUBIC, Heads, Kernels, Layout, Matrix, NORMAL_PEAK, Pick, Rows, Storage, from_host, indices,
};

/// A backend that has no kernels of its own.
pub trait Portable: super::Hardware {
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

impl<B: Portable> Kernels for B {
    type Weight = Rows<B>;
    type Cache = Option<attention::Cache<B>>;
    type Plan = attention::Plan<B>;

    fn bytes_per_weight(_: Storage) -> usize {
        if B::IS_ON_HOST { size_of::<f32>() } else { 0 }
    }

    fn weight(matrix: Matrix, storage: Storage, device: &B::Device) -> Rows<B> {
        half::held(matrix, storage, device)
    }

    fn weight_rows(weight: &Rows<B>, rows: &[u32]) -> Rows<B> {
        half::widened(weight.clone().select(0, indices(rows, &weight.device())))
    }

    fn project(x: Rows<B>, weight: &Rows<B>) -> Rows<B> {
        half::multiplied(x, weight.clone().transpose())
    }

    fn project_transposed(x: Rows<B>, weight: &Rows<B>) -> Rows<B> {
        half::multiplied(x, weight.clone())
    }

    fn add_along(x: Rows<B>, coordinates: Rows<B>, delta: Rows<B>, basis: &Rows<B>) -> Rows<B> {
        x + half::multiplied(coordinates * delta, basis.clone())
    }

    fn add_product(start: Option<Rows<B>>, a: Rows<B>, b: Rows<B>) -> Rows<B> {
        start.into_iter().fold(a.matmul(b), |product, start| start + product)
    }

    fn add_outer(start: Option<Rows<B>>, a: Rows<B>, b: Rows<B>) -> Rows<B> {
        Self::add_product(start, a.transpose(), b)
    }

    fn column_dots(a: Rows<B>, b: Rows<B>) -> Rows<B> {
        (a * b).sum_dim(0)
    }

    fn mix_rows(parts: &[Rows<B>], picks: &[Pick], per_row: usize) -> Rows<B> {
        let weights = from_host::<B>(picks.iter().map(|pick| pick.weight).collect(), per_row, &parts[0].device());
        (picked(parts, picks, per_row) * weights.unsqueeze_dim(2)).sum_dim(1).squeeze_dim(1)
    }

    fn dot_rows(parts: &[Rows<B>], picks: &[Pick], x: Rows<B>) -> Rows<B> {
        (picked(parts, picks, picks.len() / x.dims()[0]) * x.unsqueeze_dim(1)).sum_dim(2).squeeze_dim(2)
    }

    fn shift(x: Rows<B>, row: Rows<B>) -> Rows<B> {
        x + row
    }

    fn centre(x: Rows<B>) -> Rows<B> {
        x.clone() - x.mean_dim(1)
    }

    fn rms_norm(x: Rows<B>, gain: Rows<B>, epsilon: f32) -> Rows<B> {
        x.clone() / root_mean_square(x, epsilon) * gain
    }

    fn rms_norm_grad(x: Rows<B>, gain: Rows<B>, epsilon: f32, grad: Rows<B>) -> Rows<B> {
        let size = root_mean_square(x.clone(), epsilon);
        let (unit, grad) = (x / size.clone(), grad * gain);
        (grad.clone() - unit.clone() * (unit * grad).mean_dim(1)) / size
    }

    fn activate(x: Rows<B>, activation: Activation) -> Rows<B> {
        match activation {
            Activation::Relu => relu(x),
            _ => opening(x.clone(), activation) * x,
        }
    }

    fn activate_grad(x: Rows<B>, activation: Activation, grad: Rows<B>) -> Rows<B> {
        let ([a, b], open, square) = (GELU_CUBIC, opening(x.clone(), activation), x.clone() * x.clone());
        let slope = match activation {
            Activation::Relu => return open * grad,
            Activation::Gelu => (square * -0.5).exp() * NORMAL_PEAK,
            Activation::GeluTanh => open.clone() * (open.clone().neg() + 1.0) * (square * (3.0 * b) + a),
        };
        (open + x * slope) * grad
    }

    fn gated(gate: Rows<B>, up: Rows<B>) -> Rows<B> {
        sigmoid(gate.clone()) * gate * up
    }

    fn gated_grad(gate: Rows<B>, up: Rows<B>, grad: Rows<B>) -> [Rows<B>; 2] {
        let open = sigmoid(gate.clone());
        let silu = gate * open.clone();
        let slope = open.clone() + silu.clone() * (open.neg() + 1.0);
        [grad.clone() * up * slope, grad * silu]
    }

    fn rotate(x: Rows<B>, width: usize, cos: Rows<B>, sin: Rows<B>) -> Rows<B> {
        let ([tokens, columns], [_, half]) = (x.dims(), cos.dims());
        let [cos, sin] = [cos, sin].map(|table| table.reshape([tokens, 1, half]));
        let x = x.reshape([tokens, columns / width, width]);
        let (first, second) = (x.clone().narrow(2, 0, half), x.clone().narrow(2, half, half));
        let mut parts = vec![first.clone() * cos.clone() - second.clone() * sin.clone(), second * cos + first * sin];
        parts.extend((width > 2 * half).then(|| x.narrow(2, 2 * half, width - 2 * half)));
        Tensor::cat(parts, 2).reshape([tokens, columns])
    }

    fn log_probs(logits: Rows<B>) -> Rows<B> {
        log_softmax(logits, 1)
    }

    fn log_prob_of(logits: Rows<B>, taken: &[u32]) -> [Rows<B>; 2] {
        let (taken, all) = (indices(taken, &logits.device()).unsqueeze_dim(1), log_softmax(logits, 1));
        let own = all.clone().gather(1, taken.clone());
        let is_likeliest = all.clone().argmax(1).equal(taken.clone()).float();
        let slope = all.exp().neg().scatter(1, taken, own.ones_like(), IndexingUpdateOp::Add);
        [Tensor::cat(vec![own, is_likeliest], 1), slope]
    }

    fn exp(x: Rows<B>) -> Rows<B> {
        x.exp()
    }

    fn plan(layout: &Layout, heads: Heads, device: &B::Device) -> Self::Plan {
        attention::Plan::new(layout, heads, device)
    }

    fn attend(qkv: [Rows<B>; 3], plan: &Self::Plan, window: Option<usize>, cache: &mut Self::Cache) -> Rows<B> {
        plan.attend(qkv, window, cache)
    }

    fn attend_grad(qkv: [Rows<B>; 3], plan: &Self::Plan, window: Option<usize>, grad: Rows<B>) -> [Rows<B>; 3] {
        plan.attend_grad(qkv, window, grad)
    }
}

fn root_mean_square<B: Backend>(x: Rows<B>, epsilon: f32) -> Rows<B> {
    ((x.clone() * x).mean_dim(1) + epsilon).sqrt()
}

/// The share of each value that `activation` lets through.
fn opening<B: Backend>(x: Rows<B>, activation: Activation) -> Rows<B> {
    let [a, b] = GELU_CUBIC;
    match activation {
        Activation::Relu => x.greater_elem(0.0).float(),
        Activation::Gelu => ((x * std::f32::consts::FRAC_1_SQRT_2).erf() + 1.0) * 0.5,
        Activation::GeluTanh => sigmoid((x.clone() * x.clone() * b + a) * x),
    }
}

/// As `[rows, per_row, width]`.
fn picked<B: Backend>(parts: &[Rows<B>], picks: &[Pick], per_row: usize) -> Tensor<B, 3> {
    let lengths = parts.iter().map(|part| part.dims()[0] as u32);
    let starts = Vec::from_iter(lengths.scan(0, |end, len| Some(std::mem::replace(end, *end + len))));
    let rows = Vec::from_iter(picks.iter().map(|pick| starts[pick.part as usize] + pick.row));
    let all = Tensor::cat(parts.to_vec(), 0).select(0, indices(&rows, &parts[0].device()));
    all.reshape([picks.len() / per_row, per_row, parts[0].dims()[1]])
}
