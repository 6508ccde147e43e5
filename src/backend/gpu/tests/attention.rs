//! Attention over packed sequences, and over a KV cache that grows.

use super::*;
use crate::backend::tests::shared_prefix_layout;
use crate::backend::{CosSin, HeadConfig, Qkv};
use crate::model::{Batch, BlockTable, PageAllocator};

struct Case {
    heads: HeadConfig,
    sliding_window: Option<usize>,
}

const CASES: [Case; 3] = [
    Case { heads: HeadConfig { num_heads: 6, num_kv_heads: 2, head_dim: 24 }, sliding_window: None },
    Case { heads: HeadConfig { num_heads: 6, num_kv_heads: 2, head_dim: 24 }, sliding_window: Some(40) },
    Case { heads: HeadConfig { num_heads: 2, num_kv_heads: 2, head_dim: 10 }, sliding_window: Some(5) },
];

fn random_qkv<B: Backend>(num_tokens: usize, heads: HeadConfig, name: &str) -> Qkv<Tensor<B, 2>> {
    let input =
        |num_heads: usize, part| strided_noise::<B>(num_tokens, num_heads * heads.head_dim, &format!("{name} {part}"));
    Qkv { q: input(heads.num_heads, "q") * 3.0, k: input(heads.num_kv_heads, "k"), v: input(heads.num_kv_heads, "v") }
}

#[test]
fn packed_sequences_with_shared_prefixes_agree_in_both_directions() {
    fn run<B: TransformerOps>(&Case { heads, sliding_window }: &Case) -> Vec<Tensor<B, 2>> {
        let layout = shared_prefix_layout();
        let num_tokens = layout.slots.len();
        let plan = B::attention_plan(&layout, heads, &Default::default());
        let qkv = random_qkv::<B>(num_tokens, heads, "inputs");
        let output = B::paged_attention(qkv.clone(), &plan, sliding_window, &mut Default::default());
        let grad_output = strided_noise(num_tokens, heads.num_heads * heads.head_dim, "grad");
        let grads = B::paged_attention_backward(qkv, &plan, sliding_window, grad_output);
        vec![output, grads.q, grads.k, grads.v]
    }
    for case in &CASES {
        assert_agree(run(case), run(case), &format!("{:?}", case.heads));
    }
}

#[test]
fn decoding_with_rope_agrees_while_the_cache_grows() {
    fn run<B: TransformerOps>(&Case { heads, sliding_window }: &Case) -> Vec<Tensor<B, 2>> {
        let mut kv_cache = Default::default();
        let mut allocator = PageAllocator::default();
        let mut sequences = [BlockTable::for_adapter(0), BlockTable::for_adapter(0)];
        let mut outputs = Vec::new();
        for (step, new_tokens) in [[15, 3], [1, 1], [1, 50], [1, 1]].into_iter().enumerate() {
            let mut batch = Batch::default();
            for (sequence, num_tokens) in sequences.iter_mut().zip(new_tokens) {
                batch.push(&mut allocator, sequence, &vec![0; num_tokens]);
            }
            let plan = B::attention_plan(batch.layout(), heads, &Default::default());
            let qkv = random_qkv(batch.len(), heads, &format!("step {step}"));
            let cos_sin =
                CosSin { cos: strided_noise(batch.len(), 4, "cos"), sin: strided_noise(batch.len(), 4, "sin") };
            outputs.push(B::rope_and_paged_attention(
                qkv,
                heads.head_dim,
                &cos_sin,
                &plan,
                sliding_window,
                &mut kv_cache,
            ));
        }
        outputs
    }
    for case in &CASES {
        assert_agree(run(case), run(case), &format!("{:?}", case.heads));
    }
}
