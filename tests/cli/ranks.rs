//! Several ranks against one process. They need the `mpirun` of Open MPI.
#![cfg(feature = "mpi")]

use std::process::Stdio;

use safetensors::SafeTensors;
use temper::{Config, Start, Trainer};

use super::extending::{CUSTOM_ADAPTER, CrossEntropy, RESCALE, SUPERVISED};
use super::*;

/// Returns `mpirun` with its own flags, to which the program is still to be added.
fn launcher(num_ranks: usize) -> Command {
    let mut mpirun = Command::new("mpirun");
    mpirun.envs([
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_mpi_yield_when_idle", "1"),
    ]);
    mpirun.args(["--oversubscribe", "--bind-to", "none", "--timeout", "300", "-n", &num_ranks.to_string()]);
    mpirun.stdin(Stdio::null());
    mpirun
}

/// Returns the command that runs `temper <args>` on `num_ranks` ranks.
fn mpirun(dir: &TestDir, num_ranks: usize, args: &str) -> Command {
    dir.launched_by(launcher(num_ranks), args)
}

#[track_caller]
fn run_on_ranks(dir: &TestDir, ranks: usize, args: &str) -> CommandOutput {
    CommandOutput::capture(&mut mpirun(dir, ranks, args)).ok()
}

/// Returns AdamW's `exp_avg` from the checkpoint of a run.
fn exp_avg(dir: &TestDir, run: &str) -> Vec<f64> {
    let bytes = dir.read(&format!("{run}/checkpoint.safetensors"));
    let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor("mean").unwrap();
    tensor.data().chunks(4).map(|bytes| f32::from_le_bytes(bytes.try_into().unwrap()).into()).collect()
}

#[track_caller]
fn assert_near(found: &[f64], expected: &[f64], what: &str) {
    let max_diff = max_abs_diff(found, expected);
    let scale = expected.iter().fold(0.0, |largest: f64, value| largest.max(value.abs()));
    println!("{what}: {:.1e}", max_diff / scale);
    assert!(max_diff <= 1e-5 * scale, "{what}: {max_diff} of {scale}");
}

#[track_caller]
fn assert_same_metrics(dir: &TestDir, found: &str, expected: &str) {
    let lines = [found, expected].map(|run| dir.read_rows(&format!("{run}/metrics.jsonl")));
    for key in ["step", "loss", "grad_norm", "score"] {
        let [found, expected] =
            lines.each_ref().map(|lines| lines.iter().filter_map(|line| line[key].as_f64()).collect::<Vec<_>>());
        assert_near(&found, &expected, key);
    }
}

/// A way to divide a run: the number of ranks, and the flags that say how they share the work.
struct Layout {
    num_ranks: usize,
    flags: &'static str,
}

/// Asserts that each of `layouts` gives the first gradient of one process, and then resumes under the next layout to
/// the metrics of one process.
#[track_caller]
fn assert_trains_alike(dir: &TestDir, name: &str, args: &str, layouts: &[Layout]) {
    let train =
        |steps: usize, out: &str| format!("{args} --set train.steps={steps} --set train.eval_every=1 --out {out}");
    dir.ok(&train(1, name));
    // After one step, `exp_avg` is a fixed share of the gradient.
    let gradient = exp_avg(dir, name);
    assert!(gradient.iter().any(|&grad| grad != 0.0));
    dir.ok(&format!("{} --resume", train(3, name)));
    for (index, layout) in layouts.iter().enumerate() {
        let out = format!("{name}-{index}");
        run_on_ranks(dir, layout.num_ranks, &format!("{} {}", train(1, &out), layout.flags));
        assert_near(&exp_avg(dir, &out), &gradient, &format!("gradient of {out}"));
        let next = &layouts[(index + 1) % layouts.len()];
        run_on_ranks(dir, next.num_ranks, &format!("{} {} --resume", train(3, &out), next.flags));
        assert_same_metrics(dir, &out, name);
    }
}

/// With batches of three, two ranks get uneven shares, and one of four gets nothing.
const DATA_PARALLEL: [Layout; 2] = [Layout { num_ranks: 2, flags: "" }, Layout { num_ranks: 4, flags: "" }];
const SMALL_F32_BATCHES: &str = "--set model.precision=f32 --set train.batch_size=3";
const LOW_RATE: &str = "--set train.learning_rate=1e-4 --set train.generate_rows=2";

#[test]
fn data_parallel_gives_the_gradients_of_one_process() {
    let dir = TestDir::with_chats();
    assert_trains_alike(
        &dir,
        "choice",
        &format!("train task.toml {SMALL_F32_BATCHES} --set method.kl=0.1"),
        &DATA_PARALLEL,
    );
    assert_trains_alike(
        &dir,
        "lora",
        &format!("train chat.toml {SMALL_F32_BATCHES} {LOW_RATE} --set adapter.kind=lora --set adapter.dropout=0.1"),
        &DATA_PARALLEL,
    );
    let free = "--set task.kind=exact --set task.max_new_tokens=3 --set method.entropy=0.1 --set method.samples=1 --set method.temperature=1";
    assert_trains_alike(&dir, "free", &format!("train task.toml {SMALL_F32_BATCHES} {free}"), &DATA_PARALLEL);
    assert_trains_alike(
        &ilql::test_dir("llama"),
        "ilql",
        &format!("train ilql.toml {SMALL_F32_BATCHES} --set method.head_learning_rate=1e-4"),
        &DATA_PARALLEL,
    );
    physics_data::write_shallow_column(&dir);
    assert_trains_alike(&dir, "physics", "physics train shallow.toml", &DATA_PARALLEL);
}

#[test]
fn each_rank_takes_a_whole_batch_of_the_original_physics_trainer() {
    let dir = physics::stablenn_phys_dir();
    let train = "physics train project/conf/config.yaml --set data.window=2 --set eval.leads=1 --set eval.long_run=2";
    dir.ok(&format!("{train} --set train.batch_size=400 --out one"));
    let on_one = dir.json("project/out/metrics.json");
    run_on_ranks(&dir, 2, &format!("{train} --out two"));
    let on_two = dir.json("project/out/metrics.json");
    assert_eq!(on_two["world_size"], 2);
    assert_near(&numbers(&on_two["loss"]), &numbers(&on_one["loss"]), "the losses of the epochs");
}

#[test]
fn dpo_distillation_and_clipped_updates_give_the_gradients_of_one_process() {
    let dpo = format!("train pairs.toml {SMALL_F32_BATCHES} {LOW_RATE}");
    assert_trains_alike(&preferences::with_pairs(), "dpo", &dpo, &DATA_PARALLEL[..1]);
    let dir = distillation::with_prompts();
    assert_trains_alike(&dir, "distill", &format!("train distill.toml {SMALL_F32_BATCHES}"), &DATA_PARALLEL[..1]);
    let clipped = format!(
        "train task.toml {SMALL_F32_BATCHES} --set method.updates=3 --set method.redraws=2 --set method.samples=2"
    );
    assert_trains_alike(&dir, "clipped", &clipped, &DATA_PARALLEL[..1]);
    assert_eq!(dir.text("clipped-0/outputs/rollouts.jsonl"), dir.text("clipped/outputs/rollouts.jsonl"));
}

#[test]
fn a_population_that_is_divided_among_ranks_gives_the_same_bits() {
    let dir = TestDir::new();
    for (name, flags) in [
        ("cem", "--set method.population=7 --set method.elite_ratio=0.5 --set method.tie_break=true"),
        ("es", "--set method.population=2 --set method.fitness=likelihood"),
        ("random_shooting", "--set method.population=5"),
    ] {
        let args = format!("train task.toml --set method.kind={name} {flags} --set train.steps=3");
        dir.ok(&format!("{args} --out {name}"));
        for ranks in [2, 4] {
            run_on_ranks(&dir, ranks, &format!("{args} --out {name}-{ranks}"));
            for file in ["metrics.jsonl", "adapter/adapter.safetensors", "outputs/test-tuned.jsonl"] {
                assert!(
                    dir.read(&format!("{name}-{ranks}/{file}")) == dir.read(&format!("{name}/{file}")),
                    "{name} {file}"
                );
            }
        }
    }
}

#[test]
fn expert_parallel_gives_the_gradients_and_the_adapter_of_one_process() {
    let dir = TestDir::with_chats();
    let layouts = [
        Layout { num_ranks: 4, flags: "--set train.ep_size=2" },
        Layout { num_ranks: 3, flags: "--set train.ep_size=3" },
    ];
    for (model, kind, flags) in [
        ("olmoe", "experts", "--set train.micro_batch_tokens=20"),
        ("deepseek-v2", "lora", "--set adapter.dropout=0.1 --set train.recompute=true --set method.balance=0.1"),
    ] {
        dir.copy_model(model, model);
        let args = format!(
            "train chat.toml --set model.source={model} --set adapter.kind={kind} {SMALL_F32_BATCHES} {LOW_RATE} {flags}"
        );
        assert_trains_alike(&dir, kind, &args, &layouts);
        let [whole, merged] = ["", "-0"].map(|end| dir.logprobs(&format!("--model {model} --adapter {kind}{end}")));
        assert!(whole != dir.logprobs(&format!("--model {model}")));
        assert_near(&merged, &whole, "log-probabilities under the merged adapter");
    }
    assert_trains_alike(
        &dir,
        "svf",
        &format!("train task.toml --set model.source=olmoe {SMALL_F32_BATCHES} --set method.kl=0.1"),
        &layouts[..1],
    );

    let singular_value_summary =
        |run| dir.text(&format!("{run}/report.html")).split_once("values changed by").unwrap().1[..60].to_owned();
    assert_eq!(singular_value_summary("svf-0"), singular_value_summary("svf"));

    // Two tokens choose two experts each, so at least one of the five gets none.
    dir.write_rows("short.jsonl", [json!({ "text": "a" })]);
    dir.write("short.toml", "model.source = 'olmoe'\nadapter.kind = 'lora'\ntask = { kind = 'text', train = 'short.jsonl', validation = 'text.jsonl' }");
    assert_eq!(dir.ok("inspect short.toml --json").json()["examples"][0]["text"], "<s>⟦a<|end|>⟧");
    assert_trains_alike(&dir, "idle", &format!("train short.toml {SMALL_F32_BATCHES}"), &layouts[..1]);
}

#[test]
fn a_model_over_several_ranks_gives_the_same_bits() {
    let dir = shards::test_dir();
    let expected = dir.json("expected.json");
    let steer = format!("--precision f32 --beta 0,4,100 --max-new-tokens 12 --json {}", expected["prompt"]);
    let mut commands =
        vec![format!("generate --model tp2-pp2 {steer}"), "score --model tp4 --input text.jsonl --json".into()];
    let other = TestDir::with_chats();
    for (model, kind) in [("llama", "svf"), ("qwen2", "full"), ("deepseek-v2", "lora"), ("qwen3.5", "lora")] {
        other.copy_model(model, model);
        other.ok(&format!("train chat.toml --set model.source={model} --set adapter.kind={kind} --out {model}-run"));
        let [model, run] = [model, &format!("{model}-run")].map(|name| other.path(name).display().to_string());
        commands.push(format!("score --model {model} --adapter {run} --input text.jsonl --json"));
    }
    commands.push(format!("eval {} --json", other.path("task.toml").display()));
    for args in commands {
        let alone = dir.ok(&args).stdout;
        for (ranks, flags) in [(2, "--tp 2"), (4, "--tp 2 --pp 2"), (6, "--pp 3")] {
            assert_eq!(run_on_ranks(&dir, ranks, &format!("{args} {flags}")).stdout, alone, "{args} {flags}");
        }
    }
}

#[test]
fn a_killed_rank_ends_the_job_which_resumes_with_other_ranks() {
    let dir = TestDir::new();
    let args = "train task.toml --set model.precision=f32 --set train.steps=60 --set train.learning_rate=0.003";
    dir.ok(&format!("{args} --out whole"));
    let mut launcher = mpirun(&dir, 3, &format!("{args} --out stopped"));
    let mut job = launcher.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    dir.wait_for_metrics(&mut job, "stopped", 8);
    CommandOutput::capture(Command::new("pkill").args(["-KILL", "--newest", "--parent", &job.id().to_string()])).ok();
    let ended = job.wait_with_output().unwrap();
    assert!(!ended.status.success());
    assert!(String::from_utf8_lossy(&ended.stderr).contains("signal 9"));
    assert!(!dir.path("stopped/summary.json").exists());
    run_on_ranks(&dir, 2, &format!("{args} --out stopped --resume"));
    assert_same_metrics(&dir, "stopped", "whole");
}

#[test]
fn sigterm_to_every_rank_ends_the_job_which_resumes() {
    let dir = TestDir::new();
    let args = "train task.toml --set model.precision=f32 --set train.steps=60 --set train.learning_rate=0.003";
    dir.ok(&format!("{args} --out whole"));
    let mut launcher = mpirun(&dir, 2, &format!("{args} --out stopped"));
    let mut job = launcher.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    dir.wait_for_metrics(&mut job, "stopped", 8);
    CommandOutput::capture(Command::new("pkill").args(["-TERM", "--parent", &job.id().to_string()])).ok();
    let ended = job.wait_with_output().unwrap();
    assert!(!ended.status.success());
    assert!(String::from_utf8_lossy(&ended.stderr).contains("stopped "));
    run_on_ranks(&dir, 2, &format!("{args} --out stopped --resume"));
    assert_same_metrics(&dir, "stopped", "whole");
}

#[test]
fn an_error_on_any_rank_is_told_once_and_ends_the_job() {
    let fails = |dir: &TestDir, args: &str, status: i32, part: &str| {
        let CommandOutput { status: found, stderr, .. } = CommandOutput::capture(&mut mpirun(dir, 2, args));
        assert!(found == Some(status), "{stderr}");
        assert_eq!(stderr.matches("error: ").count(), 1, "{stderr}");
        assert!(stderr.contains(part), "{stderr}");
    };
    let dir = rewards::graded_by(
        r#"[ "$OMPI_COMM_WORLD_RANK" = 1 ] && [ -e ../broken ] && exit 7; echo "{\"reward\": ${#line}}""#,
    );
    dir.ok("train task/own.toml --set train.steps=2 --out run");
    dir.write("broken", "");
    fails(&dir, "train task/own.toml --set train.steps=4 --out run --resume", 1, "on rank 1");
    fs::remove_file(dir.path("broken")).unwrap();
    run_on_ranks(&dir, 3, "train task/own.toml --set train.steps=4 --out run --resume");

    dir.write("bad.jsonl", "{\"text\": \"fine\", \"label\": \"no\"}\n{\"text\": ");
    fails(&dir, "train task.toml --set task.train=bad.jsonl", 2, "bad.jsonl, line 2");
    fails(&dir, "train task.toml --set train.ep_size=2", 2, "train.ep_size");
    fails(&dir, "init train.jsonl", 2, "one process");
    run_on_ranks(&dir, 2, "inspect model");
}

/// The program is this very test, which `mpirun` starts again with a folder for the run in its environment.
#[test]
fn a_program_of_ones_own_trains_its_objective_and_adapter_on_several_ranks() {
    const RUN_ENV: &str = "TEMPER_TEST_RUN";
    let train = |run: &Path| -> temper::Result<()> {
        let keys = [CUSTOM_ADAPTER, SUPERVISED, "train.steps=2"];
        let config = Config::load(run.with_file_name("task.toml"), &keys)?;
        Trainer::new(&config).with_objective(CrossEntropy::Right).with_adapter(RESCALE).fit(run, Start::New, &())?;
        Ok(())
    };
    if let Some(run) = std::env::var_os(RUN_ENV).map(PathBuf::from) {
        let work = |world: temper::World| {
            assert_eq!(world.size, 2);
            assert!(world.rank == 0 || !run.ends_with("failing"), "one rank fails while the other waits for it");
            train(&run)
        };
        return temper::run_distributed(work).unwrap();
    }

    let dir = TestDir::new();
    let on_two_ranks = |run: &str| {
        let mut command = launcher(2);
        command.arg(std::env::current_exe().unwrap()).arg("a_program_of_ones_own_trains");
        CommandOutput::capture(command.env(RUN_ENV, dir.path(run)))
    };
    train(&dir.path("alone")).unwrap();
    on_two_ranks("shared").ok();
    assert_near(&exp_avg(&dir, "shared"), &exp_avg(&dir, "alone"), "exp_avg");
    assert_same_metrics(&dir, "shared", "alone");

    // This is the status of a failed test. A job that hung until its timeout would have another.
    assert_eq!(on_two_ranks("failing").status, Some(101));
}

#[test]
fn a_classification_head_is_fitted_and_tuned_as_in_one_process() {
    let dir = super::classification::with_topics();
    let train = format!("train head.toml --set train.steps=3 --set train.eval_every=1 {SMALL_F32_BATCHES}");
    dir.ok(&format!("{train} --out one"));
    run_on_ranks(&dir, 2, &format!("{train} --out two"));
    assert_same_metrics(&dir, "two", "one");
    let [found, expected] = ["two", "one"].map(|run| dir.json(&format!("{run}/summary.json")));
    assert_eq!([&found["tuned"], &found["baseline"]], [&expected["tuned"], &expected["baseline"]]);
}
