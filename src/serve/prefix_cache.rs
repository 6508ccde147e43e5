//! Which cached prefixes a request may reuse.
//!
//! A prompt that is found in the KV cache is answered sooner. If any common prefix counted, a client could find
//! another's prompt token by token, by timing its guesses. So a request reuses only what it can be shown to know
//! already.

use std::net::IpAddr;
use std::sync::Arc;

use crate::api::prompt::{PromptInput, PromptStyle};
use crate::data::Message;

/// The number of finished sequences that stay cached, so that as many conversations can each reuse their history.
pub const CACHED_SEQUENCES: usize = 32;

/// Who sent a request.
#[derive(Debug, Clone, PartialEq)]
pub struct Requester {
    pub request_id: u64,
    pub address: IpAddr,
    /// A secret that lets all requests which give it share their prefixes, as in vLLM.
    pub cache_salt: Option<Arc<str>>,
}

/// Whose a sequence's tokens are, and what its client knows of them.
#[derive(Debug, Clone)]
pub struct Owner {
    requester: Requester,
    /// The prompt as the client wrote it, and once the sequence has finished also its reply.
    transcript: Arc<str>,
    style: PromptStyle,
    has_reply: bool,
}

/// Appends a turn in a form that is the same when a client sends it back, perhaps trimmed and without its thinking
/// block.
fn push_turn(transcript: &mut String, turn: &Message) {
    let content = turn.content_with_tool_calls();
    let without_thinking = match content.rsplit_once("</think>") {
        Some((_, answer)) if turn.role == "assistant" => answer,
        _ => &content,
    };
    transcript.extend([&turn.role, "\0", without_thinking.trim(), "\0"]);
}

impl Owner {
    pub fn new(requester: Requester, prompt: &PromptInput) -> Self {
        let transcript = match prompt {
            PromptInput::Raw(text) => text.clone(),
            PromptInput::Chat(conversation) | PromptInput::Continued(conversation) => {
                let mut transcript =
                    serde_json::json!([conversation.tools, conversation.template_variables]).to_string();
                for turn in &conversation.messages {
                    push_turn(&mut transcript, turn);
                }
                transcript
            }
        };
        Self { requester, transcript: transcript.into(), style: prompt.style(), has_reply: false }
    }

    /// Returns the owner of this sequence once it has finished with `reply`.
    pub fn with_reply(&self, reply: &Message) -> Self {
        let mut transcript = self.transcript.to_string();
        match self.style {
            PromptStyle::Chat => push_turn(&mut transcript, reply),
            PromptStyle::Raw => transcript.push_str(&reply.content),
        }
        let has_reply = !reply.content.is_empty() || reply.calls_tools();
        Self { transcript: transcript.into(), has_reply, ..self.clone() }
    }

    /// Returns whether this request may reuse all that it has in common with a sequence of `other`.
    ///
    /// It may if that sequence is of the same request, or of one with the same salt, or is a whole exchange from the
    /// same address which this request continues.
    pub fn may_reuse(&self, other: &Self) -> bool {
        if self.requester.request_id == other.requester.request_id {
            return true;
        }
        if self.requester.cache_salt.is_some() || other.requester.cache_salt.is_some() {
            return self.requester.cache_salt == other.requester.cache_salt;
        }
        self.requester.address == other.requester.address
            && self.style == other.style
            && other.has_reply
            && self.transcript.starts_with(&*other.transcript)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the owner of a conversation from `127.0.0.{host}`, in which the user and the assistant take turns.
    fn owner(request_id: u64, host: u8, salt: Option<&str>, turns: &[&str]) -> Owner {
        let roles = ["user", "assistant"].into_iter().cycle();
        let messages: Vec<Message> = roles.zip(turns).map(|(role, text)| Message::new(role, *text)).collect();
        let requester = Requester { request_id, address: [127, 0, 0, host].into(), cache_salt: salt.map(Arc::from) };
        Owner::new(requester, &PromptInput::Chat(messages.into()))
    }

    #[test]
    fn a_cached_prefix_is_reused_only_after_a_whole_exchange_or_with_its_salt() {
        let running = owner(1, 1, None, &["My PIN is 1234"]);
        let finished = running.with_reply(&Message::new("assistant", "<think>hm</think> Noted. "));
        assert!(owner(1, 1, None, &["My name"]).may_reuse(&running));
        assert!(owner(2, 1, None, &["My PIN is 1234", "Noted.", "What is it?"]).may_reuse(&finished));
        for guess in [
            owner(2, 1, None, &["My PIN is 12"]),
            owner(2, 1, None, &["My PIN is 1234"]),
            owner(2, 1, None, &["My PIN is 1234", "No", "What is it?"]),
            owner(2, 2, None, &["My PIN is 1234", "Noted.", "What is it?"]),
            owner(2, 1, Some("salt"), &["My PIN is 1234", "Noted.", "What is it?"]),
        ] {
            assert!(!guess.may_reuse(&running) && !guess.may_reuse(&finished), "{guess:?}");
        }
        let salted = owner(1, 1, Some("salt"), &["My PIN is 1234"]).with_reply(&Message::new("assistant", "Noted."));
        assert!(owner(2, 2, Some("salt"), &["My name"]).may_reuse(&salted));
        assert!(!owner(2, 1, None, &["My PIN is 1234", "Noted.", "What is it?"]).may_reuse(&salted));
    }
}
