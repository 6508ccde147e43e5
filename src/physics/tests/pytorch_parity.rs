//! Rollouts, losses, gradients, Jacobians and tendencies against PyTorch in f64.

use burn_ndarray::NdArray;
use serde::Deserialize;

use super::fixtures::{one_micro_batch, reference_path, reference_record};
use crate::backend::tests::assert_close;
use crate::backend::{DefaultBackend, TransformerOps, to_host};
use crate::optim::NamedTensors;
use crate::physics::config::{LossMode, ModelSettings};
use crate::physics::constants::{GRAMS_PER_KG, LATENT_HEAT, SECONDS_PER_DAY};
use crate::physics::data::{WindowStart, stack_states};
use crate::physics::eval::response::LinearResponse;
use crate::physics::factory::ModelFactory;
use crate::physics::loss::RolloutLoss;
use crate::physics::network::mlp::MlpDefinition;
use crate::physics::spec::{MODEL_FILE, NetworkSpec};
use crate::physics::statistics::to_f64;
use crate::physics::training::GradientSum;
use crate::physics::variables::Flux;
use crate::physics::{Columns, Model};

const NUM_STEPS: usize = 19;
const NUM_LEVELS: usize = 5;
const TOLERANCE: f32 = 1e-4;

/// A network, and what PyTorch computed with it on the reference columns.
#[derive(Deserialize)]
struct Case {
    model: ModelSettings,
    mode: LossMode,
    parameters: Vec<f32>,
    loss: f64,
    gradient: Vec<f32>,
    /// The last state of each rollout less its first.
    change: Vec<f32>,
    tendency: Vec<f32>,
    jacobian: Vec<f32>,
}

fn cases() -> Vec<Case> {
    serde_json::from_slice(&std::fs::read(reference_path("expected.json")).unwrap()).unwrap()
}

pub fn check_against_pytorch<B: TransformerOps>() {
    let record = reference_record();
    let starts = record.windows(NUM_STEPS, 1);
    for case in cases() {
        let spec = NetworkSpec::new(&case.model, &record);
        let (factory, _) = ModelFactory::<B>::init(spec, &MlpDefinition, 0, Default::default()).unwrap();
        let parameters = factory.upload(&case.parameters);
        check_loss_and_gradients(&factory, &parameters, &starts, &case);

        let model = factory.model(&parameters);
        let initial = model.to_anomalies(stack_states(&starts, 0));
        let mut state = initial.clone();
        for step in 0..NUM_STEPS {
            state = model.step(state, model.forcing(&starts, step)).state;
        }
        assert_close(&to_host(state - initial), &case.change, TOLERANCE, "rollout");

        let jacobian = LinearResponse::at_training_mean(&factory.frozen_autodiff_model(&parameters)).jacobian;
        let row_major: Vec<f32> = jacobian.row_iter().flat_map(|row| row.iter().map(|&value| value as f32)).collect();
        assert_close(&row_major, &case.jacobian, TOLERANCE, "Jacobian");
    }
}

fn check_loss_and_gradients<B: TransformerOps>(
    factory: &ModelFactory<B>,
    parameters: &NamedTensors<B>,
    starts: &[WindowStart],
    case: &Case,
) {
    let rollout_loss = RolloutLoss { mode: case.mode, num_steps: NUM_STEPS, batch_size: starts.len() };
    let mut sum = GradientSum::new(factory, parameters);
    // The batch comes in two parts, as several micro-batches or ranks would take it.
    for part in [&starts[..1], &starts[1..]] {
        sum.add_rollouts(&rollout_loss, part, &stack_states(part, 0), &one_micro_batch::<B>());
    }
    let (loss, grads) = sum.finish();
    assert!((loss / case.loss - 1.0).abs() < 1e-4, "{:?}: {loss} against {}", case.mode, case.loss);
    for (name, expected) in factory.upload(&case.gradient).iter() {
        let label = format!("{:?} {name}", case.mode);
        assert_close(&to_host(grads.get(name)), &to_host(expected.clone()), TOLERANCE, &label);
    }
}

#[test]
fn rollouts_losses_and_gradients_match_pytorch() {
    check_against_pytorch::<DefaultBackend>();
    check_against_pytorch::<NdArray>();
}

#[test]
fn the_l2_penalty_draws_the_weights_to_their_anchors_and_leaves_the_biases() {
    let case = &cases()[0];
    let spec = NetworkSpec::new(&case.model, &reference_record());
    let (factory, _) = ModelFactory::<DefaultBackend>::init(spec, &MlpDefinition, 0, Default::default()).unwrap();
    let parameters = factory.upload(&case.parameters);
    let mut sum = GradientSum::new(&factory, &parameters);
    sum.add_l2_penalty(0.5, &factory.upload(&vec![0.25; case.parameters.len()]));
    let (loss, grads) = sum.finish();

    let mut expected_loss = 0.0;
    for (name, tensor) in parameters.iter() {
        let l2 = if name.ends_with(".bias") { 0.0 } else { 0.5 };
        let values = to_host(tensor.clone() - 0.25);
        expected_loss += f64::from(l2) / 2.0 * to_f64(&values).map(|value| value * value).sum::<f64>();
        let expected_grad: Vec<f32> = values.iter().map(|value| l2 * value).collect();
        assert_eq!(to_host(grads.get(name)), expected_grad, "{name}");
    }
    assert!((loss / expected_loss - 1.0).abs() < 1e-5, "{loss} against {expected_loss}");
}

#[test]
fn a_saved_model_gives_pytorchs_tendencies_in_si_units() {
    let record = reference_record();
    let mut s = Vec::new();
    let mut q = Vec::new();
    for series in &record.series {
        let (initial_s, initial_q) = series.states[0].split_at(NUM_LEVELS);
        s.extend(to_f64(initial_s));
        q.extend(to_f64(initial_q).map(|q| q * 1e-3));
    }
    let [sensible, latent, insolation]: [Vec<f64>; 3] =
        Flux::ALL.map(|flux| record.series.iter().map(|series| series.surface[0][flux.index()].into()).collect());
    let columns = Columns::new(&s, &q, &sensible, &latent, &insolation);

    let dir = tempfile::tempdir().unwrap();
    for case in cases() {
        NetworkSpec::new(&case.model, &record).save(&case.parameters, &dir.path().join(MODEL_FILE)).unwrap();
        let found = Model::load(dir.path()).unwrap().tendencies(columns, 10_800.0).unwrap();
        let mut per_day = Vec::new();
        for (heating, moistening) in found.s.chunks(NUM_LEVELS).zip(found.q.chunks(NUM_LEVELS)) {
            per_day.extend(heating.iter().map(|rate| (rate * SECONDS_PER_DAY) as f32));
            per_day.extend(moistening.iter().map(|rate| (rate * GRAMS_PER_KG * SECONDS_PER_DAY) as f32));
        }
        assert_close(&per_day, &case.tendency, TOLERANCE, "tendencies");

        let stored_water = record.grid.integral(found.q[..NUM_LEVELS].iter().copied());
        let evaporation = latent[0] / LATENT_HEAT;
        assert!((found.rain[0] + stored_water - evaporation).abs() < 1e-9, "the water budget does not close");
    }
}
