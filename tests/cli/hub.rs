//! Downloads and the shared cache, against a stand-in for the Hugging Face hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

use super::*;

const HELLO: &str = "generate --json --max-new-tokens 5 Hello --model";
const COMMIT: &str = "c0ffeec0ffeec0ffeec0ffeec0ffeec0ffeec0ff";
const REPOSITORY: &str = "hf/hub/models--owner--tiny";
const TEMPLATE: &str = "chat_template.jinja";
const SHARD: &str = "model-00001-of-00003.safetensors";

#[derive(Debug, Clone)]
struct Request {
    is_get: bool,
    path: String,
    file: String,
    token: Option<String>,
    first_byte: Option<usize>,
}

struct Reply {
    status: u16,
    headers: Vec<String>,
    body: Vec<u8>,
    /// The connection is closed after this many bytes of the body.
    breaks_after: Option<usize>,
}

impl Reply {
    /// Where it may be tried again, that may be done at once.
    fn status(status: u16) -> Self {
        Self { status, headers: vec!["retry-after: 0".into()], body: Vec::new(), breaks_after: None }
    }

    fn with(mut self, header: impl Into<String>) -> Self {
        self.headers.push(header.into());
        self
    }
}

/// The tiny `mistral`, with a chat template in a file of its own.
fn content(file: &str) -> Option<Vec<u8>> {
    match file {
        TEMPLATE => Some("{% for turn in messages %}<<{{ turn.content }}>> and so{% endfor %}".into()),
        _ => fs::read(repo_path("models/mistral").join(file)).ok(),
    }
}

/// The SHA-256 of a large file, and Git's name for any other.
fn etag(file: &str) -> String {
    let content = content(file).unwrap();
    let hash = match file.ends_with(".safetensors") {
        true => digest(&SHA256, &content),
        false => {
            digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", content.len()).as_bytes(), &content].concat())
        }
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// What a hub in good order answers.
fn usual(request: &Request) -> Reply {
    if !request.path.starts_with("/owner/tiny/resolve/") {
        return Reply::status(401).with("x-error-code: RepoNotFound");
    }
    let commit = format!("x-repo-commit: {COMMIT}");
    let Some(content) = content(&request.file) else {
        return Reply::status(404).with("x-error-code: EntryNotFound").with(commit);
    };
    let status = if request.first_byte.is_some() { 206 } else { 200 };
    let reply = Reply { body: content[request.first_byte.unwrap_or(0)..].to_vec(), ..Reply::status(status) };
    reply.with(commit).with(format!("etag: \"{}\"", etag(&request.file)))
}

struct Hub {
    endpoint: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Hub {
    fn start(mut answer: impl FnMut(&Request) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = Arc::clone(&hub.requests);
        std::thread::spawn(move || {
            for stream in listener.incoming().map(Result::unwrap) {
                let request = read_request(&stream);
                requests.lock().unwrap().push(request.clone());
                // The client may have left.
                let _ = send(answer(&request), request.is_get, stream);
            }
        });
        hub
    }

    /// One that hangs up without a word.
    fn dead() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || listener.incoming().for_each(drop));
        Self { endpoint, requests: Arc::default() }
    }

    /// One that answers as usual, except about this file.
    fn except(file: &'static str, mut answer: impl FnMut(&Request) -> Reply + Send + 'static) -> Self {
        Self::start(move |request| if request.file == file { answer(request) } else { usual(request) })
    }

    fn command(&self, desk: &TestDir, model: &str) -> Command {
        let mut command = desk.command(&format!("{HELLO} {model}"));
        for name in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"]
        {
            command.env_remove(name);
        }
        for name in ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"] {
            command.env_remove(name);
        }
        command.env("HF_ENDPOINT", &self.endpoint).env("NO_PROXY", "127.0.0.1").env("no_proxy", "127.0.0.1");
        command
    }

    fn run(&self, desk: &TestDir, model: &str) -> CommandOutput {
        CommandOutput::capture(&mut self.command(desk, model))
    }

    /// Those since the last call.
    fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn read_request(stream: &TcpStream) -> Request {
    let lines = Vec::from_iter(BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()));
    let header = |start: &str| lines.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(start)?.to_owned()));
    let path = lines[0].split(' ').nth(1).unwrap();
    Request {
        is_get: lines[0].starts_with("GET"),
        path: path.to_owned(),
        file: path.splitn(6, '/').last().unwrap().to_owned(),
        token: header("authorization: bearer "),
        first_byte: header("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap()),
    }
}

fn send(reply: Reply, with_body: bool, mut stream: TcpStream) -> std::io::Result<()> {
    let Reply { status, headers, body, breaks_after } = reply;
    let headers = headers.join("\r\n");
    write!(stream, "HTTP/1.1 {status} X\r\n{headers}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", body.len())?;
    if with_body { stream.write_all(&body[..breaks_after.unwrap_or(body.len())]) } else { Ok(()) }
}

/// Copies the model into `folder`, and returns its reply from there.
fn local_reply(desk: &TestDir, folder: &str) -> String {
    desk.copy_model("mistral", folder);
    desk.write(&format!("{folder}/{TEMPLATE}"), content(TEMPLATE).unwrap());
    desk.ok(&format!("{HELLO} {folder}")).stdout
}

/// Caches the model's files and says nothing of any others. Returns its reply.
fn cache_as_python_does(desk: &TestDir) -> String {
    desk.write(&format!("{REPOSITORY}/refs/main"), COMMIT);
    local_reply(desk, &format!("{REPOSITORY}/snapshots/{COMMIT}"))
}

fn is_marked_absent(desk: &TestDir, file: &str) -> bool {
    desk.path(&format!("{REPOSITORY}/.no_exist/{COMMIT}/{file}")).exists()
}

fn partial_downloads(desk: &TestDir) -> Vec<PathBuf> {
    let blobs = fs::read_dir(desk.path(&format!("{REPOSITORY}/blobs"))).unwrap().map(|entry| entry.unwrap().path());
    blobs.filter(|path| path.extension().is_some_and(|end| end == "incomplete")).collect()
}

#[test]
fn a_model_is_downloaded_once_into_the_standard_cache() {
    let (desk, hub) = (TestDir::empty(), Hub::start(usual));
    let expected = local_reply(&desk, "local");
    assert_eq!(hub.run(&desk, "owner/tiny").ok().stdout, expected);
    assert_eq!(desk.text(&format!("{REPOSITORY}/refs/main")), COMMIT);
    assert_eq!(desk.read(&format!("{REPOSITORY}/snapshots/{COMMIT}/config.json")), desk.read("local/config.json"));
    assert!(is_marked_absent(&desk, "ilql.json") && partial_downloads(&desk).is_empty());

    hub.take_requests();
    assert_eq!(hub.run(&desk, "owner/tiny").ok().stdout, expected);
    assert_eq!(desk.ok(&format!("{HELLO} owner/tiny@{COMMIT}")).stdout, expected);
    assert!(hub.take_requests().is_empty());
}

#[test]
fn no_network_and_no_such_model_are_told_apart() {
    let (desk, hub) = (TestDir::empty(), Hub::start(usual));
    Hub::dead()
        .run(&desk, "owner/tiny")
        .assert_fails(1, &["owner/tiny/config.json", "cannot be downloaded", "network"]);
    hub.run(&desk, "owner/typo").assert_refused(&["owner/typo", "no such model", "HF_TOKEN"]);
    desk.run(&format!("{HELLO} owner/tiny")).assert_fails(1, &["owner/tiny/config.json", "HF_HUB_OFFLINE"]);
    hub.take_requests();
    CommandOutput::capture(hub.command(&desk, "owner/tiny").env("TRANSFORMERS_OFFLINE", "1"))
        .assert_fails(1, &["TRANSFORMERS_OFFLINE"]);
    assert!(hub.take_requests().is_empty());
}

#[test]
fn a_stray_404_is_not_stored() {
    for header in ["x-error-code: EntryNotFound".to_owned(), format!("x-repo-commit: {COMMIT}")] {
        let desk = TestDir::empty();
        let expected = local_reply(&desk, "local");
        let without_template =
            Hub::except(TEMPLATE, move |_| Reply::status(404).with(&header)).run(&desk, "owner/tiny");
        assert_ne!(without_template.ok().stdout, expected);
        assert!(!is_marked_absent(&desk, TEMPLATE));
        assert_eq!(Hub::start(usual).run(&desk, "owner/tiny").ok().stdout, expected);
    }
}

#[test]
fn a_model_that_python_cached_works_without_a_token_or_a_network() {
    let desk = TestDir::empty();
    let expected = cache_as_python_does(&desk);
    let gated = Hub::start(|_| Reply::status(401).with("x-error-code: GatedRepo"));
    assert_eq!(gated.run(&desk, "owner/tiny").ok().stdout, expected);
    assert_eq!(Hub::dead().run(&desk, "owner/tiny").ok().stdout, expected);
    assert!(!is_marked_absent(&desk, "ilql.json"));

    // The listing of `snapshot_download` shows that the cache lacks a file which the model has.
    let snapshot = desk.path(&format!("{REPOSITORY}/snapshots/{COMMIT}"));
    let names = fs::read_dir(&snapshot).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let files = serde_json::Map::from_iter(names.map(|name| (name, json!({}))));
    desk.write(
        &format!("{REPOSITORY}/trees/{COMMIT}.json"),
        json!({ "format_version": 1, "files": files }).to_string(),
    );
    fs::remove_file(snapshot.join(TEMPLATE)).unwrap();
    gated.run(&desk, "owner/tiny").assert_refused(&[TEMPLATE, "HF_TOKEN"]);
}

#[test]
fn a_hub_that_is_out_of_order_does_not_lose_the_template() {
    let desk = TestDir::empty();
    cache_as_python_does(&desk);
    fs::remove_file(desk.path(&format!("{REPOSITORY}/snapshots/{COMMIT}/{TEMPLATE}"))).unwrap();
    let hub = Hub::except(TEMPLATE, |_| Reply::status(503));
    hub.run(&desk, "owner/tiny").assert_fails(1, &[TEMPLATE, "503"]);
    assert_eq!(hub.take_requests().iter().filter(|request| request.file == TEMPLATE).count(), 6);
    assert!(!is_marked_absent(&desk, TEMPLATE));
}

#[test]
fn every_request_outlasts_a_rate_limit_and_a_server_error() {
    let desk = TestDir::empty();
    let mut statuses = [Some(429), Some(502), None].into_iter().cycle();
    let hub = Hub::start(move |request| statuses.next().flatten().map_or_else(|| usual(request), Reply::status));
    let outcome = hub.run(&desk, "owner/tiny").ok();
    assert_eq!(outcome.stdout, local_reply(&desk, "local"));
    assert!(outcome.stderr.contains("again in 0 s, after: HTTP status 429"), "{}", outcome.stderr);
}

#[test]
fn content_that_does_not_match_its_hash_never_enters_the_cache() {
    for file in ["config.json", SHARD] {
        let desk = TestDir::empty();
        let hub = Hub::except(file, |request| {
            let mut reply = usual(request);
            *reply.body.last_mut().unwrap() ^= 1;
            reply
        });
        hub.run(&desk, "owner/tiny").assert_fails(1, &[file, "hash"]);
        assert!(!desk.path(&format!("{REPOSITORY}/blobs/{}", etag(file))).exists());
        assert_eq!(Hub::start(usual).run(&desk, "owner/tiny").ok().stdout, local_reply(&desk, "local"));
    }
}

/// Sends the first 5,000 bytes of the shard, and then refuses the rest for good.
fn breaking_hub() -> Hub {
    Hub::except(SHARD, |request| match request.first_byte {
        None => Reply { breaks_after: Some(5000), ..usual(request) },
        Some(_) => Reply::status(410),
    })
}

#[test]
fn a_broken_download_goes_on_if_what_it_left_is_sound() {
    for is_sound in [true, false] {
        let (desk, hub) = (TestDir::empty(), Hub::start(usual));
        breaking_hub().run(&desk, "owner/tiny").assert_fails(1, &[SHARD, "410"]);
        if !is_sound {
            fs::write(&partial_downloads(&desk)[0], [7; 5000]).unwrap();
        }
        hub.run(&desk, "owner/tiny").ok();
        let downloads = hub.take_requests().into_iter().filter(|request| request.is_get && request.file == SHARD);
        let first_bytes = Vec::from_iter(downloads.map(|request| request.first_byte));
        assert_eq!(first_bytes, if is_sound { vec![Some(5000)] } else { vec![Some(5000), None] });
        assert!(desk.read(&format!("{REPOSITORY}/blobs/{}", etag(SHARD))) == content(SHARD).unwrap());
    }
}

#[test]
fn without_locks_processes_share_no_partial_file() {
    let (desk, hub) = (TestDir::empty(), Hub::start(usual));
    // No lock can be made where a file stands in place of their folder.
    desk.write("hf/hub/.locks", "");
    breaking_hub().run(&desk, "owner/tiny").assert_fails(1, &[SHARD]);
    assert!(partial_downloads(&desk).is_empty());

    let start = |_| hub.command(&desk, "owner/tiny").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let children = Vec::from_iter((0..3).map(start));
    let expected = local_reply(&desk, "local");
    for child in children {
        assert_eq!(String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap(), expected);
    }
    assert!(partial_downloads(&desk).is_empty());
}

#[test]
fn the_token_is_found_and_withheld_as_by_huggingface_hub() {
    let (desk, hub) = (TestDir::empty(), Hub::start(usual));
    desk.write("hf/token", "stored\n");
    desk.write("elsewhere", "moved\n");
    for (variables, expected) in [
        (&[][..], Some("stored")),
        (&[("HF_TOKEN_PATH", "elsewhere")], Some("moved")),
        (&[("HF_TOKEN_PATH", "elsewhere"), ("HF_TOKEN", "given")], Some("given")),
        (&[("HF_TOKEN", "given"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True")], None),
    ] {
        CommandOutput::capture(hub.command(&desk, "owner/typo").envs(variables.iter().copied()))
            .assert_refused(&["owner/typo"]);
        assert_eq!(hub.take_requests()[0].token.as_deref(), expected);
    }
}

#[test]
fn the_token_follows_redirects_within_the_hub_and_no_others() {
    let (desk, storage) = (TestDir::empty(), Hub::start(usual));
    let storage_endpoint = storage.endpoint.clone();
    let hub = Hub::start(move |request| {
        if request.path.contains("/moved/") || content(&request.file).is_none() {
            return usual(request);
        }
        let host = if request.file == SHARD { &storage_endpoint } else { "" };
        Reply::status(307)
            .with(format!("location: {host}/owner/tiny/resolve/moved/{}", request.file))
            .with(format!("x-repo-commit: {COMMIT}"))
            .with(format!("x-linked-etag: \"{}\"", etag(&request.file)))
    });
    let outcome = CommandOutput::capture(hub.command(&desk, "owner/tiny").env("HF_TOKEN", "made-up")).ok();
    assert_eq!(outcome.stdout, local_reply(&desk, "local"));
    assert!(hub.take_requests().iter().all(|request| request.token.as_deref() == Some("made-up")));
    assert_eq!(Vec::from_iter(storage.take_requests().into_iter().map(|request| request.token)), [None]);
}

#[cfg(unix)]
#[test]
fn the_cache_may_be_named_with_a_tilde_and_the_revision_with_slashes() {
    let (desk, hub) = (TestDir::empty(), Hub::start(usual));
    let mut command = hub.command(&desk, "owner/tiny@refs/pr/1");
    CommandOutput::capture(
        command.env("HOME", desk.path("home")).env("PROJECT", "own").env("HF_HOME", "~/$PROJECT/hf"),
    )
    .ok();
    assert_eq!(hub.take_requests()[0].path, "/owner/tiny/resolve/refs%2Fpr%2F1/config.json");
    assert_eq!(desk.text(&format!("home/own/{REPOSITORY}/refs/refs/pr/1")), COMMIT);
    assert!(!desk.path("~").exists());
    hub.run(&desk, "owner/tiny@../../x").assert_refused(&["no such model folder"]);
}
