//! How the rows of a packed batch continue the states of recurrent layers.
//!
//! A recurrent layer keeps a state of a fixed size for each sequence, in place of keys and values. A layer's states are
//! the rows of one tensor. A batch is cut into *runs* wherever a state must be kept or copied.

use std::ops::Range;

/// Stands in [`ConvLayout::taps`] for a position before the start of the sequence, whose input is zero.
pub const PADDING: u32 = u32::MAX;

/// Consecutive rows of one sequence, which update one state in place.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Run {
    pub rows: Range<usize>,
    /// The index of the state that the rows update.
    pub state: usize,
    /// The state that is first copied there, which may be the same one. Without one, the state starts at zero.
    pub source: Option<usize>,
}

/// The runs of a batch. They must be computed in order, since a run may reuse the state of an earlier one.
#[derive(Debug, Clone, Default)]
pub struct RecurrentLayout {
    pub runs: Vec<Run>,
    /// The number of states that a layer needs during this batch.
    pub num_states: usize,
}

/// Which inputs a causal convolution reads. Its state is a sequence's last `kernel_size - 1` inputs.
///
/// Each index counts through the batch's rows, and then through the inputs in the states that earlier batches left.
#[derive(Debug, Clone)]
pub struct ConvLayout {
    pub kernel_size: usize,
    /// `[rows, kernel_size]`: the inputs of each row, the oldest first.
    pub taps: Vec<u32>,
    /// `[num_states, kernel_size - 1]`: the inputs that make the states after this batch.
    pub next_states: Vec<u32>,
}

impl ConvLayout {
    /// `positions` has each row's position in its sequence, and earlier batches have left `num_cached_states`.
    pub fn new(layout: &RecurrentLayout, positions: &[usize], kernel_size: usize, num_cached_states: usize) -> Self {
        let state_len = kernel_size - 1;
        let cached_inputs = positions.len()..positions.len() + num_cached_states * state_len;
        let mut states: Vec<u32> = cached_inputs.map(|input| input as u32).collect();
        states.resize(layout.num_states * state_len, 0);

        let mut taps = Vec::with_capacity(positions.len() * kernel_size);
        for run in &layout.runs {
            if let Some(source) = run.source {
                states.copy_within(source * state_len..(source + 1) * state_len, run.state * state_len);
            }
            let state = &mut states[run.state * state_len..][..state_len];
            for row in run.rows.clone() {
                let num_padded = state_len.saturating_sub(positions[row]);
                taps.extend(std::iter::repeat_n(PADDING, num_padded));
                taps.extend(&state[num_padded..]);
                taps.push(row as u32);
                state.rotate_left(1);
                state[state_len - 1] = row as u32;
            }
        }
        Self { kernel_size, taps, next_states: states }
    }
}
