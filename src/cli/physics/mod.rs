//! `physics` and its commands.

mod arguments;

use std::path::Path;

pub use arguments::Physics;
use arguments::{Eval, Prepare, Waves};
use serde_json::json;

use super::terminal::Terminal;
use super::train::{TrainArgs, run_dir, start_mode};
use crate::config::ConfigFile;
use crate::config::RUN_CONFIG;
use crate::physics::config::{DataSettings, Units};
use crate::physics::data::{Splits, npz, split_file};
use crate::physics::eval::{EvalReport, FORECASTS, Mode, PROPAGATING, Stability, figures, jacobian};
use crate::physics::training::EVALUATION;
use crate::physics::{self, Config, host};
use crate::task::Split;
use crate::util::available;
use crate::util::error::{Error, Result, check_ranges};
use crate::util::files::{check_output_dir_is_empty, parent_dir, write_atomically};
use crate::util::monitor::Monitor;

/// Sources beyond this many are listed only in the files.
const LISTED_SOURCES: usize = 8;

pub fn physics(command: &Physics, terminal: &Terminal) -> Result<String> {
    match command {
        Physics::Prepare(arguments) => prepare(arguments, terminal),
        Physics::Train(arguments) => train(arguments, terminal),
        Physics::Eval(arguments) => eval(arguments, terminal),
        Physics::Waves(arguments) => waves(arguments),
        Physics::Export(arguments) => {
            let design = host::export(&arguments.run, &arguments.out)?;
            Ok(format!(
                "Wrote the network for {} levels to {}, with temper_physics.h and temper_physics.f90.\n\
                 `cargo build --release --example temper_physics` builds the library; see docs/physics-hosts.md.\n",
                design.num_levels(),
                arguments.out.display()
            ))
        }
    }
}

fn prepare(arguments: &Prepare, terminal: &Terminal) -> Result<String> {
    let &Prepare { validation_share, test_share, .. } = arguments;
    let [s, q] = arguments.units.clone().map(|pair| pair.map(Some)).unwrap_or_default();
    let mut settings = DataSettings {
        units: Units { s, q },
        train: arguments.input.clone(),
        validation_share,
        test_share,
        window: arguments.window.into(),
        ..DataSettings::default()
    };
    check_ranges(settings.ranges(), |key| {
        key.replace("data.train", "INPUT").replace("data.", "--").replace('_', "-").replace('.', " for ")
    })?;
    if let Some(path) = &arguments.mapping {
        let (mut document, text) = ConfigFile::open(path, "docs/physics-data.md")?;
        let mut table = document.parse_toml(&text)?;
        settings.variables = document.deserialize(&mut table)?;
    }
    check_output_dir_is_empty(&arguments.out)?;
    let splits = Splits::load(&settings, terminal)?;
    let layout =
        npz::Layout { is_compressed: arguments.compress, is_double: arguments.f64, has_start: !arguments.per_step };
    for (split, record) in splits.up_to(Split::Test) {
        let steps = (settings.window - 1).min(record.longest());
        let windows = record.windows(steps, arguments.stride.into()).len();
        let work = format!("writing {windows} {split} windows of {} states", steps + 1);
        available::check("--window", work, npz::bytes_to_write(record, windows, steps), "lower it, or raise --stride")?;
    }
    let mut output = format!("{}\n", splits.describe());
    for (split, record) in splits.up_to(Split::Test) {
        let steps = (settings.window - 1).min(record.longest());
        if steps + 1 < settings.window {
            terminal.warning(&format!("the {split} part has only {} states, so its windows are that short", steps + 1));
        }
        let (path, windows) = (split_file(&arguments.out, split), record.windows(steps, arguments.stride.into()));
        npz::write(&path, record, &windows, steps, layout)?;
        output += &format!("{}: {} windows of {} states\n", path.display(), windows.len(), steps + 1);
    }
    Ok(output)
}

pub fn load(path: &Path, overrides: &[String]) -> Result<Config> {
    Config::load(path, &Vec::from_iter(overrides.iter().map(String::as_str)))
}

fn train(arguments: &TrainArgs, terminal: &Terminal) -> Result<String> {
    let (config, out) = (load(&arguments.config.config, &arguments.config.set)?, run_dir(arguments));
    terminal.catch_interrupts();
    let (summary, findings) = physics::train_and_evaluate(&config, &out, start_mode(arguments.resume), terminal)?;
    Ok(format!(
        "\nKept step {} of {}, after {:.0} s.\n\n{}\nThe network is in {}, and the report is {}.\n",
        summary.best_step,
        summary.steps,
        summary.seconds,
        describe(&findings),
        out.display(),
        out.join(crate::report::REPORT_FILE).display()
    ))
}

fn eval(arguments: &Eval, terminal: &Terminal) -> Result<String> {
    let path = if arguments.run.is_dir() { arguments.run.join(RUN_CONFIG) } else { arguments.run.clone() };
    let (config, folder) = (load(&path, &arguments.set)?, parent_dir(&path));
    check_overrides(&arguments.set)?;
    let is_run = path.ends_with(RUN_CONFIG);
    let model = arguments.model.as_deref().or(is_run.then_some(folder)).ok_or_else(|| {
        Error::input(path.display(), "a config names no trained network", "give a run's folder, or add --model")
    })?;
    let free =
        (2..).map(|number| if is_run { folder } else { Path::new("runs") }.join(format!("{EVALUATION}-{number}")));
    let out = arguments.out.iter().cloned().chain(free.filter(|path| !path.exists())).next().unwrap_or_default();
    check_output_dir_is_empty(&out)?;
    let findings = physics::evaluate(&config, model, arguments.split, terminal)?;
    findings.save(&out)?;
    terminal.note(&format!("The plots and files are in {}", out.display()));
    Ok(if arguments.json { format!("{}\n", json!(findings)) } else { describe(&findings) })
}

/// Of an evaluation, for which the network is already made.
fn check_overrides(overrides: &[String]) -> Result<()> {
    let keys = Vec::from_iter(overrides.iter().filter_map(|text| Some(text.split_once('=')?.0.trim())));
    if let Some(key) = keys.iter().find(|key| !key.starts_with("data") && !key.starts_with("eval")) {
        let remedy = "set only keys of [data] and [eval], or train a network with this one";
        return Err(Error::input(format!("--set {key}"), "it cannot change a network that is trained", remedy));
    }
    Ok(())
}

fn waves(arguments: &Waves) -> Result<String> {
    if let Some(path) = arguments.plot.as_ref().filter(|path| path.symlink_metadata().is_ok()) {
        return Err(Error::input(path.display(), "it exists already", "remove it, or give --plot a new .svg file"));
    }
    let response = jacobian::read(&arguments.jacobian)?;
    let stability = response.seeing(arguments.input_levels.unwrap_or([usize::MAX; 2])).stability()?;
    if let Some(path) = &arguments.plot {
        write_atomically(path, figures::waves(&stability).svg().as_bytes())?;
    }
    Ok(if arguments.json { format!("{}\n", json!(stability)) } else { growth(&stability) })
}

fn growth(stability: &Stability) -> String {
    let mode = |mode: Option<Mode>| {
        mode.map_or("none".to_owned(), |Mode { growth_per_day, speed, wavelength_km }| {
            format!("{growth_per_day:+.4}  at {speed:.1} m/s and {wavelength_km:.0} km")
        })
    };
    format!(
        "Fastest linear growth, per day:\n  the column alone  {:+.4}\n  waves over {PROPAGATING} m/s  {}\n  slower modes      {}\n",
        stability.column_growth_per_day,
        mode(stability.wave),
        mode(stability.stationary)
    )
}

fn describe(findings: &EvalReport) -> String {
    let EvalReport { split, windows, leads, one_step, long_run, steady_run, .. } = findings;
    let number = |value: f64| if value.abs() < 1e4 { format!("{value:>9.3}") } else { format!("{value:>9.1e}") };
    let row = |name: &str, [s, q]: [f64; 2]| format!("  {:<16}{}{}", name.replace('_', " "), number(s), number(q));
    let r2 = |name: &str, r2: &[Option<f64>; 2]| row(name, r2.map(|r2| r2.unwrap_or(f64::NAN)));
    let mut lines = vec![format!("Mean absolute error over leads 1 to {leads}, on {windows} {split} windows:")];
    lines.push(format!("{:>27}{:>9}", "s (K)", "q (g/kg)"));
    lines.extend(FORECASTS.map(|name| row(name, findings.mean_error[name])));
    lines.extend(["R² of the apparent sources:".to_owned(), r2("all", &one_step.r2)]);
    if (2..=LISTED_SOURCES).contains(&one_step.r2_by_source.len()) {
        lines.extend(
            one_step
                .r2_by_source
                .iter()
                .map(|(source, own)| r2(&format!("source {}", source.to_string().escape_debug()), own)),
        );
    }
    let reference = one_step.rain[one_step.rain.len() - 1].name;
    lines.push(format!("Rain in mm/day, its share of negative steps, and its correlation with the {reference} rain:"));
    lines.extend(
        one_step.rain.iter().map(|rain| row(rain.name, [rain.mean, rain.negative_share]) + &number(rain.correlation)),
    );
    lines.push(format!("Long runs:\n  repeated forcing  {long_run}\n  mean forcing      {steady_run}"));
    format!("{}\n{}", lines.join("\n"), growth(&findings.stability))
}
