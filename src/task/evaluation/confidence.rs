//! The 95% confidence interval of the paired difference between two models' scores on the same rows.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use statrs::distribution::{ContinuousCDF, Normal, StudentsT};

/// The significance level: the chance that an interval misses the true difference.
const ALPHA: f64 = 0.05;

/// The tuned model's score minus the base model's, with a 95% confidence interval.
#[doc(alias = "PairedDifference")]
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Difference {
    /// The mean difference over the rows.
    pub mean: f64,
    /// The lower end of the interval.
    pub low: f64,
    /// The upper end of the interval.
    pub high: f64,
}

/// The paired observation of one row.
#[derive(Clone, Copy)]
pub struct RowDifference {
    /// The row's tuned score minus its base score.
    pub difference: f64,
    /// The row's weight in the mean: its number of tokens, or 1.
    pub weight: f64,
    /// The id that rows with the same input share. Together they are one observation, and not several.
    pub cluster: u64,
}

/// What values a row's score can take.
#[derive(Clone, Copy, PartialEq)]
pub enum ScoreScale {
    /// A score is 1 for right or 0 for wrong.
    Binary,
    /// A score is any number, and `range` is the highest score minus the lowest.
    Continuous { range: f64 },
}

/// What part the evaluated rows had in making the tuned model.
#[derive(Clone, Copy, PartialEq)]
pub enum Exposure {
    /// They had none.
    HeldOut,
    /// They picked it among this many candidates.
    PickedAmong(usize),
    /// It was trained on them.
    TrainedOn,
}

/// The rows that share one input.
#[derive(Default)]
struct Cluster {
    weight: f64,
    /// The sum of each row's weight times its difference.
    weighted_sum: f64,
}

impl Cluster {
    fn mean(&self) -> f64 {
        self.weighted_sum / self.weight
    }
}

/// The statistics of the clusters' differences.
struct ClusterStats {
    mean: f64,
    variance: f64,
    /// Kish's effective sample size, which is the number of clusters if they have equal weights.
    effective_size: f64,
    total_weight: f64,
}

impl ClusterStats {
    /// There must be at least one cluster.
    fn new(clusters: &[Cluster]) -> Self {
        let total_weight: f64 = clusters.iter().map(|cluster| cluster.weight).sum();
        let mean = clusters.iter().map(|cluster| cluster.weighted_sum).sum::<f64>() / total_weight;
        let sum_of_squared_weights: f64 = clusters.iter().map(|cluster| cluster.weight.powi(2)).sum();

        // A heavy cluster pulls the mean to itself and so hides its own deviation. The unweighted variance still shows
        // it.
        let weighted_squares: f64 =
            clusters.iter().map(|cluster| (cluster.weight * (cluster.mean() - mean)).powi(2)).sum();
        let unweighted_squares: f64 = clusters.iter().map(|cluster| (cluster.mean() - mean).powi(2)).sum();
        let variance = (weighted_squares / sum_of_squared_weights).max(unweighted_squares / clusters.len() as f64);
        Self { mean, variance, effective_size: total_weight.powi(2) / sum_of_squared_weights, total_weight }
    }

    /// Returns Agresti and Min's interval for matched pairs of binary scores, where `z` is the normal quantile.
    ///
    /// It is the normal interval after half an observation is added to each of the four cells.
    fn agresti_min_interval(&self, z: f64) -> Difference {
        let Self { mean, variance, effective_size: n, .. } = *self;
        let padded_n = n + 2.0;
        let center = n * mean / padded_n;
        let mean_square = (n * (variance + mean * mean) + 1.0) / padded_n;
        let margin = z * ((mean_square - center * center) / padded_n).sqrt();
        Difference { mean, low: center - margin, high: center + margin }
    }

    /// Returns Student's t interval at `quantile`, after one deviation of `max_difference` is added to the variance.
    fn student_interval(&self, quantile: f64, max_difference: f64) -> Difference {
        let Self { mean, variance, effective_size: n, .. } = *self;
        let degrees_of_freedom = (n - 1.0).max(1.0);
        let distribution = StudentsT::new(0.0, 1.0, degrees_of_freedom).expect("at least one degree of freedom");
        let sum_of_squares = n * variance + max_difference * max_difference;
        let margin = distribution.inverse_cdf(quantile) * (sum_of_squares / degrees_of_freedom / n).sqrt();
        Difference { mean, low: mean - margin, high: mean + margin }
    }
}

impl Difference {
    /// Returns the mean and the interval of independent differences of any size.
    #[cfg_attr(not(feature = "physics"), allow(dead_code))]
    pub(crate) fn from_samples(differences: impl IntoIterator<Item = f64>, exposure: Exposure) -> Self {
        let rows =
            (0..).zip(differences).map(|(cluster, difference)| RowDifference { difference, weight: 1.0, cluster });
        Self::paired(&rows.collect::<Vec<_>>(), ScoreScale::Continuous { range: 0.0 }, exposure)
    }

    /// Returns the weighted mean of the rows' differences, with its interval. Each cluster is one observation.
    ///
    /// Binary scores get Agresti and Min's interval, and others get Student's. Both are padded, so that few rows, or
    /// rows that all agree, never give a narrow interval.
    pub(super) fn paired(rows: &[RowDifference], scale: ScoreScale, exposure: Exposure) -> Self {
        let max_difference = max_difference(rows, scale);
        if rows.is_empty() {
            return Self { mean: 0.0, low: -max_difference, high: max_difference };
        }
        let clusters = group_into_clusters(rows);
        let stats = ClusterStats::new(&clusters);
        let num_candidates = match exposure {
            // Rows that were trained on say nothing about other rows.
            Exposure::TrainedOn => return Self { mean: stats.mean, low: -max_difference, high: max_difference },
            Exposure::HeldOut => 1,
            Exposure::PickedAmong(num_candidates) => num_candidates.max(1),
        };
        // Bonferroni's correction makes the interval hold for whichever candidate was picked.
        let quantile = 1.0 - ALPHA / 2.0 / num_candidates as f64;
        let z = Normal::standard().inverse_cdf(quantile);
        let mut interval = match scale {
            ScoreScale::Binary => stats.agresti_min_interval(z),
            ScoreScale::Continuous { .. } => stats.student_interval(quantile, max_difference),
        };

        // A handful of differences can all have one sign by chance, however alike they are. Unless a sign-flip test
        // rules that out, the interval is widened to include 0.
        let bound = sign_flip_bound(&clusters, z) / stats.total_weight;
        if bound <= 0.0 {
            if interval.low > 0.0 {
                interval.low = bound;
            } else if interval.high < 0.0 {
                interval.high = -bound;
            }
        }
        if scale == ScoreScale::Binary {
            interval.low = interval.low.max(-1.0);
            interval.high = interval.high.min(1.0);
        }
        interval
    }
}

/// Returns the clusters in the order of their ids.
fn group_into_clusters(rows: &[RowDifference]) -> Vec<Cluster> {
    let mut clusters = BTreeMap::<u64, Cluster>::new();
    for row in rows {
        let cluster = clusters.entry(row.cluster).or_default();
        cluster.weight += row.weight;
        cluster.weighted_sum += row.weight * row.difference;
    }
    clusters.into_values().collect()
}

/// Returns how large a row's difference may be: the largest that was seen, or else the range of the scores, or else 1.
fn max_difference(rows: &[RowDifference], scale: ScoreScale) -> f64 {
    let ScoreScale::Continuous { range } = scale else { return 1.0 };
    let largest = rows.iter().map(|row| row.difference.abs()).fold(0.0, f64::max);
    if largest > 0.0 {
        largest
    } else if range > 0.0 {
        range
    } else {
        1.0
    }
}

/// Returns how far the sum of the differences lies beyond what chance allows if each cluster's sign is a coin toss.
///
/// This is the normal approximation with a continuity correction. It is never positive with fewer than six non-zero
/// differences.
fn sign_flip_bound(clusters: &[Cluster], z: f64) -> f64 {
    let sums: Vec<f64> = clusters.iter().map(|cluster| cluster.weighted_sum).filter(|&sum| sum != 0.0).collect();
    let continuity_correction = sums.iter().map(|sum| sum.abs()).sum::<f64>() / sums.len().max(1) as f64;
    let standard_deviation = sums.iter().map(|sum| sum * sum).sum::<f64>().sqrt();
    sums.iter().sum::<f64>().abs() - continuity_correction - z * standard_deviation
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use rand::RngExt;
    use rand_distr::StandardNormal;

    use super::*;
    use crate::util::random::{SeededRng, stream};

    /// Returns `repeats` rows with each of the differences, which form one cluster.
    fn rows(differences: impl IntoIterator<Item = f64>, repeats: usize) -> Vec<RowDifference> {
        let rows =
            (0..).zip(differences).map(|(cluster, difference)| RowDifference { difference, weight: 1.0, cluster });
        rows.flat_map(|row| repeat_n(row, repeats)).collect()
    }

    fn accuracy(rows: &[RowDifference]) -> Difference {
        Difference::paired(rows, ScoreScale::Binary, Exposure::HeldOut)
    }

    #[test]
    fn the_interval_matches_one_worked_out_from_the_cells() {
        // With 30 rows that became right, 10 that became wrong and 100 in all: 20/102 ± 1.96 √(41 - 20²/102) / 102.
        let differences = repeat_n(1.0, 30).chain(repeat_n(-1.0, 10)).chain(repeat_n(0.0, 60));
        let Difference { mean, low, high } = accuracy(&rows(differences, 1));
        assert_eq!(mean, 0.2);
        assert!((low - 0.079_072).abs() < 1e-5 && (high - 0.313_085).abs() < 1e-5, "{low} {high}");
    }

    #[test]
    fn rewards_get_students_interval() {
        // The mean is 5.5, the squares add up to 82.5 and 10² more, and t at 9 degrees of freedom is 2.2622.
        let Difference { mean, low, high } = Difference::from_samples((1..=10).map(f64::from), Exposure::HeldOut);
        assert!(mean == 5.5 && (low - 2.2787).abs() < 1e-3 && (high - 8.7213).abs() < 1e-3, "{low} {high}");
    }

    #[test]
    fn repeats_of_a_row_add_no_evidence() {
        let [once, often] = [1, 40].map(|repeats| accuracy(&rows([1.0, 0.0, 0.0, 0.0, 0.0], repeats)));
        assert!((once.low + 0.2387).abs() < 1e-3 && (once.high - 0.5244).abs() < 1e-3, "{once:?}");
        assert!((often.low - once.low).abs() < 1e-12 && (often.high - once.high).abs() < 1e-12, "{often:?}");
    }

    #[test]
    fn fewer_than_six_differences_prove_nothing_and_no_interval_is_a_point() {
        for count in 1..6 {
            for difference in [
                accuracy(&rows(repeat_n(1.0, count), 1)),
                Difference::from_samples(repeat_n(1.0, count), Exposure::HeldOut),
            ] {
                assert!(difference.low < 0.0 && difference.high >= 1.0, "{count}: {difference:?}");
            }
        }
        let gain = Difference::from_samples(repeat_n(1.0, 50), Exposure::HeldOut);
        assert!(0.5 < gain.low && gain.low < 1.0 && gain.high > 1.0, "{gain:?}");
        let none = Difference::from_samples(repeat_n(0.0, 50), Exposure::HeldOut);
        assert!(none.low < 0.0 && none.high > 0.0, "{none:?}");
    }

    #[test]
    fn rows_that_were_trained_on_prove_nothing() {
        let difference = Difference::paired(&rows(repeat_n(1.0, 500), 1), ScoreScale::Binary, Exposure::TrainedOn);
        assert_eq!(difference, Difference { mean: 1.0, low: -1.0, high: 1.0 });
    }

    /// Draws a score of one of two models that are equally good.
    fn random_score(scale: ScoreScale, rng: &mut SeededRng) -> f64 {
        match scale {
            ScoreScale::Binary => f64::from(rng.random_bool(0.5)),
            ScoreScale::Continuous { .. } => rng.sample::<f64, _>(StandardNormal).exp(),
        }
    }

    /// Returns in how many of 1,000 trials without a true gain the interval of the best candidate covers 0.
    fn coverage(scale: ScoreScale, num_inputs: usize, max_repeats: usize, num_candidates: usize) -> usize {
        let mut num_covered = 0;
        for trial in 0..1000 {
            let mut rng = stream(trial, "coverage", &[num_inputs as u64, max_repeats as u64]);
            // Few inputs are repeated often, as in real logs.
            let repeats: Vec<usize> = (0..num_inputs)
                .map(|_| (max_repeats as f64).powf(rng.random::<f64>().powi(2)).round() as usize)
                .collect();
            let base: Vec<f64> = (0..num_inputs).map(|_| random_score(scale, &mut rng)).collect();
            let mut candidates = Vec::new();
            for _ in 0..num_candidates {
                let mut rows = Vec::new();
                for input in 0..num_inputs {
                    let difference = random_score(scale, &mut rng) - base[input];
                    let row = RowDifference { difference, weight: 1.0, cluster: input as u64 };
                    rows.extend(repeat_n(row, repeats[input]));
                }
                candidates.push(Difference::paired(&rows, scale, Exposure::PickedAmong(num_candidates)));
            }
            let best = candidates.iter().max_by(|a, b| a.mean.total_cmp(&b.mean)).unwrap();
            if best.low <= 0.0 && 0.0 <= best.high {
                num_covered += 1;
            }
        }
        num_covered
    }

    #[test]
    fn without_a_true_gain_the_interval_covers_zero() {
        for (name, scale) in [("accuracy", ScoreScale::Binary), ("reward", ScoreScale::Continuous { range: 1.0 })] {
            for inputs in [2, 5, 8, 20, 200] {
                for (max_repeats, candidates) in [(1, 1), (40, 1), (1, 5)] {
                    let covered = coverage(scale, inputs, max_repeats, candidates);
                    let case = format!("{name}, {inputs} inputs, up to {max_repeats} repeats, best of {candidates}");
                    println!("{case}: {covered}");
                    assert!(covered >= 930, "{case}: {covered}");
                }
            }
        }
    }
}
