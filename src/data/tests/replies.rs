//! A reply's tokens, its text and its end.

use super::*;

fn reply_text(rules: &DecodeConfig, tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    let completion = Completion { token_ids: tokens.to_vec(), finish_reason: FinishReason::Stop, log_prob: 0.0 };
    rules.decode_reply(tokenizer, &[END], completion).text
}

#[test]
fn special_tokens_stay_in_a_reply_unless_they_are_skipped() {
    let tokenizer = tiny();
    let tokens =
        tokenizer.encode_without_special_tokens("a<|user|><|user|><|user|><|user|><|user|>b<|end|>", &"").unwrap();
    let unfinished = &tokens[..tokens.len() - 1];
    let kept = DecodeConfig::default();
    assert_eq!(reply_text(&kept, &tokenizer, &tokens), format!("a{}b", "<|user|>".repeat(5)));
    assert_eq!(kept.stable_prefix(&tokenizer, &tokens[..2]), "a<|user|>");

    let stopping = DecodeConfig { stop: vec!["<|user|>".into()], ..DecodeConfig::default() };
    assert!(stopping.should_stop(&tokenizer, &tokens[..2]));
    assert_eq!(reply_text(&stopping, &tokenizer, &tokens[..2]), "a");

    let skipping = DecodeConfig { skip_special_tokens: true, ..DecodeConfig::default() };
    assert_eq!(reply_text(&skipping, &tokenizer, &tokens), "ab");
    assert_eq!(skipping.stable_prefix(&tokenizer, unfinished), "ab");
    assert!(DecodeConfig { stop: vec!["ab".into()], ..skipping }.should_stop(&tokenizer, unfinished));
}

#[test]
fn a_reply_keeps_its_leading_space() {
    let tokenizer = sentencepiece(json!({}));
    let tokens = tokenizer.encode_without_special_tokens("yes é", &"").unwrap();
    let rules = DecodeConfig::default();
    assert_eq!(tokenizer.decode_from_start(&tokens), "yes é");
    assert_eq!(reply_text(&rules, &tokenizer, &tokens), " yes é");
    assert_eq!(rules.stable_prefix(&tokenizer, &tokens[..tokens.len() - 1]), " yes ");
    assert!(DecodeConfig { stop: vec![" y".into()], ..rules }.should_stop(&tokenizer, &tokens[..1]));
}

#[test]
fn an_answer_has_the_tokens_that_it_has_in_the_whole_conversation() {
    let like_llama2 = "{% for m in messages %}{% if m.role == 'user' %}<s>[INST] {{ m.content }} [/INST]\
        {% else %} {{ m.content | trim }} <|end|>{% endif %}{% endfor %}";
    for own in [tiny(), sentencepiece(json!({})), sentencepiece(json!({ "tokenizer_class": "LlamaTokenizer" }))] {
        let others = [LIKE_MISTRAL, LIKE_LLAMA3, like_llama2].map(|source| own.with_template("", source));
        for tokenizer in others.into_iter().chain([own.with_plain_template(), own]) {
            let form = AssistantFormat::new(Some(""), &tokenizer, &[5, END], "").unwrap();
            let prompt = tokenizer.encode_chat(&turns(&["q"]), "", &"").unwrap();
            for answer in ["yes", "yes ", "12", "a<|end|>b"] {
                let (whole, _) = tokenizer.encode_sample(&turns(&["q", answer]), true, &[], &"").unwrap();
                let expected = &whole.tokens[..=whole.target_positions().last().unwrap()];
                let tokens = [&prompt[..], &form.encode_reply(answer, &"").unwrap()].concat();
                assert_eq!(tokens, expected, "{answer:?} in {}", tokenizer.template.source);
            }
        }
    }
}

#[test]
fn no_space_is_put_between_a_prompt_and_its_reply() {
    let tokenizer = sentencepiece(json!({}));
    let raw = tokenizer.encode_raw(&turns(&["say:", "yes", " say", " yes"]).messages, false, &"").unwrap();
    assert_eq!(tokenizer.decode_from_start(&raw.tokens[1..]), "say:yes say yes");
    // The prompt's last token would merge with the reply's first.
    assert_eq!(pieces(&tokenizer, &tokenizer.encode_reply("say ", "yes", &"").unwrap()), ["y", "es"]);
}

#[test]
fn the_token_with_which_another_template_closes_a_reply_is_trained_and_ends_it() {
    let source = "{% for m in messages %}{{ m.content }}\n(over)<|system|>{% endfor %}";
    let tokenizer = tiny().with_template("", source);
    let tokens = trained_tokens(&tokenizer, &turns(&["q", "a"]));
    assert_eq!(tokenizer.decode(&tokens), "a\n(over)<|system|>");
    assert_eq!(tokenizer.stop_token_ids(), [5, END, 3]);
    assert!(
        DecodeConfig::default().should_stop(&tokenizer, &tokens)
            && !DecodeConfig::default().should_stop(&tiny(), &tokens)
    );
    assert_eq!(reply_text(&DecodeConfig::default(), &tokenizer, &tokens), "a\n(over)");
}

#[test]
fn a_request_is_not_trained_with_the_call_that_answers_it() {
    let conversation = conversation(json!({ "messages": [
        { "role": "system", "content": "Be brief." },
        { "role": "user", "content": "How deep?" },
        { "role": "assistant", "tool_calls": [{ "name": "dig" }] },
        { "role": "tool", "content": "7" },
        { "role": "assistant", "content": "Deep.", "mask": true },
    ] }));
    let tokenizer = tiny().with_template("", LIKE_MISTRAL);
    let trained = tokenizer.decode(&trained_tokens(&tokenizer, &conversation));
    assert_eq!(trained, r#"[CALLS] [{"name": "dig", "arguments": {}}]<|end|>"#);
}
