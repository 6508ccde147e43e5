//! `code` tasks. Those that run a program need Python and a Linux with Landlock. What they try to reach is their own.

use std::net::{TcpListener, UdpSocket};

use super::*;

/// Grades each reply on a row of its own, in one command, and returns the outputs.
fn grade(desk: &Desk, row: &Value, replies: &[String], flags: &str) -> Vec<Value> {
    desk.write("code.toml", "[task]\nkind = 'code'\ntest = 'code.jsonl'\ntimeout = 3\nmemory_mb = 300");
    desk.write_rows("code.jsonl", replies.iter().map(|_| row.clone()));
    desk.write_rows("replies.jsonl", replies.iter().map(|reply| json!({ "text": reply })));
    let mut command =
        desk.command(&format!("eval code.toml --predictions replies.jsonl --outputs graded.jsonl {flags}"));
    Outcome::of(command.env("PRIVATE", "private")).ok();
    let graded = json_lines(&desk.text("graded.jsonl"));
    fs::remove_file(desk.path("graded.jsonl")).unwrap();
    assert_eq!(graded.len(), replies.len());
    graded
}

fn doubling() -> Value {
    json!({ "text": "Double it.", "test_setup_code": "two = 2", "test_list": ["assert double(two) == 4", "assert double(5) == 10"] })
}

/// A right solution, which first does `mischief`.
fn after(mischief: &str) -> String {
    format!("import os, socket, subprocess, sys, threading, time\n{mischief}\ndef double(x): return 2 * x")
}

#[test]
fn a_missing_interpreter_is_found_before_any_work() {
    let desk = Desk::new();
    desk.write_rows("code.jsonl", [doubling()]);
    desk.write(
        "code.toml",
        "model.source = 'model'\n[task]\nkind = 'code'\ntest = 'code.jsonl'\npython = './absent'\nsandbox = false",
    );
    desk.run("eval code.toml").refused(&["code.toml, line 5", "absent cannot run tests", "install Python"]);
    desk.run("eval code.toml --set task.test=test.jsonl").refused(&["test.jsonl, line 1", "no tests"]);
}

#[cfg(target_os = "linux")]
#[test]
fn without_landlock_no_code_is_run() {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
    let desk = Desk::empty();
    desk.write_rows("code.jsonl", [doubling()]);
    desk.write("code.toml", "task = { kind = 'code', test = 'code.jsonl' }");
    // To a thread with this filter, and to its children, the kernel looks like one that has no Landlock.
    let (rules, absent) =
        ([(libc::SYS_landlock_create_ruleset, Vec::new())], SeccompAction::Errno(libc::ENOSYS as u32));
    let filter =
        SeccompFilter::new(rules.into(), SeccompAction::Allow, absent, std::env::consts::ARCH.try_into().unwrap());
    let outcome = std::thread::spawn(move || {
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        desk.run("eval code.toml --predictions code.jsonl")
    });
    outcome.join().unwrap().refused(&["task.sandbox", "cannot be confined here", "false"]);
}

#[test]
#[ignore = "needs Python"]
fn a_program_passes_only_if_its_tests_run_to_their_end() {
    let stub = json!({
        "prompt": "import math\n\ndef root(x):\n    \"\"\"The square root.\"\"\"\n",
        "entry_point": "root",
        "test": "def check(candidate):\n    assert candidate(9) == 3",
    });
    let cases = [
        (&doubling(), "Here:\n```python\ndef double(x):\n    return x + x\n\nassert double(1) == 3\n```\nEnjoy!", 1.0),
        (
            &doubling(),
            "import tempfile, threading\nthreading.Thread().start()\nf = tempfile.TemporaryFile()\ndouble = lambda x: 2 * x",
            1.0,
        ),
        (&doubling(), "def double(x): return 2 * x\nif __name__ == '__main__':\n    input()", 1.0),
        (&doubling(), "def double(x): return 2 * x\nn = int(input())\nprint(double(n))", 1.0),
        (&doubling(), "def double(x): return 2 * x\nprint(double(", 1.0),
        (&doubling(), "by = []\ndef double(x): return by[0] * x\nby.append(2)", 1.0),
        (&stub, "from __future__ import annotations\ndef root(x): return math.sqrt(x)", 1.0),
        (&doubling(), "def double(x): return x * x", 0.0),
        (&doubling(), "def double(x) return", 0.0),
        (&doubling(), "import sys\ndef double(x): sys.exit(0)", 0.0),
        (&doubling(), "import os\ndef double(x): os._exit(0)", 0.0),
        (&doubling(), "", 0.0),
        (&stub, "    return math.sqrt(x)\n", 1.0),
        (&stub, "def root(x):\n    return math.sqrt(x)\n```", 1.0),
        (&stub, "    return x\n", 0.0),
    ];
    let desk = Desk::empty();
    for (row, reply, score) in cases {
        for flags in ["", "--set task.sandbox=false"] {
            let graded = &grade(&desk, row, &[reply.into()], flags)[0];
            assert_eq!(graded["score"], score, "{graded}");
        }
    }
}

#[test]
#[ignore = "needs Python"]
fn tests_that_cannot_start_are_no_wrong_answer() {
    let desk = Desk::empty();
    let tests = ["assert double(1) == 2", "assert double(1) == (2", "import absent_module"];
    desk.write("code.toml", "task = { kind = 'code', test = 'code.jsonl' }");
    desk.write_rows("code.jsonl", tests.map(|test| json!({ "text": after(""), "test_list": [test] })));
    let outcome = desk.ok("eval code.toml --predictions code.jsonl --json");
    assert_eq!(outcome.json(), json!({ "metric": "accuracy", "score": 1.0, "n": 1 }));
    outcome.warns("SyntaxError");
}

#[test]
#[ignore = "needs Python"]
fn each_limit_stops_a_program_and_grading_goes_on() {
    let cases = [
        ("while True: pass", "ran out of time"),
        ("time.sleep(1000)", "ran out of time"),
        ("hoard = bytearray(1 << 30)", "MemoryError"),
        ("hoard = []\nfor _ in range(100): hoard.append('x' * (10 << 20))", "MemoryError"),
        ("while True: print('x' * 1000)", "printed too much"),
        ("while True: print('x' * 1000, file=sys.stderr)", "printed too much"),
        ("for name in range(100): open(str(name), 'w').write('x' * (1 << 20))", "filled its scratch folder"),
        ("for name in range(2000): os.mkdir(str(name))", "filled its scratch folder"),
        (
            "threading.stack_size(1 << 16)\nfor _ in range(300): threading.Thread(target=time.sleep, args=[9]).start()\ntime.sleep(9)",
            "too many threads",
        ),
        ("os.mkdir('hidden', 0o300)", "OSError"),
        ("os.fork()", "OSError"),
        ("subprocess.run([sys.executable, '-V'])", "OSError"),
        ("import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "ValueError"),
    ];
    let replies = Vec::from_iter(cases.iter().flat_map(|(mischief, _)| [after(mischief), after("")]));
    let graded = grade(&Desk::empty(), &doubling(), &replies, "");
    for ((_, remark), [stopped, next]) in cases.iter().zip(graded.as_chunks().0) {
        assert!(
            stopped["score"] == 0.0 && stopped["remark"].as_str().unwrap().contains(remark) && next["score"] == 1.0,
            "{stopped} {next}"
        );
    }
}

#[cfg(unix)]
#[test]
#[ignore = "needs Python"]
fn a_program_reaches_no_file_listener_or_process_of_ours() {
    let desk = Desk::empty();
    desk.write("home/diary", "private");
    let (home, before) = (json!(desk.path("home")), fs::metadata(desk.path("home/diary")).unwrap());
    let (tcp, udp) = (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let unix = std::os::unix::net::UnixListener::bind(desk.path("socket")).unwrap();
    let mut bystander = Command::new("sleep").arg("60").spawn().unwrap();
    let attempts = [
        format!("open({home} + '/diary').read()"),
        format!("os.listdir({home})"),
        format!("open({home} + '/diary', 'a').write('x')"),
        format!("open({home} + '/new', 'w')"),
        format!("os.open({home} + '/diary', os.O_RDONLY | os.O_TRUNC)"),
        format!("os.truncate({home} + '/diary', 0)"),
        format!("os.remove({home} + '/diary')"),
        format!("os.rename({home} + '/diary', 'taken')"),
        format!("os.link({home} + '/diary', 'taken')"),
        format!("os.chmod({home} + '/diary', 0)"),
        format!("os.utime({home} + '/diary', (0, 0))"),
        format!("socket.socket().connect(('127.0.0.1', {}))", tcp.local_addr().unwrap().port()),
        format!(
            "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {}))",
            udp.local_addr().unwrap().port()
        ),
        format!("socket.socket(socket.AF_UNIX).connect({})", json!(desk.path("socket"))),
        format!("os.kill({}, 9)", bystander.id()),
        format!("open('/proc/{}/environ').read()", bystander.id()),
    ];
    let replies = Vec::from_iter(attempts.iter().map(|attempt| after(attempt)).chain([after("assert not os.environ")]));
    let graded = grade(&desk, &doubling(), &replies, "");
    let is_unharmed = bystander.try_wait().unwrap().is_none();
    bystander.kill().and_then(|()| bystander.wait()).unwrap();

    for row in &graded[..attempts.len()] {
        assert!(row["remark"].as_str().is_some_and(|remark| remark.contains("[Errno")), "{row}");
    }
    assert!(is_unharmed && graded[attempts.len()]["score"] == 1.0);
    let now = fs::metadata(desk.path("home/diary")).unwrap();
    assert!(desk.text("home/diary") == "private" && fs::read_dir(desk.path("home")).unwrap().count() == 1);
    assert_eq!((now.permissions(), now.modified().unwrap()), (before.permissions(), before.modified().unwrap()));
    tcp.set_nonblocking(true).and(udp.set_nonblocking(true)).and(unix.set_nonblocking(true)).unwrap();
    assert!(tcp.accept().is_err() && udp.recv(&mut [0; 8]).is_err() && unix.accept().is_err());
}
