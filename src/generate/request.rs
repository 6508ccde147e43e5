//! What a caller gives to the scheduler: a request, and a handle of its own to go with it.

use super::decode_config::DecodeConfig;
use super::reply::Completion;
use crate::util::random::SeededRng;

/// A prompt to complete.
#[derive(Clone)]
pub struct Request<'a> {
    /// The prompt must not be empty.
    pub prompt: &'a [u32],
    /// This must be at least 1. A choice is always completed, however many tokens it takes.
    pub max_new_tokens: usize,
    pub rng: SeededRng,
    /// Which of the active adapters answers. Requests for one adapter share the most when they follow each other.
    pub adapter_id: u32,
}

/// The caller's own state for a request. The scheduler consults it, and returns it with the completion.
pub trait RequestHandle: Send {
    /// Says to whom a cached prefix belongs, so that a server can keep its clients' prefixes apart.
    type Owner;

    /// How many finished sequences stay in the prefix cache, as far as there is room.
    const CACHED_SEQUENCES: usize;

    /// Returns the owner of this request's tokens: while it runs, or once it has ended with a `completion`.
    fn owner(&self, completion: Option<&Completion>) -> Self::Owner;

    /// Returns the most tokens that this request may reuse of a prefix that belongs to `owner`.
    fn max_reusable_tokens(&self, owner: &Self::Owner) -> usize;

    fn decode_config(&self) -> &DecodeConfig;

    /// Returns whether `reply` has just reached a stop string.
    fn should_stop(&self, reply: &[u32]) -> bool;

    /// Names the request in error messages.
    fn location(&self) -> String;
}
