//! One split, ready to judge a model in two ways: by its replies, and by how it predicts the reference answers.

use super::{Assessment, Draw, Exam, Example, Split, Task, references};
use crate::adapter::Overlay;
use crate::backend::Kernels;
use crate::config::TaskKind;
use crate::data::Sample;
use crate::error::{Error, Result};
use crate::generate::{Choices, Sampling, teacher_forced};
use crate::monitor::Monitor;
use crate::pretrained::{ModelFiles, Pretrained};

pub struct Assessor<'a> {
    task: &'a Task<'a>,
    examples: &'a [Example],
    /// `None` if nothing is generated.
    pub exam: Option<Exam<'a>>,
    /// Those of each example, or none at all.
    references: Vec<Vec<Sample>>,
    choices: Option<Choices>,
}

impl<'a> Assessor<'a> {
    pub fn new(task: &'a Task<'a>, split: Split, files: &ModelFiles, monitor: &dyn Monitor) -> Result<Self> {
        let (examples, metric) = (task.require(split)?, task.metric());
        let generates = task.settings.kind != TaskKind::Text && task.config.settings.train.generate_rows != Some(0);
        let exam = generates.then(|| Exam::new(task, split, files, Sampling::default())).transpose()?;
        let is_forced = task.is_supervised() || metric.is_teacher_forced();
        let references = if is_forced { references::to_judge(task, split, files, monitor)? } else { Vec::new() };

        let answerable = exam.as_ref().map_or(examples.len(), |exam| exam.answerable().len());
        if answerable < examples.len() {
            let count = examples.len() - answerable;
            monitor.warning(&format!(
                "{count} {split} rows leave no room for a reply in the model's context, and get none"
            ));
        }
        let is_measurable = match metric {
            _ if metric.is_teacher_forced() => references.iter().any(|samples| !samples.is_empty()),
            _ => {
                answerable > 0
                    && (metric == task.graded_by() || examples.iter().any(|example| !example.target.is_empty()))
            }
        };
        if !is_measurable {
            let problem = format!("no {split} row has a reference answer that fits, so there is no {}", metric.name());
            return Err(task.config.fault(
                &format!("task.{split}"),
                problem,
                "add such rows, or raise `train.max_length`",
            ));
        }
        Ok(Self { task, examples, exam, references, choices: task.trained_choices(files)? })
    }

    /// The tokens of the longest reference.
    pub fn longest_reference(&self) -> Option<usize> {
        self.references.iter().flatten().map(Sample::len).max()
    }

    /// At `most` so many rows are answered, spread evenly over the split.
    pub fn assess<B: Kernels>(
        &self,
        model: &Pretrained<B>,
        overlay: &Overlay<B>,
        most: usize,
        monitor: &dyn Monitor,
    ) -> Result<Assessment> {
        let mut assessment = Assessment::new(self.task, self.examples, self.task.metric());
        if let Some(exam) = &self.exam {
            let all = exam.answerable();
            let count = most.min(all.len());
            let draws = Vec::from_iter((0..count).map(|index| Draw::greedy(all[index * all.len() / count])));
            let replies = exam.reply(model, overlay, &draws, monitor)?;
            let answers = draws.iter().zip(&replies).map(|(draw, reply)| (&self.examples[draw.row], &reply.text[..]));
            for ((draw, reply), graded) in draws.iter().zip(&replies).zip(self.task.evaluate(answers, monitor)?) {
                assessment.add_reply(draw.row, &graded, Some(reply.finish_reason));
            }
        }
        let samples = Vec::from_iter(self.references.iter().flatten());
        let mut scores = teacher_forced(&model.decoder, overlay, &samples, self.choices.as_ref(), monitor)?.into_iter();
        for (row, samples) in self.references.iter().enumerate() {
            let scores = Vec::from_iter(scores.by_ref().take(samples.len()).flatten());
            if !scores.iter().all(|scores| scores.log_prob.is_finite()) {
                let remedy = "check the model's weights and config; while training, lower `train.learning_rate`";
                return Err(Error::failure(&self.examples[row].row.place, "the model's logits are not finite", remedy));
            }
            assessment.add_forced(row, &scores);
        }
        Ok(assessment)
    }
}
