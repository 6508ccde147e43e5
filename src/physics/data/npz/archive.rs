//! Reads the arrays in a NumPy archive.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use npyz::{DType, NpyFile, Order, TypeChar};
use zip::ZipArchive;

use crate::physics::data::memory::check_record_fits;
use crate::physics::data::source::Source;
use crate::physics::data::strides::{strided_offsets, unravel_index};
use crate::util::error::{Error, Result};
use crate::util::limits::{self, MAX_VARIABLE_VALUES};
use crate::util::panics::catch_panic;

const DTYPE_HELP: &str = "save it with numpy.savez, as float32, float64 or int64";
/// The most characters in a source's label. The reader reserves as many as the header claims for each label.
const MAX_LABEL_LENGTH: u64 = 4096;

pub struct Archive<'a> {
    path: &'a Path,
    zip: ZipArchive<BufReader<File>>,
}

/// A numeric array with no value missing.
pub struct Array<T = f64> {
    /// The file and the array's name, for error messages.
    pub location: String,
    pub shape: Vec<usize>,
    /// The values, row-major.
    pub values: Vec<T>,
}

impl<T> Array<T> {
    pub fn check_shape(&self, expected: &[usize]) -> Result<()> {
        if self.shape == expected { Ok(()) } else { Err(self.shape_error(&format!("{expected:?}"))) }
    }

    pub fn shape_error(&self, expected: &str) -> Error {
        let problem = format!("its shape is {:?}, and should be {expected}", self.shape);
        Error::input(&self.location, problem, "docs/reference/physics-data.md gives the shape of each array")
    }
}

impl<'a> Archive<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let file = File::open(path).map_err(|cause| Error::reading(path, &cause))?;
        let zip = ZipArchive::new(BufReader::new(file)).map_err(|cause| {
            Error::input(path.display(), format!("it is damaged or cut off: {cause}"), "copy it again")
        })?;
        Ok(Self { path, zip })
    }

    /// Returns an error if the windows cannot fit in memory, going by the headers of their arrays.
    pub fn check_memory(&mut self) -> Result<()> {
        // Windows that continue each other are copied into one series.
        const COPIES: f64 = 2.0;
        let mut num_values = 0.0;
        let mut num_windows = 0.0;
        for name in ["initial", "target", "advection", "surface", "rain", "source", "layer_mass", "pressure"] {
            // A damaged array is refused when it is read.
            let Ok(Some(shape)) = self.decode(name, DTYPE_HELP, |npy| Ok(npy.shape().to_vec())) else { continue };
            num_values += shape.iter().map(|&size| size as f64).product::<f64>();
            if name == "initial" {
                num_windows = shape.first().map_or(0.0, |&size| size as f64);
            }
        }
        check_record_fits(&self.path.display().to_string(), COPIES * num_values, num_windows)
    }

    /// Reads a small numeric array in f64, if the archive has it.
    pub fn optional(&mut self, name: &str) -> Result<Option<Array>> {
        self.read_numbers(name, |value, _| value)
    }

    /// Reads a small numeric array that the archive must have, in f64.
    pub fn required(&mut self, name: &str) -> Result<Array> {
        self.optional(name)?.ok_or_else(|| self.missing_array_error(name))
    }

    /// Reads a numeric array in f32, if the archive has it. `factors` repeat along its last dimension, and multiply it.
    pub fn optional_scaled(&mut self, name: &str, factors: &[f64]) -> Result<Option<Array<f32>>> {
        self.read_numbers(name, |value, entry| (value * factors[entry % factors.len()]) as f32)
    }

    /// Reads an array that the archive must have, as [`Self::optional_scaled`] does.
    pub fn required_scaled(&mut self, name: &str, factors: &[f64]) -> Result<Array<f32>> {
        self.optional_scaled(name, factors)?.ok_or_else(|| self.missing_array_error(name))
    }

    fn missing_array_error(&self, name: &str) -> Error {
        let help = "save `initial`, `target`, `surface`, `advection`, `layer_mass` and `dt_seconds`";
        Error::input(self.path.display(), format!("it has no array `{name}`"), help)
    }

    /// Reads each value through `convert(value, index along the last dimension)`.
    fn read_numbers<T: Copy + Into<f64>>(
        &mut self,
        name: &str,
        convert: impl Fn(f64, usize) -> T,
    ) -> Result<Option<Array<T>>> {
        let location = self.location(name);
        let decode_array = |npy: NpyFile<&mut dyn Read>| {
            let shape = to_usize(npy.shape());
            Ok(Array { location, shape, values: decode_numbers(npy, convert)? })
        };
        let Some(array) = self.decode(name, DTYPE_HELP, decode_array)? else { return Ok(None) };
        if let Some(index) = array.values.iter().position(|&value| !value.into().is_finite()) {
            let location = format!("{} at {:?}", array.location, unravel_index(index, &array.shape));
            return Err(Error::input(location, "the value is missing", "leave that window out"));
        }
        Ok(Some(array))
    }

    /// Reads the source of each window. A single label stands for all windows.
    pub fn sources(&mut self, num_windows: usize) -> Result<Vec<Source>> {
        let help = "save whole numbers or text in it; `source.astype(str)` turns Python's objects into text";
        let labels = self.decode("source", help, decode_labels)?.unwrap_or(vec![Source::default()]);
        match &labels[..] {
            [only] => Ok(vec![only.clone(); num_windows]),
            _ if labels.len() == num_windows => Ok(labels),
            _ => {
                let problem = format!("it has {} labels for {num_windows} windows", labels.len());
                Err(Error::input(self.location("source"), problem, "give one label for each window, or one for all"))
            }
        }
    }

    fn location(&self, name: &str) -> String {
        format!("{}, array `{name}`", self.path.display())
    }

    /// Passes an array to `decoder`, if the archive has it. A failure or a panic of the reader becomes an error with
    /// `help`.
    fn decode<T>(
        &mut self,
        name: &str,
        help: &str,
        decoder: impl FnOnce(NpyFile<&mut dyn Read>) -> io::Result<T>,
    ) -> Result<Option<T>> {
        let Some(index) = self.zip.index_for_name(&format!("{name}.npy")) else { return Ok(None) };
        let location = self.location(name);
        let entry_bytes = self.zip.by_index(index).map_or(0, |entry| entry.size());
        let file_bytes = self.path.metadata().map_or(0, |metadata| metadata.len());
        limits::check_decompressed(&location, entry_bytes, file_bytes)?;
        let decoded = catch_panic(|| {
            let mut reader = BufReader::new(self.zip.by_index(index)?.take(entry_bytes));
            decoder(NpyFile::new(&mut reader as &mut dyn Read)?)
        });
        match decoded.unwrap_or_else(|| Err(io::Error::other("it is damaged"))) {
            Ok(decoded) => Ok(Some(decoded)),
            Err(cause) => Err(Error::input(location, format!("cannot be read: {cause}"), help)),
        }
    }
}

fn to_usize(sizes: &[u64]) -> Vec<usize> {
    sizes.iter().map(|&size| size as usize).collect()
}

fn decode_labels(npy: NpyFile<&mut dyn Read>) -> io::Result<Vec<Source>> {
    let DType::Plain(dtype) = npy.dtype() else { return Err(io::Error::other("it holds records")) };
    let mut labels = Vec::new();
    if matches!(dtype.type_char(), TypeChar::UnicodeStr | TypeChar::ByteStr) {
        if !(1..=MAX_LABEL_LENGTH).contains(&dtype.size_field()) {
            return Err(io::Error::other(format!(
                "its labels are empty, or longer than {MAX_LABEL_LENGTH} characters"
            )));
        }
        for name in npy.data::<String>().map_err(io::Error::other)? {
            labels.push(Source::Name(name?.into()));
        }
    } else {
        for number in decode_numbers(npy, |value, _| value)? {
            if number.fract() != 0.0 {
                return Err(io::Error::other(format!("{number} is no whole number")));
            }
            labels.push(Source::Number(number as i64));
        }
    }
    Ok(labels)
}

/// Decodes an array of any numeric type and either order into row-major order, through
/// `convert(value, index along the last dimension)`.
fn decode_numbers<T: Copy>(npy: NpyFile<&mut dyn Read>, convert: impl Fn(f64, usize) -> T) -> io::Result<Vec<T>> {
    let num_values = npy.shape().iter().try_fold(1u64, |count, &size| count.checked_mul(size));
    if num_values.is_none_or(|count| count > MAX_VARIABLE_VALUES) {
        return Err(io::Error::other(format!("it has more than {MAX_VARIABLE_VALUES} values")));
    }
    let shape = to_usize(npy.shape());
    let strides = to_usize(npy.strides());
    let order = npy.order();
    let last_size = shape.last().copied().unwrap_or(1);
    let last_stride = strides.last().copied().unwrap_or(1);
    // The values are pushed one by one, so that a header's claim reserves no memory.
    let mut values = Vec::new();
    for_each_number(npy, &mut |value| values.push(convert(value, values.len() / last_stride % last_size)))?;
    if order == Order::C || values.is_empty() {
        values.shrink_to_fit();
        return Ok(values);
    }
    Ok(strided_offsets(shape, strides).map(|offset| values[offset]).collect())
}

/// Calls `visit` with each value, in the order of the file.
fn for_each_number(npy: NpyFile<&mut dyn Read>, visit: &mut dyn FnMut(f64)) -> io::Result<()> {
    let DType::Plain(dtype) = npy.dtype() else { return Err(io::Error::other("it holds records")) };
    match (dtype.type_char(), dtype.size_field()) {
        (TypeChar::Float, 4) => for_each_as::<f32>(npy, f64::from, visit),
        (TypeChar::Float, 8) => for_each_as::<f64>(npy, f64::from, visit),
        (TypeChar::Int, 1) => for_each_as::<i8>(npy, f64::from, visit),
        (TypeChar::Int, 2) => for_each_as::<i16>(npy, f64::from, visit),
        (TypeChar::Int, 4) => for_each_as::<i32>(npy, f64::from, visit),
        (TypeChar::Int, 8) => for_each_as::<i64>(npy, |value| value as f64, visit),
        (TypeChar::Uint, 1) => for_each_as::<u8>(npy, f64::from, visit),
        (TypeChar::Uint, 2) => for_each_as::<u16>(npy, f64::from, visit),
        (TypeChar::Uint, 4) => for_each_as::<u32>(npy, f64::from, visit),
        (TypeChar::Uint, 8) => for_each_as::<u64>(npy, |value| value as f64, visit),
        _ => Err(io::Error::other(format!("its type is {dtype}"))),
    }
}

fn for_each_as<T: npyz::Deserialize>(
    npy: NpyFile<impl Read>,
    to_f64: fn(T) -> f64,
    visit: &mut dyn FnMut(f64),
) -> io::Result<()> {
    for value in npy.data().map_err(io::Error::other)? {
        visit(to_f64(value?));
    }
    Ok(())
}
