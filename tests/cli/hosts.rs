//! Programs in C and Fortran that call an exported network.

use temper::physics::{Columns, Model};

use super::*;

/// These sizes, the inputs and the time step are those of the programs in `tests/hosts`.
const NUM_COLUMNS: u32 = 3;
const NUM_LEVELS: u32 = 34;
const DT_SECONDS: f64 = 900.0;

/// Returns `value(column, level)` as `[columns, levels]`.
fn profiles(value: fn(f64, f64) -> f64) -> Vec<f64> {
    let mut values = Vec::new();
    for column in 0..NUM_COLUMNS {
        values.extend((0..NUM_LEVELS).map(|level| value(column.into(), level.into())));
    }
    values
}

/// Returns what the host programs should print: the tendencies of `s`, those of `q`, and the rain.
fn tendencies_from_rust(run: &Path) -> Vec<f64> {
    let s = profiles(|column, level| 300.0 + 1.5 * level + column);
    let q = profiles(|column, level| (33.0 - level) * (column + 3.0) / 8192.0);
    let columns = Columns::new(&s, &q, &[10.0, 11.0, 12.0], &[100.0, 120.0, 140.0], &[0.0, 400.0, 800.0]);
    let tendencies = Model::load(run).unwrap().tendencies(columns, DT_SECONDS).unwrap();
    assert!(tendencies.s.iter().all(|&heating| heating != 0.0));
    assert!(q.iter().zip(&tendencies.q).all(|(q, rate)| q + DT_SECONDS * rate >= 0.0), "the humidity turns negative");
    [tendencies.s, tendencies.q, tendencies.rain].concat()
}

/// Compiles a program in `tests/hosts` against the static library, runs it, and returns the numbers that it prints.
fn run_host_program(dir: &TestDir, compiler: &str, flags: &[&str], source: &str) -> Vec<f64> {
    let library = Path::new(env!("CARGO_BIN_EXE_temper")).with_file_name("examples").join("libtemper_physics.a");
    let mut compile = Command::new(compiler);
    compile.current_dir(dir.path("")).args(flags).arg(repo_path("tests/hosts").join(source)).arg(library);
    compile.args(["-Wall", "-Werror", "-Wl,--gc-sections", "-lpthread", "-ldl", "-lm", "-o", "host"]);
    CommandOutput::capture(&mut compile).ok();

    let output = CommandOutput::capture(Command::new(dir.path("host")).current_dir(dir.path(""))).ok();
    output.stdout.lines().map(|line| line.trim().parse().unwrap()).collect()
}

#[test]
#[ignore = "needs cc, gfortran, and the library that `cargo build --example temper_physics` builds"]
fn c_and_fortran_get_the_same_tendencies_as_rust() {
    let dir = physics::small_config_dir();
    dir.ok("physics train small.toml --set train.steps=30 --out run");
    dir.ok("physics export run --out exported");
    let expected = tendencies_from_rust(&dir.path("run"));
    assert_eq!(run_host_program(&dir, "cc", &["-std=c99", "-Iexported"], "host.c"), expected);
    assert_eq!(
        run_host_program(&dir, "gfortran", &["-std=f2008", "exported/temper_physics.f90"], "host.f90"),
        expected
    );
}
