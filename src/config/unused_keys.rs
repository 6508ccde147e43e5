//! The keys that only some adapters or methods use. With any other, such a key is dropped with a warning.

use std::path::Path;

use toml::Table;

use super::dotted_key;
use super::settings::MethodKind::{Cem, Distill, Dpo, Es, Ilql, RandomShooting, Reinforce, Supervised};
use super::settings::{AdapterSettings, MethodKind, Settings};
use crate::adapter::AdapterKind::{self, Custom, Experts, Full, Lora, Mix, Svf};

/// A key that has no effect.
#[derive(Debug, Clone, Copy)]
pub struct UnusedKey {
    pub key: &'static str,
    /// The key whose value makes it so.
    pub because_of: &'static str,
}

/// Keys, with the kinds of adapter or method that use them.
struct KeyGroup<Kind: 'static> {
    used_by: &'static [Kind],
    keys: &'static [&'static str],
}

const ADAPTER_KEYS: &[KeyGroup<AdapterKind>] = &[
    KeyGroup { used_by: &[Svf, Lora, Custom], keys: &["adapter.targets"] },
    KeyGroup { used_by: &[Svf, Lora, Full, Custom], keys: &["adapter.layers", "adapter.top_layers"] },
    KeyGroup { used_by: &[Svf, Lora, Full, Experts, Custom], keys: &["adapter.start"] },
    KeyGroup { used_by: &[Experts], keys: &["adapter.non_expert_modules"] },
    KeyGroup { used_by: &[Svf], keys: &["adapter.init_mean", "adapter.init_std"] },
    KeyGroup { used_by: &[Lora], keys: &["adapter.rank", "adapter.alpha", "adapter.dropout"] },
    KeyGroup {
        used_by: &[Mix],
        keys: &["adapter.experts", "adapter.weights", "adapter.per_matrix", "adapter.normalize"],
    },
];

const METHOD_KEYS: &[KeyGroup<MethodKind>] = &[
    KeyGroup {
        used_by: &[Reinforce],
        keys: &[
            "method.baseline",
            "method.reward_clip",
            "method.kl",
            "method.entropy",
            "method.updates",
            "method.clip_low",
            "method.clip_high",
            "method.redraws",
            "method.cut_replies",
        ],
    },
    KeyGroup { used_by: &[Reinforce, Distill], keys: &["method.samples", "method.kl_direction"] },
    KeyGroup { used_by: &[Reinforce, Ilql, Distill], keys: &["method.temperature"] },
    KeyGroup { used_by: &[Reinforce, Ilql], keys: &["method.normalize_rewards"] },
    KeyGroup { used_by: &[Distill], keys: &["method.teacher"] },
    KeyGroup { used_by: &[Dpo], keys: &["task.rejected"] },
    KeyGroup { used_by: &[Ilql, Dpo], keys: &["method.beta"] },
    KeyGroup {
        used_by: &[Supervised],
        keys: &[
            "method.mask_prompt",
            "method.packing",
            "method.random_concat_ratio",
            "method.labels_only",
            "method.balance",
            "adapter.head",
        ],
    },
    KeyGroup { used_by: &[Reinforce, Supervised, Dpo, Distill, RandomShooting, Cem, Es], keys: &["task.train_flag"] },
    KeyGroup { used_by: &[Reinforce, Supervised], keys: &["method.format_weight"] },
    KeyGroup {
        used_by: &[Supervised, Ilql, Dpo],
        keys: &["method.too_long", "adapter.dropout", "train.generate_rows"],
    },
    KeyGroup {
        used_by: &[Ilql],
        keys: &[
            "task.reward",
            "method.tau",
            "method.gamma",
            "method.cql_scale",
            "method.awac_scale",
            "method.awac_beta",
            "method.alpha",
            "method.sync_every",
            "method.two_qs",
            "method.head_size",
            "method.top_k",
            "method.mask",
        ],
    },
    KeyGroup {
        used_by: &[Reinforce, Supervised, Ilql, Dpo, Distill],
        keys: &[
            "train.max_grad_norm",
            "train.weight_decay",
            "train.betas",
            "train.schedule",
            "train.warmup_steps",
            "train.recompute",
            "train.ep_size",
        ],
    },
    KeyGroup { used_by: &[Reinforce, Supervised, Ilql, Dpo, Distill, Es], keys: &["train.learning_rate"] },
    KeyGroup {
        used_by: &[RandomShooting, Cem, Es],
        keys: &["method.population", "method.fitness", "method.tie_break"],
    },
    KeyGroup {
        used_by: &[RandomShooting, Cem],
        keys: &["method.bounds", "method.moving_average", "method.reevaluate_best"],
    },
    KeyGroup { used_by: &[Cem], keys: &["method.elite_ratio", "method.min_deviation"] },
    KeyGroup { used_by: &[Es], keys: &["method.sigma"] },
];

/// The keys of supervised tuning that concern generated replies, which a classification head has none of.
const GENERATED_REPLY_KEYS: &[&str] = &[
    "method.mask_prompt",
    "method.packing",
    "method.random_concat_ratio",
    "method.labels_only",
    "method.format_weight",
    "method.too_long",
    "method.balance",
];

/// The keys of an adapter on selected experts of a mixture-of-experts model.
const EXPERT_SELECTION_KEYS: &[&str] = &["adapter.selection", "adapter.shared_experts"];
/// The keys that matter only if those experts are selected by their scores, and not by a file or a start adapter.
const EXPERT_SCORING_KEYS: &[&str] = &["adapter.score", "adapter.threshold", "adapter.score_tokens"];

/// Removes from `table` the keys that `settings` have no use for, and returns those that it had.
pub fn remove_unused_keys(settings: &Settings, table: &mut Table) -> Vec<UnusedKey> {
    let mut removed = Vec::new();
    let mut remove = |keys: &[&'static str], because_of| {
        for &key in keys {
            if dotted_key::remove(table, key).is_some() {
                removed.push(UnusedKey { key, because_of });
            }
        }
    };
    for group in ADAPTER_KEYS {
        if !group.used_by.contains(&settings.adapter.kind) {
            remove(group.keys, "adapter.kind");
        }
    }
    for group in METHOD_KEYS {
        if !group.used_by.contains(&settings.method.kind) {
            remove(group.keys, "method.kind");
        }
    }
    if settings.adapter.head && settings.method.kind == Supervised {
        remove(GENERATED_REPLY_KEYS, "adapter.head");
    } else if settings.method.kind != Ilql {
        remove(&["method.head_learning_rate"], "method.kind");
    }

    let AdapterSettings { selection, start, .. } = &settings.adapter;
    if !settings.adapter.selects_experts() {
        remove(EXPERT_SELECTION_KEYS, "adapter.targets");
        remove(EXPERT_SCORING_KEYS, "adapter.targets");
    } else if is_set(selection.as_deref()) {
        remove(EXPERT_SCORING_KEYS, "adapter.selection");
    } else if is_set(start.as_deref()) {
        remove(EXPERT_SCORING_KEYS, "adapter.start");
    }
    removed
}

/// Returns whether a path is given. An empty one is how `--set` unsets a path.
fn is_set(path: Option<&Path>) -> bool {
    path.is_some_and(|path| !path.as_os_str().is_empty())
}
