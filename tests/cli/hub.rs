//! Downloads, from a mock of the Hugging Face hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use super::*;

const HELLO: &str = "generate --json --max-new-tokens 5 Hello --model";

#[derive(Clone, Copy, PartialEq)]
enum Line {
    Sound,
    /// Breaks off in the middle of each download that starts at the first byte.
    Flaky,
    /// Hangs up without a word.
    Dead,
}

/// Serves the tiny `mistral` as `owner/tiny`, and keeps the requests that it was sent.
struct Hub {
    endpoint: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    fn start(line: Line) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = Arc::clone(&hub.requests);
        std::thread::spawn(move || {
            for stream in listener.incoming().map(Result::unwrap).filter(|_| line != Line::Dead) {
                let head = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
                let request = head.collect::<Vec<_>>().join("\n").to_lowercase();
                requests.lock().unwrap().push(request.clone());
                answer(&request, line, stream);
            }
        });
        hub
    }

    fn run(&self, desk: &Desk, model: &str) -> Outcome {
        let mut command = desk.command(&format!("{HELLO} {model}"));
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.endpoint).env("HF_TOKEN", "made-up");
        Outcome::of(command.env("NO_PROXY", "127.0.0.1").env("no_proxy", "127.0.0.1"))
    }
}

fn tag(content: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, content).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn answer(request: &str, line: Line, mut stream: TcpStream) {
    let path = request.split(' ').nth(1).unwrap();
    let file = path.strip_prefix("/owner/tiny/resolve/").and_then(|rest| rest.rsplit('/').next());
    let content = file.and_then(|file| fs::read(project("models/mistral").join(file)).ok());
    let range = request.split_once("range: bytes=").map(|(_, range)| range.split('-').next().unwrap().parse().unwrap());
    let status = if content.is_none() { 404 } else { range.map_or(200, |_: usize| 206) };
    let content = content.unwrap_or_default();
    let (etag, body) = (tag(&content), &content[range.unwrap_or(0)..]);
    let headers =
        format!("x-repo-commit: c0ffee\r\netag: \"{etag}\"\r\ncontent-length: {}\r\nconnection: close", body.len());
    write!(stream, "HTTP/1.1 {status} X\r\n{headers}\r\n\r\n").unwrap();
    if request.starts_with("get") {
        stream.write_all(if line == Line::Flaky && range.is_none() { &body[..body.len() / 2] } else { body }).unwrap();
    }
}

#[test]
fn a_model_is_downloaded_once_into_the_standard_cache() {
    for line in [Line::Sound, Line::Flaky] {
        let (desk, hub) = (Desk::empty(), Hub::start(line));
        desk.copy_model("mistral", "local");
        let expected = desk.ok(&format!("{HELLO} local")).out;
        assert_eq!(hub.run(&desk, "owner/tiny").ok().out, expected);
        assert_eq!(
            desk.read("hf/hub/models--owner--tiny/snapshots/c0ffee/config.json"),
            desk.read("local/config.json")
        );

        let requests = std::mem::take(&mut *hub.requests.lock().unwrap());
        assert!(requests.iter().all(|request| request.contains("authorization: bearer made-up")));
        assert_eq!(requests.iter().any(|request| request.contains("range:")), line == Line::Flaky);
        assert_eq!(hub.run(&desk, "owner/tiny").ok().out, expected);
        assert_eq!(desk.ok(&format!("{HELLO} owner/tiny")).out, expected);
        assert!(hub.requests.lock().unwrap().is_empty());
    }
}

#[test]
fn no_network_and_no_such_model_are_told_apart() {
    let desk = Desk::empty();
    Hub::start(Line::Dead)
        .run(&desk, "owner/tiny")
        .fails(1, &["owner/tiny/config.json", "cannot be downloaded", "network"]);
    Hub::start(Line::Sound).run(&desk, "owner/typo").refused(&["owner/typo", "no such model", "HF_TOKEN"]);
    desk.run(&format!("{HELLO} owner/tiny")).fails(1, &["owner/tiny/config.json", "HF_HUB_OFFLINE"]);
}

#[test]
fn what_a_crash_left_of_a_download_is_kept_only_if_it_is_sound() {
    let name = "model-00001-of-00003.safetensors";
    let weights = fs::read(project("models/mistral").join(name)).unwrap();
    let blob = format!("hf/hub/models--owner--tiny/blobs/{}", tag(&weights));
    for (left, downloads) in [(weights[..5000].to_vec(), 1), ([&weights[..4900], &[7; 100]].concat(), 2)] {
        let (desk, hub) = (Desk::empty(), Hub::start(Line::Sound));
        desk.write(&format!("{blob}.incomplete"), left);
        hub.run(&desk, "owner/tiny").ok();
        let is_for_weights = |request: &&String| request.starts_with("get") && request.contains(name);
        assert_eq!(hub.requests.lock().unwrap().iter().filter(is_for_weights).count(), downloads);
        assert!(desk.read(&blob) == weights);
    }
}
