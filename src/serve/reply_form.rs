//! The form that a request gives to its replies: thoughts, a schema and tool calls. It yields the grammar that they are
//! generated under, and the parser that takes them apart again.

use super::error::ApiError;
use super::request::{CompletionRequest, Endpoint};
use super::tool_choice::ToolChoice;
use crate::api::prompt::PromptInput;
use crate::data::thinking::Thinking;
use crate::data::{ReplyParser, Tokenizer, ToolCallFormat, ToolCallParser};
use crate::generate::{JsonGrammar, ReplyRules, ToolCallRules};

pub struct ReplyForm<'a> {
    request: &'a CompletionRequest,
    tokenizer: &'a Tokenizer,
    /// The start of the reply, or `None` after a raw prompt.
    prefill: Option<&'a str>,
    thinking: Thinking,
    tool_use: Option<ToolUse<'a>>,
}

struct ToolUse<'a> {
    choice: &'a ToolChoice,
    format: ToolCallFormat,
}

impl<'a> ReplyForm<'a> {
    /// `input` is the request's first prompt, as the model gets it.
    pub fn new(
        request: &'a CompletionRequest,
        input: &PromptInput,
        prefill: &'a str,
        tokenizer: &'a Tokenizer,
    ) -> Result<Self, ApiError> {
        let thinking = match input {
            PromptInput::Raw(_) => Thinking::Off,
            PromptInput::Chat(conversation) => tokenizer.thinking_after(conversation, prefill),
            PromptInput::Continued(conversation) => {
                let last = conversation.messages.len() - 1;
                tokenizer.thinking_after(&conversation.before(last), &conversation.messages[last].content)
            }
        };
        let mut tool_use = None;
        if let Some(choice) = &request.tool_choice {
            if !tokenizer.template.renders_tools() {
                let problem = "have no place in this model's chat template; leave them out";
                return Err(ApiError::invalid_field("tools", problem));
            }
            let Some(format) = tokenizer.template.tool_call_format() else {
                let problem = "cannot be used, since this model's chat template writes calls in a format that \
                    Temper cannot read; leave them out";
                return Err(ApiError::invalid_field("tools", problem));
            };
            tool_use = Some(ToolUse { choice, format });
        }
        Ok(Self { request, tokenizer, prefill: input.conversation().map(|_| prefill), thinking, tool_use })
    }

    /// Returns `None` if the replies are free.
    pub fn grammar(&self, eos_token_ids: &[u32]) -> Result<Option<JsonGrammar>, ApiError> {
        let schema = self.request.schema.as_ref();
        let (param, location) = match (schema, &self.tool_use) {
            (Some(_), None) => ("response_format", "`response_format`"),
            (Some(_), Some(_)) => ("response_format", "`response_format` or `tools`"),
            (None, Some(tool_use)) if tool_use.choice.needs_grammar() => ("tools", "`tools`"),
            (None, _) => return Ok(None),
        };
        let tool_calls = self.tool_use.as_ref().map(|ToolUse { choice, format }| ToolCallRules {
            format,
            tools: &choice.tools,
            is_required: choice.is_required,
            is_parallel: choice.is_parallel,
        });
        let rules = ReplyRules { thinking: self.thinking, schema, tool_calls };
        let grammar = JsonGrammar::new(&rules, self.prefill, self.tokenizer, eos_token_ids, location);
        grammar.map(Some).map_err(|error| ApiError::from(error).with_param(param))
    }

    /// Returns `None` for the endpoint whose replies are plain text.
    pub fn into_parser(self) -> Option<ReplyParser> {
        if self.request.endpoint == Endpoint::Text {
            return None;
        }
        let tool_calls =
            self.tool_use.map(|ToolUse { choice, format }| ToolCallParser::new(format, choice.tools.clone()));
        Some(ReplyParser { starts_in_thoughts: self.thinking == Thinking::OpenedByPrompt, tool_calls })
    }
}
