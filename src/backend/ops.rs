//! The differentiable operations: each is a kernel beside its backward rule.

use std::sync::Arc;

use super::{Kernels, Rows, Tape};

/// `x Wᵀ` for a frozen `W`.
pub fn linear<B: Kernels, T: Tape<B>>(x: Rows<T>, weight: &B::Weight) -> Rows<T> {
    let weight = weight.clone();
    T::record([x], |[x]| (B::project(x, &weight), move |grad| [B::project_transposed(grad, &weight)]))
}

/// Stretches each row of `x` by `1 + delta[i]` along row `i` of an orthonormal `basis`.
///
/// The map is symmetric, so it is its own gradient. Only a `delta` of a single row can be trained.
pub fn stretch<B: Kernels, T: Tape<B>>(x: Rows<T>, basis: &B::Weight, delta: Rows<T>) -> Rows<T> {
    let basis = basis.clone();
    T::record([x, delta], |[x, delta]| {
        let coordinates = B::project(x.clone(), &basis);
        let y = B::add_along(x, coordinates.clone(), delta.clone(), &basis);
        (y, move |grad: Rows<B>| {
            let along = B::project(grad.clone(), &basis);
            [B::add_along(grad, along.clone(), delta, &basis), B::column_dots(along, coordinates)]
        })
    })
}

/// Normalises each stretch of a row that is as wide as the frozen `gain`: the whole row, or each head.
pub fn rms_norm<B: Kernels, T: Tape<B>>(x: Rows<T>, gain: &Rows<B>, epsilon: f32) -> Rows<T> {
    let gain = gain.clone();
    let shape = x.dims();
    let width = gain.dims()[1];
    let groups = [shape[0] * shape[1] / width, width];
    T::record([x], |[x]| {
        let x = x.reshape(groups);
        let y = B::rms_norm(x.clone(), gain.clone(), epsilon).reshape(shape);
        (y, move |grad: Rows<B>| [B::rms_norm_grad(x, gain, epsilon, grad.reshape(groups)).reshape(shape)])
    })
}

/// `silu(gate) ⊙ up`.
pub fn gated<B: Kernels, T: Tape<B>>(gate: Rows<T>, up: Rows<T>) -> Rows<T> {
    T::record([gate, up], |[gate, up]| (B::gated(gate.clone(), up.clone()), move |grad| B::gated_grad(gate, up, grad)))
}

/// Rotary position embedding. Its gradient turns the other way.
pub fn rotate<B: Kernels, T: Tape<B>>(x: Rows<T>, [cos, sin]: &[Rows<B>; 2]) -> Rows<T> {
    let (cos, sin) = (cos.clone(), sin.clone());
    T::record([x], |[x]| (B::rotate(x, cos.clone(), sin.clone()), move |grad| [B::rotate(grad, cos, sin.neg())]))
}

/// Causal attention within a batch that holds its whole context.
pub fn attend<B: Kernels, T: Tape<B>>(qkv: [Rows<T>; 3], plan: &Arc<B::Plan>, window: Option<usize>) -> Rows<T> {
    let plan = Arc::clone(plan);
    T::record(qkv, |qkv| {
        let y = B::attend(qkv.clone(), &plan, window, &mut B::Cache::default());
        (y, move |grad| B::attend_grad(qkv, &plan, window, grad))
    })
}
