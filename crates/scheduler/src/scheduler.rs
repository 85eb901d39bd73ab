//! Routes events and time to the open batches.

use std::collections::{BTreeMap, BTreeSet};

use crate::batch::{Batch, World};
use crate::limits::{Room, Standing};
use crate::protocol::{BatchConfig, BatchId, CallId, Command, Event, Interruption, Millis, Wait};

struct Entry {
    batch: Batch,
    /// Its place in `Scheduler::wakes`.
    wake: Option<Millis>,
}

/// All the batches of one dispatcher. Hand it a group of events, then take its commands.
#[derive(Default)]
pub struct Scheduler {
    batches: BTreeMap<BatchId, Box<Entry>>,
    opened: u64,
    wakes: BTreeSet<(Millis, BatchId)>,
    world: World,
    visiting: Vec<BatchId>,
}

impl Scheduler {
    pub fn open(&mut self, now: Millis, mut config: BatchConfig) -> BatchId {
        let id = BatchId(self.opened);
        self.opened += 1;
        let nested = config.parent.and_then(|parent| {
            let entry = self.batches.get_mut(&parent.batch)?;
            entry.batch.open_nested(&mut self.world, parent.index)
        });
        let standing = nested.unwrap_or_else(|| {
            config.parent = None;
            Standing {
                room: config.session.as_deref().map(|s| Room::Session(s.into())),
                caps: Vec::new(),
            }
        });
        let batch = Batch::new(id, config, standing, now);
        self.batches
            .insert(id, Box::new(Entry { batch, wake: None }));
        self.world.limits.woken.push(id);
        id
    }

    pub fn handle(&mut self, now: Millis, event: Event) {
        let id = match event {
            Event::Add { batch, .. } | Event::Seal(batch) | Event::Cancel(batch) => batch,
            Event::Expect(batch, _) => batch,
            Event::Reject(call) | Event::Approved(call) | Event::Finished(call, _) => call.batch,
        };
        let Some((batch, world)) = self.wake(now, id) else {
            return;
        };
        match event {
            Event::Add { traits, after, .. } => batch.add(world, traits, after),
            Event::Seal(_) => batch.seal(world),
            Event::Expect(_, durations) => batch.expect(durations),
            Event::Reject(call) => batch.reject(world, call.index),
            Event::Approved(call) => batch.approve(call.index),
            Event::Finished(call, outcome) => batch.finish(world, call.index, outcome),
            Event::Cancel(_) => batch.abort(world, Interruption::Cancel),
        }
    }

    /// An open batch, to hand events to. The next `commands` acts on them.
    pub(crate) fn wake(&mut self, now: Millis, id: BatchId) -> Option<(&mut Batch, &mut World)> {
        let entry = self.batches.get_mut(&id)?;
        self.world.now = now;
        if self.world.limits.woken.last() != Some(&id) {
            self.world.limits.woken.push(id);
        }
        Some((&mut entry.batch, &mut self.world))
    }

    /// Moves the clock to `now`, and gives all that follows from that and from the events so far.
    pub fn commands(&mut self, now: Millis) -> impl ExactSizeIterator<Item = Command> {
        self.world.now = now;
        for &(_, id) in self.wakes.iter().take_while(|&&(at, _)| at <= now) {
            let entry = self.batches.get_mut(&id).expect("only open batches wake");
            entry.batch.tick(&mut self.world);
            self.world.limits.woken.push(id);
        }
        while !self.world.limits.woken.is_empty() {
            std::mem::swap(&mut self.visiting, &mut self.world.limits.woken);
            // The oldest batch gets the first chance at a cap or a session.
            self.visiting.sort_unstable_by(|a, b| b.cmp(a));
            self.visiting.dedup();
            while let Some(id) = self.visiting.pop() {
                self.visit(id);
            }
        }
        self.world.commands.drain(..)
    }

    /// When `commands` must next be called, if no event comes first.
    pub fn next_wake(&self) -> Option<Millis> {
        self.wakes.first().map(|&(at, _)| at)
    }

    /// What last kept a call of an open batch from starting.
    pub fn waited_for(&self, call: CallId) -> Option<Wait> {
        self.batches.get(&call.batch)?.batch.waited_for(call.index)
    }

    /// Whether it holds nothing: no batch, and no place under a cap or in a session.
    pub fn is_idle(&self) -> bool {
        self.batches.is_empty() && self.world.limits.is_empty()
    }

    fn visit(&mut self, id: BatchId) {
        let Some(entry) = self.batches.get_mut(&id) else {
            return;
        };
        entry.batch.dispatch(&mut self.world);
        let done = entry.batch.is_done();
        let wake = entry.batch.next_wake().filter(|_| !done);
        if wake != entry.wake {
            if let Some(at) = std::mem::replace(&mut entry.wake, wake) {
                self.wakes.remove(&(at, id));
            }
            self.wakes.extend(wake.map(|at| (at, id)));
        }
        if done {
            let parent = entry.batch.config.parent;
            self.batches.remove(&id);
            self.world.commands.push(Command::Done(id));
            if let Some(CallId { batch, index }) = parent
                && let Some(entry) = self.batches.get_mut(&batch)
            {
                entry.batch.close_nested(&mut self.world, index);
            }
        }
    }
}
