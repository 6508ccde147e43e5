//! Random number generators that are keyed by their use.
//!
//! Each use derives a generator of its own from the seed. So a checkpoint has no generator state to save, and no draw
//! depends on the order in which other draws were made.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

pub(crate) type SeededRng = ChaCha8Rng;

/// Returns the generator for one `purpose`, such as "dropout", at one set of `indices`, such as a step, a row and a
/// sample.
///
/// The text of `purpose` is part of the key, so changing it changes the results of every run.
pub(crate) fn stream(seed: u64, purpose: &str, indices: &[u64]) -> SeededRng {
    let mut hasher = blake3::Hasher::new();
    hasher.update(purpose.as_bytes());
    hasher.update(&seed.to_le_bytes());
    for index in indices {
        hasher.update(&index.to_le_bytes());
    }
    SeededRng::from_seed(hasher.finalize().into())
}
