//! `physics prepare`, and the errors for invalid records.

use std::io::{Cursor, Read, Write};

use super::arm_record::{ArmRecord, NUM_LEVELS, Variable};
use super::*;

/// Writes `record.cdf` and `shallow.toml`. The waves of three levels are quickly found, even by an unoptimised build.
pub fn write_shallow_column(dir: &TestDir) {
    ArmRecord::new(24).write(dir);
    dir.write(
        "shallow.toml",
        "data = { train = 'record.cdf', window = 3, validation_share = 0.2, test_share = 0.2 }
        model = { hidden = 16 }
        train = { batch_size = 3, noise = 0.05, l2 = 1e-5 }
        eval = { leads = 2, long_run = 5 }",
    );
}

/// Returns the `.npy` bytes of one array in an `.npz` file.
fn read_npy(dir: &TestDir, file: &str, name: &str) -> Vec<u8> {
    let mut zip = zip::ZipArchive::new(Cursor::new(dir.read(file))).unwrap();
    let mut bytes = Vec::new();
    zip.by_name(&format!("{name}.npy")).unwrap().read_to_end(&mut bytes).unwrap();
    bytes
}

pub fn read_array(dir: &TestDir, file: &str, name: &str) -> Vec<f64> {
    npyz::NpyFile::new(&read_npy(dir, file, name)[..]).unwrap().into_vec().unwrap()
}

/// Returns the `.npy` bytes of an array with this type, shape and content.
fn encode_npy(dtype: &str, shape: &str, content: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), content].concat()
}

/// An `.npz` file as another program would write it: without Temper's version and without pressures.
struct ForeignArchive {
    arrays: Vec<(&'static str, Vec<u8>)>,
}

impl ForeignArchive {
    /// Starts from the arrays of the prepared `data/train.npz`.
    fn from_prepared(dir: &TestDir) -> Self {
        let names = ["initial", "target", "surface", "advection", "layer_mass", "dt_seconds", "source"];
        Self { arrays: names.into_iter().map(|name| (name, read_npy(dir, "data/train.npz", name))).collect() }
    }

    fn without(mut self, name: &str) -> Self {
        self.arrays.retain(|(other, _)| *other != name);
        self
    }

    fn with(self, name: &'static str, npy: Vec<u8>) -> Self {
        let mut archive = self.without(name);
        archive.arrays.push((name, npy));
        archive
    }

    /// Writes `foreign.npz`.
    fn write(self, dir: &TestDir) {
        let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
        for (name, npy) in self.arrays {
            zip.start_file(format!("{name}.npy"), zip::write::SimpleFileOptions::default()).unwrap();
            zip.write_all(&npy).unwrap();
        }
        dir.write("foreign.npz", zip.finish().unwrap().into_inner());
    }
}

#[test]
fn arm_names_are_known_and_windows_are_written_in_si_from_the_surface_up() {
    let dir = TestDir::empty();
    ArmRecord::new(12).write(&dir);
    let stdout =
        dir.ok("physics prepare record.cdf --window 3 --f64 --validation-share 0 --test-share 0.3 --out data").stdout;
    assert!(stdout.contains("train.npz: 6 windows"), "{stdout}");
    assert!(stdout.contains("test.npz: 3 windows"), "{stdout}");

    let initial = read_array(&dir, "data/train.npz", "initial");
    let lowest_s = initial[0];
    let highest_q = initial[5];
    assert!((lowest_s / 1004.0 - (300.0 + 2f64.sin())).abs() < 1e-4);
    assert!((highest_q - 3e-3).abs() < 1e-9);
    assert!((read_array(&dir, "data/train.npz", "advection")[0] - 0.18 * 1004.0 / 3600.0).abs() < 1e-8);
    assert!(max_abs_diff(&read_array(&dir, "data/test.npz", "layer_mass"), &[30_000.0 / 9.81; 3]) < 1e-9);
    assert_eq!(read_array(&dir, "data/test.npz", "surface")[0], 9.0 * 7.0);
}

#[test]
fn a_temperature_is_converted_to_static_energy() {
    let dir = TestDir::empty();
    ArmRecord::new(12).write(&dir);
    dir.write("mapping.toml", "temperature = 'T'");
    dir.ok("physics prepare record.cdf --window 3 --f64 --mapping mapping.toml --out mapped");
    let highest_s = read_array(&dir, "mapped/train.npz", "initial")[2];
    assert!((highest_s - 250.0 * (1004.0 + 287.0 * 3f64.ln())).abs() < 0.1);

    // A file without `s` needs no mapping if the variable has the key's name.
    ArmRecord::new(12).edit("s", |s| s.name = "unused").edit("T", |t| t.name = "temperature").write(&dir);
    dir.ok("physics prepare record.cdf --window 3 --f64 --units K,g/kg --out found")
        .assert_warns("`data.units` has no effect");
    assert!(dir.read("found/train.npz") == dir.read("mapped/train.npz"));
}

#[test]
fn an_invalid_record_is_refused_with_its_variable_and_position() {
    let dir = TestDir::empty();
    let assert_refused = |name: &str, change: fn(&mut Variable), expected: &[&str]| {
        ArmRecord::new(12).edit(name, change).write(&dir);
        dir.run("physics prepare record.cdf --window 3 --out data").assert_refused(expected);
        assert!(!dir.path("data").exists());
    };
    assert_refused("q", |q| q.values[14] = -9999.0, &["record.cdf, variable `q` at time 4, lev 2", "missing"]);
    assert_refused("LH", |flux| flux.values[5] = f64::NAN, &["`LH` at time 5", "missing"]);
    assert_refused("SH", |flux| flux.values[0] = 9.97e36, &["`SH` at time 0", "missing"]);
    assert_refused("s_adv_v", |advection| advection.units = "K/fortnight", &["`s_adv_v`", "K/fortnight", "K/day"]);
    assert_refused("q", |q| q.units = "%", &["`q`", "\"%\"", "kg/kg"]);
    assert_refused("q", |q| q.units = "kg/kg", &["`q` in column 0 at time 0, level 0", "units"]);
    assert_refused("lev", |levels| levels.values.swap(0, 1), &["`lev`", "sort"]);
    assert_refused("lev", |levels| levels.units = "Pa", &["`lev`", "looks like hPa"]);
    assert_refused("LH", |flux| flux.name = "latent_flux", &["`latent`", "did you mean `latent_flux`"]);

    assert_refused("SH", |flux| flux.units = "J m**-2", &["`SH`", "is a rate", "units = \"J m**-2/hour\""]);
    assert_refused("s", |s| s.values.reverse(), &["`s`", "falls by 30 K with height", "`temperature`"]);

    assert_refused("time_offset", |times| times.values.reverse(), &["`time_offset`", "run backwards"]);
    assert_refused("time_offset", |times| times.values[7] += 1800.0, &["`time_offset` at time 7", "12600 s"]);
    let put_on_interfaces = |variable: &mut Variable| {
        variable.dims = vec!["time", "ilev"];
        variable.values = vec![300.0; 48];
    };
    assert_refused("s", put_on_interfaces, &["`s`", "ilev = 4", "lev = 3"]);
    let drop_the_levels = |variable: &mut Variable| {
        variable.dims = vec!["time"];
        variable.values = vec![0.0; 12];
    };
    assert_refused("q_adv_v", drop_the_levels, &["`q_adv_v`", "lev = 3"]);
}

#[test]
fn an_invalid_mapping_is_refused() {
    let dir = TestDir::empty();
    ArmRecord::new(12).write(&dir);
    let prepare = "physics prepare record.cdf --mapping mapping.toml --out data";
    dir.write("mapping.toml", "s = 's'\ntemperature = 'T'");
    dir.run(prepare).assert_refused(&["both `s` and `temperature`"]);
    dir.write("mapping.toml", "\nlatnet = 'LH'");
    dir.run(prepare).assert_refused(&["line 2", "did you mean `latent`"]);
}

#[test]
fn a_truncated_netcdf_file_is_refused() {
    let dir = TestDir::empty();
    ArmRecord::new(12).write(&dir);
    let whole = dir.read("record.cdf");
    for length in [0, 3, 100, whole.len() - 20] {
        dir.write("cut.cdf", &whole[..length]);
        dir.run("physics prepare cut.cdf --window 3 --out data").assert_refused(&["cut.cdf", "netCDF"]);
    }
}

#[test]
fn an_invalid_archive_is_refused_with_its_array() {
    let dir = physics::small_config_dir();
    ArmRecord::new(12).write(&dir);
    dir.ok("physics prepare record.cdf --window 3 --f64 --out data");
    let valid = || ForeignArchive::from_prepared(&dir);
    let assert_refused = |archive: ForeignArchive, expected: &[&str]| {
        archive.write(&dir);
        dir.run("physics prepare foreign.npz --window 3 --out again").assert_refused(expected);
    };
    let mut target = read_npy(&dir, "data/train.npz", "target");
    assert_refused(valid().without("surface"), &["no array `surface`"]);
    assert_refused(valid().with("surface", target.clone()), &["array `surface`", "[6, 3, 6]", "[6, 2 or 3, 3]"]);
    assert_refused(valid().with("dt_seconds", target.clone()), &["array `dt_seconds`"]);
    assert_refused(valid().with("target", target[..300].to_vec()), &["array `target`", "cannot be read"]);
    target.splice(target.len() - 8.., f64::NAN.to_le_bytes());
    assert_refused(valid().with("target", target), &["array `target` at [5, 2, 5]", "missing"]);

    let output = dir.run("physics train small.toml --set data.test=data/test.npz");
    output.assert_refused(&["test.npz", "3 levels", "has 34", "too little"]);
}

#[test]
fn sources_may_be_named() {
    let dir = TestDir::empty();
    write_shallow_column(&dir);
    dir.ok("physics prepare record.cdf --window 3 --stride 2 --validation-share 0 --test-share 0 --out data");
    let names = "land".repeat(6) + &"sea\0".repeat(5);
    let utf32: Vec<u8> = names.chars().flat_map(|letter| u32::from(letter).to_le_bytes()).collect();
    for (case, source, expected) in [
        ("unicode", encode_npy("<U4", "(11,)", &utf32), vec!["land", "sea"]),
        ("bytes", encode_npy("|S4", "(11,)", names.as_bytes()), vec!["land", "sea"]),
        ("scalar", encode_npy("<U4", "()", &utf32[..16]), vec!["land"]),
    ] {
        ForeignArchive::from_prepared(&dir).with("source", source).write(&dir);
        dir.ok(&format!("physics prepare foreign.npz --window 3 --out data-{case}"));
        dir.ok(&format!("physics train shallow.toml --set train.steps=1 --set data.train=data-{case} --out {case}"));
        let report = dir.json(&format!("{case}/evaluation/evaluation.json"));
        let sources: Vec<&String> = report["one_step"]["r2_by_source"].as_object().unwrap().keys().collect();
        assert_eq!(sources, expected);
    }

    ForeignArchive::from_prepared(&dir).with("source", encode_npy("<U4", "(2,)", &utf32[..32])).write(&dir);
    let output = dir.run("physics prepare foreign.npz --window 3 --out short");
    output.assert_refused(&["array `source`", "2 labels for 11 windows"]);
}

#[test]
fn a_file_that_holds_some_times_twice_is_not_split() {
    let dir = TestDir::empty();
    let repeat_the_start = |variable: &mut Variable| variable.values.copy_within(..9, 27);
    ArmRecord::new(12).edit("s", repeat_the_start).edit("q", repeat_the_start).write(&dir);
    dir.run("physics prepare record.cdf --window 3 --out data").assert_refused(&["2 of the 2 test steps", "twice"]);
}

#[test]
fn an_archive_that_is_upside_down_or_too_large_is_refused() {
    let dir = TestDir::empty();
    ArmRecord::new(12).write(&dir);
    dir.ok("physics prepare record.cdf --window 3 --f64 --out data");
    let prepare = "physics prepare foreign.npz --window 3 --out again";

    let top_first = |name, shape| {
        let mut values = read_array(&dir, "data/train.npz", name);
        for profile in values.chunks_mut(NUM_LEVELS as usize) {
            profile.reverse();
        }
        encode_npy("<f8", shape, bytemuck::cast_slice(&values))
    };
    ForeignArchive::from_prepared(&dir)
        .with("initial", top_first("initial", "(6, 6)"))
        .with("target", top_first("target", "(6, 3, 6)"))
        .write(&dir);
    dir.run(prepare).assert_refused(&["foreign.npz", "from the top down"]);

    ForeignArchive::from_prepared(&dir).with("target", encode_npy("<f4", "(1000000, 100, 6)", &[])).write(&dir);
    let output = CommandOutput::capture(dir.command(prepare).env("TEMPER_MEMORY_GB", "3"));
    output.assert_refused(&["foreign.npz", "reading a record", "3.0 GB"]);
}
