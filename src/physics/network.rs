//! The network of Brenowitz and Bretherton (2018), and the time step around it.
//!
//! `f = c ⊙ (W₂ relu(W₁ a + b₁) + b₂ + S a) - (x - mean) / τ`, where `a` is the normalised state and surface forcing.
//! States are held as departures from the training mean, since f32 resolves only 3e-5 of 300 K.

use burn::tensor::Tensor;
use burn::tensor::activation::relu;

use super::config::{Limiter, Scheme};
use super::data::{Forcing, SURFACE};
use super::spec::NetworkSpec;
use super::{HEAT_CAPACITY, LATENT_HEAT};
use crate::backend::{
    Activation, GradAccumulator, HostMatrix, MaybeAutodiff, Param, TransformerOps, WeightDtype, from_host, ops, to_host,
};

/// The humidity that the limiter leaves, in g/kg.
const LEAST_WATER: f32 = 1e-9;

pub struct Network<B: TransformerOps> {
    pub design: NetworkSpec,
    pub device: B::Device,
    hidden: (Param<B, B::Weight>, Param<B>),
    output: (Param<B, B::Weight>, Param<B>),
    skip: Option<Param<B, B::Weight>>,
    /// In the order of the parameters, if those are trained.
    gradients: Vec<GradAccumulator<B>>,
    /// One over each input's scale, or 0 if it is left out.
    input_gain: Tensor<B, 2>,
    output_gain: Tensor<B, 2>,
    /// The departure of `q` at which a level is dry.
    dry: Tensor<B, 2>,
}

/// One time step of some columns.
pub struct Advance<T: burn::tensor::backend::Backend> {
    pub state: Tensor<T, 2>,
    /// That of the physics, averaged over the substeps.
    pub tendency: Tensor<T, 2>,
    /// The moistening that the limiter added in the last substep.
    pub limited: Option<Tensor<T, 2>>,
}

impl<B: TransformerOps> Network<B> {
    pub fn new(design: &NetworkSpec, parameters: &[f32], is_trained: bool, device: &B::Device) -> Self {
        let (shapes, values) = (design.tensors(), design.split(parameters));
        let gradients =
            Vec::from_iter(shapes.iter().filter(|_| is_trained).map(|&(_, shape)| GradAccumulator::new(shape)));
        let row = |values: &[f32]| from_host::<B>(values.to_vec(), values.len(), device);
        let weight = |index: usize| {
            let matrix = HostMatrix::from_f32(values[index].1.to_vec(), shapes[index].1[1]);
            Param::new(B::pack_weight(matrix, WeightDtype::F32, device), gradients.get(index).cloned())
        };
        let bias = |index: usize| Param::new(row(values[index].1), gradients.get(index).cloned());

        let (levels, settings) = (design.num_levels(), &design.settings);
        let is_seen = |index: usize| {
            index >= 2 * levels || settings.input_levels.is_none_or(|seen| index % levels < seen[index / levels])
        };
        let gains =
            design.scale.iter().enumerate().map(|(index, scale)| if is_seen(index) { scale.recip() } else { 0.0 });
        Self {
            design: design.clone(),
            device: device.clone(),
            hidden: (weight(0), bias(1)),
            output: (weight(2), bias(3)),
            skip: settings.skip.then(|| weight(4)),
            input_gain: row(&Vec::from_iter(gains)),
            output_gain: row(&design.state_row(|variable, _| settings.output_scale[variable])),
            dry: row(&Vec::from_iter(design.mean[levels..2 * levels].iter().map(|mean| LEAST_WATER - mean))),
            gradients,
        }
    }

    /// What backward passes have added up, in the order of the parameters.
    pub fn gradient(&self) -> Vec<f32> {
        self.gradients.iter().flat_map(|gradient| to_host(gradient.take(&self.device))).collect()
    }

    /// The departures of whole states.
    pub fn states(&self, values: Vec<f32>) -> Tensor<B, 2> {
        self.departures(values, &self.design.mean[..self.design.width()])
    }

    /// Whole states from their departures.
    pub fn whole(&self, mut values: Vec<f32>) -> Vec<f32> {
        values
            .iter_mut()
            .zip(self.design.mean[..self.design.width()].iter().cycle())
            .for_each(|(value, mean)| *value += mean);
        values
    }

    /// The same scheme with the network's output at 0, and no relaxation.
    pub fn switched_off(&self) -> Self {
        let mut design = self.design.clone();
        design.settings.relaxation_days = None;
        Self::new(&design, &design.initial(0), false, &self.device)
    }

    pub fn surface(&self, values: Vec<f32>) -> Tensor<B, 2> {
        self.departures(values, &self.design.mean[self.design.width()..][..SURFACE])
    }

    fn departures(&self, mut values: Vec<f32>, mean: &[f32]) -> Tensor<B, 2> {
        for row in values.chunks_mut(mean.len()) {
            row.iter_mut().zip(mean).for_each(|(value, mean)| *value -= mean);
        }
        from_host(values, mean.len(), &self.device)
    }

    /// `f` in K/day and g/kg/day, before the limiter.
    pub fn tendency<T: MaybeAutodiff<B>>(&self, state: Tensor<T, 2>, surface: Tensor<B, 2>) -> Tensor<T, 2> {
        let inputs = Tensor::cat(vec![state.clone(), T::constant(surface)], 1) * T::constant(self.input_gain.clone());
        let layer = |x, (weight, bias): &(Param<B, B::Weight>, Param<B>)| ops::add_bias(ops::linear(x, weight), bias);
        let hidden = ops::activation::<B, T>(layer(inputs.clone(), &self.hidden), Activation::Relu);
        let output =
            self.skip.iter().fold(layer(hidden, &self.output), |y, skip| y + ops::linear(inputs.clone(), skip));
        let tendency = output * T::constant(self.output_gain.clone());
        match self.design.settings.relaxation_days {
            Some(days) => tendency - state / days,
            None => tendency,
        }
    }

    /// The tendency, raised where it would dry `state` out within `days`, and that rise.
    pub fn limit<T: MaybeAutodiff<B>>(
        &self,
        tendency: Tensor<T, 2>,
        state: Tensor<T, 2>,
        days: f64,
    ) -> (Tensor<T, 2>, Option<Tensor<T, 2>>) {
        let cooling = match self.design.settings.limiter {
            Limiter::Off => return (tendency, None),
            Limiter::Floor => 0.0,
            Limiter::Conserving => -LATENT_HEAT / HEAT_CAPACITY / 1e3,
        };
        let levels = self.design.num_levels();
        let after = (state + tendency.clone() * days).narrow(1, levels, levels);
        let rise = relu(T::constant(self.dry.clone()) - after) / days;
        (tendency + Tensor::cat(vec![rise.clone() * cooling, rise.clone()], 1), Some(rise))
    }

    pub fn advance<T: MaybeAutodiff<B>>(&self, mut state: Tensor<T, 2>, forcing: Forcing) -> Advance<T> {
        let settings = &self.design.settings;
        let mut total: Option<Tensor<T, 2>> = None;
        let mut limited = None;
        let days = self.design.days() / settings.substeps as f64;
        let carried = from_host::<B>(forcing.advection, self.design.width(), &self.device) * days;
        let surface = self.surface(forcing.surface);
        for _ in 0..settings.substeps {
            let advected = state.clone() + T::constant(carried.clone());
            let seen = if settings.scheme == Scheme::Split { advected.clone() } else { state };
            let (tendency, rise) = self.limit(self.tendency(seen, surface.clone()), advected.clone(), days);
            (state, limited) = (advected + tendency.clone() * days, rise);
            total = Some(match total {
                Some(total) => total + tendency,
                None => tendency,
            });
        }
        let tendency = total.expect("there is at least one substep");
        Advance {
            state,
            tendency: if settings.substeps > 1 { tendency / settings.substeps as f64 } else { tendency },
            limited,
        }
    }
}
