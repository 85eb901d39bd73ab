//! What goes into the scheduler and what comes out.

use crate::call::Traits;

/// A point on the caller's monotonic clock, or a length of time.
pub type Millis = u64;

/// A call's position in its batch, in the order that the model wrote them.
pub type Index = u32;

/// Never reused, and greater for a later batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId {
    pub batch: BatchId,
    pub index: Index,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// An opaque call is a barrier.
    Inferred,
    /// An opaque call overlaps reads and other opaque calls.
    Declared,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnFailure {
    /// Skip the calls that are not read-only and conflict with one that went wrong.
    Protect,
    /// Start nothing more.
    Stop,
    /// Start nothing more, and interrupt the calls in flight.
    Cancel,
    Continue,
}

#[derive(Clone, Debug)]
pub struct BatchConfig {
    pub order: Order,
    pub on_failure: OnFailure,
    pub max_parallel: u32,
    /// The limit of a call that has none of its own.
    pub call_timeout_ms: Option<Millis>,
    pub total_timeout_ms: Option<Millis>,
    pub stop_grace_ms: Millis,
    pub needs_approval: bool,
    /// Exclusive calls exclude the calls of every batch of the same session.
    pub session: Option<String>,
    /// The running call that this batch is nested in. The batch takes its session.
    pub parent: Option<CallId>,
}

/// Events about a call or batch that has ended are ignored, so a late reply needs no care.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// The next call of an unsealed batch. It is invalid if `after` names no earlier call.
    Add {
        batch: BatchId,
        traits: &'a Traits,
        after: &'a [Index],
    },
    /// No more calls will come. Until then, only read-only calls start.
    Seal(BatchId),
    /// How long each call is likely to take, once all are added and before any has started.
    Expect(BatchId, &'a [u32]),
    /// The call has turned out to be invalid, before it reached its tool.
    Reject(CallId),
    Approved(CallId),
    Finished(CallId, Outcome),
    Cancel(BatchId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Succeeded,
    /// The tool failed, or its approval was denied.
    Failed,
    /// The call confirms that it stopped when it was interrupted.
    Stopped,
    /// The call's host is gone, so it may still be running.
    Lost,
}

/// A call ends as its `Finished` event says, unless a `Resolve` says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Ask for approval, and answer with `Approved` or `Finished`.
    Ask(CallId),
    Start(CallId),
    Interrupt(CallId),
    /// The scheduler has decided this call's result. An open question about it is withdrawn.
    Resolve(CallId, Verdict),
    /// Every call has ended, and the batch is forgotten.
    Done(BatchId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Invalid,
    /// Skipped because of the earlier call, or the failed one, at this index.
    Skipped(Skip, Index),
    NeverStarted(Interruption),
    Interrupted(Interruption),
    /// Interrupted, but it did not confirm in time that it stopped.
    Abandoned(Interruption),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skip {
    /// A call in its `after` did not succeed.
    After,
    /// Under `protect`, a call that it conflicts with did not succeed.
    Conflict,
    /// A call that it conflicts with may still be writing.
    Unsettled,
    /// Under `stop` or `cancel`, a call failed.
    Stopped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interruption {
    CallTimeout,
    BatchTimeout,
    Cancel,
    /// Under `cancel`, the call at this index failed.
    Failure(Index),
}

/// The last thing that kept a call from starting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Nothing,
    After(Index),
    Conflict(Index),
    Seal,
    Approval,
    Slot,
    Cap,
    /// It, or a call in another batch of its session, is exclusive.
    Session,
}
