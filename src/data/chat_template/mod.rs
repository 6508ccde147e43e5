//! Jinja chat templates, rendered as `apply_chat_template` of `transformers` renders them.

mod frames;
mod jinja;
mod template;
pub mod template_variables;
#[cfg(test)]
mod tests;
pub(super) mod tool_call_format;
mod turn_spans;

pub use frames::Frames;
pub use template::{
    ChatTemplate, DEFAULT_TEMPLATE_NAME, PLACEHOLDER, PLAIN_TEMPLATE, TOOL_USE_TEMPLATE_NAME, combine_sources,
    example_tools,
};
pub use tool_call_format::{CallSyntax, ToolCallFormat};
