//! How a GGUF export is prompted and decoded: its tokenizer, chat template and end tokens, and Ollama's Modelfile.

use serde_json::Value;

use super::file::{MODEL_FILE, Metadata};
use super::modelfile::{Decoding, TurnFrames, can_quote, modelfile};
use super::vocabulary::Vocabulary;
use crate::adapter::PromptFormat;
use crate::adapter::prompt_template::with_prompt;
use crate::data::{Message, PLACEHOLDER, Tokenizer, template_variables};
use crate::export::exporter::{Exporter, USE_MERGED_HELP};
use crate::util::error::{Error, Result};

/// The chat template of a model that was trained on plain text.
const RAW_TEMPLATE: &str = "{% for message in messages %}{{ message['content'] }}{% endfor %}";
/// The keys for the tokens that end a reply. llama.cpp knows any others only if they have a customary name.
const END_TOKEN_KEYS: [&str; 3] = ["eos_token_id", "eot_token_id", "eom_token_id"];

impl Exporter<'_> {
    pub(super) fn gguf_vocabulary(&self) -> Result<Vocabulary> {
        let location = self.files.source.name();
        let tokenizer = self.files.tokenizer.for_adapter(self.adapter);
        let json: Value = serde_json::from_str(&tokenizer.to_json(&location)?).unwrap_or_default();
        let vocabulary = Vocabulary::new(&json, self.files.config.vocab_size, &tokenizer.template.combined_source())
            .map_err(|feature| {
                let problem =
                    format!("its tokenizer cannot be written as GGUF, since llama.cpp cannot reproduce {feature}");
                Error::input(location, problem, USE_MERGED_HELP)
            })?;
        if vocabulary.normalizes {
            self.monitor
                .note("note: llama.cpp leaves out this tokenizer's normalisation, so give it text in Unicode NFC");
        }
        Ok(vocabulary)
    }

    /// Adds the tokenizer, the chat template and the decoding settings to `metadata`, and returns the Modelfile.
    pub(super) fn describe_prompting(&self, vocabulary: &Vocabulary, metadata: &mut Metadata) -> Result<String> {
        let location = self.files.source.name();
        let tokenizer = self.files.tokenizer.for_adapter(self.adapter);
        let format = self.prompt_format();
        let saved = self.files.value_heads_for(self.adapter).map(|value_heads| &value_heads.config.decoding);
        let is_raw = (format.raw || saved.is_some_and(|saved| saved.raw)) && format.system.is_none();
        let is_for_chat = !is_raw && (tokenizer.has_template() || format.if_recorded().is_some());
        vocabulary.add_metadata(is_for_chat, metadata);

        let mut frames = None;
        let mut add_bos = tokenizer.bos_token_id.is_some() || tokenizer.always_add_bos;
        if is_for_chat {
            let chat = ChatPrompting::new(&tokenizer, format, vocabulary, location)?;
            chat.add_templates(metadata);
            add_bos &= chat.begins_with_bos;
            frames = Some(chat.turn_frames(add_bos, location)?);
            if frames.as_ref().is_some_and(|frames| !frames.has_history()) {
                self.monitor.warning("Ollama's templates cannot write earlier turns as this model's does, so there it sees only the last");
            }
        } else if is_raw {
            metadata.add("tokenizer.chat_template", RAW_TEMPLATE);
        }
        metadata.add("tokenizer.ggml.add_bos_token", add_bos);
        metadata.add("tokenizer.ggml.add_eos_token", false);
        if let Some(id) = tokenizer.bos_or_eos_id {
            metadata.add("tokenizer.ggml.bos_token_id", id);
        }

        let end_tokens = end_tokens(&tokenizer, is_for_chat);
        for (key, &id) in END_TOKEN_KEYS.iter().zip(&end_tokens) {
            metadata.add(&format!("tokenizer.ggml.{key}"), id);
        }
        let decoding = Decoding {
            temperature: saved.map(|saved| saved.temperature).or(format.if_recorded().map(|_| 0.0)),
            top_k: saved.and_then(|saved| saved.top_k),
            max_new_tokens: format.max_new_tokens,
            stop: end_tokens.iter().map(|&id| tokenizer.token_text(id)).chain(format.stop.clone()).collect(),
        };
        if let Some(temperature) = decoding.temperature {
            metadata.add("general.sampling.temp", temperature);
            metadata.add("general.sampling.top_k", decoding.top_k.map_or(0, |top_k| top_k as i32));
            metadata.add("general.sampling.top_p", 1.0_f32);
            metadata.add("general.sampling.min_p", 0.0_f32);
        }
        for stop in decoding.stop.iter().filter(|stop| !can_quote(stop)) {
            self.monitor
                .warning(&format!("a Modelfile cannot hold the stop string {stop:?}, so give it with each request"));
        }
        Ok(modelfile(MODEL_FILE, frames.as_ref(), &decoding))
    }
}

/// Returns the tokens that end a reply. In a chat, the one that closes a turn comes first.
fn end_tokens(tokenizer: &Tokenizer, is_for_chat: bool) -> Vec<u32> {
    let terminator = tokenizer.reply_terminator().filter(|_| is_for_chat).map(|terminator| terminator.token);
    let mut tokens = tokenizer.stop_token_ids();
    tokens.sort_by_key(|&token| Some(token) != terminator);
    tokens
}

/// The chat template of an export, with the trained prompt in it.
struct ChatPrompting<'a> {
    tokenizer: Tokenizer,
    format: &'a PromptFormat,
    begins_with_bos: bool,
}

impl<'a> ChatPrompting<'a> {
    fn new(tokenizer: &Tokenizer, format: &'a PromptFormat, vocabulary: &Vocabulary, location: &str) -> Result<Self> {
        // llama.cpp gives a template the end token of the file, and no other named token but the start token.
        let mut named_tokens = String::new();
        for (name, text) in tokenizer.template.variables() {
            if tokenizer.template.combined_source().contains(name) {
                named_tokens += &format!("{{%- set {name} = {text} %}}\n");
            }
        }
        let exported = tokenizer.map_templates(&|source| {
            with_prompt(&template_variables::fix_defaults(&format!("{named_tokens}{source}")), format)
        });
        let prompt = exported.template.render(&vec![Message::new("user", PLACEHOLDER)].into(), true, &location)?;
        let tokenizer = match vocabulary.missing_prefix(&prompt) {
            "" => exported,
            prefix => exported.map_templates(&|source| format!("{{{{ '{prefix}' }}}}{source}")),
        };
        let begins_with_bos = tokenizer.bos_or_eos_id.is_some_and(|id| prompt.starts_with(&tokenizer.token_text(id)));
        Ok(Self { tokenizer, format, begins_with_bos })
    }

    fn add_templates(&self, metadata: &mut Metadata) {
        for (index, template) in self.tokenizer.template.sources().iter().enumerate() {
            let suffix = if index == 0 { String::new() } else { format!(".{}", template.name) };
            metadata.add(&format!("tokenizer.chat_template{suffix}"), template.source);
        }
    }

    /// If Ollama is told to `add_bos`, it adds one whatever the template has written, so that must write none.
    fn turn_frames(&self, add_bos: bool, location: &str) -> Result<TurnFrames> {
        let bos = self.tokenizer.bos_or_eos_id.filter(|_| add_bos).map(|id| self.tokenizer.token_text(id));
        let render = |turns: Vec<Message>| {
            let prompt = self.tokenizer.template.render(&turns.into(), true, &"").ok()?;
            Some(prompt.strip_prefix(bos.as_deref().unwrap_or_default())?.to_owned())
        };
        let user_message = self.format.user_message(PLACEHOLDER);
        let prompt_start = user_message.split(PLACEHOLDER).next().unwrap_or_default();
        TurnFrames::new(&render, prompt_start).ok_or_else(|| {
            let problem = "its chat template rewrites the user's words, which a template of Ollama cannot do";
            Error::input(location, problem, USE_MERGED_HELP)
        })
    }
}
