//! Writes windows of a record as an `.npz` file, in SI units.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use npyz::{AutoSerialize, DType, WriterBuilder};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::physics::constants::{HEAT_CAPACITY, SECONDS_PER_DAY};
use crate::physics::data::record::Record;
use crate::physics::data::rows::Rows;
use crate::physics::data::series::{Series, WindowStart, average_rows};
use crate::physics::data::source::Source;
use crate::physics::statistics::to_f64;
use crate::physics::variables::Flux;
use crate::util::error::{Error, Result};
use crate::util::files::AtomicFile;

pub const FORMAT_VERSION: u64 = 1;

#[derive(Debug, Clone, Copy)]
pub struct WriteOptions {
    pub compress: bool,
    /// Whether numbers are stored as f64 and not as f32.
    pub double_precision: bool,
    /// Whether `target` leaves out the initial state, and each step has its mean forcing. Otherwise `target` begins
    /// with the initial state, and the forcing stays as the record has it.
    pub per_step: bool,
}

/// Writes the windows of `num_steps` time steps that begin at `starts`, one after the other.
pub fn write(
    path: &Path,
    record: &Record,
    starts: &[WindowStart],
    num_steps: usize,
    options: WriteOptions,
) -> Result<()> {
    let windows: Vec<Series> =
        starts.iter().map(|start| start.series.slice(start.time..start.time + num_steps)).collect();
    let output = AtomicFile::new(path)?;
    let writer = ArchiveWriter { zip: ZipWriter::new(output.file()), options };
    writer.write_windows(record, &windows).map_err(|cause| Error::writing(path, &cause))?;
    output.commit()
}

struct ArchiveWriter<'a> {
    zip: ZipWriter<&'a File>,
    options: WriteOptions,
}

impl ArchiveWriter<'_> {
    fn write_windows(mut self, record: &Record, windows: &[Series]) -> io::Result<()> {
        let num_windows = windows.len();
        let num_steps = windows[0].num_steps();
        let num_levels = record.grid.num_levels();
        self.add_array("format_version", &[], [FORMAT_VERSION as i64])?;
        self.add_array("dt_seconds", &[], [record.dt_seconds])?;
        self.add_sources(windows)?;
        self.add_floats("layer_mass", &[num_levels], record.grid.mass.iter().copied())?;
        self.add_floats("pressure", &[num_levels], record.grid.pressure.iter().copied())?;
        if windows[0].rain.is_some() {
            let rain = windows.iter().flat_map(|window| &window.rain).flat_map(|rain| to_f64(rain.values()));
            self.add_floats("rain", &[num_windows, num_steps + 1], rain.map(|rain| rain / SECONDS_PER_DAY))?;
        }

        // From K and g/kg to J/kg and kg/kg, and for tendencies also from days to seconds.
        let factors_to_si =
            |seconds: f64| [vec![HEAT_CAPACITY / seconds; num_levels], vec![1e-3 / seconds; num_levels]].concat();
        let state_factors = factors_to_si(1.0);
        let per_step = self.options.per_step;
        let forcing = |rows: &Rows| {
            if per_step && rows.len() > num_steps {
                (0..num_steps).flat_map(|step| average_rows(&rows[step], &rows[step + 1])).collect()
            } else {
                rows.values().to_vec()
            }
        };
        let first_target = if per_step { 1 } else { 0 };

        let initial = scale_rows(windows.iter().map(|window| window.states[0].to_vec()), &state_factors);
        self.add_floats("initial", &[num_windows, 2 * num_levels], initial)?;
        self.add_time_series("target", windows, &state_factors, |window| {
            window.states.slice(first_target..num_steps + 1).values().to_vec()
        })?;
        let tendency_factors = factors_to_si(SECONDS_PER_DAY);
        self.add_time_series("advection", windows, &tendency_factors, |window| forcing(&window.advection))?;
        self.add_time_series("surface", windows, &[1.0; Flux::COUNT], |window| forcing(&window.surface))?;
        self.zip.finish()?;
        Ok(())
    }

    /// Adds a `[windows, times, width]` array. `values_of` gives a window's rows, and `factors` scales each row.
    fn add_time_series(
        &mut self,
        name: &str,
        windows: &[Series],
        factors: &[f64],
        values_of: impl Fn(&Series) -> Vec<f32>,
    ) -> io::Result<()> {
        let values = scale_rows(windows.iter().map(&values_of), factors);
        let num_times = values_of(&windows[0]).len() / factors.len();
        self.add_floats(name, &[windows.len(), num_times, factors.len()], values)
    }

    fn add_floats(&mut self, name: &str, shape: &[usize], values: impl Iterator<Item = f64>) -> io::Result<()> {
        if self.options.double_precision {
            self.add_array(name, shape, values)
        } else {
            self.add_array(name, shape, values.map(|value| value as f32))
        }
    }

    fn add_array<T: AutoSerialize>(
        &mut self,
        name: &str,
        shape: &[usize],
        values: impl IntoIterator<Item = T>,
    ) -> io::Result<()> {
        let shape: Vec<u64> = shape.iter().map(|&size| size as u64).collect();
        let mut entry = self.start_entry(name)?;
        let mut npy = npyz::WriteOptions::new().default_dtype().shape(&shape).writer(&mut entry).begin_nd()?;
        npy.extend(values)?;
        npy.finish()?;
        entry.flush()
    }

    /// Adds the windows' sources: as integers if they all are numbers, and otherwise as text.
    fn add_sources(&mut self, windows: &[Series]) -> io::Result<()> {
        let as_number = |window: &Series| match window.source {
            Source::Number(number) => Some(number),
            Source::Name(_) => None,
        };
        if let Some(numbers) = windows.iter().map(as_number).collect::<Option<Vec<i64>>>() {
            return self.add_array("source", &[windows.len()], numbers);
        }
        let names: Vec<String> = windows.iter().map(|window| window.source.to_string()).collect();
        let max_length = names.iter().map(|name| name.chars().count()).max().unwrap_or(0).max(1);
        let dtype = DType::Plain(format!("<U{max_length}").parse().map_err(io::Error::other)?);
        let shape = [names.len() as u64];
        let mut entry = self.start_entry("source")?;
        let mut npy = npyz::WriteOptions::<str>::new().dtype(dtype).shape(&shape).writer(&mut entry).begin_nd()?;
        for name in &names {
            npy.push(name)?;
        }
        npy.finish()?;
        entry.flush()
    }

    fn start_entry(&mut self, name: &str) -> io::Result<impl Write> {
        let method = if self.options.compress { CompressionMethod::Deflated } else { CompressionMethod::Stored };
        let options = SimpleFileOptions::default().compression_method(method).large_file(true);
        self.zip.start_file(format!("{name}.npy"), options)?;
        Ok(BufWriter::new(&mut self.zip))
    }
}

/// Concatenates blocks of rows, and multiplies each row entry by entry with `factors`.
fn scale_rows(blocks: impl Iterator<Item = Vec<f32>>, factors: &[f64]) -> impl Iterator<Item = f64> {
    blocks.flatten().zip(factors.iter().cycle()).map(|(value, factor)| f64::from(value) * factor)
}
