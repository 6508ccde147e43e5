//! The grader of `code` tasks, which runs a generated Python program and its tests in the sandbox.
//!
//! The Python files in this folder are compiled into Temper, and run inside the sandbox. `harness.py` is their entry
//! point.

mod extract;
mod grader;
mod interpreter;

pub use grader::CodeGrader;
