//! Seeded damage to the bytes of a good input.

use rand::RngExt;
use rand::seq::IndexedRandom;

use crate::util::random::{SeededRng, stream};

/// Extreme numbers, and the syntax of JSON, TOML, YAML, CSV and LaTeX.
const TOKENS: [&str; 24] = [
    "0",
    "-1",
    "1e999",
    "4294967296",
    "18446744073709551615",
    "99999",
    "null",
    "[]",
    "{}",
    "\"",
    "\\",
    "[[[[",
    "((((",
    "\n",
    ",",
    "é",
    "\u{feff}",
    "\0",
    "\\frac{",
    "\\boxed{",
    "^",
    "${",
    "*a",
    "/",
];

/// Returns `original` after one to three mutations, which depend only on it and on `seed`.
pub fn mutated(original: &[u8], seed: u64) -> Vec<u8> {
    let mut rng = stream(seed, "mutation", &[]);
    let mut bytes = original.to_vec();
    for _ in 0..rng.random_range(1..4) {
        mutate(&mut bytes, &mut rng);
    }
    bytes
}

fn mutate(bytes: &mut Vec<u8>, rng: &mut SeededRng) {
    // Headers lie at either end of a binary file, so two in three mutations are near an end.
    let len = bytes.len();
    let from_an_end = rng.random_range(0..=len.min(1500));
    let starts = [from_an_end, len - from_an_end, rng.random_range(0..=len)];
    let start = starts[rng.random_range(0..3)];
    let span = start..len.min(start + rng.random_range(0..12));
    // A digit is likely to be part of a size or an offset.
    let next_digit = start + bytes[start..].iter().position(u8::is_ascii_digit).unwrap_or(0);
    let token = TOKENS.choose(rng).unwrap().bytes();

    match rng.random_range(0..12) {
        0 => bytes.truncate(start),
        1 => {
            bytes.drain(span);
        }
        2 => {
            let repeated = bytes[span].repeat(rng.random_range(1..3000));
            bytes.splice(start..start, repeated);
        }
        3 | 4 => {
            bytes.splice(span, token);
        }
        5 | 6 => {
            bytes.splice(next_digit..len.min(next_digit + 1), token);
        }
        7 => bytes[span].fill([0, 0x7f, 0xff][rng.random_range(0..3)]),
        8 => {
            if let Some(digit) = bytes.get_mut(next_digit) {
                *digit = rng.random_range(b'0'..=b'9');
            }
        }
        _ => {
            if let Some(byte) = bytes.get_mut(start) {
                *byte = rng.random();
            }
        }
    }
}
