//! The number that a text gives as its answer.
//!
//! A marker wins: the first `####`, else the first `\boxed{`, else the first "answer is", else the first "answer:". It
//! is the first because small models run on into questions of their own. Without one, the answer is the last number.

use std::sync::LazyLock;

use regex::{Captures, Regex};

pub fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a valid pattern")
}

/// After each marker, the stretch that holds the answer. Headings and openings also use `####` and "answer:", so
/// those count only if their line goes on with a number and at most its unit.
static MARKERS: LazyLock<[Regex; 4]> = LazyLock::new(|| {
    let alone = r"[\s*]*([-+$€£]*\.?[0-9][0-9,./ ]*)(?:%|[a-z]+(?: [a-z]+)?)?[.*\r ]*(?m:$)";
    let stated = r"(?i)answer is\b(?:[\s:*$]|\\[\[(])*((?:[^.,;\n]|[.,]\S)*?)(?:[.,;]\s|[.,;]?$|\n| because | since )";
    [&format!("####{alone}"), r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*)", stated, &format!(r"(?i:answer)\**:{alone}")]
        .map(regex)
});

static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    let whole = r"(?: [0-9]{1,3} (?: ,[0-9]{3} )+ \b | [0-9]+ )";
    regex(&format!(
        r"(?x) (?<minus> -[$€£]? )?
        (?<value> {whole} (?: \.[0-9]+ )? (?: [eE][-+]?[0-9]+ \b )? | \B\.[0-9]+ )
        (?: (?: \x20 (?<numerator> [0-9]+ ) )? / (?<denominator> {whole} ) )?"
    ))
});

/// Applied in order, to leave only what [`NUMBER`] reads.
static SPELLINGS: LazyLock<Vec<(Regex, &str)>> = LazyLock::new(|| {
    let rules = [
        (r"([0-9]) *(\\[dt]?frac|[½¼¾])", "$1 $2"),
        (r"\\[dt]?frac\{(-?[0-9]+)\}\{([0-9]+)\}", "$1/$2"),
        ("½", "1/2"),
        ("¼", "1/4"),
        ("¾", "3/4"),
        ("[−–]", "-"),
        (r"\{,\}|,\\!", ","),
        (r"\\,|[\u{202f}\u{2009}]", ""),
        // A plain space may also part two numbers, unless there are several such or a 0 follows.
        (r"\b([0-9]{1,3}) (?:([0-9]{3}) ([0-9]{3})(?: ([0-9]{3}))?|(0[0-9]{2}))\b", "$1$2$3$4$5"),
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

pub fn find(text: &str) -> Option<f64> {
    let text = respell(text, &SPELLINGS);
    let mut marked = MARKERS.iter().flat_map(|marker| marker.captures_iter(&text)).filter_map(|groups| groups.get(1));
    let after_marker = marked.find_map(|stretch| numbers(stretch.as_str().rsplit('=').next()?).next());
    after_marker.or_else(|| numbers(&text).last())
}

fn numbers(text: &str) -> impl Iterator<Item = f64> {
    NUMBER.captures_iter(text).filter_map(|groups| {
        // Straight after a term, as in "10-3", a dash is no sign.
        let is_sign = |minus: regex::Match| !text[..minus.start()].ends_with(|c: char| c.is_alphanumeric() || c == ')');
        let size = magnitude(&groups).filter(|size| size.is_finite())?;
        Some(if groups.name("minus").is_some_and(is_sign) { -size } else { size })
    })
}

fn magnitude(groups: &Captures) -> Option<f64> {
    let part = |name| groups.name(name).and_then(|digits| digits.as_str().replace(',', "").parse::<f64>().ok());
    let value = part("value")?;
    Some(match (part("numerator"), part("denominator")) {
        (Some(numerator), Some(denominator)) if numerator < denominator => {
            (value * denominator + numerator) / denominator
        }
        (Some(numerator), Some(denominator)) => numerator / denominator,
        (None, Some(denominator)) => value / denominator,
        (_, None) => value,
    })
}

#[cfg(test)]
mod tests {
    use super::find;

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
        ] {
            assert_eq!(find(text), Some(number), "{text}");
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
            assert_eq!(find(text), Some(number), "{text}");
        }
    }
}
