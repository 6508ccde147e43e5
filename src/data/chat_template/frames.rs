//! A shortcut to the spans of a plain conversation's turns, for data sets with many rows.
//!
//! A *frame* is what a template writes around turns with certain roles. If a rendered conversation is just its frame with
//! each turn's text put in as it is, the spans follow without the further renderings of [`ChatTemplate::turn_spans`].

use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};

use super::template::{ChatTemplate, PLACEHOLDER};
use crate::data::conversation::{Conversation, Message};

const MAX_FRAMES: usize = 32;
const MAX_TURNS: usize = 32;

/// The frames of one template.
#[derive(Default)]
pub struct Frames(RwLock<Vec<KnownFrame>>);

struct KnownFrame {
    roles: Vec<String>,
    /// It is `None` if the template does not write such turns plainly.
    frame: Option<Arc<Frame>>,
}

struct Frame {
    /// The text before each turn, and lastly that after them all.
    gaps: Vec<String>,
    /// For each turn, how many bytes before its text are part of its span, such as an empty `<think>` block.
    lead_bytes: Vec<usize>,
}

impl Frames {
    /// Returns the span of every turn in `rendered`, or `None` if that is not the conversation within its frame.
    pub fn turn_spans(
        &self,
        template: &ChatTemplate,
        conversation: &Conversation,
        rendered: &str,
    ) -> Option<Vec<Range<usize>>> {
        let messages = &conversation.messages;
        if conversation.tools.is_some() || messages.len() > MAX_TURNS || !messages.iter().all(Message::is_plain) {
            return None;
        }
        let frame = self.frame_for(template, messages)?;
        let mut spans = Vec::with_capacity(messages.len());
        let mut rest = rendered;
        for (index, message) in messages.iter().enumerate() {
            rest = rest.strip_prefix(&frame.gaps[index])?;
            let start = rendered.len() - rest.len();
            rest = rest.strip_prefix(&message.content)?;
            spans.push(start - frame.lead_bytes[index]..start + message.content.len());
        }
        (rest == frame.gaps[messages.len()]).then_some(spans)
    }

    fn frame_for(&self, template: &ChatTemplate, messages: &[Message]) -> Option<Arc<Frame>> {
        let roles = || messages.iter().map(|message| &message.role);
        {
            let frames = self.0.read().unwrap_or_else(PoisonError::into_inner);
            if let Some(known) = frames.iter().find(|known| known.roles.iter().eq(roles())) {
                return known.frame.clone();
            }
            if frames.len() >= MAX_FRAMES {
                return None;
            }
        }
        let frame = Frame::new(template, messages).map(Arc::new);
        self.0
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .push(KnownFrame { roles: roles().cloned().collect(), frame: frame.clone() });
        frame
    }
}

impl Frame {
    /// Renders turns with the roles of `messages`, and finds their spans in the slow way.
    fn new(template: &ChatTemplate, messages: &[Message]) -> Option<Self> {
        // These differ from the placeholder with which the spans are probed.
        let text_of = |index: usize| format!("{}{index}", PLACEHOLDER.chars().rev().collect::<String>());
        let turns = messages.iter().enumerate().map(|(index, message)| Message::new(&message.role, text_of(index)));
        let conversation = Conversation::from(turns.collect::<Vec<_>>());
        let rendered = template.render(&conversation, false, &"").ok()?;

        let mut frame = Self { gaps: Vec::new(), lead_bytes: Vec::new() };
        let mut gap_start = 0;
        for index in 0..messages.len() {
            let span = template.turn_span(&conversation, index, &rendered, &"").ok()?;
            let lead = rendered[span.clone()].strip_suffix(&text_of(index)).filter(|_| span.start >= gap_start)?;
            frame.gaps.push(rendered[gap_start..span.start + lead.len()].to_owned());
            frame.lead_bytes.push(lead.len());
            gap_start = span.end;
        }
        frame.gaps.push(rendered[gap_start..].to_owned());
        Some(frame)
    }
}

#[cfg(test)]
mod tests {
    use jiff::civil::Date;
    use rand::RngExt;
    use rand::seq::IndexedRandom;
    use serde_json::Map;

    use super::*;
    use crate::util::random::stream;

    #[test]
    fn a_frame_gives_the_spans_of_the_slow_way_or_none() {
        let source = "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' and loop.last %}<think></think>{% endif %}\
            {{ m.content.split('</think>')[-1] | trim }}</>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}";
        let template = ChatTemplate::new(String::new(), source, Map::new(), Date::default());
        let frames = Frames::default();
        let mut rng = stream(0, "frames", &[]);
        let mut num_framed = 0;
        for _ in 0..200 {
            let roles = ["user", "assistant"].into_iter().cycle().take(2 * rng.random_range(1..4));
            let texts = ["a", "b c", "</>", "<user>", "é", "", "a", "b", " padded ", "x</think>y"];
            let conversation = Conversation::from(
                roles.map(|role| Message::new(role, *texts.choose(&mut rng).unwrap())).collect::<Vec<_>>(),
            );
            let rendered = template.render(&conversation, false, &"").unwrap();
            if let Some(spans) = frames.turn_spans(&template, &conversation, &rendered) {
                let turns = Vec::from_iter(0..spans.len());
                assert_eq!(spans, template.turn_spans(&conversation, &turns, &rendered, &"").unwrap(), "{rendered}");
                num_framed += 1;
            }
        }
        assert!((50..150).contains(&num_framed), "{num_framed}");
    }
}
