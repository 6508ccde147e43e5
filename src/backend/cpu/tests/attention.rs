//! The CPU's attention against ndarray's.

use burn_ndarray::NdArray;

use super::harness::on_threads;
use crate::backend::cpu::attention::{AttentionPlan, LayerKvCache, attention};
use crate::backend::cpu::attention_backward::attention_backward;
use crate::backend::cpu::isa::{Isa, with_simd};
use crate::backend::tests::{assert_close, noise, shared_prefix_layout};
use crate::backend::{HeadConfig, Qkv, TransformerOps, from_host, to_host};

/// Random inputs for both passes of attention.
struct Case {
    plan: AttentionPlan,
    sliding_window: Option<usize>,
    qkv: Qkv<Vec<f32>>,
    grad_output: Vec<f32>,
}

#[derive(Debug, PartialEq)]
struct Results {
    output: Vec<f32>,
    grad_q: Vec<f32>,
    grad_k: Vec<f32>,
    grad_v: Vec<f32>,
}

impl Case {
    fn new(heads: HeadConfig, sliding_window: Option<usize>) -> Self {
        let layout = shared_prefix_layout();
        let q_len = layout.slots.len() * heads.num_heads * heads.head_dim;
        let kv_len = layout.slots.len() * heads.num_kv_heads * heads.head_dim;
        Self {
            plan: AttentionPlan { layout, heads, softcap: None },
            sliding_window,
            qkv: Qkv { q: noise(q_len, "q"), k: noise(kv_len, "k"), v: noise(kv_len, "v") },
            grad_output: noise(q_len, "grad"),
        }
    }

    fn run_ndarray(&self) -> Results {
        let device = Default::default();
        let num_tokens = self.plan.layout.slots.len();
        let to_tensor = |values: Vec<f32>| {
            let width = values.len() / num_tokens;
            from_host::<NdArray>(values, width, &device)
        };
        let plan = NdArray::attention_plan(&self.plan.layout, self.plan.heads, None, burn::tensor::DType::F32, &device);
        let qkv = self.qkv.clone().map(to_tensor);
        let grad_output = to_tensor(self.grad_output.clone());
        let output = NdArray::paged_attention(qkv.clone(), &plan, self.sliding_window, &mut None);
        let grads = NdArray::paged_attention_backward(qkv, &plan, self.sliding_window, grad_output).map(to_host);
        Results { output: to_host(output), grad_q: grads.q, grad_k: grads.k, grad_v: grads.v }
    }

    fn run_cpu(&self, isa: Isa) -> Results {
        let Self { plan, sliding_window, qkv, grad_output } = self;
        let qkv = Qkv { q: &qkv.q[..], k: &qkv.k[..], v: &qkv.v[..] };
        let output = with_simd!(isa, |simd| attention(simd, plan, qkv, *sliding_window, &mut LayerKvCache::default()));
        let grads = with_simd!(isa, |simd| attention_backward(simd, plan, qkv, *sliding_window, grad_output));
        Results { output, grad_q: grads.q, grad_k: grads.k, grad_v: grads.v }
    }
}

#[test]
fn attention_matches_ndarray_on_any_number_of_threads() {
    let cases = [
        Case::new(HeadConfig { num_heads: 6, num_kv_heads: 2, head_dim: 64 }, None),
        Case::new(HeadConfig { num_heads: 2, num_kv_heads: 2, head_dim: 10 }, Some(5)),
        Case::new(HeadConfig { num_heads: 5, num_kv_heads: 1, head_dim: 24 }, Some(40)),
    ];
    for case in cases {
        let expected = case.run_ndarray();
        for isa in Isa::available() {
            let what = format!("{} {:?}", isa.name(), case.plan.heads);
            let found = on_threads(1, || case.run_cpu(isa));
            assert_eq!(on_threads(3, || case.run_cpu(isa)), found, "{what}");
            assert_close(&found.output, &expected.output, 1e-5, &format!("{what} output"));
            assert_close(&found.grad_q, &expected.grad_q, 1e-5, &format!("{what} grad_q"));
            assert_close(&found.grad_k, &expected.grad_k, 1e-5, &format!("{what} grad_k"));
            assert_close(&found.grad_v, &expected.grad_v, 1e-5, &format!("{what} grad_v"));
        }
    }
}
