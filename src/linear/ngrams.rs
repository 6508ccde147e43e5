//! TF-IDF features of a text's words, pairs of words, and runs of two to five characters within a word.
//!
//! An n-gram is known only by its hash, so a stored vocabulary spells no word of the training rows. The hashes are part
//! of the stored format, and `src/export/modeling_temper.py` computes the same.

use std::cmp::Reverse;
use std::collections::HashMap;

use rayon::prelude::*;

use super::model::SparseFeature;

/// A hash has 23 bits, and this one more if it is of characters. So it is exact as an f32, in which it is stored.
const CHARACTER_BIT: u32 = 1 << 23;
const CHARACTER_NGRAM_LENGTHS: std::ops::RangeInclusive<usize> = 2..=5;

/// The most n-grams in a vocabulary, and the most weights that they may have for all labels together.
const MAX_NGRAMS: usize = 1 << 18;
const MAX_WEIGHTS: usize = 1 << 25;

/// The n-grams that a model has weights for.
#[derive(Debug, Clone)]
pub struct NgramVocabulary {
    /// The hashes in ascending order. The position of a hash is the index of its feature.
    pub hashes: Vec<u32>,
    /// The inverse document frequency of each n-gram, and then that of any unknown one.
    pub idf: Vec<f32>,
}

impl NgramVocabulary {
    /// Keeps the n-grams that occur in the most `texts`.
    pub fn fit(texts: &[&str], num_labels: usize) -> Self {
        let mut num_texts_by_hash: HashMap<u32, u32> = HashMap::new();
        for chunk in texts.chunks(4096) {
            let hashes: Vec<Vec<u32>> = chunk.par_iter().map(|text| sorted_hashes(text)).collect();
            for mut hashes in hashes {
                hashes.dedup();
                for hash in hashes {
                    *num_texts_by_hash.entry(hash).or_default() += 1;
                }
            }
        }
        let mut hashes: Vec<u32> = num_texts_by_hash.keys().copied().collect();
        hashes.sort_by_cached_key(|hash| (Reverse(num_texts_by_hash[hash]), *hash));
        hashes.truncate(MAX_NGRAMS.min(MAX_WEIGHTS / num_labels));
        hashes.sort_unstable();

        let idf_of = |num_texts: u32| inverse_document_frequency(num_texts, texts.len()) as f32;
        let mut idf: Vec<f32> = hashes.iter().map(|hash| idf_of(num_texts_by_hash[hash])).collect();
        idf.push(idf_of(1));
        Self { hashes, idf }
    }

    /// Returns a text's features. Those of words and those of characters each have half of `squared_norm`.
    ///
    /// Unknown n-grams count towards the norm, so a new text is scaled as a training text is.
    pub fn features(&self, text: &str, squared_norm: f32) -> Vec<SparseFeature> {
        let hashes = sorted_hashes(text);
        let (of_words, of_characters) = hashes.split_at(hashes.partition_point(|&hash| hash < CHARACTER_BIT));
        let mut features = Vec::new();
        for block in [of_words, of_characters] {
            let first_feature = features.len();
            let mut sum_of_squares = 0.0;
            for repeats in block.chunk_by(|a, b| a == b) {
                let index = self.hashes.binary_search(&repeats[0]).ok();
                let value = (1.0 + (repeats.len() as f32).ln()) * self.idf[index.unwrap_or(self.hashes.len())];
                sum_of_squares += value * value;
                if let Some(index) = index {
                    features.push(SparseFeature { index: index as u32, value });
                }
            }
            for feature in &mut features[first_feature..] {
                feature.value *= (0.5 * squared_norm / sum_of_squares).sqrt();
            }
        }
        features.shrink_to_fit();
        features
    }
}

/// Returns the smoothed IDF of a term that `num_with_term` of `num_texts` texts have, as scikit-learn defines it.
pub fn inverse_document_frequency(num_with_term: u32, num_texts: usize) -> f64 {
    ((1 + num_texts) as f64 / f64::from(1 + num_with_term)).ln() + 1.0
}

/// Returns the hash of every n-gram of `text`, as often as it occurs. Letter case is ignored.
fn sorted_hashes(text: &str) -> Vec<u32> {
    let hash = |ngram: &str| crc32fast::hash(ngram.as_bytes()) % CHARACTER_BIT;
    let text = text.to_lowercase();

    let is_separator = |character: char| character.is_ascii_whitespace() || character.is_ascii_punctuation();
    let words: Vec<&str> = text.split(is_separator).filter(|word| !word.is_empty()).collect();
    let mut hashes: Vec<u32> = words.iter().map(|word| hash(word)).collect();
    hashes.extend(words.windows(2).map(|pair| hash(&pair.join(" "))));

    for word in text.split_ascii_whitespace() {
        let padded = format!(" {word} ");
        let mut boundaries: Vec<usize> = padded.char_indices().map(|(offset, _)| offset).collect();
        boundaries.push(padded.len());
        for length in CHARACTER_NGRAM_LENGTHS {
            for window in boundaries.windows(length + 1) {
                hashes.push(CHARACTER_BIT | hash(&padded[window[0]..window[length]]));
            }
        }
    }
    hashes.sort_unstable();
    hashes
}
