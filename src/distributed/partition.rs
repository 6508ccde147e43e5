//! A flat vector of which every rank holds what is common, and its own experts' stretches.

use std::borrow::Cow;
use std::ops::Range;

use super::ParallelGroups;

/// What follows the listed stretches is common. So by default every rank holds everything.
#[derive(Debug, Clone)]
pub struct ParamPartition {
    ranks: ParallelGroups,
    /// Each one's length, and its rank among [`Ranks::experts`] unless it is common.
    stretches: Vec<(usize, Option<usize>)>,
}

impl Default for ParamPartition {
    fn default() -> Self {
        Self { ranks: ParallelGroups::current(), stretches: Vec::new() }
    }
}

impl ParamPartition {
    pub fn new(ranks: &ParallelGroups, stretches: impl Iterator<Item = (usize, Option<usize>)>) -> Self {
        Self { ranks: ranks.clone(), stretches: stretches.filter(|_| ranks.experts.size > 1).collect() }
    }

    /// Whether some parameters live on only some of the ranks. All ranks get the same answer.
    pub fn is_sharded(&self) -> bool {
        !self.stretches.is_empty()
    }

    fn holds(&self, owner: Option<usize>) -> bool {
        owner.is_none_or(|owner| owner == self.ranks.experts.rank)
    }

    /// The numbers that only other ranks hold.
    pub fn num_remote_params(&self) -> usize {
        self.stretches.iter().filter(|(_, owner)| !self.holds(*owner)).map(|(len, _)| len).sum()
    }

    /// Each stretch's place in a rank's own vector of `len` numbers, which is empty if it lacks it, and its owner.
    fn places(&self, len: usize) -> Vec<(Range<usize>, Option<usize>)> {
        let (mut places, mut end) = (Vec::new(), 0);
        for &(len, owner) in &self.stretches {
            let start = end;
            end += if self.holds(owner) { len } else { 0 };
            places.push((start..end, owner));
        }
        places.push((end..len, None));
        places
    }

    pub fn local_shard(&self, mut whole: Vec<f32>) -> Vec<f32> {
        let mut kept = self.stretches.iter().flat_map(|&(len, owner)| std::iter::repeat_n(self.holds(owner), len));
        whole.retain(|_| kept.next().unwrap_or(true));
        whole
    }

    /// The whole vector for the writer, and `None` for the others, who must call too.
    pub fn gather_to_main<'a>(&self, own: &'a [f32]) -> Option<Cow<'a, [f32]>> {
        let ParallelGroups { experts, expert_replicas: expert_copies, .. } = &self.ranks;
        if self.stretches.is_empty() || expert_copies.rank > 0 {
            return super::is_main_process().then_some(own.into());
        }
        let mut whole = Vec::new();
        for (place, owner) in self.places(own.len()) {
            let mut parcels = vec![Vec::new(); experts.size];
            if owner.unwrap_or(0) == experts.rank {
                parcels[0] = own[place].to_vec();
            }
            whole.extend(if owner.is_some() { experts.all_to_all(parcels) } else { parcels }.into_iter().flatten());
        }
        (experts.rank == 0).then_some(whole.into())
    }

    /// Adds up the ranks' gradients: the common parts over all, and an expert's over those that hold it. Each is already a
    /// share of the global mean. Returns the norm of the whole, given the `norm` of a stretch.
    pub fn all_reduce_gradient(&self, gradient: &mut [f32], norm: impl Fn(&[f32]) -> f64) -> f64 {
        let mut places = self.places(gradient.len());
        places.retain(|(place, _)| !place.is_empty());
        let mut squares = [0.0; 2];
        for (place, owner) in places {
            let group = if owner.is_some() { &self.ranks.expert_replicas } else { &self.ranks.data };
            group.all_reduce(&mut gradient[place.clone()]);
            squares[usize::from(owner.is_some())] += norm(&gradient[place]).powi(2);
        }
        (squares[0] + self.ranks.experts.all_reduce_f64([squares[1]])[0]).sqrt()
    }
}
