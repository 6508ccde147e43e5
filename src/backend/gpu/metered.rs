//! A CubeCL runtime that counts launches, read-backs and peak memory, and otherwise passes every call on.
//!
//! CubeCL has no such counters. Here they see Burn's kernels as well as Temper's.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn_cubecl::cubecl;
use cubecl::bytes::Bytes;
use cubecl::client::ComputeClient;
use cubecl::device::{DeviceId, DeviceService, ServerUtilitiesHandle};
use cubecl::future::DynFut;
use cubecl::ir::TargetProperties;
use cubecl::profile::ProfileDuration;
use cubecl::server::{
    Binding, ComputeServer, CopyDescriptor, Handle, KernelArguments, MemoryLayout, MemoryLayoutDescriptor,
    MemoryLayoutPolicy, ProfileError, ProfilingToken, ServerCommunication, ServerError, ServerUtilities,
};
use cubecl::stream_id::StreamId;
use cubecl::zspace::{Shape, Strides};
use cubecl::{CubeCount, ExecutionMode, MemoryAllocationMode, MemoryUsage, Runtime};
use cubecl_runtime::logging::ServerLogger;
use cubecl_runtime::memory_management::ManagedMemoryHandle;
use cubecl_runtime::storage::{ComputeStorage, ManagedResource};

use crate::backend::DeviceCounters;

/// The runtime `R`, with counters.
#[derive(Debug, Clone)]
pub struct Metered<R>(PhantomData<R>);

impl<R: Runtime> Metered<R> {
    pub fn counters(device: &R::Device) -> DeviceCounters {
        Self::with_meter(device, |meter| meter.counters)
    }

    pub fn track_peak_memory(device: &R::Device, is_on: bool) {
        Self::with_meter(device, |meter| {
            meter.tracks_memory = is_on;
            if is_on {
                meter.counters = DeviceCounters { peak_allocated_bytes: 0, peak_reserved_bytes: 0, ..meter.counters };
            }
        });
    }

    fn with_meter<T>(device: &R::Device, visit: impl FnOnce(&mut Meter) -> T) -> T {
        let client = Self::client(device);
        // The server has a thread of its own. Any call that returns a value waits until it has seen the earlier ones.
        let _ = client.memory_usage();
        visit(&mut client.info().lock_meter())
    }
}

impl<R: Runtime> Runtime for Metered<R> {
    type Compiler = R::Compiler;
    type Server = MeteredServer<R::Server>;
    type Device = R::Device;

    fn client(device: &R::Device) -> ComputeClient<Self> {
        ComputeClient::load(device)
    }

    /// `R::name` would need a client of `R`, which would open the device a second time.
    fn name(_client: &ComputeClient<Self>) -> &'static str {
        std::any::type_name::<R>().rsplit("::").next().unwrap_or_default()
    }

    fn require_array_lengths() -> bool {
        R::require_array_lengths()
    }

    fn max_cube_count() -> (u32, u32, u32) {
        R::max_cube_count()
    }

    fn can_read_tensor(shape: &Shape, strides: &Strides) -> bool {
        R::can_read_tensor(shape, strides)
    }

    fn target_properties() -> TargetProperties {
        R::target_properties()
    }

    fn enumerate_devices(type_id: u16, info: &MeteredInfo<R::Server>) -> Vec<DeviceId> {
        R::enumerate_devices(type_id, &info.inner.info)
    }

    fn enumerate_all_devices(info: &MeteredInfo<R::Server>) -> Vec<DeviceId> {
        R::enumerate_all_devices(&info.inner.info)
    }
}

#[derive(Debug, Default)]
struct Meter {
    counters: DeviceCounters,
    tracks_memory: bool,
}

/// What a server shares with its clients.
#[derive(Debug)]
pub struct MeteredInfo<S: ComputeServer> {
    pub(super) inner: Arc<ServerUtilities<S>>,
    meter: Mutex<Meter>,
}

impl<S: ComputeServer> MeteredInfo<S> {
    fn lock_meter(&self) -> MutexGuard<'_, Meter> {
        self.meter.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The inner server's policy, which cannot be cloned.
pub struct SharedLayoutPolicy<S: ComputeServer>(Arc<ServerUtilities<S>>);

impl<S: ComputeServer> MemoryLayoutPolicy for SharedLayoutPolicy<S> {
    fn apply(&self, stream_id: StreamId, descriptors: &[MemoryLayoutDescriptor]) -> (Handle, Vec<MemoryLayout>) {
        self.0.layout_policy.apply(stream_id, descriptors)
    }
}

#[derive(Debug)]
pub struct MeteredServer<S: ComputeServer> {
    inner: S,
    utilities: Arc<ServerUtilities<Self>>,
}

impl<S: ComputeServer> DeviceService for MeteredServer<S> {
    fn init(device_id: DeviceId) -> Self {
        let inner = S::init(device_id);
        let shared = ComputeServer::utilities(&inner);
        let info = MeteredInfo { inner: Arc::clone(&shared), meter: Mutex::default() };
        let utilities =
            ServerUtilities::new(shared.properties.clone(), inner.logger(), info, SharedLayoutPolicy(shared));
        Self { inner, utilities: Arc::new(utilities) }
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

/// Each process uses one card, and ranks talk through MPI.
impl<S: ComputeServer> ServerCommunication for MeteredServer<S> {
    const SERVER_COMM_ENABLED: bool = false;
}

impl<S: ComputeServer> ComputeServer for MeteredServer<S> {
    type Kernel = S::Kernel;
    type Info = MeteredInfo<S>;
    type MemoryLayoutPolicy = SharedLayoutPolicy<S>;
    type Storage = S::Storage;

    fn initialize_memory(&mut self, memory: ManagedMemoryHandle, size: u64, stream_id: StreamId) {
        // Without this reference, a tensor that the client has already dropped would be free again before it is counted.
        let _alive = memory.clone().binding();
        self.inner.initialize_memory(memory, size, stream_id);
        let mut meter = self.utilities.info.lock_meter();
        if meter.tracks_memory
            && let Ok(usage) = self.inner.memory_usage(stream_id)
        {
            let counters = &mut meter.counters;
            counters.peak_allocated_bytes = counters.peak_allocated_bytes.max(usage.bytes_in_use);
            counters.peak_reserved_bytes = counters.peak_reserved_bytes.max(usage.bytes_reserved);
        }
    }

    fn read(
        &mut self,
        descriptors: Vec<CopyDescriptor>,
        stream_id: StreamId,
    ) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        self.utilities.info.lock_meter().counters.readbacks += 1;
        self.inner.read(descriptors, stream_id)
    }

    #[expect(unsafe_code, reason = "CubeCL declares the method unsafe")]
    unsafe fn launch(
        &mut self,
        kernel: S::Kernel,
        count: CubeCount,
        bindings: KernelArguments,
        mode: ExecutionMode,
        stream_id: StreamId,
    ) {
        self.utilities.info.lock_meter().counters.launches += 1;
        // SAFETY: The caller has made the same promise about this kernel and mode.
        unsafe { self.inner.launch(kernel, count, bindings, mode, stream_id) }
    }

    fn staging(&mut self, sizes: &[usize], stream_id: StreamId) -> Result<Vec<Bytes>, ServerError> {
        self.inner.staging(sizes, stream_id)
    }

    fn logger(&self) -> Arc<ServerLogger> {
        self.inner.logger()
    }

    fn utilities(&self) -> Arc<ServerUtilities<Self>> {
        Arc::clone(&self.utilities)
    }

    fn write(&mut self, descriptors: Vec<(CopyDescriptor, Bytes)>, stream_id: StreamId) {
        self.inner.write(descriptors, stream_id);
    }

    fn sync(&mut self, stream_id: StreamId) -> DynFut<Result<(), ServerError>> {
        self.inner.sync(stream_id)
    }

    fn get_resource(
        &mut self,
        binding: Binding,
        stream_id: StreamId,
    ) -> Result<ManagedResource<<S::Storage as ComputeStorage>::Resource>, ServerError> {
        self.inner.get_resource(binding, stream_id)
    }

    fn flush(&mut self, stream_id: StreamId) -> Result<(), ServerError> {
        self.inner.flush(stream_id)
    }

    fn memory_usage(&mut self, stream_id: StreamId) -> Result<MemoryUsage, ServerError> {
        self.inner.memory_usage(stream_id)
    }

    fn memory_cleanup(&mut self, stream_id: StreamId) {
        self.inner.memory_cleanup(stream_id);
    }

    fn start_profile(&mut self, stream_id: StreamId) -> Result<ProfilingToken, ServerError> {
        self.inner.start_profile(stream_id)
    }

    fn end_profile(&mut self, stream_id: StreamId, token: ProfilingToken) -> Result<ProfileDuration, ProfileError> {
        self.inner.end_profile(stream_id, token)
    }

    fn allocation_mode(&mut self, mode: MemoryAllocationMode, stream_id: StreamId) {
        self.inner.allocation_mode(mode, stream_id);
    }
}
