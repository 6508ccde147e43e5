//! Training windows in the `.npz` layout of the StableNN-Phys trainer. Tendencies in it are per second.

mod array;
mod join;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use array::{Archive, Array, add, add_sources};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::{Grid, Record, SURFACE, Series, Start, mean_row, widened};
use crate::physics::config::Units;
use crate::physics::units::Quantity;
use crate::physics::{DAY, HEAT_CAPACITY};
use crate::util::error::{Error, Result};
use crate::util::files::{AtomicFile, check_version};
use crate::util::monitor::Monitor;

const VERSION: u64 = 1;

pub fn is_npz(path: &Path) -> Result<bool> {
    let mut start = Vec::new();
    File::open(path)
        .and_then(|file| file.take(2).read_to_end(&mut start))
        .map_err(|cause| Error::reading(path, &cause))?;
    Ok(start == b"PK")
}

pub fn read(path: &Path, units: &Units, monitor: &dyn Monitor) -> Result<Record> {
    let mut archive = Archive::open(path)?;
    archive.check_memory(&["initial", "target", "advection", "surface", "rain", "source", "layer_mass", "pressure"])?;
    let version = archive.optional("format_version")?;
    version
        .iter()
        .try_for_each(|found| check_version(path, found.values.first().map(|&found| found as u64), VERSION))?;
    let initial = archive.required("initial")?;
    let (windows, width) = match initial.shape[..] {
        [windows @ (1..), width @ (4..)] if width.is_multiple_of(2) => (windows, width),
        _ => return Err(initial.misshapen("[windows, 2 x levels], with two levels or more")),
    };
    let target = archive.required("target")?;
    let length = match target.shape[..] {
        [first, length @ (1..), last] if [first, last] == [windows, width] => length,
        _ => return Err(target.misshapen(&format!("[{windows}, times, {width}]"))),
    };
    let mut starts = initial.values.chunks(width).zip(target.values.chunks(length * width));
    let has_start = length > 1 && starts.all(|(a, b)| a.iter().zip(b).all(|(&a, &b)| a as f32 == b as f32));
    let steps = length - usize::from(has_start);
    let mut forcing = |name, width| {
        let array = archive.required(name)?;
        match [steps, steps + 1].iter().any(|&times| array.shape == [windows, times, width]) {
            true => Ok(array),
            false => Err(array.misshapen(&format!("[{windows}, {steps} or {}, {width}]", steps + 1))),
        }
    };
    let (advection, surface) = (forcing("advection", width)?, forcing("surface", SURFACE)?);
    let mut shaped = |name, shape: &[usize]| match archive.optional(name)? {
        Some(array) if array.shape != shape => Err(array.misshapen(&format!("{shape:?}"))),
        array => Ok(array.map(|array| array.values)),
    };
    let rain = shaped("rain", &[windows, steps + 1])?;
    let pressure = shaped("pressure", &[width / 2])?;
    if let Some(pressure) = &pressure {
        Grid::check_pressure(pressure, &format!("{}, array `pressure`", path.display()))?;
    }
    let mean = mean_row(&initial.values, width);
    // Pressures show the order beyond doubt, and have been checked.
    if pressure.is_none() && mean[0] > mean[width / 2 - 1] && mean[width / 2] < mean[width - 1] {
        return Err(Error::input(
            &initial.place,
            "s falls and q rises from the first level to the last, so the levels run from the top down",
            "reverse them in every array, so that the lowest comes first",
        ));
    }
    let sources = archive.sources(windows)?;
    let grid = grid(&archive.required("layer_mass")?, pressure, width / 2)?;
    let seconds = archive.required("dt_seconds")?;
    let [seconds @ 1e-3..=1e7] = seconds.values[..] else {
        return Err(Error::input(seconds.place, "it is not one time step above 0", "save a number such as 10800"));
    };

    let [of_state, of_tendency] = factors(path, &initial, units, version.is_some(), monitor);
    let rows = |array: &Array, window: usize, factors: &[f64]| -> Vec<Vec<f32>> {
        let size = array.values.len() / windows;
        let row = |row: &[f64]| row.iter().zip(factors).map(|(value, factor)| (value * factor) as f32).collect();
        array.values[window * size..][..size].chunks(factors.len()).map(row).collect()
    };
    let all = (0..windows).map(|window| {
        let start = if has_start { Vec::new() } else { rows(&initial, window, &of_state) };
        let rain = rain.iter().flat_map(|rain| &rain[window * (steps + 1)..][..=steps]);
        Series {
            source: sources[window].clone(),
            states: [start, rows(&target, window, &of_state)].concat(),
            advection: rows(&advection, window, &of_tendency),
            surface: rows(&surface, window, &[1.0; SURFACE]),
            rain: rain.map(|rain| (rain * DAY) as f32).collect(),
        }
    });
    Ok(Record { grid, seconds, window: Some(steps), series: join::series(all.collect()) })
}

fn grid(mass: &Array, pressure: Option<Vec<f64>>, levels: usize) -> Result<Grid> {
    if mass.values.is_empty() || !mass.shape.last().is_some_and(|last| [levels, 2 * levels].contains(last)) {
        return Err(mass.misshapen(&format!("[{levels}] or [1, {levels}]")));
    }
    let profile = mean_row(&mass.values, levels);
    Grid::check_mass(&profile, &mass.place)?;
    Ok(match pressure {
        Some(pressure) => Grid { mass: profile, pressure },
        None => Grid::from_mass(profile),
    })
}

/// From the file's units to Temper's, for a state and for a tendency. The layout does not say which they are, but no
/// atmosphere has 5000 K, or under 0.1 g/kg everywhere.
fn factors(path: &Path, initial: &Array, units: &Units, is_own: bool, monitor: &dyn Monitor) -> [Vec<f64>; 2] {
    let levels = initial.shape[1] / 2;
    let largest =
        |half: usize| initial.values.chunks(levels).skip(half).step_by(2).flatten().fold(0.0, |a: f64, &b| a.max(b));
    let given = |units: &'_ Option<String>| units.clone().filter(|_| !is_own);
    let s = given(&units.s).unwrap_or(if largest(0) > 5000.0 { "J/kg" } else { "K" }.into());
    let q = given(&units.q).unwrap_or(if is_own || largest(1) < 0.1 { "kg/kg" } else { "g/kg" }.into());
    if !is_own && (units.s.is_none() || units.q.is_none()) {
        monitor.note(&format!(
            "Units    {} is taken to have s in {s} and q in {q}; `data.units` can say otherwise",
            path.display()
        ));
    }
    let factors =
        [Quantity::Heat.conversion(&s), Quantity::Water.conversion(&q)].map(|found| found.map_or(1.0, |found| found.0));
    [1.0, DAY].map(|time| factors.iter().flat_map(|factor| vec![factor * time; levels]).collect())
}

/// How windows are written.
#[derive(Debug, Clone, Copy)]
pub struct Layout {
    pub is_compressed: bool,
    pub is_double: bool,
    /// Whether `target` begins with the initial state, and the forcings stay as they are. If not, each step has their mean.
    pub has_start: bool,
}

/// The memory that [`write`] takes for this many windows: each is copied, and then each array is laid out in f32 and f64.
pub fn bytes_to_write(record: &Record, windows: usize, steps: usize) -> f64 {
    let per_state = 28.0 * 2.0 * record.grid.levels() as f64 + 200.0;
    windows as f64 * (steps + 1) as f64 * per_state
}

/// In SI units.
pub fn write(path: &Path, record: &Record, starts: &[Start], steps: usize, layout: Layout) -> Result<()> {
    let windows = Vec::from_iter(starts.iter().map(|&(series, start)| series.cut(start..start + steps)));
    let replacement = AtomicFile::new(path)?;
    write_windows(ZipWriter::new(replacement.file()), record, &windows, layout)
        .map_err(|cause| Error::writing(path, &cause))?;
    replacement.commit()
}

fn write_windows(mut zip: ZipWriter<&File>, record: &Record, windows: &[Series], layout: Layout) -> io::Result<()> {
    let method = if layout.is_compressed { CompressionMethod::Deflated } else { CompressionMethod::Stored };
    let options = SimpleFileOptions::default().compression_method(method).large_file(true);
    let (count, steps, levels) = (windows.len(), windows[0].steps(), record.grid.levels());
    add(&mut zip, options, "format_version", &[], [VERSION as i64])?;
    add(&mut zip, options, "dt_seconds", &[], [record.seconds])?;
    add_sources(&mut zip, options, &Vec::from_iter(windows.iter().map(|window| &window.source)))?;
    let mut numbers = |name: &str, shape: &[usize], values: Vec<f64>| match layout.is_double {
        true => add(&mut zip, options, name, shape, values),
        false => add(&mut zip, options, name, shape, values.into_iter().map(|value| value as f32)),
    };
    numbers("layer_mass", &[levels], record.grid.mass.clone())?;
    numbers("pressure", &[levels], record.grid.pressure.clone())?;
    if !windows[0].rain.is_empty() {
        let rain = windows.iter().flat_map(|window| widened(&window.rain));
        numbers("rain", &[count, steps + 1], rain.map(|rain| rain / DAY).collect())?;
    }

    let si = |time: f64| [vec![HEAT_CAPACITY / time; levels], vec![1e-3 / time; levels]].concat();
    let forcing = |rows: &[Vec<f32>]| match layout.has_start || rows.len() == steps {
        true => rows.concat(),
        false => rows.windows(2).flat_map(|pair| pair[0].iter().zip(&pair[1]).map(|(a, b)| (a + b) / 2.0)).collect(),
    };
    let all = |of_window: &dyn Fn(&Series) -> Vec<f32>| Vec::from_iter(windows.iter().flat_map(of_window));
    for (name, factors, values) in [
        ("initial", si(1.0), all(&|window| window.states[0].clone())),
        ("target", si(1.0), all(&|window| window.states[usize::from(!layout.has_start)..].concat())),
        ("advection", si(DAY), all(&|window| forcing(&window.advection))),
        ("surface", vec![1.0; SURFACE], all(&|window| forcing(&window.surface))),
    ] {
        let values = values.into_iter().zip(factors.iter().cycle());
        let values = Vec::from_iter(values.map(|(value, factor)| f64::from(value) * factor));
        let (times, width) = (values.len() / count / factors.len(), factors.len());
        numbers(name, &if name == "initial" { vec![count, width] } else { vec![count, times, width] }, values)?;
    }
    zip.finish()?;
    Ok(())
}
