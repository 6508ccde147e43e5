//! `temper bench`.

use clap::Args;
use serde_json::json;

use super::flags::one_of;
use super::terminal::Terminal;
use crate::bench::{BenchOptions, BenchResult, BenchShape, Benchmark, Workload};
use crate::util::available::format_bytes;
use crate::util::error::Result;

const WORKLOADS: &[(&str, Workload)] = &[
    (Workload::Generate1.name(), Workload::Generate1),
    (Workload::Generate32.name(), Workload::Generate32),
    (Workload::LoraStep.name(), Workload::LoraStep),
    (Workload::SvfStep.name(), Workload::SvfStep),
    (Workload::CemGeneration.name(), Workload::CemGeneration),
];

const SHAPES: &[(&str, BenchShape)] = &[
    (BenchShape::SmolLm2_135M.name(), BenchShape::SmolLm2_135M),
    (BenchShape::Qwen3_0_6B.name(), BenchShape::Qwen3_0_6B),
    (BenchShape::Gemma3_270M.name(), BenchShape::Gemma3_270M),
    (BenchShape::Lfm2_350M.name(), BenchShape::Lfm2_350M),
    (BenchShape::Qwen3_5_0_8B.name(), BenchShape::Qwen3_5_0_8B),
    (BenchShape::Llama3_8B.name(), BenchShape::Llama3_8B),
    (BenchShape::Tiny.name(), BenchShape::Tiny),
];

#[derive(Args)]
pub struct BenchArgs {
    /// What to time [default: all]
    #[arg(value_name = "WORKLOAD", value_parser = one_of(WORKLOADS))]
    workloads: Vec<Workload>,
    /// The sizes of the model
    #[arg(long, value_name = "NAME", default_value = BenchShape::default().name(), value_parser = one_of(SHAPES))]
    shape: BenchShape,
    /// Override a key of the workloads' configs, such as model.precision=int8 or train.max_length=4096
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Only say how much memory each workload would need
    #[arg(long)]
    plan: bool,
    /// Print one JSON line for each workload
    #[arg(long)]
    json: bool,
}

/// Gives each workload's line to `print` as soon as it is known, since a large shape takes minutes.
pub fn run(arguments: &BenchArgs, terminal: &Terminal, print: fn(&str) -> Result<()>) -> Result<String> {
    let mut benchmark = Benchmark::new(BenchOptions { shape: arguments.shape, overrides: arguments.set.clone() })?;
    let workloads = if arguments.workloads.is_empty() { Workload::ALL } else { &arguments.workloads };
    // A workload that cannot fit is refused before any is run.
    let plans = workloads.iter().map(|&workload| benchmark.plan(workload)).collect::<Result<Vec<String>>>()?;

    for (&workload, plan) in workloads.iter().zip(plans) {
        let name = workload.name();
        let line = match (arguments.plan, arguments.json) {
            (true, true) => json!({ "workload": name, "shape": arguments.shape.name(), "plan": plan }).to_string(),
            (true, false) => format!("{name:<16}{plan}"),
            (false, true) => json!(benchmark.run(workload, terminal)?).to_string(),
            (false, false) => format_result(&benchmark.run(workload, terminal)?),
        };
        terminal.clear();
        print(&format!("{line}\n"))?;
    }
    Ok(String::new())
}

fn format_result(result: &BenchResult) -> String {
    let mut line = format!("{:<16}{:>8.3} s", result.workload, result.seconds);
    if let Some(tokens_per_second) = result.tokens_per_second {
        line += &format!(", {tokens_per_second:.0} tokens a second");
    }
    if let Some(gpu) = result.gpu {
        line += &format!("; launches in a step {}, read-backs {}", gpu.launches, gpu.readbacks);
        let peak = format_bytes(gpu.peak_device_bytes as f64);
        line += &format!("; peak {peak}, planned {}", format_bytes(gpu.planned_device_bytes as f64));
    }
    line
}
