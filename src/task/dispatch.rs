//! The first of dispatch's two passes: which expert, if any, should answer an input.
//!
//! It is a `choice` among the experts' names. It sees the bare input, and nothing of the prompt of the second pass.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::check_prompt_length;
use crate::adapter::{Adapter, CLASSIFIER, PromptFormat};
use crate::backend::TransformerOps;
use crate::config::{RUN_CONFIG, RUN_SUMMARY};
use crate::generate::{ChoiceTrie, DecodeConfig, Request, generate};
use crate::pretrained::Pretrained;
use crate::util::error::{Error, Result};
use crate::util::files::read_json;
use crate::util::monitor::Monitor;
use crate::util::random::stream;

/// The choice that leaves an input to the base model.
pub const OTHER: &str = "other";
/// The start of an input tells its kind.
const SEEN_CHARACTERS: usize = 500;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DispatchMode {
    /// The base model reads the experts' descriptions.
    Prompt,
    /// An expert that was trained for it does.
    Classifier,
}

pub struct RouteTarget {
    /// That of its folder.
    pub name: String,
    pub folder: PathBuf,
    pub adapter: Adapter,
}

pub struct AdapterRouter {
    pub targets: Vec<RouteTarget>,
    /// What picks among them, or why nothing may.
    picker: Result<Picker>,
}

enum Picker {
    Prompt,
    Classifier(Box<Adapter>),
}

/// The inputs that go to one expert, or to the base model.
pub struct RoutedInputs<'a> {
    pub name: &'a str,
    pub adapter: Option<&'a Adapter>,
    pub indices: Vec<usize>,
}

const TRAIN: &str =
    "train one with `temper classifier`; `--dispatch prompt` asks the base model, which must be large to do well";
const PLACE: &str = "the experts' names and descriptions";

/// A greedy choice of an expert's name.
pub struct RoutingPrompt {
    usage: PromptFormat,
    pub decode_config: Arc<DecodeConfig>,
    /// The tokens of the longest name.
    pub max_new_tokens: usize,
}

impl RoutingPrompt {
    pub fn encode<B: TransformerOps>(&self, model: &Pretrained<B>, input: &str) -> Result<Vec<u32>> {
        let prompt = model.tokenizer.encode_chat(
            &self.usage.conversation(routing_prefix(input)),
            self.usage.effective_prefill(),
            &PLACE,
        )?;
        check_prompt_length(
            &prompt,
            self.max_new_tokens,
            model.decoder.config.max_position_embeddings,
            &PLACE,
            "shorten the descriptions",
        )
        .map(|()| prompt)
    }
}

pub fn routing_prefix(input: &str) -> &str {
    input.char_indices().nth(SEEN_CHARACTERS).map_or(input, |(end, _)| &input[..end])
}

impl AdapterRouter {
    /// A folder of experts. Unless told otherwise, its classifier picks among them.
    pub fn load(folder: &Path, dispatch: Option<DispatchMode>, monitor: &dyn Monitor) -> Result<Self> {
        let experts = Adapter::list(folder, monitor)?.into_iter().map(|folder| {
            let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
            Ok(RouteTarget { name, adapter: Adapter::load(&folder)?, folder })
        });
        let mut experts = Self { targets: experts.collect::<Result<_>>()?, picker: Ok(Picker::Prompt) };
        experts.check_targets()?;
        if dispatch != Some(DispatchMode::Prompt) {
            experts.picker = experts.read_classifier(folder).map(|classifier| Picker::Classifier(classifier.into()));
        }
        Ok(experts)
    }

    /// Experts that share no folder, and so have no classifier.
    pub fn from_targets(all: Vec<RouteTarget>, dispatch: Option<DispatchMode>) -> Self {
        let remedy = format!("put the runs in one folder, give that as --experts, and {TRAIN}");
        let picker = match dispatch {
            Some(DispatchMode::Prompt) => Ok(Picker::Prompt),
            _ => Err(Error::input("--adapter", "there is no classifier to pick among these", remedy)),
        };
        Self { targets: all, picker }
    }

    /// The folder's classifier, if it is for these experts and its run did not find it worse than chance.
    fn read_classifier(&self, folder: &Path) -> Result<Adapter> {
        let path = folder.join(CLASSIFIER);
        if !path.exists() {
            return Err(Error::input(folder.display(), "it has no classifier", TRAIN));
        }
        let (classifier, names) = (Adapter::load(&path)?, self.prompt_format().labels);
        let known = &classifier.manifest.usage.labels;
        if *known != names {
            let problem = format!("it picks among {}, but the choices are now {}", known.join(", "), names.join(", "));
            return Err(Error::input(path.display(), problem, format!("remove it and {TRAIN}")));
        }
        // An adapter that was copied out of its run has no figures to go by.
        if !path.join(RUN_CONFIG).exists() {
            return Ok(classifier);
        }
        const RESUME: &str = "go on with `temper classifier --resume`";
        let summary = path.join(RUN_SUMMARY);
        if !summary.exists() {
            return Err(Error::input(path.display(), "its training has not finished", RESUME));
        }
        let tuned = &read_json::<Value>(&summary, RESUME)?["tuned"];
        let [accuracy, rows] = ["score", "n"].map(|key| tuned[key].as_f64().unwrap_or_default());
        let chance = 1.0 / names.len() as f64;
        let standard_error = (chance * (1.0 - chance) / rows).sqrt();
        if accuracy < chance - 2.0 * standard_error {
            let problem = format!("its accuracy of {accuracy:.3} among {} choices is worse than chance", names.len());
            return Err(Error::input(path.display(), problem, format!("{RESUME} and a higher `--set train.steps=N`")));
        }
        Ok(classifier)
    }

    pub fn classifier(&self) -> Option<&Adapter> {
        match &self.picker {
            Ok(Picker::Classifier(classifier)) => Some(classifier),
            _ => None,
        }
    }

    /// Refuses experts among which nothing may pick.
    pub fn check_can_route(&self) -> Result<()> {
        self.picker.as_ref().map(drop).map_err(Error::clone)
    }

    /// Refuses experts that cannot be told apart.
    pub fn check_targets(&self) -> Result<()> {
        for RouteTarget { name, folder, adapter } in &self.targets {
            if name.eq_ignore_ascii_case(OTHER) {
                return Err(Error::input(folder.display(), "this name stands for the base model", "rename the folder"));
            }
            if adapter.manifest.description.as_deref().is_none_or(|description| description.trim().is_empty()) {
                let remedy = "set `description` in this file to a line about the requests that it is for; `adapter.description` does so when training";
                return Err(adapter.error("the expert has no description", remedy));
            }
        }
        Ok(())
    }

    /// The first pass, as this model is asked.
    pub fn routing_prompt<B: TransformerOps>(&self, model: &Pretrained<B>) -> Result<RoutingPrompt> {
        self.targets.iter().try_for_each(|expert| expert.adapter.check_base_model(&model.identity))?;
        self.check_can_route()?;
        let usage =
            self.classifier().map_or_else(|| self.prompt_format(), |classifier| classifier.manifest.usage.clone());
        let choices = usage.choices(false, &model.tokenizer, &model.decoder.config.eos_token_ids, PLACE)?;
        Ok(RoutingPrompt {
            usage,
            max_new_tokens: choices.as_ref().map_or(1, ChoiceTrie::max_reply_len),
            decode_config: Arc::new(DecodeConfig { choices, ..DecodeConfig::default() }),
        })
    }

    pub fn adapters(&self) -> Vec<&Adapter> {
        self.targets.iter().map(|expert| &expert.adapter).chain(self.classifier()).collect()
    }

    /// The question of the first pass. Its labels are the experts' names, and then [`OTHER`].
    pub fn prompt_format(&self) -> PromptFormat {
        let line = |RouteTarget { name, adapter, .. }: &RouteTarget| {
            format!("{name}: {}\n", adapter.manifest.description.as_deref().unwrap_or_default().trim())
        };
        let kinds: String = self.targets.iter().map(line).collect();
        PromptFormat {
            system: Some(format!(
                "Do not answer the request. Only name its kind, which is one of these.\n{kinds}{OTHER}: anything else"
            )),
            prompt: Some(format!("Request: {}", PromptFormat::INPUT_PLACEHOLDER)),
            prefill: "Kind:".into(),
            labels: self.targets.iter().map(|expert| expert.name.clone()).chain([OTHER.into()]).collect(),
            ..PromptFormat::default()
        }
    }

    /// Sorts `inputs` into groups, none of them empty.
    pub fn route<B: TransformerOps>(
        &self,
        model: &Pretrained<B>,
        inputs: &[&str],
        monitor: &dyn Monitor,
    ) -> Result<Vec<RoutedInputs<'_>>> {
        let (question, Pretrained { decoder, tokenizer, .. }) = (self.routing_prompt(model)?, model);
        let prompts = inputs.iter().map(|input| question.encode(model, input)).collect::<Result<Vec<_>>>()?;
        let requests = prompts.iter().map(|prompt| Request {
            prompt,
            max_new_tokens: question.max_new_tokens,
            rng: stream(0, "dispatch", &[]),
            adapter_id: 0,
        });
        let overlay = model.activate(self.classifier(), monitor)?;
        let replies =
            generate(decoder, tokenizer, &overlay, &question.decode_config, &Vec::from_iter(requests), monitor)?;

        let takers = self.targets.iter().map(|expert| (&expert.name[..], Some(&expert.adapter))).chain([(OTHER, None)]);
        let chosen = |name: &str| (0..replies.len()).filter(|&index| replies[index].text == name).collect();
        let groups = takers.map(|(name, adapter)| RoutedInputs { name, adapter, indices: chosen(name) });
        Ok(groups.filter(|group| !group.indices.is_empty()).collect())
    }
}
