//! Rows that each go to a few of many groups, and come back as a weighted sum. This is how tokens visit their experts.

use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::Tensor;

use super::{MaybeAutodiff, RoutedRow, TransformerOps, from_host, to_host};

/// Which rows go where. Only groups that get any rows count as parts.
pub struct ExpertDispatch {
    /// For each part, its group and its rows in ascending order.
    parts: Vec<(usize, Vec<u32>)>,
    /// For each row, its places in the parts, in the order in which they are added up.
    picks: Vec<RoutedRow>,
    per_row: usize,
}

/// Tensors that pass between the steps of a graph outside its edges, one for each part.
struct Shelf<B: TransformerOps>(Mutex<Vec<Option<Tensor<B, 2>>>>);

impl<B: TransformerOps> Shelf<B> {
    fn new(len: usize) -> Arc<Self> {
        Arc::new(Self(Mutex::new(vec![None; len])))
    }

    fn put(&self, part: usize, rows: Tensor<B, 2>) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)[part] = Some(rows);
    }

    fn take(&self, part: usize) -> Tensor<B, 2> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)[part].take().expect("an earlier step left it there")
    }
}

impl ExpertDispatch {
    /// `choices` has `per_row` groups for each row, each with its weight.
    pub fn new(choices: &[(u32, f32)], per_row: usize, groups: usize) -> Self {
        let mut rows = vec![Vec::new(); groups];
        let place = |(index, &(group, weight)): (usize, &(u32, f32))| {
            rows[group as usize].push((index / per_row) as u32);
            RoutedRow { tensor_index: group, row: rows[group as usize].len() as u32 - 1, weight }
        };
        let mut picks = Vec::from_iter(choices.iter().enumerate().map(place));
        let parts = Vec::from_iter(rows.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty()));
        for pick in &mut picks {
            pick.tensor_index = parts.partition_point(|(group, _)| *group < pick.tensor_index as usize) as u32;
        }
        Self { parts, picks, per_row }
    }

    /// A part's rows of `all`, each times its one of `weights`.
    fn gather<B: TransformerOps>(
        &self,
        all: &Tensor<B, 2>,
        part: usize,
        weights: impl Iterator<Item = f32>,
    ) -> Tensor<B, 2> {
        let picks =
            self.parts[part].1.iter().zip(weights).map(|(&row, weight)| RoutedRow { tensor_index: 0, row, weight });
        B::moe_combine(std::slice::from_ref(all), &Vec::from_iter(picks), 1)
    }

    /// For each row of `x`, the weighted sum of what `each` makes of it in its groups. `each` is given a group, its rows'
    /// numbers and their values. The weights were made from `scores`, and `of_scores` takes their gradient back to those.
    ///
    /// A step of Burn's graph has one output and a fixed number of inputs. So the parts travel on shelves, and the edges
    /// carry single numbers that only put the steps in order. No part is ever padded to the size of `x`.
    pub fn apply<B: TransformerOps, T: MaybeAutodiff<B>>(
        self,
        [x, scores]: [Tensor<T, 2>; 2],
        each: impl Fn(usize, &[u32], Tensor<T, 2>) -> Tensor<T, 2>,
        of_scores: impl FnOnce(&[f32]) -> Vec<f32> + Send + 'static,
    ) -> Tensor<T, 2> {
        let (this, count) = (Arc::new(self), |this: &Self| 0..this.parts.len());
        let [entering, leaving] = [(); 2].map(|()| Shelf::<B>::new(this.parts.len()));
        let signal = |beside: &Tensor<B, 2>| Tensor::<B, 2>::zeros([1, 1], &beside.device());
        let mut whole = None;
        let start = T::custom_op([x], |[x]| {
            let (this, shelf) = (Arc::clone(&this), Arc::clone(&entering));
            let back = move |_| {
                let plain = Vec::from_iter(this.picks.iter().map(|&pick| RoutedRow { weight: 1.0, ..pick }));
                [B::moe_combine(&Vec::from_iter(count(&this).map(|part| shelf.take(part))), &plain, this.per_row)]
            };
            (signal(whole.insert(x)), back)
        });
        let whole = whole.expect("the first step has run");
        let mut ends = Vec::new();
        for (part, (group, rows)) in this.parts.iter().enumerate() {
            let shelf = Arc::clone(&entering);
            let input = T::custom_op([start.clone()], |[signal]| {
                (this.gather(&whole, part, std::iter::repeat(1.0)), move |grad| {
                    shelf.put(part, grad);
                    [signal]
                })
            });
            let shelf = Arc::clone(&leaving);
            ends.push(T::custom_op([each(*group, rows, input)], |[output]| {
                let signal = signal(&output);
                shelf.put(part, output);
                (signal, move |_| [shelf.take(part)])
            }));
        }
        let end = ends
            .into_iter()
            .reduce(|a, b| T::custom_op([a, b], |[a, _]| (a, |grad: Tensor<B, 2>| [grad.clone(), grad])));
        T::custom_op([end.expect("every row has a group"), scores], |[signal, scores]| {
            let (outputs, width) = (Vec::from_iter(count(&this).map(|part| leaving.take(part))), scores.dims()[1]);
            (B::moe_combine(&outputs, &this.picks, this.per_row), move |grad: Tensor<B, 2>| {
                let of_weights = to_host(B::moe_combine_backward(&outputs, &this.picks, grad.clone()));
                let mut weights = vec![Vec::new(); outputs.len()];
                drop(outputs);
                this.picks.iter().for_each(|pick| weights[pick.tensor_index as usize].push(pick.weight));
                for (part, weights) in weights.into_iter().enumerate() {
                    leaving.put(part, this.gather(&grad, part, weights.into_iter()));
                }
                [signal, from_host(of_scores(&of_weights), width, &grad.device())]
            })
        })
    }
}
