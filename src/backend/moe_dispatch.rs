//! Dispatch and combine for a mixture of experts (MoE): each token goes to its `top_k` experts, and their outputs come
//! back as a weighted sum.
//!
//! An expert's batch is never padded to the size of the input. That does not fit Burn's autodiff graph, where a node
//! has one output and a fixed number of inputs. So the experts' tensors pass between nodes through a [`SideChannel`],
//! and the edges carry `[1, 1]` *ordering tensors*, whose only purpose is to make the backward pass visit the nodes in
//! the right order:
//!
//! ```text
//! x ─ fork ┬ gather ─ expert ─ deposit ┬ join ─ combine ─ output
//!          └ gather ─ expert ─ deposit ┘           └ router scores
//! ```

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::tensor::Tensor;

use super::{MaybeAutodiff, RoutedRow, TransformerOps, from_host, to_host};

/// An expert that a token goes to.
#[derive(Debug, Clone, Copy)]
pub struct ExpertChoice {
    pub expert: u32,
    /// Multiplies the expert's output.
    pub weight: f32,
}

/// The tokens that one expert receives, or that several experts receive which are computed together.
pub struct ExpertBatch {
    /// Whether it is the batch that several experts share.
    pub is_shared: bool,
    /// The expert of each row of the batch, in ascending order.
    pub experts: Vec<u32>,
    /// The row in the input of each row of the batch. For one expert they are in ascending order.
    pub token_rows: Vec<u32>,
}

/// The routing of one MoE layer: which tokens go to which experts, with what weights.
pub struct ExpertDispatch {
    /// One batch for each expert that runs alone and receives any token, in their order, and then any shared batch.
    batches: Vec<ExpertBatch>,
    /// `[tokens, top_k]`: where each token lies in `batches`, in the order in which the outputs are added up.
    routes: Vec<RoutedRow>,
    top_k: usize,
}

impl ExpertDispatch {
    /// Groups the tokens by expert. `choices` is `[tokens, top_k]`. The experts for which `is_shared` holds get one batch
    /// together.
    pub fn new(choices: &[ExpertChoice], top_k: usize, is_shared: impl Fn(u32) -> bool) -> Self {
        let mut order: Vec<usize> = (0..choices.len()).collect();
        order.sort_by_key(|&index| (is_shared(choices[index].expert), choices[index].expert));
        let is_same_batch = |&first: &usize, &second: &usize| {
            let expert = choices[first].expert;
            is_shared(expert) || expert == choices[second].expert
        };

        let mut batches = Vec::new();
        let mut routes = vec![RoutedRow { tensor_index: 0, row: 0, weight: 0.0 }; choices.len()];
        for members in order.chunk_by(is_same_batch) {
            for (row, &index) in (0..).zip(members) {
                routes[index] = RoutedRow { tensor_index: batches.len() as u32, row, weight: choices[index].weight };
            }
            batches.push(ExpertBatch {
                is_shared: is_shared(choices[members[0]].expert),
                experts: members.iter().map(|&index| choices[index].expert).collect(),
                token_rows: members.iter().map(|&index| (index / top_k) as u32).collect(),
            });
        }
        Self { batches, routes, top_k }
    }

    /// Runs the experts on `x`, `[tokens, hidden]`, and returns the weighted sum of their outputs for each token.
    ///
    /// `run_batch(batch, input)` computes the experts of one batch on its rows. The routing weights were derived from
    /// `router_scores`, and `router_backward` takes their gradient, `[tokens, top_k]`, to that of the scores.
    pub fn apply<B: TransformerOps, T: MaybeAutodiff<B>>(
        self,
        x: Tensor<T, 2>,
        router_scores: Tensor<T, 2>,
        run_batch: impl Fn(&ExpertBatch, Tensor<T, 2>) -> Tensor<T, 2>,
        router_backward: impl FnOnce(&[f32]) -> Vec<f32> + Send + 'static,
    ) -> Tensor<T, 2> {
        let dispatch = Arc::new(self);
        // This carries the gradients of the experts' inputs.
        let input_channel = SideChannel::<B>::new(dispatch.batches.len());
        // This carries the experts' outputs forward, and later their gradients back.
        let output_channel = SideChannel::<B>::new(dispatch.batches.len());

        let (forked, x) = dispatch.fork::<B, T>(x, &input_channel);
        let mut deposited = Vec::new();
        for (index, batch) in dispatch.batches.iter().enumerate() {
            let channel = input_channel.clone();
            let input = T::custom_op([forked.clone()], |[ordering]| {
                let input = batch.gather(&x, std::iter::repeat(1.0));
                (input, move |grad_input| {
                    channel.put(index, grad_input);
                    [ordering]
                })
            });
            let output = run_batch(batch, input);
            deposited.push(deposit::<B, T>(output, index, output_channel.clone()));
        }
        let joined = deposited.into_iter().reduce(join::<B, T>).expect("every token has an expert");
        dispatch.combine::<B, T>(joined, router_scores, output_channel, router_backward)
    }

    /// Records the node from which all experts start. Returns its ordering tensor, and `x` outside the graph.
    ///
    /// In the backward pass it adds up, for each token, the gradients that its experts have left in `channel`.
    fn fork<B: TransformerOps, T: MaybeAutodiff<B>>(
        self: &Arc<Self>,
        x: Tensor<T, 2>,
        channel: &SideChannel<B>,
    ) -> (Tensor<T, 2>, Tensor<B, 2>) {
        let dispatch = Arc::clone(self);
        let channel = channel.clone();
        let mut detached_x = None;
        let ordering = T::custom_op([x], |[x]| {
            let ordering = ordering_tensor::<B>(&x.device());
            detached_x = Some(x);
            (ordering, move |_| {
                let unweighted: Vec<RoutedRow> =
                    dispatch.routes.iter().map(|&route| RoutedRow { weight: 1.0, ..route }).collect();
                [B::moe_combine(&channel.take_all(), &unweighted, dispatch.top_k)]
            })
        });
        (ordering, detached_x.expect("a custom op runs its forward pass at once"))
    }

    /// Records the node that takes the experts' outputs from `channel` and returns their weighted sum.
    ///
    /// In the backward pass it leaves the gradient of each expert's output in `channel`.
    fn combine<B: TransformerOps, T: MaybeAutodiff<B>>(
        self: Arc<Self>,
        joined: Tensor<T, 2>,
        router_scores: Tensor<T, 2>,
        channel: SideChannel<B>,
        router_backward: impl FnOnce(&[f32]) -> Vec<f32> + Send + 'static,
    ) -> Tensor<T, 2> {
        T::custom_op([joined, router_scores], |[ordering, router_scores]| {
            let [_, score_columns] = router_scores.dims();
            let expert_outputs = channel.take_all();
            let output = B::moe_combine(&expert_outputs, &self.routes, self.top_k);
            (output, move |grad_output: Tensor<B, 2>| {
                let grad_weights = to_host(B::moe_combine_backward(&expert_outputs, &self.routes, grad_output.clone()));
                drop(expert_outputs);
                for (index, weights) in self.weights_by_batch().into_iter().enumerate() {
                    channel.put(index, self.batches[index].gather(&grad_output, weights.into_iter()));
                }
                let grad_scores = from_host(router_backward(&grad_weights), score_columns, &grad_output.device());
                [ordering, grad_scores]
            })
        })
    }

    /// Returns the routing weight of each token of each batch.
    fn weights_by_batch(&self) -> Vec<Vec<f32>> {
        let mut weights: Vec<Vec<f32>> = self.batches.iter().map(|batch| vec![0.0; batch.token_rows.len()]).collect();
        for route in &self.routes {
            weights[route.tensor_index as usize][route.row as usize] = route.weight;
        }
        weights
    }
}

impl ExpertBatch {
    /// Returns this batch's rows of `all_tokens`, `[tokens, hidden]`, each multiplied by its entry in `weights`.
    fn gather<B: TransformerOps>(&self, all_tokens: &Tensor<B, 2>, weights: impl Iterator<Item = f32>) -> Tensor<B, 2> {
        let routes: Vec<RoutedRow> = self
            .token_rows
            .iter()
            .zip(weights)
            .map(|(&row, weight)| RoutedRow { tensor_index: 0, row, weight })
            .collect();
        B::moe_combine(std::slice::from_ref(all_tokens), &routes, 1)
    }
}

/// Records the node that moves an expert's output into `channel`, and that takes its gradient from there.
fn deposit<B: TransformerOps, T: MaybeAutodiff<B>>(
    expert_output: Tensor<T, 2>,
    index: usize,
    channel: SideChannel<B>,
) -> Tensor<T, 2> {
    T::custom_op([expert_output], |[output]| {
        let ordering = ordering_tensor::<B>(&output.device());
        channel.put(index, output);
        (ordering, move |_| [channel.take(index)])
    })
}

/// Records a node that depends on two ordering tensors.
fn join<B: TransformerOps, T: MaybeAutodiff<B>>(first: Tensor<T, 2>, second: Tensor<T, 2>) -> Tensor<T, 2> {
    T::custom_op([first, second], |[first, _]| (first, |grad: Tensor<B, 2>| [grad.clone(), grad]))
}

fn ordering_tensor<B: TransformerOps>(device: &B::Device) -> Tensor<B, 2> {
    Tensor::zeros([1, 1], device)
}

/// Passes one tensor for each expert batch between nodes of the autodiff graph, outside its edges. Clones share them.
#[derive(Clone)]
struct SideChannel<B: TransformerOps> {
    tensors: Arc<Mutex<Vec<Option<Tensor<B, 2>>>>>,
}

impl<B: TransformerOps> SideChannel<B> {
    fn new(num_batches: usize) -> Self {
        Self { tensors: Arc::new(Mutex::new(vec![None; num_batches])) }
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Option<Tensor<B, 2>>>> {
        self.tensors.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn put(&self, index: usize, tensor: Tensor<B, 2>) {
        self.lock()[index] = Some(tensor);
    }

    fn take(&self, index: usize) -> Tensor<B, 2> {
        self.lock()[index].take().expect("an earlier node has put the tensor there")
    }

    fn take_all(&self) -> Vec<Tensor<B, 2>> {
        let num_batches = self.lock().len();
        (0..num_batches).map(|index| self.take(index)).collect()
    }
}
