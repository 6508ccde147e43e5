//! The statistics of a task's ratings, by which ILQL normalises them to returns.

use super::definition::Task;
use super::splits::Split;
use crate::adapter::value_heads::ReturnScaling;

#[derive(Debug, Clone, Copy, Default)]
pub struct RatingStats {
    pub mean: f64,
    /// The sample standard deviation. It is exactly 0 if all the ratings are equal.
    pub std: f64,
}

impl RatingStats {
    /// Returns `None` if there are no ratings.
    fn new(ratings: &[f64]) -> Option<Self> {
        // The mean is measured from the first rating, so that equal ratings leave no rounding error.
        let first = *ratings.first()?;
        let count = ratings.len() as f64;
        let mean = first + ratings.iter().map(|rating| rating - first).sum::<f64>() / count;
        let variance = ratings.iter().map(|rating| (rating - mean).powi(2)).sum::<f64>() / (count - 1.0).max(1.0);
        Some(Self { mean, std: variance.sqrt() })
    }
}

impl Task<'_> {
    /// Returns the statistics of the ratings in the first split that has any, or zeros if none has.
    pub fn rating_stats(&self) -> RatingStats {
        for split in Split::ALL {
            let ratings: Vec<f64> = self.examples(split).iter().filter_map(|example| example.rating).collect();
            if let Some(stats) = RatingStats::new(&ratings) {
                return stats;
            }
        }
        RatingStats::default()
    }

    /// Returns how ratings become returns. They are standardised if `method.normalize_rewards` is set.
    pub fn return_scaling(&self) -> ReturnScaling {
        if !self.config.settings.method.normalize_rewards {
            return ReturnScaling { offset: 0.0, scale: 1.0 };
        }
        let RatingStats { mean, std } = self.rating_stats();
        ReturnScaling { offset: mean, scale: if std > 0.0 { std } else { 1.0 } }
    }
}
