//! What a model in C or Fortran needs to call a network. `library.rs` is a crate of its own, which builds the library.

use std::path::Path;

use super::design::{Design, FILE};
use crate::error::Result;
use crate::files::{check_unused, write_atomically, write_json};

/// The network without its optimiser, its description, and the declarations for both languages.
pub fn export(model: &Path, out: &Path) -> Result<Design> {
    let (design, parameters) = Design::load(model)?;
    check_unused(out)?;
    design.save(&parameters, &out.join(FILE))?;
    write_json(&out.join("physics.json"), &design)?;
    write_atomically(&out.join("temper_physics.h"), include_bytes!("temper_physics.h"))?;
    write_atomically(&out.join("temper_physics.f90"), include_bytes!("temper_physics.f90"))?;
    Ok(design)
}
