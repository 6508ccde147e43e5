//! One split as prompts that a model can be put to.

use std::fmt::Display;
use std::path::Path;

use rayon::prelude::*;
use serde::Serialize;

use super::{Example, Split, Task};
use crate::adapter::{Overlay, Usage};
use crate::backend::Kernels;
use crate::data::{Message, Tokenizer};
use crate::error::{Error, Result};
use crate::files::write_atomically;
use crate::generate::{Choices, Reply, Request, Rules, Sampling, generate};
use crate::monitor::Monitor;
use crate::pretrained::{ModelFiles, Pretrained};
use crate::random::{Stream, stream};

pub struct Exam<'a> {
    task: &'a Task<'a>,
    pub examples: &'a [Example],
    pub prompts: Vec<Vec<u32>>,
    pub rules: Rules,
    max_new_tokens: usize,
    /// Of a prompt and its reply together.
    max_length: usize,
}

/// A reply with its verdict, as saved in a run's outputs.
#[derive(Debug, Clone, Serialize)]
pub struct Graded<'a> {
    pub input: &'a str,
    pub target: &'a str,
    pub text: String,
    pub answer: Option<String>,
    pub score: f64,
}

pub fn mean_score(graded: &[Graded]) -> f64 {
    graded.iter().map(|row| row.score).sum::<f64>() / graded.len() as f64
}

/// Writes JSON lines that `temper eval --predictions` reads.
pub fn save_outputs(path: &Path, graded: &[Graded]) -> Result<()> {
    let lines: String = graded.iter().map(|row| format!("{}\n", serde_json::json!(row))).collect();
    write_atomically(path, lines.as_bytes())
}

impl Usage {
    pub fn messages(&self, input: &str) -> Vec<Message> {
        let system = self.system.iter().map(|system| Message::new("system", system));
        system.chain([Message::new("user", self.user_turn(input))]).collect()
    }

    /// The prefill as it goes into the prompt. A space before a label is part of the label's first token.
    pub fn reply_start(&self) -> &str {
        if self.labels.is_empty() { &self.prefill } else { self.prefill.trim_end_matches(' ') }
    }

    pub fn choices(
        &self,
        raw: bool,
        tokenizer: &Tokenizer,
        end_tokens: &[u32],
        place: &str,
    ) -> Result<Option<Choices>> {
        let prefill = Some(&self.prefill[..]).filter(|_| !raw);
        (!self.labels.is_empty()).then(|| Choices::new(&self.labels, prefill, tokenizer, end_tokens, place)).transpose()
    }
}

/// Refuses a prompt that is empty, or leaves fewer than `reply` of `limit` tokens.
pub fn check_length(prompt: &[u32], reply: usize, limit: usize, place: &dyn Display, remedy: &str) -> Result<()> {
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

impl<'a> Exam<'a> {
    /// Tokenises the whole split, so that a row that cannot be used is found before any work is done.
    pub fn new(task: &'a Task<'a>, split: Split, files: &ModelFiles, sampling: Sampling) -> Result<Self> {
        let (examples, usage, tokenizer) = (task.require(split)?, task.usage(), &files.tokenizer);
        let choices =
            usage.choices(false, tokenizer, &files.architecture.end_tokens, &task.config.place("task.labels"))?;
        let room = choices.as_ref().map_or(1, Choices::longest);
        let (max_length, remedy) = match (task.config.settings.train.max_length, files.architecture.context) {
            (wanted, context) if wanted < context => (wanted, "shorten the row, or raise `train.max_length`"),
            (_, context) => {
                (context, "shorten the row; the limit is the model's context, which `train.max_length` cannot raise")
            }
        };
        let prompts = examples.par_iter().map(|example| {
            let prompt = tokenizer.encode_chat(&usage.messages(&example.input), usage.reply_start(), &example.place)?;
            check_length(&prompt, room, max_length, &example.place, remedy).map(|()| prompt)
        });
        // Collected twice so that the error is that of the first bad row, whichever thread met one first.
        let prompts = prompts.collect::<Vec<_>>().into_iter().collect::<Result<_>>()?;
        let rules = Rules { sampling, min_new_tokens: 0, stop: usage.stop, choices };
        Ok(Self { task, examples, prompts, rules, max_new_tokens: usage.max_new_tokens.unwrap_or(room), max_length })
    }

    /// The most tokens that a prompt and its reply can come to.
    pub fn longest(&self) -> usize {
        self.prompts.iter().map(Vec::len).max().unwrap_or(0).saturating_add(self.max_new_tokens).min(self.max_length)
    }

    /// A reply for each row named, drawn from the stream beside it.
    pub fn reply<B: Kernels>(
        &self,
        model: &Pretrained<B>,
        overlay: &Overlay<B>,
        draws: impl Iterator<Item = (usize, Stream)>,
        monitor: &dyn Monitor,
    ) -> Result<Vec<Reply>> {
        let requests = draws.map(|(row, stream)| {
            let prompt = &self.prompts[row];
            Request { prompt, max_new_tokens: self.max_new_tokens.min(self.max_length - prompt.len()), stream }
        });
        generate(&model.decoder, &model.tokenizer, overlay, &self.rules, requests.collect(), monitor)
    }

    pub fn grade(&self, rows: impl Iterator<Item = usize>, replies: Vec<Reply>) -> Vec<(Reply, Graded<'a>)> {
        let graded = replies.into_iter().zip(rows).map(|(reply, row)| {
            let graded = self.task.grade(&self.examples[row], reply.text.clone());
            (reply, graded)
        });
        graded.collect()
    }

    /// Every row, once.
    pub fn evaluate<B: Kernels>(
        &self,
        model: &Pretrained<B>,
        overlay: &Overlay<B>,
        monitor: &dyn Monitor,
    ) -> Result<Vec<Graded<'a>>> {
        let draws = (0..self.examples.len())
            .map(|row| (row, stream(self.task.config.settings.seed, "evaluation", &[row as u64])));
        let replies = self.reply(model, overlay, draws, monitor)?;
        Ok(self.grade(0.., replies).into_iter().map(|(_, graded)| graded).collect())
    }
}
