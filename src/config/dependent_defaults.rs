//! The defaults that depend on other keys, such as the learning rate on the kind of adapter.
//!
//! Every key that gets its default here must be listed in `recorded_defaults.rs`.

use toml::Table;

use super::dotted_key;
use super::settings::{Fitness, MethodKind, Packing, Settings, TaskKind, TooLong, WeightInit};
use crate::adapter::{AdapterKind, Targets};
use crate::backend::lm_head::KlDirection;
use crate::util::text::to_nfc;

/// Sets the kinds of task, adapter and method that follow from other keys.
///
/// This works on the TOML table, since the kinds decide which of the other keys are read at all.
pub fn infer_kinds(table: &mut Table) {
    let is_ilql = text_of(table, "method.kind") == Some("ilql");
    let has_head = dotted_key::get(table, "adapter.head") == Some(&true.into());
    let has_random_weights = text_of(table, "model.init") == Some("random");
    let trains_only_heads = dotted_key::get(table, "adapter.top_layers") == Some(&0.into());
    if is_ilql {
        set_default_kind(table, "task", "text");
    }
    match text_of(table, "method.kind") {
        Some("dpo") => set_default_kind(table, "task", "preference"),
        Some("distill") => set_default_kind(table, "task", "chat"),
        _ => {}
    }
    let has_pairs = text_of(table, "task.kind") == Some("preference");
    if has_pairs {
        set_default_kind(table, "method", "dpo");
    }
    if has_random_weights || trains_only_heads {
        set_default_kind(table, "adapter", "full");
    } else if is_ilql || has_head || has_pairs {
        set_default_kind(table, "adapter", "lora");
    }
    if has_head || matches!(text_of(table, "task.kind"), Some("chat" | "text" | "multi_label" | "json")) {
        set_default_kind(table, "method", "supervised");
    }
}

fn text_of<'a>(table: &'a Table, key: &str) -> Option<&'a str> {
    dotted_key::get(table, key)?.as_str()
}

/// Sets `section.kind`, unless it is set. A `section` that is no table is left for deserialisation to refuse.
fn set_default_kind(table: &mut Table, section: &str, kind: &str) {
    if let Some(section) = table.entry(section).or_insert_with(|| Table::new().into()).as_table_mut() {
        section.entry("kind").or_insert(kind.into());
    }
}

/// The keys that the user set.
#[derive(Clone, Copy)]
struct GivenKeys<'a>(&'a Table);

impl GivenKeys<'_> {
    /// Sets `setting` to `default`, unless the user gave `key`.
    fn default_to<T>(self, key: &str, setting: &mut T, default: T) {
        if dotted_key::get(self.0, key).is_none() {
            *setting = default;
        }
    }
}

/// Sets the keys that the `given` table leaves out, where the plain default does not suit the adapter or the method.
/// It also brings the texts of the prompt to Unicode NFC, as the rows are.
pub fn fill_in(settings: &mut Settings, given: &Table) {
    let given = GivenKeys(given);
    fill_in_adapter(settings, given);
    fill_in_search(settings, given);
    fill_in_loss(settings, given);
    fill_in_train(settings, given);

    let Settings { task, adapter, .. } = settings;
    let texts = [&mut task.system, &mut task.prompt, &mut task.prefill, &mut adapter.description];
    for text in texts.into_iter().flatten() {
        *text = to_nfc(text);
    }
}

fn fill_in_adapter(settings: &mut Settings, given: GivenKeys) {
    let adapter = &mut settings.adapter;
    if adapter.selects_experts() && adapter.selection.is_none() {
        adapter.threshold.get_or_insert(adapter.score.default_threshold());
    }
    if adapter.kind == AdapterKind::Lora {
        given.default_to("adapter.targets", &mut adapter.targets, Targets::Both);
        given.default_to("adapter.alpha", &mut adapter.alpha, 2.0 * adapter.rank as f64);
    }
}

fn fill_in_search(settings: &mut Settings, given: GivenKeys) {
    let method = &mut settings.method;
    if matches!(settings.adapter.kind, AdapterKind::Lora | AdapterKind::Custom) {
        // Their parameters are far smaller than the logits of SVF, which the plain defaults suit.
        given.default_to("method.bounds", &mut method.bounds, [-0.02, 0.02]);
        given.default_to("method.sigma", &mut method.sigma, 0.005);
    }
    let [low, high] = method.bounds;
    given.default_to("method.min_deviation", &mut method.min_deviation, (high - low) / 100.0);
    let breaks_ties = method.kind == MethodKind::Cem && method.fitness == Fitness::Score;
    given.default_to("method.tie_break", &mut method.tie_break, breaks_ties);
}

fn fill_in_loss(settings: &mut Settings, given: GivenKeys) {
    let is_choice = settings.task.kind == TaskKind::Choice && !settings.adapter.head;
    let method = &mut settings.method;
    match method.kind {
        MethodKind::Supervised => {
            given.default_to("method.too_long", &mut method.too_long, TooLong::Split);
            let can_cover_labels_only = is_choice && method.keeps_replies_apart();
            given.default_to("method.labels_only", &mut method.labels_only, can_cover_labels_only);
            if method.labels_only {
                given.default_to("method.format_weight", &mut method.format_weight, 0.3);
            }
        }
        MethodKind::Reinforce if is_choice => given.default_to("method.format_weight", &mut method.format_weight, 0.1),
        MethodKind::Distill => {
            given.default_to("method.samples", &mut method.samples, 1);
            // The other direction hardly raises a label that the student finds unlikely, so some are never learned.
            if is_choice {
                given.default_to("method.kl_direction", &mut method.kl_direction, KlDirection::BasePolicy);
            }
        }
        MethodKind::Ilql => {
            given.default_to("method.normalize_rewards", &mut method.normalize_rewards, true);
            // A rating is for the whole row, so no part of the row can stand alone.
            given.default_to("method.too_long", &mut method.too_long, TooLong::Refuse);
        }
        _ => {}
    }
    if method.random_concat_ratio > 0.0 {
        given.default_to("method.packing", &mut method.packing, Packing::Whole);
    }
}

fn fill_in_train(settings: &mut Settings, given: GivenKeys) {
    let learning_rate = default_learning_rate(settings);
    let Settings { task, adapter, method, train, .. } = settings;
    given.default_to("train.learning_rate", &mut train.learning_rate, learning_rate);
    if method.kind == MethodKind::Ilql {
        given.default_to("train.steps", &mut train.steps, 200);
        given.default_to("train.batch_size", &mut train.batch_size, 32);
        given.default_to("train.eval_every", &mut train.eval_every, 50);
    }
    if adapter.kind.is_dense() || adapter.head || method.kind == MethodKind::Ilql {
        // Such a checkpoint is several times the size of the model, or of the heads, in f32.
        given.default_to("train.checkpoint_every", &mut train.checkpoint_every, 100);
    }
    if method.kind.is_search()
        && let Some(shots) = task.shots
    {
        given.default_to("train.batch_size", &mut train.batch_size, shots);
    }
}

fn default_learning_rate(settings: &Settings) -> f64 {
    // A loss on given tokens or distributions has a less noisy gradient than one on the rewards of sampled replies.
    let is_teacher_forced =
        matches!(settings.method.kind, MethodKind::Supervised | MethodKind::Ilql | MethodKind::Distill);
    // DPO moves the probabilities of whole replies, and damages a model at the rates of the other methods.
    let is_dpo = settings.method.kind == MethodKind::Dpo;
    match settings.adapter.kind {
        AdapterKind::Lora | AdapterKind::Custom if is_dpo => 1e-4,
        AdapterKind::Full if is_dpo && settings.model.init != WeightInit::Random => 2e-6,
        AdapterKind::Svf if is_teacher_forced => 0.03,
        AdapterKind::Svf => 0.01,
        AdapterKind::Lora | AdapterKind::Custom => 0.0005,
        AdapterKind::Mix => 0.05,
        AdapterKind::Full if settings.model.init == WeightInit::Random => 0.001,
        AdapterKind::Full if is_teacher_forced => 5e-5,
        AdapterKind::Full => 1e-5,
        AdapterKind::Experts if is_teacher_forced => 1e-4,
        AdapterKind::Experts => 2e-5,
    }
}
