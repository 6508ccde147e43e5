//! A weight matrix on the host, on its way from a file to a backend.

use half::bf16;

/// The number format in which frozen weights are held.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Storage {
    F32,
    Bf16,
}

impl Storage {
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
        }
    }
}

/// A row-major matrix. A vector is a matrix of one row.
#[derive(Clone)]
pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    pub values: Values,
}

#[derive(Clone)]
pub enum Values {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
}

impl Matrix {
    pub fn from_f32(values: Vec<f32>, columns: usize) -> Self {
        Self { rows: values.len() / columns, columns, values: Values::F32(values) }
    }

    pub fn storage(&self) -> Storage {
        match self.values {
            Values::F32(_) => Storage::F32,
            Values::Bf16(_) => Storage::Bf16,
        }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        match &self.values {
            Values::F32(values) => values.clone(),
            Values::Bf16(values) => {
                values.iter().map(|value| f32::from_bits(u32::from(value.to_bits()) << 16)).collect()
            }
        }
    }

    pub fn cast(self, storage: Storage) -> Self {
        let values = match (&self.values, storage) {
            (Values::F32(values), Storage::Bf16) => Values::Bf16(values.iter().copied().map(bf16::from_f32).collect()),
            (Values::Bf16(_), Storage::F32) => Values::F32(self.to_f32()),
            _ => return self,
        };
        Self { values, ..self }
    }
}
