//! The probe: a classification head that is fitted to the hidden states of a model which does not change meanwhile.

use rayon::prelude::*;

use crate::adapter::classification_head::{
    ClassificationHead, ClassificationHeadConfig, FeatureScaler, NGRAM_SQUARED_NORM, fit_token_weights,
};
use crate::adapter::{ActiveAdapters, PromptFormat};
use crate::backend::TransformerOps;
use crate::data::Tokenizer;
use crate::generate::{HeadInput, pooled_states, warn_of_cut_inputs};
use crate::linear::{CrossValidated, Features, LabelledFeatures, LinearModel, NgramVocabulary, fit_cross_validated};
use crate::pretrained::{ModelFiles, Pretrained};
use crate::task::{HeldOutRow, LabelledRow, Split, Task, targets};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// The step at which a run with a head fits the probe. The steps after it fine-tune.
pub const PROBE_STEP: usize = 1;

/// The most pooled values that a probe holds, which take 2 GB. Beyond that it is fitted to a sample of the rows.
const MAX_POOLED_VALUES: usize = 1 << 29;

/// The training rows as a classification head reads them.
pub struct LabelledTexts {
    pub head: ClassificationHeadConfig,
    pub inputs: Vec<HeadInput>,
    /// The indices of each row's labels.
    pub labels: Vec<Vec<usize>>,
}

pub struct FittedProbe<'a> {
    pub head: ClassificationHead,
    /// The rows that it learned from, each scored without itself.
    pub held_out: Vec<HeldOutRow<'a>>,
}

impl LabelledTexts {
    pub fn new(task: &Task, files: &ModelFiles, monitor: &dyn Monitor) -> Result<Self> {
        task.require_examples(Split::Train)?;
        let mut head = head_config(task, files)?;
        let format = task.prompt_format();
        let rows = task.labelled_rows(Split::Train);
        let inputs = encode(&rows, &format, &head, &files.tokenizer)?;
        warn_of_cut_inputs(inputs.iter().filter(|input| input.is_cut).count(), &head, monitor);

        let probe_rows = task.labelled_sample(&[Split::Train], max_probe_rows(&head));
        if probe_rows.len() < rows.len() {
            monitor.note(&format!(
                "The probe learns from a sample of {} rows, and the steps after it from all",
                probe_rows.len()
            ));
        }
        head.num_ngrams = fit_vocabulary(&probe_rows, &format, &head).hashes.len();
        Ok(Self { head, inputs, labels: rows.into_iter().map(|row| row.labels).collect() })
    }

    /// Returns the number of f32 values that fitting the probe holds on the host.
    pub fn num_probe_values(&self) -> f64 {
        /// The n-grams of a token take about as much as this many values.
        const VALUES_PER_TOKEN: f64 = 40.0;
        let mean_tokens =
            self.inputs.iter().map(|input| input.tokens.len() as f64).sum::<f64>() / self.inputs.len() as f64;
        let shape = self.head.shape();
        let per_row = (shape.num_dense + 3 * shape.num_labels) as f64 + VALUES_PER_TOKEN * mean_tokens;
        self.inputs.len().min(max_probe_rows(&self.head)) as f64 * per_row
    }
}

/// Returns the config of a new head for a task with labels, without its number of n-grams.
pub fn head_config(task: &Task, files: &ModelFiles) -> Result<ClassificationHeadConfig> {
    let refuse = |problem: &str| task.config.error("adapter.head", problem, "remove the key");
    if files.config.num_layers() < 2 {
        return Err(refuse("a classification head needs a model of at least two layers"));
    }
    let start_token_id = files.tokenizer.bos_or_eos_id.or(files.config.eos_token_ids.first().copied());
    Ok(ClassificationHeadConfig {
        labels: task.labels().to_vec(),
        problem_type: task.label_mode().ok_or_else(|| refuse("the task has no labels"))?,
        hidden_size: files.config.hidden_size,
        vocab_size: files.config.vocab_size,
        layers: ClassificationHeadConfig::default_layers(files.config.num_layers()),
        start_token_id: start_token_id.ok_or_else(|| refuse("the model has neither a start token nor an end token"))?,
        max_tokens: targets::max_sample_length(task, files),
        num_ngrams: 0,
    })
}

fn max_probe_rows(head: &ClassificationHeadConfig) -> usize {
    MAX_POOLED_VALUES / (head.shape().num_dense + head.labels.len())
}

fn encode(
    rows: &[LabelledRow],
    format: &PromptFormat,
    head: &ClassificationHeadConfig,
    tokenizer: &Tokenizer,
) -> Result<Vec<HeadInput>> {
    tokenizer.expect_texts(rows.len());
    let encode_row = |LabelledRow { example, .. }: &LabelledRow| {
        HeadInput::new(format.user_message(&example.input), head, tokenizer, &example.row.location)
    };
    rows.par_iter().map(encode_row).collect::<Vec<_>>().into_iter().collect()
}

/// Returns the name of each label that is in words as a text of that label. A rare label gains the most from it.
fn label_texts(format: &PromptFormat, head: &ClassificationHeadConfig) -> Vec<(usize, String)> {
    let in_words = head.labels.iter().enumerate().filter(|(_, label)| label.contains(char::is_alphabetic));
    in_words.map(|(index, label)| (index, format.user_message(&label.replace('_', " ")))).collect()
}

fn fit_vocabulary(rows: &[LabelledRow], format: &PromptFormat, head: &ClassificationHeadConfig) -> NgramVocabulary {
    let mut texts: Vec<String> = rows.iter().map(|row| format.user_message(&row.example.input)).collect();
    texts.extend(label_texts(format, head).into_iter().map(|(_, text)| text));
    NgramVocabulary::fit(&texts.iter().map(String::as_str).collect::<Vec<_>>(), head.labels.len())
}

/// Fits a head with the layers and labels of `config` to the rows of `splits`.
pub fn fit_probe<'a, B: TransformerOps>(
    task: &'a Task,
    splits: &[Split],
    config: &ClassificationHeadConfig,
    model: &Pretrained<B>,
    adapters: &ActiveAdapters<B>,
    monitor: &dyn Monitor,
) -> Result<FittedProbe<'a>> {
    let format = task.prompt_format();
    let rows = task.labelled_sample(splits, max_probe_rows(config));
    let vocabulary = fit_vocabulary(&rows, &format, config);
    let config = ClassificationHeadConfig { num_ngrams: vocabulary.hashes.len(), ..config.clone() };

    let mut inputs = encode(&rows, &format, &config, &model.tokenizer)?;
    let mut labels: Vec<Vec<usize>> = rows.iter().map(|row| row.labels.clone()).collect();
    for (label, text) in label_texts(&format, &config) {
        inputs.push(HeadInput::new(text, &config, &model.tokenizer, &task.config.location("task.labels"))?);
        labels.push(vec![label]);
    }
    let texts: Vec<&[u32]> = inputs.iter().map(|input| &input.tokens[1..]).collect();
    let token_weights = fit_token_weights(&texts, config.vocab_size);
    let pooled = pooled_states(&model.decoder, adapters, &config, &token_weights, &Vec::from_iter(&inputs), monitor)?;
    let scaler = FeatureScaler::fit(&pooled[..rows.len()]);
    let to_features = |((pooled, input), labels): ((Vec<f32>, HeadInput), Vec<usize>)| {
        let sparse = vocabulary.features(&input.text, NGRAM_SQUARED_NORM);
        LabelledFeatures { features: Features { dense: scaler.transform(&pooled, &config), sparse }, labels }
    };
    let features: Vec<LabelledFeatures> = pooled.into_par_iter().zip(inputs).zip(labels).map(to_features).collect();
    let (of_rows, of_label_texts) = features.split_at(rows.len());
    let CrossValidated { mut model, out_of_fold_logits } =
        fit_cross_validated(of_rows, of_label_texts, config.shape(), config.problem_type, monitor)?;

    let ngram_bias = centre_ngrams(&mut model, of_rows);
    let held_out = rows.into_iter().zip(out_of_fold_logits).map(|(row, logits)| HeldOutRow { row, logits }).collect();
    Ok(FittedProbe {
        head: ClassificationHead { config, token_weights, scaler, vocabulary, model, ngram_bias },
        held_out,
    })
}

/// Moves the mean of what the n-grams add to each logit into the model's bias, and returns its negative.
fn centre_ngrams(model: &mut LinearModel, rows: &[LabelledFeatures]) -> Vec<f32> {
    let mut ngram_bias = vec![0.0; model.bias.len()];
    for row in rows {
        for (bias, logit) in ngram_bias.iter_mut().zip(model.sparse_logits(&row.features.sparse)) {
            *bias -= logit / rows.len() as f32;
        }
    }
    for (bias, ngram_bias) in model.bias.iter_mut().zip(&ngram_bias) {
        *bias -= ngram_bias;
    }
    ngram_bias
}
