//! Sampling from logits: greedy, or with a temperature, top-k and top-p.

use std::borrow::Cow;

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;
use rand::RngExt;
use rayon::prelude::*;

use super::to_host;
use crate::util::random::SeededRng;

/// How a token is picked. The default is greedy decoding.
#[derive(Debug, Clone, Copy, Default)]
pub struct SamplingParams {
    /// A temperature of 0 takes the likeliest token.
    pub temperature: f32,
    pub top_k: Option<usize>,
    /// Nucleus sampling, which applies to what `top_k` leaves.
    pub top_p: Option<f32>,
}

/// The columns of the logits from which a token may be picked.
#[derive(Debug, Clone)]
pub enum AllowedColumns {
    AllExcept(Vec<u32>),
    /// These columns are in ascending order.
    Only(Vec<u32>),
}

/// Everything that decides one sequence's next token, given the logits.
#[derive(Debug, Clone)]
pub struct SampleRequest {
    /// The sequence's row of the logits.
    pub row: usize,
    pub params: SamplingParams,
    pub allowed: AllowedColumns,
    /// The result of [`SamplingParams::draw`]. It is drawn on the host, so that every backend follows the same stream.
    pub uniform: f64,
    pub with_log_prob: bool,
}

/// The answer to a [`SampleRequest`].
#[derive(Debug, Clone, Copy)]
pub struct Sampled {
    pub column: u32,
    /// The column's log-probability among the allowed ones at temperature 1, or 0 if it was not asked for.
    pub log_prob: f64,
}

/// Reads `logits` back, and answers the requests in parallel.
pub fn sample_on_host<B: Backend>(logits: Tensor<B, 2>, requests: &[SampleRequest]) -> Vec<Option<Sampled>> {
    let [_, num_columns] = logits.dims();
    let logits = to_host(logits);
    requests.par_iter().map(|request| request.sample(&logits[request.row * num_columns..][..num_columns])).collect()
}

impl SampleRequest {
    /// Answers the request from its own row of the logits. Returns `None` if the allowed logits are not finite.
    pub fn sample(&self, row_logits: &[f32]) -> Option<Sampled> {
        // Nothing is copied if all columns are allowed.
        let mut logits = Cow::from(row_logits);
        match &self.allowed {
            AllowedColumns::AllExcept(excluded) => {
                for &column in excluded {
                    logits.to_mut()[column as usize] = f32::NEG_INFINITY;
                }
            }
            AllowedColumns::Only(columns) => {
                logits = columns.iter().map(|&column| row_logits[column as usize]).collect()
            }
        }
        let index = self.params.sample(&logits, self.uniform)?;
        let column = match &self.allowed {
            AllowedColumns::AllExcept(_) => index as u32,
            AllowedColumns::Only(columns) => columns[index],
        };
        let mut log_prob = 0.0;
        if self.with_log_prob {
            log_prob = -logits.iter().map(|logit| f64::from((logit - logits[index]).exp())).sum::<f64>().ln();
        }
        Some(Sampled { column, log_prob })
    }
}

/// A token that can still be sampled.
#[derive(Clone, Copy)]
struct Candidate {
    index: usize,
    /// The probability, before it is normalised.
    weight: f32,
}

impl SamplingParams {
    /// Draws the uniform number that decides one token. Greedy decoding needs none, and leaves `rng` as it is.
    pub fn draw(&self, rng: &mut SeededRng) -> f64 {
        if self.temperature == 0.0 { 0.0 } else { rng.random() }
    }

    /// Returns whether the logits must be ranked, for `top_k` or `top_p`.
    #[cfg(any(feature = "wgpu", feature = "cuda"))]
    pub fn needs_ranking(&self) -> bool {
        self.temperature > 0.0 && (self.top_k.is_some() || self.top_p.is_some_and(|top_p| top_p < 1.0))
    }

    /// Returns the index of the sampled logit. A logit of minus infinity is never sampled.
    ///
    /// Returns `None` if any logit is NaN or plus infinity, or if none is finite.
    pub fn sample(&self, logits: &[f32], uniform: f64) -> Option<usize> {
        let max_logit = finite_max(logits)?;
        if self.temperature == 0.0 {
            return first_index_of(max_logit, logits);
        }

        let mut candidates: Vec<Candidate> = logits
            .iter()
            .enumerate()
            .map(|(index, logit)| Candidate { index, weight: ((logit - max_logit) / self.temperature).exp() })
            .filter(|candidate| candidate.weight > 0.0)
            .collect();
        let likeliest_first =
            |a: &Candidate, b: &Candidate| logits[b.index].total_cmp(&logits[a.index]).then(a.index.cmp(&b.index));
        if let Some(top_k) = self.top_k
            && top_k < candidates.len()
        {
            candidates.select_nth_unstable_by(top_k, likeliest_first);
            candidates.truncate(top_k);
            candidates.sort_unstable_by_key(|candidate| candidate.index);
        }
        if let Some(top_p) = self.top_p
            && top_p < 1.0
        {
            candidates.sort_unstable_by(likeliest_first);
            candidates.truncate(inverse_cdf(&candidates, top_p.into()) + 1);
        }
        Some(candidates[inverse_cdf(&candidates, uniform)].index)
    }
}

/// Returns the position of the first candidate at which the cumulative probability reaches `probability`.
fn inverse_cdf(candidates: &[Candidate], probability: f64) -> usize {
    let total: f64 = candidates.iter().map(|candidate| f64::from(candidate.weight)).sum();
    let mut remaining = probability * total;
    for (position, candidate) in candidates.iter().enumerate() {
        remaining -= f64::from(candidate.weight);
        if remaining <= 0.0 {
            return position;
        }
    }
    candidates.len() - 1
}

fn first_index_of(value: f32, logits: &[f32]) -> Option<usize> {
    // `contains` is vectorised and `position` is not, so the chunk is found first.
    const CHUNK_LEN: usize = 64;
    let start = CHUNK_LEN * logits.chunks(CHUNK_LEN).position(|chunk| chunk.contains(&value))?;
    Some(start + logits[start..].iter().position(|&logit| logit == value)?)
}

/// Returns the largest logit, or `None` if it is not finite. NaN of either sign counts as larger than infinity.
fn finite_max(logits: &[f32]) -> Option<f32> {
    // The floats are compared as integers, which vectorises. Flipping all bits but the sign of a negative float makes
    // the two orders agree, and flipping them again undoes it.
    let flip_if_negative = |bits: i32| if bits < 0 { bits ^ i32::MAX } else { bits };
    let sort_key = |logit: &f32| if logit.is_nan() { i32::MAX } else { flip_if_negative(logit.to_bits() as i32) };
    let max_key = logits.iter().map(sort_key).fold(i32::MIN, i32::max);
    let max = f32::from_bits(flip_if_negative(max_key) as u32);
    max.is_finite().then_some(max)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::random::stream;

    fn assert_frequencies(sampling: SamplingParams, expected: [f64; 4]) {
        const NUM_DRAWS: usize = 20_000;
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let mut rng = stream(0, "test", &[]);
        let mut counts = [0; 4];
        for _ in 0..NUM_DRAWS {
            counts[sampling.sample(&logits, sampling.draw(&mut rng)).unwrap()] += 1;
        }
        for (count, expected) in counts.into_iter().zip(expected) {
            let frequency = f64::from(count) / NUM_DRAWS as f64;
            let standard_error = (expected * (1.0 - expected) / NUM_DRAWS as f64).sqrt();
            assert!((frequency - expected).abs() <= 4.0 * standard_error, "{sampling:?}: {counts:?}");
        }
    }

    #[test]
    fn samples_follow_the_distribution() {
        let plain = SamplingParams { temperature: 1.0, ..SamplingParams::default() };
        assert_frequencies(SamplingParams::default(), [0.0, 1.0, 0.0, 0.0]);
        assert_frequencies(plain, [0.1, 0.4, 0.2, 0.3]);
        let squared = [1.0, 16.0, 4.0, 9.0].map(|weight| weight / 30.0);
        assert_frequencies(SamplingParams { temperature: 0.5, ..plain }, squared);
        assert_frequencies(SamplingParams { top_k: Some(2), ..plain }, [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]);
        assert_frequencies(SamplingParams { top_p: Some(0.75), ..plain }, [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]);
        assert_frequencies(SamplingParams { top_k: Some(2), top_p: Some(0.5), ..plain }, [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn logits_that_are_not_finite_give_no_sample() {
        for logits in [[1.0, f32::NAN], [-f32::NAN, 1.0], [f32::INFINITY, 0.0], [f32::NEG_INFINITY; 2]] {
            assert_eq!(SamplingParams::default().sample(&logits, 0.0), None);
        }
    }

    #[test]
    fn log_probs_are_among_the_allowed_columns() {
        for allowed in [AllowedColumns::Only(vec![1, 3]), AllowedColumns::AllExcept(vec![4, 0, 2])] {
            let params = SamplingParams::default();
            let request = SampleRequest { row: 0, params, allowed, uniform: 0.0, with_log_prob: true };
            let sampled = request.sample(&[0.0, 1.0, 2.0, 3.0, 4.0]).unwrap();
            assert_eq!(sampled.column, 3);
            assert!((sampled.log_prob - (3.0 - (1f64.exp() + 3f64.exp()).ln())).abs() < 1e-6);
        }
    }
}
