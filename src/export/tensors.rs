//! Computes an export's tensors a few at a time, streams them to a file, and measures what the export loses.

use rayon::prelude::*;

use super::exporter::Exporter;
use crate::adapter::{DeltaWeight, ParamSpec, num_svd_workers};
use crate::backend::{HostMatrix, WeightDtype};
use crate::checkpoint::SafetensorsWriter;
use crate::util::error::Result;
use crate::util::monitor::{Stage, check_stop};

/// The next values of a file, with the squared Frobenius norms that say how exact they are.
pub struct ExportedTensor<T = HostMatrix> {
    pub values: T,
    /// The squared norm of what rounding, or a truncation in rank, loses of the adapter's change.
    pub squared_error: f64,
    /// The squared norm of the adapter's whole change.
    pub squared_change: f64,
}

impl<T> ExportedTensor<T> {
    /// Wraps values that add nothing to either norm.
    pub fn unmeasured(values: T) -> Self {
        Self { values, squared_error: 0.0, squared_change: 0.0 }
    }
}

impl Exporter<'_> {
    /// Returns one of the model's tensors as the adapter was trained on it, with any rounding to int8 or int4.
    pub(super) fn base_tensor(&self, param: &ParamSpec) -> Result<HostMatrix> {
        let tensor = self.base_weights.read(&param.name)?;
        Ok(match self.quantized_matrices.get(&param.name) {
            Some(&dtype) => tensor.cast(dtype),
            None => tensor,
        })
    }

    /// Returns one of the model's tensors with the adapter merged into it, rounded to `dtype`.
    pub(super) fn merged_tensor(&self, param: &ParamSpec, dtype: WeightDtype) -> Result<ExportedTensor> {
        let base = self.base_tensor(param)?;
        let Some(exact) = self.adapted_values(param, &base)? else {
            return Ok(ExportedTensor::unmeasured(base.cast(dtype)));
        };
        let matrix = HostMatrix::from_f32(exact.clone(), base.columns).cast(dtype);
        let squared_error = squared_distance(&matrix.to_f32(), &exact);
        let squared_change = squared_distance(&base.to_f32(), &exact);
        Ok(ExportedTensor { values: matrix, squared_error, squared_change })
    }

    /// Returns the values that the adapter turns the tensor `base` into, or `None` if it leaves the tensor alone.
    pub(super) fn adapted_values(&self, param: &ParamSpec, base: &HostMatrix) -> Result<Option<Vec<f32>>> {
        let Some(adapter) = self.adapter else { return Ok(None) };
        let module_name = param.name.strip_suffix(".weight");
        let Some(module) = self.adapted_modules.iter().find(|module| module_name == Some(&module.name)) else {
            // Full fine-tuning and ESFT replace whole tensors.
            return Ok(adapter.tensors.get(&param.name).cloned());
        };
        let mut values = base.to_f32();
        DeltaWeight::new(adapter, module, &values, &self.base_weights, usize::MAX, self.monitor)?.add_to(&mut values);
        Ok(Some(values))
    }

    /// Writes the tensor that `compute` gives for each of `items`, in order, and finishes the file.
    /// Returns the relative error.
    pub(super) fn write_tensors<Item: Sync>(
        &self,
        mut writer: SafetensorsWriter,
        items: &[Item],
        compute: impl Fn(&Item) -> Result<ExportedTensor> + Sync,
    ) -> Result<f64> {
        let relative_error = self.compute_tensors(items, compute, |_, matrix| writer.write(matrix.values.bytes()))?;
        writer.finish()?;
        Ok(relative_error)
    }

    /// Gives `write` the values that `compute` has for each of `items`, in order.
    ///
    /// Returns the relative error: the norm of all errors over the norm of all changes. It is 0 if nothing changes.
    pub(super) fn compute_tensors<Item: Sync, T: Send>(
        &self,
        items: &[Item],
        compute: impl Fn(&Item) -> Result<ExportedTensor<T>> + Sync,
        mut write: impl FnMut(&Item, T) -> Result<()>,
    ) -> Result<f64> {
        // A tensor may need a decomposition, so only as many are computed in parallel as there is memory for.
        let num_workers = num_svd_workers(&self.adapted_modules, 0.0);
        let mut squared_error = 0.0;
        let mut squared_change = 0.0;
        let mut num_done = 0;
        for chunk in items.chunks(num_workers) {
            check_stop(self.monitor)?;
            self.monitor.progress(Stage::Export, num_done, items.len() as u64);
            let tensors = chunk.par_iter().map(&compute).collect::<Result<Vec<_>>>()?;
            for (item, tensor) in chunk.iter().zip(tensors) {
                write(item, tensor.values)?;
                squared_error += tensor.squared_error;
                squared_change += tensor.squared_change;
                num_done += 1;
            }
        }
        self.monitor.progress(Stage::Export, num_done, num_done);
        Ok(if squared_change > 0.0 { f64::sqrt(squared_error / squared_change) } else { 0.0 })
    }
}

pub(super) fn squared_distance(left: &[f32], right: &[f32]) -> f64 {
    left.iter().zip(right).map(|(left, right)| f64::from(left - right).powi(2)).sum()
}
