//! Variables that a user gives to a chat template, such as `enable_thinking`.
//!
//! Those of a run become defaults in the template's own source. They then go wherever the template goes: into the
//! adapter, a resumed run and every export.

use serde_json::{Map, Value};

/// The variables that come from the conversation itself.
const RESERVED_NAMES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];
const HEADER: &str = "{#- Temper: the variables that this model was trained with. #}\n";
const ASSIGNMENT_START: &str = "{%- set ";

/// Returns what is wrong with the first of the `variables` that cannot be given to a template.
pub fn find_problem(variables: &Map<String, Value>) -> Option<String> {
    for name in variables.keys() {
        let has_valid_start = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
        if !has_valid_start || !name.chars().all(is_name_char) {
            return Some(format!("{name:?} is no name of a variable"));
        }
        if RESERVED_NAMES.contains(&name.as_str()) {
            return Some(format!("`{name}` comes from the conversation, and cannot be set"));
        }
    }
    None
}

/// Returns a warning for each of the `variables` that a template's `source` never mentions.
pub fn unused_warnings(source: &str, variables: &Map<String, Value>) -> Vec<String> {
    let is_unused = |name: &&String| !source.split(|c| !is_name_char(c)).any(|word| word == *name);
    let warn = |name| format!("the chat template does not read the variable `{name}`, so it has no effect");
    variables.keys().filter(is_unused).map(warn).collect()
}

/// Returns `source` with these defaults for its `variables`. A caller's own values still take their place.
pub fn with_defaults(source: &str, variables: &Map<String, Value>) -> String {
    let mut preamble = HEADER.to_owned();
    for (name, value) in variables {
        // The JSON of what TOML can hold is valid in Jinja too.
        preamble += &format!("{ASSIGNMENT_START}{name} = {name} | default({value}) %}}\n");
    }
    preamble + source
}

/// Makes the defaults of [`with_defaults`] hold whatever the caller gives. llama.cpp needs that, since it always passes
/// an `enable_thinking` of its own.
pub fn fix_defaults(source: &str) -> String {
    let mut fixed = String::new();
    let mut is_in_preamble = false;
    for line in source.split_inclusive('\n') {
        if is_in_preamble
            && let Some((name, _)) = line.strip_prefix(ASSIGNMENT_START).and_then(|rest| rest.split_once(' '))
        {
            fixed += &line.replacen(&format!("= {name} | default("), "= (", 1);
        } else {
            is_in_preamble = line.ends_with(HEADER);
            fixed += line;
        }
    }
    fixed
}

fn is_name_char(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}
