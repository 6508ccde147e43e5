//! A forward pass that can be taken back.

use std::sync::PoisonError;

use burn_tensor::Tensor;

use super::decoder::Pass;
use super::{Batch, Decoder};
use crate::adapter::Overlay;
use crate::backend::{Kernels, Recorded, Rows, Tape, carry_back};

/// The pass in stages, each with a graph of its own: the layers from the first trained one, and the final norm.
pub struct Trace<'a, B: Kernels> {
    pass: Pass<'a, B>,
    stages: Vec<(Stage, Kept<B>)>,
    /// The final hidden states.
    pub hidden: Rows<B>,
}

#[derive(Clone, Copy)]
enum Stage {
    Block(usize),
    Finish,
}

enum Kept<B: Kernels> {
    /// The stage will be computed again from this.
    Input(Rows<B>),
    /// Its input and its output, with all that lies between them.
    Graph([Rows<Recorded<B>>; 2]),
}

impl<B: Kernels> Decoder<B> {
    /// [`Self::forward`] under an overlay that is being trained. To `recompute` is to keep only each layer's input,
    /// which saves most of the memory for a second forward pass and changes no bit of the gradient.
    pub fn trace<'a>(&'a self, batch: &Batch, rows: &[u32], overlay: &'a Overlay<B>, recompute: bool) -> Trace<'a, B> {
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
        Trace { pass, stages, hidden: x }
    }
}

impl Stage {
    fn run<B: Kernels, T: Tape<B>>(self, pass: &Pass<B>, x: Rows<T>) -> Rows<T> {
        match self {
            Self::Block(layer) => pass.block(layer, x),
            Self::Finish => pass.finish(x),
        }
    }

    fn record<B: Kernels>(self, pass: &Pass<B>, x: Rows<B>) -> [Rows<Recorded<B>>; 2] {
        let input = Tensor::from_inner(x).require_grad();
        [input.clone(), self.run(pass, input)]
    }
}

impl<B: Kernels> Trace<'_, B> {
    /// Adds to the gradients of the overlay, given that of the hidden states. Returns the balance loss, which is part of them.
    pub fn backward(self, mut grad: Rows<B>) -> f64 {
        for (stage, kept) in self.stages.into_iter().rev() {
            let [input, output] = match kept {
                Kept::Input(x) => stage.record(&self.pass, x),
                Kept::Graph(graph) => graph,
            };
            grad = input.grad_remove(&mut carry_back(output, grad)).expect("every stage depends on its input");
        }
        self.pass.embed_backward(grad);
        self.pass.balance.map_or(0.0, |balance| *balance.sum.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
