//! Reads a model's tokenizer files, with the precedence that `AutoTokenizer.from_pretrained` gives them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Map, Value};
use tokenizers::Tokenizer;

use super::added_tokens::{add_tokens, set_bos_eos_post_processor};
use super::template_files::TemplateFiles;
use super::tokenizer_class::TokenizerClass;
use super::tokenizer_config::{STANDARD_TOKEN_NAMES, TokenizerConfig};
use crate::checkpoint::ModelSource;
use crate::checkpoint::tokenizer_file::{read_byte_level_bpe, read_tokenizer_json};
use crate::util::error::{Error, Result};
use crate::util::files::{REDOWNLOAD_HELP, read_json};
use crate::util::monitor::Monitor;
use crate::util::panics::catch_panic;

/// All that a model's files say about its tokenizer.
pub struct TokenizerFiles {
    pub tokenizer: Tokenizer,
    /// The text of each named special token, such as `bos_token`.
    pub named_tokens: Map<String, Value>,
    pub templates: TemplateFiles,
}

/// A tokenizer before the config is applied to it.
struct Vocabulary {
    tokenizer: Tokenizer,
    /// The path of its `tokenizer.json` or `vocab.json`.
    path: PathBuf,
}

impl TokenizerFiles {
    pub fn read(source: &ModelSource, model_type: &str, monitor: &dyn Monitor) -> Result<Self> {
        let tokenizer_json_path = source.optional_file("tokenizer.json", monitor)?;
        let has_tokenizer_json = tokenizer_json_path.is_some();
        let config_path = source.optional_file("tokenizer_config.json", monitor)?;
        let mut config = TokenizerConfig::read(config_path.as_deref())?;
        let class = TokenizerClass::detect(&config, model_type, has_tokenizer_json);
        let Vocabulary { mut tokenizer, path } = match tokenizer_json_path {
            Some(path) => Vocabulary { tokenizer: read_tokenizer_json(&path)?, path },
            None => read_vocab_and_merges(source, class, monitor)?,
        };
        let config_origin = config_path.unwrap_or(path).display().to_string();

        // The two legacy files count only for a config from before `added_tokens_decoder`.
        let mut legacy_added_tokens = BTreeMap::new();
        if config.get("added_tokens_decoder").is_none() {
            let map_path = source.optional_file("special_tokens_map.json", monitor)?;
            config.merge_special_tokens_map(TokenizerConfig::read(map_path.as_deref())?);
            if let Some(path) = source.optional_file("added_tokens.json", monitor)? {
                legacy_added_tokens = read_json(&path, REDOWNLOAD_HELP)?;
            }
        }
        for name in STANDARD_TOKEN_NAMES {
            if let Some(text) = class.default_token(name)
                && tokenizer.token_to_id(text).is_some()
            {
                config.set_default(name, text);
            }
        }

        let apply_config = || -> tokenizers::Result<()> {
            class.set_leading_space(&mut tokenizer, &config)?;
            add_tokens(&mut tokenizer, &config, legacy_added_tokens)?;
            // The post-processor in tokenizer.json wins over `add_bos_token` and `add_eos_token`.
            if !has_tokenizer_json {
                set_bos_eos_post_processor(&mut tokenizer, &config)?;
            }
            Ok(())
        };
        if let Err(cause) = catch_panic(apply_config).unwrap_or_else(|| Err("the tokenizer is faulty".into())) {
            let problem = format!("its tokens do not fit the tokenizer: {cause}");
            return Err(Error::input(config_origin, problem, REDOWNLOAD_HELP));
        }
        tokenizer.set_encode_special_tokens(config.flag("split_special_tokens") == Some(true));

        let templates = TemplateFiles::read(source, &config, &config_origin, monitor)?;
        let named_tokens = config
            .named_tokens()
            .into_iter()
            .map(|named| (named.name.to_owned(), named.token.content.into()))
            .collect();
        Ok(Self { tokenizer, named_tokens, templates })
    }
}

/// Builds the tokenizer of a model that has no `tokenizer.json` from its `vocab.json` and `merges.txt`.
fn read_vocab_and_merges(source: &ModelSource, class: TokenizerClass, monitor: &dyn Monitor) -> Result<Vocabulary> {
    if class.is_byte_level_bpe()
        && let Some(path) = source.optional_file("vocab.json", monitor)?
        && let Some(merges_path) = source.optional_file("merges.txt", monitor)?
    {
        let mut tokenizer = read_byte_level_bpe(&path, &merges_path)?;
        class
            .set_text_splitting(&mut tokenizer)
            .map_err(|cause| Error::input(path.display(), cause, REDOWNLOAD_HELP))?;
        return Ok(Vocabulary { tokenizer, path });
    }
    let help = "copy it from the model's repository; `save_pretrained` of a fast tokenizer writes it";
    Err(source.missing_file_error("tokenizer.json", help))
}
