//! Long texts and conversations, each against the way that takes them whole.

use rand::RngExt;

use super::*;
use crate::data::encoder::{Located, Text, WINDOW_BYTES};

/// Words, with runs that are longer than the overlap of two windows at the places where windows end.
fn long_text(run: &str) -> String {
    let words = "Hello there, the steel is 1212 é😀<|end|>\n\n  and ";
    let opening = words.repeat((WINDOW_BYTES - 5000) / words.len());
    format!("{opening}{}\n{opening}{opening}", run.repeat(9001 / run.len()))
}

#[test]
fn windows_give_the_tokens_and_offsets_of_the_whole_text() {
    let mut file = tiny_file("llama", "tokenizer.json");
    let words = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    file["pre_tokenizer"] = json!({ "type": "Sequence", "pretokenizers": [
        { "type": "Split", "pattern": { "Regex": words }, "behavior": "Isolated", "invert": false },
        { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false },
    ] });
    let like_llama3 = model(json!({ "tokenizer.json": file })).tokenizer;
    for tokenizer in [tiny(), like_llama3, sentencepiece(json!({}))] {
        for run in ["a", "12", " ", "😀"] {
            let text = long_text(run);
            let mut found = Vec::new();
            tokenizer.encoder.read(Text::raw(&text), usize::MAX, &"", |token| found.push(token.clone())).unwrap();
            let whole = tokenizer.encoder.library.encode(&text[..], false).unwrap();
            let expected = whole.get_ids().iter().zip(whole.get_offsets());
            let expected = Vec::from_iter(expected.map(|(&id, &(start, end))| Located { id, bytes: start..end }));
            assert!(found == expected, "a run of {run:?}");
        }
    }
}

#[test]
fn typed_tokens_stay_text_in_every_window() {
    let text = long_text("<s>");
    let tokens = trained_tokens(&tiny(), &turns(&["q", &text]));
    assert!(tiny().decode(&tokens) == text + "<|end|>");
    assert_eq!(tokens.iter().filter(|&&token| token == START || token == END).count(), 1);
}

#[test]
fn a_prompt_is_read_no_further_than_the_context_needs() {
    // The model has no row for this token, so a text that was read up to it would give another error.
    let tokens = serde_json::Map::from_iter((301..=320).map(|id| (format!("[{id}]"), json!(id))));
    let tokenizer = model(json!({ "added_tokens.json": tokens })).tokenizer;
    for run in ["steel ", "x", " "] {
        let text = run.repeat(3 * WINDOW_BYTES / run.len()) + "[320]";
        let refusal = "row 2: the text is too long: it has more tokens than the model's context of 1024";
        assert!(tokenizer.encode(&text, &"row 2").unwrap_err().to_string().starts_with(refusal));
        assert!(tokenizer.encode_chat(&turns(&[&text]), "", &"row 2").unwrap_err().to_string().starts_with(refusal));
        assert_eq!(tokenizer.try_encode_chat(&turns(&[&text]), "", &"").unwrap(), None);
        assert_eq!(tokenizer.try_encode_raw(&turns(&[&text]).messages, false, &"").unwrap(), None);
        assert!(
            tokenizer.encode_chat_unbounded(&turns(&[&text]), "", &"").unwrap_err().to_string().contains("token 320")
        );
    }
}

/// Requests that repeat, calls with results, thoughts, masked replies and turns of some length.
fn random_conversation(seed: u64, has_calls: bool) -> Conversation {
    let mut stream = crate::util::random::stream(seed, "conversation", &[]);
    let long = "and then ".repeat(300);
    let texts = ["yes", "yes", " 12 ", "é\nthe end", "<|end|>", "<think>why</think>\nso", &long];
    let mut messages = Vec::new();
    if stream.random_bool(0.5) {
        messages.push(json!({ "role": "system", "content": long }));
    }
    for _ in 0..10 {
        let mut text = || texts[stream.random_range(0..texts.len())];
        let (request, result, reply) = (text(), text(), text());
        // Replacing a request that repeats would move Mistral's tools, so one that is to be located stands only once.
        let is_masked = stream.random_bool(0.15);
        let request = if is_masked { format!("{request} {}", messages.len()) } else { request.to_owned() };
        messages.push(json!({ "role": "user", "content": request, "mask": is_masked }));
        while has_calls && stream.random_bool(0.5) {
            let call = json!({ "name": "dig", "arguments": { "depth": stream.random_range(0..2) } });
            messages.push(json!({ "role": "assistant", "tool_calls": [call], "mask": stream.random_bool(0.2) }));
            messages.extend(vec![json!({ "role": "tool", "content": result }); stream.random_range(1..3)]);
        }
        messages.push(json!({ "role": "assistant", "content": reply, "mask": stream.random_bool(0.2) }));
    }
    conversation(json!({ "messages": messages, "tools": has_calls.then(|| json!([{ "name": "dig" }])) }))
}

#[test]
fn excerpts_locate_turns_where_the_whole_conversation_does() {
    let tiny_qwen3 = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("models/qwen3/chat_template.jinja"));
    let numbered = "{% for m in messages %}Turn {{ loop.index }}: {{ m.content }}<|end|>{% endfor %}";
    let own = tiny();
    let mut cases = vec![(own.with_template("", &tiny_qwen3.unwrap()), false)];
    for source in [LIKE_QWEN3, LIKE_MISTRAL, LIKE_LLAMA3, numbered] {
        cases.extend([false, true].map(|has_calls| (own.with_template("", source), has_calls)));
    }
    cases.extend([(own.with_plain_template(), true), (own, true)]);
    for (tokenizer, has_calls) in cases {
        for seed in 0..6 {
            let (template, conversation) = (&tokenizer.template, random_conversation(seed, has_calls));
            let whole = template.render(&conversation, false, &"").unwrap();
            for is_wanted in [Message::is_trained_reply, |turn: &Message| turn.is_masked] {
                let turns = 0..conversation.messages.len();
                let wanted = Vec::from_iter(turns.filter(|&turn| is_wanted(&conversation.messages[turn])));
                let slowly = wanted.iter().map(|&turn| template.locate(&conversation, turn, &whole, &"").unwrap());
                let found = template.locate_all(&conversation, &wanted, &whole, &"").unwrap();
                assert_eq!(found, Vec::from_iter(slowly), "seed {seed} with {}", template.source);
            }
        }
    }
}

#[test]
fn a_long_conversation_is_not_rendered_whole_for_each_reply() {
    // It refuses any prompt of more than 20 turns, and then the opening of a reply is not found to belong to it.
    let source = "{% if add_generation_prompt and messages | length > 20 %}{{ raise_exception('too long') }}{% endif %}\
        {% for m in messages %}<{{ m.role }}>{{ '+' if m.role == 'assistant' }}{{ m.content }}<|end|>{% endfor %}\
        {{ '<assistant>' if add_generation_prompt }}";
    let tokenizer = tiny().with_template("", source);
    let tokens = trained_tokens(&tokenizer, &turns(&["q", "a"].repeat(200)));
    assert_eq!(tokenizer.decode(&tokens), "+a<|end|>".repeat(200));
}
