//! Jinja chat templates, rendered as `apply_chat_template` of `transformers` renders them.

mod frames;
mod jinja;
mod template;
#[cfg(test)]
mod tests;
mod turn_spans;

pub use frames::Frames;
pub use template::{
    ChatTemplate, DEFAULT_TEMPLATE_NAME, PLACEHOLDER, PLAIN_TEMPLATE, TOOL_USE_TEMPLATE_NAME, example_tools,
};
