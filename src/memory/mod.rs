//! An estimate of the memory that work will take, and a refusal if it cannot fit. Sizes are bytes in f64, which no
//! config can overflow.

use crate::adapter::value_heads::StoredValueHeads;
use crate::adapter::{TargetModule, svd_workspace};
use crate::backend::lm_head::CHUNK_ROWS;
use crate::backend::{TransformerOps, WeightDtype};
use crate::config::Config;
use crate::distributed::ParallelGroups;
use crate::generate::{SCORE_BATCH_TOKENS, SchedulerConfig};
use crate::model::ModelConfig;
use crate::task::SplitEvaluator;
use crate::util::available::{MEMORY_LIMIT_ENV, headroom};
use crate::util::error::{Error, Result};

const F32: f64 = 4.0;
/// The program, a tokenizer and the allocator's slack.
const OVERHEAD: f64 = 0.15e9;

/// Memory that is held throughout, and the phases that each add to it in turn.
pub struct MemoryEstimate<'a> {
    architecture: &'a ModelConfig,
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

impl<'a> MemoryEstimate<'a> {
    pub fn new<B: TransformerOps>(architecture: &'a ModelConfig, storage: WeightDtype) -> Self {
        let weight_bytes = B::bytes_per_weight(storage) as f64;
        Self { architecture, weight_bytes, held: Vec::new(), phases: Vec::new(), cause: None }
    }

    /// Puts what is added from here on down to the key or flag at `place`.
    pub fn attributed_to(self, place: String, remedy: &'static str) -> Self {
        Self { cause: Some(Cause { place, remedy }), ..self }
    }

    fn hold(&mut self, name: &'static str, bytes: f64) {
        self.held.push(Need { name, bytes, cause: self.cause.clone() });
    }

    fn add_phase(&mut self, name: &'static str, bytes: f64) {
        self.phases.push(Need { name, bytes, cause: self.cause.clone() });
    }

    pub fn with_model_weights(mut self, ranks: &ParallelGroups) -> Self {
        self.hold("weights", self.architecture.num_local_parameters(ranks) * self.weight_bytes + OVERHEAD);
        self.add_phase("loading", self.architecture.vocab_size as f64 * self.architecture.hidden_size as f64 * F32);
        self
    }

    pub fn with_svd(mut self, sites: &[TargetModule]) -> Self {
        if !sites.is_empty() {
            let values: f64 = sites.iter().map(|site| (site.num_singular_values() as f64).powi(2)).sum();
            self.hold("singular vectors", values * self.weight_bytes);
            self.add_phase("decomposing", svd_workspace(sites).1);
        }
        self
    }

    /// For this many trained numbers.
    pub fn with_adapter_params(mut self, numbers: f64) -> Self {
        self.hold("adapters", numbers * F32);
        self
    }

    /// For value heads that steer, with their values for every sequence in flight.
    pub fn with_value_heads(mut self, critic: Option<&StoredValueHeads>, is_of_adapter: bool) -> Self {
        let bytes = if is_of_adapter { F32 } else { self.weight_bytes };
        let values = 3.0
            * SchedulerConfig::for_model(self.architecture).max_sequences as f64
            * self.architecture.vocab_size as f64;
        if let Some(critic) = critic {
            self.hold("value heads", critic.spec.num_target_parameters() as f64 * bytes + values * F32);
        }
        self
    }

    /// For `count` sequences of up to `longest` tokens.
    pub fn with_generation(mut self, count: f64, longest: usize) -> Self {
        let (architecture, limits) = (self.architecture, SchedulerConfig::for_model(self.architecture));
        let (in_flight, each) = (count.min(limits.max_sequences as f64), SchedulerConfig::slots_for(longest) as f64);
        let slots = (in_flight * each).min(limits.max_kv_slots as f64).max(each) + each;
        let rows = (count * longest as f64).min(limits.max_batch_tokens as f64);
        let logits = in_flight * architecture.vocab_size as f64 * F32;
        let requests = count * (1e3 + longest as f64 * 12.0);
        self.add_phase(
            "generating",
            slots * architecture.kv_cache_bytes_per_token() + self.one_layer(rows) + logits + requests,
        );
        self
    }

    pub fn with_scoring(mut self, rows: usize) -> Self {
        self.add_phase("scoring", self.one_layer(rows as f64) + self.head());
        self
    }

    pub fn with_evaluation(mut self, assessor: &SplitEvaluator, config: &Config) -> Self {
        if let Some(longest) = assessor.max_target_length() {
            self = self
                .attributed_to(config.location("train.max_length"), "lower it")
                .with_scoring(longest.max(SCORE_BATCH_TOKENS));
        }
        if let Some(exam) = &assessor.prompt_set {
            self = self.attributed_to(config.location("task.max_new_tokens"), "lower it, or use shorter rows");
            self = self.with_generation(exam.examples.len() as f64, exam.max_sequence_length());
        }
        self
    }

    /// For a backward pass over `rows` tokens. The gradient of a matrix or of its factors needs that matrix's inputs,
    /// and that of an expert needs its coordinates.
    pub fn with_training(mut self, rows: f64, sites: &[TargetModule], keeps_inputs: bool, recompute: bool) -> Self {
        let (ModelConfig { hidden_size: hidden, heads, qk_norm, .. }, intermediate) =
            (self.architecture, self.architecture.active_intermediate_size());
        let attention =
            (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim * (1 + usize::from(qk_norm.is_some()));
        let layers = (self.architecture.num_layers() - sites.iter().map(|site| site.layer).min().unwrap_or(0)) as f64;
        let for_adapter = match keeps_inputs {
            true => (2 * hidden + heads.num_heads * heads.head_dim + intermediate) as f64,
            false => (sites.iter().map(|site| site.num_singular_values() as f64).sum::<f64>() / layers)
                .min(3.0 * (hidden + intermediate) as f64),
        };
        let in_layer = (2 * hidden + attention + 2 * intermediate) as f64 + for_adapter;
        let kept = if recompute { *hidden as f64 * layers + in_layer } else { in_layer * layers };
        self.add_phase("training", rows * kept * F32 + 2.0 * self.one_layer(rows) + self.head());
        self
    }

    fn one_layer(&self, rows: f64) -> f64 {
        let (ModelConfig { hidden_size: hidden, heads, .. }, intermediate) =
            (self.architecture, self.architecture.active_intermediate_size());
        rows * (4 * hidden + 6 * heads.num_heads * heads.head_dim + 4 * intermediate) as f64 * F32
    }

    fn head(&self) -> f64 {
        6.0 * CHUNK_ROWS as f64 * self.architecture.vocab_size as f64 * F32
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
            format!("{remedy}; {MEMORY_LIMIT_ENV} overrides the amount available"),
        ))
    }
}
