//! An export's tokenizer, chat templates and generation config. With them, other programs tokenise, prompt and decode
//! as the adapter's run did.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::exporter::{Exporter, JsonObject};
use crate::adapter::prompt_template::with_prompt;
use crate::data::Tokenizer;
use crate::util::error::Result;
use crate::util::files::{list_dir, parent_dir, read_text, write_atomically, write_json};

const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
/// The file of the chat template that is called `default`.
const DEFAULT_TEMPLATE_FILE: &str = "chat_template.jinja";
/// The folder of the other chat templates, such as `tool_use.jinja`.
const NAMED_TEMPLATES_DIR: &str = "additional_chat_templates";

/// The files that a model's folder may hold for its tokenizer.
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
const UNAPPLIED_DECODING_KEYS: [&str; 9] = [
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

impl Exporter<'_> {
    /// Writes the tokenizer, the chat templates and the generation config to `folder`.
    pub(super) fn write_tokenizer_files(&self, folder: &Path) -> Result<()> {
        let tokenizer = self.files.tokenizer.for_adapter(self.adapter);
        for name in TOKENIZER_FILES {
            self.copy_model_file(name, folder)?;
        }
        let mut config = self.read_model_json(TOKENIZER_CONFIG)?;
        if self.adapter.is_some() {
            let tokenizer_json = tokenizer.to_json(&self.files.source.name())?;
            write_atomically(&folder.join("tokenizer.json"), tokenizer_json.as_bytes())?;
            // With this class, `transformers` takes the file as it is, and does not rebuild parts of it.
            config.insert("tokenizer_class".into(), json!("PreTrainedTokenizerFast"));
            for (name, token) in tokenizer.template.variables() {
                config.entry(name).or_insert_with(|| token.clone());
            }
        }
        if tokenizer.has_template() {
            let templates = self.chat_templates(&tokenizer, &config)?;
            write_template_files(&templates, folder)?;
            // Some tools look for templates only in the tokenizer's config.
            config.insert("chat_template".into(), chat_template_entry(&templates));
        }
        if !config.is_empty() {
            write_json(&folder.join(TOKENIZER_CONFIG), &config)?;
        }
        self.write_generation_config(&tokenizer, folder)
    }

    /// Returns the source of each chat template by name. Those that Temper uses carry the adapter's prompt.
    fn chat_templates(&self, tokenizer: &Tokenizer, tokenizer_config: &JsonObject) -> Result<BTreeMap<String, String>> {
        let mut templates = BTreeMap::new();
        if tokenizer.template_override().is_none() {
            templates = self.model_templates(tokenizer_config)?;
        }
        for template in tokenizer.template.sources() {
            templates.insert(template.name.to_owned(), with_prompt(template.source, self.prompt_format()));
        }
        Ok(templates)
    }

    /// Returns the source of each of the model's named templates, including those that Temper never uses.
    fn model_templates(&self, tokenizer_config: &JsonObject) -> Result<BTreeMap<String, String>> {
        let mut templates = BTreeMap::new();
        if let Some(Value::Array(entries)) = tokenizer_config.get("chat_template") {
            for entry in entries {
                // The name becomes that of a file, so it must not be a path.
                if let Some(name) = entry["name"].as_str()
                    && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-')
                    && let Some(source) = entry["template"].as_str()
                {
                    templates.insert(name.to_owned(), source.to_owned());
                }
            }
        }
        if let Some(default_file) = self.files.source.optional_file(DEFAULT_TEMPLATE_FILE, self.monitor)? {
            let folder = parent_dir(&default_file).join(NAMED_TEMPLATES_DIR);
            for file in list_dir(&folder) {
                if let Some(name) = file.strip_suffix(".jinja") {
                    templates.insert(name.to_owned(), read_text(&folder.join(&file))?);
                }
            }
        }
        Ok(templates)
    }

    /// Writes a generation config with every token that ends a reply, and the decoding that the adapter was judged
    /// with.
    fn write_generation_config(&self, tokenizer: &Tokenizer, folder: &Path) -> Result<()> {
        let mut config = self.read_model_json(GENERATION_CONFIG)?;
        let stop_token_ids = tokenizer.stop_token_ids();
        if let [only] = stop_token_ids[..] {
            config.insert("eos_token_id".into(), json!(only));
        } else if !stop_token_ids.is_empty() {
            config.insert("eos_token_id".into(), json!(stop_token_ids));
        }
        if let Some(format) = self.prompt_format().if_recorded() {
            config.retain(|key, _| !UNAPPLIED_DECODING_KEYS.contains(&key.as_str()));
            config.insert("do_sample".into(), json!(false));
            if let Some(limit) = format.max_new_tokens {
                config.insert("max_new_tokens".into(), json!(limit));
            }
            if let Some(limit) = format.min_new_tokens {
                config.insert("min_new_tokens".into(), json!(limit));
            }
        }
        write_json(&folder.join(GENERATION_CONFIG), &config)
    }
}

fn write_template_files(templates: &BTreeMap<String, String>, folder: &Path) -> Result<()> {
    for (name, source) in templates {
        let path = if name == "default" {
            folder.join(DEFAULT_TEMPLATE_FILE)
        } else {
            folder.join(NAMED_TEMPLATES_DIR).join(format!("{name}.jinja"))
        };
        write_atomically(&path, source.as_bytes())?;
    }
    Ok(())
}

/// Returns the value of `chat_template` in a tokenizer's config: the only template's source, or a list of named ones.
fn chat_template_entry(templates: &BTreeMap<String, String>) -> Value {
    if templates.len() == 1 {
        return json!(templates["default"]);
    }
    templates.iter().map(|(name, source)| json!({ "name": name, "template": source })).collect()
}
