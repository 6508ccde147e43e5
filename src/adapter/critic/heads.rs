//! The heads on a backend.

use burn_tensor::Tensor;

use super::CriticSpec;
use crate::adapter::Slot;
use crate::backend::head::{Loss, Outcomes};
use crate::backend::{
    Activation, Gradient, Kernels, Matrix, Part, Recorded, Rows, Storage, Tape, carry_back, from_host, indices, ops,
    to_host,
};
use crate::distributed::Group;

#[derive(Clone)]
pub struct Critic<B: Kernels> {
    pub spec: CriticSpec,
    pub value: Head<B>,
    /// Only while it is being trained.
    pub online: Vec<Head<B>>,
    pub(super) targets: Vec<Head<B>>,
}

#[derive(Clone)]
pub struct Head<B: Kernels>([Layer<B>; 2]);

#[derive(Clone)]
struct Layer<B: Kernels> {
    weight: Part<B, B::Weight>,
    bias: Part<B>,
}

/// What a head made of some decisions, and how a loss on that depends on their hidden states.
pub struct Judged<B: Kernels> {
    /// Of what was taken.
    pub values: Vec<f32>,
    /// The logarithm of the sum of the exponentials of all values, less that one. Empty unless it is part of the loss.
    pub excesses: Vec<f32>,
    pub of_hidden: Rows<B>,
}

impl<B: Kernels> Critic<B> {
    /// Always in f32, since a value's small changes are what is learned.
    pub(in crate::adapter) fn new(
        spec: &CriticSpec,
        mut parameters: &[f32],
        is_trained: bool,
        device: &B::Device,
    ) -> Self {
        let mut next = |slots: [Slot; 4]| {
            slots.map(|slot| (parameters.split_off(..slot.len()).expect("values for all heads"), slot))
        };
        let head = |tensors: [(&[f32], Slot); 4], is_trained| {
            let matrices =
                tensors.map(|(values, slot)| Matrix::from_f32(values.to_vec(), slot.shape[slot.shape.len() - 1]));
            Head::new(matrices, Storage::F32, is_trained, &Group::default(), device)
        };
        let value = head(next(spec.v_head()), is_trained);
        let online = spec.online().map(&mut next).filter(|_| is_trained).map(|tensors| head(tensors, true)).collect();
        let targets = spec.targets().map(|slots| head(next(slots), false)).collect();
        Self { spec: spec.clone(), value, online, targets }
    }

    /// Appends those of V and the Q heads, in the order of their parameters.
    pub(in crate::adapter) fn take_gradients(&self, all: &mut Vec<f32>, device: &B::Device) {
        for Layer { weight, bias } in [&self.value].into_iter().chain(&self.online).flat_map(|head| &head.0) {
            weight.gradient.iter().chain(&bias.gradient).for_each(|sum| all.extend(to_host(sum.take(device))));
        }
    }

    /// For each row, the lowest target's value of every token.
    pub fn of_all(&self, hidden: &Rows<B>) -> Rows<B> {
        let values = self.targets.iter().map(|head| head.0[1].apply::<B>(head.inner::<B>(hidden.clone())));
        values.reduce(Tensor::min_pair).expect("a critic has a Q head")
    }

    /// The same for only the token that each row took.
    pub fn of_taken(&self, hidden: &Rows<B>, taken: &[u32]) -> Vec<f32> {
        let values = self.targets.iter().map(|head| head.pick(&head.inner::<B>(hidden.clone()), taken).0);
        to_host(values.reduce(Tensor::min_pair).expect("a critic has a Q head"))
    }
}

impl<B: Kernels> Layer<B> {
    fn apply<T: Tape<B>>(&self, x: Rows<T>) -> Rows<T> {
        ops::shift::<B, T>(ops::linear::<B, T>(x, &self.weight), &self.bias)
    }
}

impl<B: Kernels> Head<B> {
    /// From the tensors that [`CriticSpec::head`] lists.
    pub(super) fn new(
        [a, b, c, d]: [Matrix; 4],
        storage: Storage,
        is_trained: bool,
        ranks: &Group,
        device: &B::Device,
    ) -> Self {
        let sum = |matrix: &Matrix| is_trained.then(|| Gradient::new([matrix.rows, matrix.columns]));
        Self([(a, b), (c, d)].map(|(weight, bias)| Layer {
            weight: Part { gradient: sum(&weight), ..Part::shared(weight, storage, ranks, device) },
            bias: Part::new(from_host(bias.to_f32(), bias.columns, device), sum(&bias)),
        }))
    }

    fn inner<T: Tape<B>>(&self, hidden: Rows<T>) -> Rows<T> {
        ops::activate::<B, T>(self.0[0].apply(hidden), Activation::Relu)
    }

    /// One output for each row, as a column, and the second layer's rows that give them.
    fn pick(&self, inner: &Rows<B>, taken: &[u32]) -> (Rows<B>, Rows<B>) {
        let Layer { weight, bias } = &self.0[1];
        let (rows, biases) = (weight.rows(taken), bias.value.clone().select(1, indices(taken, &inner.device())));
        ((rows.clone() * inner.clone()).sum_dim(1) + biases.reshape([taken.len(), 1]), rows)
    }

    /// Adds to the head's gradients those of a loss on the `taken` outputs. `slope` gives its derivative by a row's value,
    /// and `conservatism` is its factor on each excess. Only that needs all outputs, and has them for a few rows at a time.
    pub fn differentiate(
        &self,
        hidden: &Rows<B>,
        taken: &[u32],
        slope: impl Fn(usize, f32) -> f32,
        conservatism: Option<f32>,
    ) -> Judged<B> {
        let (Layer { weight, bias }, device) = (&self.0[1], hidden.device());
        let input = Tensor::from_inner(hidden.clone()).require_grad();
        let recorded = self.inner::<Recorded<B>>(input.clone());
        let inner = recorded.clone().inner();
        let (values, rows) = self.pick(&inner, taken);
        let values = to_host(values);
        let slopes = Vec::from_iter(values.iter().enumerate().map(|(row, &value)| slope(row, value)));
        let column = from_host::<B>(slopes.clone(), 1, &device);
        let (mut of_inner, mut excesses) = (rows * column.clone(), Vec::new());
        if let Some(factor) = conservatism {
            // An excess is the cross-entropy of the values, taken as logits.
            let outcomes = Outcomes { bias: Some(bias.clone()), ..Outcomes::new(weight.clone(), taken.to_vec()) };
            let loss = Loss { log_probs: &vec![-factor; taken.len()], divergence: 0.0, entropy: 0.0 };
            let (scores, through_all) = outcomes.differentiate(&inner, &loss);
            (of_inner, excesses) = (of_inner + through_all, scores.iter().map(|scores| -scores.log_prob).collect());
        }
        let mut of_bias = vec![0.0; bias.value.dims()[1]];
        taken.iter().zip(slopes).for_each(|(&output, slope)| of_bias[output as usize] += slope);
        if let Some((for_weight, for_bias)) = weight.gradient.as_ref().zip(bias.gradient.as_ref()) {
            for_weight.of_rows(taken).add(inner * column);
            for_bias.add(from_host(of_bias, bias.value.dims()[1], &device));
        }
        let of_hidden = input.grad_remove(&mut carry_back(recorded, of_inner)).expect("a head depends on its input");
        Judged { values, excesses, of_hidden }
    }
}
