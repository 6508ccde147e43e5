//! The command line: the only place that prints or exits. It is not part of the library's interface.

mod arguments;
mod eval;
mod experts;
mod export;
mod generate;
mod inspect;
mod physics;
mod routing;
mod runs;
mod terminal;

use std::io::Write;
use std::process::ExitCode;

use arguments::{Arguments, Command};
use clap::Parser;
use terminal::Terminal;

use crate::backend;
use crate::error::{Error, ErrorKind, Result};

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    backend::keep_freed_memory();
    let terminal = Terminal::new();
    let result = run(arguments, &terminal);
    terminal.clear();
    match result.and_then(|output| print(&output)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let label = if error.kind() == ErrorKind::Interrupted { "" } else { "error: " };
            terminal.say(&format!("{label}{error}"));
            ExitCode::from(if error.kind() == ErrorKind::Input { 2 } else { 1 })
        }
    }
}

/// Returns what goes to standard output.
fn run(arguments: Arguments, terminal: &Terminal) -> Result<String> {
    let pool =
        rayon::ThreadPoolBuilder::new().num_threads(arguments.threads.map_or(0, usize::from)).stack_size(16 << 20);
    pool.build_global().map_err(|cause| Error::failure("--threads", cause, "ask for fewer threads"))?;
    match arguments.command {
        Command::Train(arguments) => runs::train(&arguments, terminal),
        Command::Eval(arguments) => eval::eval(&arguments, terminal),
        Command::Generate(arguments) => generate::generate(&arguments, terminal),
        Command::Score(arguments) => generate::score(&arguments, terminal),
        Command::Inspect(arguments) => inspect::inspect(&arguments, terminal),
        Command::Export(arguments) => export::export(&arguments, terminal),
        Command::Routing(command) => routing::routing(&command, terminal),
        Command::Physics(command) => physics::physics(&command, terminal),
        Command::Mix(arguments) => experts::mix(&arguments, terminal),
        Command::Classifier(arguments) => runs::classifier(&arguments, terminal),
        Command::Transfer(arguments) => experts::transfer(&arguments, terminal),
        Command::Import(arguments) => experts::import(&arguments, terminal),
    }
}

fn print(output: &str) -> Result<()> {
    match std::io::stdout().write_all(output.as_bytes()) {
        // A reader such as `head` has seen all that it wants.
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::writing("standard output".as_ref(), &cause))
        }
        _ => Ok(()),
    }
}
