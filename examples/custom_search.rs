//! Trains an expert by a search that is written in Rust: hill climbing from the best candidate so far.
//!
//!     cargo run --release --example custom_search

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use temper::{Config, Position, Search, Start};

struct Climb {
    reach: f32,
}

impl Search for Climb {
    fn ask(&self, position: &Position, step: usize, index: usize) -> Vec<f32> {
        let mut random = ChaCha8Rng::seed_from_u64((step as u64) << 32 | index as u64);
        // Candidate 0 stays where it is, so a step need not move.
        let reach = if index == 0 { 0.0 } else { self.reach };
        position.parameters.iter().map(|value| value + reach * random.random_range(-1.0..1.0)).collect()
    }

    fn tell(&self, position: &mut Position, step: usize, fitness: &[f64]) {
        let best = (0..fitness.len()).max_by(|&a, &b| fitness[a].total_cmp(&fitness[b])).unwrap_or(0);
        position.parameters = self.ask(position, step, best);
    }
}

fn main() -> temper::Result<()> {
    let keys = ["method.kind=random_shooting", "method.fitness=likelihood", "method.population=6", "train.steps=8"];
    let config = Config::load("configs/quickstart.toml", &keys)?.with_search(Climb { reach: 0.3 })?;
    let summary = temper::train(&config, "runs/climb", Start::New, &())?;
    println!("accuracy {:.3}, and before {:.3}", summary.tuned.score, summary.base.score);
    Ok(())
}
