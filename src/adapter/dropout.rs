//! Dropout on the inputs of LoRA's factors.
//!
//! A mask is a function of the step, the matrix, and a row's token and position. It is thus the same however a step is
//! divided into passes, and when a layer is computed again.

use rand::RngExt;
use rayon::prelude::*;

use super::Site;
use crate::random::stream;

#[derive(Debug, Clone, Copy)]
pub struct Dropout {
    /// The chance that an input is dropped: above 0 and below 1.
    pub chance: f64,
    pub seed: u64,
    pub step: usize,
}

impl Dropout {
    /// A row for each of `keys`, of zeros and of the factor that keeps the mean at 1.
    pub(super) fn mask(self, site: &Site, keys: &[u64]) -> Vec<f32> {
        let own: u64 = stream(self.seed, &format!("dropout {}", site.name), &[self.step as u64]).random();
        let (threshold, kept) = ((self.chance * 2f64.powi(64)) as u64, (1.0 - self.chance).recip() as f32);
        let mut mask = vec![0.0; keys.len() * site.inputs];
        mask.par_chunks_mut(site.inputs).zip(keys).with_min_len(16).for_each(|(row, &key)| {
            let start = scramble(own ^ key);
            for (column, value) in (0..).zip(row) {
                *value = if scramble(start.wrapping_add(column)) < threshold { 0.0 } else { kept };
            }
        });
        mask
    }
}

/// Steele, Lea and Flood's SplitMix64 of a counter. A cipher's stream for every row would cost more than the factors.
fn scramble(counter: u64) -> u64 {
    let bits = counter.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_drops_its_share_keeps_the_mean_and_depends_on_no_other_row() {
        let site = Site { name: "m".into(), layer: 0, role: crate::adapter::Role::Mlp, outputs: 1, inputs: 500 };
        let (dropout, keys) = (Dropout { chance: 0.2, seed: 1, step: 3 }, Vec::from_iter(0..200));
        let mask = dropout.mask(&site, &keys);
        assert!(mask.iter().all(|&value| value == 0.0 || value == 1.25));
        assert!((mask.iter().sum::<f32>() / 1e5 - 1.0).abs() < 0.006);
        assert_eq!(dropout.mask(&site, &[7]), mask[3500..4000]);
        assert_ne!(mask[..500], mask[500..1000]);
        assert_ne!(Dropout { step: 4, ..dropout }.mask(&site, &keys), mask);
    }
}
