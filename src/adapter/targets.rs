//! `adapter.targets`: which matrices of a layer an adapter changes, like PEFT's `target_modules`.

use regex::Regex;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use super::TargetModule;

const GROUP_NAMES: &[&str] = &["mlp", "attention", "both", "selected"];

/// A named group of matrices, or anything that PEFT takes as `target_modules`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Targets {
    /// Every matrix of the MLPs, with the routers and experts of a mixture-of-experts layer.
    #[default]
    Mlp,
    /// Every matrix of the attention.
    Attention,
    /// Every matrix of the layers, which PEFT calls `all-linear`.
    Both,
    /// The matrices of the experts that ESFT would train.
    Selected,
    /// The matrices whose names end in one of these, such as `q_proj` or `mlp.c_proj`.
    #[serde(untagged)]
    Names(Vec<String>),
    /// The matrices whose whole names match this regular expression.
    #[serde(untagged)]
    Pattern(String),
}

impl Targets {
    /// Returns the `modules` that are targeted. For [`Self::Selected`] these are all experts, which the caller narrows.
    pub fn select(&self, modules: impl Iterator<Item = TargetModule>) -> Vec<TargetModule> {
        match self {
            Self::Mlp => modules.filter(TargetModule::in_mlp).collect(),
            Self::Attention => modules.filter(|module| !module.in_mlp()).collect(),
            Self::Both => modules.collect(),
            Self::Selected => modules.filter(TargetModule::in_expert).collect(),
            Self::Names(names) => modules.filter(|module| names.iter().any(|name| module.matches_name(name))).collect(),
            Self::Pattern(pattern) => {
                let Ok(regex) = full_match_regex(pattern) else { return Vec::new() };
                modules.filter(|module| regex.is_match(&module.name)).collect()
            }
        }
    }
}

impl TargetModule {
    /// Returns whether `name` is the module's whole name, or its end from a dot on.
    pub(crate) fn matches_name(&self, name: &str) -> bool {
        self.name.strip_suffix(name).is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'))
    }

    /// Returns the last part of the name, such as `q_proj`. It need not be unique in a layer: GPT-2 has two `c_proj`.
    pub(crate) fn short_name(&self) -> &str {
        self.name.rsplit('.').next().unwrap_or_default()
    }
}

/// Compiles `pattern` so that it matches only a whole text, as Python's `re.fullmatch` does.
fn full_match_regex(pattern: &str) -> Result<Regex, regex::Error> {
    Regex::new(&format!("^(?:{pattern})$"))
}

impl<'de> Deserialize<'de> for Targets {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "it is neither text nor a list of texts")]
        enum TextOrList {
            Text(String),
            List(Vec<String>),
        }

        let text = match TextOrList::deserialize(deserializer)? {
            TextOrList::Text(text) => text,
            TextOrList::List(names) => match names.as_slice() {
                // No matrix has the name of a group, so `["mlp"]` means `"mlp"`.
                [name] if GROUP_NAMES.contains(&name.as_str()) => name.clone(),
                _ => return Ok(Self::Names(names)),
            },
        };
        match text.as_str() {
            "mlp" => Ok(Self::Mlp),
            "attention" => Ok(Self::Attention),
            "selected" => Ok(Self::Selected),
            "both" | "all" | "all-linear" => Ok(Self::Both),
            _ if text.contains(['*', '+', '(', '[', '|', '\\']) => match full_match_regex(&text) {
                Ok(_) => Ok(Self::Pattern(text)),
                Err(_) => Err(Error::custom("it is not a regular expression")),
            },
            _ if text.contains(['_', '.']) => Ok(Self::Names(vec![text])),
            // A plain word is more likely a misspelt group than the name of a matrix.
            _ => Err(Error::unknown_variant(&text, GROUP_NAMES)),
        }
    }
}
