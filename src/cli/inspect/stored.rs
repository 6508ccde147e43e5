//! What lies in a folder: a run, an adapter, a model or a network.

use super::Description;
use crate::adapter::critic::StoredCritic;
use crate::adapter::{Adapter, esft};
use crate::cli::terminal::Terminal;
use crate::cli::text::comparison;
use crate::config::Precision;
use crate::error::Result;
use crate::physics::design::Design;
use crate::pretrained::ModelFiles;
use crate::task::Split;
use crate::train::Summary;
use crate::train::folder::CHECKPOINT;
use crate::train::identity::Identity;
use crate::train::state::Header;
use serde_json::{Map, Value, json};
use std::collections::BTreeSet;
use std::path::Path;

/// A run of column physics, or its export.
pub fn physics(path: &Path) -> Result<Description> {
    let ((design, parameters), summary) = (Design::load(path)?, Summary::read(path)?);
    let facts = json!({
        "type": "physics",
        "levels": design.levels(),
        "dt_seconds": design.dt_seconds,
        "parameters": parameters.len(),
        "model": design.settings,
        "best_step": summary.as_ref().map(|summary| summary.best_step),
        "summary": summary,
    });
    Ok((facts, summary.map(|summary| ("summary", format!("\n{}", comparison(&summary))))))
}

pub fn run(path: &Path) -> Result<Description> {
    let (header, summary) = (Header::<Identity>::read(&path.join(CHECKPOINT))?, Summary::read(path)?);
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
        (split.to_string()): Map::from_iter(header.scores.iter().map(|&(step, score)| (step.to_string(), score.into()))),
        "summary": summary,
    });
    Ok((facts, Some(("summary", format!("\n{prose}")))))
}

pub fn adapter(path: &Path) -> Result<Value> {
    let Adapter { manifest, tensors, critic, .. } = &Adapter::load(path)?;
    let matrices: BTreeSet<_> =
        tensors.keys().filter_map(|name| name.trim_end_matches(".weight").split(".lora_").next()).collect();
    let parts: BTreeSet<_> = matrices.iter().filter_map(|name| name.rsplit('.').next()).collect();
    Ok(json!({
        "type": "adapter",
        "kind": manifest.kind,
        "description": manifest.description,
        "lora": manifest.lora,
        "selection": manifest.selection.as_ref().map(esft::Selection::describe),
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

fn value_heads(StoredCritic { spec, .. }: &StoredCritic) -> Value {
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
    let storage =
        path.exists().then(|| files.weights(Precision::Auto, terminal)).transpose()?.map(|(_, storage)| storage.name());
    let architecture = &files.architecture;
    Ok(json!({
        "type": "model",
        "family": architecture.family,
        "parameters": architecture.parameters() as u64,
        "precision": storage,
        "layers": architecture.layers(),
        "hidden_size": architecture.hidden,
        "mlp_size": architecture.intermediate,
        "experts": architecture.sparse.as_ref().map(|sparse| json!({
            "layers": sparse.layers.len(),
            "in_each": sparse.router.experts,
            "per_token": sparse.router.chosen,
            "size": sparse.width,
            "shared_size": sparse.shared_width,
        })),
        "heads": architecture.heads.queries,
        "key_value_heads": architecture.heads.keys,
        "head_size": architecture.heads.width,
        "vocabulary": architecture.vocabulary,
        "tied_head": architecture.tied_head,
        "context": architecture.context,
        "sliding_window": architecture.windows.iter().flatten().next(),
        "end_tokens": architecture.end_tokens,
        "chat_template": files.tokenizer.foreign_template().is_none(),
        "value_heads": files.critic.as_ref().map(value_heads),
    }))
}
