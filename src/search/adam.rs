//! AdamW as PyTorch has it, after clipping the whole gradient's norm.

use std::ops::Range;

use rayon::prelude::*;

use super::Position;

const EPSILON: f64 = 1e-8;
/// Numbers in a thread's share. It is fixed so that a sum does not depend on the threads.
const SHARE: usize = 1 << 16;

pub fn norm(gradient: &[f32]) -> f64 {
    let squares = gradient.par_chunks(SHARE).map(|share| share.iter().map(|&g| f64::from(g).powi(2)).sum::<f64>());
    squares.collect::<Vec<_>>().iter().sum::<f64>().sqrt()
}

/// The factor that brings a gradient of this `norm` down to `max_norm`. With 0 for that, nothing is clipped.
pub fn clipping(norm: f64, max_norm: f64) -> f64 {
    if max_norm > 0.0 { (max_norm / (norm + 1e-6)).min(1.0) } else { 1.0 }
}

#[derive(Clone, Copy)]
pub struct Adam<'a> {
    pub rate: f64,
    pub betas: [f64; 2],
    /// Multiplies the gradient.
    pub scale: f64,
    pub weight_decay: f64,
    /// The parameters that decay.
    pub decayed: &'a [Range<usize>],
}

impl Adam<'_> {
    /// With PyTorch's betas, no clipping and no decay.
    pub fn new(rate: f64) -> Self {
        Self { rate, betas: [0.9, 0.999], scale: 1.0, weight_decay: 0.0, decayed: &[] }
    }

    /// Takes update number `step`, counted from 1, for the parameters from `first` on that `gradient` covers.
    pub fn update(&self, position: &mut Position, first: usize, gradient: &[f32], step: usize) {
        let Self { rate, betas, scale, weight_decay, decayed } = *self;
        let Position { parameters, mean, spread } = position;
        for range in decayed.iter().filter(|_| weight_decay > 0.0) {
            let kept = (1.0 - rate * weight_decay) as f32;
            parameters[range.clone()]
                .par_chunks_mut(SHARE)
                .for_each(|share| share.iter_mut().for_each(|value| *value *= kept));
        }
        let [parameters, mean, spread] = [parameters, mean, spread].map(|all| &mut all[first..first + gradient.len()]);
        let [mean_share, square_share] = betas.map(|beta| 1.0 - beta.powf(step as f64));
        let moments = mean.par_chunks_mut(SHARE).zip(spread.par_chunks_mut(SHARE));
        let shares = parameters.par_chunks_mut(SHARE).zip(gradient.par_chunks(SHARE)).zip(moments);
        shares.for_each(|((parameters, gradient), (mean, spread))| {
            for (((parameter, &g), mean), square) in parameters.iter_mut().zip(gradient).zip(mean).zip(spread) {
                let g = f64::from(g) * scale;
                *mean = (betas[0] * f64::from(*mean) + (1.0 - betas[0]) * g) as f32;
                *square = (betas[1] * f64::from(*square) + (1.0 - betas[1]) * g * g) as f32;
                *parameter -= (rate * f64::from(*mean)
                    / mean_share
                    / ((f64::from(*square) / square_share).sqrt() + EPSILON)) as f32;
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clipped_updates_match_pytorch() {
        // From `torch.optim.Adam` at rate 0.1 after `clip_grad_norm_` to 1. Only the first and last steps are clipped.
        let mut position = Position::new(vec![0.1, 0.2, 0.3]);
        for (step, gradient) in (1..).zip([[3.0, -4.0, 0.0], [0.1, 0.2, -0.3], [-1.0, 0.5, 2.0]]) {
            Adam { scale: clipping(norm(&gradient), 1.0), ..Adam::new(0.1) }.update(&mut position, 0, &gradient, step);
        }
        crate::backend::tests::assert_close(
            &position.parameters,
            &[-0.090_249, 0.365_67, 0.332_686],
            1e-6,
            "parameters",
        );
    }
}
