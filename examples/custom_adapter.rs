//! Trains, saves and loads an adapter of its own: IA³ (Liu et al., 2022), which rescales keys, values and the MLP's
//! inner activations.
//!
//!     cargo run --example custom_adapter [RUN_FOLDER]
//!
//! Checkpoints, resuming and the paired interval come from the trainer. Stop the program and start it again to see.

use std::error::Error;

use temper::backends::{Backend, Preferred};
use temper::burn::tensor::{Tensor, backend::Backend as BurnBackend};
use temper::{
    Adapter, AdapterParameter, AdapterWeights, Config, Init, LinearAdapter, Model, Precision, Start, Summary,
    TargetModule, Trainer,
};

/// Multiplies a layer's outputs by `1 + scale`. On `up_proj`, that rescales what `down_proj` reads.
struct Ia3;

impl LinearAdapter for Ia3 {
    fn name(&self) -> String {
        "ia3".into()
    }

    fn parameters(&self, module: &TargetModule) -> Vec<AdapterParameter> {
        vec![AdapterParameter::new("scale", [1, module.out_features], Init::Constant(0.0))]
    }

    fn forward<B: BurnBackend>(
        &self,
        x: Tensor<B, 2>, // [num_tokens, in_features]
        weights: &AdapterWeights<B>,
        base: impl Fn(Tensor<B, 2>) -> Tensor<B, 2>,
    ) -> Tensor<B, 2> {
        base(x) * (weights.get("scale") + 1.0) // [num_tokens, out_features]
    }
}

fn run<B: Backend>(run_dir: &str) -> Result<(), Box<dyn Error>> {
    let keys = ["adapter.kind=custom", r#"adapter.targets=["k_proj", "v_proj", "up_proj"]"#];
    let config = Config::load("configs/tiny.toml", &keys)?;
    let summary = Trainer::<B>::new_on(&config).with_adapter(Ia3).fit(run_dir, Start::ResumeOrNew, &())?;
    let Summary { base, tuned, difference, .. } = summary;
    println!("Test loss on {}: {:.3} before, {:.3} after", B::name(), base.score, tuned.score);
    println!("Change {:+.3} (95% interval {:+.3} to {:+.3})", difference.mean, difference.low, difference.high);

    // The run has saved its best adapter. A model can use it once it knows the type.
    let model = Model::<B>::load_on("models/llama", Precision::Auto, &())?.with_adapter_type(Ia3);
    let adapter = Adapter::load(run_dir)?;
    let log_likelihood = |adapter: Option<&Adapter>| -> temper::Result<f32> {
        let scored = model.score(&["Where is the parcel that I ordered last week?"], adapter, &())?;
        Ok(scored[0].logprobs.iter().sum())
    };
    let without_adapter = log_likelihood(None)?;
    let with_adapter = log_likelihood(Some(&adapter))?;
    println!("Log-likelihood of a new request: {without_adapter:.1} before, {with_adapter:.1} with the loaded adapter");

    if difference.high >= 0.0 || with_adapter <= without_adapter {
        return Err("the adapter shows no gain".into());
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let run_dir = std::env::args().nth(1).unwrap_or_else(|| "runs/ia3".into());
    run::<Preferred>(&run_dir)
}
