//! [`ParameterOps`] on the CPU, where a tensor's memory is the host's.

use burn::tensor::Tensor;
use burn_flex::{Flex, FlexDevice};
use rayon::prelude::*;

use super::adamw::{adamw_step_on_host, squared_norm_on_host};
use super::svf::SvfMask;
use crate::backend::{AdamWStep, AdamWTensors, ParameterOps, from_host, to_host};

impl ParameterOps for Flex {
    fn adamw_step(
        tensors: AdamWTensors<Tensor<Self, 2>>,
        grad: Tensor<Self, 2>,
        step: &AdamWStep,
    ) -> AdamWTensors<Tensor<Self, 2>> {
        let [_, num_columns] = grad.dims();
        // Flex hands over the memory of a tensor that has one owner, so nothing is copied here.
        let mut param = to_host(tensors.param);
        let mut exp_avg = to_host(tensors.exp_avg);
        let mut exp_avg_sq = to_host(tensors.exp_avg_sq);
        let slices = AdamWTensors { param: &mut param[..], exp_avg: &mut exp_avg[..], exp_avg_sq: &mut exp_avg_sq[..] };
        adamw_step_on_host(slices, &to_host(grad), step);
        AdamWTensors {
            param: from_host(param, num_columns, &FlexDevice),
            exp_avg: from_host(exp_avg, num_columns, &FlexDevice),
            exp_avg_sq: from_host(exp_avg_sq, num_columns, &FlexDevice),
        }
    }

    fn squared_norm(tensors: Vec<Tensor<Self, 2>>) -> f64 {
        let mut total = 0.0;
        for tensor in tensors {
            let tensor = tensor.into_primitive().tensor().to_contiguous();
            total += squared_norm_on_host(tensor.as_slice().expect("gradients are f32 and were made contiguous"));
        }
        total
    }

    fn svf_delta(logits: Tensor<Self, 2>, singular_values: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let singular_values = to_host(singular_values);
        let mut values = to_host(logits);
        values.par_chunks_mut(singular_values.len()).for_each(|row| {
            let mask = SvfMask::new(&singular_values, row);
            for (value, delta) in row.iter_mut().zip(mask.delta()) {
                *value = delta as f32;
            }
        });
        from_host(values, singular_values.len(), &FlexDevice)
    }

    fn svf_delta_backward(
        logits: Tensor<Self, 2>,
        singular_values: Tensor<Self, 2>,
        grad: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        let singular_values = to_host(singular_values);
        let grad_logits = SvfMask::new(&singular_values, &to_host(logits)).backward(&to_host(grad));
        from_host(grad_logits, singular_values.len(), &FlexDevice)
    }
}
