//! Singular values and the small square factor of each matrix, cached in memory and on disk.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use faer::Mat;
use rayon::prelude::*;

use super::TargetModule;
use crate::backend::{HostMatrix, TransformerOps, WeightDtype};
use crate::checkpoint::{TensorDigest, Weights, tensor_file};
use crate::util::error::Result;
use crate::util::files::{path_from_env, user_cache_dir};
use crate::util::monitor::{Monitor, Stage, check_stop};

const VERSION: u64 = 1;
/// Matrices are decomposed side by side as long as their working memory stays under this.
const WORKING_BYTES: f64 = 2e9;

pub struct Svd<B: TransformerOps> {
    pub site: TargetModule,
    /// In descending order.
    pub singular_values: Vec<f32>,
    /// The singular vectors on the matrix's short side, as rows.
    pub singular_vectors: B::Weight,
}

/// A model's tensors as its checkpoint has them, read again when they are needed.
pub struct BaseWeights {
    weights: Weights,
    digests: HashMap<String, TensorDigest>,
    /// Of cached decompositions.
    folder: PathBuf,
    unwritable: Once,
}

/// The decompositions of one model, made when they are first needed and shared by all its experts.
pub struct SvdCache<B: TransformerOps> {
    pub base_weights: BaseWeights,
    storage: WeightDtype,
    device: B::Device,
    known: Mutex<HashMap<String, Arc<Svd<B>>>>,
}

/// How many matrices are decomposed at once, and the memory that takes.
pub fn svd_workspace(sites: &[TargetModule]) -> (usize, f64) {
    let each = sites.iter().map(|site| {
        14.0 * site.out_features as f64 * site.in_features as f64 + 48.0 * (site.num_singular_values() as f64).powi(2)
    });
    let largest = each.fold(1.0, f64::max);
    let workers = ((WORKING_BYTES / largest) as usize).clamp(1, rayon::current_num_threads());
    (workers, workers as f64 * largest)
}

impl<B: TransformerOps> SvdCache<B> {
    pub fn new(originals: BaseWeights, storage: WeightDtype, device: B::Device) -> Self {
        Self { base_weights: originals, storage, device, known: Mutex::default() }
    }

    #[cfg(test)]
    pub fn set_cache_dir(&mut self, folder: &std::path::Path) {
        self.base_weights.folder = folder.to_owned();
    }

    fn known(&self) -> MutexGuard<'_, HashMap<String, Arc<Svd<B>>>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Those of `sites` whose factors are not in memory yet.
    pub fn uncached(&self, sites: &[TargetModule]) -> Vec<TargetModule> {
        sites.iter().filter(|site| !self.known().contains_key(&site.name)).cloned().collect()
    }

    pub fn get_or_compute(&self, sites: &[TargetModule], monitor: &dyn Monitor) -> Result<Vec<Arc<Svd<B>>>> {
        let new = self.uncached(sites);
        if !new.is_empty() {
            let done = AtomicU64::new(0);
            monitor.progress(Stage::Decompose, 0, new.len() as u64);
            new.par_chunks(new.len().div_ceil(svd_workspace(sites).0)).try_for_each(|share| {
                share.iter().try_for_each(|site| {
                    check_stop(monitor)?;
                    let (singular, basis) = self.base_weights.decomposed(site, monitor)?;
                    let basis = B::pack_weight(
                        HostMatrix::from_f32(basis, site.num_singular_values()),
                        self.storage,
                        &self.device,
                    );
                    let factor = Svd { site: site.clone(), singular_values: singular, singular_vectors: basis };
                    let mut known = self.known();
                    known.insert(site.name.clone(), Arc::new(factor));
                    monitor.progress(Stage::Decompose, done.fetch_add(1, Ordering::Relaxed) + 1, new.len() as u64);
                    Ok(())
                })
            })?;
        }
        let factors = sites.iter().map(|site| Arc::clone(&self.known()[&site.name])).collect();
        Ok(factors)
    }
}

impl BaseWeights {
    pub fn new(weights: Weights, digests: HashMap<String, TensorDigest>) -> Self {
        let folder = path_from_env("TEMPER_CACHE")
            .unwrap_or_else(|| user_cache_dir().join("temper"))
            .join(format!("svd-{VERSION}"));
        Self { weights, digests, folder, unwritable: Once::new() }
    }

    pub fn read(&self, name: &str) -> Result<HostMatrix> {
        let matrix = self.weights.read(name, self.weights.shape(name))?;
        if TensorDigest::from_matrix(&matrix) != self.digests[name] {
            return Err(self.weights.tensor_error(
                name,
                "it changed after the model was loaded",
                "load the model again",
            ));
        }
        Ok(matrix)
    }

    /// The singular values, and the singular vectors on the short side as rows.
    pub(super) fn decomposed(&self, site: &TargetModule, monitor: &dyn Monitor) -> Result<(Vec<f32>, Vec<f32>)> {
        let (name, rank) = (site.weight_name(), site.num_singular_values());
        let path = self.folder.join(format!("{}.safetensors", self.digests[&name].0.to_hex()));
        let cached = tensor_file::read::<()>(&path, VERSION, "delete it")
            .and_then(|mut stored| Ok((stored.take("singular", rank)?, stored.take("basis", rank * rank)?)));
        // A missing entry and a damaged one are both made anew.
        cached.or_else(|_| {
            let (singular, basis) = decompose(&self.read(&name)?, site.is_tall()).ok_or_else(|| {
                self.weights.tensor_error(&name, "its decomposition failed", "leave its layer out of `adapter.layers`")
            })?;
            if let Err(error) = tensor_file::write(&path, VERSION, &(), &[("singular", &singular), ("basis", &basis)]) {
                self.unwritable.call_once(|| {
                    let problem = "decompositions will not be cached (TEMPER_CACHE names another folder)";
                    monitor.warning(&format!("{problem}. {error}"));
                });
            }
            Ok((singular, basis))
        })
    }
}

/// The eigenpairs of the small Gram matrix, in f64 and on one thread, so that the bits do not depend on the pool.
fn decompose(matrix: &HostMatrix, tall: bool) -> Option<(Vec<f32>, Vec<f32>)> {
    use faer::linalg::evd::{ComputeEigenvectors, self_adjoint_evd, self_adjoint_evd_scratch};
    use faer::linalg::matmul::triangular::{BlockStructure, matmul};

    let values: Vec<f64> = matrix.to_f32().into_iter().map(f64::from).collect();
    let matrix = faer::MatRef::from_row_major_slice(&values, matrix.rows, matrix.columns);
    let long = if tall { matrix } else { matrix.transpose() };
    let rank = long.ncols();
    let (mut gram, mut vectors, mut squares) =
        (Mat::zeros(rank, rank), Mat::zeros(rank, rank), faer::diag::Diag::zeros(rank));
    let (lower, full) = (BlockStructure::TriangularLower, BlockStructure::Rectangular);
    matmul(&mut gram, lower, faer::Accum::Replace, long.transpose(), full, long, full, 1.0, faer::Par::Seq);
    let scratch = self_adjoint_evd_scratch::<f64>(rank, ComputeEigenvectors::Yes, faer::Par::Seq, Default::default());
    let mut scratch = faer::dyn_stack::MemBuffer::new(scratch);
    let scratch = faer::dyn_stack::MemStack::new(&mut scratch);
    self_adjoint_evd(
        gram.as_ref(),
        squares.as_mut(),
        Some(vectors.as_mut()),
        faer::Par::Seq,
        scratch,
        Default::default(),
    )
    .ok()?;

    let singular = (0..rank).rev().map(|i| f64::max(squares[i], 0.0).sqrt() as f32).collect();
    let basis = (0..rank).rev().flat_map(|i| vectors.col(i).iter().map(|&value| value as f32)).collect();
    Some((singular, basis))
}
