//! Per-head vectors stored by cache slot, in the two orders that attention reads, with the loops that read them.
//!
//! Scores and weights are indexed by absolute position, and every sum runs in position order. How a sequence was cut
//! into runs and pages therefore leaves no trace in the bits.

use std::array::from_fn;

use bytemuck::{cast_slice, cast_slice_mut};

use super::fresh::{copy_clipped, padded};
use super::simd::{LANES, Line, Simd, prefetch};
use crate::backend::{AttentionLayout, HeadConfig, PAGE_SIZE, PageSpan};

/// `[page][head][component]`, each line holding one component for a page's positions. Suits dot products.
#[derive(Default)]
pub struct ByComponent {
    heads: usize,
    width: usize,
    lines: Vec<Line>,
}

/// `[page][head][slot]`, each vector padded to whole lines. Suits weighted sums.
#[derive(Default)]
pub struct BySlot {
    heads: usize,
    vector_lines: usize,
    lines: Vec<Line>,
}

/// Each head of each row, with its page and its offset there.
fn placed<'a>(
    rows: &'a [f32],
    layout: &'a AttentionLayout,
    heads: HeadConfig,
) -> impl Iterator<Item = (usize, usize, &'a [f32])> {
    rows.chunks(heads.num_kv_heads * heads.head_dim).zip(&layout.slots).flat_map(move |(row, &slot)| {
        row.chunks(heads.head_dim)
            .enumerate()
            .map(move |(head, vector)| (slot / PAGE_SIZE * heads.num_kv_heads + head, slot % PAGE_SIZE, vector))
    })
}

fn grow(lines: &mut Vec<Line>, len: usize) {
    lines.resize(len.max(lines.len()), Line::ZERO);
}

impl ByComponent {
    pub fn write(&mut self, rows: &[f32], layout: &AttentionLayout, heads: HeadConfig) {
        (self.heads, self.width) = (heads.num_kv_heads, heads.head_dim);
        grow(&mut self.lines, layout.num_pages() * heads.num_kv_heads * heads.head_dim);
        for (block, offset, vector) in placed(rows, layout, heads) {
            for (line, &value) in self.lines[block * heads.head_dim..].iter_mut().zip(vector) {
                line.0[offset] = value;
            }
        }
    }

    /// Asks for one head's lines of a page. Pages lie apart, so the processor cannot foresee the next.
    #[inline(always)]
    fn prefetch(&self, page: usize, head: usize, line: usize) {
        prefetch::<false>(self.lines.as_ptr().wrapping_add((page * self.heads + head) * self.width + line));
    }

    /// `out[r][position] = x[r] · stored`, for the positions of `spans`. Up to a page beyond them is overwritten.
    #[inline(always)]
    pub fn dots<S: Simd, const R: usize>(
        &self,
        simd: S,
        head: usize,
        spans: &[PageSpan],
        x: [&[f32]; R],
        out: &mut [Vec<f32>],
    ) {
        if S::WIDE {
            self.dots_by::<S, R, 4>(simd, head, spans, x, out);
        } else {
            self.dots_by::<S, R, 1>(simd, head, spans, x, out);
        }
    }

    #[inline(always)]
    fn dots_by<S: Simd, const R: usize, const C: usize>(
        &self,
        simd: S,
        head: usize,
        spans: &[PageSpan],
        mut x: [&[f32]; R],
        out: &mut [Vec<f32>],
    ) {
        let width = self.width;
        for x in &mut x {
            *x = &x[..width];
        }
        for (index, here) in spans.chunks(C).enumerate() {
            let next: [usize; C] = from_fn(|c| spans[(spans.len() - 1).min((index + 1) * C + c)].page);
            let spans = here;
            let mut pages = [&self.lines[..width]; C];
            for (c, page) in pages.iter_mut().enumerate() {
                *page = &self.lines[(spans[c.min(spans.len() - 1)].page * self.heads + head) * width..][..width];
            }
            let mut sums = [[simd.splat(0.0); C]; R];
            for component in 0..width {
                for page in next {
                    self.prefetch(page, head, component);
                }
                for (sums, x) in sums.iter_mut().zip(x) {
                    let x = simd.splat(x[component]);
                    for (sum, page) in sums.iter_mut().zip(pages) {
                        *sum = simd.mul_add(x, simd.load(&page[component].0), *sum);
                    }
                }
            }
            for (sums, out) in sums.into_iter().zip(&mut out[..R]) {
                for (sum, span) in sums.into_iter().zip(spans) {
                    out[span.start..][..LANES].copy_from_slice(&simd.store(sum));
                }
            }
        }
    }
}

impl BySlot {
    pub fn zeros(pages: usize, heads: usize, width: usize) -> Self {
        let vector_lines = width.div_ceil(LANES);
        Self { heads, vector_lines, lines: vec![Line::ZERO; pages * heads * PAGE_SIZE * vector_lines] }
    }

    pub fn write(&mut self, rows: &[f32], layout: &AttentionLayout, heads: HeadConfig) {
        (self.heads, self.vector_lines) = (heads.num_kv_heads, heads.head_dim.div_ceil(LANES));
        grow(&mut self.lines, layout.num_pages() * heads.num_kv_heads * PAGE_SIZE * self.vector_lines);
        for (block, offset, vector) in placed(rows, layout, heads) {
            let lines = &mut self.lines[(block * PAGE_SIZE + offset) * self.vector_lines..];
            cast_slice_mut(lines)[..heads.head_dim].copy_from_slice(vector);
        }
    }

    /// Asks for one head's vectors at `spans`, which will be mixed once their weights are known.
    #[inline(always)]
    pub fn prefetch(&self, head: usize, spans: &[PageSpan]) {
        for span in spans {
            let page = self.lines.as_ptr().wrapping_add(self.page_start(span.page, head));
            for line in 0..span.len * self.vector_lines {
                prefetch::<false>(page.wrapping_add(line));
            }
        }
    }

    /// The padded vector in a slot.
    #[inline(always)]
    pub fn vector(&self, slot: usize, head: usize) -> &[f32] {
        let start = self.page_start(slot / PAGE_SIZE, head) + slot % PAGE_SIZE * self.vector_lines;
        cast_slice(&self.lines[start..][..self.vector_lines])
    }

    #[inline(always)]
    fn page_start(&self, page: usize, head: usize) -> usize {
        (page * self.heads + head) * PAGE_SIZE * self.vector_lines
    }

    /// `out[r] = Σ weights[r][position] * stored`, over the positions of `spans`.
    #[inline(always)]
    pub fn mix<S: Simd, const R: usize>(
        &self,
        simd: S,
        head: usize,
        spans: &[PageSpan],
        weights: &[Vec<f32>],
        out: &mut [&mut [f32]],
    ) {
        if S::WIDE && self.vector_lines.is_multiple_of(4) {
            self.mix_by::<S, R, 4>(simd, head, spans, weights, out);
        } else {
            self.mix_by::<S, R, 1>(simd, head, spans, weights, out);
        }
    }

    #[inline(always)]
    fn mix_by<S: Simd, const R: usize, const C: usize>(
        &self,
        simd: S,
        head: usize,
        spans: &[PageSpan],
        weights: &[Vec<f32>],
        out: &mut [&mut [f32]],
    ) {
        for first in (0..self.vector_lines).step_by(C) {
            let mut sums = [[simd.splat(0.0); C]; R];
            for span in spans {
                let (page, weights) =
                    (&self.lines[self.page_start(span.page, head) + first..], within::<R>(weights, span));
                for slot in 0..span.len {
                    let stored = &page[slot * self.vector_lines..][..C];
                    for (sums, weights) in sums.iter_mut().zip(weights) {
                        let weight = simd.splat(weights[slot]);
                        for (sum, line) in sums.iter_mut().zip(stored) {
                            *sum = simd.mul_add(weight, simd.load(&line.0), *sum);
                        }
                    }
                }
            }
            for (sums, out) in sums.into_iter().zip(&mut out[..R]) {
                for (line, sum) in (first..).zip(sums) {
                    copy_clipped(&simd.store(sum), &mut out[line * LANES..]);
                }
            }
        }
    }

    /// `stored += Σ weights[r][position] * x[r]` in a store of one head: the transpose of [`Self::mix`].
    #[inline(always)]
    pub fn spread<S: Simd, const R: usize>(
        &mut self,
        simd: S,
        spans: &[PageSpan],
        weights: &[Vec<f32>],
        x: [&[f32]; R],
    ) {
        for line in 0..self.vector_lines {
            let mut parts = [simd.splat(0.0); R];
            for (part, x) in parts.iter_mut().zip(x) {
                *part = simd.load(&padded(&x[line * LANES..]));
            }
            for span in spans {
                let (start, weights) = (self.page_start(span.page, 0) + line, within::<R>(weights, span));
                for slot in 0..span.len {
                    let stored = &mut self.lines[start + slot * self.vector_lines].0;
                    let mut sum = simd.load(stored);
                    for (part, weights) in parts.into_iter().zip(weights) {
                        sum = simd.mul_add(simd.splat(weights[slot]), part, sum);
                    }
                    *stored = simd.store(sum);
                }
            }
        }
    }
}

#[inline(always)]
fn within<'a, const R: usize>(weights: &'a [Vec<f32>], span: &PageSpan) -> [&'a [f32]; R] {
    let mut parts: [&[f32]; R] = [&[]; R];
    for (part, weights) in parts.iter_mut().zip(&weights[..R]) {
        *part = &weights[span.start..][..span.len];
    }
    parts
}
