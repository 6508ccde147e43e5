//! Low-rank adaptation (Hu et al., 2021): `W' = W + (alpha / rank) B A`.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;
use serde::{Deserialize, Serialize};

use super::{ActiveAdapters, AdapterParameter, AdapterWeights, Init, LinearAdapter, TargetModule};
use crate::backend::ops::LoraWeights;
use crate::backend::{TransformerOps, concat, contiguous, from_host};
use crate::optim::NamedTensors;

const A: &str = "lora_A";
const B: &str = "lora_B";

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Lora {
    pub rank: usize,
    pub alpha: f64,
}

/// The definition. Runs take the fused path of [`Lora::install`] in place of this `forward`, and a test holds the two
/// together.
impl LinearAdapter for Lora {
    fn name(&self) -> String {
        "lora".into()
    }

    /// The initial values are PEFT's.
    fn parameters(&self, module: &TargetModule) -> Vec<AdapterParameter> {
        let bound = (module.in_features as f32).sqrt().recip();
        vec![
            AdapterParameter::new(A, [self.rank, module.in_features], Init::Uniform { bound }),
            AdapterParameter::new(B, [module.out_features, self.rank], Init::Constant(0.0)),
        ]
    }

    fn forward<T: Backend>(
        &self,
        x: Tensor<T, 2>,
        weights: &AdapterWeights<T>,
        base: impl Fn(Tensor<T, 2>) -> Tensor<T, 2>,
    ) -> Tensor<T, 2> {
        let low_rank = x.clone().matmul(weights.get(A).transpose()); // [num_tokens, rank]
        base(x) + low_rank.matmul(weights.get(B).transpose()) * self.scale()
    }
}

impl Lora {
    pub(super) fn scale(self) -> f32 {
        (self.alpha / self.rank as f64) as f32
    }

    /// Installs one adapter for each set of parameters, for the fused kernel. That kernel reads the factors transposed,
    /// applies dropout, and can give each row of a batch its own adapter.
    pub(super) fn install<T: TransformerOps>(
        self,
        active: &mut ActiveAdapters<T>,
        modules: &[TargetModule],
        adapters: &[&NamedTensors<T>],
        device: &T::Device,
    ) {
        let total_rank = adapters.len() * self.rank;
        let mut scaling = vec![0.0; adapters.len() * total_rank];
        for (adapter_id, row) in scaling.chunks_mut(total_rank).enumerate() {
            row[adapter_id * self.rank..][..self.rank].fill(self.scale());
        }
        let scaling = from_host::<T>(scaling, total_rank, device); // [num_adapters, total_rank]

        for module in modules {
            let mut transposed_factor = |factor: &str, rank_dim: usize| {
                let name = format!("{}.{factor}", module.name);
                let factors = adapters.iter().map(|parameters| parameters.get(&name)).collect();
                active.grads.param(&name, contiguous(concat(factors, rank_dim).transpose()))
            };
            let lora = LoraWeights {
                a_transposed: transposed_factor(A, 0),
                b_transposed: transposed_factor(B, 1),
                scaling: scaling.clone(),
                dropout_mask: None,
            };
            active.lora.insert(module.name.clone(), lora);
        }
    }
}
