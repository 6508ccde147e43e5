//! The bridge from [`TransformerOps`] to Burn's autodiff, so that one model serves inference and training.
//!
//! Burn's graph follows the activations. A trained [`Param`] gets its gradient from the backward rule that uses it.

use std::fmt;

use burn::backend::Autodiff;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::tensor::backend::Backend;
use burn::tensor::{Tensor, TensorPrimitive};

use super::{Param, TransformerOps};

/// A backward rule: it takes the gradient of an operation's output to the gradients of its `N` inputs.
pub trait BackwardFn<B: Backend, const N: usize>: FnOnce(Tensor<B, 2>) -> [Tensor<B, 2>; N] + Send + 'static {}

impl<B: Backend, const N: usize, F> BackwardFn<B, N> for F where
    F: FnOnce(Tensor<B, 2>) -> [Tensor<B, 2>; N] + Send + 'static
{
}

/// A replacement for a linear layer, written in plain tensor operations on one backend.
pub trait LinearFn<B: Backend>: Send + Sync {
    /// Computes the layer's output from its input `x`, its own named `parameters`, and the frozen `base` layer.
    fn call(
        &self,
        x: Tensor<B, 2>,
        parameters: Vec<(String, Tensor<B, 2>)>,
        base: &dyn Fn(Tensor<B, 2>) -> Tensor<B, 2>,
    ) -> Tensor<B, 2>;
}

/// A [`LinearFn`] that can run both with and without gradients.
pub trait GenericLinearFn<B: Backend>: LinearFn<B> + LinearFn<Autodiff<B>> {}

impl<B: Backend, F: LinearFn<B> + LinearFn<Autodiff<B>>> GenericLinearFn<B> for F {}

/// A backend that runs the kernels of `B`: either `B` itself, for inference, or `Autodiff<B>`, for training.
pub trait MaybeAutodiff<B: TransformerOps>: Backend {
    /// Runs a custom operation, like a `torch.autograd.Function`. `forward` returns the output and its backward rule,
    /// which is dropped in inference.
    fn custom_op<const N: usize, R: BackwardFn<B, N>>(
        inputs: [Tensor<Self, 2>; N],
        forward: impl FnOnce([Tensor<B, 2>; N]) -> (Tensor<B, 2>, R),
    ) -> Tensor<Self, 2>;

    /// Wraps a parameter for use in ordinary tensor operations. Its gradient goes to its accumulator.
    ///
    /// Call this anew in each forward pass: Burn's backward pass consumes the node, and would skip it the second time.
    fn parameter(param: &Param<B>) -> Tensor<Self, 2>;

    /// Picks the instance of `function` for this backend.
    fn instantiate(function: &dyn GenericLinearFn<B>) -> &dyn LinearFn<Self>;
}

impl<B: TransformerOps> MaybeAutodiff<B> for B {
    fn custom_op<const N: usize, R: BackwardFn<B, N>>(
        inputs: [Tensor<B, 2>; N],
        forward: impl FnOnce([Tensor<B, 2>; N]) -> (Tensor<B, 2>, R),
    ) -> Tensor<B, 2> {
        let (output, _backward) = forward(inputs);
        output
    }

    fn parameter(param: &Param<B>) -> Tensor<B, 2> {
        param.value.clone()
    }

    fn instantiate(function: &dyn GenericLinearFn<B>) -> &dyn LinearFn<B> {
        function
    }
}

impl<B: TransformerOps> MaybeAutodiff<B> for Autodiff<B> {
    fn custom_op<const N: usize, R: BackwardFn<B, N>>(
        inputs: [Tensor<Self, 2>; N],
        forward: impl FnOnce([Tensor<B, 2>; N]) -> (Tensor<B, 2>, R),
    ) -> Tensor<Self, 2> {
        let inputs = inputs.map(|x| x.into_primitive().tensor());
        let (output, backward) = forward(inputs.each_ref().map(|x| from_primitive(x.primitive.clone())));
        let parents = inputs.each_ref().map(|x| x.node.clone());
        let node = CustomOp::<B, N> { backward: Box::new(backward) }.prepare::<NoCheckpointing>(parents);
        from_primitive(node.compute_bound().stateless(output.into_primitive().tensor()))
    }

    fn parameter(param: &Param<B>) -> Tensor<Self, 2> {
        let value = Tensor::from_inner(param.value.clone());
        let Some(accumulator) = param.grad.clone() else { return value };
        <Self as MaybeAutodiff<B>>::custom_op([value.require_grad()], |[value]| {
            let backward = move |grad: Tensor<B, 2>| {
                accumulator.add(grad.clone());
                [grad]
            };
            (value, backward)
        })
    }

    fn instantiate(function: &dyn GenericLinearFn<B>) -> &dyn LinearFn<Self> {
        function
    }
}

/// Runs the backward pass from `output`, whose gradient is `grad`, like PyTorch's `output.backward(grad)`.
pub fn backward_with_grad<B: TransformerOps>(output: Tensor<Autodiff<B>, 2>, grad: Tensor<B, 2>) -> Gradients {
    let placeholder = Tensor::zeros([1, 1], &grad.device());
    let root = <Autodiff<B> as MaybeAutodiff<B>>::custom_op([output], |_| (placeholder, move |_| [grad]));
    root.backward()
}

fn from_primitive<B: Backend>(primitive: B::FloatTensorPrimitive) -> Tensor<B, 2> {
    Tensor::from_primitive(TensorPrimitive::Float(primitive))
}

/// A node of Burn's graph that runs a [`BackwardFn`].
struct CustomOp<B: Backend, const N: usize> {
    backward: Box<dyn BackwardFn<B, N>>,
}

impl<B: Backend, const N: usize> fmt::Debug for CustomOp<B, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CustomOp")
    }
}

impl<B: Backend, const N: usize> Backward<B, N> for CustomOp<B, N> {
    type State = ();

    fn backward(self, ops: Ops<(), N>, grads: &mut Gradients, _: &mut Checkpointer) {
        let grad_output = from_primitive(grads.consume::<B>(&ops.node));
        let grad_inputs = (self.backward)(grad_output);
        for (parent, grad) in ops.parents.into_iter().zip(grad_inputs) {
            if let Some(parent) = parent {
                grads.register::<B>(parent.id, grad.into_primitive().tensor());
            }
        }
    }
}
