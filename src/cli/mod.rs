//! The command line: the only place that prints or exits. It is not part of the library's interface.

mod arguments;
mod doctor;
mod eval;
mod experts;
mod export;
mod flags;
mod generate;
mod init;
mod inspect;
mod physics;
mod routing;
mod score;
mod serve;
mod signals;
mod terminal;
mod text;
mod train;

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::Duration;

use arguments::{Arguments, Command};
use clap::{CommandFactory, Parser};
use physics::Physics;
use terminal::Terminal;

use crate::backend::{self, DefaultBackend, DeviceInfo};
use crate::distributed::{DistributedRuntime, is_main_process, local_group, world};
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::monitor::Monitor;

/// How long another rank keeps its error to itself. If rank 0 has the same one, it ends the job meanwhile, and it is told once.
const GRACE: Duration = Duration::from_secs(3);

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    backend::keep_freed_memory();
    let terminal = Terminal::new();
    if let Err(cause) = signals::listen_if_first_process() {
        terminal.warning(&format!("as process 1, Temper will not hear Ctrl-C or SIGTERM: {cause}"));
    }
    let job = join_job(&arguments.command);
    let (job, result) = match job {
        Ok(job) => (job, catch_unwind(AssertUnwindSafe(|| run(arguments, &terminal))).unwrap_or_else(|_| Err(fault()))),
        Err(error) => (None, Err(error)),
    };
    terminal.clear();
    let Err(error) = result.and_then(|output| if is_main_process() { print(&output) } else { Ok(()) }) else {
        return ExitCode::SUCCESS;
    };
    let label = match (error.kind(), world().rank) {
        (ErrorKind::Interrupted, _) => String::new(),
        (_, 0) => "error: ".to_owned(),
        (_, rank) => {
            std::thread::sleep(GRACE);
            format!("error: on rank {rank}, ")
        }
    };
    terminal.say(&format!("{label}{error}"));
    let status = if error.kind() == ErrorKind::Input { 2 } else { 1 };
    job.map_or(status.into(), |job| job.abort(status))
}

/// Joins the other processes that a launcher has started, unless each of them is to run `command` by itself.
fn join_job(command: &Command) -> Result<Option<DistributedRuntime>> {
    match command {
        // These neither divide their work nor write a file.
        Command::Inspect(_) | Command::Serve(_) | Command::Completions { .. } => Ok(None),
        Command::Physics(Physics::Waves(arguments)) if arguments.plot.is_none() => Ok(None),
        // These divide their work if they can. Their results are printed, or go to a file that is new for each process.
        Command::Doctor { .. } | Command::Generate(_) | Command::Score(_) => DistributedRuntime::join_if_possible(),
        Command::Eval(arguments) if arguments.outputs.is_none() => DistributedRuntime::join_if_possible(),
        _ => DistributedRuntime::join(),
    }
}

/// After a panic, whose own message has been printed.
fn fault() -> Error {
    let remedy = "on a GPU, check its memory and run `temper doctor`; otherwise please report the message above";
    Error::failure(format!("the {} backend", DefaultBackend::describe()), "the work broke off", remedy)
}

/// The cores that this process may use, but no more than its share of the machine's.
fn usual_threads() -> usize {
    if local_group().size == 1 {
        return 0;
    }
    let mut system = sysinfo::System::new();
    system.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
    (system.cpus().len() / local_group().size).clamp(1, std::thread::available_parallelism().map_or(1, usize::from))
}

/// Returns what goes to standard output.
fn run(arguments: Arguments, terminal: &Terminal) -> Result<String> {
    let threads = arguments.threads.map_or_else(usual_threads, usize::from);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(16 << 20);
    pool.build_global().map_err(|cause| Error::failure("--threads", cause, "ask for fewer threads"))?;
    arguments.device.into_iter().for_each(backend::choose_device);
    match &arguments.command {
        Command::Eval(arguments) => arguments.division.arrange()?,
        Command::Generate(arguments) => arguments.division.arrange()?,
        Command::Score(arguments) => arguments.division.arrange()?,
        Command::Train(_) | Command::Physics(Physics::Train(_)) | Command::Doctor { .. } => {}
        _ if world().size > 1 => {
            let problem = "this command is the work of one process, and several would write the same files";
            return Err(Error::input("mpirun", problem, "run it without a launcher"));
        }
        _ => {}
    }
    match arguments.command {
        Command::Train(arguments) => train::train(&arguments, terminal),
        Command::Eval(arguments) => eval::eval(&arguments, terminal),
        Command::Generate(arguments) => generate::generate(&arguments, terminal),
        Command::Score(arguments) => score::score(&arguments, terminal),
        Command::Inspect(arguments) => inspect::inspect(&arguments, terminal),
        Command::Export(arguments) => export::export(&arguments, terminal),
        Command::Routing(command) => routing::routing(&command, terminal),
        Command::Physics(command) => physics::physics(&command, terminal),
        Command::Doctor { json } => doctor::doctor(json),
        Command::Init(arguments) => init::init(&arguments, terminal),
        Command::Serve(arguments) => serve::serve(arguments, terminal),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "temper", &mut script);
            Ok(String::from_utf8_lossy(&script).into_owned())
        }
        Command::Mix(arguments) => experts::mix(&arguments, terminal),
        Command::Classifier(arguments) => train::classifier(&arguments, terminal),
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
