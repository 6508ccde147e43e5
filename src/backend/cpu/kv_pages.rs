//! The pages of the CPU's KV cache, in the two memory layouts that attention reads, with the loops that read them.
//!
//! Scores and attention weights are indexed by absolute position, and every sum runs in position order. How a sequence
//! was cut into segments and pages therefore leaves no trace in the bits.
//!
//! The const parameter `R` is the number of queries that share a pass, and `C` the number of vectors that each of them
//! accumulates at once.

use bytemuck::{cast_slice, cast_slice_mut};

use super::buffer::{copy_truncated, zero_padded};
use super::simd::{CacheLine, LANES, Simd, prefetch_l2};
use crate::backend::{AttentionLayout, HeadConfig, PAGE_SIZE, PageSpan};

/// Keys or values as `[page][kv_head][head_dim][slot]`, which suits dot products with a query.
///
/// Each cache line holds one component of all the slots of a page.
#[derive(Default)]
pub struct TransposedPages {
    num_kv_heads: usize,
    head_dim: usize,
    lines: Vec<CacheLine>,
}

/// Keys or values as `[page][kv_head][slot][head_dim]`, which suits weighted sums over the slots.
///
/// Each head's vector is padded to whole cache lines.
#[derive(Default)]
pub struct RowPages {
    num_kv_heads: usize,
    lines_per_vector: usize,
    lines: Vec<CacheLine>,
}

/// Extends `lines` with zeros to at least `len`.
fn grow(lines: &mut Vec<CacheLine>, len: usize) {
    lines.resize(len.max(lines.len()), CacheLine::ZERO);
}

impl TransposedPages {
    /// Stores `rows`, `[tokens, num_kv_heads * head_dim]`, in the slots that `layout` gives them.
    pub fn write(&mut self, rows: &[f32], layout: &AttentionLayout, heads: HeadConfig) {
        self.num_kv_heads = heads.num_kv_heads;
        self.head_dim = heads.head_dim;
        grow(&mut self.lines, layout.num_pages() * heads.num_kv_heads * heads.head_dim);
        for (row, &slot) in rows.chunks(heads.num_kv_heads * heads.head_dim).zip(&layout.slots) {
            for (kv_head, vector) in row.chunks(heads.head_dim).enumerate() {
                let start = self.page_start(slot / PAGE_SIZE, kv_head);
                for (line, &value) in self.lines[start..].iter_mut().zip(vector) {
                    line.0[slot % PAGE_SIZE] = value;
                }
            }
        }
    }

    /// Returns the index in `lines` at which one head of a page starts.
    #[inline(always)]
    fn page_start(&self, page: usize, kv_head: usize) -> usize {
        (page * self.num_kv_heads + kv_head) * self.head_dim
    }

    /// Computes `out[r][position] = x[r] · stored[position]` for the positions of `spans`.
    ///
    /// Up to a page of `out[r]` beyond those positions is overwritten.
    #[inline(always)]
    pub fn dot_products<S: Simd, const R: usize>(
        &self,
        simd: S,
        kv_head: usize,
        spans: &[PageSpan],
        x: [&[f32]; R],
        out: &mut [Vec<f32>],
    ) {
        if S::WIDE_REGISTERS {
            // One or two last pages would waste much of a block of four.
            let num_last = if spans.len() % 4 <= 2 { spans.len() % 4 } else { 0 };
            let (first_spans, last_spans) = spans.split_at(spans.len() - num_last);
            self.dot_products_blocked::<S, R, 4>(simd, kv_head, first_spans, x, out);
            self.dot_products_blocked::<S, R, 2>(simd, kv_head, last_spans, x, out);
        } else {
            self.dot_products_blocked::<S, R, 1>(simd, kv_head, spans, x, out);
        }
    }

    /// Computes [`Self::dot_products`] for `C` pages at a time.
    #[inline(always)]
    fn dot_products_blocked<S: Simd, const R: usize, const C: usize>(
        &self,
        simd: S,
        kv_head: usize,
        spans: &[PageSpan],
        mut x: [&[f32]; R],
        out: &mut [Vec<f32>],
    ) {
        let head_dim = self.head_dim;
        // Slices of a known length spare the inner loop its bounds checks.
        for x in &mut x {
            *x = &x[..head_dim];
        }
        for (block_index, block) in spans.chunks(C).enumerate() {
            // A last block with fewer than `C` pages repeats its last page.
            let mut pages = [&self.lines[..head_dim]; C];
            // Pages lie apart in memory, so the processor cannot foresee the next ones without a prefetch.
            let mut next_pages = [self.lines.as_ptr(); C];
            for c in 0..C {
                pages[c] = &self.lines[self.page_start(block[c.min(block.len() - 1)].page, kv_head)..][..head_dim];
                let next_span = spans[(spans.len() - 1).min((block_index + 1) * C + c)];
                next_pages[c] = next_pages[c].wrapping_add(self.page_start(next_span.page, kv_head));
            }
            let mut sums = [[simd.splat(0.0); C]; R];
            for component in 0..head_dim {
                for page in next_pages {
                    prefetch_l2(page.wrapping_add(component));
                }
                for (query_sums, x) in sums.iter_mut().zip(x) {
                    let x = simd.splat(x[component]);
                    for (sum, page) in query_sums.iter_mut().zip(pages) {
                        *sum = simd.mul_add(x, simd.load(&page[component].0), *sum);
                    }
                }
            }
            // Loops of a constant length let the sums go straight from their registers.
            #[expect(clippy::needless_range_loop)]
            for c in 0..C {
                if let Some(span) = block.get(c) {
                    for r in 0..R {
                        out[r][span.start..][..LANES].copy_from_slice(&simd.store(sums[r][c]));
                    }
                }
            }
        }
    }
}

impl RowPages {
    /// Returns pages of zeros for a single head, in which [`Self::add_outer_products`] accumulates a gradient.
    pub fn zeros_for_one_head(num_pages: usize, head_dim: usize) -> Self {
        let lines_per_vector = head_dim.div_ceil(LANES);
        let lines = vec![CacheLine::ZERO; num_pages * PAGE_SIZE * lines_per_vector];
        Self { num_kv_heads: 1, lines_per_vector, lines }
    }

    /// Stores `rows`, `[tokens, num_kv_heads * head_dim]`, in the slots that `layout` gives them.
    pub fn write(&mut self, rows: &[f32], layout: &AttentionLayout, heads: HeadConfig) {
        self.num_kv_heads = heads.num_kv_heads;
        self.lines_per_vector = heads.head_dim.div_ceil(LANES);
        grow(&mut self.lines, layout.num_pages() * heads.num_kv_heads * PAGE_SIZE * self.lines_per_vector);
        for (row, &slot) in rows.chunks(heads.num_kv_heads * heads.head_dim).zip(&layout.slots) {
            for (kv_head, vector) in row.chunks(heads.head_dim).enumerate() {
                let start = self.slot_start(slot, kv_head);
                cast_slice_mut(&mut self.lines[start..])[..heads.head_dim].copy_from_slice(vector);
            }
        }
    }

    /// Returns the index in `lines` at which one head of a page starts.
    #[inline(always)]
    fn page_start(&self, page: usize, kv_head: usize) -> usize {
        (page * self.num_kv_heads + kv_head) * PAGE_SIZE * self.lines_per_vector
    }

    /// Returns the index in `lines` at which one head's vector in a slot starts.
    #[inline(always)]
    fn slot_start(&self, slot: usize, kv_head: usize) -> usize {
        self.page_start(slot / PAGE_SIZE, kv_head) + slot % PAGE_SIZE * self.lines_per_vector
    }

    /// Returns one head's vector in a slot, with its padding.
    #[inline(always)]
    pub fn vector(&self, slot: usize, kv_head: usize) -> &[f32] {
        cast_slice(&self.lines[self.slot_start(slot, kv_head)..][..self.lines_per_vector])
    }

    /// Computes `out[r] = Σ weights[r][position] * stored[position]` over the positions of `spans`.
    #[inline(always)]
    pub fn weighted_sums<S: Simd, const R: usize>(
        &self,
        simd: S,
        kv_head: usize,
        spans: &[PageSpan],
        weights: &[Vec<f32>],
        out: &mut [&mut [f32]],
    ) {
        if S::WIDE_REGISTERS && self.lines_per_vector.is_multiple_of(4) {
            self.weighted_sums_blocked::<S, R, 4>(simd, kv_head, spans, weights, out);
        } else {
            self.weighted_sums_blocked::<S, R, 1>(simd, kv_head, spans, weights, out);
        }
    }

    /// Computes [`Self::weighted_sums`] for `C` lines of the head's vector at a time.
    #[inline(always)]
    fn weighted_sums_blocked<S: Simd, const R: usize, const C: usize>(
        &self,
        simd: S,
        kv_head: usize,
        spans: &[PageSpan],
        weights: &[Vec<f32>],
        out: &mut [&mut [f32]],
    ) {
        for first_line in (0..self.lines_per_vector).step_by(C) {
            let mut sums = [[simd.splat(0.0); C]; R];
            for (index, span) in spans.iter().enumerate() {
                let page = &self.lines[self.page_start(span.page, kv_head) + first_line..];
                let next_span = spans[(spans.len() - 1).min(index + 1)];
                let next_page = self.lines.as_ptr().wrapping_add(self.page_start(next_span.page, kv_head));
                let span_weights = slice_to_span::<R>(weights, span);
                for slot in 0..span.len {
                    let stored = &page[slot * self.lines_per_vector..][..C];
                    for c in 0..C {
                        prefetch_l2(next_page.wrapping_add(slot * self.lines_per_vector + first_line + c));
                    }
                    for (query_sums, query_weights) in sums.iter_mut().zip(span_weights) {
                        let weight = simd.splat(query_weights[slot]);
                        for (sum, line) in query_sums.iter_mut().zip(stored) {
                            *sum = simd.mul_add(weight, simd.load(&line.0), *sum);
                        }
                    }
                }
            }
            for r in 0..R {
                for c in 0..C {
                    copy_truncated(&simd.store(sums[r][c]), &mut out[r][(first_line + c) * LANES..]);
                }
            }
        }
    }

    /// Computes `stored[position] += Σ weights[r][position] * x[r]` over `r`, in pages that have a single head.
    ///
    /// This is the transpose of [`Self::weighted_sums`].
    #[inline(always)]
    pub fn add_outer_products<S: Simd, const R: usize>(
        &mut self,
        simd: S,
        spans: &[PageSpan],
        weights: &[Vec<f32>],
        x: [&[f32]; R],
    ) {
        if S::WIDE_REGISTERS && self.lines_per_vector.is_multiple_of(4) {
            self.add_outer_products_blocked::<S, R, 4>(simd, spans, weights, x);
        } else {
            self.add_outer_products_blocked::<S, R, 1>(simd, spans, weights, x);
        }
    }

    /// Computes [`Self::add_outer_products`] for `C` lines of the head's vector at a time.
    #[inline(always)]
    fn add_outer_products_blocked<S: Simd, const R: usize, const C: usize>(
        &mut self,
        simd: S,
        spans: &[PageSpan],
        weights: &[Vec<f32>],
        x: [&[f32]; R],
    ) {
        let lines_per_vector = self.lines_per_vector;
        for first_line in (0..lines_per_vector).step_by(C) {
            let mut x_vectors = [[simd.splat(0.0); C]; R];
            for r in 0..R {
                for c in 0..C {
                    x_vectors[r][c] = simd.load(&zero_padded(&x[r][(first_line + c) * LANES..]));
                }
            }
            for span in spans {
                let start = self.page_start(span.page, 0);
                let page = &mut self.lines[start..][..span.len * lines_per_vector];
                let span_weights = slice_to_span::<R>(weights, span);
                for (slot, vector) in (0..span.len).zip(page.chunks_exact_mut(lines_per_vector)) {
                    let mut slot_weights = [simd.splat(0.0); R];
                    for r in 0..R {
                        slot_weights[r] = simd.splat(span_weights[r][slot]);
                    }
                    for (c, CacheLine(stored)) in vector[first_line..][..C].iter_mut().enumerate() {
                        let mut sum = simd.load(stored);
                        for r in 0..R {
                            sum = simd.mul_add(slot_weights[r], x_vectors[r][c], sum);
                        }
                        *stored = simd.store(sum);
                    }
                }
            }
        }
    }
}

/// Returns each of the first `R` queries' weights at the positions of `span`.
#[inline(always)]
fn slice_to_span<'a, const R: usize>(weights: &'a [Vec<f32>], span: &PageSpan) -> [&'a [f32]; R] {
    let mut slices: [&[f32]; R] = [&[]; R];
    for (slice, query_weights) in slices.iter_mut().zip(&weights[..R]) {
        *slice = &query_weights[span.start..][..span.len];
    }
    slices
}
