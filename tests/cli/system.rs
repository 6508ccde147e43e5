//! Signals, the limits on memory, and Slurm's tasks.

use super::*;

/// The command, started by a shell after `prelude`.
#[cfg(target_os = "linux")]
fn after(desk: &TestDir, prelude: &str, words: &str) -> Command {
    let own = desk.command(words);
    let mut shell = Command::new("sh");
    shell.current_dir(desk.path("")).envs(own.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.args(["-c", &format!("{prelude}; exec \"$0\" \"$@\"")]).arg(own.get_program()).args(own.get_args());
    shell
}

#[cfg(target_os = "linux")]
mod signals {
    use std::process::{Child, Stdio};
    use std::time::Duration;

    use super::*;

    const TRAIN: &str = "train task.toml --set train.steps=60 --set train.learning_rate=0.003 \
                         --set train.eval_every=30 --set train.checkpoint_every=1000";
    const PHYSICS: &str = "physics train shallow.toml --set train.steps=400 --set train.checkpoint_every=1000";

    fn send(signal: &str, child: &Child) {
        CommandOutput::capture(Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())])).ok();
    }

    /// Returns once the run in `stopped` has logged this many lines.
    fn wait_for_lines(desk: &TestDir, child: &mut Child, lines: usize) {
        while fs::read_to_string(desk.path("stopped/metrics.jsonl")).unwrap_or_default().lines().count() < lines {
            assert!(child.try_wait().unwrap().is_none(), "the run ended early");
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn assert_saves_and_resumes(desk: &TestDir, words: &str, result: &str) {
        desk.ok(&format!("{words} --out unbroken"));
        let child = runs::start(desk, words, 4);
        send("TERM", &child);
        let output = child.wait_with_output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        let (_, step) = said.split_once("stopped after step ").expect(&said);
        assert!(output.status.code() == Some(1) && step.split(' ').next().unwrap().parse::<usize>().unwrap() >= 3);
        desk.ok(&format!("{words} --out stopped --resume"));
        for file in ["metrics.jsonl", result] {
            assert!(desk.read(&format!("stopped/{file}")) == desk.read(&format!("unbroken/{file}")), "{file}");
        }
    }

    #[test]
    fn sigterm_saves_a_run() {
        assert_saves_and_resumes(&TestDir::new(), TRAIN, "adapter/adapter.safetensors");
    }

    #[test]
    fn sigterm_saves_a_run_of_column_physics() {
        let desk = TestDir::empty();
        physics_data::write_shallow_column(&desk);
        assert_saves_and_resumes(&desk, PHYSICS, "physics.safetensors");
    }

    #[test]
    fn sighup_saves_a_run_unless_it_is_ignored() {
        for is_ignored in [false, true] {
            let desk = TestDir::empty();
            physics_data::write_shallow_column(&desk);
            // `env` undoes what the tests have inherited, if they themselves run under nohup.
            let handling = if is_ignored { "--ignore-signal=HUP" } else { "--default-signal=HUP" };
            let prelude = format!("exec env {handling} \"$0\" \"$@\"");
            let mut command = after(&desk, &prelude, &format!("{PHYSICS} --out stopped"));
            let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
            wait_for_lines(&desk, &mut child, 4);
            send("HUP", &child);
            let output = child.wait_with_output().unwrap();
            assert_eq!(output.status.success(), is_ignored);
            assert_eq!(String::from_utf8(output.stderr).unwrap().contains("stopped after step"), !is_ignored);
        }
    }
}

#[test]
fn the_tasks_of_slurm_may_each_run_a_command_that_shares_no_file() {
    let desk = TestDir::new();
    let as_task = |words: &str| CommandOutput::capture(desk.command(words).env("SLURM_STEP_NUM_TASKS", "4"));
    for words in
        ["inspect model", "completions bash", "generate --model model --max-new-tokens 2 Hello", "eval task.toml"]
    {
        assert_eq!(as_task(words).ok().stdout, desk.ok(words).stdout);
    }
    if !cfg!(feature = "mpi") {
        as_task("eval task.toml --outputs replies.jsonl").assert_refused(&["SLURM_STEP_NUM_TASKS", "4 ranks"]);
    }
}

#[test]
fn too_many_rows_are_refused_in_every_text_format() {
    const ROWS: usize = 100_000;
    let desk = TestDir::new();
    let object = r#"{"text":"a","label":"b"}"#;
    for (name, content) in [
        ("many.jsonl", format!("{object}\n").repeat(ROWS)),
        ("many.json", format!("[{}]", vec![object; ROWS].join(","))),
        ("many.csv", format!("text,label\n{}", "a,b\n".repeat(ROWS))),
        ("many.txt", "a\n\n".repeat(ROWS)),
    ] {
        desk.write(name, content);
        let mut command = desk.command(&format!("train task.toml --set task.train={name}"));
        CommandOutput::capture(command.env("TEMPER_MEMORY_GB", "0.05")).assert_refused(&[
            name,
            "100000 rows",
            "only 50 MB",
        ]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn resource_limits_are_named_in_a_refusal() {
    let desk = TestDir::new();
    desk.write("many.csv", format!("text,label\n{}", "a,b\n".repeat(4_000_000)));
    for flag in ["-v", "-d"] {
        let mut command =
            after(&desk, &format!("ulimit {flag} 3000000"), "train task.toml --set task.train=many.csv --threads 2");
        CommandOutput::capture(&mut command).assert_refused(&["many.csv", "4000000 rows", &format!("`ulimit {flag}`")]);
    }
}

#[test]
fn column_physics_that_cannot_fit_is_refused_by_its_key() {
    let desk = physics::desk();
    let within =
        |gigabytes: &str, words: &str| CommandOutput::capture(desk.command(words).env("TEMPER_MEMORY_GB", gigabytes));
    let train = "physics train small.toml --set train.batch_size=200 --set data.stride=1";
    within("1", &format!("{train} --set data.window=200 --set model.hidden=16384"))
        .assert_refused(&["--set model.hidden", "1.0 GB"]);
    within("0.3", &format!("{train} --set data.window=200 --set model.hidden=1024"))
        .assert_refused(&["--set data.window"]);
    within("1", &format!("{train} --set model.substeps=1000")).assert_refused(&["--set model.substeps"]);
    within("0.1", "physics prepare synthetic --window 200 --out data").assert_refused(&["--window", "--stride"]);
    assert!(!desk.path("runs").exists() && !desk.path("data").exists());

    physics_data::write_shallow_column(&desk);
    desk.ok("physics train shallow.toml --set train.steps=1 --set model.hidden=4096 --out run");
    within("0.1", "physics eval run").assert_refused(&["the network's `model.hidden`", "4096 hidden units"]);
    within("0.000005", "physics prepare record.cdf --window 3 --out data")
        .assert_refused(&["record.cdf", "reading a record"]);
}
