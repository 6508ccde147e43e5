//! What a method is given for one step.

use crate::adapter::{Dropout, Space};
use crate::backend::Kernels;
use crate::config::Settings;
use crate::pretrained::Pretrained;

pub struct Lesson<'a, B: Kernels> {
    pub model: &'a Pretrained<B>,
    pub space: &'a Space<B>,
    pub rows: &'a [usize],
    pub settings: &'a Settings,
    /// Counted from 1.
    pub step: usize,
    pub recompute: bool,
}

impl<B: Kernels> Lesson<'_, B> {
    pub fn dropout(&self) -> Option<Dropout> {
        let Settings { adapter, seed, .. } = self.settings;
        (adapter.dropout > 0.0).then_some(Dropout { chance: adapter.dropout, seed: *seed, step: self.step })
    }
}
