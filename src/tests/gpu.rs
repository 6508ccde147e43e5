//! The GPU backend of this build against ndarray. Without a device these fail; Mesa's software Vulkan will do for wgpu.
#![cfg(any(feature = "wgpu", feature = "cuda"))]

use burn_ndarray::NdArray;

use super::equivalence::{LARGE_LIMITS, TINY_LIMITS, sampling_at};
use super::*;
use crate::backend::DefaultBackend;
use crate::train::Start;

#[test]
fn cached_generation_and_an_svf_step_agree_with_ndarray() {
    let (gpu, reference) =
        (Fixture::<DefaultBackend>::new("qwen3", Precision::F32), Fixture::<NdArray>::new("qwen3", Precision::F32));
    let replies = reference.complete(&reference.prompts(), &sampling_at(1.0), LARGE_LIMITS);
    for limits in [LARGE_LIMITS, TINY_LIMITS] {
        assert_eq!(gpu.complete(&gpu.prompts(), &sampling_at(1.0), limits), replies);
    }

    let (found, expected) = (gpu.reinforce(&replies, 1024), reference.reinforce(&replies, 1024));
    assert!(
        (found.metric("loss") - expected.metric("loss")).abs() < 1e-4,
        "{} against {}",
        found.metric("loss"),
        expected.metric("loss")
    );
    assert_close_in_scale(&found.gradient, &expected.gradient, 1e-4, "gradient");
}

#[test]
fn a_population_agrees_with_its_members_alone() {
    super::adapters::assert_populations_agree::<DefaultBackend>();
}

#[test]
fn the_gradient_of_every_kind_of_adapter_agrees_with_ndarray() {
    for (found, expected) in super::gradients::of_every_adapter::<DefaultBackend>()
        .iter()
        .zip(super::gradients::of_every_adapter::<NdArray>())
    {
        assert_close_in_scale(found, &expected, 1e-4, "gradient");
    }
}

#[test]
fn the_terms_of_ilql_match_pytorch() {
    super::ilql::check_terms::<DefaultBackend>(1024);
}

#[test]
fn column_physics_matches_pytorch() {
    crate::physics::tests::check_against_pytorch::<DefaultBackend>();
}

/// Two steps on `B` and a third on ndarray, from its checkpoint. Returns the logged numbers.
fn course<B: TransformerOps>(config: &Path, keys: &[&str]) -> Vec<serde_json::Value> {
    fn run<B: TransformerOps>(path: &Path, keys: &[&str], steps: &str, out: &Path, start: Start) {
        let (keys, device) = (&[keys, &[steps, "train.eval_every=1"]].concat(), Default::default());
        match path.ends_with("physics.toml") {
            true => crate::physics::training::train::<B>(
                &crate::physics::Config::load(path, keys).unwrap(),
                out,
                start,
                device,
                &(),
            )
            .map(drop),
            false => crate::train::train::<B>(
                &crate::Config::load(path, keys).unwrap(),
                Default::default(),
                out,
                start,
                device,
                &(),
            )
            .map(drop),
        }
        .unwrap();
    }
    let out = TempDir::new().unwrap();
    run::<B>(config, keys, "train.steps=2", out.path(), Start::New);
    run::<NdArray>(config, keys, "train.steps=3", out.path(), Start::Resume);
    let metrics = std::fs::read_to_string(out.path().join("metrics.jsonl")).unwrap();
    metrics.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn every_method_takes_the_course_that_it_takes_on_ndarray_and_resumes_there() {
    let desk = TempDir::new().unwrap();
    let write = |name: &str, text: &str| std::fs::write(desk.path().join(name), text).unwrap();
    let row = |row: usize| serde_json::json!({ "text": format!("row {row}"), "label": (["yes", "no"][row % 2]), "rating": row % 3 });
    write("rows.jsonl", &String::from_iter((0..4).map(|index| format!("{}\n", row(index)))));
    write(
        "task.toml",
        "task = { train = 'rows.jsonl', validation = 'rows.jsonl' }\nmodel.precision = 'f32'\ntrain.learning_rate = 0.003",
    );
    write(
        "physics.toml",
        "data = { train = 'synthetic', window = 4, stride = 50 }\nmodel.hidden = 8\neval = { leads = 2, long_run = 4 }",
    );
    let [dense, sparse] = ["llama", "olmoe"].map(|name| format!("model.source={}", folder(name).display()));
    let search = |kind| vec![&dense[..], kind, "method.population=10", "method.fitness=likelihood"];
    for (config, keys) in [
        ("task.toml", vec![&dense[..], "method.kind=reinforce", "method.kl=0.1"]),
        ("task.toml", vec![&dense, "method.kind=supervised", "adapter.kind=lora"]),
        ("task.toml", vec![&sparse, "method.kind=supervised", "adapter.kind=experts"]),
        ("task.toml", vec![&dense, "method.kind=ilql", "task.reward=rating", "method.head_size=8"]),
        ("task.toml", search("method.kind=random_shooting")),
        ("task.toml", search("method.kind=cem")),
        ("task.toml", search("method.kind=es")),
        ("physics.toml", Vec::new()),
    ] {
        let config = desk.path().join(config);
        let runs = [course::<DefaultBackend>(&config, &keys), course::<NdArray>(&config, &keys)];
        for key in ["/loss", "/grad_norm", "/fitness/mean", "/score"] {
            let [found, expected] = runs
                .each_ref()
                .map(|lines| Vec::from_iter(lines.iter().filter_map(|line| Some(line.pointer(key)?.as_f64()? as f32))));
            assert!(found.len() == expected.len() && (key != "/score" || found.len() == 4));
            if expected.iter().any(|&value| value != 0.0) {
                assert_close_in_scale(&found, &expected, 1e-3, &format!("{key} of {keys:?}"));
            }
        }
    }
}

#[test]
fn the_logits_of_every_family_match_transformers() {
    for name in MODELS.into_iter().chain(SPARSE) {
        let fixture = Fixture::<DefaultBackend>::new(name, Precision::F32);
        assert_close_in_scale(&parity::logits(&fixture), &fixture.expected["logits"], 1e-4, name);
    }
}
