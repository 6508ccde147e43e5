//! PEFT's `adapter_config.json`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::adapter::{Lora, TargetModule};
use crate::checkpoint::ModelSource;
use crate::util::error::{Error, Result};
use crate::util::files::read_json;

/// The name of the config in a LoRA's folder.
pub const CONFIG_FILE: &str = "adapter_config.json";
/// The help for an adapter that is more than a plain LoRA.
pub const MERGE_HELP: &str = "merge it with PEFT's `merge_and_unload`, and give the result as the model";
/// The help for a damaged folder.
pub const SAVE_AGAIN_HELP: &str = "save the adapter again with PEFT's `save_pretrained`";

/// The keys that are read, and those that decide nothing once the factors are trained. Any other key, such as
/// `use_dora`, makes an adapter more than a plain product of two factors, unless its value is empty or off.
const SUPPORTED_KEYS: &[&str] = &[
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

/// The values of `init_lora_weights` that leave the base model's weights alone. After any other, such as `pissa`, the
/// factors fit only the changed weights.
const SUPPORTED_INITS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

/// The keys of PEFT's `LoraConfig` that decide what a trained LoRA computes.
#[derive(Deserialize)]
pub struct PeftConfig {
    pub r: usize,
    pub lora_alpha: f64,
    pub base_model_name_or_path: Option<String>,
    /// Whether the scaling is `alpha / √rank` rather than `alpha / rank`.
    use_rslora: Option<bool>,
    /// For regular expressions on the names of modules, an alpha of their own.
    alpha_pattern: Option<Map<String, Value>>,
    /// The file that it was read from, for messages.
    #[serde(skip)]
    pub path: PathBuf,
}

impl PeftConfig {
    /// Reads the config at `path`. It is an error if the adapter is anything but a plain LoRA.
    pub fn read(path: &Path) -> Result<Self> {
        let json: Value = read_json(path, SAVE_AGAIN_HELP)?;
        if let Some(key) = first_unsupported_key(&json) {
            let problem = format!("{} is not supported; Temper reads plain LoRAs", json[key]);
            return Err(Error::input(format!("{}, key `{key}`", path.display()), problem, MERGE_HELP));
        }
        let config = Self::deserialize(&json).map_err(|error| Error::input(path.display(), error, SAVE_AGAIN_HELP))?;
        Ok(Self { path: path.to_owned(), ..config })
    }

    /// Returns the factor on the product `B A` of a `module` whose factors have this `rank`.
    pub fn scaling(&self, module: &str, rank: usize) -> Result<f64> {
        let divisor = if self.use_rslora == Some(true) { (rank as f64).sqrt() } else { rank as f64 };
        Ok(self.alpha(module)? / divisor)
    }

    /// Returns the alpha of `module`. As in PEFT, the first pattern that matches the end of its name gives it.
    fn alpha(&self, module: &str) -> Result<f64> {
        let Some(patterns) = &self.alpha_pattern else { return Ok(self.lora_alpha) };
        let refuse =
            |problem| Error::input(format!("{}, key `alpha_pattern`", self.path.display()), problem, MERGE_HELP);
        for (pattern, alpha) in patterns {
            let is_match = Regex::new(&format!(r"^(.*\.)?({pattern})$"))
                .and_then(|regex| regex.is_match(module))
                .map_err(|error| refuse(format!("the pattern {pattern:?} cannot be read: {error}")))?;
            if is_match {
                return alpha.as_f64().ok_or_else(|| refuse(format!("the alpha of {pattern:?} is not a number")));
            }
        }
        Ok(self.lora_alpha)
    }
}

/// Returns the first key whose value makes the adapter more than a plain LoRA.
fn first_unsupported_key(config: &Value) -> Option<&str> {
    if config["peft_type"] != "LORA" {
        return Some("peft_type");
    }
    if !is_off(&config["bias"]) && config["bias"] != "none" {
        return Some("bias");
    }
    if let Some(init) = config["init_lora_weights"].as_str()
        && !SUPPORTED_INITS.contains(&init.to_lowercase().as_str())
    {
        return Some("init_lora_weights");
    }
    let mut keys = config.as_object()?.keys().map(String::as_str);
    keys.find(|&key| !SUPPORTED_KEYS.contains(&key) && !is_off(&config[key]))
}

fn is_off(value: &Value) -> bool {
    [json!(null), json!(false), json!([]), json!({})].contains(value)
}

/// Returns the config of a LoRA on the `adapted` ones of a model's `all_modules`.
///
/// `fan_in_fan_out` says that the checkpoint holds the matrices as `[in_features, out_features]`, as GPT-2's does.
pub fn export_config(
    model: &ModelSource,
    lora: Lora,
    adapted: &[TargetModule],
    all_modules: &[TargetModule],
    fan_in_fan_out: bool,
) -> Value {
    // Short names such as `q_proj` will do, unless they would also match a module that is not adapted.
    let mut target_modules: BTreeSet<&str> = adapted.iter().map(TargetModule::short_name).collect();
    let num_matched = all_modules.iter().filter(|module| target_modules.contains(module.short_name())).count();
    if num_matched != adapted.len() {
        target_modules = adapted.iter().map(|module| module.name.as_str()).collect();
    }
    json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.name_without_revision(),
        "revision": model.revision(),
        "r": lora.rank,
        "lora_alpha": if lora.alpha.fract() == 0.0 { json!(lora.alpha as i64) } else { json!(lora.alpha) },
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": fan_in_fan_out,
        "target_modules": target_modules,
        "inference_mode": true,
    })
}
