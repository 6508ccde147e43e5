//! Arbitrary-precision real numbers. A rational number is exact, and any other is known to 256 bits.
//!
//! An operation returns `None` if it has no real result, or if the result would have more than [`MAX_BITS`] bits. That
//! limit bounds its work.

use dashu_float::FBig;
use dashu_float::round::mode::HalfEven;
use dashu_int::ops::{Abs, BitTest, UnsignedAbs};
use dashu_int::{IBig, UBig};
use dashu_ratio::RBig;

type Float = FBig<HalfEven>;

/// The most bits in a numerator or a denominator, which is a little over 39,000 decimal digits.
const MAX_BITS: usize = 1 << 17;
/// The precision to which irrational values are computed.
const PRECISION_BITS: usize = 256;
/// Two values of which one is inexact are equal if this many leading bits agree. The other bits absorb rounding errors.
const COMPARED_BITS: usize = 200;

/// A real number, held as a fraction.
#[derive(Debug, Clone)]
pub struct Real {
    ratio: RBig,
    /// Whether `ratio` is the value itself, rather than an approximation of it.
    is_exact: bool,
}

impl From<u32> for Real {
    fn from(integer: u32) -> Self {
        Self { ratio: integer.into(), is_exact: true }
    }
}

impl Real {
    fn exact(ratio: RBig) -> Option<Self> {
        Self { ratio, is_exact: true }.within_limit()
    }

    fn approximate(ratio: RBig) -> Option<Self> {
        Self { ratio, is_exact: false }.within_limit()
    }

    /// Wraps the result of arithmetic on `self` and `other`, which is exact only if both of them are.
    fn combined_with(&self, other: &Self, result: RBig) -> Option<Self> {
        Self { ratio: result, is_exact: self.is_exact && other.is_exact }.within_limit()
    }

    fn within_limit(self) -> Option<Self> {
        (self.bit_len() <= MAX_BITS).then_some(self)
    }

    /// Parses digits with at most one decimal point among them.
    pub fn parse_decimal(text: &str) -> Option<Self> {
        let (integer_part, fraction) = text.split_once('.').unwrap_or((text, ""));
        // A digit takes more than three bits.
        if 3 * text.len() > MAX_BITS {
            return None;
        }
        let numerator: IBig = format!("{integer_part}{fraction}").parse().ok()?;
        Self::exact(RBig::from_parts(numerator, UBig::from(10_u8).pow(fraction.len())))
    }

    pub fn pi() -> Option<Self> {
        Self::approximate(Float::pi(PRECISION_BITS).try_into().ok()?)
    }

    /// Returns the number of bits in the longer of the numerator and the denominator.
    fn bit_len(&self) -> usize {
        self.ratio.numerator().unsigned_abs().bit_len().max(self.ratio.denominator().bit_len())
    }

    /// Returns the value if it is exactly an integer.
    fn as_integer(&self) -> Option<&IBig> {
        (self.is_exact && self.ratio.is_int()).then(|| self.ratio.numerator())
    }

    fn to_float(&self) -> Float {
        self.ratio.to_float(PRECISION_BITS).value()
    }

    fn is_negative(&self) -> bool {
        self.ratio < RBig::ZERO
    }

    /// Compares exact values exactly, and others with a relative tolerance of 2^-[`COMPARED_BITS`].
    pub fn equals(&self, other: &Self) -> bool {
        if self.is_exact && other.is_exact {
            return self.ratio == other.ratio;
        }
        let difference = (&self.ratio - &other.ratio).abs();
        difference * (UBig::ONE << COMPARED_BITS) <= self.ratio.clone().abs()
    }

    pub fn is_less_than(&self, other: &Self) -> bool {
        self.ratio < other.ratio
    }

    pub fn negated(self) -> Self {
        Self { ratio: -self.ratio, ..self }
    }

    pub fn checked_add(&self, other: &Self) -> Option<Self> {
        self.combined_with(other, &self.ratio + &other.ratio)
    }

    pub fn checked_mul(&self, other: &Self) -> Option<Self> {
        self.combined_with(other, &self.ratio * &other.ratio)
    }

    pub fn checked_div(&self, other: &Self) -> Option<Self> {
        if other.ratio.is_zero() {
            return None;
        }
        self.combined_with(other, &self.ratio / &other.ratio)
    }

    pub fn factorial(&self) -> Option<Self> {
        let last = u32::try_from(self.as_integer()?).ok()?;
        let mut product = UBig::ONE;
        for factor in 2..=last {
            product *= factor;
            if product.bit_len() > MAX_BITS {
                return None;
            }
        }
        Self::exact(product.into())
    }

    /// Returns the root of the given degree. A negative number has one only if the degree is an odd integer.
    pub fn root(&self, degree: &Self) -> Option<Self> {
        let exponent = Self::from(1).checked_div(degree)?;
        if self.is_negative() && degree.as_integer()?.bit(0) {
            return Some(self.clone().negated().pow(&exponent)?.negated());
        }
        self.pow(&exponent)
    }

    /// Raises the number to `exponent`. The result is exact if both are, and it is rational.
    pub fn pow(&self, exponent: &Self) -> Option<Self> {
        if self.ratio.is_zero() && !exponent.ratio.is_zero() {
            return (!exponent.is_negative()).then(|| self.clone());
        }
        if self.is_negative() {
            let is_odd = exponent.as_integer()?.bit(0);
            let magnitude = self.clone().negated().pow(exponent)?;
            return Some(if is_odd { magnitude.negated() } else { magnitude });
        }
        if exponent.is_exact
            && let Some(root) = self.rational_root(exponent.ratio.denominator())
        {
            return root.integer_pow(exponent.ratio.numerator());
        }
        self.approximate_pow(exponent)
    }

    /// Returns the root of a non-negative number, if that root is rational.
    fn rational_root(&self, degree: &UBig) -> Option<Self> {
        if !self.is_exact {
            return None;
        }
        if degree.is_one() || self.ratio.is_one() {
            return Some(self.clone());
        }
        // Apart from 1, the smallest perfect power of this degree is 2^degree, which has more bits than the degree.
        let degree = usize::try_from(degree).ok().filter(|&degree| degree < self.bit_len())?;
        let integer_root = |integer: &UBig| {
            let (root, is_exact) = integer.nth_root_with_exact(degree);
            is_exact.then_some(root)
        };
        let numerator = integer_root(&self.ratio.numerator().unsigned_abs())?;
        let denominator = integer_root(self.ratio.denominator())?;
        Self::exact(RBig::from_parts(numerator.into(), denominator))
    }

    /// Raises an exact, non-negative number to an integer.
    fn integer_pow(self, exponent: &IBig) -> Option<Self> {
        if self.ratio.is_one() || exponent.is_zero() {
            return Some(Self::from(1));
        }
        let exponent = isize::try_from(exponent).ok()?;
        let min_bits = (self.bit_len() - 1).saturating_mul(exponent.unsigned_abs());
        if min_bits > MAX_BITS {
            return None;
        }
        Self::exact(self.ratio.pow(exponent))
    }

    /// Raises a non-negative number to any exponent, in floating point.
    fn approximate_pow(&self, exponent: &Self) -> Option<Self> {
        if self.ratio.is_zero() {
            return None;
        }
        let numerator_bits = self.ratio.numerator().unsigned_abs().bit_len();
        let max_abs_log2 = numerator_bits.abs_diff(self.ratio.denominator().bit_len()) + 1;
        if exponent.ratio.clone().abs() * UBig::from(max_abs_log2) > RBig::from(MAX_BITS) {
            return None;
        }
        // The exponential's work grows with the leading zeros of its argument, which change no bit that is kept.
        if exponent.ratio.clone().abs() * (UBig::ONE << (2 * PRECISION_BITS)) < RBig::ONE {
            return Self::approximate(RBig::ONE);
        }
        Self::approximate(self.to_float().powf(&exponent.to_float()).try_into().ok()?)
    }
}
