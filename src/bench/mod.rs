//! The benchmark of `temper bench`: five workloads on a model with random weights, through the code that real runs use.
//!
//! `shape` writes the model's files, `workload` the configs and rows, `benchmark` plans and runs them, and `measure`
//! takes the times and counts.

mod benchmark;
mod measure;
mod shape;
#[cfg(all(test, feature = "cuda"))]
mod tests;
mod workload;

pub use benchmark::{BenchOptions, BenchResult, Benchmark};
pub use measure::GpuUsage;
pub use shape::BenchShape;
pub use workload::Workload;
