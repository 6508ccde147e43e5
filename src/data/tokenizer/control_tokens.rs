//! Tells the control tokens that a chat template writes from those that a turn merely spells.
//!
//! Control tokens, such as `<|im_end|>`, structure a conversation, so a user who types one must not be able to end a
//! turn or forge another. A template may trim, cut, join and quote the turns' text, so searching that text is not
//! enough. Instead the conversation is rendered a second time, with a substitute for each character of the turns that
//! could help to spell a control token. Where the second rendering has a substitute, the first has untrusted text.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Display;
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;
use unicode_normalization::UnicodeNormalization;

use crate::data::chat_template::{ChatTemplate, example_tools};
use crate::data::conversation::{Conversation, Message, TOOL_CALL_KEYS};
use crate::util::error::{Error, Result};

/// The code points of the substitutes. They are Yi syllables, which have no case, are no whitespace, and are printed as
/// they are.
const SUBSTITUTES: Range<u32> = 0xa000..0xa400;

/// The control tokens of one tokenizer with one template.
pub struct ControlTokens {
    pub ids: Vec<u32>,
    /// The text of each control token, sorted.
    texts: Vec<String>,
    /// The characters without which no control token can be spelt.
    key_chars: BTreeSet<char>,
    /// Whether a control token is also matched in text that only the tokenizer's normalizer turns into it.
    matches_normalized_text: bool,
    /// Strings that the template may search for in a turn, such as `</think>`. They get no substitutes.
    template_literals: Vec<String>,
    /// Words that the template may look up or compare with, such as `tool_calls`. They get no substitutes.
    template_words: HashSet<String>,
}

impl ControlTokens {
    /// Collects the special tokens that `template` writes, and those with `reserved_ids`, such as the start and end
    /// tokens.
    pub fn new(tokenizer: &tokenizers::Tokenizer, template: &ChatTemplate, reserved_ids: &[u32]) -> Self {
        let sources: Vec<&str> = template.sources().iter().map(|named| named.source).collect();
        let source = sources.join("\n");
        let example_turns = render_examples(template, false);
        let example_prompts = render_examples(template, true);
        let is_written_by_template = |text: &str| {
            if example_turns.contains(text) {
                return true;
            }
            let is_mentioned = example_prompts.contains(text) || source.contains(text);
            is_mentioned && !template.expects_in_content(text)
        };

        let mut ids = Vec::new();
        let mut texts = Vec::new();
        let mut matches_normalized_text = false;
        for (id, token) in tokenizer.get_added_vocabulary().get_added_tokens_decoder() {
            let is_control = (token.special && is_written_by_template(&token.content)) || reserved_ids.contains(id);
            if is_control && !token.content.trim().is_empty() {
                ids.push(*id);
                texts.push(token.content.clone());
                matches_normalized_text |= token.normalized && tokenizer.get_normalizer().is_some();
            }
        }
        texts.sort();
        let key_chars: BTreeSet<char> = texts.iter().flat_map(|text| key_chars_of(text)).collect();

        let mut template_literals = string_literals(&source);
        template_literals.retain(|literal| literal.contains(|character| key_chars.contains(&character)));
        template_literals.retain(|literal| !texts.iter().any(|text| can_overlap(literal, text)));
        let template_words = words_outside_tokens(source, &texts);
        Self { ids, texts, key_chars, matches_normalized_text, template_literals, template_words }
    }

    /// Returns, for each byte of `rendered`, whether it comes from a turn and could be part of a control token. The
    /// mask is empty if no byte does. `rendered` must be what `render` makes of the `conversation`.
    pub fn untrusted_mask(
        &self,
        conversation: &Conversation,
        rendered: &str,
        render: impl Fn(&Conversation) -> Result<String>,
        location: &dyn Display,
    ) -> Result<Vec<bool>> {
        let substituted = conversation.map_strings(&|text| self.substitute_key_chars(text));
        if substituted == *conversation {
            return Ok(Vec::new());
        }

        // The substitutes may make the template fail or take another course, as when it sorts by them. If it does not
        // fail, its own control tokens can still be counted.
        let mut num_template_tokens = None;
        if let Ok(substituted_text) = render(&substituted) {
            if let Some(mask) = substitute_mask(rendered, &substituted_text) {
                return Ok(mask);
            }
            let count = self.count_in(&substituted_text);
            if self.count_in(rendered) <= count {
                return Ok(Vec::new());
            }
            num_template_tokens = Some(count);
        }

        // The last resort changes less of the turns: only the control tokens that they spell whole.
        let substituted_text = render(&conversation.map_strings(&|text| self.substitute_whole_tokens(text)))?;
        let has_only_template_tokens =
            num_template_tokens.is_none_or(|count| self.count_in(&substituted_text) <= count);
        if has_only_template_tokens && let Some(mask) = substitute_mask(rendered, &substituted_text) {
            return Ok(mask);
        }
        let problem = "a turn spells a control token, and the chat template rewrites the turn so that this text \
            cannot be told from the template's own tokens";
        Err(Error::input(location, problem, format!("remove {} from the turns", self.texts.join(", "))))
    }

    fn count_in(&self, text: &str) -> usize {
        self.texts.iter().map(|token_text| text.matches(token_text).count()).sum()
    }

    fn is_key_char(&self, character: char) -> bool {
        if self.key_chars.contains(&character) {
            return true;
        }
        self.matches_normalized_text
            && !character.is_ascii()
            && character.nfkc().any(|normalized| self.key_chars.contains(&normalized))
    }

    /// Substitutes every character of `text` that could help to spell a control token.
    fn substitute_key_chars(&self, text: &str) -> String {
        if self.template_words.contains(text) {
            return text.to_owned();
        }
        // A template may put brackets around a name, so a text that is the inside of a control token is substituted
        // whole.
        let is_inside_token = self.texts.iter().any(|token_text| token_text.contains(text.trim()));
        if !is_inside_token && !text.contains(|character| self.is_key_char(character)) {
            return text.to_owned();
        }
        let mut is_in_literal = vec![false; text.len()];
        for literal in &self.template_literals {
            for (start, _) in text.match_indices(literal) {
                is_in_literal[start..start + literal.len()].fill(true);
            }
        }
        let mut substituted = String::with_capacity(text.len());
        for (offset, character) in text.char_indices() {
            let could_spell_token = (is_inside_token && !character.is_whitespace()) || self.is_key_char(character);
            substituted.push(if could_spell_token && !is_in_literal[offset] {
                substitute(character)
            } else {
                character
            });
        }
        substituted
    }

    /// Substitutes the key characters of each control token that `text` spells whole.
    fn substitute_whole_tokens(&self, text: &str) -> String {
        let mut substituted = text.to_owned();
        for token_text in &self.texts {
            let replacement: String =
                token_text.chars().map(|c| if self.is_key_char(c) { substitute(c) } else { c }).collect();
            substituted = substituted.replace(token_text, &replacement);
        }
        substituted
    }
}

/// Renders small conversations with each of the usual roles, since a template may build a token from a role's name.
fn render_examples(template: &ChatTemplate, add_generation_prompt: bool) -> String {
    let role_sequences: [&[&str]; 3] =
        [&["user", "assistant", "user"], &["system", "user"], &["user", "assistant", "tool"]];
    let mut text = String::new();
    for roles in role_sequences {
        let messages: Vec<Message> = roles.iter().map(|&role| Message::new(role, "a")).collect();
        for tools in [None, Some(example_tools("a"))] {
            let conversation = Conversation { messages: messages.clone(), tools, ..Conversation::default() };
            // A template is free to refuse some of these.
            text += &template.render(&conversation, add_generation_prompt, &"").unwrap_or_default();
        }
    }
    text
}

/// Returns a token's punctuation, and its first and last character.
fn key_chars_of(token_text: &str) -> Vec<char> {
    let text = token_text.trim();
    let mut key_chars: Vec<char> = text.chars().filter(|c| !c.is_alphanumeric() && !c.is_whitespace()).collect();
    key_chars.extend(text.chars().take(1));
    key_chars.extend(text.chars().rev().take(1));
    key_chars
}

/// Returns the quoted strings in a template's tags, split at their escape sequences.
fn string_literals(source: &str) -> Vec<String> {
    static JINJA_TAG: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?s)\{[{%](?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^'"])*?[}%]\}"#).expect("a valid pattern")
    });
    static QUOTED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(?s)'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*""#).expect("a valid pattern"));
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?s)\\.").expect("a valid pattern"));
    let mut literals = BTreeSet::new();
    for tag in JINJA_TAG.find_iter(source) {
        for quoted in QUOTED.find_iter(tag.as_str()) {
            let without_quotes = &quoted.as_str()[1..quoted.len() - 1];
            literals.extend(ESCAPE.split(without_quotes));
        }
    }
    literals.into_iter().map(str::to_owned).collect()
}

/// Returns the identifiers and words in a template's `source` outside of control tokens, and the keys of tool calls.
fn words_outside_tokens(mut source: String, token_texts: &[String]) -> HashSet<String> {
    for token_text in token_texts {
        source = source.replace(token_text, " ");
    }
    let words = source.split(|c: char| !c.is_alphanumeric() && c != '_');
    words.chain(TOOL_CALL_KEYS).map(str::to_owned).collect()
}

/// Returns whether some text has both strings in it at places that share a character.
fn can_overlap(a: &str, b: &str) -> bool {
    let suffix_is_prefix =
        |first: &str, second: &str| first.char_indices().any(|(offset, _)| second.starts_with(&first[offset..]));
    a.contains(b) || b.contains(a) || suffix_is_prefix(a, b) || suffix_is_prefix(b, a)
}

fn substitute(character: char) -> char {
    let code = SUBSTITUTES.start + u32::from(character) % (SUBSTITUTES.end - SUBSTITUTES.start);
    char::from_u32(code).expect("a Yi syllable")
}

/// Returns, for each byte of `original`, whether `substituted` has a substitute in its place. Returns `None` if the two
/// differ in any other way.
fn substitute_mask(original: &str, mut substituted: &str) -> Option<Vec<bool>> {
    let mut mask = Vec::with_capacity(original.len());
    while let Some(character) = substituted.chars().next() {
        let original_rest = original.get(mask.len()..)?;
        let original_char = original_rest.chars().next()?;
        if parse_unicode_escape(substituted).is_some_and(|code| SUBSTITUTES.contains(&code)) {
            let is_original_escaped = parse_unicode_escape(original_rest).is_some();
            let original_len = if is_original_escaped { UNICODE_ESCAPE_LEN } else { original_char.len_utf8() };
            mask.resize(mask.len() + original_len, true);
            substituted = &substituted[UNICODE_ESCAPE_LEN..];
            continue;
        }
        let is_substitute = SUBSTITUTES.contains(&u32::from(character));
        if !is_substitute && character != original_char {
            return None;
        }
        mask.resize(mask.len() + original_char.len_utf8(), is_substitute);
        substituted = &substituted[character.len_utf8()..];
    }
    (mask.len() == original.len()).then_some(mask)
}

const UNICODE_ESCAPE_LEN: usize = r"\u0000".len();

/// Parses the `\u` and four digits at the start of `text`, as which `tojson(ensure_ascii=true)` writes a character.
fn parse_unicode_escape(text: &str) -> Option<u32> {
    u32::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok()
}
