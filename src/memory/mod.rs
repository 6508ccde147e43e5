//! An estimate of the memory that work will take, and a refusal if it cannot fit. Sizes are bytes in f64, which no
//! config can overflow.

use crate::adapter::critic::StoredCritic;
use crate::adapter::{Site, decomposition_bytes};
use crate::available::{LIMIT_VARIABLE, available};
use crate::backend::head::CHUNK;
use crate::backend::{Kernels, Storage};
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
    held: Vec<(&'static str, f64)>,
    phases: Vec<(&'static str, f64)>,
}

impl<'a> Estimate<'a> {
    pub fn new<B: Kernels>(architecture: &'a Architecture, storage: Storage) -> Self {
        Self { architecture, weight_bytes: B::bytes_per_weight(storage) as f64, held: Vec::new(), phases: Vec::new() }
    }

    pub fn loading(mut self, ranks: &Ranks) -> Self {
        self.held.push(("weights", self.architecture.held_parameters(ranks) * self.weight_bytes + OVERHEAD));
        self.phases.push(("loading", self.architecture.vocabulary as f64 * self.architecture.hidden as f64 * F32));
        self
    }

    pub fn adapting(mut self, sites: &[Site]) -> Self {
        if !sites.is_empty() {
            let values: f64 = sites.iter().map(|site| (site.rank() as f64).powi(2)).sum();
            self.held.push(("singular vectors", values * self.weight_bytes));
            self.phases.push(("decomposing", decomposition_bytes(sites).1));
        }
        self
    }

    /// For this many trained numbers.
    pub fn holding(mut self, numbers: f64) -> Self {
        self.held.push(("adapters", numbers * F32));
        self
    }

    /// For value heads that steer, with their values for every sequence in flight.
    pub fn steering(mut self, critic: Option<&StoredCritic>, is_of_adapter: bool) -> Self {
        let bytes = if is_of_adapter { F32 } else { self.weight_bytes };
        let values = 3.0 * Limits::for_model(self.architecture).sequences as f64 * self.architecture.vocabulary as f64;
        self.held.extend(critic.map(|critic| ("value heads", critic.spec.target_len() as f64 * bytes + values * F32)));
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
        self.phases.push((
            "generating",
            slots * architecture.cache_bytes_per_token() + self.one_layer(rows) + logits + requests,
        ));
        self
    }

    pub fn scoring(mut self, rows: usize) -> Self {
        self.phases.push(("scoring", self.one_layer(rows as f64) + self.head()));
        self
    }

    pub fn assessing(self, assessor: &Assessor) -> Self {
        let references = assessor.longest_reference().into_iter();
        let estimate = references.fold(self, |estimate, longest| estimate.scoring(longest.max(SCORED_TOGETHER)));
        assessor
            .exam
            .iter()
            .fold(estimate, |estimate, exam| estimate.generating(exam.examples.len() as f64, exam.longest()))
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
        self.phases.push(("training", rows * kept * F32 + 2.0 * self.one_layer(rows) + self.head()));
        self
    }

    fn one_layer(&self, rows: f64) -> f64 {
        let (Architecture { hidden, heads, .. }, intermediate) = (self.architecture, self.architecture.active_width());
        rows * (4 * hidden + 6 * heads.queries * heads.width + 4 * intermediate) as f64 * F32
    }

    fn head(&self) -> f64 {
        6.0 * CHUNK as f64 * self.architecture.vocabulary as f64 * F32
    }

    /// A line that states the estimate, or a refusal placed at `place`.
    pub fn check(&self, place: &str) -> Result<String> {
        let peak = self.phases.iter().max_by(|a, b| a.1.total_cmp(&b.1));
        let parts: Vec<_> = self.held.iter().chain(peak).collect();
        let total: f64 = parts.iter().map(|(_, bytes)| bytes).sum();
        let parts: Vec<String> = parts
            .iter()
            .filter(|(_, bytes)| *bytes >= 0.005e9)
            .map(|(name, bytes)| format!("{name} {:.2}", bytes / 1e9))
            .collect();
        let statement = format!("about {:.1} GB of memory ({})", total / 1e9, parts.join(", "));
        match available()? {
            Some(available) if total > available => Err(Error::input(
                place,
                format!("the work needs {statement}, but only {:.1} GB is available", available / 1e9),
                format!(
                    "use a smaller model, precision bf16 or int8, fewer or shorter sequences, or a lower `train.micro_batch_tokens`; \
                     {LIMIT_VARIABLE} overrides the amount available"
                ),
            )),
            _ => Ok(statement),
        }
    }
}
