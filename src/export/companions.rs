//! The files beside an export's weights. They make other programs tokenise, prompt and decode as the adapter's run did.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::Exporter;
use crate::adapter::prompt_template::with_prompt;
use crate::backend::WeightDtype;
use crate::data::Tokenizer;
use crate::util::error::{Error, Result};
use crate::util::files::{REDOWNLOAD_HELP, list_dir, parent_dir, read_json, read_text, write_atomically, write_json};

const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const DEFAULT_TEMPLATE: &str = "chat_template.jinja";
const NAMED_TEMPLATES: &str = "additional_chat_templates";

/// What a model's folder may hold for its tokenizer.
const TOKENIZER_FILES: [&str; 7] = [
    "tokenizer.json",
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
];

/// The keys of a generation config that Temper does not apply, and that would make other programs answer otherwise.
const DECODING_KEYS: [&str; 9] = [
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "num_beams",
    "max_length",
];

type Config = Map<String, Value>;

impl Exporter<'_> {
    /// The model's file of this name, or an empty config.
    fn read_config(&self, name: &str) -> Result<Config> {
        let path = self.files.source.optional_file(name, self.monitor)?;
        path.map_or_else(|| Ok(Config::new()), |path| read_json(&path, REDOWNLOAD_HELP))
    }

    /// Copies the model's file of this name, if it has one.
    fn copy(&self, name: &str, folder: &Path) -> Result<()> {
        let Some(path) = self.files.source.optional_file(name, self.monitor)? else { return Ok(()) };
        write_atomically(&folder.join(name), &fs::read(&path).map_err(|cause| Error::reading(&path, &cause))?)
    }

    /// `config.json` for weights in `storage`, with the licence and any code that it names.
    pub(super) fn write_model_config(&self, storage: WeightDtype, folder: &Path) -> Result<()> {
        let mut config = self.read_config("config.json")?;
        // A config may name classes in Python files beside it. They are copied, and never run.
        let classes = config.get("auto_map").and_then(Value::as_object).into_iter().flat_map(Map::values);
        for (module, _) in classes.filter_map(|class| class.as_str()?.split_once('.')) {
            if module.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                self.copy(&format!("{module}.py"), folder)?;
            }
        }
        self.copy("LICENSE", folder)?;
        let dtype = json!(if storage == WeightDtype::F32 { "float32" } else { "bfloat16" });
        config.insert("dtype".into(), dtype.clone());
        config.insert("torch_dtype".into(), dtype);
        config.insert("tie_word_embeddings".into(), self.files.config.tie_word_embeddings.into());
        write_json(&folder.join("config.json"), &config)
    }

    /// The tokenizer, the chat templates and the generation config.
    pub(super) fn write_text_files(&self, folder: &Path) -> Result<()> {
        let tokenizer = self.files.tokenizer.for_adapter(self.adapter);
        TOKENIZER_FILES.iter().try_for_each(|name| self.copy(name, folder))?;
        let mut config = self.read_config(TOKENIZER_CONFIG)?;
        if self.adapter.is_some() {
            // With this class, `transformers` takes the file as it is, and does not rebuild parts of it.
            write_atomically(&folder.join("tokenizer.json"), tokenizer.to_json(&self.files.source.name())?.as_bytes())?;
            config.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
            for (name, token) in tokenizer.template.variables() {
                config.entry(name).or_insert_with(|| token.clone());
            }
        }
        if tokenizer.has_template() {
            self.write_templates(&tokenizer, &mut config, folder)?;
        }
        if !config.is_empty() {
            write_json(&folder.join(TOKENIZER_CONFIG), &config)?;
        }
        self.write_generation_config(&tokenizer, folder)
    }

    /// Each with the adapter's prompt. They also go into the tokenizer's `config`, since some tools look only there.
    fn write_templates(&self, tokenizer: &Tokenizer, config: &mut Config, folder: &Path) -> Result<()> {
        let mut templates = BTreeMap::new();
        if tokenizer.template_override().is_none() {
            templates = self.named_templates(config)?;
        }
        for named in tokenizer.template.sources() {
            templates.insert(named.name.to_owned(), with_prompt(named.source, self.usage()));
        }
        for (name, source) in &templates {
            let file =
                if name == "default" { DEFAULT_TEMPLATE.into() } else { format!("{NAMED_TEMPLATES}/{name}.jinja") };
            write_atomically(&folder.join(file), source.as_bytes())?;
        }
        let entry = match templates.len() {
            1 => json!(templates["default"]),
            _ => templates.iter().map(|(name, source)| json!({ "name": name, "template": source })).collect(),
        };
        config.insert("chat_template".into(), entry);
        Ok(())
    }

    /// The model's templates by name, those that Temper never chooses among them.
    fn named_templates(&self, config: &Config) -> Result<BTreeMap<String, String>> {
        let mut templates = BTreeMap::new();
        for entry in config.get("chat_template").and_then(Value::as_array).into_iter().flatten() {
            let is_file_name = |name: &&str| name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
            if let (Some(name), Some(source)) =
                (entry["name"].as_str().filter(is_file_name), entry["template"].as_str())
            {
                templates.insert(name.to_owned(), source.to_owned());
            }
        }
        if let Some(default) = self.files.source.optional_file(DEFAULT_TEMPLATE, self.monitor)? {
            let folder = parent_dir(&default).join(NAMED_TEMPLATES);
            for file in list_dir(&folder) {
                if let Some(name) = file.strip_suffix(".jinja") {
                    templates.insert(name.to_owned(), read_text(&folder.join(&file))?);
                }
            }
        }
        Ok(templates)
    }

    /// With every token that ends a reply, and the decoding that the adapter was judged with.
    fn write_generation_config(&self, tokenizer: &Tokenizer, folder: &Path) -> Result<()> {
        let mut config = self.read_config(GENERATION_CONFIG)?;
        match tokenizer.stop_token_ids()[..] {
            [] => {}
            [only] => drop(config.insert("eos_token_id".into(), only.into())),
            ref several => drop(config.insert("eos_token_id".into(), several.into())),
        }
        if let Some(usage) = self.usage().if_recorded() {
            config.retain(|key, _| !DECODING_KEYS.contains(&key.as_str()));
            config.insert("do_sample".into(), false.into());
            for (key, limit) in [("max_new_tokens", usage.max_new_tokens), ("min_new_tokens", usage.min_new_tokens)] {
                config.extend(limit.map(|limit| (key.to_owned(), limit.into())));
            }
        }
        write_json(&folder.join(GENERATION_CONFIG), &config)
    }
}
