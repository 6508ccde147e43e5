//! Tokens of texts and conversations, on the tiny models' tokenizer and on one of SentencePiece's kind.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::{Conversation, Message, Row, Tokenizer, read_messages, read_tools};
use crate::generate::{AssistantFormat, Completion, DecodeConfig, FinishReason};
use crate::pretrained::ModelFiles;

mod controls;
mod files;
mod long;
mod replies;

const START: u32 = 0;
const END: u32 = 4;

/// Gives thoughts only to the replies since the last request, and groups the results of tools.
const LIKE_QWEN3: &str = r#"{% set ns = namespace(request=0) %}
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

/// Moves the system turn and the tools to the last request, and insists that the speakers alternate.
const LIKE_MISTRAL: &str = "{% set turns = messages[1:] if messages[0].role == 'system' else messages %}\
    {% set last = turns | selectattr('role', 'equalto', 'user') | list | last %}{% set ns = namespace(spoken=0) %}\
    {% for m in turns if m.role != 'tool' and not m.tool_calls %}\
    {% if (m.role == 'user') != (ns.spoken % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}\
    {% set ns.spoken = ns.spoken + 1 %}{% endfor %}{{ bos_token }}\
    {% for m in turns %}{% if m.role == 'user' %}{% if tools and m == last %}[TOOLS] {{ tools | tojson }}{% endif %}\
    <|user|> {% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}{{ m.content }}<|assistant|>\
    {% elif m.tool_calls %}[CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}{{ eos_token }}\
    {% elif m.role == 'tool' %}[RESULT] {{ m.content }}[/RESULT]{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}";

/// Puts the tools in the first request, and trims every turn.
const LIKE_LLAMA3: &str = "{{ bos_token }}{% set ns = namespace(tools=tools) %}{% for m in messages %}\
    {{ '<|system|>' + ('ipython' if m.role == 'tool' else m.role) + '<|user|>\\n\\n' }}\
    {% if m.role == 'user' and ns.tools %}{{ ns.tools | tojson(indent=4) }}{% set ns.tools = none %}{% endif %}\
    {% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% else %}{{ m.content | trim }}{% endif %}<|end|>{% endfor %}\
    {% if add_generation_prompt %}{{ '<|system|>assistant<|user|>\\n\\n' }}{% endif %}";

fn tiny_file(model: &str, name: &str) -> Value {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("models").join(model).join(name);
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The tiny Llama with room for more tokens, and with these files in place of its own. `null` removes a file.
fn model(files: Value) -> ModelFiles {
    let folder = tempfile::tempdir().unwrap();
    let own = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"];
    let mut all = serde_json::Map::from_iter(own.map(|name| (name.to_owned(), tiny_file("llama", name))));
    all["config.json"]["vocab_size"] = json!(320);
    all.extend(files.as_object().unwrap().clone());
    for (name, content) in all.iter().filter(|(_, content)| !content.is_null()) {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content.as_str().map_or_else(|| content.to_string(), str::to_owned)).unwrap();
    }
    ModelFiles::open(folder.path().to_str().unwrap(), None, &()).unwrap()
}

fn tiny() -> Tokenizer {
    model(json!({})).tokenizer
}

/// The tiny Llama's `tokenizer_config.json` with these entries.
fn config_with(entries: Value) -> Value {
    let mut config = tiny_file("llama", "tokenizer_config.json");
    config.as_object_mut().unwrap().extend(entries.as_object().unwrap().clone());
    config
}

/// A tokenizer of Llama 2's kind, in the older form whose normalizer puts a space before every stretch of text.
fn sentencepiece(config: Value) -> Tokenizer {
    let mut file = tiny_file("llama", "tokenizer.json");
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
    model(json!({ "tokenizer.json": file, "tokenizer_config.json": config_with(config) })).tokenizer
}

fn conversation(row: Value) -> Conversation {
    let row = Row::new("a row", serde_json::from_value(row).unwrap());
    Conversation { messages: read_messages(&row, "messages").unwrap(), tools: read_tools(&row).unwrap() }
}

/// The user and the assistant say these in turn.
fn turns(texts: &[&str]) -> Conversation {
    let roles = ["user", "assistant"].into_iter().cycle();
    Vec::from_iter(roles.zip(texts).map(|(role, text)| Message::new(role, *text))).into()
}

/// As the vocabulary lists them.
fn pieces(tokenizer: &Tokenizer, tokens: &[u32]) -> Vec<String> {
    tokens.iter().map(|&token| tokenizer.encoder.library.id_to_token(token).unwrap()).collect()
}

/// What the `tokenizers` library makes of the whole text at once.
fn library_tokens(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    tokenizer.encoder.library.encode(text, false).unwrap().get_ids().to_vec()
}

fn trained_tokens(tokenizer: &Tokenizer, conversation: &Conversation) -> Vec<u32> {
    let (sample, _) = tokenizer.encode_sample(conversation, true, &[], &"").unwrap();
    sample.target_positions().map(|position| sample.tokens[position]).collect()
}
