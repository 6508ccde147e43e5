//! Samples joined into rows of about equal length, so that every step has about as many tokens.

use rand::RngExt;
use rand::seq::SliceRandom;

use super::Sample;
use crate::util::random::stream;

/// Samples that go through a step together. None of them sees another.
pub type Pack = Vec<Sample>;

#[derive(Debug, Clone, Copy)]
pub struct Packer {
    /// Tokens in a row.
    pub capacity: usize,
    /// The chance that a sample goes on from the one before it, as a further turn would.
    pub concat_ratio: f64,
    /// A sample that goes on from another leaves this out.
    pub bos_token_id: Option<u32>,
    pub seed: u64,
}

impl Packer {
    /// In a shuffled order, with a new row whenever a sample does not fit. None may be longer than a row.
    pub fn pack_whole(&self, mut samples: Vec<Sample>) -> Vec<Pack> {
        let mut stream = stream(self.seed, "packing", &[]);
        samples.shuffle(&mut stream);
        let (mut packs, mut free) = (Vec::<Pack>::new(), 0);
        for sample in samples {
            let Some(pack) = packs.last_mut().filter(|_| sample.len() <= free) else {
                free = self.capacity - sample.len();
                packs.push(vec![sample]);
                continue;
            };
            free -= sample.len();
            match pack.last_mut().filter(|_| stream.random_bool(self.concat_ratio)) {
                Some(last) => last.append(&sample, usize::from(sample.tokens.first() == self.bos_token_id.as_ref())),
                None => pack.push(sample),
            }
        }
        packs
    }

    /// The packing of ESFT's code, faults included. In the file's order, a sample keeps only the end that fits, and by
    /// chance loses its first token as well; attention crosses the whole row, and a start token is trained.
    pub fn cut_and_fill(&self, samples: Vec<Sample>) -> Vec<Pack> {
        let (mut stream, mut rows, mut open) = (stream(self.seed, "packing", &[]), Vec::new(), Sample::default());
        for mut sample in samples.into_iter().filter(|sample| sample.len() > 0) {
            sample.loss_mask[0] = sample.tokens.first() == self.bos_token_id.as_ref();
            let cut = sample.len().saturating_sub(self.capacity - open.len());
            open.append(&sample, cut + usize::from(open.len() > 0 && stream.random_bool(self.concat_ratio)));
            if open.len() == self.capacity {
                rows.push(std::mem::take(&mut open));
            }
        }
        let rows = rows.into_iter().chain([open]).map(|row| Sample::new(row.tokens, row.loss_mask));
        rows.filter(|row| !row.input_tokens().is_empty()).map(|row| vec![row]).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const START: u32 = 1;

    /// Samples in which every token but the start is unique, from each one's mask and whether it has a start token.
    fn numbered(masks: Vec<(bool, Vec<bool>)>) -> Vec<Sample> {
        let mut numbers = 2..;
        let sample = |(starts, mask): (bool, Vec<bool>)| {
            let tokens = (0..mask.len()).map(|at| if starts && at == 0 { START } else { numbers.next().unwrap() });
            Sample::new(tokens.collect(), mask)
        };
        masks.into_iter().map(sample).collect()
    }

    /// Each trained token with the one before it, sorted.
    fn lessons<'a>(samples: impl Iterator<Item = &'a Sample>) -> Vec<(u32, u32)> {
        let pairs =
            samples.flat_map(|sample| sample.target_positions().map(|at| (sample.tokens[at], sample.tokens[at - 1])));
        let mut pairs = Vec::from_iter(pairs);
        pairs.sort_unstable();
        pairs
    }

    fn masks(longest: usize) -> impl Strategy<Value = Vec<(bool, Vec<bool>)>> {
        prop::collection::vec((any::<bool>(), prop::collection::vec(any::<bool>(), 2..=longest)), 0..40)
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() })]

        #[test]
        fn no_token_is_lost_and_none_is_trained_twice(
            masks in masks(16),
            capacity in 16..40usize,
            concat_ratio in prop::sample::select(vec![0.0, 0.3, 1.0]),
            seed: u64,
        ) {
            let (samples, packer) = (numbered(masks), Packer { capacity, concat_ratio, bos_token_id: Some(START), seed });
            let packs = packer.pack_whole(samples.clone());
            prop_assert_eq!(&packs, &packer.pack_whole(samples.clone()));
            prop_assert!(packs.iter().all(|pack| (1..=capacity).contains(&pack.iter().map(Sample::len).sum())));

            let trained = |pairs: Vec<(u32, u32)>| Vec::from_iter(pairs.into_iter().map(|(token, _)| token));
            prop_assert_eq!(trained(lessons(packs.iter().flatten())), trained(lessons(samples.iter())));
            let packed = packs.concat();
            let content = |samples: &[Sample]| samples.iter().flat_map(|sample| &sample.tokens).filter(|&&token| token != START).count();
            prop_assert_eq!(content(&packed), content(&samples));
            if concat_ratio == 0.0 {
                prop_assert!(packed.len() == samples.len() && packed.iter().all(|sample| samples.contains(sample)));
            } else if concat_ratio == 1.0 {
                prop_assert!(packs.iter().all(|pack| pack.len() == 1 && !pack[0].tokens[1..].contains(&START)));
            }
        }

        #[test]
        fn pieces_predict_every_token_once_from_the_one_before(masks in masks(60), limit in 2..20usize) {
            let samples = numbered(masks);
            let pieces = Vec::from_iter(samples.iter().flat_map(|sample| sample.chunks(limit)));
            prop_assert!(pieces.iter().all(|piece| piece.len() <= limit));
            prop_assert_eq!(lessons(pieces.iter()), lessons(samples.iter()));
        }
    }

    #[test]
    fn cut_and_fill_loses_what_the_reference_loses() {
        let rows = |concat_ratio, samples: &[&[u32]]| {
            let samples = samples.iter().map(|tokens| Sample::trained_from(0, tokens.to_vec())).collect();
            Packer { capacity: 6, concat_ratio, bos_token_id: Some(START), seed: 0 }.cut_and_fill(samples).concat()
        };
        let whole = |tokens: &[u32]| vec![Sample::trained_from(0, tokens.to_vec())];
        assert_eq!(rows(0.0, &[&[1, 2, 3], &[1, 4, 5, 6, 7]]), whole(&[1, 2, 3, 5, 6, 7]));
        assert_eq!(rows(1.0, &[&[1, 2, 3], &[1, 4, 5, 6, 7], &[1, 8]]), whole(&[1, 2, 3, 6, 7]));
        assert_eq!(rows(0.0, &[&[1, 2], &[1, 3]]), whole(&[1, 2, 1, 3]));
        assert_eq!(rows(0.0, &[&[1, 2, 3, 4, 5, 6, 7, 8]]), whole(&[3, 4, 5, 6, 7, 8]));
        assert_eq!(rows(0.0, &[]), []);
    }
}
