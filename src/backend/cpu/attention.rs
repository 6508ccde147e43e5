//! Attention over runs, a few queries at a time. No score matrix is ever held.

use std::array::from_fn;
use std::ops::Range;

use rayon::prelude::*;

use super::fresh::zeros;
use super::pages::{ByComponent, BySlot};
use super::rowwise::{dot, exp_below_largest};
use super::simd::Simd;
use crate::backend::{AttentionLayout, HeadConfig, PAGE_SIZE, PageSpan, Segment};

/// Queries that share one pass over the keys.
const TOGETHER: usize = 4;
/// As many as the second-level cache holds with ease.
const PREFETCHED_PAGES: usize = 32;

#[derive(Default)]
pub struct Cache {
    keys: ByComponent,
    values: BySlot,
}

pub struct Plan {
    pub layout: AttentionLayout,
    pub heads: HeadConfig,
}

/// A value for each position of a run, for each of the queries in hand.
type Scores = [Vec<f32>; TOGETHER];

fn scores_for(run: &Segment) -> Scores {
    from_fn(|_| vec![0.0; run.kv_spans.last().map_or(0, PageSpan::end) + PAGE_SIZE])
}

/// Calls a function that is generic over the number of queries, with the instruction set enabled.
macro_rules! for_count {
    ($simd:ident, $count:expr, $receiver:ident.$method:ident($($argument:expr),*)) => {
        $simd.enable(
            #[inline(always)]
            || match $count {
                1 => $receiver.$method::<_, 1>($simd, $($argument),*),
                2 => $receiver.$method::<_, 2>($simd, $($argument),*),
                3 => $receiver.$method::<_, 3>($simd, $($argument),*),
                _ => $receiver.$method::<_, TOGETHER>($simd, $($argument),*),
            },
        )
    };
}

impl Plan {
    pub fn attend<S: Simd>(
        &self,
        simd: S,
        [q, k, v]: [&[f32]; 3],
        window: Option<usize>,
        cache: &mut Cache,
    ) -> Vec<f32> {
        let Self { layout, heads } = self;
        let (mut keys, mut values) = (|| cache.keys.write(k, layout, *heads), || cache.values.write(v, layout, *heads));
        // A few rows are written before another thread would have begun.
        let ((), ()) = if layout.slots.len() > 4 { rayon::join(keys, values) } else { (keys(), values()) };
        let pass = Pass { plan: self, q, keys: &cache.keys, window };

        let mut out = zeros(q.len());
        let mut parts = out.chunks_mut(heads.head_dim);
        let mut tasks = Vec::new();
        for (run, rows) in self.pieces() {
            let first_task = tasks.len();
            tasks.extend((0..heads.num_kv_heads).map(|_| (run, Vec::new(), Vec::new())));
            for (query, part) in (rows.start * heads.num_heads..rows.end * heads.num_heads).zip(&mut parts) {
                let (_, queries, out) = &mut tasks[first_task + pass.key_head(query)];
                queries.push(query);
                out.push(part);
            }
        }
        tasks.into_par_iter().for_each(|(run, queries, mut out)| {
            let mut weights = scores_for(run);
            for (queries, out) in queries.chunks(TOGETHER).zip(out.chunks_mut(TOGETHER)) {
                for_count!(simd, queries.len(), pass.forward(run, queries, &cache.values, &mut weights, out));
            }
        });
        out
    }

    pub fn attend_grad<S: Simd>(
        &self,
        simd: S,
        [q, k, v]: [&[f32]; 3],
        window: Option<usize>,
        grad: &[f32],
    ) -> [Vec<f32>; 3] {
        let Self { layout, heads } = self;
        let (mut keys, mut values, mut keys_by_slot) =
            (ByComponent::default(), ByComponent::default(), BySlot::default());
        rayon::join(|| keys.write(k, layout, *heads), || values.write(v, layout, *heads));
        keys_by_slot.write(k, layout, *heads);
        let pass = Pass { plan: self, q, keys: &keys, window };
        let backward = Backward { pass, keys: &keys_by_slot, values: &values, grad };

        // Runs add to their ancestors' gradients, so the work is divided by head, which fixes the order of each sum.
        let mut of_q = zeros(q.len());
        let mut by_head: Vec<Vec<&mut [f32]>> = (0..heads.num_heads).map(|_| Vec::new()).collect();
        of_q.chunks_mut(heads.head_dim)
            .enumerate()
            .for_each(|(query, part)| by_head[query % heads.num_heads].push(part));
        let sums: Vec<[BySlot; 2]> =
            by_head.into_par_iter().enumerate().map(|(head, mut of_q)| backward.head(simd, head, &mut of_q)).collect();

        let gather = |which: usize| {
            let mut out = zeros(k.len());
            out.par_chunks_mut(heads.num_kv_heads * heads.head_dim).zip(&layout.slots).with_min_len(32).for_each(
                |(row, &slot)| {
                    for (out, group) in row.chunks_mut(heads.head_dim).zip(sums.chunks(heads.num_kv_groups())) {
                        for head in group {
                            out.iter_mut().zip(head[which].vector(slot, 0)).for_each(|(out, part)| *out += part);
                        }
                    }
                },
            );
            out
        };
        [of_q, gather(0), gather(1)]
    }

    /// Every run's rows, a few at a time.
    fn pieces(&self) -> impl Iterator<Item = (&Segment, Range<usize>)> {
        const ROWS: usize = 4 * TOGETHER;
        self.layout
            .segments
            .iter()
            .flat_map(|run| run.rows.clone().step_by(ROWS).map(move |row| (run, row..run.rows.end.min(row + ROWS))))
    }
}

/// What both directions need to find the attention weights. A query is numbered `row * heads + head`.
struct Pass<'a> {
    plan: &'a Plan,
    q: &'a [f32],
    keys: &'a ByComponent,
    window: Option<usize>,
}

impl Pass<'_> {
    fn key_head(&self, query: usize) -> usize {
        query % self.plan.heads.num_heads / self.plan.heads.num_kv_groups()
    }

    fn visible(&self, query: usize) -> Range<usize> {
        let end = self.plan.layout.positions[query / self.plan.heads.num_heads] + 1;
        self.window.map_or(0, |window| end.saturating_sub(window))..end
    }

    #[inline(always)]
    fn vectors<'v, const R: usize>(&self, rows: &'v [f32], queries: &[usize]) -> [&'v [f32]; R] {
        let width = self.plan.heads.head_dim;
        from_fn(|r| &rows[queries[r] * width..][..width])
    }

    /// Fills in the weights of `R` queries that share a key head, and returns the spans that any of them sees.
    #[inline(always)]
    fn weigh<'r, S: Simd, const R: usize>(
        &self,
        simd: S,
        run: &'r Segment,
        queries: &[usize],
        weights: &mut Scores,
    ) -> &'r [PageSpan] {
        let (start, end) = (self.visible(queries[0]).start, self.visible(queries[R - 1]).end);
        let context = &run.kv_spans;
        let spans = &context
            [context.partition_point(|span| span.end() <= start)..context.partition_point(|span| span.start < end)];
        self.keys.dots::<S, R>(simd, self.key_head(queries[0]), spans, self.vectors(self.q, queries), weights);
        for (&query, weights) in queries.iter().zip(weights) {
            let visible = self.visible(query);
            weights[spans[0].start..visible.start].fill(0.0);
            weights[visible.end..spans[spans.len() - 1].end()].fill(0.0);
            let weights = &mut weights[visible];
            let share = exp_below_largest(weights, self.plan.heads.softmax_scale()).1.recip();
            for weight in weights {
                *weight *= share;
            }
        }
        spans
    }

    #[inline(always)]
    fn forward<S: Simd, const R: usize>(
        &self,
        simd: S,
        run: &Segment,
        queries: &[usize],
        values: &BySlot,
        weights: &mut Scores,
        out: &mut [&mut [f32]],
    ) {
        // In decoding each value is read once and from far away. The mixing takes a page in strides, which is slow from there.
        if run.rows.len() == 1 {
            values.prefetch(
                self.key_head(queries[0]),
                &run.kv_spans[run.kv_spans.len().saturating_sub(PREFETCHED_PAGES)..],
            );
        }
        let spans = self.weigh::<S, R>(simd, run, queries, weights);
        values.mix::<S, R>(simd, self.key_head(queries[0]), spans, weights, out);
    }
}

struct Backward<'a> {
    pass: Pass<'a>,
    keys: &'a BySlot,
    values: &'a ByComponent,
    grad: &'a [f32],
}

impl Backward<'_> {
    /// Writes one head's gradient of the queries, and returns its share of those of the keys and the values.
    fn head<S: Simd>(&self, simd: S, head: usize, of_q: &mut [&mut [f32]]) -> [BySlot; 2] {
        let Plan { layout, heads } = self.pass.plan;
        let mut sums = from_fn(|_| BySlot::zeros(layout.num_pages(), 1, heads.head_dim));
        for run in &layout.segments {
            let mut scratch = [scores_for(run), scores_for(run)];
            let queries: Vec<usize> = run.rows.clone().map(|row| row * heads.num_heads + head).collect();
            for (queries, of_q) in queries.chunks(TOGETHER).zip(of_q[run.rows.clone()].chunks_mut(TOGETHER)) {
                for_count!(simd, queries.len(), self.queries(run, queries, &mut scratch, of_q, &mut sums));
            }
        }
        sums
    }

    #[inline(always)]
    fn queries<S: Simd, const R: usize>(
        &self,
        simd: S,
        run: &Segment,
        queries: &[usize],
        [weights, of_scores]: &mut [Scores; 2],
        of_q: &mut [&mut [f32]],
        [of_keys, of_values]: &mut [BySlot; 2],
    ) {
        let pass = &self.pass;
        let (head, scale) = (pass.key_head(queries[0]), pass.plan.heads.softmax_scale());
        let grad = pass.vectors::<R>(self.grad, queries);
        let spans = pass.weigh::<S, R>(simd, run, queries, weights);
        let seen = spans[0].start..spans[spans.len() - 1].end();
        self.values.dots::<S, R>(simd, head, spans, grad, of_scores);
        for (weights, of_scores) in weights.iter().zip(&mut of_scores[..R]) {
            let (weights, of_scores) = (&weights[seen.clone()], &mut of_scores[seen.clone()]);
            let mean = dot(weights, of_scores);
            for (of_score, weight) in of_scores.iter_mut().zip(weights) {
                *of_score = (*of_score - mean) * weight * scale;
            }
        }
        self.keys.mix::<S, R>(simd, head, spans, of_scores, of_q);
        of_keys.spread::<S, R>(simd, spans, of_scores, pass.vectors(pass.q, queries));
        of_values.spread::<S, R>(simd, spans, weights, grad);
    }
}
