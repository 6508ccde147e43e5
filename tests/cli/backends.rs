//! What must work on whichever backend the tests are built for.

use super::*;

#[test]
fn the_doctor_passes_every_check_and_knows_its_devices() {
    let dir = TestDir::empty();
    let info = dir.ok("doctor --json --device 0").json();
    assert!(dir.ok("--version").stdout.contains(info["backend"].as_str().unwrap()));
    let checks = info["checks"].as_array().unwrap();
    assert_eq!(checks.len(), 8);
    assert!(checks.iter().all(|check| number(&check["error"]) <= number(&check["tolerance"])));
    dir.run("doctor --device 99").assert_refused(&["--device", "use 0"]);
}

#[test]
#[cfg(all(feature = "wgpu", not(feature = "cuda"), target_os = "linux"))]
fn a_missing_driver_gets_a_plain_message() {
    let dir = TestDir::new();
    let mut command = dir.command("generate --model model Hello");
    command.env("VK_ICD_FILENAMES", "absent.json").env("VK_DRIVER_FILES", "absent.json");
    CommandOutput::capture(&mut command).assert_fails(1, &["wgpu", "no working device", "no vulkan driver"]);
}

#[test]
#[cfg(any(feature = "wgpu", feature = "cuda"))]
fn a_run_is_planned_against_the_memory_of_the_gpu() {
    let dir = TestDir::new();
    let run = |gigabytes: &str, args: &str| {
        CommandOutput::capture(dir.command(args).env("TEMPER_DEVICE_MEMORY_GB", gigabytes))
    };
    let train = "train task.toml --set train.steps=1 --set adapter.kind=lora";
    let stderr = run("16", &format!("{train} --out roomy")).ok().stderr;
    assert!(stderr.contains("GB of the GPU's memory") && stderr.contains("micro-batches of 8192 tokens"), "{stderr}");
    assert!(dir.text("roomy/config.toml").contains("loss_chunk_tokens = 1024"));

    run("0.005", "generate --model model Hello").assert_refused(&["the GPU's memory", "only 5 MB", "smaller model"]);
    let many_samples =
        format!("{train} --set method.samples=400000 --set train.micro_batch_tokens=100000000 --out large");
    run("16", &many_samples).assert_refused(&[
        "train.micro_batch_tokens",
        "the GPU's memory",
        "TEMPER_DEVICE_MEMORY_GB",
    ]);
    assert!(!dir.path("large").exists());
    run("plenty", "doctor").assert_refused(&["TEMPER_DEVICE_MEMORY_GB", "not an amount"]);
}

#[test]
#[cfg(all(feature = "wgpu", not(feature = "cuda")))]
fn settings_that_cubecl_cannot_read_get_a_plain_message() {
    let dir = TestDir::empty();
    dir.write("cubecl.toml", "[profiling.logger]\nlevel = 3");
    dir.run("doctor").assert_refused(&["cubecl.toml", "correct or remove"]);
}

#[test]
#[cfg(not(feature = "mpi"))]
fn a_build_for_one_process_refuses_to_be_several() {
    let dir = TestDir::new();
    for name in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"] {
        CommandOutput::capture(dir.command("train task.toml").env(name, "4"))
            .assert_refused(&["4 ranks", "--features mpi"]);
    }
    dir.run("generate --model model --tp 2 Hello").assert_refused(&["--tp 2", "mpirun"]);
    assert!(!dir.path("runs").exists());
}

#[test]
fn every_command_runs() {
    let dir = TestDir::with_chats();
    dir.copy_model("olmoe", "sparse");
    physics_data::write_shallow_column(&dir);
    dir.copy(&repo_path("tests/reference/policy_params.pt"), "expert.pt");
    let brief = "--set train.steps=1 --set train.learning_rate=0.1";
    for args in [
        &format!("train task.toml {brief} --set adapter.description=One --out experts/one")[..],
        &format!("classifier experts {brief}"),
        "eval task.toml --adapter experts/one",
        "generate --model model --experts experts --max-new-tokens 2 Hello",
        "score --model model --adapter experts/one --input text.jsonl",
        "mix --model model experts/one=0.5 --out mixed",
        "transfer mixed --model model --out moved",
        "import expert.pt --model model --out imported",
        "export --model model --adapter moved --format merged --out merged",
        "inspect merged",
        "routing score chat.toml --set model.source=sparse --out scored",
        "physics prepare record.cdf --window 3 --validation-share 0.2 --test-share 0.2 --out windows",
        &format!("physics train shallow.toml {brief} --set data.train=windows --out column"),
        "physics eval column",
        "physics export column --out exported",
    ] {
        assert!(!dir.ok(args).stdout.is_empty(), "{args}");
    }
    dir.ok("init train.jsonl --model model");
    let server = serve::Server::start(&dir, "--adapter one=experts/one");
    assert_eq!(server.json("/v1/chat/completions", &serve::chat("one", "Hello", 0))["model"], "one");
}

#[test]
fn a_classification_head_is_fitted_and_tuned() {
    let dir = super::classification::with_topics();
    let summary = dir.ok("train head.toml --set train.steps=2 --set train.batch_size=4 --out run --json").json();
    assert_eq!(summary["tuned"]["score"], 1.0);
    assert!(number(&dir.step_metrics("run")[1]["grad_norm"]) > 0.0);
}
