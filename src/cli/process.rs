//! The life of the process: its setup, the call of one command, and its output and exit status.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, Parser};

use super::arguments::{Arguments, Command};
#[cfg(feature = "physics")]
use super::physics::{self, Physics};
use super::terminal::Terminal;
use super::{
    bench, chat, classifier, compare, convert, doctor, eval, export, generate, init, inspect, mix, predict, routing,
    score, signals, sweep, train,
};
use crate::backend::{self, DefaultBackend, DeviceInfo};
use crate::distributed::{DistributedRuntime, is_main_process, local_group, world};
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::monitor::Monitor;

/// How long a rank other than 0 waits before it prints its error. If rank 0 has the same error, it ends the job
/// meanwhile, and the error is printed once.
const ERROR_DELAY: Duration = Duration::from_secs(3);
/// The stack of each thread that computes.
const STACK_BYTES: usize = 16 << 20;

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    silence_caught_panics();
    let arguments = Arguments::parse();
    backend::keep_freed_memory();
    let terminal = Terminal::new();
    if let Err(cause) = signals::listen_if_first_process() {
        terminal.warning(&format!("as process 1, Temper will not hear Ctrl-C or SIGTERM: {cause}"));
    }
    let runtime = match join_other_ranks(&arguments.command) {
        Ok(runtime) => runtime,
        Err(error) => return report(&error, &terminal).into(),
    };

    let result = catch_unwind(AssertUnwindSafe(|| run(arguments, &terminal))).unwrap_or_else(|_| Err(panic_error()));
    terminal.clear();
    let Err(error) = result.and_then(|output| print(&output)) else {
        return ExitCode::SUCCESS;
    };
    let status = report(&error, &terminal);
    match runtime {
        Some(runtime) => runtime.abort(status),
        None => status.into(),
    }
}

/// Prints `error`, and returns the exit status for it: 2 if the input was wrong, and otherwise 1.
fn report(error: &Error, terminal: &Terminal) -> u8 {
    let rank = world().rank;
    if error.kind() == ErrorKind::Interrupted {
        terminal.print_line(&error.to_string());
    } else if rank == 0 {
        terminal.print_line(&format!("error: {error}"));
    } else {
        std::thread::sleep(ERROR_DELAY);
        terminal.print_line(&format!("error: on rank {rank}, {error}"));
    }
    if error.kind() == ErrorKind::Input { 2 } else { 1 }
}

/// Returns the error that follows a panic, whose own message has been printed.
fn panic_error() -> Error {
    let help = "on a GPU, check its memory and run `temper doctor`; otherwise please report the message above";
    Error::failure(format!("the {} backend", DefaultBackend::describe()), "the work broke off", help)
}

/// Joins the other processes that an MPI launcher has started, unless each of them is to run `command` by itself.
fn join_other_ranks(command: &Command) -> Result<Option<DistributedRuntime>> {
    match command {
        // These neither divide their work nor write a file.
        Command::Inspect(_) | Command::Completions { .. } => Ok(None),
        #[cfg(feature = "serve")]
        Command::Serve(_) => Ok(None),
        #[cfg(feature = "physics")]
        Command::Physics(Physics::Waves(arguments)) if arguments.plot.is_none() => Ok(None),
        // These divide their work if they can. Their results are printed, or go to a file that is new for each process.
        Command::Doctor(_) | Command::Generate(_) | Command::Score(_) => DistributedRuntime::join_if_possible(),
        Command::Eval(arguments) if arguments.outputs.is_none() => DistributedRuntime::join_if_possible(),
        _ => DistributedRuntime::join(),
    }
}

/// Sets up threads, device and ranks, runs the command, and returns what goes to standard output.
fn run(arguments: Arguments, terminal: &Terminal) -> Result<String> {
    let num_threads = arguments.threads.map_or_else(default_num_threads, usize::from);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(num_threads).stack_size(STACK_BYTES);
    pool.build_global().map_err(|cause| Error::failure("--threads", cause, "ask for fewer threads"))?;
    if let Some(device) = arguments.device {
        backend::choose_device(device);
    }
    arrange_ranks(&arguments.command)?;

    match &arguments.command {
        Command::Init(arguments) => init::run(arguments, terminal),
        Command::Train(arguments) => train::run(arguments, terminal),
        Command::Predict(arguments) => predict::run(arguments, terminal, print),
        Command::Compare(arguments) => compare::run(arguments, terminal),
        Command::Sweep(arguments) => sweep::run(arguments, terminal),
        Command::Eval(arguments) => eval::run(arguments, terminal),
        Command::Generate(arguments) => generate::run(arguments, terminal),
        Command::Chat(arguments) => chat::run(arguments, terminal, print),
        Command::Score(arguments) => score::run(arguments, terminal),
        #[cfg(feature = "serve")]
        Command::Serve(arguments) => super::serve::run(arguments, terminal),
        Command::Inspect(arguments) => inspect::run(arguments, terminal),
        Command::Export(arguments) => export::run(arguments, terminal),
        Command::Routing(command) => routing::run(command, terminal),
        Command::Mix(arguments) => mix::run(arguments, terminal),
        Command::Classifier(arguments) => classifier::run(arguments, terminal),
        Command::Transfer(arguments) => convert::run_transfer(arguments, terminal),
        Command::Import(arguments) => convert::run_import(arguments, terminal),
        #[cfg(feature = "physics")]
        Command::Physics(command) => physics::physics(command, terminal),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Bench(arguments) => bench::run(arguments, terminal, print),
        Command::Completions { shell } => Ok(completions(*shell)),
    }
}

/// Returns the cores that this process may use, but no more than its share among the ranks on this machine. For a
/// process that is alone there it returns 0, which leaves the choice to `rayon`.
fn default_num_threads() -> usize {
    let local_ranks = local_group().size;
    if local_ranks == 1 {
        return 0;
    }
    let mut system = sysinfo::System::new();
    system.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    (system.cpus().len() / local_ranks).clamp(1, allowed)
}

/// Sets up the model parallelism that the command's flags ask for, or refuses several ranks for a command that needs
/// one.
fn arrange_ranks(command: &Command) -> Result<()> {
    match command {
        Command::Eval(arguments) => arguments.parallelism.init(),
        Command::Generate(arguments) => arguments.parallelism.init(),
        Command::Score(arguments) => arguments.parallelism.init(),
        // These have no such flags, and arrange the ranks themselves.
        Command::Train(_) | Command::Doctor(_) => Ok(()),
        #[cfg(feature = "physics")]
        Command::Physics(Physics::Train(_)) => Ok(()),
        _ if world().size > 1 => {
            let problem = "this command is the work of one process, and several would write the same files";
            Err(Error::input("mpirun", problem, "run it without a launcher"))
        }
        _ => Ok(()),
    }
}

fn completions(shell: clap_complete::Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "temper", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

/// Writes `output` to standard output on rank 0.
fn print(output: &str) -> Result<()> {
    if !is_main_process() {
        return Ok(());
    }
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(output.as_bytes()).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(()),
        // A reader such as `head` has seen all that it wants.
        Err(cause) if cause.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        Err(cause) => Err(Error::writing("standard output".as_ref(), &cause)),
    }
}

/// Hides the message of a panic that the library is about to catch and turn into an error.
fn silence_caught_panics() {
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        if !crate::util::panics::is_catching_panic() {
            default_hook(info);
        }
    }));
}
