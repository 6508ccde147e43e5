//! Sequence packing: joins samples into packs of about equal length, so that every step has about as many tokens.

use rand::RngExt;
use rand::seq::SliceRandom;

use super::sample::Sample;
use crate::util::random::stream;

/// Samples that go through a step together. None of them attends to another.
pub type Pack = Vec<Sample>;

#[derive(Debug, Clone, Copy)]
pub struct Packer {
    /// The most tokens in a pack.
    pub capacity: usize,
    /// The probability that a sample is concatenated to the one before it, and attends to it as a further turn would.
    pub concat_ratio: f64,
    /// The start token, which a sample loses when it is concatenated to another.
    pub bos_token_id: Option<u32>,
    pub seed: u64,
}

impl Packer {
    /// Shuffles the samples and packs them uncut, with a new pack whenever one does not fit. No sample may be longer
    /// than the capacity.
    pub fn pack_whole(&self, mut samples: Vec<Sample>) -> Vec<Pack> {
        let mut rng = stream(self.seed, "packing", &[]);
        samples.shuffle(&mut rng);
        let mut packs: Vec<Pack> = Vec::new();
        let mut free_tokens = 0;
        for sample in samples {
            match packs.last_mut() {
                Some(pack) if sample.len() <= free_tokens => {
                    free_tokens -= sample.len();
                    if rng.random_bool(self.concat_ratio) {
                        let previous = pack.last_mut().expect("a pack is never empty");
                        previous.append(&sample, usize::from(self.starts_with_bos(&sample)));
                    } else {
                        pack.push(sample);
                    }
                }
                _ => {
                    free_tokens = self.capacity - sample.len();
                    packs.push(vec![sample]);
                }
            }
        }
        packs
    }

    /// Packs as ESFT's reference code does, with its bugs.
    ///
    /// The samples are concatenated in the file's order. One that does not fit keeps only its end, and with probability
    /// `concat_ratio` a sample loses its first token as well. Attention crosses the whole pack, and a start token
    /// within it is a target.
    pub fn cut_and_fill(&self, samples: Vec<Sample>) -> Vec<Pack> {
        let mut rng = stream(self.seed, "packing", &[]);
        let mut rows = Vec::new();
        let mut current = Sample::default();
        for mut sample in samples {
            if sample.tokens.is_empty() {
                continue;
            }
            sample.loss_mask[0] = self.starts_with_bos(&sample);
            let overflow = sample.len().saturating_sub(self.capacity - current.len());
            let drops_first_token = !current.tokens.is_empty() && rng.random_bool(self.concat_ratio);
            current.append(&sample, overflow + usize::from(drops_first_token));
            if current.len() == self.capacity {
                rows.push(std::mem::take(&mut current));
            }
        }
        rows.push(current);

        let mut packs = Vec::new();
        for row in rows {
            let row = Sample::new(row.tokens, row.loss_mask);
            if row.loss_mask.contains(&true) {
                packs.push(vec![row]);
            }
        }
        packs
    }

    fn starts_with_bos(&self, sample: &Sample) -> bool {
        sample.tokens.first() == self.bos_token_id.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const BOS: u32 = 1;

    #[derive(Debug)]
    struct SampleSpec {
        has_bos: bool,
        loss_mask: Vec<bool>,
    }

    fn sample_specs(max_len: usize) -> impl Strategy<Value = Vec<SampleSpec>> {
        let loss_mask = prop::collection::vec(any::<bool>(), 2..=max_len);
        let spec = (any::<bool>(), loss_mask).prop_map(|(has_bos, loss_mask)| SampleSpec { has_bos, loss_mask });
        prop::collection::vec(spec, 0..40)
    }

    /// Builds samples in which no token but `BOS` occurs twice.
    fn samples_with_unique_tokens(specs: Vec<SampleSpec>) -> Vec<Sample> {
        let mut unused_ids = BOS + 1..;
        let mut samples = Vec::new();
        for SampleSpec { has_bos, loss_mask } in specs {
            let mut tokens: Vec<u32> = unused_ids.by_ref().take(loss_mask.len()).collect();
            if has_bos {
                tokens[0] = BOS;
            }
            samples.push(Sample::new(tokens, loss_mask));
        }
        samples
    }

    #[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
    struct Prediction {
        target: u32,
        previous: u32,
    }

    fn sorted_predictions(samples: &[Sample]) -> Vec<Prediction> {
        let mut predictions = Vec::new();
        for sample in samples {
            for position in sample.target_positions() {
                predictions.push(Prediction { target: sample.tokens[position], previous: sample.tokens[position - 1] });
            }
        }
        predictions.sort_unstable();
        predictions
    }

    fn sorted_targets(samples: &[Sample]) -> Vec<u32> {
        sorted_predictions(samples).iter().map(|prediction| prediction.target).collect()
    }

    fn num_tokens_without_bos(samples: &[Sample]) -> usize {
        samples.iter().flat_map(|sample| &sample.tokens).filter(|&&token| token != BOS).count()
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() })]

        #[test]
        fn no_token_is_lost_and_none_is_trained_twice(
            specs in sample_specs(16),
            capacity in 16..40usize,
            concat_ratio in prop::sample::select(vec![0.0, 0.3, 1.0]),
            seed: u64,
        ) {
            let samples = samples_with_unique_tokens(specs);
            let packer = Packer { capacity, concat_ratio, bos_token_id: Some(BOS), seed };
            let packs = packer.pack_whole(samples.clone());
            prop_assert_eq!(&packs, &packer.pack_whole(samples.clone()));
            prop_assert!(packs.iter().all(|pack| (1..=capacity).contains(&pack.iter().map(Sample::len).sum())));

            let packed = packs.concat();
            prop_assert_eq!(sorted_targets(&packed), sorted_targets(&samples));
            prop_assert_eq!(num_tokens_without_bos(&packed), num_tokens_without_bos(&samples));
            if concat_ratio == 0.0 {
                prop_assert!(packed.len() == samples.len() && packed.iter().all(|sample| samples.contains(sample)));
            } else if concat_ratio == 1.0 {
                prop_assert!(packs.iter().all(|pack| pack.len() == 1 && !pack[0].tokens[1..].contains(&BOS)));
            }
        }

        #[test]
        fn chunks_predict_every_target_once_from_the_same_token(specs in sample_specs(60), max_len in 2..20usize) {
            let samples = samples_with_unique_tokens(specs);
            let chunks: Vec<Sample> = samples.iter().flat_map(|sample| sample.chunks(max_len)).collect();
            prop_assert!(chunks.iter().all(|chunk| chunk.len() <= max_len));
            prop_assert_eq!(sorted_predictions(&chunks), sorted_predictions(&samples));
        }
    }

    #[test]
    fn cut_and_fill_loses_the_tokens_that_the_reference_code_loses() {
        let pack = |concat_ratio, samples: &[&[u32]]| {
            let samples = samples.iter().map(|tokens| Sample::trained_from(0, tokens.to_vec())).collect();
            Packer { capacity: 6, concat_ratio, bos_token_id: Some(BOS), seed: 0 }.cut_and_fill(samples).concat()
        };
        let one_row = |tokens: &[u32]| vec![Sample::trained_from(0, tokens.to_vec())];
        assert_eq!(pack(0.0, &[&[1, 2, 3], &[1, 4, 5, 6, 7]]), one_row(&[1, 2, 3, 5, 6, 7]));
        assert_eq!(pack(1.0, &[&[1, 2, 3], &[1, 4, 5, 6, 7], &[1, 8]]), one_row(&[1, 2, 3, 6, 7]));
        assert_eq!(pack(0.0, &[&[1, 2], &[1, 3]]), one_row(&[1, 2, 1, 3]));
        assert_eq!(pack(0.0, &[&[1, 2, 3, 4, 5, 6, 7, 8]]), one_row(&[3, 4, 5, 6, 7, 8]));
        assert_eq!(pack(0.0, &[]), []);
    }
}
