//! One split as prompts that a model can be put to.

use super::graders::thinking;
use super::{Example, Split, Task, check_prompt_length};
use crate::adapter::ActiveAdapters;
use crate::adapter::value_heads::IlqlDecoding;
use crate::backend::TransformerOps;
use crate::config::TaskKind;
use crate::data::{Sample, Tokenizer};
use crate::generate::{
    AssistantFormat, ChoiceTrie, Completion, DecodeConfig, Reply, Request, SamplingParams, generate,
};
use crate::pretrained::{ModelFiles, Pretrained};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;
use crate::util::random::{SeededRng, stream};

pub struct PromptSet<'a> {
    pub task: &'a Task<'a>,
    pub examples: &'a [Example],
    /// Empty for a conversation that is only judged and that the model's context has no room for.
    pub prompts: Vec<Vec<u32>>,
    /// Each target as a reply, after [`Self::add_references`].
    pub target_tokens: Vec<Vec<u32>>,
    pub decode_config: DecodeConfig,
    /// With the template that wrote the prompts, whose closing token also ends a reply.
    tokenizer: Tokenizer,
    max_new_tokens: usize,
    /// Of a prompt and its reply together.
    max_length: usize,
    /// Whether the chat template opens a thinking block for the reply to close.
    opens_thinking: bool,
}

/// One reply that is wanted.
#[derive(Clone)]
pub struct RolloutRequest {
    pub row: usize,
    /// Of the overlay.
    pub adapter_id: u32,
    pub rng: SeededRng,
}

impl RolloutRequest {
    /// For judging a model. If it samples, every model gets the same random numbers for a row.
    pub fn for_evaluation(row: usize, seed: u64) -> Self {
        Self { row, adapter_id: 0, rng: stream(seed, "judgement", &[row as u64]) }
    }
}

impl<'a> PromptSet<'a> {
    /// Tokenises the whole split, so that a row that cannot be used is found before any work is done.
    pub fn new(task: &'a Task<'a>, split: Split, files: &ModelFiles, sampling: SamplingParams) -> Result<Self> {
        let (examples, usage, tokenizer) = (task.require_examples(split)?, task.prompt_format(), &files.tokenizer);
        let choices = task.choices(files)?;
        let room = choices.as_ref().map_or(1, ChoiceTrie::max_reply_len);
        let is_lenient = (task.settings.kind == TaskKind::Chat && task.is_supervised()) || task.is_ilql();
        let (max_length, remedy) = match (task.config.settings.train.max_length, files.config.max_position_embeddings) {
            (wanted, context) if wanted < context && !is_lenient => {
                (wanted, "shorten the row, or raise `train.max_length`")
            }
            (_, context) => {
                (context, "shorten the row; the limit is the model's context, which `train.max_length` cannot raise")
            }
        };
        let prompt = |example: &Example| {
            let asked = match &example.conversation {
                Some(talk) => talk.before(talk.last_trained_reply().unwrap_or(talk.messages.len())),
                None => usage.conversation(&example.input),
            };
            let place = &example.row.location;
            let prompt = match task.settings.kind {
                TaskKind::Text => {
                    tokenizer.try_encode_raw(&asked.messages, task.opens_with_start, place)?.map(|sample| sample.tokens)
                }
                _ if asked.messages.is_empty() && is_lenient => Some(Vec::new()),
                _ => tokenizer.try_encode_chat(&asked, usage.effective_prefill(), place)?,
            };
            let checked = match prompt {
                Some(prompt) => check_prompt_length(&prompt, room, max_length, place, remedy).map(|()| prompt),
                None => {
                    let context = files.config.max_position_embeddings;
                    let problem =
                        format!("the prompt is too long: it has more tokens than the model's context of {context}");
                    Err(Error::input(place, problem, "shorten the row; `train.max_length` cannot raise that limit"))
                }
            };
            match checked {
                Err(_) if is_lenient => Ok(Vec::new()),
                checked => checked,
            }
        };
        let prompts = Sample::encode_all(examples, |example| Ok((Sample::trained_from(1, prompt(example)?), ())))?;
        let prompts = prompts.into_iter().map(|(sample, ())| sample.tokens).collect();
        let opening = tokenizer.template.render(&usage.conversation("a"), true, &"").unwrap_or_default();
        let opens_thinking = task.settings.kind != TaskKind::Text
            && choices.is_none()
            && opening.trim_end().ends_with(thinking::OPEN)
            && !usage.prefill.contains(thinking::CLOSE);
        let min_new_tokens = usage.min_new_tokens.unwrap_or(0);
        let rules = DecodeConfig { sampling, min_new_tokens, stop: usage.stop, choices, ..DecodeConfig::default() };
        Ok(Self {
            task,
            examples,
            prompts,
            target_tokens: Vec::new(),
            decode_config: rules,
            tokenizer: tokenizer.clone(),
            max_new_tokens: usage.max_new_tokens.unwrap_or(room),
            max_length,
            opens_thinking,
        })
    }

    pub fn set_ilql_decoding(&mut self, decoding: &IlqlDecoding) {
        let &IlqlDecoding { beta, temperature, top_k, .. } = decoding;
        (self.decode_config.beta, self.decode_config.sampling) =
            (beta, SamplingParams { temperature, top_k, top_p: None });
        self.decode_config.transitions.clone_from(&decoding.transitions);
    }

    /// The rows that have a prompt.
    pub fn rows_with_prompt(&self) -> Vec<usize> {
        (0..self.prompts.len()).filter(|&row| !self.prompts[row].is_empty()).collect()
    }

    /// The most tokens that a prompt and its reply can come to.
    pub fn max_sequence_length(&self) -> usize {
        self.prompts.iter().map(Vec::len).max().unwrap_or(0).saturating_add(self.max_new_tokens).min(self.max_length)
    }

    /// Tokenises the targets as replies. Where more may follow an answer, they have no end token.
    pub fn tokenize_targets(&mut self, files: &ModelFiles) -> Result<()> {
        let (settings, end_tokens) = (&self.task.settings, &files.config.eos_token_ids);
        let prefill = settings.prefill.as_deref().unwrap_or_default();
        let is_whole = self.decode_config.choices.is_some() || (prefill.is_empty() && settings.pattern.is_none());
        let form = AssistantFormat::new(
            Some(prefill),
            &files.tokenizer,
            end_tokens,
            &self.task.config.location("model.source"),
        )?;
        for (example, prompt) in self.examples.iter().zip(&self.prompts) {
            let place = example.row.location.to_string();
            if example.target.is_empty() {
                return Err(Error::input(
                    place,
                    "the row has no reference answer",
                    "give it a target, or set `method.fitness` to \"score\"",
                ));
            }
            let mut tokens = form.encode_reply(&example.target, &place)?;
            tokens.truncate(tokens.len() - usize::from(!is_whole));
            check_prompt_length(
                prompt,
                tokens.len(),
                self.max_length,
                &place,
                "shorten the row, or raise `train.max_length`",
            )?;
            self.target_tokens.push(tokens);
        }
        Ok(())
    }

    pub fn requests(&self, draws: &[RolloutRequest]) -> Vec<Request<'_>> {
        let requests = draws.iter().cloned().map(|RolloutRequest { row, adapter_id: member, rng: stream }| {
            let prompt = &self.prompts[row];
            Request {
                prompt,
                max_new_tokens: self.max_new_tokens.min(self.max_length - prompt.len()),
                rng: stream,
                adapter_id: member,
            }
        });
        requests.collect()
    }

    /// The ranks share out the draws.
    pub fn generate<B: TransformerOps>(
        &self,
        model: &Pretrained<B>,
        overlay: &ActiveAdapters<B>,
        draws: &[RolloutRequest],
        monitor: &dyn Monitor,
    ) -> Result<Vec<Reply>> {
        let replies =
            generate(&model.decoder, &self.tokenizer, overlay, &self.decode_config, &self.requests(draws), monitor)?;
        Ok(replies.into_iter().map(|reply| self.with_open_tag(reply)).collect())
    }

    /// As the grader reads it.
    pub fn decode_completion<B: TransformerOps>(&self, model: &Pretrained<B>, completion: Completion) -> Reply {
        self.with_open_tag(self.decode_config.decode_reply(
            &self.tokenizer,
            &model.decoder.config.eos_token_ids,
            completion,
        ))
    }

    /// A reply that never closes the template's thinking block gets that block's tag, or a grader would take it for an answer.
    fn with_open_tag(&self, mut reply: Reply) -> Reply {
        if self.opens_thinking && !reply.text.contains(thinking::CLOSE) {
            reply.text.insert_str(0, thinking::OPEN);
        }
        reply
    }

    /// Each reply with the row that it answers.
    pub fn pair_with_examples<'b>(
        &self,
        draws: &[RolloutRequest],
        replies: &'b [Reply],
    ) -> Vec<(&'a Example, &'b str)> {
        draws.iter().zip(replies).map(|(draw, reply)| (&self.examples[draw.row], &reply.text[..])).collect()
    }
}
