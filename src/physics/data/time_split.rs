//! Splits time series into training, validation and test parts, in that order of time.

use std::collections::HashMap;
use std::ops::Range;

use super::series::Series;
use super::source::Source;

/// The shares of the time that are cut off the end.
#[derive(Debug, Clone, Copy)]
pub struct HeldOutShares {
    pub validation: f64,
    pub test: f64,
}

/// A value for each split.
#[derive(Debug, Default, PartialEq)]
pub struct PerSplit<T> {
    pub train: T,
    pub validation: T,
    pub test: T,
}

impl HeldOutShares {
    /// Divides `0..count` among the splits.
    fn ranges(self, count: usize) -> PerSplit<Range<usize>> {
        let start_of_last = |share: f64| (count as f64 * (1.0 - share) + 1e-9) as usize;
        let validation_start = start_of_last(self.validation + self.test);
        let test_start = start_of_last(self.test);
        PerSplit { train: 0..validation_start, validation: validation_start..test_start, test: test_start..count }
    }
}

/// The series of one source that are too short to be cut.
#[derive(Default)]
struct ShortSeries {
    total: usize,
    assigned: usize,
}

/// Cuts every series by time, so that neighbouring parts share one state and no step.
///
/// A series is *short* if cutting would leave it less than one of its file's windows for training. If a source has
/// several short series, they stay whole, and are taken to stand in the order of time.
pub fn split_by_time(all: Vec<Series>, shares: HeldOutShares, window_steps: Option<usize>) -> PerSplit<Vec<Series>> {
    let is_short = |series: &Series| {
        let train_steps = shares.ranges(series.num_steps()).train.len();
        window_steps.is_some_and(|window_steps| train_steps < window_steps)
    };
    let mut short_by_source: HashMap<Source, ShortSeries> = HashMap::new();
    for series in all.iter().filter(|series| is_short(series)) {
        short_by_source.entry(series.source.clone()).or_default().total += 1;
    }

    let mut parts: PerSplit<Vec<Series>> = PerSplit::default();
    for series in all {
        match short_by_source.get_mut(&series.source) {
            Some(short) if short.total > 1 && is_short(&series) => {
                let ranges = shares.ranges(short.total);
                if ranges.train.contains(&short.assigned) {
                    parts.train.push(series);
                } else if ranges.validation.contains(&short.assigned) {
                    parts.validation.push(series);
                } else {
                    parts.test.push(series);
                }
                short.assigned += 1;
            }
            _ => {
                let steps = shares.ranges(series.num_steps());
                push_slice(&mut parts.train, &series, steps.train);
                push_slice(&mut parts.validation, &series, steps.validation);
                push_slice(&mut parts.test, &series, steps.test);
            }
        }
    }
    parts
}

fn push_slice(part: &mut Vec<Series>, series: &Series, steps: Range<usize>) {
    if !steps.is_empty() {
        part.push(series.slice(steps));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a series whose values are its times.
    fn series(first_time: usize, num_states: usize) -> Series {
        let rows: Vec<Vec<f32>> = (first_time..first_time + num_states).map(|time| vec![time as f32]).collect();
        Series { states: rows.clone(), advection: rows.clone(), surface: rows, ..Series::default() }
    }

    fn short_series() -> Vec<Series> {
        (0..10).map(|index| series(100 * index, 5)).collect()
    }

    #[test]
    fn a_long_series_is_cut_so_that_no_step_is_in_two_splits() {
        let parts = split_by_time(vec![series(0, 233)], HeldOutShares { validation: 0.0, test: 0.3 }, Some(20));
        assert_eq!(parts, PerSplit { train: vec![series(0, 163)], validation: vec![], test: vec![series(162, 71)] });
    }

    #[test]
    fn short_series_are_assigned_whole() {
        let short = short_series();
        let parts = split_by_time(short.clone(), HeldOutShares { validation: 0.1, test: 0.2 }, Some(4));
        assert_eq!(parts.train, short[..7]);
        assert_eq!(parts.validation, short[7..8]);
        assert_eq!(parts.test, short[8..]);
    }

    #[test]
    fn long_and_short_series_can_be_mixed() {
        let short = short_series();
        let all = [vec![series(5000, 41)], short.clone()].concat();
        let parts = split_by_time(all, HeldOutShares { validation: 0.0, test: 0.2 }, Some(4));
        assert_eq!(parts.train[1..], short[..8]);
        assert_eq!(parts.test[0], series(5032, 9));
        assert_eq!(parts.test[1..], short[8..]);
    }
}
