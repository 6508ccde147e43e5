//! Calls of every kernel on fixed inputs, whose results must be the same on every backend.
//!
//! The tests compare a GPU with the plain Burn bodies on these, and `temper doctor --kernels` compares any backend with
//! the CPU's portable code. The sizes are no multiple of any tile, and most inputs are transposed views.

mod attention;
mod case;
mod products;
mod recurrent;
mod rowwise;
mod sampling;

use super::{TransformerOps, WeightDtype};
use case::Inputs;
pub use case::KernelResult;

/// Returns the results of all cases, in an order that is the same for every backend.
pub fn run_all<B: TransformerOps>(device: &B::Device) -> Vec<KernelResult> {
    let mut results = Vec::new();
    // A backend whose activations are always f32 runs the same calls for both.
    for precision in [WeightDtype::F32, WeightDtype::Bf16] {
        let inputs = Inputs::<B>::new(precision, device);
        results.extend(rowwise::activation_cases(&inputs));
        results.extend(products::cases(&inputs));
        results.extend(attention::cases(&inputs));
    }
    for precision in [WeightDtype::Int8, WeightDtype::Int4] {
        results.extend(products::cases(&Inputs::<B>::new(precision, device)));
    }

    let inputs = Inputs::<B>::new(WeightDtype::F32, device);
    results.extend(rowwise::f32_cases(&inputs));
    results.extend(recurrent::cases(&inputs));
    results.extend(sampling::cases(&inputs));
    results
}

#[cfg(test)]
mod tests {
    use burn_flex::Flex;
    use burn_ndarray::NdArray;

    use super::case::Inputs;
    use super::{WeightDtype, rowwise};
    use crate::backend::tests::assert_close;

    /// `temper doctor` takes the CPU for the truth, so it must agree with the plain bodies in the corner cases too.
    #[test]
    fn the_cpu_agrees_with_the_plain_bodies_in_f32() {
        let found = rowwise::f32_cases(&Inputs::<Flex>::new(WeightDtype::F32, &Default::default()));
        let expected = rowwise::f32_cases(&Inputs::<NdArray>::new(WeightDtype::F32, &Default::default()));
        for (found, expected) in found.into_iter().zip(expected) {
            for (output, reference) in found.outputs.iter().zip(&expected.outputs) {
                assert_close(output, reference, found.tolerance, &found.name);
            }
        }
    }
}
