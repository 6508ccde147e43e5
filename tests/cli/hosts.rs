//! Programs in C and Fortran against an exported network.

use temper::physics::{Columns, Model};

use super::*;

#[test]
#[ignore = "needs cc, gfortran, and the library that `cargo build --example temper_physics` builds"]
fn c_and_fortran_get_the_librarys_own_tendencies() {
    let desk = physics::desk();
    desk.ok("physics train small.toml --set train.steps=30 --out run");
    desk.ok("physics export run --out exported");
    let profile = |value: fn(f64, f64) -> f64| {
        Vec::from_iter((0..3 * 34).map(|at| value(f64::from(at / 34), f64::from(at % 34))))
    };
    let (s, q) = (&profile(|i, k| 300.0 + 1.5 * k + i), &profile(|i, k| (33.0 - k) * (i + 3.0) / 8192.0));
    let columns = Columns::new(s, q, &[10.0, 11.0, 12.0], &[100.0, 120.0, 140.0], &[0.0, 400.0, 800.0]);
    let own = Model::load(desk.path("run")).unwrap().tendencies(columns, 900.0).unwrap();
    assert!(
        own.s.iter().all(|&heating| heating != 0.0) && q.iter().zip(&own.q).all(|(q, rate)| q + 900.0 * rate >= 0.0)
    );
    let expected = [own.s, own.q, own.rain].concat();

    let library = Path::new(env!("CARGO_BIN_EXE_temper")).with_file_name("examples").join("libtemper_physics.a");
    for (compiler, flags, source) in [
        ("cc", ["-std=c99", "-Iexported"], "host.c"),
        ("gfortran", ["-std=f2008", "exported/temper_physics.f90"], "host.f90"),
    ] {
        let mut build = Command::new(compiler);
        build.current_dir(desk.path("")).args(flags).arg(repo_path("tests/hosts").join(source)).arg(&library);
        CommandOutput::capture(build.args([
            "-Wall",
            "-Werror",
            "-Wl,--gc-sections",
            "-lpthread",
            "-ldl",
            "-lm",
            "-o",
            "host",
        ]))
        .ok();
        let printed = CommandOutput::capture(Command::new(desk.path("host")).current_dir(desk.path(""))).ok().stdout;
        assert_eq!(
            Vec::from_iter(printed.lines().map(|line| line.trim().parse::<f64>().unwrap())),
            expected,
            "{source}"
        );
    }
}
