//! Weights in 16 bits, on a device that supports them. Activations stay f32.

use burn::tensor::backend::Backend;
use burn::tensor::{DType, FloatDType, Tensor, TensorData};
use half::f16;

use crate::backend::{HostData, HostMatrix, WeightDtype, from_host};

/// Weights of a smaller magnitude than this are safely within the range of f16.
const F16_LIMIT: f32 = 6e4;

/// Rounds `matrix` to `dtype` and copies it to the device.
///
/// A bf16 weight is stored in the first of bf16, f16 and f32 that the device supports and that can hold it. Any other
/// weight is stored in f32.
pub fn upload_weight<B: Backend>(matrix: HostMatrix, dtype: WeightDtype, device: &B::Device) -> Tensor<B, 2> {
    let matrix = matrix.cast(dtype);
    let shape = [matrix.rows, matrix.columns];
    match matrix.values {
        HostData::Bf16(values) if B::supports_dtype(device, DType::BF16) => {
            Tensor::from_data(TensorData::new(values, shape), (device, DType::BF16))
        }
        // Within its range, f16 represents every bf16 to 3e-8.
        HostData::Bf16(values)
            if B::supports_dtype(device, DType::F16) && values.iter().all(|value| value.to_f32().abs() < F16_LIMIT) =>
        {
            let values: Vec<f16> = values.iter().map(|value| f16::from_f32(value.to_f32())).collect();
            Tensor::from_data(TensorData::new(values, shape), (device, DType::F16))
        }
        _ => from_host(matrix.to_f32(), matrix.columns, device),
    }
}

pub fn to_f32<B: Backend>(x: Tensor<B, 2>) -> Tensor<B, 2> {
    if x.dtype() == DType::F32 { x } else { x.cast(FloatDType::F32) }
}

/// Returns `x weight` in f32, for an f32 `x` and a weight of any float dtype.
///
/// A bf16 weight is multiplied in bf16. An f16 weight is upcast first, since f16 lacks the range that activations and
/// gradients need.
pub fn matmul_mixed<B: Backend>(x: Tensor<B, 2>, weight: Tensor<B, 2>) -> Tensor<B, 2> {
    match weight.dtype() {
        DType::BF16 => to_f32(x.cast(FloatDType::BF16).matmul(weight)),
        _ => x.matmul(to_f32(weight)),
    }
}

#[cfg(test)]
mod tests {
    use burn_flex::Flex;

    use super::*;
    use crate::backend::tests::{assert_close, noise};
    use crate::backend::to_host;

    #[test]
    fn a_bf16_matmul_is_close_to_an_f32_matmul() {
        let device = Default::default();
        let matrix = HostMatrix::from_f32(noise(48, "weight"), 6);
        let weight_bf16 = upload_weight::<Flex>(matrix.clone(), WeightDtype::Bf16, &device);
        let weight_f32 = upload_weight::<Flex>(matrix, WeightDtype::F32, &device);
        assert_eq!(weight_bf16.dtype(), DType::BF16);
        assert_eq!(weight_f32.dtype(), DType::F32);

        let x = from_host::<Flex>(noise(24, "x"), 8, &device);
        let found = to_host(matmul_mixed(x.clone(), weight_bf16));
        let expected = to_host(matmul_mixed(x, weight_f32));
        assert_close(&found, &expected, 0.03, "matmul");
    }
}
