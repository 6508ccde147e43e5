//! The loop.

use std::time::Instant;

use rand::seq::SliceRandom;
use serde_json::json;

use super::folder::{ADAPTER, CHECKPOINT, RunFolder, Summary};
use super::state::State;
use super::{Lesson, Step, population, reinforce};
use crate::adapter::{Adapter, Overlay, Space};
use crate::backend::Kernels;
use crate::config::Settings;
use crate::error::{Error, ErrorKind, Result};
use crate::monitor::{Monitor, Stage, check_stop};
use crate::pretrained::Pretrained;
use crate::random::stream;
use crate::task::outputs::{compare, save_outputs};
use crate::task::{Difference, Exam, Graded, Score, Split, Task};

/// Steps in a row without any variation in the rewards after which the user is told. The first step alone is enough.
const PATIENCE: usize = 5;

pub struct Run<'a, B: Kernels> {
    pub task: &'a Task<'a>,
    pub model: Pretrained<B>,
    pub space: Space<B>,
    pub rollouts: Exam<'a>,
    pub validation: Exam<'a>,
    pub test: Exam<'a>,
    pub folder: RunFolder,
    pub state: State,
    pub started: Instant,
    /// Spent before the run was resumed.
    pub earlier_seconds: f64,
    pub monitor: &'a dyn Monitor,
}

impl<B: Kernels> Run<'_, B> {
    /// Takes the run from its state to its summary. If it must stop, it saves itself first.
    pub fn finish(mut self) -> Result<Summary> {
        self.state.save(&self.folder.file(CHECKPOINT))?;
        self.folder.rewind(self.state.header.metrics_bytes, self.settings())?;
        self.save_adapter()?;
        let result = self.take_steps().and_then(|()| self.checkpoint()).and_then(|()| self.conclude());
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
            if is_due(train.checkpoint_every) {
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
        let rows = &batch(self.rollouts.examples.len(), settings.train.batch_size, settings.seed, step);
        let lesson = Lesson { model: &self.model, space: &self.space, exam: &self.rollouts, rows, settings, step };
        let outcome = match population::search(settings) {
            Some(search) => population::step(&lesson, search, position, self.monitor)?,
            None => reinforce::step(&lesson, position, self.monitor)?,
        };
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
        let overlay = if step == 0 { Overlay::default() } else { self.space.overlay(&self.state.position.parameters) };
        let graded = self.validation.evaluate(&self.model, &overlay, self.monitor)?;
        let Score { score, n } = self.record(&graded, Split::Validation, &format!("step-{step}"))?;
        self.folder.log(
            &json!({ "step": step, "split": Split::Validation, "metric": self.task.metric(), "score": score, "n": n }),
        )?;
        self.state.header.scores.push((step, score));

        let is_best = step > 0 && self.state.header.best_step() == step;
        let remark = if step == 0 {
            " (base model)"
        } else if is_best {
            " (best so far)"
        } else {
            ""
        };
        self.monitor.note(&format!("Step {step:<3} validation {} {score:.3}{remark}", self.task.metric()));
        if is_best {
            self.state.best.clone_from(&self.state.position.parameters);
            self.save_adapter()?;
        }
        Ok(())
    }

    fn conclude(&self) -> Result<Summary> {
        let (header, split) = (&self.state.header, self.task.final_split());
        let base = self.test.evaluate(&self.model, &Overlay::default(), self.monitor)?;
        let (tuned, difference) = if header.best_step() == 0 {
            self.warn_of_no_gain();
            (base.clone(), Difference::default())
        } else {
            let tuned = self.test.evaluate(&self.model, &self.space.overlay(&self.state.best), self.monitor)?;
            let difference = compare(self.task, &tuned, base.iter().map(|row| row.verdict.score));
            (tuned, difference)
        };
        let summary = Summary {
            metric: self.task.metric().to_owned(),
            split,
            base: self.record(&base, split, "base")?,
            tuned: self.record(&tuned, split, "tuned")?,
            difference,
            best_step: header.best_step(),
            steps: header.step,
            seconds: self.seconds(),
        };
        self.folder.write_summary(&summary)?;
        Ok(summary)
    }

    fn warn_of_no_gain(&self) {
        let [(_, base), .., (_, last)] = self.state.header.scores[..] else { return };
        let (what, remedy) = if last < base {
            (
                format!("training only made the model worse (validation went from {base:.3} to {last:.3})"),
                "a lower `train.learning_rate` or some `method.kl`",
            )
        } else {
            (
                format!("no step beat the base model's {base:.3} on validation"),
                "more `train.steps` or a higher `train.learning_rate`",
            )
        };
        let is_search = population::search(self.settings()).is_some();
        let remedy = if is_search {
            "more rows in a step, a larger `method.population` or another `method.fitness`"
        } else {
            remedy
        };
        self.monitor
            .warning(&format!("{what}, so the base model is kept: the saved adapter changes nothing. Try {remedy}."));
    }

    fn record(&self, graded: &[Graded], split: Split, name: &str) -> Result<Score> {
        save_outputs(&self.folder.file("outputs").join(format!("{split}-{name}.jsonl")), graded)?;
        Ok(Score::of(graded))
    }

    fn seconds(&self) -> f64 {
        self.earlier_seconds + self.started.elapsed().as_secs_f64()
    }

    fn checkpoint(&mut self) -> Result<()> {
        self.state.header.metrics_bytes = self.folder.sync_metrics()?;
        self.state.header.seconds = self.seconds();
        self.state.save(&self.folder.file(CHECKPOINT))
    }

    fn save_adapter(&self) -> Result<()> {
        let mut adapter = self.space.adapter(&self.model.identity, &self.state.best);
        // The user may have edited the description since it was last saved.
        let edited = Adapter::load(self.folder.file(ADAPTER)).ok().and_then(|saved| saved.manifest.description);
        adapter.manifest.description = edited.or(self.settings().adapter.description.clone());
        adapter.manifest.usage = self.task.usage();
        adapter.save(&self.folder.file(ADAPTER))
    }
}

/// The rows of a step, counted from 1. Each epoch is a new shuffle, less the rows that do not fill a last batch.
fn batch(rows: usize, size: usize, seed: u64, step: usize) -> Vec<usize> {
    let size = size.min(rows);
    let (epoch, index) = ((step - 1) / (rows / size), (step - 1) % (rows / size));
    let mut order: Vec<usize> = (0..rows).collect();
    order.shuffle(&mut stream(seed, "epoch", &[epoch as u64]));
    order[index * size..][..size].to_vec()
}

#[cfg(test)]
mod tests {
    use super::batch;

    #[test]
    fn an_epoch_uses_each_row_once_and_the_next_has_another_order() {
        let epoch =
            |first: usize| -> Vec<usize> { (first..first + 4).flat_map(|step| batch(20, 5, 0, step)).collect() };
        let mut rows = epoch(1);
        assert_ne!(rows, epoch(5));
        rows.sort_unstable();
        assert_eq!(rows, Vec::from_iter(0..20));
        assert_eq!(batch(3, 16, 0, 7).len(), 3);
    }
}
