//! What a device can hold, and the sizes of batches that follow from that.

/// A GPU's KV cache grows to this many times what it needs. That keeps the copying linear in its final size, and wastes
/// little of a large cache.
pub const GPU_KV_CACHE_GROWTH: f64 = 1.25;

/// A device's memory and limits at one moment.
#[derive(Debug, Clone, Copy)]
pub struct DeviceProfile {
    pub memory: DeviceMemory,
    /// It is `None` for a processor.
    pub gpu: Option<GpuProfile>,
}

/// The memory in which a device keeps its tensors.
#[derive(Debug, Clone, Copy)]
#[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), allow(dead_code))]
pub enum DeviceMemory {
    /// It shares the host's.
    Host,
    /// It has its own, of which this much is free.
    Free { bytes: f64 },
    /// It has its own, of a size that cannot be asked for.
    Unknown,
}

/// What sets one GPU apart from another, beside its free memory.
///
/// CubeCL cuts tensors from *pages*. The largest page is the largest buffer, and the others are 4, 16, 64 and more times
/// smaller.
#[derive(Debug, Clone, Copy)]
pub struct GpuProfile {
    /// The size of the largest buffer: wgpu's limit for one binding, or a quarter of a CUDA card.
    pub max_page_bytes: f64,
    pub has_tensor_cores: bool,
}

impl GpuProfile {
    /// Returns the size of the largest tensor. The kernels' 32-bit indices also bound it.
    pub fn max_tensor_bytes(&self) -> f64 {
        self.max_page_bytes.min(f64::from(u32::MAX))
    }

    /// Returns the size above which a tensor makes the allocator take one of the largest pages.
    pub fn large_tensor_bytes(&self) -> f64 {
        (self.max_page_bytes / 8.0).min(self.max_tensor_bytes())
    }

    /// Returns what the allocator may hold beyond its tensors, which is one page of each size that they use.
    pub fn allocator_slack_bytes(&self, largest_tensor_bytes: f64) -> f64 {
        const MIN_DIVIDED_PAGE_BYTES: f64 = (32 << 20) as f64;
        // Each size of page is a quarter of the one before, and takes tensors up to an eighth of that one's.
        let mut page_bytes = self.max_page_bytes;
        let mut smaller_page_takes = self.max_page_bytes / 8.0;
        while largest_tensor_bytes <= smaller_page_takes && page_bytes >= MIN_DIVIDED_PAGE_BYTES {
            page_bytes /= 4.0;
            smaller_page_takes /= 8.0;
        }
        // The smaller pages add up to a third of this one.
        page_bytes * 4.0 / 3.0
    }
}

/// A batch whose number of rows is to be chosen.
pub struct BatchSizing {
    /// What suits a processor's caches. A GPU whose free memory is unknown gets it too.
    pub default_rows: usize,
    /// A larger batch would be no faster on a GPU.
    pub max_rows: usize,
    /// The bytes of one row in all of the batch's tensors together.
    pub bytes_per_row: f64,
    /// The bytes of one row in the largest of them.
    pub widest_row_bytes: f64,
    /// The share of a GPU's free memory up to which the batch grows.
    pub share_of_free_memory: f64,
}

impl DeviceProfile {
    pub const CPU: Self = Self { memory: DeviceMemory::Host, gpu: None };

    /// Returns the free bytes of a GPU with a memory of its own, if they are known.
    pub fn free_bytes(&self) -> Option<f64> {
        match self.memory {
            DeviceMemory::Free { bytes } => Some(bytes),
            DeviceMemory::Host | DeviceMemory::Unknown => None,
        }
    }

    /// Returns those of the [`free_bytes`](Self::free_bytes) that the allocator can be relied on to give to tensors.
    pub fn usable_bytes(&self) -> Option<f64> {
        let gpu = self.gpu?;
        let free_bytes = self.free_bytes()?.max(0.0);
        // Where little is free, the tensors that are sized from it are too small to use the larger pages.
        Some(free_bytes - gpu.allocator_slack_bytes(gpu.large_tensor_bytes()).min(free_bytes / 2.0))
    }

    /// Returns the same profile, but with a memory of its own if it shares the host's. No size of a batch changes with
    /// that, and an estimate then counts the device's tensors apart.
    pub fn apart_from_host(self) -> Self {
        match self.memory {
            DeviceMemory::Host => Self { memory: DeviceMemory::Unknown, ..self },
            DeviceMemory::Free { .. } | DeviceMemory::Unknown => self,
        }
    }

    /// Returns the profile that the device will have once `used_bytes` more are allocated.
    pub fn after_allocating(mut self, used_bytes: f64) -> Self {
        if let DeviceMemory::Free { bytes } = &mut self.memory {
            *bytes -= used_bytes;
        }
        self
    }

    /// Returns how many rows of this size one tensor can have, and at least 1.
    pub fn max_rows_in_tensor(&self, row_bytes: f64) -> usize {
        self.gpu.map_or(usize::MAX, |gpu| ((gpu.max_tensor_bytes() / row_bytes) as usize).max(1))
    }

    /// Returns the rows that a batch should have. Above the default it is a power of two, so that small changes of the
    /// free memory change nothing.
    pub fn batch_rows(&self, sizing: BatchSizing) -> usize {
        let mut rows = sizing.default_rows;
        if let (Some(gpu), Some(usable_bytes)) = (self.gpu, self.usable_bytes()) {
            let by_memory = sizing.share_of_free_memory * usable_bytes / sizing.bytes_per_row;
            let by_tensor = gpu.large_tensor_bytes() / sizing.widest_row_bytes;
            let affordable = (by_memory.min(by_tensor) as usize).clamp(1, sizing.max_rows);
            rows = rows.max(1 << affordable.ilog2());
        }
        rows.min(self.max_rows_in_tensor(sizing.widest_row_bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows_on(memory: DeviceMemory, max_page_bytes: f64) -> usize {
        let gpu = Some(GpuProfile { max_page_bytes, has_tensor_cores: false });
        DeviceProfile { memory, gpu }.batch_rows(BatchSizing {
            default_rows: 96,
            max_rows: 1024,
            bytes_per_row: 3e6,
            widest_row_bytes: 5e5,
            share_of_free_memory: 0.1,
        })
    }

    #[test]
    fn a_batch_grows_with_free_memory_and_stays_within_one_buffer() {
        assert_eq!(rows_on(DeviceMemory::Free { bytes: 64e9 }, 20e9), 1024);
        assert_eq!(rows_on(DeviceMemory::Free { bytes: 9e9 }, 6e9), 128);
        assert_eq!(rows_on(DeviceMemory::Free { bytes: -1e9 }, 6e9), 96);
        assert_eq!(rows_on(DeviceMemory::Free { bytes: 64e9 }, 2e9), 256);
        assert_eq!(rows_on(DeviceMemory::Unknown, 2e9), 96);
        assert_eq!(rows_on(DeviceMemory::Host, 2e7), 40);
    }

    #[test]
    fn small_tensors_leave_little_slack_even_on_a_large_card() {
        let gpu = GpuProfile { max_page_bytes: 19.2e9, has_tensor_cores: true };
        let slack = [0.0, 30e6, 200e6, 2e9, 3e9].map(|tensor_bytes| gpu.allocator_slack_bytes(tensor_bytes).round());
        assert_eq!(slack, [25e6, 0.4e9, 1.6e9, 6.4e9, 25.6e9]);
    }
}
