//! Opens, checks and loads the teacher of a distillation.

use std::path::Path;

use crate::adapter::{Adapter, PromptFormat};
use crate::backend::TransformerOps;
use crate::config::{MethodConfig, Precision};
use crate::memory::MemoryEstimate;
use crate::pretrained::{ModelFiles, Teacher};
use crate::task::Task;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

const KEY: &str = "method.teacher";

/// A teacher before its weights are read.
pub struct TeacherFiles {
    pub model: ModelFiles,
    /// It is set if the teacher is a run or an adapter, and not a plain model.
    pub adapter: Option<Adapter>,
}

impl TeacherFiles {
    /// Opens a model by its name or folder, or an adapter with its base model.
    pub fn open(source: &str, monitor: &dyn Monitor) -> Result<Self> {
        let adapter = Adapter::find(Path::new(source)).map(Adapter::load).transpose()?;
        let mut model_source = source;
        if let Some(adapter) = &adapter {
            let help = "train the teacher to write its labels, with `temper init --generate-labels`";
            adapter.refuse_classification_head("a teacher", help)?;
            model_source = &adapter.manifest.base_model.source;
        }
        Ok(Self { model: ModelFiles::open(model_source, None, monitor)?, adapter })
    }

    /// Returns how the teacher was prompted in training, if that is recorded.
    pub fn prompt_format(&self) -> Option<&PromptFormat> {
        self.adapter.as_ref()?.manifest.prompt_format.if_recorded()
    }

    /// Refuses a student for which some token id means another token. `location` is where the teacher was named.
    pub fn check_same_vocabulary(&self, student: &ModelFiles, location: &str) -> Result<()> {
        let help =
            "choose a teacher of the student's own family, or train on its replies with `method.kind = \"supervised\"`";
        let vocab_size = student.config.vocab_size;
        if self.model.config.vocab_size != vocab_size {
            let problem = format!(
                "the teacher has a vocabulary of {} tokens, and the student one of {vocab_size}",
                self.model.config.vocab_size
            );
            return Err(Error::input(location, problem, help));
        }
        for token in 0..vocab_size as u32 {
            let for_teacher = self.model.tokenizer.vocabulary_entry(token);
            let for_student = student.tokenizer.vocabulary_entry(token);
            if for_teacher != for_student {
                let problem = format!(
                    "the teacher has another vocabulary: token {token} is {:?} there, and {:?} for the student",
                    for_teacher.unwrap_or_default(),
                    for_student.unwrap_or_default()
                );
                return Err(Error::input(location, problem, help));
            }
        }
        Ok(())
    }
}

/// Loads the teacher of a task whose method is distillation, for sequences of up to `max_length` tokens.
///
/// Call it before the student's memory is estimated, which then sees what the teacher has left.
pub fn load_teacher<B: TransformerOps>(
    task: &Task,
    student: &ModelFiles,
    max_length: usize,
    device: &B::Device,
    monitor: &dyn Monitor,
) -> Result<Option<Teacher<B>>> {
    let settings = &task.config.settings;
    let MethodConfig::Distill(distill) = settings.method_config() else { return Ok(None) };
    let location = task.config.location(KEY);
    let teacher = TeacherFiles::open(&distill.teacher, monitor)?;
    teacher.check_same_vocabulary(student, &location)?;
    if let Some(trained) = teacher.prompt_format() {
        warn_of_another_prompt(trained, &task.prompt_format(), monitor);
    }
    let TeacherFiles { model: mut files, adapter } = teacher;
    let context_length = files.config.max_position_embeddings;
    if context_length < max_length {
        let problem = format!("the teacher's context has {context_length} tokens, and a row may reach {max_length}");
        return Err(Error::input(location, problem, "lower `train.max_length` to that"));
    }

    let precision = adapter.as_ref().and_then(Adapter::quantization).map_or(settings.model.precision, Precision::of);
    let (weights, dtype) = files.open_weights(precision, monitor)?;
    MemoryEstimate::new::<B>(&files.config, dtype, files.limits, B::profile(device))
        .with_model_weights(&files.ranks)
        .with_svd(&Adapter::svf_targets(&Vec::from_iter(&adapter), files.config.target_modules()))
        .with_scoring(max_length.max(settings.train.micro_batch_tokens()))
        .check(&location)?;
    let model = files.load::<B>(weights, dtype, device.clone(), monitor)?;
    let adapters = model.activate(adapter.as_ref(), monitor)?;
    monitor.note(&format!("Teacher  {} in {}", distill.teacher, dtype.name()));

    let mut hasher = blake3::Hasher::new();
    hasher.update(model.identity.fingerprint.as_deref().unwrap_or_default().as_bytes());
    for values in adapter.iter().flat_map(|adapter| adapter.tensors.values()) {
        hasher.update(bytemuck::cast_slice(values));
    }
    Ok(Some(Teacher { decoder: model.decoder, adapters, digest: hasher.finalize().to_hex().to_string() }))
}

fn warn_of_another_prompt(trained: &PromptFormat, own: &PromptFormat, monitor: &dyn Monitor) {
    if trained.system != own.system || trained.prefill != own.prefill {
        monitor.warning(
            "the teacher was trained with another system message or prefill, and here reads the student's; \
             copy `task.system` and `task.prefill` from its config unless that is meant",
        );
    }
}
