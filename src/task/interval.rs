//! The paired difference between two models' scores on the same rows.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use statrs::distribution::{ContinuousCDF, Normal, StudentsT};

/// The chance that an interval misses the true difference.
const MISS_RATE: f64 = 0.05;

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

/// One row's tuned score minus its base score.
#[derive(Clone, Copy)]
pub struct RowChange {
    pub change: f64,
    /// In the mean: its tokens, or 1.
    pub weight: f64,
    /// Rows with the same input share it. They are one observation, and not several.
    pub cluster: u64,
}

/// What values a row's score can take.
#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    RightOrWrong,
    /// Any number. `range` is how far apart the scores themselves lie.
    Real {
        range: f64,
    },
}

/// What the rows had to do with the tuned model.
#[derive(Clone, Copy, PartialEq)]
pub enum Exposure {
    HeldOut,
    /// They picked it from so many candidates.
    PickedAmong(usize),
    TrainedOn,
}

/// The rows of one input.
#[derive(Default)]
struct Cluster {
    weight: f64,
    /// The sum of weight times change.
    total: f64,
}

impl Cluster {
    fn mean(&self) -> f64 {
        self.total / self.weight
    }
}

impl Difference {
    /// For independent changes of any size.
    pub(crate) fn from_samples(changes: impl IntoIterator<Item = f64>, exposure: Exposure) -> Self {
        let rows = (0..).zip(changes).map(|(cluster, change)| RowChange { change, weight: 1.0, cluster });
        Self::paired(&Vec::from_iter(rows), Scale::Real { range: 0.0 }, exposure)
    }

    /// For right and wrong, Agresti and Min's interval for matched pairs: the normal one, after adding half an observation
    /// to each of the four cells. For other scores, Student's, after adding one observation as large as the largest change
    /// to the spread. So few rows, or rows that all agree, never give a narrow interval.
    ///
    /// An observation is a cluster. If clusters differ in weight, there are Kish's effective number of them.
    pub(crate) fn paired(rows: &[RowChange], scale: Scale, exposure: Exposure) -> Self {
        let mut clusters = BTreeMap::<u64, Cluster>::new();
        for row in rows {
            let cluster = clusters.entry(row.cluster).or_default();
            cluster.weight += row.weight;
            cluster.total += row.weight * row.change;
        }
        let clusters = Vec::from_iter(clusters.into_values());
        let sum = |term: &dyn Fn(&Cluster) -> f64| clusters.iter().map(term).sum::<f64>();
        let total_weight = sum(&|cluster| cluster.weight);
        let mean = if rows.is_empty() { 0.0 } else { sum(&|cluster| cluster.total) / total_weight };

        // How large a row's change may be.
        let largest = rows.iter().map(|row| row.change.abs()).fold(0.0, f64::max);
        let reach = match scale {
            Scale::RightOrWrong => 1.0,
            Scale::Real { range } => [largest, range].into_iter().find(|&size| size > 0.0).unwrap_or(1.0),
        };
        let candidates = match exposure {
            _ if rows.is_empty() => return Self { mean, low: -reach, high: reach },
            // Such rows say nothing of others.
            Exposure::TrainedOn => return Self { mean, low: -reach, high: reach },
            Exposure::HeldOut => 1,
            Exposure::PickedAmong(candidates) => candidates.max(1),
        };
        // Bonferroni's correction makes the interval hold for whichever candidate was picked.
        let level = 1.0 - MISS_RATE / 2.0 / candidates as f64;
        let z = Normal::standard().inverse_cdf(level);

        let squared_weights = sum(&|cluster| cluster.weight.powi(2));
        let count = total_weight.powi(2) / squared_weights;
        // A heavy cluster pulls the mean to itself and so hides its own deviation. The unweighted variance still shows it.
        let weighted_variance = sum(&|cluster| (cluster.weight * (cluster.mean() - mean)).powi(2)) / squared_weights;
        let plain_variance = sum(&|cluster| (cluster.mean() - mean).powi(2)) / clusters.len() as f64;
        let variance = weighted_variance.max(plain_variance);

        let (centre, margin) = if scale == Scale::RightOrWrong {
            let padded = count + 2.0;
            let centre = count * mean / padded;
            let mean_square = (count * (variance + mean * mean) + 1.0) / padded;
            (centre, z * ((mean_square - centre * centre) / padded).sqrt())
        } else {
            let freedom = (count - 1.0).max(1.0);
            let t = StudentsT::new(0.0, 1.0, freedom).expect("at least one degree of freedom").inverse_cdf(level);
            (mean, t * ((count * variance + reach * reach) / freedom / count).sqrt())
        };
        let (mut low, mut high) = (centre - margin, centre + margin);

        // A handful of changes can all point one way by chance, however alike they are.
        let bound = sign_flip_bound(&clusters, z) / total_weight;
        if low > 0.0 && bound <= 0.0 {
            low = bound;
        } else if high < 0.0 && bound <= 0.0 {
            high = -bound;
        }
        if scale == Scale::RightOrWrong {
            (low, high) = (low.max(-1.0), high.min(1.0));
        }
        Self { mean, low, high }
    }
}

/// How far the sum of the changes lies beyond what chance allows if each cluster's sign is a coin toss. It is the normal
/// approximation with a continuity correction, and is never positive with fewer than six changes.
fn sign_flip_bound(clusters: &[Cluster], z: f64) -> f64 {
    let totals = Vec::from_iter(clusters.iter().map(|cluster| cluster.total).filter(|&total| total != 0.0));
    let correction = totals.iter().map(|total| total.abs()).sum::<f64>() / totals.len().max(1) as f64;
    let deviation = totals.iter().map(|total| total * total).sum::<f64>().sqrt();
    totals.iter().sum::<f64>().abs() - correction - z * deviation
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use rand::RngExt;
    use rand_distr::StandardNormal;

    use super::*;
    use crate::util::random::{SeededRng, stream};

    /// Each change stands in `repeats` rows.
    fn rows(changes: impl IntoIterator<Item = f64>, repeats: usize) -> Vec<RowChange> {
        let rows = (0..).zip(changes).map(|(cluster, change)| RowChange { change, weight: 1.0, cluster });
        rows.flat_map(|row| repeat_n(row, repeats)).collect()
    }

    fn accuracy(rows: &[RowChange]) -> Difference {
        Difference::paired(rows, Scale::RightOrWrong, Exposure::HeldOut)
    }

    #[test]
    fn the_interval_matches_one_worked_out_from_the_cells() {
        // With 30 rows mended, 10 broken and 100 in all: 20/102 ± 1.96 √(41 - 20²/102) / 102.
        let changes = repeat_n(1.0, 30).chain(repeat_n(-1.0, 10)).chain(repeat_n(0.0, 60));
        let Difference { mean, low, high } = accuracy(&rows(changes, 1));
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
    fn fewer_than_six_changes_prove_nothing_and_no_interval_is_a_point() {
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
        let difference = Difference::paired(&rows(repeat_n(1.0, 500), 1), Scale::RightOrWrong, Exposure::TrainedOn);
        assert_eq!(difference, Difference { mean: 1.0, low: -1.0, high: 1.0 });
    }

    /// A score of one of two models that are equally good.
    fn score(scale: Scale, random: &mut SeededRng) -> f64 {
        match scale {
            Scale::RightOrWrong => f64::from(random.random_bool(0.5)),
            Scale::Real { .. } => random.sample::<f64, _>(StandardNormal).exp(),
        }
    }

    /// In how many of 1,000 trials without a true gain the interval covers 0. The best of `candidates` is reported.
    fn coverage(scale: Scale, inputs: usize, most_repeats: usize, candidates: usize) -> usize {
        let covers = |&trial: &u64| {
            let mut random = stream(trial, "coverage", &[inputs as u64, most_repeats as u64]);
            // Few inputs are repeated often, as in real logs.
            let mut repeats = || (most_repeats as f64).powf(random.random::<f64>().powi(2)).round() as usize;
            let repeats = Vec::from_iter((0..inputs).map(|_| repeats()));
            let base = Vec::from_iter((0..inputs).map(|_| score(scale, &mut random)));
            let mut candidate = || {
                let mut rows = Vec::new();
                for input in 0..inputs {
                    let change = score(scale, &mut random) - base[input];
                    rows.extend(repeat_n(RowChange { change, weight: 1.0, cluster: input as u64 }, repeats[input]));
                }
                Difference::paired(&rows, scale, Exposure::PickedAmong(candidates))
            };
            let best = (0..candidates).map(|_| candidate()).max_by(|a, b| a.mean.total_cmp(&b.mean)).unwrap();
            best.low <= 0.0 && 0.0 <= best.high
        };
        (0..1000).filter(covers).count()
    }

    #[test]
    fn without_a_true_gain_the_interval_covers_zero() {
        for (name, scale) in [("accuracy", Scale::RightOrWrong), ("reward", Scale::Real { range: 1.0 })] {
            for inputs in [2, 5, 8, 20, 200] {
                for (most_repeats, candidates) in [(1, 1), (40, 1), (1, 5)] {
                    let covered = coverage(scale, inputs, most_repeats, candidates);
                    let case = format!("{name}, {inputs} inputs, up to {most_repeats} repeats, best of {candidates}");
                    println!("{case}: {covered}");
                    assert!(covered >= 930, "{case}: {covered}");
                }
            }
        }
    }
}
