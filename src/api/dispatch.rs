//! Dispatch, as in Transformer²: a first pass picks an adapter for each input, and a second pass answers with it.

use std::collections::BTreeMap;

use super::adapter_set::AdapterSet;
use super::model::Model;
use super::options::GenerateOptions;
use super::prompt::Prompt;
use crate::backend::on_thread_pool;
use crate::generate::Reply;
use crate::task::dispatch::RoutedInputs;
use crate::train::backends::Backend;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// A reply, and the adapter that dispatch picked to write it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct DispatchedReply {
    /// The adapter's name, or `None` if the prompt was left to the base model.
    pub adapter: Option<String>,
    /// What the adapter, or the base model, replied.
    pub reply: Reply,
}

impl<B: Backend> Model<B> {
    /// Returns the name of the adapter that should answer each input, or `None` for an input that is left to the base
    /// model.
    ///
    /// ```no_run
    /// use temper::{AdapterSet, DispatchMode, Model, Precision};
    ///
    /// let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct", Precision::Auto, &())?;
    /// let adapters = AdapterSet::load("experts", DispatchMode::Classifier, &())?;
    /// for name in model.dispatch(&["Great sound!", "Where is my parcel?"], &adapters, &())? {
    ///     println!("{}", name.unwrap_or("the base model"));
    /// }
    /// # Ok::<(), temper::Error>(())
    /// ```
    pub fn dispatch<'a>(
        &self,
        inputs: &[&str],
        adapters: &'a AdapterSet,
        monitor: &dyn Monitor,
    ) -> Result<Vec<Option<&'a str>>> {
        let mut names = vec![None; inputs.len()];
        for group in self.route(inputs, adapters, monitor)? {
            for &index in &group.indices {
                names[index] = adapter_name(&group);
            }
        }
        Ok(names)
    }

    /// Picks an adapter for each prompt, and answers the prompt as [`Model::generate`] would with that adapter.
    ///
    /// The first pass reads only the user's latest turn, or the text of a raw prompt.
    ///
    /// ```no_run
    /// use temper::{AdapterSet, DispatchMode, GenerateOptions, Model, Precision, Prompt};
    ///
    /// let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct", Precision::Auto, &())?;
    /// let adapters = AdapterSet::load("experts", DispatchMode::Classifier, &())?;
    /// let prompts = [Prompt::user("Great sound!")];
    /// for answer in model.generate_dispatched(&prompts, &adapters, &GenerateOptions::default(), &())? {
    ///     println!("{:?}: {}", answer.adapter, answer.reply.text);
    /// }
    /// # Ok::<(), temper::Error>(())
    /// ```
    pub fn generate_dispatched(
        &self,
        prompts: &[Prompt],
        adapters: &AdapterSet,
        options: &GenerateOptions,
        monitor: &dyn Monitor,
    ) -> Result<Vec<DispatchedReply>> {
        options.check()?;
        let inputs: Vec<&str> = prompts.iter().map(|prompt| prompt.input.dispatch_text()).collect();
        let mut replies = BTreeMap::new();
        for group in self.route(&inputs, adapters, monitor)? {
            for (index, reply) in self.generate_subset(prompts, &group.indices, group.adapter, options, monitor)? {
                replies.insert(index, DispatchedReply { adapter: adapter_name(&group).map(str::to_owned), reply });
            }
        }
        Ok(replies.into_values().collect())
    }

    /// Runs the first pass, and groups the inputs by the adapter that it picks.
    pub(super) fn route<'a>(
        &self,
        inputs: &[&str],
        adapters: &'a AdapterSet,
        monitor: &dyn Monitor,
    ) -> Result<Vec<RoutedInputs<'a>>> {
        let router = &adapters.router;
        router.check_targets()?;
        self.check_memory(self.memory_for(&router.adapters()))?;
        on_thread_pool(|| router.route(&self.pretrained, inputs, monitor))
    }
}

/// Returns the name of a group's adapter, or `None` for the group of the base model.
fn adapter_name<'a>(group: &RoutedInputs<'a>) -> Option<&'a str> {
    group.adapter.and(Some(group.name))
}
