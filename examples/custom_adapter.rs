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

/// Returns the `text` of the first rows of a JSONL file.
fn read_requests(path: &str, count: usize) -> Result<Vec<String>, Box<dyn Error>> {
    let mut requests = Vec::new();
    for line in std::fs::read_to_string(path)?.lines().take(count) {
        let row: serde_json::Value = serde_json::from_str(line)?;
        requests.push(row["text"].as_str().ok_or("a row has no text")?.to_owned());
    }
    Ok(requests)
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
    let requests = read_requests("datasets/support/test.jsonl", 20)?;
    let requests: Vec<&str> = requests.iter().map(String::as_str).collect();
    let log_likelihood = |adapter: Option<&Adapter>| -> temper::Result<f32> {
        Ok(model.score(&requests, adapter, &())?.iter().flat_map(|scored| &scored.logprobs).sum())
    };
    let without_adapter = log_likelihood(None)?;
    let with_adapter = log_likelihood(Some(&adapter))?;
    println!("Log-likelihood of new requests: {without_adapter:.0} before, {with_adapter:.0} with the loaded adapter");

    if difference.high >= 0.0 || with_adapter <= without_adapter {
        return Err("the adapter shows no gain".into());
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let run_dir = std::env::args().nth(1).unwrap_or_else(|| "runs/ia3".into());
    run::<Preferred>(&run_dir)
}
