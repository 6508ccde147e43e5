//! Jacobians in the JSON that uwnet publishes: blocks per second, in K and g/kg, with their base state.

use std::path::Path;

use faer::Mat;
use serde::Deserialize;

use super::Response;
use crate::physics::DAY;
use crate::physics::memory::wave_bytes;
use crate::util::available;
use crate::util::error::{Error, Result};
use crate::util::files::read_json;

const FEWER_LEVELS: &str = "give a Jacobian on fewer levels";
const REMEDY: &str = "give a JSON file with `panes` and `base_state`, as docs/physics.md describes it";

#[derive(Deserialize)]
struct Jacobian {
    panes: Pair<Pair<Vec<Vec<f64>>>>,
    base_state: Base,
}

#[derive(Deserialize)]
struct Pair<T> {
    s: T,
    q: T,
}

#[derive(Deserialize)]
struct Base {
    #[serde(rename = "SLI")]
    s: Vec<f64>,
    #[serde(rename = "QT")]
    q: Vec<f64>,
    density: Vec<f64>,
    height_center: Vec<f64>,
}

pub fn read(path: &Path) -> Result<Response> {
    // A number takes as little as two bytes in the file, and eight in a list that grows by doubling and in the matrix.
    let file_bytes = path.metadata().map_or(0, |metadata| metadata.len());
    available::check(path.display(), "reading it", 13.0 * file_bytes as f64, FEWER_LEVELS)?;
    let Jacobian { panes, base_state: Base { s, q, density, height_center: height } } = read_json(path, REMEDY)?;
    let fault = |name: &str, problem: &str| Err(Error::input(format!("{}, `{name}`", path.display()), problem, REMEDY));
    let (levels, blocks) = (height.len(), [[panes.s.s, panes.s.q], [panes.q.s, panes.q.q]]);
    if levels < 2 || !height.is_sorted_by(|lower, upper| lower < upper) {
        return fault("height_center", "it does not rise through two levels or more");
    }
    if let Some((name, _)) =
        [("SLI", &s), ("QT", &q), ("density", &density)].iter().find(|(_, all)| all.len() != levels)
    {
        return fault(name, &format!("it does not have {levels} levels"));
    }
    if blocks.as_flattened().iter().any(|block| block.len() != levels || block.iter().any(|row| row.len() != levels)) {
        return fault("panes", &format!("not every block is {levels} by {levels}"));
    }
    available::check(
        path.display(),
        format!("finding the waves of {levels} levels"),
        wave_bytes(levels),
        FEWER_LEVELS,
    )?;
    let entry = |row: usize, column: usize| blocks[row / levels][column / levels][row % levels][column % levels] * DAY;
    Ok(Response { matrix: Mat::from_fn(2 * levels, 2 * levels, entry), height, density, state: [s, q].concat() })
}
