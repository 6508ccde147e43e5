//! Fixtures for the tests of the tokenizer: the tiny Llama's byte-level BPE, a SentencePiece tokenizer, and templates
//! with the quirks of real ones.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::{Conversation, Message, Row, Tokenizer, conversation_with_tools, read_messages};
use crate::generate::{AssistantFormat, Completion, DecodeConfig, TextStream};
use crate::pretrained::ModelFiles;

mod control_tokens;
mod long_inputs;
mod replies;
mod tokenizer_files;

/// The id of `<s>`.
const BOS: u32 = 0;
/// The id of `<|end|>`.
const END_OF_TURN: u32 = 4;

/// A template that keeps reasoning only in the replies since the user's last turn, and groups the results of tools.
const QWEN3_STYLE_TEMPLATE: &str = r#"{% set ns = namespace(request=0) %}
{% for m in messages %}{% if m.role == 'user' and not m.content.startswith('<tool_response>') %}{% set ns.request = loop.index0 %}{% endif %}{% endfor %}
{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}
{% for m in messages %}
{% if m.role == 'assistant' %}
{{ '<|assistant|>\n' }}{% if loop.index0 > ns.request and (loop.last or '</think>' in m.content) %}
{{ '<think>' + (m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '') + '</think>\n' }}{% endif %}
{{ m.content.split('</think>')[-1].lstrip('\n') }}{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>
{% elif m.role == 'tool' %}
{% if loop.previtem.role != 'tool' %}<|user|>{% endif %}<tool_response>{{ m.content }}</tool_response>{% if loop.last or loop.nextitem.role != 'tool' %}<|end|>{% endif %}
{% else %}
<|{{ m.role }}|>{{ m.content }}<|end|>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"#;

/// A template that moves the system turn and the tools to the user's last turn, and requires the roles to alternate.
const MISTRAL_STYLE_TEMPLATE: &str = "{% set turns = messages[1:] if messages[0].role == 'system' else messages %}\
    {% set last = turns | selectattr('role', 'equalto', 'user') | list | last %}{% set ns = namespace(spoken=0) %}\
    {% for m in turns if m.role != 'tool' and not m.tool_calls %}\
    {% if (m.role == 'user') != (ns.spoken % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}\
    {% set ns.spoken = ns.spoken + 1 %}{% endfor %}{{ bos_token }}\
    {% for m in turns %}{% if m.role == 'user' %}{% if tools and m == last %}[TOOLS] {{ tools | tojson }}{% endif %}\
    <|user|> {% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}{{ m.content }}<|assistant|>\
    {% elif m.tool_calls %}[CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}{{ eos_token }}\
    {% elif m.role == 'tool' %}[RESULT] {{ m.content }}[/RESULT]{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}";

/// A template that puts the tools in the user's first turn, and trims every turn.
const LLAMA3_STYLE_TEMPLATE: &str = "{{ bos_token }}{% set ns = namespace(tools=tools) %}{% for m in messages %}\
    {{ '<|system|>' + ('ipython' if m.role == 'tool' else m.role) + '<|user|>\\n\\n' }}\
    {% if m.role == 'user' and ns.tools %}{{ ns.tools | tojson(indent=4) }}{% set ns.tools = none %}{% endif %}\
    {% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% else %}{{ m.content | trim }}{% endif %}<|end|>{% endfor %}\
    {% if add_generation_prompt %}{{ '<|system|>assistant<|user|>\\n\\n' }}{% endif %}";

/// Reads one of the tiny Llama's JSON files.
fn llama_json(name: &str) -> Value {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("models/llama").join(name);
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Opens the tiny Llama with room for more tokens, and with the files in `overrides` in place of its own. A string is
/// written as it is, and `null` removes a file.
fn open_tiny_model(overrides: Value) -> ModelFiles {
    let mut files = serde_json::Map::new();
    for name in ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"] {
        files.insert(name.to_owned(), llama_json(name));
    }
    files["config.json"]["vocab_size"] = json!(320);
    files.extend(overrides.as_object().unwrap().clone());

    let dir = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let text = match content {
            Value::Null => continue,
            Value::String(text) => text,
            json => json.to_string(),
        };
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    ModelFiles::open(dir.path().to_str().unwrap(), None, &()).unwrap()
}

fn tiny_tokenizer() -> Tokenizer {
    open_tiny_model(json!({})).tokenizer
}

/// Returns the tiny Llama's `tokenizer_config.json` with these entries.
fn tokenizer_config_with(entries: Value) -> Value {
    let mut config = llama_json("tokenizer_config.json");
    config.as_object_mut().unwrap().extend(entries.as_object().unwrap().clone());
    config
}

/// Returns a tokenizer like Llama 2's, in the legacy form whose normalizer puts a space before the text and after every
/// special token.
fn sentencepiece_tokenizer(config: Value) -> Tokenizer {
    let mut file = llama_json("tokenizer.json");
    let merges = [["▁", "y"], ["e", "s"], ["▁y", "es"], ["▁", "a"], ["a", "a"], ["aa", "aa"], ["▁", "▁"]];
    let special = ["<s>", "<|user|>", "<|assistant|>", "<|system|>", "<|end|>", "</s>"].map(str::to_owned);
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let letters = ('a'..='z').chain(['▁']).map(String::from);
    let pieces = special.into_iter().chain(bytes).chain(letters).chain(merges.map(|pair| pair.concat()));
    let vocabulary: Value = pieces.zip(0..).collect();
    file["model"] = json!({ "type": "BPE", "byte_fallback": true, "vocab": vocabulary, "merges": merges });
    file["pre_tokenizer"] = Value::Null;
    file["normalizer"] = json!({ "type": "Sequence", "normalizers": [
        { "type": "Prepend", "prepend": "▁" },
        { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
    ] });
    file["decoder"] = json!({ "type": "Sequence", "decoders": [
        { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
        { "type": "ByteFallback" },
        { "type": "Fuse" },
        { "type": "Strip", "content": " ", "start": 1, "stop": 0 },
    ] });
    open_tiny_model(json!({ "tokenizer.json": file, "tokenizer_config.json": tokenizer_config_with(config) })).tokenizer
}

fn parse_conversation(row: Value) -> Conversation {
    let row = Row::new("a row", serde_json::from_value(row).unwrap());
    conversation_with_tools(&row, read_messages(&row, "messages").unwrap()).unwrap()
}

/// Returns a conversation in which the user and the assistant say these in turn.
fn alternating_turns(texts: &[&str]) -> Conversation {
    let roles = ["user", "assistant"].into_iter().cycle();
    let messages: Vec<Message> = roles.zip(texts).map(|(role, text)| Message::new(role, *text)).collect();
    messages.into()
}

/// Returns the text under which the vocabulary lists each token.
fn token_texts(tokenizer: &Tokenizer, tokens: &[u32]) -> Vec<String> {
    tokens.iter().map(|&token| tokenizer.encoder.inner.id_to_token(token).unwrap()).collect()
}

/// Returns what the `tokenizers` library makes of the whole text at once.
fn reference_tokens(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    tokenizer.encoder.inner.encode(text, false).unwrap().get_ids().to_vec()
}

/// Returns the tokens that count towards the loss when the prompt is masked.
fn target_tokens(tokenizer: &Tokenizer, conversation: &Conversation) -> Vec<u32> {
    let (sample, _) = tokenizer.encode_sample(conversation, true, &[], &"").unwrap();
    sample.target_positions().map(|position| sample.tokens[position]).collect()
}
