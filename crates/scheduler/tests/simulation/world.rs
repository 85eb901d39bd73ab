//! Plays the tools and the clock, and checks each command against the rules as it comes.

use std::collections::BTreeMap;

use fastrand::Rng;
use toolwave_scheduler::*;

use crate::model::{BatchSpec, CallSpec};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ended {
    Succeeded,
    Failed,
    Lost,
    Resolved(Verdict),
}

#[derive(Clone, Copy)]
enum Happening {
    Open(usize),
    /// Add the next call, or seal.
    Feed(BatchId),
    Event(Event<'static>),
}

#[derive(Clone, Default)]
struct Call {
    asked: bool,
    approved: bool,
    started_at: Option<Millis>,
    interrupted: bool,
    /// What it last told the scheduler, which a verdict in the same step may override.
    reported: Option<Ended>,
    ended: Option<Ended>,
}

struct Batch<'a> {
    spec: &'a BatchSpec,
    calls: Vec<Call>,
    sealed: bool,
    done: bool,
    parent: Option<CallId>,
    session: Option<&'a str>,
}

struct World<'a> {
    scheduler: Scheduler,
    rng: Rng,
    now: Millis,
    agenda: BTreeMap<Millis, Vec<Happening>>,
    batches: Vec<Batch<'a>>,
}

/// Returns how each call of each of `specs` ended.
pub fn simulate(specs: &[BatchSpec], timing_seed: u64) -> Vec<Vec<Ended>> {
    let mut world = World {
        scheduler: Scheduler::default(),
        rng: Rng::with_seed(timing_seed),
        now: 0,
        agenda: BTreeMap::new(),
        batches: Vec::new(),
    };
    let mut opened = vec![BatchId(0); specs.len()];
    (0..specs.len()).for_each(|nth| world.soon(60, Happening::Open(nth)));
    while let Some(now) = world.next_moment() {
        world.now = now;
        for happening in world.agenda.remove(&now).unwrap_or_default() {
            match happening {
                Happening::Open(nth) => opened[nth] = world.open(&specs[nth], None),
                Happening::Feed(batch) => world.feed(batch),
                Happening::Event(event) => world.report(event),
            }
        }
        world.obey();
    }
    assert!(
        world.batches.iter().all(|batch| batch.done),
        "a batch hangs"
    );
    assert!(world.scheduler.is_idle(), "a cap or session is still held");
    let results = |id: BatchId| {
        world
            .batch(id)
            .calls
            .iter()
            .map(|c| c.ended.unwrap())
            .collect()
    };
    opened.into_iter().map(results).collect()
}

impl<'a> World<'a> {
    fn next_moment(&self) -> Option<Millis> {
        let happening = self.agenda.keys().next().copied();
        happening
            .into_iter()
            .chain(self.scheduler.next_wake())
            .min()
    }

    fn soon(&mut self, within_ms: Millis, happening: Happening) {
        let at = self.now + self.rng.u64(..=within_ms);
        self.agenda.entry(at).or_default().push(happening);
    }

    fn batch(&self, id: BatchId) -> &Batch<'a> {
        &self.batches[id.0 as usize]
    }

    fn call(&mut self, id: CallId) -> &mut Call {
        &mut self.batches[id.batch.0 as usize].calls[id.index as usize]
    }

    fn spec(&self, id: CallId) -> &'a CallSpec {
        &self.batch(id.batch).spec.calls[id.index as usize]
    }

    fn open(&mut self, spec: &'a BatchSpec, parent: Option<CallId>) -> BatchId {
        let id = self.scheduler.open(
            self.now,
            BatchConfig {
                parent,
                ..spec.config.clone()
            },
        );
        let session = parent.map_or(spec.config.session.as_deref(), |p| {
            self.batch(p.batch).session
        });
        let calls = Vec::new();
        self.batches.push(Batch {
            spec,
            calls,
            sealed: false,
            done: false,
            parent,
            session,
        });
        self.feed(id);
        if let Some(ms) = spec.cancel_after_ms {
            self.soon(ms, Happening::Event(Event::Cancel(id)));
        }
        id
    }

    fn feed(&mut self, id: BatchId) {
        let batch = &mut self.batches[id.0 as usize];
        while let Some(CallSpec { traits, after, .. }) = batch.spec.calls.get(batch.calls.len()) {
            batch.calls.push(Call::default());
            self.scheduler.handle(
                self.now,
                Event::Add {
                    batch: id,
                    traits,
                    after,
                },
            );
            if batch.spec.streamed {
                return self.soon(15, Happening::Feed(id));
            }
        }
        batch.sealed = true;
        self.scheduler.handle(self.now, Event::Seal(id));
        // Whatever the scheduler expects, right or wrong, no promise may depend on it.
        let durations: Vec<_> = (batch.calls.iter().map(|_| self.rng.u32(0..3))).collect();
        self.scheduler
            .handle(self.now, Event::Expect(id, &durations));
    }

    fn report(&mut self, event: Event) {
        self.scheduler.handle(self.now, event);
        match event {
            Event::Approved(id) => self.call(id).approved = true,
            Event::Finished(id, outcome) => {
                self.call(id).reported.get_or_insert(match outcome {
                    Outcome::Succeeded => Ended::Succeeded,
                    Outcome::Failed | Outcome::Stopped => Ended::Failed,
                    Outcome::Lost => Ended::Lost,
                });
            }
            _ => {}
        }
    }

    fn obey(&mut self) {
        let commands: Vec<_> = self.scheduler.commands(self.now).collect();
        for &command in &commands {
            if let Command::Resolve(id, verdict) = command {
                let call = self.call(id);
                let in_flight = matches!(verdict, Verdict::Interrupted(_) | Verdict::Abandoned(_));
                assert_eq!(call.started_at.is_some(), in_flight, "{id:?} {verdict:?}");
                assert_eq!(
                    call.ended.replace(Ended::Resolved(verdict)),
                    None,
                    "two results"
                );
            }
        }
        for call in self.batches.iter_mut().flat_map(|batch| &mut batch.calls) {
            call.ended = call.ended.or(call.reported);
        }
        let mut nested = Vec::new();
        for command in commands {
            match command {
                Command::Ask(id) => self.ask(id),
                Command::Start(id) => {
                    self.start(id);
                    nested.extend(self.spec(id).nested.as_ref().map(|spec| (spec, id)));
                }
                Command::Interrupt(id) => self.interrupt(id),
                Command::Resolve(..) => {}
                Command::Done(id) => self.done(id),
            }
        }
        for (spec, parent) in nested {
            self.open(spec, Some(parent));
            self.agenda.entry(self.now).or_default();
        }
    }

    fn ask(&mut self, id: CallId) {
        self.check_predecessors(id);
        assert!(
            !std::mem::replace(&mut self.call(id).asked, true),
            "asked twice"
        );
        let answer = match self.spec(id).denied {
            true => Event::Finished(id, Outcome::Failed),
            false => Event::Approved(id),
        };
        self.soon(40, Happening::Event(answer));
    }

    fn start(&mut self, id: CallId) {
        self.check_predecessors(id);
        self.check_limits(id);
        let (now, needs_approval) = (self.now, self.batch(id.batch).spec.config.needs_approval);
        let call = self.call(id);
        assert_eq!(call.approved, needs_approval);
        assert_eq!(call.started_at.replace(now), None, "started twice");
        if self.spec(id).nested.is_none() {
            self.finish_soon(id);
        }
    }

    fn finish_soon(&mut self, id: CallId) {
        let outcome = match self.spec(id) {
            CallSpec { lost: true, .. } => Outcome::Lost,
            CallSpec { fails: true, .. } => Outcome::Failed,
            _ => Outcome::Succeeded,
        };
        self.soon(50, Happening::Event(Event::Finished(id, outcome)));
    }

    fn interrupt(&mut self, id: CallId) {
        let call = self.call(id);
        assert!(call.started_at.is_some() && !std::mem::replace(&mut call.interrupted, true));
        if !self.spec(id).deaf {
            self.soon(5, Happening::Event(Event::Finished(id, Outcome::Stopped)));
        }
    }

    fn done(&mut self, id: BatchId) {
        let batch = &mut self.batches[id.0 as usize];
        assert!(batch.sealed && batch.calls.iter().all(|call| call.ended.is_some()));
        assert!(!std::mem::replace(&mut batch.done, true), "done twice");
        if let Some(parent) = batch.parent {
            self.finish_soon(parent);
        }
    }

    fn check_predecessors(&self, id: CallId) {
        let (batch, index, spec) = (self.batch(id.batch), id.index as usize, self.spec(id));
        assert!(!spec.traits.invalid && batch.calls[index].ended.is_none());
        assert!(
            batch.sealed || spec.traits.read_only(),
            "a write before the seal"
        );
        let fail_fast = matches!(
            batch.spec.config.on_failure,
            OnFailure::Stop | OnFailure::Cancel
        );
        for (other, call) in batch.calls.iter().enumerate() {
            let failed = matches!(call.ended, Some(Ended::Failed | Ended::Lost));
            assert!(
                !(fail_fast && (failed || call.interrupted)),
                "went on after a failure"
            );
            if other < index && batch.spec.precedes(other, index) {
                let ended = call.ended.expect("overtook a predecessor");
                assert!(ended == Ended::Succeeded || !spec.after.contains(&(other as Index)));
                let unsettled =
                    matches!(ended, Ended::Lost | Ended::Resolved(Verdict::Abandoned(_)));
                assert!(!(unsettled && batch.spec.touches_writes_of(index, other)));
            }
        }
    }

    fn check_limits(&self, id: CallId) {
        let (batch, traits) = (self.batch(id.batch), &self.spec(id).traits);
        let ancestry = |id: CallId| {
            std::iter::successors(Some(id), |id| self.batch(id.batch).parent).collect::<Vec<_>>()
        };
        let mut others = Vec::new();
        for (nth, batch) in self.batches.iter().enumerate() {
            let running = |&index: &usize| {
                batch.calls[index].started_at.is_some() && batch.calls[index].ended.is_none()
            };
            let call = |index| CallId {
                batch: BatchId(nth as u64),
                index: index as Index,
            };
            others.extend((0..batch.calls.len()).filter(running).map(call));
        }
        others.retain(|other| !ancestry(id).contains(other));
        let siblings = others.iter().filter(|other| other.batch == id.batch);
        assert!(
            siblings.count() < batch.spec.config.max_parallel as usize,
            "no slot"
        );
        if let Some(cap) = traits.cap {
            let same_tool = others
                .iter()
                .filter(|&&o| self.spec(o).traits.cap == Some(cap));
            // An ancestor's place is lent for as long as its nested batch is open.
            assert!(
                same_tool.count() < cap.limit as usize || batch.parent.is_some(),
                "over the cap"
            );
        }
        for other in others {
            let top_level = batch.parent.is_none() && self.batch(other.batch).parent.is_none();
            let together =
                batch.session.is_some() && batch.session == self.batch(other.batch).session;
            let spec = self.spec(other);
            let excluded = spec.traits.exclusive || traits.exclusive && spec.nested.is_none();
            assert!(
                !(top_level && together && excluded),
                "overlaps an exclusive call"
            );
        }
    }
}
