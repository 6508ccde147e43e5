//! A model with random weights, on which workloads are planned and run.

use std::fmt;

use serde::Serialize;
use tempfile::TempDir;

use super::measure::{GpuUsage, Measurement, Stopwatch};
use super::shape::BenchShape;
use super::workload::{NEW_TOKENS, PROMPT_TOKENS, Workload, random_text};
use crate::adapter::ActiveAdapters;
use crate::backend::{DefaultBackend, DeviceProfile, TransformerOps, WeightDtype, on_thread_pool, open_device};
use crate::config::Config;
use crate::generate::{DecodeConfig, Request, generate};
use crate::memory::MemoryEstimate;
use crate::pretrained::{ModelFiles, Pretrained};
use crate::task::Task;
use crate::train::BareSteps;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;
use crate::util::random::stream;

/// What a refusal names if the model alone does not fit.
const SHAPE_LOCATION: &str = "--shape";

/// The options of a [`Benchmark`].
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct BenchOptions {
    /// The sizes of the model.
    pub shape: BenchShape,
    /// Changes to the workloads' configs, such as `model.precision=int8` or `train.max_length=4096`.
    pub overrides: Vec<String>,
}

/// The figures of one workload.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct BenchResult {
    /// The [name](Workload::name) of the workload.
    pub workload: &'static str,
    /// The [name](BenchShape::name) of the shape.
    pub shape: &'static str,
    /// The median time of the whole workload, after a warm-up.
    pub seconds: f64,
    /// The tokens that are generated or trained in a second, for the workloads that do only one of the two.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_second: Option<f64>,
    /// It is `None` on a processor.
    #[serde(flatten)]
    pub gpu: Option<GpuUsage>,
}

/// Times generation and training on the default backend, with random weights in the shape of a real model. It needs no
/// network, and writes only to a temporary folder.
///
/// ```no_run
/// use temper::{BenchOptions, Benchmark, Workload};
///
/// let mut benchmark = Benchmark::new(BenchOptions::default())?;
/// println!("{:.2} s", benchmark.run(Workload::LoraStep, &())?.seconds);
/// # Ok::<(), temper::Error>(())
/// ```
pub struct Benchmark(BenchmarkOn<DefaultBackend>);

impl fmt::Debug for Benchmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Benchmark").field("options", &self.0.options).finish_non_exhaustive()
    }
}

impl Benchmark {
    /// Opens the device. The weights are made when the first workload runs, and serve all later ones.
    pub fn new(options: BenchOptions) -> Result<Self> {
        Ok(Self(BenchmarkOn::new(options, open_device::<DefaultBackend>()?)?))
    }

    /// Returns in words the memory that `workload` would need, without running it. It is an error if that does not fit.
    pub fn plan(&self, workload: Workload) -> Result<String> {
        self.0.plan(workload)
    }

    /// Runs `workload` a few times.
    pub fn run(&mut self, workload: Workload, monitor: &dyn Monitor) -> Result<BenchResult> {
        on_thread_pool(|| self.0.run(workload, monitor))
    }
}

/// A [`Benchmark`] on any backend.
pub struct BenchmarkOn<B: TransformerOps> {
    pub options: BenchOptions,
    device: B::Device,
    folder: TempDir,
    files: ModelFiles,
    dtype: WeightDtype,
    model: Option<Pretrained<B>>,
}

impl<B: TransformerOps> BenchmarkOn<B> {
    pub fn new(options: BenchOptions, device: B::Device) -> Result<Self> {
        let folder = tempfile::tempdir().map_err(|cause| Error::writing(&std::env::temp_dir(), &cause))?;
        options.shape.write_model_files(folder.path())?;
        let config = Workload::Generate1.write_config(folder.path(), &options.overrides)?;
        let mut files = ModelFiles::for_config(&config, None, &())?;
        let (_, dtype) = files.open_weights(config.settings.model.precision, &())?;
        let benchmark = Self { options, device, folder, files, dtype, model: None };
        benchmark.new_estimate(B::profile(&benchmark.device)).check(SHAPE_LOCATION)?;
        Ok(benchmark)
    }

    pub fn plan(&self, workload: Workload) -> Result<String> {
        if let Some(num_prompts) = workload.num_prompts() {
            return self.generation_estimate(num_prompts, B::profile(&self.device)).check(SHAPE_LOCATION);
        }
        let config = self.config(workload)?;
        Ok(self.plan_steps(workload, &Task::load(&config, &())?)?.memory.description)
    }

    pub fn run(&mut self, workload: Workload, monitor: &dyn Monitor) -> Result<BenchResult> {
        let config = self.config(workload)?;
        let train = &config.settings.train;
        let (Measurement { seconds, gpu }, num_tokens) = match workload.num_prompts() {
            Some(num_prompts) => (self.run_generation(num_prompts, &config, monitor)?, Some(num_prompts * NEW_TOKENS)),
            None => {
                let num_tokens = (workload == Workload::LoraStep).then_some(train.batch_size * train.max_length);
                (self.run_steps(workload, &config, monitor)?, num_tokens)
            }
        };
        let tokens_per_second = num_tokens.map(|num_tokens| num_tokens as f64 / seconds);
        Ok(BenchResult { workload: workload.name(), shape: self.options.shape.name(), seconds, tokens_per_second, gpu })
    }

    fn config(&self, workload: Workload) -> Result<Config> {
        workload.write_config(self.folder.path(), &self.options.overrides)
    }

    /// Returns an estimate that has the weights, unless they are loaded already.
    fn new_estimate(&self, profile: DeviceProfile) -> MemoryEstimate<'_> {
        let estimate = MemoryEstimate::new::<B>(&self.files.config, self.dtype, self.files.limits, profile);
        if self.model.is_some() { estimate } else { estimate.with_model_weights(&self.files.ranks) }
    }

    /// Returns the bytes of the loaded weights, which no new estimate has.
    fn loaded_bytes(&self) -> f64 {
        if self.model.is_none() {
            return 0.0;
        }
        self.files.config.local_parameter_counts(&self.files.ranks).bytes(self.dtype, B::bytes_per_weight)
    }

    fn generation_estimate(&self, num_prompts: usize, profile: DeviceProfile) -> MemoryEstimate<'_> {
        self.new_estimate(profile).with_generation(num_prompts as f64, PROMPT_TOKENS + NEW_TOKENS)
    }

    fn plan_steps<'a>(&self, workload: Workload, task: &'a Task<'a>) -> Result<BareSteps<'a>> {
        let components = workload.mix_components(&self.files.config);
        let profile = B::profile(&self.device);
        BareSteps::plan::<B>(task, &self.files, components, self.dtype, profile, self.model.is_some())
    }

    fn loaded_model(&mut self, config: &Config, monitor: &dyn Monitor) -> Result<&mut Pretrained<B>> {
        let model = match self.model.take() {
            Some(model) => model,
            None => {
                let (weights, dtype) = self.files.open_weights(config.settings.model.precision, monitor)?;
                self.files.load(weights, dtype, self.device.clone(), monitor)?
            }
        };
        Ok(self.model.insert(model))
    }

    fn run_generation(&mut self, num_prompts: usize, config: &Config, monitor: &dyn Monitor) -> Result<Measurement> {
        let profile = B::profile(&self.device);
        self.generation_estimate(num_prompts, profile).check(SHAPE_LOCATION)?;
        let planned_bytes =
            self.generation_estimate(num_prompts, profile.apart_from_host()).peak_bytes() + self.loaded_bytes();
        let stopwatch = Stopwatch::<B>::new(self.device.clone(), monitor);
        let Pretrained { decoder, tokenizer, .. } = self.loaded_model(config, monitor)?;

        let mut prompts = Vec::new();
        for index in 0..num_prompts {
            prompts.push(tokenizer.encode(&random_text("prompt", index, PROMPT_TOKENS), &"a prompt")?);
        }
        let request =
            |prompt| Request { prompt, max_new_tokens: NEW_TOKENS, rng: stream(0, "greedy", &[]), adapter_id: 0 };
        let requests: Vec<Request> = prompts.iter().map(Vec::as_slice).map(request).collect();
        let decode_config = DecodeConfig { min_new_tokens: NEW_TOKENS, ..DecodeConfig::default() };
        let mut pass = || {
            generate(decoder, tokenizer, &ActiveAdapters::default(), &decode_config, &requests, &stopwatch)?;
            Ok(())
        };
        stopwatch.measure(&mut pass, planned_bytes)
    }

    fn run_steps(&mut self, workload: Workload, config: &Config, monitor: &dyn Monitor) -> Result<Measurement> {
        let task = Task::load(config, &())?;
        let steps = self.plan_steps(workload, &task)?;
        let planned_bytes = steps.memory.device_bytes + self.loaded_bytes();
        let stopwatch = Stopwatch::<B>::new(self.device.clone(), monitor);
        let model = self.loaded_model(config, monitor)?;

        model.svd_cache.fill_with_noise(steps.svf_modules());
        let measurement = steps.run(model, &stopwatch, |step| stopwatch.measure(step, planned_bytes));
        // The singular vectors would count towards the next workload's peak.
        model.svd_cache.clear();
        measurement
    }
}
