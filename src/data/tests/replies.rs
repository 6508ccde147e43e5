//! Tests of a reply's tokens, its text and its end.

use super::*;

fn reply_text(config: &DecodeConfig, tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    let completion = Completion::stopped(tokens.to_vec());
    config.decode_reply(tokenizer, &[END_OF_TURN], completion).text
}

#[test]
fn special_tokens_stay_in_a_reply_unless_they_are_skipped() {
    let tokenizer = tiny_tokenizer();
    let tokens =
        tokenizer.encode_without_special_tokens("a<|user|><|user|><|user|><|user|><|user|>b<|end|>", &"").unwrap();
    let unfinished = &tokens[..tokens.len() - 1];
    let keeping = DecodeConfig::default();
    assert_eq!(reply_text(&keeping, &tokenizer, &tokens), format!("a{}b", "<|user|>".repeat(5)));
    assert_eq!(TextStream::default().push(&tokens[..2], &keeping, &tokenizer), "a<|user|>");

    let stopping = DecodeConfig { stop: vec!["<|user|>".into()], ..DecodeConfig::default() };
    assert!(stopping.should_stop(&tokenizer, &tokens[..2]));
    assert_eq!(reply_text(&stopping, &tokenizer, &tokens[..2]), "a");

    let skipping = DecodeConfig { skip_special_tokens: true, ..DecodeConfig::default() };
    assert_eq!(reply_text(&skipping, &tokenizer, &tokens), "ab");
    assert_eq!(TextStream::default().push(unfinished, &skipping, &tokenizer), "ab");
    assert!(DecodeConfig { stop: vec!["ab".into()], ..skipping }.should_stop(&tokenizer, unfinished));
}

#[test]
fn a_reply_keeps_its_leading_space() {
    let tokenizer = sentencepiece_tokenizer(json!({}));
    let tokens = tokenizer.encode_without_special_tokens("yes é", &"").unwrap();
    let config = DecodeConfig::default();
    assert_eq!(tokenizer.decode_from_start(&tokens), "yes é");
    assert_eq!(reply_text(&config, &tokenizer, &tokens), " yes é");
    let mut stream = TextStream::default();
    let texts: Vec<String> = tokens.chunks(1).map(|token| stream.push(token, &config, &tokenizer).to_owned()).collect();
    assert_eq!(texts[texts.len() - 2..], [" yes ", " yes é"]);
    assert!(DecodeConfig { stop: vec![" y".into()], ..config }.should_stop(&tokenizer, &tokens[..1]));
}

#[test]
fn an_answer_has_the_tokens_that_it_has_in_the_whole_conversation() {
    let llama2_style_template = "{% for m in messages %}{% if m.role == 'user' %}<s>[INST] {{ m.content }} [/INST]\
        {% else %} {{ m.content | trim }} <|end|>{% endif %}{% endfor %}";
    for original in [
        tiny_tokenizer(),
        sentencepiece_tokenizer(json!({})),
        sentencepiece_tokenizer(json!({ "tokenizer_class": "LlamaTokenizer" })),
    ] {
        let others = [MISTRAL_STYLE_TEMPLATE, LLAMA3_STYLE_TEMPLATE, llama2_style_template]
            .map(|source| original.with_template("", source));
        for tokenizer in others.into_iter().chain([original.with_plain_template(), original]) {
            let format = AssistantFormat::new(Some(""), &tokenizer, &[5, END_OF_TURN], "").unwrap();
            let prompt = tokenizer.encode_chat(&alternating_turns(&["q"]), "", &"").unwrap();
            for answer in ["yes", "yes ", "12", "a<|end|>b"] {
                let (whole, _) = tokenizer.encode_sample(&alternating_turns(&["q", answer]), true, &[], &"").unwrap();
                let expected = &whole.tokens[..=whole.target_positions().last().unwrap()];
                let tokens = [&prompt[..], &format.encode_reply(answer, &"").unwrap()].concat();
                assert_eq!(tokens, expected, "{answer:?} in {}", tokenizer.template.source);
            }
        }
    }
}

#[test]
fn no_space_is_put_between_a_prompt_and_its_reply() {
    let tokenizer = sentencepiece_tokenizer(json!({}));
    let raw = tokenizer.encode_raw(&alternating_turns(&["say:", "yes", " say", " yes"]).messages, false, &"").unwrap();
    assert_eq!(tokenizer.decode_from_start(&raw.tokens[1..]), "say:yes say yes");
    // The prompt's last token would merge with the reply's first.
    assert_eq!(token_texts(&tokenizer, &tokenizer.encode_reply("say ", "yes", &"").unwrap()), ["y", "es"]);
}

#[test]
fn the_token_with_which_another_template_closes_a_reply_is_trained_and_ends_it() {
    let source = "{% for m in messages %}{{ m.content }}\n(over)<|system|>{% endfor %}";
    let tokenizer = tiny_tokenizer().with_template("", source);
    let tokens = target_tokens(&tokenizer, &alternating_turns(&["q", "a"]));
    assert_eq!(tokenizer.decode(&tokens), "a\n(over)<|system|>");
    assert_eq!(tokenizer.stop_token_ids(), [5, END_OF_TURN, 3]);
    assert!(DecodeConfig::default().should_stop(&tokenizer, &tokens));
    assert!(!DecodeConfig::default().should_stop(&tiny_tokenizer(), &tokens));
    assert_eq!(reply_text(&DecodeConfig::default(), &tokenizer, &tokens), "a\n(over)");
}

#[test]
fn a_user_turn_is_not_trained_with_the_tool_call_that_answers_it() {
    let conversation = parse_conversation(json!({ "messages": [
        { "role": "system", "content": "Be brief." },
        { "role": "user", "content": "How deep?" },
        { "role": "assistant", "tool_calls": [{ "name": "dig" }] },
        { "role": "tool", "content": "7" },
        { "role": "assistant", "content": "Deep.", "mask": true },
    ] }));
    let tokenizer = tiny_tokenizer().with_template("", MISTRAL_STYLE_TEMPLATE);
    let trained = tokenizer.decode(&target_tokens(&tokenizer, &conversation));
    assert_eq!(trained, r#"[CALLS] [{"name": "dig", "arguments": {}}]<|end|>"#);
}
