//! The memory that training a language model will take.

use super::adapter_plan::AdapterPlan;
use super::train_data::TrainData;
use crate::adapter::AdapterKind;
use crate::backend::DeviceProfile;
use crate::config::{Config, MethodConfig, Settings, TrainSettings};
use crate::memory::{MemoryEstimate, TrainingPass};
use crate::pretrained::ModelFiles;

/// The tokens in a prompt and its reply beyond which the length of the replies is blamed, and not their number.
const LONG_SEQUENCE: f64 = 4096.0;
/// The device holds the parameters, two moments and the gradient. The activated adapter is about half a copy more.
const COPIES_ON_DEVICE: f64 = 4.5;
/// The host holds the best parameters, and a copy that is being saved.
const COPIES_ON_HOST: f64 = 2.0;
/// Half of the value heads are target networks, which have neither moments nor a gradient.
const COPIES_OF_VALUE_HEADS: f64 = 5.5;

/// The two choices that trade the memory of a step's activations against its speed.
#[derive(Debug, Clone, Copy)]
pub struct ActivationPlan {
    pub micro_batch_tokens: usize,
    pub gradient_checkpointing: bool,
}

/// Returns the plans that the config allows, the fastest first.
///
/// A larger micro-batch makes better use of a GPU, but below 512 tokens recomputing each layer is the smaller loss.
pub fn activation_plans(train: &TrainSettings, profile: DeviceProfile) -> Vec<ActivationPlan> {
    const DEFAULT: usize = TrainSettings::DEFAULT_MICRO_BATCH_TOKENS;
    let sizes: &[usize] = match (&train.micro_batch_tokens, profile.gpu, profile.free_bytes()) {
        (Some(tokens), _, _) => std::slice::from_ref(tokens),
        (None, None, _) => &[DEFAULT],
        (None, Some(_), None) => &[DEFAULT, 512, 256],
        (None, Some(_), Some(_)) => &[8192, 4096, 2048, 1024, 512, 256],
    };
    let mut plans = Vec::new();
    for gradient_checkpointing in [false, true] {
        if train.recompute.is_some_and(|recompute| recompute != gradient_checkpointing) {
            continue;
        }
        let could_recompute_instead = !gradient_checkpointing && train.recompute.is_none() && sizes.len() > 1;
        for &micro_batch_tokens in sizes {
            if micro_batch_tokens >= 512 || !could_recompute_instead {
                plans.push(ActivationPlan { micro_batch_tokens, gradient_checkpointing });
            }
        }
    }
    plans
}

/// Adds what training needs to `estimate`, each part under the config key that would shrink it.
pub fn with_training<'a>(
    estimate: MemoryEstimate<'a>,
    plan: &AdapterPlan,
    files: &ModelFiles,
    config: &Config,
    data: &TrainData,
    ActivationPlan { micro_batch_tokens, gradient_checkpointing }: ActivationPlan,
) -> MemoryEstimate<'a> {
    let Settings { train, adapter, .. } = &config.settings;
    let method = config.settings.method_config();
    let is_search = method.search().is_some();
    let blame = |estimate: MemoryEstimate<'a>, key: &str, help| estimate.attributed_to(config.location(key), help);

    let sequences_per_row = match (&method, method.search()) {
        (MethodConfig::Reinforce(reinforce), _) => reinforce.samples,
        (MethodConfig::Distill(distill), _) => distill.samples,
        (_, Some(search)) => search.population.div_ceil(files.ranks.data.size),
        _ => 1,
    } as f64;
    let batch_size = data.sampler(train).batch_size as f64;
    let num_sequences = batch_size * sequences_per_row;
    let max_length = data.max_sequence_length();
    let step_tokens = match data {
        // The replies to one prompt share it. One more reply may belong to the format loss.
        TrainData::Prompts(prompt_set) if !is_search => {
            batch_size * max_length as f64 + num_sequences * prompt_set.max_reply_length() as f64
        }
        _ => num_sequences * data.max_row_length() as f64,
    };
    let pass_tokens = step_tokens.min(micro_batch_tokens.max(max_length) as f64);
    let num_parameters = plan.num_parameters() - plan.partition(&files.config, &files.ranks).num_remote_params() as f64;

    let mut estimate = estimate.with_svd(plan.svf_modules()).with_trained_weights(adapter.trains_weights());
    estimate = match adapter.kind {
        AdapterKind::Lora => blame(estimate, "adapter.rank", "lower it, or adapt fewer layers"),
        _ => blame(estimate, "adapter.kind", "train a smaller kind of adapter, or fewer layers"),
    };
    // The adapter that a run continues is one more copy.
    let copies_on_host = COPIES_ON_HOST + f64::from(adapter.start.is_some());
    estimate = estimate.with_adapter_params(COPIES_ON_DEVICE * num_parameters);
    estimate = estimate.with_largest_trained_tensor(plan.largest_replaced_tensor() as f64);
    estimate = estimate.with_host_adapter_params(copies_on_host * num_parameters);
    if let Some(value_heads) = &plan.value_heads {
        estimate = blame(estimate, "method.head_size", "lower it");
        estimate = estimate.with_adapter_params(COPIES_OF_VALUE_HEADS * value_heads.num_parameters() as f64);
        estimate = estimate.with_largest_trained_tensor((value_heads.width * value_heads.vocabulary) as f64);
    }
    if let TrainData::Labelled(texts) = data {
        estimate = blame(estimate, "task.train", "use a sample of the rows");
        let num_head_parameters = texts.head.num_parameters() as f64;
        estimate = estimate.with_adapter_params(COPIES_ON_DEVICE * num_head_parameters);
        estimate = estimate.with_host_adapter_params(copies_on_host * num_head_parameters + texts.num_probe_values());
    }
    if is_search {
        // A candidate is one copy, and another when it is activated.
        estimate = blame(estimate, "method.population", "lower it");
        estimate = estimate.with_adapter_params(2.0 * sequences_per_row * num_parameters);
    }

    estimate = blame(estimate, "train.loss_chunk_tokens", "lower it").with_loss_chunk(pass_tokens);
    let activations_key = if max_length > micro_batch_tokens { "train.max_length" } else { "train.micro_batch_tokens" };
    estimate = blame(estimate, activations_key, "lower it");
    estimate = if is_search {
        estimate.with_scoring(pass_tokens as usize)
    } else {
        let pass = TrainingPass {
            modules: &plan.modules,
            saves_inputs: !matches!(adapter.kind, AdapterKind::Svf | AdapterKind::Mix),
            gradient_checkpointing,
            needs_distributions: matches!(method, MethodConfig::Reinforce(_) | MethodConfig::Distill(_)),
        };
        estimate.with_training(pass_tokens, pass)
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
