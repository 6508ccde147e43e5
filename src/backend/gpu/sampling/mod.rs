//! Sampling on the device, so that the logits never leave it. One cube serves one request.
//!
//! The same uniform number picks the same token as on the host, to within rounding.

mod draw;
mod ranking;
mod request;

pub use draw::sample;
