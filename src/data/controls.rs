//! The tokens that structure a conversation, and how those that a template writes are told from those typed in a turn.
//!
//! A template may trim, cut, join and quote the turns' text, so searching that text is not enough. The conversation is
//! rendered a second time, with a stand-in for each character of the turns that could help to spell a control token.
//! Where the second rendering has a stand-in, the first has typed text.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Display;
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;
use unicode_normalization::UnicodeNormalization;

use super::conversation::CALL_KEYS;
use super::{ChatTemplate, Conversation, Message};
use crate::util::error::{Error, Result};

/// Yi syllables. They have no case, are no whitespace, and are printed as they are.
const STAND_INS: Range<u32> = 0xa000..0xa400;

pub(super) struct Controls {
    pub ids: Vec<u32>,
    spellings: Vec<String>,
    /// The characters without which no control token can be spelt.
    signs: BTreeSet<char>,
    /// Whether a control token is also found in text that only the tokenizer's normalizer turns into it.
    follows_normalizer: bool,
    /// Strings that the template may look for in a turn, such as `</think>`. They get no stand-ins.
    literals: Vec<String>,
    /// Names that the template may look up or compare with, such as `tool_calls`. Nor do they.
    names: HashSet<String>,
}

impl Controls {
    /// The `reserved` tokens, such as those that start and end a text, and the special tokens that `template` writes.
    pub fn new(library: &tokenizers::Tokenizer, template: &ChatTemplate, reserved: &[u32]) -> Self {
        let sources = Vec::from_iter(template.sources().iter().map(|named| named.source)).join("\n");
        let history = rendered_roles(template, false);
        let prompts = rendered_roles(template, true);
        let mut ids = Vec::new();
        let mut spellings = Vec::new();
        let mut follows_normalizer = false;
        for (id, token) in library.get_added_vocabulary().get_added_tokens_decoder() {
            let spelling = token.content.as_str();
            let is_mentioned = || prompts.contains(spelling) || sources.contains(spelling);
            let is_markup = || template.expects_in_turns(spelling);
            let is_written = token.special && (history.contains(spelling) || (is_mentioned() && !is_markup()));
            if (is_written || reserved.contains(id)) && !spelling.trim().is_empty() {
                ids.push(*id);
                spellings.push(spelling.to_owned());
                follows_normalizer |= token.normalized && library.get_normalizer().is_some();
            }
        }
        spellings.sort();
        let signs: BTreeSet<char> = spellings.iter().flat_map(|spelling| signs_of(spelling)).collect();

        let mut literals = string_literals(&sources);
        literals.retain(|literal| literal.contains(|character| signs.contains(&character)));
        literals.retain(|literal| !spellings.iter().any(|spelling| can_overlap(literal, spelling)));
        let mut code = sources;
        for spelling in &spellings {
            code = code.replace(spelling, " ");
        }
        let words = code.split(|character: char| !character.is_alphanumeric() && character != '_').chain(CALL_KEYS);
        let names = words.map(str::to_owned).collect();
        Self { ids, spellings, signs, follows_normalizer, literals, names }
    }

    /// For each byte of `text`, whether it comes from a turn and could be part of a control token. Empty if none does.
    /// `text` is what `render` makes of the `conversation`.
    pub fn typed(
        &self,
        conversation: &Conversation,
        text: &str,
        render: impl Fn(&Conversation) -> Result<String>,
        place: &dyn Display,
    ) -> Result<Vec<bool>> {
        let harmless = conversation.with_texts(&|text| self.without_signs(text));
        if harmless == *conversation {
            return Ok(Vec::new());
        }
        let harmless = render(&harmless).ok();
        if let Some(typed) = harmless.as_ref().and_then(|harmless| stand_ins_at(text, harmless)) {
            return Ok(typed);
        }

        // The stand-ins have changed the template's course, as when it sorts by them. Its own tokens can still be counted.
        let own_tokens = harmless.map(|harmless| self.count_in(&harmless));
        if own_tokens.is_some_and(|own| self.count_in(text) <= own) {
            return Ok(Vec::new());
        }
        let nearer = render(&conversation.with_texts(&|text| self.without_whole_tokens(text)))?;
        let has_only_own_tokens = own_tokens.is_none_or(|own| self.count_in(&nearer) <= own);
        stand_ins_at(text, &nearer).filter(|_| has_only_own_tokens).ok_or_else(|| {
            let problem = "a turn spells a control token, and the chat template rewrites the turn so that this text \
                cannot be told from the template's own tokens";
            Error::input(place, problem, format!("remove {} from the turns", self.spellings.join(", ")))
        })
    }

    fn count_in(&self, text: &str) -> usize {
        self.spellings.iter().map(|spelling| text.matches(spelling).count()).sum()
    }

    fn is_sign(&self, character: char) -> bool {
        let becomes_sign = || character.nfkc().any(|normalized| self.signs.contains(&normalized));
        self.signs.contains(&character) || (self.follows_normalizer && !character.is_ascii() && becomes_sign())
    }

    fn without_signs(&self, text: &str) -> String {
        if self.names.contains(text) {
            return text.to_owned();
        }
        // A template may put brackets around a name.
        let is_inner_part = self.spellings.iter().any(|spelling| spelling.contains(text.trim()));
        let mut is_kept = vec![false; text.len()];
        for literal in &self.literals {
            for (start, _) in text.match_indices(literal) {
                is_kept[start..start + literal.len()].fill(true);
            }
        }
        let mut harmless = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            let is_replaced = (is_inner_part && !character.is_whitespace()) || self.is_sign(character);
            harmless.push(if is_replaced && !is_kept[at] { stand_in(character) } else { character });
        }
        harmless
    }

    fn without_whole_tokens(&self, text: &str) -> String {
        let mut harmless = text.to_owned();
        for spelling in &self.spellings {
            let replaced = |character| if self.is_sign(character) { stand_in(character) } else { character };
            harmless = harmless.replace(spelling, &spelling.chars().map(replaced).collect::<String>());
        }
        harmless
    }
}

/// What the template writes around each of the usual roles, for it may build a token from a role's name.
fn rendered_roles(template: &ChatTemplate, open_reply: bool) -> String {
    let conversations: [&[&str]; 3] =
        [&["user", "assistant", "user"], &["system", "user"], &["user", "assistant", "tool"]];
    let mut text = String::new();
    for roles in conversations {
        let messages = Vec::from_iter(roles.iter().map(|&role| Message::new(role, "a")));
        for tools in [None, Some(ChatTemplate::sample_tools("a"))] {
            // A template is free to refuse some of these.
            let conversation = Conversation { messages: messages.clone(), tools };
            text += &template.render(&conversation, open_reply, &"").unwrap_or_default();
        }
    }
    text
}

/// A token's punctuation, and its first and last character.
fn signs_of(spelling: &str) -> impl Iterator<Item = char> {
    let spelling = spelling.trim();
    let punctuation = spelling.chars().filter(|character| !character.is_alphanumeric() && !character.is_whitespace());
    punctuation.chain(spelling.chars().next()).chain(spelling.chars().next_back())
}

/// The quoted strings in a template's tags, split at their escapes.
fn string_literals(source: &str) -> Vec<String> {
    static TAG: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?s)\{[{%](?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^'"])*?[}%]\}"#).expect("a valid pattern")
    });
    static QUOTED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(?s)'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*""#).expect("a valid pattern"));
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?s)\\.").expect("a valid pattern"));
    let mut literals = BTreeSet::new();
    for tag in TAG.find_iter(source) {
        for quoted in QUOTED.find_iter(tag.as_str()) {
            literals.extend(ESCAPE.split(&quoted.as_str()[1..quoted.len() - 1]));
        }
    }
    literals.into_iter().map(str::to_owned).collect()
}

/// Whether some text has both strings in it at places that share a character.
fn can_overlap(a: &str, b: &str) -> bool {
    let runs_into = |first: &str, second: &str| first.char_indices().any(|(at, _)| second.starts_with(&first[at..]));
    a.contains(b) || b.contains(a) || runs_into(a, b) || runs_into(b, a)
}

fn stand_in(character: char) -> char {
    let code = STAND_INS.start + u32::from(character) % (STAND_INS.end - STAND_INS.start);
    char::from_u32(code).expect("a Yi syllable")
}

/// The bytes of `text` at whose place `harmless` has a stand-in. `None` if the two differ in any other way.
fn stand_ins_at(text: &str, harmless: &str) -> Option<Vec<bool>> {
    /// With `ensure_ascii`, `tojson` writes a character as `\u` and four digits.
    const ESCAPE_BYTES: usize = 6;
    let escaped = |text: &str| u32::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let mut typed = Vec::with_capacity(text.len());
    let mut harmless = harmless;
    while let Some(character) = harmless.chars().next() {
        let rest = text.get(typed.len()..)?;
        let real = rest.chars().next()?;
        if escaped(harmless).is_some_and(|code| STAND_INS.contains(&code)) {
            let bytes = if escaped(rest).is_some() { ESCAPE_BYTES } else { real.len_utf8() };
            typed.resize(typed.len() + bytes, true);
            harmless = &harmless[ESCAPE_BYTES..];
            continue;
        }
        let is_stand_in = STAND_INS.contains(&u32::from(character));
        if !is_stand_in && character != real {
            return None;
        }
        typed.resize(typed.len() + real.len_utf8(), is_stand_in);
        harmless = &harmless[character.len_utf8()..];
    }
    (typed.len() == text.len()).then_some(typed)
}
