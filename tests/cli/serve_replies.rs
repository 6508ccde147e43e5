//! The form of a served reply: schemas, tool calls, thoughts, log-probabilities and the template's variables.

use super::serve::{CHAT, Server, chat};
use super::*;

/// Writes tools and thoughts as Qwen does, but briefly. `CALL` stands for the Jinja that writes the call `c`.
const TEMPLATE: &str = "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{{ note }}\
    {% for m in messages %}<|{{ 'user' if m.role == 'tool' else m.role }}|>\
    {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
    {% for c in m.tool_calls %}CALL{% endfor %}<|end|>{% endfor %}\
    {% if add_generation_prompt %}<|assistant|>{% if opens_thinking %}<think>{% endif %}{% endif %}";
const TAGGED_CALL: &str = "<tool_call>{{ c.function | tojson }}</tool_call>";

fn set_template(dir: &TestDir, call: &str) {
    dir.write("model/chat_template.jinja", TEMPLATE.replace("CALL", call));
}

fn weather_tool() -> Value {
    let properties = json!({ "city": { "type": "string", "enum": ["Oslo", "Rome"] }, "warm": { "type": "boolean" } });
    let parameters = json!({ "properties": properties, "required": ["city", "warm"], "additionalProperties": false });
    json!({ "type": "function", "function": { "name": "weather", "parameters": parameters } })
}

fn with_fields(mut body: Value, fields: Value) -> Value {
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

fn name_and_arguments(call: &Value) -> Value {
    let arguments: Value = serde_json::from_str(call["function"]["arguments"].as_str().unwrap()).unwrap();
    json!([call["function"]["name"], arguments])
}

/// Returns the first choice of the whole response, once it is clear that a stream adds up to the same.
#[track_caller]
fn whole_and_streamed(server: &Server, body: &Value) -> Value {
    let whole = server.json(CHAT, body)["choices"][0].take();
    let chunks: Vec<Value> =
        server.chunks(CHAT, body.clone()).iter().map(|chunk| chunk["choices"][0].clone()).collect();
    for key in ["content", "reasoning_content"] {
        let streamed: String = chunks.iter().filter_map(|chunk| chunk["delta"][key].as_str()).collect();
        assert_eq!(streamed, whole["message"][key].as_str().unwrap_or_default());
    }
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let calls: Vec<Value> = chunks.iter().flat_map(|chunk| items(&chunk["delta"]["tool_calls"])).collect();
    assert_eq!(column(&calls, "function"), column(&items(&whole["message"]["tool_calls"]), "function"));
    assert_eq!(json!(column(&calls, "index")), json!(Vec::from_iter(0..calls.len())));
    let log_probs: Vec<Value> = chunks.iter().flat_map(|chunk| items(&chunk["logprobs"]["content"])).collect();
    assert_eq!(log_probs, items(&whole["logprobs"]["content"]));
    assert_eq!(chunks[chunks.len() - 2]["finish_reason"], whole["finish_reason"]);
    whole
}

#[test]
fn a_reply_keeps_to_the_schema_of_the_request_and_of_generate() {
    let dir = TestDir::new();
    dir.ok("train task.toml --out labels");
    let schema = weather_tool()["function"]["parameters"].take();
    let schema = with_fields(schema, json!({ "type": "object" }));
    dir.write("schema.json", schema.to_string());
    let server = Server::start(&dir, "--adapter labels=labels");
    let format = json!({ "type": "json_schema", "json_schema": { "name": "weather", "schema": schema } });
    for (seed, (model, flags)) in [("base", ""), ("labels", "--adapter labels")].into_iter().enumerate() {
        let fields = json!({ "response_format": format, "max_tokens": 80, "temperature": 1 });
        let choice = whole_and_streamed(&server, &with_fields(chat(model, "Hi", seed), fields));
        let value: Value = serde_json::from_str(choice["message"]["content"].as_str().unwrap()).unwrap();
        assert!(value["warm"].is_boolean() && (value["city"] == "Oslo" || value["city"] == "Rome"), "{value}");
        let generate =
            format!("generate --model model {flags} --schema schema.json --temperature 1 --seed {seed} --json Hi");
        assert_eq!(dir.ok(&generate).json()["text"], choice["message"]["content"]);
    }

    // JSON that is cut off is not completed behind the caller's back.
    let cut =
        server.json(CHAT, &with_fields(chat("base", "Hi", 0), json!({ "response_format": format, "max_tokens": 4 })));
    assert_eq!(cut["choices"][0]["finish_reason"], "length");
    assert!(!cut["choices"][0]["message"]["content"].as_str().unwrap().ends_with('}'));
    dir.ok("generate --model model --schema schema.json --max-new-tokens 4 Hi").assert_warns("unfinished");
    dir.write("bad.json", r#"{"type": "strng"}"#);
    dir.run("generate --model model --schema bad.json Hi").assert_refused(&["bad.json", "strng"]);
}

#[test]
fn a_required_call_is_made_in_each_format_that_templates_write() {
    let xml = "{{ '<tool_call>\n<function=' ~ c.function.name ~ '>\n</function>\n</tool_call>' }}";
    let after_special_token = "<|system|>{{ c.function.name }}<|user|>{{ c.function.arguments | tojson }}";
    for call in [TAGGED_CALL, xml, after_special_token, "{{ c.function | tojson }}"] {
        let dir = TestDir::new();
        set_template(&dir, call);
        let server = Server::start(&dir, "");
        let tools = json!([weather_tool(), { "type": "function", "function": { "name": "time" } }]);
        let ask = |seed: usize, fields: Value| {
            let body = with_fields(chat("base", "Hi", seed), json!({ "tools": tools, "max_tokens": 200 }));
            whole_and_streamed(&server, &with_fields(body, fields))
        };
        for seed in 0..4 {
            let named = json!({ "type": "function", "function": { "name": "weather" } });
            let choice = ask(seed, json!({ "tool_choice": named, "skip_special_tokens": true }));
            assert_eq!(choice["finish_reason"], "tool_calls", "{choice}");
            assert_eq!(choice["message"]["content"], Value::Null);
            let [call] = &choice["message"]["tool_calls"].as_array().unwrap()[..] else { panic!("{choice}") };
            let arguments = &name_and_arguments(call)[1];
            assert!(arguments["warm"].is_boolean() && arguments["city"].as_str().unwrap().len() == 4, "{choice}");

            let choice = ask(seed, json!({ "tool_choice": "required" }));
            assert!(choice["message"]["tool_calls"][0]["id"].is_string(), "{choice}");
            assert!(ask(seed, json!({ "parallel_tool_calls": false }))["message"]["tool_calls"][1].is_null());
        }
        let without_tools = server.json(CHAT, &with_fields(chat("base", "Hi", 0), json!({ "max_tokens": 200 })));
        assert_eq!(ask(0, json!({ "tool_choice": "none" })), without_tools["choices"][0]);
    }
}

#[test]
fn a_model_that_was_trained_to_think_and_call_makes_a_round_trip() {
    let dir = TestDir::with_chats();
    set_template(&dir, TAGGED_CALL);
    let call = json!({ "name": "weather", "arguments": { "city": "Oslo", "warm": true } });
    let turns = json!([
        { "role": "user", "content": "Oslo?" },
        { "role": "assistant", "reasoning_content": "Hm.", "content": "", "tool_calls": [{ "function": call }] },
        { "role": "tool", "content": "3" },
        { "role": "assistant", "content": "Cold." },
    ]);
    dir.write_rows("chat.jsonl", [json!({ "messages": turns, "tools": [weather_tool()] })]);
    let flags =
        "--set adapter.kind=full --set train.learning_rate=0.01 --set train.steps=200 --set train.eval_every=200";
    dir.ok(&format!("train chat.toml {flags} --set task.max_new_tokens=120 --set train.metric=loss --out run"));
    let server = Server::start(&dir, "--adapter run=run");

    let mut body = json!({ "model": "run", "messages": [turns[0]], "tools": [weather_tool()] });
    let choice = whole_and_streamed(&server, &body);
    assert_eq!(choice["finish_reason"], "tool_calls", "{choice}");
    assert_eq!(choice["message"]["reasoning_content"], "Hm.");
    assert_eq!(name_and_arguments(&choice["message"]["tool_calls"][0]), json!(["weather", call["arguments"]]));

    // Under a strict tool's grammar, the thoughts that the prompt has opened come first too.
    let mut strict = with_fields(body.clone(), json!({ "chat_template_kwargs": { "opens_thinking": true } }));
    strict["tools"][0]["function"]["strict"] = true.into();
    let strict_choice = whole_and_streamed(&server, &strict);
    assert_eq!(strict_choice["message"]["reasoning_content"], "Hm.");
    assert_eq!(strict_choice["message"]["tool_calls"][0]["function"], choice["message"]["tool_calls"][0]["function"]);

    let result = json!({ "role": "tool", "tool_call_id": choice["message"]["tool_calls"][0]["id"], "content": "3" });
    body["messages"] = json!([turns[0], choice["message"], result]);
    let answer = whole_and_streamed(&server, &body);
    assert_eq!(answer["message"], json!({ "role": "assistant", "content": "Cold." }));
    assert_eq!(answer["finish_reason"], "stop");
}

#[test]
fn log_probabilities_are_those_that_score_gives() {
    let dir = TestDir::new();
    let server = Server::start(&dir, "");
    let fields = json!({ "logprobs": true, "top_logprobs": 3 });
    let choice = whole_and_streamed(&server, &with_fields(chat("base", "Hi", 3), fields));
    let positions = choice["logprobs"]["content"].as_array().unwrap();
    let bytes: Vec<u8> =
        positions.iter().flat_map(|position| numbers(&position["bytes"])).map(|byte| byte as u8).collect();
    assert_eq!(choice["message"]["content"], *String::from_utf8_lossy(&bytes));
    for position in positions {
        let top = numbers(&column(position["top_logprobs"].as_array().unwrap(), "logprob").into());
        assert!(top.len() == 3 && top[0] >= top[2] && top[0] >= number(&position["logprob"]), "{position}");
    }

    // Some sample is a whole character, which the text then has as the same token.
    let body = json!({ "model": "base", "prompt": "Hello,", "max_tokens": 1, "n": 20, "seed": 0, "logprobs": 0 });
    let choices = server.json("/v1/completions", &body)["choices"].take();
    let is_letter = |choice: &&Value| choice["text"].as_str().unwrap().starts_with(|c: char| c.is_ascii_alphabetic());
    let choice = choices.as_array().unwrap().iter().find(is_letter).unwrap();
    dir.write_rows("text.jsonl", [json!({ "text": format!("Hello,{}", choice["text"].as_str().unwrap()) })]);
    let scored = dir.logprobs("--model model");
    assert!(max_abs_diff(&numbers(&choice["logprobs"]["token_logprobs"]), &scored[scored.len() - 1..]) < 1e-5);
}

#[test]
fn the_log_probabilities_of_a_label_add_up_to_its_probability() {
    let dir = classification::with_topics();
    dir.ok("train head.toml --out run");
    let server = Server::start(&dir, "--adapter run=run");
    dir.write_rows("new.jsonl", [json!({ "text": "iron owl" })]);
    let predicted = dir.ok("predict run new.jsonl --json").json();
    let choice = whole_and_streamed(&server, &with_fields(chat("run", "iron owl", 0), json!({ "logprobs": true })));
    let log_probs = numbers(&column(choice["logprobs"]["content"].as_array().unwrap(), "logprob").into());
    assert_eq!(choice["message"]["content"], predicted["label"]);
    assert!((log_probs.iter().sum::<f64>().exp() - number(&predicted["probability"])).abs() < 1e-4, "{choice}");
}

#[test]
fn a_templates_variables_go_from_training_to_every_use_and_a_request_can_change_them() {
    let dir = TestDir::with_chats();
    set_template(&dir, TAGGED_CALL);
    let trained = dir.ok(
        "train chat.toml --set model.template_variables.note=Brief --set model.template_variables.typo=1 --out run",
    );
    trained.assert_warns("`typo`");
    dir.run("train chat.toml --set model.template_variables.note=Long --out run --resume")
        .assert_refused(&["template"]);
    dir.ok("export --adapter run --format merged --out merged");
    assert!(dir.text("merged/chat_template.jinja").contains(r#"{%- set note = note | default("Brief") %}"#));

    let server = Server::start(&dir, "--adapter run=run");
    let ask = |model: &str, variables: Value| {
        let fields = json!({ "chat_template_kwargs": variables, "temperature": 0 });
        server.json(CHAT, &with_fields(chat(model, "Hi", 0), fields))
    };
    let prompt_tokens = |model: &str, variables: Value| number(&ask(model, variables)["usage"]["prompt_tokens"]);
    let plain = prompt_tokens("base", json!({}));
    assert_eq!(prompt_tokens("run", json!({})), prompt_tokens("base", json!({ "note": "Brief" })));
    assert!(prompt_tokens("run", json!({})) > plain);
    assert_eq!(prompt_tokens("run", json!({ "note": "" })), plain);
    // A control token that a variable spells stays text.
    assert!(prompt_tokens("base", json!({ "note": "<|end|>" })) > plain + 3.0);

    let generated = dir.ok("generate --adapter run --template-variable note=Other --json Hi").json();
    assert_eq!(generated["text"], ask("run", json!({ "note": "Other" }))["choices"][0]["message"]["content"]);
    dir.run("train chat.toml --set model.template_variables.messages=1 --out other").assert_refused(&["`messages`"]);
}
