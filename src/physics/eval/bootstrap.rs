//! The 95% interval of a mean over overlapping windows, by the circular block bootstrap.
//!
//! That bootstrap draws blocks of consecutive values, which keeps their correlation. The variance of its means is known
//! exactly, so nothing needs to be drawn: it is the variance of all block means, over the number of blocks in a sample.

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

use crate::physics::statistics::mean;

/// Blocks are shortened until a sample has this many.
pub const MIN_BLOCKS: usize = 4;

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Estimate {
    pub mean: f64,
    /// The two ends. Fewer than [`MIN_BLOCKS`] values give no interval.
    pub interval: Option<[f64; 2]>,
}

impl Estimate {
    /// Estimates the mean of `values`, of which those less than `block_length` apart may be correlated.
    pub fn new(values: &[f64], block_length: usize) -> Self {
        let mean = mean(values);
        let count = values.len();
        if count < MIN_BLOCKS {
            return Self { mean, interval: None };
        }
        let block_length = block_length.clamp(1, count / MIN_BLOCKS);
        let block_mean = |start: usize| {
            (start..start + block_length).map(|index| values[index % count]).sum::<f64>() / block_length as f64
        };
        let block_variance = (0..count).map(|start| (block_mean(start) - mean).powi(2)).sum::<f64>() / count as f64;
        // With few blocks the plain bootstrap is too sure of itself, so it gets Bessel's correction and Student's t.
        let degrees_of_freedom = count as f64 / block_length as f64 - 1.0;
        let student = StudentsT::new(0.0, 1.0, degrees_of_freedom).expect("there are several blocks");
        let half_width = student.inverse_cdf(0.975) * (block_variance / degrees_of_freedom).sqrt();
        Self { mean, interval: Some([mean - half_width, mean + half_width]) }
    }
}

#[cfg(test)]
mod tests {
    use rand_distr::{Distribution, StandardNormal};

    use super::*;
    use crate::util::random::stream;

    /// Returns how many of 1,000 intervals hold the true mean, 0, of windows that average 10 steps of noise.
    fn coverage(num_windows: usize, block_length: usize) -> usize {
        let covers = |&trial: &u64| {
            let noise = StandardNormal.sample_iter(stream(0, "noise", &[trial])).take(num_windows + 9);
            let windows: Vec<f64> = noise.collect::<Vec<f64>>().windows(10).map(mean).collect();
            let [low, high] = Estimate::new(&windows, block_length).interval.unwrap();
            low < 0.0 && 0.0 < high
        };
        (0..1000).filter(covers).count()
    }

    #[test]
    fn blocks_keep_the_coverage_that_overlapping_windows_would_lose() {
        for num_windows in [80, 400] {
            let with_blocks = coverage(num_windows, 20);
            assert!((910..=980).contains(&with_blocks), "{num_windows}: {with_blocks}");
            assert!(coverage(num_windows, 1) < 600);
        }
    }
}
