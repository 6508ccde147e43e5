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

/// Cuts all series of a file at the same two times, so that neighbouring parts share one state and no step.
pub fn split_by_time(all: Vec<Series>, shares: HeldOutShares) -> PerSplit<Vec<Series>> {
    let end_time = |series: &Series| series.first_time + series.num_steps();
    let times = shares.ranges(all.iter().map(end_time).max().unwrap_or(0));
    let mut parts: PerSplit<Vec<Series>> = PerSplit::default();
    for series in &all {
        let steps_at = |times: &Range<usize>| {
            let to_step = |time: usize| time.saturating_sub(series.first_time).min(series.num_steps());
            to_step(times.start)..to_step(times.end)
        };
        push_slice(&mut parts.train, series, steps_at(&times.train));
        push_slice(&mut parts.validation, series, steps_at(&times.validation));
        push_slice(&mut parts.test, series, steps_at(&times.test));
    }
    parts
}

/// Cuts each series of an `.npz` file by itself, since such a file does not say when its series begin.
///
/// A series is *short* if cutting would leave it less than one of its file's windows for training. If a source has
/// several short series, they stay whole, and are taken to stand in the order of time.
pub fn split_each_series(all: Vec<Series>, shares: HeldOutShares, window_steps: usize) -> PerSplit<Vec<Series>> {
    let is_short = |series: &Series| {
        let train_steps = shares.ranges(series.num_steps()).train.len();
        train_steps < window_steps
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
        Series { first_time, ..Series::from_values(first_time..first_time + num_states) }
    }

    fn short_series() -> Vec<Series> {
        (0..10).map(|index| series(100 * index, 5)).collect()
    }

    #[test]
    fn a_long_series_is_cut_so_that_no_step_is_in_two_splits() {
        let parts = split_by_time(vec![series(0, 233)], HeldOutShares { validation: 0.0, test: 0.3 });
        assert_eq!(parts, PerSplit { train: vec![series(0, 163)], validation: vec![], test: vec![series(162, 71)] });
    }

    #[test]
    fn a_record_with_gaps_is_tested_on_its_end_alone() {
        let all = vec![series(0, 30), series(30, 60), series(90, 11)];
        let parts = split_by_time(all, HeldOutShares { validation: 0.0, test: 0.2 });
        assert_eq!(parts.train, [series(0, 30), series(30, 51)]);
        assert_eq!(parts.test, [series(80, 10), series(90, 11)]);
    }

    #[test]
    fn short_series_are_assigned_whole() {
        let short = short_series();
        let parts = split_each_series(short.clone(), HeldOutShares { validation: 0.1, test: 0.2 }, 4);
        assert_eq!(parts.train, short[..7]);
        assert_eq!(parts.validation, short[7..8]);
        assert_eq!(parts.test, short[8..]);
    }

    #[test]
    fn long_and_short_series_can_be_mixed() {
        let short = short_series();
        let all = [vec![series(5000, 41)], short.clone()].concat();
        let parts = split_each_series(all, HeldOutShares { validation: 0.0, test: 0.2 }, 4);
        assert_eq!(parts.train[1..], short[..8]);
        assert_eq!(parts.test[0], series(5032, 9));
        assert_eq!(parts.test[1..], short[8..]);
    }
}
