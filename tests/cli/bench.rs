//! `temper bench`, on whichever backend the tests are built for, and the script that checks a GPU.

use super::*;

const WORKLOADS: [&str; 5] = ["generate-1", "generate-32", "lora-step", "svf-step", "cem-generation"];
const IS_GPU: bool = cfg!(any(feature = "wgpu", feature = "cuda"));

#[test]
fn every_workload_is_timed_and_leaves_no_file() {
    let dir = TestDir::empty();
    let output = dir.ok("bench --shape tiny --json --set method.population=10 --set train.max_length=72");
    let results = json_lines(&output.stdout);
    assert_eq!(results.iter().map(|result| &result["workload"]).collect::<Vec<_>>(), WORKLOADS);
    for result in &results {
        assert!(number(&result["seconds"]) > 0.0);
        for key in ["launches", "readbacks", "peak_device_bytes"] {
            assert_eq!(result[key].is_u64(), IS_GPU, "{result}");
        }
    }
    assert_eq!(fs::read_dir(dir.path("")).unwrap().count(), 0);

    if IS_GPU {
        const NUM_LAYERS: f64 = 2.0;
        let [generate_1, generate_32, lora_step, ..] = &results[..] else { unreachable!() };
        for decoding in [generate_1, generate_32] {
            assert!(number(&decoding["launches"]) <= 14.0 * NUM_LAYERS + 10.0, "{decoding}");
            assert_eq!(decoding["readbacks"], 1);
        }
        assert_eq!(lora_step["readbacks"], 2);
        let planned_share = number(&lora_step["planned_device_bytes"]) / number(&lora_step["peak_device_bytes"]);
        assert!((0.8..=1.2).contains(&planned_share), "{lora_step}");
    }
}

#[test]
fn work_that_cannot_run_is_refused_before_any_is_done() {
    let dir = TestDir::empty();
    for (args, suggestion) in [("bench lora", "lora-step"), ("bench --shape llama", "llama3-8b")] {
        let output = dir.run(args);
        assert!(output.status == Some(2) && output.stderr.contains(suggestion), "{output:?}");
    }
    dir.run("bench --shape tiny --set model.source=other").assert_refused(&["model.source", "model.precision"]);
    dir.run("bench --shape tiny --set train.batch_size=0").assert_refused(&["train.batch_size", "at least 1"]);
    dir.run("bench --shape tiny --set train.batch_size=9999999").assert_refused(&["train.batch_size", "lower"]);

    let with_8_gb = |args: &str| {
        CommandOutput::capture(dir.command(args).env("TEMPER_MEMORY_GB", "8").env("TEMPER_DEVICE_MEMORY_GB", "8"))
    };
    with_8_gb("bench --shape llama3-8b").assert_refused(&["--shape", "weights", "smaller model"]);
    let plan = with_8_gb("bench lora-step --plan").ok().stdout;
    assert!(plan.starts_with("lora-step") && plan.contains("GB of"), "{plan}");
}

/// The values that a GPU is compared with must be what the CPU computes today.
#[test]
#[ignore = "needs Python"]
fn the_gpu_check_passes_here_and_reports_a_program_that_fails() {
    let dir = TestDir::empty();
    let check = |temper: &str| {
        let mut command = Command::new("python3");
        command.arg("-B").arg(repo_path("scripts/gpu_check/check_gpu.py")).current_dir(dir.path(""));
        command.args(["--temper", temper, "--only", "doctor", "--only", "training"]);
        let status = command.arg("--models").arg(repo_path("models")).output().unwrap().status;
        (status.code(), dir.text("gpu-report.md"))
    };
    let (status, report) = check(env!("CARGO_BIN_EXE_temper"));
    assert!(status == Some(0) && report.contains("Every check passed"), "{report}");
    assert!(report.contains("| grouped products in int4 |") && report.contains("| column physics |"), "{report}");

    let (status, report) = check("absent");
    assert_eq!(status, Some(1));
    assert!(
        report.contains("**Failed: `doctor`, `reinforce in f32`,") && report.contains("`column physics`.**"),
        "{report}"
    );
}
