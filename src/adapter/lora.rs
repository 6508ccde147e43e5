//! Low-rank adaptation (Hu et al., 2021): `W' = W + (alpha / rank) B A`.

use rand::RngExt;
use serde::{Deserialize, Serialize};

use super::{Overlay, Site};
use crate::backend::ops::LowRank;
use crate::backend::{Kernels, from_host, transposed};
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

    pub(super) fn scale(self) -> f32 {
        (self.alpha / self.rank as f64) as f32
    }

    /// Takes one site's factors off the front of `flat`.
    fn take<'a>(self, site: &Site, flat: &mut &'a [f32]) -> [&'a [f32]; 2] {
        self.lengths(site).map(|length| flat.split_off(..length).expect("parameters for every site"))
    }

    /// The overlay holds the factors transposed, and so do their gradients.
    pub(super) fn cover<B: Kernels>(
        self,
        overlay: &mut Overlay<B>,
        sites: &[Site],
        members: &[&[f32]],
        device: &B::Device,
    ) {
        let (mut rest, width) = (members.to_vec(), members.len() * self.rank);
        let gate = |index: usize| if index % width / self.rank == index / width { self.scale() } else { 0.0 };
        let gates = from_host::<B>((0..members.len() * width).map(gate).collect(), width, device);
        for site in sites {
            let factors: Vec<_> = rest.iter_mut().map(|flat| self.take(site, flat)).collect();
            let down = transposed(&Vec::from_iter(factors.iter().map(|[down, _]| *down)).concat(), site.inputs);
            let up = factors.iter().flat_map(|[_, up]| transposed(up, self.rank)).collect();
            let down = overlay.part(from_host(down, width, device), [site.inputs, width]);
            let up = overlay.part(from_host(up, site.outputs, device), [width, site.outputs]);
            let term = LowRank { down, up, gates: gates.clone(), mask: None };
            overlay.low_ranks.insert(site.name.clone(), term);
        }
    }
}
