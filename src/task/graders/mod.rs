//! Graders, which give a reply its score. [`Grader`] picks one of them by the kind of task.

mod code;
mod command;
mod grade;
mod grader;
pub mod items;
mod math;
mod multiple_choice;
mod patterns;
pub mod text_overlap;
mod words;

pub use grade::Grade;
pub use grader::Grader;
