//! A split's reference answers as samples, and the rule for those that are too long.

use super::{Example, Split, Task};
use crate::adapter::PromptFormat;
use crate::config::{Packing, TaskKind, TooLong};
use crate::data::{Sample, TemplateIssues};
use crate::generate::{AssistantFormat, ChoiceTrie};
use crate::pretrained::ModelFiles;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

struct Encoder<'a> {
    task: &'a Task<'a>,
    files: &'a ModelFiles,
    usage: PromptFormat,
    choices: Option<ChoiceTrie>,
    form: Option<AssistantFormat<'a>>,
}

impl<'a> Encoder<'a> {
    fn new(task: &'a Task<'a>, files: &'a ModelFiles) -> Result<Self> {
        let (usage, tokenizer, end_tokens) = (task.prompt_format(), &files.tokenizer, &files.config.eos_token_ids);
        let form =
            || AssistantFormat::new(Some(&usage.prefill), tokenizer, end_tokens, &task.config.location("model.source"));
        let form = task.settings.kind.has_inputs().then(form).transpose()?;
        let choices = task.choices(files)?;
        Ok(Self { task, files, usage, choices, form })
    }

    /// With a trained end token, unless it has one.
    fn closed(&self, Sample { mut tokens, loss_mask: mut trained }: Sample) -> Sample {
        let end_tokens = &self.files.config.eos_token_ids;
        let end = self
            .files
            .tokenizer
            .eos_token_id
            .filter(|token| end_tokens.contains(token))
            .or(end_tokens.first().copied());
        tokens.extend(end.filter(|end| tokens.last() != Some(end) || trained.last() != Some(&true)));
        trained.resize(tokens.len(), true);
        Sample::new(tokens, trained)
    }

    /// The whole example. It is empty if it has no reference answer.
    fn encode(&self, example: &Example) -> Result<(Sample, TemplateIssues)> {
        let (ModelFiles { tokenizer, config: architecture, .. }, place) = (self.files, &example.row.location);
        let mask_prompt = self.task.config.settings.method.mask_prompt;
        match (&example.conversation, &self.form) {
            (Some(talk), _) if talk.last_trained_reply().is_none() => {
                Ok((Sample::default(), TemplateIssues::default()))
            }
            (Some(talk), _) if self.task.settings.kind == TaskKind::Text => {
                let sample = tokenizer.encode_raw(&talk.messages, self.task.opens_with_start, place)?;
                Ok((self.closed(sample), TemplateIssues::default()))
            }
            (Some(talk), _) => tokenizer.encode_sample(talk, mask_prompt, &architecture.eos_token_ids, place),
            (None, None) => Ok((
                Sample::trained_from(1, tokenizer.encode_document(&example.input, place)?),
                TemplateIssues::default(),
            )),
            (None, Some(_)) if example.target.is_empty() => Ok((Sample::default(), TemplateIssues::default())),
            (None, Some(form)) => {
                let prompt = tokenizer.encode_chat_unbounded(
                    &self.usage.conversation(&example.input),
                    self.usage.effective_prefill(),
                    place,
                )?;
                let label = self.choices.as_ref().and_then(|choices| choices.reply(&example.target));
                let reply =
                    label.map_or_else(|| form.encode_reply(&example.target, place), |label| Ok(label.to_vec()))?;
                Ok((
                    Sample::trained_from(if mask_prompt { prompt.len() } else { 1 }, [prompt, reply].concat()),
                    TemplateIssues::default(),
                ))
            }
        }
    }
}

/// The most tokens in a sample or a packed row.
pub fn max_sample_length(task: &Task, files: &ModelFiles) -> usize {
    task.config.settings.train.max_length.min(files.config.max_position_embeddings)
}

/// For each training example, its samples: one, none if it is left out, or the pieces of a long row.
pub fn training_samples(task: &Task, files: &ModelFiles, monitor: &dyn Monitor) -> Result<Vec<Vec<Sample>>> {
    let (examples, method) = (task.require_examples(Split::Train)?, &task.config.settings.method);
    if let Some(example) = examples.iter().find(|example| task.settings.kind.has_inputs() && example.target.is_empty())
    {
        return Err(Error::input(
            &example.row.location,
            "the row has no reference answer",
            "give it a target, or use `reinforce`",
        ));
    }
    warn_of_template(task, examples, files, monitor);
    if task.settings.pattern.is_some()
        && task.grade(&[(&examples[0], &examples[0].target)], &())?[0].grade.score == Some(0.0)
    {
        monitor.warning(&format!(
            "{}: the model is taught to say just the target, in which `task.pattern` does not find it; remove the pattern",
            examples[0].row.location
        ));
    }
    let limit = if method.packing == Packing::CutAndFill { usize::MAX } else { max_sample_length(task, files) };
    let samples = fitted(task, Split::Train, files, limit, method.too_long, monitor)?;
    if samples.iter().all(Vec::is_empty) {
        return Err(task.config.error("train.max_length", "no training row has a trained token within it", "raise it"));
    }
    Ok(samples)
}

/// The same for a split that judges. One rule holds whatever the config's, so that runs with other rules can be compared.
pub fn evaluation_samples(
    task: &Task,
    split: Split,
    files: &ModelFiles,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<Sample>>> {
    // A rating is compared with the value at the row's very end.
    let rule = if task.is_ilql() { TooLong::CutStart } else { TooLong::Split };
    fitted(task, split, files, max_sample_length(task, files), rule, monitor)
}

fn fitted(
    task: &Task,
    split: Split,
    files: &ModelFiles,
    limit: usize,
    rule: TooLong,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<Sample>>> {
    let (examples, encoder) = (task.require_examples(split)?, Encoder::new(task, files)?);
    // A part of a label may hold no choice.
    let labels_only = task.config.settings.method.labels_only;
    let rule = if labels_only && matches!(rule, TooLong::Cut | TooLong::CutStart) { TooLong::Drop } else { rule };
    let encoded = Sample::encode_all(examples, |example| encoder.encode(example))?;
    let (mut all, mut long, mut lost, mut flawed) = (Vec::new(), Vec::new(), 0, Vec::new());
    for (example, (sample, flaws)) in examples.iter().zip(encoded) {
        let place = &example.row.location;
        flawed.extend(
            (split == Split::Train && (flaws.lacks_end_token || flaws.omitted_turn.is_some()))
                .then_some((example, flaws)),
        );
        // What follows the last trained token is never read.
        let (needed, targets) = (sample.input_tokens().len() + 1, sample.target_positions().count());
        let mut pieces = match rule {
            _ if sample.len() <= limit => vec![sample],
            TooLong::Split | TooLong::Cut if task.settings.kind == TaskKind::Text && !task.is_ilql() => {
                sample.chunks(limit)
            }
            TooLong::Split if !labels_only || targets <= limit / 2 => windows(&sample, limit),
            TooLong::CutStart if needed > limit => vec![sample.slice(needed - limit..needed)],
            _ if needed <= limit || rule == TooLong::Cut => vec![sample.slice(0..limit)],
            TooLong::Refuse | TooLong::Split => {
                let remedy = "shorten it, raise `train.max_length`, or set `method.too_long` to \"cut\" or \"drop\"";
                return Err(Error::input(
                    place,
                    format!("the row has {needed} tokens, and the limit is {limit}"),
                    remedy,
                ));
            }
            _ => Vec::new(),
        };
        pieces.retain(|piece| !piece.input_tokens().is_empty());
        lost += targets - pieces.iter().map(|piece| piece.target_positions().count()).sum::<usize>();
        long.extend((needed > limit).then_some((place, pieces.is_empty())));
        all.push(pieces);
    }

    warn_of_flaws(&flawed, monitor);
    if let Some((first, _)) = long.first() {
        let (count, dropped) = (long.len(), long.iter().filter(|(_, is_dropped)| *is_dropped).count());
        let opening = format!("{count} of {} {split} rows have more than {limit} tokens", examples.len());
        match lost {
            0 => monitor.note(&format!("{opening}, and are read in pieces")),
            _ => monitor.warning(&format!(
                "{opening}: {} are cut short and {dropped} left out, which loses {lost} trained tokens. The first is {first}; \
                 see `train.max_length`",
                count - dropped
            )),
        }
    }
    Ok(all)
}

/// The sample in windows of at most `limit` tokens, which overlap so that each trained token has at least half a window of
/// context. Each is trained in exactly one window.
fn windows(sample: &Sample, limit: usize) -> Vec<Sample> {
    let targets = Vec::from_iter(sample.target_positions());
    let (mut rest, mut windows) = (&targets[..], Vec::new());
    while let Some(&first) = rest.first() {
        let reach = limit.max(first + limit / 2);
        let (taken, later) = rest.split_at(rest.partition_point(|&target| target < reach));
        let end = taken[taken.len() - 1] + 1;
        let start = end.saturating_sub(limit);
        let trained = (start..end).map(|position| position >= first && sample.loss_mask[position]);
        windows.push(Sample::new(sample.tokens[start..end].to_vec(), trained.collect()));
        rest = later;
    }
    windows
}

fn warn_of_flaws(flawed: &[(&Example, TemplateIssues)], monitor: &dyn Monitor) {
    if let Some((example, _)) = flawed.iter().find(|(_, flaws)| flaws.lacks_end_token) {
        monitor.warning(&format!(
            "{}: the chat template closes a reply with none of the model's end tokens, so the model cannot learn to stop; \
             have it write `eos_token`",
            example.row.location
        ));
    }
    let mut shortened = flawed.iter().filter_map(|(example, flaws)| Some((example, flaws.omitted_turn?)));
    if let Some((example, turn)) = shortened.next() {
        monitor.warning(&format!(
            "the chat template leaves text out of {} rows, the first time from turn {} of {}; `model.template` names another",
            1 + shortened.count(),
            turn + 1,
            example.row.location
        ));
    }
}

/// Says so if the template has no place for the rows' tools or calls.
fn warn_of_template(task: &Task, examples: &[Example], files: &ModelFiles, monitor: &dyn Monitor) {
    let (template, talks) =
        (&files.tokenizer.template, examples.iter().filter_map(|example| example.conversation.as_ref()));
    let with_tools = talks.clone().filter(|talk| talk.tools.is_some()).count();
    let with_calls = talks.filter(|talk| talk.messages.iter().any(|turn| turn.calls_tools())).count();
    if with_tools > 0 && !template.renders_tools() {
        monitor.warning(&format!(
            "{}: the chat template ignores the `tools` of {with_tools} rows; \"plain\" or a template file can show them",
            task.config.location("model.template")
        ));
    }
    if with_calls > 0 && !template.renders_tool_calls() {
        monitor.note(&format!(
            "The chat template has no form for tool calls, so {with_calls} rows have theirs written as JSON"
        ));
    }
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;
    use crate::util::random::stream;

    #[test]
    fn windows_train_each_token_once_with_its_context() {
        for seed in 0..200 {
            let mut random = stream(seed, "windows", &[]);
            let (len, limit) = (random.random_range(2..300u32), random.random_range(2..40));
            let share = random.random::<f64>();
            // A token is its own position.
            let sample = Sample::new((0..len).collect(), (0..len).map(|_| random.random_bool(share)).collect());
            let mut trained = Vec::new();
            for window in windows(&sample, limit) {
                assert!(window.len() <= limit && window.tokens.windows(2).all(|pair| pair[1] == pair[0] + 1));
                assert!(window.tokens[0] == 0 || window.target_positions().all(|at| at >= limit / 2));
                trained.extend(window.target_positions().map(|at| window.tokens[at] as usize));
            }
            assert_eq!(trained, Vec::from_iter(sample.target_positions()), "seed {seed}");
        }
    }
}
