//! The memory that training a language model will take.

use super::adapter_plan::AdapterPlan;
use super::train_data::TrainData;
use crate::adapter::AdapterKind;
use crate::config::{Config, MethodConfig, Settings};
use crate::memory::{MemoryEstimate, SavedActivations};
use crate::pretrained::ModelFiles;

/// The tokens in a prompt and its reply beyond which the length of the replies is blamed, and not their number.
const LONG_SEQUENCE: f64 = 4096.0;
/// The device holds the parameters, two moments and the gradient. The activated adapter is about half a copy more.
const COPIES_ON_DEVICE: f64 = 4.5;
/// The host holds the best parameters, and a copy that is being saved.
const COPIES_ON_HOST: f64 = 2.0;
/// Half of the value heads are target networks, which have neither moments nor a gradient.
const COPIES_OF_VALUE_HEADS: f64 = 5.5;

/// Adds what training needs to `estimate`, each part under the config key that would shrink it.
pub fn with_training<'a>(
    estimate: MemoryEstimate<'a>,
    plan: &AdapterPlan,
    files: &ModelFiles,
    config: &Config,
    data: &TrainData,
    gradient_checkpointing: bool,
) -> MemoryEstimate<'a> {
    let Settings { train, adapter, .. } = &config.settings;
    let method = config.settings.method_config();
    let is_search = method.search().is_some();
    let blame = |estimate: MemoryEstimate<'a>, key: &str, help| estimate.attributed_to(config.location(key), help);

    let sequences_per_row = match (&method, method.search()) {
        (MethodConfig::Reinforce(reinforce), _) => reinforce.samples,
        (_, Some(search)) => search.population.div_ceil(files.ranks.data.size),
        _ => 1,
    } as f64;
    let batch_size = data.sampler(train).batch_size as f64;
    let num_sequences = batch_size * sequences_per_row;
    let max_length = data.max_sequence_length();
    let micro_batch_tokens =
        (num_sequences * data.max_row_length() as f64).min(train.micro_batch_tokens.max(max_length) as f64);
    let num_parameters = plan.num_parameters() - plan.partition(&files.config, &files.ranks).num_remote_params() as f64;

    let mut estimate = estimate.with_svd(plan.svf_modules());
    estimate = match adapter.kind {
        AdapterKind::Lora => blame(estimate, "adapter.rank", "lower it, or adapt fewer layers"),
        _ => blame(estimate, "adapter.kind", "train a smaller kind of adapter, or fewer layers"),
    };
    // The adapter that a run continues is one more copy.
    let copies_on_host = COPIES_ON_HOST + f64::from(adapter.start.is_some());
    estimate = estimate.with_adapter_params(COPIES_ON_DEVICE * num_parameters);
    estimate = estimate.with_host_adapter_params(copies_on_host * num_parameters);
    if let Some(value_heads) = &plan.value_heads {
        estimate = blame(estimate, "method.head_size", "lower it");
        estimate = estimate.with_adapter_params(COPIES_OF_VALUE_HEADS * value_heads.num_parameters() as f64);
    }
    if is_search {
        // A candidate is one copy, and another when it is activated.
        estimate = blame(estimate, "method.population", "lower it");
        estimate = estimate.with_adapter_params(2.0 * sequences_per_row * num_parameters);
    }

    let activations_key =
        if max_length > train.micro_batch_tokens { "train.max_length" } else { "train.micro_batch_tokens" };
    estimate = blame(estimate, activations_key, "lower it");
    estimate = if is_search {
        estimate.with_scoring(micro_batch_tokens as usize)
    } else {
        let saves_inputs = !matches!(adapter.kind, AdapterKind::Svf | AdapterKind::Mix);
        estimate.with_training(
            micro_batch_tokens,
            &plan.modules,
            SavedActivations { saves_inputs, gradient_checkpointing },
        )
    };

    if !matches!(data, TrainData::Prompts(_)) {
        return estimate;
    }
    let generation_key = if max_length as f64 > num_sequences.max(LONG_SEQUENCE) {
        "task.max_new_tokens"
    } else if sequences_per_row < batch_size {
        "train.batch_size"
    } else if is_search {
        "method.population"
    } else {
        "method.samples"
    };
    blame(estimate, generation_key, "lower it").with_generation(num_sequences, max_length)
}
