//! The value of a LaTeX formula that has no spaces. Nothing is executed, and the work is bounded.

use rand::RngExt;

use super::real::Real;
use crate::util::random::stream;

/// Of a formula's characters that are not digits.
const MOST_SYMBOLS: usize = 400;
const MOST_CHARACTERS: usize = 100_000;
/// Of groups and commands within each other.
const DEEPEST: usize = 40;
const TRIALS: u64 = 3;
/// Variables take values from 0.5 to 1.5 with this denominator, which is prime.
const VARIABLE_STEPS: u32 = 4093;

/// Whether a formula is short enough to be worked out.
pub fn is_tractable(text: &str) -> bool {
    text.len() <= MOST_CHARACTERS && text.bytes().filter(|byte| !byte.is_ascii_digit()).count() <= MOST_SYMBOLS
}

/// The value of a formula without variables.
pub fn constant(text: &str) -> Option<Real> {
    Parser::value(text, Reading { trial: None, is_scientific: true })
}

/// Whether both are formulas, and agree at a few values of their variables.
pub fn equal(a: &str, b: &str) -> bool {
    // A word is no product of variables.
    let is_word = |text: &str| text.len() > 2 && text.chars().all(char::is_alphabetic);
    if is_word(a) || is_word(b) {
        return false;
    }
    if let (Some(a), Some(b)) = (constant(a), constant(b)) {
        return a.equals(&b);
    }
    let agree = |reading: Reading| match (Parser::value(a, reading), Parser::value(b, reading)) {
        (Some(a), Some(b)) => a.equals(&b),
        _ => false,
    };
    (0..TRIALS).all(|trial| agree(Reading { trial: Some(trial), is_scientific: false }))
}

#[derive(Clone, Copy)]
struct Reading {
    /// Picks the values of the variables. With `None`, there are no variables.
    trial: Option<u64>,
    /// Whether `2e-1` is 0.2, and not 2 times `e` less 1.
    is_scientific: bool,
}

#[derive(Clone, Copy)]
struct Parser<'a> {
    rest: &'a str,
    reading: Reading,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn value(text: &'a str, reading: Reading) -> Option<Real> {
        if !is_tractable(text) {
            return None;
        }
        let mut parser = Self { rest: text, reading, depth: 0 };
        parser.sum().filter(|_| parser.rest.is_empty())
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn eat_while(&mut self, test: impl Fn(char) -> bool) -> &'a str {
        let (eaten, rest) = self.rest.split_at(self.rest.find(|c| !test(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        eaten
    }

    /// What `part` reads, after a sign or none.
    fn signed(&mut self, part: impl FnOnce(&mut Self) -> Option<Real>) -> Option<Real> {
        let is_negative = !self.eat("+") && self.eat("-");
        let size = part(self)?;
        Some(if is_negative { size.negated() } else { size })
    }

    fn sum(&mut self) -> Option<Real> {
        let mut value = self.product()?;
        while self.rest.starts_with(['+', '-']) {
            value = value.plus(&self.product()?)?;
        }
        Some(value)
    }

    fn product(&mut self) -> Option<Real> {
        let mut value = self.signed(Self::power)?;
        loop {
            if ["*", "×", "·", r"\cdot", r"\times"].iter().any(|mark| self.eat(mark)) {
                value = value.times(&self.signed(Self::power)?)?;
            } else if self.eat("/") || self.eat(r"\div") {
                value = value.over(&self.signed(Self::power)?)?;
            } else if self.rest.starts_with(|c: char| c.is_ascii_alphabetic() || r"\({".contains(c)) {
                value = value.times(&self.power()?)?;
            } else {
                return Some(value);
            }
        }
    }

    fn power(&mut self) -> Option<Real> {
        let mut base = self.operand()?;
        if self.eat("!") {
            base = base.factorial()?;
        }
        if !self.eat("^") {
            return Some(base);
        }
        // In plain text, 2^10 has the exponent 10.
        base.power(&self.signed(Self::operand)?)
    }

    fn operand(&mut self) -> Option<Real> {
        let digits = self.eat_while(|c| c.is_ascii_digit() || c == '.');
        if digits.is_empty() {
            return self.argument();
        }
        let number = Real::decimal(digits)?;
        if self.reading.is_scientific && (self.eat("e") || self.eat("E")) {
            let exponent = self.signed(|parser| Real::decimal(parser.eat_while(|c| c.is_ascii_digit())))?;
            return number.times(&Real::from(10).power(&exponent)?);
        }
        // The fraction of a mixed number, as in `2\frac14`.
        let mut ahead = *self;
        if ahead.eat(r"\frac")
            && let Some(above) = ahead.integer_argument()
            && let Some(below) = ahead.integer_argument()
            && above.is_below(&below)
        {
            *self = ahead;
            return number.plus(&above.over(&below)?);
        }
        Some(number)
    }

    /// An argument that is only digits.
    fn integer_argument(&mut self) -> Option<Real> {
        let text = match self.rest.strip_prefix('{') {
            Some(inner) => inner.split('}').next()?,
            None => self.rest.get(..1)?,
        };
        if text.bytes().all(|byte| byte.is_ascii_digit()) { self.argument() } else { None }
    }

    /// What a command takes: a group, a command, or one character.
    fn argument(&mut self) -> Option<Real> {
        if self.depth == DEEPEST {
            return None;
        }
        self.depth += 1;
        let value = if self.eat("{") {
            self.sum_until("}")
        } else if self.eat("(") {
            self.sum_until(")")
        } else if self.eat(r"\frac") {
            self.argument()?.over(&self.argument()?)
        } else if self.eat(r"\sqrt") || self.eat("sqrt") {
            let degree = if self.eat("[") { self.sum_until("]")? } else { Real::from(2) };
            self.argument()?.root(&degree)
        } else if self.eat(r"\pi") || self.eat("pi") {
            Real::pi()
        } else {
            self.character()
        };
        self.depth -= 1;
        value
    }

    fn sum_until(&mut self, close: &str) -> Option<Real> {
        self.sum().filter(|_| self.eat(close))
    }

    /// A digit or a variable.
    fn character(&mut self) -> Option<Real> {
        let character = self.rest.chars().next().filter(char::is_ascii_alphanumeric)?;
        self.rest = &self.rest[1..];
        if let Some(digit) = character.to_digit(10) {
            return Some(Real::from(digit));
        }
        let mut random = stream(self.reading.trial?, "variable", &[character.into()]);
        let steps = random.random_range(VARIABLE_STEPS / 2..VARIABLE_STEPS * 3 / 2);
        Real::from(steps).over(&Real::from(VARIABLE_STEPS))
    }
}
