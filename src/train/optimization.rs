//! The two ways in which a language model's parameters are moved: by gradients, or by a search.

use burn::backend::Autodiff;

use super::any_objective::AnyObjective;
use super::memory::ActivationPlan;
use super::step_metrics::StepMetrics;
use super::train_data::{StepInputs, TrainData};
use super::{gradient_step, search_step};
use crate::adapter::TrainableAdapter;
use crate::backend::TransformerOps;
use crate::config::{Config, MethodConfig, Settings};
use crate::method::{Classification, Distill, Dpo, Ilql, Reinforce, Supervised};
use crate::optim::{AdamW, AdamWConfig, EvolutionStrategy, LrScheduler, OptimizerState, Position, UpdateRule};
use crate::util::error::Result;

/// How the parameters are moved. Each variant owns them.
pub enum Optimization<'a, B: TransformerOps> {
    Gradient { objective: &'a dyn AnyObjective<Autodiff<B>>, optimizer: Box<AdamW<B>>, gradient_checkpointing: bool },
    Search { strategy: EvolutionStrategy, position: Position },
}

impl<'a, B: TransformerOps> Optimization<'a, B> {
    /// Starts the search that `config` asks for, or else AdamW on `objective`, at the flat `initial` parameters.
    /// `settings` are the config's, with every default resolved.
    pub fn new(
        config: &Config,
        settings: &Settings,
        objective: Option<&'a dyn AnyObjective<Autodiff<B>>>,
        adapter: &TrainableAdapter<B>,
        initial: Vec<f32>,
        activations: ActivationPlan,
    ) -> Self {
        match (objective, search_step::strategy_of(config)) {
            (_, Some(strategy)) => Self::Search { position: strategy.initial_position(initial), strategy },
            (Some(objective), None) => Self::Gradient {
                objective,
                optimizer: Box::new(new_optimizer(settings, adapter, &initial)),
                gradient_checkpointing: activations.gradient_checkpointing,
            },
            (None, None) => unreachable!("every method is a search or has an objective"),
        }
    }

    pub fn step(&mut self, inputs: &StepInputs<B>) -> Result<StepMetrics> {
        match self {
            Self::Gradient { objective, optimizer, gradient_checkpointing } => {
                gradient_step::step(inputs, *objective, optimizer, *gradient_checkpointing)
            }
            Self::Search { strategy, position } => search_step::step(inputs, strategy, position),
        }
    }

    pub fn state_mut(&mut self) -> &mut dyn OptimizerState {
        match self {
            Self::Gradient { optimizer, .. } => optimizer.as_mut(),
            Self::Search { position, .. } => position,
        }
    }
}

/// Returns the objective that `method.kind` names, or `None` for a search.
pub fn built_in_objective<'a, B: TransformerOps>(
    method: &MethodConfig,
    data: &TrainData,
) -> Option<Box<dyn AnyObjective<Autodiff<B>> + 'a>> {
    if let TrainData::Labelled(texts) = data {
        return Some(Box::new(Classification { mode: texts.head.problem_type }));
    }
    match method {
        MethodConfig::Supervised(config) => Some(Box::new(Supervised { format_weight: config.format_weight })),
        MethodConfig::Reinforce(config) => Some(Box::new(Reinforce { config: config.clone() })),
        MethodConfig::Ilql(config) => Some(Box::new(Ilql { config: config.clone() })),
        MethodConfig::Dpo(config) => Some(Box::new(Dpo { config: config.clone() })),
        MethodConfig::Distill(config) => Some(Box::new(Distill { config: config.clone() })),
        MethodConfig::RandomShooting(_) | MethodConfig::Cem(_) | MethodConfig::Es(_) => None,
    }
}

fn new_optimizer<B: TransformerOps>(settings: &Settings, adapter: &TrainableAdapter<B>, initial: &[f32]) -> AdamW<B> {
    let Settings { train, method, .. } = settings;
    let [beta1, beta2] = train.betas;
    let config = AdamWConfig {
        learning_rate: train.learning_rate,
        scheduler: LrScheduler { schedule: train.schedule, warmup_steps: train.warmup_steps, total_steps: train.steps },
        beta1,
        beta2,
        weight_decay: train.weight_decay,
        max_grad_norm: train.max_grad_norm,
    };
    let infos = adapter.parameter_infos(UpdateRule::LearningRate(method.head_learning_rate));
    AdamW::new(config, infos, initial, &adapter.device)
}
