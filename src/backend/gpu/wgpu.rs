//! The devices of wgpu.

use burn_cubecl::CubeBackend;
use burn_cubecl::cubecl::Runtime;
use burn_wgpu::graphics::{AutoGraphicsApi, GraphicsApi};
use burn_wgpu::{WgpuDevice, WgpuRuntime};

use super::metered::Metered;
use super::runtime::{configure, device_profile};
use crate::backend::device_info::{DetectedDevice, no_device_error};
use crate::backend::{DeviceCounters, DeviceInfo, DeviceMemory, DeviceProfile};
use crate::util::error::Result;

pub type Wgpu = CubeBackend<Metered<WgpuRuntime>, f32, i32, u32>;

impl DeviceInfo for Wgpu {
    fn describe() -> String {
        "wgpu".to_owned()
    }

    fn detect_devices() -> Result<Vec<DetectedDevice<Self>>> {
        use burn::tensor::backend::{Device, DeviceId};
        // The kinds are in the order of Burn's type ids.
        const KINDS: [&str; 4] = ["discrete GPU", "integrated GPU", "virtual GPU", "software renderer"];

        configure(None)?;
        let api = AutoGraphicsApi::backend();
        let ids = WgpuRuntime::enumerate_all_devices(&api);
        let mut devices = Vec::new();
        for (type_id, kind) in (0u16..).zip(KINDS) {
            for index in 0..ids.iter().filter(|id| id.type_id == type_id).count() {
                let device = Device::from_id(DeviceId::new(type_id, index as u16));
                devices.push(DetectedDevice { kind, device });
            }
        }
        if devices.is_empty() {
            return Err(no_device_error::<Self>(format!("no {api} driver offers one"), "install the GPU's driver"));
        }
        Ok(devices)
    }

    /// wgpu cannot tell how much memory a device has, so only the user can.
    fn profile(device: &WgpuDevice) -> DeviceProfile {
        device_profile::<Metered<WgpuRuntime>>(device, || match device {
            WgpuDevice::IntegratedGpu(_) | WgpuDevice::Cpu => DeviceMemory::Host,
            _ => DeviceMemory::Unknown,
        })
    }

    fn is_software_renderer(device: &WgpuDevice) -> bool {
        *device == WgpuDevice::Cpu
    }

    fn counters(device: &WgpuDevice) -> Option<DeviceCounters> {
        Some(Metered::<WgpuRuntime>::counters(device))
    }

    fn track_peak_memory(device: &WgpuDevice, is_on: bool) {
        Metered::<WgpuRuntime>::track_peak_memory(device, is_on);
    }
}
