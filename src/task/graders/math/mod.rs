//! The graders of `number` and `math` tasks, with the exact arithmetic that they share.
//!
//! Nothing in a reply is executed, and the work for a reply is bounded.

mod equivalence;
mod expression;
mod extract;
mod normalize;
pub mod number;
mod real;
#[cfg(test)]
mod tests;

pub use equivalence::is_equivalent;
pub use extract::{extract_answer, last_boxed};
