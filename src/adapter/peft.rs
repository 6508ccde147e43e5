//! The LoRA folders of Hugging Face's PEFT.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::critic::{self, CriticSpec, Decoding, StoredCritic};
use super::{Adapter, AdapterKind, BaseModel, Lora, Site};
use crate::checkpoint::Weights;
use crate::error::{Error, Result};
use crate::files::{read_json, read_text};

pub const CONFIG: &str = "adapter_config.json";
pub const TENSORS: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";
const MERGE: &str = "merge it with PEFT's `merge_and_unload`, and give the result as the model";
const SAVE_AGAIN: &str = "save the adapter again with PEFT's `save_pretrained`";

/// Keys that make an adapter more than a plain product of two factors, unless they are empty or off.
const VARIANTS: [&str; 10] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
];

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
pub fn config(model: &str, Lora { rank, alpha }: Lora, sites: &[Site], all: &[Site], is_transposed: bool) -> Value {
    let parts: BTreeSet<&str> = sites.iter().map(Site::part).collect();
    let is_everywhere = all.iter().filter(|site| parts.contains(site.part())).count() == sites.len();
    let targets = if is_everywhere { parts } else { sites.iter().map(|site| &site.name[..]).collect() };
    json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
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
    // These starts change the base model's weights, and the factors then fit only the changed ones.
    let start = config["init_lora_weights"].as_str().unwrap_or_default().to_lowercase();
    let changes_base = ["pissa", "olora", "corda", "loftq", "lora_ga"].iter().any(|name| start.starts_with(name));
    let odd = [
        ("peft_type", config["peft_type"] != "LORA"),
        ("bias", !is_off(&config["bias"]) && config["bias"] != "none"),
        ("init_lora_weights", changes_base),
    ];
    let mut odd = odd.into_iter().chain(VARIANTS.map(|key| (key, !is_off(&config[key]))));
    if let Some((key, _)) = odd.find(|(_, is_odd)| *is_odd) {
        let problem = format!("{} is not supported; Temper reads plain LoRAs", config[key]);
        return Err(Error::input(format!("{}, key `{key}`", path.display()), problem, MERGE));
    }
    serde_json::from_value(config).map_err(|cause| Error::input(path.display(), cause, SAVE_AGAIN))
}

impl Config {
    fn scale(&self, matrix: &str, rank: usize) -> f64 {
        let fits =
            |pattern: &str| Regex::new(&format!(r"^(?:.*\.)?(?:{pattern})$")).is_ok_and(|end| end.is_match(matrix));
        let own = self.alpha_pattern.iter().flatten().find(|(pattern, _)| fits(pattern));
        let alpha = own.and_then(|(_, alpha)| alpha.as_f64()).unwrap_or(self.lora_alpha);
        alpha / if self.use_rslora == Some(true) { (rank as f64).sqrt() } else { rank as f64 }
    }
}

/// Matrices of a lower rank are filled up with zeros, and each one's own scale goes into its `B`.
pub(super) fn read(folder: &Path) -> Result<Adapter> {
    let config = read_config(&folder.join(CONFIG))?;
    let path = [TENSORS, "adapter_model.bin"].map(|name| folder.join(name)).into_iter().find(|path| path.exists());
    let weights = Weights::single(
        path.ok_or_else(|| Error::input(folder.join(TENSORS).display(), "the file is missing", SAVE_AGAIN))?,
    )?;
    let mut ranks = BTreeMap::new();
    for name in weights.names() {
        let matrix = name.strip_prefix(PREFIX).and_then(|name| name.rsplit_once(".lora_")).map(|(matrix, _)| matrix);
        let matrix = matrix.filter(|matrix| {
            [".layers.", ".h."].iter().any(|part| matrix.contains(part)) && names(matrix).iter().any(|own| own == name)
        });
        let matrix = matrix.ok_or_else(|| weights.fault(name, "it is no LoRA factor of a block's matrix", MERGE))?;
        match names(matrix).map(|name| weights.shape(&name).to_vec()).each_ref().map(Vec::as_slice) {
            [&[rank, inputs], &[outputs, same]] if rank == same && rank.min(inputs).min(outputs) > 0 => {
                ranks.insert(matrix, rank)
            }
            _ => return Err(weights.fault(name, "its other factor is missing or does not fit it", SAVE_AGAIN)),
        };
    }

    let rank = ranks.values().copied().max().unwrap_or(config.r);
    let (lora, mut tensors) = (Lora { rank, alpha: config.lora_alpha }, BTreeMap::new());
    for (matrix, own) in ranks {
        let [down, up] = names(matrix).map(|name| weights.read(&name, weights.shape(&name)));
        let (down, up) = (down?, up?);
        let factor = (config.scale(matrix, own) / (lora.alpha / rank as f64)) as f32;
        let row =
            |row: &[f32]| Vec::from_iter((0..rank).map(|column| row.get(column).map_or(0.0, |value| value * factor)));
        tensors.insert(format!("{matrix}.lora_B"), up.to_f32().chunks(own).flat_map(row).collect());
        tensors.insert(format!("{matrix}.lora_A"), [down.to_f32(), vec![0.0; (rank - own) * down.columns]].concat());
    }
    if !(lora.alpha as f32).is_normal() {
        return Err(Error::input(folder.join(CONFIG).display(), "`lora_alpha` is 0 or out of range", SAVE_AGAIN));
    }
    let model =
        BaseModel { source: config.base_model_name_or_path.unwrap_or_default(), fingerprint: None, layers: None };
    with_companions(Adapter::of_tensors(&model, AdapterKind::Lora, Some(lora), tensors), folder)
}

/// With the chat template and the value heads that may stand beside an adapter in another tool's format.
pub(super) fn with_companions(mut adapter: Adapter, folder: &Path) -> Result<Adapter> {
    let template = folder.join("chat_template.jinja");
    adapter.manifest.chat_template = template.exists().then(|| read_text(&template)).transpose()?;
    adapter.critic = critic_beside(folder)?;
    Ok(adapter)
}

/// The value heads that an export or trlX left beside a LoRA.
fn critic_beside(folder: &Path) -> Result<Option<StoredCritic>> {
    match [critic::SETTINGS, "pytorch_model.bin"].map(|name| Some(folder.join(name)).filter(|path| path.exists())) {
        [Some(settings), _] => StoredCritic::open(CriticSpec::read(&settings)?, folder.join(critic::TENSORS)).map(Some),
        [None, Some(path)] => StoredCritic::take_from(&mut Weights::single(path)?, Decoding::default()),
        [None, None] => Ok(None),
    }
}
