//! An estimate of the memory that work will take, and a refusal if it cannot fit. Sizes are bytes in f64, which no
//! config can overflow.

use crate::adapter::critic::StoredCritic;
use crate::adapter::{Site, decomposition_bytes};
use crate::available::{LIMIT_VARIABLE, headroom};
use crate::backend::head::CHUNK;
use crate::backend::{Kernels, Storage};
use crate::config::Config;
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::generate::{Limits, SCORED_TOGETHER};
use crate::model::Architecture;
use crate::task::Assessor;

const F32: f64 = 4.0;
/// The program, a tokenizer and the allocator's slack.
const OVERHEAD: f64 = 0.15e9;

/// Memory that is held throughout, and the phases that each add to it in turn.
pub struct Estimate<'a> {
    architecture: &'a Architecture,
    weight_bytes: f64,
    held: Vec<Need>,
    phases: Vec<Need>,
    /// What sets the size of the needs that are added next. `None` is the model.
    cause: Option<Cause>,
}

/// The key or flag that a refusal names if its part of the work is the largest.
#[derive(Clone)]
struct Cause {
    place: String,
    remedy: &'static str,
}

struct Need {
    name: &'static str,
    bytes: f64,
    cause: Option<Cause>,
}

impl<'a> Estimate<'a> {
    pub fn new<B: Kernels>(architecture: &'a Architecture, storage: Storage) -> Self {
        let weight_bytes = B::bytes_per_weight(storage) as f64;
        Self { architecture, weight_bytes, held: Vec::new(), phases: Vec::new(), cause: None }
    }

    /// Puts what is added from here on down to the key or flag at `place`.
    pub fn due_to(self, place: String, remedy: &'static str) -> Self {
        Self { cause: Some(Cause { place, remedy }), ..self }
    }

    fn hold(&mut self, name: &'static str, bytes: f64) {
        self.held.push(Need { name, bytes, cause: self.cause.clone() });
    }

    fn add_phase(&mut self, name: &'static str, bytes: f64) {
        self.phases.push(Need { name, bytes, cause: self.cause.clone() });
    }

    pub fn loading(mut self, ranks: &Ranks) -> Self {
        self.hold("weights", self.architecture.held_parameters(ranks) * self.weight_bytes + OVERHEAD);
        self.add_phase("loading", self.architecture.vocabulary as f64 * self.architecture.hidden as f64 * F32);
        self
    }

    pub fn adapting(mut self, sites: &[Site]) -> Self {
        if !sites.is_empty() {
            let values: f64 = sites.iter().map(|site| (site.rank() as f64).powi(2)).sum();
            self.hold("singular vectors", values * self.weight_bytes);
            self.add_phase("decomposing", decomposition_bytes(sites).1);
        }
        self
    }

    /// For this many trained numbers.
    pub fn holding(mut self, numbers: f64) -> Self {
        self.hold("adapters", numbers * F32);
        self
    }

    /// For value heads that steer, with their values for every sequence in flight.
    pub fn steering(mut self, critic: Option<&StoredCritic>, is_of_adapter: bool) -> Self {
        let bytes = if is_of_adapter { F32 } else { self.weight_bytes };
        let values = 3.0 * Limits::for_model(self.architecture).sequences as f64 * self.architecture.vocabulary as f64;
        if let Some(critic) = critic {
            self.hold("value heads", critic.spec.target_len() as f64 * bytes + values * F32);
        }
        self
    }

    /// For `count` sequences of up to `longest` tokens.
    pub fn generating(mut self, count: f64, longest: usize) -> Self {
        let (architecture, limits) = (self.architecture, Limits::for_model(self.architecture));
        let (in_flight, each) = (count.min(limits.sequences as f64), Limits::slots_for(longest) as f64);
        let slots = (in_flight * each).min(limits.slots as f64).max(each) + each;
        let rows = (count * longest as f64).min(limits.rows as f64);
        let logits = in_flight * architecture.vocabulary as f64 * F32;
        let requests = count * (1e3 + longest as f64 * 12.0);
        self.add_phase(
            "generating",
            slots * architecture.cache_bytes_per_token() + self.one_layer(rows) + logits + requests,
        );
        self
    }

    pub fn scoring(mut self, rows: usize) -> Self {
        self.add_phase("scoring", self.one_layer(rows as f64) + self.head());
        self
    }

    pub fn assessing(mut self, assessor: &Assessor, config: &Config) -> Self {
        if let Some(longest) = assessor.longest_reference() {
            self = self.due_to(config.place("train.max_length"), "lower it").scoring(longest.max(SCORED_TOGETHER));
        }
        if let Some(exam) = &assessor.exam {
            self = self.due_to(config.place("task.max_new_tokens"), "lower it, or use shorter rows");
            self = self.generating(exam.examples.len() as f64, exam.longest());
        }
        self
    }

    /// For a backward pass over `rows` tokens. The gradient of a matrix or of its factors needs that matrix's inputs,
    /// and that of an expert needs its coordinates.
    pub fn training(mut self, rows: f64, sites: &[Site], keeps_inputs: bool, recompute: bool) -> Self {
        let (Architecture { hidden, heads, qk_norm, .. }, intermediate) =
            (self.architecture, self.architecture.active_width());
        let attention = (heads.queries + 2 * heads.keys) * heads.width * (1 + usize::from(qk_norm.is_some()));
        let layers = (self.architecture.layers() - sites.iter().map(|site| site.layer).min().unwrap_or(0)) as f64;
        let for_adapter = match keeps_inputs {
            true => (2 * hidden + heads.queries * heads.width + intermediate) as f64,
            false => (sites.iter().map(|site| site.rank() as f64).sum::<f64>() / layers)
                .min(3.0 * (hidden + intermediate) as f64),
        };
        let in_layer = (2 * hidden + attention + 2 * intermediate) as f64 + for_adapter;
        let kept = if recompute { *hidden as f64 * layers + in_layer } else { in_layer * layers };
        self.add_phase("training", rows * kept * F32 + 2.0 * self.one_layer(rows) + self.head());
        self
    }

    fn one_layer(&self, rows: f64) -> f64 {
        let (Architecture { hidden, heads, .. }, intermediate) = (self.architecture, self.architecture.active_width());
        rows * (4 * hidden + 6 * heads.queries * heads.width + 4 * intermediate) as f64 * F32
    }

    fn head(&self) -> f64 {
        6.0 * CHUNK as f64 * self.architecture.vocabulary as f64 * F32
    }

    /// A line that states the estimate, or a refusal. That names the cause of the largest need, unless the model, which is
    /// given at `model_place`, is too large by itself.
    pub fn check(&self, model_place: &str) -> Result<String> {
        let peak = self.phases.iter().max_by(|a, b| a.bytes.total_cmp(&b.bytes));
        let needs: Vec<&Need> = self.held.iter().chain(peak).collect();
        let total: f64 = needs.iter().map(|need| need.bytes).sum();
        let notable = needs.iter().filter(|need| need.bytes >= 0.005e9);
        let parts = Vec::from_iter(notable.map(|need| format!("{} {:.2}", need.name, need.bytes / 1e9)));
        let statement = format!("about {:.1} GB of memory ({})", total / 1e9, parts.join(", "));
        let Some(headroom) = headroom()?.filter(|headroom| total > headroom.bytes) else { return Ok(statement) };
        let available = headroom.bytes;

        let of_model: f64 = needs.iter().filter(|need| need.cause.is_none()).map(|need| need.bytes).sum();
        let largest = needs.iter().filter(|need| need.cause.is_some()).max_by(|a, b| a.bytes.total_cmp(&b.bytes));
        let (place, remedy) = match largest.and_then(|need| need.cause.as_ref()) {
            Some(cause) if of_model <= available => (&cause.place[..], cause.remedy),
            _ => (model_place, "use a smaller model, or precision bf16 or int8"),
        };
        Err(Error::input(
            place,
            format!("the work needs {statement}, but only {:.1} GB is available {}", available / 1e9, headroom.limit),
            format!("{remedy}; {LIMIT_VARIABLE} overrides the amount available"),
        ))
    }
}
