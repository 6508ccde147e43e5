//! NeMo's description of a model. What would make it other than a GPT-2 is refused by name.

use std::fmt::Display;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::Layout;
use crate::util::error::{Error, Result};
use crate::util::files::{list_dir, read_text};

/// How deep references may lead, which also ends those that go round in a circle.
const MOST_REFERENCES: usize = 8;
const RESTORE: &str = "use the YAML file that the model was trained with";

pub struct Yaml {
    /// For messages, in which an unpacked file goes by its archive.
    shown: PathBuf,
    root: Value,
    /// The JSON pointer to the model's keys.
    section: &'static str,
}

pub struct Sizes {
    pub layers: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub positions: usize,
    pub epsilon: f64,
    pub approximates_gelu: bool,
    pub is_tied: bool,
    /// The vocabulary is padded to a multiple of this for each rank, unless it was given a size.
    pub vocabulary_multiple: Option<usize>,
}

impl Yaml {
    pub fn find(layout: &Layout) -> Result<Self> {
        for [folder, shown] in layout.surroundings() {
            let mut names = list_dir(&folder);
            names.retain(|name| name.ends_with(".yaml") || name.ends_with(".yml"));
            if let Some(own) = ["model_config.yaml", "hparams.yaml"].into_iter().find(|own| folder.join(own).exists()) {
                names = vec![own.to_owned()];
            }
            let read = names.iter().filter_map(|name| Self::read(folder.join(name), shown.join(name)).transpose());
            let mut found = read.collect::<Result<Vec<_>>>()?;
            if found.len() > 1 {
                let problem = format!("several YAML files describe a model: {}", names.join(", "));
                return Err(Error::input(shown.display(), problem, "name the right one model_config.yaml"));
            }
            if let Some(yaml) = found.pop() {
                return Ok(yaml);
            }
        }
        let remedy = "copy the YAML file that the model was trained with there, as model_config.yaml";
        Err(Error::input(
            layout.given.display(),
            "there are Megatron shards, but no YAML file with `num_layers`",
            remedy,
        ))
    }

    /// `None` if it describes no model.
    fn read(path: PathBuf, shown: PathBuf) -> Result<Option<Self>> {
        let text = read_text(&path)?;
        if !text.contains("num_layers") {
            return Ok(None);
        }
        let options = serde_saphyr::options! { non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::AsString };
        let root: Value = serde_saphyr::from_str_with_options(&text, options).map_err(|cause| {
            let cause = cause.to_string();
            let cause = cause.lines().next().unwrap_or_default().trim_start_matches("error: ");
            Error::input(shown.display(), format!("it cannot be read as YAML: {cause}"), RESTORE)
        })?;
        let section = ["", "/model", "/cfg"].into_iter().find(|at| root.pointer(&format!("{at}/num_layers")).is_some());
        Ok(section.map(|section| Self { shown, root, section }))
    }

    pub fn fault(&self, key: &str, problem: impl Display, remedy: &str) -> Error {
        Error::input(format!("{}, key `{key}`", self.shown.display()), problem, remedy)
    }

    fn raw(&self, key: &str) -> Option<&Value> {
        self.root.pointer(&format!("{}/{}", self.section, key.replace('.', "/"))).filter(|value| !value.is_null())
    }

    pub fn text(&self, key: &str) -> Option<String> {
        self.raw(key)?.as_str().map(str::to_owned)
    }

    /// `None` if the key is absent or null.
    fn get(&self, key: &str) -> Result<Option<Value>> {
        let Some(value) = self.raw(key) else { return Ok(None) };
        let resolved = self.resolve(value, MOST_REFERENCES);
        let resolved = resolved
            .ok_or_else(|| self.fault(key, format!("{value} cannot be worked out"), "write its value there"))?;
        Ok(Some(resolved).filter(|value| !value.is_null()))
    }

    /// Follows OmegaConf's `${.key}`, `${model.key}` and `${multiply:a, b}`. A number such as `1e-5` may come as text.
    fn resolve(&self, value: &Value, depth: usize) -> Option<Value> {
        let Some(text) = value.as_str().map(str::trim) else { return Some(value.clone()) };
        let Some(inner) = text.strip_prefix("${").and_then(|text| text.strip_suffix('}')) else {
            return Some(text.parse::<f64>().map_or_else(|_| value.clone(), Value::from));
        };
        let depth = depth.checked_sub(1)?;
        if let Some((a, b)) = inner.strip_prefix("multiply:").and_then(|factors| factors.split_once(',')) {
            let [a, b] = [a, b].map(|factor| self.resolve(&factor.into(), depth)?.as_f64());
            return Some((a? * b?).into());
        }
        let own = inner.strip_prefix('.').or(inner.strip_prefix("model."));
        let pointer = own.map_or_else(|| format!("/{inner}"), |key| format!("{}/{key}", self.section));
        self.resolve(self.root.pointer(&pointer.replace('.', "/"))?, depth)
    }

    fn size(&self, key: &str) -> Result<Option<usize>> {
        let is_size = |number: &f64| number.fract() == 0.0 && (1.0..=16e6).contains(number);
        let size = |value: Value| {
            let size = value.as_f64().filter(is_size).map(|number| number as usize);
            size.ok_or_else(|| self.fault(key, format!("{value} is no size"), RESTORE))
        };
        self.get(key)?.map(size).transpose()
    }

    fn flag(&self, key: &str) -> Result<Option<bool>> {
        let flag = |value: Value| value.as_bool().ok_or_else(|| self.fault(key, "it must be true or false", RESTORE));
        self.get(key)?.map(flag).transpose()
    }

    pub fn sizes(&self) -> Result<Sizes> {
        let required = |key| self.size(key)?.ok_or_else(|| self.fault(key, "it is missing", RESTORE));
        let (hidden, heads) = (required("hidden_size")?, required("num_attention_heads")?);
        if !hidden.is_multiple_of(heads) {
            return Err(self.fault("num_attention_heads", "it does not divide `hidden_size`", RESTORE));
        }
        self.refuse_variants(heads, hidden / heads)?;
        let epsilon =
            self.get("layernorm_epsilon")?.map_or(Some(1e-5), |value| value.as_f64().filter(|&value| value > 0.0));
        // The fused kernel is the approximate one.
        let is_fused = self.flag("bias_activation_fusion")?.or(self.flag("bias_gelu_fusion")?).unwrap_or(true);
        let multiple = self.size("make_vocab_size_divisible_by")?.unwrap_or(128);
        Ok(Sizes {
            layers: required("num_layers")?,
            hidden,
            intermediate: self.size("ffn_hidden_size")?.unwrap_or(4 * hidden),
            heads,
            positions: self.size("max_position_embeddings")?.map_or_else(|| required("encoder_seq_length"), Ok)?,
            epsilon: epsilon.ok_or_else(|| self.fault("layernorm_epsilon", "it must be above 0", RESTORE))?,
            approximates_gelu: is_fused || self.flag("openai_gelu")? == Some(true),
            is_tied: self.flag("share_embeddings_and_output_weights")?.unwrap_or(true),
            vocabulary_multiple: self.size("override_vocab_size")?.is_none().then_some(multiple),
        })
    }

    fn refuse_variants(&self, heads: usize, head_width: usize) -> Result<()> {
        for (key, supported) in [
            ("position_embedding_type", json!("learned_absolute")),
            ("normalization", json!("layernorm")),
            ("activation", json!("gelu")),
            ("transformer_block_type", json!("pre_ln")),
            ("attention_type", json!("multihead")),
            ("bias", json!(true)),
            ("normalize_attention_scores", json!(true)),
            ("headscale", json!(false)),
            ("megatron_legacy", json!(false)),
            ("mcore_gpt", json!(false)),
            ("transformer_engine", json!(false)),
            ("virtual_pipeline_model_parallel_size", json!(1)),
            ("num_moe_experts", json!(1)),
            ("num_query_groups", json!(heads)),
            ("kv_channels", json!(head_width)),
        ] {
            let is_same =
                |value: &Value| *value == supported || (value.is_number() && value.as_f64() == supported.as_f64());
            if let Some(value) = self.get(key)?.filter(|value| !is_same(value)) {
                let remedy = format!(
                    "use a model in which it is {supported}; only GPTs of GPT-2's shape are read from Megatron shards"
                );
                return Err(self.fault(key, format!("the variant {value} is not supported"), &remedy));
            }
        }
        Ok(())
    }
}
