//! The command line. It parses arguments, calls the library and prints, and is the only place that prints or exits.
//!
//! It is not part of the library's interface. Each command has a file with its flags and a function that returns what
//! goes to standard output.

mod arguments;
mod bench;
mod chat;
mod classifier;
mod compare;
mod convert;
mod doctor;
mod eval;
mod export;
mod flags;
mod generate;
mod init;
mod inspect;
mod mix;
#[cfg(feature = "physics")]
mod physics;
mod predict;
mod process;
mod routing;
mod score;
#[cfg(feature = "serve")]
mod serve;
mod signals;
mod sweep;
mod terminal;
mod text;
mod train;

pub use process::main;
