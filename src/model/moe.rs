//! The sparse feed-forward block: a mixture of experts (MoE).

use std::sync::{Arc, PoisonError};

use burn::tensor::Tensor;
use burn::tensor::activation::sigmoid;

use super::context::ForwardContext;
use super::expert_parallel::LocalExperts;
use super::grouped_experts::{forward_grouped, should_group};
use super::linear::{Linear, RowAdapters};
use super::mlp::DenseMlp;
use super::router::RouterConfig;
use crate::backend::{ExpertBatch, ExpertChoice, ExpertDispatch, MaybeAutodiff, TransformerOps, to_host};

/// A router that sends each token to a few of many experts, and perhaps a shared expert that every token goes through.
pub(super) struct SparseMoe<B: TransformerOps> {
    pub layer: usize,
    pub router: RouterConfig,
    /// Gives the router's logits.
    pub gate: Linear<B>,
    pub experts: Arc<LocalExperts<B>>,
    pub shared_expert: Option<DenseMlp<B>>,
    /// Gives one logit for each token, whose sigmoid weights the shared expert's output.
    pub shared_expert_gate: Option<Linear<B>>,
}

impl<B: TransformerOps> SparseMoe<B> {
    /// Maps `[rows, hidden_size]` to the same shape.
    pub fn forward<T: MaybeAutodiff<B>>(
        &self,
        x: Tensor<T, 2>,
        ctx: &ForwardContext<B>,
        adapters: &RowAdapters<B>,
    ) -> Tensor<T, 2> {
        let routed_output = self.routed_experts(x.clone(), ctx, adapters);
        let Some(shared_expert) = &self.shared_expert else {
            return routed_output;
        };
        let shared_output = match &self.shared_expert_gate {
            Some(shared_expert_gate) => {
                let weight = sigmoid(shared_expert_gate.forward(x.clone(), adapters)); // [rows, 1]
                shared_expert.forward(x, adapters) * weight
            }
            None => shared_expert.forward(x, adapters),
        };
        routed_output + shared_output
    }

    /// Returns for each row the weighted sum of the outputs of its experts. Each expert runs once, on all its rows.
    fn routed_experts<T: MaybeAutodiff<B>>(
        &self,
        x: Tensor<T, 2>,
        ctx: &ForwardContext<B>,
        adapters: &RowAdapters<B>,
    ) -> Tensor<T, 2> {
        let router_logits = self.gate.forward(x.clone(), adapters); // [rows, num_experts]
        let routing = self.router.route(to_host(router_logits.clone()));
        if let Some(router_outputs) = &ctx.router_outputs {
            router_outputs.lock().unwrap_or_else(PoisonError::into_inner).push(routing.clone());
        }

        let is_shared = self.experts_sharing_a_batch(&routing.choices, ctx);
        let dispatch = ExpertDispatch::new(&routing.choices, self.router.top_k, |expert| is_shared[expert as usize]);
        let run_batch = |batch: &ExpertBatch, x: Tensor<T, 2>| {
            let adapters = adapters.select(&batch.token_rows);
            match ctx.expert_parallel {
                Some(expert_parallel) => expert_parallel.forward(self.layer, batch.experts.clone(), x, &adapters),
                None if batch.is_shared => forward_grouped(&self.experts, &batch.experts, x),
                None => self.experts[&(batch.experts[0] as usize)].forward(x, &adapters),
            }
        };

        let aux_loss = ctx.aux_loss.clone();
        let router_backward = move |grad_weights: &[f32]| {
            let mut grad_logits = routing.backward(grad_weights);
            if let Some(aux_loss) = aux_loss {
                aux_loss.accumulate(&routing, &mut grad_logits);
            }
            grad_logits
        };
        dispatch.apply::<B, T>(x, router_logits, run_batch, router_backward)
    }

    /// Returns for each expert whether its rows go in the batch that several share. Under expert parallelism all do, for
    /// the all-to-all. Otherwise those do that a grouped product serves best.
    fn experts_sharing_a_batch(&self, choices: &[ExpertChoice], ctx: &ForwardContext<B>) -> Vec<bool> {
        if ctx.expert_parallel.is_some() {
            return vec![true; self.router.num_experts];
        }
        let mut num_rows = vec![0; self.router.num_experts];
        for choice in choices {
            num_rows[choice.expert as usize] += 1;
        }
        let experts = self.experts.values().zip(num_rows);
        experts.map(|(expert, num_rows)| num_rows > 0 && should_group(expert, num_rows, ctx.adapters.active)).collect()
    }
}
