//! TOML text with comments, which a serialiser cannot write.

/// The width that a line is padded to before its comment.
const COMMENT_COLUMN: usize = 26;

/// Builds TOML line by line, with the comments lined up.
#[derive(Default)]
pub struct TomlWriter {
    text: String,
}

impl TomlWriter {
    /// Adds a line that is all comment.
    pub fn comment(&mut self, comment: &str) {
        self.text += &format!("# {comment}\n");
    }

    pub fn section(&mut self, name: &str) {
        self.text += &format!("\n[{name}]\n");
    }

    pub fn key(&mut self, name: &str, value: impl Into<toml::Value>) {
        self.text += &format!("{name} = {}\n", one_line(value.into()));
    }

    pub fn key_with_comment(&mut self, name: &str, value: impl Into<toml::Value>, comment: &str) {
        self.line_with_comment(&format!("{name} = {}", one_line(value.into())), comment);
    }

    /// Adds a key that is commented out, for the user to fill in.
    pub fn placeholder_key(&mut self, name: &str, placeholder: &str, comment: &str) {
        self.line_with_comment(&format!("# {name} = \"{placeholder}\""), comment);
    }

    pub fn finish(self) -> String {
        self.text
    }

    fn line_with_comment(&mut self, line: &str, comment: &str) {
        self.text += &format!("{line:<COMMENT_COLUMN$}  # {comment}\n");
    }
}

/// Writes a value without a line break. JSON's strings are valid in TOML, apart from the one character DEL.
fn one_line(value: toml::Value) -> String {
    match value.as_str() {
        Some(text) if text.contains('\n') => serde_json::Value::from(text).to_string().replace('\u{7f}', "\\u007f"),
        _ => value.to_string(),
    }
}
