//! From a request to token ids and a [`DecodeConfig`], for the adapter that is to answer it.

use std::sync::Arc;

use super::catalog::{AdapterPrompting, Catalog};
use super::error::ApiError;
use super::prefix_cache::{Owner, Requester};
use super::reply_form::ReplyForm;
use super::request::{CompletionRequest, REQUEST_LOCATION};
use crate::adapter::PromptFormat;
use crate::api::GenerateOptions;
use crate::api::encoder::{EncodedPrompt, PromptEncoder};
use crate::api::overrides::{FormatOverrides, non_empty};
use crate::api::prompt::{PromptInput, PromptStyle};
use crate::data::thinking::{CLOSE_TAG, OPEN_TAG};
use crate::data::{ReplyParser, Tokenizer, ToolCallParser};
use crate::generate::DecodeConfig;
use crate::model::common_prefix_len;

/// A request that is ready for the engine.
pub struct PreparedRequest {
    pub adapter_index: usize,
    pub decode_config: Arc<DecodeConfig>,
    /// It is `None` if a reply's text is all content.
    pub parser: Option<ReplyParser>,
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
        parser: None,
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
    let mut decode_config = DecodeConfig {
        stop_token_ids: request.stop_token_ids.clone(),
        skip_special_tokens: request.skip_special_tokens,
        top_log_probs: request.top_log_probs,
        ..encoder.decode_config(style)?
    };
    let mut parser = None;
    let has_trained_form = decode_config.choices.is_some() || decode_config.json.is_some() || encoder.head.is_some();
    if has_trained_form {
        check_trained_form_allows(request, &decode_config, encoder.head.is_some(), &prompting.tokenizer)?;
    } else {
        let eos_token_ids = &catalog.model.pretrained.decoder.config.eos_token_ids;
        let form = ReplyForm::new(request, &inputs[0], &options.prefill, &prompting.tokenizer)?;
        decode_config.json = form.grammar(eos_token_ids)?;
        decode_config.leaves_json_open = true;
        parser = form.into_parser();
        if let Some(parser) = &parser {
            let tool_markup = parser.tool_calls.as_ref().map(ToolCallParser::markup).unwrap_or_default();
            let markup = format!("{OPEN_TAG}{CLOSE_TAG}{tool_markup}");
            decode_config.markup_token_ids = prompting.tokenizer.special_tokens_in(&markup);
        }
    }
    if decode_config.json.is_some() && matches!(inputs[0], PromptInput::Continued(_)) {
        let problem = "cannot be used with a schema, be it the adapter's, a tool's or that of `response_format`";
        return Err(ApiError::invalid_field("continue_final_message", problem));
    }

    let mut prompts = Vec::new();
    for (given, formatted) in request.prompts.iter().zip(&inputs) {
        let encoded = encoder.encode(formatted, &decode_config, REQUEST_LOCATION)?;
        let num_public_tokens = common_prefix_len(&encoded.tokens, prompting.public_prefix(style));
        prompts.push(PreparedPrompt { encoded, num_public_tokens, owner: Owner::new(requester.clone(), given) });
    }
    Ok(PreparedRequest {
        adapter_index,
        decode_config: Arc::new(decode_config),
        parser,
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
    let overrides = FormatOverrides { has_schema: request.schema.is_some(), ..FormatOverrides::default() };
    let format = overrides.apply(&prompting.trained.clone().unwrap_or_default());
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
    options.trained_schema = trained.trained_schema;
    options.uses_head = trained.uses_head;
    options
}

/// Refuses the fields of a request that an adapter with labels or a schema of its own cannot honour.
fn check_trained_form_allows(
    request: &CompletionRequest,
    decode_config: &DecodeConfig,
    has_head: bool,
    tokenizer: &Tokenizer,
) -> Result<(), ApiError> {
    const HAS_LABELS: &str = "cannot be used with an adapter that answers with one of its labels";
    if request.tool_choice.as_ref().is_some_and(|choice| choice.is_required) {
        let problem = "cannot require a call of an adapter that answers with its labels or its own schema";
        return Err(ApiError::invalid_field("tool_choice", problem));
    }
    let Some(choices) = &decode_config.choices else {
        if has_head && request.top_log_probs.is_some() {
            let problem = "cannot be given for a head with several labels; `temper predict` gives its probabilities";
            return Err(ApiError::invalid_field("logprobs", problem));
        }
        return Ok(());
    };
    if matches!(request.prompts[0], PromptInput::Continued(_)) {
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
