//! Where the turns of a conversation stand in its rendered text.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::Range;

use super::chat::STAND_IN;
use super::conversation::TOOL_CALLS;
use super::{ChatTemplate, Conversation, Message};
use crate::util::error::{Error, Result};

/// How many turns are located in one excerpt.
const TURNS_AT_ONCE: usize = 3;

/// How much is kept of each end of a long turn that an excerpt has only as its surroundings.
const KEPT_BYTES: usize = 1000;

impl ChatTemplate {
    /// [`Self::locate`] for each of the turns `wanted`, which are in order, in time linear in the conversation's length.
    ///
    /// The turns are located a few at a time in an excerpt of the conversation, which begins with the turn before them.
    /// The result holds if the whole text goes on from that turn exactly as the excerpt's does.
    pub(super) fn locate_all(
        &self,
        conversation: &Conversation,
        wanted: &[usize],
        whole: &str,
        place: &dyn Display,
    ) -> Result<Vec<Range<usize>>> {
        let outline = Outline::of(conversation);
        let mut found: Vec<Range<usize>> = Vec::with_capacity(wanted.len());
        while found.len() < wanted.len() {
            let next = found.len();
            let mut more = Vec::new();
            if let Some(previous) = found.last().filter(|_| wanted.len() > TURNS_AT_ONCE) {
                let turns = &wanted[next - 1..wanted.len().min(next + TURNS_AT_ONCE)];
                more = self.locate_in_excerpt(&outline, turns, whole, previous.end).unwrap_or_default();
            }
            if more.is_empty() {
                more.push(self.locate(conversation, wanted[next], whole, place)?);
            }
            found.extend(more);
        }
        Ok(found)
    }

    /// The bytes of all `turns` but the first, which is known to end at byte `known_end` of the `whole`.
    fn locate_in_excerpt(
        &self,
        outline: &Outline,
        turns: &[usize],
        whole: &str,
        known_end: usize,
    ) -> Option<Vec<Range<usize>>> {
        let kept = outline.excerpt(*turns.first()?, *turns.last()?);
        let mut messages = Vec::with_capacity(kept.len());
        for &index in &kept {
            let message = &outline.conversation.messages[index];
            let is_surrounding = index < turns[0] || index > turns[turns.len() - 1];
            messages.push(if is_surrounding { shortened(message) } else { message.clone() });
        }
        let excerpt = Conversation { messages, tools: outline.conversation.tools.clone() };
        let text = self.render(&excerpt, false, &"").ok()?;
        let locate = |turn: &usize| self.locate(&excerpt, kept.binary_search(turn).ok()?, &text, &"").ok();

        let origin = locate(&turns[0])?.end;
        let mut found = Vec::new();
        for turn in &turns[1..] {
            let bytes = locate(turn).filter(|bytes| bytes.start >= origin)?;
            if !whole[known_end..].starts_with(&text[origin..bytes.end]) {
                return None;
            }
            found.push(known_end + (bytes.start - origin)..known_end + (bytes.end - origin));
        }
        Some(found)
    }

    /// The bytes of the `whole` conversation that the model writes in turn `index`, before what closes the turn.
    ///
    /// They are what changes when the turn is replaced, so no text is searched for, and a template may write earlier
    /// turns differently from the last. Anything between the prompt for the turn and its content counts too.
    pub(super) fn locate(
        &self,
        conversation: &Conversation,
        index: usize,
        whole: &str,
        place: &dyn Display,
    ) -> Result<Range<usize>> {
        let (turn, mut probe) = (&conversation.messages[index], conversation.clone());
        let prompt = self.render(&conversation.before(index), true, place).ok().filter(|_| turn.role == "assistant");
        probe.messages[index] = Message::new(&turn.role, STAND_IN);
        let probed = self.render(&probe, false, place);
        if let (Err(_), Some(prompt), true) = (&probed, &prompt, turn.calls_tools()) {
            return self.locate_call(conversation, index, prompt, whole, place);
        }
        let probed = probed?;
        let (before, after) = probed.split_once(STAND_IN).ok_or_else(|| self.leaves_out(conversation, index, place))?;
        let start = shared_bytes(whole.chars(), before.chars());
        let end = whole.len() - shared_bytes(whole[start..].chars().rev(), after.chars().rev());
        Ok(prompt.filter(|prompt| whole.starts_with(prompt)).map_or(start, |prompt| prompt.len().min(start))..end)
    }

    /// For a template that takes a tool's result only after a call: what the turn adds to its `prompt`, at the place
    /// where another name for the call changes the `whole`.
    fn locate_call(
        &self,
        conversation: &Conversation,
        index: usize,
        prompt: &str,
        whole: &str,
        place: &dyn Display,
    ) -> Result<Range<usize>> {
        let mut probe = conversation.clone();
        probe.messages[index].more[TOOL_CALLS][0]["function"]["name"] = STAND_IN.into();
        let name = shared_bytes(whole.chars(), self.render(&probe, false, place)?.chars());
        let mut exchange = conversation.before(index + 1);
        let answered = self.render(&exchange, false, place)?;
        // A template may move the system turn into the last request of a prompt, and leave it out once that is answered.
        let start = if answered.starts_with(prompt) {
            prompt.len()
        } else {
            exchange.messages[index] = Message::new("assistant", STAND_IN);
            shared_bytes(answered.chars(), self.render(&exchange, false, place)?.chars())
        };
        let own = answered[start..].trim_end();
        let mut places = whole.match_indices(own).map(|(start, _)| start..start + own.len());
        places.find(|bytes| bytes.contains(&name)).ok_or_else(|| self.leaves_out(conversation, index, place))
    }

    pub(super) fn leaves_out(&self, conversation: &Conversation, index: usize, place: &dyn Display) -> Error {
        let problem = format!("the chat template in {} leaves out turn {}", self.origin_for(conversation), index + 1);
        Error::input(place, problem, "use a template that writes every turn, or remove this one")
    }
}

/// A conversation as steps. A step is a turn of the user or the assistant, with the turns of other roles that follow it.
struct Outline<'a> {
    conversation: &'a Conversation,
    /// The first turn of each step.
    steps: Vec<usize>,
    /// The user's turns.
    requests: Vec<usize>,
}

impl<'a> Outline<'a> {
    fn of(conversation: &'a Conversation) -> Self {
        let mut steps = Vec::new();
        let mut requests = Vec::new();
        for (index, message) in conversation.messages.iter().enumerate() {
            if index == 0 || message.role == "user" || message.role == "assistant" {
                steps.push(index);
            }
            if message.role == "user" {
                requests.push(index);
            }
        }
        Self { conversation, steps, requests }
    }

    /// The turns of the step that has `turn` in it.
    fn step_of(&self, turn: usize) -> Range<usize> {
        let next = self.steps.partition_point(|&start| start <= turn);
        self.steps[next - 1]..self.steps.get(next).copied().unwrap_or(self.conversation.messages.len())
    }

    /// The turns from `first` to `last`, and those on which a template may make their text depend: the system turn, the
    /// request that they answer, the end of that answer, and the last request with the end of its answer.
    fn excerpt(&self, first: usize, last: usize) -> Vec<usize> {
        let messages = &self.conversation.messages;
        let mut turns = BTreeSet::from_iter(self.step_of(first).start..self.step_of(last).end);
        if messages[0].role != "user" {
            turns.extend(self.step_of(0));
        }
        if let Some(&request) = self.requests[..self.requests.partition_point(|&turn| turn <= first)].last() {
            turns.extend(self.step_of(request));
        }
        let later_requests = &self.requests[self.requests.partition_point(|&turn| turn <= last)..];
        if let (Some(&next), Some(&latest)) = (later_requests.first(), later_requests.last()) {
            turns.extend(self.step_of(next - 1));
            turns.extend(self.step_of(latest));
        }
        turns.extend(self.step_of(messages.len() - 1));
        turns.into_iter().collect()
    }
}

fn shortened(message: &Message) -> Message {
    let text = &message.content;
    if text.len() <= 2 * KEPT_BYTES {
        return message.clone();
    }
    let opening = &text[..text.floor_char_boundary(KEPT_BYTES)];
    let ending = &text[text.floor_char_boundary(text.len() - KEPT_BYTES)..];
    Message { more: message.more.clone(), ..Message::new(&message.role, [opening, ending].concat()) }
}

fn shared_bytes(a: impl Iterator<Item = char>, b: impl Iterator<Item = char>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).map(|(same, _)| same.len_utf8()).sum()
}
