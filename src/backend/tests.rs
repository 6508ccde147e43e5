//! Every backward rule against finite differences, on both bodies of the kernels.

use std::sync::Arc;

use burn_flex::Flex;
use burn_ndarray::NdArray;
use rand::RngExt;

use super::head::{Base, CHUNK, KlDirection, Loss, Outcomes};
use super::*;
use crate::model::Batch;
use crate::random::stream;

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
pub fn forest() -> Layout {
    let long: Vec<u32> = (0..150).collect();
    let sequences = [&long[..], &[&long[..21], &[7; 19]].concat(), &[&long[..21], &[7, 7, 8]].concat(), &[9], &[9, 1]];
    Batch::forest(sequences, usize::MAX).0.layout().clone()
}

fn tensor<B: Backend>([rows, width]: [usize; 2], name: &str) -> Rows<B> {
    from_host(noise(rows * width, name), width, &Default::default())
}

fn weight<B: Kernels>(rows: usize, columns: usize) -> B::Weight {
    B::weight(Matrix::from_f32(noise(rows * columns, "weight"), columns), Storage::F32, &Default::default())
}

/// Compares each input's gradient, along a random direction, with a central difference.
fn check<B: Kernels, const N: usize>(
    what: &str,
    shapes: [[usize; 2]; N],
    op: impl Fn([Rows<Recorded<B>>; N]) -> Rows<Recorded<B>>,
) {
    const STEP: f32 = 4e-3;
    let dot = |a: Rows<B>, b: Rows<B>| {
        to_host(a).iter().zip(to_host(b)).map(|(&a, b)| f64::from(a) * f64::from(b)).sum::<f64>()
    };
    let inputs: [Rows<B>; N] = std::array::from_fn(|index| tensor(shapes[index], &format!("input {index}")));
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
fn trained<B: Kernels>(
    [x, value]: [Rows<Recorded<B>>; 2],
    op: impl FnOnce(Rows<Recorded<B>>, Part<B>) -> Rows<Recorded<B>>,
) -> Rows<Recorded<B>> {
    let (gradient, device) = (Gradient::new(value.dims()), value.device());
    let part = Part::new(value.clone().inner(), Some(gradient.clone()));
    // The rule of this step runs after that of `op`, and hands on what it left.
    let x = <Recorded<B> as Tape<B>>::record([x, value], |[x, _]| (x, move |grad| [grad, gradient.take(&device)]));
    op(x, part)
}

fn packed<B: Kernels>(Part { value, gradient, .. }: Part<B>) -> Part<B, B::Weight> {
    let columns = value.dims()[1];
    Part::new(B::weight(Matrix::from_f32(to_host(value), columns), Storage::F32, &Default::default()), gradient)
}

fn check_every_rule<B: Kernels>() {
    check::<B, 2>("linear", [[5, 37], [19, 37]], |inputs| {
        trained(inputs, |x, part| ops::linear::<B, _>(x, &packed(part)))
    });
    check::<B, 2>("shift", [[5, 21], [1, 21]], |inputs| trained(inputs, |x, bias| ops::shift::<B, _>(x, &bias)));
    check::<B, 2>("stretch", [[5, 21], [1, 21]], |inputs| {
        trained(inputs, |x, delta| {
            <Recorded<B> as Tape<B>>::record([x], |[x]| ops::stretch(x, &weight::<B>(21, 21), delta))
        })
    });
    for has_mask in [false, true] {
        let low_rank = |x, down, up| {
            let mask = has_mask.then(|| Arc::new(|| noise(5 * 37, "mask")) as _);
            let term = ops::LowRank { down, up, gates: tensor([1, 3], "gates"), mask };
            <Recorded<B> as Tape<B>>::record([x], |[x]| ops::product_with(x, &Part::frozen(weight::<B>(19, 37)), term))
        };
        let frozen = |shape| Part::frozen(tensor(shape, "factor"));
        check::<B, 2>("down", [[5, 37], [37, 3]], |inputs| {
            trained(inputs, |x, down| low_rank(x, down, frozen([3, 19])))
        });
        check::<B, 2>("up", [[5, 37], [3, 19]], |inputs| trained(inputs, |x, up| low_rank(x, frozen([37, 3]), up)));
    }
    check::<B, 2>("gated", [[5, 37]; 2], |[gate, up]| ops::gated::<B, _>(gate * 3.0, up));
    for head in [12, 18] {
        let angles = [tensor([5, 6], "cos"), tensor([5, 6], "sin")];
        check::<B, 1>("rotate", [[5, 36]], |[x]| ops::rotate::<B, _>(x, head, &angles));
    }
    // Group 2 gets no row. The second input stands for the weights themselves.
    check::<B, 2>("groups", [[4, 9], [4, 2]], |[x, weights]| {
        let choices = Vec::from_iter([0, 1, 3, 0, 1, 3, 3, 1].into_iter().zip(to_host(weights.clone())));
        let each = |group, _: &[u32], x: Rows<Recorded<B>>| ops::gated::<B, _>(x.clone() * (group as f32 + 1.0), x);
        Grouping::new(&choices, 2, 4).apply::<B, _>([x, weights], each, <[f32]>::to_vec)
    });
    check::<B, 1>("centre", [[5, 37]], |[x]| ops::centre::<B, _>(x));
    for activation in [Activation::Gelu, Activation::GeluTanh] {
        check::<B, 1>("activate", [[5, 37]], |[x]| ops::activate::<B, _>(x * 3.0, activation));
    }
    // Kept away from the kink.
    check::<B, 1>("relu", [[5, 37]], |[x]| {
        ops::activate::<B, _>(x + tensor([5, 37], "sides").sign() * 2.0, Activation::Relu)
    });
    for width in [12, 36] {
        check::<B, 2>("norm", [[5, 36], [1, width]], |inputs| {
            trained(inputs, |x, gain| ops::rms_norm::<B, _>(x, &gain, 1e-2))
        });
    }

    let (layout, heads) = (forest(), Heads { queries: 4, keys: 2, width: 6 });
    let (plan, rows) = (Arc::new(B::plan(&layout, heads, &Default::default())), layout.slots.len());
    for window in [None, Some(9)] {
        check::<B, 3>("attend", [[rows, 24], [rows, 12], [rows, 12]], |qkv| ops::attend::<B, _>(qkv, &plan, window));
    }

    let rows = CHUNK + 3;
    for direction in [None, Some(KlDirection::PolicyBase), Some(KlDirection::BasePolicy)] {
        for constrained in [false, true] {
            let head = |hidden, part| {
                let taken: Vec<u32> = (0..rows as u32).map(|row| row % 11).collect();
                let allowed = constrained.then(|| taken.iter().map(|&taken| vec![taken, 11, 13]).collect());
                let base = direction.map(|direction| Base {
                    hidden: tensor([rows, 7], "base"),
                    weight: Part::frozen(weight::<B>(14, 7)),
                    direction,
                });
                let (weight, with_entropy) = (packed(part), constrained || base.is_some());
                head_loss(hidden, Outcomes { weight, bias: None, temperature: 0.8, taken, allowed, base, with_entropy })
            };
            check::<B, 2>("head", [[rows, 7], [14, 7]], |inputs| trained(inputs, head));
        }
    }
}

/// A loss on all that the head measures, as an operation with a single output.
fn head_loss<B: Kernels>(hidden: Rows<Recorded<B>>, outcomes: Outcomes<B>) -> Rows<Recorded<B>> {
    let factors = noise(outcomes.taken.len(), "factors");
    <Recorded<B> as Tape<B>>::record([hidden], |[hidden]| {
        let terms = outcomes.score(&hidden).into_iter().zip(&factors);
        let loss: f64 = terms
            .map(|(row, factor)| f64::from(factor * row.log_prob + 0.3 * row.divergence - 0.2 * row.entropy))
            .sum();
        (from_host(vec![loss as f32], 1, &hidden.device()), move |grad| {
            let scale = to_host::<B>(grad)[0];
            let log_probs = &Vec::from_iter(factors.iter().map(|factor| scale * factor));
            [outcomes.differentiate(&hidden, &Loss { log_probs, divergence: 0.3 * scale, entropy: -0.2 * scale }).1]
        })
    })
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
    let weight =
        Flex::weight(Matrix::from_f32([1.0f32, 2.0, 50.0, 3.0].map(f32::ln).to_vec(), 1), Storage::F32, &device);
    let outcomes = Outcomes::<Flex> {
        weight: Part::frozen(weight),
        bias: None,
        temperature: 0.5,
        taken: vec![3],
        allowed: Some(vec![vec![0, 3]]),
        base: None,
        with_entropy: true,
    };
    let scores = outcomes.score(&from_host(vec![1.0], 1, &device))[0];
    assert!(scores.is_likeliest);
    let found = [scores.log_prob, scores.divergence, scores.entropy];
    assert_close(&found, &[0.9f32.ln(), 0.0, -0.9 * 0.9f32.ln() - 0.1 * 0.1f32.ln()], 1e-6, "scores");
}

#[test]
fn of_equal_outcomes_only_the_first_is_the_likeliest() {
    fn likeliest<B: Kernels>() -> Vec<f32> {
        let [scores, _] = B::log_prob_of(from_host([0.0, 1.0, 1.0].repeat(3), 3, &Default::default()), &[0, 1, 2]);
        to_host(scores).into_iter().skip(1).step_by(2).collect()
    }
    assert_eq!([likeliest::<Flex>(), likeliest::<NdArray>()], [[0.0, 1.0, 0.0]; 2]);
}
