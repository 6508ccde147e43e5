//! Dropout on the input of LoRA's factors.
//!
//! A mask is a function of the step, the module, and a row's token and position. It is thus the same however a step is
//! divided into micro-batches, and when gradient checkpointing runs a layer again.

use rand::RngExt;
use rayon::prelude::*;

use super::TargetModule;
use crate::util::random::stream;

#[derive(Debug, Clone, Copy)]
pub struct Dropout {
    /// The probability that an input is dropped: above 0 and below 1.
    pub p: f64,
    pub seed: u64,
    pub step: usize,
}

impl Dropout {
    /// Returns a `[row_keys.len(), in_features]` mask of zeros and of `1 / (1 - p)`.
    pub(super) fn mask(self, module: &TargetModule, row_keys: &[u64]) -> Vec<f32> {
        let module_key: u64 = stream(self.seed, &format!("dropout {}", module.name), &[self.step as u64]).random();
        let threshold = (self.p * 2f64.powi(64)) as u64;
        let scale = (1.0 - self.p).recip() as f32;
        let mut mask = vec![0.0; row_keys.len() * module.in_features];
        mask.par_chunks_mut(module.in_features).zip(row_keys).with_min_len(16).for_each(|(row, &row_key)| {
            let counter = splitmix64(module_key ^ row_key);
            for (column, value) in (0..).zip(row) {
                *value = if splitmix64(counter.wrapping_add(column)) < threshold { 0.0 } else { scale };
            }
        });
        mask
    }
}

/// Steele, Lea and Flood's SplitMix64 of a counter. A ChaCha stream for every row would cost more than the factors.
fn splitmix64(counter: u64) -> u64 {
    let bits = counter.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapter::ModuleKind;

    #[test]
    fn a_mask_drops_its_share_keeps_the_mean_and_depends_on_no_other_row() {
        let module =
            TargetModule { name: "m".into(), layer: 0, kind: ModuleKind::Mlp, out_features: 1, in_features: 500 };
        let dropout = Dropout { p: 0.2, seed: 1, step: 3 };
        let row_keys: Vec<u64> = (0..200).collect();
        let mask = dropout.mask(&module, &row_keys);
        assert!(mask.iter().all(|&value| value == 0.0 || value == 1.25));
        assert!((mask.iter().sum::<f32>() / 1e5 - 1.0).abs() < 0.006);
        assert_eq!(dropout.mask(&module, &[7]), mask[3500..4000]);
        assert_ne!(mask[..500], mask[500..1000]);
        assert_ne!(Dropout { step: 4, ..dropout }.mask(&module, &row_keys), mask);
    }
}
