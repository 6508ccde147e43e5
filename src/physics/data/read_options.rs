//! What a reader is told beside the path of a record.

use super::grid::Grid;
use crate::physics::config::{NpzUnits, VariableMapping};

/// How one file is to be read.
#[derive(Debug, Clone, Default)]
pub struct ReadOptions {
    pub variables: VariableMapping,
    pub units: NpzUnits,
    /// Whether the times at which a value is missing become gaps. Otherwise they are refused.
    pub skip_missing: bool,
    /// The grid of the trained network that the record is for. If the file has just these levels, none is dropped for
    /// lying underground.
    pub network_grid: Option<Grid>,
}
