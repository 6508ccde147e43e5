//! Parses Python's pickles, of protocols 2 to 5, into a graph of plain data. Nothing is imported or called.
//!
//! A trainer's checkpoint holds all kinds of objects beside its tensors: cycles, subclasses of `dict`, tuples as keys.
//! The crates that read PyTorch's files refuse some of those, whereas here any object can hold any items.

mod graph;
mod opcode;
mod unpickler;

pub use graph::{Object, ObjectId, Pickle};
pub use unpickler::unpickle;
