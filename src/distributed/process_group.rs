//! A process group and its collectives: all-reduce, all-gather, all-to-all, broadcast and barrier.
//!
//! Every rank of a group must call the same collectives in the same order.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::util::error::Result;

/// The collectives of a communication library, such as MPI. A lost rank ends the whole job, so none returns an error.
pub trait Transport: Send + Sync {
    /// Replaces `values` by their element-wise sum over the ranks.
    fn all_reduce(&self, values: &mut [f32]);
    /// Returns each rank's bytes, in the order of the ranks.
    fn all_gather(&self, local: &[u8]) -> Vec<Vec<u8>>;
    /// Sends one message to each rank, and returns one from each.
    fn all_to_all(&self, messages: &[&[u8]]) -> Vec<Vec<u8>>;
    /// Returns the `bytes` of the rank `root`.
    fn broadcast(&self, root: usize, bytes: &[u8]) -> Vec<u8>;
    /// Returns the group of the ranks that give the same `color`.
    fn split(&self, color: usize) -> ProcessGroup;
}

/// Some ranks, of which this process is one. The default is this process alone, for which no collective communicates.
#[derive(Clone)]
pub struct ProcessGroup {
    /// This process's number within the group.
    pub rank: usize,
    /// The number of ranks in the group.
    pub size: usize,
    /// This is `None` in a group of one.
    pub(super) transport: Option<Arc<dyn Transport>>,
}

impl Default for ProcessGroup {
    fn default() -> Self {
        Self { rank: 0, size: 1, transport: None }
    }
}

impl fmt::Debug for ProcessGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank, self.size)
    }
}

// Sharding. None of these communicates.
impl ProcessGroup {
    /// Returns the range of `count` items that belongs to `rank`. Shards differ in length by at most one, and may be
    /// empty.
    pub fn shard_range_of(&self, rank: usize, count: usize) -> Range<usize> {
        (count * rank).div_ceil(self.size)..(count * (rank + 1)).div_ceil(self.size)
    }

    /// Returns the range of `count` items that belongs to this rank.
    pub fn shard_range(&self, count: usize) -> Range<usize> {
        self.shard_range_of(self.rank, count)
    }

    /// Returns the rank whose shard of `count` items contains `index`.
    pub fn shard_owner(&self, index: usize, count: usize) -> usize {
        index * self.size / count
    }

    /// Returns this rank's shard of `items`.
    pub fn shard<'a, T>(&self, items: &'a [T]) -> &'a [T] {
        &items[self.shard_range(items.len())]
    }
}

// Collectives.
impl ProcessGroup {
    /// Returns the group of the ranks that give the same `color`, in their present order, as `MPI_Comm_split` does.
    pub fn split(&self, color: usize) -> Self {
        match &self.transport {
            Some(transport) => transport.split(color),
            None => Self::default(),
        }
    }

    /// Replaces `values` by their element-wise sum over the ranks.
    pub fn all_reduce(&self, values: &mut [f32]) {
        if let Some(transport) = &self.transport {
            transport.all_reduce(values);
        }
    }

    /// Returns the element-wise sums of a few numbers over the ranks. They are added in the order of the ranks.
    pub fn all_reduce_f64<const N: usize>(&self, local: [f64; N]) -> [f64; N] {
        let by_rank = self.all_gather(&local);
        std::array::from_fn(|index| by_rank.iter().map(|values| values[index]).sum())
    }

    /// Returns each rank's values, in the order of the ranks. Their lengths may differ.
    pub fn all_gather<T: Pod>(&self, local: &[T]) -> Vec<Vec<T>> {
        let Some(transport) = &self.transport else { return vec![local.to_vec()] };
        transport.all_gather(cast_slice(local)).iter().map(|bytes| pod_collect_to_vec(bytes)).collect()
    }

    /// Returns the lists of all ranks, concatenated in the order of the ranks. The items travel serialised.
    pub fn all_gather_objects<T: Serialize + DeserializeOwned>(&self, local: Vec<T>) -> Vec<T> {
        let Some(transport) = &self.transport else { return local };
        let mut local_bytes = Vec::new();
        ciborium::into_writer(&local, &mut local_bytes).expect("plain data can be written to memory");
        let mut all = Vec::new();
        for bytes in transport.all_gather(&local_bytes) {
            let items: Vec<T> = ciborium::from_reader(&bytes[..]).expect("all ranks run one program");
            all.extend(items);
        }
        all
    }

    /// Runs `work` on each rank's shard of `items`, and returns the results of all ranks in order.
    pub fn map_sharded<I, T: Serialize + DeserializeOwned>(
        &self,
        items: &[I],
        work: impl FnOnce(&[I]) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let local = work(self.shard(items))?;
        Ok(self.all_gather_objects(local))
    }

    /// Sends `messages[rank]` to each rank, and returns the message from each. Their lengths may differ.
    pub fn all_to_all<T: Pod>(&self, messages: Vec<Vec<T>>) -> Vec<Vec<T>> {
        let Some(transport) = &self.transport else { return messages };
        let message_bytes: Vec<&[u8]> = messages.iter().map(|message| cast_slice(message)).collect();
        transport.all_to_all(&message_bytes).iter().map(|bytes| pod_collect_to_vec(bytes)).collect()
    }

    /// Returns the `values` of the rank `root`. What the other ranks pass is ignored.
    pub fn broadcast<T: Pod>(&self, root: usize, values: Vec<T>) -> Vec<T> {
        let Some(transport) = &self.transport else { return values };
        pod_collect_to_vec(&transport.broadcast(root, cast_slice(&values)))
    }

    /// Returns once all ranks have called it.
    pub fn barrier(&self) {
        self.all_gather::<u8>(&[]);
    }

    /// Returns the first rank whose `digest` differs from that of rank 0, if there is one.
    pub fn first_mismatching_rank(&self, digest: &[u8]) -> Option<usize> {
        let by_rank = self.all_gather(digest);
        by_rank.iter().position(|other| *other != by_rank[0])
    }
}

#[cfg(test)]
mod tests {
    use super::ProcessGroup;

    #[test]
    fn shards_cover_every_item_once_and_agree_with_shard_owner() {
        for size in 1..7 {
            let group = ProcessGroup { size, ..ProcessGroup::default() };
            for count in 0..15 {
                let mut covered = Vec::new();
                for rank in 0..size {
                    for index in group.shard_range_of(rank, count) {
                        assert_eq!(group.shard_owner(index, count), rank, "item {index} of {count} among {size}");
                        covered.push(index);
                    }
                }
                assert!(covered.into_iter().eq(0..count), "{count} among {size}");
            }
        }
    }
}
