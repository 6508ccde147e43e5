//! One step of gradient descent on an objective: the batch, the forward and backward passes, and the AdamW update.

use std::cell::{Cell, RefCell};

use burn::backend::Autodiff;
use serde_json::{Value, json};

use super::accumulate::{MicroBatching, SharedForward, accumulate_gradients};
use super::any_objective::AnyObjective;
use super::policy_forward::TrainedModel;
use super::redraw::sample_with_redraws;
use super::rollouts::RolloutSampler;
use super::step_metrics::StepMetrics;
use super::train_data::{StepInputs, TrainData};
use crate::adapter::{ActiveAdapters, Dropout};
use crate::backend::TransformerOps;
use crate::config::{AdapterConfig, CutReplies, MethodConfig};
use crate::generate::ChoiceTrie;
use crate::method::{LabelledSequence, Rollout, Sequence, StepContext, StepSource, Trajectory};
use crate::optim::{AdamW, UpdateCount};
use crate::pretrained::Pretrained;
use crate::task::PromptSet;
use crate::util::error::{Error, Result};

pub fn step<B: TransformerOps>(
    inputs: &StepInputs<B>,
    objective: &dyn AnyObjective<Autodiff<B>>,
    optimizer: &mut AdamW<B>,
    gradient_checkpointing: bool,
) -> Result<StepMetrics> {
    let StepInputs { adapter, step, .. } = *inputs;
    let settings = inputs.settings;
    let method = settings.method_config();

    let active = adapter.activate_for_training(&optimizer.parameters, dropout(inputs));
    let model = trained_model(inputs, &active, gradient_checkpointing);
    let source = Source {
        inputs,
        model: &model,
        metrics: RefCell::default(),
        has_sampled: Cell::new(false),
        shared_forward: RefCell::default(),
    };
    let batch = objective.step_batch(&StepContext::new(step, &source))?;
    let mut outcome = source.metrics.into_inner();

    let balance_weight = if let MethodConfig::Supervised(config) = &method { config.balance } else { 0.0 };
    let micro_batching = MicroBatching { max_tokens: settings.train.micro_batch_tokens(), balance_weight };
    let shared_forward = source.shared_forward.into_inner();
    let mut loss_metrics = accumulate_gradients(&model, &*batch, micro_batching, shared_forward, inputs.monitor)?;

    let num_updates = batch.num_updates();
    let count = |update_in_step: usize| UpdateCount { step, update: (step - 1) * num_updates + update_in_step };
    let grads = adapter.gradients(&optimizer.parameters, active);
    let update = optimizer.step(count(1), grads, &adapter.partition())?;
    for update_in_step in 2..=num_updates {
        let active = adapter.activate_for_training(&optimizer.parameters, dropout(inputs));
        let model = trained_model(inputs, &active, gradient_checkpointing);
        // The state between two updates of a step cannot be saved, so a request to stop waits for the last of them.
        let later_metrics = accumulate_gradients(&model, &*batch, micro_batching, None, &())?;
        let grads = adapter.gradients(&optimizer.parameters, active);
        optimizer.step(count(update_in_step), grads, &adapter.partition())?;
        // The step logs its first update, and from its last one what the first has no value for.
        if update_in_step == num_updates {
            for (name, value) in later_metrics {
                loss_metrics.entry(name).or_insert(value);
            }
        }
    }
    if let (MethodConfig::Ilql(ilql), Some(value_heads)) = (&method, &adapter.value_heads)
        && step.is_multiple_of(ilql.sync_every)
    {
        value_heads.update_targets(&mut optimizer.parameters, ilql.alpha as f32);
    }

    if outcome.status.is_empty() {
        outcome.status = format!("loss {:.3}", loss_metrics["loss"].as_f64().unwrap_or(f64::NAN));
    }
    for (name, value) in loss_metrics {
        outcome.metrics[name] = value;
    }
    outcome.metrics["learning_rate"] = json!(update.learning_rate);
    outcome.metrics["grad_norm"] = json!(update.grad_norm);
    Ok(outcome)
}

fn trained_model<'a, B: TransformerOps>(
    inputs: &StepInputs<'a, B>,
    adapters: &'a ActiveAdapters<B>,
    gradient_checkpointing: bool,
) -> TrainedModel<'a, B> {
    let Pretrained { decoder, teacher, .. } = inputs.pretrained;
    TrainedModel { decoder, adapters, labels: inputs.data.labels(), teacher: teacher.as_ref(), gradient_checkpointing }
}

/// Returns LoRA's dropout for this step. Rollouts get none, since they must be trained under the distribution that
/// sampled them.
fn dropout<B: TransformerOps>(inputs: &StepInputs<B>) -> Option<Dropout> {
    let settings = inputs.settings;
    let AdapterConfig::Lora(lora) = settings.adapter_config() else { return None };
    let samples_rollouts = matches!(inputs.data, TrainData::Prompts(_));
    (lora.dropout > 0.0 && !samples_rollouts).then_some(Dropout {
        p: lora.dropout,
        seed: settings.seed,
        step: inputs.step,
    })
}

/// Answers an objective's requests for the step's rows, and keeps what they leave behind.
struct Source<'a, B: TransformerOps> {
    inputs: &'a StepInputs<'a, B>,
    model: &'a TrainedModel<'a, B>,
    metrics: RefCell<StepMetrics>,
    has_sampled: Cell<bool>,
    shared_forward: RefCell<Option<SharedForward<'a, B>>>,
}

impl<'a, B: TransformerOps> Source<'a, B> {
    /// Returns the sampler of the step's replies, which is given out only once.
    fn sampler(&self, prompt_set: &'a PromptSet<'a>, samples_per_prompt: usize) -> Result<RolloutSampler<'a, B>> {
        if self.has_sampled.replace(true) {
            let problem = "it asks for rollouts twice in one step, and would get the same replies again";
            return Err(Error::input("the objective's `batch`", problem, "ask once, and raise `method.samples`"));
        }
        Ok(RolloutSampler {
            pretrained: self.inputs.pretrained,
            model: self.model,
            prompt_set,
            rows: self.inputs.rows,
            samples_per_prompt,
            cut_replies: CutReplies::Keep,
            micro_batch_tokens: self.inputs.settings.train.micro_batch_tokens(),
            step: self.inputs.step,
            redraw: 0,
            monitor: self.inputs.monitor,
        })
    }

    fn wrong_method(&self, wanted: &str, kind: &str) -> Error {
        let problem = format!("the objective asks for {wanted}, which this method does not prepare");
        self.inputs.config.error("method.kind", problem, format!("set it to \"{kind}\""))
    }
}

impl<B: TransformerOps> StepSource for Source<'_, B> {
    fn references(&self) -> Result<Vec<Sequence>> {
        let TrainData::References { packs, labels } = self.inputs.data else {
            return Err(self.wrong_method("references", "supervised"));
        };
        let samples = self.inputs.rows.iter().flat_map(|&row| &packs[row]);
        Ok(samples.map(|sample| Sequence::from_sample(sample.clone(), labels.as_ref())).collect())
    }

    fn trajectories(&self) -> Result<Vec<Trajectory>> {
        let TrainData::Rated(rated) = self.inputs.data else { return Err(self.wrong_method("trajectories", "ilql")) };
        let trajectory = |&row: &usize| Trajectory {
            sequence: Sequence::from_sample(rated[row].sample.clone(), None),
            total_return: rated[row].total_return,
        };
        Ok(self.inputs.rows.iter().map(trajectory).collect())
    }

    fn pairs(&self) -> Result<Vec<[Sequence; 2]>> {
        let TrainData::Pairs(pairs) = self.inputs.data else { return Err(self.wrong_method("pairs", "dpo")) };
        let sequences = |&row: &usize| pairs[row].clone().map(|sample| Sequence::from_sample(sample, None));
        Ok(self.inputs.rows.iter().map(sequences).collect())
    }

    fn sampled_replies(&self) -> Result<Vec<Sequence>> {
        let (TrainData::Prompts(prompt_set), MethodConfig::Distill(distill)) =
            (self.inputs.data, self.inputs.settings.method_config())
        else {
            return Err(self.wrong_method("sampled replies", "distill"));
        };
        let sampler = self.sampler(prompt_set, distill.samples)?;
        let requests = sampler.requests();
        let replies = sampler.generate(&requests)?;
        let num_tokens: usize = replies.iter().map(|reply| reply.token_ids.len()).sum();
        self.log("length", json!(num_tokens as f64 / replies.len() as f64));
        Ok(sampler.sequences(&requests, &replies))
    }

    fn labelled_sequences(&self) -> Vec<LabelledSequence> {
        let TrainData::Labelled(texts) = self.inputs.data else { return Vec::new() };
        let sequence = |&row: &usize| LabelledSequence::new(&texts.inputs[row].tokens, texts.labels[row].clone());
        self.inputs.rows.iter().map(sequence).collect()
    }

    fn prompts(&self) -> Result<Vec<&[u32]>> {
        let TrainData::Prompts(prompt_set) = self.inputs.data else {
            return Err(self.wrong_method("prompts", "reinforce"));
        };
        Ok(self.inputs.rows.iter().map(|&row| &prompt_set.prompts[row][..]).collect())
    }

    fn labels(&self) -> Vec<&[u32]> {
        self.model.labels.map(ChoiceTrie::replies).unwrap_or_default()
    }

    fn rollouts(&self, extra: &mut [Sequence]) -> Result<Vec<Vec<Rollout>>> {
        let (TrainData::Prompts(prompt_set), MethodConfig::Reinforce(reinforce)) =
            (self.inputs.data, self.inputs.settings.method_config())
        else {
            return Err(self.wrong_method("rollouts", "reinforce"));
        };
        let sampler =
            RolloutSampler { cut_replies: reinforce.cut_replies, ..self.sampler(prompt_set, reinforce.samples)? };
        self.model.check_sequences(extra)?;
        let sampled = sample_with_redraws(&sampler, reinforce.redraws, extra)?;
        self.shared_forward.replace(sampled.shared_forward);
        let logged_before = self.metrics.replace(sampled.metrics).metrics;
        for (name, value) in logged_before.as_object().into_iter().flatten() {
            self.log(name, value.clone());
        }
        Ok(sampled.groups)
    }

    fn log(&self, name: &str, value: Value) {
        self.metrics.borrow_mut().metrics[name] = value;
    }
}
