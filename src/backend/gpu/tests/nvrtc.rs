//! NVRTC compiles every kernel for three generations of NVIDIA cards. This needs no card and no driver.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use burn_cubecl::cubecl::cuda::install;
use burn_cuda::CudaDevice;
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};
use rayon::prelude::*;

use super::simulated_card::{CARDS, KernelSource, NVRTC_CARDS, Simulated, take_kernel_sources};
use crate::backend::kernel_cases;

/// Returns the names of the functions in the Rust files under `folder` that are marked as kernels.
fn kernel_names(folder: &Path) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            names.extend(kernel_names(&path));
            continue;
        }
        for after_mark in fs::read_to_string(path).unwrap().split("#[cube(launch)]\nfn ").skip(1) {
            names.insert(after_mark.split('(').next().unwrap().to_owned());
        }
    }
    names
}

#[test]
#[ignore = "needs NVRTC and the CUDA headers"]
fn nvrtc_compiles_every_kernel() {
    let include_paths = [install::include_path(), install::cccl_include_path()].map(|path| path.display().to_string());
    let own_kernels = kernel_names(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/backend/gpu"));
    assert!(own_kernels.contains("attention_kernel"));

    for index in NVRTC_CARDS {
        let device = CudaDevice::new(index);
        kernel_cases::run_all::<Simulated>(&device);
        let mut kernels = take_kernel_sources(&device);
        // The autotuner tries all of Burn's products, and does without those that are declined.
        kernels.retain(|kernel| kernel.source.is_some() || !kernel.name.starts_with("cubek_"));
        for name in &own_kernels {
            let module = format!("::{name}::");
            assert!(kernels.iter().any(|kernel| kernel.name.contains(&module)), "no case launches {name}");
        }
        let architecture = CARDS[index].architecture;
        let uses_tensor_cores =
            kernels.iter().flat_map(|kernel| &kernel.source).any(|source| source.contains("mma_sync"));
        assert_eq!(uses_tensor_cores, architecture >= 80, "sm_{architecture}");

        kernels.par_iter().for_each(|KernelSource { name, source }| {
            let source = source.as_ref().unwrap_or_else(|| panic!("CubeCL declines {name}"));
            let options = CompileOptions {
                options: vec![format!("--gpu-architecture=sm_{architecture}")],
                include_paths: include_paths.to_vec(),
                ..Default::default()
            };
            if let Err(error) = compile_ptx_with_opts(source, options) {
                panic!("{name} does not compile for sm_{architecture}: {error}");
            }
        });
        let num_own = kernels.iter().filter(|kernel| kernel.name.starts_with("temper::")).count();
        println!(
            "sm_{architecture}: {num_own} variants of Temper's {} kernels, and {} of Burn's",
            own_kernels.len(),
            kernels.len() - num_own
        );
    }
}
