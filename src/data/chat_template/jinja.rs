//! The Jinja environment of `transformers`, with limits on a template's work and output.

use std::io::{self, Write};
use std::sync::LazyLock;

use jiff::civil::Date;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State};
use regex::Regex;
use serde_json::{Map, Value};

use crate::data::python_json::JsonFormat;
use crate::util::limits;

const TEMPLATE_NAME: &str = "chat";

/// How deeply a value given to `tojson` may be nested. It is twice what a row may have, since the arguments of a tool
/// call are JSON within JSON.
const MAX_JSON_DEPTH: usize = 256;

/// A template that is ready to render.
#[derive(Clone)]
pub struct CompiledTemplate {
    environment: Environment<'static>,
}

/// Why a template did not render.
pub enum RenderError {
    /// It used up [`limits::TEMPLATE_FUEL`].
    OutOfFuel,
    /// It raised an exception, or did something invalid.
    Failed(Error),
}

impl CompiledTemplate {
    /// Compiles a template. It can read the `variables`, and its `strftime_now` formats `date`.
    pub fn new(source: &str, variables: &Map<String, Value>, date: Date) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(limits::TEMPLATE_FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        for (name, value) in variables {
            environment.add_global(name.clone(), Serde(value));
        }
        environment.add_filter("tojson", tojson);
        environment.add_function("raise_exception", |message: String| Err::<String, _>(invalid_operation(message)));
        environment.add_function("strftime_now", move |state: &State, format: String| {
            // A few bytes of format may pad to hundreds.
            state.consume_fuel(format.len() as u64)?;
            jiff::fmt::strtime::format(format, date.at(0, 0, 0, 0)).map_err(invalid_operation)
        });
        environment.add_template_owned(TEMPLATE_NAME, replace_generation_tags(source))?;
        Ok(Self { environment })
    }

    /// Renders into `output`, and fails once that is longer than [`limits::MAX_RENDERED_BYTES`].
    pub fn render(&self, context: minijinja::Value, output: &mut Vec<u8>) -> Result<(), RenderError> {
        let template = self.environment.get_template(TEMPLATE_NAME).map_err(RenderError::Failed)?;
        match template.render_captured_to(context, LimitedWriter(output)) {
            Ok(_) => Ok(()),
            Err(error) if is_out_of_fuel(&error) => Err(RenderError::OutOfFuel),
            Err(error) => Err(RenderError::Failed(error)),
        }
    }
}

/// Turns `{% generation %}` blocks into `{% with %}` blocks, which do nothing. `transformers` uses them to mark the
/// assistant's tokens, and Jinja itself does not know them.
fn replace_generation_tags(source: &str) -> String {
    static GENERATION_TAG: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("a valid pattern"));
    GENERATION_TAG.replace_all(source, "${1}with${2}").into_owned()
}

fn invalid_operation(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn is_out_of_fuel(error: &Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<Error>());
    error.kind() == ErrorKind::OutOfFuel || cause.is_some_and(is_out_of_fuel)
}

/// A writer that accepts nothing more once it is over the limit.
struct LimitedWriter<'a>(&'a mut Vec<u8>);

impl Write for LimitedWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() as u64 > limits::MAX_RENDERED_BYTES { Ok(0) } else { self.0.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The `tojson` filter of `transformers`, which unlike Jinja's own leaves `<`, `>`, `&` and `'` unescaped.
fn tojson(state: &State, value: minijinja::Value, kwargs: Kwargs) -> Result<String, Error> {
    let indent: Option<u8> = kwargs.get("indent")?;
    let mut format = JsonFormat::with_indent(indent.map(usize::from));
    format.sort_keys = kwargs.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    format.ensure_ascii = kwargs.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    if let Some(separators) = kwargs.get::<Option<Vec<String>>>("separators")?
        && let Ok([item_separator, key_separator]) = <[String; 2]>::try_from(separators)
    {
        format.item_separator = item_separator;
        format.key_separator = key_separator;
    }
    consume_fuel_for_json(state, &format, &value, 0)?;
    let value = serde_json::to_value(value).map_err(invalid_operation)?;
    Ok(format.dumps(&value))
}

/// Consumes the fuel for writing a value before any of it is written. A template can put one list into another many
/// times over at almost no cost, so a cheap value can stand for a huge text.
fn consume_fuel_for_json(
    state: &State,
    format: &JsonFormat,
    value: &minijinja::Value,
    depth: usize,
) -> Result<(), Error> {
    const FUEL_PER_VALUE: u64 = 8;
    const BYTES_PER_FUEL: u64 = 4;
    if depth > MAX_JSON_DEPTH {
        return Err(invalid_operation("a value's nesting is over the limit"));
    }
    let layout_bytes = format.item_separator.len() + format.key_separator.len() + format.indent.unwrap_or(0) * depth;
    let text_bytes = value.as_str().map_or(0, str::len);
    state.consume_fuel(FUEL_PER_VALUE + (text_bytes + layout_bytes) as u64 / BYTES_PER_FUEL)?;
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            for item in value.try_iter()? {
                consume_fuel_for_json(state, format, &item, depth + 1)?;
            }
        }
        ValueKind::Map => {
            for key in value.try_iter()? {
                consume_fuel_for_json(state, format, &key, depth + 1)?;
                consume_fuel_for_json(state, format, &value.get_item(&key)?, depth + 1)?;
            }
        }
        _ => {}
    }
    Ok(())
}
