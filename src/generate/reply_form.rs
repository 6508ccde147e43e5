//! Given answers as the tokens that the model would write for them.

use std::fmt::Display;

use crate::data::{Conversation, Message, Tokenizer};
use crate::error::{Error, Result, excerpt};

/// What surrounds a reply.
pub struct ReplyForm<'a> {
    tokenizer: &'a Tokenizer,
    end_tokens: &'a [u32],
    /// A short prompt, as text and as tokens. A reply's first token can depend on how its prompt ends.
    before: String,
    context: Vec<u32>,
    gap: &'static str,
    end: u32,
}

impl<'a> ReplyForm<'a> {
    /// For replies that follow `prefill`, or a raw prompt if that is `None`.
    /// A space before an answer belongs to its first token, so the prompt must leave out any that ends `prefill`.
    pub fn new(prefill: Option<&str>, tokenizer: &'a Tokenizer, end_tokens: &'a [u32], place: &str) -> Result<Self> {
        let (before, spaced, ending) = match prefill {
            None => ("a".to_owned(), true, Vec::new()),
            Some(prefill) => {
                let turns = Conversation::from(vec![Message::new("user", "a"), Message::new("assistant", "b")]);
                let opening = tokenizer.template.render(&turns.before(1), true, &place)?;
                let whole = tokenizer.template.render(&turns, false, &place).unwrap_or_default();
                let spaced = match prefill.chars().next_back() {
                    None => whole.strip_prefix(&opening).is_some_and(|reply| reply.starts_with(' ')),
                    Some(last) => last.is_alphanumeric() || " :,.;!?".contains(last),
                };
                (opening + prefill.trim_end_matches(' '), spaced, tokenizer.encode_bare(&whole, &place)?)
            }
        };
        let end = ending.iter().rfind(|token| end_tokens.contains(token)).or(end_tokens.first());
        let &end = end.ok_or_else(|| {
            Error::input(place, "the model has no end token", "set `eos_token_id` in its config.json")
        })?;
        let context = tokenizer.encode_bare(&before, &place)?;
        Ok(Self { tokenizer, end_tokens, before, context, gap: if spaced { " " } else { "" }, end })
    }

    /// The whole reply that says `answer`, with its end token.
    pub fn reply(&self, answer: &str, place: &dyn Display) -> Result<Vec<u32>> {
        let Self { tokenizer, before, context, gap, .. } = self;
        let mut tokens =
            match tokenizer.encode_bare(&format!("{before}{gap}{answer}"), place)?.strip_prefix(&context[..]) {
                Some(in_context) => in_context.to_vec(),
                None => tokenizer.encode_bare(&format!("{gap}{answer}"), place)?,
            };
        if answer.is_empty() || tokens.is_empty() || tokens.iter().any(|token| self.end_tokens.contains(token)) {
            let problem = format!("the answer {} is empty or holds an end token", excerpt(answer));
            return Err(Error::input(place, problem, "change it"));
        }
        tokens.push(self.end);
        Ok(tokens)
    }
}
