//! A method together with what it learns from.

use super::ilql::{self, Trajectory};
use super::order::Order;
use super::{Lesson, Step, population, reinforce, supervised};
use crate::backend::Kernels;
use crate::config::{Fitness, TrainSettings};
use crate::data::Sample;
use crate::data::packing::Pack;
use crate::error::Result;
use crate::generate::{Choices, Sampling};
use crate::monitor::Monitor;
use crate::pretrained::ModelFiles;
use crate::search::{Position, Searcher};
use crate::task::{Exam, Split, Task, references};

pub enum Course<'a> {
    Reinforce(Exam<'a>),
    Search(Exam<'a>, Searcher),
    Supervised(Vec<Pack>, Option<Choices>),
    Ilql(Vec<Trajectory>),
}

impl<'a> Course<'a> {
    pub fn new(task: &'a Task<'a>, files: &ModelFiles, monitor: &dyn Monitor) -> Result<Self> {
        if task.is_rated() {
            return ilql::trajectories(task, files, monitor).map(Self::Ilql);
        }
        if task.is_supervised() {
            let packs = supervised::packs(task, files, references::to_learn(task, files, monitor)?, monitor)?;
            return Ok(Self::Supervised(packs, task.trained_choices(files)?));
        }
        let (method, search) = (&task.config.settings.method, population::search(task.config));
        let temperature = if search.is_some() { 0.0 } else { method.temperature() as f32 };
        let mut exam = Exam::new(task, Split::Train, files, Sampling { temperature, ..Sampling::default() })?;
        exam.rules.with_log_probs = method.tie_break;
        if method.fitness == Fitness::Likelihood {
            exam.add_references(files)?;
        }
        Ok(match search {
            Some(search) => Self::Search(exam, search),
            None => Self::Reinforce(exam),
        })
    }

    pub fn order(&self, train: &TrainSettings) -> Order {
        let (rows, keeps_rest) = match self {
            Self::Reinforce(exam) | Self::Search(exam, _) => (exam.examples.len(), false),
            Self::Supervised(packs, _) => (packs.len(), true),
            Self::Ilql(trajectories) => (trajectories.len(), true),
        };
        Order { rows, size: train.batch_size.min(rows), keeps_rest }
    }

    /// All tokens of each training row that are known before the model answers.
    pub fn texts(&self) -> Vec<&[u32]> {
        match self {
            Self::Reinforce(exam) | Self::Search(exam, _) => exam.prompts.iter().map(Vec::as_slice).collect(),
            Self::Supervised(packs, _) => packs.iter().flatten().map(|sample| &sample.tokens[..]).collect(),
            Self::Ilql(trajectories) => trajectories.iter().map(|trajectory| &trajectory.sample.tokens[..]).collect(),
        }
    }

    /// The most tokens that see each other, and the most in one row.
    pub fn longest(&self) -> [usize; 2] {
        match self {
            Self::Reinforce(exam) | Self::Search(exam, _) => [exam.longest(); 2],
            Self::Ilql(all) => [all.iter().map(|trajectory| trajectory.sample.len()).max().unwrap_or(0); 2],
            Self::Supervised(packs, _) => {
                let sample = packs.iter().flatten().map(Sample::len).max();
                [sample, packs.iter().map(|pack| pack.iter().map(Sample::len).sum()).max()]
                    .map(Option::unwrap_or_default)
            }
        }
    }

    /// No gradient moves the last `fixed` of the parameters.
    pub fn start(&self, parameters: Vec<f32>, fixed: usize) -> Position {
        match self {
            Self::Search(_, search) => search.start(parameters),
            _ => {
                let moved = parameters.len() - fixed;
                Position { mean: vec![0.0; moved], spread: vec![0.0; moved], parameters }
            }
        }
    }

    pub(super) fn step<B: Kernels>(
        &self,
        lesson: &Lesson<B>,
        position: &mut Position,
        monitor: &dyn Monitor,
    ) -> Result<Step> {
        match self {
            Self::Reinforce(exam) => reinforce::step(lesson, exam, position, monitor),
            Self::Search(exam, search) => population::step(lesson, exam, search, position, monitor),
            Self::Supervised(packs, choices) => supervised::step(lesson, packs, choices.as_ref(), position, monitor),
            Self::Ilql(trajectories) => ilql::step(lesson, trajectories, position, monitor),
        }
    }
}
