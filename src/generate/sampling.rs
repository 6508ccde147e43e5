//! From logits to one outcome.

use rand::RngExt;

use crate::util::random::SeededRng;

/// The default is greedy.
#[derive(Debug, Clone, Copy, Default)]
pub struct SamplingParams {
    /// 0 takes the likeliest outcome.
    pub temperature: f32,
    pub top_k: Option<usize>,
    /// Applied to what `top_k` leaves.
    pub top_p: Option<f32>,
}

impl SamplingParams {
    /// The index of the chosen logit, or `None` if the logits are not numbers. Minus infinity forbids an outcome.
    pub fn sample(&self, logits: &[f32], stream: &mut SeededRng) -> Option<usize> {
        let largest = largest(logits)?;
        if self.temperature == 0.0 {
            // `contains` is vectorised, and `position` is not.
            let start = 64 * logits.chunks(64).position(|stretch| stretch.contains(&largest))?;
            return Some(start + logits[start..].iter().position(|&logit| logit == largest)?);
        }
        let weights = logits.iter().map(|logit| ((logit - largest) / self.temperature).exp());
        let mut candidates: Vec<(usize, f32)> = weights.enumerate().filter(|&(_, weight)| weight > 0.0).collect();
        let likeliest_first =
            |a: &(usize, f32), b: &(usize, f32)| logits[b.0].total_cmp(&logits[a.0]).then(a.0.cmp(&b.0));
        if let Some(k) = self.top_k.filter(|&k| k < candidates.len()) {
            candidates.select_nth_unstable_by(k, likeliest_first);
            candidates.truncate(k);
            candidates.sort_unstable_by_key(|&(index, _)| index);
        }
        if let Some(p) = self.top_p.filter(|&p| p < 1.0) {
            candidates.sort_unstable_by(likeliest_first);
            candidates.truncate(reaching(&candidates, p.into()) + 1);
        }
        Some(candidates[reaching(&candidates, stream.random())].0)
    }
}

/// The first candidate at which the running weight reaches `share` of the whole.
fn reaching(candidates: &[(usize, f32)], share: f64) -> usize {
    let mut left = share * candidates.iter().map(|&(_, weight)| f64::from(weight)).sum::<f64>();
    let reached = candidates.iter().position(|&(_, weight)| {
        left -= f64::from(weight);
        left <= 0.0
    });
    reached.unwrap_or(candidates.len() - 1)
}

fn largest(logits: &[f32]) -> Option<f32> {
    // Compared as integers, which vectorises. NaN of either sign counts as larger than infinity.
    let key = |logit: &f32| match logit.to_bits() as i32 {
        _ if logit.is_nan() => i32::MAX,
        bits @ 0.. => bits,
        bits => bits ^ i32::MAX,
    };
    let largest = logits.iter().map(key).fold(i32::MIN, i32::max);
    Some(f32::from_bits(if largest < 0 { largest ^ i32::MAX } else { largest } as u32))
        .filter(|largest| largest.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::random::stream;

    fn assert_frequencies(sampling: SamplingParams, expected: [f64; 4]) {
        const DRAWS: usize = 20_000;
        let (logits, mut stream, mut counts) = ([0.1f32, 0.4, 0.2, 0.3].map(f32::ln), stream(0, "test", &[]), [0; 4]);
        (0..DRAWS).for_each(|_| counts[sampling.sample(&logits, &mut stream).unwrap()] += 1);
        for (count, expected) in counts.into_iter().zip(expected) {
            let four_deviations = 4.0 * (expected * (1.0 - expected) / DRAWS as f64).sqrt();
            assert!((f64::from(count) / DRAWS as f64 - expected).abs() <= four_deviations, "{sampling:?}: {counts:?}");
        }
    }

    #[test]
    fn draws_follow_the_distribution() {
        let warm = SamplingParams { temperature: 1.0, ..SamplingParams::default() };
        assert_frequencies(SamplingParams::default(), [0.0, 1.0, 0.0, 0.0]);
        assert_frequencies(warm, [0.1, 0.4, 0.2, 0.3]);
        assert_frequencies(
            SamplingParams { temperature: 0.5, ..warm },
            [1.0, 16.0, 4.0, 9.0].map(|weight| weight / 30.0),
        );
        assert_frequencies(SamplingParams { top_k: Some(2), ..warm }, [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]);
        assert_frequencies(SamplingParams { top_p: Some(0.75), ..warm }, [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]);
        assert_frequencies(SamplingParams { top_k: Some(2), top_p: Some(0.5), ..warm }, [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn logits_that_are_not_numbers_give_no_outcome() {
        for logits in [[1.0, f32::NAN], [-f32::NAN, 1.0], [f32::INFINITY, 0.0], [f32::NEG_INFINITY; 2]] {
            assert_eq!(SamplingParams::default().sample(&logits, &mut stream(0, "test", &[])), None);
        }
    }
}
