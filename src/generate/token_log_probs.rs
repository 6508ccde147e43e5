//! The log-probability of each token of a reply, with the likeliest tokens that could have stood in its place.

use serde::{Deserialize, Serialize};

/// A token with a logit or a log-probability.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ScoredToken {
    pub token: u32,
    pub score: f32,
}

/// Log-probabilities at one position of a reply. They are at temperature 1, among the tokens that the reply's
/// constraints allow.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TokenLogProbs {
    pub chosen: ScoredToken,
    /// The likeliest tokens, in descending order.
    pub top: Vec<ScoredToken>,
}

impl TokenLogProbs {
    /// Takes the `logits` of all allowed tokens, of which `chosen` is one.
    pub(super) fn from_logits(chosen: u32, mut logits: Vec<ScoredToken>, num_top: usize) -> Self {
        logits.retain(|logit| logit.score.is_finite());
        let max = logits.iter().map(|logit| logit.score).fold(f32::NEG_INFINITY, f32::max);
        let sum: f64 = logits.iter().map(|logit| f64::from((logit.score - max).exp())).sum();
        let normalize = |logit: &ScoredToken| ScoredToken { score: (logit.score - max) - sum.ln() as f32, ..*logit };
        let chosen = normalize(logits.iter().find(|logit| logit.token == chosen).expect("the chosen token is allowed"));

        let likeliest_first =
            |a: &ScoredToken, b: &ScoredToken| b.score.total_cmp(&a.score).then(a.token.cmp(&b.token));
        if num_top < logits.len() {
            logits.select_nth_unstable_by(num_top, likeliest_first);
            logits.truncate(num_top);
        }
        logits.sort_unstable_by(likeliest_first);
        Self { chosen, top: logits.iter().map(normalize).collect() }
    }

    /// Returns the log-probabilities where a constraint allows only `token`.
    pub(super) fn forced(token: u32, num_top: usize) -> Self {
        Self::from_logits(token, vec![ScoredToken { token, score: 0.0 }], num_top)
    }
}
