//! [`RecurrentOps`] for the CPU. The default bodies of the gated delta rule are the CPU's kernels already.

use burn::tensor::Tensor;
use burn_flex::Flex;

use super::contiguous::{Contiguous, from_row_fn};
use crate::backend::{ConvLayout, PADDING, RecurrentOps};

/// A row of a convolution's output, and the row of its weight with which it reads an input.
#[derive(Clone, Copy)]
struct Reader {
    row: usize,
    tap: usize,
}

impl RecurrentOps for Flex {
    fn causal_conv(inputs: Tensor<Self, 2>, weight: Tensor<Self, 2>, layout: &ConvLayout) -> Tensor<Self, 2> {
        let [inputs, weight] = [inputs, weight].map(Contiguous::new);
        from_row_fn(
            layout.taps.len() / layout.kernel_size,
            inputs.width,
            #[inline(always)]
            |row, out| {
                for (tap, &input) in layout.taps[row * layout.kernel_size..][..layout.kernel_size].iter().enumerate() {
                    if input != PADDING {
                        add_product(out, weight.row(tap), inputs.row(input as usize));
                    }
                }
            },
        )
    }

    fn causal_conv_backward(weight: Tensor<Self, 2>, layout: &ConvLayout, grad: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let [weight, grad] = [weight, grad].map(Contiguous::new);
        let mut readers = vec![Vec::new(); grad.rows];
        for (index, &input) in layout.taps.iter().enumerate() {
            if input != PADDING {
                readers[input as usize]
                    .push(Reader { row: index / layout.kernel_size, tap: index % layout.kernel_size });
            }
        }
        from_row_fn(
            grad.rows,
            grad.width,
            #[inline(always)]
            |input, out| {
                for &Reader { row, tap } in &readers[input] {
                    add_product(out, weight.row(tap), grad.row(row));
                }
            },
        )
    }
}

#[inline(always)]
fn add_product(sums: &mut [f32], a: &[f32], b: &[f32]) {
    for ((sum, a), b) in sums.iter_mut().zip(a).zip(b) {
        *sum += a * b;
    }
}
