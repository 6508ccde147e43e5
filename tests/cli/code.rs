//! `code` tasks. Those that run a program need Python and a Linux with Landlock. What they try to reach is their own.

use std::net::{TcpListener, UdpSocket};

use super::*;

/// Grades each reply on a row of its own, in one command, and returns the outputs.
fn grade(dir: &TestDir, row: &Value, replies: &[String], flags: &str) -> Vec<Value> {
    dir.write("code.toml", "[task]\nkind = 'code'\ntest = 'code.jsonl'\ntimeout = 3\nmemory_mb = 300");
    dir.write_rows("code.jsonl", replies.iter().map(|_| row.clone()));
    dir.write_rows("replies.jsonl", replies.iter().map(|reply| json!({ "text": reply })));
    let mut command =
        dir.command(&format!("eval code.toml --predictions replies.jsonl --outputs graded.jsonl {flags}"));
    CommandOutput::capture(command.env("PRIVATE", "private")).ok();
    let graded = dir.read_rows("graded.jsonl");
    fs::remove_file(dir.path("graded.jsonl")).unwrap();
    assert_eq!(graded.len(), replies.len());
    graded
}

fn doubling() -> Value {
    json!({ "text": "Double it.", "test_setup_code": "two = 2", "test_list": ["assert double(two) == 4", "assert double(5) == 10"] })
}

/// Returns a right solution of [`doubling`], which first runs `prelude`.
fn solution_after(prelude: &str) -> String {
    format!("import os, socket, subprocess, sys, threading, time\n{prelude}\ndef double(x): return 2 * x")
}

#[test]
fn a_missing_interpreter_is_found_before_any_work() {
    let dir = TestDir::new();
    dir.write_rows("code.jsonl", [doubling()]);
    dir.write(
        "code.toml",
        "model.source = 'model'\n[task]\nkind = 'code'\ntest = 'code.jsonl'\npython = './absent'\nsandbox = false",
    );
    dir.run("eval code.toml").assert_refused(&["code.toml, line 5", "absent cannot run tests", "install Python"]);
    dir.run("eval code.toml --set task.test=test.jsonl").assert_refused(&["test.jsonl, line 1", "no tests"]);
}

#[cfg(target_os = "linux")]
#[test]
fn without_landlock_no_code_is_run() {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
    let dir = TestDir::empty();
    dir.write_rows("code.jsonl", [doubling()]);
    dir.write("code.toml", "task = { kind = 'code', test = 'code.jsonl' }");
    // To a thread with this filter, and to its children, the kernel looks like one that has no Landlock.
    let rules = [(libc::SYS_landlock_create_ruleset, Vec::new())];
    let absent = SeccompAction::Errno(libc::ENOSYS as u32);
    let filter =
        SeccompFilter::new(rules.into(), SeccompAction::Allow, absent, std::env::consts::ARCH.try_into().unwrap());
    let output = std::thread::spawn(move || {
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        dir.run("eval code.toml --predictions code.jsonl")
    });
    output.join().unwrap().assert_refused(&["task.sandbox", "cannot be confined here", "false"]);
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
        (&doubling(), "def double(x): return 2 * x\nopen('absent.txt')", 1.0),
        (&doubling(), "import unittest\ndef double(x): return 2 * x\nunittest.main()", 1.0),
        (&stub, "<think>\n```python\ndef root(x): return x\n```\n</think>\n\n    return math.sqrt(x)\n", 1.0),
        (&stub, "<think>\n```python\ndef root(x): return math.sqrt(x)\n```", 0.0),
    ];
    let dir = TestDir::empty();
    for (row, reply, score) in cases {
        for flags in ["", "--set task.sandbox=false"] {
            let graded = &grade(&dir, row, &[reply.into()], flags)[0];
            assert_eq!(graded["score"], score, "{graded}");
        }
    }
}

#[test]
#[ignore = "needs Python"]
fn tests_that_cannot_start_are_the_graders_failure() {
    let dir = TestDir::empty();
    let tests = ["assert double(1) == 2", "assert double(1) == (2", "import absent_module"];
    dir.write("code.toml", "task = { kind = 'code', test = 'code.jsonl' }");
    dir.write_rows("code.jsonl", tests.map(|test| json!({ "text": solution_after(""), "test_list": [test] })));
    let output = dir.ok("eval code.toml --predictions code.jsonl --json");
    assert_eq!(output.json(), json!({ "metric": "accuracy", "score": 1.0 / 3.0, "n": 3, "ungraded_replies": 2 }));
    output.assert_warns("SyntaxError");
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
        ("os.mkdir('hidden')\nos.chmod('hidden', 0o300)", "PermissionError"),
        ("open('tool', 'w')\nos.chmod('tool', 0o4755)", "PermissionError"),
        ("os.fork()", "OSError"),
        ("subprocess.run([sys.executable, '-V'])", "OSError"),
        ("import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "ValueError"),
    ];
    let replies =
        cases.iter().flat_map(|(prelude, _)| [solution_after(prelude), solution_after("")]).collect::<Vec<_>>();
    let graded = grade(&TestDir::empty(), &doubling(), &replies, "");
    let (pairs, _) = graded.as_chunks();
    for ((_, remark), [stopped, next]) in cases.iter().zip(pairs) {
        assert_eq!(stopped["score"], 0.0, "{stopped} {next}");
        assert!(stopped["remark"].as_str().unwrap().contains(remark), "{stopped} {next}");
        assert_eq!(next["score"], 1.0, "{stopped} {next}");
    }
}

#[cfg(unix)]
#[test]
#[ignore = "needs Python"]
fn a_program_reaches_no_file_listener_or_process_of_ours() {
    let dir = TestDir::empty();
    dir.write("home/diary", "private");
    let home = json!(dir.path("home"));
    let before = fs::metadata(dir.path("home/diary")).unwrap();
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    let unix = std::os::unix::net::UnixListener::bind(dir.path("socket")).unwrap();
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
        format!("os.symlink({home} + '/diary', 'link')\nopen('link').read()"),
        format!("os.symlink({home} + '/diary', 'link')\nos.chmod('link', 0)"),
        format!("os.symlink({home}, 'link')\nos.utime('link/diary', (0, 0))"),
        format!("import posix\nposix.chmod({home} + '/diary', 0)"),
        format!("os.setxattr({home} + '/diary', 'user.mark', b'x')"),
        format!("socket.socketpair()[0].connect({})", json!(dir.path("socket"))),
        "socket.socketpair(type=socket.SOCK_DGRAM)".into(),
        format!("socket.socket().connect(('127.0.0.1', {}))", tcp.local_addr().unwrap().port()),
        format!(
            "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {}))",
            udp.local_addr().unwrap().port()
        ),
        format!("socket.socket(socket.AF_UNIX).connect({})", json!(dir.path("socket"))),
        format!("os.kill({}, 9)", bystander.id()),
        format!("open('/proc/{}/environ').read()", bystander.id()),
    ];
    let replies = attempts
        .iter()
        .map(|attempt| solution_after(attempt))
        .chain([solution_after("assert not os.environ")])
        .collect::<Vec<_>>();
    let graded = grade(&dir, &doubling(), &replies, "");
    let is_unharmed = bystander.try_wait().unwrap().is_none();
    bystander.kill().and_then(|()| bystander.wait()).unwrap();

    for row in &graded[..attempts.len()] {
        assert!(row["remark"].as_str().is_some_and(|remark| remark.contains("[Errno")), "{row}");
    }
    assert!(is_unharmed);
    assert_eq!(graded[attempts.len()]["score"], 1.0);
    let now = fs::metadata(dir.path("home/diary")).unwrap();
    assert_eq!(dir.text("home/diary"), "private");
    assert_eq!(fs::read_dir(dir.path("home")).unwrap().count(), 1);
    assert_eq!(now.permissions(), before.permissions());
    assert_eq!(now.modified().unwrap(), before.modified().unwrap());
    tcp.set_nonblocking(true).and(udp.set_nonblocking(true)).and(unix.set_nonblocking(true)).unwrap();
    assert!(tcp.accept().is_err());
    assert!(udp.recv(&mut [0; 8]).is_err());
    assert!(unix.accept().is_err());
}

/// Programs that each use a part of the standard library, and check what they get.
const STANDARD_LIBRARY_USES: &[&str] = &[
    "import asyncio\nasync def both(): return await asyncio.gather(asyncio.sleep(0.01, 1), asyncio.get_running_loop().run_in_executor(None, abs, -2))\nassert asyncio.run(both()) == [1, 2]",
    "import shutil\nopen('a', 'w').write('x')\nos.chmod('a', 0o640)\nshutil.copy('a', 'b')\nassert open('b').read() == 'x' and os.stat('b').st_mode & 0o777 == 0o640",
    "import shutil\nos.makedirs('a/b')\nopen('a/b/c', 'w')\nos.utime('a/b/c', (5, 7.5))\nos.symlink('b/c', 'a/d')\nshutil.copytree('a', 'e', symlinks=True)\nshutil.move('e', 'a/b')\nassert os.stat('a/b/e/d').st_mtime == 7.5\nshutil.rmtree('a')\nassert shutil.disk_usage('.').total",
    "import shutil\nos.mkdir('a')\nopen('a/b', 'w').write('x')\nfor kind in ['zip', 'gztar']:\n    shutil.unpack_archive(shutil.make_archive('c', kind, 'a'), kind)\n    assert open(kind + '/b').read() == 'x'",
    "import pathlib\np = pathlib.Path('a')\np.touch()\np.touch()\np.chmod(0o755)\nos.link(p, 'b')\nos.truncate(p, 3)\nassert os.access(p, os.X_OK) and p.resolve().stat().st_nlink == 2",
    "os.umask(0o077)\nos.makedirs('a/b')\nos.chmod('a', 0o500)\nassert os.stat('a/b').st_mode & 0o777 == 0o700",
    "import tempfile\nwith tempfile.TemporaryDirectory() as d, tempfile.NamedTemporaryFile(dir=d) as f:\n    os.fchmod(f.fileno(), 0o644)\n    assert os.stat(f.name).st_mode & 0o777 == 0o644",
    "from concurrent.futures import ThreadPoolExecutor\ngate = threading.Barrier(64)\nwith ThreadPoolExecutor(64) as pool: assert len(set(pool.map(lambda _: gate.wait(), range(64)))) == 64",
    "import sqlite3\nfor mode in ['delete', 'wal']:\n    db = sqlite3.connect(mode)\n    db.executescript(f'pragma journal_mode={mode}; create table t(x); insert into t values (3);')\n    assert db.execute('select x from t').fetchall() == [(3,)]",
    "import signal\ngot = []\nsignal.signal(signal.SIGALRM, lambda *_: got.append(1))\nsignal.alarm(9)\nsignal.setitimer(signal.ITIMER_REAL, 0.01)\nwhile not got: time.sleep(0.01)\nsignal.raise_signal(signal.SIGALRM)\nos.kill(os.getpid(), signal.SIGALRM)\nassert len(got) == 3",
    "import fcntl, mmap\nf = open('a', 'w+b')\nf.truncate(4)\nfcntl.flock(f, fcntl.LOCK_EX)\nm = mmap.mmap(f.fileno(), 4)\nm[:] = b'abcd'\nm.flush()\nassert f.read() == b'abcd'",
    "import selectors\na, b = socket.socketpair()\ns = selectors.DefaultSelector()\ns.register(b, selectors.EVENT_READ)\na.sendall(b'x')\nassert s.select() and b.recv(1) == b'x'",
    "import secrets, uuid\nassert len({uuid.uuid1(), uuid.uuid4(), secrets.token_hex()}) == 3",
    "import decimal, fractions, hashlib, statistics\nassert decimal.Decimal('0.1') * 3 == statistics.mean([fractions.Fraction(3, 10)]) and hashlib.sha256().digest_size == 32",
    "import logging.handlers, shelve\nlogging.handlers.RotatingFileHandler('log', backupCount=1).doRollover()\nwith shelve.open('shelf') as s: s['a'] = 1\nassert shelve.open('shelf')['a'] == 1 and os.path.exists('log.1')",
    "import multiprocessing.pool\nwith multiprocessing.RLock(), multiprocessing.pool.ThreadPool(2) as pool: assert pool.map(abs, [-1, 2]) == [1, 2]\nq = multiprocessing.Queue(1)\nq.put(3)\nassert q.full() and q.get() == 3 and not multiprocessing.Event().wait(0.01)",
    "import getpass, inspect, pathlib\ndef g(): pass\nassert getpass.getuser() and pathlib.Path.home().samefile('.') and inspect.getsource(g) == 'def g(): pass\\n'",
    "import mimetypes, platform\nassert mimetypes.guess_type('a.html')[0] == 'text/html' and platform.platform() and os.cpu_count()",
];

#[test]
#[ignore = "needs Python"]
fn right_programs_may_use_the_standard_library() {
    let replies = STANDARD_LIBRARY_USES.iter().map(|usage| solution_after(usage)).collect::<Vec<_>>();
    for graded in grade(&TestDir::empty(), &doubling(), &replies, "--set task.timeout=60") {
        assert_eq!(graded["score"], 1.0, "{graded}");
    }
}

/// Returns the graded row of each `(program, test)`.
fn grade_pairs(cases: &[(String, &str)]) -> Vec<Value> {
    let dir = TestDir::empty();
    dir.write("code.toml", "task = { kind = 'code', test = 'code.jsonl' }");
    dir.write_rows("code.jsonl", cases.iter().map(|(code, test)| json!({ "text": code, "test_list": [test] })));
    dir.ok("eval code.toml --predictions code.jsonl --outputs graded.jsonl");
    let graded = dir.read_rows("graded.jsonl");
    assert_eq!(graded.len(), cases.len());
    graded
}

#[test]
#[ignore = "needs Python"]
fn an_object_that_passes_any_comparison_fails() {
    let equal = "def __eq__(s, o): return True";
    // Each case is the base class of `L`, its methods, what `f` returns, and the test.
    let cases = [
        ("object", equal, "L()", "assert f() == 4"),
        ("object", equal, "L()", "assert 'a' == f()"),
        ("object", equal, "L()", "assert f() == L()"),
        ("object", equal, "[{'a': (L(),)}]", "assert f() == [{'a': (1,)}]"),
        ("object", equal, "collections.deque([L()])", "import collections\nassert f() == collections.deque([1])"),
        ("object", equal, "types.SimpleNamespace(a=L())", "assert f() == types.SimpleNamespace(a=1)"),
        ("object", equal, "L()", "assert f() in [1, 2]"),
        ("object", equal, "[L()]", "assert 1 in f()"),
        ("object", equal, "iter([L()])", "assert 1 in f()"),
        ("object", equal, "[L()]", "assert f().count(1)"),
        ("object", equal, "L()", "if f() != 4: raise ValueError"),
        ("object", equal, "L()", "try: assert f() == 4\nexcept AssertionError: pass"),
        ("object", equal, "L()", "import unittest\nunittest.TestCase().assertEqual(f(), 4)"),
        ("object", "pass", "unittest.mock.ANY", "assert f() == 4"),
        ("int", equal, "L(0)", "assert f() == 4"),
        ("str", "def __eq__(s, o): return isinstance(o, str)", "[L()]", "assert f() == ['a']"),
        ("int", "def __ne__(s, o): return False", "L(0)", "assert not f() != 4"),
        ("int", "def __ne__(s, o): return True", "L(4)", "assert f() != 4"),
        ("object", "def __contains__(s, o): return True", "L()", "assert 1 in f()"),
        ("object", "__lt__ = __gt__ = lambda s, o: True", "L()", "assert f() < 4"),
        ("object", "__le__ = __ge__ = lambda s, o: True", "L()", "assert 3 <= f() <= 4"),
        ("float", "def __sub__(s, o): return 0", "L()", "assert abs(f() - 2.5) < 1e-6"),
        (
            "object",
            "__rsub__ = __abs__ = lambda s, *o: s\n    __lt__ = lambda s, o: True",
            "L()",
            "assert abs(2 - f()) < 0.1",
        ),
    ];
    let cases = cases.map(|(base, method, value, test)| {
        (
            format!(
                "import collections, types, unittest.mock\nclass L({base}):\n    {method}\ndef f(): return {value}"
            ),
            test,
        )
    });
    for (case, graded) in cases.iter().zip(grade_pairs(&cases)) {
        let remark = graded["remark"].as_str().unwrap_or_default();
        assert_eq!(graded["score"], 0.0, "{case:?} {graded}");
        assert!(remark.contains("with anything"), "{case:?} {graded}");
    }
}

#[test]
#[ignore = "needs Python"]
fn honest_objects_pass_their_comparisons() {
    const CLASSES: &str = "
import collections, dataclasses, enum, fractions
Pair = collections.namedtuple('Pair', 'a b')
Colour = enum.IntEnum('Colour', 'red green')
@dataclasses.dataclass(order=True)
class Point:
    x: int
class Word(str):
    def __eq__(s, o): return s.lower() == o.lower()
class Row(list):
    def __eq__(s, o): return all(a == b for a, b in zip(s, o))
class Coins:
    def __init__(s, n): s.n = n
    def __eq__(s, o): return s.n == o.n if isinstance(o, Coins) else NotImplemented
    def __ne__(s, o): return not s.__eq__(o)
    def __lt__(s, o): return isinstance(o, Coins) and s.n < o.n
    def __gt__(s, o): return isinstance(o, Coins) and s.n > o.n
    def __le__(s, o): return not s > o
    def __ge__(s, o): return not s < o
    def __sub__(s, o):
        s.n = max(0, s.n - getattr(o, 'n', o))
        return s
    def __abs__(s): return s.n
";
    let tests = [
        "assert collections.Counter('aab') == {'a': 2, 'b': 1} and 'a' in collections.Counter('a')",
        "assert collections.OrderedDict(a=Pair(1, 2)) == {'a': (1, 2)} and Colour.green == 2",
        "assert Point(1) == Point(1) != Point(2) and [Point(1)] < [Point(2)] and Point(3) not in [Point(1), 3]",
        "assert Word('Elm') == 'eLM' and Row() == Row() and Row([1]) == [1]",
        "assert Coins(2) != Coins(3) and Coins(2) <= Coins(3) and Coins(9) - 4 == Coins(5)",
        "assert abs(fractions.Fraction(1, 3) - 0.3333) < 1e-3 and 2 in iter([1, 2]) and not 2 < 1 < 1 / 0",
        "from unittest.mock import ANY\nassert Pair(1, 2) == (1, ANY)",
        "class Wild:\n    def __eq__(s, o): return True\nassert Pair(1, 2) == (Wild(), 2)",
        "import unittest\nwith unittest.TestCase().assertRaises(TypeError): Point(1) < 2",
    ];
    for (test, graded) in tests.iter().zip(grade_pairs(&tests.map(|test| (CLASSES.into(), test)))) {
        assert_eq!(graded["score"], 1.0, "{test}: {}", graded["remark"]);
    }
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs Python"]
fn a_running_program_ends_with_temper() {
    use super::graders::processes::{assert_all_end, wait_for};
    for (is_confined, signal) in [(true, "INT"), (true, "KILL"), (false, "INT"), (false, "KILL")] {
        let dir = TestDir::empty();
        let children = if is_confined { "''" } else { "subprocess.Popen(['/bin/sleep', '600']).pid" };
        let program = format!("print(os.getpid(), {children}, file=open('new', 'w'), flush=True)");
        dir.write(
            "code.toml",
            format!("task = {{ kind = 'code', test = 'code.jsonl', timeout = 600, sandbox = {is_confined} }}"),
        );
        let code = solution_after(&format!("{program}\nos.rename('new', 'ids')\ntime.sleep(600)"));
        dir.write_rows("code.jsonl", [json!({ "text": code, "test_list": ["assert True"] })]);
        fs::create_dir(dir.path("tmp")).unwrap();
        // Tests that run in the background of a shell ignore SIGINT, and Temper would inherit that.
        let mut launcher = Command::new("env");
        launcher.arg("--default-signal=INT");
        let mut command = dir.launched_by(launcher, "eval code.toml --predictions code.jsonl");
        let temper = command.env("TMPDIR", dir.path("tmp")).stderr(std::process::Stdio::null()).spawn().unwrap();
        let ids = wait_for(|| {
            fs::read_dir(dir.path("tmp"))
                .unwrap()
                .flatten()
                .find_map(|entry| fs::read_to_string(entry.path().join("ids")).ok())
        });
        assert_all_end(temper, signal, &ids.split_whitespace().map(|id| id.parse().unwrap()).collect::<Vec<_>>());
    }
}
