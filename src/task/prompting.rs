//! Turns an input into the conversation that a model is prompted with.

use std::fmt::Display;

use crate::adapter::PromptFormat;
use crate::data::{Conversation, Message, Tokenizer};
use crate::generate::{ChoiceTrie, JsonGrammar, ReplyRules};
use crate::util::error::{Error, Result};

impl PromptFormat {
    /// Returns the conversation for one input: the system turn, if there is one, and the input within the prompt.
    pub fn conversation(&self, input: &str) -> Conversation {
        let mut messages = Vec::new();
        if let Some(system) = &self.system {
            messages.push(Message::new("system", system));
        }
        messages.push(Message::new("user", self.user_message(input)));
        messages.into()
    }

    /// Adds the system turn to a user's conversation unless it has one, and puts its last user turn within the prompt.
    pub fn apply_to(&self, mut conversation: Conversation) -> Conversation {
        conversation.set_default_system(self.system.as_deref());
        if let Some(message) = conversation.messages.iter_mut().rfind(|message| message.role == "user") {
            message.content = self.user_message(&message.content);
        }
        conversation
    }

    /// Returns the labels as the tokens of an assistant's turn after the prefill, or `None` if there are no labels.
    pub fn chat_choices(
        &self,
        tokenizer: &Tokenizer,
        eos_token_ids: &[u32],
        location: &str,
    ) -> Result<Option<ChoiceTrie>> {
        self.choice_trie(Some(&self.prefill), tokenizer, eos_token_ids, location)
    }

    /// Returns the labels as tokens that continue plain text, or `None` if there are no labels.
    pub fn raw_choices(
        &self,
        tokenizer: &Tokenizer,
        eos_token_ids: &[u32],
        location: &str,
    ) -> Result<Option<ChoiceTrie>> {
        self.choice_trie(None, tokenizer, eos_token_ids, location)
    }

    /// Returns the schema as a grammar of an assistant's turn, or of what continues plain text if the reply `is_raw`.
    /// Returns `None` if there is no schema.
    pub fn json_grammar(
        &self,
        is_raw: bool,
        tokenizer: &Tokenizer,
        eos_token_ids: &[u32],
        location: &str,
    ) -> Result<Option<JsonGrammar>> {
        let Some(schema) = &self.schema else { return Ok(None) };
        let prefill = if is_raw { None } else { Some(self.prefill.as_str()) };
        Ok(Some(JsonGrammar::new(&ReplyRules::for_schema(schema), prefill, tokenizer, eos_token_ids, location)?))
    }

    fn choice_trie(
        &self,
        prefill: Option<&str>,
        tokenizer: &Tokenizer,
        eos_token_ids: &[u32],
        location: &str,
    ) -> Result<Option<ChoiceTrie>> {
        if self.labels.is_empty() {
            return Ok(None);
        }
        Ok(Some(ChoiceTrie::new(&self.labels, prefill, tokenizer, eos_token_ids, location)?))
    }
}

/// Refuses a prompt that is empty, or that leaves fewer than `reply_length` of `max_length` tokens for its reply.
pub fn check_prompt_length(
    prompt: &[u32],
    reply_length: usize,
    max_length: usize,
    location: &dyn Display,
    help: &str,
) -> Result<()> {
    if prompt.is_empty() {
        return Err(Error::input(location, "the prompt has no tokens", "give it some text"));
    }
    if prompt.len().saturating_add(reply_length) > max_length {
        let problem = format!(
            "the prompt is too long: it has {} tokens and its reply needs {reply_length}, but the limit is {max_length}",
            prompt.len()
        );
        return Err(Error::input(location, problem, help));
    }
    Ok(())
}
