//! The losses of ILQL against PyTorch, on the checkpoint that `scripts/make_ilql_reference.py` wrote.

use burn::tensor::backend::AutodiffBackend;
use burn_flex::Flex;
use burn_ndarray::NdArray;
use serde_json::Value;

use super::*;
use crate::adapter::value_heads::ValueHeadsConfig;
use crate::adapter::{AdapterImpl, AdapterKind, Full, TrainableAdapter};
use crate::backend::tests::assert_close;
use crate::checkpoint::Weights;
use crate::config::{MethodConfig, MethodKind, Settings};
use crate::data::Sample;
use crate::method::{Ilql, LossOutput, Objective, Policy, Sequence, StepBatch, StepContext, Trajectory};
use crate::optim::{NamedTensors, ParameterInfo, UpdateRule};
use crate::util::error::Result;

fn reference(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/ilql").join(name)
}

fn parsed<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

/// Returns a gradient's norm, and its dot products with three waves.
fn digest(gradient: &[f32]) -> [f32; 4] {
    let sum = |term: &dyn Fn(f64, f64) -> f64| {
        (0..).zip(gradient).map(|(index, &value)| term(f64::from(index), value.into())).sum::<f64>()
    };
    let [a, b, c] = [0.1, 1.0, 2.3].map(|frequency: f64| sum(&|index, value| value * (frequency * index).cos()));
    [sum(&|_, value| value * value).sqrt(), a, b, c].map(|value| value as f32)
}

/// One term of ILQL's loss on its own.
struct OneTerm<'a> {
    ilql: &'a Ilql,
    name: &'a str,
}

impl<B: AutodiffBackend> Objective<B> for OneTerm<'_> {
    type Item = Trajectory;

    fn name(&self) -> String {
        self.name.into()
    }

    fn batch(&self, step: &StepContext) -> Result<StepBatch<Trajectory>> {
        Objective::<B>::batch(self.ilql, step)
    }

    fn loss(&self, policy: &Policy<B>, trajectories: &[&Trajectory]) -> LossOutput<B> {
        let terms = self.ilql.terms(policy, trajectories);
        LossOutput::new(match self.name {
            "q" => terms.q,
            "v" => terms.v,
            "cql" => terms.cql,
            _ => terms.awac,
        })
    }
}

fn trajectory(row: &Value) -> Trajectory {
    let tokens: Vec<u32> = parsed(&row["tokens"]);
    let actions: Vec<usize> = parsed(&row["actions"]);
    let loss_mask = (0..tokens.len()).map(|position| actions.contains(&position)).collect();
    Trajectory {
        sequence: Sequence::from_sample(Sample::new(tokens, loss_mask), None),
        total_return: parsed(&row["total"]),
    }
}

/// Checks each term on its own, and its gradient for every tensor of the model and the heads.
pub fn check_terms<B: TransformerOps>(micro_batch_tokens: usize) {
    let expected: Value = serde_json::from_slice(&std::fs::read(reference("expected.json")).unwrap()).unwrap();
    let mut files = ModelFiles::open(reference("trlx").to_str().unwrap(), None, &()).unwrap();
    let (weights, dtype) = files.open_weights(Precision::F32, &()).unwrap();
    let model = files.load::<B>(weights, dtype, Default::default(), &()).unwrap();
    let full = Full { kind: AdapterKind::Full, specs: files.config.param_specs(), dtype };
    let mut adapter = TrainableAdapter::new(Vec::new(), AdapterImpl::Full(full), &model.decoder.device);
    let heads = files.value_heads.clone().unwrap().config;

    let mut parameters = adapter.base_parameters(&model.svd_cache.base_weights, 0).unwrap();
    let saved = Weights::open_file(&reference("trlx/pytorch_model.bin")).unwrap();
    for ParameterInfo { name, .. } in heads.parameter_infos(UpdateRule::NoDecay) {
        parameters.extend(saved.read(&name, saved.shape(&name)).unwrap().to_f32());
    }
    adapter.value_heads = Some(heads);

    let mut settings = Settings::default();
    settings.method.kind = MethodKind::Ilql;
    settings.method.awac_beta = parsed(&expected["awac_beta"]);
    let MethodConfig::Ilql(config) = settings.method_config() else { unreachable!() };
    let ilql = Ilql { config };
    let trajectories: Vec<Trajectory> = expected["batch"].as_array().unwrap().iter().map(trajectory).collect();

    for term in ["q", "v", "cql", "awac"] {
        let batch = StepBatch::per_token(trajectories.clone());
        let options = PassOptions::with_micro_batch_tokens(micro_batch_tokens);
        let found = differentiate(&model, &adapter, &parameters, &OneTerm { ilql: &ilql, name: term }, batch, options);
        assert_close(&[found.metric("loss") as f32], &[parsed(&expected[format!("loss_{term}")])], 1e-5, term);

        let mut gradient = &found.gradient[..];
        for info in
            adapter.parameter_infos(UpdateRule::NoDecay).iter().filter(|info| !info.name.contains("target_q_heads"))
        {
            let found = digest(gradient.split_off(..info.num_elements()).unwrap());
            let what = format!("{term} by {}", info.name);
            match parsed::<[f32; 4]>(&expected[format!("gradient_{term}")][&info.name]) {
                [0.0, ..] => assert_eq!(found[0], 0.0, "{what}"),
                wanted => assert_close(&found, &wanted, 1e-4, &what),
            }
        }
        assert!(gradient.is_empty(), "the targets have no gradient");
    }
}

#[test]
fn each_term_and_its_gradient_match_pytorch_however_the_step_is_divided() {
    check_terms::<Flex>(1024);
    check_terms::<Flex>(1);
    check_terms::<NdArray>(1024);
}

#[test]
fn targets_start_as_copies_and_move_by_alpha() {
    let config = ValueHeadsConfig {
        q_heads: 2,
        hidden: 3,
        width: 4,
        vocabulary: 5,
        returns: None,
        decoding: Default::default(),
    };
    let mut flat = config.initial_values(0);
    let len = config.num_target_parameters();
    let targets_start = flat.len() - len;
    let online = targets_start - len..targets_start;
    let before = flat[targets_start..].to_vec();
    assert!(flat[online.clone()] == before && before[..len / 2] != before[len / 2..]);

    for value in &mut flat[online] {
        *value += 1.0;
    }
    let infos = config.parameter_infos(UpdateRule::NoDecay);
    let mut parameters =
        NamedTensors::<Flex>::from_flat(infos.iter().map(ParameterInfo::name_and_shape), &flat, &Default::default());
    config.update_targets(&mut parameters, 0.25);
    let expected: Vec<f32> = before.iter().map(|value| value + 0.25).collect();
    assert_close(&parameters.to_flat()[targets_start..], &expected, 1e-6, "targets");
}
