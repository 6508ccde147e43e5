//! The instruction sets and thread counts on which the tests run.

use std::io::Write;

use crate::backend::cpu::isa::Isa;

/// Every instruction set that has kernels, on any architecture.
const ALL_ISAS: [&str; 8] = ["avx512bf16", "avx512vnni", "avx512", "avxvnni", "avx2", "neondot", "neon", "portable"];
/// The environment variable that lists, with commas, the instruction sets that a test run must cover.
const REQUIRED_ISAS_ENV: &str = "TEMPER_TEST_ISAS";

/// Runs `work` on a pool of its own with this many threads.
pub fn on_threads<T: Send>(num_threads: usize, work: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new().num_threads(num_threads).build().unwrap().install(work)
}

/// The other tests can run only the instruction sets of the host. This one says which those are, and fails if one
/// that `TEMPER_TEST_ISAS` requires is not among them.
#[test]
fn the_covered_instruction_sets_are_reported_and_include_the_required_ones() {
    let covered: Vec<&str> = Isa::available().into_iter().map(Isa::name).collect();
    let not_covered: Vec<&str> = ALL_ISAS.into_iter().filter(|name| !covered.contains(name)).collect();
    assert_eq!(covered.len() + not_covered.len(), ALL_ISAS.len(), "`ALL_ISAS` lacks one of {covered:?}");
    // Unlike `eprintln!`, this is not captured by the test harness.
    writeln!(std::io::stderr(), "CPU kernels tested on {covered:?}; NOT tested on {not_covered:?}").unwrap();

    let required = std::env::var(REQUIRED_ISAS_ENV).unwrap_or_default();
    for name in required.split(',').map(str::trim).filter(|name| !name.is_empty()) {
        assert!(covered.contains(&name), "{REQUIRED_ISAS_ENV} requires `{name}`, but this host has only {covered:?}");
    }
}
