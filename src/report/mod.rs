//! A page that shows a run, with no script and nothing to fetch. Any text becomes [`Html`] only by being escaped.

pub mod plot;
pub mod tensorboard;

use std::fmt::{self, Display};

use crate::report::plot::Figure;

pub const REPORT_FILE: &str = "report.html";
/// Of a text from data or from a model.
const MOST_CHARACTERS: usize = 700;

#[derive(Debug, Clone, Default)]
pub struct Html(String);

impl Html {
    pub fn text(text: impl Display) -> Self {
        let escape = |c: char| match c {
            '&' | '<' | '>' | '"' | '\'' => format!("&#{};", c as u32),
            // Marks that turn the direction of writing could disguise what stands around them.
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => c.escape_default().to_string(),
            _ if c.is_control() && !['\n', '\t'].contains(&c) => c.escape_default().to_string(),
            _ => c.to_string(),
        };
        Self(text.to_string().chars().map(escape).collect())
    }

    /// The start of a text that may be long.
    pub fn excerpt(text: &str) -> Self {
        text.char_indices()
            .nth(MOST_CHARACTERS)
            .map_or_else(|| Self::text(text), |(end, _)| Self::text(format!("{} …", &text[..end])))
    }

    /// Within an element, which may have attributes after its name.
    pub fn wrap_in(self, tag: &'static str) -> Self {
        Self(format!("<{tag}>{}</{}>", self.0, tag.split(' ').next().unwrap_or(tag)))
    }

    /// A table's cell, tinted by a share from 0 to 1.
    pub fn tinted_cell(self, share: f64, is_good: bool) -> Self {
        let colour = if is_good { "0,114,178" } else { "213,94,0" };
        Self(format!(r#"<td style="background:rgba({colour},{:.2})">{}</td>"#, 0.6 * share.sqrt(), self.0))
    }

    pub fn figure(figure: &Figure) -> Self {
        Self(figure.svg()).wrap_in("figure")
    }
}

impl FromIterator<Self> for Html {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        Self(parts.into_iter().map(|part| part.0).collect())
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

pub fn preformatted(text: &str) -> [Html; 1] {
    [Html::text(text).wrap_in("pre")]
}

/// `tag` is `table`, with any class. Each row is its cells, already in their elements.
pub fn table<T: Display>(
    tag: &'static str,
    heads: impl IntoIterator<Item = T>,
    rows: impl IntoIterator<Item = Html>,
) -> Html {
    let heads = Html::from_iter(heads.into_iter().map(|head| Html::text(head).wrap_in("th")));
    Html::from_iter([heads].into_iter().chain(rows).map(|row| row.wrap_in("tr")))
        .wrap_in(tag)
        .wrap_in(r#"div class="wide""#)
}

/// A row with a name and some numbers.
pub fn number_row(name: &str, values: impl IntoIterator<Item = f64>) -> Html {
    let cells = values.into_iter().map(|value| Html::text(format_number(value)).wrap_in("td"));
    [Html::text(name.replace('_', " ")).wrap_in("th")].into_iter().chain(cells).collect()
}

pub fn format_number(value: f64) -> String {
    if value.abs() < 1e5 { format!("{value:.3}") } else { format!("{value:.2e}") }
}

#[derive(Clone)]
pub struct Section {
    title: String,
    body: Html,
}

impl Section {
    pub fn new(title: impl Into<String>, parts: impl IntoIterator<Item = Html>) -> Self {
        Self { title: title.into(), body: parts.into_iter().collect() }
    }
}

pub fn page(title: &str, sections: &[Section]) -> String {
    let (title, mut links, mut body) = (Html::text(title), String::new(), String::new());
    for (index, section) in sections.iter().enumerate() {
        let heading = Html::text(&section.title);
        links += &format!(r##"<a href="#s{index}">{heading}</a>"##);
        body += &format!("<section id=\"s{index}\"><h2>{heading}</h2>{}</section>\n", section.body);
    }
    format!(
        "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>{title}</title><style>{}</style></head>\n<body><header><h1>{title}</h1><nav>{links}</nav></header>\n<main>{body}</main></body></html>\n",
        include_str!("report.css")
    )
}
