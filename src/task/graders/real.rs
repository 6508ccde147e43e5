//! Real numbers. A rational one is exact, and any other is known to 256 bits.
//!
//! An operation gives `None` if it has no real result, or one of more than [`MOST_BITS`], which bounds its work.

use dashu_float::FBig;
use dashu_float::round::mode::HalfEven;
use dashu_int::ops::{Abs, BitTest, UnsignedAbs};
use dashu_int::{IBig, UBig};
use dashu_ratio::RBig;

type Float = FBig<HalfEven>;

/// Of a numerator or a denominator. It is a little over 39,000 digits.
const MOST_BITS: usize = 1 << 17;
const PRECISION_BITS: usize = 256;
/// Two values of which one is irrational are equal if so many of their leading bits are. The rest is for rounding.
const COMPARED_BITS: usize = 200;

#[derive(Debug, Clone)]
pub struct Real {
    ratio: RBig,
    is_exact: bool,
}

impl From<u32> for Real {
    fn from(integer: u32) -> Self {
        Self { ratio: integer.into(), is_exact: true }
    }
}

impl Real {
    fn bounded(ratio: RBig, is_exact: bool) -> Option<Self> {
        let real = Self { ratio, is_exact };
        (real.bits() <= MOST_BITS).then_some(real)
    }

    /// From digits with at most one point among them.
    pub fn decimal(text: &str) -> Option<Self> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        // A digit takes more than three bits.
        if 3 * text.len() > MOST_BITS {
            return None;
        }
        let numerator: IBig = format!("{whole}{fraction}").parse().ok()?;
        Self::bounded(RBig::from_parts(numerator, UBig::from(10_u8).pow(fraction.len())), true)
    }

    pub fn pi() -> Option<Self> {
        Self::bounded(Float::pi(PRECISION_BITS).try_into().ok()?, false)
    }

    fn bits(&self) -> usize {
        self.ratio.numerator().unsigned_abs().bit_len().max(self.ratio.denominator().bit_len())
    }

    fn as_integer(&self) -> Option<&IBig> {
        (self.is_exact && self.ratio.is_int()).then(|| self.ratio.numerator())
    }

    fn as_float(&self) -> Float {
        self.ratio.to_float(PRECISION_BITS).value()
    }

    fn is_negative(&self) -> bool {
        self.ratio < RBig::ZERO
    }

    pub fn equals(&self, other: &Self) -> bool {
        if self.is_exact && other.is_exact {
            return self.ratio == other.ratio;
        }
        let gap = (&self.ratio - &other.ratio).abs();
        gap * (UBig::ONE << COMPARED_BITS) <= self.ratio.clone().abs()
    }

    pub fn is_below(&self, other: &Self) -> bool {
        self.ratio < other.ratio
    }

    pub fn negated(self) -> Self {
        Self { ratio: -self.ratio, ..self }
    }

    pub fn plus(&self, other: &Self) -> Option<Self> {
        Self::bounded(&self.ratio + &other.ratio, self.is_exact && other.is_exact)
    }

    pub fn times(&self, other: &Self) -> Option<Self> {
        Self::bounded(&self.ratio * &other.ratio, self.is_exact && other.is_exact)
    }

    pub fn over(&self, other: &Self) -> Option<Self> {
        if other.ratio.is_zero() {
            return None;
        }
        Self::bounded(&self.ratio / &other.ratio, self.is_exact && other.is_exact)
    }

    pub fn factorial(&self) -> Option<Self> {
        let last = u32::try_from(self.as_integer()?).ok()?;
        let mut product = UBig::ONE;
        for factor in 2..=last {
            product *= factor;
            if product.bit_len() > MOST_BITS {
                return None;
            }
        }
        Self::bounded(product.into(), true)
    }

    pub fn root(&self, degree: &Self) -> Option<Self> {
        let exponent = Self::from(1).over(degree)?;
        if self.is_negative() && degree.as_integer()?.bit(0) {
            return Some(self.clone().negated().power(&exponent)?.negated());
        }
        self.power(&exponent)
    }

    pub fn power(&self, exponent: &Self) -> Option<Self> {
        if self.ratio.is_zero() && !exponent.ratio.is_zero() {
            return (!exponent.is_negative()).then(|| self.clone());
        }
        if self.is_negative() {
            let is_odd = exponent.as_integer()?.bit(0);
            let size = self.clone().negated().power(exponent)?;
            return Some(if is_odd { size.negated() } else { size });
        }
        if exponent.is_exact
            && let Some(root) = self.rational_root(exponent.ratio.denominator())
        {
            return root.whole_power(exponent.ratio.numerator());
        }
        self.rounded_power(exponent)
    }

    /// Of a number that is not negative.
    fn rational_root(&self, degree: &UBig) -> Option<Self> {
        if !self.is_exact {
            return None;
        }
        if degree.is_one() || self.ratio.is_one() {
            return Some(self.clone());
        }
        // The least power of this degree that is not 1 has more bits than the degree.
        let degree = usize::try_from(degree).ok().filter(|&degree| degree < self.bits())?;
        let whole_root = |integer: &UBig| {
            let (root, is_exact) = integer.nth_root_with_exact(degree);
            is_exact.then_some(root)
        };
        let numerator = whole_root(&self.ratio.numerator().unsigned_abs())?;
        let denominator = whole_root(self.ratio.denominator())?;
        Self::bounded(RBig::from_parts(numerator.into(), denominator), true)
    }

    /// Of an exact number that is not negative.
    fn whole_power(self, exponent: &IBig) -> Option<Self> {
        if self.ratio.is_one() || exponent.is_zero() {
            return Some(Self::from(1));
        }
        let exponent = isize::try_from(exponent).ok()?;
        let least_bits = (self.bits() - 1).saturating_mul(exponent.unsigned_abs());
        if least_bits > MOST_BITS {
            return None;
        }
        Self::bounded(self.ratio.pow(exponent), true)
    }

    /// Of a number that is not negative.
    fn rounded_power(&self, exponent: &Self) -> Option<Self> {
        if self.ratio.is_zero() {
            return None;
        }
        let numerator_bits = self.ratio.numerator().unsigned_abs().bit_len();
        let most_log2 = numerator_bits.abs_diff(self.ratio.denominator().bit_len()) + 1;
        if exponent.ratio.clone().abs() * UBig::from(most_log2) > RBig::from(MOST_BITS) {
            return None;
        }
        // The exponential's work grows with the leading zeros of its argument, which change no bit that is kept.
        if exponent.ratio.clone().abs() * (UBig::ONE << (2 * PRECISION_BITS)) < RBig::ONE {
            return Self::bounded(RBig::ONE, false);
        }
        Self::bounded(self.as_float().powf(&exponent.as_float()).try_into().ok()?, false)
    }
}
