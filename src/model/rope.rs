//! Rotary position embeddings and their scalings.

use std::f64::consts::TAU;

#[derive(Debug, Clone)]
pub struct Rope {
    /// Radians for each position, one value for each pair of a head's components.
    frequencies: Vec<f32>,
    /// Multiplies both cosine and sine.
    amplitude: f32,
    /// What DeepSeek multiplies all scores by under this scaling.
    pub sharpening: f32,
}

/// How frequencies are lowered to lengthen the context. `original` is the context of pretraining.
#[derive(Debug, Clone, Copy)]
pub enum Scaling {
    None,
    Linear { factor: f64 },
    Llama3 { factor: f64, original: f64, low_turns: f64, high_turns: f64 },
    Yarn { factor: f64, original: f64, low_turns: f64, high_turns: f64, truncate: bool, amplitude: f64 },
}

impl Rope {
    pub fn new(theta: f64, head_width: usize, scaling: Scaling) -> Self {
        let width = head_width as f64;
        let frequency = |pair: usize| {
            // In f32 and in this order, as the models were trained: late positions magnify the rounding.
            let plain = f64::from((theta as f32).powf(2.0 * pair as f32 / head_width as f32).recip());
            let (factor, slowed) = match scaling {
                Scaling::None => (1.0, 0.0),
                Scaling::Linear { factor } => (factor, 1.0),
                Scaling::Llama3 { factor, original, low_turns, high_turns } => {
                    (factor, (high_turns - original * plain / TAU) / (high_turns - low_turns))
                }
                Scaling::Yarn { factor, original, low_turns, high_turns, truncate, .. } => {
                    let pair_with = |turns: f64| width * (original / (turns * TAU)).ln() / (2.0 * theta.ln());
                    let (first, last) = (pair_with(high_turns), pair_with(low_turns));
                    let (first, last) = if truncate { (first.floor(), last.ceil()) } else { (first, last) };
                    let (first, last) = (first.max(0.0), last.min(width - 1.0));
                    (factor, (pair as f64 - first) / if first == last { 0.001 } else { last - first })
                }
            };
            let slowed = slowed.clamp(0.0, 1.0);
            (plain * (1.0 - slowed + slowed / factor)) as f32
        };
        let amplitude = if let Scaling::Yarn { amplitude, .. } = scaling { amplitude as f32 } else { 1.0 };
        Self { frequencies: (0..head_width / 2).map(frequency).collect(), amplitude, sharpening: 1.0 }
    }

    /// Of components that are turned in each head.
    pub fn pairs(&self) -> usize {
        self.frequencies.len()
    }

    /// Cosines and sines, a row for each position.
    pub fn tables(&self, positions: &[usize]) -> [Vec<f32>; 2] {
        let angles = positions
            .iter()
            .flat_map(|&position| self.frequencies.iter().map(move |frequency| position as f32 * frequency));
        let (sin, cos) =
            angles.map(f32::sin_cos).map(|(sin, cos)| (sin * self.amplitude, cos * self.amplitude)).unzip();
        [cos, sin]
    }
}
