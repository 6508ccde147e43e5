//! The tuned CPU path: Burn's Flex tensors, with Temper's own kernels reading and writing their memory.
#![allow(unsafe_code, reason = "SIMD intrinsics, buffers that are not zeroed, and advice to the allocator")]

mod attention;
mod fresh;
mod isa;
mod packed;
mod pages;
mod product;
mod rowwise;
mod simd;
mod sweep;
#[cfg(test)]
mod tests;
mod unpacked;

use std::sync::Arc;

use burn_flex::{Flex, FlexDevice, FlexTensor};
use rayon::prelude::*;

pub use isa::Isa;
use isa::with_simd;
use packed::Packed;
use product::Product;
use rowwise::{fill_rows, sigmoid};
use simd::Simd;
use unpacked::Unpacked;

use super::{Activation, Heads, Kernels, Layout, Matrix, Pick, Rows, Storage, from_host, to_host};

#[cfg(target_endian = "big")]
compile_error!("Temper's kernels and file formats assume a little-endian processor");

/// Tells glibc to reuse freed activations. By default it hands them back to the kernel and faults them in again.
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes the allocator's lock and only changes its thresholds.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
        libc::mallopt(libc::M_TOP_PAD, 64 << 20);
    }
}

/// A tensor's values in row-major order, copied only if they were not.
struct Dense {
    tensor: FlexTensor,
    rows: usize,
    width: usize,
}

impl Dense {
    fn new(x: Rows<Flex>) -> Self {
        let [rows, width] = x.dims();
        Self { tensor: x.into_primitive().tensor().to_contiguous(), rows, width }
    }

    #[inline(always)]
    fn values(&self) -> &[f32] {
        self.tensor.as_slice().expect("activations are f32 and were made contiguous")
    }

    #[inline(always)]
    fn row(&self, row: usize) -> &[f32] {
        &self.values()[row * self.width..][..self.width]
    }

    /// A tensor of the same shape, filled by [`fill_rows`].
    fn alike(&self, fill: impl Fn(usize, &mut [f32]) + Sync) -> Rows<Flex> {
        tensor(fill_rows(self.rows, self.width, fill), self.width)
    }
}

fn tensor(values: Vec<f32>, width: usize) -> Rows<Flex> {
    from_host(values, width, &FlexDevice)
}

fn multiply(x: Rows<Flex>, product: Product) -> Rows<Flex> {
    let x = Dense::new(x);
    assert_eq!(x.width, product.depth(), "the activations do not fit the matrix");
    tensor(with_simd!(Isa::chosen(), |simd| product.of(simd, x.values())), product.width())
}

fn multiply_unpacked(start: Option<Rows<Flex>>, factors: [Rows<Flex>; 2], transposed: bool) -> Rows<Flex> {
    let [a, b] = factors.map(Dense::new);
    let (rows, depth) = if transposed { (a.width, a.rows) } else { (a.rows, a.width) };
    assert_eq!(depth, b.rows, "the factors do not fit each other");
    let mut out = start.map_or_else(|| fresh::zeros(rows * b.width), to_host);
    let product = Unpacked { a: a.values(), b: b.values(), transposed, depth };
    with_simd!(Isa::chosen(), |simd| product.add_to(simd, &mut out));
    tensor(out, b.width)
}

/// Shorthand for a closure that is compiled into its caller, and so for the caller's instruction set.
macro_rules! inlined {
    ($receiver:ident.alike($closure:expr)) => {
        $receiver.alike(
            #[inline(always)]
            $closure,
        )
    };
}

impl Kernels for Flex {
    type Weight = Arc<Packed>;
    type Cache = attention::Cache;
    type Plan = attention::Plan;

    fn bytes_per_weight(storage: Storage) -> usize {
        match storage {
            Storage::F32 => 4,
            Storage::Bf16 => 2,
            Storage::Int8 => 1,
        }
    }

    fn weight(matrix: Matrix, storage: Storage, _: &FlexDevice) -> Arc<Packed> {
        Arc::new(Packed::new(matrix, storage))
    }

    fn weight_rows(weight: &Arc<Packed>, rows: &[u32]) -> Rows<Self> {
        tensor(fill_rows(rows.len(), weight.inputs, |row, out| weight.copy_row(rows[row] as usize, out)), weight.inputs)
    }

    fn project(x: Rows<Self>, weight: &Arc<Packed>) -> Rows<Self> {
        multiply(x, Product { weight, transposed: false, scale: None, start: None })
    }

    fn project_transposed(x: Rows<Self>, weight: &Arc<Packed>) -> Rows<Self> {
        multiply(x, Product { weight, transposed: true, scale: None, start: None })
    }

    fn add_along(x: Rows<Self>, coordinates: Rows<Self>, delta: Rows<Self>, basis: &Arc<Packed>) -> Rows<Self> {
        let [x, delta] = [x, delta].map(Dense::new);
        multiply(
            coordinates,
            Product { weight: basis, transposed: true, scale: Some(delta.values()), start: Some(x.values()) },
        )
    }

    fn add_product(start: Option<Rows<Self>>, a: Rows<Self>, b: Rows<Self>) -> Rows<Self> {
        multiply_unpacked(start, [a, b], false)
    }

    fn add_outer(start: Option<Rows<Self>>, a: Rows<Self>, b: Rows<Self>) -> Rows<Self> {
        multiply_unpacked(start, [a, b], true)
    }

    fn column_dots(a: Rows<Self>, b: Rows<Self>) -> Rows<Self> {
        let (a, b) = (Dense::new(a), Dense::new(b));
        let mut sums = vec![0.0; a.width];
        for row in 0..a.rows {
            sums.iter_mut().zip(a.row(row)).zip(b.row(row)).for_each(|((sum, a), b)| *sum += a * b);
        }
        tensor(sums, a.width)
    }

    fn mix_rows(parts: &[Rows<Self>], picks: &[Pick], per_row: usize) -> Rows<Self> {
        let parts = Vec::from_iter(parts.iter().cloned().map(Dense::new));
        let sums = fill_rows(
            picks.len() / per_row,
            parts[0].width,
            #[inline(always)]
            |row, out| {
                for pick in &picks[row * per_row..][..per_row] {
                    for (out, value) in out.iter_mut().zip(parts[pick.part as usize].row(pick.row as usize)) {
                        *out += pick.weight * value;
                    }
                }
            },
        );
        tensor(sums, parts[0].width)
    }

    fn dot_rows(parts: &[Rows<Self>], picks: &[Pick], x: Rows<Self>) -> Rows<Self> {
        let (parts, x) = (Vec::from_iter(parts.iter().cloned().map(Dense::new)), Dense::new(x));
        let per_row = picks.len() / x.rows;
        let dots = picks.par_iter().enumerate().with_min_len(64).map(|(index, pick)| {
            rowwise::dot(parts[pick.part as usize].row(pick.row as usize), x.row(index / per_row))
        });
        tensor(dots.collect(), per_row)
    }

    fn shift(x: Rows<Self>, row: Rows<Self>) -> Rows<Self> {
        let (row, mut values) = (Dense::new(row), to_host(x));
        let rows = values.par_chunks_mut(row.width).with_min_len(rowwise::SHARE.div_ceil(row.width));
        rows.for_each(|out| out.iter_mut().zip(row.values()).for_each(|(out, value)| *out += value));
        tensor(values, row.width)
    }

    fn centre(x: Rows<Self>) -> Rows<Self> {
        let x = Dense::new(x);
        inlined!(x.alike(|row, out| rowwise::centre(x.row(row), out)))
    }

    fn rms_norm(x: Rows<Self>, gain: Rows<Self>, epsilon: f32) -> Rows<Self> {
        let [x, gain] = [x, gain].map(Dense::new);
        inlined!(x.alike(|row, out| rowwise::rms_norm(x.row(row), gain.values(), epsilon, out)))
    }

    fn rms_norm_grad(x: Rows<Self>, gain: Rows<Self>, epsilon: f32, grad: Rows<Self>) -> Rows<Self> {
        let [x, gain, grad] = [x, gain, grad].map(Dense::new);
        inlined!(x.alike(|row, out| rowwise::rms_norm_grad(x.row(row), gain.values(), epsilon, grad.row(row), out)))
    }

    fn activate(x: Rows<Self>, activation: Activation) -> Rows<Self> {
        let x = Dense::new(x);
        inlined!(x.alike(|row, out| rowwise::activate::<false>(x.row(row), activation, x.row(row), out)))
    }

    fn activate_grad(x: Rows<Self>, activation: Activation, grad: Rows<Self>) -> Rows<Self> {
        let [x, grad] = [x, grad].map(Dense::new);
        inlined!(x.alike(|row, out| rowwise::activate::<true>(x.row(row), activation, grad.row(row), out)))
    }

    fn gated(gate: Rows<Self>, up: Rows<Self>) -> Rows<Self> {
        let [gate, up] = [gate, up].map(Dense::new);
        inlined!(gate.alike(|row, out| {
            for ((out, &gate), up) in out.iter_mut().zip(gate.row(row)).zip(up.row(row)) {
                *out = gate * sigmoid(gate) * up;
            }
        }))
    }

    fn gated_grad(gate: Rows<Self>, up: Rows<Self>, grad: Rows<Self>) -> [Rows<Self>; 2] {
        let of_up = Self::gated(gate.clone(), grad.clone());
        let [gate, up, grad] = [gate, up, grad].map(Dense::new);
        let of_gate = inlined!(gate.alike(|row, out| {
            for (((out, &gate), up), grad) in out.iter_mut().zip(gate.row(row)).zip(up.row(row)).zip(grad.row(row)) {
                let open = sigmoid(gate);
                *out = grad * up * open * (1.0 + gate * (1.0 - open));
            }
        }));
        [of_gate, of_up]
    }

    fn rotate(x: Rows<Self>, width: usize, cos: Rows<Self>, sin: Rows<Self>) -> Rows<Self> {
        let [x, cos, sin] = [x, cos, sin].map(Dense::new);
        inlined!(x.alike(|row, out| rowwise::rotate(x.row(row), width, cos.row(row), sin.row(row), out)))
    }

    fn log_probs(logits: Rows<Self>) -> Rows<Self> {
        let logits = Dense::new(logits);
        inlined!(logits.alike(|row, out| rowwise::log_softmax(logits.row(row), out)))
    }

    fn log_prob_of(logits: Rows<Self>, taken: &[u32]) -> [Rows<Self>; 2] {
        let (width, mut slopes) = (logits.dims()[1], to_host(logits));
        let scores = slopes.par_chunks_mut(width).zip(taken).map(|(row, &taken)| {
            with_simd!(Isa::chosen(), |simd| simd.enable(
                #[inline(always)]
                || rowwise::log_prob_of(row, taken as usize)
            ))
        });
        [tensor(scores.collect::<Vec<_>>().into_flattened(), 2), tensor(slopes, width)]
    }

    fn exp(x: Rows<Self>) -> Rows<Self> {
        let x = Dense::new(x);
        inlined!(x.alike(|row, out| {
            for (out, &x) in out.iter_mut().zip(x.row(row)) {
                *out = rowwise::exp(x);
            }
        }))
    }

    fn plan(layout: &Layout, heads: Heads, _: &FlexDevice) -> Self::Plan {
        attention::Plan { layout: layout.clone(), heads }
    }

    fn attend(qkv: [Rows<Self>; 3], plan: &Self::Plan, window: Option<usize>, cache: &mut Self::Cache) -> Rows<Self> {
        let qkv = qkv.map(Dense::new);
        let values = qkv.each_ref().map(Dense::values);
        tensor(with_simd!(Isa::chosen(), |simd| plan.attend(simd, values, window, cache)), qkv[0].width)
    }

    fn attend_grad(
        qkv: [Rows<Self>; 3],
        plan: &Self::Plan,
        window: Option<usize>,
        grad: Rows<Self>,
    ) -> [Rows<Self>; 3] {
        let (qkv, grad) = (qkv.map(Dense::new), Dense::new(grad));
        let values = qkv.each_ref().map(Dense::values);
        let grads = with_simd!(Isa::chosen(), |simd| plan.attend_grad(simd, values, window, grad.values()));
        grads.map(|values| {
            let width = values.len() / grad.rows;
            tensor(values, width)
        })
    }
}
