//! The order in which validated steps are preferred: first by their stability, and then by their error.

/// Errors are capped below this, and each rank of stability takes up this much of a score.
const RANK_WIDTH: f64 = 500.0;

/// How a network behaves over a long time, from the best to the worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LongTermStability {
    Stable = 0,
    /// Its long run stays within the bounds, but a mode of its Jacobian grows.
    GrowingMode = 1,
    /// Its long run leaves the bounds.
    BlowsUp = 2,
}

/// What a validation found.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Ranking {
    pub stability: LongTermStability,
    pub error: f64,
}

impl Ranking {
    /// Returns the one number that a checkpoint stores of a validation. The step with the lowest is kept.
    pub fn to_score(self) -> f64 {
        f64::from(self.stability as u8) * RANK_WIDTH + self.error.min(RANK_WIDTH - 1.0)
    }

    pub fn from_score(score: f64) -> Self {
        let stability = match (score / RANK_WIDTH) as u8 {
            0 => LongTermStability::Stable,
            1 => LongTermStability::GrowingMode,
            _ => LongTermStability::BlowsUp,
        };
        Self { stability, error: score % RANK_WIDTH }
    }
}

#[cfg(test)]
mod tests {
    use super::LongTermStability::{BlowsUp, GrowingMode, Stable};
    use super::*;

    #[test]
    fn stability_counts_before_any_error_and_survives_in_the_score() {
        let mut scores = Vec::new();
        for stability in [Stable, GrowingMode, BlowsUp] {
            let accurate = Ranking { stability, error: 0.25 };
            let overflowed = Ranking { stability, error: 1e30 };
            assert_eq!(Ranking::from_score(accurate.to_score()), accurate);
            assert_eq!(Ranking::from_score(overflowed.to_score()).stability, stability);
            scores.extend([accurate.to_score(), overflowed.to_score()]);
        }
        assert!(scores.is_sorted(), "{scores:?}");
    }
}
