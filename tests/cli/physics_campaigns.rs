//! Column physics on published data. These tests need the files that docs/guides/public-data.md names in `data/columns`.

use super::*;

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

const RECORDS: [&str; 3] = ["sgp.cdf", "twpice.cdf", "toga.nc"];

/// Trains with the default settings but for `overrides`, prints the result, and returns its `evaluation.json`.
fn train(dir: &TestDir, overrides: &str, out: &str) -> Value {
    dir.write("defaults.toml", "");
    let output = dir.ok(&format!("physics train defaults.toml {overrides} --out {out}"));
    println!("{out}{}", output.stdout);
    dir.json(&format!("{out}/evaluation/evaluation.json"))
}

#[test]
#[ignore = "needs the three analyses"]
fn long_the_defaults_stay_bounded_and_beat_persistence_on_the_last_30_percent_of_two_records() {
    let dir = TestDir::empty();
    for (validation_share, test_share) in [(0.15, 0.15), (0.0, 0.3)] {
        let shares = format!("--set data.validation_share={validation_share} --set data.test_share={test_share}");
        let mut num_beaten = 0;
        for record in RECORDS {
            let mut beats_persistence = true;
            for seed in 0..3 {
                let overrides = format!("{shares} --set data.train={} --set seed={seed}", published_file(record));
                let report = train(&dir, &overrides, &format!("{record}-{test_share}-{seed}"));
                assert_eq!(report["long_run"]["steps"], 1000);
                let differences = report["comparison"]["network_minus"]["persistence"].as_array().unwrap();
                beats_persistence &= differences.iter().all(|difference| number(&difference["mean"]) < 0.0);
            }
            num_beaten += usize::from(beats_persistence);
        }
        // On the last 15% they do not, as docs/results.md reports.
        assert!(num_beaten >= 2 || test_share < 0.3, "{shares}");
    }
}

#[test]
#[ignore = "needs the three analyses"]
fn long_a_network_of_two_records_beats_advection_alone_on_the_third() {
    let dir = TestDir::empty();
    for held_out in RECORDS {
        let others = RECORDS.into_iter().filter(|&record| record != held_out);
        let paths: Vec<_> = others.map(|record| repo_path("data/columns").join(record)).collect();
        let overrides = format!("--set 'data.train={}' --set data.test={}", json!(paths), published_file(held_out));
        let errors = &train(&dir, &overrides, held_out)["mean_error"];
        assert!(number(&errors["network"][1]) < number(&errors["network_off"][1]), "{errors}");
    }
}

#[test]
#[ignore = "needs the three analyses"]
fn long_each_record_is_stopped_by_a_flipped_sign_and_by_nothing_else() {
    let dir = TestDir::empty();
    let keys = ["s_advection", "q_advection", "sensible", "latent", "insolation"];
    let variables = [
        ["Horizontal_s_Advec Vertical_s_Advec", "Horizontal_q_Advec Vertical_q_Advec", "SH", "LH", "TOA_Ins"],
        ["s_adv_h s_adv_v", "q_adv_h q_adv_v", "SH", "LH", "sw_dn_toa"],
        ["divs vertdivs", "divq vertdivq", "shflx", "lhflx", "SWdn_100mb"],
    ];
    for (record, variables) in RECORDS.into_iter().zip(variables) {
        let prepare = format!("physics prepare {} --out {record}", published_file(record));
        for (key, names) in keys.into_iter().zip(variables) {
            let terms: Vec<String> = names.split(' ').map(|name| format!("{{ name = '{name}', sign = -1 }}")).collect();
            dir.write("flipped.toml", format!("{key} = [{}]", terms.join(", ")));
            dir.run(&format!("{prepare} --mapping flipped.toml")).assert_refused(&[&format!("the sign of `{key}` is")]);
        }
        dir.ok(&prepare);
    }
}
