//! `doctor`.

use serde_json::json;

use crate::api::doctor::{Check, run_checks};
use crate::backend::{self, DefaultBackend, DeviceInfo};
use crate::distributed::world;
use crate::util::error::{Error, Result};

pub fn doctor(json: bool) -> Result<String> {
    let devices = Vec::from_iter(backend::list_devices::<DefaultBackend>()?.into_iter().map(|(name, _)| name));
    let (checks, threads, ranks) = (run_checks()?, rayon::current_num_threads(), world().size);
    let line = |Check { name, error, tolerance, passed }: &Check| {
        format!("  {name:<44}{error:>8.1e}  {}\n", if *passed { "ok".into() } else { format!("over {tolerance:.0e}") })
    };
    let table = String::from_iter(checks.iter().map(line));
    if !checks.iter().all(|check| check.passed) {
        let remedy = "update the driver, or try another --device, a build without `fusion`, or one for the CPU";
        return Err(Error::failure(
            format!("the {} backend", DefaultBackend::describe()),
            format!("its results are wrong\n{}", table.trim_end()),
            remedy,
        ));
    }
    if json {
        let facts = json!({ "backend": DefaultBackend::describe(), "devices": devices, "threads": threads, "ranks": ranks, "checks": checks });
        return Ok(format!("{facts}\n"));
    }
    let devices =
        String::from_iter(devices.iter().enumerate().map(|(index, name)| format!("Device {index}  {name}\n")));
    let mpi = if cfg!(feature = "mpi") { ranks.to_string() } else { "1; this build has no MPI".into() };
    Ok(format!(
        "Backend   {}\n{devices}Threads   {threads}\nRanks     {mpi}\nRelative errors:\n{table}All is well.\n",
        DefaultBackend::describe()
    ))
}
