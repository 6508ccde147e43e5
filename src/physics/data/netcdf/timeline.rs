//! The time step of a netCDF file, and the gaps in its times.

use std::ops::Range;

use super::variable::{Dimension, NetcdfVariable};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// The share by which a time step may differ from the median. Times that are stored as f32 days need that much.
const TIME_STEP_TOLERANCE: f64 = 0.01;
/// A step that is longer than this many usual ones is a gap.
const MIN_GAP_STEPS: f64 = 1.5;

pub struct Timeline {
    pub dim: Dimension,
    pub dt_seconds: f64,
    /// The indices of the times between one gap and the next.
    pub segments: Vec<Range<usize>>,
}

impl Timeline {
    /// Reads `variable`, which must have one dimension, and rise evenly along it but for gaps.
    pub fn read(variable: &NetcdfVariable, monitor: &dyn Monitor) -> Result<Self> {
        let location = variable.location();
        let [dim @ Dimension { size: 2.., .. }] = &variable.dims[..] else {
            let help = "map `time` to the time coordinate";
            return Err(Error::input(location, "it is not a list of two times or more", help));
        };
        variable.check_complete(|_| true, "fill it in, or cut the file short of it")?;
        let times = variable.values()?;
        let steps: Vec<f64> = times.array_windows().map(|[before, after]| after - before).collect();
        let mut sorted = steps.clone();
        sorted.sort_by(f64::total_cmp);
        let median = sorted[(sorted.len() - 1) / 2];
        if median < 0.0 {
            return Err(Error::input(location, "the times run backwards", "sort the file by time, the earliest first"));
        }

        let mut segments = Vec::new();
        let mut start = 0;
        for (time, &step) in (1..).zip(&steps) {
            if median > 0.0 && step > MIN_GAP_STEPS * median {
                segments.push(start..time);
                start = time;
            } else if step <= 0.0 || (step - median).abs() > TIME_STEP_TOLERANCE * median {
                return Err(Error::input(
                    format!("{location} at {} {time}", dim.name),
                    format!("the times do not rise evenly: this step is {step:.0} s, and most are {median:.0} s"),
                    "interpolate to even times, or cut the file at this place",
                ));
            }
        }
        segments.push(start..times.len());
        let num_gaps = segments.len() - 1;
        if num_gaps > 0 {
            let time = segments[1].start;
            let subject = if num_gaps == 1 { "a gap".to_owned() } else { format!("{num_gaps} gaps, the first") };
            let length = steps[time - 1];
            monitor.note(&format!(
                "Gaps     {location}: {subject} of {length:.0} s before {} {time}; no window crosses a gap",
                dim.name
            ));
        }

        let duration: f64 = segments.iter().map(|segment| times[segment.end - 1] - times[segment.start]).sum();
        let mean_step = duration / (steps.len() - num_gaps) as f64;
        let is_nearly_whole = (mean_step.round() / mean_step - 1.0).abs() < 1e-3;
        let dt_seconds = if is_nearly_whole { mean_step.round() } else { mean_step };
        Ok(Self { dim: dim.clone(), dt_seconds, segments })
    }
}
