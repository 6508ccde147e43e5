//! Against what `scripts/make_physics_reference.py` wrote: the same columns in four layouts, and PyTorch's answers.

use std::path::{Path, PathBuf};

use burn_ndarray::NdArray;
use faer::Mat;
use serde::Deserialize;

use super::config::{DataSettings, LossMode, ModelSettings, Scheme};
use super::data::{Forcing, Record, npz, widened};
use super::eval::Response;
use super::loss::Loss;
use super::*;
use crate::backend::{TransformerOps, to_host};
use crate::tests::assert_close_in_scale;

#[derive(Deserialize)]
struct Case {
    model: ModelSettings,
    mode: LossMode,
    parameters: Vec<f32>,
    loss: f64,
    gradient: Vec<f32>,
    change: Vec<f32>,
    tendency: Vec<f32>,
    jacobian: Vec<f32>,
}

fn reference(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/physics").join(name)
}

fn read(path: &Path) -> Record {
    Record::read(path, &DataSettings::default(), &()).unwrap()
}

fn cases() -> Vec<Case> {
    crate::util::files::read_json(&reference("expected.json"), "").unwrap()
}

pub fn check_against_pytorch<B: TransformerOps>() {
    let record = read(&reference("si.npz"));
    let windows = record.windows(19, 1);
    let initial = Vec::from_iter(record.series.iter().map(|series| series.states[0].clone()));
    for case in cases() {
        let design = NetworkSpec::new(&case.model, &record);
        let network = Network::<B>::new(&design, &case.parameters, true, &Default::default());
        // In two parts, as several passes or ranks would take them.
        let part = |some: std::ops::Range<usize>| {
            Loss { mode: case.mode, steps: 19, count: 3 }.differentiate(
                &network,
                &windows[some.clone()],
                &initial[some],
            )
        };
        let loss = part(0..1) + part(1..3);
        assert!((loss / case.loss - 1.0).abs() < 1e-4, "{:?}: {loss} against {}", case.mode, case.loss);
        let gradient = network.gradient();
        for ((name, found), (_, expected)) in design.split(&gradient).into_iter().zip(design.split(&case.gradient)) {
            assert_close_in_scale(found, expected, 1e-4, &format!("{:?} {name}", case.mode));
        }

        let start = network.states(initial.concat());
        let end = (0..19).fold(start.clone(), |state, step| {
            network
                .advance::<B>(state, Forcing::of(record.series.iter().map(|series| (series, step)), case.model.scheme))
                .state
        });
        assert_close_in_scale(&to_host(end - start), &case.change, 1e-4, "rollout");
        let matrix = Response::of(&network).matrix;
        let jacobian = Vec::from_iter((0..100).map(|index| matrix[(index / 10, index % 10)] as f32));
        assert_close_in_scale(&jacobian, &case.jacobian, 1e-4, "Jacobian");
    }
}

#[test]
fn rollouts_losses_and_gradients_match_pytorch() {
    check_against_pytorch::<DefaultBackend>();
    check_against_pytorch::<NdArray>();
}

#[test]
fn a_saved_model_gives_pytorchs_tendencies_in_si_units() {
    let (record, folder) = (read(&reference("si.npz")), tempfile::tempdir().unwrap());
    let first = |part: &dyn Fn(&data::Series) -> &[f32], factor: f64| {
        Vec::from_iter(record.series.iter().flat_map(|series| widened(part(series))).map(|value| value * factor))
    };
    let (s, q) = (first(&|series| &series.states[0][..5], 1.0), first(&|series| &series.states[0][5..], 1e-3));
    let [sensible, latent, insolation] =
        &[0, 1, 2].map(|index| first(&|series| &series.surface[0][index..=index], 1.0));
    for case in cases() {
        NetworkSpec::new(&case.model, &record).save(&case.parameters, &folder.path().join(spec::MODEL_FILE)).unwrap();
        let model = Model::load(folder.path()).unwrap();
        let found = model.tendencies(Columns { s: &s, q: &q, sensible, latent, insolation }, 10_800.0).unwrap();
        let rows = found
            .s
            .chunks(5)
            .zip(found.q.chunks(5))
            .flat_map(|(s, q)| s.iter().copied().chain(q.iter().map(|q| q * 1e3)));
        assert_close_in_scale(
            &Vec::from_iter(rows.map(|value| (value * DAY) as f32)),
            &case.tendency,
            1e-4,
            "tendencies",
        );
        let stored = record.grid.integral(found.q[..5].iter().copied());
        assert!((found.rain[0] + stored - latent[0] / LATENT_HEAT).abs() < 1e-9, "the water budget does not close");
    }
}

#[track_caller]
fn assert_same(found: &Record, expected: &Record) {
    let parts = |record: &Record| {
        let Forcing { advection, surface } = Forcing::of(record.windows(1, 1), Scheme::Split);
        let states = record.series.iter().flat_map(|series| series.states.concat()).collect();
        [states, advection, surface, record.grid.mass.iter().map(|&mass| mass as f32).collect()]
    };
    parts(found)
        .iter()
        .zip(parts(expected))
        .for_each(|(found, expected)| assert_close_in_scale(found, &expected, 1e-6, "data"));
    assert!(found.seconds == expected.seconds && found.series.len() == expected.series.len());
}

#[test]
fn every_layout_gives_the_same_record() {
    let expected = read(&reference("si.npz"));
    assert_same(&read(&reference("per_step.npz")), &expected);
    let mapping = crate::util::files::read_text(&reference("mapping.toml")).unwrap();
    let settings = DataSettings { variables: toml::from_str(&mapping).unwrap(), ..DataSettings::default() };
    for name in ["model.nc", "classic.nc"] {
        assert_same(&Record::read(&reference(name), &settings, &()).unwrap(), &expected);
    }

    let folder = tempfile::tempdir().unwrap();
    for (bits, stride) in (0..8).zip([1, 2, 7].into_iter().cycle()) {
        let layout = npz::Layout { is_compressed: bits & 1 > 0, is_double: bits & 2 > 0, has_start: bits & 4 > 0 };
        let steps = if stride == 7 { 12 } else { 5 };
        npz::write(&folder.path().join("out.npz"), &expected, &expected.windows(steps, stride), steps, layout).unwrap();
        assert_same(&read(&folder.path().join("out.npz")), &expected);
    }
}

#[test]
fn without_physics_waves_are_neutral_and_as_fast_as_theory_has_them() {
    let (levels, depth, lapse) = (24, 12_000.0, 1e-4);
    let height = Vec::from_iter((0..levels).map(|level| (level as f64 + 0.5) * depth / levels as f64));
    let state = height.iter().map(|z| 300.0 * (lapse * z / 300.0).exp()).chain(vec![0.0; levels]).collect();
    let mut response =
        Response { matrix: Mat::zeros(2 * levels, 2 * levels), height, density: vec![1.0; levels], state };
    let neutral = response.stability().unwrap();
    let speed = (GRAVITY * lapse / 300.0).sqrt() * depth / std::f64::consts::PI;
    assert!((neutral.highest_speed / speed - 1.0).abs() < 2e-3, "{} against {speed}", neutral.highest_speed);
    assert!(neutral.wave.unwrap().growth_per_day.abs() < 1e-9);

    // A wave's energy is half potential, so it grows at half the rate of `s` alone.
    (0..levels).for_each(|level| response.matrix[(level, level)] = 0.2);
    let growing = response.stability().unwrap();
    assert!(
        (growing.column_growth_per_day - 0.2).abs() < 1e-9 && (growing.wave.unwrap().growth_per_day - 0.1).abs() < 1e-6
    );
}
