//! Reads a Jacobian in the JSON that uwnet publishes: blocks per second, in K and g/kg, with their base state.

use std::path::Path;

use faer::Mat;
use serde::Deserialize;

use super::response::LinearResponse;
use super::waves::bytes_for_stability;
use crate::physics::constants::SECONDS_PER_DAY;
use crate::physics::variables::Variable;
use crate::util::available;
use crate::util::error::{Error, Result};
use crate::util::files::read_json;

const MEMORY_HELP: &str = "give a Jacobian on fewer levels";
const FORMAT_HELP: &str = "give a JSON file with `panes` and `base_state`, as docs/reference/physics.md describes it";
/// A number takes as little as two bytes in the file, and eight in a list that grows by doubling and in the matrix.
const MEMORY_PER_FILE_BYTE: f64 = 13.0;

/// The rows of a `[levels, levels]` block.
type Block = Vec<Vec<f64>>;

#[derive(Deserialize)]
struct JacobianFile {
    /// The blocks, by output variable and then by input variable.
    panes: ByName<ByName<Block>>,
    base_state: BaseState,
}

/// A JSON object with the keys `s` and `q`.
#[derive(Deserialize)]
struct ByName<T> {
    s: T,
    q: T,
}

impl<T> ByName<T> {
    fn get(&self, variable: Variable) -> &T {
        match variable {
            Variable::S => &self.s,
            Variable::Q => &self.q,
        }
    }
}

#[derive(Deserialize)]
struct BaseState {
    #[serde(rename = "SLI")]
    s: Vec<f64>,
    #[serde(rename = "QT")]
    q: Vec<f64>,
    density: Vec<f64>,
    #[serde(rename = "height_center")]
    height: Vec<f64>,
}

pub fn read(path: &Path) -> Result<LinearResponse> {
    let file_bytes = path.metadata().map_or(0, |metadata| metadata.len());
    available::check(path.display(), "reading it", MEMORY_PER_FILE_BYTE * file_bytes as f64, MEMORY_HELP)?;
    let file: JacobianFile = read_json(path, FORMAT_HELP)?;
    file.check_shapes(path)?;

    let JacobianFile { panes, base_state: BaseState { s, q, density, height } } = file;
    let levels = height.len();
    let work = format!("finding the waves of {levels} levels");
    available::check(path.display(), work, bytes_for_stability(levels), MEMORY_HELP)?;
    let jacobian = Mat::from_fn(2 * levels, 2 * levels, |row, column| {
        let block = panes.get(Variable::at(row, levels)).get(Variable::at(column, levels));
        block[row % levels][column % levels] * SECONDS_PER_DAY
    });
    Ok(LinearResponse { jacobian, height, density, base_state: [s, q].concat() })
}

impl JacobianFile {
    fn check_shapes(&self, path: &Path) -> Result<()> {
        let invalid =
            |key: &str, problem: &str| Error::input(format!("{}, `{key}`", path.display()), problem, FORMAT_HELP);
        let Self { panes, base_state: BaseState { s, q, density, height } } = self;
        let levels = height.len();
        if levels < 2 || !height.is_sorted_by(|lower, upper| lower < upper) {
            return Err(invalid("height_center", "it does not rise through two levels or more"));
        }
        for (key, profile) in [("SLI", s), ("QT", q), ("density", density)] {
            if profile.len() != levels {
                return Err(invalid(key, &format!("it does not have {levels} levels")));
            }
        }
        for block in [&panes.s.s, &panes.s.q, &panes.q.s, &panes.q.q] {
            if block.len() != levels || block.iter().any(|row| row.len() != levels) {
                return Err(invalid("panes", &format!("not every block is {levels} by {levels}")));
            }
        }
        Ok(())
    }
}
