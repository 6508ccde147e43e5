//! The description of what lies in a folder: a run, an adapter or a model.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::description::Description;
use crate::adapter::value_heads::StoredValueHeads;
use crate::adapter::{Adapter, esft};
use crate::cli::terminal::Terminal;
use crate::cli::text::format_summary;
use crate::config::Precision;
use crate::pretrained::ModelFiles;
use crate::task::Split;
use crate::train::LmIdentity;
use crate::train::Summary;
use crate::train::checkpoint::CheckpointHeader;
use crate::train::run_dir::CHECKPOINT_FILE;
use crate::util::error::Result;

/// Describes the run of a language model, whether or not it has finished.
pub fn describe_run(folder: &Path) -> Result<Description> {
    let header = CheckpointHeader::<LmIdentity>::read(&folder.join(CHECKPOINT_FILE))?;
    let summary = Summary::read(folder)?;
    let settings = &header.identity.settings;
    let selection_split = if header.picked_on_train { Split::Train } else { Split::Validation };
    let scores_by_step: Map<String, Value> =
        header.scores.iter().map(|validation| (validation.step.to_string(), validation.score.into())).collect();
    let fields = json!({
        "type": "run",
        "finished": summary.is_some(),
        "model": settings.model.source,
        "backend": header.identity.backend,
        "step": header.step,
        "steps": settings.train.steps,
        "best_step": header.best_step(),
        (selection_split.to_string()): scores_by_step,
        "summary": summary,
    });
    let prose = match &summary {
        Some(summary) => format_summary(summary),
        None => "Unless it is still running, go on with `temper train --resume`.\n".into(),
    };
    Ok(Description::new(fields).with_prose("summary", format!("\n{prose}")))
}

pub fn describe_adapter(folder: &Path) -> Result<Description> {
    let Adapter { manifest, tensors, value_heads, classification_head, .. } = &Adapter::load(folder)?;
    // A module is, for example, `model.layers.3.mlp.up_proj`, with the short name `up_proj` and the layer 3.
    let modules: BTreeSet<&str> =
        tensors.keys().filter_map(|name| name.trim_end_matches(".weight").split(".lora_").next()).collect();
    let short_names: BTreeSet<&str> = modules.iter().filter_map(|module| module.rsplit('.').next()).collect();
    let layers: BTreeSet<usize> =
        modules.iter().filter_map(|module| module.split('.').find_map(|part| part.parse().ok())).collect();
    let base_model = if manifest.base_model.source.is_empty() { None } else { Some(&manifest.base_model) };
    Ok(Description::new(json!({
        "type": "adapter",
        "kind": manifest.kind,
        "description": manifest.description,
        "lora": manifest.lora,
        "selection": manifest.selection.as_ref().map(esft::ExpertSelection::describe),
        "made_from": manifest.made_from,
        "base_model": base_model,
        "matrices": modules.len(),
        "parts": short_names,
        "layers": layers,
        "parameters": tensors.values().map(Vec::len).sum::<usize>(),
        "own_template": manifest.chat_template.is_some().then_some(true),
        "usage": manifest.prompt_format,
        "classification_head": classification_head.as_ref().map(|head| {
            json!({ "layers": head.config.layers, "ngrams": head.config.num_ngrams, "parameters": head.config.num_parameters() })
        }),
        "calibration": manifest.calibration,
        "value_heads": value_heads.as_ref().map(describe_value_heads),
    })))
}

fn describe_value_heads(value_heads: &StoredValueHeads) -> Value {
    let config = &value_heads.config;
    let decoding = &config.decoding;
    let masked_tokens = decoding.transitions.len();
    json!({
        "q_heads": config.q_heads,
        "width": config.width,
        "beta": decoding.beta,
        "temperature": decoding.temperature,
        "top_k": decoding.top_k,
        "raw": decoding.raw,
        "masked_tokens": (masked_tokens > 0).then_some(masked_tokens),
    })
}

/// Describes a model's folder or file, or a model on the Hugging Face hub.
pub fn describe_model(source: &Path, terminal: &Terminal) -> Result<Description> {
    let mut files = ModelFiles::open(&source.to_string_lossy(), None, terminal)?;
    // Local weights are checked too. Those on the hub are not worth a download.
    let mut precision = None;
    if source.exists() {
        let (_, dtype) = files.open_weights(Precision::Auto, terminal)?;
        precision = Some(dtype.name());
    }
    let config = &files.config;
    let experts = config.moe.as_ref().map(|moe| {
        json!({
            "layers": moe.layers.len(),
            "in_each": moe.router.num_experts,
            "per_token": moe.router.top_k,
            "size": moe.intermediate_size,
            "shared_size": moe.shared_intermediate_size,
        })
    });
    Ok(Description::new(json!({
        "type": "model",
        "family": config.model_type,
        "parameters": config.num_parameters() as u64,
        "precision": precision,
        "layers": config.num_layers(),
        "hidden_size": config.hidden_size,
        "mlp_size": config.intermediate_size,
        "experts": experts,
        "heads": config.heads.num_heads,
        "key_value_heads": config.heads.num_kv_heads,
        "head_size": config.heads.head_dim,
        "vocabulary": config.vocab_size,
        "tied_head": config.tie_word_embeddings,
        "context": config.max_position_embeddings,
        "sliding_window": config.sliding_window(),
        "end_tokens": config.eos_token_ids,
        "chat_template": files.tokenizer.template_override().is_none(),
        "value_heads": files.value_heads.as_ref().map(describe_value_heads),
    })))
}
