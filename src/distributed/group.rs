//! Some processes, and what they do together. Every one of them must make the same calls in the same order.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::util::error::Result;

/// The collectives of a transport. A lost rank ends the whole job, so none of them returns an error.
pub trait Link: Send + Sync {
    fn sum(&self, values: &mut [f32]);
    /// Each rank's bytes.
    fn gather(&self, own: &[u8]) -> Vec<Vec<u8>>;
    /// Takes a parcel for each rank, and returns one from each.
    fn exchange(&self, parcels: &[&[u8]]) -> Vec<Vec<u8>>;
    fn broadcast(&self, root: usize, bytes: &[u8]) -> Vec<u8>;
    fn split(&self, colour: usize) -> ProcessGroup;
}

/// The default is this process alone, for which every collective is free.
#[derive(Clone)]
pub struct ProcessGroup {
    pub rank: usize,
    pub size: usize,
    pub(super) link: Option<Arc<dyn Link>>,
}

impl Default for ProcessGroup {
    fn default() -> Self {
        Self { rank: 0, size: 1, link: None }
    }
}

impl fmt::Debug for ProcessGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank, self.size)
    }
}

impl ProcessGroup {
    /// The group of those who name the same `colour`, in their present order.
    pub fn split(&self, colour: usize) -> Self {
        self.link.as_ref().map(|link| link.split(colour)).unwrap_or_default()
    }

    /// A rank's stretch of `count` things. No two differ by more than one, and some may be empty.
    pub fn shard_range_of(&self, rank: usize, count: usize) -> Range<usize> {
        (count * rank).div_ceil(self.size)..(count * (rank + 1)).div_ceil(self.size)
    }

    pub fn shard_range(&self, count: usize) -> Range<usize> {
        self.shard_range_of(self.rank, count)
    }

    /// The rank whose stretch has this one of `count` things.
    pub fn shard_owner(&self, index: usize, count: usize) -> usize {
        index * self.size / count
    }

    pub fn shard<'a, T>(&self, all: &'a [T]) -> &'a [T] {
        &all[self.shard_range(all.len())]
    }

    pub fn all_reduce(&self, values: &mut [f32]) {
        self.link.iter().for_each(|link| link.sum(values));
    }

    /// The sums of a few numbers, in full precision and in the order of the ranks.
    pub fn all_reduce_f64<const N: usize>(&self, own: [f64; N]) -> [f64; N] {
        let all = self.all_gather(&own);
        std::array::from_fn(|index| all.iter().map(|values| values[index]).sum())
    }

    pub fn all_gather<T: Pod>(&self, own: &[T]) -> Vec<Vec<T>> {
        let Some(link) = &self.link else { return vec![own.to_vec()] };
        link.gather(cast_slice(own)).iter().map(|bytes| pod_collect_to_vec(bytes)).collect()
    }

    /// The lists of all ranks, end to end.
    pub fn all_gather_objects<T: Serialize + DeserializeOwned>(&self, own: Vec<T>) -> Vec<T> {
        let (Some(link), mut bytes) = (&self.link, Vec::new()) else { return own };
        ciborium::into_writer(&own, &mut bytes).expect("plain data can be written to memory");
        let read = |bytes: &Vec<u8>| ciborium::from_reader::<Vec<T>, _>(&bytes[..]).expect("all ranks run one program");
        link.gather(&bytes).iter().flat_map(read).collect()
    }

    /// Has each rank `work` on its stretch of `all`, and returns the results of all in order.
    pub fn map_sharded<I, T: Serialize + DeserializeOwned>(
        &self,
        all: &[I],
        work: impl FnOnce(&[I]) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        work(self.shard(all)).map(|own| self.all_gather_objects(own))
    }

    /// Takes a parcel for each rank, and returns one from each.
    pub fn all_to_all<T: Pod>(&self, parcels: Vec<Vec<T>>) -> Vec<Vec<T>> {
        let Some(link) = &self.link else { return parcels };
        let parcels = Vec::from_iter(parcels.iter().map(|parcel| cast_slice(parcel)));
        link.exchange(&parcels).iter().map(|bytes| pod_collect_to_vec(bytes)).collect()
    }

    /// The `values` of `root`.
    pub fn broadcast<T: Pod>(&self, root: usize, values: Vec<T>) -> Vec<T> {
        let Some(link) = &self.link else { return values };
        pod_collect_to_vec(&link.broadcast(root, cast_slice(&values)))
    }

    /// Returns once all ranks have called it.
    pub fn barrier(&self) {
        self.all_gather::<u8>(&[]);
    }

    /// The first rank whose `digest` is not that of rank 0.
    pub fn first_mismatching_rank(&self, digest: &[u8]) -> Option<usize> {
        let all = self.all_gather(digest);
        all.iter().position(|other| *other != all[0])
    }
}

#[cfg(test)]
mod tests {
    use super::ProcessGroup;

    #[test]
    fn stretches_cover_everything_once_and_each_thing_knows_its_owner() {
        for (size, count) in (1..7).flat_map(|size| (0..15).map(move |count| (size, count))) {
            let group = ProcessGroup { size, ..ProcessGroup::default() };
            let owned = (0..size).flat_map(|rank| group.shard_range_of(rank, count).map(move |index| (index, rank)));
            assert!(owned.eq((0..count).map(|index| (index, group.shard_owner(index, count)))), "{count} among {size}");
        }
    }
}
