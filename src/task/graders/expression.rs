//! The value of a LaTeX formula that has no spaces. Nothing is executed, and the work is linear in its length.

use rand::RngExt;

use crate::random::stream;

/// Rounding error, and no more: 0.333 is not a third.
const TOLERANCE: f64 = 1e-12;

/// Whether both are formulas, and agree at a few values of their variables.
pub fn equal(a: &str, b: &str) -> bool {
    if let (Ok(a), Ok(b)) = (a.parse::<i128>(), b.parse::<i128>()) {
        return a == b;
    }
    // A word is no product of variables.
    let is_word = |text: &str| text.len() > 2 && text.chars().all(char::is_alphabetic);
    let agree = |trial| match [a, b].map(|text| Parser { rest: text, trial }.whole()) {
        [Some(a), Some(b)] => (a - b).abs() <= TOLERANCE * a.abs().max(b.abs()),
        _ => false,
    };
    !is_word(a) && !is_word(b) && (0..3).all(agree)
}

struct Parser<'a> {
    rest: &'a str,
    /// Picks the values of the variables.
    trial: u64,
}

impl Parser<'_> {
    fn whole(mut self) -> Option<f64> {
        self.sum().filter(|value| self.rest.is_empty() && value.is_finite())
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn sum(&mut self) -> Option<f64> {
        let mut value = self.product()?;
        while self.rest.starts_with(['+', '-']) {
            value += self.product()?;
        }
        Some(value)
    }

    fn product(&mut self) -> Option<f64> {
        let mut value = self.signed()?;
        loop {
            if ["*", r"\cdot", r"\times"].iter().any(|mark| self.eat(mark)) {
                value *= self.signed()?;
            } else if self.eat("/") || self.eat(r"\div") {
                value /= self.signed()?;
            } else if self.rest.starts_with(|c: char| c.is_ascii_alphabetic() || r"\({".contains(c)) {
                value *= self.power()?;
            } else {
                return Some(value);
            }
        }
    }

    fn signed(&mut self) -> Option<f64> {
        let sign = if !self.eat("+") && self.eat("-") { -1.0 } else { 1.0 };
        Some(sign * self.power()?)
    }

    fn power(&mut self) -> Option<f64> {
        let base = self.number().or_else(|| self.argument())?;
        if !self.eat("^") {
            return Some(base);
        }
        // In plain text, 2^10 has the exponent 10.
        let sign = if self.eat("-") { -1.0 } else { 1.0 };
        Some(base.powf(sign * self.number().or_else(|| self.argument())?))
    }

    /// With the fraction of a mixed number, as in `2\frac14`.
    fn number(&mut self) -> Option<f64> {
        let (digits, rest) =
            self.rest.split_at(self.rest.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(self.rest.len()));
        let whole: f64 = digits.parse().ok()?;
        self.rest = rest;
        let mut ahead = Parser { rest, trial: self.trial };
        let is_plain = |text: &str| text.chars().all(|c| c.is_ascii_digit() || "{}".contains(c));
        if ahead.eat(r"\frac")
            && let (Some(above), Some(below)) = (ahead.plain_argument(is_plain), ahead.plain_argument(is_plain))
            && above < below
        {
            self.rest = ahead.rest;
            return Some(whole + above / below);
        }
        Some(whole)
    }

    /// An argument whose text, up to its first closing brace, passes `test`.
    fn plain_argument(&mut self, test: fn(&str) -> bool) -> Option<f64> {
        let text = if self.rest.starts_with('{') { self.rest.split('}').next() } else { self.rest.get(..1) };
        test(text?).then(|| self.argument())?
    }

    /// What a command takes: a group, a command, or one character.
    fn argument(&mut self) -> Option<f64> {
        if let Some((_, close)) = [("{", "}"), ("(", ")")].into_iter().find(|(open, _)| self.eat(open)) {
            return self.sum().filter(|_| self.eat(close));
        }
        if self.eat(r"\frac") {
            return Some(self.argument()? / self.argument()?);
        }
        if self.eat(r"\sqrt") || self.eat("sqrt") {
            let degree = if self.eat("[") { self.sum().filter(|_| self.eat("]"))? } else { 2.0 };
            let value = self.argument()?;
            return Some(if degree % 2.0 == 1.0 {
                value.abs().powf(degree.recip()).copysign(value)
            } else {
                value.powf(degree.recip())
            });
        }
        if self.eat(r"\pi") || self.eat("pi") {
            return Some(std::f64::consts::PI);
        }
        let c = self.rest.chars().next().filter(char::is_ascii_alphanumeric)?;
        self.rest = &self.rest[1..];
        Some(
            c.to_digit(10)
                .map_or_else(|| stream(self.trial, "variable", &[c.into()]).random_range(0.5..1.5), f64::from),
        )
    }
}
