//! The arrays in a NumPy archive.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::Path;

use npyz::{AutoSerialize, DType, NpyFile, Order, TypeChar, WriteOptions, WriterBuilder};
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

use crate::physics::data::{Source, check_memory};
use crate::util::error::{Error, Result};
use crate::util::limits::{self, MAX_VARIABLE_VALUES};
use crate::util::panics::catch_panic;

const AS_NUMBERS: &str = "save it with numpy.savez, as float32, float64 or int64";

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

    /// Refuses arrays that cannot fit in memory together, going by their headers.
    pub fn check_memory(&mut self, names: &[&str]) -> Result<()> {
        let (mut values, mut rows) = (0.0, 0.0);
        for name in names {
            // A damaged array is refused when it is read.
            let Ok(Some(shape)) = self.read(name, AS_NUMBERS, |file| Ok(file.shape().to_vec())) else { continue };
            let count: f64 = shape.iter().map(|&size| size as f64).product();
            values += count;
            rows += count / shape.last().map_or(1.0, |&width| width.max(1) as f64);
        }
        check_memory(&self.path.display().to_string(), values, rows)
    }

    fn place(&self, name: &str) -> String {
        format!("{}, array `{name}`", self.path.display())
    }

    /// What `decode` makes of an array, if the archive has it.
    fn read<T>(
        &mut self,
        name: &str,
        remedy: &str,
        decode: impl FnOnce(NpyFile<&mut dyn Read>) -> io::Result<T>,
    ) -> Result<Option<T>> {
        let Some(index) = self.zip.index_for_name(&format!("{name}.npy")) else { return Ok(None) };
        let place = self.place(name);
        let size = self.zip.by_index(index).map_or(0, |entry| entry.size());
        limits::check_decompressed(&place, size, self.path.metadata().map_or(0, |metadata| metadata.len()))?;
        let decoded = catch_panic(|| {
            let mut reader = BufReader::new(self.zip.by_index(index)?.take(size));
            decode(NpyFile::new(&mut reader as &mut dyn Read)?)
        });
        match decoded.unwrap_or_else(|| Err(io::Error::other("it is damaged"))) {
            Ok(decoded) => Ok(Some(decoded)),
            Err(cause) => Err(Error::input(place, format!("cannot be read: {cause}"), remedy)),
        }
    }

    /// The label of each of this many windows. A single label stands for them all.
    pub fn sources(&mut self, windows: usize) -> Result<Vec<Source>> {
        let remedy = "save whole numbers or text in it; `source.astype(str)` turns Python's objects into text";
        let labels = self.read("source", remedy, labels)?.unwrap_or(vec![Source::default()]);
        match &labels[..] {
            [only] => Ok(vec![only.clone(); windows]),
            _ if labels.len() == windows => Ok(labels),
            _ => {
                let problem = format!("it has {} labels for {windows} windows", labels.len());
                Err(Error::input(self.place("source"), problem, "give one label for each window, or one for all"))
            }
        }
    }

    pub fn optional(&mut self, name: &str) -> Result<Option<Array>> {
        let Some((shape, values)) = self.read(name, AS_NUMBERS, numbers)? else { return Ok(None) };
        let place = self.place(name);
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

fn labels(file: NpyFile<&mut dyn Read>) -> io::Result<Vec<Source>> {
    /// In characters. The reader reserves this much for each label.
    const LONGEST: u64 = 4096;
    let DType::Plain(kind) = file.dtype() else { return Err(io::Error::other("it holds records")) };
    let mut labels = Vec::new();
    match kind.type_char() {
        TypeChar::UnicodeStr | TypeChar::ByteStr if !(1..=LONGEST).contains(&kind.size_field()) => {
            return Err(io::Error::other(format!("its labels are empty, or longer than {LONGEST} characters")));
        }
        TypeChar::UnicodeStr | TypeChar::ByteStr => {
            for name in file.data::<String>().map_err(io::Error::other)? {
                labels.push(Source::Name(name?.into()));
            }
        }
        _ => {
            for number in numbers(file)?.1 {
                if number.fract() != 0.0 {
                    return Err(io::Error::other(format!("{number} is no whole number")));
                }
                labels.push(Source::Number(number as i64));
            }
        }
    }
    Ok(labels)
}

fn numbers(file: NpyFile<&mut dyn Read>) -> io::Result<(Vec<usize>, Vec<f64>)> {
    fn all<T: npyz::Deserialize>(file: NpyFile<impl Read>, widen: fn(T) -> f64) -> io::Result<Vec<f64>> {
        // Pushed one by one, so that a header's claim reserves no memory.
        let mut values = Vec::new();
        for value in file.data().map_err(io::Error::other)? {
            values.push(widen(value?));
        }
        Ok(values)
    }
    let count = file.shape().iter().try_fold(1u64, |count, &size| count.checked_mul(size));
    if count.is_none_or(|count| count > MAX_VARIABLE_VALUES) {
        return Err(io::Error::other(format!("it has more than {MAX_VARIABLE_VALUES} values")));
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
        (TypeChar::Int, 2) => all::<i16>(file, f64::from),
        (TypeChar::Int, 1) => all::<i8>(file, f64::from),
        (TypeChar::Uint, 8) => all::<u64>(file, |value| value as f64),
        (TypeChar::Uint, 4) => all::<u32>(file, f64::from),
        (TypeChar::Uint, 2) => all::<u16>(file, f64::from),
        (TypeChar::Uint, 1) => all::<u8>(file, f64::from),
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

/// As whole numbers if they all are such, and else as text.
pub fn add_sources(
    zip: &mut ZipWriter<impl Write + Seek>,
    options: SimpleFileOptions,
    sources: &[&Source],
) -> io::Result<()> {
    let number = |source: &&Source| if let Source::Number(number) = source { Some(*number) } else { None };
    if let Some(numbers) = sources.iter().map(number).collect::<Option<Vec<i64>>>() {
        return add(zip, options, "source", &[sources.len()], numbers);
    }
    let names = Vec::from_iter(sources.iter().map(|source| source.to_string()));
    let longest = names.iter().map(|name| name.chars().count()).max().unwrap_or(0).max(1);
    let kind = DType::Plain(format!("<U{longest}").parse().map_err(io::Error::other)?);
    zip.start_file("source.npy", options)?;
    let mut buffered = io::BufWriter::new(zip);
    let mut writer =
        WriteOptions::<str>::new().dtype(kind).shape(&[names.len() as u64]).writer(&mut buffered).begin_nd()?;
    for name in &names {
        writer.push(name)?;
    }
    writer.finish()?;
    buffered.flush()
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
