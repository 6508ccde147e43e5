//! Answers to competition problems, in LaTeX. The comparison is strict, and its work is bounded.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::expression;
use super::number::{self, regex};
use super::words::caseless;

const FORMULA: &str = r"\$\$[^$]+\$\$|\$(?:\\\$|[^$\n.]|\.[0-9])+\$|(?s:\\\(.+?\\\)|\\\[.+?\\\])";

static FORMULAS: LazyLock<Regex> = LazyLock::new(|| regex(FORMULA));
/// The rest of the sentence, in which a formula may have lines of its own.
static STATED: LazyLock<Regex> =
    LazyLock::new(|| regex(&format!(r"(?i:answer(?: is\b|\**:))[\s:*]*((?:{FORMULA}|[^.\n]|\.\S)+)")));
static PROSE: LazyLock<Regex> =
    LazyLock::new(|| regex(r"\n|(?:^|\s)[A-Za-z]{2,}\s+[A-Za-z]{2,}|(?:^|\s)(?:is|are|so|So|Thus|get)\b"));
static UNIT: LazyLock<Regex> = LazyLock::new(|| regex(r"^(.*[0-9$})\]*]) +([a-z]{2,})(?:\^[23])?\.?$"));
/// What can stand before the `=` of an answer.
static NAME: LazyLock<Regex> =
    LazyLock::new(|| regex(r"^(?:[A-Za-z]|[A-Z]{2,3}|\\[A-Za-z]+)(?:_\{?\w+\}?|\([a-z]\))?$"));
/// Words after a number that change its meaning.
const NO_UNITS: &str = r"pi|hundred|thousand|million|billion|[ap]\.?m\.?";
/// A whole answer that is one number with separators, and no list.
static THOUSANDS: LazyLock<Regex> = LazyLock::new(|| regex(r"^\s*-?[0-9]{1,3}(?:,[0-9]{3})+(?:\.[0-9]+)?\s*$"));
static LETTERS: LazyLock<Regex> = LazyLock::new(|| regex(r"^[\p{Alphabetic}\p{M}]*$"));
static BARE_BOX: LazyLock<Regex> = LazyLock::new(|| regex(r"^\s*([^\s$]+)"));

/// Applied in order. What they drop does not change an answer.
static SPELLINGS: LazyLock<Vec<(Regex, &str)>> = LazyLock::new(|| {
    let meaningful = format!(r"\\(?:text|mbox|mathrm)\s*\{{\s*({NO_UNITS})\s*\}}");
    let rules = [
        (&meaningful[..], "$1"),
        (r"\*\*", ""),
        (r"\\\\", ";"),
        (r"([0-9])(?:,\\!\s*|\{,\})", "$1"),
        (r"\\(?:left|right|displaystyle|q?quad)\b|\\[!,;: ()\[\]]|\\?[$%]|[~°]|\^\s*\{?\\circ\}?", " "),
        (r"\\[dt]frac", r"\frac"),
        (r"\\text\s*\{\s*(?:and|or)\s*\}|\s(?:and|or)\s", ","),
        (r"([^\s(=,])\s*\\(?:text|mbox|mathrm)\s*\{\s*[A-Za-z][A-Za-z ./]*\}(?:\^\{?[23]\}?)?\s*$", "$1"),
        (r"\\(?:text|textbf|mbox|mathrm|mathbf)\s*\{([^{}]*)\}", "$1"),
        (r"([0-9]) +([0-9]+)/([0-9]+)", r"$1\frac{$2}{$3}"),
    ];
    rules.map(|(pattern, with)| (regex(pattern), with)).into()
});

/// Applied in order, after those and [`THOUSANDS`].
static SYMBOLS: LazyLock<Vec<(Regex, &str)>> = LazyLock::new(|| {
    let rules = [
        (r"_\{([0-9]+)\}", "_$1"),
        (r"\\(?:begin|end)\{[pb]matrix\}", "|"),
        ("−", "-"),
        ("π", r"\pi"),
        (r"√([0-9]+)", r"\sqrt{$1}"),
        ("√", r"\sqrt"),
        (r"\s|\.\s*$", ""),
        (r"\+\\infty", r"\infty"),
    ];
    rules.map(|(pattern, with)| (regex(pattern), with)).into()
});

/// The last box, else what follows the last "answer is", else the text if it is only a formula, else its last
/// formula or number.
pub fn find(text: &str) -> Option<String> {
    let text = &without_unclosed_formulas(text);
    let answer = boxed(text).map(str::to_owned).or_else(|| match STATED.captures_iter(text).last() {
        Some(groups) => {
            let first_formula = || FORMULAS.find(&groups[1]).map(|formula| formula.as_str().to_owned());
            bare(&groups[1]).or_else(first_formula).or_else(|| number::find(&groups[0]))
        }
        None => bare(text).or_else(|| match FORMULAS.find_iter(text).last() {
            Some(formula) => number::find(&text[formula.end()..]).or(Some(formula.as_str().to_owned())),
            None => number::find(text),
        }),
    });
    answer.filter(|answer| !plain(answer).is_empty())
}

/// The text with spaces for each `\(` and `\[` that nothing closes. A search would run from each of them to the end.
fn without_unclosed_formulas(text: &str) -> String {
    let mut text = text.to_owned();
    for (open, close) in [(r"\(", r"\)"), (r"\[", r"\]")] {
        let unclosed = text.split_off(text.rfind(close).unwrap_or(0));
        // In a matrix, `\\` ends a row, whatever follows it.
        text += &unclosed.replace(&format!(r"\{open}"), &format!(r"\\ {}", &open[1..])).replace(open, " ");
    }
    text
}

/// The text less any unit, unless it is prose.
fn bare(text: &str) -> Option<String> {
    let text = text.trim();
    let counted =
        UNIT.captures(text).filter(|groups| !NO_UNITS.split('|').chain(["am", "pm"]).any(|word| word == &groups[2]));
    (!PROSE.is_match(&FORMULAS.replace_all(text, "0")))
        .then(|| counted.map_or_else(|| text.to_owned(), |groups| groups[1].to_owned()))
}

/// The content of the last box.
pub fn boxed(text: &str) -> Option<&str> {
    let after = |command: &str| text.rfind(command).map(|start| start + command.len());
    let rest = text[after(r"\boxed").max(after(r"\fbox"))?..].trim_start();
    match rest.strip_prefix('{') {
        // A stop string may have cut off the closing brace.
        Some(inner) => closed(inner).or(Some(inner).filter(|inner| !PROSE.is_match(inner))),
        None => Some(BARE_BOX.captures(rest)?.get(1)?.as_str()),
    }
}

/// The text before the first brace that closes one which it did not open.
fn closed(text: &str) -> Option<&str> {
    let mut depth = 0;
    let end = text.find(|c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth < 0
    });
    end.map(|end| &text[..end])
}

fn plain(answer: &str) -> String {
    let answer = number::respell(answer, &SPELLINGS);
    let answer = THOUSANDS.replace(&answer, |number: &Captures| number[0].replace(',', ""));
    number::respell(&answer, &SYMBOLS)
}

/// Answers that are too long to work out are equal only if they are written alike.
pub fn equal(answer: &str, target: &str) -> bool {
    let (answer, target) = (plain(answer), plain(target));
    let are_tractable = expression::is_tractable(&answer) && expression::is_tractable(&target);
    !target.is_empty() && (answer == target || (are_tractable && same_sets(&answer, &target)))
}

/// Solutions, which may come in any order, in braces or not, and with `\pm`.
fn same_sets(a: &str, b: &str) -> bool {
    let members = |text: &str| -> Vec<String> {
        let text = text.strip_prefix(r"\{").and_then(|text| text.strip_suffix(r"\}")).unwrap_or(text);
        let signed = |member: &str| {
            if member.contains(r"\pm") {
                ["+", "-"].map(|sign| member.replace(r"\pm", sign)).into()
            } else {
                vec![member.to_owned()]
            }
        };
        split(text, ",").into_iter().flat_map(signed).collect()
    };
    in_any_order(members(a), members(b))
}

fn in_any_order<S: AsRef<str>>(a: Vec<S>, mut b: Vec<S>) -> bool {
    let mut pair_off =
        |own: &S| b.iter().position(|other| same(own.as_ref(), other.as_ref())).map(|index| b.swap_remove(index));
    a.iter().all(|own| pair_off(own).is_some()) && b.is_empty()
}

fn same(a: &str, b: &str) -> bool {
    let in_order = |a: Vec<&str>, b: Vec<&str>| a.len() == b.len() && a.into_iter().zip(b).all(|(a, b)| same(a, b));
    let both =
        |mark| Some([a, b].map(|text| split(text, mark))).filter(|parts| parts.iter().any(|parts| parts.len() > 1));
    if a == b || word(a).is_some_and(|own| Some(own) == word(b)) {
        return true;
    }
    if let Some([a, b]) =
        both("=").or(both(r"\in")).filter(|sides| sides.iter().flatten().all(|side| !side.starts_with("fty")))
    {
        // "x = 5" and "5" are the same answer.
        return match (&a[..], &b[..]) {
            ([name, .., value], [other]) | ([other], [name, .., value]) => NAME.is_match(name) && same(value, other),
            _ => in_order(a, b),
        };
    }
    if let Some([a, b]) = both(r"\cup") {
        return in_any_order(a, b);
    }
    if let Some([a, b]) = both(";").or(both("&")).or(both(",")) {
        return in_order(a, b);
    }
    match [a, b].map(bracketed) {
        [Some((ends, a)), Some((other_ends, b))] => ends == other_ends && same(a, b),
        _ => expression::equal(a, b),
    }
}

/// A word or an option's letter, in lower case. A lone letter is a variable, whose case matters.
fn word(text: &str) -> Option<String> {
    let bare = text.trim_start_matches('(').trim_end_matches(')');
    let is_word = LETTERS.is_match(bare) && (bare.chars().count() > 1 || bare.chars().all(|c| c.is_ascii_uppercase()));
    is_word.then(|| caseless(bare))
}

/// The brackets and the content of a tuple, an interval or a matrix.
fn bracketed(text: &str) -> Option<([char; 2], &str)> {
    let inner = text.strip_prefix(['(', '[', '|'])?.strip_suffix([')', ']', '|'])?;
    inner.contains([',', ';', '&']).then_some(([text.chars().next()?, text.chars().next_back()?], inner))
}

/// At each `mark` that no bracket encloses.
fn split<'a>(text: &'a str, mark: &str) -> Vec<&'a str> {
    let (mut parts, mut start, mut depth, mut in_matrix) = (Vec::new(), 0, 0, false);
    for (index, c) in text.char_indices() {
        depth += i32::from("([{".contains(c)) - i32::from(")]}".contains(c));
        in_matrix ^= c == '|';
        if depth == 0 && !in_matrix && index >= start && text[index..].starts_with(mark) {
            parts.push(&text[start..index]);
            start = index + mark.len();
        }
    }
    parts.push(&text[start..]);
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_answer_is_found_where_people_put_it() {
        for (text, answer) in [
            (r"First \boxed{1}, but then $\boxed{\frac{1}{2}}$.", Some(r"\frac{1}{2}")),
            (r"So $\boxed 7$.", Some("7")),
            ("The answer is: 2.5. I hope so.", Some("2.5")),
            (r"The answer is $\sqrt{2}$ and no more", Some(r"$\sqrt{2}$")),
            ("The answer is:\n\\[\n3.5\n\\]\nDone 2", Some("\\[\n3.5\n\\]")),
            (r"So we get \(2\sqrt{3}\).", Some(r"\(2\sqrt{3}\)")),
            ("Let $x$ be the number. Solving gives 12.", Some("12")),
            ("The answer is 90 degrees.", Some("90")),
            ("The answer is 5 million.", Some("5 million")),
            (r"\boxed{7", Some("7")),
            (r"x^2 + 1", Some("x^2 + 1")),
            ("There are 3 ways, so we get 12 in all", Some("12")),
            ("I do not know", None),
            (r"\boxed{}", None),
        ] {
            assert_eq!(find(text).as_deref(), answer, "{text}");
        }
    }

    #[test]
    fn spellings_of_one_answer_are_equal() {
        for (a, b) in [
            ("0.5", r"\dfrac12"),
            ("3/4", r"\frac 34"),
            ("1,234,567", r"1,\! 234,\! 567"),
            (r"\$18.90", "18.9"),
            ("45", r"45^{\circ}"),
            ("12", r"12\mbox{ cm}^2"),
            ("2 1/4", r"2\frac{1}{4}"),
            ("2.25", r"2\frac14"),
            (r"\frac{1}{\sqrt2}", r"\frac{\sqrt{2}}{2}"),
            (r"\sqrt[3]{8}\cdot\pi", "2π"),
            ("x = 4", "4"),
            ("y=1+2x", "y = 2x + 1"),
            ("(x+1)(x-1)", "x^2 - 1"),
            ("3i+2", "2 + 3i"),
            ("4, -1", r"\{-1,4\}"),
            (r"2-\sqrt3 \text{ or } 2+\sqrt3", r"2 \pm \sqrt{3}"),
            ("(0.5,-1)", r"\left( \frac{1}{2}, -1 \right)"),
            (r"[4,\infty)\cup(-\infty,0.5)", r"(-\infty, \frac12) \cup [4, \infty)"),
            ("[1,2]", r"x \in [1,2]"),
            (r"\begin{bmatrix}0.5\\2\end{bmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"),
            ("D", r"\text{(D)}"),
            ("West", r"\text{west}"),
            ("101_{2}", "101_2"),
            ("12**", r"\(12\)"),
            (r"5\text{ km/h}", r"5\text{ m}"),
            (r"\theta = 30", "30"),
            ("f(x) = x+1", "1+x"),
            ("x_1 = 3+4 = 7", "7"),
            (r"(2,+\infty)", r"(2,\infty)"),
            (r"\text{No}", "no"),
            (r"\sqrt[3]{-8}", "-2"),
            ("√12", r"2\sqrt3"),
        ] {
            assert!(equal(a, b) && equal(b, a), "{a} and {b}");
        }
    }

    #[test]
    fn rational_values_are_exact_and_others_are_compared_by_their_size() {
        let long = format!("1{}", "0".repeat(1000));
        for (value, same, other) in [
            ("2^{53}+1", "9007199254740993", "2^{53}"),
            ("10^{30}+1", "1,000,000,000,000,000,000,000,000,000,001", "10^{30}"),
            ("10^{1000}", &long, "10^{1000}-1"),
            ("1e-20", "10^{-20}", "2e-20"),
            (r"1\times10^{-400}", "0.1^{400}", "0"),
            (r"\frac{1}{3^{40}}", "3^{-40}", r"\frac{1}{3^{40}+1}"),
            (r"\frac13", "2/6", "0.3333333333333333"),
            ("25!", "15511210043330985984000000", "15511210043330985984000001"),
            (r"\frac{100!}{98!}", "9900", "9901"),
            ("2^{2^{10}}", "4^{512}", "2^{1024}+1"),
            ("(-1)^{10^{30}+1}", "-1", "1"),
            (r"\sqrt{10^{200}}+1", "10^{100}+1", "10^{100}"),
            (r"(8/27)^{-2/3}", "2.25", "2.2500000000000000000001"),
            ("x+10^{30}", "10^{30}+x", "x+10^{30}+1"),
            ("2e-1", "-1+2e", "2e+1"),
            (r"\sqrt2", r"2^{0.5}", "1.4142135623730951"),
            (r"(2^{64}+1)\pi", r"2^{64}\pi+\pi", r"2^{64}\pi"),
            (r"10^{-400}\sqrt8", r"2\sqrt2/10^{400}", r"10^{-400}\sqrt7"),
            (r"(1+\sqrt2)^2", r"3+2\sqrt2", "0"),
            (r"2^x\cdot2^x", "4^x", "2^x"),
        ] {
            assert!(equal(value, same) && equal(same, value), "{value} and {same}");
            assert!(!equal(value, other) && !equal(other, value), "{value} and {other}");
        }
        assert!(equal(&find("So we get 1/3 of it").unwrap(), r"\frac13"));
        for vast in
            ["99999999!", "2^{10^{30}}", r"\pi^{10^{30}}", "2^{-10^{18}}", r"\sqrt[10^{9}]{-2}", "0^{-1}", "0.5!"]
        {
            assert!(!equal(vast, "1") && !equal(vast, "0"), "{vast}");
        }
    }

    #[test]
    fn near_misses_are_not() {
        for (a, b) in [
            ("5", "500"),
            ("0.05", "5"),
            ("-3", "3"),
            ("0.333", r"\frac13"),
            ("123456789012345678", "123456789012345679"),
            ("0.0000001", "0.0000002"),
            ("(1,2)", "(2,1)"),
            ("(1,2]", "(1,2)"),
            ("1,2", "1,2,2"),
            ("12", "1,2"),
            ("2", r"\pm 2"),
            ("x=5", "y=5"),
            ("2x=5", "5"),
            (r"5\text{ million}", "5"),
            (r"5\text{ a.m.}", r"5\text{ p.m.}"),
            ("2x", "2y"),
            ("3r", "3R"),
            ("ω", "Ω"),
            (r"\text{east}", r"\text{seat}"),
            ("1/0", "2/0"),
            ("9^{9^{9^9}}", "8^{9^{9^9}}"),
            ("", ""),
        ] {
            assert!(!equal(a, b) && !equal(b, a), "{a} and {b}");
        }
        for flood in ["(", "{", "-", "2^", r"\sqrt", "(1,", "é="] {
            assert!(!equal(&flood.repeat(100_000), "1") && !equal(&flood.repeat(70), "1"));
        }
    }
}
