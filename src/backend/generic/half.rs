//! Weights in 16 bits, on a device that has such numbers. Activations stay f32.

use burn::tensor::backend::Backend;
use burn::tensor::{DType, FloatDType, Tensor, TensorData};
use half::f16;

use crate::backend::{HostData, HostMatrix, WeightDtype, from_host};

/// Rounded to `storage`, and held in the first of these formats that fits: bf16, f16, f32.
pub fn held<B: Backend>(matrix: HostMatrix, storage: WeightDtype, device: &B::Device) -> Tensor<B, 2> {
    let matrix = matrix.cast(storage);
    let shape = [matrix.rows, matrix.columns];
    match matrix.values {
        HostData::Bf16(values) if B::supports_dtype(device, DType::BF16) => {
            Tensor::from_data(TensorData::new(values, shape), (device, DType::BF16))
        }
        // Within its range, f16 has every bf16 to 3e-8.
        HostData::Bf16(values)
            if B::supports_dtype(device, DType::F16) && values.iter().all(|value| value.to_f32().abs() < 6e4) =>
        {
            let values = Vec::from_iter(values.iter().map(|value| f16::from_f32(value.to_f32())));
            Tensor::from_data(TensorData::new(values, shape), (device, DType::F16))
        }
        _ => from_host(matrix.to_f32(), matrix.columns, device),
    }
}

pub fn widened<B: Backend>(x: Tensor<B, 2>) -> Tensor<B, 2> {
    if x.dtype() == DType::F32 { x } else { x.cast(FloatDType::F32) }
}

/// `x weight`. Only bf16 has the range that activations and gradients need, so f16 is widened first.
pub fn multiplied<B: Backend>(x: Tensor<B, 2>, weight: Tensor<B, 2>) -> Tensor<B, 2> {
    match weight.dtype() {
        DType::BF16 => widened(x.cast(FloatDType::BF16).matmul(weight)),
        _ => x.matmul(widened(weight)),
    }
}

#[cfg(test)]
mod tests {
    use burn_flex::Flex;

    use super::*;
    use crate::backend::tests::{assert_close, noise};
    use crate::backend::to_host;

    #[test]
    fn a_product_in_bf16_is_close_to_that_in_f32() {
        let (device, matrix) = (Default::default(), HostMatrix::from_f32(noise(48, "weight"), 6));
        let x = from_host::<Flex>(noise(24, "x"), 8, &device);
        let [narrow, wide] =
            [WeightDtype::Bf16, WeightDtype::F32].map(|storage| held::<Flex>(matrix.clone(), storage, &device));
        assert_eq!((narrow.dtype(), wide.dtype()), (DType::BF16, DType::F32));
        assert_close(&to_host(multiplied(x.clone(), narrow)), &to_host(multiplied(x, wide)), 0.03, "product");
    }
}
