//! Implicit language Q-learning (Snell et al., 2023): value heads and an adapter, from logged replies with ratings.
//! `docs/ilql.md` has the losses.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::descent::{descend, rate};
use super::statistics::spread;
use super::{Lesson, Step};
use crate::adapter::Overlay;
use crate::adapter::critic::{Critic, CriticSpec};
use crate::backend::head::{Loss, Outcomes};
use crate::backend::{Kernels, Rows};
use crate::config::{MethodSettings, Settings, TaskKind};
use crate::data::Sample;
use crate::error::Result;
use crate::model::{Batch, Decoder};
use crate::monitor::{Monitor, check_stop};
use crate::pretrained::ModelFiles;
use crate::search::Position;
use crate::task::{Example, Split, Task, references};

/// The most that the exponential weight of an action counts.
const HEAVIEST: f64 = 100.0;
/// Of a head, unless twice the hidden size is less. A Q head has this many numbers for each token, in four copies.
const USUAL_WIDTH: usize = 256;

/// Each trained token is an action. The last is paid the return, and the state after it is worth nothing.
pub struct Trajectory {
    pub sample: Sample,
    pub total: f64,
}

/// The training rows that fit.
pub fn trajectories(task: &Task, files: &ModelFiles, monitor: &dyn Monitor) -> Result<Vec<Trajectory>> {
    let (samples, returns) = (references::to_learn(task, files, monitor)?, task.returns());
    if task.ratings()[1] == 0.0 {
        monitor.warning("all training rows have the same rating, so the heads can learn nothing of what is better; see `task.reward`");
    }
    if task.settings.kind == TaskKind::Text && files.tokenizer.has_template() {
        monitor.note("The rows are learned as they are; `task.kind = \"chat\"` would put prompts through the model's chat template");
    }
    let rows = samples.into_iter().zip(task.examples(Split::Train));
    let trajectory = |(mut samples, example): (Vec<Sample>, &Example)| {
        Some(Trajectory { sample: samples.pop()?, total: returns.of_rating(example.rating?) })
    };
    Ok(rows.filter_map(trajectory).collect())
}

/// The heads that the task's config asks for.
pub fn critic(task: &Task, files: &ModelFiles) -> Result<CriticSpec> {
    let (method, hidden) = (&task.config.settings.method, files.architecture.hidden);
    Ok(CriticSpec {
        q_heads: 1 + usize::from(method.two_qs),
        hidden,
        width: method.head_size.unwrap_or(USUAL_WIDTH.min(2 * hidden)),
        vocabulary: files.architecture.vocabulary,
        returns: Some(task.returns()),
        decoding: task.decoding(files, None)?,
    })
}

/// Generation reads only the targets, so a run in which they hardly leave their start steers with next to nothing.
pub fn warn_of_slow_targets(Settings { method, train, .. }: &Settings, monitor: &dyn Monitor) {
    let syncs = train.steps / method.sync_every;
    let moved = 1.0 - (1.0 - method.alpha).powf(syncs as f64);
    if moved < 0.5 {
        monitor.warning(&format!(
            "the target heads, which steer generation, will barely move: {syncs} synchronisations take them {:.0}% of the way \
             from their start. Raise `method.alpha` or `train.steps`, or lower `method.sync_every`",
            100.0 * moved
        ));
    }
}

pub(super) fn step<B: Kernels>(
    lesson: &Lesson<B>,
    all: &[Trajectory],
    position: &mut Position,
    monitor: &dyn Monitor,
) -> Result<Step> {
    let Lesson { model, space, rows, settings: Settings { method, train, .. }, step, recompute } = *lesson;
    let overlay = space.trainable(&position.parameters, lesson.dropout());
    let scales = [1.0, 1.0, method.cql_scale, method.awac_scale];
    let objective = Objective { decoder: &model.decoder, overlay: &overlay, method, scales, recompute };
    let record = objective.differentiate(
        &Vec::from_iter(rows.iter().map(|&row| &all[row])),
        train.micro_batch_tokens,
        monitor,
    )?;
    let norm = descend(lesson, overlay, position)?;
    if let Some(spec) = space.critic.as_ref().filter(|_| step.is_multiple_of(method.sync_every)) {
        spec.synchronise(&mut position.parameters, method.alpha as f32);
    }
    let ([q, v, cql, awac], loss) =
        (record.terms, record.terms.iter().zip(scales).map(|(term, scale)| term * scale).sum::<f64>());
    let statistics = json!({
        "loss": loss,
        "loss_q": q,
        "loss_v": v,
        "loss_cql": cql,
        "loss_awac": awac,
        "v": spread(record.values.iter().copied()),
        "q": Vec::from_iter(record.q_values.iter().map(|values| spread(values.iter().copied()))),
        "awac_weight": spread(record.weights.iter().copied()),
        "tokens": record.values.len(),
        "learning_rate": rate(train, step),
        "grad_norm": norm,
    });
    Ok(Step { statistics, status: format!("loss {loss:.3}, of Q {q:.3}"), diagnosis: None })
}

/// The four terms, each a mean over all actions of a step. The gradient is left in the overlay, which has a critic.
pub struct Objective<'a, B: Kernels> {
    pub decoder: &'a Decoder<B>,
    pub overlay: &'a Overlay<B>,
    pub method: &'a MethodSettings,
    /// Of the terms for Q, V, CQL and AWAC.
    pub scales: [f64; 4],
    pub recompute: bool,
}

/// The terms before their scales, and what was computed for each action.
#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    pub terms: [f64; 4],
    values: Vec<f32>,
    q_values: Vec<Vec<f32>>,
    weights: Vec<f32>,
}

impl Record {
    fn and(mut self, other: Self) -> Self {
        self.terms.iter_mut().zip(other.terms).for_each(|(own, other)| *own += other);
        self.values.extend(other.values);
        self.q_values.iter_mut().zip(other.q_values).for_each(|(own, other)| own.extend(other));
        self.weights.extend(other.weights);
        self
    }
}

/// The actions of one pass.
struct Actions {
    taken: Vec<u32>,
    /// The return, for the last action of a trajectory.
    ends: Vec<Option<f64>>,
    /// One over the number of actions in the whole step.
    share: f64,
}

impl<B: Kernels> Objective<'_, B> {
    /// In passes of about `budget` tokens. The ranks share out the trajectories, and the record is that of all.
    pub fn differentiate(&self, all: &[&Trajectory], budget: usize, monitor: &dyn Monitor) -> Result<Record> {
        let share = 1.0 / all.iter().map(|trajectory| trajectory.sample.targets().count()).sum::<usize>() as f64;
        let records =
            self.decoder.share(self.overlay, all, |own| Ok(vec![self.in_passes(own, share, budget, monitor)?]))?;
        Ok(records.into_iter().reduce(Record::and).unwrap_or_default())
    }

    fn in_passes(&self, mut rest: &[&Trajectory], share: f64, budget: usize, monitor: &dyn Monitor) -> Result<Record> {
        let critic = self.overlay.critic.as_ref().expect("ILQL trains an overlay with a critic");
        let mut record = Record { q_values: vec![Vec::new(); critic.online.len()], ..Record::default() };
        while !rest.is_empty() {
            check_stop(monitor)?;
            let (batch, rows) = Batch::forest(rest.iter().map(|trajectory| trajectory.sample.read()), budget);
            let actions = rest.iter().zip(&rows).flat_map(|(Trajectory { sample, total }, rows)| {
                sample.targets().map(|at| (rows[at - 1], sample.tokens[at], (at == rows.len()).then_some(*total)))
            });
            let (states, taken, ends): (Vec<u32>, _, _) = actions.collect();
            let trace = self.decoder.trace(&batch, &states, self.overlay, self.recompute);
            let of_hidden = self.judge(critic, &trace.hidden, Actions { taken, ends, share }, &mut record);
            trace.backward(of_hidden);
            rest = &rest[rows.len()..];
        }
        Ok(record)
    }

    /// Adds the actions to `record` and to the heads' gradients, and returns the gradient of their hidden states.
    fn judge(
        &self,
        critic: &Critic<B>,
        hidden: &Rows<B>,
        Actions { taken, ends, share }: Actions,
        record: &mut Record,
    ) -> Rows<B> {
        let (&MethodSettings { tau, gamma, awac_beta, .. }, count) = (self.method, taken.len());
        let [of_q, of_v, of_cql, of_awac] = self.scales.map(|scale| scale * share);
        let mean = |term: &dyn Fn(usize) -> f64| share * (0..count).map(term).sum::<f64>();

        let targets = critic.of_taken(hidden, &taken);
        let advantage = |row: usize, value: f32| f64::from(targets[row]) - f64::from(value);
        let weighted = |advantage: f64| advantage * if advantage >= 0.0 { tau } else { 1.0 - tau };
        let slope = |row, value| (-2.0 * of_v * weighted(advantage(row, value))) as f32;
        let v = critic.value.differentiate(hidden, &vec![0; count], slope, None);
        let advantage = |row: usize| advantage(row, v.values[row]);
        record.terms[1] += mean(&|row| weighted(advantage(row)) * advantage(row));

        let mut of_hidden = v.of_hidden;
        let error = |row: usize, value: f32| {
            f64::from(value) - ends[row].unwrap_or_else(|| gamma * f64::from(v.values[row + 1]))
        };
        for (head, seen) in critic.online.iter().zip(&mut record.q_values) {
            let q = head.differentiate(
                hidden,
                &taken,
                |row, value| (2.0 * of_q * error(row, value)) as f32,
                Some(of_cql as f32),
            );
            record.terms[0] += mean(&|row| error(row, q.values[row]).powi(2));
            record.terms[2] += mean(&|row| q.excesses[row].into());
            of_hidden = of_hidden + q.of_hidden;
            seen.extend(q.values);
        }

        let weights = Vec::from_iter((0..count).map(|row| (awac_beta * advantage(row)).exp().min(HEAVIEST)));
        let log_probs = &Vec::from_iter(weights.iter().map(|weight| (-of_awac * weight) as f32));
        let outcomes = Outcomes::new(self.decoder.head(None, self.overlay), taken);
        let (scores, through_logits) =
            outcomes.differentiate(hidden, &Loss { log_probs, divergence: 0.0, entropy: 0.0 });
        record.terms[3] -= mean(&|row| weights[row] * f64::from(scores[row].log_prob));
        record.weights.extend(weights.iter().map(|&weight| weight as f32));
        record.values.extend(v.values);
        of_hidden + through_logits
    }
}
