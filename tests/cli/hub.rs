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
    /// The start of a `Range` header.
    first_byte: Option<usize>,
}

struct Response {
    status: u16,
    headers: Vec<String>,
    body: Vec<u8>,
    /// The connection is closed after this many bytes of the body.
    breaks_after: Option<usize>,
}

impl Response {
    /// Returns an empty response. If its status allows a retry, the client need not wait.
    fn status(status: u16) -> Self {
        Self { status, headers: vec!["retry-after: 0".into()], body: Vec::new(), breaks_after: None }
    }

    fn with(mut self, header: impl Into<String>) -> Self {
        self.headers.push(header.into());
        self
    }
}

/// Returns a file of the tiny `mistral`, which here has its chat template in a file of its own.
fn content(file: &str) -> Option<Vec<u8>> {
    match file {
        TEMPLATE => Some("{% for turn in messages %}<<{{ turn.content }}>> and so{% endfor %}".into()),
        _ => fs::read(repo_path("models/mistral").join(file)).ok(),
    }
}

/// Returns the ETag as the Hub makes it: the SHA-256 of a large file, and Git's object id of any other.
fn etag(file: &str) -> String {
    let content = content(file).unwrap();
    let hash = if file.ends_with(".safetensors") {
        digest(&SHA256, &content)
    } else {
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", content.len()).as_bytes(), &content].concat())
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Returns what a working hub answers.
fn normal_response(request: &Request) -> Response {
    if !request.path.starts_with("/owner/tiny/resolve/") {
        return Response::status(401).with("x-error-code: RepoNotFound");
    }
    let commit = format!("x-repo-commit: {COMMIT}");
    let Some(content) = content(&request.file) else {
        return Response::status(404).with("x-error-code: EntryNotFound").with(commit);
    };
    let status = if request.first_byte.is_some() { 206 } else { 200 };
    let response = Response { body: content[request.first_byte.unwrap_or(0)..].to_vec(), ..Response::status(status) };
    response.with(commit).with(format!("etag: \"{}\"", etag(&request.file)))
}

/// A mock of the Hugging Face Hub, which records its requests.
struct Hub {
    endpoint: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Hub {
    fn start(mut answer: impl FnMut(&Request) -> Response + Send + 'static) -> Self {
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

    /// Starts a hub that closes every connection without a response.
    fn dead() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for connection in listener.incoming() {
                drop(connection);
            }
        });
        Self { endpoint, requests: Arc::default() }
    }

    /// Starts a hub that works, except that `answer` responds to the requests for `file`.
    fn except(file: &'static str, mut answer: impl FnMut(&Request) -> Response + Send + 'static) -> Self {
        Self::start(move |request| if request.file == file { answer(request) } else { normal_response(request) })
    }

    fn command(&self, dir: &TestDir, model: &str) -> Command {
        let mut command = dir.command(&format!("{HELLO} {model}"));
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

    fn run(&self, dir: &TestDir, model: &str) -> CommandOutput {
        CommandOutput::capture(&mut self.command(dir, model))
    }

    /// Returns the requests since the last call.
    fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn read_request(stream: &TcpStream) -> Request {
    let lines =
        BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect::<Vec<_>>();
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

fn send(response: Response, with_body: bool, mut stream: TcpStream) -> std::io::Result<()> {
    let Response { status, headers, body, breaks_after } = response;
    let headers = headers.join("\r\n");
    write!(stream, "HTTP/1.1 {status} X\r\n{headers}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", body.len())?;
    if with_body { stream.write_all(&body[..breaks_after.unwrap_or(body.len())]) } else { Ok(()) }
}

/// Copies the model into `folder`, and returns its reply from there.
fn local_reply(dir: &TestDir, folder: &str) -> String {
    dir.copy_model("mistral", folder);
    dir.write(&format!("{folder}/{TEMPLATE}"), content(TEMPLATE).unwrap());
    dir.ok(&format!("{HELLO} {folder}")).stdout
}

/// Caches the model's files and says nothing of any others. Returns its reply.
fn cache_as_python_does(dir: &TestDir) -> String {
    dir.write(&format!("{REPOSITORY}/refs/main"), COMMIT);
    local_reply(dir, &format!("{REPOSITORY}/snapshots/{COMMIT}"))
}

fn is_marked_absent(dir: &TestDir, file: &str) -> bool {
    dir.path(&format!("{REPOSITORY}/.no_exist/{COMMIT}/{file}")).exists()
}

fn partial_downloads(dir: &TestDir) -> Vec<PathBuf> {
    let blobs = fs::read_dir(dir.path(&format!("{REPOSITORY}/blobs"))).unwrap().map(|entry| entry.unwrap().path());
    blobs.filter(|path| path.extension().is_some_and(|end| end == "incomplete")).collect()
}

#[test]
fn a_model_is_downloaded_once_into_the_standard_cache() {
    let dir = TestDir::empty();
    let hub = Hub::start(normal_response);
    let expected = local_reply(&dir, "local");
    assert_eq!(hub.run(&dir, "owner/tiny").ok().stdout, expected);
    assert_eq!(dir.text(&format!("{REPOSITORY}/refs/main")), COMMIT);
    assert_eq!(dir.read(&format!("{REPOSITORY}/snapshots/{COMMIT}/config.json")), dir.read("local/config.json"));
    assert!(is_marked_absent(&dir, "ilql.json"));
    assert!(partial_downloads(&dir).is_empty());

    hub.take_requests();
    assert_eq!(hub.run(&dir, "owner/tiny").ok().stdout, expected);
    assert_eq!(dir.ok(&format!("{HELLO} owner/tiny@{COMMIT}")).stdout, expected);
    assert!(hub.take_requests().is_empty());
}

#[test]
fn no_network_and_no_such_model_are_told_apart() {
    let dir = TestDir::empty();
    let hub = Hub::start(normal_response);
    Hub::dead().run(&dir, "owner/tiny").assert_fails(1, &["owner/tiny/config.json", "cannot be downloaded", "network"]);
    hub.run(&dir, "owner/typo").assert_refused(&["owner/typo", "no such model", "HF_TOKEN"]);
    dir.run(&format!("{HELLO} owner/tiny")).assert_fails(1, &["owner/tiny/config.json", "HF_HUB_OFFLINE"]);
    hub.take_requests();
    CommandOutput::capture(hub.command(&dir, "owner/tiny").env("TRANSFORMERS_OFFLINE", "1"))
        .assert_fails(1, &["TRANSFORMERS_OFFLINE"]);
    assert!(hub.take_requests().is_empty());
}

#[test]
fn a_stray_404_is_not_stored() {
    for header in ["x-error-code: EntryNotFound".to_owned(), format!("x-repo-commit: {COMMIT}")] {
        let dir = TestDir::empty();
        let expected = local_reply(&dir, "local");
        let without_template =
            Hub::except(TEMPLATE, move |_| Response::status(404).with(&header)).run(&dir, "owner/tiny");
        assert_ne!(without_template.ok().stdout, expected);
        assert!(!is_marked_absent(&dir, TEMPLATE));
        assert_eq!(Hub::start(normal_response).run(&dir, "owner/tiny").ok().stdout, expected);
    }
}

#[test]
fn a_model_that_python_cached_works_without_a_token_or_a_network() {
    let dir = TestDir::empty();
    let expected = cache_as_python_does(&dir);
    let gated = Hub::start(|_| Response::status(401).with("x-error-code: GatedRepo"));
    assert_eq!(gated.run(&dir, "owner/tiny").ok().stdout, expected);
    assert_eq!(Hub::dead().run(&dir, "owner/tiny").ok().stdout, expected);
    assert!(!is_marked_absent(&dir, "ilql.json"));

    // The listing of `snapshot_download` shows that the cache lacks a file which the model has.
    let snapshot = dir.path(&format!("{REPOSITORY}/snapshots/{COMMIT}"));
    let names = fs::read_dir(&snapshot).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let files: Value = names.map(|name| (name, json!({}))).collect();
    dir.write(&format!("{REPOSITORY}/trees/{COMMIT}.json"), json!({ "format_version": 1, "files": files }).to_string());
    fs::remove_file(snapshot.join(TEMPLATE)).unwrap();
    gated.run(&dir, "owner/tiny").assert_refused(&[TEMPLATE, "HF_TOKEN"]);
}

#[test]
fn a_hub_that_is_out_of_order_does_not_lose_the_template() {
    let dir = TestDir::empty();
    cache_as_python_does(&dir);
    fs::remove_file(dir.path(&format!("{REPOSITORY}/snapshots/{COMMIT}/{TEMPLATE}"))).unwrap();
    let hub = Hub::except(TEMPLATE, |_| Response::status(503));
    hub.run(&dir, "owner/tiny").assert_fails(1, &[TEMPLATE, "503"]);
    assert_eq!(hub.take_requests().iter().filter(|request| request.file == TEMPLATE).count(), 6);
    assert!(!is_marked_absent(&dir, TEMPLATE));
}

#[test]
fn every_request_outlasts_a_rate_limit_and_a_server_error() {
    let dir = TestDir::empty();
    let mut statuses = [Some(429), Some(502), None].into_iter().cycle();
    let hub =
        Hub::start(move |request| statuses.next().flatten().map_or_else(|| normal_response(request), Response::status));
    let output = hub.run(&dir, "owner/tiny").ok();
    assert_eq!(output.stdout, local_reply(&dir, "local"));
    assert!(output.stderr.contains("again in 0 s, after: HTTP status 429"), "{}", output.stderr);
}

#[test]
fn content_that_does_not_match_its_hash_never_enters_the_cache() {
    for file in ["config.json", SHARD] {
        let dir = TestDir::empty();
        let hub = Hub::except(file, |request| {
            let mut response = normal_response(request);
            *response.body.last_mut().unwrap() ^= 1;
            response
        });
        hub.run(&dir, "owner/tiny").assert_fails(1, &[file, "hash"]);
        assert!(!dir.path(&format!("{REPOSITORY}/blobs/{}", etag(file))).exists());
        assert_eq!(Hub::start(normal_response).run(&dir, "owner/tiny").ok().stdout, local_reply(&dir, "local"));
    }
}

/// Sends the first 5,000 bytes of the shard, and then refuses the rest for good.
fn breaking_hub() -> Hub {
    Hub::except(SHARD, |request| match request.first_byte {
        None => Response { breaks_after: Some(5000), ..normal_response(request) },
        Some(_) => Response::status(410),
    })
}

#[test]
fn a_broken_download_goes_on_if_what_it_left_is_sound() {
    for is_sound in [true, false] {
        let dir = TestDir::empty();
        let hub = Hub::start(normal_response);
        breaking_hub().run(&dir, "owner/tiny").assert_fails(1, &[SHARD, "410"]);
        if !is_sound {
            fs::write(&partial_downloads(&dir)[0], [7; 5000]).unwrap();
        }
        hub.run(&dir, "owner/tiny").ok();
        let downloads = hub.take_requests().into_iter().filter(|request| request.is_get && request.file == SHARD);
        let first_bytes = downloads.map(|request| request.first_byte).collect::<Vec<_>>();
        assert_eq!(first_bytes, if is_sound { vec![Some(5000)] } else { vec![Some(5000), None] });
        assert!(dir.read(&format!("{REPOSITORY}/blobs/{}", etag(SHARD))) == content(SHARD).unwrap());
    }
}

#[test]
fn without_locks_processes_share_no_partial_file() {
    let dir = TestDir::empty();
    let hub = Hub::start(normal_response);
    // No lock can be made where a file stands in place of their folder.
    dir.write("hf/hub/.locks", "");
    breaking_hub().run(&dir, "owner/tiny").assert_fails(1, &[SHARD]);
    assert!(partial_downloads(&dir).is_empty());

    let start = |_| hub.command(&dir, "owner/tiny").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let children = (0..3).map(start).collect::<Vec<_>>();
    let expected = local_reply(&dir, "local");
    for child in children {
        assert_eq!(String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap(), expected);
    }
    assert!(partial_downloads(&dir).is_empty());
}

#[test]
fn the_token_is_found_and_withheld_as_by_huggingface_hub() {
    let dir = TestDir::empty();
    let hub = Hub::start(normal_response);
    dir.write("hf/token", "stored\n");
    dir.write("elsewhere", "moved\n");
    for (variables, expected) in [
        (&[][..], Some("stored")),
        (&[("HF_TOKEN_PATH", "elsewhere")], Some("moved")),
        (&[("HF_TOKEN_PATH", "elsewhere"), ("HF_TOKEN", "given")], Some("given")),
        (&[("HF_TOKEN", "given"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True")], None),
    ] {
        CommandOutput::capture(hub.command(&dir, "owner/typo").envs(variables.iter().copied()))
            .assert_refused(&["owner/typo"]);
        assert_eq!(hub.take_requests()[0].token.as_deref(), expected);
    }
}

#[test]
fn the_token_follows_redirects_within_the_hub_and_no_others() {
    let dir = TestDir::empty();
    let storage = Hub::start(normal_response);
    let storage_endpoint = storage.endpoint.clone();
    let hub = Hub::start(move |request| {
        if request.path.contains("/moved/") || content(&request.file).is_none() {
            return normal_response(request);
        }
        let host = if request.file == SHARD { &storage_endpoint } else { "" };
        Response::status(307)
            .with(format!("location: {host}/owner/tiny/resolve/moved/{}", request.file))
            .with(format!("x-repo-commit: {COMMIT}"))
            .with(format!("x-linked-etag: \"{}\"", etag(&request.file)))
    });
    let output = CommandOutput::capture(hub.command(&dir, "owner/tiny").env("HF_TOKEN", "made-up")).ok();
    assert_eq!(output.stdout, local_reply(&dir, "local"));
    assert!(hub.take_requests().iter().all(|request| request.token.as_deref() == Some("made-up")));
    assert_eq!(storage.take_requests().into_iter().map(|request| request.token).collect::<Vec<_>>(), [None]);
}

#[cfg(unix)]
#[test]
fn the_cache_may_be_named_with_a_tilde_and_the_revision_with_slashes() {
    let dir = TestDir::empty();
    let hub = Hub::start(normal_response);
    let mut command = hub.command(&dir, "owner/tiny@refs/pr/1");
    CommandOutput::capture(command.env("HOME", dir.path("home")).env("PROJECT", "own").env("HF_HOME", "~/$PROJECT/hf"))
        .ok();
    assert_eq!(hub.take_requests()[0].path, "/owner/tiny/resolve/refs%2Fpr%2F1/config.json");
    assert_eq!(dir.text(&format!("home/own/{REPOSITORY}/refs/refs/pr/1")), COMMIT);
    assert!(!dir.path("~").exists());
    hub.run(&dir, "owner/tiny@../../x").assert_refused(&["no such model folder"]);
}
