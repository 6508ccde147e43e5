use burn::backend::Autodiff;
use burn_flex::Flex;
use rand::RngExt;

use super::*;
use crate::adapter::GradRegistry;
use crate::backend::{from_host, to_host};
use crate::linear::{Features, LabelMode};
use crate::optim::{NamedTensors, UpdateRule};
use crate::util::random::stream;

#[test]
fn a_token_counts_once_for_each_text_that_has_it() {
    let weights = fit_token_weights(&[&[0, 0, 1], &[0], &[0, 2]], 4);
    let expected = [1.0, 2.0_f32.ln() + 1.0, 2.0_f32.ln() + 1.0, 4.0_f32.ln() + 1.0].map(|idf| idf.powf(1.5));
    assert!(weights.iter().zip(expected).all(|(weight, expected)| (weight - expected).abs() < 1e-6), "{weights:?}");
}

#[test]
fn the_head_under_training_gives_the_logits_of_the_head_on_the_host() {
    let config = ClassificationHeadConfig {
        labels: ["a", "b", "c"].map(String::from).to_vec(),
        problem_type: LabelMode::Single,
        hidden_size: 4,
        vocab_size: 6,
        layers: vec![0, 1, 2],
        start_token_id: 0,
        max_tokens: 8,
        num_ngrams: 1,
    };
    let mut rng = stream(0, "head", &[]);
    let flat: Vec<f32> = (0..config.num_parameters()).map(|_| rng.random_range(0.1..1.0)).collect();
    let texts: [&[u32]; 3] = [&[1, 5, 2], &[4], &[3, 3]];
    let width = config.num_mean_features();
    let mut hidden: Vec<f32> = (0..6 * width).map(|_| rng.random_range(-3.0..3.0)).collect();

    let device = Default::default();
    let infos = config.parameter_infos(UpdateRule::Frozen);
    let shapes = infos.iter().map(|info| (info.name.as_str(), info.shape));
    let parameters = NamedTensors::<Flex>::from_flat(shapes, &flat, &device);
    let trained = TrainedHead::from_parameters(&config, &parameters, &mut GradRegistry::Inference);
    let found = to_host(trained.forward(from_host::<Autodiff<Flex>>(hidden.clone(), width, &device), &texts));

    let head = ClassificationHead::from_flat(config.clone(), &flat);
    config.normalize_states(&mut hidden);
    let rows: [&[u32]; 3] = [&[0, 1, 2], &[3], &[4, 5]];
    for ((text, rows), found) in texts.iter().zip(rows).zip(found.chunks(3)) {
        let weights: Vec<f32> = text.iter().map(|&token| head.token_weights[token as usize]).collect();
        let dense = head.scaler.transform(&config.pool(&hidden, rows, &weights), &config);
        let expected = head.model.logits(&Features { dense, sparse: Vec::new() });
        assert!(found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() < 1e-5), "{found:?}");
    }
}
