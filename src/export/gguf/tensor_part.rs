//! One parameter of a model, or some of its rows, as a GGUF file holds it.

use crate::adapter::ParamSpec;

#[derive(Clone)]
pub struct TensorPart {
    pub param: ParamSpec,
    /// Where each row of the file comes from. A vector's rows are its values.
    pub rows: Vec<SourceRow>,
    /// Where each column of the file comes from.
    pub columns: Vec<usize>,
    pub transform: Transform,
}

#[derive(Clone, Copy)]
pub struct SourceRow {
    pub index: usize,
    /// Multiplies the row's values after their [`Transform`].
    pub scale: f32,
}

/// What llama.cpp expects to have been done to each value.
#[derive(Clone, Copy)]
pub enum Transform {
    Identity,
    /// For the weight of a norm that multiplies by `1 + weight`.
    PlusOne,
    /// For a delta net's `A_log`.
    NegativeExp,
}

impl Transform {
    fn apply(self, value: f32) -> f32 {
        match self {
            Self::Identity => value,
            Self::PlusOne => value + 1.0,
            Self::NegativeExp => -(f64::from(value).exp() as f32),
        }
    }

    fn undo(self, value: f32) -> f32 {
        match self {
            Self::Identity => value,
            Self::PlusOne => value - 1.0,
            Self::NegativeExp => (-value).ln(),
        }
    }
}

impl TensorPart {
    /// Returns the whole parameter, unchanged.
    pub fn new(param: ParamSpec) -> Self {
        let rows = (0..param.shape[0]).map(|index| SourceRow { index, scale: 1.0 }).collect();
        let columns = (0..param.num_elements() / param.shape[0]).collect();
        Self { param, rows, columns, transform: Transform::Identity }
    }

    /// Returns the shape in the file. A convolution's weight loses its axis of size 1.
    pub fn shape(&self) -> Vec<usize> {
        if self.param.shape.len() == 1 { vec![self.rows.len()] } else { vec![self.rows.len(), self.columns.len()] }
    }

    pub fn num_elements(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    /// Rearranges the parameter's values as the file holds them.
    pub fn to_file_order(&self, values: &[f32]) -> Vec<f32> {
        let mut arranged = Vec::with_capacity(self.num_elements());
        for &SourceRow { index, scale } in &self.rows {
            let row = &values[index * self.columns.len()..];
            arranged.extend(self.columns.iter().map(|&column| self.transform.apply(row[column]) * scale));
        }
        arranged
    }

    /// Undoes [`Self::to_file_order`], into this part's rows of the parameter's `values`.
    pub fn restore(&self, arranged: &[f32], values: &mut [f32]) {
        for (&SourceRow { index, scale }, arranged_row) in self.rows.iter().zip(arranged.chunks(self.columns.len())) {
            let row = &mut values[index * self.columns.len()..];
            for (&column, arranged) in self.columns.iter().zip(arranged_row) {
                row[column] = self.transform.undo(arranged / scale);
            }
        }
    }
}
