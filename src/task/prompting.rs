//! From an input to the prompt that a model is given.

use crate::adapter::PromptFormat;
use crate::data::{Conversation, Message, Tokenizer};
use crate::generate::ChoiceTrie;
use crate::util::error::{Error, Result};
use std::fmt::Display;

impl PromptFormat {
    pub fn conversation(&self, input: &str) -> Conversation {
        let system = self.system.iter().map(|system| Message::new("system", system));
        system.chain([Message::new("user", self.user_message(input))]).collect::<Vec<_>>().into()
    }

    /// A user's conversation, with the system turn unless it has one, and its latest request in the prompt.
    pub fn apply_to(&self, mut conversation: Conversation) -> Conversation {
        conversation.set_default_system(self.system.as_deref());
        if let Some(request) = conversation.messages.iter_mut().rfind(|message| message.role == "user") {
            request.content = self.user_message(&request.content);
        }
        conversation
    }

    pub fn choices(
        &self,
        raw: bool,
        tokenizer: &Tokenizer,
        end_tokens: &[u32],
        place: &str,
    ) -> Result<Option<ChoiceTrie>> {
        let prefill = Some(&self.prefill[..]).filter(|_| !raw);
        (!self.labels.is_empty())
            .then(|| ChoiceTrie::new(&self.labels, prefill, tokenizer, end_tokens, place))
            .transpose()
    }
}

/// Refuses a prompt that is empty, or leaves fewer than `reply` of `limit` tokens.
pub fn check_prompt_length(
    prompt: &[u32],
    reply: usize,
    limit: usize,
    place: &dyn Display,
    remedy: &str,
) -> Result<()> {
    if prompt.is_empty() {
        return Err(Error::input(place, "the prompt has no tokens", "give it some text"));
    }
    if prompt.len().saturating_add(reply) > limit {
        let problem = format!(
            "the prompt is too long: it has {} tokens and its reply needs {reply}, but the limit is {limit}",
            prompt.len()
        );
        return Err(Error::input(place, problem, remedy));
    }
    Ok(())
}
