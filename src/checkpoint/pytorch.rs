//! Files that `torch.save` wrote, as archives or in the format before PyTorch 1.6. Nothing that they name is called.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use bytemuck::pod_collect_to_vec;
use half::f16;
use half::slice::HalfFloatSliceExt;
use safetensors::Dtype;
use zip::{CompressionMethod, ZipArchive};

use super::pickle::{Id, Object, Pickle};
use super::{LFS_START, LazyTensor, lfs_pointer};
use crate::backend::{HostData, HostMatrix};
use crate::util::error::{Error, Result};

/// Of the calls that rebuild a tensor.
const DEEPEST: usize = 4;
/// Of a key, and of those that lead to it. It also bounds how deep mappings may lie.
const LONGEST_NAME: usize = 500;
const REMEDY: &str = "give a whole file of named tensors that `torch.save` wrote; if a copy broke off, copy it again";
const STORAGES: [(&str, Dtype); 10] = [
    ("Double", Dtype::F64),
    ("Float", Dtype::F32),
    ("Half", Dtype::F16),
    ("BFloat16", Dtype::BF16),
    ("Long", Dtype::I64),
    ("Int", Dtype::I32),
    ("Short", Dtype::I16),
    ("Char", Dtype::I8),
    ("Byte", Dtype::U8),
    ("Bool", Dtype::BOOL),
];

/// What a file holds, with no tensor read yet.
pub(super) struct Saved {
    /// Those under `state_dict`, where a trainer keeps them beside its optimiser's, or else all.
    pub tensors: BTreeMap<String, LazyTensor>,
    /// A trainer's count of its steps.
    pub step: Option<i64>,
}

/// Where a storage lies in the file.
#[derive(Clone, Copy)]
struct Extent {
    start: u64,
    bytes: u64,
    checksum: Option<u32>,
}

/// A tensor as a view of a storage, which others may share. All but the extent is counted in values.
struct View {
    extent: Extent,
    dtype: Dtype,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

struct Container {
    pickle: Pickle,
    extents: HashMap<String, Extent>,
}

pub(super) fn open(path: &Path) -> Result<Saved> {
    let mut file = BufReader::new(File::open(path).map_err(|cause| Error::reading(path, &cause))?);
    let container = match file.fill_buf().map_err(|cause| Error::reading(path, &cause))? {
        [b'P', b'K', ..] => Container::of_archive(file),
        [0x80, ..] => Container::of_stream(file),
        start if start.starts_with(LFS_START) => {
            return Err(lfs_pointer(path));
        }
        _ => Err(io::Error::other("it does not begin like one")),
    };
    let container = container.map_err(|cause| {
        Error::input(
            path.display(),
            format!("it cannot be read as a PyTorch file, and may be cut off: {cause}"),
            REMEDY,
        )
    })?;
    let (pickle, mut views) = (&container.pickle, BTreeMap::new());
    container.gather(
        pickle.field(pickle.root, "state_dict").unwrap_or(pickle.root),
        "",
        &mut HashSet::new(),
        &mut views,
    );
    let entry = |(name, view): (String, View)| {
        let (file, place) = (path.to_owned(), format!("{}, tensor {name:?}", path.display()));
        let (dtype, shape) = (view.dtype, view.shape.clone());
        (
            name,
            LazyTensor::new(path, dtype, shape, move || {
                view.read(&file).map_err(|cause| Error::input(&place, cause, REMEDY))
            }),
        )
    };
    let step = pickle.field(pickle.root, "global_step").and_then(|step| pickle.int(step));
    Ok(Saved { tensors: views.into_iter().map(entry).collect(), step })
}

/// Every tensor of a small file, flat and by name.
pub fn read(path: &Path) -> Result<BTreeMap<String, Vec<f32>>> {
    // No expert comes near this, whereas a file's tensors can all be views of one storage.
    let mut room = 1 << 26;
    let read = |(name, entry): (String, LazyTensor)| {
        let fault =
            |problem: &dyn Display| Error::input(format!("{}, tensor {name:?}", path.display()), problem, REMEDY);
        let columns = entry.shape.iter().product();
        room = usize::checked_sub(room, columns).ok_or_else(|| fault(&"it is too large to be part of an expert"))?;
        let values = HostMatrix { rows: 1, columns, values: (entry.values)()? }.to_f32();
        if !values.iter().all(|value| value.is_finite()) {
            return Err(fault(&"it holds NaN or infinity"));
        }
        Ok((name, values))
    };
    open(path)?.tensors.into_iter().map(read).collect()
}

impl Container {
    /// One folder with `data.pkl`, and each storage as a file in `data`.
    fn of_archive(file: BufReader<File>) -> io::Result<Self> {
        let (mut archive, mut pickle, mut extents) = (ZipArchive::new(file)?, None, HashMap::new());
        for index in 0..archive.len() {
            let mut entry = archive.by_index_raw(index)?;
            let name = String::from_utf8_lossy(entry.name_raw())
                .split_once('/')
                .map(|(_, name)| name.to_owned())
                .unwrap_or_default();
            if entry.compression() != CompressionMethod::Stored {
                return Err(io::Error::other("another program has compressed it"));
            }
            if let Some((key, start)) = name.strip_prefix("data/").zip(entry.data_start()) {
                // PyTorch can be told to save without checksums.
                let checksum = Some(entry.crc32()).filter(|&checksum| checksum != 0);
                extents.insert(key.to_owned(), Extent { start, bytes: entry.compressed_size(), checksum });
            } else if name == "data.pkl" || name == "byteorder" {
                let mut bytes = Vec::new();
                entry.read_to_end(&mut bytes)?;
                if ![0, crc32fast::hash(&bytes)].contains(&entry.crc32()) || bytes == b"big" {
                    return Err(io::Error::other(format!("{name} fails its checksum, or is of a big-endian machine")));
                }
                pickle = pickle.or((name == "data.pkl").then_some(bytes));
            }
        }
        let pickle = Pickle::read(&mut &pickle.ok_or_else(|| io::Error::other("it has no data.pkl"))?[..])?;
        Ok(Self { pickle, extents })
    }

    /// Three pickles about the format, the saved object, the keys of its storages, and then each of those after its length.
    fn of_stream(mut file: BufReader<File>) -> io::Result<Self> {
        (0..3).try_for_each(|_| Pickle::read(&mut file).map(drop))?;
        let (pickle, keys) = (Pickle::read(&mut file)?, Pickle::read(&mut file)?);
        let mut container = Self { pickle, extents: HashMap::new() };
        let storages = (0..container.pickle.objects.len()).filter_map(|id| container.storage(id));
        let sizes: HashMap<_, _> =
            storages.map(|(key, dtype, count)| (key.to_owned(), count.saturating_mul(dtype.bitsize() / 8))).collect();
        let mut end = file.stream_position()?;
        for key in keys.items(keys.root).iter().filter_map(|&key| keys.text(key)) {
            let bytes = *sizes.get(key).ok_or_else(|| io::Error::other("a storage is of an unknown type"))? as u64;
            container.extents.insert(key.to_owned(), Extent { start: end.saturating_add(8), bytes, checksum: None });
            end = end.saturating_add(8).saturating_add(bytes);
        }
        if end > file.get_ref().metadata()?.len() {
            Err(io::Error::other("it ends within its tensors"))
        } else {
            Ok(container)
        }
    }

    fn size(&self, id: Id) -> Option<usize> {
        self.pickle.int(id)?.try_into().ok()
    }

    /// Its key, its number format and its length.
    fn storage(&self, id: Id) -> Option<(&str, Dtype, usize)> {
        let (pickle, &Object::Persistent(description)) = (&self.pickle, self.pickle.object(id)) else { return None };
        let &[_, class, key, _, count, ..] = pickle.items(description) else { return None };
        let class = pickle.text(class)?.rsplit('.').next()?.strip_suffix("Storage")?;
        Some((pickle.text(key)?, STORAGES.iter().find(|(name, _)| *name == class)?.1, self.size(count)?))
    }

    /// What a call of `function` would rebuild, if that is a dense tensor.
    fn view(&self, function: Id, arguments: Id, depth: usize) -> Option<View> {
        let (pickle, depth) = (&self.pickle, depth.checked_sub(1)?);
        let sizes = |id| {
            Some(pickle.items(id))
                .filter(|items| items.len() <= 8)?
                .iter()
                .map(|&id| self.size(id))
                .collect::<Option<Vec<_>>>()
        };
        match (pickle.text(function)?.strip_prefix("torch.")?, pickle.items(arguments)) {
            ("_utils._rebuild_tensor" | "_utils._rebuild_tensor_v2", &[storage, offset, shape, strides, ..]) => {
                let ((key, dtype, _), shape, strides) = (self.storage(storage)?, sizes(shape)?, sizes(strides)?);
                shape
                    .iter()
                    .try_fold(8, |bytes: usize, &size| bytes.checked_mul(size))
                    .filter(|_| shape.len() == strides.len())?;
                Some(View { extent: *self.extents.get(key)?, dtype, offset: self.size(offset)?, shape, strides })
            }
            ("_utils._rebuild_parameter" | "_utils._rebuild_parameter_with_state", &[data, ..]) => {
                match *pickle.object(data) {
                    Object::Call(function, arguments) => self.view(function, arguments, depth),
                    _ => None,
                }
            }
            ("_tensor._rebuild_from_type_v2", &[function, _, arguments, ..]) => self.view(function, arguments, depth),
            _ => None,
        }
    }

    /// The tensors of a mapping and of those within it, under their keys with dots between.
    fn gather(&self, mapping: Id, prefix: &str, seen: &mut HashSet<Id>, views: &mut BTreeMap<String, View>) {
        if prefix.len() > LONGEST_NAME || !seen.insert(mapping) {
            return;
        }
        for (key, value) in self.pickle.fields(mapping).filter(|(key, _)| key.len() <= LONGEST_NAME) {
            let view = match *self.pickle.object(value) {
                Object::Call(function, arguments) => self.view(function, arguments, DEEPEST),
                _ => None,
            };
            match view {
                Some(view) => drop(views.insert(format!("{prefix}{key}"), view)),
                None => self.gather(value, &format!("{prefix}{key}."), seen, views),
            }
        }
    }
}

impl View {
    fn read(&self, path: &Path) -> io::Result<HostData> {
        let (size, count) = (self.dtype.bitsize() / 8, self.shape.iter().product::<usize>());
        let mut bytes = if count == 0 { Vec::new() } else { self.span(path, size, count)? };
        let mut axes = self.shape.iter().zip(&self.strides).rev();
        if axes.try_fold(1, |dense, (&len, &stride)| (len == 1 || stride == dense).then_some(dense * len)).is_none() {
            let place = |index: usize| {
                let axes = self.shape.iter().zip(&self.strides).rev();
                axes.fold((0, index), |(place, rest), (len, stride)| (place + rest % len * stride, rest / len)).0
            };
            bytes = (0..count).flat_map(|index| &bytes[place(index) * size..][..size]).copied().collect();
        }
        Ok(match self.dtype {
            Dtype::F32 => HostData::F32(pod_collect_to_vec(&bytes)),
            Dtype::F64 => {
                HostData::F32(pod_collect_to_vec::<_, f64>(&bytes).into_iter().map(|value| value as f32).collect())
            }
            Dtype::BF16 => HostData::Bf16(pod_collect_to_vec(&bytes)),
            Dtype::F16 => HostData::F32(pod_collect_to_vec::<_, f16>(&bytes).to_f32_vec()),
            other => return Err(io::Error::other(format!("it holds {other}, not floats"))),
        })
    }

    /// The bytes from its first value to its last. Where they are a whole storage, its checksum is compared.
    fn span(&self, path: &Path, size: usize, count: usize) -> io::Result<Vec<u8>> {
        let (mut file, Extent { start, bytes: stored, checksum }) = (File::open(path)?, self.extent);
        let held = (stored.min(file.metadata()?.len().saturating_sub(start)) / size as u64) as usize;
        let reach = |(&len, &stride): (&usize, &usize)| stride.saturating_mul(len - 1);
        let len = self.shape.iter().zip(&self.strides).map(reach).fold(1, usize::saturating_add);
        if count > held || self.offset.saturating_add(len) > held {
            return Err(io::Error::other("it has more values than its storage"));
        }
        let mut bytes = vec![0; len * size];
        file.seek(SeekFrom::Start(start + (self.offset * size) as u64)).and_then(|_| file.read_exact(&mut bytes))?;
        if bytes.len() as u64 == stored && checksum.is_some_and(|checksum| checksum != crc32fast::hash(&bytes)) {
            return Err(io::Error::other("it is damaged: its values do not match their checksum"));
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn views_are_read_from_both_formats_past_a_trainers_other_objects() {
        for name in ["odd.pt", "odd-legacy.pt"] {
            let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/ilql").join(name);
            let expected = [
                ("inner.half", vec![0.5, -2.0]),
                ("parameter", vec![1.5]),
                ("part", vec![4.0, 5.0]),
                ("turned", vec![0.0, 3.0, 1.0, 4.0, 2.0, 5.0]),
            ];
            assert_eq!(read(&path).unwrap(), expected.map(|(name, values)| (name.to_owned(), values)).into(), "{name}");
            assert_eq!(open(&path).unwrap().step, Some(70_000));
        }
    }

    #[test]
    fn no_changed_or_missing_byte_causes_a_panic() {
        let (folder, mut refused) = (tempfile::tempdir().unwrap(), 0);
        for name in ["odd.pt", "odd-legacy.pt"] {
            let whole =
                std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/ilql").join(name)).unwrap();
            for at in 0..whole.len() {
                let changed = |byte: u8| [&whole[..at], &[byte], &whole[at + 1..]].concat();
                for bytes in [whole[..at].to_vec(), changed(0), changed(0xff), changed(whole[at] ^ 1)] {
                    std::fs::write(folder.path().join(name), bytes).unwrap();
                    refused += usize::from(read(&folder.path().join(name)).is_err());
                }
            }
        }
        assert!(refused > 5000, "{refused}");
    }
}
