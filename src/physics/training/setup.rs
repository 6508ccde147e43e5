//! Loads the data, builds the network and the optimiser, and hands a new or resumed run to the training loop.

use std::path::Path;
use std::time::Instant;

use super::identity::PhysicsIdentity;
use super::micro_batches::MicroBatching;
use super::run_defaults;
use super::task::PhysicsTask;
use crate::backend::TransformerOps;
use crate::distributed::{ParallelGroups, ParamPartition, world};
use crate::optim::{AdamW, AdamWConfig, LrScheduler, ParameterInfo, UpdateRule};
use crate::physics::config::{Config, Init};
use crate::physics::data::{SeenSteps, Splits};
use crate::physics::eval::EvalReport;
use crate::physics::factory::ModelFactory;
use crate::physics::linear::LinearFit;
use crate::physics::memory;
use crate::physics::network::NetworkDefinition;
use crate::physics::network::mlp::{self, MlpDefinition};
use crate::physics::spec::NetworkSpec;
use crate::task::Split;
use crate::train::checkpoint::{Checkpoint, CheckpointHeader};
use crate::train::run_dir::RunDir;
use crate::train::sampler::{EpochSampler, LastBatch};
use crate::train::train_loop::TrainLoop;
use crate::train::{Start, Summary};
use crate::util::available::format_bytes;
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
    if let Some(keys) = &config.stablenn_phys {
        keys.check_outputs(config)?;
    }
    let checkpoint_path = if start == Start::Resume { Some(RunDir::latest_checkpoint(out, monitor)?) } else { None };
    let saved = checkpoint_path.as_deref().map(CheckpointHeader::<PhysicsIdentity>::read).transpose()?;
    let saved = saved.map(|header| header.identity);

    let mut settings = config.settings.clone();
    let resolution = saved.as_ref().map(|saved| saved.spec.resolution());
    let splits = Splits::load(&settings.data, resolution.as_ref(), monitor)?;
    if let Some(keys) = &config.stablenn_phys {
        keys.adapt(&mut settings, splits.train(), config);
    }
    splits.check_window(&settings.data)?;
    check_input_levels(config, splits.train().grid.num_levels())?;

    let windows = splits.train().windows(settings.data.rollout_steps(), settings.data.stride);
    let sampler = EpochSampler::new(windows.len(), settings.train.batch_size, LastBatch::Keep);
    if let Some(epochs) = settings.train.epochs.take() {
        settings.train.steps = sampler.steps_in(epochs);
    }
    let can_start_linear = definition.custom_name().is_none() && settings.model.skip;
    match &saved {
        Some(saved) => run_defaults::keep_saved(&mut settings.train, &saved.settings.train),
        None => run_defaults::fill_in(&mut settings.train, windows.len(), can_start_linear, config)?,
    }

    let mut spec = NetworkSpec::new(&settings.model, splits.train());
    spec.seen = SeenSteps::from_splits(&splits);
    let local_batch_size = sampler.batch_size.div_ceil(world().size);
    let micro_batching = MicroBatching::new::<B>(&device, local_batch_size)?;
    let concurrent_windows = micro_batching.size_for(local_batch_size) * micro_batching.num_concurrent();
    let check_memory = |spec| memory::check_training(&settings, spec, &splits, concurrent_windows, &config.file);
    check_memory(&spec)?;
    let (factory, mut initial) = ModelFactory::init(spec.clone(), definition, settings.seed, device)?;
    // The size of a custom network is known only once it is built.
    let memory = check_memory(&factory.spec)?;
    if let (Some(saved), Some(path)) = (&saved, &checkpoint_path) {
        saved.spec.check_same_network(&factory.spec, path)?;
    }

    monitor.note(&format!("Data     {}", splits.describe()));
    monitor.note(&format!("Learns   from {} windows of {} states", windows.len(), settings.data.window));
    let ranks = ParallelGroups::current().describe();
    monitor.note(&format!("Network  {} parameters on {}{ranks}", initial.len(), B::describe()));
    let (total, data) = (format_bytes(memory.total_bytes), format_bytes(memory.data_bytes));
    monitor.note(&format!("Needs    about {total} of memory, of which the data take {data}"));
    if splits.get(Split::Validation).is_none() {
        monitor.note("Picks    its step on the training data, since there are none for validation");
    }

    let linear = LinearFit::new(&factory.spec, splits.train(), &settings.eval, monitor)?;
    let mut l2_anchors = vec![0.0; initial.len()];
    if can_start_linear && settings.train.init == Some(Init::Linear) {
        mlp::set_linear_part(&mut initial, &factory.spec.network_config(), &linear.weight, &linear.bias);
        l2_anchors.clone_from(&initial);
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
    let checkpoint = match &checkpoint_path {
        Some(path) => Checkpoint::resume(path, identity, &mut optimizer, partition, &config.file, monitor)?,
        None => Checkpoint::new(identity, initial, partition),
    };
    let mut task = PhysicsTask {
        settings,
        stablenn_phys: config.stablenn_phys.as_ref(),
        splits: &splits,
        windows,
        sampler,
        micro_batching,
        linear,
        l2_anchors: factory.upload(&l2_anchors),
        factory,
        optimizer,
        monitor,
    };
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
