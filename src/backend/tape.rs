//! The bridge from [`Kernels`] to Burn's autodiff, so that one model serves inference and training.
//!
//! Burn follows the activations. A trained [`Part`](super::Part) gets its gradient from the rule that uses it.

use std::fmt;

use burn_autodiff::Autodiff;
use burn_autodiff::checkpoint::base::Checkpointer;
use burn_autodiff::checkpoint::strategy::NoCheckpointing;
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops};
use burn_tensor::backend::Backend;
use burn_tensor::{Tensor, TensorPrimitive};

use super::{Kernels, Rows};

/// `B` with gradients recorded.
pub type Recorded<B> = Autodiff<B>;

/// Takes the gradient of an operation's output to the gradients of its `N` inputs.
pub trait Rule<B: Backend, const N: usize>: FnOnce(Rows<B>) -> [Rows<B>; N] + Send + 'static {}

impl<B: Backend, const N: usize, F: FnOnce(Rows<B>) -> [Rows<B>; N] + Send + 'static> Rule<B, N> for F {}

/// A backend that runs the kernels of `B`: either `B` itself or [`Recorded<B>`].
pub trait Tape<B: Kernels>: Backend {
    /// Runs `operation`, which returns its output and its backward rule. Without recording the rule is dropped.
    fn record<const N: usize, R: Rule<B, N>>(
        inputs: [Rows<Self>; N],
        operation: impl FnOnce([Rows<B>; N]) -> (Rows<B>, R),
    ) -> Rows<Self>;

    /// A value that takes no gradient.
    fn constant(x: Rows<B>) -> Rows<Self>;
}

impl<B: Kernels> Tape<B> for B {
    fn record<const N: usize, R: Rule<B, N>>(
        inputs: [Rows<B>; N],
        operation: impl FnOnce([Rows<B>; N]) -> (Rows<B>, R),
    ) -> Rows<B> {
        operation(inputs).0
    }

    fn constant(x: Rows<B>) -> Rows<B> {
        x
    }
}

impl<B: Kernels> Tape<B> for Recorded<B> {
    fn record<const N: usize, R: Rule<B, N>>(
        inputs: [Rows<Self>; N],
        operation: impl FnOnce([Rows<B>; N]) -> (Rows<B>, R),
    ) -> Rows<Self> {
        let inputs = inputs.map(|x| x.into_primitive().tensor());
        let (output, rule) = operation(inputs.each_ref().map(|x| wrap(x.primitive.clone())));
        let step = Step::<B, N>(Box::new(rule)).prepare::<NoCheckpointing>(inputs.each_ref().map(|x| x.node.clone()));
        wrap(step.compute_bound().stateless(output.into_primitive().tensor()))
    }

    fn constant(x: Rows<B>) -> Rows<Self> {
        Tensor::from_inner(x)
    }
}

/// The backward pass from `output`, whose gradient is `grad`.
pub fn carry_back<B: Kernels>(output: Rows<Recorded<B>>, grad: Rows<B>) -> Gradients {
    let end = Tensor::zeros([1, 1], &grad.device());
    <Recorded<B> as Tape<B>>::record([output], |_| (end, move |_| [grad])).backward()
}

fn wrap<B: Backend>(primitive: B::FloatTensorPrimitive) -> Rows<B> {
    Tensor::from_primitive(TensorPrimitive::Float(primitive))
}

struct Step<B: Backend, const N: usize>(Box<dyn Rule<B, N>>);

impl<B: Backend, const N: usize> fmt::Debug for Step<B, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Step")
    }
}

impl<B: Backend, const N: usize> Backward<B, N> for Step<B, N> {
    type State = ();

    fn backward(self, ops: Ops<(), N>, grads: &mut Gradients, _: &mut Checkpointer) {
        let input_grads = (self.0)(wrap(grads.consume::<B>(&ops.node)));
        for (parent, grad) in ops.parents.into_iter().zip(input_grads) {
            if let Some(parent) = parent {
                grads.register::<B>(parent.id, grad.into_primitive().tensor());
            }
        }
    }
}
