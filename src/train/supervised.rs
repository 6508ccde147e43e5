//! Supervised tuning: the cross-entropy of the reference answers, as a mean over all trained tokens of a step.

use serde_json::json;

use super::descent::{descend, rate};
use super::objective::{Episode, Objective};
use super::{Lesson, Step, format_loss};
use crate::backend::Kernels;
use crate::config::{MethodSettings, Packing, Settings};
use crate::data::Sample;
use crate::data::packing::{Pack, Packer};
use crate::error::Result;
use crate::generate::Choices;
use crate::monitor::Monitor;
use crate::pretrained::ModelFiles;
use crate::search::Position;
use crate::task::{Task, references};

/// The rows that `train.batch_size` counts, from each example's samples.
pub fn packs(task: &Task, files: &ModelFiles, samples: Vec<Vec<Sample>>, monitor: &dyn Monitor) -> Result<Vec<Pack>> {
    let (Settings { method, seed, .. }, samples) =
        (&task.config.settings, Vec::from_iter(samples.into_iter().flatten()));
    let packer = Packer {
        capacity: references::limit(task, files),
        concat_ratio: method.random_concat_ratio,
        start_token: files.tokenizer.start_token,
        seed: *seed,
    };
    let content = |samples: &mut dyn Iterator<Item = &Sample>| samples.map(Sample::len).sum::<usize>();
    match method.packing {
        Packing::None => Ok(samples.into_iter().map(|sample| vec![sample]).collect()),
        Packing::Whole => Ok(packer.whole(samples)),
        Packing::CutAndFill => {
            let (before, packs) = (content(&mut samples.iter()), packer.cut_and_fill(samples));
            if packs.is_empty() {
                return Err(task.config.fault("method.packing", "it leaves no token to train", "use \"whole\""));
            }
            let lost = before - content(&mut packs.iter().flatten());
            monitor.warning(&format!(
                "`cut_and_fill` drops {lost} of {before} tokens and lets samples see each other; \"whole\" does neither"
            ));
            Ok(packs)
        }
    }
}

/// Such as "3 rows with 40 tokens, of which 12 are trained".
pub fn describe(packs: &[Pack]) -> String {
    let tokens: usize = packs.iter().flatten().map(Sample::len).sum();
    let trained: usize = packs.iter().flatten().map(|sample| sample.targets().count()).sum();
    format!("{} rows with {tokens} tokens, of which {trained} are trained", packs.len())
}

pub(super) fn step<B: Kernels>(
    lesson: &Lesson<B>,
    packs: &[Pack],
    choices: Option<&Choices>,
    position: &mut Position,
    monitor: &dyn Monitor,
) -> Result<Step> {
    let Lesson { model, space, rows, settings, step, recompute } = *lesson;
    let samples = rows.iter().flat_map(|&row| &packs[row]);
    let format_weight = format_loss::weight(settings, step);
    let episode = |sample: &Sample| {
        let episode = Episode::of_sample(sample, 1.0, choices);
        if format_weight > 0.0 { episode.with_format_loss(sample, format_weight) } else { episode }
    };
    let episodes = Vec::from_iter(samples.map(episode));
    let count = episodes.iter().map(Episode::decisions).sum();

    let overlay = space.trainable(&position.parameters, lesson.dropout());
    let method = &MethodSettings { balance: settings.method.balance, ..MethodSettings::default() };
    let objective = Objective { decoder: &model.decoder, overlay: &overlay, method, count, choices, recompute };
    let totals = objective.differentiate(&episodes, settings.train.micro_batch_tokens, monitor)?;
    let norm = descend(lesson, overlay, position)?;

    let statistics = json!({
        "loss": totals.loss,
        "token_accuracy": totals.likeliest as f64 / count as f64,
        "loss_format": (format_weight > 0.0).then(|| totals.format / episodes.len() as f64),
        "loss_balance": (method.balance > 0.0).then_some(totals.balance),
        "tokens": count,
        "learning_rate": rate(&settings.train, step),
        "grad_norm": norm,
    });
    Ok(Step { statistics, status: format!("loss {:.3}", totals.loss), diagnosis: None })
}
