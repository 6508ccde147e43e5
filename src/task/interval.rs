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
    /// For right and wrong, Agresti and Min's interval for matched pairs: the normal one, after adding half a row to
    /// each of the four cells. Unlike the plain one, it stays honest with few rows or few disagreements.
    /// For rewards, Student's.
    pub(crate) fn paired(differences: impl IntoIterator<Item = f64>, are_rewards: bool) -> Self {
        let differences: Vec<f64> = differences.into_iter().collect();
        let (rows, sum) = (differences.len() as f64, differences.iter().sum::<f64>());
        let (mean, squares) =
            (sum / rows.max(1.0), |centre: f64| differences.iter().map(|d| (d - centre).powi(2)).sum::<f64>());
        if !are_rewards {
            let centre = sum / (rows + 2.0);
            let margin = Z * (((squares(0.0) + 1.0) / (rows + 2.0) - centre * centre) / (rows + 2.0)).sqrt();
            return Self { mean, low: (centre - margin).max(-1.0), high: (centre + margin).min(1.0) };
        }
        // One row has no spread to go by, and proves nothing.
        let margin = if rows > 1.0 {
            student(rows - 1.0) * (squares(mean) / (rows - 1.0) / rows).sqrt()
        } else {
            2.0 * mean.abs()
        };
        Self { mean, low: mean - margin, high: mean + margin }
    }
}

/// The 97.5th percentile of Student's distribution: from a table at first, and then from its series around `Z`.
fn student(freedom: f64) -> f64 {
    let series = Z + 2.372_27 / freedom + 2.822_50 / freedom.powi(2) + 2.555_85 / freedom.powi(3);
    [12.706, 4.303, 3.182, 2.776].get(freedom as usize - 1).copied().unwrap_or(series)
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use super::*;

    #[test]
    fn the_interval_matches_one_worked_out_from_the_cells() {
        // With 30 rows mended, 10 broken and 100 in all: 20/102 ± 1.96 √(41 - 20²/102) / 102.
        let Difference { mean, low, high } =
            Difference::paired(repeat_n(1.0, 30).chain(repeat_n(-1.0, 10)).chain(repeat_n(0.0, 60)), false);
        assert_eq!(mean, 0.2);
        assert!((low - 0.079_072).abs() < 1e-5 && (high - 0.313_085).abs() < 1e-5, "{low} {high}");
    }

    #[test]
    fn rewards_get_students_interval() {
        // The mean is 3.5, its standard error √(3.5 / 6), and t at 5 degrees of freedom is 2.571.
        let Difference { mean, low, high } = Difference::paired([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], true);
        assert!(mean == 3.5 && (low - 1.537).abs() < 3e-3 && (high - 5.463).abs() < 3e-3, "{low} {high}");
    }

    #[test]
    fn two_mended_rows_prove_nothing() {
        let difference = Difference::paired([1.0, 1.0], false);
        assert!(difference.low < 0.0 && difference.high == 1.0);
    }
}
