//! A tokenizer as llama.cpp needs it. It has two algorithms for these models: byte-level BPE, and SentencePiece's BPE.
//!
//! The error of each function here says what the tokenizer has that llama.cpp cannot reproduce.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::file::Metadata;
use super::pre_tokenizer::{byte_level_rule, steps};
use super::rstrip;

/// SentencePiece's stand-in for a space.
const METASPACE: &str = "▁";

/// The values of `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

/// The parts of a `tokenizer.json` that are read by name.
#[derive(Deserialize)]
struct TokenizerFile {
    added_tokens: Vec<tokenizers::tokenizer::AddedToken>,
    model: BpeModel,
}

#[derive(Deserialize)]
struct BpeModel {
    vocab: HashMap<String, usize>,
    merges: Vec<[String; 2]>,
    unk_token: Option<String>,
    byte_fallback: bool,
}

enum Algorithm {
    ByteLevel {
        rule: &'static str,
    },
    /// `scores` has each token's priority in merging.
    SentencePiece {
        scores: Vec<f32>,
        space_prefix: SpacePrefix,
    },
}

/// Where a SentencePiece tokenizer puts a space that the text lacks.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SpacePrefix {
    Never,
    /// At the start of the text, and after each added token.
    Always,
    /// At the start of the text, unless that is an added token.
    First,
}

pub struct Vocabulary {
    /// One token for each row of the embedding.
    tokens: Vec<String>,
    token_types: Vec<TokenType>,
    merges: Vec<[String; 2]>,
    algorithm: Algorithm,
    /// Whether the tokenizer brings text to Unicode NFC, which llama.cpp leaves out.
    pub normalizes: bool,
    /// Whether added tokens take in the whitespace after them.
    pub strips_whitespace: bool,
}

impl Vocabulary {
    /// Takes a `tokenizer.json` as the `tokenizers` library writes it, and the source of the chat template.
    pub fn new(tokenizer: &Value, vocab_size: usize, template: &str) -> Result<Self, String> {
        let model_json = &tokenizer["model"];
        let has_affix = |key: &str| model_json[key].as_str().is_some_and(|affix| !affix.is_empty());
        if model_json["type"] != "BPE" || has_affix("continuing_subword_prefix") || has_affix("end_of_word_suffix") {
            return Err("its model, which is not plain BPE".to_owned());
        }
        let TokenizerFile { added_tokens, model } =
            TokenizerFile::deserialize(tokenizer).map_err(|cause| cause.to_string())?;

        let mut tokens: Vec<String> = (0..vocab_size).map(|id| format!("[PAD{id}]")).collect();
        let mut token_types = vec![TokenType::Unused; vocab_size];
        // A token beyond the embedding is one that the model can neither read nor write.
        let mut set = |id: usize, token: &str, token_type| {
            if id < vocab_size {
                token.clone_into(&mut tokens[id]);
                token_types[id] = token_type;
            }
        };
        for (token, &id) in &model.vocab {
            let is_byte = model.byte_fallback && token.len() == "<0x00>".len() && token.starts_with("<0x");
            set(id, token, if is_byte { TokenType::Byte } else { TokenType::Normal });
        }
        for (index, added) in added_tokens.iter().enumerate() {
            let id = tokenizer["added_tokens"][index]["id"].as_u64().map_or(usize::MAX, |id| id as usize);
            let token_type = match added.special {
                true if model.byte_fallback && model.unk_token.as_ref() == Some(&added.content) => TokenType::Unknown,
                true => TokenType::Control,
                false => TokenType::UserDefined,
            };
            set(id, &added.content, token_type);
        }

        // A control token that the template never writes does not occur in a prompt.
        let in_prompts: Vec<_> =
            added_tokens.iter().filter(|added| !added.special || template.contains(&added.content)).collect();
        let strips_whitespace = rstrip::must_strip(&in_prompts)
            .map_err(|added| format!("the `lstrip`, `rstrip` or `single_word` of its token {:?}", added.content))?;
        if strips_whitespace {
            name_spare_tokens(&mut tokens, &token_types).ok_or("the `rstrip` of its tokens")?;
        }

        let mut normalizers = steps(&tokenizer["normalizer"]);
        let normalizes = normalizers.extract_if(.., |step| step["type"] == "NFC").count() > 0;
        let algorithm = if model.byte_fallback {
            let space_prefix = space_prefix(&normalizers, &steps(&tokenizer["pre_tokenizer"]))
                .ok_or("its `normalizer` and `pre_tokenizer`")?;
            Algorithm::SentencePiece { scores: merge_scores(&model, &tokens, &token_types)?, space_prefix }
        } else if normalizers.is_empty() {
            Algorithm::ByteLevel { rule: byte_level_rule(tokenizer).ok_or("its `pre_tokenizer`")? }
        } else {
            return Err("its `normalizer`".to_owned());
        };
        Ok(Self { tokens, token_types, merges: model.merges, algorithm, normalizes, strips_whitespace })
    }

    /// Returns what must go before a `prompt` so that llama.cpp gives it the tokenizer's own tokens.
    pub fn missing_prefix(&self, prompt: &str) -> &'static str {
        let is_added = |token_type: &TokenType| matches!(token_type, TokenType::Control | TokenType::UserDefined);
        let mut added_tokens = self.tokens.iter().zip(&self.token_types).filter(|(_, token_type)| is_added(token_type));
        let has_prefix = prompt.starts_with(' ') || added_tokens.any(|(token, _)| prompt.starts_with(token));
        match self.algorithm {
            Algorithm::SentencePiece { space_prefix: SpacePrefix::First, .. } if !has_prefix => " ",
            _ => "",
        }
    }

    /// `is_for_chat` says whether prompts come from a chat template, and so get any [`Self::missing_prefix`].
    pub fn add_metadata(&self, is_for_chat: bool, metadata: &mut Metadata) {
        match &self.algorithm {
            Algorithm::ByteLevel { rule } => {
                metadata.add("tokenizer.ggml.model", "gpt2");
                metadata.add("tokenizer.ggml.pre", *rule);
                let merges: Vec<String> = self.merges.iter().map(|pair| pair.join(" ")).collect();
                metadata.add("tokenizer.ggml.merges", Vec::from_iter(merges.iter().map(String::as_str)));
            }
            Algorithm::SentencePiece { scores, space_prefix } => {
                metadata.add("tokenizer.ggml.model", "llama");
                metadata.add("tokenizer.ggml.pre", "default");
                metadata.add("tokenizer.ggml.scores", scores.clone());
                // llama.cpp puts its space after every added token too.
                let adds_space =
                    *space_prefix == SpacePrefix::Always || (*space_prefix == SpacePrefix::First && !is_for_chat);
                metadata.add("tokenizer.ggml.add_space_prefix", adds_space);
            }
        }
        metadata.add("tokenizer.ggml.tokens", Vec::from_iter(self.tokens.iter().map(String::as_str)));
        metadata.add("tokenizer.ggml.token_type", Vec::from_iter(self.token_types.iter().map(|&kind| kind as i32)));
        if let Some(id) = self.token_types.iter().position(|&token_type| token_type == TokenType::Unknown) {
            metadata.add("tokenizer.ggml.unknown_token_id", id);
        }
    }
}

/// Gives unused rows of the embedding the names that llama.cpp requires in order to strip. Returns `None` if there are
/// too few.
fn name_spare_tokens(tokens: &mut [String], token_types: &[TokenType]) -> Option<()> {
    let mut spare_ids = (0..tokens.len()).filter(|&id| token_types[id] == TokenType::Unused);
    for required in rstrip::REQUIRED_TOKENS {
        if !tokens.iter().any(|token| token == required) {
            required.clone_into(&mut tokens[spare_ids.next()?]);
        }
    }
    Some(())
}

/// Returns `None` unless the steps do nothing but turn spaces into [`METASPACE`] and add one.
fn space_prefix(normalizers: &[&Value], pre_tokenizers: &[&Value]) -> Option<SpacePrefix> {
    let replace = json!({ "type": "Replace", "pattern": { "String": " " }, "content": METASPACE });
    let prepend = json!({ "type": "Prepend", "prepend": METASPACE });
    // Gemma splits at spaces, of which its normalizer has left none.
    let splits_at_spaces = |step: &&Value| step["type"] == "Split" && step["pattern"]["String"] == " ";
    match (normalizers, pre_tokenizers) {
        ([first, second], []) if **first == prepend && **second == replace => Some(SpacePrefix::Always),
        ([only], steps) if **only == replace && steps.iter().all(splits_at_spaces) => Some(SpacePrefix::Never),
        ([], [only]) if only["type"] == "Metaspace" && only["replacement"] == METASPACE && only["split"] == false => {
            match only["prepend_scheme"].as_str()? {
                "always" => Some(SpacePrefix::Always),
                "first" => Some(SpacePrefix::First),
                _ => Some(SpacePrefix::Never),
            }
        }
        _ => None,
    }
}

/// Returns a score for each token that ranks it as its first merge is ranked.
///
/// SentencePiece has no list of merges, and joins any two tokens that make a third. So the list must have all of those.
fn merge_scores(model: &BpeModel, tokens: &[String], token_types: &[TokenType]) -> Result<Vec<f32>, String> {
    let mut ranks_by_token: HashMap<String, Vec<usize>> = HashMap::new();
    for (rank, pair) in model.merges.iter().enumerate() {
        ranks_by_token.entry(pair.concat()).or_default().push(rank);
    }
    let mut scores = Vec::new();
    for (token, &token_type) in tokens.iter().zip(token_types) {
        let ranks = ranks_by_token.get(token).map_or(&[][..], Vec::as_slice);
        let splits = token.char_indices().skip(1).map(|(offset, _)| token.split_at(offset));
        let is_in_vocab = |piece| model.vocab.contains_key(piece);
        let num_possible_merges = splits.filter(|&(left, right)| is_in_vocab(left) && is_in_vocab(right)).count();
        if token_type == TokenType::Normal && ranks.len() < num_possible_merges {
            return Err(format!("its `merges`, which lack some of the ways to make the token {token:?}"));
        }
        scores.push(-(ranks.first().copied().unwrap_or(model.merges.len()) as f32));
    }
    Ok(scores)
}
