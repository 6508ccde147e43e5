//! A forward pass that can be taken back.

use std::sync::PoisonError;

use burn::backend::Autodiff;
use burn::tensor::Tensor;

use super::decoder::Pass;
use super::{Batch, Decoder};
use crate::adapter::ActiveAdapters;
use crate::backend::{MaybeAutodiff, TransformerOps, backward_with_grad};

/// The pass in stages, each with a graph of its own: the layers from the first trained one, and the final norm.
pub struct TrainForward<'a, B: TransformerOps> {
    pass: Pass<'a, B>,
    stages: Vec<(Stage, Kept<B>)>,
    /// The final hidden states.
    pub hidden: Tensor<B, 2>,
}

#[derive(Clone, Copy)]
enum Stage {
    Block(usize),
    Finish,
}

enum Kept<B: TransformerOps> {
    /// The stage will be computed again from this.
    Input(Tensor<B, 2>),
    /// Its input and its output, with all that lies between them.
    Graph([Tensor<Autodiff<B>, 2>; 2]),
}

impl<B: TransformerOps> Decoder<B> {
    /// [`Self::forward`] under an overlay that is being trained. To `recompute` is to keep only each layer's input,
    /// which saves most of the memory for a second forward pass and changes no bit of the gradient.
    pub fn forward_train<'a>(
        &'a self,
        batch: &Batch,
        rows: &[u32],
        overlay: &'a ActiveAdapters<B>,
        recompute: bool,
    ) -> TrainForward<'a, B> {
        let pass = Pass::new(self, batch, rows, overlay);
        let (first, mut stages) = (overlay.first_trained_layer().min(self.layers.len()), Vec::new());
        let mut x = (0..first).fold(pass.embed(), |x, layer| pass.block::<B>(layer, x));
        for stage in (first..self.layers.len()).map(Stage::Block).chain([Stage::Finish]) {
            if recompute {
                stages.push((stage, Kept::Input(x.clone())));
                x = stage.run::<B, B>(&pass, x);
            } else {
                let graph = stage.record(&pass, x);
                x = graph[1].clone().inner();
                stages.push((stage, Kept::Graph(graph)));
            }
        }
        TrainForward { pass, stages, hidden: x }
    }
}

impl Stage {
    fn run<B: TransformerOps, T: MaybeAutodiff<B>>(self, pass: &Pass<B>, x: Tensor<T, 2>) -> Tensor<T, 2> {
        match self {
            Self::Block(layer) => pass.block(layer, x),
            Self::Finish => pass.finish(x),
        }
    }

    fn record<B: TransformerOps>(self, pass: &Pass<B>, x: Tensor<B, 2>) -> [Tensor<Autodiff<B>, 2>; 2] {
        let input = Tensor::from_inner(x).require_grad();
        [input.clone(), self.run(pass, input)]
    }
}

impl<B: TransformerOps> TrainForward<'_, B> {
    /// Adds to the gradients of the overlay, given that of the hidden states. Returns the balance loss, which is part of them.
    pub fn backward(self, mut grad: Tensor<B, 2>) -> f64 {
        for (stage, kept) in self.stages.into_iter().rev() {
            let [input, output] = match kept {
                Kept::Input(x) => stage.record(&self.pass, x),
                Kept::Graph(graph) => graph,
            };
            grad = input.grad_remove(&mut backward_with_grad(output, grad)).expect("every stage depends on its input");
        }
        self.pass.embed_backward(grad);
        self.pass.balance.map_or(0.0, |balance| *balance.sum.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
