//! What the server offers: the model, its adapters and dispatch, each under a name.
//!
//! An *adapter index* counts the base model as 0, then the named adapters, and then the classifier if there is one.

use std::sync::Arc;

use axum::http::StatusCode;

use super::error::ApiError;
use super::options::ServeOptions;
use super::request::REQUEST_LOCATION;
use crate::adapter::value_heads::IlqlDecoding;
use crate::adapter::{Adapter, PromptFormat};
use crate::api::adapter_set::name_taken_error;
use crate::api::encoder::PromptEncoder;
use crate::api::overrides::FormatOverrides;
use crate::api::prompt::{PromptInput, PromptStyle};
use crate::api::{AdapterSet, GenerateOptions, Model};
use crate::data::Tokenizer;
use crate::model::common_prefix_len;
use crate::task::dispatch::RoutingPrompt;
use crate::util::error::{Error, Result, did_you_mean, excerpt};

/// The name that always means the model without an adapter.
const BASE: &str = "base";
/// The name that always means dispatch.
pub const AUTO: &str = "auto";
/// The adapter index of the model without an adapter.
pub const BASE_INDEX: usize = 0;

pub struct Catalog {
    /// The model's source, which is also a name of the base model.
    source: String,
    pub model: Model,
    adapter_set: AdapterSet,
    pub options: ServeOptions,
    /// How each adapter is prompted, by adapter index.
    pub prompting: Vec<AdapterPrompting>,
    /// The first pass of `auto`, or the reason why there is no dispatch.
    pub dispatch: Result<DispatchPass>,
}

/// What the server works out once about prompting one adapter.
pub struct AdapterPrompting {
    /// The model's tokenizer, with the adapter's chat template.
    pub tokenizer: Arc<Tokenizer>,
    /// The prompt format of the adapter's training, if that is known and is to be used.
    pub trained: Option<PromptFormat>,
    /// The decoding that was saved with the adapter's value heads, if it has any and that is to be used.
    pub saved: Option<IlqlDecoding>,
    public_chat_prefix: Vec<u32>,
    public_raw_prefix: Vec<u32>,
}

/// The pass in which the classifier, or the base model, names the adapter for an input.
pub struct DispatchPass {
    pub adapter_index: usize,
    pub prompt: RoutingPrompt,
    /// The tokens that stand before any input.
    pub public_prefix: Vec<u32>,
}

/// Returns an error if an adapter has one of the names that mean something else.
pub fn check_names(source: &str, adapters: &AdapterSet) -> Result<()> {
    for target in &adapters.router.targets {
        if [AUTO, BASE, source].contains(&target.name.as_str()) {
            return Err(name_taken_error(&target.name, &target.folder));
        }
    }
    Ok(())
}

impl Catalog {
    pub fn new(source: &str, model: Model, adapter_set: AdapterSet, options: ServeOptions) -> Self {
        let adapters = by_index(&adapter_set).into_iter();
        let prompting = adapters.map(|adapter| AdapterPrompting::new(&model, adapter, &options)).collect();
        let dispatch = DispatchPass::new(&model, &adapter_set);
        Self { source: source.to_owned(), model, adapter_set, options, prompting, dispatch }
    }

    /// Returns the adapters by adapter index.
    pub fn adapters(&self) -> Vec<Option<&Adapter>> {
        by_index(&self.adapter_set)
    }

    /// Returns every name that a request may give as its `model`.
    pub fn names(&self) -> Vec<&str> {
        let mut names = vec![self.source.as_str()];
        names.extend(self.adapter_set.names());
        names.push(BASE);
        if self.dispatch.is_ok() {
            names.push(AUTO);
        }
        names
    }

    /// Returns the name of the base model or of a named adapter.
    pub fn name_at(&self, adapter_index: usize) -> &str {
        if adapter_index == BASE_INDEX { &self.source } else { self.adapter_set.names()[adapter_index - 1] }
    }

    /// Returns what the metrics call an adapter. The classifier of dispatch is called `auto`.
    pub fn adapter_label(&self, adapter_index: usize) -> &str {
        if adapter_index == BASE_INDEX {
            BASE
        } else {
            self.adapter_set.names().get(adapter_index - 1).unwrap_or(&AUTO)
        }
    }

    /// Returns the adapter index for a name other than `auto`.
    pub fn index_of(&self, name: &str) -> Option<usize> {
        if name == BASE || name == self.source {
            return Some(BASE_INDEX);
        }
        let position = self.adapter_set.names().iter().position(|known| *known == name)?;
        Some(position + 1)
    }

    pub fn unknown_model_error(&self, name: &str) -> ApiError {
        let name = excerpt(name);
        let message = format!("there is no model {name}; {}", did_you_mean(&name, &self.names()));
        ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).with_param("model")
    }
}

fn by_index(adapter_set: &AdapterSet) -> Vec<Option<&Adapter>> {
    let mut adapters = vec![None];
    adapters.extend(adapter_set.router.adapters().into_iter().map(Some));
    adapters
}

impl AdapterPrompting {
    fn new(model: &Model, adapter: Option<&Adapter>, options: &ServeOptions) -> Self {
        let tokenizer = model.pretrained.tokenizer.for_adapter(adapter);
        let trained = if options.as_trained { model.trained_format(adapter).cloned() } else { None };
        let saved = if options.as_trained { model.saved_decoding(adapter).cloned() } else { None };

        // Of all options, only the prefill and the labels shape a prompt, and no request can set those.
        let format = trained.clone().unwrap_or_default();
        let generate_options = GenerateOptions::from_training(&format, None, &FormatOverrides::default());
        let encoder = PromptEncoder::new(model, adapter, &tokenizer, &generate_options);
        let prefix_in_style = |style| {
            public_prefix(|text| {
                encoder.tokenize(&PromptInput::Raw(text.into()).formatted(&format, style), REQUEST_LOCATION)
            })
        };
        let public_chat_prefix = prefix_in_style(PromptStyle::Chat);
        let public_raw_prefix = prefix_in_style(PromptStyle::Raw);
        Self { tokenizer: Arc::new(tokenizer), trained, saved, public_chat_prefix, public_raw_prefix }
    }

    /// Returns the tokens that the server itself writes before any input of this `style`.
    pub fn public_prefix(&self, style: PromptStyle) -> &[u32] {
        match style {
            PromptStyle::Chat => &self.public_chat_prefix,
            PromptStyle::Raw => &self.public_raw_prefix,
        }
    }
}

impl DispatchPass {
    fn new(model: &Model, adapter_set: &AdapterSet) -> Result<Self> {
        let router = &adapter_set.router;
        if router.targets.is_empty() {
            let help = "start the server with --adapter or --experts";
            return Err(Error::input(AUTO, "there are no experts to pick from", help));
        }
        router.check_targets()?;
        let prompt = router.routing_prompt(&model.pretrained)?;
        let public_prefix = public_prefix(|text| prompt.encode(&model.pretrained, text));
        let adapter_index = if router.classifier().is_some() { router.targets.len() + 1 } else { BASE_INDEX };
        Ok(Self { adapter_index, prompt, public_prefix })
    }
}

/// Returns what `encode` writes before any input: the start that the prompts of two different inputs have in common. It
/// is empty if they cannot be encoded.
fn public_prefix(encode: impl Fn(&str) -> Result<Vec<u32>>) -> Vec<u32> {
    let mut prefix = encode("a").unwrap_or_default();
    let other = encode("0").unwrap_or_default();
    prefix.truncate(common_prefix_len(&prefix, &other));
    prefix
}
