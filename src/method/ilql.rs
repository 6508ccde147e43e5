//! Implicit language Q-learning (Snell et al., 2023): value heads and an adapter, from logged replies with ratings.
//!
//! Each target token is an action `a`, and the tokens before it are its state `s`. The loss is the mean over all
//! actions of `L_Q + L_V + cql_scale · L_CQL + awac_scale · L_AWAC`, whose terms are the fields of [`IlqlTerms`].

use burn::tensor::Tensor;
use burn::tensor::backend::AutodiffBackend;

use super::{LossOutput, Objective, Policy, StepBatch, StepContext, Target, Trajectory};
use crate::adapter::value_heads::ValueHeadOutput;
use crate::config::IlqlConfig;
use crate::util::error::Result;

/// The most that the exponential weight of an action counts in the AWAC term.
const MAX_AWAC_WEIGHT: f64 = 100.0;

/// The objective of `method.kind = "ilql"`.
pub struct Ilql {
    pub config: IlqlConfig,
}

/// The terms of the loss, each summed over the actions. `Q̄` is the lowest of the target networks.
pub struct IlqlTerms<B: AutodiffBackend> {
    /// The temporal-difference error `(Q(s, a) - r - γ V(s'))²`, summed over the Q heads.
    pub q: Tensor<B, 1>,
    /// The expectile regression `|τ - 1(Q̄ < V)| (Q̄(s, a) - V(s))²`.
    pub v: Tensor<B, 1>,
    /// Conservative Q-learning, `logsumexp Q(s, ·) - Q(s, a)`, summed over the Q heads.
    pub cql: Tensor<B, 1>,
    /// The advantage-weighted cross-entropy `-exp(β (Q̄ - V)) log π(a | s)`.
    pub awac: Tensor<B, 1>,
    /// `[num_actions]`: the exponential in `awac`.
    awac_weights: Tensor<B, 1>,
    heads: ValueHeadOutput<B>,
}

impl<B: AutodiffBackend> Objective<B> for Ilql {
    type Item = Trajectory;

    fn name(&self) -> String {
        "ilql".into()
    }

    fn batch(&self, step: &StepContext) -> Result<StepBatch<Trajectory>> {
        let trajectories = step.trajectories()?;
        step.log("tokens", trajectories.iter().map(|trajectory| trajectory.sequence.num_targets()).sum::<usize>());
        Ok(StepBatch::per_token(trajectories))
    }

    fn loss(&self, policy: &Policy<B>, trajectories: &[&Trajectory]) -> LossOutput<B> {
        let IlqlTerms { q, v, cql, awac, awac_weights, heads } = self.terms(policy, trajectories);
        LossOutput::new(q.clone())
            .with_term("loss_q", q)
            .with_weighted_loss("loss_v", 1.0, v)
            .with_weighted_loss("loss_cql", self.config.cql_scale, cql)
            .with_weighted_loss("loss_awac", self.config.awac_scale, awac)
            .with_distribution("v", heads.v)
            .with_distributions("q", heads.q)
            .with_distribution("awac_weight", awac_weights)
    }
}

impl Ilql {
    pub fn terms<B: AutodiffBackend>(&self, policy: &Policy<B>, trajectories: &[&Trajectory]) -> IlqlTerms<B> {
        let IlqlConfig { tau, gamma, awac_beta, .. } = self.config;
        let heads = policy.value_heads().expect("a run on trajectories has value heads");

        // Every tensor from here on is [num_actions].
        let is_last = |target: &Target| target.position == trajectories[target.item].sequence.input_tokens().len();
        let reward = |target: &Target| if is_last(target) { trajectories[target.item].total_return } else { 0.0 };
        let rewards = policy.per_target(|target| reward(target) as f32);
        let discounts = policy.per_target(|target| if is_last(target) { 0.0 } else { gamma as f32 });
        let td_target = rewards + discounts * shift_left(heads.v.clone().detach());
        let q = sum_all(heads.q.iter().map(|q| (q.clone() - td_target.clone()).square()));

        let advantage = heads.target_q.clone() - heads.v.clone();
        let is_negative = advantage.clone().lower_elem(0.0).float();
        let expectile_weight = (tau - is_negative).abs();
        let v = (expectile_weight * advantage.clone().square()).sum();

        let cql = -sum_all(heads.q_log_probs.iter().cloned());

        let awac_weights = (advantage.detach() * awac_beta).exp().clamp_max(MAX_AWAC_WEIGHT);
        let awac = -(awac_weights.clone() * policy.log_probs()).sum();

        IlqlTerms { q, v, cql, awac, awac_weights, heads }
    }
}

/// Gives each element the value of the next, and the last one 0.
fn shift_left<B: AutodiffBackend>(x: Tensor<B, 1>) -> Tensor<B, 1> {
    let [len] = x.dims();
    let zero = Tensor::zeros([1], &x.device());
    Tensor::cat(vec![x, zero], 0).narrow(0, 1, len)
}

fn sum_all<B: AutodiffBackend>(tensors: impl Iterator<Item = Tensor<B, 1>>) -> Tensor<B, 1> {
    Tensor::cat(tensors.collect(), 0).sum()
}
