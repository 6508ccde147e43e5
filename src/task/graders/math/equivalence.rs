//! Decides whether two LaTeX answers are the same: numbers, formulas, equations, sets, tuples, intervals and matrices.
//!
//! The comparison is strict, so a rounded value does not equal an exact one.

use std::sync::LazyLock;

use regex::Regex;

use super::expression;
use super::normalize::normalize;
use crate::task::graders::patterns::regex;
use crate::task::graders::words::case_fold;

/// Matches what can stand before the `=` of an answer, such as `x`, `AB`, `\theta`, `x_1` or `f(x)`.
static VARIABLE_NAME: LazyLock<Regex> =
    LazyLock::new(|| regex(r"^(?:[A-Za-z]|[A-Z]{2,3}|\\[A-Za-z]+)(?:_\{?\w+\}?|\([a-z]\))?$"));

static ONLY_LETTERS: LazyLock<Regex> = LazyLock::new(|| regex(r"^[\p{Alphabetic}\p{M}]*$"));

/// Returns whether `answer` means the same as `target`.
///
/// Answers that are too long to evaluate are equivalent only if their canonical spellings are equal.
pub fn is_equivalent(answer: &str, target: &str) -> bool {
    let answer = normalize(answer);
    let target = normalize(target);
    if target.is_empty() {
        return false;
    }
    if answer == target {
        return true;
    }
    expression::is_tractable(&answer)
        && expression::is_tractable(&target)
        && match_in_any_order(&solutions(&answer), solutions(&target))
}

/// Splits a list of solutions, which may be in braces. One with `\pm` stands for two.
fn solutions(text: &str) -> Vec<String> {
    let list = text.strip_prefix(r"\{").and_then(|text| text.strip_suffix(r"\}")).unwrap_or(text);
    let mut solutions = Vec::new();
    for solution in split_top_level(list, ",") {
        if solution.contains(r"\pm") {
            solutions.push(solution.replace(r"\pm", "+"));
            solutions.push(solution.replace(r"\pm", "-"));
        } else {
            solutions.push(solution.to_owned());
        }
    }
    solutions
}

/// Returns whether each item of `left` pairs off with a different item of `right`, and none is left over.
fn match_in_any_order<S: AsRef<str>>(left: &[S], mut right: Vec<S>) -> bool {
    for item in left {
        let Some(index) = right.iter().position(|other| is_same(item.as_ref(), other.as_ref())) else { return false };
        right.swap_remove(index);
    }
    right.is_empty()
}

fn match_in_order(left: &[&str], right: &[&str]) -> bool {
    left.len() == right.len() && left.iter().zip(right).all(|(left, right)| is_same(left, right))
}

/// Compares two normalised answers, splitting them at the loosest operator that either has.
fn is_same(left: &str, right: &str) -> bool {
    if left == right || as_word(left).is_some_and(|word| Some(word) == as_word(right)) {
        return true;
    }
    let split_at = |separator| SplitPair::new(left, right, separator);
    if let Some(sides) = split_at("=").or_else(|| split_at(r"\in"))
        && !sides.cuts_infinity()
    {
        return match (&sides.left[..], &sides.right[..]) {
            // "x = 5" and "5" are the same answer.
            ([name, .., value], [other]) | ([other], [name, .., value]) => {
                VARIABLE_NAME.is_match(name) && is_same(value, other)
            }
            _ => match_in_order(&sides.left, &sides.right),
        };
    }
    if let Some(sets) = split_at(r"\cup") {
        return match_in_any_order(&sets.left, sets.right);
    }
    // These separate the rows of a matrix, its columns, and the elements of a tuple.
    if let Some(elements) = [";", "&", ","].into_iter().find_map(split_at) {
        return match_in_order(&elements.left, &elements.right);
    }
    if let Some(left) = Bracketed::parse(left)
        && let Some(right) = Bracketed::parse(right)
    {
        return left.open == right.open && left.close == right.close && is_same(left.content, right.content);
    }
    expression::is_equal(left, right)
}

/// Two answers, each split at the same separator.
struct SplitPair<'a> {
    left: Vec<&'a str>,
    right: Vec<&'a str>,
}

impl<'a> SplitPair<'a> {
    /// Returns `None` if neither answer has the separator outside its brackets.
    fn new(left: &'a str, right: &'a str, separator: &str) -> Option<Self> {
        let pair = Self { left: split_top_level(left, separator), right: split_top_level(right, separator) };
        (pair.left.len() > 1 || pair.right.len() > 1).then_some(pair)
    }

    /// Returns whether a split at `\in` has cut an `\infty` in two.
    fn cuts_infinity(&self) -> bool {
        self.left.iter().chain(&self.right).any(|part| part.starts_with("fty"))
    }
}

/// A tuple, an interval or a matrix.
struct Bracketed<'a> {
    open: char,
    content: &'a str,
    close: char,
}

impl<'a> Bracketed<'a> {
    /// Returns `None` unless `text` is in brackets and has several elements.
    fn parse(text: &'a str) -> Option<Self> {
        let content = text.strip_prefix(['(', '[', '|'])?.strip_suffix([')', ']', '|'])?;
        if !content.contains([',', ';', '&']) {
            return None;
        }
        Some(Self { open: text.chars().next()?, content, close: text.chars().next_back()? })
    }
}

/// Returns `text` case-folded if it is a word or the capital letter of an option.
///
/// Any other lone letter is a variable, whose case matters.
fn as_word(text: &str) -> Option<String> {
    let letters = text.trim_start_matches('(').trim_end_matches(')');
    let is_variable = letters.chars().count() == 1 && !letters.chars().all(|c| c.is_ascii_uppercase());
    if is_variable || !ONLY_LETTERS.is_match(letters) {
        return None;
    }
    Some(case_fold(letters))
}

/// Splits `text` at each `separator` that is outside all brackets and matrices.
fn split_top_level<'a>(text: &'a str, separator: &str) -> Vec<&'a str> {
    let mut parts = Vec::new();
    let mut part_start = 0;
    let mut depth = 0_i32;
    let mut is_in_matrix = false;
    for (index, c) in text.char_indices() {
        match c {
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth -= 1,
            '|' => is_in_matrix = !is_in_matrix,
            _ => {}
        }
        if depth == 0 && !is_in_matrix && index >= part_start && text[index..].starts_with(separator) {
            parts.push(&text[part_start..index]);
            part_start = index + separator.len();
        }
    }
    parts.push(&text[part_start..]);
    parts
}
