//! The kernels in plain Burn tensor operations, for any backend that has no tuned kernels of its own.

mod attention;
mod marker;
mod mixed_precision;
mod parameter_ops;
mod transformer_ops;
