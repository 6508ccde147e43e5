//! The tokenised prompts of one split, and the generation of replies to them.

use super::definition::{SKIP_BAD_ROWS_HELP, Task};
use super::example::Example;
use super::labelled::LabelPrediction;
use super::prompting::check_prompt_length;
use super::splits::Split;
use crate::adapter::classification_head::ClassificationHead;
use crate::adapter::value_heads::IlqlDecoding;
use crate::adapter::{ActiveAdapters, PromptFormat};
use crate::backend::{SamplingParams, TransformerOps};
use crate::config::TaskKind;
use crate::data::thinking::{self, Thinking};
use crate::data::{Sample, Tokenizer};
use crate::generate::{
    AssistantFormat, ChoiceTrie, Completion, DecodeConfig, FinishReason, HeadInput, Reply, Request, generate,
    head_completion, head_logits, score_labels,
};
use crate::pretrained::{ModelFiles, Pretrained};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;
use crate::util::random::{SeededRng, stream};

const RAISE_MAX_LENGTH_HELP: &str = "shorten the row, or raise `train.max_length`";

/// The prompts of one split, with the settings under which a model replies to them.
pub struct PromptSet<'a> {
    pub task: &'a Task<'a>,
    pub examples: &'a [Example],
    /// The tokens of each example's prompt. They are empty for a conversation that is only evaluated, and that leaves
    /// no room for a reply in the model's context.
    pub prompts: Vec<Vec<u32>>,
    /// The tokens of each example's target as a reply. This is empty until [`Self::tokenize_targets`] is called.
    pub target_tokens: Vec<Vec<u32>>,
    pub decode_config: DecodeConfig,
    /// The tokenizer with the chat template that wrote the prompts, whose end-of-turn token also ends a reply.
    tokenizer: Tokenizer,
    max_new_tokens: usize,
    /// The most tokens in a prompt and its reply together.
    max_length: usize,
    /// Whether the chat template opens a thinking block, which the reply has to close.
    prompt_opens_thinking: bool,
}

/// A request for one reply to one prompt of a [`PromptSet`].
#[derive(Clone)]
pub struct RolloutRequest {
    /// The index of the prompt.
    pub row: usize,
    /// Which of the active adapters replies.
    pub adapter_id: u32,
    /// The source of the random numbers with which the reply is sampled.
    pub rng: SeededRng,
}

impl RolloutRequest {
    /// Returns the request with which a model is evaluated on `row`.
    ///
    /// If replies are sampled, every model gets the same random numbers for a row.
    pub fn for_evaluation(row: usize, seed: u64) -> Self {
        Self { row, adapter_id: 0, rng: stream(seed, "judgement", &[row as u64]) }
    }
}

impl<'a> PromptSet<'a> {
    /// Tokenises the whole split, so that a row that cannot be used is found before any work is done.
    pub fn new(task: &'a Task<'a>, split: Split, files: &ModelFiles, sampling: SamplingParams) -> Result<Self> {
        let examples = task.require_examples(split)?;
        let format = task.prompt_format();
        let choices = task.choices(files)?;
        let min_reply_length = choices.as_ref().map_or(1, ChoiceTrie::max_reply_len);

        let encoder = PromptEncoder::new(task, files, &format, min_reply_length);
        let prompts = encoder.encode_all(examples)?;
        let max_length = encoder.max_length;

        let location = task.config.location("task.schema");
        let json = format.json_grammar(false, &files.tokenizer, &files.config.eos_token_ids, &location)?;
        let is_constrained = choices.is_some() || json.is_some();
        let prompt_opens_thinking = task.settings.kind != TaskKind::Text
            && !is_constrained
            && !format.prefill.contains(thinking::OPEN_TAG)
            && files.tokenizer.thinking_after(&format.conversation("a"), &format.prefill) == Thinking::OpenedByPrompt;
        let decode_config = DecodeConfig {
            sampling,
            min_new_tokens: format.min_new_tokens.unwrap_or(0),
            stop: format.stop,
            choices,
            json,
            ..DecodeConfig::default()
        };
        Ok(Self {
            task,
            examples,
            prompts,
            target_tokens: Vec::new(),
            decode_config,
            tokenizer: files.tokenizer.clone(),
            max_new_tokens: format.max_new_tokens.unwrap_or(min_reply_length),
            max_length,
            prompt_opens_thinking,
        })
    }

    /// Has replies sampled with ILQL's settings: its advantage weight, temperature, top-k and transition mask.
    pub fn set_ilql_decoding(&mut self, decoding: &IlqlDecoding) {
        let config = &mut self.decode_config;
        config.beta = decoding.beta;
        config.sampling = SamplingParams { temperature: decoding.temperature, top_k: decoding.top_k, top_p: None };
        config.transitions.clone_from(&decoding.transitions);
    }

    /// Returns the indices of the rows that have a prompt, and so can be replied to.
    pub fn rows_with_prompt(&self) -> Vec<usize> {
        (0..self.prompts.len()).filter(|&row| !self.prompts[row].is_empty()).collect()
    }

    /// Returns the most tokens that a reply can come to.
    pub fn max_reply_length(&self) -> usize {
        self.max_new_tokens.min(self.max_length)
    }

    /// Returns the most tokens that a prompt and its reply can come to.
    pub fn max_sequence_length(&self) -> usize {
        let longest_prompt = self.prompts.iter().map(Vec::len).max().unwrap_or(0);
        longest_prompt.saturating_add(self.max_new_tokens).min(self.max_length)
    }

    /// Fills in [`Self::target_tokens`]. Where more text may follow an answer, its tokens have no EOS token.
    pub fn tokenize_targets(&mut self, files: &ModelFiles) -> Result<()> {
        let settings = &self.task.settings;
        let prefill = settings.prefill.as_deref().unwrap_or_default();
        let target_is_whole_reply =
            self.decode_config.choices.is_some() || (prefill.is_empty() && settings.pattern.is_none());
        let model_location = self.task.config.location("model.source");
        let assistant_format =
            AssistantFormat::new(Some(prefill), &files.tokenizer, &files.config.eos_token_ids, &model_location)?;

        for (example, prompt) in self.examples.iter().zip(&self.prompts) {
            let location = example.row.location.to_string();
            if example.target.is_empty() {
                let help = "give it a target, or set `method.fitness` to \"score\"";
                return Err(Error::input(location, "the row has no reference answer", help));
            }
            let mut tokens = assistant_format.encode_reply(&example.target, &location)?;
            if !target_is_whole_reply {
                tokens.pop();
            }
            check_prompt_length(prompt, tokens.len(), self.max_length, &location, RAISE_MAX_LENGTH_HELP)?;
            self.target_tokens.push(tokens);
        }
        Ok(())
    }

    /// Returns the scheduler's request for each rollout.
    pub fn requests(&self, rollouts: &[RolloutRequest]) -> Vec<Request<'_>> {
        let to_request = |rollout: &RolloutRequest| {
            let prompt = &self.prompts[rollout.row];
            Request {
                prompt,
                max_new_tokens: self.max_new_tokens.min(self.max_length - prompt.len()),
                rng: rollout.rng.clone(),
                adapter_id: rollout.adapter_id,
            }
        };
        rollouts.iter().map(to_request).collect()
    }

    /// Generates a reply for each rollout. The ranks share the work, and each of them gets all the replies.
    pub fn generate<B: TransformerOps>(
        &self,
        model: &Pretrained<B>,
        adapters: &ActiveAdapters<B>,
        rollouts: &[RolloutRequest],
        monitor: &dyn Monitor,
    ) -> Result<Vec<Reply>> {
        if let Some(head) = self.head_in(adapters) {
            let rows = rollouts.iter().map(|rollout| rollout.row);
            let mut replies = Vec::with_capacity(rollouts.len());
            for (logits, rollout) in self.head_logits(model, adapters, head, rows, monitor)?.iter().zip(rollouts) {
                let rng = &mut rollout.rng.clone();
                let completion = head_completion(&head.config, logits, &self.decode_config, &self.tokenizer, rng)?;
                replies.push(self.decode_completion(model, completion));
            }
            return Ok(replies);
        }
        let requests = self.requests(rollouts);
        let replies = generate(&model.decoder, &self.tokenizer, adapters, &self.decode_config, &requests, monitor)?;
        Ok(replies.into_iter().map(|reply| self.prepare_for_grading(reply)).collect())
    }

    /// Returns the labels that the model gives each row of a task with labels, and its logits for all of them.
    pub fn predict_labels<B: TransformerOps>(
        &self,
        model: &Pretrained<B>,
        adapters: &ActiveAdapters<B>,
        monitor: &dyn Monitor,
    ) -> Result<Vec<LabelPrediction>> {
        let rows = 0..self.examples.len();
        if let Some(head) = self.head_in(adapters) {
            let logits = self.head_logits(model, adapters, head, rows, monitor)?.into_iter();
            return Ok(logits.map(|logits| LabelPrediction::from_logits(logits, head.config.problem_type)).collect());
        }
        if let Some(choices) = &self.decode_config.choices {
            let scores = score_labels(&model.decoder, adapters, &self.prompts, choices, monitor)?;
            return Ok(scores.into_iter().map(LabelPrediction::from_scores).collect());
        }
        let rollouts: Vec<RolloutRequest> = rows.map(|row| RolloutRequest::for_evaluation(row, 0)).collect();
        let replies = self.generate(model, adapters, &rollouts, monitor)?;
        Ok(replies.iter().map(|reply| LabelPrediction::from_list(&reply.text, self.task.labels())).collect())
    }

    /// Returns the replies that [`Self::generate`] would give the rows of these `predictions`, if those decide them: when
    /// a single label is decoded greedily, and no value heads steer it.
    pub fn replies_of_predictions<B: TransformerOps>(
        &self,
        model: &Pretrained<B>,
        adapters: &ActiveAdapters<B>,
        predictions: &[LabelPrediction],
    ) -> Option<Vec<Reply>> {
        let choices = self.decode_config.choices.as_ref()?;
        if self.decode_config.sampling.temperature != 0.0 || adapters.value_heads.is_some() {
            return None;
        }
        let mut replies = Vec::with_capacity(predictions.len());
        for prediction in predictions {
            let [label] = prediction.labels[..] else { return None };
            let tokens = choices.reply(&self.task.labels()[label])?;
            replies.push(self.decode_completion(model, Completion::stopped(tokens.to_vec())));
        }
        Some(replies)
    }

    /// Returns the classification head that answers in place of generation, if one does.
    fn head_in<'b, B: TransformerOps>(&self, adapters: &'b ActiveAdapters<B>) -> Option<&'b ClassificationHead> {
        adapters.classification_head.as_deref().filter(|_| self.task.uses_head())
    }

    fn head_logits<B: TransformerOps>(
        &self,
        model: &Pretrained<B>,
        adapters: &ActiveAdapters<B>,
        head: &ClassificationHead,
        rows: impl Iterator<Item = usize>,
        monitor: &dyn Monitor,
    ) -> Result<Vec<Vec<f32>>> {
        let format = self.task.prompt_format();
        let mut inputs = Vec::new();
        for example in rows.map(|row| &self.examples[row]) {
            let text = format.user_message(&example.input);
            inputs.push(HeadInput::new(text, &head.config, &self.tokenizer, &example.row.location)?);
        }
        head_logits(&model.decoder, adapters, head, &Vec::from_iter(&inputs), monitor)
    }

    /// Decodes generated tokens to the reply that the grader reads.
    pub fn decode_completion<B: TransformerOps>(&self, model: &Pretrained<B>, completion: Completion) -> Reply {
        let reply = self.decode_config.decode_reply(&self.tokenizer, &model.decoder.config.eos_token_ids, completion);
        self.prepare_for_grading(reply)
    }

    fn prepare_for_grading(&self, mut reply: Reply) -> Reply {
        // Without its opening tag, a grader would take thinking that is never closed for an answer.
        if self.prompt_opens_thinking && !reply.text.contains(thinking::CLOSE_TAG) {
            reply.text.insert_str(0, thinking::OPEN_TAG);
        }
        // A limit of one token asks for a letter or a digit, so it cuts nothing off.
        if self.max_new_tokens == 1 {
            reply.finish_reason = FinishReason::Stop;
        }
        reply
    }

    /// Pairs the text of each reply with the example that it answers, which is the form that [`Task::grade`] takes.
    pub fn pair_with_examples<'b>(
        &self,
        rollouts: &[RolloutRequest],
        replies: &'b [Reply],
    ) -> Vec<(&'a Example, &'b str)> {
        rollouts
            .iter()
            .zip(replies)
            .map(|(rollout, reply)| (&self.examples[rollout.row], reply.text.as_str()))
            .collect()
    }
}

/// Tokenises prompts, and checks that each leaves room for a reply.
pub(super) struct PromptEncoder<'a> {
    task: &'a Task<'a>,
    files: &'a ModelFiles,
    format: &'a PromptFormat,
    /// The tokens that must be left for a reply.
    min_reply_length: usize,
    /// The most tokens in a prompt and its reply together.
    max_length: usize,
    /// Whether a prompt that does not fit becomes empty, rather than an error.
    skips_long_prompts: bool,
}

impl<'a> PromptEncoder<'a> {
    pub fn new(task: &'a Task<'a>, files: &'a ModelFiles, format: &'a PromptFormat, min_reply_length: usize) -> Self {
        // These methods never train on a generated reply, so only the model's context limits its length.
        let skips_long_prompts =
            (task.settings.kind == TaskKind::Chat && task.is_supervised()) || task.is_ilql() || task.has_pairs();
        let context_length = files.config.max_position_embeddings;
        let max_length =
            if skips_long_prompts { context_length } else { context_length.min(task.config.settings.train.max_length) };
        Self { task, files, format, min_reply_length, max_length, skips_long_prompts }
    }

    fn encode_all(&self, examples: &[Example]) -> Result<Vec<Vec<u32>>> {
        // The prompts pass through `Sample` for its parallel encoding, which avoids fragmenting the heap.
        self.files.tokenizer.expect_texts(examples.len());
        let mut prompts = Vec::with_capacity(examples.len());
        let encode = |example: &Example| Ok((Sample::trained_from(1, self.encode(example)?), ()));
        let bad_rows = Sample::encode_all(examples, encode, |_, sample, ()| {
            prompts.push(sample.tokens);
            Ok(())
        });
        bad_rows.refuse(Some(SKIP_BAD_ROWS_HELP))?;
        Ok(prompts)
    }

    pub fn encode(&self, example: &Example) -> Result<Vec<u32>> {
        let prompt = self.tokenize(example)?;
        match self.check_length(prompt, example) {
            Err(_) if self.skips_long_prompts => Ok(Vec::new()),
            result => result,
        }
    }

    /// Returns `None` if the prompt has more tokens than the model's context.
    fn tokenize(&self, example: &Example) -> Result<Option<Vec<u32>>> {
        let prompt = match example.conversation() {
            Some(conversation) => {
                conversation.before(conversation.last_trained_reply().unwrap_or(conversation.messages.len()))
            }
            None => self.format.conversation(&example.input),
        };
        let tokenizer = &self.files.tokenizer;
        let location = &example.row.location;
        if self.task.settings.kind == TaskKind::Text {
            let sample = tokenizer.try_encode_raw(&prompt.messages, self.task.always_add_bos, location)?;
            return Ok(sample.map(|sample| sample.tokens));
        }
        if prompt.messages.is_empty() && self.skips_long_prompts {
            return Ok(Some(Vec::new()));
        }
        tokenizer.try_encode_chat(&prompt, self.format.effective_prefill(), location)
    }

    fn check_length(&self, prompt: Option<Vec<u32>>, example: &Example) -> Result<Vec<u32>> {
        let location = &example.row.location;
        let context_length = self.files.config.max_position_embeddings;
        let Some(prompt) = prompt else {
            let problem =
                format!("the prompt is too long: it has more tokens than the model's context of {context_length}");
            return Err(Error::input(location, problem, "shorten the row; `train.max_length` cannot raise that limit"));
        };
        let help = if self.max_length < context_length {
            RAISE_MAX_LENGTH_HELP
        } else {
            "shorten the row; the limit is the model's context, which `train.max_length` cannot raise"
        };
        check_prompt_length(&prompt, self.min_reply_length, self.max_length, location, help)?;
        Ok(prompt)
    }
}
