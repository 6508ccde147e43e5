//! The collectives over MPI. Everything travels through the host's memory.
#![allow(unsafe_code, reason = "MPI's handles are raw pointers that may be used from any one thread at a time")]

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use mpi::collective::SystemOperation;
use mpi::datatype::{Partition, PartitionMut};
use mpi::environment::Universe;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use mpi::{Count, Threading};

use super::process_group::{ProcessGroup, Transport};
use crate::util::error::{Error, Result};

/// The number of values in one call of `MPI_Allreduce`. MPI counts in 32 bits, and the call needs a copy of them.
const ALL_REDUCE_CHUNK: usize = 1 << 22;

/// The lock that is held during every call into MPI, from its initialisation to its finalisation or abort.
static MPI_LOCK: Mutex<()> = Mutex::new(());

fn lock_mpi() -> MutexGuard<'static, ()> {
    MPI_LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The initialised MPI library. Dropping it finalises MPI, which waits for all ranks to do the same.
pub struct Session {
    /// This is `None` only while the session is being dropped.
    universe: Option<Universe>,
}

impl Session {
    pub fn start() -> Result<Self> {
        let _guard = lock_mpi();
        match mpi::initialize_with_threading(Threading::Serialized) {
            Some((universe, threading)) if threading >= Threading::Serialized => Ok(Self { universe: Some(universe) }),
            _ => Err(Error::failure(
                "MPI",
                "the library cannot be called from several threads",
                "use Open MPI or MPICH as they usually come",
            )),
        }
    }

    fn world_communicator(&self) -> SimpleCommunicator {
        self.universe.as_ref().expect("the session has not been dropped").world()
    }

    /// Returns the group of all ranks.
    pub fn world(&self) -> ProcessGroup {
        let guard = lock_mpi();
        process_group(self.world_communicator(), &guard)
    }

    /// Returns the group of the ranks on this machine. This is a collective.
    pub fn local_group(&self) -> ProcessGroup {
        let guard = lock_mpi();
        process_group(self.world_communicator().split_shared(0), &guard)
    }

    /// Ends all ranks at once, with this exit status.
    pub fn abort(&self, status: u8) -> ! {
        let _guard = match MPI_LOCK.try_lock() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            // Another thread is in a collective that may never return, so MPI can be neither called nor waited for.
            // The launcher ends the other ranks when one exits without finalising.
            Err(TryLockError::WouldBlock) => std::process::exit(status.into()),
        };
        self.world_communicator().abort(status.into())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _guard = lock_mpi();
        drop(self.universe.take());
    }
}

/// An MPI communicator as a [`Transport`].
struct MpiTransport {
    /// It is never freed, since freeing is a collective too, and may not come after the end of the session.
    communicator: ManuallyDrop<SimpleCommunicator>,
}

// SAFETY: MPI was initialised with `MPI_THREAD_SERIALIZED`, so any thread may use the communicator as long as no two
// calls overlap. Every call into MPI holds `MPI_LOCK`.
unsafe impl Send for MpiTransport {}
// SAFETY: `MPI_LOCK` serialises the calls that are made through shared references too.
unsafe impl Sync for MpiTransport {}

/// Wraps a communicator. Asking for its rank and size calls MPI, so the caller shows that it holds the lock.
fn process_group(communicator: SimpleCommunicator, _guard: &MutexGuard<'static, ()>) -> ProcessGroup {
    let rank = communicator.rank() as usize;
    let size = communicator.size() as usize;
    let transport: Arc<dyn Transport> = Arc::new(MpiTransport { communicator: ManuallyDrop::new(communicator) });
    ProcessGroup { rank, size, transport: if size > 1 { Some(transport) } else { None } }
}

impl Transport for MpiTransport {
    fn all_reduce(&self, values: &mut [f32]) {
        let _guard = lock_mpi();
        for chunk in values.chunks_mut(ALL_REDUCE_CHUNK) {
            let local = chunk.to_owned();
            self.communicator.all_reduce_into(&local[..], chunk, SystemOperation::sum());
        }
    }

    fn all_gather(&self, local: &[u8]) -> Vec<Vec<u8>> {
        let _guard = lock_mpi();
        let mut receive_counts = vec![0; self.communicator.size() as usize];
        self.communicator.all_gather_into(&to_count(local.len()), &mut receive_counts[..]);
        let send_buffer = concat_allocated(&[local]);
        receive(&receive_counts, |received| self.communicator.all_gather_varcount_into(&send_buffer[..], received))
    }

    fn all_to_all(&self, messages: &[&[u8]]) -> Vec<Vec<u8>> {
        let _guard = lock_mpi();
        let send_counts: Vec<Count> = messages.iter().map(|message| to_count(message.len())).collect();
        let mut receive_counts = vec![0; messages.len()];
        self.communicator.all_to_all_into(&send_counts[..], &mut receive_counts[..]);
        let send_buffer = concat_allocated(messages);
        let sent = Partition::new(&send_buffer[..], &send_counts[..], displacements(&send_counts));
        receive(&receive_counts, |received| self.communicator.all_to_all_varcount_into(&sent, received))
    }

    fn broadcast(&self, root: usize, bytes: &[u8]) -> Vec<u8> {
        let _guard = lock_mpi();
        let root = self.communicator.process_at_rank(to_count(root));
        let mut len = to_count(bytes.len());
        root.broadcast_into(&mut len);
        let mut buffer = concat_allocated(&[bytes]);
        buffer.resize(len as usize, 0);
        root.broadcast_into(&mut buffer[..]);
        buffer
    }

    fn split(&self, color: usize) -> ProcessGroup {
        let guard = lock_mpi();
        let communicator = self.communicator.split_by_color(Color::with_value(to_count(color)));
        process_group(communicator.expect("every rank gives a color"), &guard)
    }
}

fn to_count(len: usize) -> Count {
    len.try_into().expect("a message of MPI has under 2 GB; lower `train.micro_batch_tokens`")
}

/// Concatenates `messages` in a buffer that is allocated even if it is empty.
///
/// An empty `Vec` or slice points to address 1, which Open MPI takes for `MPI_IN_PLACE`.
fn concat_allocated(messages: &[&[u8]]) -> Vec<u8> {
    let len: usize = messages.iter().map(|message| message.len()).sum();
    let mut buffer = Vec::with_capacity(len + 1);
    for message in messages {
        buffer.extend_from_slice(message);
    }
    buffer
}

/// Returns the offset of each message in a buffer where messages of these lengths lie end to end.
fn displacements(counts: &[Count]) -> Vec<Count> {
    let mut offsets = Vec::with_capacity(counts.len());
    let mut offset = 0;
    for &count in counts {
        offsets.push(to_count(offset));
        offset += count as usize;
    }
    offsets
}

/// Gives `collective` a buffer for `counts[rank]` bytes from each rank, and returns the message from each.
fn receive(counts: &[Count], collective: impl FnOnce(&mut PartitionMut<[u8], &[Count], Vec<Count>>)) -> Vec<Vec<u8>> {
    let mut buffer = concat_allocated(&[]);
    buffer.resize(counts.iter().map(|&count| count as usize).sum(), 0);
    collective(&mut PartitionMut::new(&mut buffer[..], counts, displacements(counts)));
    let mut messages = Vec::with_capacity(counts.len());
    for (&count, offset) in counts.iter().zip(displacements(counts)) {
        messages.push(buffer[offset as usize..][..count as usize].to_vec());
    }
    messages
}
