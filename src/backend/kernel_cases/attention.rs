//! Attention over packed sequences, and over a KV cache that grows.

use std::ops::Range;

use burn::tensor::Tensor;

use super::case::{Inputs, KernelResult};
use crate::backend::{AttentionLayout, CosSin, HeadConfig, PAGE_SIZE, PageSpan, Qkv, Segment, TransformerOps};

struct Case {
    heads: HeadConfig,
    sliding_window: Option<usize>,
    softcap: Option<f32>,
}

const CASES: [Case; 3] = [
    Case { heads: HeadConfig { num_heads: 6, num_kv_heads: 2, head_dim: 40 }, sliding_window: None, softcap: None },
    Case {
        heads: HeadConfig { num_heads: 6, num_kv_heads: 2, head_dim: 40 },
        sliding_window: Some(40),
        softcap: Some(1.5),
    },
    Case { heads: HeadConfig { num_heads: 2, num_kv_heads: 2, head_dim: 11 }, sliding_window: Some(5), softcap: None },
];

pub fn cases<B: TransformerOps>(inputs: &Inputs<B>) -> Vec<KernelResult> {
    vec![
        inputs.result("packed attention", CASES.iter().flat_map(|case| packed(inputs, case)).collect()),
        inputs.result("paged attention", CASES.iter().flat_map(|case| decoding(inputs, case)).collect()),
    ]
}

/// Returns the spans that hold `positions` in consecutive pages from `first_page` on.
fn spans(first_page: usize, positions: Range<usize>) -> Vec<PageSpan> {
    let span = |(start, page)| PageSpan { page, start, len: PAGE_SIZE.min(positions.end - start) };
    positions.clone().step_by(PAGE_SIZE).zip(first_page..).map(span).collect()
}

/// Adds a segment that computes the positions of `kv_spans` from `first_position` on.
fn push_segment(layout: &mut AttentionLayout, kv_spans: Vec<PageSpan>, first_position: usize) {
    let first_row = layout.slots.len();
    for span in &kv_spans {
        for position in span.start.max(first_position)..span.end() {
            layout.positions.push(position);
            layout.slots.push(span.page * PAGE_SIZE + position - span.start);
        }
    }
    layout.segments.push(Segment { rows: first_row..layout.slots.len(), kv_spans });
}

fn random_qkv<B: TransformerOps>(inputs: &Inputs<B>, num_tokens: usize, heads: HeadConfig) -> Qkv<Tensor<B, 2>> {
    let input = |num_heads: usize, scale: f32, name: &str| {
        inputs.activation([num_tokens, num_heads * heads.head_dim], scale, &format!("{name} of {num_tokens} tokens"))
    };
    Qkv {
        q: input(heads.num_heads, 2.0, "q"),
        k: input(heads.num_kv_heads, 1.0, "k"),
        v: input(heads.num_kv_heads, 1.0, "v"),
    }
}

/// Runs both directions on a long sequence, another that shares a prefix which ends inside a page, and a single token.
fn packed<B: TransformerOps>(inputs: &Inputs<B>, &Case { heads, sliding_window, softcap }: &Case) -> Vec<Tensor<B, 2>> {
    let mut layout = AttentionLayout::default();
    push_segment(&mut layout, spans(0, 0..150), 0);
    push_segment(&mut layout, [spans(0, 0..21), spans(10, 21..40)].concat(), 21);
    push_segment(&mut layout, spans(12, 0..1), 0);
    let num_tokens = layout.slots.len();

    let plan = B::attention_plan(&layout, heads, softcap, inputs.activation_dtype, &inputs.device);
    let qkv = random_qkv(inputs, num_tokens, heads);
    let output = B::paged_attention(qkv.clone(), &plan, sliding_window, &mut Default::default());
    let grad_output = inputs.f32([num_tokens, heads.num_heads * heads.head_dim], "grad");
    let grads = B::paged_attention_backward(qkv, &plan, sliding_window, grad_output);
    vec![output, grads.q, grads.k, grads.v]
}

/// Continues two sequences with RoPE. In the third step the second outgrows the cache.
fn decoding<B: TransformerOps>(
    inputs: &Inputs<B>,
    &Case { heads, sliding_window, softcap }: &Case,
) -> Vec<Tensor<B, 2>> {
    const FIRST_PAGES: [usize; 2] = [0, 2];
    let mut kv_cache = Default::default();
    let mut lengths = [0; 2];
    let mut outputs = Vec::new();
    for new_tokens in [[15, 3], [1, 1], [1, 50], [2, 1]] {
        let mut layout = AttentionLayout::default();
        for ((length, num_new), first_page) in lengths.iter_mut().zip(new_tokens).zip(FIRST_PAGES) {
            push_segment(&mut layout, spans(first_page, 0..*length + num_new), *length);
            *length += num_new;
        }
        let num_tokens = layout.slots.len();
        let plan = B::attention_plan(&layout, heads, softcap, inputs.activation_dtype, &inputs.device);
        let qkv = random_qkv(inputs, num_tokens, heads);
        let cos_sin = CosSin { cos: inputs.f32([num_tokens, 4], "cos"), sin: inputs.f32([num_tokens, 4], "sin") };
        outputs.push(B::rope_and_paged_attention(qkv, heads.head_dim, &cos_sin, &plan, sliding_window, &mut kv_cache));
    }
    outputs
}
