//! Keys that belong to some kinds of adapter or method only, and defaults that depend on those kinds.

use toml::Table;

use super::{Fitness, MethodKind, Settings};
use crate::adapter::{AdapterKind, Targets};

impl Settings {
    /// The keys that the chosen adapter and method have no use for, each with the key that made that choice.
    fn unused_keys(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        use AdapterKind::{Lora, Mix, Svf};
        use MethodKind::{Cem, Es, RandomShooting, Reinforce};
        const OF_ADAPTERS: [(&[AdapterKind], &[&str]); 4] = [
            (&[Svf, Lora], &["adapter.targets", "adapter.layers"]),
            (&[Svf], &["adapter.init_mean", "adapter.init_std"]),
            (&[Lora], &["adapter.rank", "adapter.alpha"]),
            (&[Mix], &["adapter.experts", "adapter.weights", "adapter.per_matrix", "adapter.normalize"]),
        ];
        const OF_METHODS: [(&[MethodKind], &[&str]); 7] = [
            (&[Reinforce], &["method.samples", "method.temperature", "method.baseline", "method.normalize_rewards"]),
            (
                &[Reinforce],
                &["method.reward_clip", "method.kl", "method.kl_direction", "method.entropy", "train.max_grad_norm"],
            ),
            (&[Reinforce, Es], &["train.learning_rate"]),
            (&[RandomShooting, Cem, Es], &["method.population", "method.fitness", "method.tie_break"]),
            (&[RandomShooting, Cem], &["method.bounds", "method.moving_average", "method.reevaluate_best"]),
            (&[Cem], &["method.elite_ratio", "method.min_deviation"]),
            (&[Es], &["method.sigma"]),
        ];
        let adapters = OF_ADAPTERS.into_iter().filter(|(kinds, _)| !kinds.contains(&self.adapter.kind));
        let methods = OF_METHODS.into_iter().filter(|(kinds, _)| !kinds.contains(&self.method.kind));
        let groups =
            adapters.map(|(_, keys)| (keys, "adapter.kind")).chain(methods.map(|(_, keys)| (keys, "method.kind")));
        groups.flat_map(|(keys, chooser)| keys.iter().map(move |&key| (key, chooser)))
    }

    /// Removes the unused keys from `table`, and returns those that it had.
    pub(super) fn prune(&self, table: &mut Table) -> Vec<(&'static str, &'static str)> {
        let mut remove = |key: &str| {
            let (section, name) = key.split_once('.')?;
            table.get_mut(section)?.as_table_mut()?.remove(name)
        };
        self.unused_keys().filter(|(key, _)| remove(key).is_some()).collect()
    }

    /// A config that has every key in use, and no other.
    pub fn to_toml(&self) -> Result<String, toml::ser::Error> {
        let mut table = Table::try_from(self)?;
        self.prune(&mut table);
        toml::to_string(&table)
    }

    /// Sets what the `given` table leaves out, where the usual default does not suit the adapter or the method.
    pub(super) fn fit_defaults(&mut self, given: &Table) {
        fn fit<T>(given: &Table, [section, name]: [&str; 2], setting: &mut T, default: T) {
            if given.get(section).and_then(|section| section.get(name)).is_none() {
                *setting = default;
            }
        }
        let Self { task, adapter, method, train, .. } = self;
        let (rate, bounds, sigma) = match adapter.kind {
            AdapterKind::Svf => (0.01, [0.0, 1.0], 0.1),
            AdapterKind::Lora => (0.0005, [-0.02, 0.02], 0.005),
            AdapterKind::Mix => (0.05, [0.0, 1.0], 0.1),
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
        if adapter.kind == AdapterKind::Lora {
            fit(given, ["adapter", "targets"], &mut adapter.targets, Targets::Both);
            fit(given, ["adapter", "alpha"], &mut adapter.alpha, 2.0 * adapter.rank as f64);
        }
        if let Some(shots) = task.shots.filter(|_| method.kind != MethodKind::Reinforce) {
            fit(given, ["train", "batch_size"], &mut train.batch_size, shots);
        }
    }
}
