//! What `temper init` prints about the config that it has written.

use serde::Serialize;

use crate::cli::text::printable;
use crate::init::ColumnUse;

/// The most labels that the plain output lists.
const MAX_LISTED_LABELS: usize = 40;

#[derive(Default, Serialize)]
pub struct Report {
    /// The path of the config.
    pub config: String,
    pub summary: String,
    #[serde(skip)]
    pub config_text: String,
    pub columns: Vec<ColumnUse>,
    pub labels: Option<Vec<String>>,
    /// The first training row as the model will see it, under a line with its location.
    pub example: Option<String>,
    pub estimated_seconds: Option<f64>,
    pub next_command: String,
}

impl Report {
    pub fn to_text(&self) -> String {
        let mut text = format!("Wrote {} for {}:\n\n{}\n", self.config, self.summary, self.config_text);
        if !self.columns.is_empty() {
            text += &format!("{}\n", format_columns(&self.columns));
        }
        if let Some(labels) = &self.labels {
            let listed = labels[..labels.len().min(MAX_LISTED_LABELS)].join(", ");
            let others = labels.len().checked_sub(MAX_LISTED_LABELS).filter(|&count| count > 0);
            text += &format!(
                "The labels are {listed}{}.\n",
                others.map_or(String::new(), |count| format!(" and {count} more"))
            );
        }
        if let Some(example) = &self.example {
            text +=
                &format!("The model sees a row like this, and is trained on what stands between ⟦ and ⟧:\n{example}\n");
        }
        if let Some(seconds) = self.estimated_seconds {
            text += &format!("Training will take roughly {} on this machine.\n", format_roughly(seconds));
        }
        printable(&format!("{text}Look it over, and then:\n\n  {}\n", self.next_command))
    }
}

/// Returns a line for each column, with its role and the reason for it.
pub fn format_columns(columns: &[ColumnUse]) -> String {
    let name_of = |column: &ColumnUse| {
        if column.column.is_empty() { "(no name)".to_owned() } else { column.column.replace('\n', " ") }
    };
    let width = columns.iter().map(|column| name_of(column).chars().count()).max().unwrap_or(0).min(30);
    let mut text = "The columns are used as follows; --input and --target choose others.\n".to_owned();
    for column in columns {
        text += format!("  {:<9}  {:<width$}  {}", column.role, name_of(column), column.reason).trim_end();
        text.push('\n');
    }
    text
}

/// Rounds a duration as coarsely as an estimate deserves.
fn format_roughly(seconds: f64) -> String {
    let minutes = seconds / 60.0;
    match minutes {
        ..1.5 => "a minute or less".to_owned(),
        ..10.0 => format!("{minutes:.0} minutes"),
        ..90.0 => format!("{:.0} minutes", (minutes / 5.0).round() * 5.0),
        ..2880.0 => format!("{:.0} hours", minutes / 60.0),
        _ => format!("{:.0} days", minutes / 1440.0),
    }
}
