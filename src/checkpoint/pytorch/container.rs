//! The two layouts in which `torch.save` puts a pickle and its storages into one file.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};

use zip::{CompressionMethod, ZipArchive};

use super::storage::{StorageInfo, StorageLocation};
use crate::checkpoint::pickle::{Pickle, unpickle};

/// The saved object, and the locations of the storages that it refers to.
pub struct Container {
    pub pickle: Pickle,
    /// The location of each storage, by its key.
    pub storages: HashMap<String, StorageLocation>,
}

impl Container {
    /// Reads a ZIP archive of one folder, which has `data.pkl`, and each storage as the file `data/<key>`.
    pub fn from_zip(file: BufReader<File>) -> io::Result<Self> {
        let mut archive = ZipArchive::new(file)?;
        let mut pickle_bytes = None;
        let mut storages = HashMap::new();
        for index in 0..archive.len() {
            let mut entry = archive.by_index_raw(index)?;
            if entry.compression() != CompressionMethod::Stored {
                return Err(io::Error::other("another program has compressed it"));
            }
            let path = String::from_utf8_lossy(entry.name_raw()).into_owned();
            let Some((_folder, name)) = path.split_once('/') else { continue };
            // PyTorch can be told to save without checksums, and then writes 0.
            let crc32 = (entry.crc32() != 0).then_some(entry.crc32());

            if let Some(key) = name.strip_prefix("data/")
                && let Some(start) = entry.data_start()
            {
                storages.insert(key.to_owned(), StorageLocation { start, num_bytes: entry.compressed_size(), crc32 });
            } else if name == "data.pkl" || name == "byteorder" {
                let mut bytes = Vec::new();
                entry.read_to_end(&mut bytes)?;
                if crc32.is_some_and(|crc32| crc32 != crc32fast::hash(&bytes)) || bytes == b"big" {
                    return Err(io::Error::other(format!("{name} fails its checksum, or is of a big-endian machine")));
                }
                if name == "data.pkl" && pickle_bytes.is_none() {
                    pickle_bytes = Some(bytes);
                }
            }
        }
        let pickle_bytes = pickle_bytes.ok_or_else(|| io::Error::other("it has no data.pkl"))?;
        Ok(Self { pickle: unpickle(&mut pickle_bytes.as_slice())?, storages })
    }

    /// Reads the legacy format: five pickles, and then each storage after its length.
    pub fn from_legacy_stream(mut file: BufReader<File>) -> io::Result<Self> {
        const LENGTH_PREFIX_BYTES: u64 = 8;
        let _magic_number = unpickle(&mut file)?;
        let _protocol_version = unpickle(&mut file)?;
        let _system_info = unpickle(&mut file)?;
        let pickle = unpickle(&mut file)?;
        let storage_keys = unpickle(&mut file)?;

        let mut bytes_by_key = HashMap::new();
        for storage in pickle.ids().filter_map(|id| StorageInfo::parse(&pickle, id)) {
            bytes_by_key.insert(storage.key, storage.numel.saturating_mul(storage.dtype.bitsize() / 8) as u64);
        }

        let mut storages = HashMap::new();
        let mut end = file.stream_position()?;
        for key in storage_keys.items(storage_keys.root).iter().filter_map(|&id| storage_keys.text(id)) {
            let num_bytes =
                *bytes_by_key.get(key).ok_or_else(|| io::Error::other("a storage is of an unknown type"))?;
            let start = end.saturating_add(LENGTH_PREFIX_BYTES);
            storages.insert(key.to_owned(), StorageLocation { start, num_bytes, crc32: None });
            end = start.saturating_add(num_bytes);
        }
        if end > file.get_ref().metadata()?.len() {
            return Err(io::Error::other("it ends within its tensors"));
        }
        Ok(Self { pickle, storages })
    }
}
