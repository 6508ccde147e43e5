//! `physics train`, `eval` and `waves`. The `long` tests need the files that docs/guides/public-data.md names in
//! `data/columns`.

use super::*;

const SMALL_CONFIG: &str = "
data = { train = 'synthetic', window = 8, stride = 5 }
model = { hidden = 16 }
train = { steps = 120, batch_size = 32, eval_every = 30, checkpoint_every = 7, noise = 0.05, l2 = 1e-5 }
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

fn assert_rain_is_realistic(report: &Value) {
    let estimates = report["one_step"]["rain"].as_array().unwrap();
    let mean_rain = |name: &str| number(&estimates.iter().find(|rain| rain["name"] == name).unwrap()["mean"]);
    assert!((mean_rain("budget") / mean_rain("observed") - 1.0).abs() < 0.01, "{estimates:?}");
    assert!((mean_rain("network") / mean_rain("observed") - 1.0).abs() < 0.2, "{estimates:?}");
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
        let best_stable = by_error.iter().position(|line| line["stable"] == true).unwrap_or(0);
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

/// Every key that the script of the StableNN-Phys trainer reads, with Temper's own `data.window`.
const STABLENN_PHYS_YAML: &str = "
seed: 3
data: {file: data/train.npz, window: 4}
model: {hidden_size: 8}
train:
  epochs: 2
  batch_size: 500
  learning_rate: 1e-3
  loss_mode: paper
  paper_model: {hidden_size: 128}
paths: {checkpoint: out/model.pt, training_metrics: out/metrics.json}
";

/// The same run with the other names that the manual shows, and a key that only looks like one of Temper's.
const ALIASED_YAML: &str = "
format_version: 1
seed: 3
data: {root: data/train.npz, window: 4}
model: {hidden: 8, hidden_dim: 64}
train: {epochs: 2, batch_size: 500, lr: 1e-3}
";

const EQUIVALENT_TOML: &str = "
seed = 3
data = { train = 'data/train.npz', window = 4 }
model = { hidden = 8 }
train = { steps = 4, batch_size = 500, learning_rate = 0.001 }
";

#[test]
fn a_yaml_config_gives_the_same_run_as_toml() {
    let dir = TestDir::empty();
    dir.ok("physics prepare synthetic --window 4 --stride 3 --compress --out data");
    dir.write("same.toml", EQUIVALENT_TOML);
    dir.ok("physics train same.toml --out toml");
    for (name, yaml, ignored_keys) in [
        ("trainer", STABLENN_PHYS_YAML, "train.paper_model, paths.checkpoint, paths.training_metrics"),
        ("aliased", ALIASED_YAML, "model.hidden_dim"),
    ] {
        dir.write(&format!("{name}.yaml"), yaml);
        dir.ok(&format!("physics train {name}.yaml --out {name}")).assert_warns(&format!("no effect: {ignored_keys}"));
        for file in ["config.toml", "metrics.jsonl"] {
            assert_eq!(dir.text(&format!("{name}/{file}")), dir.text(&format!("toml/{file}")), "{name}");
        }
    }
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

fn published_file(name: &str) -> String {
    quoted_repo_path(&format!("data/columns/{name}"))
}

/// Asserts that `found` rounds to `expected`, whose last digit is worth `precision`.
#[track_caller]
fn assert_rounds_to(found: &Value, expected: f64, precision: f64) {
    assert!((number(found) - expected).abs() <= precision / 2.0, "{found} against {expected}");
}

#[test]
#[ignore = "needs the published Jacobian"]
fn long_the_published_jacobian_has_its_growth_rates() {
    let dir = TestDir::empty();
    let path = published_file("nn_NNAll_20.json");
    let waves = |flags: &str| dir.ok(&format!("physics waves {path} --json {flags}")).json();

    let all_inputs = waves("");
    assert_rounds_to(&all_inputs["wave"]["growth_per_day"], 1.360, 1e-3);
    assert_rounds_to(&all_inputs["wave"]["speed"], 44.9, 0.1);
    assert_rounds_to(&all_inputs["column_growth_per_day"], 0.028, 1e-3);
    let lower_inputs = waves("--input-levels 19,15");
    assert_rounds_to(&lower_inputs["wave"]["growth_per_day"], 0.0018, 1e-4);
    assert_rounds_to(&lower_inputs["stationary"]["growth_per_day"], 0.678, 1e-3);
    let no_inputs = waves("--input-levels 0,0");
    assert_rounds_to(&no_inputs["wave"]["growth_per_day"], 0.0, 1e-9);
    assert_rounds_to(&no_inputs["highest_speed"], 101.10, 0.01);
}

/// A forecast error in K and g/kg.
#[derive(Debug, Default)]
struct MeanError {
    s: f64,
    q: f64,
}

/// Trains on one ARM site with three seeds, and returns the mean test error. Long windows must give stable networks.
fn arm_test_error(dir: &TestDir, site: &str, window: usize) -> MeanError {
    const NUM_SEEDS: u32 = 3;
    let config = quoted_repo_path("configs/physics-arm.toml");
    let file = published_file(&format!("{site}.cdf"));
    let mut mean = MeanError::default();
    for seed in 0..NUM_SEEDS {
        let out = format!("{site}-{window}-{seed}");
        let overrides = format!("--set data.train={file} --set data.window={window} --set seed={seed}");
        dir.ok(&format!("physics train {config} {overrides} --out {out}"));
        let report = dir.json(&format!("{out}/evaluation/evaluation.json"));
        println!("{out}: {} {} r2 {}", report["mean_error"], report["long_run"], report["one_step"]["r2"]);
        if window > 2 {
            assert_eq!(report["long_run"]["steps"], 1000);
        }
        mean.s += number(&report["mean_error"]["network"][S]) / f64::from(NUM_SEEDS);
        mean.q += number(&report["mean_error"]["network"][Q]) / f64::from(NUM_SEEDS);
    }
    mean
}

#[test]
#[ignore = "needs ARM's analyses"]
fn long_windows_make_arm_columns_accurate_and_stable() {
    let dir = TestDir::empty();
    let long = arm_test_error(&dir, "sgp", 20);
    let short = arm_test_error(&dir, "sgp", 2);
    let twpice = arm_test_error(&dir, "twpice", 20);
    println!("SGP {long:.3?}; window 2 {short:.3?}; TWP-ICE {twpice:.3?}");
    assert!(long.s <= 1.25 && long.q <= 0.5);
    assert!(long.s <= 0.8 * short.s && long.q <= 0.8 * short.q);
}
