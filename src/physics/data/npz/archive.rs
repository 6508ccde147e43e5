//! Reads the arrays in a NumPy archive.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use npyz::{DType, NpyFile, Order, TypeChar};
use zip::ZipArchive;

use crate::physics::data::memory::check_record_fits;
use crate::physics::data::source::Source;
use crate::physics::data::strides::{to_row_major, unravel_index};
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
pub struct Array {
    /// The file and the array's name, for error messages.
    pub location: String,
    pub shape: Vec<usize>,
    /// The values, row-major.
    pub values: Vec<f64>,
}

impl Array {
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

    /// Returns an error if the named arrays cannot fit in memory together, going by their headers.
    pub fn check_memory(&mut self, names: &[&str]) -> Result<()> {
        let mut num_values = 0.0;
        let mut num_rows = 0.0;
        for name in names {
            // A damaged array is refused when it is read.
            let Ok(Some(shape)) = self.decode(name, DTYPE_HELP, |npy| Ok(npy.shape().to_vec())) else { continue };
            let count: f64 = shape.iter().map(|&size| size as f64).product();
            num_values += count;
            num_rows += count / shape.last().map_or(1.0, |&width| width.max(1) as f64);
        }
        check_record_fits(&self.path.display().to_string(), num_values, num_rows)
    }

    /// Reads a numeric array, if the archive has it.
    pub fn optional(&mut self, name: &str) -> Result<Option<Array>> {
        let location = self.location(name);
        let decode_array = |npy: NpyFile<&mut dyn Read>| {
            let shape = to_usize(npy.shape());
            Ok(Array { location, shape, values: decode_numbers(npy)? })
        };
        let Some(array) = self.decode(name, DTYPE_HELP, decode_array)? else { return Ok(None) };
        if let Some(index) = array.values.iter().position(|value| !value.is_finite()) {
            let location = format!("{} at {:?}", array.location, unravel_index(index, &array.shape));
            return Err(Error::input(location, "the value is missing", "leave that window out"));
        }
        Ok(Some(array))
    }

    /// Reads a numeric array that must have this `shape`, if the archive has it.
    pub fn optional_with_shape(&mut self, name: &str, shape: &[usize]) -> Result<Option<Array>> {
        match self.optional(name)? {
            Some(array) if array.shape != shape => Err(array.shape_error(&format!("{shape:?}"))),
            array => Ok(array),
        }
    }

    /// Reads a numeric array that the archive must have.
    pub fn required(&mut self, name: &str) -> Result<Array> {
        let help = "save `initial`, `target`, `surface`, `advection`, `layer_mass` and `dt_seconds`";
        self.optional(name)?.ok_or_else(|| Error::input(self.path.display(), format!("it has no array `{name}`"), help))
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
        for number in decode_numbers(npy)? {
            if number.fract() != 0.0 {
                return Err(io::Error::other(format!("{number} is no whole number")));
            }
            labels.push(Source::Number(number as i64));
        }
    }
    Ok(labels)
}

/// Decodes an array of any numeric type and either order into row-major f64.
fn decode_numbers(npy: NpyFile<&mut dyn Read>) -> io::Result<Vec<f64>> {
    let num_values = npy.shape().iter().try_fold(1u64, |count, &size| count.checked_mul(size));
    if num_values.is_none_or(|count| count > MAX_VARIABLE_VALUES) {
        return Err(io::Error::other(format!("it has more than {MAX_VARIABLE_VALUES} values")));
    }
    let shape = to_usize(npy.shape());
    let strides = to_usize(npy.strides());
    let order = npy.order();
    let DType::Plain(dtype) = npy.dtype() else { return Err(io::Error::other("it holds records")) };
    let values = match (dtype.type_char(), dtype.size_field()) {
        (TypeChar::Float, 4) => decode_as::<f32>(npy, f64::from),
        (TypeChar::Float, 8) => decode_as::<f64>(npy, f64::from),
        (TypeChar::Int, 1) => decode_as::<i8>(npy, f64::from),
        (TypeChar::Int, 2) => decode_as::<i16>(npy, f64::from),
        (TypeChar::Int, 4) => decode_as::<i32>(npy, f64::from),
        (TypeChar::Int, 8) => decode_as::<i64>(npy, |value| value as f64),
        (TypeChar::Uint, 1) => decode_as::<u8>(npy, f64::from),
        (TypeChar::Uint, 2) => decode_as::<u16>(npy, f64::from),
        (TypeChar::Uint, 4) => decode_as::<u32>(npy, f64::from),
        (TypeChar::Uint, 8) => decode_as::<u64>(npy, |value| value as f64),
        _ => Err(io::Error::other(format!("its type is {dtype}"))),
    }?;
    if order == Order::C || values.is_empty() {
        return Ok(values);
    }
    Ok(to_row_major(&values, &shape, &strides))
}

fn decode_as<T: npyz::Deserialize>(npy: NpyFile<impl Read>, to_f64: fn(T) -> f64) -> io::Result<Vec<f64>> {
    // The values are pushed one by one, so that a header's claim reserves no memory.
    let mut values = Vec::new();
    for value in npy.data().map_err(io::Error::other)? {
        values.push(to_f64(value?));
    }
    Ok(values)
}
