//! What an export reports about the tensors that it wrote.

use crate::backend::WeightDtype;

/// The outcome of an export of whole tensors.
pub struct WrittenWeights {
    pub dtype: WeightDtype,
    /// The relative error that rounding to `dtype` adds to the adapter's change.
    pub relative_error: f64,
}

/// The outcome of an export as a LoRA.
pub struct WrittenLora {
    pub rank: usize,
    /// The relative error of truncating an SVF adapter to `rank`.
    pub relative_error: f64,
}
