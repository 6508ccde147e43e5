//! Gradient accumulation: from a step's items to the gradients in the adapter's accumulators, and to its metrics.
//!
//! The ranks share out the items, and each packs its own into micro-batches. Every micro-batch's loss is divided by the
//! denominator of the whole step, so the all-reduce in the optimiser is a plain sum.

use burn::backend::Autodiff;
use burn::tensor::Tensor;
use indexmap::IndexMap;
use serde_json::{Map, Value, json};

use super::any_objective::AnyBatch;
use super::policy_forward::{MicroBatchForward, TrainedModel};
use super::step_metrics::{distribution, mean};
use crate::backend::{TransformerOps, to_host};
use crate::method::{Metric, Policy, Reduction, Sequence, Target};
use crate::model::{Batch, PackedBatch};
use crate::pretrained::TokenPlace;
use crate::util::error::{Error, Result};
use crate::util::monitor::{Monitor, check_stop};

/// How a step is divided into micro-batches.
#[derive(Debug, Clone, Copy)]
pub struct MicroBatching {
    /// The tokens in a micro-batch, unless one item alone has more. A shared prefix counts once.
    pub max_tokens: usize,
    /// The weight of a sparse model's load-balancing loss, as a mean over the step's sequences. That loss counts every
    /// token of every sequence, so above 0 no prefix is shared.
    pub balance_weight: f64,
}

/// A forward pass that a step's rollouts were sampled from, kept so that the loss need not run another.
pub struct SharedForward<'a, B: TransformerOps> {
    pub step: usize,
    pub forward: MicroBatchForward<'a, B>,
    /// For each of this rank's sequences, the output row of each of its targets.
    pub target_rows: Vec<Vec<u32>>,
}

/// Adds the gradient of the batch's loss to the accumulators of `model`, and returns the metrics of all ranks.
pub fn accumulate_gradients<'a, B: TransformerOps>(
    model: &'a TrainedModel<'a, B>,
    batch: &dyn AnyBatch<Autodiff<B>>,
    micro_batching: MicroBatching,
    shared: Option<SharedForward<'a, B>>,
    monitor: &dyn Monitor,
) -> Result<Map<String, Value>> {
    for item in 0..batch.num_items() {
        model.check_sequences(batch.sequences(item))?;
    }
    let data_parallel = &model.decoder.ranks.data;
    let mut accumulator = Accumulator { model, batch, metrics: IndexMap::new(), balance_loss: 0.0 };
    let reusable = shared.and_then(|shared| Some((local_items_in(&shared, batch, data_parallel.rank)?, shared)));
    model.decoder.with_expert_parallel(model.adapters, || match reusable {
        Some((items, shared)) => accumulator.reuse_forward(shared, &items),
        None => {
            let items: Vec<usize> = data_parallel.shard_range(batch.num_items()).collect();
            accumulator.run_micro_batches(&items, micro_batching, monitor)
        }
    })?;

    let [balance_loss] = data_parallel.all_reduce_f64([accumulator.balance_loss]);
    let mut metrics = accumulator.gather_metrics();
    if micro_batching.balance_weight > 0.0 {
        metrics.insert("loss_balance".into(), json!(balance_loss));
    }
    Ok(metrics)
}

/// Returns the items that this rank's part of `shared` has read, or `None` unless every item was read by one rank's
/// part. All ranks decide alike.
fn local_items_in<B: TransformerOps>(
    shared: &SharedForward<B>,
    batch: &dyn AnyBatch<Autodiff<B>>,
    rank: usize,
) -> Option<Vec<usize>> {
    let mut local_items = Vec::new();
    for item in 0..batch.num_items() {
        let mut item_rank = None;
        for sequence in batch.sequences(item) {
            let position = sequence.shared_forward.filter(|position| position.step == shared.step)?;
            if *item_rank.get_or_insert(position.rank) != position.rank {
                return None;
            }
        }
        if item_rank == Some(rank) {
            local_items.push(item);
        }
    }
    Some(local_items)
}

/// Some items, packed for one forward pass.
struct MicroBatch {
    num_items: usize,
    batch: Batch,
    /// For each sequence, the row of the batch that reads each of its input tokens.
    token_rows: Vec<Vec<u32>>,
}

#[derive(PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
struct MetricKey {
    name: String,
    reduction: Reduction,
}

struct Accumulator<'a, 'b, B: TransformerOps> {
    model: &'a TrainedModel<'a, B>,
    batch: &'b dyn AnyBatch<Autodiff<B>>,
    /// The values of each micro-batch so far, still on the device.
    metrics: IndexMap<MetricKey, Vec<Metric<Autodiff<B>>>>,
    balance_loss: f64,
}

impl<'a, 'b, B: TransformerOps> Accumulator<'a, 'b, B> {
    fn sequences_of(&self, items: &[usize]) -> impl Iterator<Item = &'b Sequence> {
        let batch = self.batch;
        items.iter().flat_map(move |&item| batch.sequences(item))
    }

    /// Lists the targets of `items`. Their rows are still to be filled in.
    fn targets_of(&self, items: &[usize]) -> Vec<Target<'b>> {
        let mut targets = Vec::new();
        let mut sequence_index = 0;
        for (item_index, &item) in items.iter().enumerate() {
            for sequence in self.batch.sequences(item) {
                targets.extend(sequence.targets.iter().map(|target| Target {
                    item: item_index,
                    sequence: sequence_index,
                    position: target.position,
                    token: sequence.tokens()[target.position],
                    row: 0,
                    scored_as: target,
                }));
                sequence_index += 1;
            }
        }
        targets
    }

    fn reuse_forward(&mut self, shared: SharedForward<'a, B>, items: &[usize]) -> Result<()> {
        let mut targets = self.targets_of(items);
        let positions = self.sequences_of(items).filter_map(|sequence| sequence.shared_forward);
        let rows = positions.flat_map(|position| &shared.target_rows[position.index]);
        for (target, &row) in targets.iter_mut().zip(rows) {
            target.row = row;
        }
        if targets.is_empty() {
            return Ok(());
        }
        self.backward(shared.forward, items, targets)
    }

    fn run_micro_batches(
        &mut self,
        mut items: &[usize],
        micro_batching: MicroBatching,
        monitor: &dyn Monitor,
    ) -> Result<()> {
        let num_sequences: usize = (0..self.batch.num_items()).map(|item| self.batch.sequences(item).len()).sum();
        let balance_per_sequence = (micro_batching.balance_weight / num_sequences.max(1) as f64) as f32;
        while !items.is_empty() {
            check_stop(monitor)?;
            let MicroBatch { num_items, batch, token_rows } =
                self.pack(items, micro_batching.max_tokens, balance_per_sequence);
            let (packed_items, remaining) = items.split_at(num_items);
            items = remaining;

            // The constrained targets get the first output rows, so that each LM head reads one block of them.
            let mut targets = self.targets_of(packed_items);
            let mut in_row_order: Vec<&mut Target> = targets.iter_mut().collect();
            in_row_order.sort_by_key(|target| !target.is_constrained());
            let mut output_rows = Vec::with_capacity(in_row_order.len());
            let mut places = Vec::with_capacity(in_row_order.len());
            for target in in_row_order {
                places.push(TokenPlace { sequence: target.sequence, position: target.position });
                target.row = output_rows.len() as u32;
                output_rows.push(token_rows[target.sequence][target.position - 1]);
            }
            if !targets.is_empty() {
                // The teacher goes first, so that its activations are freed before the student's are kept.
                let inputs: Vec<&[u32]> = self.sequences_of(packed_items).map(Sequence::input_tokens).collect();
                let teacher_hidden = self.model.teacher.map(|teacher| teacher.hidden_states(&inputs, &places));
                let mut forward = MicroBatchForward::run(self.model, batch, output_rows);
                forward.teacher_hidden = teacher_hidden;
                self.backward(forward, packed_items, targets)?;
            }
        }
        Ok(())
    }

    /// Packs as many whole items from the front of `items` as fit in `max_tokens`, and at least one.
    fn pack(&self, items: &[usize], max_tokens: usize, balance_per_sequence: f32) -> MicroBatch {
        let pack_sequences = |items: &[usize], max_tokens: usize| {
            let inputs = self.sequences_of(items).map(Sequence::input_tokens);
            if balance_per_sequence > 0.0 {
                Batch::without_sharing(self.model.decoder.config.cache_spec(), inputs, max_tokens, balance_per_sequence)
            } else {
                Batch::with_shared_prefixes(self.model.decoder.config.cache_spec(), inputs, max_tokens)
            }
        };
        let PackedBatch { batch, rows: token_rows } = pack_sequences(items, max_tokens);
        let mut num_items = 0;
        let mut num_sequences = 0;
        for &item in items {
            let with_item = num_sequences + self.batch.sequences(item).len();
            if with_item > token_rows.len() && num_items > 0 {
                break;
            }
            num_items += 1;
            num_sequences = with_item;
        }
        if num_sequences == token_rows.len() {
            return MicroBatch { num_items, batch, token_rows };
        }
        // The limit fell within an item.
        let PackedBatch { batch, rows: token_rows } = pack_sequences(&items[..num_items], usize::MAX);
        MicroBatch { num_items, batch, token_rows }
    }

    /// Computes the loss of one micro-batch, and takes its gradient back through `forward`.
    fn backward(&mut self, forward: MicroBatchForward<'a, B>, items: &[usize], targets: Vec<Target<'b>>) -> Result<()> {
        let policy = Policy::new(&forward, targets, self.sequences_of(items).count());
        let output = self.batch.loss(&policy, items);
        if let [len @ (0 | 2..)] = output.total.dims() {
            let help = "give `LossOutput` the sum of the losses, as from `losses.sum()`";
            return Err(Error::input("the objective's loss", format!("it has {len} elements, and is no scalar"), help));
        }
        for metric in output.metrics {
            let key = MetricKey { name: metric.name.clone(), reduction: metric.reduction };
            self.metrics.entry(key).or_default().push(metric);
        }
        self.balance_loss += forward.backward(output.total / self.batch.denominator() as f64);
        Ok(())
    }

    /// Reads the metrics back from the device, and reduces them over all micro-batches and ranks.
    fn gather_metrics(self) -> Map<String, Value> {
        let tensors: Vec<Tensor<B, 1>> = self.metrics.values().flatten().map(|part| part.values.clone()).collect();
        // All metrics share one read-back.
        let all_values = if tensors.is_empty() { Vec::new() } else { to_host(Tensor::cat(tensors, 0)) };
        let mut all_values = all_values.into_iter();
        let mut local: Vec<(MetricKey, Vec<f64>)> = Vec::new();
        for (key, parts) in self.metrics {
            let mut values = Vec::new();
            for part in parts {
                let part_values = all_values.by_ref().take(part.values.shape().num_elements());
                values.extend(part_values.map(|value| part.weight * f64::from(value)));
            }
            local.push((key, values));
        }
        let mut all: IndexMap<MetricKey, Vec<f64>> = IndexMap::new();
        for (key, values) in self.model.decoder.ranks.data.all_gather_objects(local) {
            all.entry(key).or_default().extend(values);
        }

        // A step in which nothing was worth a forward pass still has a loss.
        let mut metrics = Map::from_iter([("loss".to_owned(), json!(0.0))]);
        for (MetricKey { name, reduction }, values) in all {
            let entry = metrics.entry(name).or_insert(Value::Null);
            *entry = match reduction {
                Reduction::Term => json!(values.iter().sum::<f64>() / self.batch.denominator() as f64),
                Reduction::Mean => json!(mean(&values)),
                Reduction::Distribution => distribution(values),
                Reduction::DistributionInList(_) => {
                    let mut list = entry.as_array().cloned().unwrap_or_default();
                    list.push(distribution(values));
                    Value::Array(list)
                }
            };
        }
        metrics
    }
}
