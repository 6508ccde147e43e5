//! The user's own code in a run: an objective, an adapter, or both.

use std::path::Path;

use burn::backend::Autodiff;

use super::any_objective::AnyObjective;
use super::lm_identity::LmIdentity;
use super::run_identity::START_ANEW;
use crate::adapter::{AdapterKind, CustomAdapter};
use crate::backend::TransformerOps;
use crate::config::{Config, MethodKind};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// The keys that only the built-in objectives read.
const BUILT_IN_LOSS_KEYS: [&str; 14] = [
    "method.updates",
    "method.clip_low",
    "method.clip_high",
    "method.baseline",
    "method.reward_clip",
    "method.kl",
    "method.kl_direction",
    "method.entropy",
    "method.format_weight",
    "method.tau",
    "method.gamma",
    "method.cql_scale",
    "method.awac_scale",
    "method.awac_beta",
];

/// What a [`Trainer`](crate::Trainer) was given beside its config.
pub struct Extensions<'a, B: TransformerOps> {
    pub objective: Option<Box<dyn AnyObjective<Autodiff<B>> + 'a>>,
    pub adapter: Option<CustomAdapter<B>>,
}

impl<B: TransformerOps> Default for Extensions<'_, B> {
    fn default() -> Self {
        Self { objective: None, adapter: None }
    }
}

impl<B: TransformerOps> Extensions<'_, B> {
    pub(super) fn objective_name(&self) -> Option<String> {
        self.objective.as_ref().map(|objective| objective.objective_name())
    }

    pub(super) fn adapter_name(&self) -> Option<String> {
        self.adapter.as_ref().map(CustomAdapter::name)
    }

    /// Refuses a config that does not go with them.
    pub(super) fn check_config(&self, config: &Config) -> Result<()> {
        let settings = &config.settings;
        let is_search = settings.method.kind.is_search();
        if let Some(name) = self.objective_name()
            && is_search
        {
            let problem = format!("a search takes no gradient, and would not use the objective `{name}`");
            return Err(config.error("method.kind", problem, "set it to \"supervised\", \"reinforce\" or \"ilql\""));
        }
        if let Some(name) = self.objective_name()
            && settings.adapter.head
        {
            let problem =
                format!("a classification head has a loss of its own, and would not use the objective `{name}`");
            return Err(config.error("adapter.head", problem, "remove the key"));
        }
        let Some(name) = self.adapter_name() else {
            if settings.adapter.kind == AdapterKind::Custom {
                let help = "run it from a Rust program with `Trainer::with_adapter`, or choose another kind";
                return Err(config.error("adapter.kind", "a custom adapter needs its implementation", help));
            }
            return Ok(());
        };
        if settings.adapter.kind != AdapterKind::Custom {
            let problem = format!("the trainer was given the custom adapter `{name}`");
            return Err(config.error("adapter.kind", problem, "set it to \"custom\""));
        }
        if is_search {
            let problem = format!("a search runs many adapters in one batch, which the custom adapter `{name}` cannot");
            return Err(config.error("method.kind", problem, "choose a method that follows gradients"));
        }
        if settings.train.ep_size > 1 {
            // The owner of an expert computes its peers' gradients outside Burn's graph.
            let problem = format!("expert parallelism needs a backward rule, and the custom adapter `{name}` has none");
            return Err(config.error("train.ep_size", problem, "remove the key; data parallelism works"));
        }
        Ok(())
    }

    /// Warns of each key that the config sets for the built-in loss, if a custom objective replaces that loss.
    pub(super) fn warn_of_replaced_keys(&self, config: &Config, monitor: &dyn Monitor) {
        let Some(name) = self.objective_name() else { return };
        // Under ILQL this key scales the ratings, which any objective gets.
        let normalization =
            (config.settings.method.kind == MethodKind::Reinforce).then_some("method.normalize_rewards");
        for key in BUILT_IN_LOSS_KEYS.iter().chain(&normalization).filter(|key| config.file.is_set(key)) {
            monitor
                .warning(&format!("`{key}` belongs to the built-in loss, and has no effect on the objective `{name}`"));
        }
    }

    /// Refuses to resume a run that was started with other code.
    pub(super) fn check_resumes(&self, saved: &LmIdentity, run_dir: &Path) -> Result<()> {
        let check = |what: &str, saved: &Option<String>, given: Option<String>| {
            if *saved == given {
                return Ok(());
            }
            let describe = |name: &Option<String>| match name {
                Some(name) => format!("the custom {what} `{name}`"),
                None => format!("a built-in {what}"),
            };
            let problem = format!("the run was started with {}, and not with {}", describe(saved), describe(&given));
            let help = format!("resume it from the program that started it, or {START_ANEW}");
            Err(Error::input(run_dir.display(), problem, help))
        };
        check("objective", &saved.custom_objective, self.objective_name())?;
        check("adapter", &saved.custom_adapter, self.adapter_name())
    }
}
