//! Extracts the number that a text gives as its answer, as GSM8K-style tasks need.
//!
//! A marked answer wins: the first `####`, else the first `\boxed{`, else the first "answer is", else the first
//! "answer:". The first one counts because small models run on into questions of their own. Without a marker, the
//! answer is the last number.
//!
//! A number is kept as a formula that [`expression`] can evaluate, so that none of its digits is lost.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::expression;
use crate::task::graders::patterns::{Rewrite, apply_rewrites, regex};

/// The markers of an answer, from the strongest to the weakest. The group `answer` holds the text after the marker.
///
/// Headings and introductions also use `####` and "answer:", so those two count only if the rest of their line is a
/// number and at most its unit.
static ANSWER_MARKERS: LazyLock<[Regex; 4]> = LazyLock::new(|| {
    let only_a_number = r"[\s*]*(?<answer>[-+$€£]*\.?[0-9](?:[0-9,./ ]|[eE][-+]?[0-9]|\^[-0-9{][-+0-9{} ]*)*)(?:%|[a-z]+(?: [a-z]+)?)?[.*\r ]*(?m:$)";
    [
        regex(&format!("####{only_a_number}")),
        regex(r"\\boxed\s*\{(?<answer>(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)"),
        regex(
            r"(?i)answer is(?-u:\b)(?:[\s:*$]|\\[\[(])*(?<answer>(?:[^.,;\n]|[.,]\S)*?)(?:[.,;]\s|[.,;]?$|\n| because | since )",
        ),
        regex(&format!(r"(?i:answer)\**:{only_a_number}")),
    ]
});

/// Matches a decimal, a fraction or a mixed number, with an optional sign and exponent.
///
/// The word boundaries are those of ASCII, since Chinese and Thai put no space between a number and a word.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    let integer = r"(?: [0-9]{1,3} (?: ,[0-9]{3} )+ (?-u:\b) | [0-9]+ )";
    let power = r"(?: \^ (?: -?[0-9]+ | \{-?[0-9]+\} | \(-?[0-9]+\) ) )";
    let exponent = format!(r"(?: [eE][-+]?[0-9]+ (?-u:\b) | ×10{power} | {power} )");
    regex(&format!(
        r"(?x) (?<minus> -[$€£]? )?
        (?<value> (?: {integer} (?: \.[0-9]+ )? | (?-u:\B)\.[0-9]+ ) {exponent}? )
        (?: (?: \x20 (?<numerator> [0-9]+ ) )? / (?<denominator> {integer} (?: \.[0-9]+ )? {exponent}? ) )?"
    ))
});

/// Matches a number whose digits are grouped in threes by spaces.
///
/// A space may also separate two numbers, so it counts only if there are several such groups or a 0 follows it.
static SPACE_GROUPED_DIGITS: LazyLock<Regex> =
    LazyLock::new(|| regex(r"(?-u:\b)[0-9]{1,3}(?:(?: [0-9]{3}){2,}| 0[0-9]{2})(?-u:\b)"));

/// Matches an operator with the spaces around it. Any other space separates two numbers.
static SPACED_OPERATOR: LazyLock<Regex> = LazyLock::new(|| regex(r" *([-+*/×·]|\\times|\\cdot|\\div) *"));

/// Rewrites the ways in which people spell numbers to those that [`NUMBER`] matches.
static SPELLING_REWRITES: LazyLock<Vec<Rewrite>> = LazyLock::new(|| {
    vec![
        // Mixed numbers and fractions.
        Rewrite::new(r"([0-9]) *(\\[dt]?frac|[½¼¾])", "$1 $2"),
        Rewrite::new(r"\\[dt]frac", r"\frac"),
        Rewrite::new(r"(^|[^/^])\\frac\{(-?[0-9]+)\}\{([0-9]+)\}", "$1$2/$3"),
        Rewrite::new("½", "1/2"),
        Rewrite::new("¼", "1/4"),
        Rewrite::new("¾", "3/4"),
        Rewrite::new("[−–]", "-"),
        // Thousands separators.
        Rewrite::new(r"\{,\}|,\\!", ","),
        Rewrite::new(r"\\,|[\u{202f}\u{2009}]", ""),
        // Scientific notation.
        Rewrite::new(r" *(?:[x*×·]|\\times|\\cdot) *10\^", "×10^"),
        // The exponent of a unit such as m^2 is not a number of its own.
        Rewrite::new(r"([A-Za-z]\}?)\^\{?[23]\}?", "$1"),
        Rewrite::new(r"\\\$", "$$"),
        // An ellipsis is not a decimal point.
        Rewrite::new(r"\.{2,}", " ; "),
    ]
});

/// Returns the number that `text` gives as its answer, as a formula.
pub fn extract_answer(text: &str) -> Option<String> {
    let text = apply_rewrites(text, &SPELLING_REWRITES);
    let text =
        SPACE_GROUPED_DIGITS.replace_all(&text, |digits: &Captures| digits.get_match().as_str().replace(' ', ""));
    for marker in ANSWER_MARKERS.iter() {
        for captures in marker.captures_iter(&text) {
            // The answer in a calculation such as "3 + 4 = 7" is its result.
            let result = captures["answer"].rsplit('=').next().unwrap_or_default();
            let Some(first_number) = find_numbers(result).next() else { continue };
            let is_boxed = captures.get_match().as_str().starts_with(r"\boxed");
            if (is_boxed || has_formula_syntax(result))
                && let Some(formula) = as_formula(result)
            {
                return Some(formula);
            }
            return Some(first_number);
        }
    }
    if has_formula_syntax(&text)
        && let Some(formula) = as_formula(&text)
    {
        return Some(formula);
    }
    find_numbers(&text).last()
}

/// Returns whether two results of [`extract_answer`] have exactly the same value.
pub fn is_equal(a: &str, b: &str) -> bool {
    a == b || expression::is_equal(a, b)
}

/// Returns whether a text outside a `\boxed` may be a formula. There, "3-4" and "5!" are prose.
fn has_formula_syntax(text: &str) -> bool {
    text.contains(['^', '\\'])
}

/// Returns the whole of `text` without its spaces, if it is one formula without variables, such as `2^{64} - 1`.
fn as_formula(text: &str) -> Option<String> {
    let formula = text.trim_matches(|c: char| c.is_whitespace() || c == '$');
    let formula = SPACED_OPERATOR.replace_all(formula, "$1");
    expression::evaluate_constant(&formula)?;
    Some(formula.into_owned())
}

/// Returns each number in `text`, as a formula.
fn find_numbers(text: &str) -> impl Iterator<Item = String> {
    NUMBER.captures_iter(text).filter_map(|captures| {
        // A dash straight after a term, as in "10-3", is not a sign.
        let ends_term = |c: char| c.is_numeric() || c.is_lowercase() || c.is_uppercase() || c == ')';
        let is_negative = captures.name("minus").is_some_and(|minus| !text[..minus.start()].ends_with(ends_term));
        let magnitude = magnitude(&captures)?;
        Some(if is_negative { format!("-{magnitude}") } else { magnitude })
    })
}

/// Returns a match of [`NUMBER`] as a formula without its sign, or `None` if it divides by zero.
fn magnitude(captures: &Captures) -> Option<String> {
    let group = |name| captures.name(name).map(|digits| digits.as_str().replace(',', ""));
    let value = group("value")?;
    let Some(denominator) = group("denominator") else { return Some(value) };
    if denominator.trim_matches(['0', '.']).is_empty() {
        return None;
    }
    let divisor = if denominator.contains('×') { format!("({denominator})") } else { denominator.clone() };
    Some(match group("numerator") {
        // "2 1/2" is a mixed number, but "2 5/2" is two numbers, of which the second counts.
        Some(numerator) if is_less(&numerator, &denominator) => format!("({value}+{numerator}/{divisor})"),
        Some(numerator) => format!("{numerator}/{divisor}"),
        None => format!("{value}/{divisor}"),
    })
}

/// Compares two strings of digits as integers of any size.
fn is_less(a: &str, b: &str) -> bool {
    let a = a.trim_start_matches('0');
    let b = b.trim_start_matches('0');
    a.len() < b.len() || (a.len() == b.len() && a < b)
}

#[cfg(test)]
mod tests {
    use super::{extract_answer, is_equal};

    fn give_same_answer(a: &str, b: &str) -> bool {
        is_equal(&extract_answer(a).unwrap(), &extract_answer(b).unwrap())
    }

    #[test]
    fn numbers_are_read_as_people_write_them() {
        for (text, number) in [
            ("1,200", 1200.0),
            ("It costs $70,000.", 70_000.0),
            ("-3", -3.0),
            ("a loss of -$1,250.50", -1250.5),
            ("it fell to −4 degrees", -4.0),
            ("10-3", 3.0),
            ("about .5 litres", 0.5),
            ("and so...5", 5.0),
            ("18.00", 18.0),
            ("3/4", 0.75),
            ("2 1/2 cups", 2.5),
            (r"\boxed{\frac{1}{4}}", 0.25),
            (r"\boxed{\$1{,}200}", 1200.0),
            ("2.5e3", 2500.0),
            ("1, 2,30", 30.0),
            ("25%", 25.0),
            (r"\boxed{2\frac{1}{2}}", 2.5),
            ("2½", 2.5),
            ("–5", -5.0),
            ("24 m^2", 24.0),
            ("1 000 000", 1e6),
            ("in 5 100-dollar bills", 100.0),
            ("3/1,000", 0.003),
            ("-2 1/2", -2.5),
            ("1/2.5", 0.4),
            ("共有1,200个", 1200.0),
            ("气温是-5度", -5.0),
            ("The answer is 5!", 5.0),
        ] {
            assert!(give_same_answer(text, &f64::to_string(&number)), "{text}: {:?}", extract_answer(text));
        }
        assert_eq!(extract_answer("no digits"), None);
    }

    #[test]
    fn a_marker_wins_over_the_last_number() {
        for (text, number) in [
            ("2 + 5 = 7\n#### 7\nQuestion: what is 9 + 1?\n#### 10", 7.0),
            ("#### Step 1\nAdd 2 and 6 to get 8", 8.0),
            (r"so \boxed{12}, in 3 boxes", 12.0),
            ("The answer is 42 apples in 6 bags. Next, 5 = 5.", 42.0),
            ("**Answer:** 3 + 4 = 7", 7.0),
            ("The answer is unclear. Perhaps 9", 9.0),
            ("#### 1. Find the rest\nIt is 18", 18.0),
            ("Answer: 18 eggs.\nQuestion: what is 9 + 1?", 18.0),
            ("Answer: She has 16, and sells 9. She makes $18.", 18.0),
            ("Answer:\n1. She has 16.\nSo she makes $18.", 18.0),
            ("Answer: 16 - 3 = 13 are left.\nShe makes $18.", 18.0),
            ("The answer is 1,800, because 16 - 7 = 9 are sold", 1800.0),
            ("The answer is:\n\\[\n9 + 9 = 18\n\\]\nfor 2 days", 18.0),
            (r"\boxed{\text{\$}18} for 9 eggs", 18.0),
        ] {
            assert!(give_same_answer(text, &f64::to_string(&number)), "{text}: {:?}", extract_answer(text));
        }
    }

    #[test]
    fn numbers_of_any_size_are_compared_exactly() {
        let long = "7".repeat(60_000);
        for (number, same, other) in [
            ("9007199254740993", "9,007,199,254,740,993", "9007199254740992"),
            ("9007199254740993", "The answer is 2^53 + 1.", "#### 2^53"),
            (
                "123456789012345678901234567890",
                "123 456 789 012 345 678 901 234 567 890",
                "123456789012345678901234567891",
            ),
            ("1e-20", "0.00000000000000000001", "2e-20"),
            ("#### 1e-400\nin 2 steps", r"It is 1 \times 10^{-400} m", "0"),
            ("1e400", "10^400", "1e401"),
            ("1/3^40", "1/12157665459056928801", "2/3^40"),
            (r"\boxed{\frac{1}{3^{40}}}", "1/12157665459056928801", "1/12157665459056928802"),
            (r"\boxed{25!}", "15511210043330985984000000", "25"),
            ("1/3", "2/6", "0.3333333333333333"),
            ("1e999999999999", "It is 1e999999999999.", "2e999999999999"),
            (&long, &format!("It is {long}."), &format!("{long}7")),
        ] {
            assert!(give_same_answer(number, same) && !give_same_answer(number, other), "{number}");
        }
    }
}
