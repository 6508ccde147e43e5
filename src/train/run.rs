//! The loop.

use std::time::Instant;

use serde_json::json;

use super::course::Course;
use super::folder::{ADAPTER, CHECKPOINT, MODEL, RunFolder, Summary};
use super::state::State;
use super::{Lesson, Step};
use crate::adapter::{Adapter, Overlay, Space};
use crate::backend::Kernels;
use crate::config::{Init, Precision, Settings};
use crate::error::{Error, ErrorKind, Result};
use crate::export::Exporter;
use crate::monitor::{Monitor, Stage, check_stop};
use crate::pretrained::{ModelFiles, Pretrained};
use crate::routing::Scores;
use crate::task::{Assessment, Assessor, Difference, Score, Split, Task};

/// Steps in a row without any variation in the rewards after which the user is told. The first step alone is enough.
const PATIENCE: usize = 5;

pub struct Run<'a, B: Kernels> {
    pub task: &'a Task<'a>,
    pub model: Pretrained<B>,
    pub space: Space<B>,
    pub course: Course<'a>,
    pub recompute: bool,
    pub validation: Assessor<'a>,
    pub test: Option<Assessor<'a>>,
    pub folder: RunFolder,
    pub state: State,
    pub started: Instant,
    /// Spent before the run was resumed.
    pub earlier_seconds: f64,
    pub monitor: &'a dyn Monitor,
}

impl<B: Kernels> Run<'_, B> {
    /// Takes the run from its state to its summary. If it must stop, it saves itself first. `scores` are those
    /// that have just selected its experts.
    pub fn finish(mut self, scores: Option<Scores>) -> Result<Summary> {
        self.state.save(&self.folder.file(CHECKPOINT))?;
        self.folder.rewind(self.state.header.metrics_bytes, self.settings())?;
        if let Some((scores, selection)) = scores.zip(self.state.header.identity.selection.as_ref()) {
            scores.save(&self.folder.file(""), self.settings().adapter.score, selection)?;
        }
        self.save_adapter()?;
        let result = self
            .save_random_model()
            .and_then(|()| self.take_steps())
            .and_then(|()| self.checkpoint())
            .and_then(|()| self.conclude());
        result.or_else(|error| {
            let saved = self.checkpoint();
            if error.kind() != ErrorKind::Interrupted {
                return Err(error);
            }
            let (path, step) = (self.folder.file(CHECKPOINT), self.state.header.step);
            saved.and(Err(Error::interrupted(format!(
                "stopped after step {step} and saved in {}; go on with --resume",
                path.display()
            ))))
        })
    }

    fn settings(&self) -> &Settings {
        &self.state.header.identity.settings
    }

    /// The state changes only when a step or a validation is complete, so it can be saved wherever work is stopped.
    fn take_steps(&mut self) -> Result<()> {
        let train = self.settings().train.clone();
        let (mut flat_steps, mut warned, mut status) = (0, false, String::new());
        loop {
            let step = self.state.header.step;
            let is_due = |every: usize| step.is_multiple_of(every);
            let is_scored = self.state.header.scores.last().is_some_and(|&(scored, _)| scored == step);
            self.monitor.progress(Stage::Train(&status), step as u64, train.steps as u64);
            if (is_due(train.eval_every) || step == train.steps) && !is_scored {
                self.validate()?;
            }
            if step == train.steps {
                return Ok(());
            }
            if self.state.header.has_stalled() {
                self.monitor.progress(Stage::Train(""), step as u64, step as u64);
                self.monitor.note(&format!(
                    "Stopping early: validation has not improved since step {}",
                    self.state.header.best_step()
                ));
                return Ok(());
            }
            if is_due(train.checkpoint_every) && step > 0 {
                self.checkpoint()?;
            }
            check_stop(self.monitor)?;

            let outcome = self.step(step + 1)?;
            status = outcome.status;
            flat_steps = if outcome.diagnosis.is_some() { flat_steps + 1 } else { 0 };
            if let Some(diagnosis) = outcome.diagnosis.filter(|_| !warned && (step == 0 || flat_steps == PATIENCE)) {
                self.monitor.warning(&format!("the rewards do not vary at step {}: {diagnosis}", step + 1));
                warned = true;
            }
        }
    }

    fn step(&mut self, step: usize) -> Result<Step> {
        let State { header, position, .. } = &mut self.state;
        let settings = &header.identity.settings;
        let rows = &self.course.order(&settings.train).batch(settings.seed, step);
        let lesson = Lesson { model: &self.model, space: &self.space, rows, settings, step, recompute: self.recompute };
        let outcome = self.course.step(&lesson, position, self.monitor)?;
        header.step = step;

        let statistics =
            outcome.statistics.as_object().into_iter().flatten().map(|(key, value)| (&key[..], value.clone()));
        let line = [("step", json!(step))]
            .into_iter()
            .chain(statistics)
            .chain([("weights", json!(self.space.weights(&position.parameters)))]);
        self.folder.log(&line.filter(|(_, value)| !value.is_null()).collect())?;
        Ok(outcome)
    }

    fn validate(&mut self) -> Result<()> {
        let step = self.state.header.step;
        let most = self.settings().train.generate_rows.unwrap_or(usize::MAX);
        if step == 0 && self.settings().adapter.start.is_some() {
            let most = if self.task.metric().is_teacher_forced() { 0 } else { most };
            let start = self.validation.assess(
                &self.model,
                &self.space.overlay(&self.state.position.parameters),
                most,
                self.monitor,
            )?;
            self.monitor.note(&format!("Start    validation {} {:.3}", start.metric.name(), start.score().score));
            self.state.header.start_score = Some(start.score().score);
        }
        let overlay = if step == 0 { Overlay::default() } else { self.space.overlay(&self.state.position.parameters) };
        let assessment = self.validation.assess(&self.model, &{ overlay }, most, self.monitor)?;
        let Score { score, n } = self.record(&assessment, Split::Validation, &format!("step-{step}"))?;
        let (metric, mut others) = (assessment.metric.name(), assessment.metrics());
        let mut line = json!({ "step": step, "split": Split::Validation, "metric": metric, "score": score, "n": n });
        others.iter().for_each(|(name, value)| line[name] = json!(value));
        self.folder.log(&line)?;
        self.state.header.scores.push((step, score));

        let is_best = step > 0 && self.state.header.best_step() == step;
        let remark = if step == 0 {
            " (base model)"
        } else if is_best {
            " (best so far)"
        } else {
            ""
        };
        others.retain(|name, _| {
            name != metric && ["accuracy", "reward", "value_error", "loss", "rouge_l", "finished"].contains(&&name[..])
        });
        let others: String = others.iter().map(|(name, value)| format!(", {name} {value:.3}")).collect();
        self.monitor.note(&format!("Step {step:<3} validation {metric} {score:.3}{others}{remark}"));
        if is_best {
            self.state.best.clone_from(&self.state.position.parameters);
            self.save_adapter()?;
        }
        Ok(())
    }

    fn conclude(&self) -> Result<Summary> {
        let (header, split) = (&self.state.header, self.task.final_split());
        let assess = |overlay| {
            self.test.as_ref().unwrap_or(&self.validation).assess(&self.model, &overlay, usize::MAX, self.monitor)
        };
        let base = assess(Overlay::default())?;
        let (tuned, difference) = if header.best_step() == 0 {
            self.warn_of_no_gain();
            (base.clone(), Difference::default())
        } else {
            let tuned = assess(self.space.overlay(&self.state.best))?;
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
            base: self.record(&base, split, "base")?,
            tuned: self.record(&tuned, split, "tuned")?,
            difference,
            base_metrics: base.metrics(),
            tuned_metrics: tuned.metrics(),
            best_step: header.best_step(),
            steps: header.step,
            seconds: self.seconds(),
        };
        self.folder.write_summary(&summary)?;
        Ok(summary)
    }

    fn warn_of_no_gain(&self) {
        let [(_, base), .., (_, last)] = self.state.header.scores[..] else { return };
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

    fn record(&self, assessment: &Assessment, split: Split, name: &str) -> Result<Score> {
        assessment.save(&self.folder.file("outputs").join(format!("{split}-{name}.jsonl")))?;
        Ok(assessment.score())
    }

    fn seconds(&self) -> f64 {
        self.earlier_seconds + self.started.elapsed().as_secs_f64()
    }

    fn checkpoint(&mut self) -> Result<()> {
        self.state.header.metrics_bytes = self.folder.sync_metrics()?;
        self.state.header.seconds = self.seconds();
        self.state.save(&self.folder.file(CHECKPOINT))
    }

    /// An adapter is of no use without the weights that it was trained on, and random ones exist nowhere else.
    fn save_random_model(&self) -> Result<()> {
        let folder = self.folder.file(MODEL);
        if self.settings().model.init == Init::Random && !folder.exists() {
            let files = ModelFiles::of(self.task.config, None, self.monitor)?;
            Exporter::new(files, None, self.monitor)?.merged(Precision::Auto, &folder)?;
        }
        Ok(())
    }

    fn save_adapter(&self) -> Result<()> {
        let mut adapter = self.space.adapter(&self.model.identity, &self.state.best);
        // The user may have edited the description since it was last saved.
        let edited = Adapter::description_in(&self.folder.file(ADAPTER));
        adapter.manifest.description = edited.or(self.settings().adapter.description.clone());
        adapter.manifest.selection.clone_from(&self.state.header.identity.selection);
        if self.settings().adapter.kind.is_dense() {
            adapter.manifest.kind = self.settings().adapter.kind;
        }
        adapter.manifest.usage = self.task.usage();
        adapter.manifest.chat_template.clone_from(&self.state.header.identity.template);
        adapter.save(&self.folder.file(ADAPTER))
    }
}
