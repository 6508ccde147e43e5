//! From a request to token ids and a [`DecodeConfig`], for the adapter that is to answer it.

use std::sync::Arc;

use super::catalog::{AdapterPrompting, Catalog};
use super::error::ApiError;
use super::prefix_cache::{Owner, Requester};
use super::request::{CompletionRequest, REQUEST_LOCATION};
use crate::adapter::PromptFormat;
use crate::api::GenerateOptions;
use crate::api::encoder::{EncodedPrompt, PromptEncoder};
use crate::api::overrides::{FormatOverrides, non_empty};
use crate::api::prompt::{PromptInput, PromptStyle};
use crate::data::Tokenizer;
use crate::generate::DecodeConfig;
use crate::model::common_prefix_len;

/// A request that is ready for the engine.
pub struct PreparedRequest {
    pub adapter_index: usize,
    pub decode_config: Arc<DecodeConfig>,
    pub prompts: Vec<PreparedPrompt>,
    pub replies_per_prompt: usize,
    /// Whether each reply is reported as it grows, and not only at its end.
    pub is_streaming: bool,
}

pub struct PreparedPrompt {
    pub encoded: EncodedPrompt,
    /// How many tokens at the prompt's start the server itself wrote.
    pub num_public_tokens: usize,
    pub owner: Owner,
}

/// Prepares the first pass of `auto`, whose one reply is the name of an adapter.
pub fn prepare_dispatch(
    catalog: &Catalog,
    request: &CompletionRequest,
    requester: &Requester,
) -> Result<PreparedRequest, ApiError> {
    let dispatch = catalog.dispatch.as_ref().map_err(|error| ApiError::from(error.clone()).with_param("model"))?;
    let [input] = &request.prompts[..] else {
        return Err(ApiError::invalid_field("prompt", "must be one text for `auto`"));
    };
    let text = input.dispatch_text();
    let tokens = dispatch.prompt.encode(&catalog.model.pretrained, text)?;
    let prompt = PreparedPrompt {
        num_public_tokens: common_prefix_len(&tokens, &dispatch.public_prefix),
        encoded: EncodedPrompt { tokens, max_new_tokens: dispatch.prompt.max_new_tokens, head_input: None },
        owner: Owner::new(requester.clone(), &PromptInput::Raw(text.into())),
    };
    Ok(PreparedRequest {
        adapter_index: dispatch.adapter_index,
        decode_config: Arc::clone(&dispatch.prompt.decode_config),
        prompts: vec![prompt],
        replies_per_prompt: 1,
        is_streaming: false,
    })
}

/// Prepares `request` for the adapter at `adapter_index`.
pub fn prepare_completion(
    catalog: &Catalog,
    request: &CompletionRequest,
    requester: &Requester,
    adapter_index: usize,
) -> Result<PreparedRequest, ApiError> {
    let prompting = &catalog.prompting[adapter_index];
    let inputs = format_inputs(&request.prompts, prompting);
    let style = inputs[0].style();

    let options = resolve_options(request, prompting, catalog.options.max_tokens);
    let encoder = PromptEncoder::new(&catalog.model, catalog.adapters()[adapter_index], &prompting.tokenizer, &options);
    let decode_config = DecodeConfig {
        stop_token_ids: request.stop_token_ids.clone(),
        skip_special_tokens: request.skip_special_tokens,
        ..encoder.decode_config(style)?
    };
    check_adapter_honours_fields(&inputs[0], &decode_config, &prompting.tokenizer)?;

    let mut prompts = Vec::new();
    for (given, formatted) in request.prompts.iter().zip(&inputs) {
        let encoded = encoder.encode(formatted, &decode_config, REQUEST_LOCATION)?;
        let num_public_tokens = common_prefix_len(&encoded.tokens, prompting.public_prefix(style));
        prompts.push(PreparedPrompt { encoded, num_public_tokens, owner: Owner::new(requester.clone(), given) });
    }
    Ok(PreparedRequest {
        adapter_index,
        decode_config: Arc::new(decode_config),
        prompts,
        replies_per_prompt: request.n,
        is_streaming: request.is_streaming,
    })
}

/// Puts the inputs within the prompt format of the adapter's training. A text is the user's turn for an adapter that
/// was trained on conversations. Without such training it is continued as it is.
fn format_inputs(inputs: &[PromptInput], prompting: &AdapterPrompting) -> Vec<PromptInput> {
    let Some(trained) = &prompting.trained else {
        return inputs.iter().map(|input| input.formatted(&PromptFormat::default(), PromptStyle::Raw)).collect();
    };
    let style = PromptStyle::from_training(trained, prompting.saved.as_ref());
    inputs.iter().map(|input| input.formatted(trained, style)).collect()
}

/// Returns the request's options, and for what it leaves out those of the adapter's training. The adapter's stop
/// strings hold beside the request's.
fn resolve_options(request: &CompletionRequest, prompting: &AdapterPrompting, token_limit: usize) -> GenerateOptions {
    let format = prompting.trained.clone().unwrap_or_default();
    let trained = GenerateOptions::from_training(&format, prompting.saved.as_ref(), &FormatOverrides::default());
    let mut options = request.options.clone();
    if !request.sets_temperature && (prompting.trained.is_some() || prompting.saved.is_some()) {
        options.temperature = trained.temperature;
    }
    if !request.sets_max_tokens && (format.max_new_tokens.is_some() || !format.labels.is_empty()) {
        options.max_new_tokens = trained.max_new_tokens.min(token_limit);
    }
    let set_by_request = FormatOverrides {
        max_new_tokens: request.sets_max_tokens.then_some(Some(options.max_new_tokens)),
        stop: non_empty(&options.stop),
        ..FormatOverrides::default()
    };
    options.limits_bind_labels = set_by_request.limits_bind_labels();
    options.min_new_tokens = trained.min_new_tokens.min(options.max_new_tokens);
    options.stop.extend(trained.stop);
    options.prefill = trained.prefill;
    options.choices = trained.choices;
    options.schema = trained.schema;
    options.uses_head = trained.uses_head;
    options
}

/// Refuses the fields of a request that its adapter cannot honour.
fn check_adapter_honours_fields(
    input: &PromptInput,
    decode_config: &DecodeConfig,
    tokenizer: &Tokenizer,
) -> Result<(), ApiError> {
    const HAS_LABELS: &str = "cannot be used with an adapter that answers with one of its labels";
    if input.has_tools() && !tokenizer.template.renders_tools() {
        return Err(ApiError::invalid_field("tools", "have no place in this model's chat template; leave them out"));
    }
    if decode_config.json.is_some() && matches!(input, PromptInput::Continued(_)) {
        return Err(ApiError::invalid_field(
            "continue_final_message",
            "cannot be used with an adapter that has a schema",
        ));
    }
    let Some(choices) = &decode_config.choices else { return Ok(()) };
    if matches!(input, PromptInput::Continued(_)) {
        return Err(ApiError::invalid_field("continue_final_message", HAS_LABELS));
    }
    // The last token of each reply ends it, and is no part of the label.
    let label_tokens: Vec<u32> =
        choices.replies().into_iter().flat_map(|reply| &reply[..reply.len() - 1]).copied().collect();
    if label_tokens.iter().any(|token| decode_config.stop_token_ids.contains(token)) {
        return Err(ApiError::invalid_field("stop_token_ids", HAS_LABELS));
    }
    if decode_config.skip_special_tokens && label_tokens.iter().any(|&token| tokenizer.is_special(token)) {
        return Err(ApiError::invalid_field("skip_special_tokens", HAS_LABELS));
    }
    Ok(())
}
