//! A classification head: a linear layer that names a text's labels in one forward pass, with nothing generated.
//!
//! It reads two kinds of feature. The first are the hidden states after several layers, averaged over the text's tokens
//! and taken at its last token. The second are the TF-IDF features of the text's n-grams.

mod config;
mod head;
#[cfg(test)]
mod tests;
mod trained;

pub use config::{ClassificationHeadConfig, LAST_TOKEN_SQUARED_NORM, MEAN_SQUARED_NORM, NGRAM_SQUARED_NORM};
pub use head::{ClassificationHead, FeatureScaler, fit_token_weights, reply_with_labels};
pub use trained::TrainedHead;
