//! The differentiable operations: each is a kernel beside its backward rule.
//!
//! Those that make up an adapted matrix return their rule, so that it can be followed with or without a tape.

use std::sync::Arc;

use super::{Activation, Kernels, Part, Rows, Rule, Tape, from_host};

/// `x Wᵀ`.
pub fn linear<B: Kernels, T: Tape<B>>(x: Rows<T>, weight: &Part<B, B::Weight>) -> Rows<T> {
    T::record([x], |[x]| product(x, weight))
}

pub fn product<B: Kernels>(x: Rows<B>, weight: &Part<B, B::Weight>) -> (Rows<B>, impl Rule<B, 1> + use<B>) {
    let (value, kept) = (weight.value.clone(), weight.gradient.clone().map(|gradient| (gradient, x.clone())));
    (weight.project(x), move |grad: Rows<B>| {
        if let Some((gradient, x)) = kept {
            gradient.add_with(|sum| B::add_outer(sum, grad.clone(), x));
        }
        [B::project_transposed(grad, &value)]
    })
}

/// Adds a single row to each of `x`.
pub fn shift<B: Kernels, T: Tape<B>>(x: Rows<T>, bias: &Part<B>) -> Rows<T> {
    let Part { value, gradient, .. } = bias.clone();
    T::record([x], |[x]| {
        (B::shift(x, value), move |grad: Rows<B>| {
            gradient.iter().for_each(|gradient| gradient.add(grad.clone().sum_dim(0)));
            [grad]
        })
    })
}

/// Stretches each row of `x` by `1 + delta[i]` along row `i` of an orthonormal `basis`.
///
/// The map is symmetric, so it is its own gradient. Only a `delta` of a single row can be trained.
pub fn stretch<B: Kernels>(x: Rows<B>, basis: &B::Weight, delta: Part<B>) -> (Rows<B>, impl Rule<B, 1> + use<B>) {
    let basis = basis.clone();
    let coordinates = B::project(x.clone(), &basis);
    let y = B::add_along(x, coordinates.clone(), delta.value.clone(), &basis);
    (y, move |grad: Rows<B>| {
        let along = B::project(grad.clone(), &basis);
        delta.gradient.iter().for_each(|sum| sum.add(B::column_dots(along.clone(), coordinates.clone())));
        [B::add_along(grad, along, delta.value, &basis)]
    })
}

/// The term `((mask ⊙ x) down ⊙ gates) up` that LoRA adds to a product.
#[derive(Clone)]
pub struct LowRank<B: Kernels> {
    /// `[inputs, rank]`.
    pub down: Part<B>,
    /// `[rank, outputs]`.
    pub up: Part<B>,
    /// A single row, or one for each of `x`.
    pub gates: Rows<B>,
    /// Gives the values of the mask, row after row. They are made again in the backward pass, not kept.
    pub mask: Option<Arc<dyn Fn() -> Vec<f32> + Send + Sync>>,
}

/// `x Wᵀ` for a frozen `W`, plus a low-rank term.
pub fn product_with<B: Kernels>(
    x: Rows<B>,
    weight: &Part<B, B::Weight>,
    term: LowRank<B>,
) -> (Rows<B>, impl Rule<B, 1> + use<B>) {
    let (weight, LowRank { down, up, gates, mask }) = (weight.clone(), term);
    let mask_for = move |x: &Rows<B>| mask.as_ref().map(|mask| from_host::<B>(mask(), x.dims()[1], &x.device()));
    let masked = |x: Rows<B>, mask: Option<Rows<B>>| mask.into_iter().fold(x, |x, mask| mask * x);
    let narrow = B::add_product(None, masked(x.clone(), mask_for(&x)), down.value.clone()) * gates.clone();
    let y = B::add_product(Some(weight.project(x.clone())), narrow.clone(), up.value.clone());
    (y, move |grad: Rows<B>| {
        let (mask, of_narrow) = (mask_for(&x), B::add_product(None, grad.clone(), up.value.transpose()) * gates);
        if let Some(gradient) = up.gradient {
            gradient.add_with(|sum| B::add_outer(sum, narrow, grad.clone()));
        }
        if let Some(gradient) = down.gradient {
            gradient.add(B::add_outer(None, of_narrow.clone(), masked(x, mask.clone())).transpose());
        }
        let (through_weight, down) = (B::project_transposed(grad, &weight.value), down.value.transpose());
        [match mask {
            None => B::add_product(Some(through_weight), of_narrow, down),
            Some(mask) => B::add_product(None, of_narrow, down) * mask + through_weight,
        }]
    })
}

/// Each row less its mean. The map is symmetric, so it is its own gradient.
pub fn centre<B: Kernels, T: Tape<B>>(x: Rows<T>) -> Rows<T> {
    T::record([x], |[x]| (B::centre(x), |grad| [B::centre(grad)]))
}

pub fn activate<B: Kernels, T: Tape<B>>(x: Rows<T>, activation: Activation) -> Rows<T> {
    T::record([x], |[x]| (B::activate(x.clone(), activation), move |grad| [B::activate_grad(x, activation, grad)]))
}

/// Normalises each stretch of a row that is as wide as `gain`: the whole row, or each head.
pub fn rms_norm<B: Kernels, T: Tape<B>>(x: Rows<T>, gain: &Part<B>, epsilon: f32) -> Rows<T> {
    let Part { value: gain, gradient, .. } = gain.clone();
    let shape = x.dims();
    let width = gain.dims()[1];
    let groups = [shape[0] * shape[1] / width, width];
    T::record([x], |[x]| {
        let x = x.reshape(groups);
        let y = B::rms_norm(x.clone(), gain.clone(), epsilon).reshape(shape);
        (y, move |grad: Rows<B>| {
            let grad = grad.reshape(groups);
            if let Some(gradient) = gradient {
                gradient.add(B::column_dots(B::rms_norm(x.clone(), gain.ones_like(), epsilon), grad.clone()));
            }
            [B::rms_norm_grad(x, gain, epsilon, grad).reshape(shape)]
        })
    })
}

/// `silu(gate) ⊙ up`.
pub fn gated<B: Kernels, T: Tape<B>>(gate: Rows<T>, up: Rows<T>) -> Rows<T> {
    T::record([gate, up], |[gate, up]| (B::gated(gate.clone(), up.clone()), move |grad| B::gated_grad(gate, up, grad)))
}

/// Rotary position embedding. Its gradient turns the other way.
pub fn rotate<B: Kernels, T: Tape<B>>(x: Rows<T>, width: usize, [cos, sin]: &[Rows<B>; 2]) -> Rows<T> {
    let (cos, sin) = (cos.clone(), sin.clone());
    T::record([x], |[x]| {
        (B::rotate(x, width, cos.clone(), sin.clone()), move |grad| [B::rotate(grad, width, cos, sin.neg())])
    })
}

/// Causal attention within a batch that holds its whole context.
pub fn attend<B: Kernels, T: Tape<B>>(qkv: [Rows<T>; 3], plan: &Arc<B::Plan>, window: Option<usize>) -> Rows<T> {
    let plan = Arc::clone(plan);
    T::record(qkv, |qkv| {
        let y = B::attend(qkv.clone(), &plan, window, &mut B::Cache::default());
        (y, move |grad| B::attend_grad(qkv, &plan, window, grad))
    })
}
