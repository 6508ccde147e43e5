//! Every backward rule against finite differences, on both bodies of the kernels.

use std::sync::Arc;

use burn_flex::Flex;
use burn_ndarray::NdArray;
use rand::RngExt;

use burn::backend::Autodiff;
use burn::tensor::Tensor;

use super::lm_head::{CHUNK_ROWS, ChunkedLmHead, KlDirection, Reference};
use super::*;
use crate::model::Batch;
use crate::util::random::stream;
use burn::tensor::backend::Backend;

/// Uniform from -1 to 1.
pub fn noise(len: usize, name: &str) -> Vec<f32> {
    let mut stream = stream(0, name, &[]);
    (0..len).map(|_| stream.random_range(-1.0..1.0)).collect()
}

/// The largest difference must be within `tolerance` of the largest expected size, or of 1 if that is smaller.
#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    let allowed = tolerance * expected.iter().fold(1.0, |largest: f32, value| largest.max(value.abs()));
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= allowed, "{what}[{index}]: {found} is not within {allowed} of {expected}");
    }
}

/// Sequences that share prefixes which end inside pages, with one that is longer than a piece of portable attention.
pub fn forest() -> AttentionLayout {
    let long: Vec<u32> = (0..150).collect();
    let sequences = [&long[..], &[&long[..21], &[7; 19]].concat(), &[&long[..21], &[7, 7, 8]].concat(), &[9], &[9, 1]];
    Batch::with_shared_prefixes(sequences, usize::MAX).0.layout().clone()
}

fn tensor<B: Backend>([rows, width]: [usize; 2], name: &str) -> Tensor<B, 2> {
    from_host(noise(rows * width, name), width, &Default::default())
}

fn weight<B: TransformerOps>(rows: usize, columns: usize) -> B::Weight {
    B::pack_weight(
        HostMatrix::from_f32(noise(rows * columns, "weight"), columns),
        WeightDtype::F32,
        &Default::default(),
    )
}

/// Compares each input's gradient, along a random direction, with a central difference.
fn check<B: TransformerOps, const N: usize>(
    what: &str,
    shapes: [[usize; 2]; N],
    op: impl Fn([Tensor<Autodiff<B>, 2>; N]) -> Tensor<Autodiff<B>, 2>,
) {
    const STEP: f32 = 4e-3;
    let dot = |a: Tensor<B, 2>, b: Tensor<B, 2>| {
        to_host(a).iter().zip(to_host(b)).map(|(&a, b)| f64::from(a) * f64::from(b)).sum::<f64>()
    };
    let inputs: [Tensor<B, 2>; N] = std::array::from_fn(|index| tensor(shapes[index], &format!("input {index}")));
    let leaves = inputs.clone().map(|x| Tensor::from_inner(x).require_grad());
    let output = op(leaves.clone());
    let probe = tensor::<B>(output.dims(), "probe");
    let gradients = (output * Tensor::from_inner(probe.clone())).sum().backward();
    for index in 0..N {
        let direction = tensor::<B>(shapes[index], "direction");
        let loss_at = |step: f32| {
            let mut moved = inputs.clone();
            moved[index] = inputs[index].clone() + direction.clone() * step;
            dot(op(moved.map(Tensor::from_inner)).inner(), probe.clone())
        };
        let numeric = (loss_at(STEP) - loss_at(-STEP)) / f64::from(2.0 * STEP);
        let analytic = dot(leaves[index].grad(&gradients).unwrap(), direction);
        assert!(numeric.abs() > 1e-2, "{what}, input {index}: the probe sees no slope");
        assert!(
            (analytic - numeric).abs() < 2e-3 * numeric.abs().max(1.0),
            "{what}, input {index}: {analytic} against {numeric}"
        );
    }
}

/// An operation on a trained part, as one that takes the part's value as its second input.
fn trained<B: TransformerOps>(
    [x, value]: [Tensor<Autodiff<B>, 2>; 2],
    op: impl FnOnce(Tensor<Autodiff<B>, 2>, Param<B>) -> Tensor<Autodiff<B>, 2>,
) -> Tensor<Autodiff<B>, 2> {
    let (gradient, device) = (GradAccumulator::new(value.dims()), value.device());
    let part = Param::new(value.clone().inner(), Some(gradient.clone()));
    // The rule of this step runs after that of `op`, and hands on what it left.
    let x = <Autodiff<B> as MaybeAutodiff<B>>::custom_op([x, value], |[x, _]| {
        (x, move |grad| [grad, gradient.take(&device)])
    });
    op(x, part)
}

fn packed<B: TransformerOps>(Param { value, grad: gradient, .. }: Param<B>) -> Param<B, B::Weight> {
    let columns = value.dims()[1];
    Param::new(
        B::pack_weight(HostMatrix::from_f32(to_host(value), columns), WeightDtype::F32, &Default::default()),
        gradient,
    )
}

fn check_every_rule<B: TransformerOps>() {
    check::<B, 2>("linear", [[5, 37], [19, 37]], |inputs| {
        trained(inputs, |x, part| ops::linear::<B, _>(x, &packed(part)))
    });
    let outputs = [3, 0, 18, 3, 7];
    check::<B, 2>("linear_at by its weight", [[5, 37], [19, 37]], |inputs| {
        trained(inputs, |x, weight| {
            ops::linear_at::<B, _>(x, &packed(weight), &Param::frozen(tensor([1, 19], "bias")), &outputs)
        })
    });
    check::<B, 2>("linear_at by its bias", [[5, 37], [1, 19]], |inputs| {
        trained(inputs, |x, bias| ops::linear_at::<B, _>(x, &Param::frozen(weight::<B>(19, 37)), &bias, &outputs))
    });
    check::<B, 2>("shift", [[5, 21], [1, 21]], |inputs| trained(inputs, |x, bias| ops::add_bias::<B, _>(x, &bias)));
    check::<B, 2>("stretch", [[5, 21], [1, 21]], |inputs| {
        trained(inputs, |x, delta| {
            <Autodiff<B> as MaybeAutodiff<B>>::custom_op([x], |[x]| {
                ops::svf_with_backward(x, &weight::<B>(21, 21), delta)
            })
        })
    });
    for has_mask in [false, true] {
        let low_rank = |x, down, up| {
            let mask = has_mask.then(|| Arc::new(|| noise(5 * 37, "mask")) as _);
            let term = ops::LoraWeights {
                a_transposed: down,
                b_transposed: up,
                scaling: tensor([1, 3], "gates"),
                dropout_mask: mask,
            };
            <Autodiff<B> as MaybeAutodiff<B>>::custom_op([x], |[x]| {
                ops::lora_with_backward(x, &Param::frozen(weight::<B>(19, 37)), term)
            })
        };
        let frozen = |shape| Param::frozen(tensor(shape, "factor"));
        check::<B, 2>("down", [[5, 37], [37, 3]], |inputs| {
            trained(inputs, |x, down| low_rank(x, down, frozen([3, 19])))
        });
        check::<B, 2>("up", [[5, 37], [3, 19]], |inputs| trained(inputs, |x, up| low_rank(x, frozen([37, 3]), up)));
    }
    check::<B, 2>("gated", [[5, 37]; 2], |[gate, up]| ops::swiglu::<B, _>(gate * 3.0, up));
    for head in [12, 18] {
        let cos = tensor([5, 6], "cos");
        let sin = tensor([5, 6], "sin");
        check::<B, 1>("rotate", [[5, 36]], |[x]| ops::rope::<B, _>(x, head, &cos, &sin));
    }
    // Group 2 gets no row. The second input stands for the weights themselves.
    check::<B, 2>("groups", [[4, 9], [4, 2]], |[x, weights]| {
        let choices = Vec::from_iter([0, 1, 3, 0, 1, 3, 3, 1].into_iter().zip(to_host(weights.clone())));
        let each =
            |group, _: &[u32], x: Tensor<Autodiff<B>, 2>| ops::swiglu::<B, _>(x.clone() * (group as f32 + 1.0), x);
        ExpertDispatch::new(&choices, 2, 4).apply::<B, _>([x, weights], each, <[f32]>::to_vec)
    });
    check::<B, 1>("centre", [[5, 37]], |[x]| ops::subtract_mean::<B, _>(x));
    for activation in [Activation::Gelu, Activation::GeluTanh] {
        check::<B, 1>("activate", [[5, 37]], |[x]| ops::activation::<B, _>(x * 3.0, activation));
    }
    // Kept away from the kink.
    check::<B, 1>("relu", [[5, 37]], |[x]| {
        ops::activation::<B, _>(x + tensor([5, 37], "sides").sign() * 2.0, Activation::Relu)
    });
    for width in [12, 36] {
        check::<B, 2>("norm", [[5, 36], [1, width]], |inputs| {
            trained(inputs, |x, gain| ops::rms_norm::<B, _>(x, &gain, 1e-2))
        });
    }

    let (layout, heads) = (forest(), HeadConfig { num_heads: 4, num_kv_heads: 2, head_dim: 6 });
    let (plan, rows) = (Arc::new(B::attention_plan(&layout, heads, &Default::default())), layout.slots.len());
    for window in [None, Some(9)] {
        check::<B, 3>("attend", [[rows, 24], [rows, 12], [rows, 12]], |[q, k, v]| {
            ops::attention::<B, _>(Qkv { q, k, v }, &plan, window)
        });
    }

    let rows = CHUNK_ROWS + 3;
    for direction in [None, Some(KlDirection::PolicyBase), Some(KlDirection::BasePolicy)] {
        for constrained in [false, true] {
            let head = |hidden, part| {
                let taken: Vec<u32> = (0..rows as u32).map(|row| row % 11).collect();
                let allowed = constrained.then(|| taken.iter().map(|&taken| vec![taken, 11, 13]).collect());
                let base = direction.map(|direction| Reference {
                    hidden: tensor([rows, 7], "base"),
                    weight: Param::frozen(weight::<B>(14, 7)),
                    direction,
                });
                let (weight, with_entropy) = (packed(part), constrained || base.is_some());
                head_loss(
                    hidden,
                    ChunkedLmHead {
                        weight,
                        bias: None,
                        temperature: 0.8,
                        targets: taken,
                        allowed,
                        reference: base,
                        with_entropy,
                    },
                )
            };
            check::<B, 2>("head", [[rows, 7], [14, 7]], |inputs| trained(inputs, head));
            check::<B, 1>("frozen head", [[rows, 7]], |[hidden]| head(hidden, Param::frozen(tensor([14, 7], "head"))));
        }
    }
}

/// A loss on all that the head measures, for each row.
fn head_loss<B: TransformerOps>(hidden: Tensor<Autodiff<B>, 2>, outcomes: ChunkedLmHead<B>) -> Tensor<Autodiff<B>, 2> {
    let num_targets = outcomes.targets.len();
    let factors = Tensor::from_inner(tensor::<B>([num_targets, 1], "factors")).reshape([num_targets]);
    let stats = outcomes.token_stats(hidden);
    let mut losses = stats.log_probs * factors;
    if let Some(kl) = stats.kl {
        losses = losses + kl * 0.3;
    }
    if let Some(entropy) = stats.entropy {
        losses = losses - entropy * 0.2;
    }
    losses.reshape([num_targets, 1])
}

#[test]
fn tuned_rules_match_finite_differences() {
    check_every_rule::<Flex>();
}

#[test]
fn portable_rules_match_finite_differences() {
    check_every_rule::<NdArray>();
}

#[test]
fn a_constrained_outcome_is_normalised_over_what_was_allowed() {
    let device = Default::default();
    let weight = Flex::pack_weight(
        HostMatrix::from_f32([1.0f32, 2.0, 50.0, 3.0].map(f32::ln).to_vec(), 1),
        WeightDtype::F32,
        &device,
    );
    let outcomes = ChunkedLmHead::<Flex> {
        weight: Param::frozen(weight),
        bias: None,
        temperature: 0.5,
        targets: vec![3],
        allowed: Some(vec![vec![0, 3]]),
        reference: None,
        with_entropy: true,
    };
    let stats = outcomes.token_stats(from_host(vec![1.0], 1, &device));
    assert_eq!(to_host(stats.is_argmax), [1.0]);
    let found = [to_host(stats.log_probs), to_host(stats.entropy.unwrap())].concat();
    assert_close(&found, &[0.9f32.ln(), -0.9 * 0.9f32.ln() - 0.1 * 0.1f32.ln()], 1e-6, "scores");
}

#[test]
fn of_equal_outcomes_only_the_first_is_the_likeliest() {
    fn likeliest<B: TransformerOps>() -> Vec<f32> {
        let scores = B::token_log_probs(from_host([0.0, 1.0, 1.0].repeat(3), 3, &Default::default()), &[0, 1, 2]);
        to_host(scores.is_argmax)
    }
    assert_eq!([likeliest::<Flex>(), likeliest::<NdArray>()], [[0.0, 1.0, 0.0]; 2]);
}
