//! The first of dispatch's two passes: which expert, if any, should answer an input.
//!
//! It is a `choice` among the experts' names. It sees the bare input, and nothing of the prompt of the second pass.

use std::path::{Path, PathBuf};

use super::check_length;
use crate::adapter::{Adapter, CLASSIFIER, Usage};
use crate::backend::Kernels;
use crate::error::{Error, Result};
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
    classifier: Option<Adapter>,
}

/// The inputs that go to one expert, or to the base model.
pub struct Group<'a> {
    pub name: &'a str,
    pub adapter: Option<&'a Adapter>,
    pub indices: Vec<usize>,
}

pub fn opening(input: &str) -> &str {
    input.char_indices().nth(SEEN_CHARACTERS).map_or(input, |(end, _)| &input[..end])
}

impl Experts {
    /// Unless told how, it dispatches by the folder's classifier if there is one.
    pub fn load(folder: &Path, dispatch: Option<Dispatch>, monitor: &dyn Monitor) -> Result<Self> {
        let experts = Adapter::list(folder, monitor)?.into_iter().map(|folder| {
            let (name, adapter) = (folder.file_name().unwrap_or_default().to_string_lossy().into_owned(), Adapter::load(&folder)?);
            if name.eq_ignore_ascii_case(OTHER) {
                return Err(Error::input(folder.display(), "this name stands for the base model", "rename the folder"));
            }
            if adapter.manifest.description.as_deref().is_none_or(|description| description.trim().is_empty()) {
                let remedy = "set `description` in this file to a line about the requests that it is for; `adapter.description` does so when training";
                return Err(adapter.fault("the expert has no description", remedy));
            }
            Ok(Expert { name, folder, adapter })
        });
        let mut experts = Self { all: experts.collect::<Result<_>>()?, classifier: None };

        let path = folder.join(CLASSIFIER);
        const TRAIN: &str = "train one with `temper classifier`, or use --dispatch prompt";
        match (dispatch, path.exists()) {
            (Some(Dispatch::Prompt), _) | (None, false) => {}
            (Some(Dispatch::Classifier), false) => {
                return Err(Error::input(folder.display(), "it has no classifier", TRAIN));
            }
            (_, true) => {
                let (classifier, names) = (Adapter::load(&path)?, experts.usage().labels);
                let known = &classifier.manifest.usage.labels;
                if *known != names {
                    let problem =
                        format!("it picks among {}, but the choices are now {}", known.join(", "), names.join(", "));
                    return Err(Error::input(path.display(), problem, format!("remove it and {TRAIN}")));
                }
                experts.classifier = Some(classifier);
            }
        }
        Ok(experts)
    }

    pub fn adapters(&self) -> Vec<&Adapter> {
        self.all.iter().map(|expert| &expert.adapter).chain(&self.classifier).collect()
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
        const PLACE: &str = "the experts' names and descriptions";
        self.all.iter().try_for_each(|expert| expert.adapter.check_model(&model.identity))?;
        let usage =
            self.classifier.as_ref().map_or_else(|| self.usage(), |classifier| classifier.manifest.usage.clone());
        let Pretrained { decoder, tokenizer, .. } = model;
        let rules = Rules {
            choices: usage.choices(false, tokenizer, &decoder.architecture.end_tokens, PLACE)?,
            ..Rules::default()
        };
        let room = rules.choices.as_ref().map_or(1, Choices::longest);
        let prompts = inputs.iter().map(|input| {
            let prompt = tokenizer.encode_chat(&usage.conversation(opening(input)), usage.reply_start(), &PLACE)?;
            check_length(&prompt, room, decoder.architecture.context, &PLACE, "shorten the descriptions")
                .map(|()| prompt)
        });
        let prompts = prompts.collect::<Result<Vec<_>>>()?;
        let requests = prompts.iter().map(|prompt| Request {
            prompt,
            max_new_tokens: room,
            stream: stream(0, "dispatch", &[]),
            member: 0,
        });
        let overlay = model.overlay(self.classifier.as_ref(), monitor)?;
        let replies = generate(decoder, tokenizer, &overlay, &rules, requests.collect(), monitor)?;

        let takers = self.all.iter().map(|expert| (&expert.name[..], Some(&expert.adapter))).chain([(OTHER, None)]);
        let chosen = |name: &str| (0..replies.len()).filter(|&index| replies[index].text == name).collect();
        let groups = takers.map(|(name, adapter)| Group { name, adapter, indices: chosen(name) });
        Ok(groups.filter(|group| !group.indices.is_empty()).collect())
    }
}
