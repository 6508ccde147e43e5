//! Reads files that `torch.save` wrote, as ZIP archives or in the legacy format from before PyTorch 1.6.
//!
//! Nothing that a file names is ever called.

mod container;
mod state_dict;
mod storage;
mod torch_file;

pub(super) use torch_file::TorchFile;
pub use torch_file::read_flat_f32;
