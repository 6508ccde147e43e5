//! Signals, the limits on memory, and Slurm's tasks.

use super::*;

#[cfg(target_os = "linux")]
mod signals {
    use std::process::Stdio;

    use super::*;

    const TRAIN: &str = "train task.toml --set train.steps=60 --set train.learning_rate=0.003 \
                         --set train.eval_every=30 --set train.checkpoint_every=1000";
    const PHYSICS: &str = "physics train shallow.toml --set train.steps=400 --set train.checkpoint_every=1000";

    fn assert_saves_and_resumes(dir: &TestDir, args: &str, result: &str) {
        dir.ok(&format!("{args} --out unbroken"));
        let child = runs::start(dir, args, 4);
        send_signal("TERM", &child);
        let output = child.wait_with_output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        let (_, step) = stderr.split_once("stopped after step ").expect(&stderr);
        assert_eq!(output.status.code(), Some(1));
        assert!(step.split(' ').next().unwrap().parse::<usize>().unwrap() >= 3);
        dir.ok(&format!("{args} --out stopped --resume"));
        for file in ["metrics.jsonl", result] {
            assert!(dir.read(&format!("stopped/{file}")) == dir.read(&format!("unbroken/{file}")), "{file}");
        }
    }

    #[test]
    fn sigterm_saves_a_run() {
        assert_saves_and_resumes(&TestDir::new(), TRAIN, "adapter/adapter.safetensors");
    }

    #[test]
    fn sigterm_saves_a_run_of_column_physics() {
        let dir = TestDir::empty();
        physics_data::write_shallow_column(&dir);
        assert_saves_and_resumes(&dir, PHYSICS, "physics.safetensors");
    }

    #[test]
    fn sighup_saves_a_run_unless_it_is_ignored() {
        for is_ignored in [false, true] {
            let dir = TestDir::empty();
            physics_data::write_shallow_column(&dir);
            // `env` undoes what the tests have inherited, if they themselves run under nohup.
            let handling = if is_ignored { "--ignore-signal=HUP" } else { "--default-signal=HUP" };
            let prelude = format!("exec env {handling} \"$0\" \"$@\"");
            let mut command = dir.command_after(&prelude, &format!("{PHYSICS} --out stopped"));
            let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
            dir.wait_for_metrics(&mut child, "stopped", 4);
            send_signal("HUP", &child);
            let output = child.wait_with_output().unwrap();
            assert_eq!(output.status.success(), is_ignored);
            assert_eq!(String::from_utf8(output.stderr).unwrap().contains("stopped after step"), !is_ignored);
        }
    }
}

#[test]
fn the_tasks_of_slurm_may_each_run_a_command_that_shares_no_file() {
    let dir = TestDir::new();
    let as_task = |args: &str| CommandOutput::capture(dir.command(args).env("SLURM_STEP_NUM_TASKS", "4"));
    for args in
        ["inspect model", "completions bash", "generate --model model --max-new-tokens 2 Hello", "eval task.toml"]
    {
        assert_eq!(as_task(args).ok().stdout, dir.ok(args).stdout);
    }
    if !cfg!(feature = "mpi") {
        as_task("eval task.toml --outputs replies.jsonl").assert_refused(&["SLURM_STEP_NUM_TASKS", "4 ranks"]);
    }
}

#[test]
fn too_many_rows_are_refused_in_every_text_format() {
    const ROWS: usize = 100_000;
    let dir = TestDir::new();
    let object = r#"{"text":"a","label":"b"}"#;
    for (name, content) in [
        ("many.jsonl", format!("{object}\n").repeat(ROWS)),
        ("many.json", format!("[{}]", vec![object; ROWS].join(","))),
        ("many.csv", format!("text,label\n{}", "a,b\n".repeat(ROWS))),
        ("many.txt", "a\n\n".repeat(ROWS)),
    ] {
        dir.write(name, content);
        let mut command = dir.command(&format!("train task.toml --set task.train={name}"));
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
    let dir = TestDir::new();
    dir.write("many.csv", format!("text,label\n{}", "a,b\n".repeat(3_000_000)));
    for flag in ["-v", "-d"] {
        let mut command = dir
            .command_after(&format!("ulimit {flag} 2000000"), "train task.toml --set task.train=many.csv --threads 2");
        CommandOutput::capture(&mut command).assert_refused(&["many.csv", "3000000 rows", &format!("`ulimit {flag}`")]);
    }
}

#[test]
fn column_physics_that_cannot_fit_is_refused_by_its_key() {
    let dir = physics::small_config_dir();
    let run_with_memory =
        |gigabytes: &str, args: &str| CommandOutput::capture(dir.command(args).env("TEMPER_MEMORY_GB", gigabytes));
    let train = "physics train small.toml --set train.batch_size=200 --set data.stride=1";
    run_with_memory("1", &format!("{train} --set data.window=200 --set model.hidden=16384"))
        .assert_refused(&["--set model.hidden", "1.0 GB"]);
    run_with_memory("0.3", &format!("{train} --set data.window=200 --set model.hidden=1024"))
        .assert_refused(&["--set data.window"]);
    run_with_memory("1", &format!("{train} --set model.substeps=1000")).assert_refused(&["--set model.substeps"]);
    assert!(!dir.path("runs").exists());

    physics_data::write_shallow_column(&dir);
    dir.ok("physics train shallow.toml --set train.steps=1 --set model.hidden=4096 --out run");
    run_with_memory("0.1", "physics eval run").assert_refused(&["the network's `model.hidden`", "4096 hidden units"]);
    run_with_memory("0.000001", "physics prepare record.cdf --window 3 --out data")
        .assert_refused(&["record.cdf", "reading a record"]);
}
