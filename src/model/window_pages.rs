//! The pages of the layers with a sliding window.
//!
//! Those layers have a pool of pages of their own, which holds only what some window can still reach. So their memory
//! follows the window, and not the length of the sequences.

use std::collections::{HashMap, HashSet};

use crate::backend::{AttentionLayout, PAGE_SIZE};

/// Maps the pages of block tables to those of the pool.
#[derive(Default)]
pub(super) struct WindowPages {
    pool_pages: HashMap<usize, usize>,
    free_pages: Vec<usize>,
    pub num_allocated: usize,
}

impl WindowPages {
    /// Returns a batch's `layout` in the pages of the pool. Frees every page that the batch does not read, unless it is
    /// among the `kept`.
    pub fn plan(&mut self, layout: &AttentionLayout, window: usize, kept: &HashSet<usize>) -> AttentionLayout {
        let first_visible = |first_row: usize| (layout.positions[first_row] + 1).saturating_sub(window);
        let mut read = HashSet::new();
        for segment in &layout.segments {
            let start = first_visible(segment.rows.start);
            read.extend(segment.kv_spans.iter().rev().take_while(|span| span.end() > start).map(|span| span.page));
        }
        let passed = self.pool_pages.extract_if(|page, _| !read.contains(page) && !kept.contains(page));
        self.free_pages.extend(passed.map(|(_, pool_page)| pool_page));
        // The order of a hash map differs from run to run.
        self.free_pages.sort_unstable_by(|a, b| b.cmp(a));

        let mut pool_layout = layout.clone();
        for slot in &mut pool_layout.slots {
            *slot = self.page_to_write(*slot / PAGE_SIZE) * PAGE_SIZE + *slot % PAGE_SIZE;
        }
        for segment in &mut pool_layout.segments {
            let start = first_visible(segment.rows.start);
            for span in &mut segment.kv_spans {
                // No query sees a span that is behind the window, so any page will do for it.
                span.page = if span.end() > start { self.pool_pages[&span.page] } else { 0 };
            }
        }
        pool_layout
    }

    fn page_to_write(&mut self, page: usize) -> usize {
        *self.pool_pages.entry(page).or_insert_with(|| {
            self.free_pages.pop().unwrap_or_else(|| {
                self.num_allocated += 1;
                self.num_allocated - 1
            })
        })
    }
}
