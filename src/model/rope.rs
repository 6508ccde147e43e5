//! Rotary position embeddings (RoPE), and the scalings that lengthen a model's context.

use std::f64::consts::TAU;

use burn::tensor::backend::Backend;

use super::cache_spec::PrefixKey;
use crate::backend::{CosSin, from_host};

/// The frequencies of a model's rotary embedding.
#[derive(Debug, Clone)]
pub struct Rope {
    pub theta: f64,
    pub scaling: RopeScaling,
    /// For each pair of a head's components, the radians by which it turns from one position to the next.
    inv_freq: Vec<f32>,
    /// Multiplies both cosine and sine.
    pub attention_factor: f32,
    /// What DeepSeek multiplies all attention scores by under YaRN: the square of its `mscale`.
    pub softmax_scale_factor: f32,
    /// Set under LongRoPE, where the frequencies above are those of short sequences.
    pub long: Option<LongRope>,
}

/// The frequencies that LongRoPE gives to all positions of a sequence with more than `threshold` tokens.
#[derive(Debug, Clone)]
pub struct LongRope {
    pub threshold: usize,
    inv_freq: Vec<f32>,
}

/// How frequencies are lowered to lengthen the context, with the fields of `rope_scaling` in `config.json`.
///
/// `original_max_positions` is the context of pretraining. The other bounds count the full turns that a pair of
/// components makes within it: slower pairs are divided by `factor`, and faster ones are left alone.
#[derive(Debug, Clone, Copy)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        original_max_positions: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
    },
    Yarn {
        factor: f64,
        original_max_positions: f64,
        beta_slow: f64,
        beta_fast: f64,
        truncate: bool,
        attention_factor: f64,
        softmax_scale_factor: f32,
    },
}

impl Rope {
    /// `rotary_dim` is the number of components of each head that are rotated.
    pub fn new(theta: f64, rotary_dim: usize, scaling: RopeScaling) -> Self {
        let inv_freq = (0..rotary_dim / 2).map(|pair| scaled_inv_freq(pair, theta, rotary_dim, scaling)).collect();
        match scaling {
            RopeScaling::Yarn { attention_factor, softmax_scale_factor, .. } => Self {
                theta,
                scaling,
                inv_freq,
                attention_factor: attention_factor as f32,
                softmax_scale_factor,
                long: None,
            },
            _ => Self { theta, scaling, inv_freq, attention_factor: 1.0, softmax_scale_factor: 1.0, long: None },
        }
    }

    /// Applies LongRoPE to unscaled frequencies. Each list has a divisor for each of them.
    pub fn with_long_rope(
        self,
        short_factor: &[f32],
        long_factor: &[f32],
        threshold: usize,
        attention_factor: f32,
    ) -> Self {
        let divided = |factors: &[f32]| self.inv_freq.iter().zip(factors).map(|(freq, factor)| freq / factor).collect();
        let long = LongRope { threshold, inv_freq: divided(long_factor) };
        Self { inv_freq: divided(short_factor), attention_factor, long: Some(long), ..self }
    }

    /// Returns the number of components of each head that are rotated.
    pub fn rotary_dim(&self) -> usize {
        2 * self.inv_freq.len()
    }

    /// Returns what the scaling has divided each frequency by.
    pub fn frequency_divisors(&self) -> Vec<f32> {
        let unscaled = Self::new(self.theta, self.rotary_dim(), RopeScaling::None);
        unscaled.inv_freq.iter().zip(&self.inv_freq).map(|(unscaled, scaled)| unscaled / scaled).collect()
    }

    /// Returns the rotations of rows at these `positions`, in sequences with these `keys`.
    pub fn cos_sin<B: Backend>(&self, positions: &[usize], keys: &[PrefixKey], device: &B::Device) -> CosSin<B> {
        let num_pairs = self.inv_freq.len();
        let mut cos_table = Vec::with_capacity(positions.len() * num_pairs);
        let mut sin_table = Vec::with_capacity(positions.len() * num_pairs);
        for (&position, key) in positions.iter().zip(keys) {
            let long = self.long.as_ref().filter(|_| key.uses_long_rope);
            for inv_freq in long.map_or(&self.inv_freq, |long| &long.inv_freq) {
                let (sin, cos) = (position as f32 * inv_freq).sin_cos();
                cos_table.push(cos * self.attention_factor);
                sin_table.push(sin * self.attention_factor);
            }
        }
        CosSin { cos: from_host(cos_table, num_pairs, device), sin: from_host(sin_table, num_pairs, device) }
    }
}

fn scaled_inv_freq(pair: usize, theta: f64, rotary_dim: usize, scaling: RopeScaling) -> f32 {
    // This is in f32 and in this order, as the models were trained: late positions magnify the rounding.
    let inv_freq = f64::from((theta as f32).powf(2.0 * pair as f32 / rotary_dim as f32).recip());
    // A `ramp` of 0 keeps the frequency, and a `ramp` of 1 divides it by `factor`.
    let interpolate = |factor: f64, ramp: f64| {
        let ramp = ramp.clamp(0.0, 1.0);
        (inv_freq * (1.0 - ramp + ramp / factor)) as f32
    };
    match scaling {
        RopeScaling::None => inv_freq as f32,
        RopeScaling::Linear { factor } => interpolate(factor, 1.0),
        RopeScaling::Llama3 { factor, original_max_positions, low_freq_factor, high_freq_factor } => {
            let turns = original_max_positions * inv_freq / TAU;
            interpolate(factor, (high_freq_factor - turns) / (high_freq_factor - low_freq_factor))
        }
        RopeScaling::Yarn { factor, original_max_positions, beta_slow, beta_fast, truncate, .. } => {
            let dim = rotary_dim as f64;
            let pair_with_turns = |turns: f64| dim * (original_max_positions / (turns * TAU)).ln() / (2.0 * theta.ln());
            let mut low = pair_with_turns(beta_fast);
            let mut high = pair_with_turns(beta_slow);
            if truncate {
                low = low.floor();
                high = high.ceil();
            }
            low = low.max(0.0);
            high = high.min(dim - 1.0);
            let ramp_len = if low == high { 0.001 } else { high - low };
            interpolate(factor, (pair as f64 - low) / ramp_len)
        }
    }
}
