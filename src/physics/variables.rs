//! The variables of a column, and where each lies in a flat row.
//!
//! A *state* is `s` on every level, lowest first, followed by `q` on every level: `2 * levels` values. Tendencies have
//! the same layout, per day. The *surface forcing* is a row of three fluxes.

use std::ops::{Index, IndexMut, Range};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// One of the two prognostic variables.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Variable {
    /// Static energy divided by the heat capacity, in K.
    S,
    /// Water, in g/kg.
    Q,
}

impl Variable {
    /// Both variables, in their order within a state.
    pub const ALL: [Self; 2] = [Self::S, Self::Q];

    /// Returns the variable of entry `index` in one state, or in several that follow each other.
    pub fn at(index: usize, num_levels: usize) -> Self {
        Self::ALL[index / num_levels % Self::ALL.len()]
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::S => "s",
            Self::Q => "q",
        }
    }

    pub fn units(self) -> &'static str {
        match self {
            Self::S => "K",
            Self::Q => "g/kg",
        }
    }

    /// Returns the entries of a state that hold this variable.
    pub fn range(self, num_levels: usize) -> Range<usize> {
        match self {
            Self::S => 0..num_levels,
            Self::Q => num_levels..2 * num_levels,
        }
    }
}

/// A value for each [`Variable`]. Configs and stored files write it as the list `[s, q]`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct PerVariable<T> {
    pub s: T,
    pub q: T,
}

impl<T> PerVariable<T> {
    pub fn from_fn(mut value: impl FnMut(Variable) -> T) -> Self {
        Self { s: value(Variable::S), q: value(Variable::Q) }
    }
}

impl<T> Index<Variable> for PerVariable<T> {
    type Output = T;

    fn index(&self, variable: Variable) -> &T {
        match variable {
            Variable::S => &self.s,
            Variable::Q => &self.q,
        }
    }
}

impl<T> IndexMut<Variable> for PerVariable<T> {
    fn index_mut(&mut self, variable: Variable) -> &mut T {
        match variable {
            Variable::S => &mut self.s,
            Variable::Q => &mut self.q,
        }
    }
}

impl<T: Serialize> Serialize for PerVariable<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        [&self.s, &self.q].serialize(serializer)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for PerVariable<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let [s, q] = <[T; 2]>::deserialize(deserializer)?;
        Ok(Self { s, q })
    }
}

/// One entry of the surface forcing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flux {
    /// The upward sensible heat flux at the surface.
    Sensible,
    /// The upward latent heat flux at the surface.
    Latent,
    /// The sunlight at the top of the atmosphere.
    Insolation,
}

impl Flux {
    /// All fluxes, in their order within a row of surface forcing.
    pub const ALL: [Self; 3] = [Self::Sensible, Self::Latent, Self::Insolation];
    pub const COUNT: usize = Self::ALL.len();
    pub const UNITS: &str = "W/m2";

    pub fn name(self) -> &'static str {
        match self {
            Self::Sensible => "sensible",
            Self::Latent => "latent",
            Self::Insolation => "insolation",
        }
    }

    /// Returns the position of this flux in a row of surface forcing.
    pub fn index(self) -> usize {
        self as usize
    }
}
