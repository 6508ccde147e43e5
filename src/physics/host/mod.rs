//! What a model in C or Fortran needs to call a network. `library.rs` is a crate of its own, which builds the library.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::data::Seen;
use super::spec::{MODEL_FILE, NetworkSpec, VERSION};
use crate::util::error::Result;
use crate::util::files::{check_output_dir_is_empty, write_atomically, write_json};

#[derive(Serialize)]
struct Description<'a> {
    format_version: u64,
    #[serde(flatten)]
    design: &'a NetworkSpec,
    /// The rows and columns of each, which the weights' file holds flat.
    tensors: BTreeMap<&'static str, [usize; 2]>,
}

/// The network without its optimiser, its description, and the declarations for both languages.
pub fn export(model: &Path, out: &Path) -> Result<NetworkSpec> {
    let (design, parameters) = NetworkSpec::load(model)?;
    check_output_dir_is_empty(out)?;
    design.save(&parameters, &out.join(MODEL_FILE))?;
    let tensors = BTreeMap::from_iter(design.tensors());
    let for_hosts = &NetworkSpec { seen: Seen::default(), ..design.clone() };
    write_json(&out.join("physics.json"), &Description { format_version: VERSION, design: for_hosts, tensors })?;
    write_atomically(&out.join("temper_physics.h"), include_bytes!("temper_physics.h"))?;
    write_atomically(&out.join("temper_physics.f90"), include_bytes!("temper_physics.f90"))?;
    Ok(design)
}
