//! How many tokens of prompts a step reads.
//!
//! Every reply under way waits for each step, and so does a new request. What a token costs depends on the model, the
//! device and its position in the prompt, so the budget follows the time that the last steps took.

use std::time::Duration;

/// How long the prompts of a step should take.
const TARGET: Duration = Duration::from_millis(200);
/// With fewer tokens, a step is spent on reading the weights, and hardly becomes shorter.
const MIN_TOKENS: usize = 32;

pub struct PrefillBudget {
    pub num_tokens: usize,
}

impl PrefillBudget {
    pub fn new() -> Self {
        Self { num_tokens: 2 * MIN_TOKENS }
    }

    /// Learns from a step of `num_tokens`, of which `num_prefill_tokens` were of prompts.
    pub fn update(&mut self, num_tokens: usize, num_prefill_tokens: usize, elapsed: Duration) {
        // A step far below the budget says little about a full one.
        if 2 * num_prefill_tokens < self.num_tokens {
            return;
        }
        let tokens_in_target = num_tokens as f64 * TARGET.div_duration_f64(elapsed);
        self.num_tokens = (tokens_in_target as usize).clamp(MIN_TOKENS, 2 * self.num_tokens);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_settles_at_the_tokens_that_fit_in_the_target_time() {
        for (microseconds_per_token, expected) in [(100, 2000), (2000, 100), (50_000, MIN_TOKENS)] {
            let mut budget = PrefillBudget::new();
            for _ in 0..8 {
                let full = budget.num_tokens;
                budget.update(full, full, Duration::from_micros(microseconds_per_token * full as u64));
                budget.update(1, 0, Duration::from_secs(1));
            }
            assert!(budget.num_tokens.abs_diff(expected) <= 1, "{}", budget.num_tokens);
        }
    }
}
