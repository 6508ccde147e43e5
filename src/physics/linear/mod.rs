//! The linear model: the baseline that a network must beat, and the weights that it starts from.
//!
//! It is a ridge regression of the apparent source on the network's inputs. The penalty draws it towards a relaxation
//! to the mean, and not towards 0, so that whatever a short record says little about is damped.

mod regression;
mod selection;

pub use regression::LinearFit;
