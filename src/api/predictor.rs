//! A finished run, loaded to answer new inputs as it answered its test rows.

use std::fmt;
use std::path::Path;

use super::encoder::{EncodedPrompt, PromptEncoder};
use super::generation::IndexedInput;
use super::model::{Model, model_source};
use super::options::GenerateOptions;
use super::prediction::Prediction;
use super::prompt::{PromptInput, PromptStyle};
use crate::adapter::{Adapter, PromptFormat};
use crate::backend::on_thread_pool;
use crate::config::{Config, Precision, RUN_CONFIG, TaskSettings};
use crate::data::Tokenizer;
use crate::generate::{DecodeConfig, HeadInput, SCORE_BATCH_TOKENS, head_logits, score_labels};
use crate::task::{LabelPrediction, SeenRows};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// The options of [`Predictor::load`].
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct PredictorOptions {
    /// The model, as [`Model::load`] takes it. `None` is the one that the adapter records.
    pub model: Option<String>,
    /// The number format of the weights. `None` is the one that the adapter was trained on.
    pub precision: Option<Precision>,
}

/// A model with one trained adapter. It gives labels with their probabilities, JSON values, or replies.
///
/// ```no_run
/// use temper::{Prediction, Predictor, PredictorOptions};
///
/// let predictor = Predictor::load("runs/tickets", &PredictorOptions::default(), &())?;
/// for prediction in predictor.predict(&["Where is my parcel?"], &())? {
///     if let Prediction::Choice { label, probability, .. } = prediction {
///         println!("{label} ({probability:.2})");
///     }
/// }
/// # Ok::<(), temper::Error>(())
/// ```
#[doc(alias = "pipeline")]
pub struct Predictor {
    model: Model,
    pub(super) adapter: Adapter,
    /// The model's tokenizer, with the adapter's chat template.
    pub(super) tokenizer: Tokenizer,
    options: GenerateOptions,
    decode_config: DecodeConfig,
    /// The `[task]` of the adapter's run, if the adapter lies in one.
    pub(super) task: Option<TaskSettings>,
}

impl fmt::Debug for Predictor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Predictor").field("model", &self.model).finish_non_exhaustive()
    }
}

impl Predictor {
    /// Loads a run folder or an adapter folder, with its model. None of the run's data files is needed.
    pub fn load(run: impl AsRef<Path>, options: &PredictorOptions, monitor: &dyn Monitor) -> Result<Self> {
        Self::load_from(run.as_ref(), options, monitor)
    }

    fn load_from(run: &Path, options: &PredictorOptions, monitor: &dyn Monitor) -> Result<Self> {
        let adapter = Adapter::load(run)?;
        let source = model_source(options.model.as_deref(), Some(&adapter))?;
        let trained_precision = serde_json::from_value(adapter.manifest.precision.as_deref().unwrap_or("auto").into())
            .map_err(|cause| adapter.error(format!("its `precision` is unknown: {cause}"), "upgrade Temper"))?;
        let model = Model::load(&source, options.precision.unwrap_or(trained_precision), monitor)?;
        adapter.check_base_model(&model.pretrained.identity)?;

        let format = &adapter.manifest.prompt_format;
        if format.label_mode().is_some() && !format.head && adapter.manifest.calibration.is_none() {
            monitor.warning(
                "the adapter has no calibration from validation rows, so its probabilities are the model's own",
            );
        }
        let config_path = SeenRows::run_dir_of(adapter.folder()).map(|run_dir| run_dir.join(RUN_CONFIG));
        let task = config_path.filter(|path| path.exists()).map(|path| Config::load(path, &[])).transpose()?;

        let tokenizer = model.pretrained.tokenizer.for_adapter(Some(&adapter));
        let options = GenerateOptions::as_trained(&adapter);
        let style = PromptStyle::from_training(format, adapter.decoding());
        let decode_config = PromptEncoder::new(&model, Some(&adapter), &tokenizer, &options).decode_config(style)?;
        Ok(Self { model, adapter, tokenizer, options, decode_config, task: task.map(|config| config.settings.task) })
    }

    /// Returns the answer to each input, in order. The adapter's prompt goes around each.
    pub fn predict(&self, inputs: &[&str], monitor: &dyn Monitor) -> Result<Vec<Prediction>> {
        let location_of = |index: usize| format!("input {}", index + 1);
        let mut prepared = Vec::with_capacity(inputs.len());
        for (index, &text) in inputs.iter().enumerate() {
            if text.trim().is_empty() {
                return Err(Error::input(location_of(index), "it is empty", "give it some text"));
            }
            prepared.push(self.prepare(index, &PromptInput::Raw(text.to_owned()), location_of(index))?);
        }
        self.answer(prepared, monitor)
    }

    pub(super) fn format(&self) -> &PromptFormat {
        &self.adapter.manifest.prompt_format
    }

    /// Puts the input at `index` within the adapter's prompt, and checks that the model can read it.
    pub(super) fn prepare(&self, index: usize, input: &PromptInput, location: String) -> Result<PreparedInput> {
        let input = input.formatted(self.format(), PromptStyle::from_training(self.format(), self.adapter.decoding()));
        let encoder = PromptEncoder::new(&self.model, Some(&self.adapter), &self.tokenizer, &self.options);
        let encoded = encoder.encode(&input, &self.decode_config, &location)?;
        Ok(PreparedInput { input: IndexedInput { index, input }, encoded, location })
    }

    pub(super) fn answer(&self, inputs: Vec<PreparedInput>, monitor: &dyn Monitor) -> Result<Vec<Prediction>> {
        let format = self.format();
        if inputs.is_empty() {
            return Ok(Vec::new());
        }
        let Some(mode) = format.label_mode() else {
            let to_prediction = |text: String| match format.schema {
                Some(_) => Prediction::Json { value: serde_json::from_str(&text).unwrap_or_default() },
                None => Prediction::Text { text },
            };
            return Ok(self.generate(inputs, monitor)?.into_iter().map(to_prediction).collect());
        };

        let pretrained = &self.model.pretrained;
        let activate = || {
            self.model.check_memory(self.model.memory_for(&[&self.adapter]).with_scoring(SCORE_BATCH_TOKENS))?;
            pretrained.activate(Some(&self.adapter), monitor)
        };
        let head = self.adapter.classification_head.as_deref().filter(|_| format.head);
        let predictions: Vec<LabelPrediction> = if let Some(head) = head {
            let inputs: Vec<&HeadInput> = inputs.iter().filter_map(|input| input.encoded.head_input.as_ref()).collect();
            let logits = on_thread_pool(|| head_logits(&pretrained.decoder, &activate()?, head, &inputs, monitor))?;
            logits.into_iter().map(|logits| LabelPrediction::from_logits(logits, mode)).collect()
        } else if let Some(choices) = &self.decode_config.choices {
            let prompts: Vec<Vec<u32>> = inputs.into_iter().map(|input| input.encoded.tokens).collect();
            let scores =
                on_thread_pool(|| score_labels(&pretrained.decoder, &activate()?, &prompts, choices, monitor))?;
            scores.into_iter().map(LabelPrediction::from_scores).collect()
        } else {
            let replies = self.generate(inputs, monitor)?;
            replies.iter().map(|reply| LabelPrediction::from_list(reply, format.all_labels())).collect()
        };
        let labels = head.map_or(format.all_labels(), |head| &head.config.labels);
        let calibration = self.adapter.manifest.calibration;
        Ok(predictions.into_iter().map(|found| Prediction::from_labels(found, labels, mode, calibration)).collect())
    }

    fn generate(&self, inputs: Vec<PreparedInput>, monitor: &dyn Monitor) -> Result<Vec<String>> {
        let (inputs, locations): (Vec<IndexedInput>, Vec<String>) =
            inputs.into_iter().map(|prepared| (prepared.input, prepared.location)).unzip();
        let location_of = |index: usize| locations[inputs.partition_point(|input| input.index < index)].clone();
        let replies = self.model.generate_batch(&inputs, &location_of, Some(&self.adapter), &self.options, monitor)?;
        Ok(replies.into_values().map(|reply| reply.text).collect())
    }
}

/// An input that the model can read.
pub(super) struct PreparedInput {
    input: IndexedInput,
    pub encoded: EncodedPrompt,
    location: String,
}
