//! What a call declares, and what that means under a batch's order.

use crate::protocol::{BatchConfig, Millis, OnFailure, Order};

/// A call's declarations. With no reads and no writes, it is opaque.
#[derive(Clone, Debug, Default)]
pub struct Traits {
    pub reads: Vec<String>,
    pub writes: Vec<String>,
    /// It writes `*`, across its session's batches.
    pub exclusive: bool,
    /// It must never run. The resources are then its tool's widest.
    pub invalid: bool,
    pub cap: Option<Cap>,
    pub timeout_ms: Option<Millis>,
    /// It is not put up for approval, since the calls nested in it are.
    pub preapproved: bool,
}

/// At most `limit` calls of `tool` run at once, across all batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cap {
    pub tool: u64,
    pub limit: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Access<'a> {
    pub resource: &'a str,
    /// It is ordered as a write.
    pub write: bool,
    /// The call may change the resource. An opaque call may, even where it is ordered as a read.
    pub may_change: bool,
}

impl Traits {
    pub fn read_only(&self) -> bool {
        !self.exclusive && self.writes.is_empty() && !self.reads.is_empty()
    }

    /// If the call is ordered as one access to `*`, whatever it declares, then that access.
    pub(crate) fn blanket(&self, config: &BatchConfig) -> Option<Access<'static>> {
        let inferred = config.order == Order::Inferred;
        let opaque = self.reads.is_empty() && self.writes.is_empty();
        let fail_fast = matches!(config.on_failure, OnFailure::Stop | OnFailure::Cancel);
        let barrier = self.exclusive || inferred && (opaque || fail_fast && !self.read_only());
        (barrier || opaque).then_some(Access {
            resource: "*",
            write: barrier,
            may_change: true,
        })
    }

    pub(crate) fn declared(&self) -> impl Iterator<Item = Access<'_>> + Clone {
        let access = |write| {
            move |resource| Access {
                resource: String::as_str(resource),
                write,
                may_change: write,
            }
        };
        let reads = self.reads.iter().map(access(false));
        reads.chain(self.writes.iter().map(access(true)))
    }
}
