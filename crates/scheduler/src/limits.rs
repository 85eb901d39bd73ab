//! What batches share: each tool's cap, and each session's right to run a call alone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::call::Cap;
use crate::protocol::{BatchId, CallId};

/// The batches among which an exclusive call runs alone.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Room {
    Session(Arc<str>),
    /// The batches nested in an exclusive call, which has its session to itself already.
    Inside(CallId),
}

/// Where a batch stands towards the shared limits.
#[derive(Default)]
pub struct Standing {
    pub room: Option<Room>,
    /// The caps under which its ancestors run.
    pub caps: Vec<Cap>,
}

#[derive(Default)]
struct Usage {
    running: u32,
    /// How many of the running calls have a batch nested in them.
    parents: u32,
    /// One of the running calls is exclusive.
    taken: bool,
    waiting: BTreeSet<BatchId>,
    /// Batches that wait to run an exclusive call. Later batches let them go first.
    claims: BTreeSet<BatchId>,
}

#[derive(Default)]
pub struct Limits {
    tools: BTreeMap<u64, Usage>,
    rooms: BTreeMap<Room, Usage>,
    /// Batches that may be able to start something.
    pub woken: Vec<BatchId>,
}

impl Limits {
    /// Whether a call fits under its cap. If not, `batch` is woken when it might.
    ///
    /// A nested batch never waits for its ancestors. Inside an exclusive call it waits for no
    /// parent at all, since that parent's own nested batch may be waiting for the exclusive call.
    pub fn fits_cap(&mut self, batch: BatchId, cap: Cap, standing: &Standing) -> bool {
        let Some(usage) = self.tools.get_mut(&cap.tool) else {
            return true;
        };
        let lent = match standing.room {
            Some(Room::Inside(_)) => usage.parents,
            _ => standing.caps.iter().filter(|&&held| held == cap).count() as u32,
        };
        let fits = usage.running < cap.limit.max(1).saturating_add(lent);
        if !fits {
            usage.waiting.insert(batch);
        }
        fits
    }

    /// A running call of this tool became a parent, or stopped being one.
    pub fn count_parent(&mut self, cap: Cap, is_parent: bool) {
        self.update(
            |limits| &mut limits.tools,
            &cap.tool,
            |usage| {
                usage.parents = if is_parent {
                    usage.parents + 1
                } else {
                    usage.parents - 1
                };
                is_parent
            },
        );
    }

    pub fn take_cap(&mut self, cap: Cap) {
        self.tools.entry(cap.tool).or_default().running += 1;
    }

    pub fn free_cap(&mut self, cap: Cap) {
        self.update(
            |limits| &mut limits.tools,
            &cap.tool,
            |usage| {
                usage.running -= 1;
                true
            },
        );
    }

    /// Lets a call into the room if it may go in. If not, `batch` is woken when it might.
    pub fn try_enter(&mut self, batch: BatchId, room: &Room, exclusive: bool) -> bool {
        let usage = self.rooms.entry(room.clone()).or_default();
        let claimed = usage.claims.first().is_some_and(|&older| older < batch);
        if usage.taken || claimed || exclusive && usage.running > 0 {
            usage.waiting.insert(batch);
            if exclusive {
                usage.claims.insert(batch);
            }
            return false;
        }
        usage.running += 1;
        usage.taken = exclusive;
        if exclusive {
            usage.claims.remove(&batch);
        }
        true
    }

    /// Counts a call that is running already, whoever else is in the room.
    pub fn reenter(&mut self, room: &Room) {
        self.rooms.entry(room.clone()).or_default().running += 1;
    }

    pub fn leave(&mut self, room: &Room, exclusive: bool) {
        self.update(
            |limits| &mut limits.rooms,
            room,
            |usage| {
                usage.running -= 1;
                usage.taken &= !exclusive;
                exclusive || usage.running == 0
            },
        );
    }

    /// The batch will start nothing more.
    pub fn withdraw(&mut self, batch: BatchId, room: &Room) {
        self.update(
            |limits| &mut limits.rooms,
            room,
            |usage| usage.claims.remove(&batch),
        );
    }

    pub fn is_empty(&self) -> bool {
        self.tools.is_empty() && self.rooms.is_empty()
    }

    /// `change` says whether the waiting batches should try again.
    fn update<K: Ord>(
        &mut self,
        table: fn(&mut Self) -> &mut BTreeMap<K, Usage>,
        key: &K,
        change: impl FnOnce(&mut Usage) -> bool,
    ) {
        let table = table(self);
        let Some(usage) = table.get_mut(key) else {
            return;
        };
        if change(usage) {
            let waiting = std::mem::take(&mut usage.waiting);
            if usage.running == 0 && usage.claims.is_empty() {
                table.remove(key);
            }
            self.woken.extend(waiting);
        }
    }
}
