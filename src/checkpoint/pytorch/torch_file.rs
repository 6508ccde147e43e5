//! Opens a file of `torch.save` as named, lazily read tensors.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use super::container::Container;
use super::state_dict::find_tensors;
use crate::backend::HostMatrix;
use crate::checkpoint::errors::{LFS_POINTER_PREFIX, lfs_pointer_error};
use crate::checkpoint::lazy_tensor::LazyTensor;
use crate::util::error::{Error, Result};

const HELP: &str = "give a whole file of named tensors that `torch.save` wrote; if a copy broke off, copy it again";

/// The limit on all values that [`read_flat_f32`] returns. No SVF adapter comes near it, whereas a small file can have
/// any number of tensors that are views of one storage.
const MAX_TOTAL_NUMEL: usize = 1 << 26;

/// What a file holds, with no tensor read yet.
pub struct TorchFile {
    /// The tensors under `state_dict` if there is such a key, and all tensors otherwise.
    pub tensors: BTreeMap<String, LazyTensor>,
    /// The step at which a trainer saved the file.
    pub global_step: Option<i64>,
}

impl TorchFile {
    pub fn open(path: &Path) -> Result<Self> {
        let container = open_container(path)?;
        let mut tensors = BTreeMap::new();
        for (name, view) in find_tensors(&container) {
            let file = path.to_owned();
            let location = tensor_location(path, &name);
            let dtype = view.dtype;
            let shape = view.shape.clone();
            let loader = move || view.read(&file).map_err(|cause| Error::input(&location, cause, HELP));
            tensors.insert(name, LazyTensor::new(path, dtype, shape, loader));
        }
        let pickle = &container.pickle;
        let global_step = pickle.field(pickle.root, "global_step").and_then(|step| pickle.int(step));
        Ok(Self { tensors, global_step })
    }
}

/// Reads every tensor of a small file, flattened and as f32.
pub fn read_flat_f32(path: &Path) -> Result<BTreeMap<String, Vec<f32>>> {
    let mut numel_left = MAX_TOTAL_NUMEL;
    let mut flattened = BTreeMap::new();
    for (name, tensor) in TorchFile::open(path)?.tensors {
        let tensor_error = |problem: &str| Error::input(tensor_location(path, &name), problem, HELP);
        let numel: usize = tensor.shape.iter().product();
        if numel > numel_left {
            return Err(tensor_error("it is too large to be part of an expert"));
        }
        numel_left -= numel;
        let values = HostMatrix { rows: 1, columns: numel, values: tensor.load()? }.to_f32();
        if !values.iter().all(|value| value.is_finite()) {
            return Err(tensor_error("it holds NaN or infinity"));
        }
        flattened.insert(name, values);
    }
    Ok(flattened)
}

/// Tells the format from the first bytes of the file, and parses it.
fn open_container(path: &Path) -> Result<Container> {
    let read_error = |cause| Error::reading(path, &cause);
    let mut file = BufReader::new(File::open(path).map_err(read_error)?);
    let container = match file.fill_buf().map_err(read_error)? {
        [b'P', b'K', ..] => Container::from_zip(file),
        // A pickle begins with the opcode `PROTO`.
        [0x80, ..] => Container::from_legacy_stream(file),
        start if start.starts_with(LFS_POINTER_PREFIX) => return Err(lfs_pointer_error(path)),
        _ => Err(io::Error::other("it does not begin like one")),
    };
    container.map_err(|cause| {
        let problem = format!("it cannot be read as a PyTorch file, and may be cut off: {cause}");
        Error::input(path.display(), problem, HELP)
    })
}

fn tensor_location(path: &Path, name: &str) -> String {
    format!("{}, tensor {name:?}", path.display())
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use super::*;

    /// The same objects as a ZIP archive and in the legacy format.
    const FIXTURES: [&str; 2] = ["odd.pt", "odd-legacy.pt"];

    fn fixture_path(name: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/ilql").join(name)
    }

    #[test]
    fn strided_views_are_read_from_both_formats_past_a_trainers_other_objects() {
        let expected = BTreeMap::from([
            ("inner.half".to_owned(), vec![0.5, -2.0]),
            ("parameter".to_owned(), vec![1.5]),
            ("part".to_owned(), vec![4.0, 5.0]),
            ("turned".to_owned(), vec![0.0, 3.0, 1.0, 4.0, 2.0, 5.0]),
        ]);
        for name in FIXTURES {
            let path = fixture_path(name);
            assert_eq!(read_flat_f32(&path).unwrap(), expected, "{name}");
            assert_eq!(TorchFile::open(&path).unwrap().global_step, Some(70_000));
        }
    }

    #[test]
    fn no_changed_or_missing_byte_causes_a_panic() {
        let dir = tempfile::tempdir().unwrap();
        let mut num_refused = 0;
        for name in FIXTURES {
            let original = std::fs::read(fixture_path(name)).unwrap();
            let path = dir.path().join(name);
            for offset in 0..original.len() {
                let truncated = original[..offset].to_vec();
                let with_byte = |byte: u8| [&original[..offset], &[byte], &original[offset + 1..]].concat();
                for damaged in [truncated, with_byte(0), with_byte(0xff), with_byte(original[offset] ^ 1)] {
                    std::fs::write(&path, damaged).unwrap();
                    num_refused += usize::from(read_flat_f32(&path).is_err());
                }
            }
        }
        assert!(num_refused > 5000, "{num_refused}");
    }
}
