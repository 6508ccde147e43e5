//! Loads the data, builds the network and the optimiser, and hands a new or resumed run to the training loop.

use std::path::Path;
use std::time::Instant;

use super::identity::PhysicsIdentity;
use super::task::PhysicsTask;
use crate::backend::TransformerOps;
use crate::distributed::{ParallelGroups, ParamPartition};
use crate::optim::{AdamW, AdamWConfig, LrScheduler, ParameterInfo, UpdateRule};
use crate::physics::config::Config;
use crate::physics::data::{SeenSteps, Splits};
use crate::physics::eval::EvalReport;
use crate::physics::factory::ModelFactory;
use crate::physics::memory;
use crate::physics::network::NetworkDefinition;
use crate::physics::network::mlp::MlpDefinition;
use crate::physics::spec::NetworkSpec;
use crate::task::Split;
use crate::train::checkpoint::{Checkpoint, CheckpointHeader};
use crate::train::run_dir::RunDir;
use crate::train::sampler::{EpochSampler, LastBatch};
use crate::train::train_loop::TrainLoop;
use crate::train::{Start, Summary};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// Trains the built-in network, and returns the run's summary with its final evaluation.
pub fn train<B: TransformerOps>(
    config: &Config,
    out: &Path,
    start: Start,
    device: B::Device,
    monitor: &dyn Monitor,
) -> Result<(Summary, EvalReport)> {
    train_network::<B>(config, &MlpDefinition, out, start, device, monitor)
}

/// Trains the network of `definition`, and returns the run's summary with its final evaluation.
pub fn train_network<B: TransformerOps>(
    config: &Config,
    definition: &dyn NetworkDefinition<B>,
    out: &Path,
    start: Start,
    device: B::Device,
    monitor: &dyn Monitor,
) -> Result<(Summary, EvalReport)> {
    let started = Instant::now();
    let start = RunDir::check(out, start)?;
    config.emit_warnings(monitor);
    let mut settings = config.settings.clone();
    let splits = Splits::load(&settings.data, monitor)?;
    check_input_levels(config, splits.train().grid.num_levels())?;

    let windows = splits.train().windows(settings.data.rollout_steps(), settings.data.stride);
    let sampler = EpochSampler::new(windows.len(), settings.train.batch_size, LastBatch::Keep);
    if let Some(epochs) = settings.train.epochs.take() {
        settings.train.steps = sampler.steps_in(epochs);
    }
    let mut spec = NetworkSpec::new(&settings.model, splits.train());
    spec.seen = SeenSteps::from_splits(&splits);
    let check_memory = |spec| memory::check_training(&settings, spec, &splits, sampler.batch_size, &config.file);
    check_memory(&spec)?;
    let (factory, initial) = ModelFactory::init(spec.clone(), definition, settings.seed, device)?;
    if factory.spec.custom_network.is_some() {
        // The size of a custom network is known only once it is built.
        check_memory(&factory.spec)?;
    }

    monitor.note(&format!("Data     {}", splits.describe()));
    monitor.note(&format!("Learns   from {} windows of {} states", windows.len(), settings.data.window));
    let ranks = ParallelGroups::current().describe();
    monitor.note(&format!("Network  {} parameters on {}{ranks}", initial.len(), B::describe()));
    if splits.get(Split::Validation).is_none() {
        monitor.note("Picks    its step on the training data, since there are none for validation");
    }

    let identity = PhysicsIdentity {
        settings: settings.clone(),
        spec: factory.spec.clone(),
        data_digest: splits.digest(),
        backend: B::describe(),
    };
    let mut optimizer = new_optimizer(&identity, &initial, &factory.device);
    let run_dir = RunDir::open(out, start)?;
    let partition = ParamPartition::default();
    let checkpoint = if start == Start::Resume {
        let path = RunDir::latest_checkpoint(out, monitor)?;
        let saved = CheckpointHeader::<PhysicsIdentity>::read(&path)?.identity;
        saved.spec.check_same_network(&identity.spec, &path)?;
        Checkpoint::resume(&path, identity, &mut optimizer, partition, &config.file, monitor)?
    } else {
        Checkpoint::new(identity, initial, partition)
    };
    let mut task = PhysicsTask { settings, splits: &splits, windows, sampler, factory, optimizer, monitor };
    TrainLoop::new(run_dir, checkpoint, started, monitor).run(&mut task)
}

fn check_input_levels(config: &Config, num_levels: usize) -> Result<()> {
    if let Some(input_levels) = config.settings.model.input_levels
        && input_levels.s.max(input_levels.q) > num_levels
    {
        let problem = format!("the data have only {num_levels} levels");
        return Err(config.file.error("model.input_levels", problem, "name no more than those"));
    }
    Ok(())
}

/// Returns Adam with PyTorch's betas. There is no decoupled weight decay, since `train.l2` is a term of the loss.
fn new_optimizer<B: TransformerOps>(identity: &PhysicsIdentity, initial: &[f32], device: &B::Device) -> AdamW<B> {
    let train = &identity.settings.train;
    let config = AdamWConfig {
        learning_rate: train.learning_rate,
        scheduler: LrScheduler { schedule: train.schedule, warmup_steps: train.warmup_steps, total_steps: train.steps },
        beta1: 0.9,
        beta2: 0.999,
        weight_decay: 0.0,
        max_grad_norm: train.max_grad_norm,
    };
    let mut infos = Vec::new();
    for spec in identity.spec.parameter_specs() {
        let update = if spec.requires_grad { UpdateRule::NoDecay } else { UpdateRule::Frozen };
        infos.push(ParameterInfo::new(&spec.name, spec.matrix_shape(), update));
    }
    AdamW::new(config, infos, initial, device)
}
