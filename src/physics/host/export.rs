//! Writes a trained network with its declarations for C and Fortran.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use crate::physics::data::SeenSteps;
use crate::physics::spec::{FORMAT_VERSION, MODEL_FILE, NetworkSpec, StoredNetwork, model_file};
use crate::util::error::Result;
use crate::util::files::{check_output_dir_is_empty, write_atomically, write_json};

/// The content of `physics.json`.
#[derive(Serialize)]
struct Description<'a> {
    format_version: u64,
    #[serde(flatten)]
    spec: &'a NetworkSpec,
    /// The rows and columns of each tensor, which the model file holds flat.
    tensors: BTreeMap<String, [usize; 2]>,
}

/// Writes the model file, its description and the declarations for both languages to `out`, and returns the spec.
pub fn export(model_path: &Path, out: &Path) -> Result<NetworkSpec> {
    let StoredNetwork { mut spec, parameters } = NetworkSpec::load(model_path)?;
    // The library for hosts has only the built-in network.
    spec.check_network_name(None, &model_file(model_path))?;
    check_output_dir_is_empty(out)?;
    spec.save(&parameters, &out.join(MODEL_FILE))?;

    // A host has no use for the fingerprints of the training data.
    spec.seen = SeenSteps::default();
    let tensors = spec.parameter_specs().iter().map(|tensor| (tensor.name.clone(), tensor.matrix_shape())).collect();
    write_json(&out.join("physics.json"), &Description { format_version: FORMAT_VERSION, spec: &spec, tensors })?;
    write_atomically(&out.join("temper_physics.h"), include_bytes!("temper_physics.h"))?;
    write_atomically(&out.join("temper_physics.f90"), include_bytes!("temper_physics.f90"))?;
    Ok(spec)
}
