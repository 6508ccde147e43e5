//! One function for every backend: the same reply on the CPU and on whatever else was built.
//!
//!     cargo run --release --example generic_backend --features wgpu

use temper::backends::{Backend, Cpu, Preferred};
use temper::{GenerateOptions, Model, Precision, Prompt};

fn answer<B: Backend>(question: &str) -> temper::Result<()> {
    let model = Model::<B>::load_on("HuggingFaceTB/SmolLM2-135M-Instruct", Precision::F32, &())?;
    let mut options = GenerateOptions::default();
    options.max_new_tokens = 16;
    let replies = model.generate(&[Prompt::user(question)], None, &options, &())?;
    println!("{}: {}", B::name(), replies[0].text);
    Ok(())
}

fn main() -> temper::Result<()> {
    answer::<Cpu>("Why is the sky blue?")?;
    answer::<Preferred>("Why is the sky blue?")
}
