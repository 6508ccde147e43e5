//! The CPU kernels against plain arithmetic, on each instruction set that the host has.

mod attention;
mod harness;
mod math;
mod matmul;
