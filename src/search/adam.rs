//! Adam with PyTorch's constants, after clipping the whole gradient's norm.

use super::Position;

const BETAS: [f64; 2] = [0.9, 0.999];
const EPSILON: f64 = 1e-8;

pub fn norm(gradient: &[f32]) -> f64 {
    gradient.iter().map(|&g| f64::from(g).powi(2)).sum::<f64>().sqrt()
}

/// Takes update number `step`, counted from 1. A `max_norm` of 0 clips nothing.
pub fn update(position: &mut Position, gradient: &[f32], step: usize, rate: f64, max_norm: f64) {
    let scale = if max_norm > 0.0 { (max_norm / (norm(gradient) + 1e-6)).min(1.0) } else { 1.0 };
    let [mean_share, square_share] = BETAS.map(|beta| 1.0 - beta.powf(step as f64));
    let Position { parameters, mean, spread } = position;
    for (((parameter, &g), mean), square) in parameters.iter_mut().zip(gradient).zip(mean).zip(spread) {
        let g = f64::from(g) * scale;
        *mean = (BETAS[0] * f64::from(*mean) + (1.0 - BETAS[0]) * g) as f32;
        *square = (BETAS[1] * f64::from(*square) + (1.0 - BETAS[1]) * g * g) as f32;
        *parameter -=
            (rate * f64::from(*mean) / mean_share / ((f64::from(*square) / square_share).sqrt() + EPSILON)) as f32;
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
            update(&mut position, &gradient, step, 0.1, 1.0);
        }
        crate::backend::tests::assert_close(
            &position.parameters,
            &[-0.090_249, 0.365_67, 0.332_686],
            1e-6,
            "parameters",
        );
    }
}
