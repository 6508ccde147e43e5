//! Low-rank adaptation (Hu et al., 2021): `W' = W + (alpha / rank) B A`.

use burn_tensor::Tensor;
use rand::RngExt;
use serde::{Deserialize, Serialize};

use super::overlay::Change;
use super::{Overlay, Site};
use crate::backend::{Kernels, Matrix, Recorded, from_host};
use crate::random::stream;

/// The parameters are one flat vector: for each site `A` as `[rank, inputs]`, and then `B` as `[outputs, rank]`.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Lora {
    pub rank: usize,
    pub alpha: f64,
}

impl Lora {
    /// The lengths of `A` and `B`.
    pub(super) fn lengths(self, site: &Site) -> [usize; 2] {
        [site.inputs, site.outputs].map(|side| side.saturating_mul(self.rank))
    }

    /// PEFT's start: `A` uniform within `1 / √inputs`, and `B` zero.
    pub fn initial(self, sites: &[Site], seed: u64) -> Vec<f32> {
        let mut parameters = Vec::new();
        for site in sites {
            let ([down, up], bound) = (self.lengths(site), (site.inputs as f32).sqrt().recip());
            let mut stream = stream(seed, &site.name, &[]);
            parameters.extend((0..down).map(|_| stream.random_range(-bound..bound)));
            parameters.resize(parameters.len() + up, 0.0);
        }
        parameters
    }

    fn scale(self) -> f32 {
        (self.alpha / self.rank as f64) as f32
    }

    /// Takes one site's factors off the front of `flat`.
    fn take<'a>(self, site: &Site, flat: &mut &'a [f32]) -> [&'a [f32]; 2] {
        self.lengths(site).map(|length| flat.split_off(..length).expect("parameters for every site"))
    }

    pub(super) fn population<B: Kernels>(self, sites: &[Site], members: &[&[f32]], device: &B::Device) -> Overlay<B> {
        let (mut rest, width) = (members.to_vec(), members.len() * self.rank);
        let gate = |index: usize| if index % width / self.rank == index / width { self.scale() } else { 0.0 };
        let gates = from_host::<B>((0..members.len() * width).map(gate).collect(), width, device);
        let changes = sites.iter().map(|site| {
            let factors: Vec<_> = rest.iter_mut().map(|flat| self.take(site, flat)).collect();
            let down = factors.iter().flat_map(|[down, _]| *down).copied().collect();
            let up_row = |row: usize| factors.iter().flat_map(move |[_, up]| &up[row * self.rank..][..self.rank]);
            let up = (0..site.outputs).flat_map(up_row).copied().collect();
            let [down, up] = [(down, site.inputs), (up, width)]
                .map(|(values, columns)| B::weight(&Matrix::from_f32(values, columns), device));
            (site.name.clone(), Change::LowRank { down, up, gates: gates.clone() })
        });
        Overlay { changes: changes.collect() }
    }

    pub(super) fn trainable<B: Kernels>(
        self,
        sites: &[Site],
        mut flat: &[f32],
        device: &B::Device,
    ) -> Overlay<B, Recorded<B>> {
        let leaf =
            |values: &[f32], width| Tensor::from_inner(from_host::<B>(values.to_vec(), width, device)).require_grad();
        let changes = sites.iter().map(|site| {
            let [down, up] = self.take(site, &mut flat);
            let (down, up) = (leaf(down, site.inputs), leaf(up, self.rank));
            (site.name.clone(), Change::TrainedLowRank { down, up, scale: self.scale() })
        });
        Overlay { changes: changes.collect() }
    }
}
