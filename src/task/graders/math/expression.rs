//! Evaluates a LaTeX formula that has no spaces, with a recursive-descent parser.
//!
//! Nothing is executed, and the work is bounded. A formula that cannot be parsed or evaluated gives `None`.

use rand::RngExt;

use super::real::Real;
use crate::util::random::stream;

/// The most bytes of a formula that are not digits.
const MAX_NON_DIGITS: usize = 400;
const MAX_LENGTH: usize = 100_000;
/// The deepest nesting of groups and commands.
const MAX_DEPTH: usize = 40;
/// At how many random points two formulas with variables are compared.
const NUM_TRIALS: u64 = 3;
/// Variables take values from 0.5 to 1.5 with this denominator, which is prime.
const VARIABLE_DENOMINATOR: u32 = 4093;

/// Returns whether a formula is short enough to be evaluated.
pub fn is_tractable(text: &str) -> bool {
    text.len() <= MAX_LENGTH && text.bytes().filter(|byte| !byte.is_ascii_digit()).count() <= MAX_NON_DIGITS
}

/// Returns the value of a formula without variables.
pub fn evaluate_constant(text: &str) -> Option<Real> {
    Parser::evaluate(text, Mode::Constant)
}

/// Returns whether both texts are formulas, and agree at a few random values of their variables.
pub fn is_equal(a: &str, b: &str) -> bool {
    // A word is not a product of variables.
    let is_word = |text: &str| text.len() > 2 && text.chars().all(char::is_alphabetic);
    if is_word(a) || is_word(b) {
        return false;
    }
    let compare = |mode| Some(Parser::evaluate(a, mode)?.equals(&Parser::evaluate(b, mode)?));
    if let Some(is_equal) = compare(Mode::Constant) {
        return is_equal;
    }
    (0..NUM_TRIALS).all(|trial| compare(Mode::WithVariables { trial }) == Some(true))
}

/// How the letters of a formula are read.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// There are no variables, and `2e-1` is 0.2.
    Constant,
    /// Each letter is a variable, whose value depends on `trial`. So `2e-1` is 2 times `e`, minus 1.
    WithVariables { trial: u64 },
}

/// Each method that is named after a part of the grammar consumes that part and returns its value.
#[derive(Clone, Copy)]
struct Parser<'a> {
    remaining: &'a str,
    mode: Mode,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn evaluate(text: &'a str, mode: Mode) -> Option<Real> {
        if !is_tractable(text) {
            return None;
        }
        let mut parser = Self { remaining: text, mode, depth: 0 };
        let value = parser.sum()?;
        if parser.remaining.is_empty() { Some(value) } else { None }
    }

    /// Consumes `token` if it comes next, and returns whether it did.
    fn consume(&mut self, token: &str) -> bool {
        let Some(remaining) = self.remaining.strip_prefix(token) else { return false };
        self.remaining = remaining;
        true
    }

    fn consume_while(&mut self, predicate: impl Fn(char) -> bool) -> &'a str {
        let end = self.remaining.find(|c| !predicate(c)).unwrap_or(self.remaining.len());
        let (consumed, remaining) = self.remaining.split_at(end);
        self.remaining = remaining;
        consumed
    }

    /// Parses an optional sign, and then a value with `parse`.
    fn signed(&mut self, parse: impl FnOnce(&mut Self) -> Option<Real>) -> Option<Real> {
        let is_negative = !self.consume("+") && self.consume("-");
        let value = parse(self)?;
        Some(if is_negative { value.negated() } else { value })
    }

    fn sum(&mut self) -> Option<Real> {
        let mut value = self.product()?;
        // The operator is read as the sign of the next product.
        while self.remaining.starts_with(['+', '-']) {
            value = value.checked_add(&self.product()?)?;
        }
        Some(value)
    }

    fn product(&mut self) -> Option<Real> {
        let mut value = self.signed(Self::power)?;
        loop {
            if ["*", "×", "·", r"\cdot", r"\times"].iter().any(|operator| self.consume(operator)) {
                value = value.checked_mul(&self.signed(Self::power)?)?;
            } else if self.consume("/") || self.consume(r"\div") {
                value = value.checked_div(&self.signed(Self::power)?)?;
            } else if self.remaining.starts_with(|c: char| c.is_ascii_alphabetic() || r"\({".contains(c)) {
                // The multiplication is implicit, as in `2x`.
                value = value.checked_mul(&self.power()?)?;
            } else {
                return Some(value);
            }
        }
    }

    fn power(&mut self) -> Option<Real> {
        let mut base = self.operand()?;
        if self.consume("!") {
            base = base.factorial()?;
        }
        if !self.consume("^") {
            return Some(base);
        }
        // The exponent of 2^10 is 10, as in plain text, although LaTeX would take only the 1.
        base.pow(&self.signed(Self::operand)?)
    }

    /// Parses a whole number literal, or else an [argument](Self::argument).
    fn operand(&mut self) -> Option<Real> {
        let digits = self.consume_while(|c| c.is_ascii_digit() || c == '.');
        if digits.is_empty() {
            return self.argument();
        }
        let number = Real::parse_decimal(digits)?;
        if self.mode == Mode::Constant && (self.consume("e") || self.consume("E")) {
            let exponent = self.signed(|parser| Real::parse_decimal(parser.consume_while(|c| c.is_ascii_digit())))?;
            return number.checked_mul(&Real::from(10).pow(&exponent)?);
        }
        // A proper fraction straight after a number makes a mixed number, as in `2\frac14`.
        let mut lookahead = *self;
        if lookahead.consume(r"\frac")
            && let Some(numerator) = lookahead.integer_argument()
            && let Some(denominator) = lookahead.integer_argument()
            && numerator.is_less_than(&denominator)
        {
            *self = lookahead;
            return number.checked_add(&numerator.checked_div(&denominator)?);
        }
        Some(number)
    }

    /// Parses an [argument](Self::argument) that has only digits.
    fn integer_argument(&mut self) -> Option<Real> {
        let text = match self.remaining.strip_prefix('{') {
            Some(inner) => inner.split('}').next()?,
            None => self.remaining.get(..1)?,
        };
        if text.bytes().all(|byte| byte.is_ascii_digit()) { self.argument() } else { None }
    }

    /// Parses what a LaTeX command takes as an argument: a group, another command, or one character.
    fn argument(&mut self) -> Option<Real> {
        if self.depth == MAX_DEPTH {
            return None;
        }
        self.depth += 1;
        let value = if self.consume("{") {
            self.sum_closed_by("}")
        } else if self.consume("(") {
            self.sum_closed_by(")")
        } else if self.consume(r"\frac") {
            let numerator = self.argument()?;
            numerator.checked_div(&self.argument()?)
        } else if self.consume(r"\sqrt") || self.consume("sqrt") {
            let degree = if self.consume("[") { self.sum_closed_by("]")? } else { Real::from(2) };
            self.argument()?.root(&degree)
        } else if self.consume(r"\pi") || self.consume("pi") {
            Real::pi()
        } else {
            self.digit_or_variable()
        };
        self.depth -= 1;
        value
    }

    fn sum_closed_by(&mut self, closing_bracket: &str) -> Option<Real> {
        let value = self.sum()?;
        if self.consume(closing_bracket) { Some(value) } else { None }
    }

    fn digit_or_variable(&mut self) -> Option<Real> {
        let character = self.remaining.chars().next().filter(char::is_ascii_alphanumeric)?;
        self.remaining = &self.remaining[1..];
        if let Some(digit) = character.to_digit(10) {
            return Some(Real::from(digit));
        }
        let Mode::WithVariables { trial } = self.mode else { return None };
        let mut rng = stream(trial, "variable", &[character.into()]);
        let numerator = rng.random_range(VARIABLE_DENOMINATOR / 2..VARIABLE_DENOMINATOR * 3 / 2);
        Real::from(numerator).checked_div(&Real::from(VARIABLE_DENOMINATOR))
    }
}
