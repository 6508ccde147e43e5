//! `temper doctor`.

use clap::Args;
use serde_json::json;

use crate::api::doctor::{Check, check_kernels, run_checks};
use crate::backend::{DefaultBackend, DeviceInfo};
use crate::distributed::world;
use crate::util::error::{Error, Result};

#[derive(Args)]
pub struct DoctorArgs {
    /// Also check each kernel by itself
    #[arg(long)]
    kernels: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &DoctorArgs) -> Result<String> {
    let devices: Vec<_> = DefaultBackend::detect_devices()?.into_iter().map(|detected| detected.kind).collect();
    let mut checks = run_checks()?;
    if arguments.kernels {
        checks.extend(check_kernels()?);
    }
    let backend = DefaultBackend::describe();
    let table: String = checks.iter().map(format_check).collect();
    if !checks.iter().all(|check| check.passed) {
        let problem = format!("its results are wrong\n{}", table.trim_end());
        let help = "update the driver, or try another --device or a build for the CPU";
        return Err(Error::failure(format!("the {backend} backend"), problem, help));
    }

    let threads = rayon::current_num_threads();
    let ranks = world().size;
    if arguments.json {
        let report =
            json!({ "backend": backend, "devices": devices, "threads": threads, "ranks": ranks, "checks": checks });
        return Ok(format!("{report}\n"));
    }
    let mut output = format!("Backend   {backend}\n");
    for (index, name) in devices.iter().enumerate() {
        output += &format!("Device {index}  {name}\n");
    }
    let ranks = if cfg!(feature = "mpi") { ranks.to_string() } else { "1; this build has no MPI".into() };
    output += &format!("Threads   {threads}\nRanks     {ranks}\nRelative errors:\n{table}All is well.\n");
    Ok(output)
}

fn format_check(check: &Check) -> String {
    let Check { name, error, tolerance, passed } = check;
    let verdict = if *passed { "ok".into() } else { format!("over {tolerance:.0e}") };
    format!("  {name:<44}{error:>8.1e}  {verdict}\n")
}
