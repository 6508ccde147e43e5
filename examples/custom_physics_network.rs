//! A network of your own for column physics: an ordinary Burn module, trained through rollouts on the synthetic column.
//!
//!     cargo run --release --example custom_physics_network [RUN_FOLDER]
//!
//! The module only maps normalised inputs to tendencies. The time step, the loss, the checkpoints and the evaluation are
//! Temper's. If the run folder already holds this run, it is resumed.

use std::error::Error;
use std::path::{Path, PathBuf};

use temper::backends::{Backend, Preferred};
use temper::burn::module::Module;
use temper::burn::nn::{Initializer, Linear, LinearConfig};
use temper::burn::tensor::Tensor;
use temper::burn::tensor::activation::sigmoid;
use temper::burn::tensor::backend::Backend as BurnBackend;
use temper::physics::{ColumnNetwork, Columns, Config, CustomNetwork, Model, NetworkConfig, Trainer};
// `#[derive(Module)]` needs the name `burn` in scope.
use temper::{Start, burn};

/// A gated linear unit with one hidden layer.
#[derive(Module, Debug)]
struct GatedMlp<B: BurnBackend> {
    gate: Linear<B>,
    value: Linear<B>,
    output: Linear<B>,
}

impl<B: BurnBackend> GatedMlp<B> {
    fn new(config: &NetworkConfig, device: &B::Device) -> Self {
        let hidden = LinearConfig::new(config.num_inputs, config.hidden_size);
        // With the last layer at zero, the first rollouts are advection alone, and stay bounded.
        let output = LinearConfig::new(config.hidden_size, config.num_outputs).with_initializer(Initializer::Zeros);
        Self { gate: hidden.init(device), value: hidden.init(device), output: output.init(device) }
    }
}

impl<B: BurnBackend> ColumnNetwork<B> for GatedMlp<B> {
    fn forward(&self, inputs: Tensor<B, 2>) -> Tensor<B, 2> {
        let hidden = sigmoid(self.gate.forward(inputs.clone())) * self.value.forward(inputs); // [columns, hidden]
        self.output.forward(hidden) // [columns, 2 * levels]
    }
}

/// These overrides shrink the run to a few seconds, even without optimisation.
const SMALL_RUN: &[&str] = &[
    "data.train=synthetic-coarse",
    "data.window=4",
    "model.hidden=8",
    "train.steps=40",
    "train.batch_size=16",
    "train.learning_rate=0.03",
    "train.eval_every=20",
    "eval.leads=3",
    "eval.long_run=20",
];

fn run<B: Backend>(out: &Path) -> Result<(), Box<dyn Error>> {
    let config = Config::load(concat!(env!("CARGO_MANIFEST_DIR"), "/configs/physics.toml"), SMALL_RUN)?;
    let network = CustomNetwork::<B>::new_on("gated-mlp", GatedMlp::new);
    let summary = Trainer::<B>::new_on(&config).with_network(&network).fit(out, Start::ResumeOrNew, &())?;

    let difference = summary.difference;
    println!("On {}, the error goes from {:.3} to {:.3}.", B::name(), summary.base.score, summary.tuned.score);
    println!(
        "Paired difference {:+.3}, 95% interval {:+.3} to {:+.3}.",
        difference.mean, difference.low, difference.high
    );
    let has_learned = difference.high < 0.0;
    if !has_learned {
        return Err("the network is no better than advection alone".into());
    }

    // Any program that has the module's type can load the trained network, and call it in SI units.
    let model = Model::load_with_network(out, &network)?;
    let s: Vec<f64> = model.pressure().iter().map(|pressure| 346.0 - 4.7e-4 * pressure).collect();
    let q: Vec<f64> = model.pressure().iter().map(|pressure| 0.017 * (pressure / 1e5).powi(3)).collect();
    let tendencies = model.tendencies(Columns::new(&s, &q, &[15.0], &[120.0], &[400.0]), model.time_step())?;
    println!("In a moist tropical column it rains {:.1} mm/day.", tendencies.rain[0] * 86_400.0);
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let out = std::env::args_os().nth(1).map_or(PathBuf::from("runs/custom_physics_network"), PathBuf::from);
    run::<Preferred>(&out)
}
