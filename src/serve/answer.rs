//! From the engine's events to the body of a response, whole or in chunks.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;

use super::engine::Event;
use super::refusal::Refusal;
use super::request::Endpoint;
use crate::data::Tokenizer;
use crate::generate::{DecodeConfig, Reply};

const CHUNK: &str = "chat.completion.chunk";

/// The replies to one request. Dropping it withdraws them.
pub struct Answer {
    pub route: Endpoint,
    /// The fields that every chunk repeats.
    pub heading: Value,
    pub events: UnboundedReceiver<(usize, Event)>,
    pub rules: Arc<DecodeConfig>,
    pub tokenizer: Arc<Tokenizer>,
    pub end_tokens: Arc<[u32]>,
    /// For each reply, the text that has been sent.
    pub sent: Vec<Option<String>>,
    pub unfinished: usize,
    /// Of the prompts, and of the replies that have ended.
    pub tokens: [usize; 2],
}

impl Answer {
    /// The next piece of text with its reply's index, and the whole reply if that was its last. `None` after all have ended.
    async fn piece(&mut self) -> Result<Option<(usize, String, Option<Reply>)>, Refusal> {
        while self.unfinished > 0 {
            let (index, event) = self.events.recv().await.ok_or_else(Refusal::stopping)?;
            let (text, reply) = match event {
                Event::Grown(tokens) => (self.rules.stable_prefix(&self.tokenizer, &tokens), None),
                Event::Ended(completion) => {
                    let reply = self.rules.decode_reply(&self.tokenizer, &self.end_tokens, completion?);
                    (self.unfinished, self.tokens[1]) = (self.unfinished - 1, self.tokens[1] + reply.token_ids.len());
                    (reply.text.clone(), Some(reply))
                }
            };
            let new = text.strip_prefix(self.sent[index].as_deref().unwrap_or_default()).unwrap_or_default();
            if !new.is_empty() || reply.is_some() {
                return Ok(Some((index, new.to_owned(), reply)));
            }
        }
        Ok(None)
    }

    /// The next reply to end.
    pub async fn reply(&mut self) -> Result<Option<(usize, Reply)>, Refusal> {
        Ok(self.piece().await?.and_then(|(index, _, reply)| Some((index, reply?))))
    }

    pub async fn whole(mut self) -> Result<Value, Refusal> {
        let mut choices = vec![Value::Null; self.unfinished];
        while let Some((index, reply)) = self.reply().await? {
            choices[index] =
                self.choice(index, "message", json!({ "role": "assistant", "content": reply.text }), Some(&reply));
        }
        Ok(self.body("chat.completion", choices, true))
    }

    /// `None` after the last.
    pub async fn chunk(&mut self) -> Result<Option<Value>, Refusal> {
        let Some((index, text, reply)) = self.piece().await? else { return Ok(None) };
        let mut delta = json!({ "content": text });
        if self.sent[index].is_none() {
            delta["role"] = "assistant".into();
        }
        self.sent[index].get_or_insert_default().push_str(&text);
        Ok(Some(self.body(CHUNK, vec![self.choice(index, "delta", delta, reply.as_ref())], false)))
    }

    pub fn usage_chunk(&self) -> Value {
        self.body(CHUNK, Vec::new(), true)
    }

    fn choice(&self, index: usize, key: &str, message: Value, reply: Option<&Reply>) -> Value {
        let (key, value) =
            if self.route == Endpoint::Chat { (key, message) } else { ("text", message["content"].clone()) };
        json!({ "index": index, key: value, "logprobs": null, "finish_reason": reply.map(|reply| reply.finish_reason) })
    }

    fn body(&self, of_chat: &str, choices: Vec<Value>, has_usage: bool) -> Value {
        let (mut body, [prompt, completion]) = (self.heading.clone(), self.tokens);
        body["object"] = if self.route == Endpoint::Chat { of_chat } else { "text_completion" }.into();
        body["choices"] = choices.into();
        if has_usage {
            body["usage"] = json!({ "prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion });
        }
        body
    }
}
