//! [`TransformerOps`] and [`ParameterOps`] for Burn's CubeCL backends. What is not here keeps its default body.

use burn::tensor::{DType, Tensor, TensorPrimitive};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{BoolElement, CubeBackend, CubeRuntime};

use super::attention::{self, AttentionPlan, KvPages};
use super::elementwise::{BinaryOp, binary, convert};
use super::launch::dims;
use super::matmul::{self, Orientation, addmm, grouped_product, weight_product};
use super::rope::{self, Rotation};
use super::runtime::gpu_profile;
use super::swiglu::{self, GateAndUp};
use super::weight::GpuWeight;
use super::{adamw, cross_entropy, rms_norm, sampling, svf};
use crate::backend::{
    AdamWStep, AdamWTensors, AttentionLayout, CosSin, DeviceInfo, HeadConfig, HostMatrix, ParameterOps, Qkv, RowGroup,
    SampleRequest, Sampled, SwigluGrads, TokenLogProbs, TransformerOps, WeightDtype, to_host,
};

pub(super) type Gpu<R, Bool> = CubeBackend<R, f32, i32, Bool>;

/// Returns the buffer, shape and strides of a Burn tensor.
pub(super) fn raw<R: CubeRuntime, Bool: BoolElement>(tensor: Tensor<Gpu<R, Bool>, 2>) -> CubeTensor<R> {
    tensor.into_primitive().tensor()
}

/// Undoes [`raw`].
pub(super) fn wrap<R: CubeRuntime, Bool: BoolElement>(tensor: CubeTensor<R>) -> Tensor<Gpu<R, Bool>, 2> {
    Tensor::from_primitive(TensorPrimitive::Float(tensor))
}

/// Computes `addend + x W`, where each block of `W` meets its own columns of `x`.
fn add_plain_product<R: CubeRuntime, Bool: BoolElement>(
    addend: Option<CubeTensor<R>>,
    x: CubeTensor<R>,
    weight: &GpuWeight<R>,
) -> Tensor<Gpu<R, Bool>, 2> {
    if let [only_block] = &weight.blocks[..] {
        return wrap(weight_product(addend.as_ref(), &x, only_block, Orientation::Plain));
    }
    let x = wrap::<R, Bool>(convert(&x, DType::F32));
    let mut sum = addend.map(|addend| convert(&addend, DType::F32));
    let mut first_row = 0;
    for block in &weight.blocks {
        let [num_rows, _] = dims(block);
        let columns = raw(x.clone().narrow(1, first_row, num_rows));
        sum = Some(weight_product(sum.as_ref(), &columns, block, Orientation::Plain));
        first_row += num_rows;
    }
    wrap(sum.expect("a weight has at least one block"))
}

impl<R: CubeRuntime, Bool: BoolElement> TransformerOps for Gpu<R, Bool>
where
    Self: DeviceInfo<Device = R::Device, FloatTensorPrimitive = CubeTensor<R>>,
{
    type Weight = GpuWeight<R>;
    /// The cache is `None` until its first write, which tells its width and device.
    type LayerKvCache = Option<KvPages<R>>;
    type AttentionPlan = AttentionPlan<R>;

    fn activation_dtype(weight_dtype: WeightDtype) -> DType {
        match weight_dtype {
            WeightDtype::F32 => DType::F32,
            WeightDtype::Bf16 | WeightDtype::Int8 | WeightDtype::Int4 => DType::BF16,
        }
    }

    fn cast(x: Tensor<Self, 2>, dtype: DType) -> Tensor<Self, 2> {
        wrap(convert(&raw(x), dtype))
    }

    fn pack_weight(matrix: HostMatrix, dtype: WeightDtype, device: &R::Device) -> GpuWeight<R> {
        let gpu = gpu_profile::<R>(device);
        let max_buffer_bytes = match dtype {
            // Tensor cores get a copy in bf16 of one block at a time, which should not need one of the largest pages.
            WeightDtype::Int8 | WeightDtype::Int4 if gpu.has_tensor_cores => {
                gpu.large_tensor_bytes() * Self::bytes_per_weight(dtype) / Self::bytes_per_weight(WeightDtype::Bf16)
            }
            _ => gpu.max_tensor_bytes(),
        };
        GpuWeight::upload(matrix, dtype, max_buffer_bytes as usize, device)
    }

    fn pack_master_weight(master: Tensor<Self, 2>, dtype: WeightDtype) -> GpuWeight<R> {
        match dtype {
            WeightDtype::F32 => GpuWeight::from_tensor(raw(master)),
            WeightDtype::Bf16 => GpuWeight::from_tensor(convert(&raw(master), DType::BF16)),
            WeightDtype::Int8 | WeightDtype::Int4 => {
                let [_, in_features] = master.dims();
                let device = master.device();
                Self::pack_weight(HostMatrix::from_f32(to_host(master), in_features), dtype, &device)
            }
        }
    }

    fn stack_weights(weights: Vec<GpuWeight<R>>, device: &R::Device) -> Vec<GpuWeight<R>> {
        GpuWeight::stack(weights, gpu_profile::<R>(device).max_tensor_bytes() as usize)
    }

    fn packed_embedding(weight: &GpuWeight<R>, rows: &[u32]) -> Tensor<Self, 2> {
        wrap(weight.select_rows(rows))
    }

    fn packed_linear(x: Tensor<Self, 2>, weight: &GpuWeight<R>) -> Tensor<Self, 2> {
        let x = raw(x);
        if let [only_block] = &weight.blocks[..] {
            return wrap(weight_product(None, &x, only_block, Orientation::Transposed));
        }
        let x = convert(&x, DType::F32);
        let product = |block| wrap(weight_product(None, &x, block, Orientation::Transposed));
        Tensor::cat(weight.blocks.iter().map(product).collect(), 1)
    }

    fn linear_backward_input(grad_output: Tensor<Self, 2>, weight: &GpuWeight<R>) -> Tensor<Self, 2> {
        add_plain_product(None, raw(grad_output), weight)
    }

    fn should_group(weight: &GpuWeight<R>, num_rows: usize) -> bool {
        matmul::should_group(weight, num_rows)
    }

    fn grouped_linear(x: Tensor<Self, 2>, groups: &[RowGroup<GpuWeight<R>>]) -> Tensor<Self, 2> {
        wrap(grouped_product(&raw(x), groups, Orientation::Transposed))
    }

    fn grouped_linear_backward_input(grad: Tensor<Self, 2>, groups: &[RowGroup<GpuWeight<R>>]) -> Tensor<Self, 2> {
        wrap(grouped_product(&raw(grad), groups, Orientation::Plain))
    }

    fn svf_residual(
        x: Tensor<Self, 2>,
        coordinates: Tensor<Self, 2>,
        delta: Tensor<Self, 2>,
        basis: &GpuWeight<R>,
    ) -> Tensor<Self, 2> {
        add_plain_product(Some(raw(x)), binary(BinaryOp::Multiply, &raw(coordinates), &raw(delta)), basis)
    }

    fn addmm(addend: Option<Tensor<Self, 2>>, a: Tensor<Self, 2>, b: Tensor<Self, 2>) -> Tensor<Self, 2> {
        wrap(addmm(addend.map(raw).as_ref(), &raw(a), &raw(b)))
    }

    fn mul_sum_rows(a: Tensor<Self, 2>, b: Tensor<Self, 2>) -> Tensor<Self, 2> {
        wrap(binary(BinaryOp::Multiply, &raw(a), &raw(b))).sum_dim(0)
    }

    fn add_bias(x: Tensor<Self, 2>, bias: Tensor<Self, 2>) -> Tensor<Self, 2> {
        wrap(binary(BinaryOp::Add, &raw(x), &raw(bias)))
    }

    fn add_residual(x: Tensor<Self, 2>, residual: Tensor<Self, 2>) -> Tensor<Self, 2> {
        wrap(binary(BinaryOp::Add, &raw(residual), &raw(x)))
    }

    fn rms_norm(x: Tensor<Self, 2>, weight: Tensor<Self, 2>, eps: f32, dtype: DType) -> Tensor<Self, 2> {
        wrap(rms_norm::rms_norm(&raw(x), &raw(weight), eps, dtype))
    }

    fn rms_norm_backward(
        x: Tensor<Self, 2>,
        weight: Tensor<Self, 2>,
        eps: f32,
        grad_output: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        wrap(rms_norm::rms_norm_backward(&raw(x), &raw(weight), eps, &raw(grad_output)))
    }

    fn swiglu(gate: Tensor<Self, 2>, up: Tensor<Self, 2>) -> Tensor<Self, 2> {
        wrap(swiglu::swiglu(&GateAndUp { gate: raw(gate), up: raw(up) }))
    }

    fn swiglu_backward(gate: Tensor<Self, 2>, up: Tensor<Self, 2>, grad_output: Tensor<Self, 2>) -> SwigluGrads<Self> {
        let grads = swiglu::swiglu_backward(&GateAndUp { gate: raw(gate), up: raw(up) }, &raw(grad_output));
        SwigluGrads { grad_gate: wrap(grads.gate), grad_up: wrap(grads.up) }
    }

    fn rope(x: Tensor<Self, 2>, head_dim: usize, cos: Tensor<Self, 2>, sin: Tensor<Self, 2>) -> Tensor<Self, 2> {
        wrap(rope::rope(&raw(x), head_dim, &Rotation { cos: raw(cos), sin: raw(sin) }))
    }

    fn log_softmax_rows(logits: Tensor<Self, 2>) -> Tensor<Self, 2> {
        wrap(cross_entropy::log_softmax(&raw(logits)))
    }

    fn token_log_probs(logits: Tensor<Self, 2>, targets: &[u32]) -> TokenLogProbs<Self> {
        let scores = cross_entropy::token_log_probs(&raw(logits), targets);
        TokenLogProbs {
            log_prob: wrap(scores.log_prob),
            is_argmax: wrap(scores.is_argmax),
            grad_logits: wrap(scores.grad_logits),
        }
    }

    fn sample(logits: Tensor<Self, 2>, requests: &[SampleRequest]) -> Vec<Option<Sampled>> {
        if requests.is_empty() {
            return Vec::new();
        }
        let results = to_host::<Self, 2>(wrap(sampling::sample(&raw(logits), requests)));
        let mut sampled = Vec::with_capacity(requests.len());
        for (&[column, log_prob], request) in results.as_chunks().0.iter().zip(requests) {
            let log_prob = if request.with_log_prob { log_prob.into() } else { 0.0 };
            sampled.push((column >= 0.0).then_some(Sampled { column: column as u32, log_prob }));
        }
        sampled
    }

    fn attention_plan(
        layout: &AttentionLayout,
        heads: HeadConfig,
        softcap: Option<f32>,
        dtype: DType,
        device: &R::Device,
    ) -> AttentionPlan<R> {
        AttentionPlan::new(layout, heads, softcap, dtype, device)
    }

    fn paged_attention(
        qkv: Qkv<Tensor<Self, 2>>,
        plan: &AttentionPlan<R>,
        sliding_window: Option<usize>,
        kv_cache: &mut Self::LayerKvCache,
    ) -> Tensor<Self, 2> {
        wrap(attention::attention(&qkv.map(raw), None, plan, sliding_window, kv_cache))
    }

    fn rope_and_paged_attention(
        qkv: Qkv<Tensor<Self, 2>>,
        _head_dim: usize,
        CosSin { cos, sin }: &CosSin<Self>,
        plan: &AttentionPlan<R>,
        sliding_window: Option<usize>,
        kv_cache: &mut Self::LayerKvCache,
    ) -> Tensor<Self, 2> {
        let rotation = Rotation { cos: raw(cos.clone()), sin: raw(sin.clone()) };
        wrap(attention::attention(&qkv.map(raw), Some(&rotation), plan, sliding_window, kv_cache))
    }

    fn paged_attention_backward(
        qkv: Qkv<Tensor<Self, 2>>,
        plan: &AttentionPlan<R>,
        sliding_window: Option<usize>,
        grad_output: Tensor<Self, 2>,
    ) -> Qkv<Tensor<Self, 2>> {
        attention::attention_backward(&qkv.map(raw), plan, sliding_window, raw(grad_output)).map(wrap)
    }
}

impl<R: CubeRuntime, Bool: BoolElement> ParameterOps for Gpu<R, Bool> {
    fn adamw_step(
        tensors: AdamWTensors<Tensor<Self, 2>>,
        grad: Tensor<Self, 2>,
        step: &AdamWStep,
    ) -> AdamWTensors<Tensor<Self, 2>> {
        let AdamWTensors { param, exp_avg, exp_avg_sq } = tensors;
        let tensors = AdamWTensors { param: raw(param), exp_avg: raw(exp_avg), exp_avg_sq: raw(exp_avg_sq) };
        let AdamWTensors { param, exp_avg, exp_avg_sq } = adamw::adamw_step(tensors, &raw(grad), step);
        AdamWTensors { param: wrap(param), exp_avg: wrap(exp_avg), exp_avg_sq: wrap(exp_avg_sq) }
    }

    fn svf_delta(logits: Tensor<Self, 2>, singular_values: Tensor<Self, 2>) -> Tensor<Self, 2> {
        wrap(svf::svf_delta(&raw(logits), &raw(singular_values)))
    }

    fn svf_delta_backward(
        logits: Tensor<Self, 2>,
        singular_values: Tensor<Self, 2>,
        grad: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        wrap(svf::svf_delta_backward(&raw(logits), &raw(singular_values), &raw(grad)))
    }

    fn squared_norm(tensors: Vec<Tensor<Self, 2>>) -> f64 {
        if tensors.is_empty() {
            return 0.0;
        }
        let tensors: Vec<CubeTensor<R>> = tensors.into_iter().map(raw).collect();
        to_host::<Self, 2>(wrap(adamw::partial_squared_norms(&tensors))).into_iter().map(f64::from).sum()
    }
}
