//! Several ranks against one process. They need the `mpirun` of Open MPI.
#![cfg(feature = "mpi")]

use std::process::Stdio;
use std::time::Duration;

use safetensors::SafeTensors;

use super::*;

fn launch(desk: &TestDir, ranks: usize, words: &str) -> Command {
    let (alone, mut command) = (desk.command(words), Command::new("mpirun"));
    command.current_dir(desk.path("")).envs(alone.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.envs([
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_mpi_yield_when_idle", "1"),
    ]);
    command.args(["--oversubscribe", "--bind-to", "none", "--timeout", "300", "-n", &ranks.to_string()]);
    command.arg(alone.get_program()).args(alone.get_args()).stdin(Stdio::null());
    command
}

#[track_caller]
fn together(desk: &TestDir, ranks: usize, words: &str) -> CommandOutput {
    CommandOutput::capture(&mut launch(desk, ranks, words)).ok()
}

fn vector(desk: &TestDir, run: &str, name: &str) -> Vec<f64> {
    let bytes = desk.read(&format!("{run}/checkpoint.safetensors"));
    let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
    tensor.data().chunks(4).map(|bytes| f32::from_le_bytes(bytes.try_into().unwrap()).into()).collect()
}

#[track_caller]
fn assert_near(found: &[f64], expected: &[f64], what: &str) {
    let (gap, scale) =
        (max_abs_diff(found, expected), expected.iter().fold(0.0, |largest: f64, value| largest.max(value.abs())));
    println!("{what}: {:.1e}", gap / scale);
    assert!(gap <= 1e-5 * scale, "{what}: {gap} of {scale}");
}

#[track_caller]
fn assert_same_course(desk: &TestDir, found: &str, expected: &str) {
    let lines = [found, expected].map(|run| json_lines(&desk.text(&format!("{run}/metrics.jsonl"))));
    for key in ["step", "loss", "grad_norm", "score"] {
        let [found, expected] =
            lines.each_ref().map(|lines| Vec::from_iter(lines.iter().filter_map(|line| line[key].as_f64())));
        assert_near(&found, &expected, key);
    }
}

/// After one step, Adam's mean is a fixed share of the gradient. The run then goes on with other ranks.
#[track_caller]
fn assert_trains_alike(desk: &TestDir, name: &str, words: &str, layouts: &[(usize, &str)]) -> Vec<f64> {
    let train =
        |steps: usize, out: &str| format!("{words} --set train.steps={steps} --set train.eval_every=1 --out {out}");
    desk.ok(&train(1, name));
    let gradient = vector(desk, name, "mean");
    assert!(gradient.iter().any(|&slope| slope != 0.0));
    desk.ok(&format!("{} --resume", train(3, name)));
    for (index, (ranks, flags)) in layouts.iter().enumerate() {
        let (out, (others, other_flags)) = (format!("{name}-{index}"), layouts[(index + 1) % layouts.len()]);
        together(desk, *ranks, &format!("{} {flags}", train(1, &out)));
        assert_near(&vector(desk, &out, "mean"), &gradient, &format!("gradient of {out}"));
        together(desk, others, &format!("{} {other_flags} --resume", train(3, &out)));
        assert_same_course(desk, &out, name);
    }
    gradient
}

/// With batches of three, two ranks get uneven shares, and one of four gets nothing.
const REPLICAS: [(usize, &str); 2] = [(2, ""), (4, "")];
const SMALL: &str = "--set model.precision=f32 --set train.batch_size=3";
const GENTLE: &str = "--set train.learning_rate=1e-4 --set train.generate_rows=2";

#[test]
fn data_parallel_gives_the_gradients_of_one_process() {
    let desk = TestDir::with_chats();
    assert_trains_alike(&desk, "choice", &format!("train task.toml {SMALL} --set method.kl=0.1"), &REPLICAS);
    assert_trains_alike(
        &desk,
        "lora",
        &format!("train chat.toml {SMALL} {GENTLE} --set adapter.kind=lora --set adapter.dropout=0.1"),
        &REPLICAS,
    );
    let free = "--set task.kind=exact --set task.max_new_tokens=3 --set method.entropy=0.1 --set method.samples=1 --set method.temperature=1";
    assert_trains_alike(&desk, "free", &format!("train task.toml {SMALL} {free}"), &REPLICAS);
    assert_trains_alike(
        &ilql::desk("llama"),
        "ilql",
        &format!("train ilql.toml {SMALL} --set method.head_learning_rate=1e-4"),
        &REPLICAS,
    );
    physics_data::write_shallow_column(&desk);
    assert_trains_alike(&desk, "physics", "physics train shallow.toml", &REPLICAS);
}

#[test]
fn a_divided_population_takes_the_same_course_to_the_bit() {
    let desk = TestDir::new();
    for (name, flags) in [
        ("cem", "--set method.population=7 --set method.elite_ratio=0.5 --set method.tie_break=true"),
        ("es", "--set method.population=2 --set method.fitness=likelihood"),
        ("random_shooting", "--set method.population=5"),
    ] {
        let words = format!("train task.toml --set method.kind={name} {flags} --set train.steps=3");
        desk.ok(&format!("{words} --out {name}"));
        for ranks in [2, 4] {
            together(&desk, ranks, &format!("{words} --out {name}-{ranks}"));
            for file in ["metrics.jsonl", "adapter/adapter.safetensors", "outputs/test-tuned.jsonl"] {
                assert!(
                    desk.read(&format!("{name}-{ranks}/{file}")) == desk.read(&format!("{name}/{file}")),
                    "{name} {file}"
                );
            }
        }
    }
}

#[test]
fn expert_parallel_gives_the_gradients_and_the_adapter_of_one_process() {
    let desk = TestDir::with_chats();
    let layouts = [(4, "--set train.ep_size=2"), (3, "--set train.ep_size=3")];
    for (model, kind, flags) in [
        ("olmoe", "experts", "--set train.micro_batch_tokens=20"),
        ("deepseek-v2", "lora", "--set adapter.dropout=0.1 --set train.recompute=true --set method.balance=0.1"),
    ] {
        desk.copy_model(model, model);
        let words =
            format!("train chat.toml --set model.source={model} --set adapter.kind={kind} {SMALL} {GENTLE} {flags}");
        assert_trains_alike(&desk, kind, &words, &layouts);
        let [whole, merged] = ["", "-0"].map(|end| desk.logprobs(&format!("--model {model} --adapter {kind}{end}")));
        assert!(whole != desk.logprobs(&format!("--model {model}")));
        assert_near(&merged, &whole, "log-probabilities under the merged adapter");
    }
    assert_trains_alike(
        &desk,
        "svf",
        &format!("train task.toml --set model.source=olmoe {SMALL} --set method.kl=0.1"),
        &layouts[..1],
    );

    let said =
        |run| desk.text(&format!("{run}/report.html")).split_once("values changed by").unwrap().1[..60].to_owned();
    assert_eq!(said("svf-0"), said("svf"));

    // Two tokens choose two experts each, so at least one of the five gets none.
    desk.write_rows("short.jsonl", [json!({ "text": "a" })]);
    desk.write("short.toml", "model.source = 'olmoe'\nadapter.kind = 'lora'\ntask = { kind = 'text', train = 'short.jsonl', validation = 'text.jsonl' }");
    assert_eq!(desk.ok("inspect short.toml --json").json()["examples"][0]["text"], "<s>⟦a<|end|>⟧");
    assert_trains_alike(&desk, "idle", &format!("train short.toml {SMALL}"), &layouts[..1]);
}

#[test]
fn a_model_over_several_ranks_gives_the_same_bits() {
    let desk = shards::desk();
    let expected = desk.json("expected.json");
    let steer = format!("--precision f32 --beta 0,4,100 --max-new-tokens 12 --json {}", expected["prompt"]);
    let mut commands =
        vec![format!("generate --model tp2-pp2 {steer}"), "score --model tp4 --input text.jsonl --json".into()];
    let other = TestDir::with_chats();
    for (model, kind) in [("llama", "svf"), ("qwen2", "full"), ("deepseek-v2", "lora")] {
        other.copy_model(model, model);
        other.ok(&format!("train chat.toml --set model.source={model} --set adapter.kind={kind} --out {kind}"));
        let [model, run] = [model, kind].map(|name| other.path(name).display().to_string());
        commands.push(format!("score --model {model} --adapter {run} --input text.jsonl --json"));
    }
    commands.push(format!("eval {} --json", other.path("task.toml").display()));
    for words in commands {
        let alone = desk.ok(&words).stdout;
        for (ranks, flags) in [(2, "--tp 2"), (4, "--tp 2 --pp 2"), (6, "--pp 3")] {
            assert_eq!(together(&desk, ranks, &format!("{words} {flags}")).stdout, alone, "{words} {flags}");
        }
    }
}

#[test]
fn a_killed_rank_ends_the_job_which_resumes_with_other_ranks() {
    let (desk, words) = (
        TestDir::new(),
        "train task.toml --set model.precision=f32 --set train.steps=60 --set train.learning_rate=0.003",
    );
    desk.ok(&format!("{words} --out whole"));
    let mut launcher = launch(&desk, 3, &format!("{words} --out stopped"));
    let mut job = launcher.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    while fs::read_to_string(desk.path("stopped/metrics.jsonl")).unwrap_or_default().lines().count() < 8 {
        assert!(job.try_wait().unwrap().is_none(), "the job ended early");
        std::thread::sleep(Duration::from_millis(1));
    }
    CommandOutput::capture(Command::new("pkill").args(["-KILL", "--newest", "--parent", &job.id().to_string()])).ok();
    let ended = job.wait_with_output().unwrap();
    assert!(!ended.status.success() && String::from_utf8_lossy(&ended.stderr).contains("signal 9"));
    assert!(!desk.path("stopped/summary.json").exists());
    together(&desk, 2, &format!("{words} --out stopped --resume"));
    assert_same_course(&desk, "stopped", "whole");
}

#[test]
fn sigterm_to_every_rank_ends_the_job_which_resumes() {
    let desk = TestDir::new();
    let words = "train task.toml --set model.precision=f32 --set train.steps=60 --set train.learning_rate=0.003";
    desk.ok(&format!("{words} --out whole"));
    let mut launcher = launch(&desk, 2, &format!("{words} --out stopped"));
    let mut job = launcher.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    while fs::read_to_string(desk.path("stopped/metrics.jsonl")).unwrap_or_default().lines().count() < 8 {
        assert!(job.try_wait().unwrap().is_none(), "the job ended early");
        std::thread::sleep(Duration::from_millis(1));
    }
    CommandOutput::capture(Command::new("pkill").args(["-TERM", "--parent", &job.id().to_string()])).ok();
    let ended = job.wait_with_output().unwrap();
    assert!(!ended.status.success() && String::from_utf8_lossy(&ended.stderr).contains("stopped "));
    together(&desk, 2, &format!("{words} --out stopped --resume"));
    assert_same_course(&desk, "stopped", "whole");
}

#[test]
fn an_error_on_any_rank_is_told_once_and_ends_the_job() {
    let fails = |desk: &TestDir, words: &str, status: i32, part: &str| {
        let CommandOutput { status: found, stderr: err, .. } = CommandOutput::capture(&mut launch(desk, 2, words));
        assert!(found == Some(status) && err.matches("error: ").count() == 1 && err.contains(part), "{err}");
    };
    let desk = rewards::graded_by(
        r#"[ "$OMPI_COMM_WORLD_RANK" = 1 ] && [ -e ../broken ] && exit 7; echo "{\"reward\": ${#line}}""#,
    );
    desk.ok("train task/own.toml --set train.steps=2 --out run");
    desk.write("broken", "");
    fails(&desk, "train task/own.toml --set train.steps=4 --out run --resume", 1, "on rank 1");
    fs::remove_file(desk.path("broken")).unwrap();
    together(&desk, 3, "train task/own.toml --set train.steps=4 --out run --resume");

    desk.write("bad.jsonl", "{\"text\": \"fine\", \"label\": \"no\"}\n{\"text\": ");
    fails(&desk, "train task.toml --set task.train=bad.jsonl", 2, "bad.jsonl, line 2");
    fails(&desk, "train task.toml --set train.ep_size=2", 2, "train.ep_size");
    fails(&desk, "init train.jsonl", 2, "one process");
    together(&desk, 2, "inspect model");
}
