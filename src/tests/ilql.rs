//! The losses of ILQL against PyTorch, on the checkpoint that `scripts/make_ilql_reference.py` wrote.

use burn_flex::Flex;
use burn_ndarray::NdArray;
use serde_json::Value;

use super::*;
use crate::adapter::critic::CriticSpec;
use crate::adapter::{AdapterKind, Full, Slot};
use crate::backend::tests::assert_close;
use crate::checkpoint::Weights;
use crate::data::Sample;
use crate::train::ilql::{self, Trajectory};

fn reference(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/ilql").join(name)
}

fn parsed<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

/// A gradient's length, and its products with three waves.
fn digest(gradient: &[f32]) -> [f32; 4] {
    let sum = |term: &dyn Fn(f64, f64) -> f64| {
        (0..).zip(gradient).map(|(at, &value)| term(f64::from(at), value.into())).sum::<f64>()
    };
    let [a, b, c] = [0.1, 1.0, 2.3].map(|rate: f64| sum(&|at, value| value * (rate * at).cos()));
    [sum(&|_, value| value * value).sqrt(), a, b, c].map(|value| value as f32)
}

/// Each term on its own, and its gradient for every tensor of the model and the heads, in passes of `budget` tokens.
pub fn check_terms<B: Kernels>(budget: usize) {
    let expected: Value = serde_json::from_slice(&std::fs::read(reference("expected.json")).unwrap()).unwrap();
    let mut files = ModelFiles::open(reference("trlx").to_str().unwrap(), None, &()).unwrap();
    let (weights, storage) = files.weights(Precision::F32, &()).unwrap();
    let (spec, slots) = (files.critic.clone().unwrap().spec, files.architecture.tensors());
    let saved = Weights::single(reference("trlx/pytorch_model.bin")).unwrap();
    let of_heads = |heads: &[&str]| {
        let names = heads.iter().flat_map(|head| {
            ["0.weight", "0.bias", "2.weight", "2.bias"].map(|part| format!("ilql_heads.{head}.{part}"))
        });
        Vec::from_iter(names.map(|name| Slot { shape: saved.shape(&name).to_vec(), name, layer: None }))
    };
    let (trained, targets) =
        (of_heads(&["v_head", "q_heads.0", "q_heads.1"]), of_heads(&["target_q_heads.0", "target_q_heads.1"]));
    let tensors =
        slots.iter().map(|slot| (&weights, slot)).chain(trained.iter().chain(&targets).map(|slot| (&saved, slot)));
    let parameters =
        Vec::from_iter(tensors.flat_map(|(from, slot)| from.read(&slot.name, &slot.shape).unwrap().to_f32()));
    let model = files.load::<B>(weights, storage, Default::default(), &()).unwrap();
    let space = Space {
        critic: Some(spec),
        ..model.space(Vec::new(), Form::Full(Full { kind: AdapterKind::Full, slots: slots.clone(), storage }))
    };

    let batch = Vec::from_iter(expected["batch"].as_array().unwrap().iter().map(|row| {
        let (tokens, actions): (Vec<u32>, Vec<usize>) = (parsed(&row["tokens"]), parsed(&row["actions"]));
        let trained = (0..tokens.len()).map(|at| actions.contains(&at)).collect();
        Trajectory { sample: Sample::new(tokens, trained), total: parsed(&row["total"]) }
    }));
    let method = &MethodSettings { awac_beta: parsed(&expected["awac_beta"]), ..MethodSettings::default() };
    for (index, term) in ["q", "v", "cql", "awac"].into_iter().enumerate() {
        let (overlay, scales) =
            (space.trainable(&parameters, None), std::array::from_fn(|other| f64::from(other == index)));
        let objective =
            ilql::Objective { decoder: &model.decoder, overlay: &overlay, method, scales, recompute: false };
        let record = objective.differentiate(&Vec::from_iter(&batch), budget, &()).unwrap();
        assert_close(&[record.terms[index] as f32], &[parsed(&expected[format!("loss_{term}")])], 1e-5, term);
        let gradient = space.gradient(&parameters, overlay);
        let mut rest = &gradient[..];
        for slot in slots.iter().chain(&trained) {
            let (found, what) = (digest(rest.split_off(..slot.len()).unwrap()), format!("{term} by {}", slot.name));
            match parsed::<[f32; 4]>(&expected[format!("gradient_{term}")][&slot.name]) {
                [0.0, ..] => assert_eq!(found[0], 0.0, "{what}"),
                wanted => assert_close_in_scale(&found, &wanted, 1e-4, &what),
            }
        }
        assert!(rest.is_empty(), "the targets have no gradient");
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
    let spec =
        CriticSpec { q_heads: 2, hidden: 3, width: 4, vocabulary: 5, returns: None, decoding: Default::default() };
    let (mut parameters, len) = (spec.initial(0), spec.target_len());
    let (online, targets) = (parameters.len() - 2 * len, parameters.len() - len);
    let before = parameters[targets..].to_vec();
    assert!(parameters[online..targets] == before && before[..len / 2] != before[len / 2..]);
    parameters[online..targets].iter_mut().for_each(|value| *value += 1.0);
    spec.synchronise(&mut parameters, 0.25);
    assert_close(&parameters[targets..], &Vec::from_iter(before.iter().map(|value| value + 0.25)), 1e-6, "targets");
}
