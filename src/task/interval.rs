//! The paired difference between two models' scores on the same rows.

use serde::{Deserialize, Serialize};

/// The 97.5th percentile of the normal distribution.
const Z: f64 = 1.959_964;

/// Tuned minus base, with a 95% interval.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Difference {
    /// The mean over the rows.
    pub mean: f64,
    /// The interval's lower end.
    pub low: f64,
    /// The interval's upper end.
    pub high: f64,
}

impl Difference {
    /// Agresti and Min's interval for matched pairs: the normal one, after adding half a row to each of the four
    /// cells. Unlike the plain one, it stays honest with few rows or few disagreements. Scores lie from 0 to 1.
    pub(crate) fn paired(differences: impl IntoIterator<Item = f64>) -> Self {
        let (rows, sum, squares) =
            differences.into_iter().fold((0.0, 0.0, 0.0), |(n, sum, squares), d| (n + 1.0, sum + d, squares + d * d));
        let (mean, centre) = (sum / rows, sum / (rows + 2.0));
        let margin = Z * (((squares + 1.0) / (rows + 2.0) - centre * centre) / (rows + 2.0)).sqrt();
        Self { mean, low: (centre - margin).max(-1.0), high: (centre + margin).min(1.0) }
    }
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use super::*;

    #[test]
    fn the_interval_matches_one_worked_out_from_the_cells() {
        // With 30 rows mended, 10 broken and 100 in all: 20/102 ± 1.96 √(41 - 20²/102) / 102.
        let Difference { mean, low, high } =
            Difference::paired(repeat_n(1.0, 30).chain(repeat_n(-1.0, 10)).chain(repeat_n(0.0, 60)));
        assert_eq!(mean, 0.2);
        assert!((low - 0.079_072).abs() < 1e-5 && (high - 0.313_085).abs() < 1e-5, "{low} {high}");
    }

    #[test]
    fn two_mended_rows_prove_nothing() {
        let difference = Difference::paired([1.0, 1.0]);
        assert!(difference.low < 0.0 && difference.high == 1.0);
    }
}
