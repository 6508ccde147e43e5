//! `physics train`, `eval` and `waves`.

use super::*;

const SMALL_CONFIG: &str = "
data = { train = 'synthetic', window = 8, stride = 5 }
model = { hidden = 16 }
train = { steps = 120, batch_size = 32, eval_every = 30, checkpoint_every = 7, noise = 0.05, l2 = 1e-5, learning_rate = 0.01, init = 'zeros' }
eval = { leads = 8, long_run = 200 }
";

/// The positions of the two variables in the pairs of `evaluation.json`.
const S: usize = 0;
const Q: usize = 1;

/// Returns a folder with `small.toml`, which learns the synthetic column.
pub fn small_config_dir() -> TestDir {
    let dir = TestDir::empty();
    dir.write("small.toml", SMALL_CONFIG);
    dir
}

/// Returns the lines of a run's `metrics.jsonl` that report a validation.
fn validations(dir: &TestDir, run: &str) -> Vec<Value> {
    let mut lines = json_lines(&dir.text(&format!("{run}/metrics.jsonl")));
    lines.retain(|line| line["score"].is_number());
    lines
}

#[test]
fn a_run_beats_its_baselines_and_is_stable() {
    let dir = small_config_dir();
    assert!(dir.ok("physics train small.toml").stdout.contains("200 steps stay within"));
    let summary = dir.json("runs/small/summary.json");
    assert!(number(&summary["difference"]["high"]) < 0.0, "{summary}");
    assert_eq!(summary["split"], "test");
    assert_eq!(dir.ok("inspect runs/small --json").json()["best_step"], summary["best_step"]);

    let report = dir.json("runs/small/evaluation/evaluation.json");
    assert_beats_baselines(&report);
    assert_summary_has_every_forecast(&summary, &report);
    assert_rain_is_realistic(&report);
    assert_eq!(report["one_step"]["r2_by_source"].as_object().unwrap().len(), 4);
    assert!(number(&report["long_run"]["driest"]) > -1e-5);
    let fields = netcdf_reader::NcFile::open(dir.path("runs/small/evaluation/evaluation.nc")).unwrap();
    assert_eq!(
        fields.read_variable_as_f64("q_error_network").unwrap()[7],
        report["forecasts"]["network"]["error"][7][Q]
    );

    // A second evaluation gives the same report, in a new folder.
    assert_eq!(dir.ok("physics eval runs/small --json").json(), report);
    for plot in ["forecast", "sources", "rain", "sections", "long_run", "response", "waves"] {
        assert!(dir.text(&format!("runs/small/evaluation-2/{plot}.svg")).starts_with("<svg"));
    }
    dir.run("physics eval runs/small --set model.limiter=off").assert_refused(&["model.limiter", "[eval]"]);

    // Under a tight bound on `q`, the long run names the step and the level that break it.
    let long_run = &dir.ok("physics eval runs/small --json --set eval.bounds=[25,0.5]").json()["long_run"];
    let blow_up = &long_run["blow_up"];
    assert_eq!(blow_up["variable"], "q");
    assert_eq!(number(&blow_up["step"]), number(&long_run["steps"]) + 1.0);
    assert!(blow_up["cause"].as_str().unwrap().contains("driven by"), "{blow_up}");
    assert!(number(&blow_up["level"]) < 34.0);
}

fn assert_beats_baselines(report: &Value) {
    for baseline in ["persistence", "time_mean", "network_off"] {
        for variable in [S, Q] {
            let error = |forecast: &str| number(&report["mean_error"][forecast][variable]);
            assert!(error("network") < error(baseline), "{baseline}: {}", report["mean_error"]);
        }
    }
}

fn assert_summary_has_every_forecast(summary: &Value, report: &Value) {
    for forecast in ["network", "linear", "persistence", "time_mean", "network_off"] {
        let is_wanted = |score: &&Value| score["forecast"] == forecast && score["metric"] == "q_error";
        let score = summary["forecasts"].as_array().unwrap().iter().find(is_wanted).unwrap();
        let error = number(&report["mean_error"][forecast][Q]);
        assert!((number(&score["score"]) - error).abs() < 1e-9, "{score}");
        assert!(number(&score["interval"][0]) < error && error < number(&score["interval"][1]), "{score}");
    }
}

fn assert_rain_is_realistic(report: &Value) {
    let estimates = report["one_step"]["rain"].as_array().unwrap();
    let mean_rain = |name: &str| number(&estimates.iter().find(|rain| rain["name"] == name).unwrap()["mean"]);
    assert!((mean_rain("budget") / mean_rain("observed") - 1.0).abs() < 0.01, "{estimates:?}");
    assert!((mean_rain("network") / mean_rain("observed") - 1.0).abs() < 0.2, "{estimates:?}");
}

#[test]
fn a_network_starts_as_the_linear_model_and_says_first_if_it_stays_so() {
    let dir = small_config_dir();
    let train = "physics train small.toml --set data.train=synthetic-coarse --set train.steps=0";
    let stdout = dir.ok(&format!("{train} --set train.init=linear --out linear")).stdout;
    assert!(stdout.trim_start().starts_with("No training step beat step 0"), "{stdout}");
    let report = dir.json("linear/evaluation/evaluation.json");
    let errors = &report["mean_error"];
    assert_eq!(errors["network"], errors["linear"]);
    assert!(number(&errors["linear"][S]) < 0.5 * number(&errors["persistence"][S]), "{errors}");
    assert_eq!(report["long_run"]["steps"], 200);
    assert!(dir.text("linear/report.html").contains("those of the linear model"));

    assert!(dir.ok(&format!("{train} --out zeros")).stdout.contains("untrained weights, which have learned nothing"));
    dir.run(&format!("{train} --set train.init=linear --set model.skip=false")).assert_refused(&["train.init", "skip"]);
}

#[test]
fn the_window_grows_over_half_of_the_run_however_it_is_resumed() {
    let dir = small_config_dir();
    let train = "physics train small.toml --set data.train=synthetic-coarse --out run";
    dir.ok(&format!("{train} --set train.steps=8"));
    dir.ok(&format!("{train} --set train.steps=9 --resume"));
    let mut lines = json_lines(&dir.text("run/metrics.jsonl"));
    lines.retain(|line| line["loss"].is_number());
    assert_eq!(column(&lines, "window"), [3, 5, 7, 8, 8, 8, 8, 8, 8]);
}

#[test]
fn bounds_are_relative_to_each_column() {
    let dir = TestDir::empty();
    physics_data::write_shallow_column(&dir);
    let warmer = |s: &mut arm_record::Variable| s.values.iter_mut().for_each(|value| *value += 80.0);
    arm_record::ArmRecord::new(24).edit("s", warmer).write_as(&dir, "warm.cdf");
    let both = r#"--set 'data.train=["record.cdf", "warm.cdf"]'"#;
    dir.ok(&format!("physics train shallow.toml {both} --set train.steps=0 --set train.init=zeros --out run"));
    let long_run = &dir.json("run/evaluation/evaluation.json")["long_run"];
    assert!(long_run["blow_up"].is_null() && number(&long_run["peak"][S]) < 5.0, "{long_run}");
}

#[test]
fn micro_batches_that_run_side_by_side_give_the_bytes_of_one_thread() {
    let dir = small_config_dir();
    let train =
        "physics train small.toml --set data.train=synthetic-coarse --set train.batch_size=250 --set train.steps=5";
    for threads in [1, 2, 5] {
        dir.ok(&format!("{train} --threads {threads} --out {threads}"));
        assert_eq!(dir.text(&format!("{threads}/metrics.jsonl")), dir.text("1/metrics.jsonl"));
    }
}

#[test]
fn a_plot_overwrites_no_file() {
    let dir = small_config_dir();
    dir.run("physics waves small.toml --plot small.toml").assert_refused(&["small.toml", ".svg"]);

    let blocks = json!({ "s": [[-1e-5, 0], [0, -1e-5]], "q": [[0, 0], [0, 0]] });
    let base = json!({ "SLI": [300, 310], "QT": [10, 5], "density": [1.1, 0.9], "height_center": [500, 2500] });
    dir.write("jacobian.json", json!({ "panes": { "s": blocks, "q": blocks }, "base_state": base }).to_string());
    dir.ok("physics waves jacobian.json --plot waves.svg");
    let first_plot = dir.text("waves.svg");
    assert!(first_plot.starts_with("<svg"));
    dir.run("physics waves jacobian.json --input-levels 1,1 --plot waves.svg").assert_refused(&["waves.svg", "exists"]);
    assert_eq!(dir.text("waves.svg"), first_plot);
}

#[test]
fn splits_that_share_steps_are_refused() {
    let dir = TestDir::empty();
    physics_data::write_shallow_column(&dir);
    dir.ok("physics prepare record.cdf --window 3 --validation-share 0.2 --test-share 0.2 --out data");
    let train = |overrides: &str| dir.run(&format!("physics train shallow.toml --set train.steps=2 {overrides}"));
    train("--set data.validation=data/train.npz").assert_refused(&["`data.validation`", "train data"]);
    let expected = ["`data.test`", "5 of the 5 test steps", "validation data"];
    train("--set data.train=data --set data.test=data/validation.npz").assert_refused(&expected);
}

#[test]
fn steps_that_a_network_has_seen_cannot_be_evaluated_as_a_later_split() {
    let dir = TestDir::empty();
    physics_data::write_shallow_column(&dir);
    dir.ok("physics train shallow.toml --set train.steps=2 --out run");
    dir.ok("physics export run --out exported");
    for network in ["run", "shallow.toml --model exported"] {
        let eval = |flags: &str| dir.run(&format!("physics eval {network} {flags}"));
        eval("--set data.test_share=0.5").assert_refused(&["data.test", "network's train data"]);
        eval("--set data.test_share=0.3").assert_refused(&["data.test", "network's validation data"]);
        eval("--set data.validation_share=0.3 --split validation").assert_refused(&["network's train data"]);
        eval("--set data.test_share=0.1").ok();
        eval("--split train").ok();
    }
}

#[test]
fn without_validation_data_the_scores_are_logged_as_those_of_the_training_split() {
    let dir = TestDir::empty();
    physics_data::write_shallow_column(&dir);
    dir.ok("physics train shallow.toml --set train.steps=2 --set data.validation_share=0 --out run");
    let splits: Vec<Value> = validations(&dir, "run").iter().map(|line| line["split"].clone()).collect();
    assert_eq!(splits, ["train", "train"]);
}

#[test]
fn a_stable_step_is_kept_over_a_more_accurate_one() {
    let dir = small_config_dir();
    let mut stability_decided = false;
    for bound in ["3.8", "4", "4.3"] {
        dir.ok(&format!(
            "physics train small.toml --set train.eval_every=4 --set eval.bounds=[{bound},25] --out {bound}"
        ));
        let mut by_error = validations(&dir, bound);
        by_error.sort_by(|a, b| number(&a["score"]).total_cmp(&number(&b["score"])));
        let best_without_growth =
            by_error.iter().position(|line| line["stable"] == true && line["growing_mode"] == false);
        let best_bounded = by_error.iter().position(|line| line["stable"] == true);
        let best_stable = best_without_growth.or(best_bounded).unwrap_or(0);
        assert_eq!(dir.json(&format!("{bound}/summary.json"))["best_step"], by_error[best_stable]["step"]);
        stability_decided |= best_stable > 0;
    }
    assert!(stability_decided, "under each bound the most accurate step was kept anyway");
}

#[test]
fn a_killed_run_resumes_to_the_same_bytes_on_any_number_of_threads() {
    let dir = small_config_dir();
    dir.ok("physics train small.toml --out unbroken --threads 1");
    let mut child = runs::start(&dir, "physics train small.toml", 40);
    child.kill().unwrap();
    child.wait().unwrap();
    dir.run("physics train small.toml --out stopped --resume --set train.noise=0")
        .assert_refused(&["train.noise", "0.05"]);
    dir.ok("physics train stopped/config.toml --resume --threads 3");
    for file in ["physics.safetensors", "metrics.jsonl", "evaluation/evaluation.json"] {
        assert!(dir.read(&format!("unbroken/{file}")) == dir.read(&format!("stopped/{file}")), "{file} differs");
    }
}

/// Every key that the script of the StableNN-Phys trainer reads.
const STABLENN_PHYS_YAML: &str = "
seed: 3
data: {file: data/train.npz}
model: {hidden_size: 8}
train:
  epochs: 2
  batch_size: 200
  learning_rate: 1e-2
  loss_mode: paper
  paper_model: {hidden_size: 128}
paths: {checkpoint: out/model.pt, training_metrics: out/metrics.json}
";

const EQUIVALENT_TOML: &str = "
seed = 3
data = { train = 'project/data/train.npz', window = 4 }
model = { hidden = 8 }
train = { steps = 10, learning_rate = 0.01, window_growth_steps = 0 }
";

/// Returns a folder with `project`, which is laid out as that trainer's.
pub fn stablenn_phys_dir() -> TestDir {
    let dir = TestDir::empty();
    dir.ok("physics prepare synthetic-coarse --window 4 --stride 3 --compress --out project/data");
    dir.write("project/conf/config.yaml", STABLENN_PHYS_YAML);
    dir
}

#[test]
fn the_config_of_the_original_trainer_runs_as_it_is_and_gets_its_two_files() {
    let dir = stablenn_phys_dir();
    dir.write("same.toml", EQUIVALENT_TOML);
    dir.ok("physics train same.toml --out toml");
    let output = dir.ok("physics train project/conf/config.yaml --out yaml");
    assert!(!output.stderr.contains("no effect"), "{}", output.stderr);
    for file in ["config.toml", "metrics.jsonl"] {
        assert_eq!(dir.text(&format!("yaml/{file}")), dir.text(&format!("toml/{file}")));
    }
    assert!(dir.read("project/out/model.pt") == dir.read("yaml/physics.safetensors"));
    let evaluation = dir.ok("physics eval project/conf/config.yaml --json").json();
    assert_eq!(evaluation, dir.json("yaml/evaluation/evaluation.json"));

    // An epoch has 932 windows.
    let steps = json_lines(&dir.text("yaml/metrics.jsonl"));
    let losses: Vec<f64> = steps.iter().filter_map(|line| line["loss"].as_f64()).collect();
    let epoch_loss = |losses: &[f64]| (200.0 * losses[..4].iter().sum::<f64>() + 132.0 * losses[4]) / 932.0;
    let metrics = dir.json("project/out/metrics.json");
    assert!(max_abs_diff(&numbers(&metrics["loss"]), &[epoch_loss(&losses[..5]), epoch_loss(&losses[5..])]) < 1e-12);
    assert_eq!(metrics["world_size"], 1);
    assert_eq!(metrics["paper_model"], json!({ "hidden_size": 128 }));

    dir.write("project/out/model.pt", "the weights of another program");
    dir.run("physics train project/conf/config.yaml --out again").assert_refused(&["paths.checkpoint", "model.pt"]);
}

#[test]
fn keys_of_a_yaml_config_that_nothing_reads_are_listed() {
    let dir = TestDir::empty();
    dir.write("run.yaml", "data: {train: synthetic-coarse, root: data}\ntrain: {steps: 0, lr: 1e-3}");
    dir.ok("physics train run.yaml").assert_warns("no effect: data.root, train.lr");
}

#[test]
fn invalid_settings_are_refused_by_key() {
    let dir = small_config_dir();
    for (assignment, expected) in [
        ("model.hiden=4", ["model.hiden", "did you mean `hidden`"]),
        ("train.loss=huber", ["train.loss", "raw_mad"]),
        ("data.test_share=0.9", ["data.validation_share", "together"]),
        ("data.window=400", ["400 states", "337"]),
        ("model.input_levels=[35,1]", ["model.input_levels", "34 levels"]),
        ("data.train=absent.nc", ["absent.nc", "no such file"]),
    ] {
        dir.run(&format!("physics train small.toml --set {assignment}")).assert_refused(&expected);
    }
    assert!(!dir.path("runs").exists());
}

#[test]
fn other_commands_recognise_a_physics_config() {
    let dir = small_config_dir();
    dir.run("train small.toml").assert_refused(&["temper physics train"]);
    assert_eq!(dir.ok("inspect small.toml --json").json()["rows"]["test"], 4 * 14);
    dir.run("physics eval small.toml").assert_refused(&["--model"]);
}

#[test]
fn a_run_that_diverges_fails() {
    let output = small_config_dir().run("physics train small.toml --set train.learning_rate=1e6 --set data.window=50");
    output.assert_fails(1, &["not finite"]);
}
