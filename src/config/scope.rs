//! Keys that belong to some kinds of adapter or method only, and defaults that depend on those kinds.

use std::path::PathBuf;

use toml::{Table, Value};

use super::{Fitness, MethodKind, Packing, Settings, TaskKind, TooLong, WeightInit, defaults};
use crate::adapter::{AdapterKind, Targets};
use crate::util::text::to_nfc;

impl Settings {
    /// The keys that the chosen adapter and method have no use for, each with the key that made that choice.
    fn unused_keys(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        use AdapterKind::{Custom, Experts, Full, Lora, Mix, Svf};
        use MethodKind::{Cem, Es, Ilql, RandomShooting, Reinforce, Supervised};
        const OF_ADAPTERS: [(&[AdapterKind], &[&str]); 7] = [
            (&[Svf, Lora, Custom], &["adapter.targets"]),
            (&[Svf, Lora, Custom, Full], &["adapter.layers", "adapter.top_layers"]),
            (&[Svf, Lora, Custom, Full, Experts], &["adapter.start"]),
            (&[Experts], &["adapter.non_expert_modules"]),
            (&[Svf], &["adapter.init_mean", "adapter.init_std"]),
            (&[Lora], &["adapter.rank", "adapter.alpha", "adapter.dropout"]),
            (&[Mix], &["adapter.experts", "adapter.weights", "adapter.per_matrix", "adapter.normalize"]),
        ];
        const OF_METHODS: [(&[MethodKind], &[&str]); 18] = [
            (&[Reinforce], &["method.samples", "method.baseline", "method.reward_clip"]),
            (&[Reinforce], &["method.kl", "method.kl_direction", "method.entropy"]),
            (&[Reinforce, Ilql], &["method.temperature", "method.normalize_rewards"]),
            (&[Supervised], &["method.mask_prompt", "method.packing", "method.random_concat_ratio"]),
            (&[Supervised], &["method.labels_only", "method.balance"]),
            (&[Reinforce, Supervised], &["method.format_weight"]),
            (&[Supervised, Ilql], &["method.too_long", "adapter.dropout", "train.generate_rows"]),
            (&[Ilql], &["task.reward", "method.tau", "method.gamma", "method.cql_scale", "method.awac_scale"]),
            (&[Ilql], &["method.awac_beta", "method.alpha", "method.sync_every", "method.two_qs"]),
            (&[Ilql], &["method.head_size", "method.head_learning_rate"]),
            (&[Ilql], &["method.beta", "method.top_k", "method.mask"]),
            (&[Reinforce, Supervised, Ilql], &["train.max_grad_norm", "train.weight_decay", "train.betas"]),
            (
                &[Reinforce, Supervised, Ilql],
                &["train.schedule", "train.warmup_steps", "train.recompute", "train.ep_size"],
            ),
            (&[Reinforce, Supervised, Ilql, Es], &["train.learning_rate"]),
            (&[RandomShooting, Cem, Es], &["method.population", "method.fitness", "method.tie_break"]),
            (&[RandomShooting, Cem], &["method.bounds", "method.moving_average", "method.reevaluate_best"]),
            (&[Cem], &["method.elite_ratio", "method.min_deviation"]),
            (&[Es], &["method.sigma"]),
        ];
        let adapters = OF_ADAPTERS.into_iter().filter(|(kinds, _)| !kinds.contains(&self.adapter.kind));
        let methods = OF_METHODS.into_iter().filter(|(kinds, _)| !kinds.contains(&self.method.kind));
        let groups =
            adapters.map(|(_, keys)| (keys, "adapter.kind")).chain(methods.map(|(_, keys)| (keys, "method.kind")));
        const OF_SELECTING: &[&str] = &["adapter.selection", "adapter.shared_experts"];
        const OF_SCORING: &[&str] = &["adapter.score", "adapter.threshold", "adapter.score_tokens"];
        let is_set = |path: &Option<PathBuf>| path.as_ref().is_some_and(|path| !path.as_os_str().is_empty());
        let of_experts: &[_] = match &self.adapter {
            adapter if !adapter.selects_experts() => {
                &[(OF_SELECTING, "adapter.targets"), (OF_SCORING, "adapter.targets")]
            }
            adapter if is_set(&adapter.selection) => &[(OF_SCORING, "adapter.selection")],
            adapter if is_set(&adapter.start) => &[(OF_SCORING, "adapter.start")],
            _ => &[],
        };
        groups.chain(of_experts.iter().copied()).flat_map(|(keys, chooser)| keys.iter().map(move |&key| (key, chooser)))
    }

    /// Removes the unused keys from `table`, and returns those that it had.
    pub(super) fn prune(&self, table: &mut Table) -> Vec<(&'static str, &'static str)> {
        self.unused_keys().filter(|(key, _)| defaults::remove(table, key).is_some()).collect()
    }

    /// A config that has every key in use, and no other. It lists the `defaulted` keys as such.
    pub fn to_toml(&self, defaulted: &[&str]) -> Result<String, toml::ser::Error> {
        let mut table = Table::try_from(self)?;
        self.prune(&mut table);
        Ok(toml::to_string(&table)? + &defaults::to_toml(&table, defaulted)?)
    }

    /// Settles what must be known before the keys can be read: the kinds that follow from other keys.
    pub(super) fn prepare(table: &mut Table) {
        let given = |section: &str, key: &str| table.get(section).and_then(|section| section.get(key)).cloned();
        let is_ilql = given("method", "kind") == Some("ilql".into());
        let is_full =
            given("model", "init") == Some("random".into()) || given("adapter", "top_layers") == Some(0.into());
        for (section, kind, applies) in
            [("task", "text", is_ilql), ("adapter", "full", is_full), ("adapter", "lora", is_ilql)]
        {
            let section = applies.then(|| table.entry(section).or_insert_with(|| Table::new().into()));
            section.and_then(Value::as_table_mut).map(|section| section.entry("kind").or_insert(kind.into()));
        }
        let kind = table.get("task").and_then(|task| task.get("kind")?.as_str());
        let is_supervised = matches!(kind, Some("chat" | "text"));
        let Some(method) = table.entry("method").or_insert_with(|| Table::new().into()).as_table_mut() else { return };
        if is_supervised {
            method.entry("kind").or_insert("supervised".into());
        }
    }

    /// Sets what the `given` table leaves out, where the usual default does not suit the adapter or the method.
    /// Each such key must be listed in `defaults.rs`.
    pub(super) fn fit_defaults(&mut self, given: &Table) {
        fn fit<T>(given: &Table, [section, name]: [&str; 2], setting: &mut T, default: T) {
            if given.get(section).and_then(|section| section.get(name)).is_none() {
                *setting = default;
            }
        }
        let Self { model, task, adapter, method, train, .. } = self;
        let imitates = matches!(method.kind, MethodKind::Supervised | MethodKind::Ilql);
        let (rate, bounds, sigma) = match adapter.kind {
            AdapterKind::Svf => (if imitates { 0.03 } else { 0.01 }, [0.0, 1.0], 0.1),
            AdapterKind::Lora | AdapterKind::Custom => (0.0005, [-0.02, 0.02], 0.005),
            AdapterKind::Mix => (0.05, [0.0, 1.0], 0.1),
            AdapterKind::Full if model.init == WeightInit::Random => (0.001, [0.0, 1.0], 0.1),
            AdapterKind::Experts => (if imitates { 1e-4 } else { 2e-5 }, [0.0, 1.0], 0.1),
            AdapterKind::Full => (if imitates { 5e-5 } else { 1e-5 }, [0.0, 1.0], 0.1),
        };
        fit(given, ["train", "learning_rate"], &mut train.learning_rate, rate);
        fit(given, ["method", "bounds"], &mut method.bounds, bounds);
        fit(given, ["method", "sigma"], &mut method.sigma, sigma);
        fit(
            given,
            ["method", "min_deviation"],
            &mut method.min_deviation,
            (method.bounds[1] - method.bounds[0]) / 100.0,
        );
        let breaks_ties = method.kind == MethodKind::Cem && method.fitness == Fitness::Score;
        fit(given, ["method", "tie_break"], &mut method.tie_break, breaks_ties);
        if adapter.selects_experts() && adapter.selection.is_none() {
            adapter.threshold.get_or_insert(adapter.score.default_threshold());
        }
        if adapter.kind == AdapterKind::Lora {
            fit(given, ["adapter", "targets"], &mut adapter.targets, Targets::Both);
            fit(given, ["adapter", "alpha"], &mut adapter.alpha, 2.0 * adapter.rank as f64);
        }
        if method.kind == MethodKind::Ilql {
            fit(given, ["method", "normalize_rewards"], &mut method.normalize_rewards, true);
            fit(given, ["train", "steps"], &mut train.steps, 200);
            fit(given, ["train", "batch_size"], &mut train.batch_size, 32);
            fit(given, ["train", "eval_every"], &mut train.eval_every, 50);
        }
        if adapter.kind.is_dense() || method.kind == MethodKind::Ilql {
            // A checkpoint is several times the model, or the Q heads, in f32.
            fit(given, ["train", "checkpoint_every"], &mut train.checkpoint_every, 100);
        }
        match method.kind {
            MethodKind::Supervised => {
                fit(given, ["method", "too_long"], &mut method.too_long, TooLong::Split);
                let is_possible = task.kind == TaskKind::Choice && method.keeps_replies_apart();
                fit(given, ["method", "labels_only"], &mut method.labels_only, is_possible);
                if method.labels_only {
                    fit(given, ["method", "format_weight"], &mut method.format_weight, 0.3);
                }
            }
            MethodKind::Reinforce if task.kind == TaskKind::Choice => {
                fit(given, ["method", "format_weight"], &mut method.format_weight, 0.1);
            }
            // A rating is for the whole row, so no part of it can stand alone.
            MethodKind::Ilql => fit(given, ["method", "too_long"], &mut method.too_long, TooLong::Refuse),
            _ => {}
        }
        if method.random_concat_ratio > 0.0 {
            fit(given, ["method", "packing"], &mut method.packing, Packing::Whole);
        }
        for text in
            [&mut task.system, &mut task.prompt, &mut task.prefill, &mut adapter.description].into_iter().flatten()
        {
            *text = to_nfc(text);
        }
        if let Some(shots) = task.shots.filter(|_| method.kind.is_search()) {
            fit(given, ["train", "batch_size"], &mut train.batch_size, shots);
        }
    }
}
