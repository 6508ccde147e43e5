//! The first of dispatch's two passes: which expert, if any, should answer an input.
//!
//! It is a `choice` among the experts' names. It sees the bare input, and nothing of the prompt of the second pass.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::check_length;
use crate::adapter::{Adapter, CLASSIFIER, Usage};
use crate::backend::Kernels;
use crate::config::{RUN_CONFIG, RUN_SUMMARY};
use crate::error::{Error, Result};
use crate::files::read_json;
use crate::generate::{Choices, Request, Rules, generate};
use crate::monitor::Monitor;
use crate::pretrained::Pretrained;
use crate::random::stream;

/// The choice that leaves an input to the base model.
pub const OTHER: &str = "other";
/// The start of an input tells its kind.
const SEEN_CHARACTERS: usize = 500;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dispatch {
    /// The base model reads the experts' descriptions.
    Prompt,
    /// An expert that was trained for it does.
    Classifier,
}

pub struct Expert {
    /// That of its folder.
    pub name: String,
    pub folder: PathBuf,
    pub adapter: Adapter,
}

pub struct Experts {
    pub all: Vec<Expert>,
    /// What picks among them, or why nothing may.
    picker: Result<Picker>,
}

enum Picker {
    Prompt,
    Classifier(Box<Adapter>),
}

/// The inputs that go to one expert, or to the base model.
pub struct Group<'a> {
    pub name: &'a str,
    pub adapter: Option<&'a Adapter>,
    pub indices: Vec<usize>,
}

const TRAIN: &str =
    "train one with `temper classifier`; `--dispatch prompt` asks the base model, which must be large to do well";
const PLACE: &str = "the experts' names and descriptions";

/// A greedy choice of an expert's name.
pub struct Question {
    usage: Usage,
    pub rules: Arc<Rules>,
    /// The tokens of the longest name.
    pub room: usize,
}

impl Question {
    pub fn prompt<B: Kernels>(&self, model: &Pretrained<B>, input: &str) -> Result<Vec<u32>> {
        let prompt =
            model.tokenizer.encode_chat(&self.usage.conversation(opening(input)), self.usage.reply_start(), &PLACE)?;
        check_length(&prompt, self.room, model.decoder.architecture.context, &PLACE, "shorten the descriptions")
            .map(|()| prompt)
    }
}

pub fn opening(input: &str) -> &str {
    input.char_indices().nth(SEEN_CHARACTERS).map_or(input, |(end, _)| &input[..end])
}

impl Experts {
    /// A folder of experts. Unless told otherwise, its classifier picks among them.
    pub fn load(folder: &Path, dispatch: Option<Dispatch>, monitor: &dyn Monitor) -> Result<Self> {
        let experts = Adapter::list(folder, monitor)?.into_iter().map(|folder| {
            let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
            Ok(Expert { name, adapter: Adapter::load(&folder)?, folder })
        });
        let mut experts = Self { all: experts.collect::<Result<_>>()?, picker: Ok(Picker::Prompt) };
        experts.check()?;
        if dispatch != Some(Dispatch::Prompt) {
            experts.picker = experts.read_classifier(folder).map(|classifier| Picker::Classifier(classifier.into()));
        }
        Ok(experts)
    }

    /// Experts that share no folder, and so have no classifier.
    pub fn listed(all: Vec<Expert>, dispatch: Option<Dispatch>) -> Self {
        let remedy = format!("put the runs in one folder, give that as --experts, and {TRAIN}");
        let picker = match dispatch {
            Some(Dispatch::Prompt) => Ok(Picker::Prompt),
            _ => Err(Error::input("--adapter", "there is no classifier to pick among these", remedy)),
        };
        Self { all, picker }
    }

    /// The folder's classifier, if it is for these experts and its run did not find it worse than chance.
    fn read_classifier(&self, folder: &Path) -> Result<Adapter> {
        let path = folder.join(CLASSIFIER);
        if !path.exists() {
            return Err(Error::input(folder.display(), "it has no classifier", TRAIN));
        }
        let (classifier, names) = (Adapter::load(&path)?, self.usage().labels);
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
    pub fn check_picker(&self) -> Result<()> {
        self.picker.as_ref().map(drop).map_err(Error::clone)
    }

    /// Refuses experts that cannot be told apart.
    pub fn check(&self) -> Result<()> {
        for Expert { name, folder, adapter } in &self.all {
            if name.eq_ignore_ascii_case(OTHER) {
                return Err(Error::input(folder.display(), "this name stands for the base model", "rename the folder"));
            }
            if adapter.manifest.description.as_deref().is_none_or(|description| description.trim().is_empty()) {
                let remedy = "set `description` in this file to a line about the requests that it is for; `adapter.description` does so when training";
                return Err(adapter.fault("the expert has no description", remedy));
            }
        }
        Ok(())
    }

    /// The first pass, as this model is asked.
    pub fn question<B: Kernels>(&self, model: &Pretrained<B>) -> Result<Question> {
        self.all.iter().try_for_each(|expert| expert.adapter.check_model(&model.identity))?;
        self.check_picker()?;
        let usage = self.classifier().map_or_else(|| self.usage(), |classifier| classifier.manifest.usage.clone());
        let choices = usage.choices(false, &model.tokenizer, &model.decoder.architecture.end_tokens, PLACE)?;
        Ok(Question {
            usage,
            room: choices.as_ref().map_or(1, Choices::longest),
            rules: Arc::new(Rules { choices, ..Rules::default() }),
        })
    }

    pub fn adapters(&self) -> Vec<&Adapter> {
        self.all.iter().map(|expert| &expert.adapter).chain(self.classifier()).collect()
    }

    /// The question of the first pass. Its labels are the experts' names, and then [`OTHER`].
    pub fn usage(&self) -> Usage {
        let line = |Expert { name, adapter, .. }: &Expert| {
            format!("{name}: {}\n", adapter.manifest.description.as_deref().unwrap_or_default().trim())
        };
        let kinds: String = self.all.iter().map(line).collect();
        Usage {
            system: Some(format!(
                "Do not answer the request. Only name its kind, which is one of these.\n{kinds}{OTHER}: anything else"
            )),
            prompt: Some(format!("Request: {}", Usage::INPUT)),
            prefill: "Kind:".into(),
            labels: self.all.iter().map(|expert| expert.name.clone()).chain([OTHER.into()]).collect(),
            ..Usage::default()
        }
    }

    /// Sorts `inputs` into groups, none of them empty.
    pub fn sort<B: Kernels>(
        &self,
        model: &Pretrained<B>,
        inputs: &[&str],
        monitor: &dyn Monitor,
    ) -> Result<Vec<Group<'_>>> {
        let (question, Pretrained { decoder, tokenizer, .. }) = (self.question(model)?, model);
        let prompts = inputs.iter().map(|input| question.prompt(model, input)).collect::<Result<Vec<_>>>()?;
        let requests = prompts.iter().map(|prompt| Request {
            prompt,
            max_new_tokens: question.room,
            stream: stream(0, "dispatch", &[]),
            member: 0,
        });
        let overlay = model.overlay(self.classifier(), monitor)?;
        let replies = generate(decoder, tokenizer, &overlay, &question.rules, &Vec::from_iter(requests), monitor)?;

        let takers = self.all.iter().map(|expert| (&expert.name[..], Some(&expert.adapter))).chain([(OTHER, None)]);
        let chosen = |name: &str| (0..replies.len()).filter(|&index| replies[index].text == name).collect();
        let groups = takers.map(|(name, adapter)| Group { name, adapter, indices: chosen(name) });
        Ok(groups.filter(|group| !group.indices.is_empty()).collect())
    }
}
