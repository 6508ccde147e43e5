//! Which of a block's matrices an adapter changes.

use regex::Regex;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use super::TargetModule;

const GROUPS: &[&str] = &["mlp", "attention", "both", "selected"];

/// A group by its name, or what PEFT takes as `target_modules`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Targets {
    #[default]
    Mlp,
    Attention,
    Both,
    /// The experts that ESFT would train.
    Selected,
    /// Each is the end of a matrix's name, from a dot on.
    #[serde(untagged)]
    Names(Vec<String>),
    /// A regular expression for the whole name.
    #[serde(untagged)]
    Pattern(String),
}

impl Targets {
    pub fn select(&self, sites: impl Iterator<Item = TargetModule>) -> Vec<TargetModule> {
        let pattern = if let Self::Pattern(pattern) = self { whole(pattern).ok() } else { None };
        let is_chosen = |site: &TargetModule| match self {
            Self::Mlp => site.in_mlp(),
            Self::Attention => !site.in_mlp(),
            Self::Both => true,
            Self::Selected => site.in_expert(),
            Self::Names(names) => names.iter().any(|name| site.matches_name(name)),
            Self::Pattern(_) => pattern.as_ref().is_some_and(|pattern| pattern.is_match(&site.name)),
        };
        sites.filter(is_chosen).collect()
    }
}

impl TargetModule {
    pub(crate) fn matches_name(&self, name: &str) -> bool {
        self.name.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    }

    /// Such as `q_proj`. GPT-2 has two `c_proj`.
    pub(crate) fn short_name(&self) -> &str {
        self.name.rsplit('.').next().unwrap_or_default()
    }
}

fn whole(pattern: &str) -> Result<Regex, regex::Error> {
    Regex::new(&format!("^(?:{pattern})$"))
}

impl<'de> Deserialize<'de> for Targets {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "it is neither text nor a list of texts")]
        enum Written {
            One(String),
            Many(Vec<String>),
        }
        let word = match Written::deserialize(deserializer)? {
            // No matrix has the name of a group.
            Written::Many(mut names) if names.len() == 1 && GROUPS.contains(&&names[0][..]) => names.remove(0),
            Written::Many(names) => return Ok(Self::Names(names)),
            Written::One(word) => word,
        };
        match &word[..] {
            "mlp" => Ok(Self::Mlp),
            "attention" => Ok(Self::Attention),
            "selected" => Ok(Self::Selected),
            "both" | "all" | "all-linear" => Ok(Self::Both),
            _ if word.contains(['*', '+', '(', '[', '|', '\\']) => {
                whole(&word).map(|_| Self::Pattern(word)).map_err(|_| Error::custom("it is not a regular expression"))
            }
            _ if word.contains(['_', '.']) => Ok(Self::Names(vec![word])),
            _ => Err(Error::unknown_variant(&word, GROUPS)),
        }
    }
}
