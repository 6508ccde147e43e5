//! `serve`, over loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::time::Duration;

use super::*;

pub const CHAT: &str = "/v1/chat/completions";

pub struct Response {
    pub status: u16,
    head: String,
    pub body: String,
}

/// A running `temper serve` on the model in `model`. It is killed when this is dropped.
pub struct Server {
    child: Child,
    address: String,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

impl Server {
    pub fn start(dir: &TestDir, flags: &str) -> Self {
        let mut command = dir.command(&format!("serve --model model --port 0 {flags}"));
        let mut child = command.env_remove("TEMPER_API_KEY").stderr(Stdio::piped()).spawn().unwrap();
        let mut lines =
            BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap).inspect(|line| println!("{line}"));
        let address = lines.find_map(|line| Some(line.split_once("http://")?.1.trim_end_matches("/v1").to_owned()));
        Self { child, address: address.expect("the server has ended") }
    }

    /// Sends a POST, or a GET if `body` is empty, and returns the open connection.
    fn send(&self, route: &str, headers: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        let method = if body.is_empty() { "GET" } else { "POST" };
        let head = format!("{method} {route} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
        stream.write_all((head + body).as_bytes()).unwrap();
        stream
    }

    /// Sends a request, and reads its whole response.
    pub fn call(&self, route: &str, headers: &str, body: &str) -> Response {
        let mut text = String::new();
        self.send(route, headers, body).read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        // The head begins as in `HTTP/1.0 200 OK`.
        Response {
            status: head.split(' ').nth(1).unwrap().parse().unwrap(),
            head: head.to_owned(),
            body: body.to_owned(),
        }
    }

    /// Returns the JSON of a request that must succeed. A null `body` makes it a GET.
    #[track_caller]
    pub fn json(&self, route: &str, body: &Value) -> Value {
        let Response { status, body, .. } =
            self.call(route, "", &if body.is_null() { String::new() } else { body.to_string() });
        assert_eq!(status, 200, "{body}");
        serde_json::from_str(&body).unwrap()
    }

    /// Returns the server-sent events of a streaming request.
    pub fn chunks(&self, route: &str, mut body: Value) -> Vec<Value> {
        body["stream"] = json!(true);
        body["stream_options"] = json!({ "include_usage": true });
        let text = self.call(route, "", &body.to_string()).body;
        let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
    }

    /// Returns the value of one series of `/metrics`.
    #[track_caller]
    fn metric(&self, series: &str) -> f64 {
        let text = self.call("/metrics", "", "").body;
        let value = text.lines().find_map(|line| line.strip_prefix(&format!("temper_{series} ")));
        value.unwrap_or_else(|| panic!("{series} is not in {text}")).parse().unwrap()
    }

    /// Waits until the server is working on this many replies.
    fn wait_for(&self, replies: usize) {
        while self.json("/health", &Value::Null)["replies"] != replies
            || self.metric("replies_running") != replies as f64
        {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

/// Returns the body of a chat completion request with one user message.
pub fn chat(model: &str, text: &str, seed: usize) -> Value {
    json!({ "model": model, "messages": [{ "role": "user", "content": text }], "seed": seed, "max_tokens": 24 })
}

#[test]
fn every_kind_of_adapter_answers_in_a_shared_batch_as_generate_does_alone() {
    let dir = TestDir::new();
    let mut flags = String::new();
    let adapters = [
        ("svf", "svf"),
        ("top", "svf --set adapter.layers=[1]"),
        ("lora", "lora"),
        ("narrow", "lora --set adapter.rank=3"),
        ("full", "full"),
    ];
    for (name, kind) in adapters {
        dir.ok(&format!("train task.toml --set train.learning_rate=0.03 --set adapter.kind={kind} --out {name}"));
        flags += &format!(" --adapter {name}={name}");
    }
    let server = Server::start(&dir, &format!("{flags} --as-trained=false"));
    let names = ["base", "svf", "top", "lora", "narrow", "full"];
    let listed = server.json("/v1/models", &Value::Null);
    assert!(names.iter().all(|name| listed["data"].as_array().unwrap().iter().any(|card| card["id"] == *name)));

    let cases = (0..24).map(|seed| (names[seed % 6], format!("row {}", seed / 12), seed / 6)).collect::<Vec<_>>();
    let replies = std::thread::scope(|scope| {
        let clients = cases
            .iter()
            .map(|(name, text, seed)| scope.spawn(|| server.json(CHAT, &chat(name, text, *seed))))
            .collect::<Vec<_>>();
        clients.into_iter().map(|client| client.join().unwrap()).collect::<Vec<_>>()
    });
    for ((name, text, seed), reply) in cases.iter().zip(&replies) {
        let adapter = if *name == "base" { String::new() } else { format!("--adapter {name}") };
        let alone = dir
            .ok(&format!(
                "generate --model model {adapter} --as-trained=false --temperature 1 --seed {seed} --max-new-tokens 24 --json '{text}'"
            ))
            .json();
        let choice = &reply["choices"][0];
        assert_eq!(choice["message"]["content"], alone["text"], "{name}");
        assert_eq!(choice["finish_reason"], alone["finish_reason"], "{name}");
        assert_eq!(reply["usage"]["completion_tokens"], alone["token_ids"].as_array().unwrap().len());
    }
    assert_ne!(replies[0]["choices"], replies[3]["choices"]);
}

#[test]
fn a_stream_adds_up_to_the_whole_reply_and_holds_back_stop_strings() {
    let dir = TestDir::new();
    let server = Server::start(&dir, "");
    for seed in 0..12 {
        let mut body = chat("model", "Hello", seed);
        let full = server.json(CHAT, &body)["choices"][0]["message"]["content"].as_str().unwrap().to_owned();
        let stop = full.chars().skip(6).take(3).collect::<String>();
        body["stop"] = if seed % 2 == 0 && !stop.is_empty() { stop.clone().into() } else { Value::Null };
        let whole = server.json(CHAT, &body);
        let chunks = server.chunks(CHAT, body.clone());
        let text =
            chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str()).collect::<String>();
        assert_eq!(whole["choices"][0]["message"]["content"], text);
        assert_eq!(text, if body["stop"].is_null() { &full[..] } else { full.split(&stop).next().unwrap() });
        let [.., last, usage] = &chunks[..] else { panic!("{chunks:?}") };
        assert_eq!(last["choices"][0]["finish_reason"], whole["choices"][0]["finish_reason"]);
        assert_eq!(usage["usage"], whole["usage"]);
        assert_eq!(chunks[0]["choices"][0]["delta"]["role"], "assistant");
    }
    let body = json!({ "model": "base", "prompt": ["One", "Two"], "n": 2, "temperature": 0 });
    let alone = dir.ok("generate --model model --raw --max-new-tokens 16 --json Two").json();
    assert_eq!(server.json("/v1/completions", &body)["choices"][3]["text"], alone["text"]);
}

#[test]
fn auto_answers_as_dispatch_does() {
    let dir = TestDir::new();
    for (name, about) in [("words", "Some words"), ("digits", "Some digits")] {
        dir.ok(&format!("train task.toml --set 'adapter.description={about}' --out experts/{name}"));
    }
    dir.ok("classifier experts --set train.steps=20 --set train.learning_rate=0.1");
    let server = Server::start(&dir, "--experts experts");
    for text in ["row 3", "Where is the station?"] {
        let alone =
            dir.ok(&format!("generate --model model --experts experts --max-new-tokens 24 --json '{text}'")).json();
        let mut body = chat("auto", text, 0);
        body["temperature"] = 0.into();
        let reply = server.json(CHAT, &body);
        assert_eq!(reply["model"], alone["expert"].as_str().unwrap().replace("other", "model"));
        assert_eq!(reply["choices"][0]["message"]["content"], alone["text"]);
    }
    assert_eq!(server.json(CHAT, &chat("words", "row 3", 0))["choices"][0]["message"]["content"], "no");
}

#[test]
fn wrong_requests_get_openais_errors() {
    let dir = TestDir::new();
    let assert_error = |server: &Server, route: &str, headers: &str, body: &str, status: u16, part: &str| {
        let Response { status: found, body: text, .. } = server.call(route, headers, body);
        let error = &serde_json::from_str::<Value>(&text).unwrap()["error"];
        assert!(found == status, "{found} {text}");
        assert!(error["type"].is_string(), "{found} {text}");
        assert!(error["message"].as_str().unwrap().contains(part), "{found} {text}");
    };
    let server = Server::start(&dir, "--max-tokens 50 --max-queue 3");
    let good = chat("base", "Hi", 0);
    for (field, value, status, part) in [
        ("model", json!("bsae"), 404, "base"),
        ("model", json!("auto"), 400, "no experts"),
        ("messages", json!([{ "content": "Hi" }]), 400, "role"),
        ("messages", json!([{ "role": "user", "content": "long ".repeat(9000) }]), 400, "too long"),
        ("max_tokens", json!(51), 400, "1 to 50"),
        ("temperature", json!("hot"), 400, "`temperature`"),
        ("stop", json!([""]), 400, "`stop`"),
        ("presence_penalty", json!(1), 400, "not supported"),
        ("top_logprobs", json!(2), 400, "needs `logprobs`"),
        ("tool_choice", json!("required"), 400, "needs `tools`"),
        ("tools", json!([{ "type": "web_search" }]), 400, "`tools[0]`"),
        ("response_format", json!({ "type": "json_schema" }), 400, "`response_format`"),
        ("response_format", json!({ "type": "json_object", "schema": { "uniqueItems": true } }), 400, "uniqueItems"),
        ("reasoning_effort", json!("low"), 400, "`reasoning_effort`"),
        ("chat_template_kwargs", json!({ "messages": [] }), 400, "`chat_template_kwargs`"),
        ("some_new_field", json!(1), 400, "`some_new_field`"),
        ("prompt", json!("Hi"), 400, "`prompt`"),
        ("add_generation_prompt", json!(false), 400, "`continue_final_message`"),
        ("n", json!(4), 429, "queue"),
        ("user", json!("x".repeat(4 << 20)), 413, "bytes"),
    ] {
        let mut body = good.clone();
        body[field] = value;
        assert_error(&server, CHAT, "", &body.to_string(), status, part);
    }
    assert_error(&server, CHAT, "", &"[".repeat(9999), 400, "JSON");
    assert_error(&server, CHAT, "", "", 405, "POST");
    assert_error(&server, "/v2", "", "", 404, "/v1/models");
    assert_error(&server, "/v1/models", "Host: example.com\r\n", "", 403, "localhost");
    assert_error(&server, CHAT, "Origin: https://example.com\r\n", &good.to_string(), 403, "localhost");
    assert_eq!(server.call("/v1/models", "Host: localhost:1\r\n", "").status, 200);
    dir.run(&format!("serve --model model --port {}", server.address.split_once(':').unwrap().1))
        .assert_fails(1, &["--port"]);

    CommandOutput::capture(dir.command("serve --model model --port 0 --host 0.0.0.0").env_remove("TEMPER_API_KEY"))
        .assert_refused(&["--host", "TEMPER_API_KEY"]);
    let server = Server::start(&dir, "--api-key secret");
    assert_error(&server, "/v1/models", "", "", 401, "key");
    assert_error(&server, CHAT, "Authorization: Bearer secre\r\n", &good.to_string(), 401, "key");
    assert_eq!(
        [
            server.call(CHAT, "Authorization: Bearer secret\r\n", &good.to_string()).status,
            server.call("/health", "", "").status
        ],
        [200; 2]
    );
}

#[test]
fn a_client_that_disconnects_frees_its_slot_in_the_queue() {
    // With no end token and a long context, a reply takes hours, so none ends before its client has left.
    let dir = TestDir::new();
    dir.edit_json("model/config.json", |config| {
        config["max_position_embeddings"] = 1_000_000.into();
        config["eos_token_id"] = Value::Null;
    });
    dir.write("model/generation_config.json", "{}");
    dir.write("model/tokenizer_config.json", "{}");
    assert_eq!(dir.ok("inspect model --json").json()["end_tokens"], json!([]));
    let server = Server::start(&dir, "--max-tokens 900000 --max-queue 1");
    let greedy = |length: usize| json!({ "model": "base", "prompt": "a", "temperature": 0, "max_tokens": length });
    assert_eq!(server.json("/v1/completions", &greedy(300))["choices"][0]["finish_reason"], "length");
    // The gauge of running replies is updated only after that response has left.
    server.wait_for(0);
    for is_streaming in [true, false] {
        let mut body = greedy(900_000);
        body["stream"] = is_streaming.into();
        let client = server.send("/v1/completions", "", &body.to_string());
        server.wait_for(1);
        let refusal = server.call("/v1/completions", "", &greedy(1).to_string());
        assert_eq!(refusal.status, 429);
        assert!(refusal.head.contains("\r\nretry-after: 1\r\n"), "{}", refusal.head);
        drop(client);
        server.wait_for(0);
    }
    assert_eq!(server.json("/v1/completions", &greedy(2))["usage"]["completion_tokens"], 2);
    assert_eq!(server.metric(r#"replies_total{finish_reason="cancelled",model="base"}"#), 2.0);
    assert_eq!(server.metric(r#"replies_total{finish_reason="length",model="base"}"#), 2.0);
    assert_eq!(server.metric(r#"requests_total{status="429"}"#), 2.0);
    assert_eq!(server.metric("reply_duration_seconds_count"), 2.0);
}

#[test]
fn replies_that_preempt_each_other_are_what_they_are_with_room() {
    let dir = TestDir::new();
    let body = json!({ "model": "base", "prompt": ["One, ".repeat(30), "Two"], "n": 4, "max_tokens": 200, "seed": 1 });
    let roomy = Server::start(&dir, "");
    let expected = roomy.json("/v1/completions", &body);
    assert_eq!(roomy.metric("preemptions_total"), 0.0);

    // That is 19 pages.
    let cramped = Server::start(&dir, "--kv-cache-gb 0.0001");
    assert_eq!(cramped.json("/v1/completions", &body)["choices"], expected["choices"]);
    assert!(cramped.metric("preemptions_total") > 0.0);
    assert_eq!(cramped.metric(r#"generation_tokens_total{model="base"}"#), expected["usage"]["completion_tokens"]);
}

#[test]
fn fields_that_change_the_reply_are_honoured() {
    let dir = TestDir::new();
    dir.edit_json("model/tokenizer_config.json", |config| {
        config["chat_template"] = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}\
            {% if add_generation_prompt %}assistant:{% endif %}"
            .into();
    });
    let server = Server::start(&dir, "");
    let reply = |fields: Value| {
        let mut body = chat("base", "Hi", 0);
        body["temperature"] = 0.into();
        body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        server.call(CHAT, "", &body.to_string())
    };
    let accepted = |fields: Value| serde_json::from_str::<Value>(&reply(fields).body).unwrap();
    let tokens = dir.ok("generate --model model --max-new-tokens 24 --json Hi").json()["token_ids"].take();
    let stopped = accepted(json!({ "stop_token_ids": [tokens[0]], "user": "someone", "frequency_penalty": 0.0 }));
    assert_eq!(stopped["usage"]["completion_tokens"], 1, "{stopped}");
    assert_eq!(stopped["choices"][0]["finish_reason"], "stop", "{stopped}");

    let turns = json!([{ "role": "user", "content": "Hi" }, { "role": "assistant", "content": "Well" }]);
    let continued =
        accepted(json!({ "messages": turns, "continue_final_message": true, "add_generation_prompt": false }));
    let prefilled = dir.ok("generate --model model --max-new-tokens 24 --prefill Well --json Hi").json();
    assert_eq!(continued["choices"][0]["message"]["content"], prefilled["text"]);

    let Response { status, body: error, .. } =
        reply(json!({ "tools": [{ "type": "function", "function": { "name": "f" } }] }));
    assert_eq!(status, 400, "{error}");
    assert!(error.contains("`tools`"), "{error}");
}

#[cfg(unix)]
#[test]
fn a_signal_lets_the_replies_under_way_finish() {
    let dir = TestDir::new();
    for signal in ["TERM", "INT"] {
        let mut server = Server::start(&dir, "");
        let body = json!({ "model": "base", "prompt": "a", "temperature": 0, "max_tokens": 300, "stream": true });
        let mut client = BufReader::new(server.send("/v1/completions", "", &body.to_string()));
        let mut events = String::new();
        while !events.contains("data: ") {
            client.read_line(&mut events).unwrap();
        }
        send_signal(signal, &server.child);
        client.read_to_string(&mut events).unwrap();
        assert!(events.contains(r#""finish_reason":"length""#), "{events}");
        assert!(events.ends_with("data: [DONE]\n\n"), "{events}");
        assert_eq!(server.child.wait().unwrap().code(), Some(0));
    }
}
