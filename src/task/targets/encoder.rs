//! Tokenises one example with its reference answer, whatever its length.

use crate::adapter::PromptFormat;
use crate::config::TaskKind;
use crate::data::{Sample, TemplateIssues};
use crate::generate::{AssistantFormat, ChoiceTrie};
use crate::pretrained::ModelFiles;
use crate::task::definition::Task;
use crate::task::example::Example;
use crate::util::error::Result;

pub struct SampleEncoder<'a> {
    task: &'a Task<'a>,
    files: &'a ModelFiles,
    prompt_format: PromptFormat,
    /// The tokens of the labels, in a `choice` task.
    choices: Option<ChoiceTrie>,
    /// How a target is written as an assistant's turn. It is `None` for conversations and plain text.
    assistant_format: Option<AssistantFormat<'a>>,
}

impl<'a> SampleEncoder<'a> {
    pub fn new(task: &'a Task<'a>, files: &'a ModelFiles) -> Result<Self> {
        let prompt_format = task.prompt_format();
        let assistant_format = if task.settings.kind.has_inputs() {
            let location = task.config.location("model.source");
            let prefill = Some(prompt_format.prefill.as_str());
            Some(AssistantFormat::new(prefill, &files.tokenizer, &files.config.eos_token_ids, &location)?)
        } else {
            None
        };
        Ok(Self { task, files, prompt_format, choices: task.choices(files)?, assistant_format })
    }

    /// Returns the whole example as a sample, with what the chat template got wrong about it.
    ///
    /// The sample is empty if the example has no reference answer.
    pub fn encode(&self, example: &Example) -> Result<(Sample, TemplateIssues)> {
        let tokenizer = &self.files.tokenizer;
        let location = &example.row.location;
        let sample = if let Some(conversation) = example.conversation() {
            if conversation.last_trained_reply().is_none() {
                Sample::default()
            } else if self.task.settings.kind == TaskKind::Text {
                self.with_trained_eos(tokenizer.encode_raw(
                    &conversation.messages,
                    self.task.always_add_bos,
                    location,
                )?)
            } else {
                return tokenizer.encode_sample(
                    &conversation,
                    self.masks_prompt(),
                    &self.files.config.eos_token_ids,
                    location,
                );
            }
        } else if let Some(assistant_format) = &self.assistant_format {
            self.encode_input_and_target(example, assistant_format)?
        } else {
            Sample::trained_from(1, tokenizer.encode_document(&example.input, location)?)
        };
        Ok((sample, TemplateIssues::default()))
    }

    /// Does what [`Self::encode`] does for the rejected side of a pair. The sample is empty for any other example.
    pub fn encode_rejected(&self, example: &Example) -> Result<(Sample, TemplateIssues)> {
        let Some(conversation) = example.rejected_conversation() else { return Ok(Default::default()) };
        self.files.tokenizer.encode_sample(&conversation, true, &self.files.config.eos_token_ids, &example.row.location)
    }

    fn masks_prompt(&self) -> bool {
        self.task.config.settings.method.mask_prompt
    }

    fn encode_input_and_target(&self, example: &Example, assistant_format: &AssistantFormat) -> Result<Sample> {
        if example.target.is_empty() {
            return Ok(Sample::default());
        }
        let location = &example.row.location;
        let conversation = self.prompt_format.conversation(&example.input);
        let prefill = self.prompt_format.effective_prefill();
        let prompt = self.files.tokenizer.encode_chat_unbounded(&conversation, prefill, location)?;
        let reply = match self.choices.as_ref().and_then(|choices| choices.reply(&example.target)) {
            Some(label_tokens) => label_tokens.to_vec(),
            None => assistant_format.encode_reply(&example.target, location)?,
        };
        let first_trained = if self.masks_prompt() { prompt.len() } else { 1 };
        Ok(Sample::trained_from(first_trained, [prompt, reply].concat()))
    }

    /// Appends a trained EOS token to `sample`, unless it already ends with one.
    fn with_trained_eos(&self, sample: Sample) -> Sample {
        let Sample { mut tokens, mut loss_mask } = sample;
        // The tokenizer's own EOS token is preferred, if the model stops at it.
        let model_eos_ids = &self.files.config.eos_token_ids;
        let tokenizer_eos = self.files.tokenizer.eos_token_id.filter(|token| model_eos_ids.contains(token));
        if let Some(eos) = tokenizer_eos.or(model_eos_ids.first().copied()) {
            let ends_with_trained_eos = tokens.last() == Some(&eos) && loss_mask.last() == Some(&true);
            if !ends_with_trained_eos {
                tokens.push(eos);
                loss_mask.push(true);
            }
        }
        Sample::new(tokens, loss_mask)
    }
}
