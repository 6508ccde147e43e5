//! Builds a [`Tokenizer`] from a model's files.

use std::sync::Arc;

use jiff::civil::Date;
use serde_json::{Map, Value};
use tokenizers::{Encoding, Token};

use super::base::{PLAIN_TEMPLATE_ORIGIN, SpecialAffixes, TemplateChoice, Tokenizer, plain_template_source};
use super::encoder::Encoder;
use super::encoder_input::EncoderInput;
use super::files::TokenizerFiles;
use super::template_files::TemplateFiles;
use crate::checkpoint::ModelSource;
use crate::data::chat_template::ChatTemplate;
use crate::util::error::{Error, Result};
use crate::util::files::REDOWNLOAD_HELP;
use crate::util::monitor::Monitor;
use crate::util::panics::catch_panic;

/// What a tokenizer must know of its model's config.
pub struct TokenizerModelInfo<'a> {
    pub model_type: &'a str,
    /// The number of rows of the model's embedding.
    pub vocab_size: usize,
    /// The longest sequence, in tokens.
    pub max_position_embeddings: usize,
    /// The end tokens that `config.json` and `generation_config.json` name.
    pub eos_token_ids: &'a [u32],
}

impl Tokenizer {
    /// Loads a model's tokenizer and chat template. A template that asks for today's date gets `date`.
    pub fn load(source: &ModelSource, model: &TokenizerModelInfo, date: Date, monitor: &dyn Monitor) -> Result<Self> {
        let TokenizerFiles { tokenizer: inner, mut named_tokens, templates } =
            TokenizerFiles::read(source, model.model_type, monitor)?;
        let special_affixes = find_special_affixes(&inner).ok_or_else(|| {
            Error::input(source.name(), "the `post_processor` in its tokenizer.json is faulty", REDOWNLOAD_HELP)
        })?;
        let is_in_model = |id: &u32| (*id as usize) < model.vocab_size;
        let bos_token_id = special_affixes.prefix.first().copied().filter(is_in_model);

        // Templates need these two names, even where the tokenizer's config lacks them.
        for (name, id) in [("bos_token", bos_token_id), ("eos_token", model.eos_token_ids.first().copied())] {
            if let Some(text) = id.and_then(|id| inner.id_to_token(id)) {
                named_tokens.entry(name).or_insert(text.into());
            }
        }
        let id_of = |text: &Value| inner.token_to_id(text.as_str()?);
        let named_token_ids = named_tokens.values().filter_map(id_of).collect();
        let named_bos_id = named_tokens.get("bos_token").and_then(id_of).filter(is_in_model);
        let eos_token_id = named_tokens.get("eos_token").and_then(id_of).filter(is_in_model);

        let mut model_stop_token_ids = model.eos_token_ids.to_vec();
        if let Some(id) = eos_token_id
            && !model_stop_token_ids.contains(&id)
        {
            model_stop_token_ids.push(id);
        }

        let template_choice =
            if templates.default.is_some() { TemplateChoice::Model } else { TemplateChoice::PlainFallback };
        let encoder = Encoder { inner, vocab_size: model.vocab_size, word_cache: Default::default() };
        let decode_prefix_id = encoder.encode(EncoderInput::trusted("a"), &"").unwrap_or_default().pop();
        let mut tokenizer = Self {
            encoder: Arc::new(encoder),
            template: build_template(templates, bos_token_id, named_tokens, date),
            template_choice,
            template_cache: Arc::default(),
            special_affixes,
            bos_token_id,
            eos_token_id,
            model_stop_token_ids,
            named_token_ids,
            bos_or_eos_id: bos_token_id.or(named_bos_id).or(eos_token_id),
            always_add_bos: false,
            decode_prefix_id,
            max_position_embeddings: model.max_position_embeddings,
        };
        // The token with which the model's own template closes a reply still ends one under any other template.
        tokenizer.model_stop_token_ids = tokenizer.stop_token_ids();
        Ok(tokenizer)
    }
}

/// Compiles the model's templates, with the plain one as the default if the model has none.
fn build_template(
    files: TemplateFiles,
    bos_token_id: Option<u32>,
    named_tokens: Map<String, Value>,
    date: Date,
) -> ChatTemplate {
    let template = match files.default {
        Some(file) => ChatTemplate::new(file.origin, &file.source, named_tokens, date),
        None => ChatTemplate::new(
            PLAIN_TEMPLATE_ORIGIN.to_owned(),
            &plain_template_source(bos_token_id),
            named_tokens,
            date,
        ),
    };
    match files.tool_use {
        Some(file) => template.with_tool_use(file.origin, &file.source),
        None => template,
    }
}

/// Runs the post-processor on a text of one token to see what it adds. Returns `None` if it fails or drops the text.
fn find_special_affixes(tokenizer: &tokenizers::Tokenizer) -> Option<SpecialAffixes> {
    const TEXT_ID: u32 = u32::MAX;
    let text = Encoding::from_tokens(vec![Token::new(TEXT_ID, "a".to_owned(), (0, 1))], 0);
    let processed = catch_panic(|| tokenizer.post_process(text, None, true))?.ok()?;
    let ids = processed.get_ids();
    let text_position = ids.iter().position(|&id| id == TEXT_ID)?;
    Some(SpecialAffixes { prefix: ids[..text_position].to_vec(), suffix: ids[text_position + 1..].to_vec() })
}
