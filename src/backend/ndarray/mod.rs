//! The reference backend, on `burn-ndarray`. It keeps the traits' default bodies, and adds f32 weights and dense
//! attention.

mod attention;
mod transformer_ops;
