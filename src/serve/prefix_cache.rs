//! Which cached prefixes a request may reuse.
//!
//! A prompt that is found in the cache is answered sooner. If any common prefix counted, a client could find another's
//! prompt token by token, by timing its guesses. So a request reuses only what it can be shown to know already.

use std::net::IpAddr;
use std::sync::Arc;

use crate::api::Asked;
use crate::data::Message;

/// Finished sequences that stay cached, so that as many conversations can each reuse their history.
pub const CACHED_SEQUENCES: usize = 32;

/// Who sent a request.
#[derive(Debug, Clone, PartialEq)]
pub struct Sender {
    pub request: u64,
    pub address: IpAddr,
    /// A secret that the request's `cache_salt` gives.
    pub salt: Option<Arc<str>>,
}

/// Whose a sequence's tokens are.
#[derive(Debug, Clone)]
pub struct Owner {
    sender: Sender,
    /// The prompt as the client wrote it, and once the sequence has ended also its reply.
    transcript: Arc<str>,
    is_chat: bool,
    has_reply: bool,
}

/// A turn as a client sends it back: perhaps trimmed, and without its thinking block.
fn push_turn(transcript: &mut String, turn: &Message) {
    let text = turn.content_with_tool_calls("");
    let answer = text.rsplit("</think>").next().filter(|_| turn.role == "assistant").unwrap_or(&text);
    transcript.extend([&turn.role, "\0", answer.trim(), "\0"]);
}

impl Owner {
    pub fn new(sender: Sender, prompt: &Asked) -> Self {
        let transcript = match prompt {
            Asked::Raw(text) => text.clone(),
            Asked::Chat(conversation) | Asked::Continued(conversation) => {
                let mut transcript = serde_json::json!(conversation.tools).to_string();
                conversation.messages.iter().for_each(|turn| push_turn(&mut transcript, turn));
                transcript
            }
        };
        Self { sender, transcript: transcript.into(), is_chat: prompt.conversation().is_some(), has_reply: false }
    }

    pub fn with_reply(&self, reply: &str) -> Self {
        let mut transcript = self.transcript.to_string();
        if self.is_chat {
            push_turn(&mut transcript, &Message::new("assistant", reply));
        } else {
            transcript.push_str(reply);
        }
        Self { transcript: transcript.into(), has_reply: !reply.is_empty(), ..self.clone() }
    }

    /// Whether this request may reuse all that it has in common with a sequence of `other`: if that is of the same
    /// request, or of one with the same salt, or is a whole exchange from the same address which this one continues.
    pub fn may_reuse(&self, other: &Self) -> bool {
        let (own, others) = (&self.sender, &other.sender);
        if own.request == others.request {
            return true;
        }
        if own.salt.is_some() || others.salt.is_some() {
            return own.salt == others.salt;
        }
        own.address == others.address
            && self.is_chat == other.is_chat
            && other.has_reply
            && self.transcript.starts_with(&*other.transcript)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owner(request: u64, host: u8, salt: Option<&str>, turns: &[&str]) -> Owner {
        let turns = ["user", "assistant"].into_iter().cycle().zip(turns).map(|(role, text)| Message::new(role, *text));
        let sender = Sender { request, address: [127, 0, 0, host].into(), salt: salt.map(Arc::from) };
        Owner::new(sender, &Asked::Chat(Vec::from_iter(turns).into()))
    }

    #[test]
    fn only_a_whole_exchange_or_a_salt_opens_a_cached_prefix() {
        let running = owner(1, 1, None, &["My PIN is 1234"]);
        let ended = running.with_reply("<think>hm</think> Noted. ");
        assert!(owner(1, 1, None, &["My name"]).may_reuse(&running));
        assert!(owner(2, 1, None, &["My PIN is 1234", "Noted.", "What is it?"]).may_reuse(&ended));
        for guess in [
            owner(2, 1, None, &["My PIN is 12"]),
            owner(2, 1, None, &["My PIN is 1234"]),
            owner(2, 1, None, &["My PIN is 1234", "No", "What is it?"]),
            owner(2, 2, None, &["My PIN is 1234", "Noted.", "What is it?"]),
            owner(2, 1, Some("salt"), &["My PIN is 1234", "Noted.", "What is it?"]),
        ] {
            assert!(!guess.may_reuse(&running) && !guess.may_reuse(&ended), "{guess:?}");
        }
        let salted = owner(1, 1, Some("salt"), &["My PIN is 1234"]).with_reply("Noted.");
        assert!(owner(2, 2, Some("salt"), &["My name"]).may_reuse(&salted));
        assert!(!owner(2, 1, None, &["My PIN is 1234", "Noted.", "What is it?"]).may_reuse(&salted));
    }
}
