//! Mixture-of-experts layers: their sizes and names, and how a router's logits choose experts. No tensor is touched here.

use std::ops::Range;

/// The same for all sparse layers of a model.
#[derive(Debug, Clone)]
pub struct MoeConfig {
    /// In ascending order. The others have an ordinary MLP.
    pub layers: Vec<usize>,
    pub names: &'static ExpertNames,
    /// Of an expert's MLP.
    pub intermediate_size: usize,
    /// That of the MLP which every token goes through.
    pub shared_intermediate_size: Option<usize>,
    pub router: RouterConfig,
}

#[derive(Debug)]
pub struct ExpertNames {
    pub router: &'static str,
    pub experts: &'static str,
    /// Gate, up and down.
    pub parts: [&'static str; 3],
    pub shared: &'static str,
    pub shared_gate: Option<&'static str>,
    /// If the checkpoint has all experts in two tensors: that of their gates and ups, and that of their downs.
    pub fused: Option<[&'static str; 2]>,
}

#[derive(Debug, Clone, Copy)]
pub struct RouterConfig {
    pub num_experts: usize,
    /// For each token.
    pub top_k: usize,
    /// Whether the chosen experts' probabilities are scaled to a sum of 1.
    pub renormalises: bool,
    /// Multiplies their weights.
    pub scale: f32,
    /// The experts form so many groups, and only those of the second number of best groups may be chosen.
    pub groups: [usize; 2],
}

/// What a router made of some rows.
#[derive(Clone)]
pub struct RouterOutput {
    router: RouterConfig,
    probabilities: Vec<f32>,
    /// For each row its experts, best first, each with the weight of its output.
    pub choices: Vec<(u32, f32)>,
}

/// The numbers of the `count` largest values. Equals keep their order.
fn best(values: impl Iterator<Item = (usize, f32)>, count: usize) -> impl Iterator<Item = usize> {
    let mut values = Vec::from_iter(values);
    values.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    values.into_iter().take(count).map(|(index, _)| index)
}

fn largest(values: &[f32]) -> f32 {
    values.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

impl RouterConfig {
    /// `logits` has a row for each token.
    pub fn route(self, mut logits: Vec<f32>) -> RouterOutput {
        let (size, mut choices) = (self.num_experts / self.groups[0], Vec::new());
        for row in logits.chunks_mut(self.num_experts) {
            let open = best(row.chunks(size).map(largest).enumerate(), self.groups[1]);
            let open = open.flat_map(|group| group * size..(group + 1) * size);
            let (chosen, top) =
                (Vec::from_iter(best(open.map(|expert| (expert, row[expert])), self.top_k)), largest(row));
            row.iter_mut().for_each(|value| *value = (*value - top).exp());
            let sum: f32 = row.iter().sum();
            row.iter_mut().for_each(|value| *value /= sum);
            let divisor = if self.renormalises { chosen.iter().map(|&expert| row[expert]).sum() } else { 1.0 };
            choices.extend(chosen.into_iter().map(|expert| (expert as u32, self.scale * row[expert] / divisor)));
        }
        RouterOutput { router: self, probabilities: logits, choices }
    }
}

impl RouterOutput {
    /// The gradient of the logits, from that of the weights.
    pub fn of_logits(&self, of_weights: &[f32]) -> Vec<f32> {
        let (RouterConfig { num_experts: experts, top_k: chosen, renormalises, scale, .. }, mut all) =
            (self.router, vec![0.0; self.probabilities.len()]);
        let rows = self.choices.chunks(chosen).zip(of_weights.chunks(chosen)).zip(self.probabilities.chunks(experts));
        for (out, ((choices, of_weights), probabilities)) in all.chunks_mut(experts).zip(rows) {
            let mean: f32 = choices.iter().zip(of_weights).map(|((_, weight), slope)| weight * slope).sum();
            if !renormalises {
                out.iter_mut().zip(probabilities).for_each(|(out, probability)| *out = -probability * mean);
            }
            for (&(expert, weight), slope) in choices.iter().zip(of_weights) {
                out[expert as usize] += weight * if renormalises { slope - mean / scale } else { *slope };
            }
        }
        all
    }

    /// DeepSeek's balance loss of one sequence, `Σ load · mean probability` over the experts, which is 1 when all share
    /// the tokens evenly. It is multiplied by `factor`, and its gradient added to `of_logits`.
    pub fn balance(&self, rows: Range<usize>, factor: f32, of_logits: &mut [f32]) -> f64 {
        let (RouterConfig { num_experts: experts, top_k: chosen, .. }, count) = (self.router, rows.len() as f32);
        let (mut loads, mut loss) = (vec![0.0; experts], 0.0);
        for &(expert, _) in &self.choices[rows.start * chosen..rows.end * chosen] {
            loads[expert as usize] += factor * experts as f32 / (chosen as f32 * count * count);
        }
        for (out, probabilities) in
            of_logits.chunks_mut(experts).zip(self.probabilities.chunks(experts)).take(rows.end).skip(rows.start)
        {
            let mean: f32 = probabilities.iter().zip(&loads).map(|(probability, load)| probability * load).sum();
            out.iter_mut()
                .zip(probabilities)
                .zip(&loads)
                .for_each(|((out, probability), load)| *out += probability * (load - mean));
            loss += f64::from(mean);
        }
        loss
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::tests::{assert_close, noise};

    const ROUTER: RouterConfig =
        RouterConfig { num_experts: 6, top_k: 2, renormalises: false, scale: 1.5, groups: [1, 1] };

    #[test]
    fn ties_go_to_the_lower_id_and_closed_groups_get_nothing() {
        let experts = |router: RouterConfig| {
            Vec::from_iter(router.route(vec![0.0, 2.0, 3.0, 1.0, 2.0, 2.0]).choices.iter().map(|choice| choice.0))
        };
        assert_eq!([experts(ROUTER), experts(RouterConfig { groups: [3, 1], ..ROUTER })], [[2, 1], [2, 3]]);
    }

    #[test]
    fn the_balance_loss_is_one_when_even_and_has_the_gradient_of_finite_differences() {
        let loss = |logits: Vec<f32>, slopes: &mut [f32]| ROUTER.route(logits).balance(1..4, 2.0, slopes) as f32;
        let even = (0..24).map(|index| f32::from(index % 6 / 2 == index / 6 % 3)).collect();
        assert_close(&[loss(even, &mut [0.0; 24])], &[2.0], 1e-6, "an even load");
        let (logits, mut slopes) = (Vec::from_iter(noise(24, "logits").iter().map(|value| 3.0 * value)), [0.0; 24]);
        loss(logits.clone(), &mut slopes);
        let moved = |index: usize, step: f32| {
            let logits =
                logits.iter().enumerate().map(|(other, value)| value + if other == index { step } else { 0.0 });
            loss(logits.collect(), &mut [0.0; 24])
        };
        let numeric = Vec::from_iter((0..24).map(|index| (moved(index, 5e-3) - moved(index, -5e-3)) / 1e-2));
        assert!(slopes[..6] == [0.0; 6] && slopes.iter().any(|slope| slope.abs() > 0.05));
        assert_close(&slopes, &numeric, 2e-4, "slopes");
    }
}
