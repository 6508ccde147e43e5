//! Opens, checks and loads the teacher of a distillation.

use std::path::Path;

use crate::adapter::Adapter;
use crate::backend::TransformerOps;
use crate::config::{MethodConfig, Precision};
use crate::memory::MemoryEstimate;
use crate::pretrained::{ModelFiles, Teacher};
use crate::task::Task;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

const KEY: &str = "method.teacher";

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
    let adapter = Adapter::find(Path::new(&distill.teacher)).map(Adapter::load).transpose()?;
    if let Some(adapter) = &adapter {
        check_adapter(adapter, task, monitor)?;
    }
    let source = adapter.as_ref().map_or(&distill.teacher, |adapter| &adapter.manifest.base_model.source);
    let mut files = ModelFiles::open(source, None, monitor)?;
    check_same_vocabulary(&files, student, &location)?;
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

fn check_adapter(adapter: &Adapter, task: &Task, monitor: &dyn Monitor) -> Result<()> {
    let help = "train the teacher to write its labels, with `temper init --generate-labels`";
    adapter.refuse_classification_head("a teacher", help)?;
    let own = task.prompt_format();
    if let Some(trained) = adapter.manifest.prompt_format.if_recorded()
        && (trained.system != own.system || trained.prefill != own.prefill)
    {
        monitor.warning(
            "the teacher was trained with another system message or prefill, and here reads the student's; \
             copy `task.system` and `task.prefill` from its config unless that is meant",
        );
    }
    Ok(())
}

/// Refuses a teacher for which some token id means another token than for the student.
fn check_same_vocabulary(teacher: &ModelFiles, student: &ModelFiles, location: &str) -> Result<()> {
    let help =
        "choose a teacher of the student's own family, or train on its replies with `method.kind = \"supervised\"`";
    let vocab_size = student.config.vocab_size;
    if teacher.config.vocab_size != vocab_size {
        let problem = format!(
            "the teacher has a vocabulary of {} tokens, and the student one of {vocab_size}",
            teacher.config.vocab_size
        );
        return Err(Error::input(location, problem, help));
    }
    for token in 0..vocab_size as u32 {
        let for_teacher = teacher.tokenizer.vocabulary_entry(token);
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
