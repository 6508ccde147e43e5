//! The forward and backward passes of training, with optional gradient checkpointing.
//!
//! Each layer has an autodiff graph of its own, and an outer loop takes the gradient from one graph to the next. A
//! layer is recomputed in that loop and not within a backward function, because Burn cannot begin a backward pass
//! during another.

use burn::backend::Autodiff;
use burn::tensor::Tensor;

use super::batch::Batch;
use super::context::ForwardContext;
use super::decoder::Decoder;
use crate::adapter::ActiveAdapters;
use crate::backend::{MaybeAutodiff, TransformerOps, backward_with_grad};

/// A finished forward pass, with what its backward pass needs.
pub struct TrainForward<'a, B: TransformerOps> {
    decoder: &'a Decoder<B>,
    ctx: ForwardContext<'a, B>,
    /// One entry for each layer from the first trained one on, and one for the final norm.
    saved: Vec<Saved<B>>,
    /// The final hidden states, `[output_rows, hidden_size]`.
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
        let first_trained = adapters.first_trained_layer().min(num_layers);

        let mut hidden = self.embed(&ctx);
        for frozen_layer in &self.layers[..first_trained] {
            hidden = frozen_layer.forward::<B>(hidden, &ctx);
        }

        let mut saved = Vec::new();
        for stage in (first_trained..num_layers).map(Stage::Layer).chain([Stage::FinalNorm]) {
            if gradient_checkpointing {
                saved.push(Saved::Checkpoint { stage, input: hidden.clone() });
                hidden = self.run_stage::<B>(stage, hidden, &ctx);
            } else {
                let graph = self.record_stage(stage, hidden, &ctx);
                hidden = graph.output.clone().inner();
                saved.push(Saved::Graph(graph));
            }
        }
        TrainForward { decoder: self, ctx, saved, hidden }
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
        let mut grad = grad_hidden;
        for saved in self.saved.into_iter().rev() {
            let Graph { input, output } = match saved {
                Saved::Checkpoint { stage, input } => self.decoder.record_stage(stage, input, &self.ctx),
                Saved::Graph(graph) => graph,
            };
            let mut grads = backward_with_grad(output, grad);
            grad = input.grad_remove(&mut grads).expect("every stage depends on its input");
        }
        self.decoder.embed_backward(grad, &self.ctx);
        self.ctx.aux_loss.map_or(0.0, |aux_loss| aux_loss.total())
    }
}
