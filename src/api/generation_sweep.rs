//! Generation as `temper generate` asks for it: each setting is either given or left to the adapter's training, and
//! each input may be answered at several values of ILQL's beta.

use serde::Serialize;
use serde_json::{Map, Value};

use super::adapter_set::AdapterSet;
use super::generation::IndexedInput;
use super::model::Model;
use super::options::GenerateOptions;
use super::overrides::FormatOverrides;
use super::prompt::{PromptInput, PromptStyle};
use crate::adapter::value_heads::IlqlDecoding;
use crate::adapter::{Adapter, PromptFormat};
use crate::generate::Reply;
use crate::task::DecodingOverrides;
use crate::task::dispatch::RoutedInputs;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// Which adapters answer the inputs.
#[derive(Clone, Copy)]
pub(crate) enum AdapterChoice<'a> {
    /// This adapter, or the base model, answers every input.
    Fixed(Option<&'a Adapter>),
    /// Dispatch picks an adapter for each input.
    Dispatched(&'a AdapterSet),
}

/// How much of an adapter's training goes into the prompt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Prompting {
    /// The adapter gets the system turn, prompt, labels, limits and temperature that it was trained with.
    AsTrained,
    /// The adapter gets none of those, but a text still goes through the chat template.
    TemplateOnly,
    /// A text is continued as it is.
    Raw,
}

/// The settings of one call of `temper generate`.
pub(crate) struct GenerationSweep {
    pub prompting: Prompting,
    pub format_overrides: FormatOverrides,
    /// Each input gets one reply for each of these. They differ only in beta.
    pub decodings: Vec<DecodingOverrides>,
    pub top_p: Option<f32>,
    pub seed: u64,
    pub schema: Option<Value>,
    pub template_variables: Map<String, Value>,
}

/// A reply, with whatever tells it from the others of its sweep. It is one line of `temper generate --json`.
#[derive(Serialize)]
pub(crate) struct SweepReply<'a> {
    #[serde(flatten)]
    pub reply: Reply,
    /// The name of the adapter that dispatch picked.
    #[serde(rename = "expert", skip_serializing_if = "Option::is_none")]
    pub adapter_name: Option<&'a str>,
    /// The beta of this reply, if there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub beta: Option<f32>,
}

impl GenerationSweep {
    /// Returns an error for a setting that is out of range, with no need of a model.
    pub fn check(&self) -> Result<()> {
        for decoding in &self.decodings {
            self.options(decoding, &PromptFormat::default(), None).check()?;
        }
        Ok(())
    }

    /// Returns the replies in the order of `inputs`, and for each input in the order of the betas. `location_of` names
    /// the input at an index for error messages.
    pub fn run<'a>(
        &self,
        model: &Model,
        adapters: AdapterChoice<'a>,
        inputs: &[PromptInput],
        location_of: &dyn Fn(usize) -> String,
        monitor: &dyn Monitor,
    ) -> Result<Vec<SweepReply<'a>>> {
        let groups = match adapters {
            AdapterChoice::Fixed(adapter) => {
                vec![RoutedInputs { name: "", adapter, indices: (0..inputs.len()).collect() }]
            }
            AdapterChoice::Dispatched(set) => {
                let texts: Vec<&str> = inputs.iter().map(PromptInput::dispatch_text).collect();
                model.route(&texts, set, monitor)?
            }
        };
        let is_dispatched = matches!(adapters, AdapterChoice::Dispatched(_));

        let mut replies_by_input: Vec<Vec<SweepReply>> = inputs.iter().map(|_| Vec::new()).collect();
        for group in groups {
            let trained =
                if self.prompting == Prompting::AsTrained { model.trained_format(group.adapter) } else { None };
            let saved = model.saved_decoding(group.adapter);
            // The saved temperature belongs to the training, and is used only along with its prompt format.
            let saved_sampling = if trained.is_some() { saved } else { None };
            let trained = trained.cloned().unwrap_or_default();
            let prompts = self.format_inputs(inputs, &group.indices, &trained, saved);

            for (position, decoding) in self.decodings.iter().enumerate() {
                let options = self.options(decoding, &trained, saved_sampling);
                if position == 0 && options.temperature == 0.0 && (options.top_k.is_some() || options.top_p.is_some()) {
                    monitor.warning("--top-k and --top-p change nothing while --temperature is 0");
                }
                let adapter_name = is_dispatched.then_some(group.name);
                let beta = if self.decodings.len() > 1 { decoding.beta } else { None };
                for (index, reply) in model.generate_batch(&prompts, location_of, group.adapter, &options, monitor)? {
                    replies_by_input[index].push(SweepReply { reply, adapter_name, beta });
                }
            }
        }
        Ok(replies_by_input.into_iter().flatten().collect())
    }

    /// Puts the inputs at `indices` within the `trained` prompt format, as far as it is not overridden.
    fn format_inputs(
        &self,
        inputs: &[PromptInput],
        indices: &[usize],
        trained: &PromptFormat,
        saved: Option<&IlqlDecoding>,
    ) -> Vec<IndexedInput> {
        let format = self.format_overrides.apply(trained);
        let style = match self.prompting {
            Prompting::Raw => PromptStyle::Raw,
            Prompting::AsTrained | Prompting::TemplateOnly => PromptStyle::from_training(&format, saved),
        };
        indices.iter().map(|&index| IndexedInput { index, input: inputs[index].formatted(&format, style) }).collect()
    }

    /// Returns the given settings, and for the rest those of the `trained` prompt format and of the `saved` decoding.
    fn options(
        &self,
        decoding: &DecodingOverrides,
        trained: &PromptFormat,
        saved: Option<&IlqlDecoding>,
    ) -> GenerateOptions {
        let from_training = GenerateOptions::from_training(trained, saved, &self.format_overrides);
        GenerateOptions {
            temperature: decoding.temperature.unwrap_or(from_training.temperature),
            top_k: decoding.top_k,
            top_p: self.top_p,
            seed: self.seed,
            schema: self.schema.clone(),
            template_variables: self.template_variables.clone(),
            beta: decoding.beta,
            mask: decoding.mask.clone(),
            ..from_training
        }
    }
}
