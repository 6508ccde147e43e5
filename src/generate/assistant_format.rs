//! Encodes a given answer as the tokens that the model would generate for it.

use std::fmt::Display;

use crate::data::{Conversation, Message, Tokenizer};
use crate::util::error::{Error, Result, excerpt};

/// Stand-ins for a prompt and an answer, with which the chat template is probed.
const PROBE_PROMPT: &str = "a";
const PROBE_ANSWER: &str = "b";

/// What surrounds the answer in an assistant's reply.
pub struct AssistantFormat<'a> {
    tokenizer: &'a Tokenizer,
    eos_token_ids: &'a [u32],
    /// A short prompt that ends as the real ones do. A reply's first token can depend on how its prompt ends.
    prompt: String,
    /// The whitespace before an answer.
    pub(super) leading_space: String,
    /// The whitespace between an answer and the end token.
    pub(super) trailing_space: String,
    /// Whether the chat template trims an answer.
    trims_answer: bool,
    /// The token that ends a reply.
    pub(super) end_token: u32,
}

impl<'a> AssistantFormat<'a> {
    /// Returns the format of replies in a chat that follow `prefill`, which may be empty. If `prefill` is `None`, the
    /// replies follow a raw prompt, with no chat template.
    ///
    /// A space before an answer belongs to its first token, so the prompt must leave out any that ends `prefill`.
    pub fn new(
        prefill: Option<&str>,
        tokenizer: &'a Tokenizer,
        eos_token_ids: &'a [u32],
        location: &str,
    ) -> Result<Self> {
        let terminator = if prefill.is_some() { tokenizer.reply_terminator() } else { None };
        let Some(end_token) = terminator.map(|terminator| terminator.token).or(eos_token_ids.first().copied()) else {
            return Err(Error::input(location, "the model has no end token", "set `eos_token_id` in its config.json"));
        };
        let raw = Self {
            tokenizer,
            eos_token_ids,
            prompt: PROBE_PROMPT.to_owned(),
            leading_space: " ".to_owned(),
            trailing_space: String::new(),
            trims_answer: false,
            end_token,
        };
        let Some(prefill) = prefill else {
            return Ok(raw);
        };

        let user_message = Message::new("user", PROBE_PROMPT);
        let prompt = tokenizer.template.render(&Conversation::from(vec![user_message.clone()]), true, &location)?;
        if let Some(last_char) = prefill.chars().next_back() {
            let needs_space = last_char.is_alphanumeric() || " :,.;!?".contains(last_char);
            let leading_space = if needs_space { " ".to_owned() } else { String::new() };
            return Ok(Self { prompt: prompt + prefill.trim_end_matches(' '), leading_space, ..raw });
        }

        // With no prefill, the template decides the whitespace, which shows in how it renders a whole exchange.
        let render_exchange = |answer: &str| {
            let messages = vec![user_message.clone(), Message::new("assistant", answer)];
            tokenizer.template.render(&messages.into(), false, &location).ok()
        };
        let exchange = render_exchange(PROBE_ANSWER);
        let reply = exchange.as_deref().and_then(|exchange| exchange.strip_prefix(&prompt)).unwrap_or_default();
        let leading_space = reply.chars().take_while(|character| character.is_whitespace()).collect();
        let trailing_space = match terminator {
            Some(terminator) if terminator.text_before.trim().is_empty() => terminator.text_before.clone(),
            _ => String::new(),
        };
        let trims_answer = exchange.is_some() && render_exchange(&format!(" {PROBE_ANSWER} ")) == exchange;
        Ok(Self { prompt, leading_space, trailing_space, trims_answer, ..raw })
    }

    /// Returns the tokens of the whole reply that says `answer`, with its end token.
    pub fn encode_reply(&self, answer: &str, location: &dyn Display) -> Result<Vec<u32>> {
        let rendered_answer = if self.trims_answer { answer.trim() } else { answer };
        let text = [&self.leading_space, rendered_answer, &self.trailing_space].concat();
        let mut tokens = self.tokenizer.encode_reply(&self.prompt, &text, location)?;
        // Only an end token that is also an ordinary token, such as a line break, can come from text.
        let is_end_token = |token: &u32| *token == self.end_token || self.eos_token_ids.contains(token);
        if rendered_answer.is_empty() || tokens.is_empty() || tokens.iter().any(is_end_token) {
            let problem = format!("the answer {} is empty or holds an end token", excerpt(answer));
            return Err(Error::input(location, problem, "change it"));
        }
        tokens.push(self.end_token);
        Ok(tokens)
    }
}
