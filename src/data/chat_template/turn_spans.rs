//! Finds the span of bytes that a turn has in a rendered conversation, from which its loss mask follows.
//!
//! The turn's text is never searched for, since it may repeat, and a template may rewrite it. Instead the conversation
//! is rendered again with a placeholder for the turn, and the span is what changes.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::Range;

use super::template::{ChatTemplate, PLACEHOLDER};
use crate::data::conversation::{Conversation, Message, TOOL_CALLS};
use crate::util::error::Result;

/// How many spans are found with one excerpt.
const TURNS_PER_EXCERPT: usize = 3;

/// How much is kept of each end of a long turn that an excerpt has only as context.
const CONTEXT_BYTES: usize = 1000;

impl ChatTemplate {
    /// Returns the span in `rendered` of each of the `turns`, whose indices must ascend.
    ///
    /// [`Self::turn_span`] renders the whole conversation, so calling it for each turn would take quadratic time. Here
    /// the spans are found a few at a time in an excerpt, which begins with the turn before them. Such a result holds
    /// if `rendered` goes on from that turn exactly as the excerpt does, and otherwise the slow way is taken.
    pub(in crate::data) fn turn_spans(
        &self,
        conversation: &Conversation,
        turns: &[usize],
        rendered: &str,
        location: &dyn Display,
    ) -> Result<Vec<Range<usize>>> {
        let outline = Outline::new(conversation);
        let mut spans: Vec<Range<usize>> = Vec::with_capacity(turns.len());
        while spans.len() < turns.len() {
            let next = spans.len();
            let batch = &turns[next..turns.len().min(next + TURNS_PER_EXCERPT)];
            let anchor = spans.last().map(|span| Anchor { turn: turns[next - 1], end: span.end });
            if turns.len() > TURNS_PER_EXCERPT
                && let Some(anchor) = anchor
                && let Some(batch_spans) = self.spans_from_excerpt(&outline, anchor, batch, rendered)
            {
                spans.extend(batch_spans);
            } else {
                spans.push(self.turn_span(conversation, turns[next], rendered, location)?);
            }
        }
        Ok(spans)
    }

    /// Returns the spans in `rendered` of the `turns` after the `anchor`, or `None` if an excerpt does not give them.
    fn spans_from_excerpt(
        &self,
        outline: &Outline,
        anchor: Anchor,
        turns: &[usize],
        rendered: &str,
    ) -> Option<Vec<Range<usize>>> {
        let last_turn = *turns.last()?;
        let kept_turns = outline.turns_for_excerpt(anchor.turn, last_turn);
        let mut messages = Vec::with_capacity(kept_turns.len());
        for &turn in &kept_turns {
            let message = &outline.conversation.messages[turn];
            let is_only_context = turn < anchor.turn || turn > last_turn;
            messages.push(if is_only_context { shorten(message) } else { message.clone() });
        }
        let excerpt = outline.conversation.with_messages(messages);
        let excerpt_text = self.render(&excerpt, false, &"").ok()?;
        let span_in_excerpt = |turn: usize| {
            let index = kept_turns.binary_search(&turn).ok()?;
            self.turn_span(&excerpt, index, &excerpt_text, &"").ok()
        };

        let excerpt_anchor_end = span_in_excerpt(anchor.turn)?.end;
        let to_rendered = |byte: usize| anchor.end + (byte - excerpt_anchor_end);
        let mut spans = Vec::new();
        for &turn in turns {
            let span = span_in_excerpt(turn)?;
            if span.start < excerpt_anchor_end
                || !rendered[anchor.end..].starts_with(&excerpt_text[excerpt_anchor_end..span.end])
            {
                return None;
            }
            spans.push(to_rendered(span.start)..to_rendered(span.end));
        }
        Some(spans)
    }

    /// Returns the bytes of `rendered` that the model writes in the turn at `index`, up to what closes the turn.
    ///
    /// This also holds for a template that writes earlier turns differently from the last. Anything that it puts
    /// between the generation prompt and the content of a reply, such as an empty `<think>` block, is part of the span.
    pub(in crate::data) fn turn_span(
        &self,
        conversation: &Conversation,
        index: usize,
        rendered: &str,
        location: &dyn Display,
    ) -> Result<Range<usize>> {
        let message = &conversation.messages[index];
        let prompt = if message.role == "assistant" {
            self.render(&conversation.before(index), true, location).ok()
        } else {
            None
        };

        let mut probe = conversation.clone();
        probe.messages[index] = Message::new(&message.role, PLACEHOLDER);
        let probe_text = self.render(&probe, false, location);
        if probe_text.is_err()
            && message.calls_tools()
            && let Some(prompt) = &prompt
        {
            return self.tool_call_span(conversation, index, prompt, rendered, location);
        }
        let probe_text = probe_text?;
        let Some((before, after)) = probe_text.split_once(PLACEHOLDER) else {
            return Err(self.omitted_turn_error(conversation, index, location));
        };

        let mut start = common_prefix_len(rendered, before);
        let end = rendered.len() - common_suffix_len(&rendered[start..], after);
        if let Some(prompt) = prompt
            && rendered.starts_with(&prompt)
        {
            start = start.min(prompt.len());
        }
        Ok(start..end)
    }

    /// Returns the span of a tool call that cannot be replaced by a placeholder, because the template accepts a tool's
    /// result only after a call.
    ///
    /// The span's text is what the turn adds to its `prompt`. Of the places that have this text, it is the one where
    /// renaming the called function changes `rendered`.
    fn tool_call_span(
        &self,
        conversation: &Conversation,
        index: usize,
        prompt: &str,
        rendered: &str,
        location: &dyn Display,
    ) -> Result<Range<usize>> {
        let mut renamed = conversation.clone();
        renamed.messages[index].extra_fields[TOOL_CALLS][0]["function"]["name"] = PLACEHOLDER.into();
        let name_offset = common_prefix_len(rendered, &self.render(&renamed, false, location)?);

        let mut up_to_call = conversation.before(index + 1);
        let up_to_call_text = self.render(&up_to_call, false, location)?;
        let call_start = if up_to_call_text.starts_with(prompt) {
            prompt.len()
        } else {
            // A template may move the system turn into a prompt's last user turn, and drop it once that is answered.
            up_to_call.messages[index] = Message::new("assistant", PLACEHOLDER);
            common_prefix_len(&up_to_call_text, &self.render(&up_to_call, false, location)?)
        };
        let call_text = up_to_call_text[call_start..].trim_end();

        rendered
            .match_indices(call_text)
            .map(|(start, _)| start..start + call_text.len())
            .find(|span| span.contains(&name_offset))
            .ok_or_else(|| self.omitted_turn_error(conversation, index, location))
    }
}

/// A turn whose span is already known.
#[derive(Clone, Copy)]
struct Anchor {
    turn: usize,
    /// The byte of the whole rendered conversation at which the span ends.
    end: usize,
}

/// An index of a conversation for choosing excerpts.
///
/// It divides the turns into groups, which an excerpt takes whole. A group is a turn of the user or the assistant, with
/// the turns of other roles, such as tools' results, that follow it.
struct Outline<'a> {
    conversation: &'a Conversation,
    /// The index of the first turn of each group.
    group_starts: Vec<usize>,
    /// The index of each of the user's turns.
    user_turns: Vec<usize>,
}

impl<'a> Outline<'a> {
    fn new(conversation: &'a Conversation) -> Self {
        let mut group_starts = Vec::new();
        let mut user_turns = Vec::new();
        for (index, message) in conversation.messages.iter().enumerate() {
            if index == 0 || message.role == "user" || message.role == "assistant" {
                group_starts.push(index);
            }
            if message.role == "user" {
                user_turns.push(index);
            }
        }
        Self { conversation, group_starts, user_turns }
    }

    /// Returns the turns of the group that has `turn` in it.
    fn group_of(&self, turn: usize) -> Range<usize> {
        let next_group = self.group_starts.partition_point(|&start| start <= turn);
        let end = self.group_starts.get(next_group).copied().unwrap_or(self.conversation.messages.len());
        self.group_starts[next_group - 1]..end
    }

    /// Returns, in order, the turns from `first` to `last` and those on which a template may make their text depend.
    fn turns_for_excerpt(&self, first: usize, last: usize) -> Vec<usize> {
        let messages = &self.conversation.messages;
        let mut turns: BTreeSet<usize> = (self.group_of(first).start..self.group_of(last).end).collect();

        // The system turn.
        if messages[0].role != "user" {
            turns.extend(self.group_of(0));
        }
        // The user's turn that they answer.
        let earlier_user_turns = &self.user_turns[..self.user_turns.partition_point(|&turn| turn <= first)];
        if let Some(&answered) = earlier_user_turns.last() {
            turns.extend(self.group_of(answered));
        }
        // The end of that answer, and the user's last turn.
        let later_user_turns = &self.user_turns[self.user_turns.partition_point(|&turn| turn <= last)..];
        if let Some(&next_user_turn) = later_user_turns.first() {
            turns.extend(self.group_of(next_user_turn - 1));
        }
        if let Some(&last_user_turn) = later_user_turns.last() {
            turns.extend(self.group_of(last_user_turn));
        }
        // The end of the conversation.
        turns.extend(self.group_of(messages.len() - 1));
        turns.into_iter().collect()
    }
}

/// Returns a message with only the two ends of its content, if that is long.
fn shorten(message: &Message) -> Message {
    let content = &message.content;
    if content.len() <= 2 * CONTEXT_BYTES {
        return message.clone();
    }
    let head = &content[..content.floor_char_boundary(CONTEXT_BYTES)];
    let tail = &content[content.floor_char_boundary(content.len() - CONTEXT_BYTES)..];
    Message { extra_fields: message.extra_fields.clone(), ..Message::new(&message.role, [head, tail].concat()) }
}

/// Returns the length in bytes of the characters with which both strings begin.
fn common_prefix_len(a: &str, b: &str) -> usize {
    matching_len(a.chars(), b.chars())
}

/// Returns the length in bytes of the characters with which both strings end.
fn common_suffix_len(a: &str, b: &str) -> usize {
    matching_len(a.chars().rev(), b.chars().rev())
}

fn matching_len(a: impl Iterator<Item = char>, b: impl Iterator<Item = char>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).map(|(character, _)| character.len_utf8()).sum()
}
