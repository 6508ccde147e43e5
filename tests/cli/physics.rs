//! `physics train`, `eval` and `waves`. The `long` tests need the files that docs/physics-data.md names in `data/columns`.

use super::*;

const SMALL: &str = "
data = { train = 'synthetic', window = 8, stride = 5 }
model = { hidden = 16 }
train = { steps = 120, batch_size = 32, eval_every = 30, checkpoint_every = 7, noise = 0.05, l2 = 1e-5 }
eval = { leads = 8, long_run = 200 }
";

pub fn desk() -> TestDir {
    let desk = TestDir::empty();
    desk.write("small.toml", SMALL);
    desk
}

#[test]
fn a_run_beats_its_baselines_and_is_stable() {
    let desk = desk();
    assert!(desk.ok("physics train small.toml").stdout.contains("200 steps stay within"));
    let (summary, found) = (desk.json("runs/small/summary.json"), desk.json("runs/small/evaluation/evaluation.json"));
    assert!(number(&summary["difference"]["high"]) < 0.0 && summary["split"] == "test", "{summary}");
    for (other, variable) in
        ["persistence", "time_mean", "network_off"].into_iter().flat_map(|other| [(other, 0), (other, 1)])
    {
        assert!(
            number(&found["mean_error"]["network"][variable]) < number(&found["mean_error"][other][variable]),
            "{other}"
        );
    }
    let [network, budget, observed] = [0, 1, 2].map(|kind| number(&found["one_step"]["rain"][kind]["mean"]));
    assert!(
        (budget / observed - 1.0).abs() < 0.01 && (network / observed - 1.0).abs() < 0.2,
        "{network} {budget} {observed}"
    );
    assert_eq!(found["one_step"]["r2_by_source"].as_object().unwrap().len(), 4);
    assert!(number(&found["long_run"]["driest"]) > -1e-5);

    assert_eq!(desk.ok("physics eval runs/small --json").json(), found);
    for plot in ["forecast", "sources", "rain", "sections", "long_run", "response", "waves"] {
        assert!(desk.text(&format!("runs/small/evaluation-2/{plot}.svg")).starts_with("<svg"));
    }
    let file = netcdf_reader::NcFile::open(desk.path("runs/small/evaluation/evaluation.nc")).unwrap();
    assert_eq!(file.read_variable_as_f64("q_error_network").unwrap()[7], found["forecasts"]["network"]["error"][7][1]);
    assert_eq!(desk.ok("inspect runs/small --json").json()["best_step"], summary["best_step"]);

    desk.run("physics eval runs/small --set model.limiter=off").assert_refused(&["model.limiter", "[eval]"]);

    let tight = desk.ok("physics eval runs/small --json --set eval.bounds=[25,0.5]").json();
    let end = &tight["long_run"]["blow_up"];
    assert!(end["variable"] == "q" && number(&end["step"]) == number(&tight["long_run"]["steps"]) + 1.0, "{end}");
    assert!(end["cause"].as_str().unwrap().contains("driven by") && number(&end["level"]) < 34.0);
}

#[test]
fn a_plot_replaces_no_file() {
    let desk = desk();
    desk.run("physics waves small.toml --plot small.toml").assert_refused(&["small.toml", ".svg"]);

    let blocks = json!({ "s": [[-1e-5, 0], [0, -1e-5]], "q": [[0, 0], [0, 0]] });
    let base = json!({ "SLI": [300, 310], "QT": [10, 5], "density": [1.1, 0.9], "height_center": [500, 2500] });
    desk.write("jacobian.json", json!({ "panes": { "s": blocks, "q": blocks }, "base_state": base }).to_string());
    desk.ok("physics waves jacobian.json --plot waves.svg");
    let first = desk.text("waves.svg");
    desk.run("physics waves jacobian.json --input-levels 1,1 --plot waves.svg")
        .assert_refused(&["waves.svg", "exists"]);
    assert!(first.starts_with("<svg") && desk.text("waves.svg") == first);
}

#[test]
fn no_step_stands_in_two_splits() {
    let desk = TestDir::empty();
    physics_data::write_shallow_column(&desk);
    desk.ok("physics prepare record.cdf --window 3 --validation-share 0.2 --test-share 0.2 --out data");
    let train = "physics train shallow.toml --set train.steps=2";
    desk.run(&format!("{train} --set data.validation=data/train.npz"))
        .assert_refused(&["`data.validation`", "train data"]);
    desk.run(&format!("{train} --set data.train=data --set data.test=data/validation.npz")).assert_refused(&[
        "`data.test`",
        "5 of the 5 test steps",
        "validation data",
    ]);

    desk.ok(&format!("{train} --out run"));
    desk.ok("physics export run --out exported");
    for network in ["run", "shallow.toml --model exported"] {
        let eval = |keys: &str| desk.run(&format!("physics eval {network} {keys}"));
        eval("--set data.test_share=0.5").assert_refused(&["data.test", "network's train data"]);
        eval("--set data.test_share=0.3").assert_refused(&["data.test", "network's validation data"]);
        eval("--set data.validation_share=0.3 --split validation").assert_refused(&["network's train data"]);
        eval("--set data.test_share=0.1").ok();
        eval("--split train").ok();
    }
}

#[test]
fn training_windows_that_pick_the_step_are_logged_as_such() {
    let desk = TestDir::empty();
    physics_data::write_shallow_column(&desk);
    desk.ok("physics train shallow.toml --set train.steps=2 --set data.validation_share=0 --out run");
    let lines = json_lines(&desk.text("run/metrics.jsonl"));
    let judged = Vec::from_iter(lines.iter().filter(|line| line["score"].is_number()).map(|line| &line["split"]));
    assert_eq!(judged, ["train", "train"]);
}

#[test]
fn a_stable_step_is_kept_over_a_more_accurate_one() {
    let desk = desk();
    let overrules = [3.8, 4.0, 4.3].map(|bound| {
        desk.ok(&format!(
            "physics train small.toml --set train.eval_every=4 --set eval.bounds=[{bound},25] --out {bound}"
        ));
        let mut lines = json_lines(&desk.text(&format!("{bound}/metrics.jsonl")));
        lines.retain(|line| line["score"].is_number());
        lines.sort_by(|a, b| number(&a["score"]).total_cmp(&number(&b["score"])));
        let kept = lines.iter().position(|line| line["stable"] == true).unwrap_or(0);
        assert_eq!(desk.json(&format!("{bound}/summary.json"))["best_step"], lines[kept]["step"]);
        kept > 0
    });
    assert!(overrules.contains(&true));
}

#[test]
fn a_killed_run_resumes_to_the_same_bytes_on_any_threads() {
    let desk = desk();
    desk.ok("physics train small.toml --out whole --threads 1");
    let mut child = runs::start(&desk, "physics train small.toml", 40);
    child.kill().and_then(|()| child.wait()).unwrap();
    desk.run("physics train small.toml --out stopped --resume --set train.noise=0")
        .assert_refused(&["train.noise", "0.05"]);
    desk.ok("physics train stopped/config.toml --resume --threads 3");
    for file in ["physics.safetensors", "metrics.jsonl", "evaluation/evaluation.json"] {
        assert!(desk.read(&format!("whole/{file}")) == desk.read(&format!("stopped/{file}")), "{file}");
    }
}

#[test]
fn the_trainers_yaml_gives_the_same_run_as_toml() {
    let desk = desk();
    desk.ok("physics prepare synthetic --window 4 --stride 3 --compress --out data");
    desk.write(
        "config.yaml",
        "format_version: 1\nseed: 3\ndata: {root: data, window: 4}\nmodel:\n  hidden_size: 8\npaper_model: {hidden_size: 128, rollout_steps: 7}\n\
         train:\n  epochs: 2\n  batch_size: 500\n  lr: 1e-3\n  loss_mode: paper\n  num_workers: 0\n",
    );
    desk.ok("physics train config.yaml --out yaml")
        .assert_warns("effect: paper_model.hidden_size, paper_model.rollout_steps, train.num_workers");
    desk.write(
        "same.toml",
        "seed = 3\ndata = { train = 'data', window = 4 }\nmodel.hidden = 8\n\
         train = { steps = 6, batch_size = 500, learning_rate = 0.001 }",
    );
    desk.ok("physics train same.toml --out toml");
    assert_eq!(desk.text("yaml/config.toml"), desk.text("toml/config.toml"));
    assert_eq!(desk.text("yaml/metrics.jsonl"), desk.text("toml/metrics.jsonl"));
}

#[test]
fn wrong_settings_are_refused_by_key() {
    let desk = desk();
    for (key, parts) in [
        ("model.hiden=4", &["model.hiden", "did you mean `hidden`"][..]),
        ("train.loss=huber", &["train.loss", "raw_mad"]),
        ("data.test_share=0.9", &["data.validation_share", "together"]),
        ("data.window=400", &["400 states", "337"]),
        ("model.input_levels=[35,1]", &["model.input_levels", "34 levels"]),
        ("data.train=absent.nc", &["absent.nc", "no such file"]),
    ] {
        desk.run(&format!("physics train small.toml --set {key}")).assert_refused(parts);
    }
    assert!(!desk.path("runs").exists());
    desk.run("train small.toml").assert_refused(&["temper physics train"]);
    assert_eq!(desk.ok("inspect small.toml --json").json()["rows"]["test"], 4 * 14);
    desk.run("physics eval small.toml").assert_refused(&["--model"]);
    desk.run("physics train small.toml --set train.learning_rate=1e6 --set data.window=50")
        .assert_fails(1, &["not finite"]);
}

fn published(name: &str) -> String {
    quoted_repo_path(&format!("data/columns/{name}"))
}

#[test]
#[ignore = "needs the published Jacobian"]
fn long_the_published_jacobian_has_its_growth_rates() {
    let (desk, path) = (TestDir::empty(), published("nn_NNAll_20.json"));
    let near =
        |found: &Value, expected: f64, digit: f64| assert!((number(found) - expected).abs() <= digit / 2.0, "{found}");
    let full = desk.ok(&format!("physics waves {path} --json")).json();
    near(&full["wave"]["growth_per_day"], 1.360, 1e-3);
    near(&full["wave"]["speed"], 44.9, 0.1);
    near(&full["column_growth_per_day"], 0.028, 1e-3);
    let lower = desk.ok(&format!("physics waves {path} --json --input-levels 19,15")).json();
    near(&lower["wave"]["growth_per_day"], 0.0018, 1e-4);
    near(&lower["stationary"]["growth_per_day"], 0.678, 1e-3);
    let none = desk.ok(&format!("physics waves {path} --json --input-levels 0,0")).json();
    near(&none["wave"]["growth_per_day"], 0.0, 1e-9);
    near(&none["highest_speed"], 101.10, 0.01);
}

#[test]
#[ignore = "needs ARM's analyses"]
fn long_windows_make_arm_columns_accurate_and_stable() {
    let (desk, config) = (TestDir::empty(), quoted_repo_path("configs/physics-arm.toml"));
    let errors = |site: &str, window: usize| {
        let runs = [0, 1, 2].map(|seed| {
            let (file, out) = (published(&format!("{site}.cdf")), format!("{site}-{window}-{seed}"));
            desk.ok(&format!("physics train {config} --set data.train={file} --set data.window={window} --set seed={seed} --out {out}"));
            let found = desk.json(&format!("{out}/evaluation/evaluation.json"));
            println!("{out}: {} {} r2 {}", found["mean_error"], found["long_run"], found["one_step"]["r2"]);
            assert!(window == 2 || found["long_run"]["steps"] == 1000);
            numbers(&found["mean_error"]["network"])
        });
        [0, 1].map(|variable| runs.iter().map(|run| run[variable]).sum::<f64>() / 3.0)
    };
    let ([s, q], [short_s, short_q], twpice) = (errors("sgp", 20), errors("sgp", 2), errors("twpice", 20));
    println!("SGP {s:.3} K, {q:.3} g/kg; window 2 {short_s:.3}, {short_q:.3}; TWP-ICE {twpice:.3?}");
    assert!(s <= 1.25 && q <= 0.5 && s <= 0.8 * short_s && q <= 0.8 * short_q);
}
