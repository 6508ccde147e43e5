//! Fragments of HTML. Text becomes [`Html`] only by being escaped.

use std::fmt::{self, Display};

use super::plot::Figure;

/// The most characters that are shown of a text from a data set or from a model.
const MAX_EXCERPT_CHARS: usize = 700;

/// Markup that is safe to put into a page. Fragments are joined by collecting them.
#[derive(Debug, Clone, Default)]
pub struct Html(String);

/// The colour of a table's cell.
#[derive(Debug, Clone, Copy)]
pub enum Tint {
    /// Blue.
    Good,
    /// Orange.
    Bad,
}

impl Html {
    /// Escapes `text`.
    pub fn text(text: impl Display) -> Self {
        let mut escaped = String::new();
        for character in text.to_string().chars() {
            match character {
                '&' | '<' | '>' | '"' | '\'' => escaped += &format!("&#{};", character as u32),
                '\n' | '\t' => escaped.push(character),
                // Marks that change the direction of writing could disguise what stands around them.
                '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => escaped.extend(character.escape_default()),
                _ if character.is_control() => escaped.extend(character.escape_default()),
                _ => escaped.push(character),
            }
        }
        Self(escaped)
    }

    /// Escapes the start of a text that may be long.
    pub fn excerpt(text: &str) -> Self {
        match text.char_indices().nth(MAX_EXCERPT_CHARS) {
            Some((end, _)) => Self::text(format!("{} …", &text[..end])),
            None => Self::text(text),
        }
    }

    /// Puts this fragment into an element. `tag` is its name, and may go on with attributes.
    pub fn wrap_in(self, tag: &'static str) -> Self {
        let name = tag.split(' ').next().unwrap_or(tag);
        Self(format!("<{tag}>{self}</{name}>"))
    }

    /// Puts this fragment into a table's cell, which has the colour of `tint`. Its `intensity` is from 0 to 1.
    pub fn tinted_cell(self, intensity: f64, tint: Tint) -> Self {
        let rgb = match tint {
            Tint::Good => "0,114,178",
            Tint::Bad => "213,94,0",
        };
        let alpha = 0.6 * intensity.sqrt();
        Self(format!(r#"<td style="background:rgba({rgb},{alpha:.2})">{self}</td>"#))
    }

    /// Draws `figure` as inline SVG.
    pub fn figure(figure: &Figure) -> Self {
        Self(figure.svg()).wrap_in("figure")
    }
}

impl FromIterator<Self> for Html {
    fn from_iter<I: IntoIterator<Item = Self>>(fragments: I) -> Self {
        Self(fragments.into_iter().map(|Self(markup)| markup).collect())
    }
}

impl Display for Html {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub fn paragraph(text: impl Display) -> Html {
    Html::text(text).wrap_in("p")
}

/// Returns a block that shows `text`, with its spacing kept.
pub fn preformatted(text: &str) -> Html {
    Html::text(text).wrap_in("pre")
}

/// Returns a table that scrolls sideways if it is too wide. `tag` is `table`, with any class. Each of `rows` is a row's
/// cells, already in their `th` or `td` elements.
pub fn table<T: Display>(
    tag: &'static str,
    headings: impl IntoIterator<Item = T>,
    rows: impl IntoIterator<Item = Html>,
) -> Html {
    let header: Html = headings.into_iter().map(|heading| Html::text(heading).wrap_in("th")).collect();
    let rows: Html = [header].into_iter().chain(rows).map(|cells| cells.wrap_in("tr")).collect();
    rows.wrap_in(tag).wrap_in(r#"div class="wide""#)
}

/// Returns the cells of a table's row: `name`, with spaces for its underscores, and then `values`.
pub fn number_row(name: &str, values: impl IntoIterator<Item = f64>) -> Html {
    let heading = Html::text(name.replace('_', " ")).wrap_in("th");
    let cells = values.into_iter().map(|value| Html::text(format_number(value)).wrap_in("td"));
    [heading].into_iter().chain(cells).collect()
}

/// Formats a number with three decimals, or in scientific notation if it is large.
pub fn format_number(value: f64) -> String {
    if value.abs() < 1e5 { format!("{value:.3}") } else { format!("{value:.2e}") }
}
