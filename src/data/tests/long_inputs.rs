//! Tests of long texts and conversations, which compare windows and excerpts with encoding or rendering the whole.

use rand::RngExt;

use super::*;
use crate::data::tokenizer::encoder::WINDOW_BYTES;
use crate::data::tokenizer::encoder_input::{EncoderInput, TokenSpan};

/// Returns words with, where the first window ends, a repetition of `run` that is longer than the windows' overlap.
fn long_text(run: &str) -> String {
    let words = "Hello there, the steel is 1212 é😀<|end|>\n\n  and ";
    let opening = words.repeat((WINDOW_BYTES - 5000) / words.len());
    format!("{opening}{}\n{opening}{opening}", run.repeat(9001 / run.len()))
}

#[test]
fn windows_give_the_tokens_and_offsets_of_the_whole_text() {
    let mut file = llama_json("tokenizer.json");
    let words = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    file["pre_tokenizer"] = json!({ "type": "Sequence", "pretokenizers": [
        { "type": "Split", "pattern": { "Regex": words }, "behavior": "Isolated", "invert": false },
        { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false },
    ] });
    let llama3_style = open_tiny_model(json!({ "tokenizer.json": file })).tokenizer;
    for tokenizer in [tiny_tokenizer(), llama3_style, sentencepiece_tokenizer(json!({}))] {
        for run in ["a", "12", " ", "😀"] {
            let text = long_text(run);
            let mut found = Vec::new();
            tokenizer
                .encoder
                .for_each_token(EncoderInput::trusted(&text), usize::MAX, &"", |token| found.push(token.clone()))
                .unwrap();
            let whole = tokenizer.encoder.inner.encode(&text[..], false).unwrap();
            let expected = whole.get_ids().iter().zip(whole.get_offsets());
            let expected: Vec<TokenSpan> =
                expected.map(|(&id, &(start, end))| TokenSpan { id, bytes: start..end }).collect();
            assert!(found == expected, "a run of {run:?}");
        }
    }
}

#[test]
fn spelt_control_tokens_stay_text_in_every_window() {
    let text = long_text("<s>");
    let tokens = target_tokens(&tiny_tokenizer(), &alternating_turns(&["q", &text]));
    assert!(tiny_tokenizer().decode(&tokens) == text + "<|end|>");
    assert_eq!(tokens.iter().filter(|&&token| token == BOS || token == END_OF_TURN).count(), 1);
}

#[test]
fn a_prompt_is_read_no_further_than_the_context_needs() {
    // The model has no row for this token, so a text that was read up to it would give another error.
    let tokens: Value = (301..=320).map(|id| (format!("[{id}]"), json!(id))).collect();
    let tokenizer = open_tiny_model(json!({ "added_tokens.json": tokens })).tokenizer;
    for run in ["steel ", "x", " "] {
        let text = run.repeat(3 * WINDOW_BYTES / run.len()) + "[320]";
        let expected_error = "row 2: the text is too long: it has more tokens than the model's context of 1024";
        assert!(tokenizer.encode(&text, &"row 2").unwrap_err().to_string().starts_with(expected_error));
        assert!(
            tokenizer
                .encode_chat(&alternating_turns(&[&text]), "", &"row 2")
                .unwrap_err()
                .to_string()
                .starts_with(expected_error)
        );
        assert_eq!(tokenizer.try_encode_chat(&alternating_turns(&[&text]), "", &"").unwrap(), None);
        assert_eq!(tokenizer.try_encode_raw(&alternating_turns(&[&text]).messages, false, &"").unwrap(), None);
        assert!(
            tokenizer
                .encode_chat_unbounded(&alternating_turns(&[&text]), "", &"")
                .unwrap_err()
                .to_string()
                .contains("token 320")
        );
    }
}

#[derive(PartialEq)]
enum ToolCalls {
    With,
    Without,
}

/// Returns a conversation with repeated texts, tool calls and results, reasoning, masked turns and some long turns.
fn random_conversation(seed: u64, tool_calls: ToolCalls) -> Conversation {
    let has_calls = tool_calls == ToolCalls::With;
    let mut rng = crate::util::random::stream(seed, "conversation", &[]);
    let long = "and then ".repeat(300);
    let texts = ["yes", "yes", " 12 ", "é\nthe end", "<|end|>", "<think>why</think>\nso", &long];
    let mut messages = Vec::new();
    if rng.random_bool(0.5) {
        messages.push(json!({ "role": "system", "content": long }));
    }
    for _ in 0..10 {
        let mut text = || texts[rng.random_range(0..texts.len())];
        let request = text();
        let result = text();
        let reply = text();
        // Replacing a request that repeats would move Mistral's tools, so one that is to be located stands only once.
        let is_masked = rng.random_bool(0.15);
        let request = if is_masked { format!("{request} {}", messages.len()) } else { request.to_owned() };
        messages.push(json!({ "role": "user", "content": request, "mask": is_masked }));
        while has_calls && rng.random_bool(0.5) {
            let call = json!({ "name": "dig", "arguments": { "depth": rng.random_range(0..2) } });
            messages.push(json!({ "role": "assistant", "tool_calls": [call], "mask": rng.random_bool(0.2) }));
            messages.extend(vec![json!({ "role": "tool", "content": result }); rng.random_range(1..3)]);
        }
        messages.push(json!({ "role": "assistant", "content": reply, "mask": rng.random_bool(0.2) }));
    }
    parse_conversation(json!({ "messages": messages, "tools": has_calls.then(|| json!([{ "name": "dig" }])) }))
}

/// Checks that `turn_spans`, which uses excerpts, agrees with `turn_span` on the replies and on the masked turns.
fn assert_excerpts_agree_with_whole(tokenizer: &Tokenizer, conversation: &Conversation, seed: u64) {
    let template = &tokenizer.template;
    let rendered = template.render(conversation, false, &"").unwrap();
    for is_wanted in [Message::is_trained_reply, |message: &Message| message.is_masked] {
        let messages = &conversation.messages;
        let turns: Vec<usize> = (0..messages.len()).filter(|&turn| is_wanted(&messages[turn])).collect();
        let expected: Vec<_> =
            turns.iter().map(|&turn| template.turn_span(conversation, turn, &rendered, &"").unwrap()).collect();
        let found = template.turn_spans(conversation, &turns, &rendered, &"").unwrap();
        assert_eq!(found, expected, "seed {seed} with {}", template.source);
    }
}

#[test]
fn excerpts_give_the_turn_spans_that_the_whole_conversation_gives() {
    let qwen3_path = Path::new(env!("CARGO_MANIFEST_DIR")).join("models/qwen3/chat_template.jinja");
    let numbered = "{% for m in messages %}Turn {{ loop.index }}: {{ m.content }}<|end|>{% endfor %}";
    let original = tiny_tokenizer();
    let mut without_calls = vec![original.with_template("", &fs::read_to_string(qwen3_path).unwrap())];
    let mut with_calls = vec![original.with_plain_template(), original.clone()];
    for source in [QWEN3_STYLE_TEMPLATE, MISTRAL_STYLE_TEMPLATE, LLAMA3_STYLE_TEMPLATE, numbered] {
        without_calls.push(original.with_template("", source));
        with_calls.push(original.with_template("", source));
    }
    for seed in 0..6 {
        for tokenizer in &without_calls {
            assert_excerpts_agree_with_whole(tokenizer, &random_conversation(seed, ToolCalls::Without), seed);
        }
        for tokenizer in &with_calls {
            assert_excerpts_agree_with_whole(tokenizer, &random_conversation(seed, ToolCalls::With), seed);
        }
    }
}

#[test]
fn a_long_conversation_is_not_rendered_whole_for_each_reply() {
    // The template refuses any prompt of more than 20 turns. Had one been rendered, the `+` would not be in the reply's
    // span.
    let source = "{% if add_generation_prompt and messages | length > 20 %}{{ raise_exception('too long') }}{% endif %}\
        {% for m in messages %}<{{ m.role }}>{{ '+' if m.role == 'assistant' }}{{ m.content }}<|end|>{% endfor %}\
        {{ '<assistant>' if add_generation_prompt }}";
    let tokenizer = tiny_tokenizer().with_template("", source);
    let tokens = target_tokens(&tokenizer, &alternating_turns(&["q", "a"].repeat(200)));
    assert_eq!(tokenizer.decode(&tokens), "+a<|end|>".repeat(200));
}
