//! A tokenizer and its chat templates from a model's files, with the precedence that `transformers` gives them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper,
    SplitDelimiterBehavior, Tokenizer,
};

use super::chat::{DEFAULT, TOOL_USE};
use crate::checkpoint::ModelSource;
use crate::checkpoint::vocabulary::{self, END_OF_TEXT};
use crate::util::error::{Error, Result};
use crate::util::files::{REDOWNLOAD_HELP, read_json, read_text};
use crate::util::monitor::Monitor;
use crate::util::panics::catch_panic;

/// In the order in which `transformers` gives new ones their ids.
const NAMED_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// How Qwen2's tokenizer finds words.
const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

type Config = Map<String, Value>;

pub(super) struct TokenizerFiles {
    pub tokenizer: Tokenizer,
    /// Such as `bos_token`, each with its text.
    pub named_tokens: Map<String, Value>,
    pub default_template: Option<TemplateFile>,
    pub tool_template: Option<TemplateFile>,
}

pub(super) struct TemplateFile {
    /// Where it is, for messages.
    pub origin: String,
    pub source: String,
}

/// The tokenizer classes of `transformers` that have defaults or switches of their own.
#[derive(Clone, Copy, PartialEq)]
enum Class {
    Gpt2,
    GptNeox,
    Qwen2,
    Llama,
    Other,
}

impl Class {
    /// As `AutoTokenizer` chooses it for a model of this `model_type`.
    fn of(config: &Config, family: &str, has_tokenizer_json: bool) -> Self {
        let named = config.get("tokenizer_class").and_then(Value::as_str).map(|name| name.trim_end_matches("Fast"));
        match (family, named) {
            ("mistral" | "mixtral" | "granitemoe", _) if has_tokenizer_json => Self::Other,
            ("qwen2", _) | ("qwen3" | "qwen2_moe" | "qwen3_moe", None) | (_, Some("Qwen2Tokenizer")) => Self::Qwen2,
            ("gpt_neox" | "olmoe", None) | (_, Some("GPTNeoXTokenizer")) => Self::GptNeox,
            (_, Some("LlamaTokenizer")) => Self::Llama,
            ("gpt2", None) | (_, Some("GPT2Tokenizer")) => Self::Gpt2,
            (_, None) if !has_tokenizer_json => Self::Gpt2,
            _ => Self::Other,
        }
    }

    /// The token of this name, where the config names none.
    fn default_token(self, name: &str) -> Option<&'static str> {
        match (self, name) {
            (Self::Gpt2 | Self::GptNeox, "bos_token" | "eos_token" | "unk_token") => Some(END_OF_TEXT),
            (Self::GptNeox, "pad_token") => Some("<|padding|>"),
            (Self::Qwen2, "eos_token" | "unk_token" | "pad_token") => Some(END_OF_TEXT),
            (Self::Llama, "bos_token") => Some("<s>"),
            (Self::Llama, "eos_token") => Some("</s>"),
            (Self::Llama, "unk_token") => Some("<unk>"),
            _ => None,
        }
    }
}

impl TokenizerFiles {
    /// `family` is the model's `model_type`.
    pub fn read(source: &ModelSource, family: &str, monitor: &dyn Monitor) -> Result<Self> {
        let remedy = "copy it from the model's repository; `save_pretrained` of a fast tokenizer writes it";
        let tokenizer_json = source.optional_file("tokenizer.json", monitor)?;
        let has_tokenizer_json = tokenizer_json.is_some();
        let config_path = source.optional_file("tokenizer_config.json", monitor)?;
        let mut config = read_config(config_path.as_deref())?;
        let class = Class::of(&config, family, has_tokenizer_json);
        let (path, mut tokenizer) = match tokenizer_json {
            Some(path) => (path.clone(), vocabulary::read(&path)?),
            None => from_older_files(source, class, monitor)?
                .ok_or_else(|| source.missing_file_error("tokenizer.json", remedy))?,
        };
        let origin = config_path.unwrap_or(path).display().to_string();

        // Only a config from before `added_tokens_decoder` leaves something to the two older files.
        let mut older_tokens = BTreeMap::new();
        if !config.contains_key("added_tokens_decoder") {
            merge_token_map(
                &mut config,
                read_config(source.optional_file("special_tokens_map.json", monitor)?.as_deref())?,
            );
            if let Some(path) = source.optional_file("added_tokens.json", monitor)? {
                older_tokens = read_json(&path, REDOWNLOAD_HELP)?;
            }
        }
        for name in NAMED_TOKENS {
            if let Some(token) = class.default_token(name).filter(|token| tokenizer.token_to_id(token).is_some()) {
                config.entry(name).or_insert(token.into());
            }
        }

        let configured = catch_panic(|| {
            set_leading_space(&mut tokenizer, class, &config)?;
            add_tokens(&mut tokenizer, &config, older_tokens)?;
            // The post-processor in tokenizer.json outranks `add_bos_token` and `add_eos_token`.
            if has_tokenizer_json { Ok(()) } else { set_start_and_end(&mut tokenizer, &config) }
        });
        if let Err(cause) = configured.unwrap_or_else(|| Err("the tokenizer is faulty".into())) {
            return Err(Error::input(origin, format!("its tokens do not fit the tokenizer: {cause}"), REDOWNLOAD_HELP));
        }
        tokenizer.set_encode_special_tokens(switch(&config, "split_special_tokens") == Some(true));

        let mut default_template = template_file(source, "chat_template.jinja", monitor)?;
        let mut tool_template = template_file(source, "additional_chat_templates/tool_use.jinja", monitor)?;
        if default_template.is_none() {
            let in_config = |name| {
                let source = named_template(config.get("chat_template")?, name)?;
                Some(TemplateFile { origin: origin.clone(), source: source.to_owned() })
            };
            default_template = in_config(DEFAULT);
            tool_template = tool_template.or_else(|| in_config(TOOL_USE));
        }
        let named_tokens = named_tokens(&config).map(|(name, token)| (name.to_owned(), token.content.into())).collect();
        Ok(Self { tokenizer, named_tokens, default_template, tool_template })
    }
}

/// One Jinja source for the template or templates in the text of a `tokenizer_config.json`. `None` for any other text.
pub fn template_in_config(text: &str) -> Option<String> {
    let config: Value = serde_json::from_str(text).ok()?;
    let default = named_template(&config["chat_template"], DEFAULT)?;
    let Some(tool_use) = named_template(&config["chat_template"], TOOL_USE) else { return Some(default.to_owned()) };
    // Jinja drops the newline that ends a template, and `+` keeps it from dropping more.
    let [default, tool_use] = [default, tool_use].map(|source| source.strip_suffix('\n').unwrap_or(source));
    Some(["{% if tools is not none %}\n", tool_use, "{%+ else %}\n", default, "{%+ endif %}"].concat())
}

fn read_config(path: Option<&Path>) -> Result<Config> {
    path.map_or(Ok(Map::new()), |path| read_json(path, REDOWNLOAD_HELP))
}

fn switch(config: &Config, name: &str) -> Option<bool> {
    config.get(name).and_then(Value::as_bool)
}

fn template_file(source: &ModelSource, name: &str, monitor: &dyn Monitor) -> Result<Option<TemplateFile>> {
    let Some(path) = source.optional_file(name, monitor)? else { return Ok(None) };
    Ok(Some(TemplateFile { origin: path.display().to_string(), source: read_text(&path)? }))
}

/// A config's `chat_template` is one template, or several with names.
fn named_template<'a>(entry: &'a Value, name: &str) -> Option<&'a str> {
    match entry {
        Value::Array(templates) => templates.iter().find(|template| template["name"] == name)?["template"].as_str(),
        Value::Object(templates) => templates.get(name)?.as_str(),
        single => single.as_str().filter(|_| name == DEFAULT),
    }
}

/// From `vocab.json` and `merges.txt`, with the path of the first. They do not say how text is split, so the class must.
fn from_older_files(source: &ModelSource, class: Class, monitor: &dyn Monitor) -> Result<Option<(PathBuf, Tokenizer)>> {
    if matches!(class, Class::Llama | Class::Other) {
        return Ok(None);
    }
    let Some(path) = source.optional_file("vocab.json", monitor)? else { return Ok(None) };
    let Some(merges) = source.optional_file("merges.txt", monitor)? else { return Ok(None) };
    let mut tokenizer = vocabulary::byte_level(&path, &merges)?;
    let damaged = |cause| Error::input(path.display(), cause, REDOWNLOAD_HELP);
    if class != Class::Gpt2 {
        tokenizer.with_normalizer(Some(NFC)).map_err(damaged)?;
    }
    if class == Class::Qwen2 {
        let pattern = SplitPattern::Regex(QWEN2_WORDS.to_owned());
        let words = Split::new(pattern, SplitDelimiterBehavior::Isolated, false).map_err(damaged)?;
        let bytes = ByteLevel::default().use_regex(false);
        tokenizer.with_pre_tokenizer(Some(Sequence::new(vec![words.into(), bytes.into()])));
    }
    Ok(Some((path, tokenizer)))
}

/// The entries of `special_tokens_map.json` outrank the config's, and its lists add to the config's.
fn merge_token_map(config: &mut Config, token_map: Config) {
    for (name, value) in token_map {
        match (config.get_mut(&name), value) {
            (Some(Value::Array(listed)), Value::Array(more)) => listed.extend(more),
            (_, value) => drop(config.insert(name, value)),
        }
    }
}

/// Applies `add_prefix_space`, and Llama's `legacy`, in the classes that have them.
fn set_leading_space(tokenizer: &mut Tokenizer, class: Class, config: &Config) -> tokenizers::Result<()> {
    let add_prefix_space = switch(config, "add_prefix_space");
    let is_sentencepiece = matches!(tokenizer.get_model(), ModelWrapper::BPE(model) if model.byte_fallback);
    match class {
        Class::Gpt2 | Class::GptNeox | Class::Qwen2 => {
            let mut pre_tokenizer = tokenizer.get_pre_tokenizer().cloned();
            if let Some(pre_tokenizer) = &mut pre_tokenizer {
                set_prefix_space(pre_tokenizer, add_prefix_space == Some(true));
            }
            tokenizer.with_pre_tokenizer(pre_tokenizer);
        }
        Class::Llama if is_sentencepiece => {
            let scheme = match (add_prefix_space, switch(config, "legacy")) {
                (Some(false), _) => PrependScheme::Never,
                (_, Some(true)) => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            let stripped_spaces = usize::from(scheme != PrependScheme::Never);
            let decoder: DecoderWrapper = serde_json::from_value(json!({ "type": "Sequence", "decoders": [
                { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
                { "type": "ByteFallback" },
                { "type": "Fuse" },
                { "type": "Strip", "content": " ", "start": stripped_spaces, "stop": 0 },
            ] }))?;
            tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
            tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false))).with_decoder(Some(decoder));
        }
        Class::Llama | Class::Other => {}
    }
    Ok(())
}

fn set_prefix_space(pre_tokenizer: &mut PreTokenizerWrapper, add_prefix_space: bool) {
    match pre_tokenizer {
        PreTokenizerWrapper::ByteLevel(bytes) => bytes.add_prefix_space = add_prefix_space,
        PreTokenizerWrapper::Sequence(steps) => {
            for step in steps.as_mut() {
                set_prefix_space(step, add_prefix_space);
            }
        }
        _ => {}
    }
}

/// A token in a config is its text, or an object with `content`. `is_special` holds unless the object says otherwise.
fn added_token(entry: &Value, is_special: bool) -> Option<AddedToken> {
    let content = entry.get("content").unwrap_or(entry).as_str()?;
    let flag = |name: &str, default: bool| entry[name].as_bool().unwrap_or(default);
    let is_special = flag("special", is_special);
    let token = AddedToken::from(content, is_special)
        .normalized(flag("normalized", !is_special))
        .single_word(flag("single_word", false))
        .lstrip(flag("lstrip", false))
        .rstrip(flag("rstrip", false));
    Some(token)
}

/// The entries such as `bos_token`, and those in `extra_special_tokens` if that gives them names.
fn named_tokens(config: &Config) -> impl Iterator<Item = (&str, AddedToken)> {
    let usual = NAMED_TOKENS.into_iter().filter_map(|name| config.get_key_value(name));
    let others = config.iter().filter(|(name, _)| name.ends_with("_token") && !NAMED_TOKENS.contains(&name.as_str()));
    let extra = config.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
    let entries = usual.chain(others).chain(extra);
    entries.filter_map(|(name, entry)| Some((name.as_str(), added_token(entry, true)?.special(true))))
}

/// The named tokens, and then those that are only listed.
fn special_tokens(config: &Config) -> Vec<AddedToken> {
    let lists = ["extra_special_tokens", "additional_special_tokens"].map(|key| config.get(key)?.as_array());
    let listed = lists.into_iter().flatten().find(|list| !list.is_empty()).into_iter().flatten();
    let listed = listed.filter_map(|entry| added_token(entry, true));
    named_tokens(config).map(|(_, token)| token).chain(listed).collect()
}

/// Adds the tokens that have ids, in the order of these, and then the special tokens that are still missing.
/// `older_tokens` is the content of `added_tokens.json`.
fn add_tokens(
    tokenizer: &mut Tokenizer,
    config: &Config,
    older_tokens: BTreeMap<String, u32>,
) -> tokenizers::Result<()> {
    let special = special_tokens(config);
    let mut by_id = BTreeMap::new();
    for (content, id) in older_tokens {
        let is_special = special.iter().any(|token| token.content == content);
        by_id.insert(id, AddedToken::from(content, is_special));
    }
    by_id.extend(tokenizer.get_added_tokens_decoder());
    for (id, entry) in config.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten() {
        let token = added_token(entry, false).ok_or_else(|| format!("added token {id} has no `content`"))?;
        by_id.insert(id.parse().map_err(|_| format!("{id:?} in `added_tokens_decoder` is no id"))?, token);
    }

    let mut tokens: Vec<AddedToken> = by_id.into_values().collect();
    for (_, named) in named_tokens(config) {
        if let Some(token) = tokens.iter_mut().find(|token| token.content == named.content) {
            token.special = true;
        }
    }
    for token in special {
        if tokens.iter().all(|known| known.content != token.content) {
            tokens.push(token);
        }
    }
    tokenizer.add_tokens(tokens).map(drop)
}

/// Applies `add_bos_token` and `add_eos_token`.
fn set_start_and_end(tokenizer: &mut Tokenizer, config: &Config) -> tokenizers::Result<()> {
    let mut pieces = Vec::new();
    let mut special_tokens = Map::new();
    for name in ["bos_token", "text", "eos_token"] {
        if name == "text" {
            pieces.push(json!({ "Sequence": { "id": "A", "type_id": 0 } }));
        } else if switch(config, &format!("add_{name}")) == Some(true)
            && let Some(token) = config.get(name).and_then(|entry| added_token(entry, true))
            && let Some(id) = tokenizer.token_to_id(&token.content)
        {
            pieces.push(json!({ "SpecialToken": { "id": name, "type_id": 0 } }));
            special_tokens.insert(name.to_owned(), json!({ "id": name, "ids": [id], "tokens": [token.content] }));
        }
    }
    let second = json!({ "Sequence": { "id": "B", "type_id": 1 } });
    let pair = [&pieces[..], &[second]].concat();
    let processor =
        json!({ "type": "TemplateProcessing", "single": pieces, "pair": pair, "special_tokens": special_tokens });
    tokenizer.with_post_processor(Some(serde_json::from_value::<PostProcessorWrapper>(processor)?));
    Ok(())
}
