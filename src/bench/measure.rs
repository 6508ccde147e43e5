//! Timing a workload, and counting what it asks of a GPU.

use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use serde::Serialize;

use crate::backend::{DeviceCounters, DeviceInfo};
use crate::util::error::{Error, Result};
use crate::util::monitor::{Monitor, Stage, check_stop};

/// A workload is timed this many times, or until the timings add up to [`TIME_BUDGET_SECONDS`].
const MAX_TIMINGS: usize = 5;
const TIME_BUDGET_SECONDS: f64 = 10.0;

/// What a workload asks of a GPU. A *step* is one step of training, or the last step of decoding.
#[derive(Debug, Clone, Copy, Serialize)]
#[non_exhaustive]
pub struct GpuUsage {
    /// The kernels that one step launches.
    pub launches: u64,
    /// The copies from the device to the host in one step.
    pub readbacks: u64,
    /// The most bytes that tensors took at once, weights included, like PyTorch's `max_memory_allocated`.
    pub peak_device_bytes: u64,
    /// The most bytes that the allocator held at once, like PyTorch's `max_memory_reserved`.
    pub reserved_device_bytes: u64,
    /// What Temper's estimate expected `peak_device_bytes` to be at most.
    pub planned_device_bytes: u64,
}

pub struct Measurement {
    /// The median of the timings.
    pub seconds: f64,
    pub gpu: Option<GpuUsage>,
}

/// Measures passes of a workload. As their monitor, it notes the device's counters after each step of decoding.
pub struct Stopwatch<'a, B: DeviceInfo> {
    device: B::Device,
    monitor: &'a dyn Monitor,
    /// The counters at the start of the pass that is being counted, and after each of its steps. It is empty otherwise.
    step_counters: Mutex<Vec<DeviceCounters>>,
}

impl<B: DeviceInfo> Monitor for Stopwatch<'_, B> {
    fn progress(&self, stage: Stage, _done: u64, _total: u64) {
        let mut step_counters = self.step_counters.lock().unwrap_or_else(PoisonError::into_inner);
        if stage == Stage::Generate && !step_counters.is_empty() {
            step_counters.extend(B::counters(&self.device));
        }
    }

    fn should_stop(&self) -> bool {
        self.monitor.should_stop()
    }
}

impl<'a, B: DeviceInfo> Stopwatch<'a, B> {
    pub fn new(device: B::Device, monitor: &'a dyn Monitor) -> Self {
        Self { device, monitor, step_counters: Mutex::default() }
    }

    /// Runs `pass` to warm up, then to time it, and on a GPU once more to count.
    pub fn measure(&self, pass: &mut dyn FnMut() -> Result<()>, planned_device_bytes: f64) -> Result<Measurement> {
        // A software renderer is so slow that it gets a single pass. Its times say nothing of a card's anyway.
        if B::is_software_renderer(&self.device) {
            return self.count(pass, planned_device_bytes);
        }
        self.time(pass)?;
        let mut timings = Vec::new();
        while timings.len() < MAX_TIMINGS && timings.iter().sum::<f64>() < TIME_BUDGET_SECONDS {
            timings.push(self.time(pass)?);
        }
        timings.sort_by(f64::total_cmp);
        let seconds = f64::midpoint(timings[(timings.len() - 1) / 2], timings[timings.len() / 2]);
        let is_gpu = B::counters(&self.device).is_some();
        let gpu = if is_gpu { self.count(pass, planned_device_bytes)?.gpu } else { None };
        Ok(Measurement { seconds, gpu })
    }

    /// Returns the seconds until the device has finished one pass.
    fn time(&self, pass: &mut dyn FnMut() -> Result<()>) -> Result<f64> {
        check_stop(self.monitor)?;
        let started = Instant::now();
        pass()?;
        let help = "check the device's memory, and run `temper doctor`";
        B::sync(&self.device).map_err(|cause| Error::failure(format!("the {} backend", B::describe()), cause, help))?;
        Ok(started.elapsed().as_secs_f64())
    }

    fn count(&self, pass: &mut dyn FnMut() -> Result<()>, planned_device_bytes: f64) -> Result<Measurement> {
        let lock = || self.step_counters.lock().unwrap_or_else(PoisonError::into_inner);
        // What the allocator kept from earlier work, such as autotuning, is no part of this workload.
        B::memory_cleanup(&self.device);
        B::track_peak_memory(&self.device, true);
        *lock() = B::counters(&self.device).into_iter().collect();
        let seconds = self.time(pass);
        B::track_peak_memory(&self.device, false);

        let mut step_counters = std::mem::take(&mut *lock());
        // A step of training reports no progress, so it ends with the pass.
        if step_counters.len() == 1 {
            step_counters.extend(B::counters(&self.device));
        }
        let gpu = step_counters.last_chunk().map(|[before, after]| GpuUsage {
            launches: after.launches - before.launches,
            readbacks: after.readbacks - before.readbacks,
            peak_device_bytes: after.peak_allocated_bytes,
            reserved_device_bytes: after.peak_reserved_bytes,
            planned_device_bytes: planned_device_bytes as u64,
        });
        Ok(Measurement { seconds: seconds?, gpu })
    }
}
