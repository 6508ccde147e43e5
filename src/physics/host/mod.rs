//! What a host model in C or Fortran needs to call a network. `library.rs` is a crate of its own, which builds the
//! library.

mod export;

pub use export::export;
