//! What lies in a folder: a run, an adapter, a model or a network.

use super::Description;
use crate::adapter::value_heads::StoredValueHeads;
use crate::adapter::{Adapter, esft};
use crate::cli::terminal::Terminal;
use crate::cli::text::comparison;
use crate::config::Precision;
use crate::physics::spec::NetworkSpec;
use crate::pretrained::ModelFiles;
use crate::task::Split;
use crate::train::LmIdentity;
use crate::train::Summary;
use crate::train::checkpoint::CheckpointHeader;
use crate::train::run_dir::CHECKPOINT_FILE;
use crate::util::error::Result;
use serde_json::{Map, Value, json};
use std::collections::BTreeSet;
use std::path::Path;

/// A run of column physics, or its export.
pub fn physics(path: &Path) -> Result<Description> {
    let ((design, parameters), summary) = (NetworkSpec::load(path)?, Summary::read(path)?);
    let facts = json!({
        "type": "physics",
        "levels": design.num_levels(),
        "dt_seconds": design.dt_seconds,
        "parameters": parameters.len(),
        "model": design.settings,
        "best_step": summary.as_ref().map(|summary| summary.best_step),
        "summary": summary,
    });
    Ok((facts, summary.map(|summary| ("summary", format!("\n{}", comparison(&summary))))))
}

pub fn run(path: &Path) -> Result<Description> {
    let (header, summary) = (CheckpointHeader::<LmIdentity>::read(&path.join(CHECKPOINT_FILE))?, Summary::read(path)?);
    let settings = &header.identity.settings;
    let split = if header.picked_on_train { Split::Train } else { Split::Validation };
    let prose =
        summary.as_ref().map_or("Unless it is still running, go on with `temper train --resume`.\n".into(), comparison);
    let facts = json!({
        "type": "run",
        "finished": summary.is_some(),
        "model": settings.model.source,
        "backend": header.identity.backend,
        "step": header.step,
        "steps": settings.train.steps,
        "best_step": header.best_step(),
        (split.to_string()): Map::from_iter(header.scores.iter().map(|validation| (validation.step.to_string(), validation.score.into()))),
        "summary": summary,
    });
    Ok((facts, Some(("summary", format!("\n{prose}")))))
}

pub fn adapter(path: &Path) -> Result<Value> {
    let Adapter { manifest, tensors, value_heads: critic, .. } = &Adapter::load(path)?;
    let matrices: BTreeSet<_> =
        tensors.keys().filter_map(|name| name.trim_end_matches(".weight").split(".lora_").next()).collect();
    let parts: BTreeSet<_> = matrices.iter().filter_map(|name| name.rsplit('.').next()).collect();
    Ok(json!({
        "type": "adapter",
        "kind": manifest.kind,
        "description": manifest.description,
        "lora": manifest.lora,
        "selection": manifest.selection.as_ref().map(esft::ExpertSelection::describe),
        "made_from": manifest.made_from,
        "base_model": Some(&manifest.base_model).filter(|model| !model.source.is_empty()),
        "matrices": matrices.len(),
        "parts": parts,
        "layers": BTreeSet::from_iter(matrices.iter().filter_map(|name| name.split('.').find_map(|part| part.parse::<usize>().ok()))),
        "parameters": tensors.values().map(Vec::len).sum::<usize>(),
        "own_template": manifest.chat_template.is_some().then_some(true),
        "usage": manifest.usage,
        "value_heads": critic.as_ref().map(value_heads),
    }))
}

fn value_heads(StoredValueHeads { spec, .. }: &StoredValueHeads) -> Value {
    let decoding = &spec.decoding;
    json!({
        "q_heads": spec.q_heads,
        "width": spec.width,
        "beta": decoding.beta,
        "temperature": decoding.temperature,
        "top_k": decoding.top_k,
        "raw": decoding.raw,
        "masked_tokens": Some(decoding.transitions.len()).filter(|&count| count > 0),
    })
}

pub fn model(path: &Path, terminal: &Terminal) -> Result<Value> {
    let mut files = ModelFiles::open(&path.to_string_lossy(), None, terminal)?;
    // A folder's weights are checked too. Those on the hub are not worth a download.
    let storage = path
        .exists()
        .then(|| files.open_weights(Precision::Auto, terminal))
        .transpose()?
        .map(|(_, storage)| storage.name());
    let architecture = &files.config;
    Ok(json!({
        "type": "model",
        "family": architecture.model_type,
        "parameters": architecture.num_parameters() as u64,
        "precision": storage,
        "layers": architecture.num_layers(),
        "hidden_size": architecture.hidden_size,
        "mlp_size": architecture.intermediate_size,
        "experts": architecture.moe.as_ref().map(|sparse| json!({
            "layers": sparse.layers.len(),
            "in_each": sparse.router.num_experts,
            "per_token": sparse.router.top_k,
            "size": sparse.intermediate_size,
            "shared_size": sparse.shared_intermediate_size,
        })),
        "heads": architecture.heads.num_heads,
        "key_value_heads": architecture.heads.num_kv_heads,
        "head_size": architecture.heads.head_dim,
        "vocabulary": architecture.vocab_size,
        "tied_head": architecture.tie_word_embeddings,
        "context": architecture.max_position_embeddings,
        "sliding_window": architecture.sliding_windows.iter().flatten().next(),
        "end_tokens": architecture.eos_token_ids,
        "chat_template": files.tokenizer.template_override().is_none(),
        "value_heads": files.value_heads.as_ref().map(value_heads),
    }))
}
