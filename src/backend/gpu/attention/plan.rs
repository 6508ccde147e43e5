//! The tables that tell the attention kernels which queries see which pages. They are uploaded once for all layers.

use std::sync::OnceLock;

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;

use super::head_layout::HeadLayout;
use crate::backend::gpu::launch::upload;
use crate::backend::{AttentionLayout, HeadConfig, PAGE_SIZE};

/// The columns of [`AttentionPlan::tiles`].
pub mod tile_column {
    pub const FIRST_QUERY: usize = 0;
    pub const END_QUERY: usize = 1;
    pub const FIRST_SPAN: usize = 2;
    pub const END_SPAN: usize = 3;
    pub const COUNT: usize = 4;
}

/// The columns of [`AttentionPlan::spans`], which are the fields of a [`PageSpan`](crate::backend::PageSpan).
pub mod span_column {
    pub const PAGE: usize = 0;
    pub const START: usize = 1;
    pub const LEN: usize = 2;
    pub const COUNT: usize = 3;
}

/// The columns of [`PageReaders::readers`].
pub mod reader_column {
    pub const FIRST_ROW: usize = 0;
    pub const END_ROW: usize = 1;
    /// The position of the page's first slot.
    pub const START: usize = 2;
    /// The number of the page's slots that these rows share.
    pub const LEN: usize = 3;
    pub const COUNT: usize = 4;
}

/// Stands in [`PageReaders::row_of_slot`] for a slot that no row fills.
pub const NO_ROW: u32 = u32::MAX;

pub struct AttentionPlan<R: CubeRuntime> {
    pub(super) head_layout: HeadLayout,
    /// The cap of the scores, or 0 for none.
    pub(super) softcap: f32,
    layout: AttentionLayout,
    /// `[num_tokens, 1]`: each row's slot in the KV cache.
    pub(super) slots: CubeTensor<R>,
    /// `[num_tokens, 1]`: each row's position in its sequence.
    pub(super) positions: CubeTensor<R>,
    /// `[num_tiles, tile_column::COUNT]`: the queries of each tile, and the rows of `spans` that they may see.
    pub(super) tiles: CubeTensor<R>,
    /// `[num_spans, span_column::COUNT]`: the spans of all segments.
    pub(super) spans: CubeTensor<R>,
    /// Only a backward pass needs these.
    page_readers: OnceLock<PageReaders<R>>,
}

/// For each page, the rows whose queries may see it. The keys' gradients are summed over those.
pub(super) struct PageReaders<R: CubeRuntime> {
    /// `[num_pages + 1, 1]`: where each page's entries start in `readers`.
    pub offsets: CubeTensor<R>,
    /// `[num_readers, reader_column::COUNT]`: one entry for each page of each segment.
    pub readers: CubeTensor<R>,
    /// `[num_pages * PAGE_SIZE, 1]`.
    pub row_of_slot: CubeTensor<R>,
}

impl<R: CubeRuntime> AttentionPlan<R> {
    pub fn new(
        layout: &AttentionLayout,
        heads: HeadConfig,
        softcap: Option<f32>,
        dtype: DType,
        device: &R::Device,
    ) -> Self {
        let num_groups = heads.num_kv_groups();
        let mut tiles = Vec::new();
        let mut spans = Vec::new();
        for segment in &layout.segments {
            let first_span = spans.len() / span_column::COUNT;
            for span in &segment.kv_spans {
                spans.extend([span.page, span.start, span.len]);
            }
            let queries = segment.rows.start * num_groups..segment.rows.end * num_groups;
            for first_query in queries.clone().step_by(PAGE_SIZE) {
                let end_query = queries.end.min(first_query + PAGE_SIZE);
                let last_position = layout.positions[(end_query - 1) / num_groups];
                let num_visible_spans = segment.kv_spans.partition_point(|span| span.start <= last_position);
                tiles.extend([first_query, end_query, first_span, first_span + num_visible_spans]);
            }
        }
        Self {
            head_layout: HeadLayout { heads, dtype },
            softcap: softcap.unwrap_or(0.0),
            layout: layout.clone(),
            slots: upload_table(&layout.slots, 1, device),
            positions: upload_table(&layout.positions, 1, device),
            tiles: upload_table(&tiles, tile_column::COUNT, device),
            spans: upload_table(&spans, span_column::COUNT, device),
            page_readers: OnceLock::new(),
        }
    }

    /// Returns the number of pages that a KV cache needs to take this batch's rows.
    pub(super) fn num_pages(&self) -> usize {
        self.layout.num_pages()
    }

    /// The batch must hold its whole context.
    pub(super) fn page_readers(&self) -> &PageReaders<R> {
        self.page_readers.get_or_init(|| PageReaders::new(&self.layout, &self.slots.device))
    }
}

impl<R: CubeRuntime> PageReaders<R> {
    fn new(layout: &AttentionLayout, device: &R::Device) -> Self {
        let mut readers_by_page = vec![Vec::new(); layout.num_pages()];
        for segment in &layout.segments {
            let first_position = layout.positions[segment.rows.start];
            for span in &segment.kv_spans {
                // A row sees nothing of a span that starts after it.
                let first_row = segment.rows.start + span.start.saturating_sub(first_position);
                readers_by_page[span.page].extend([first_row, segment.rows.end, span.start, span.len]);
            }
        }
        let mut offsets = vec![0];
        let mut readers = Vec::new();
        for page_readers in readers_by_page {
            readers.extend(page_readers);
            offsets.push(readers.len() / reader_column::COUNT);
        }
        let mut row_of_slot = vec![NO_ROW; layout.num_pages() * PAGE_SIZE];
        for (row, &slot) in layout.slots.iter().enumerate() {
            row_of_slot[slot] = row as u32;
        }
        Self {
            offsets: upload_table(&offsets, 1, device),
            readers: upload_table(&readers, reader_column::COUNT, device),
            row_of_slot: upload::<R>(&row_of_slot, 1, device),
        }
    }
}

fn upload_table<R: CubeRuntime>(values: &[usize], num_columns: usize, device: &R::Device) -> CubeTensor<R> {
    let words: Vec<u32> = values.iter().map(|&value| value as u32).collect();
    upload::<R>(&words, num_columns, device)
}
