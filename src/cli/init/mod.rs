//! `temper init`.

mod arguments;
mod command;
mod question;
mod report;

pub use arguments::InitArgs;
pub use command::run;
