//! Matrix products.
//!
//! `tiled` and `matvec` read packed weights directly and multiply in true f32, on any device. `grouped` runs either for
//! many experts in one launch. `tensor_cores` calls Burn's kernels, and `choice` decides which product goes where.

mod choice;
mod grouped;
mod matvec;
mod orientation;
pub(super) mod tensor_cores;
mod tiled;

pub use choice::{addmm, should_group, weight_product};
pub use grouped::grouped_product;
pub use orientation::Orientation;
