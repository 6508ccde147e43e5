//! What the loop does for a language model: a method's steps, judged by the task and kept as an adapter.

use std::path::Path;

use serde_json::json;

use super::course::Course;
use super::folder::{ADAPTER, MODEL, RunFolder};
use super::identity::Identity;
use super::run::{Learner, Run, Step, Verdict};
use super::state::State;
use super::{Lesson, Summary, changes};
use crate::adapter::{Adapter, Overlay, Space};
use crate::backend::Kernels;
use crate::config::{Init, Precision, Settings};
use crate::error::Result;
use crate::export::Exporter;
use crate::monitor::Monitor;
use crate::pretrained::{ModelFiles, Pretrained};
use crate::routing::Scores;
use crate::search::Position;
use crate::task::{Assessment, Assessor, Difference, Score, Split, Task};

pub struct Tuning<'a, B: Kernels> {
    pub task: &'a Task<'a>,
    pub identity: Identity,
    pub model: Pretrained<B>,
    pub space: Space<B>,
    pub course: Course<'a>,
    pub recompute: bool,
    pub validation: Assessor<'a>,
    pub test: Option<Assessor<'a>>,
    /// Those that have just selected the run's experts.
    pub scores: Option<Scores>,
    pub monitor: &'a dyn Monitor,
}

impl<B: Kernels> Learner for Tuning<'_, B> {
    type Subject = Identity;
    type Outcome = Summary;

    fn begin(&self, folder: &Path) -> Result<()> {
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
        if step == 0 && self.settings().adapter.start.is_some() {
            let most = if self.task.metric().is_teacher_forced() { 0 } else { most };
            let start = self.validation.assess(
                &self.model,
                &self.space.overlay(&state.position.parameters),
                most,
                self.monitor,
            )?;
            self.monitor.note(&format!("Start    validation {} {:.3}", start.metric.name(), start.score().score));
            state.header.start_score = Some(start.score().score);
        }
        let overlay = if step == 0 { Overlay::default() } else { self.space.overlay(&state.position.parameters) };
        let assessment = self.validation.assess(&self.model, &{ overlay }, most, self.monitor)?;
        let Score { score, n } = record(folder, &assessment, Split::Validation, &format!("step-{step}"))?;
        let (metric, mut others) = (assessment.metric.name(), assessment.metrics());
        let mut statistics = json!({ "metric": metric, "score": score, "n": n });
        others.iter().for_each(|(name, value)| statistics[name] = json!(value));
        others.retain(|name, _| {
            name != metric && ["accuracy", "reward", "value_error", "loss", "rouge_l", "finished"].contains(&&name[..])
        });
        let others: String = others.iter().map(|(name, value)| format!(", {name} {value:.3}")).collect();
        let remark = if step == 0 { " (base model)" } else { "" };
        Ok(Verdict { score, statistics, status: format!("{metric} {score:.3}{others}{remark}") })
    }

    fn keep(&self, best: &[f32], folder: &Path) -> Result<()> {
        let mut adapter = self.space.adapter(&self.model.identity, best);
        // The user may have edited the description since it was last saved.
        let edited = Adapter::description_in(&folder.join(ADAPTER));
        adapter.manifest.description = edited.or(self.settings().adapter.description.clone());
        adapter.manifest.selection.clone_from(&self.identity.selection);

        adapter.manifest.usage = self.task.usage();
        adapter.manifest.chat_template.clone_from(&self.identity.template);
        adapter.save(&folder.join(ADAPTER))
    }

    fn conclude(&self, run: &Run<Identity>) -> Result<Summary> {
        let (header, split) = (&run.state.header, self.task.final_split());
        let assess = |overlay| {
            self.test.as_ref().unwrap_or(&self.validation).assess(&self.model, &overlay, usize::MAX, self.monitor)
        };
        let base = assess(Overlay::default())?;
        let (tuned, difference) = if header.best_step() == 0 {
            self.warn_of_no_gain(&header.scores);
            (base.clone(), Difference::default())
        } else {
            let tuned = assess(self.space.overlay(&run.state.best))?;
            let difference = tuned.against(&base);
            (tuned, difference)
        };
        if let Some((start, (_, best))) = header.start_score.zip(header.best())
            && !self.task.metric().is_better(best, start)
        {
            self.monitor.warning(&format!("`adapter.start` scored {start:.3} on validation, and this run no better than {best:.3}; keep that adapter"));
        }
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
        };
        let Settings { model, task, adapter, method, .. } = self.settings();
        let [adapter, method] =
            [json!(adapter.kind), json!(method.kind)].map(|kind| kind.as_str().unwrap_or_default().replace('_', " "));
        let stretches = self.space.stretches(&run.state.best, &self.model.decoder.ranks.experts);
        run.folder.conclude(&summary, &format!("{}: {adapter}, {method}", model.source), || {
            let confusion = changes::confusion(task.labels.as_deref().unwrap_or_default(), [&base, &tuned]);
            let spectra = changes::singular_values(&stretches).filter(|_| summary.best_step > 0);
            confusion.into_iter().chain(changes::outputs([&base, &tuned])).chain(spectra).collect()
        })?;
        Ok(summary)
    }
}

impl<B: Kernels> Tuning<'_, B> {
    fn settings(&self) -> &Settings {
        &self.identity.settings
    }

    fn warn_of_no_gain(&self, scores: &[(usize, f64)]) {
        let [(_, base), .., (_, last)] = scores[..] else { return };
        let (what, remedy) = if self.task.metric().is_better(base, last) {
            (
                format!("training only made the model worse (validation went from {base:.3} to {last:.3})"),
                if self.task.is_rated() {
                    "more rows, or a lower `train.learning_rate` and `method.head_learning_rate`"
                } else if self.task.is_supervised() {
                    "a lower `train.learning_rate`"
                } else {
                    "a lower `train.learning_rate` or some `method.kl`"
                },
            )
        } else {
            (
                format!("no step beat the base model's {base:.3} on validation"),
                "more `train.steps` or a higher `train.learning_rate`",
            )
        };
        let remedy = if self.settings().method.kind.is_search() {
            "more rows in a step, a larger `method.population` or another `method.fitness`"
        } else {
            remedy
        };
        self.monitor
            .warning(&format!("{what}, so the base model is kept: the saved adapter changes nothing. Try {remedy}."));
    }
}

fn record(folder: &RunFolder, assessment: &Assessment, split: Split, name: &str) -> Result<Score> {
    folder.write(format!("outputs/{split}-{name}.jsonl"), |path| assessment.save(path))?;
    Ok(assessment.score())
}
