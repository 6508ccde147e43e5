//! Tokens whose experts live on other ranks.
//!
//! Work goes in rounds of two all-to-alls: rows out, and results back. A request says all that is needed to answer it, and one
//! for a gradient brings its inputs again. So the ranks need not be at the same layer, go the same way, or have equally many
//! passes. A rank that has finished, or never had a row, keeps answering until all have.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::{cast_slice, pod_collect_to_vec};

use burn::tensor::Tensor;

use super::block::Experts;
use crate::adapter::{ActiveAdapters, RowAdapterIds};
use crate::backend::{MaybeAutodiff, SwigluGrads, TransformerOps, from_host, to_host};
use crate::distributed::ProcessGroup;

pub(super) struct Exchange<B: TransformerOps> {
    pub ranks: ProcessGroup,
    /// By layer.
    pub experts: Vec<Arc<Experts<B>>>,
    /// In each sparse layer.
    pub count: usize,
    pub hidden: usize,
    pub device: B::Device,
    /// This rank's part of the adapter that the group is working with.
    pub overlay: Mutex<Arc<ActiveAdapters<B>>>,
}

/// Rows on their way to experts.
#[derive(Clone, Default)]
struct Visit {
    layer: usize,
    is_base: bool,
    experts: Vec<u32>,
    /// Of each row's random draws.
    keys: Vec<u64>,
    inputs: Vec<f32>,
    /// Those of the outputs, in a backward pass.
    gradients: Vec<f32>,
}

impl Visit {
    fn only(&self, rows: &[usize], width: usize) -> Self {
        let some = |all: &[f32]| {
            rows.iter().filter_map(|row| all.get(row * width..(row + 1) * width)).collect::<Vec<_>>().concat()
        };
        let (experts, keys) = rows.iter().map(|&row| (self.experts[row], self.keys[row])).unzip();
        Self { experts, keys, inputs: some(&self.inputs), gradients: some(&self.gradients), ..*self }
    }

    fn encode(&self) -> Vec<u32> {
        let header = [self.layer as u32, self.is_base.into(), self.experts.len() as u32];
        [&header, &self.experts[..], cast_slice(&self.keys), cast_slice(&self.inputs), cast_slice(&self.gradients)]
            .concat()
    }

    /// `None` from a rank that has finished.
    fn decode(words: &[u32], width: usize) -> Option<Self> {
        let (&[layer, is_base, rows], mut rest) = words.split_first_chunk()?;
        let mut take = |each: usize| rest.split_off(..each * rows as usize);
        let (experts, keys, inputs) =
            (take(1)?.to_vec(), pod_collect_to_vec(take(2)?), pod_collect_to_vec(take(width)?));
        Some(Self {
            layer: layer as usize,
            is_base: is_base != 0,
            experts,
            keys,
            inputs,
            gradients: pod_collect_to_vec(rest),
        })
    }

    /// The rows that have each value of `key`.
    fn by(&self, key: impl Fn(usize) -> usize) -> BTreeMap<usize, Vec<usize>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        self.experts
            .iter()
            .enumerate()
            .for_each(|(row, &expert)| groups.entry(key(expert as usize)).or_default().push(row));
        groups
    }
}

fn scatter(all: &mut [f32], rows: &[usize], values: &[f32], width: usize) {
    rows.iter().zip(values.chunks(width)).for_each(|(row, values)| all[row * width..][..width].copy_from_slice(values));
}

impl<B: TransformerOps> Exchange<B> {
    /// What each row's one of `experts` makes of it.
    pub fn visit<T: MaybeAutodiff<B>>(
        self: &Arc<Self>,
        layer: usize,
        is_base: bool,
        experts: Vec<u32>,
        callers: &RowAdapterIds,
        x: Tensor<T, 2>,
    ) -> Tensor<T, 2> {
        let this = Arc::clone(self);
        T::custom_op([x], |[x]| {
            let visit = Visit {
                layer,
                is_base,
                experts,
                keys: callers.dropout_keys.to_vec(),
                inputs: to_host(x),
                gradients: Vec::new(),
            };
            (this.ask(&visit), move |grad| [this.ask(&Visit { gradients: to_host(grad), ..visit })])
        })
    }

    /// Answers the others under `overlay` during `work`, and afterwards until they have finished too.
    pub fn serving<T, E>(&self, overlay: &ActiveAdapters<B>, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let set = |overlay| *self.overlay.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(overlay);
        set(overlay.clone());
        let result = work()?;
        while self.round(vec![Vec::new(); self.ranks.size]).is_some() {}
        set(ActiveAdapters::default());
        Ok(result)
    }

    fn ask(&self, visit: &Visit) -> Tensor<B, 2> {
        let mut groups = visit.by(|expert| self.ranks.shard_owner(expert, self.count));
        let rows = Vec::from_iter((0..self.ranks.size).map(|rank| groups.remove(&rank).unwrap_or_default()));
        let answers = self.round(rows.iter().map(|rows| visit.only(rows, self.hidden).encode()).collect());
        let mut all = vec![0.0; visit.inputs.len()];
        rows.iter()
            .zip(answers.iter().flatten())
            .for_each(|(rows, values)| scatter(&mut all, rows, values, self.hidden));
        from_host(all, self.hidden, &self.device)
    }

    /// Each rank's answer, or `None` if all have finished.
    fn round(&self, requests: Vec<Vec<u32>>) -> Option<Vec<Vec<f32>>> {
        let visits =
            Vec::from_iter(self.ranks.all_to_all(requests).iter().map(|words| Visit::decode(words, self.hidden)));
        visits.iter().flatten().next()?;
        Some(self.ranks.all_to_all(
            visits.iter().map(|visit| visit.iter().flat_map(|visit| self.answer(visit)).collect()).collect(),
        ))
    }

    /// The experts' outputs, or else the gradients of their inputs, with those of the adapter added to it.
    ///
    /// The rules are followed by hand, since this runs within a backward pass, in which Burn cannot begin another.
    fn answer(&self, visit: &Visit) -> Vec<f32> {
        let tuned = Arc::clone(&self.overlay.lock().unwrap_or_else(PoisonError::into_inner));
        let (overlay, mut all) = (if visit.is_base { Arc::default() } else { tuned }, vec![0.0; visit.inputs.len()]);
        for (expert, rows) in visit.by(|expert| expert) {
            let Visit { keys, inputs, gradients, .. } = visit.only(&rows, self.hidden);
            let (callers, x) = (
                RowAdapterIds { adapter_ids: vec![0; rows.len()], dropout_keys: keys.into() },
                from_host::<B>(inputs, self.hidden, &self.device),
            );
            let project = |index: usize, x| self.experts[visit.layer][expert][index].product(&overlay, x, &callers);
            let [(gate, of_gate), (up, of_up)] = [0, 1].map(|index| project(index, x.clone()));
            let (mut result, of_down) = project(2, B::swiglu(gate.clone(), up.clone()));
            if !gradients.is_empty() {
                let [inner] = of_down(from_host(gradients, self.hidden, &self.device));
                let SwigluGrads { grad_gate: gate, grad_up: up } = B::swiglu_backward(gate, up, inner);
                let ([through_gate], [through_up]) = (of_gate(gate), of_up(up));
                result = through_gate + through_up;
            }
            scatter(&mut all, &rows, &to_host(result), self.hidden);
        }
        all
    }
}
