//! Random numbers keyed by their use. There is no generator state to save, and no draw depends on another's turn.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

pub(crate) type SeededRng = ChaCha8Rng;

/// The numbers for one `purpose` at one `place`, such as a step, a row and a sample.
pub(crate) fn stream(seed: u64, purpose: &str, place: &[u64]) -> SeededRng {
    let mut key = blake3::Hasher::new();
    key.update(purpose.as_bytes());
    for number in [seed].iter().chain(place) {
        key.update(&number.to_le_bytes());
    }
    SeededRng::from_seed(key.finalize().into())
}
