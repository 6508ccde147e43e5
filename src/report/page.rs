//! The report of a run: one page of titled sections, with no script and nothing to fetch.

use super::html::Html;

pub const REPORT_FILE: &str = "report.html";
const STYLESHEET: &str = include_str!("report.css");

/// A part of the page, with a heading and a link to it from the top.
#[derive(Clone)]
pub struct Section {
    title: String,
    body: Html,
}

impl Section {
    pub fn new(title: impl Into<String>, body: impl IntoIterator<Item = Html>) -> Self {
        Self { title: title.into(), body: body.into_iter().collect() }
    }
}

/// Returns the whole HTML document.
pub fn page(title: &str, sections: &[Section]) -> String {
    let title = Html::text(title);
    let mut links = String::new();
    let mut body = String::new();
    for (index, section) in sections.iter().enumerate() {
        let heading = Html::text(&section.title);
        links += &format!(r##"<a href="#s{index}">{heading}</a>"##);
        body += &format!("<section id=\"s{index}\"><h2>{heading}</h2>{}</section>\n", section.body);
    }
    format!(
        r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{STYLESHEET}</style></head>
<body><header><h1>{title}</h1><nav>{links}</nav></header>
<main>{body}</main></body></html>
"#
    )
}
