//! The text of a config for a record of atmospheric columns.

use std::io::Read;
use std::path::Path;

use super::split_sources::{find_split, write_split};
use super::toml_writer::TomlWriter;
use crate::data::{Source, Split};
use crate::physics::config::Settings;
use crate::physics::data::split_file;
use crate::util::error::Result;
use crate::util::files::parent_dir;

/// Returns whether `data` is a record of atmospheric columns: a NetCDF, HDF5 or `.npz` file, or a folder of splits.
pub fn is_physics_data(data: &Path) -> bool {
    let mut magic = Vec::new();
    // A file that cannot be read is taken for a table, whose reader reports it.
    let _ = std::fs::File::open(data).and_then(|file| file.take(4).read_to_end(&mut magic));
    matches!(magic[..], [b'C', b'D', b'F', 1..=5] | [0x89, b'H', b'D', b'F'])
        || data.extension().is_some_and(|extension| extension == "npz")
        || split_file(data, Split::Train).is_file()
}

/// Returns a config for the record `data`, which is to be saved at `out`.
pub fn physics_config(data: &Path, out: &Path) -> Result<String> {
    let defaults = Settings::default();
    let mut toml = TomlWriter::default();
    toml.comment(
        "Column physics. docs/reference/physics.md describes every key, and docs/reference/physics-data.md how to name a file's variables.",
    );
    toml.section("data");
    let train = Source::One(data.to_owned());
    write_split(&mut toml, Split::Train, Some(&train), parent_dir(out))?;
    for split in [Split::Validation, Split::Test] {
        let source = if data.is_file() { find_split(&train, None, split) } else { None };
        write_split(&mut toml, split, source.as_ref(), parent_dir(out))?;
    }
    let window = defaults.data.window as i64;
    toml.key_with_comment("window", window, "states in a training rollout; long ones make it stable");
    toml.section("train");
    toml.key("steps", defaults.train.steps as i64);
    toml.key("learning_rate", defaults.train.learning_rate);
    Ok(toml.finish())
}
