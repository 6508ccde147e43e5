//! The decoder, the batches that it reads, and the families of checkpoints that map onto it.

mod architecture;
mod batch;
mod block;
mod decoder;
mod design;
mod exchange;
mod families;
mod holdings;
mod load;
mod rope;
mod selection;
mod sparse;
mod tensors;
mod trace;

pub use architecture::Architecture;
pub use batch::{Batch, Context, Pages, common_prefix};
pub use decoder::{Cache, Decoder};
pub use trace::Trace;
