//! An NVIDIA card that computes nothing, for what can be checked without one.
//!
//! It has a card's properties and CubeCL's real allocator, so Temper takes the paths that it would take there, tensor
//! cores included, and its launches and its memory are real. Every read gives zeros.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use burn_cubecl::{CubeBackend, cubecl};
use burn_cuda::CudaDevice;
use cubecl::bytes::Bytes;
use cubecl::client::ComputeClient;
use cubecl::cuda::{CudaCompiler, CudaRuntime};
use cubecl::device::{DeviceId, DeviceService, ServerUtilitiesHandle};
use cubecl::features::{MmaConfig, Plane, TypeUsage};
use cubecl::future::DynFut;
use cubecl::ir::{
    AddressType, DeviceProperties, ElemType, FloatKind, HardwareProperties, IntKind, MemoryDeviceProperties,
    TargetProperties, UIntKind, VectorSize,
};
use cubecl::profile::{ProfileDuration, TimingMethod};
use cubecl::server::{
    Binding, ComputeServer, CopyDescriptor, KernelArguments, ProfileError, ProfilingToken, ServerCommunication,
    ServerError, ServerUtilities,
};
use cubecl::stream_id::StreamId;
use cubecl::zspace::{Shape, Strides};
use cubecl::{
    Compiler, CubeCount, CubeTask, ExecutionMode, MemoryAllocationMode, MemoryConfiguration, MemoryUsage, Runtime,
};
use cubecl_runtime::allocator::PitchedMemoryLayoutPolicy;
use cubecl_runtime::logging::ServerLogger;
use cubecl_runtime::memory_management::{ManagedMemoryHandle, MemoryManagement, MemoryManagementOptions};
use cubecl_runtime::server::IoError;
use cubecl_runtime::storage::{ComputeStorage, ManagedResource, StorageHandle, StorageId, StorageUtilization};
use cubecl_runtime::timestamp_profiler::TimestampProfiler;

use crate::backend::gpu::metered::Metered;
use crate::backend::gpu::runtime::{bytes_in_use, device_profile};
use crate::backend::{DeviceCounters, DeviceInfo, DeviceMemory, DeviceProfile};

const ALIGNMENT: usize = 512;

/// The backend. A device's index is that of its card in [`CARDS`].
pub type Simulated = CubeBackend<Metered<SimulatedRuntime>, f32, i32, u8>;

pub struct Card {
    /// The compute capability, as 90 for `sm_90`.
    pub architecture: u32,
    pub memory_bytes: u64,
}

/// Each test has cards of its own, so that none sees the tensors of another.
pub const CARDS: [Card; 6] = [
    Card { architecture: 75, memory_bytes: 16_000_000_000 },
    Card { architecture: 80, memory_bytes: 40_000_000_000 },
    Card { architecture: 90, memory_bytes: 80_000_000_000 },
    Card { architecture: 89, memory_bytes: 24_000_000_000 },
    Card { architecture: 90, memory_bytes: 80_000_000_000 },
    Card { architecture: 90, memory_bytes: 80_000_000_000 },
];

/// The cards on which the kernels are compiled.
pub const NVRTC_CARDS: [usize; 3] = [0, 1, 2];
/// The cards on which work is only planned.
pub const CARD_OF_24_GB: usize = 3;
pub const CARD_OF_80_GB: usize = 4;
/// The card on which launches and memory are measured.
pub const MEASURED_CARD: usize = 5;

/// A kernel that was launched, as CUDA C++.
pub struct KernelSource {
    /// The path of its Rust type.
    pub name: &'static str,
    /// It is `None` if CubeCL has declined the kernel, for instructions that the card does not report.
    pub source: Option<String>,
}

/// Returns every variant of every kernel that has been launched on one of the [`NVRTC_CARDS`].
pub fn take_kernel_sources(device: &CudaDevice) -> Vec<KernelSource> {
    let client = Metered::<SimulatedRuntime>::client(device);
    client.memory_usage().unwrap();
    std::mem::take(&mut *client.info().inner.info.sources.lock().unwrap()).into_values().collect()
}

impl DeviceInfo for Simulated {
    fn describe() -> String {
        "simulated cuda".to_owned()
    }

    fn profile(device: &CudaDevice) -> DeviceProfile {
        let bytes = CARDS[device.index].memory_bytes as f64 - bytes_in_use::<Metered<SimulatedRuntime>>(device);
        device_profile::<Metered<SimulatedRuntime>>(device, || DeviceMemory::Free { bytes })
    }

    fn counters(device: &CudaDevice) -> Option<DeviceCounters> {
        Some(Metered::<SimulatedRuntime>::counters(device))
    }

    fn track_peak_memory(device: &CudaDevice, is_on: bool) {
        Metered::<SimulatedRuntime>::track_peak_memory(device, is_on);
    }
}

/// Returns what CubeCL reports of such a card, without the instructions that only some of Burn's kernels use.
fn properties(card: &Card) -> DeviceProperties {
    let memory = MemoryDeviceProperties { max_page_size: card.memory_bytes / 4, alignment: ALIGNMENT as u64 };
    let hardware = HardwareProperties {
        load_width: 128,
        plane_size_min: 32,
        plane_size_max: 32,
        max_bindings: 1024,
        max_shared_memory_size: 64 << 10,
        max_cube_count: CudaRuntime::max_cube_count(),
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1024, 64),
        num_streaming_multiprocessors: Some(108),
        num_tensor_cores: Some(4),
        min_tensor_cores_dim: Some(8),
        num_cpu_cores: None,
        max_vector_size: VectorSize::MAX,
    };
    let mut properties = DeviceProperties::new(Default::default(), memory, hardware, TimingMethod::System);
    properties.register_address_type(AddressType::U32);
    properties.register_address_type(AddressType::U64);
    let [f16, bf16, tf32, f32] =
        [FloatKind::F16, FloatKind::BF16, FloatKind::TF32, FloatKind::F32].map(ElemType::Float);
    let integers = [ElemType::Int(IntKind::I32), ElemType::UInt(UIntKind::U32), ElemType::UInt(UIntKind::U8)];
    for element in [f16, bf16, f32, ElemType::Bool].into_iter().chain(integers) {
        properties.register_type_usage(element, TypeUsage::all());
    }
    properties.register_type_usage(tf32, TypeUsage::Conversion);
    properties.features.plane.insert(Plane::Ops);

    // CubeCL lists bf16 even for the cards that cannot compile it.
    let mut tensor_core_inputs = vec![(f16, 16), (bf16, 16)];
    if card.architecture >= 80 {
        tensor_core_inputs.push((tf32, 8));
    }
    for (input, k) in tensor_core_inputs {
        let config = MmaConfig { a_type: input.into(), b_type: input.into(), cd_type: f32.into(), m: 16, n: 16, k };
        properties.features.matmul.cmma.insert(config);
    }
    properties
}

#[derive(Debug, Clone)]
pub struct SimulatedRuntime;

impl Runtime for SimulatedRuntime {
    type Compiler = CudaCompiler;
    type Server = SimulatedServer;
    type Device = CudaDevice;

    fn client(device: &CudaDevice) -> ComputeClient<Self> {
        ComputeClient::load(device)
    }

    fn name(_client: &ComputeClient<Self>) -> &'static str {
        "simulated"
    }

    fn require_array_lengths() -> bool {
        CudaRuntime::require_array_lengths()
    }

    fn max_cube_count() -> (u32, u32, u32) {
        CudaRuntime::max_cube_count()
    }

    fn can_read_tensor(shape: &Shape, strides: &Strides) -> bool {
        CudaRuntime::can_read_tensor(shape, strides)
    }

    fn target_properties() -> TargetProperties {
        CudaRuntime::target_properties()
    }

    fn enumerate_devices(type_id: u16, _info: &LaunchLog) -> Vec<DeviceId> {
        (0..CARDS.len() as u16).map(|index| DeviceId::new(type_id, index)).collect()
    }
}

/// The kernels that have been launched, by their ids.
#[derive(Default)]
pub struct LaunchLog {
    sources: Mutex<BTreeMap<String, KernelSource>>,
}

impl std::fmt::Debug for LaunchLog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("LaunchLog")
    }
}

/// Memory that has addresses and no contents.
pub struct EmptyStorage;

impl ComputeStorage for EmptyStorage {
    type Resource = ();

    fn alignment(&self) -> usize {
        ALIGNMENT
    }

    fn get(&mut self, _handle: &StorageHandle) {}

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        Ok(StorageHandle::new(StorageId::new(), StorageUtilization { offset: 0, size }))
    }

    fn dealloc(&mut self, _id: StorageId) {}

    fn flush(&mut self) {}
}

#[derive(Debug)]
pub struct SimulatedServer {
    memory: MemoryManagement<EmptyStorage>,
    profiler: TimestampProfiler,
    keeps_sources: bool,
    utilities: Arc<ServerUtilities<Self>>,
}

impl DeviceService for SimulatedServer {
    fn init(device_id: DeviceId) -> Self {
        let index = usize::from(device_id.index_id);
        let properties = properties(&CARDS[index]);
        let logger = Arc::new(ServerLogger::default());
        let memory = MemoryManagement::from_configuration(
            EmptyStorage,
            &properties.memory,
            MemoryConfiguration::default(),
            Arc::clone(&logger),
            MemoryManagementOptions::new("simulated"),
        );
        let layout_policy = PitchedMemoryLayoutPolicy::new(ALIGNMENT);
        let utilities = Arc::new(ServerUtilities::new(properties, logger, LaunchLog::default(), layout_policy));
        Self { memory, profiler: TimestampProfiler::default(), keeps_sources: NVRTC_CARDS.contains(&index), utilities }
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl ServerCommunication for SimulatedServer {
    const SERVER_COMM_ENABLED: bool = false;
}

impl ComputeServer for SimulatedServer {
    type Kernel = Box<dyn CubeTask<CudaCompiler>>;
    type Info = LaunchLog;
    type MemoryLayoutPolicy = PitchedMemoryLayoutPolicy;
    type Storage = EmptyStorage;

    #[expect(unsafe_code, reason = "CubeCL declares the method unsafe")]
    unsafe fn launch(
        &mut self,
        kernel: Self::Kernel,
        _: CubeCount,
        _: KernelArguments,
        mode: ExecutionMode,
        _: StreamId,
    ) {
        if !self.keeps_sources {
            return;
        }
        let translate = || {
            let mut options = <CudaCompiler as Compiler>::CompilationOptions::default();
            options.supports_features.grid_constants = true;
            options.supports_features.fast_math = true;
            let compiled = kernel.compile(&mut CudaCompiler::default(), &options, mode, kernel.address_type());
            KernelSource { name: kernel.name(), source: compiled.ok().map(|compiled| compiled.source) }
        };
        self.utilities.info.sources.lock().unwrap().entry(kernel.id().stable_format()).or_insert_with(translate);
    }

    fn initialize_memory(&mut self, memory: ManagedMemoryHandle, size: u64, _: StreamId) {
        let reserved = self.memory.reserve(size).unwrap();
        self.memory.bind(reserved, memory, 0).unwrap();
    }

    fn read(&mut self, descriptors: Vec<CopyDescriptor>, _: StreamId) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        let zeros = |copy: CopyDescriptor| Bytes::from_bytes_vec(vec![0; copy.shape.num_elements() * copy.elem_size]);
        Box::pin(std::future::ready(Ok(descriptors.into_iter().map(zeros).collect())))
    }

    fn write(&mut self, _: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {}

    fn sync(&mut self, _: StreamId) -> DynFut<Result<(), ServerError>> {
        Box::pin(std::future::ready(Ok(())))
    }

    fn get_resource(&mut self, binding: Binding, _: StreamId) -> Result<ManagedResource<()>, ServerError> {
        Ok(ManagedResource::new(binding.memory, ()))
    }

    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn memory_usage(&mut self, _: StreamId) -> Result<MemoryUsage, ServerError> {
        Ok(self.memory.memory_usage())
    }

    fn memory_cleanup(&mut self, _: StreamId) {
        self.memory.cleanup(true);
    }

    fn allocation_mode(&mut self, mode: MemoryAllocationMode, _: StreamId) {
        self.memory.mode(mode);
    }

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        Ok(self.profiler.start())
    }

    fn end_profile(&mut self, _: StreamId, token: ProfilingToken) -> Result<ProfileDuration, ProfileError> {
        self.profiler.stop(token)
    }

    fn logger(&self) -> Arc<ServerLogger> {
        Arc::clone(&self.utilities.logger)
    }

    fn utilities(&self) -> Arc<ServerUtilities<Self>> {
        Arc::clone(&self.utilities)
    }
}
