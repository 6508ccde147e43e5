//! The defaults that depend on the network, on the data or on the length of the run.

use crate::physics::config::{Config, Init, TrainSettings};
use crate::util::error::Result;

/// The default of `train.l2` times the number of training windows. Like a prior, it counts for less the more data there
/// are.
const L2_TIMES_WINDOWS: f64 = 6.0;

/// Fills in the keys of a new run that are not set. `can_start_linear` says whether its network has a linear part.
pub fn fill_in(train: &mut TrainSettings, num_windows: usize, can_start_linear: bool, config: &Config) -> Result<()> {
    if train.init == Some(Init::Linear) && !can_start_linear {
        let problem = "only the built-in network with `model.skip` can start from the linear model";
        return Err(config.file.error("train.init", problem, "leave this key out"));
    }
    let init = *train.init.get_or_insert(if can_start_linear { Init::Linear } else { Init::Zeros });
    train.window_growth_steps.get_or_insert(train.steps / 2);
    train.l2.get_or_insert(if init == Init::Linear { L2_TIMES_WINDOWS / num_windows as f64 } else { 0.0 });
    Ok(())
}

/// Fills in the keys of a resumed run that are not set, with the values that it was `saved` with. A checkpoint that has no
/// value for one started from zeros, on whole windows.
pub fn keep_saved(train: &mut TrainSettings, saved: &TrainSettings) {
    train.init = train.init.or(saved.init);
    train.window_growth_steps = train.window_growth_steps.or(saved.window_growth_steps);
    train.l2 = train.l2.or(saved.l2);
}
