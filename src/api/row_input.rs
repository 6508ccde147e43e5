//! What a model is asked, given a row of a file of inputs.

use super::generation_sweep::Prompting;
use super::prompt::PromptInput;
use crate::data::{MESSAGE_COLUMNS, Row, RowTemplate, TemplatePart, conversation_with_tools, read_messages};
use crate::util::error::{Error, Result};

/// Reads the input of one row. `templates` say how the inputs of the adapters were made of their training rows.
pub(crate) fn read_input(row: &Row, templates: &[RowTemplate], prompting: Prompting) -> Result<PromptInput> {
    let refuse = |problem: &str, help: &str| Err(Error::input(&row.location, problem, help));
    let has = |column: &str| row.get(column).is_some_and(|value| !value.is_null());
    let fits = |template: &&RowTemplate| {
        let columns = template.columns();
        columns.iter().all(|column| row.get(column).is_some()) && columns.into_iter().any(has)
    };
    let fill = |template: &RowTemplate| match &template.parts[..] {
        [TemplatePart::Column(column)] => row.text(column).map(PromptInput::Raw),
        _ => template.fill(row, "").map(PromptInput::Raw),
    };

    // The file that an adapter was trained from may have a `prompt` column that was not its input.
    if let [template] = templates
        && prompting == Prompting::AsTrained
        && fits(&template)
    {
        return fill(template);
    }
    if let Some(column) = MESSAGE_COLUMNS.into_iter().find(|column| has(column)) {
        if has("prompt") {
            return refuse("the row has both `prompt` and `messages`", "keep one of them");
        }
        if prompting == Prompting::Raw {
            return refuse("`messages` need the chat template", "leave out --raw, or give the row a `prompt`");
        }
        return Ok(PromptInput::Chat(conversation_with_tools(row, read_messages(row, column)?)?));
    }
    if has("prompt") {
        return row.text("prompt").map(PromptInput::Raw);
    }
    match (templates.iter().find(fits), templates) {
        (Some(template), _) => fill(template),
        (None, [template]) => {
            let help = format!(
                "give it one of them, or what the adapter was trained on: `{}`",
                template.columns().join("`, `")
            );
            refuse("the row has neither `prompt` nor `messages`", &help)
        }
        (None, _) => refuse("the row has neither `prompt` nor `messages`", "give it one of them"),
    }
}
