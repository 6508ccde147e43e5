//! Routes each input to the adapter that should answer it, or to the base model.
//!
//! This is the first of dispatch's two passes. It is a constrained choice among the adapters' names, which sees the
//! bare input and nothing of the prompt of the second pass. Messages to users call these adapters "experts".

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::prompting::check_prompt_length;
use crate::adapter::{Adapter, CLASSIFIER, PromptFormat};
use crate::backend::TransformerOps;
use crate::config::{RUN_CONFIG, RUN_SUMMARY};
use crate::generate::{ChoiceTrie, DecodeConfig, Request, generate};
use crate::pretrained::Pretrained;
use crate::util::error::{Error, Result};
use crate::util::files::read_json;
use crate::util::monitor::Monitor;
use crate::util::random::stream;

/// The label that leaves an input to the base model.
pub const OTHER: &str = "other";
/// How much of an input the router reads. Its start is enough to tell its kind.
const ROUTING_PREFIX_CHARS: usize = 500;

const TRAIN_CLASSIFIER_HELP: &str =
    "train one with `temper classifier`; `--dispatch prompt` asks the base model, which must be large to do well";
const RESUME_CLASSIFIER_HELP: &str = "go on with `temper classifier --resume`";
/// What an error names as its location when the routing prompt cannot be encoded.
const PROMPT_LOCATION: &str = "the experts' names and descriptions";

/// Which model chooses the adapter for an input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum DispatchMode {
    /// The base model chooses, from the adapters' descriptions.
    Prompt,
    /// An adapter that was trained as a classifier chooses.
    Classifier,
}

/// An adapter that inputs can be routed to.
pub struct RouteTarget {
    /// The label that stands for the adapter, which is usually the name of its folder.
    pub name: String,
    pub folder: PathBuf,
    pub adapter: Adapter,
}

/// Several adapters, and the means to choose among them.
pub struct AdapterRouter {
    pub targets: Vec<RouteTarget>,
    mode: DispatchMode,
    /// What chooses, or why nothing can. The error waits until an input is routed, since adapters can also be asked
    /// for by name.
    chooser: Result<Chooser>,
}

enum Chooser {
    BaseModel,
    Classifier(Box<Adapter>),
}

/// The inputs that go to one adapter, or to the base model.
pub struct RoutedInputs<'a> {
    pub name: &'a str,
    /// The adapter, or `None` for the base model.
    pub adapter: Option<&'a Adapter>,
    /// The positions of the inputs among all that were routed.
    pub indices: Vec<usize>,
}

/// The prompt and the decoding settings with which a model greedily chooses an adapter's name.
pub struct RoutingPrompt {
    format: PromptFormat,
    pub decode_config: Arc<DecodeConfig>,
    /// The number of tokens in the longest name.
    pub max_new_tokens: usize,
}

impl RoutingPrompt {
    /// Returns the tokens of the prompt that asks where `input` should go.
    pub fn encode<B: TransformerOps>(&self, model: &Pretrained<B>, input: &str) -> Result<Vec<u32>> {
        let conversation = self.format.conversation(routing_prefix(input));
        let prompt = model.tokenizer.encode_chat(&conversation, self.format.effective_prefill(), &PROMPT_LOCATION)?;
        let context_length = model.decoder.config.max_position_embeddings;
        check_prompt_length(
            &prompt,
            self.max_new_tokens,
            context_length,
            &PROMPT_LOCATION,
            "shorten the descriptions",
        )?;
        Ok(prompt)
    }
}

/// Returns the part of `input` that the router reads.
pub fn routing_prefix(input: &str) -> &str {
    match input.char_indices().nth(ROUTING_PREFIX_CHARS) {
        Some((end, _)) => &input[..end],
        None => input,
    }
}

impl AdapterRouter {
    /// Loads every adapter in `folder`. The folder's classifier chooses among them, unless `mode` says otherwise.
    pub fn load(folder: &Path, mode: DispatchMode, monitor: &dyn Monitor) -> Result<Self> {
        let mut targets = Vec::new();
        for folder in Adapter::list(folder, monitor)? {
            let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
            targets.push(RouteTarget { name, adapter: Adapter::load(&folder)?, folder });
        }
        let mut router = Self { targets, mode, chooser: Ok(Chooser::BaseModel) };
        router.check_targets()?;
        if mode == DispatchMode::Classifier {
            let classifier = load_classifier(folder, &router.prompt_format().labels);
            router.chooser = classifier.map(|classifier| Chooser::Classifier(Box::new(classifier)));
        }
        Ok(router)
    }

    /// Makes a router of adapters that share no folder, and so have no classifier.
    pub fn from_targets(targets: Vec<RouteTarget>, mode: DispatchMode) -> Self {
        let chooser = if mode == DispatchMode::Prompt {
            Ok(Chooser::BaseModel)
        } else {
            let help = format!("put the runs in one folder, give that as --experts, and {TRAIN_CLASSIFIER_HELP}");
            Err(Error::input("--adapter", "there is no classifier to pick among these", help))
        };
        Self { targets, mode, chooser }
    }

    /// Returns the classifier, if one chooses among the adapters.
    pub fn classifier(&self) -> Option<&Adapter> {
        match &self.chooser {
            Ok(Chooser::Classifier(classifier)) => Some(classifier),
            _ => None,
        }
    }

    /// Returns every adapter that the router holds: its targets, and then any classifier.
    pub fn adapters(&self) -> Vec<&Adapter> {
        self.targets.iter().map(|target| &target.adapter).chain(self.classifier()).collect()
    }

    /// Returns an error if nothing can choose among the adapters.
    pub fn check_can_route(&self) -> Result<()> {
        match &self.chooser {
            Ok(_) => Ok(()),
            Err(error) => Err(error.clone()),
        }
    }

    /// Returns an error if an adapter has the name that stands for the base model, or lacks a description that is needed.
    pub fn check_targets(&self) -> Result<()> {
        for target in &self.targets {
            if target.name.eq_ignore_ascii_case(OTHER) {
                let location = target.folder.display();
                return Err(Error::input(location, "this name stands for the base model", "rename the folder"));
            }
            // A classifier learns from rows what each adapter is for.
            if self.mode == DispatchMode::Prompt && target.description().is_none() {
                let help = "set `description` in this file to a line about the requests that it is for, as `adapter.description` does when training, or dispatch by a classifier";
                return Err(target.adapter.error("the expert has no description", help));
            }
        }
        Ok(())
    }

    /// Returns the format of the routing prompt. Its labels are the adapters' names, and then [`OTHER`].
    pub fn prompt_format(&self) -> PromptFormat {
        let line = |target: &RouteTarget| match target.description() {
            Some(description) => format!("{}: {description}\n", target.name),
            None => format!("{}\n", target.name),
        };
        let descriptions: String = self.targets.iter().map(line).collect();
        PromptFormat {
            system: Some(format!(
                "Do not answer the request. Only name its kind, which is one of these.\n{descriptions}{OTHER}: anything else"
            )),
            prompt: Some(format!("Request: {}", PromptFormat::INPUT_PLACEHOLDER)),
            prefill: "Kind:".into(),
            labels: self.targets.iter().map(|target| target.name.clone()).chain([OTHER.into()]).collect(),
            ..PromptFormat::default()
        }
    }

    /// Returns the routing prompt for `model`. A classifier is prompted as it was trained.
    pub fn routing_prompt<B: TransformerOps>(&self, model: &Pretrained<B>) -> Result<RoutingPrompt> {
        for target in &self.targets {
            target.adapter.check_base_model(&model.identity)?;
        }
        self.check_can_route()?;
        let format = match self.classifier() {
            Some(classifier) => classifier.manifest.prompt_format.clone(),
            None => self.prompt_format(),
        };
        let choices = format.chat_choices(&model.tokenizer, &model.decoder.config.eos_token_ids, PROMPT_LOCATION)?;
        Ok(RoutingPrompt {
            format,
            max_new_tokens: choices.as_ref().map_or(1, ChoiceTrie::max_reply_len),
            decode_config: Arc::new(DecodeConfig { choices, ..DecodeConfig::default() }),
        })
    }

    /// Chooses an adapter for each input, and returns the inputs grouped by that choice. No group is empty.
    pub fn route<B: TransformerOps>(
        &self,
        model: &Pretrained<B>,
        inputs: &[&str],
        monitor: &dyn Monitor,
    ) -> Result<Vec<RoutedInputs<'_>>> {
        let routing = self.routing_prompt(model)?;
        let prompts = inputs.iter().map(|input| routing.encode(model, input)).collect::<Result<Vec<_>>>()?;
        let requests: Vec<Request> = prompts
            .iter()
            .map(|prompt| Request {
                prompt,
                max_new_tokens: routing.max_new_tokens,
                rng: stream(0, "dispatch", &[]),
                adapter_id: 0,
            })
            .collect();
        let adapters = model.activate(self.classifier(), monitor)?;
        let replies =
            generate(&model.decoder, &model.tokenizer, &adapters, &routing.decode_config, &requests, monitor)?;

        let routed_to = |name: &str| (0..replies.len()).filter(|&index| replies[index].text == name).collect();
        let mut groups = Vec::new();
        for RouteTarget { name, adapter, .. } in &self.targets {
            groups.push(RoutedInputs { name, adapter: Some(adapter), indices: routed_to(name) });
        }
        groups.push(RoutedInputs { name: OTHER, adapter: None, indices: routed_to(OTHER) });
        groups.retain(|group| !group.indices.is_empty());
        Ok(groups)
    }
}

impl RouteTarget {
    /// Returns the line that says what requests the adapter is for, if it has one.
    fn description(&self) -> Option<&str> {
        Some(self.adapter.manifest.description.as_deref()?.trim()).filter(|description| !description.is_empty())
    }
}

/// Loads the classifier in `folder`, if it chooses among exactly these `labels` and is not worse than chance.
fn load_classifier(folder: &Path, labels: &[String]) -> Result<Adapter> {
    let path = folder.join(CLASSIFIER);
    if !path.exists() {
        return Err(Error::input(folder.display(), "it has no classifier", TRAIN_CLASSIFIER_HELP));
    }
    let classifier = Adapter::load(&path)?;
    let trained_labels = &classifier.manifest.prompt_format.labels;
    if trained_labels != labels {
        let problem =
            format!("it picks among {}, but the choices are now {}", trained_labels.join(", "), labels.join(", "));
        return Err(Error::input(path.display(), problem, "train it again with `temper classifier`"));
    }
    // An adapter that was copied out of its run folder has no recorded accuracy to check.
    if path.join(RUN_CONFIG).exists() {
        check_classifier_accuracy(&path, labels.len())?;
    }
    Ok(classifier)
}

/// Refuses a classifier's run that is unfinished, or whose accuracy is more than two standard errors below chance.
fn check_classifier_accuracy(run_dir: &Path, num_labels: usize) -> Result<()> {
    let summary_path = run_dir.join(RUN_SUMMARY);
    if !summary_path.exists() {
        return Err(Error::input(run_dir.display(), "its training has not finished", RESUME_CLASSIFIER_HELP));
    }
    let summary: Value = read_json(&summary_path, RESUME_CLASSIFIER_HELP)?;
    let accuracy = summary["tuned"]["score"].as_f64().unwrap_or_default();
    let num_rows = summary["tuned"]["n"].as_f64().unwrap_or_default();
    let chance = 1.0 / num_labels as f64;
    let standard_error = (chance * (1.0 - chance) / num_rows).sqrt();
    if accuracy < chance - 2.0 * standard_error {
        let problem = format!("its accuracy of {accuracy:.3} among {num_labels} choices is worse than chance");
        let help = format!("{RESUME_CLASSIFIER_HELP} and a higher `--set train.steps=N`");
        return Err(Error::input(run_dir.display(), problem, help));
    }
    Ok(())
}
