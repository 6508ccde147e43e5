//! The number that a text gives as its answer.
//!
//! A marker wins: the first `####`, else the first `\boxed{`, else the first "answer is", else the first "answer:". It
//! is the first because small models run on into questions of their own. Without one, the answer is the last number.
//!
//! A number is kept as a formula that [`expression`] reads, so that none of its digits is lost.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::expression;

pub fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a valid pattern")
}

/// After each marker, the stretch that holds the answer. Headings and openings also use `####` and "answer:", so
/// those count only if their line goes on with a number and at most its unit.
static MARKERS: LazyLock<[Regex; 4]> = LazyLock::new(|| {
    let alone = r"[\s*]*([-+$€£]*\.?[0-9](?:[0-9,./ ]|[eE][-+]?[0-9]|\^[-0-9{][-+0-9{} ]*)*)(?:%|[a-z]+(?: [a-z]+)?)?[.*\r ]*(?m:$)";
    let boxed = r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)";
    let stated =
        r"(?i)answer is(?-u:\b)(?:[\s:*$]|\\[\[(])*((?:[^.,;\n]|[.,]\S)*?)(?:[.,;]\s|[.,;]?$|\n| because | since )";
    [&format!("####{alone}"), boxed, stated, &format!(r"(?i:answer)\**:{alone}")].map(regex)
});

/// Word boundaries are those of ASCII, since Chinese and Thai put no space between a number and a word.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    let whole = r"(?: [0-9]{1,3} (?: ,[0-9]{3} )+ (?-u:\b) | [0-9]+ )";
    let power = r"(?: \^ (?: -?[0-9]+ | \{-?[0-9]+\} | \(-?[0-9]+\) ) )";
    let scale = format!(r"(?: [eE][-+]?[0-9]+ (?-u:\b) | ×10{power} | {power} )");
    regex(&format!(
        r"(?x) (?<minus> -[$€£]? )?
        (?<value> (?: {whole} (?: \.[0-9]+ )? | (?-u:\B)\.[0-9]+ ) {scale}? )
        (?: (?: \x20 (?<numerator> [0-9]+ ) )? / (?<denominator> {whole} (?: \.[0-9]+ )? {scale}? ) )?"
    ))
});

/// Digits in groups of three. A plain space may also part two numbers, unless there are several such or a 0 follows.
static SPACED: LazyLock<Regex> = LazyLock::new(|| regex(r"(?-u:\b)[0-9]{1,3}(?:(?: [0-9]{3}){2,}| 0[0-9]{2})(?-u:\b)"));

/// With the spaces around it. Any other space parts two numbers.
static OPERATOR: LazyLock<Regex> = LazyLock::new(|| regex(r" *([-+*/×·]|\\times|\\cdot|\\div) *"));

/// Applied in order, to leave only what [`NUMBER`] reads.
static SPELLINGS: LazyLock<Vec<(Regex, &str)>> = LazyLock::new(|| {
    let rules = [
        (r"([0-9]) *(\\[dt]?frac|[½¼¾])", "$1 $2"),
        (r"\\[dt]frac", r"\frac"),
        (r"(^|[^/^])\\frac\{(-?[0-9]+)\}\{([0-9]+)\}", "$1$2/$3"),
        ("½", "1/2"),
        ("¼", "1/4"),
        ("¾", "3/4"),
        ("[−–]", "-"),
        (r"\{,\}|,\\!", ","),
        (r"\\,|[\u{202f}\u{2009}]", ""),
        (r" *(?:[x*×·]|\\times|\\cdot) *10\^", "×10^"),
        (r"([A-Za-z]\}?)\^\{?[23]\}?", "$1"),
        (r"\\\$", "$$"),
        (r"\.{2,}", " ; "),
    ];
    rules.map(|(pattern, with)| (regex(pattern), with)).into()
});

/// `text` after each replacement in turn.
pub fn respell(text: &str, rules: &[(Regex, &str)]) -> String {
    rules.iter().fold(text.to_owned(), |text, (pattern, with)| pattern.replace_all(&text, *with).into_owned())
}

pub fn find(text: &str) -> Option<String> {
    let text = respell(text, &SPELLINGS);
    let text = SPACED.replace_all(&text, |digits: &Captures| digits[0].replace(' ', ""));
    for marker in MARKERS.iter() {
        for groups in marker.captures_iter(&text) {
            let result = groups[1].rsplit('=').next().unwrap_or_default();
            if let Some(first) = numbers(result).next() {
                let is_boxed = groups[0].starts_with(r"\boxed");
                return Some(as_formula(result, is_boxed).unwrap_or(first));
            }
        }
    }
    as_formula(&text, false).or_else(|| numbers(&text).last())
}

/// Whether two numbers that [`find`] gave have exactly the same value.
pub fn equal(a: &str, b: &str) -> bool {
    a == b || expression::equal(a, b)
}

/// All of `text`, if it is one formula such as `2^{64} - 1`. Outside a box, "3-4" and "5!" are prose.
fn as_formula(text: &str, is_boxed: bool) -> Option<String> {
    if !is_boxed && !text.contains(['^', '\\']) {
        return None;
    }
    let formula = text.trim_matches(|c: char| c.is_whitespace() || c == '$');
    let formula = OPERATOR.replace_all(formula, "$1");
    expression::constant(&formula).map(|_| formula.into_owned())
}

fn numbers(text: &str) -> impl Iterator<Item = String> {
    NUMBER.captures_iter(text).filter_map(|groups| {
        // Straight after a term, as in "10-3", a dash is no sign.
        let ends_term = |c: char| c.is_numeric() || c.is_lowercase() || c.is_uppercase() || c == ')';
        let is_negative = groups.name("minus").is_some_and(|minus| !text[..minus.start()].ends_with(ends_term));
        let size = magnitude(&groups)?;
        Some(if is_negative { format!("-{size}") } else { size })
    })
}

fn magnitude(groups: &Captures) -> Option<String> {
    let part = |name| groups.name(name).map(|digits| digits.as_str().replace(',', ""));
    let value = part("value")?;
    let Some(denominator) = part("denominator") else { return Some(value) };
    if denominator.trim_matches(['0', '.']).is_empty() {
        return None;
    }
    let is_below = |numerator: &str| {
        let [above, below] = [numerator, &denominator].map(|digits| digits.trim_start_matches('0'));
        above.len() < below.len() || (above.len() == below.len() && above < below)
    };
    let divisor = if denominator.contains('×') { format!("({denominator})") } else { denominator.clone() };
    Some(match part("numerator") {
        Some(numerator) if is_below(&numerator) => format!("({value}+{numerator}/{divisor})"),
        Some(numerator) => format!("{numerator}/{divisor}"),
        None => format!("{value}/{divisor}"),
    })
}

#[cfg(test)]
mod tests {
    use super::{equal, find};

    fn agree(a: &str, b: &str) -> bool {
        equal(&find(a).unwrap(), &find(b).unwrap())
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
            assert!(agree(text, &f64::to_string(&number)), "{text}: {:?}", find(text));
        }
        assert_eq!(find("no digits"), None);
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
            assert!(agree(text, &f64::to_string(&number)), "{text}: {:?}", find(text));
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
            assert!(agree(number, same) && !agree(number, other), "{number}");
        }
    }
}
