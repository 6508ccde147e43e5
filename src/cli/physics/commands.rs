//! Runs each subcommand of `temper physics`, and returns what goes to standard output.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::arguments::{EvalArgs, ExportArgs, Physics, PrepareArgs, WavesArgs};
use super::text::{format_report, format_stability};
use crate::cli::terminal::Terminal;
use crate::cli::text::json_lines;
use crate::cli::train::{TrainArgs, run_dir, start_mode};
use crate::config::RUN_CONFIG;
use crate::physics::config::{DataSettings, NpzUnits, RecordList, VariableMapping, synthetic_levels};
use crate::physics::data::npz::{WriteOptions, is_npz};
use crate::physics::data::{MappingTemplate, write_prepared};
use crate::physics::eval::{EVALUATION_DIR, figures, jacobian};
use crate::physics::{Config, Trainer, evaluate, host};
use crate::report::REPORT_FILE;
use crate::util::error::{Error, Result, check_ranges};
use crate::util::files::{check_output_dir_is_empty, parent_dir, write_atomically};
use crate::util::monitor::Monitor;

pub fn physics(command: &Physics, terminal: &Terminal) -> Result<String> {
    match command {
        Physics::Prepare(args) => prepare(args, terminal),
        Physics::Train(args) => train(args, terminal),
        Physics::Eval(args) => eval(args, terminal),
        Physics::Waves(args) => waves(args),
        Physics::Export(args) => export(args),
    }
}

/// Loads a physics config with the overrides of `--set`.
pub fn load(path: &Path, overrides: &[String]) -> Result<Config> {
    let overrides: Vec<&str> = overrides.iter().map(String::as_str).collect();
    Config::load(path, &overrides)
}

fn prepare(args: &PrepareArgs, terminal: &Terminal) -> Result<String> {
    let units = match args.units.clone() {
        Some(units) => NpzUnits { s: Some(units.s), q: Some(units.q) },
        None => NpzUnits::default(),
    };
    let mut settings = DataSettings {
        train: RecordList::single(args.input.clone()),
        validation_share: args.validation_share,
        test_share: args.test_share,
        window: args.window.into(),
        stride: args.stride.into(),
        skip_missing: args.skip_missing,
        check_budgets: !args.no_budget_check,
        units,
        ..DataSettings::default()
    };
    check_ranges(settings.range_checks(), flag_for_key)?;
    match &args.mapping {
        Some(path) => settings.variables = VariableMapping::load(path)?,
        None => check_variables_are_known(&args.input)?,
    }
    let options = WriteOptions { compress: args.compress, double_precision: args.f64, per_step: args.per_step };
    let prepared = write_prepared(&settings, &args.out, options, terminal)?;

    let mut output = format!("{}\n", prepared.description);
    for file in prepared.files {
        output += &format!("{}: {} windows of {} states\n", file.path.display(), file.num_windows, file.window);
    }
    Ok(output)
}

/// Returns the argument of `prepare` that sets a key of `[data]`, such as `--units for s` for `data.units.s`.
fn flag_for_key(key: &str) -> String {
    key.replace("data.train", "INPUT").replace("data.", "--").replace('_', "-").replace('.', " for ")
}

/// Returns an error if `input` is a netCDF file that needs a mapping, after writing one to fill in.
fn check_variables_are_known(input: &Path) -> Result<()> {
    if synthetic_levels(input).is_some() || input.is_dir() || is_npz(input)? {
        return Ok(());
    }
    let Some(MappingTemplate { text, cause }) = MappingTemplate::new(input)? else { return Ok(()) };
    let mut name = input.file_stem().unwrap_or_default().to_owned();
    name.push("-mapping.toml");
    let path = PathBuf::from(name);
    let template = if path.symlink_metadata().is_ok() {
        format!("{} exists already", path.display())
    } else {
        write_atomically(&path, text.as_bytes())?;
        format!("{} now lists every variable of the file", path.display())
    };
    let help = format!("{template}. Fill it in, and give it to --mapping. For this variable, {}", cause.help());
    Err(Error::about_several(cause.headline().to_owned(), help))
}

fn train(args: &TrainArgs, terminal: &Terminal) -> Result<String> {
    let config = load(&args.config.config, &args.config.set)?;
    let out = run_dir(args);
    terminal.catch_interrupts();
    let (summary, report) = Trainer::new(&config).fit_and_report(&out, start_mode(args.resume), terminal)?;
    if args.json {
        return Ok(json_lines(&[summary]));
    }
    let alerts: String = summary.alerts().iter().map(|alert| format!("\n{alert}\n")).collect();
    Ok(format!(
        "{alerts}\nKept step {} of {}, after {:.0} s.\n\n{}\nThe network is in {}, and the report is {}.\n",
        summary.best_step,
        summary.steps,
        summary.seconds,
        format_report(&report),
        out.display(),
        out.join(REPORT_FILE).display()
    ))
}

fn eval(args: &EvalArgs, terminal: &Terminal) -> Result<String> {
    let config_path = if args.run.is_dir() { args.run.join(RUN_CONFIG) } else { args.run.clone() };
    let config = load(&config_path, &args.set)?;
    check_eval_overrides(&args.set)?;
    let run = if config_path.ends_with(RUN_CONFIG) { Some(parent_dir(&config_path)) } else { None };
    let checkpoint = config.stablenn_phys.as_ref().and_then(|keys| keys.checkpoint.as_deref());
    let Some(model) = args.model.as_deref().or(run).or(checkpoint) else {
        let help = "give a run's folder, or add --model";
        return Err(Error::input(config_path.display(), "a config names no trained network", help));
    };
    let out = args.out.clone().unwrap_or_else(|| next_evaluation_dir(run.unwrap_or(Path::new("runs"))));
    check_output_dir_is_empty(&out)?;

    let report = evaluate::evaluate(&config, model, args.split, terminal)?;
    report.save(&out)?;
    terminal.note(&format!("The plots and files are in {}", out.display()));
    Ok(if args.json { format!("{}\n", json!(report)) } else { format_report(&report) })
}

/// Returns an error if an override is outside `[data]` and `[eval]`, since the network is already trained.
fn check_eval_overrides(overrides: &[String]) -> Result<()> {
    for assignment in overrides {
        let Some((key, _)) = assignment.split_once('=') else { continue };
        let key = key.trim();
        if !key.starts_with("data") && !key.starts_with("eval") {
            let help = "set only keys of [data] and [eval], or train a network with this one";
            return Err(Error::input(format!("--set {key}"), "it cannot change a network that is trained", help));
        }
    }
    Ok(())
}

/// Returns the first of `evaluation-2`, `evaluation-3` and so on that does not exist in `parent`.
fn next_evaluation_dir(parent: &Path) -> PathBuf {
    let mut candidates = (2..).map(|number| parent.join(format!("{EVALUATION_DIR}-{number}")));
    candidates.find(|path| !path.exists()).expect("the candidates never end")
}

fn waves(args: &WavesArgs) -> Result<String> {
    if let Some(path) = &args.plot
        && path.symlink_metadata().is_ok()
    {
        return Err(Error::input(path.display(), "it exists already", "remove it, or give --plot a new .svg file"));
    }
    let mut response = jacobian::read(&args.jacobian)?;
    if let Some(input_levels) = args.input_levels {
        response.keep_lowest_inputs(input_levels);
    }
    let stability = response.stability()?;
    if let Some(path) = &args.plot {
        write_atomically(path, figures::waves(&stability).svg().as_bytes())?;
    }
    Ok(if args.json { format!("{}\n", json!(stability)) } else { format_stability(&stability) })
}

fn export(args: &ExportArgs) -> Result<String> {
    let spec = host::export(&args.run, &args.out)?;
    Ok(format!(
        "Wrote the network for {} levels to {}, with temper_physics.h and temper_physics.f90.\n\
         `cargo build --release --example temper_physics` builds the library; see docs/guides/physics-hosts.md.\n",
        spec.num_levels(),
        args.out.display()
    ))
}
