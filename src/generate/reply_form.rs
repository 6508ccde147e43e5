//! Given answers as the tokens that the model would write for them.

use std::fmt::Display;

use crate::data::{Conversation, Message, Tokenizer};
use crate::util::error::{Error, Result, excerpt};

/// What surrounds a reply.
pub struct AssistantFormat<'a> {
    tokenizer: &'a Tokenizer,
    end_tokens: &'a [u32],
    /// A short prompt. A reply's first token can depend on how its prompt ends.
    prompt: String,
    /// The whitespace before an answer, and between it and the end token.
    leading: String,
    trailing: String,
    /// Whether the template trims a reply.
    trims: bool,
    end: u32,
}

impl<'a> AssistantFormat<'a> {
    /// For replies that follow `prefill`, or a raw prompt if that is `None`.
    /// A space before an answer belongs to its first token, so the prompt must leave out any that ends `prefill`.
    pub fn new(prefill: Option<&str>, tokenizer: &'a Tokenizer, end_tokens: &'a [u32], place: &str) -> Result<Self> {
        let closing = prefill.and_then(|_| tokenizer.reply_terminator());
        let end = closing.map(|closing| closing.token).or(end_tokens.first().copied()).ok_or_else(|| {
            Error::input(place, "the model has no end token", "set `eos_token_id` in its config.json")
        })?;
        let (prompt, leading, trailing) = ("a".to_owned(), " ".to_owned(), String::new());
        let raw = Self { tokenizer, end_tokens, prompt, leading, trailing, trims: false, end };
        let Some(prefill) = prefill else { return Ok(raw) };

        let request = Message::new("user", "a");
        let opening = tokenizer.template.render(&Conversation::from(vec![request.clone()]), true, &place)?;
        if let Some(last) = prefill.chars().next_back() {
            let is_spaced = last.is_alphanumeric() || " :,.;!?".contains(last);
            let leading = if is_spaced { " " } else { "" }.to_owned();
            return Ok(Self { prompt: opening + prefill.trim_end_matches(' '), leading, ..raw });
        }

        let answered = |answer: &str| {
            let turns = vec![request.clone(), Message::new("assistant", answer)];
            tokenizer.template.render(&turns.into(), false, &place).ok()
        };
        let whole = answered("b");
        let reply = whole.as_deref().and_then(|whole| whole.strip_prefix(&opening)).unwrap_or_default();
        let leading = reply.chars().take_while(|character| character.is_whitespace()).collect();
        let gap = closing.map(|closing| closing.text_before.clone());
        let trailing = gap.filter(|gap| gap.trim().is_empty()).unwrap_or_default();
        let trims = whole.is_some() && answered(" b ") == whole;
        Ok(Self { prompt: opening, leading, trailing, trims, ..raw })
    }

    /// The whole reply that says `answer`, with its end token.
    pub fn encode_reply(&self, answer: &str, place: &dyn Display) -> Result<Vec<u32>> {
        let written = if self.trims { answer.trim() } else { answer };
        let text = [&self.leading, written, &self.trailing].concat();
        let mut tokens = self.tokenizer.encode_reply(&self.prompt, &text, place)?;
        // Only an end token that is also an ordinary token, such as a line break, can come from text.
        let is_end = |token: &u32| *token == self.end || self.end_tokens.contains(token);
        if written.is_empty() || tokens.is_empty() || tokens.iter().any(is_end) {
            let problem = format!("the answer {} is empty or holds an end token", excerpt(answer));
            return Err(Error::input(place, problem, "change it"));
        }
        tokens.push(self.end);
        Ok(tokens)
    }
}
