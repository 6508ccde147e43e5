//! The value heads that an ILQL run starts with.

use crate::adapter::value_heads::ValueHeadsConfig;
use crate::config::IlqlConfig;
use crate::pretrained::ModelFiles;
use crate::task::Task;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// The width of a head, unless twice the hidden size is less. A Q head has this many parameters for each token, in four
/// copies.
const DEFAULT_HEAD_WIDTH: usize = 256;

pub fn value_heads_config(ilql: &IlqlConfig, task: &Task, files: &ModelFiles) -> Result<ValueHeadsConfig> {
    let hidden_size = files.config.hidden_size;
    Ok(ValueHeadsConfig {
        q_heads: if ilql.two_qs { 2 } else { 1 },
        hidden: hidden_size,
        width: ilql.head_size.unwrap_or(DEFAULT_HEAD_WIDTH.min(2 * hidden_size)),
        vocabulary: files.config.vocab_size,
        returns: Some(task.return_scaling()),
        decoding: task.ilql_decoding(files, None)?,
    })
}

/// Generation reads only the target networks, so a run in which they hardly move steers with next to nothing.
pub fn warn_of_slow_targets(ilql: &IlqlConfig, num_steps: usize, monitor: &dyn Monitor) {
    let num_syncs = num_steps / ilql.sync_every;
    let percent_moved = 100.0 * (1.0 - (1.0 - ilql.alpha).powf(num_syncs as f64));
    if percent_moved < 50.0 {
        monitor.warning(&format!(
            "the target heads, which steer generation, will barely move: {num_syncs} synchronisations take them \
             {percent_moved:.0}% of the way from their start. Raise `method.alpha` or `train.steps`, or lower `method.sync_every`"
        ));
    }
}
