//! The steps of a run with nothing around them: no folder, no validation and no checkpoint. Benchmarks time these.

use super::adapter_plan::{AdapterPlan, InitializedAdapter};
use super::optimization::{Optimization, built_in_objective};
use super::run_plan::{MemoryPlan, RunPlan};
use super::train_data::{StepInputs, TrainData};
use crate::adapter::{NamedAdapter, TargetModule};
use crate::backend::{DeviceProfile, TransformerOps, WeightDtype};
use crate::config::Settings;
use crate::pretrained::{ModelFiles, Pretrained};
use crate::task::Task;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// Steps that are planned, and wait for the model.
pub struct BareSteps<'a> {
    task: &'a Task<'a>,
    data: TrainData<'a>,
    adapter_plan: AdapterPlan<'a>,
    settings: Settings,
    pub memory: MemoryPlan,
}

impl<'a> BareSteps<'a> {
    /// Plans the steps as a run would, on a device with this `profile`. `is_loaded` says whether the weights are on it.
    pub fn plan<B: TransformerOps>(
        task: &'a Task<'a>,
        files: &ModelFiles,
        mix_components: Vec<NamedAdapter>,
        dtype: WeightDtype,
        profile: DeviceProfile,
        is_loaded: bool,
    ) -> Result<Self> {
        let data = TrainData::new(task, files, &())?;
        let mut adapter_plan = AdapterPlan::new(task.config, &files.config, mix_components, None)?;
        adapter_plan.choose_replaced_tensors(&files.config);
        let run_plan = RunPlan { task, files, adapter: &adapter_plan, data: &data, dtype, is_loaded };
        let memory = run_plan.plan_memory::<B>(&[], profile)?;
        let settings = run_plan.resolved_settings(&memory);
        Ok(Self { task, data, adapter_plan, settings, memory })
    }

    /// Returns the modules whose SVD the steps need.
    pub fn svf_modules(&self) -> &[TargetModule] {
        self.adapter_plan.svf_modules()
    }

    /// Builds the adapter and its optimiser, and gives `drive` a function that takes the next step at each call.
    pub fn run<B: TransformerOps, T>(
        self,
        model: &mut Pretrained<B>,
        monitor: &dyn Monitor,
        drive: impl FnOnce(&mut dyn FnMut() -> Result<()>) -> Result<T>,
    ) -> Result<T> {
        let Self { task, data, adapter_plan, settings, memory } = self;
        let config = task.config;
        model.decoder.limits.loss_chunk_tokens = Some(memory.loss_chunk_tokens);
        let InitializedAdapter { adapter, initial } = adapter_plan.build(model, None, monitor)?;
        let objective = built_in_objective::<B>(&settings.method_config(), &data);
        let mut optimization =
            Optimization::new(config, &settings, objective.as_deref(), &adapter, initial, memory.activations);

        let mut step = 0;
        drive(&mut || {
            step += 1;
            let rows = data.sampler(&settings.train).batch(settings.seed, step);
            let inputs = StepInputs {
                config,
                settings: &settings,
                pretrained: model,
                adapter: &adapter,
                data: &data,
                rows: &rows,
                step,
                monitor,
            };
            optimization.step(&inputs)?;
            Ok(())
        })
    }
}
