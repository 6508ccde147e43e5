//! A user's own Burn module: its gradients, its files, and resuming its runs.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use burn::module::{Module, Param};
use burn::nn::{Linear, LinearConfig};
use burn::tensor::activation::relu;
use burn::tensor::backend::Backend;
use burn::tensor::{Distribution, Tensor};
use tempfile::TempDir;

use super::fixtures::{one_micro_batch, reference_path, reference_record};
use crate::backend::tests::assert_close;
use crate::backend::{DefaultBackend, to_host};
use crate::physics::config::{LossMode, ModelSettings};
use crate::physics::data::stack_states;
use crate::physics::factory::ModelFactory;
use crate::physics::loss::RolloutLoss;
use crate::physics::network::mlp::MlpDefinition;
use crate::physics::spec::{NetworkSpec, StoredNetwork};
use crate::physics::training::GradientSum;
use crate::physics::{ColumnNetwork, Columns, Config, CustomNetwork, Model, NetworkConfig, Trainer, evaluate, host};
use crate::{ErrorKind, Monitor, Result, Stage, Start, Summary};

/// An MLP with a list of layers, and a parameter that is random but frozen.
#[derive(Module, Debug)]
struct LayeredMlp<B: Backend> {
    layers: Vec<Linear<B>>,
    output_gain: Param<Tensor<B, 1>>,
}

impl<B: Backend> LayeredMlp<B> {
    fn new(config: &NetworkConfig, device: &B::Device) -> Self {
        let layers = vec![
            LinearConfig::new(config.num_inputs, config.hidden_size).init(device),
            LinearConfig::new(config.hidden_size, config.num_outputs).init(device),
        ];
        let output_gain = Tensor::random([config.num_outputs], Distribution::Uniform(0.1, 0.2), device);
        Self { layers, output_gain: Param::from_tensor(output_gain).no_grad() }
    }
}

impl<B: Backend> ColumnNetwork<B> for LayeredMlp<B> {
    fn forward(&self, inputs: Tensor<B, 2>) -> Tensor<B, 2> {
        let hidden = relu(self.layers[0].forward(inputs));
        self.layers[1].forward(hidden) * self.output_gain.val().unsqueeze()
    }
}

fn layered_mlp() -> CustomNetwork {
    CustomNetwork::new("layered", LayeredMlp::new)
}

/// A folder with the config of a short run on the reference columns.
struct Workspace(TempDir);

impl Workspace {
    fn new() -> Self {
        let workspace = Self(TempDir::new().unwrap());
        let config = format!(
            "data = {{ train = '{}', window = 3, validation_share = 0.34, test_share = 0 }}
             model = {{ hidden = 6 }}
             train = {{ steps = 8, batch_size = 5, eval_every = 2, noise = 0.05, l2 = 1e-3 }}
             eval = {{ leads = 2, long_run = 5 }}",
            reference_path("si.npz").display()
        );
        fs::write(workspace.path("config.toml"), config).unwrap();
        workspace
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    fn config(&self, overrides: &[&str]) -> Config {
        Config::load(self.path("config.toml"), overrides).unwrap()
    }

    fn fit(&self, network: &CustomNetwork, out: &str, start: Start, monitor: &dyn Monitor) -> Result<Summary> {
        Trainer::new(&self.config(&[])).with_network(network).fit(self.path(out), start, monitor)
    }
}

/// Stops a run once it has taken three steps.
#[derive(Default)]
struct StopAfterThreeSteps {
    steps_done: AtomicU64,
}

impl Monitor for StopAfterThreeSteps {
    fn progress(&self, stage: Stage, done: u64, _total: u64) {
        if matches!(stage, Stage::Train(_)) {
            self.steps_done.store(done, Ordering::Relaxed);
        }
    }

    fn should_stop(&self) -> bool {
        self.steps_done.load(Ordering::Relaxed) >= 3
    }
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, expected_parts: &[&str]) {
    let Err(error) = result else { panic!("there is no error") };
    assert_eq!(error.kind(), ErrorKind::Input, "{error}");
    for part in expected_parts {
        assert!(error.to_string().contains(part), "`{part}` is not in: {error}");
    }
}

#[test]
fn a_stopped_and_resumed_run_gives_the_bytes_of_an_unbroken_one() {
    let workspace = Workspace::new();
    let summary = workspace.fit(&layered_mlp(), "unbroken", Start::New, &()).unwrap();
    assert!(summary.best_step > 3, "the model file must depend on the steps after the stop");

    let error = workspace.fit(&layered_mlp(), "resumed", Start::New, &StopAfterThreeSteps::default()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Interrupted);
    assert!(error.to_string().contains("after step 3"), "{error}");
    workspace.fit(&layered_mlp(), "resumed", Start::Resume, &()).unwrap();

    for file in ["physics.safetensors", "metrics.jsonl", "evaluation/evaluation.json"] {
        let read = |run: &str| fs::read(workspace.path(run).join(file)).unwrap();
        assert!(read("unbroken") == read("resumed"), "{file} differs");
    }
}

#[test]
fn parameters_are_named_by_their_paths_and_drawn_from_the_seed() {
    let init = |seed| {
        let spec = NetworkSpec::new(&ModelSettings::default(), &reference_record());
        ModelFactory::init(spec, layered_mlp().definition.as_ref(), seed, Default::default()).unwrap()
    };
    let (factory, initial) = init(1);
    let specs = factory.spec.parameter_specs();
    let names: Vec<&str> = specs.iter().map(|spec| spec.name.as_str()).collect();
    assert_eq!(names, ["layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias", "output_gain"]);
    assert!(!specs[4].requires_grad);
    assert_eq!(init(1).1, initial);
    assert_ne!(init(2).1, initial);
}

#[test]
fn a_module_gets_the_gradients_of_the_equivalent_built_in_network() {
    let record = reference_record();
    let spec = NetworkSpec::new(&ModelSettings { hidden: 6, skip: false, ..ModelSettings::default() }, &record);
    let (custom, initial) =
        ModelFactory::init(spec.clone(), layered_mlp().definition.as_ref(), 0, Default::default()).unwrap();
    let mut custom_parameters = custom.upload(&initial);
    custom_parameters.insert("output_gain", custom_parameters.get("output_gain").ones_like());

    // Burn's weights are `[inputs, outputs]`, and those of the built-in network `[outputs, inputs]`.
    let names = [
        ("hidden.weight", "layers.0.weight"),
        ("hidden.bias", "layers.0.bias"),
        ("output.weight", "layers.1.weight"),
        ("output.bias", "layers.1.bias"),
    ];
    let to_built_in_layout = |tensor: Tensor<DefaultBackend, 2>| to_host(tensor.transpose());
    let (built_in, _) = ModelFactory::init(spec, &MlpDefinition, 0, Default::default()).unwrap();
    let built_in_parameters =
        built_in.upload(&names.map(|(_, name)| to_built_in_layout(custom_parameters.get(name))).concat());

    let starts = record.windows(4, 3);
    let loss = RolloutLoss { mode: LossMode::Mse, num_steps: 4, batch_size: starts.len() };
    let gradients = |factory, parameters| {
        let mut sum = GradientSum::new(factory, parameters);
        // A second backward pass must reach the parameters too.
        for part in [&starts[..2], &starts[2..]] {
            sum.add_rollouts(&loss, part, &stack_states(part, 0), &one_micro_batch::<DefaultBackend>());
        }
        sum.finish().1
    };
    let custom_grads = gradients(&custom, &custom_parameters);
    let built_in_grads = gradients(&built_in, &built_in_parameters);
    for (built_in_name, custom_name) in names {
        let expected = to_host(built_in_grads.get(built_in_name));
        assert_close(&to_built_in_layout(custom_grads.get(custom_name)), &expected, 1e-4, custom_name);
    }
}

#[test]
fn a_loaded_model_has_the_stored_parameters_whatever_the_seed_was() {
    let workspace = Workspace::new();
    let run = workspace.path("run");
    let network = layered_mlp();
    Trainer::new(&workspace.config(&["seed=7"])).with_network(&network).fit(&run, Start::New, &()).unwrap();
    let columns = Columns::new(&[300.0, 305.0, 310.0, 320.0, 340.0], &[0.01; 5], &[10.0], &[100.0], &[400.0]);
    let found = Model::load_with_network(&run, &network).unwrap().tendencies(columns, 1.0).unwrap();

    let StoredNetwork { spec, parameters: trained } = NetworkSpec::load(&run).unwrap();
    let (factory, initial) = ModelFactory::init(spec, network.definition.as_ref(), 7, Default::default()).unwrap();
    let frozen_gain = |flat: &[f32]| to_host(factory.upload(flat).get("output_gain"));
    assert_eq!(frozen_gain(&trained), frozen_gain(&initial));
    assert_ne!(trained, initial);

    let model = factory.model(&factory.upload(&trained));
    let state = model.to_anomalies(vec![300.0, 305.0, 310.0, 320.0, 340.0, 10.0, 10.0, 10.0, 10.0, 10.0]);
    let expected = to_host(model.tendency(state, model.to_surface_anomalies(vec![10.0, 100.0, 400.0])));
    let heating_per_day: Vec<f32> = found.s.iter().map(|rate| (rate * 86_400.0) as f32).collect();
    assert_close(&heating_per_day, &expected[..5], 1e-6, "heating");
}

#[test]
fn files_are_refused_where_their_network_is_absent_or_another() {
    let workspace = Workspace::new();
    let config = workspace.config(&[]);
    let run = workspace.path("run");
    workspace.fit(&layered_mlp(), "run", Start::New, &()).unwrap();

    let absent = ["the custom network `layered`", "the built-in network", "with_network"];
    assert_refused(Trainer::new(&config).fit(&run, Start::Resume, &()), &absent);
    assert_refused(Model::load(&run), &absent);
    assert_refused(evaluate::evaluate(&config, &run, None, &()), &absent);
    assert_refused(host::export(&run, &workspace.path("exported")), &absent);

    let renamed = CustomNetwork::new("other", LayeredMlp::new);
    assert_refused(workspace.fit(&renamed, "run", Start::Resume, &()), &["checkpoint", "`layered`", "`other`"]);
    assert_refused(Model::load_with_network(&run, &renamed), &["physics.safetensors", "`layered`", "`other`"]);

    let wider = CustomNetwork::new("layered", |config: &NetworkConfig, device: &_| {
        LayeredMlp::new(&NetworkConfig { hidden_size: 7, ..*config }, device)
    });
    let other_shape = ["`layers.0.weight` of shape [13, 6]", "[13, 7]"];
    assert_refused(workspace.fit(&wider, "run", Start::Resume, &()), &other_shape);
    assert_refused(Model::load_with_network(&run, &wider), &other_shape);

    Trainer::new(&config).fit(workspace.path("built_in"), Start::New, &()).unwrap();
    assert_refused(workspace.fit(&layered_mlp(), "built_in", Start::Resume, &()), &["holds the built-in network"]);
}

#[test]
fn a_module_with_the_wrong_output_shape_is_refused_before_a_run_begins() {
    let workspace = Workspace::new();
    let narrow = CustomNetwork::new("narrow", |config: &NetworkConfig, device: &_| {
        LayeredMlp::new(&NetworkConfig { num_outputs: 1, ..*config }, device)
    });
    assert_refused(workspace.fit(&narrow, "run", Start::New, &()), &["`narrow`", "to [2, 1]", "[2, 10]"]);
    assert!(!workspace.path("run").exists());
}
