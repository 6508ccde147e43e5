//! The forward and backward passes of training, with optional gradient checkpointing.
//!
//! Each layer has an autodiff graph of its own, and an outer loop takes the gradient from one graph to the next. A
//! layer is recomputed in that loop and not within a backward function, because Burn cannot begin a backward pass
//! during another.

use burn::backend::Autodiff;
use burn::tensor::{IndexingUpdateOp, Tensor};

use super::batch::Batch;
use super::context::ForwardContext;
use super::decoder::Decoder;
use crate::adapter::ActiveAdapters;
use crate::backend::{MaybeAutodiff, TransformerOps, backward_with_grad, contiguous, index_tensor};

/// A finished forward pass, with what its backward pass needs.
pub struct TrainForward<'a, B: TransformerOps> {
    decoder: &'a Decoder<B>,
    ctx: ForwardContext<'a, B>,
    /// The layers before the first trained one. Nothing is saved of them.
    num_frozen_layers: usize,
    /// One entry for each stage after those.
    saved: Vec<Saved<B>>,
    /// The numbers of stages after which the output is read.
    output_depths: Vec<usize>,
    /// The final hidden states, `[output_rows, hidden_size]`. Under a classification head, they are the states that the
    /// head reads, side by side.
    pub hidden: Tensor<B, 2>,
}

/// A part of the model that has an autodiff graph of its own.
#[derive(Clone, Copy)]
enum Stage {
    Layer(usize),
    FinalNorm,
}

/// What the forward pass keeps of a stage.
enum Saved<B: TransformerOps> {
    /// Only the input is kept, and the backward pass recomputes the stage from it.
    Checkpoint { stage: Stage, input: Tensor<B, 2> },
    /// All activations are kept.
    Graph(Graph<B>),
}

/// The two ends of a stage's autodiff graph, which keep all that lies between them alive.
struct Graph<B: TransformerOps> {
    input: Tensor<Autodiff<B>, 2>,
    output: Tensor<Autodiff<B>, 2>,
}

impl<B: TransformerOps> Decoder<B> {
    /// Computes [`Self::forward`] under adapters that are being trained. This rank must hold all layers and all heads.
    ///
    /// With `gradient_checkpointing`, only each layer's input is kept. That saves most of the memory at the price of a
    /// second forward pass, and changes no bit of the gradient.
    pub fn forward_train<'a>(
        &'a self,
        batch: &Batch,
        output_rows: &[u32],
        adapters: &'a ActiveAdapters<B>,
        gradient_checkpointing: bool,
    ) -> TrainForward<'a, B> {
        let ctx = self.forward_context(batch, output_rows, adapters);
        let num_layers = self.layers.len();
        let output_depths = match &adapters.trained_head {
            Some(head) => head.config.layers.clone(),
            None => vec![num_layers + 1],
        };
        let num_stages = output_depths[output_depths.len() - 1];
        let num_frozen_layers = adapters.first_trained_layer().min(num_layers).min(num_stages);

        let mut hidden = self.embed(&ctx);
        let mut outputs = Vec::new();
        let mut saved = Vec::new();
        for depth in 0..num_stages {
            if output_depths.contains(&depth) {
                outputs.push(hidden.clone());
            }
            let stage = if depth < num_layers { Stage::Layer(depth) } else { Stage::FinalNorm };
            if depth < num_frozen_layers {
                hidden = self.run_stage::<B>(stage, hidden, &ctx);
            } else if gradient_checkpointing {
                saved.push(Saved::Checkpoint { stage, input: hidden.clone() });
                hidden = self.run_stage::<B>(stage, hidden, &ctx);
            } else {
                let graph = self.record_stage(stage, hidden, &ctx);
                hidden = graph.output.clone().inner();
                saved.push(Saved::Graph(graph));
            }
        }
        if adapters.trained_head.is_some() {
            outputs.push(hidden);
            hidden = ctx.select_output_rows::<B>(Tensor::cat(outputs, 1));
        }
        TrainForward { decoder: self, ctx, num_frozen_layers, saved, output_depths, hidden }
    }

    fn run_stage<T: MaybeAutodiff<B>>(
        &self,
        stage: Stage,
        input: Tensor<T, 2>,
        ctx: &ForwardContext<B>,
    ) -> Tensor<T, 2> {
        match stage {
            Stage::Layer(index) => self.layers[index].forward(input, ctx),
            Stage::FinalNorm => self.final_norm(input, ctx),
        }
    }

    /// Runs a stage under autodiff.
    fn record_stage(&self, stage: Stage, input: Tensor<B, 2>, ctx: &ForwardContext<B>) -> Graph<B> {
        let input = Tensor::from_inner(input).require_grad();
        Graph { input: input.clone(), output: self.run_stage(stage, input, ctx) }
    }
}

impl<B: TransformerOps> TrainForward<'_, B> {
    /// Accumulates the gradients of the adapters, given the gradient of [`Self::hidden`].
    ///
    /// Returns the load-balancing loss, whose gradient is accumulated with them. It is 0 unless the batch asks for it.
    pub fn backward(self, grad_hidden: Tensor<B, 2>) -> f64 {
        let mut output_grads = self.split_by_depth(grad_hidden);
        let mut grad = output_grads.pop().expect("the last stage is always read");
        for (index, saved) in self.saved.into_iter().enumerate().rev() {
            let Graph { input, output } = match saved {
                Saved::Checkpoint { stage, input } => self.decoder.record_stage(stage, input, &self.ctx),
                Saved::Graph(graph) => graph,
            };
            let mut grads = backward_with_grad(output, grad);
            grad = input.grad_remove(&mut grads).expect("every stage depends on its input");
            if self.output_depths.contains(&(self.num_frozen_layers + index)) {
                grad = grad + output_grads.pop().expect("each depth has a gradient");
            }
        }
        self.decoder.embed_backward(grad, &self.ctx);
        self.ctx.aux_loss.map_or(0.0, |aux_loss| aux_loss.total())
    }

    /// Returns the gradient of the output of each of `output_depths`.
    fn split_by_depth(&self, grad_hidden: Tensor<B, 2>) -> Vec<Tensor<B, 2>> {
        if self.ctx.adapters.active.trained_head.is_none() {
            return vec![grad_hidden];
        }
        let device = grad_hidden.device();
        let [_, width] = grad_hidden.dims();
        let output_rows = index_tensor(&self.ctx.output_rows, &device);
        let zeros = Tensor::zeros([self.ctx.input_ids.len(), width], &device);
        let grad = zeros.select_assign(0, output_rows, grad_hidden, IndexingUpdateOp::Add); // [rows, width]
        grad.chunk(self.output_depths.len(), 1).into_iter().map(contiguous).collect()
    }
}
