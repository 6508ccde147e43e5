//! Records as they are published: CF's conventions, absent levels and times, the check of the budgets, and several records
//! in one run.

use temper::physics::{Columns, Model};

use super::arm_record::{ArmRecord, MISSING, Variable};
use super::physics_data::read_array;
use super::*;

/// Ten days.
const NUM_TIMES: u32 = 81;

const SHORT_RUN: &str = "
data.window = 3
model.hidden = 4
train.steps = 2
eval = { leads = 2, long_run = 5 }
";

fn balanced() -> ArmRecord {
    ArmRecord::balanced(NUM_TIMES, 0.0)
}

/// Prepares `record` with a `mapping` into the folder `out`, without held-out data.
fn prepare(dir: &TestDir, record: ArmRecord, mapping: &str, out: &str) -> CommandOutput {
    record.write(dir);
    dir.write("mapping.toml", mapping);
    let flags = "--window 3 --f64 --validation-share 0 --test-share 0";
    dir.run(&format!("physics prepare record.cdf --mapping mapping.toml {flags} --out {out}"))
}

#[track_caller]
fn assert_notes(output: &CommandOutput, text: &str) {
    assert!(output.stderr.contains(text), "`{text}` is not in: {}", output.stderr);
}

#[test]
fn a_flux_that_is_positive_downward_is_turned_over_once() {
    let dir = TestDir::empty();
    prepare(&dir, balanced(), "", "upward").ok();
    let downward = |attribute| {
        move |flux: &mut Variable| {
            flux.multiply(-1.0);
            flux.attributes.push(attribute);
        }
    };
    let record = || {
        balanced()
            .edit("SH", downward(("positive", "Down")))
            .edit("LH", downward(("standard_name", "surface_downward_latent_heat_flux")))
    };
    assert_notes(&prepare(&dir, record(), "", "by_attributes").ok(), "`LH`: reversed");
    prepare(&dir, record(), "sensible = { name = 'SH', sign = -1 }\nlatent = { name = 'LH', scale = -1 }", "mapped")
        .ok();
    // Only its `standard_name` says what this variable holds.
    prepare(&dir, record().edit("LH", |flux| flux.name = "hfls"), "", "found").ok();
    for out in ["by_attributes", "mapped", "found"] {
        assert!(dir.read(&format!("{out}/train.npz")) == dir.read("upward/train.npz"), "{out}");
    }
}

#[test]
fn the_default_fill_value_of_a_packed_variable_is_missing() {
    let dir = TestDir::empty();
    let pack_with_a_hole = |flux: &mut Variable| {
        flux.is_packed = true;
        flux.values[50] = -327.67;
    };
    prepare(&dir, balanced().edit("LH", pack_with_a_hole), "", "data").assert_refused(&["`LH` at time 50", "missing"]);

    let flags = "--skip-missing --window 3 --f64 --validation-share 0 --test-share 0";
    let output = dir.ok(&format!("physics prepare record.cdf {flags} --out data"));
    assert_notes(&output, "missing in 1 of 81 states");
    assert!(
        output.stdout.contains("78 steps in 2 series") && output.stdout.contains("76 windows"),
        "{}",
        output.stdout
    );
    let latent = read_array(&dir, "data/train.npz", "surface").into_iter().skip(1).step_by(3);
    assert!(latent.into_iter().all(|flux| (99.0..=161.0).contains(&flux)));
}

#[test]
fn a_fill_value_that_is_customary_or_declared_as_text_is_missing() {
    let dir = TestDir::empty();
    for name in ["SH", "prec_srf", "s_adv_v"] {
        let record = balanced().edit(name, |variable| variable.values[50] = -999.0);
        prepare(&dir, record, "", "data").assert_refused(&[&format!("`{name}` at time"), "missing"]);
    }
    let declare_as_text = |flux: &mut Variable| {
        flux.is_packed = true;
        flux.attributes.push(("missing_value", "-88"));
        flux.values[50] = -0.88;
    };
    prepare(&dir, balanced().edit("SH", declare_as_text), "", "data").assert_refused(&["`SH` at time 50", "missing"]);
    let with_stored_minus_999 = |flux: &mut Variable| {
        flux.is_packed = true;
        flux.values[50] = -9.99;
    };
    prepare(&dir, balanced().edit("SH", with_stored_minus_999), "", "data").ok();
}

#[test]
fn one_wrong_surface_pressure_puts_no_level_underground() {
    let dir = TestDir::empty();
    let with_first = |first: f64| {
        let mut record = ArmRecord::new(12);
        record.set("p_srf_aver", &["time"], "hPa", |time| if time == 0.0 { first } else { 950.0 });
        record
    };
    prepare(&dir, with_first(950.0), "", "whole").ok();
    prepare(&dir, with_first(-999.0), "", "missing").ok();
    assert!(dir.read("missing/train.npz") == dir.read("whole/train.npz"));
    prepare(&dir, with_first(0.0), "", "zero").assert_refused(&["`p_srf_aver`", "a surface at 0 Pa"]);
}

#[test]
fn no_window_crosses_a_gap_in_the_times() {
    let dir = TestDir::empty();
    let skip_a_day = |times: &mut Variable| {
        for time in &mut times.values[40..] {
            *time += 86_400.0;
        }
    };
    let output = prepare(&dir, balanced().edit("time_offset", skip_a_day), "", "data").ok();
    assert_notes(&output, "a gap of 97200 s before time 40");
    assert!(output.stdout.contains("steps of 10800 s") && output.stdout.contains("77 windows"), "{}", output.stdout);
}

#[test]
fn levels_that_are_wholly_missing_or_underground_are_dropped() {
    let dir = TestDir::empty();
    let short = || ArmRecord::new(12);
    let blank_the_lowest = |profile: &mut Variable| profile.values.chunks_mut(3).for_each(|levels| levels[2] = MISSING);
    let output = prepare(&dir, short().edit("q_adv_v", blank_the_lowest), "", "missing").ok();
    assert_notes(&output, "dropped the level at 900 hPa, wholly missing");
    assert_eq!(read_array(&dir, "missing/train.npz", "pressure"), [600e2, 300e2]);

    let mut on_a_hill = short().edit("s", |s| s.values[2] = MISSING);
    on_a_hill.set("p_srf_aver", &["time"], "hPa", |_| 850.0);
    assert_notes(&prepare(&dir, on_a_hill, "", "hill").ok(), "dropped the level at 900 hPa, underground");
    assert!(max_abs_diff(&read_array(&dir, "hill/train.npz", "layer_mass"), &[400e2 / 9.81, 300e2 / 9.81]) < 1e-9);
}

#[test]
fn a_network_that_has_a_level_underground_is_still_evaluated_and_resumed_with_it() {
    let dir = TestDir::empty();
    let mut record = ArmRecord::new(24);
    record.set("p_srf_aver", &["time"], "hPa", |_| 850.0);
    record.write(&dir);
    dir.write("run.toml", format!("data.train = 'record.cdf'\n{SHORT_RUN}"));
    dir.ok("physics train run.toml --set data.variables.surface_pressure=[] --out run");
    assert!(!dir.ok("physics eval run.toml --model run").stderr.contains("dropped"));
}

#[test]
fn a_network_without_insolation_ignores_that_of_its_host() {
    let dir = TestDir::empty();
    balanced().edit("sw_dn_toa", |flux| flux.values.fill(MISSING)).write(&dir);
    dir.write("run.toml", format!("data.train = 'record.cdf'\n{SHORT_RUN}"));
    dir.ok("physics train run.toml --out blank").assert_warns("goes without `insolation`");
    dir.ok("physics train run.toml --set data.variables.insolation=[] --set train.init=zeros --out none");

    let model = Model::load(dir.path("none")).unwrap();
    let under = |insolation| {
        let columns = Columns::new(&[300.0, 315.0, 330.0], &[0.012, 0.007, 0.002], &[13.0], &[130.0], insolation);
        model.tendencies(columns, 900.0).unwrap()
    };
    assert!(under(&[0.0]).s.iter().any(|&heating| heating != 0.0));
    assert_eq!(under(&[0.0]), under(&[1000.0]));
}

#[test]
fn an_unknown_file_gets_a_mapping_to_fill_in() {
    let dir = TestDir::empty();
    let rename = |q: &mut Variable| {
        q.name = "wmr";
        q.attributes.push(("long_name", "water vapour\nrain = 'T'"));
    };
    balanced().edit("q", rename).edit("prec_srf", |rain| rain.name = "qr").write(&dir);
    let prepare = "physics prepare record.cdf --window 3 --out data";
    dir.run(prepare).assert_refused(&["`q`", "record-mapping.toml", "suitable units: wmr\n"]);
    let template = dir.text("record-mapping.toml");
    assert!(template.contains("wmr(time, lev) [g/kg]: water vapour rain = 'T'\n"), "{template}");
    assert!(template.contains("qr(time) [mm/day]"), "{template}");

    let filled_in = template.replace("# q = \"?\"", "q = 'wmr'");
    dir.write("record-mapping.toml", &filled_in);
    dir.run(prepare).assert_refused(&["record-mapping.toml exists already"]);
    assert_eq!(dir.text("record-mapping.toml"), filled_in);
    dir.ok(&format!("{prepare} --mapping record-mapping.toml"));
}

#[test]
fn a_wrong_sign_or_scale_stops_the_run_with_its_correction() {
    let dir = TestDir::empty();
    assert_notes(&prepare(&dir, balanced(), "", "right").ok(), "close to within 0.");
    let multiplied = |names: &[&str], factor: f64| {
        let mut record = balanced();
        for name in names {
            record = record.edit(name, |variable| variable.multiply(factor));
        }
        record
    };
    let heat: &[&str] = &["s_adv_h", "s_adv_v"];
    let water: &[&str] = &["q_adv_h", "q_adv_v"];
    for (names, factor, expected) in [
        (heat, -1.0, ["the sign of `s_advection` is", "`sign`"]),
        (water, -1.0, ["the sign of `q_advection` is", "`sign`"]),
        (&[heat, water].concat(), -1.0, ["the sign of `s_advection` and `q_advection`", "`sign`"]),
        (&["SH"], -1.0, ["the sign of `sensible`", "upward"]),
        (&["LH"], -1.0, ["the sign of `latent`", "upward"]),
        (&["sw_dn_toa"], -1.0, ["the sign of `insolation`", "downward"]),
        (heat, 1.0 / 24.0, ["the scale of `s_advection`", "`scale = 24`"]),
        (water, -1000.0, ["the sign and scale of `q_advection`", "1/1000"]),
    ] {
        for mapping in ["", "rain = []"] {
            prepare(&dir, multiplied(names, factor), mapping, "wrong").assert_refused(&expected);
        }
    }
    prepare(&dir, multiplied(&["LH"], 1.0 / 28.94), "", "wrong").assert_refused(&["scale of `latent`", "28.94"]);
    prepare(&dir, multiplied(&["LH"], 1.0 / 28.94), "latent = { name = 'LH', scale = 28.94 }", "mended").ok();
    prepare(&dir, multiplied(&["prec_srf"], 24.0), "", "rain").ok().assert_warns("the scale of `rain`");

    multiplied(water, -1.0).write(&dir);
    dir.write("run.toml", format!("data.train = 'record.cdf'\n{SHORT_RUN}"));
    dir.run("physics train run.toml").assert_refused(&["record.cdf", "sign", "data.check_budgets"]);
    assert!(!dir.path("runs").exists());
    dir.ok("physics train run.toml --set data.check_budgets=false");
}

#[test]
fn the_known_error_of_a_published_file_is_corrected_unless_the_mapping_gives_a_scale() {
    let dir = TestDir::empty();
    let published = |title| {
        let mut record = balanced();
        record.title = title;
        for (name, published_name) in [("q_adv_h", "divq"), ("q_adv_v", "vertdivq")] {
            record = record.edit(name, |advection| {
                advection.name = published_name;
                advection.multiply(24.0);
            });
        }
        record
    };
    let mapping = "q_advection = ['divq', 'vertdivq']";
    assert_notes(&prepare(&dir, published("toga_coare_long.nc"), mapping, "known").ok(), "divided by 24");
    prepare(&dir, published("another"), mapping, "other").assert_refused(&["scale", "1/24"]);
    let as_stated = "q_advection = [{ name = 'divq', scale = 1 }, { name = 'vertdivq', scale = 1 }]";
    prepare(&dir, published("toga_coare_long.nc"), as_stated, "other").assert_refused(&["scale", "1/24"]);
}

/// Writes three records: `a.cdf`, `b.cdf` with other levels and a mapping, and `c.cdf` with steps twice as long.
fn three_records() -> TestDir {
    let dir = TestDir::empty();
    dir.write("run.toml", SHORT_RUN);
    ArmRecord::balanced(NUM_TIMES, 0.0).write_as(&dir, "a.cdf");
    ArmRecord::balanced(NUM_TIMES, 1.0)
        .edit("lev", |levels| levels.values = vec![250.0, 550.0, 920.0])
        .edit("q", |q| q.name = "wmr")
        .write_as(&dir, "b.cdf");
    dir.write("b.toml", "q = 'wmr'");
    ArmRecord::balanced(NUM_TIMES, 2.0).edit("time_offset", |times| times.multiply(2.0)).write_as(&dir, "c.cdf");
    dir
}

const A_AND_B: &str = r#"--set 'data.train=["a.cdf", { path = "b.cdf", mapping = "b.toml" }]'"#;

#[test]
fn several_records_train_on_a_common_grid_and_each_gets_a_score() {
    let dir = three_records();
    let output = dir.ok(&format!("physics train run.toml {A_AND_B} --out run"));
    assert_notes(&output, "b.cdf: 3 levels from 920 to 250 hPa are interpolated to 3 levels from 900 to 300 hPa");
    // Each record has 56 steps for training.
    assert_notes(&output, "from 110 windows");
    assert!(output.stdout.contains("On the 11 windows of b:"), "{}", output.stdout);

    let report = dir.json("run/evaluation/evaluation.json");
    let error = |comparison: &Value| number(&comparison["error"]["network"][0]["mean"]);
    let mean_of_records = error(&report["by_record"]["a"]).midpoint(error(&report["by_record"]["b"]));
    assert!((mean_of_records - error(&report["comparison"])).abs() < 1e-12);
    assert_eq!(dir.ok("physics eval run --json").json(), report);
    dir.ok("physics train run/config.toml --resume --set train.steps=3");

    let output = dir.run("physics eval run --set data.test=c.cdf");
    output.assert_refused(&["c.cdf", "21600 s", "`data.test`"]);
    dir.run(r#"physics train run.toml --set 'data.train=["a.cdf", "a.cdf"]' --set data.test=a.cdf"#)
        .assert_refused(&["`data.test`", "also in the train data"]);
}

#[test]
fn the_record_that_is_too_short_for_a_window_is_named() {
    let dir = three_records();
    dir.run(r#"physics train run.toml --set 'data.train=["c.cdf", "a.cdf"]' --set data.window=40"#)
        .assert_refused(&["40 states", "training of `a`"]);
}

#[test]
fn a_record_is_held_out_whole_at_the_longest_time_step() {
    let dir = three_records();
    let output = dir.ok(&format!("physics train run.toml {A_AND_B} --set data.test=c.cdf --out run"));
    assert_notes(&output, "a.cdf: 2 steps are joined into each of 21600 s");
    assert_notes(&output, "train 68 steps in 2 series, validation 12 steps in 2 series, test 80 steps");
    assert_eq!(Model::load(dir.path("run")).unwrap().time_step(), 21_600.0);
}
