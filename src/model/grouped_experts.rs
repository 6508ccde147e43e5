//! Many experts in three launches. On a GPU, launching each expert's products alone would take longer than running them.

use burn::tensor::Tensor;

use super::expert_parallel::LocalExperts;
use super::linear::Linear;
use super::mlp::GatedMlp;
use crate::adapter::ActiveAdapters;
use crate::backend::{MaybeAutodiff, RowGroup, TransformerOps, ops};

/// Stores the experts' `gate_proj` weights together, and likewise their `up_proj` and `down_proj` weights.
pub(super) fn stack_experts<B: TransformerOps>(experts: &mut LocalExperts<B>, device: &B::Device) {
    stack_projection(experts.values_mut().map(|expert| &mut expert.gate_proj).collect(), device);
    stack_projection(experts.values_mut().map(|expert| &mut expert.up_proj).collect(), device);
    stack_projection(experts.values_mut().map(|expert| &mut expert.down_proj).collect(), device);
}

fn stack_projection<B: TransformerOps>(linears: Vec<&mut Linear<B>>, device: &B::Device) {
    let weights = linears.iter().map(|linear| linear.weight.base.value.clone()).collect();
    for (linear, stacked) in linears.into_iter().zip(B::stack_weights(weights, device)) {
        linear.weight.base.value = stacked;
    }
    // This frees the buffers that the weights came in.
    B::memory_cleanup(device);
}

/// Returns whether an expert with `num_rows` should join the grouped products. One that an adapter changes cannot.
pub(super) fn should_group<B: TransformerOps>(
    expert: &GatedMlp<B>,
    num_rows: usize,
    adapters: &ActiveAdapters<B>,
) -> bool {
    [&expert.gate_proj, &expert.up_proj, &expert.down_proj].into_iter().all(|linear| {
        let weight = &linear.weight.base;
        let is_plain = linear.bias.is_none() && weight.shard.is_none();
        is_plain && B::should_group(&weight.value, num_rows) && !adapters.changes(&linear.module)
    })
}

/// Runs each row of `x`, which is `[rows, hidden_size]`, through its one of `expert_ids`. Equal ids follow each other.
pub(super) fn forward_grouped<B: TransformerOps, T: MaybeAutodiff<B>>(
    experts: &LocalExperts<B>,
    expert_ids: &[u32],
    x: Tensor<T, 2>,
) -> Tensor<T, 2> {
    let project = |x: Tensor<T, 2>, projection: fn(&GatedMlp<B>) -> &Linear<B>| {
        let mut groups = Vec::new();
        for rows in expert_ids.chunk_by(|first, second| first == second) {
            let weight = projection(&experts[&(rows[0] as usize)]).weight.base.value.clone();
            groups.push(RowGroup { weight, num_rows: rows.len() });
        }
        ops::grouped_linear::<B, T>(x, groups)
    };
    let gate = project(x.clone(), |expert| &expert.gate_proj); // [rows, intermediate_size]
    let up = project(x, |expert| &expert.up_proj); // [rows, intermediate_size]
    project(ops::swiglu::<B, T>(gate, up), |expert| &expert.down_proj)
}
