//! Every supported file layout gives the same record.

use super::fixtures::{read_record, reference_path, reference_record};
use crate::backend::tests::assert_close;
use crate::physics::config::Scheme;
use crate::physics::data::npz::{self, WriteOptions};
use crate::physics::data::{Forcing, ReadOptions, Record};
use crate::physics::statistics::to_f32;

#[track_caller]
fn assert_same_record(found: &Record, expected: &Record) {
    assert_eq!(found.dt_seconds, expected.dt_seconds);
    assert_eq!(found.series.len(), expected.series.len());
    assert_close(&to_f32(&found.grid.mass), &to_f32(&expected.grid.mass), 1e-6, "layer masses");

    let states = |record: &Record| -> Vec<f32> {
        record.series.iter().flat_map(|series| series.states.values().to_vec()).collect()
    };
    assert_close(&states(found), &states(expected), 1e-6, "states");
    let forcing = |record: &Record| Forcing::gather(record.windows(1, 1), Scheme::Split);
    assert_close(&forcing(found).advection, &forcing(expected).advection, 1e-6, "advection");
    assert_close(&forcing(found).surface, &forcing(expected).surface, 1e-6, "surface forcing");
}

#[test]
fn an_npz_with_forcing_for_each_step_gives_the_reference_record() {
    assert_same_record(&read_record(&reference_path("per_step.npz")), &reference_record());
}

#[test]
fn mapped_netcdf_files_give_the_reference_record() {
    let mapping = std::fs::read_to_string(reference_path("mapping.toml")).unwrap();
    let options = ReadOptions { variables: toml::from_str(&mapping).unwrap(), ..ReadOptions::default() };
    for name in ["model.nc", "classic.nc"] {
        assert_same_record(&Record::read(&reference_path(name), &options, &()).unwrap(), &reference_record());
    }
}

#[test]
fn a_record_survives_being_written_as_windows_with_any_options() {
    let record = reference_record();
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("out.npz");
    for (flags, stride) in (0..8).zip([1, 2, 7].into_iter().cycle()) {
        let options =
            WriteOptions { compress: flags & 1 != 0, double_precision: flags & 2 != 0, per_step: flags & 4 == 0 };
        // The last window must end at the last of the 19 steps.
        let num_steps = if stride == 7 { 12 } else { 5 };
        npz::write(&path, &record, &record.windows(num_steps, stride), num_steps, options).unwrap();
        assert_same_record(&read_record(&path), &record);
    }
}
