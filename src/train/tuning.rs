//! What the loop does for a language model: a method's steps, judged by the task and kept as an adapter.

use std::path::Path;

use serde_json::json;

use super::baseline::StartAdapter;
use super::course::Course;
use super::folder::{ADAPTER, MODEL, RunFolder};
use super::identity::Identity;
use super::run::{Learner, Run, Step, Verdict};
use super::state::{Header, State};
use super::{Diagnostics, Lesson, ReplyCounts, Summary, changes};
use crate::adapter::{Adapter, Overlay, Space};
use crate::backend::Kernels;
use crate::config::{Init, Precision, Settings};
use crate::error::Result;
use crate::export::Exporter;
use crate::monitor::Monitor;
use crate::pretrained::{ModelFiles, Pretrained};
use crate::routing::Scores;
use crate::search::Position;
use crate::task::{Assessment, Assessors, Difference, Score, SeenRows, Split, Task};

pub struct Tuning<'a, B: Kernels> {
    pub task: &'a Task<'a>,
    pub identity: Identity,
    pub model: Pretrained<B>,
    pub space: Space<B>,
    pub course: Course<'a>,
    pub recompute: bool,
    pub assessors: Assessors<'a>,
    pub start: Option<&'a StartAdapter>,
    /// Those of step 0, if it is deployed with another prompt than this run's.
    pub start_assessors: Option<Assessors<'a>>,
    /// The rows that this run's adapter, or one that it is made from, learns from.
    pub seen: SeenRows,
    /// Those that have just selected the run's experts.
    pub scores: Option<Scores>,
    pub monitor: &'a dyn Monitor,
}

impl<B: Kernels> Learner for Tuning<'_, B> {
    type Subject = Identity;
    type Outcome = Summary;

    fn begin(&self, folder: &Path) -> Result<()> {
        self.seen.save(folder)?;
        if let Some(start) = self.start {
            start.save_copy(folder)?;
        }
        if let Some((scores, selection)) = self.scores.as_ref().zip(self.identity.selection.as_ref()) {
            scores.save(folder, self.settings().adapter.score, selection)?;
        }
        // An adapter is of no use without the weights that it was trained on, and random ones exist nowhere else.
        let folder = folder.join(MODEL);
        if self.settings().model.init == Init::Random && !folder.exists() {
            let files = ModelFiles::of(self.task.config, None, self.monitor)?;
            Exporter::new(files, None, self.monitor)?.merged(Precision::Auto, &folder)?;
        }
        Ok(())
    }

    fn step(&self, step: usize, position: &mut Position) -> Result<Step> {
        let settings = self.settings();
        let rows = &self.course.order(&settings.train).batch(settings.seed, step);
        let lesson = Lesson { model: &self.model, space: &self.space, rows, settings, step, recompute: self.recompute };
        let mut outcome = self.course.step(&lesson, position, self.monitor)?;
        outcome.statistics["weights"] = json!(self.space.weights(&position.parameters));
        Ok(outcome)
    }

    fn validate(&self, state: &mut State<Identity>, folder: &RunFolder) -> Result<Verdict> {
        let step = state.header.step;
        let most = self.settings().train.generate_rows.unwrap_or(usize::MAX);
        let mut assessment = if step == 0 {
            let assessors = self.start_assessors.as_ref().unwrap_or(&self.assessors);
            assessors.selection.assess(&self.model, &self.initial_overlay()?, most, self.monitor)?
        } else {
            let overlay = self.space.overlay(&state.position.parameters);
            self.assessors.selection.assess(&self.model, &overlay, most, self.monitor)?
        };
        assessment.lower_failure_score(state.header.failure_score);
        let Score { score, n } = record(folder, &assessment, self.selection_split(), &format!("step-{step}"))?;
        state.header.failure_score = assessment.failure_score();
        let (metric, mut others) = (assessment.metric.name(), assessment.metrics());
        let mut statistics = json!({ "metric": metric, "score": score, "n": n });
        others.iter().for_each(|(name, value)| statistics[name] = json!(value));
        others.retain(|name, _| {
            name != metric && ["accuracy", "reward", "value_error", "loss", "rouge_l", "finished"].contains(&&name[..])
        });
        let others: String = others.iter().map(|(name, value)| format!(", {name} {value:.3}")).collect();
        let remark = if step == 0 { format!(" ({})", self.initial_name()) } else { String::new() };
        Ok(Verdict { score, statistics, status: format!("{metric} {score:.3}{others}{remark}") })
    }

    fn keep(&self, best: &[f32], folder: &Path) -> Result<()> {
        let mut adapter = self.adapter(best);
        self.record_prompt(&mut adapter);
        self.save(adapter, folder)
    }

    fn keep_initial(&self, initial: &[f32], folder: &Path) -> Result<()> {
        let mut adapter = self.start.map_or_else(|| self.adapter(initial), |start| start.adapter.clone());
        adapter.manifest.base_model = self.model.identity.clone();
        if self.start_assessors.is_none() {
            self.record_prompt(&mut adapter);
        } else if adapter.manifest.usage.if_recorded().is_none() {
            adapter.manifest.usage = self.model.usage.clone();
        }
        self.save(adapter, folder)
    }

    fn selection_split(&self) -> Split {
        self.task.selection_split()
    }

    fn conclude(&self, run: &Run<Identity>) -> Result<Summary> {
        let (header, split) = (&run.state.header, self.task.final_split());
        let initial_assessor = self.start_assessors.as_ref().unwrap_or(&self.assessors).last();
        let mut base = initial_assessor.assess(&self.model, &self.initial_overlay()?, usize::MAX, self.monitor)?;
        base.lower_failure_score(header.failure_score);
        let (mut tuned, mut difference, mut unconstrained_agreement) = (base.clone(), Difference::default(), None);
        if header.best_step() == 0 {
            self.warn_of_no_gain(header);
        } else {
            let (assessor, overlay) = (self.assessors.last(), self.space.overlay(&run.state.best));
            tuned = assessor.assess(&self.model, &overlay, usize::MAX, self.monitor)?;
            tuned.lower_failure_score(base.failure_score());
            base.lower_failure_score(tuned.failure_score());
            difference = tuned.against(&base, header.exposure(split));
            unconstrained_agreement = assessor.unconstrained_agreement(&self.model, &overlay, &tuned, self.monitor)?;
        }
        let counts = |count: fn(&Assessment) -> usize| ReplyCounts { base: count(&base), tuned: count(&tuned) };
        let summary = Summary {
            metric: self.task.metric().name().to_owned(),
            split,
            base: record(&run.folder, &base, split, "base")?,
            tuned: record(&run.folder, &tuned, split, "tuned")?,
            difference,
            base_metrics: base.metrics(),
            tuned_metrics: tuned.metrics(),
            best_step: header.best_step(),
            steps: header.step,
            seconds: run.seconds(),
            diagnostics: Diagnostics {
                base_is_start_adapter: self.start.is_some(),
                picked_on_train: self.selection_split() == Split::Train,
                repeated_rows: self.task.repeated_rows(),
                cut_replies: counts(Assessment::cut_replies),
                ungraded_replies: counts(Assessment::ungraded_replies),
                unconstrained_agreement,
            },
        };
        let Settings { model, task, adapter, method, .. } = self.settings();
        let [adapter, method] =
            [json!(adapter.kind), json!(method.kind)].map(|kind| kind.as_str().unwrap_or_default().replace('_', " "));
        let stretches = self.space.stretches(&run.state.best, &self.model.decoder.ranks.experts);
        run.folder.conclude(&summary, &format!("{}: {adapter}, {method}", model.source), || {
            let (labels, base_name) = (task.labels.as_deref().unwrap_or_default(), summary.base_name());
            let confusion = changes::confusion(labels, [&base, &tuned], base_name);
            let spectra = changes::singular_values(&stretches).filter(|_| summary.best_step > 0);
            confusion.into_iter().chain(changes::outputs([&base, &tuned], base_name)).chain(spectra).collect()
        })?;
        Ok(summary)
    }
}

impl<B: Kernels> Tuning<'_, B> {
    fn settings(&self) -> &Settings {
        &self.identity.settings
    }

    /// What step 0 is.
    fn initial_name(&self) -> &'static str {
        if self.start.is_some() { "start adapter" } else { "base model" }
    }

    fn initial_overlay(&self) -> Result<Overlay<B>> {
        match self.start {
            Some(start) => self.model.steering(Some(&start.adapter), self.monitor),
            None => Ok(Overlay::default()),
        }
    }

    fn adapter(&self, parameters: &[f32]) -> Adapter {
        let mut adapter = self.space.adapter(&self.model.identity, parameters);
        adapter.manifest.selection.clone_from(&self.identity.selection);
        adapter
    }

    /// For an adapter that was judged with the run's own prompt.
    fn record_prompt(&self, adapter: &mut Adapter) {
        adapter.manifest.usage = self.task.usage();
        adapter.manifest.chat_template.clone_from(&self.identity.template);
    }

    fn save(&self, mut adapter: Adapter, folder: &Path) -> Result<()> {
        let (folder, manifest) = (folder.join(ADAPTER), &mut adapter.manifest);
        // The user may have edited the description since it was last saved.
        let edited = Adapter::description_in(&folder);
        manifest.description = edited.or(self.settings().adapter.description.clone()).or(manifest.description.take());
        adapter.save(&folder)
    }

    fn warn_of_no_gain(&self, header: &Header<Identity>) {
        let [(_, first), .., (_, last)] = header.scores[..] else { return };
        let (initial, split) = (self.initial_name(), self.selection_split());
        let is_flat = header.flat_steps == header.step;
        let is_worse = self.task.metric().is_better(first, last);
        let what = if is_flat {
            "the rewards never varied, so training had nothing to learn from".to_owned()
        } else if is_worse {
            format!("training only made the model worse ({split} went from {first:.3} to {last:.3})")
        } else {
            format!("no step beat the {initial}'s {first:.3} on {split}")
        };
        let remedy = if self.settings().method.kind.is_search() {
            "more rows in a step, a larger `method.population` or another `method.fitness`"
        } else if is_flat {
            "a grader that tells better replies from worse, or a prompt with which the model is sometimes right"
        } else if !is_worse {
            "more `train.steps` or a higher `train.learning_rate`"
        } else if self.task.is_rated() {
            "more rows, or a lower `train.learning_rate` and `method.head_learning_rate`"
        } else if self.task.is_supervised() {
            "a lower `train.learning_rate`"
        } else {
            "a lower `train.learning_rate` or some `method.kl`"
        };
        let saved = if self.start.is_some() { "is a copy of it" } else { "changes nothing" };
        self.monitor.warning(&format!("{what}, so the {initial} is kept: the saved adapter {saved}. Try {remedy}."));
    }
}

fn record(folder: &RunFolder, assessment: &Assessment, split: Split, name: &str) -> Result<Score> {
    folder.write(format!("outputs/{split}-{name}.jsonl"), |path| assessment.save(path))?;
    Ok(assessment.score())
}
