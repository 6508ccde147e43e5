//! The arrays in a NumPy archive.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::Path;

use npyz::{AutoSerialize, DType, NpyFile, Order, TypeChar, WriteOptions, WriterBuilder};
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

use crate::error::{Error, Result};
use crate::limits::{self, MOST_VALUES};
use crate::panics::contained;

pub struct Archive<'a> {
    path: &'a Path,
    zip: ZipArchive<BufReader<File>>,
}

/// Row-major, and with no value missing.
pub struct Array {
    /// For messages.
    pub place: String,
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

impl<'a> Archive<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let file = File::open(path).map_err(|cause| Error::reading(path, &cause))?;
        let zip = ZipArchive::new(BufReader::new(file)).map_err(|cause| {
            Error::input(path.display(), format!("it is damaged or cut off: {cause}"), "copy it again")
        })?;
        Ok(Self { path, zip })
    }

    pub fn optional(&mut self, name: &str) -> Result<Option<Array>> {
        let Some(index) = self.zip.index_for_name(&format!("{name}.npy")) else { return Ok(None) };
        let place = format!("{}, array `{name}`", self.path.display());
        let (size, packed) = (
            self.zip.by_index(index).map_or(0, |entry| entry.size()),
            self.path.metadata().map_or(0, |metadata| metadata.len()),
        );
        limits::check_unpacked(&place, size, packed)?;
        let read = contained(|| numbers(BufReader::new(self.zip.by_index(index)?.take(size))));
        let (shape, values) = read.unwrap_or_else(|| Err(io::Error::other("it is damaged"))).map_err(|cause| {
            Error::input(
                &place,
                format!("cannot be read: {cause}"),
                "save it with numpy.savez, as float32, float64 or int64",
            )
        })?;
        if let Some(mut index) = values.iter().position(|value| !value.is_finite()) {
            let mut position = Vec::new();
            for size in shape.iter().rev() {
                position.insert(0, index % size);
                index /= size;
            }
            return Err(Error::input(
                format!("{place} at {position:?}"),
                "the value is missing",
                "leave that window out",
            ));
        }
        Ok(Some(Array { place, shape, values }))
    }

    pub fn required(&mut self, name: &str) -> Result<Array> {
        let remedy = "save `initial`, `target`, `surface`, `advection`, `layer_mass` and `dt_seconds`";
        self.optional(name)?
            .ok_or_else(|| Error::input(self.path.display(), format!("it has no array `{name}`"), remedy))
    }
}

impl Array {
    pub fn misshapen(&self, wanted: &str) -> Error {
        let problem = format!("its shape is {:?}, and should be {wanted}", self.shape);
        Error::input(&self.place, problem, "docs/physics-data.md gives the shape of each array")
    }
}

fn numbers(reader: impl Read) -> io::Result<(Vec<usize>, Vec<f64>)> {
    fn all<T: npyz::Deserialize>(file: NpyFile<impl Read>, widen: fn(T) -> f64) -> io::Result<Vec<f64>> {
        // Pushed one by one, so that a header's claim reserves no memory.
        let mut values = Vec::new();
        for value in file.data().map_err(io::Error::other)? {
            values.push(widen(value?));
        }
        Ok(values)
    }
    let file = NpyFile::new(reader)?;
    let count = file.shape().iter().try_fold(1u64, |count, &size| count.checked_mul(size));
    if count.is_none_or(|count| count > MOST_VALUES) {
        return Err(io::Error::other(format!("it has more than {MOST_VALUES} values")));
    }
    let (shape, order) = (Vec::from_iter(file.shape().iter().map(|&size| size as usize)), file.order());
    let (strides, DType::Plain(kind)) = (file.strides().to_vec(), file.dtype()) else {
        return Err(io::Error::other("it holds records"));
    };
    let values = match (kind.type_char(), kind.size_field()) {
        (TypeChar::Float, 4) => all::<f32>(file, f64::from),
        (TypeChar::Float, 8) => all::<f64>(file, f64::from),
        (TypeChar::Int, 4) => all::<i32>(file, f64::from),
        (TypeChar::Int, 8) => all::<i64>(file, |value| value as f64),
        _ => Err(io::Error::other(format!("its type is {kind}"))),
    }?;
    if order == Order::C || values.is_empty() {
        return Ok((shape, values));
    }
    let offsets = shape.iter().zip(strides).fold(vec![0], |offsets, (&size, stride)| {
        offsets.iter().flat_map(|offset| (0..size).map(move |index| offset + index * stride as usize)).collect()
    });
    Ok((shape, offsets.into_iter().map(|offset| values[offset]).collect()))
}

pub fn add<T: AutoSerialize>(
    zip: &mut ZipWriter<impl Write + Seek>,
    options: SimpleFileOptions,
    name: &str,
    shape: &[usize],
    values: impl IntoIterator<Item = T>,
) -> io::Result<()> {
    zip.start_file(format!("{name}.npy"), options)?;
    let (shape, mut buffered) = (Vec::from_iter(shape.iter().map(|&size| size as u64)), io::BufWriter::new(zip));
    let mut writer = WriteOptions::new().default_dtype().shape(&shape).writer(&mut buffered).begin_nd()?;
    writer.extend(values)?;
    writer.finish()?;
    buffered.flush()
}
