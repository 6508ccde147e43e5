//! The outputs that show a run to a person: an HTML page, its plots, and TensorBoard's event files.

mod html;
mod page;
pub mod plot;
pub mod tensorboard;

pub use html::{Html, Tint, format_number, number_row, paragraph, preformatted, table};
pub use page::{REPORT_FILE, Section, page};
