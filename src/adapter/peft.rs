//! The LoRA folders of Hugging Face's PEFT.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::value_heads::{self, IlqlDecoding, StoredValueHeads, ValueHeadsConfig};
use super::{Adapter, AdapterKind, BaseModel, ExportRecord, Lora, TargetModule};
use crate::checkpoint::{ModelSource, Weights};
use crate::util::error::{Error, Result};
use crate::util::files::{read_json, read_text};

pub const CONFIG_FILE: &str = "adapter_config.json";
pub const TENSORS_FILE: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";
const MERGE: &str = "merge it with PEFT's `merge_and_unload`, and give the result as the model";
const SAVE_AGAIN: &str = "save the adapter again with PEFT's `save_pretrained`";

/// The keys that are read, and those that decide nothing once the factors are trained. Any other makes an adapter more than
/// a plain product of two factors, unless it is empty or off.
const PLAIN_KEYS: &[&str] = &[
    "alpha_pattern",
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "merge_weights",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
    "use_rslora",
];

/// The values of `init_lora_weights` that leave the base model's weights alone. After any other, the factors fit only the
/// changed weights.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

#[derive(Deserialize)]
struct Config {
    r: usize,
    lora_alpha: f64,
    base_model_name_or_path: Option<String>,
    use_rslora: Option<bool>,
    alpha_pattern: Option<Map<String, Value>>,
}

/// The names that PEFT gives the factors of a matrix.
pub fn names(matrix: &str) -> [String; 2] {
    ["A", "B"].map(|factor| format!("{PREFIX}{matrix}.lora_{factor}.weight"))
}

/// For a LoRA on `sites` of `all`, which the checkpoint may hold as `[in, out]`.
pub fn config(
    model: &ModelSource,
    Lora { rank, alpha }: Lora,
    sites: &[TargetModule],
    all: &[TargetModule],
    is_transposed: bool,
) -> Value {
    let parts: BTreeSet<&str> = sites.iter().map(TargetModule::short_name).collect();
    let is_everywhere = all.iter().filter(|site| parts.contains(site.short_name())).count() == sites.len();
    let targets = if is_everywhere { parts } else { sites.iter().map(|site| &site.name[..]).collect() };
    json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.name_without_revision(),
        "revision": model.revision(),
        "r": rank,
        "lora_alpha": if alpha.fract() == 0.0 { json!(alpha as i64) } else { json!(alpha) },
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": is_transposed,
        "target_modules": targets,
        "inference_mode": true,
    })
}

fn read_config(path: &Path) -> Result<Config> {
    let config: Value = read_json(path, SAVE_AGAIN)?;
    let is_off = |value: &Value| [json!(null), json!(false), json!([]), json!({})].contains(value);
    let start = config["init_lora_weights"].as_str().map(str::to_lowercase);
    let changes_base = start.is_some_and(|start| !PLAIN_STARTS.contains(&start.as_str()));
    let odd = [
        ("peft_type", config["peft_type"] != "LORA"),
        ("bias", !is_off(&config["bias"]) && config["bias"] != "none"),
        ("init_lora_weights", changes_base),
    ];
    let others = config.as_object().into_iter().flatten().filter(|(key, _)| !PLAIN_KEYS.contains(&key.as_str()));
    let mut odd = odd.into_iter().chain(others.map(|(key, value)| (key.as_str(), !is_off(value))));
    if let Some((key, _)) = odd.find(|(_, is_odd)| *is_odd) {
        let problem = format!("{} is not supported; Temper reads plain LoRAs", config[key]);
        return Err(Error::input(format!("{}, key `{key}`", path.display()), problem, MERGE));
    }
    Config::deserialize(&config).map_err(|cause| Error::input(path.display(), cause, SAVE_AGAIN))
}

impl Config {
    /// The factor on a matrix's product. As in PEFT, the first pattern that matches the end of its name gives its alpha.
    fn scale(&self, matrix: &str, rank: usize, path: &Path) -> Result<f64> {
        let mut alpha = self.lora_alpha;
        for (pattern, value) in self.alpha_pattern.iter().flatten() {
            let matches = Regex::new(&format!(r"^(.*\.)?({pattern})$")).and_then(|regex| regex.is_match(matrix));
            let problem = match (matches, value.as_f64()) {
                (Ok(false), _) => continue,
                (Ok(true), Some(own)) => {
                    alpha = own;
                    break;
                }
                (Ok(true), None) => format!("the alpha of {pattern:?} is not a number"),
                (Err(cause), _) => format!("the pattern {pattern:?} cannot be read: {cause}"),
            };
            return Err(Error::input(format!("{}, key `alpha_pattern`", path.display()), problem, MERGE));
        }
        Ok(alpha / if self.use_rslora == Some(true) { (rank as f64).sqrt() } else { rank as f64 })
    }
}

/// Matrices of a lower rank are filled up with zeros, and each one's own scale goes into its `B`.
pub(super) fn read(folder: &Path) -> Result<Adapter> {
    let config = read_config(&folder.join(CONFIG_FILE))?;
    let path = [TENSORS_FILE, "adapter_model.bin"].map(|name| folder.join(name)).into_iter().find(|path| path.exists());
    let weights = Weights::open_file(
        path.ok_or_else(|| Error::input(folder.join(TENSORS_FILE).display(), "the file is missing", SAVE_AGAIN))?,
    )?;
    let (mut ranks, mut table_copies) = (BTreeMap::new(), BTreeMap::new());
    for name in weights.names() {
        let is_in_block = [".layers.", ".h."].iter().any(|part| name.contains(part));
        let table = name.strip_prefix(PREFIX).filter(|_| !is_in_block && !name.contains(".lora_"));
        if let (Some(table), &[(1..), (1..)]) = (table, weights.shape(name)) {
            table_copies.insert(table.to_owned(), weights.read(name, weights.shape(name))?);
            continue;
        }
        let matrix = name.strip_prefix(PREFIX).and_then(|name| name.rsplit_once(".lora_")).map(|(matrix, _)| matrix);
        let matrix = matrix.filter(|matrix| is_in_block && names(matrix).iter().any(|own| own == name));
        let matrix =
            matrix.ok_or_else(|| weights.tensor_error(name, "it is no LoRA factor of a block's matrix", MERGE))?;
        match names(matrix).map(|name| weights.shape(&name).to_vec()).each_ref().map(Vec::as_slice) {
            [&[rank, inputs], &[outputs, same]] if rank == same && rank.min(inputs).min(outputs) > 0 => {
                ranks.insert(matrix, rank)
            }
            _ => return Err(weights.tensor_error(name, "its other factor is missing or does not fit it", SAVE_AGAIN)),
        };
    }

    let rank = ranks.values().copied().max().unwrap_or(config.r);
    let (lora, mut tensors) = (Lora { rank, alpha: config.lora_alpha }, BTreeMap::new());
    for (matrix, own) in ranks {
        let [down, up] = names(matrix).map(|name| weights.read(&name, weights.shape(&name)));
        let (down, up) = (down?, up?);
        let factor = (config.scale(matrix, own, &folder.join(CONFIG_FILE))? / (lora.alpha / rank as f64)) as f32;
        let row =
            |row: &[f32]| Vec::from_iter((0..rank).map(|column| row.get(column).map_or(0.0, |value| value * factor)));
        tensors.insert(format!("{matrix}.lora_B"), up.to_f32().chunks(own).flat_map(row).collect());
        tensors.insert(format!("{matrix}.lora_A"), [down.to_f32(), vec![0.0; (rank - own) * down.columns]].concat());
    }
    if !(lora.alpha as f32).is_normal() {
        return Err(Error::input(folder.join(CONFIG_FILE).display(), "`lora_alpha` is 0 or out of range", SAVE_AGAIN));
    }
    let model = BaseModel { source: config.base_model_name_or_path.unwrap_or_default(), ..BaseModel::default() };
    let adapter = Adapter {
        embedding_copies: table_copies,
        ..Adapter::from_tensors(&model, AdapterKind::Lora, Some(lora), tensors)
    };
    with_companions(adapter, folder)
}

/// With what may stand beside an adapter in another tool's format: Temper's record or a chat template, and value heads.
pub(super) fn with_companions(mut adapter: Adapter, folder: &Path) -> Result<Adapter> {
    let (record, template) = (folder.join(ExportRecord::FILE), folder.join("chat_template.jinja"));
    let manifest = &mut adapter.manifest;
    if record.exists() {
        let record = ExportRecord::read(&record)?;
        manifest.usage = record.usage;
        manifest.description = record.description;
        manifest.chat_template = record.chat_template;
        manifest.base_model = record.base_model.unwrap_or_default();
    } else if template.exists() {
        manifest.chat_template = Some(read_text(&template)?);
    }
    adapter.value_heads = critic_beside(folder)?;
    Ok(adapter)
}

/// The value heads that an export or trlX left beside a LoRA.
fn critic_beside(folder: &Path) -> Result<Option<StoredValueHeads>> {
    match [value_heads::SETTINGS_FILE, "pytorch_model.bin"]
        .map(|name| Some(folder.join(name)).filter(|path| path.exists()))
    {
        [Some(settings), _] => {
            StoredValueHeads::open(ValueHeadsConfig::read(&settings)?, folder.join(value_heads::TENSORS_FILE)).map(Some)
        }
        [None, Some(path)] => StoredValueHeads::take_from(&mut Weights::open_file(path)?, IlqlDecoding::default()),
        [None, None] => Ok(None),
    }
}
