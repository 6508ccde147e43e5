//! The collectives over MPI. Everything travels through the host's memory.
#![allow(unsafe_code, reason = "MPI's handles are raw pointers that may be used from any one thread at a time")]

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use mpi::collective::SystemOperation;
use mpi::datatype::{Partition, PartitionMut};
use mpi::environment::Universe;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use mpi::{Count, Threading};

use super::group::{Link, ProcessGroup};
use crate::util::error::{Error, Result};

/// The numbers in one reduction. MPI counts in 32 bits, and the operation needs a copy of them.
const CHUNK: usize = 1 << 22;

/// Held during every call.
static TURN: Mutex<()> = Mutex::new(());

/// It is never freed, since that is a collective too, and may not follow the end of the session.
struct Handle(std::mem::ManuallyDrop<SimpleCommunicator>);

// SAFETY: MPI was started for serialised calls from any thread, and `TURN` serialises them.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

/// Dropping it waits for all ranks to do the same.
pub struct Session(Universe);

impl Session {
    /// Also returns all ranks, and those on this machine.
    pub fn start() -> Result<(Self, [ProcessGroup; 2])> {
        let started = mpi::initialize_with_threading(Threading::Serialized);
        let (universe, _) = started.filter(|(_, threading)| *threading >= Threading::Serialized).ok_or_else(|| {
            Error::failure(
                "MPI",
                "the library cannot be called from several threads",
                "use Open MPI or MPICH as they usually come",
            )
        })?;
        let groups = [group(universe.world()), group(universe.world().split_shared(0))];
        Ok((Self(universe), groups))
    }

    pub fn abort(&self, status: u8) -> ! {
        self.0.world().abort(status.into())
    }
}

fn group(communicator: SimpleCommunicator) -> ProcessGroup {
    let (rank, size) = (communicator.rank() as usize, communicator.size() as usize);
    let handle = Handle(std::mem::ManuallyDrop::new(communicator));
    ProcessGroup { rank, size, link: (size > 1).then(|| Arc::new(handle) as _) }
}

fn turn() -> MutexGuard<'static, ()> {
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn count(len: usize) -> Count {
    len.try_into().expect("a message of MPI has under 2 GB; lower `train.micro_batch_tokens`")
}

/// An empty `Vec` or slice points to address 1, which Open MPI takes for `MPI_IN_PLACE`. This one is always allocated.
fn buffer(parts: &[&[u8]]) -> Vec<u8> {
    let mut buffer = Vec::with_capacity(1 + parts.iter().map(|part| part.len()).sum::<usize>());
    parts.iter().for_each(|part| buffer.extend_from_slice(part));
    buffer
}

/// Where each of these many bytes begins, when they lie end to end.
fn starts(counts: &[Count]) -> Vec<Count> {
    counts.iter().scan(0, |end, &len| Some(count(std::mem::replace(end, *end + len as usize)))).collect()
}

/// Has `fill` receive this many bytes from each rank.
fn receive(counts: &[Count], fill: impl FnOnce(&mut PartitionMut<[u8], &[Count], Vec<Count>>)) -> Vec<Vec<u8>> {
    let mut all = buffer(&[]);
    all.resize(counts.iter().map(|&len| len as usize).sum(), 0);
    fill(&mut PartitionMut::new(&mut all[..], counts, starts(counts)));
    counts.iter().zip(starts(counts)).map(|(&len, start)| all[start as usize..][..len as usize].to_vec()).collect()
}

impl Link for Handle {
    fn sum(&self, values: &mut [f32]) {
        let _turn = turn();
        for chunk in values.chunks_mut(CHUNK) {
            self.0.all_reduce_into(&chunk.to_owned()[..], chunk, SystemOperation::sum());
        }
    }

    fn gather(&self, own: &[u8]) -> Vec<Vec<u8>> {
        let _turn = turn();
        let mut counts = vec![0; self.0.size() as usize];
        self.0.all_gather_into(&count(own.len()), &mut counts[..]);
        receive(&counts, |all| self.0.all_gather_varcount_into(&buffer(&[own])[..], all))
    }

    fn exchange(&self, parcels: &[&[u8]]) -> Vec<Vec<u8>> {
        let _turn = turn();
        let (sent, mut counts) =
            (Vec::from_iter(parcels.iter().map(|parcel| count(parcel.len()))), vec![0; parcels.len()]);
        self.0.all_to_all_into(&sent[..], &mut counts[..]);
        let joined = buffer(parcels);
        receive(&counts, |all| {
            self.0.all_to_all_varcount_into(&Partition::new(&joined[..], &sent[..], starts(&sent)), all)
        })
    }

    fn broadcast(&self, root: usize, bytes: &[u8]) -> Vec<u8> {
        let _turn = turn();
        let (root, mut len) = (self.0.process_at_rank(count(root)), count(bytes.len()));
        root.broadcast_into(&mut len);
        let mut bytes = buffer(&[bytes]);
        bytes.resize(len as usize, 0);
        root.broadcast_into(&mut bytes[..]);
        bytes
    }

    fn split(&self, colour: usize) -> ProcessGroup {
        let _turn = turn();
        group(self.0.split_by_color(Color::with_value(count(colour))).expect("every rank names a colour"))
    }
}
