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

pub use architecture::ModelConfig;
pub use batch::{Batch, BlockTable, PageAllocator, common_prefix_len};
pub use decoder::{Decoder, KvCache};
pub use trace::TrainForward;
