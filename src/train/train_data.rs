//! The training rows, tokenised in the form that the method learns from.

use super::probe::LabelledTexts;
use super::sampler::{EpochSampler, LastBatch};
use crate::adapter::TrainableAdapter;
use crate::backend::{SamplingParams, TransformerOps};
use crate::config::{Config, Fitness, MethodConfig, Packing, Settings, TaskKind, TrainSettings};
use crate::data::Sample;
use crate::data::packing::{Pack, Packer};
use crate::generate::ChoiceTrie;
use crate::pretrained::{ModelFiles, Pretrained};
use crate::task::{PromptSet, Split, Task, targets};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

pub enum TrainData<'a> {
    /// Prompts for the model to answer, for REINFORCE, distillation and the searches.
    Prompts(Box<PromptSet<'a>>),
    /// Reference replies for supervised tuning, with the labels that their targets are constrained to.
    References { packs: Vec<Pack>, labels: Option<ChoiceTrie> },
    /// Rated replies for ILQL.
    Rated(Vec<RatedSample>),
    /// A prompt with its chosen reply and then with its rejected one, for DPO.
    Pairs(Vec<[Sample; 2]>),
    /// Texts with their labels, for a classification head.
    Labelled(LabelledTexts),
}

pub struct RatedSample {
    pub sample: Sample,
    pub total_return: f64,
}

/// What one step works with, whichever way it optimises.
pub struct StepInputs<'a, B: TransformerOps> {
    /// Gives errors their place.
    pub config: &'a Config,
    /// The config's settings, with every default resolved.
    pub settings: &'a Settings,
    pub pretrained: &'a Pretrained<B>,
    pub adapter: &'a TrainableAdapter<B>,
    pub data: &'a TrainData<'a>,
    /// The step's rows of `data`.
    pub rows: &'a [usize],
    /// Counted from 1.
    pub step: usize,
    pub monitor: &'a dyn Monitor,
}

impl<'a> TrainData<'a> {
    pub fn new(task: &'a Task<'a>, files: &ModelFiles, monitor: &dyn Monitor) -> Result<Self> {
        let prompts = |temperature: f64| {
            let sampling = SamplingParams { temperature: temperature as f32, ..SamplingParams::default() };
            PromptSet::new(task, Split::Train, files, sampling).map(Box::new)
        };
        let search = match task.config.settings.method_config() {
            MethodConfig::Ilql(_) => return Ok(Self::Rated(rated_samples(task, files, monitor)?)),
            MethodConfig::Supervised(_) if task.uses_head() => {
                return Ok(Self::Labelled(LabelledTexts::new(task, files, monitor)?));
            }
            MethodConfig::Supervised(_) => {
                let packs = pack(task, files, targets::training_samples(task, files, monitor)?, monitor)?;
                return Ok(Self::References { packs, labels: task.trained_choices(files)? });
            }
            MethodConfig::Reinforce(config) => return Ok(Self::Prompts(prompts(config.temperature)?)),
            MethodConfig::Distill(config) => return Ok(Self::Prompts(prompts(config.temperature)?)),
            MethodConfig::Dpo(_) => {
                let by_example = targets::training_samples(task, files, monitor)?;
                return Ok(Self::Pairs(by_example.into_iter().filter_map(|pair| pair.try_into().ok()).collect()));
            }
            MethodConfig::RandomShooting(config) => config.search,
            MethodConfig::Cem(config) => config.search,
            MethodConfig::Es(config) => config.search,
        };
        let mut prompt_set = prompts(0.0)?;
        prompt_set.decode_config.with_log_probs = search.tie_break;
        if search.fitness == Fitness::Likelihood {
            prompt_set.tokenize_targets(files)?;
        }
        Ok(Self::Prompts(prompt_set))
    }

    /// Returns the labels that replies or targets are constrained to.
    pub fn labels(&self) -> Option<&ChoiceTrie> {
        match self {
            Self::Prompts(prompt_set) => prompt_set.decode_config.choices.as_ref(),
            Self::References { labels, .. } => labels.as_ref(),
            Self::Rated(_) | Self::Pairs(_) | Self::Labelled(_) => None,
        }
    }

    pub fn sampler(&self, train: &TrainSettings) -> EpochSampler {
        match self {
            Self::Prompts(prompt_set) => {
                EpochSampler::new(prompt_set.examples.len(), train.batch_size, LastBatch::Drop)
            }
            Self::References { packs, .. } => EpochSampler::new(packs.len(), train.batch_size, LastBatch::Keep),
            Self::Labelled(texts) => EpochSampler::new(texts.inputs.len(), train.batch_size, LastBatch::Keep),
            Self::Pairs(pairs) => EpochSampler::new(pairs.len(), train.batch_size, LastBatch::Keep),
            Self::Rated(rated) => EpochSampler::new(rated.len(), train.batch_size, LastBatch::Keep),
        }
    }

    /// Returns the tokens of each training sequence that are known before the model answers.
    pub fn known_tokens(&self) -> Vec<&[u32]> {
        match self {
            Self::Prompts(prompt_set) => prompt_set.prompts.iter().map(Vec::as_slice).collect(),
            Self::References { packs, .. } => packs.iter().flatten().map(|sample| &sample.tokens[..]).collect(),
            Self::Pairs(pairs) => pairs.iter().flatten().map(|sample| &sample.tokens[..]).collect(),
            Self::Rated(rated) => rated.iter().map(|rated| &rated.sample.tokens[..]).collect(),
            Self::Labelled(texts) => texts.inputs.iter().map(|input| &input.tokens[..]).collect(),
        }
    }

    /// Returns the most tokens that must be in one forward pass: those that attend to each other, or those of a pair.
    pub fn max_sequence_length(&self) -> usize {
        match self {
            Self::Prompts(prompt_set) => prompt_set.max_sequence_length(),
            Self::Pairs(pairs) => pairs.iter().map(count_tokens).max().unwrap_or(0),
            Self::References { .. } | Self::Rated(_) | Self::Labelled(_) => {
                self.known_tokens().iter().map(|tokens| tokens.len()).max().unwrap_or(0)
            }
        }
    }

    /// Returns the most tokens in one row, which may pack several sequences.
    pub fn max_row_length(&self) -> usize {
        match self {
            Self::References { packs, .. } => packs.iter().map(count_tokens).max().unwrap_or(0),
            Self::Prompts(_) | Self::Rated(_) | Self::Pairs(_) | Self::Labelled(_) => self.max_sequence_length(),
        }
    }
}

fn count_tokens<'a>(samples: impl IntoIterator<Item = &'a Sample>) -> usize {
    samples.into_iter().map(Sample::len).sum()
}

/// Packs each example's samples into the rows that `train.batch_size` counts.
pub fn pack(task: &Task, files: &ModelFiles, samples: Vec<Vec<Sample>>, monitor: &dyn Monitor) -> Result<Vec<Pack>> {
    let method = &task.config.settings.method;
    let samples: Vec<Sample> = samples.into_iter().flatten().collect();
    let packer = Packer {
        capacity: targets::max_sample_length(task, files),
        concat_ratio: method.random_concat_ratio,
        bos_token_id: files.tokenizer.bos_token_id,
        seed: task.config.settings.seed,
    };
    match method.packing {
        Packing::None => Ok(samples.into_iter().map(|sample| vec![sample]).collect()),
        Packing::Whole => Ok(packer.pack_whole(samples)),
        Packing::CutAndFill => {
            let num_tokens = count_tokens(&samples);
            let packs = packer.cut_and_fill(samples);
            if packs.is_empty() {
                return Err(task.config.error("method.packing", "it leaves no token to train", "use \"whole\""));
            }
            let num_dropped = num_tokens - count_tokens(packs.iter().flatten());
            monitor.warning(&format!(
                "`cut_and_fill` drops {num_dropped} of {num_tokens} tokens and lets samples see each other; \"whole\" does neither"
            ));
            Ok(packs)
        }
    }
}

/// Describes packed rows, as in "3 rows with 40 tokens, of which 12 are trained".
pub fn describe_packs(packs: &[Pack]) -> String {
    let num_tokens = count_tokens(packs.iter().flatten());
    let num_trained: usize = packs.iter().flatten().map(|sample| sample.target_positions().count()).sum();
    format!("{} rows with {num_tokens} tokens, of which {num_trained} are trained", packs.len())
}

/// Tokenises the rated training rows that fit.
fn rated_samples(task: &Task, files: &ModelFiles, monitor: &dyn Monitor) -> Result<Vec<RatedSample>> {
    let samples = targets::training_samples(task, files, monitor)?;
    if task.rating_stats().std == 0.0 {
        monitor.warning(
            "all training rows have the same rating, so the heads can learn nothing of what is better; see `task.reward`",
        );
    }
    if task.settings.kind == TaskKind::Text && files.tokenizer.has_template() {
        monitor.note(
            "The rows are learned as they are; `task.kind = \"chat\"` would put prompts through the model's chat template",
        );
    }
    let scaling = task.return_scaling();
    let mut rated = Vec::new();
    for (mut samples, example) in samples.into_iter().zip(task.examples(Split::Train)) {
        if let (Some(sample), Some(rating)) = (samples.pop(), example.rating) {
            rated.push(RatedSample { sample, total_return: scaling.to_return(rating) });
        }
    }
    Ok(rated)
}
