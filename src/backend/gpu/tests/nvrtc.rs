//! NVRTC compiles every kernel for three generations of NVIDIA cards. This needs no card and no driver.
//!
//! CubeCL asks for a client in order to define a kernel, so one of wgpu stands in. None of Temper's kernels depends on
//! the properties of that client's device.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use burn::tensor::DType;
use burn_cubecl::cubecl;
use cubecl::Compiler;
use cubecl::cuda::{CudaCompiler, install};
use cubecl::prelude::*;
use cubecl::wgpu::WgpuRuntime;
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};

use crate::backend::gpu::attention::tile::tile_cube;
use crate::backend::gpu::attention::{backward, forward, kv_pages};
use crate::backend::gpu::launch::linear_cube;
use crate::backend::gpu::matmul::Orientation;
use crate::backend::gpu::{adamw, cross_entropy, matmul, rms_norm, rope, sampling, swiglu, weight};
use crate::backend::{HeadConfig, WeightDtype};

const ARCHITECTURES: [&str; 3] = ["sm_75", "sm_80", "sm_90"];

/// These two stand for a kernel's `Tensor` and `Array` parameters. A scalar parameter is `()`.
const T: TensorCompilationArg = TensorCompilationArg { inplace: None };
const A: ArrayCompilationArg = ArrayCompilationArg { inplace: None };

/// Returns the definition of every kernel, in each of its variants.
fn definitions() -> Vec<KernelDefinition> {
    let client = WgpuRuntime::client(&Default::default());
    let mut definitions = Vec::new();
    macro_rules! define {
        ($cube:expr, $kernel:ty, $($argument:expr),*) => {
            let settings = KernelSettings::default().cube_dim($cube).address_type(AddressType::U32);
            definitions.push(<$kernel>::new(settings, client.clone(), $($argument),*).define());
        };
    }
    let cube = linear_cube();
    let scalars = adamw::AdamWScalarsCompilationArg {
        grad_scale: (),
        beta1: (),
        one_minus_beta1: (),
        beta2: (),
        one_minus_beta2: (),
        bias_correction2: (),
        eps: (),
        step_size: (),
        decay_factor: (),
    };
    define!(cube, adamw::adamw_kernel::AdamwKernel<_>, T, A, A, A, scalars);
    define!(cube, adamw::squared_norm_kernel::SquaredNormKernel<_>, T, A, ());
    define!(cube, cross_entropy::log_softmax_kernel::LogSoftmaxKernel<_>, T, A);
    define!(cube, cross_entropy::token_log_probs_kernel::TokenLogProbsKernel<_>, T, A, A, A, A);
    define!(cube, rms_norm::rms_norm_kernel::RmsNormKernel<_>, T, T, A, ());
    define!(cube, rms_norm::rms_norm_backward_kernel::RmsNormBackwardKernel<_>, T, T, T, A, ());
    define!(cube, rope::rope_kernel::RopeKernel<_>, T, T, T, A, ());
    define!(cube, sampling::sample_kernel::SampleKernel<_>, T, A, A, A);
    define!(cube, swiglu::swiglu_kernel::SwigluKernel<_>, T, T, A);
    define!(cube, swiglu::swiglu_backward_kernel::SwigluBackwardKernel<_>, T, T, T, A, A);
    define!(cube, weight::pack_bf16_kernel::PackBf16Kernel<_>, T, A);
    for dtype in [WeightDtype::F32, WeightDtype::Bf16, WeightDtype::Int8] {
        define!(cube, weight::select_rows_kernel::SelectRowsKernel<_>, T, A, A, (), (), dtype);
        define!(cube, weight::unpack_kernel::UnpackKernel<_>, T, A, (), dtype, DType::BF16.into());
        define!(cube, matmul::matvec_kernel::MatvecKernel<_>, T, T, A, dtype);
        for orientation in [Orientation::Plain, Orientation::Transposed] {
            define!(cube, matmul::tiled_matmul_kernel::TiledMatmulKernel<_>, T, T, T, A, (), (), dtype, orientation);
        }
    }
    define!(cube, kv_pages::copy_kernel::CopyKernel<_>, A, A);
    for with_rope in [false, true] {
        define!(cube, kv_pages::write_pages_kernel::WritePagesKernel<_>, T, T, T, T, T, A, A, A, A, (), with_rope);
    }
    let cube = tile_cube();
    let heads = HeadConfig { num_heads: 32, num_kv_heads: 8, head_dim: 128 };
    define!(cube, forward::attention_kernel::AttentionKernel<_>, A, A, A, A, A, A, A, A, (), (), heads);
    define!(
        cube,
        backward::grad_queries_kernel::GradQueriesKernel<_>,
        A,
        A,
        A,
        A,
        A,
        A,
        A,
        A,
        A,
        A,
        A,
        A,
        (),
        (),
        heads
    );
    define!(
        cube,
        backward::grad_keys_values_kernel::GradKeysValuesKernel<_>,
        A,
        A,
        A,
        A,
        A,
        A,
        A,
        A,
        A,
        A,
        A,
        A,
        (),
        (),
        heads
    );
    definitions
}

/// Counts the functions in the Rust files under `folder` that are marked as kernels.
fn count_kernels(folder: &Path) -> usize {
    let mut count = 0;
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        count += if path.is_dir() {
            count_kernels(&path)
        } else {
            fs::read_to_string(path).unwrap().lines().filter(|&line| line == "#[cube(launch)]").count()
        };
    }
    count
}

#[test]
#[ignore = "needs NVRTC and the CUDA headers"]
fn nvrtc_compiles_every_kernel() {
    let include_paths = [install::include_path(), install::cccl_include_path()].map(|path| path.display().to_string());
    let mut names = BTreeSet::new();
    for definition in definitions() {
        let name = definition.options.kernel_name.clone();
        let address_type = AddressType::U32.unsigned_type();
        let kernel =
            CudaCompiler::default().compile(definition, &Default::default(), ExecutionMode::Checked, address_type);
        let source = kernel.unwrap().to_string();
        for architecture in ARCHITECTURES {
            let options = CompileOptions {
                arch: Some(architecture),
                include_paths: include_paths.to_vec(),
                ..Default::default()
            };
            if let Err(error) = compile_ptx_with_opts(&source, options) {
                panic!("{name} does not compile for {architecture}: {error}");
            }
        }
        names.insert(name.split("_kernel").next().unwrap().to_owned());
    }
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/backend/gpu");
    assert_eq!(names.len(), count_kernels(&folder), "a kernel is missing from {names:?}");
}
