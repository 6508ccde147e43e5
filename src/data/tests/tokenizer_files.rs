//! Tests of what a model's files say about its tokens and templates. The expected ids are those of `transformers` 5.

use super::*;
use crate::data::template_in_config;

/// Returns these `files` with `vocab.json` and `merges.txt` in place of `tokenizer.json`.
fn with_legacy_files(mut files: Value) -> Value {
    let bpe = &llama_json("tokenizer.json")["model"];
    let line = |pair: &Value| format!("{} {}\n", pair[0].as_str().unwrap(), pair[1].as_str().unwrap());
    files["merges.txt"] = bpe["merges"].as_array().unwrap().iter().map(line).collect::<String>().into();
    files["vocab.json"] = bpe["vocab"].clone();
    files["tokenizer.json"] = Value::Null;
    files
}

#[test]
fn added_tokens_come_from_every_file_that_can_name_them() {
    let config = |mut entries: Value| {
        entries["tokenizer_class"] = json!("GPT2Tokenizer");
        for name in ["unk_token", "eos_token"] {
            entries[name] = json!("</s>");
        }
        tokenizer_config_with(entries)
    };
    let decoder = json!({ "302": { "content": "[b]" }, "301": { "content": "[a]", "special": true } });
    for files in [
        json!({ "tokenizer_config.json": config(json!({})), "added_tokens.json": { "[b]": 302, "[a]": 301 } }),
        json!({ "tokenizer_config.json": config(json!({ "added_tokens_decoder": decoder })) }),
        json!({ "tokenizer_config.json": config(json!({ "additional_special_tokens": ["[a]", "[b]"] })) }),
        json!({ "tokenizer_config.json": config(json!({ "extra_special_tokens": ["[b]"], "pad_token": "[a]" })) }),
        json!({ "tokenizer_config.json": config(json!({ "extra_special_tokens": { "a_token": "[a]", "b_token": "[b]" } })) }),
        json!({
            "tokenizer_config.json": config(json!({})),
            "special_tokens_map.json": { "pad_token": { "content": "[a]" }, "additional_special_tokens": ["[b]"] },
        }),
    ] {
        for files in [files.clone(), with_legacy_files(files)] {
            let tokens =
                open_tiny_model(files.clone()).tokenizer.encode_without_special_tokens("he[b][a]in", &"").unwrap();
            assert_eq!(tokens, [262, 302, 301, 277], "{}", files["tokenizer_config.json"]);
        }
    }
}

#[test]
fn add_bos_token_and_add_eos_token_count_only_without_tokenizer_json() {
    let config = |is_on: bool| {
        tokenizer_config_with(
            json!({ "tokenizer_class": "GPT2Tokenizer", "add_bos_token": is_on, "add_eos_token": is_on }),
        )
    };
    let encode = |files| open_tiny_model(files).tokenizer.encode("he", &"").unwrap();
    assert_eq!(encode(with_legacy_files(json!({ "tokenizer_config.json": config(true) }))), [BOS, 262, END_OF_TURN]);
    assert_eq!(encode(with_legacy_files(json!({ "tokenizer_config.json": config(false) }))), [262]);
    assert_eq!(encode(json!({ "tokenizer_config.json": config(true) })), [BOS, 262]);
    assert_eq!(encode(json!({ "tokenizer_config.json": config(false) })), [BOS, 262]);
}

#[test]
fn the_class_decides_whether_a_space_goes_before_a_text() {
    for (class, expected) in
        [("GPT2TokenizerFast", "Ġthe"), ("Qwen2Tokenizer", "Ġthe"), ("PreTrainedTokenizerFast", "t")]
    {
        let config = tokenizer_config_with(json!({ "tokenizer_class": class, "add_prefix_space": true }));
        let tokenizer = open_tiny_model(json!({ "tokenizer_config.json": config })).tokenizer;
        assert_eq!(
            token_texts(&tokenizer, &tokenizer.encode_without_special_tokens("the", &"").unwrap())[0],
            expected,
            "{class}"
        );
    }
    for (config, expected) in [
        (json!({ "tokenizer_class": "LlamaTokenizer", "legacy": true }), "▁yes <s> ▁yes"),
        (json!({ "tokenizer_class": "LlamaTokenizer" }), "▁yes <s> y es"),
        (json!({ "tokenizer_class": "LlamaTokenizer", "add_prefix_space": false }), "y es <s> y es"),
        (json!({ "add_prefix_space": false }), "▁yes <s> ▁yes"),
    ] {
        let tokenizer = sentencepiece_tokenizer(config);
        assert_eq!(
            token_texts(&tokenizer, &tokenizer.encode_without_special_tokens("yes<s>yes", &"").unwrap()).join(" "),
            expected
        );
    }
}

#[test]
fn saved_truncation_and_padding_change_no_text() {
    let mut file = llama_json("tokenizer.json");
    file["truncation"] = json!({ "direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0 });
    file["padding"] = json!({ "strategy": { "Fixed": 99 }, "direction": "Right", "pad_id": 5, "pad_type_id": 0, "pad_token": "</s>" });
    let text = "Steel is an alloy of iron.";
    let tokens = open_tiny_model(json!({ "tokenizer.json": file })).tokenizer.encode(text, &"").unwrap();
    assert_eq!(tokens, tiny_tokenizer().encode(text, &"").unwrap());
}

#[test]
fn the_tokenizer_and_the_template_add_their_end_tokens() {
    let only_in_config = json!({ "eos_token_id": 5 });
    let end_tokens = |config| {
        let files =
            json!({ "generation_config.json": only_in_config, "tokenizer_config.json": tokenizer_config_with(config) });
        open_tiny_model(files).config.eos_token_ids
    };
    assert_eq!(end_tokens(json!({ "chat_template": null })), [5, END_OF_TURN]);
    assert_eq!(end_tokens(json!({ "eos_token": "</s>" })), [5, END_OF_TURN]);
    assert_eq!(end_tokens(json!({ "eos_token": "</s>", "chat_template": null })), [5]);
}

#[test]
fn the_template_for_tools_is_chosen_when_there_are_tools() {
    let default = "D {{ messages[0].content }}\n";
    let tool_use = "  T {{ tools[0].function.name }} {{ messages[0].content }}\n";
    let listed = json!([{ "name": "tool_use", "template": tool_use }, { "name": "default", "template": default }]);
    let config = tokenizer_config_with(json!({ "chat_template": listed }));
    let in_config = open_tiny_model(json!({ "tokenizer_config.json": config })).tokenizer;
    let in_files = json!({ "chat_template.jinja": default, "additional_chat_templates/tool_use.jinja": tool_use });
    let in_files = open_tiny_model(in_files).tokenizer;
    for tokenizer in [&in_config, &in_files] {
        let sources = tokenizer.template.sources();
        let names: Vec<&str> = sources.iter().map(|named| named.name).collect();
        assert_eq!(names, ["default", "tool_use"]);
        assert_eq!([sources[0].source, sources[1].source], [default, tool_use]);
    }

    let overridden = tiny_tokenizer().with_template("a config", &template_in_config(&config.to_string()).unwrap());
    let with_tools =
        Conversation { tools: Some(json!([{ "function": { "name": "dig" } }])), ..alternating_turns(&["q"]) };
    for tokenizer in [&in_config, &in_files, &overridden] {
        assert_eq!(tokenizer.template.render(&alternating_turns(&["q"]), true, &"").unwrap(), "D q");
        assert_eq!(tokenizer.template.render(&with_tools, true, &"").unwrap(), "  T dig q");
        assert!(tokenizer.template.renders_tools());
    }
    assert_eq!(in_files.with_plain_template().template.sources().len(), 1);
}

#[test]
fn a_template_that_only_mentions_tools_does_not_render_them() {
    let renders_tools = |source| tiny_tokenizer().with_template("", source).template.renders_tools();
    assert!(!renders_tools("{# no tools #}{% if tools %}You have tools.{% endif %}{{ messages[0].content }}"));
    assert!(renders_tools("{% if messages[0].role == 'system' %}{{ tools | tojson }}{% endif %}"));
    assert!([QWEN3_STYLE_TEMPLATE, MISTRAL_STYLE_TEMPLATE, LLAMA3_STYLE_TEMPLATE].into_iter().all(renders_tools));
}

#[test]
fn the_digest_follows_the_tokens_and_not_the_formatting() {
    let digest = |files| open_tiny_model(files).tokenizer.digest(&"").unwrap();
    let mut file = llama_json("tokenizer.json");
    let original = digest(json!({}));
    assert_eq!(digest(json!({ "tokenizer.json": format!("{file:#}") })), original);
    assert_ne!(digest(json!({ "added_tokens.json": { "[a]": 301 } })), original);
    assert_ne!(
        digest(json!({ "tokenizer_config.json": tokenizer_config_with(json!({ "eos_token": "</s>" })) })),
        original
    );
    file["model"]["merges"].as_array_mut().unwrap().pop();
    assert_ne!(digest(json!({ "tokenizer.json": file })), original);
}

#[test]
fn the_written_tokenizer_needs_no_other_file() {
    let config = tokenizer_config_with(
        json!({ "tokenizer_class": "GPT2Tokenizer", "add_prefix_space": true, "add_bos_token": true }),
    );
    let files = with_legacy_files(json!({ "tokenizer_config.json": config, "added_tokens.json": { "[a]": 301 } }));
    let original = open_tiny_model(files).tokenizer;
    let written = open_tiny_model(json!({ "tokenizer.json": original.to_json(&"").unwrap() })).tokenizer;
    assert_eq!(written.encode("the[a]the", &"").unwrap(), [BOS, 264, 301, 264]);
    assert_eq!(original.encode("the[a]the", &"").unwrap(), [BOS, 264, 301, 264]);
}
