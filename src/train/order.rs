//! The order in which steps take the training rows.

use rand::seq::SliceRandom;

use crate::random::stream;

/// Each epoch is a new shuffle of the rows.
pub struct Order {
    pub rows: usize,
    /// Of a batch.
    pub size: usize,
    /// Whether rows that do not fill a last batch make a smaller one. If not, they sit the epoch out.
    pub keeps_rest: bool,
}

impl Order {
    pub fn steps_in(&self, epochs: f64) -> usize {
        (epochs * self.steps_in_epoch() as f64 - 1e-9).ceil() as usize
    }

    fn steps_in_epoch(&self) -> usize {
        if self.keeps_rest { self.rows.div_ceil(self.size) } else { self.rows / self.size }
    }

    /// The rows of a step, counted from 1.
    pub fn batch(&self, seed: u64, step: usize) -> Vec<usize> {
        let (epoch, index) = ((step - 1) / self.steps_in_epoch(), (step - 1) % self.steps_in_epoch());
        let mut order: Vec<usize> = (0..self.rows).collect();
        order.shuffle(&mut stream(seed, "epoch", &[epoch as u64]));
        order.into_iter().skip(index * self.size).take(self.size).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Order;

    #[test]
    fn an_epoch_uses_each_row_once_and_the_next_has_another_order() {
        for order in [Order { rows: 20, size: 5, keeps_rest: false }, Order { rows: 17, size: 5, keeps_rest: true }] {
            let epoch = |first: usize| Vec::from_iter((first..first + 4).flat_map(|step| order.batch(0, step)));
            let mut rows = epoch(1);
            assert_ne!(rows, epoch(5));
            rows.sort_unstable();
            assert_eq!(rows, Vec::from_iter(0..order.rows));
        }
    }
}
