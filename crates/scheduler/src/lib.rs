//! Decides when each tool call may start, and what becomes of those that may not.
//!
//! The [`Scheduler`] is a pure state machine: [`Event`]s and the time go in, [`Command`]s come
//! out, and the same inputs always give the same outputs. `docs/scheduling.md` has the rules.

mod batch;
mod call;
mod conflicts;
mod graph;
mod limits;
mod plan;
mod protocol;
#[cfg(feature = "python")]
mod python;
mod ready;
mod resource;
mod scheduler;

pub use call::{Cap, Traits};
pub use plan::{Planned, plan};
pub use protocol::{
    BatchConfig, BatchId, CallId, Command, Event, Index, Interruption, Millis, OnFailure, Order,
    Outcome, Skip, Verdict, Wait,
};
pub use scheduler::Scheduler;
