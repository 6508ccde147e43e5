//! The inputs and the result of one case.

use burn::tensor::{DType, Tensor};
use half::bf16;
use rand::RngExt;

use crate::backend::{HostMatrix, TransformerOps, WeightDtype, from_host, to_host};
use crate::util::random::stream;

/// Allows for sums in another order.
pub const F32_TOLERANCE: f32 = 1e-5;
/// Allows for two roundings to bf16, each by up to 2⁻⁸.
pub const BF16_TOLERANCE: f32 = 8e-3;
/// Allows for activations in 8 bits. A step is about 3% of their standard deviation, and an error at most half a step.
const INT8_ACTIVATION_ROUNDING: f32 = 1e-2;

/// What one case has computed.
pub struct KernelResult {
    pub name: String,
    pub outputs: Vec<Vec<f32>>,
    /// The largest difference from the reference that is right, as a share of an output's largest magnitude.
    pub tolerance: f32,
    /// The further difference that is right if only one side is the tuned CPU path, which quantizes the activations
    /// that meet an int8 or int4 weight.
    pub activation_rounding: f32,
}

/// Makes inputs as a model of one precision has them.
pub struct Inputs<B: TransformerOps> {
    pub precision: WeightDtype,
    pub activation_dtype: DType,
    pub device: B::Device,
}

impl<B: TransformerOps> Inputs<B> {
    pub fn new(precision: WeightDtype, device: &B::Device) -> Self {
        Self { precision, activation_dtype: B::activation_dtype(precision), device: device.clone() }
    }

    /// Returns `len` values from -1 to 1, which the `name` decides. Unless the precision is f32, bf16 holds them exactly.
    pub fn values(&self, len: usize, name: &str) -> Vec<f32> {
        let mut rng = stream(0, name, &[]);
        let round =
            |value: f32| if self.precision == WeightDtype::F32 { value } else { bf16::from_f32(value).to_f32() };
        (0..len).map(|_| round(rng.random_range(-1.0..1.0))).collect()
    }

    /// Returns an f32 matrix. It is a transposed view, so a kernel that ignores strides fails.
    pub fn f32(&self, [rows, columns]: [usize; 2], name: &str) -> Tensor<B, 2> {
        from_host::<B>(self.values(rows * columns, name), rows, &self.device).transpose()
    }

    /// Returns a matrix in the dtype of activations, whose values reach `scale`. That must be a power of two.
    pub fn activation(&self, shape: [usize; 2], scale: f32, name: &str) -> Tensor<B, 2> {
        B::cast(self.f32(shape, name) * scale, self.activation_dtype)
    }

    pub fn weight(&self, [out_features, in_features]: [usize; 2], name: &str) -> B::Weight {
        let matrix = HostMatrix::from_f32(self.values(out_features * in_features, name), in_features);
        B::pack_weight(matrix, self.precision, &self.device)
    }

    /// Reads `outputs` back, as the result of a case with the tolerance of this precision.
    pub fn result(&self, name: &str, outputs: Vec<Tensor<B, 2>>) -> KernelResult {
        KernelResult {
            name: format!("{name} in {}", self.precision.name()),
            outputs: outputs.into_iter().map(|output| to_host(B::cast(output, DType::F32))).collect(),
            tolerance: if self.precision == WeightDtype::F32 { F32_TOLERANCE } else { BF16_TOLERANCE },
            activation_rounding: if self.precision.is_quantized() { INT8_ACTIVATION_ROUNDING } else { 0.0 },
        }
    }
}
