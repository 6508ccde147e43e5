//! The singular value decompositions that SVF needs, cached in memory and on disk.
//!
//! For `W = U diag(σ) Vᵀ`, only `σ` and the small square factor are kept: `V` for a tall matrix, and `U` for a wide
//! one.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use faer::diag::Diag;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::evd::{ComputeEigenvectors, self_adjoint_evd, self_adjoint_evd_scratch};
use faer::linalg::matmul::triangular::{BlockStructure, matmul};
use faer::{Accum, Mat, MatRef, Par};
use rand::RngExt;
use rayon::prelude::*;

use super::TargetModule;
use crate::backend::{DeviceMemory, HostMatrix, TransformerOps, WeightDtype};
use crate::checkpoint::{TensorDigest, Weights, tensor_file};
use crate::util::available::spare_bytes;
use crate::util::error::Result;
use crate::util::files::temper_cache_dir;
use crate::util::monitor::{Monitor, Stage, check_stop};
use crate::util::random::stream;

/// The version of the cache's files, which is also in the name of their folder.
const CACHE_VERSION: u64 = 1;
/// The working memory that a memory estimate sets aside for decomposing several matrices at once.
const RESERVED_WORKSPACE_BYTES: f64 = 2e9;
/// Beyond that, the decompositions take at most this share of the memory that is spare when they start.
const SHARE_OF_SPARE_MEMORY: f64 = 0.5;

/// The decomposition of one matrix, on the device.
pub struct Svd<B: TransformerOps> {
    pub module: TargetModule,
    /// The singular values in descending order: `[rank]`.
    pub singular_values: Vec<f32>,
    /// The singular vectors on the matrix's short side, one in each row: `[rank, rank]`.
    pub singular_vectors: B::Weight,
}

/// The decomposition of one matrix, on the host.
pub(super) struct HostSvd {
    /// The singular values in descending order: `[rank]`.
    pub singular_values: Vec<f32>,
    /// The singular vectors on the matrix's short side, one in each row: `[rank, rank]`, row-major.
    pub singular_vectors: Vec<f32>,
}

/// A model's tensors as its checkpoint has them. They are read from disk again whenever they are needed.
pub struct BaseWeights {
    weights: Weights,
    /// The digest that each tensor had when the model was loaded. It also names the tensor's file in the cache.
    digests: HashMap<String, TensorDigest>,
    /// The folder of the cached decompositions.
    cache_dir: PathBuf,
    /// The warning that this folder cannot be written is given only once.
    cache_warning: Once,
}

/// The decompositions of one model. Each is made when it is first needed, and shared by all of the model's SVF
/// adapters.
pub struct SvdCache<B: TransformerOps> {
    pub base_weights: BaseWeights,
    dtype: WeightDtype,
    device: B::Device,
    by_module_name: Mutex<HashMap<String, Arc<Svd<B>>>>,
}

/// Returns how many of `modules` are decomposed at once: one for each thread, or as many as there is memory for beside
/// the `kept_bytes` that their results will take on the host.
pub fn num_svd_workers(modules: &[TargetModule], kept_bytes: f64) -> usize {
    let spare_share = SHARE_OF_SPARE_MEMORY * (spare_bytes() - kept_bytes);
    num_workers_within(RESERVED_WORKSPACE_BYTES.max(spare_share), modules)
}

/// Returns the bytes of working memory that must be available in order to decompose `modules`.
pub fn svd_workspace_bytes(modules: &[TargetModule]) -> f64 {
    num_workers_within(RESERVED_WORKSPACE_BYTES, modules) as f64 * largest_workspace_bytes(modules)
}

fn num_workers_within(bytes: f64, modules: &[TargetModule]) -> usize {
    ((bytes / largest_workspace_bytes(modules)) as usize).clamp(1, rayon::current_num_threads())
}

fn largest_workspace_bytes(modules: &[TargetModule]) -> f64 {
    modules.iter().map(workspace_bytes).fold(1.0, f64::max)
}

/// Estimates the peak memory of one decomposition: the matrix as stored, in f32 and in f64, and six square f64
/// matrices.
fn workspace_bytes(module: &TargetModule) -> f64 {
    14.0 * module.out_features as f64 * module.in_features as f64 + 48.0 * (module.num_singular_values() as f64).powi(2)
}

impl<B: TransformerOps> SvdCache<B> {
    /// Creates an empty cache, for a model on `device` whose weights are in `model_dtype`.
    pub fn new(base_weights: BaseWeights, model_dtype: WeightDtype, device: B::Device) -> Self {
        Self { base_weights, dtype: model_dtype.at_least_8_bits(), device, by_module_name: Mutex::default() }
    }

    #[cfg(test)]
    pub fn set_cache_dir(&mut self, folder: &Path) {
        self.base_weights.cache_dir = folder.to_owned();
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Arc<Svd<B>>>> {
        self.by_module_name.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Stands random factors in for the decompositions of `modules`. They take as long to apply as the real ones, so a
    /// benchmark need not wait for those.
    pub fn fill_with_noise(&self, modules: &[TargetModule]) {
        let fill = |module: &TargetModule| {
            let rank = module.num_singular_values();
            // The rows have a length of about 1.
            let bound = (3.0 / rank as f32).sqrt();
            let mut rng = stream(0, &module.name, &[]);
            let vectors = (0..rank * rank).map(|_| rng.random_range(-bound..bound)).collect();
            let singular_vectors = B::pack_weight(HostMatrix::from_f32(vectors, rank), self.dtype, &self.device);
            let svd = Svd { module: module.clone(), singular_values: vec![1.0; rank], singular_vectors };
            self.lock().insert(module.name.clone(), Arc::new(svd));
        };
        modules.par_iter().for_each(fill);
    }

    /// Drops the decompositions that are in memory.
    pub fn clear(&self) {
        self.lock().clear();
    }

    /// Returns the `modules` whose decompositions are not in memory yet.
    pub fn uncached(&self, modules: &[TargetModule]) -> Vec<TargetModule> {
        let cached = self.lock();
        modules.iter().filter(|module| !cached.contains_key(&module.name)).cloned().collect()
    }

    /// Returns the decompositions of `modules`, after loading or computing those that are not in memory yet.
    pub fn get_or_compute(&self, modules: &[TargetModule], monitor: &dyn Monitor) -> Result<Vec<Arc<Svd<B>>>> {
        let uncached = self.uncached(modules);
        if !uncached.is_empty() {
            let mut kept_bytes = 0.0;
            if matches!(B::profile(&self.device).memory, DeviceMemory::Host) {
                let num_values: usize = uncached.iter().map(|module| module.num_singular_values().pow(2)).sum();
                kept_bytes = num_values as f64 * B::bytes_per_weight(self.dtype);
            }
            let num_workers = num_svd_workers(modules, kept_bytes);
            self.load_all(&uncached, num_workers, monitor)?;
        }
        let cached = self.lock();
        Ok(modules.iter().map(|module| Arc::clone(&cached[&module.name])).collect())
    }

    /// Puts the decompositions of `modules` on the device, with at most `num_workers` of them under way at once.
    fn load_all(&self, modules: &[TargetModule], num_workers: usize, monitor: &dyn Monitor) -> Result<()> {
        let total = modules.len() as u64;
        let num_done = AtomicU64::new(0);
        monitor.progress(Stage::Decompose, 0, total);
        // Matrices differ in size, so each worker takes the next one when it is free.
        let next_index = AtomicUsize::new(0);
        (0..num_workers).into_par_iter().try_for_each(|_| {
            while let Some(module) = modules.get(next_index.fetch_add(1, Ordering::Relaxed)) {
                check_stop(monitor)?;
                let svd = self.load(module, monitor)?;
                // Progress is reported under the lock, so that the counts arrive in order.
                let mut cached = self.lock();
                cached.insert(module.name.clone(), Arc::new(svd));
                monitor.progress(Stage::Decompose, num_done.fetch_add(1, Ordering::Relaxed) + 1, total);
            }
            Ok(())
        })
    }

    fn load(&self, module: &TargetModule, monitor: &dyn Monitor) -> Result<Svd<B>> {
        let HostSvd { singular_values, singular_vectors } = self.base_weights.svd(module, monitor)?;
        let singular_vectors = HostMatrix::from_f32(singular_vectors, module.num_singular_values());
        let singular_vectors = B::pack_weight(singular_vectors, self.dtype, &self.device);
        Ok(Svd { module: module.clone(), singular_values, singular_vectors })
    }
}

impl BaseWeights {
    /// Wraps a checkpoint whose tensors have these `digests`. Decompositions are cached under `TEMPER_CACHE`.
    pub fn new(weights: Weights, digests: HashMap<String, TensorDigest>) -> Self {
        let cache_dir = temper_cache_dir().join(format!("svd-{CACHE_VERSION}"));
        Self { weights, digests, cache_dir, cache_warning: Once::new() }
    }

    /// Reads a tensor. It is an error if the tensor has changed on disk since the model was loaded.
    pub fn read(&self, name: &str) -> Result<HostMatrix> {
        let matrix = self.weights.read(name, self.weights.shape(name))?;
        if TensorDigest::from_matrix(&matrix) != self.digests[name] {
            let problem = "it changed after the model was loaded";
            return Err(self.weights.tensor_error(name, problem, "load the model again"));
        }
        Ok(matrix)
    }

    /// Returns the decomposition of a module's weight: from the cache on disk, or else computed and added to that
    /// cache.
    pub(super) fn svd(&self, module: &TargetModule, monitor: &dyn Monitor) -> Result<HostSvd> {
        let name = module.weight_name();
        let path = self.cache_dir.join(format!("{}.safetensors", self.digests[&name].0.to_hex()));
        // A missing entry and a damaged one are both made anew.
        if let Ok(svd) = HostSvd::read(&path, module.num_singular_values()) {
            return Ok(svd);
        }
        let Some(svd) = HostSvd::compute(&self.read(&name)?, module) else {
            let help = "leave its layer out of `adapter.layers`";
            return Err(self.weights.tensor_error(&name, "its decomposition failed", help));
        };
        if let Err(error) = svd.write(&path) {
            self.cache_warning.call_once(|| {
                let problem = "decompositions will not be cached (TEMPER_CACHE names another folder)";
                monitor.warning(&format!("{problem}. {error}"));
            });
        }
        Ok(svd)
    }
}

impl HostSvd {
    fn read(path: &Path, rank: usize) -> Result<Self> {
        let mut file = tensor_file::read::<()>(path, CACHE_VERSION, "delete it")?;
        Ok(Self { singular_values: file.take("singular", rank)?, singular_vectors: file.take("basis", rank * rank)? })
    }

    fn write(&self, path: &Path) -> Result<()> {
        let tensors = [("singular", &self.singular_values[..]), ("basis", &self.singular_vectors[..])];
        tensor_file::write(path, CACHE_VERSION, &(), &tensors)
    }

    /// Decomposes a module's `weight` through the eigenpairs of its small Gram matrix, `WᵀW` or `WWᵀ`.
    ///
    /// The work is in f64 and on one thread, so that the bits do not depend on the thread pool. Returns `None` if the
    /// eigensolver does not converge.
    fn compute(weight: &HostMatrix, module: &TargetModule) -> Option<Self> {
        let values: Vec<f64> = weight.to_f32().into_iter().map(f64::from).collect();
        let weight = MatRef::from_row_major_slice(&values, weight.rows, weight.columns);
        let tall = if module.is_tall() { weight } else { weight.transpose() }; // [long side, rank]
        let rank = tall.ncols();

        // The eigensolver reads only the lower triangle.
        let mut gram = Mat::zeros(rank, rank);
        matmul(
            &mut gram,
            BlockStructure::TriangularLower,
            Accum::Replace,
            tall.transpose(),
            BlockStructure::Rectangular,
            tall,
            BlockStructure::Rectangular,
            1.0,
            Par::Seq,
        );

        let mut eigenvalues = Diag::zeros(rank);
        let mut eigenvectors = Mat::zeros(rank, rank);
        let scratch_size =
            self_adjoint_evd_scratch::<f64>(rank, ComputeEigenvectors::Yes, Par::Seq, Default::default());
        self_adjoint_evd(
            gram.as_ref(),
            eigenvalues.as_mut(),
            Some(eigenvectors.as_mut()),
            Par::Seq,
            MemStack::new(&mut MemBuffer::new(scratch_size)),
            Default::default(),
        )
        .ok()?;

        // The eigenvalues are the squared singular values in ascending order. Rounding can leave one below 0.
        let mut singular_values = Vec::with_capacity(rank);
        let mut singular_vectors = Vec::with_capacity(rank * rank);
        for index in (0..rank).rev() {
            singular_values.push(f64::max(eigenvalues[index], 0.0).sqrt() as f32);
            singular_vectors.extend(eigenvectors.col(index).iter().map(|&value| value as f32));
        }
        Some(Self { singular_values, singular_vectors })
    }
}
