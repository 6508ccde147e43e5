//! `physics prepare`, and what is said of faulty records.

use std::io::{Cursor, Read, Write};

use netcdf_writer::{NcAttrValue, NcFileBuilder, NcWriteOptions};

use super::*;

struct Variable {
    name: &'static str,
    axes: Vec<&'static str>,
    units: &'static str,
    values: Vec<f64>,
}

/// A made-up record under ARM's names, on 3 levels, top first.
fn write_record(desk: &TestDir, times: u32, edit: impl FnOnce(&mut dyn FnMut(&str, &dyn Fn(&mut Variable)))) {
    let variable = |name, axes: &[&'static str], units, value: &dyn Fn(f64) -> f64| {
        let count = axes.iter().map(|&axis| if axis == "time" { times } else { 3 }).product();
        Variable { name, axes: axes.to_vec(), units, values: (0..count).map(|index| value(f64::from(index))).collect() }
    };
    let mut all = vec![
        variable("time_offset", &["time"], "seconds", &|index| 10_800.0 * index),
        variable("lev", &["lev"], "mb", &|index| 300.0 + 300.0 * index),
        variable("s", &["time", "lev"], "K", &|index| 330.0 - 15.0 * (index % 3.0) + index.sin()),
        variable("T", &["time", "lev"], "degC", &|_| -23.15),
        variable("q", &["time", "lev"], "g/kg", &|index| 2.0 + 5.0 * (index % 3.0) + index.cos()),
    ];
    all.extend(["s_adv_h", "s_adv_v"].map(|name| variable(name, &["time", "lev"], "K/hour", &|_| 0.09)));
    all.extend(["q_adv_h", "q_adv_v"].map(|name| variable(name, &["time", "lev"], "g/kg/hour", &|_| 0.01)));
    all.extend(["SH", "LH", "sw_dn_toa"].map(|name| variable(name, &["time"], "W/m2", &|index| 9.0 * index)));
    edit(&mut |name, change| change(all.iter_mut().find(|variable| variable.name == name).unwrap()));

    let mut file = NcFileBuilder::new();
    let axes = [("time", times.into()), ("lev", 3), ("ilev", 4)]
        .map(|(name, size)| (name, file.add_dimension(name, size).unwrap()));
    for Variable { name, axes: own, units, values } in all {
        let own = Vec::from_iter(own.iter().map(|own| axes.iter().find(|(name, _)| name == own).unwrap().1));
        let id = file.add_variable::<f64>(name, &own).unwrap();
        file.add_variable_attribute(id, "units", NcAttrValue::Chars(units.into())).unwrap();
        file.add_variable_attribute(id, "missing_value", NcAttrValue::Doubles(vec![-9999.0])).unwrap();
        file.write_variable(id, &values).unwrap();
    }
    desk.write("record.cdf", file.to_vec(NcWriteOptions::classic()).unwrap().1);
}

/// `record.cdf` and `shallow.toml`. The waves of three levels are quickly found, even by an unoptimised build.
pub fn write_shallow_column(desk: &TestDir) {
    write_record(desk, 24, |_| ());
    desk.write(
        "shallow.toml",
        "data = { train = 'record.cdf', window = 3, validation_share = 0.2, test_share = 0.2 }
        model = { hidden = 16 }
        train = { batch_size = 3, noise = 0.05, l2 = 1e-5 }
        eval = { leads = 2, long_run = 5 }",
    );
}

fn entry(desk: &TestDir, file: &str, name: &str) -> Vec<u8> {
    let (mut zip, mut bytes) = (zip::ZipArchive::new(Cursor::new(desk.read(file))).unwrap(), Vec::new());
    zip.by_name(&format!("{name}.npy")).unwrap().read_to_end(&mut bytes).unwrap();
    bytes
}

fn array(desk: &TestDir, file: &str, name: &str) -> Vec<f64> {
    npyz::NpyFile::new(&entry(desk, file, name)[..]).unwrap().into_vec().unwrap()
}

#[test]
fn arm_names_are_known_and_windows_are_written_in_si_from_the_surface_up() {
    let desk = TestDir::empty();
    write_record(&desk, 12, |_| ());
    let prepared =
        desk.ok("physics prepare record.cdf --window 3 --f64 --validation-share 0 --test-share 0.3 --out data");
    assert!(
        prepared.stdout.contains("train.npz: 6 windows") && prepared.stdout.contains("test.npz: 3 windows"),
        "{}",
        prepared.stdout
    );
    let initial = array(&desk, "data/train.npz", "initial");
    assert!((initial[0] / 1004.0 - (300.0 + 2f64.sin())).abs() < 1e-4 && (initial[5] - 3e-3).abs() < 1e-9);
    assert!((array(&desk, "data/train.npz", "advection")[0] - 0.18 * 1004.0 / 3600.0).abs() < 1e-8);
    assert!(max_abs_diff(&array(&desk, "data/test.npz", "layer_mass"), &[30_000.0 / 9.81; 3]) < 1e-9);
    assert_eq!(array(&desk, "data/test.npz", "surface")[0], 9.0 * 7.0);

    desk.write("mapping.toml", "temperature = 'T'");
    desk.ok("physics prepare record.cdf --window 3 --f64 --mapping mapping.toml --out heated");
    let expected = 250.0 * (1004.0 + 287.0 * 3f64.ln());
    assert!((array(&desk, "heated/train.npz", "initial")[2] - expected).abs() < 0.1);
    write_record(&desk, 12, |edit| {
        edit("s", &|s| s.name = "unused");
        edit("T", &|own| own.name = "temperature");
    });
    desk.ok("physics prepare record.cdf --window 3 --f64 --units K,g/kg --out found")
        .assert_warns("`data.units` has no effect");
    assert!(desk.read("found/train.npz") == desk.read("heated/train.npz"));
}

#[test]
fn a_faulty_record_is_refused_with_its_variable_and_place() {
    let desk = TestDir::empty();
    let refused = |name: &str, change: &dyn Fn(&mut Variable), parts: &[&str]| {
        write_record(&desk, 12, |edit| edit(name, change));
        desk.run("physics prepare record.cdf --window 3 --out data").assert_refused(parts);
        assert!(!desk.path("data").exists());
    };
    refused("q", &|q| q.values[14] = -9999.0, &["record.cdf, variable `q` at time 4, lev 2", "missing"]);
    refused("LH", &|flux| flux.values[5] = f64::NAN, &["`LH` at time 5", "missing"]);
    refused("SH", &|flux| flux.values[0] = 9.97e36, &["`SH` at time 0", "missing"]);
    refused("s_adv_v", &|own| own.units = "K/fortnight", &["`s_adv_v`", "K/fortnight", "K/day"]);
    refused("q", &|q| q.units = "%", &["`q`", "\"%\"", "kg/kg"]);
    refused("q", &|q| q.units = "kg/kg", &["`q` in column 0 at time 0, level 0", "units"]);
    refused(
        "time_offset",
        &|time| time.values[7..].iter_mut().for_each(|time| *time += 10_800.0),
        &["`time_offset` at time 7", "21600 s"],
    );
    refused("s", &|s| (s.axes, s.values) = (vec!["time", "ilev"], vec![300.0; 48]), &["`s`", "ilev = 4", "lev = 3"]);
    refused("q_adv_v", &|own| (own.axes, own.values) = (vec!["time"], vec![0.0; 12]), &["`q_adv_v`", "lev = 3"]);
    refused("lev", &|levels| levels.values.swap(0, 1), &["`lev`", "sort"]);
    refused("LH", &|flux| flux.name = "latent_flux", &["`latent`", "did you mean `latent_flux`"]);

    refused("lev", &|levels| levels.units = "Pa", &["`lev`", "looks like hPa"]);

    desk.write("mapping.toml", "s = 's'\ntemperature = 'T'");
    desk.run("physics prepare record.cdf --mapping mapping.toml --out data")
        .assert_refused(&["both `s` and `temperature`"]);
    desk.write("mapping.toml", "\nlatnet = 'LH'");
    desk.run("physics prepare record.cdf --mapping mapping.toml --out data")
        .assert_refused(&["line 2", "did you mean `latent`"]);
    write_record(&desk, 12, |_| ());
    let whole = desk.read("record.cdf");
    for length in [0, 3, 100, whole.len() - 20] {
        desk.write("cut.cdf", &whole[..length]);
        desk.run("physics prepare cut.cdf --window 3 --out data").assert_refused(&["cut.cdf", "netCDF"]);
    }
}

#[test]
fn a_faulty_archive_is_refused_with_its_array() {
    let desk = physics::desk();
    write_record(&desk, 12, |_| ());
    desk.ok("physics prepare record.cdf --window 3 --f64 --out data");
    let refused = |changed: &str, bytes: Option<Vec<u8>>, parts: &[&str]| {
        let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
        for name in ["initial", "target", "surface", "advection", "layer_mass", "dt_seconds"] {
            if let Some(bytes) =
                if name == changed { bytes.clone() } else { Some(entry(&desk, "data/train.npz", name)) }
            {
                zip.start_file(format!("{name}.npy"), zip::write::SimpleFileOptions::default()).unwrap();
                zip.write_all(&bytes).unwrap();
            }
        }
        desk.write("bad.npz", zip.finish().unwrap().into_inner());
        desk.run("physics prepare bad.npz --window 3 --out again").assert_refused(parts);
    };
    let mut target = entry(&desk, "data/train.npz", "target");
    refused("surface", None, &["no array `surface`"]);
    refused("surface", Some(target.clone()), &["array `surface`", "[6, 3, 6]", "[6, 2 or 3, 3]"]);
    refused("dt_seconds", Some(target.clone()), &["array `dt_seconds`"]);
    refused("target", Some(target[..300].to_vec()), &["array `target`", "cannot be read"]);
    target.splice(target.len() - 8.., f64::NAN.to_le_bytes());
    refused("target", Some(target), &["array `target` at [5, 2, 5]", "missing"]);
    desk.run("physics train small.toml --set data.test=data/test.npz")
        .assert_refused(&["test.npz", "3 levels", "has 34"]);
}

/// Writes `own.npz` from the prepared `data/train.npz`, as another program would, with these arrays in place of its own.
fn write_archive(desk: &TestDir, replaced: &[(&str, Vec<u8>)]) {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for name in ["initial", "target", "surface", "advection", "layer_mass", "dt_seconds", "source"] {
        let own = replaced.iter().find(|(own, _)| *own == name);
        zip.start_file(format!("{name}.npy"), zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(&own.map_or_else(|| entry(desk, "data/train.npz", name), |(_, bytes)| bytes.clone())).unwrap();
    }
    desk.write("own.npz", zip.finish().unwrap().into_inner());
}

/// A file in NumPy's format, with this type, shape and content.
fn npy(kind: &str, shape: &str, content: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{kind}', 'fortran_order': False, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), content].concat()
}

#[test]
fn sources_may_be_named() {
    let desk = TestDir::empty();
    write_shallow_column(&desk);
    desk.ok("physics prepare record.cdf --window 3 --stride 2 --validation-share 0 --test-share 0 --out data");
    let names = "land".repeat(6) + &"sea\0".repeat(5);
    let wide = Vec::from_iter(names.chars().flat_map(|letter| u32::from(letter).to_le_bytes()));
    for (index, (source, expected)) in [
        (npy("<U4", "(11,)", &wide), &["land", "sea"][..]),
        (npy("|S4", "(11,)", names.as_bytes()), &["land", "sea"]),
        (npy("<U4", "()", &wide[..16]), &["land"]),
    ]
    .into_iter()
    .enumerate()
    {
        write_archive(&desk, &[("source", source)]);
        desk.ok(&format!("physics prepare own.npz --window 3 --out again{index}"));
        desk.ok(&format!("physics train shallow.toml --set train.steps=1 --set data.train=again{index} --out {index}"));
        let found = desk.json(&format!("{index}/evaluation/evaluation.json"));
        assert_eq!(Vec::from_iter(found["one_step"]["r2_by_source"].as_object().unwrap().keys()), expected);
    }
    write_archive(&desk, &[("source", npy("<U4", "(2,)", &wide[..32]))]);
    desk.run("physics prepare own.npz --window 3 --out short")
        .assert_refused(&["array `source`", "2 labels for 11 windows"]);
}

#[test]
fn a_file_that_holds_some_times_twice_is_not_split() {
    let desk = TestDir::empty();
    let repeat_the_start = |variable: &mut Variable| variable.values.copy_within(..9, 27);
    write_record(&desk, 12, |edit| ["s", "q"].into_iter().for_each(|name| edit(name, &repeat_the_start)));
    desk.run("physics prepare record.cdf --window 3 --out data").assert_refused(&["2 of the 2 test steps", "twice"]);
}

#[test]
fn an_archive_that_is_upside_down_or_too_large_is_refused() {
    let desk = TestDir::empty();
    write_record(&desk, 12, |_| ());
    desk.ok("physics prepare record.cdf --window 3 --f64 --out data");
    let reversed = |name, shape| {
        let mut values = array(&desk, "data/train.npz", name);
        values.chunks_mut(3).for_each(<[f64]>::reverse);
        (name, npy("<f8", shape, bytemuck::cast_slice(&values)))
    };
    write_archive(&desk, &[reversed("initial", "(6, 6)"), reversed("target", "(6, 3, 6)")]);
    desk.run("physics prepare own.npz --window 3 --out again").assert_refused(&["own.npz", "from the top down"]);

    write_archive(&desk, &[("target", npy("<f4", "(1000000, 100, 6)", &[]))]);
    let mut command = desk.command("physics prepare own.npz --window 3 --out again");
    CommandOutput::capture(command.env("TEMPER_MEMORY_GB", "3")).assert_refused(&[
        "own.npz",
        "reading a record",
        "3.0 GB",
    ]);
}
