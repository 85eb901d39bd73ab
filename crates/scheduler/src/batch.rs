//! Every change of a call's state.
//!
//! ```text
//! Waiting -> (Asking ->) Ready -> Running -> (Stopping ->) Ended
//! ```
//!
//! A call that has not started may also go straight to `Ended`.

mod nesting;
mod ranking;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};

use crate::call::{Cap, Traits};
use crate::conflicts::Conflicts;
use crate::graph::{Ending, Graph};
use crate::limits::{Limits, Standing};
use crate::protocol::{
    BatchConfig, BatchId, CallId, Command, Index, Interruption, Millis, OnFailure, Order, Outcome,
    Skip, Verdict, Wait,
};
use crate::ready::Lane;
use ranking::Ranking;

/// What a batch acts on besides itself.
#[derive(Default)]
pub struct World {
    pub now: Millis,
    pub limits: Limits,
    pub commands: Vec<Command>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Waiting,
    Asking,
    Ready,
    Running,
    Stopping(Interruption),
    Ended,
}

struct Call {
    state: State,
    waited_for: Wait,
    /// The value of `Batch::round` when it became ready.
    ready_round: u32,
    lane: u32,
    timeout_ms: Option<std::num::NonZeroU32>,
    read_only: bool,
    exclusive: bool,
    invalid: bool,
    needs_approval: bool,
}

pub struct Batch {
    id: BatchId,
    pub config: BatchConfig,
    standing: Standing,
    calls: Vec<Call>,
    graph: Graph,
    conflicts: Conflicts,
    /// Calls whose predecessors have all ended, and whose fate is not decided yet.
    freed: VecDeque<Index>,
    unasked: Vec<Index>,
    /// They hold ranks.
    lanes: Vec<Lane>,
    ranking: Ranking,
    /// The calls held until the seal; `None` once sealed.
    unsealed: Option<Vec<Index>>,
    /// Why nothing more starts.
    halt: Option<Interruption>,
    running: u32,
    unended: u32,
    round: u32,
    deadline: Option<Millis>,
    /// When a call's time or its grace runs out. Entries outlive their use; `tick` drops those.
    timers: BinaryHeap<Reverse<(Millis, Index, bool)>>,
    /// How many batches are nested in each call that has any.
    nested: BTreeMap<Index, u32>,
}

impl Batch {
    pub fn new(id: BatchId, config: BatchConfig, standing: Standing, now: Millis) -> Self {
        Self {
            id,
            deadline: config.total_timeout_ms.map(|ms| now.saturating_add(ms)),
            config,
            standing,
            calls: Vec::new(),
            graph: Graph::default(),
            conflicts: Conflicts::new(),
            freed: VecDeque::new(),
            unasked: Vec::new(),
            lanes: vec![Lane::new(None)],
            ranking: Ranking::default(),
            unsealed: Some(Vec::new()),
            halt: None,
            running: 0,
            unended: 0,
            round: 0,
            timers: BinaryHeap::new(),
            nested: BTreeMap::new(),
        }
    }

    pub fn is_done(&self) -> bool {
        self.unended == 0 && self.unsealed.is_none()
    }

    pub fn next_wake(&self) -> Option<Millis> {
        let timer = self.timers.peek().map(|timer| timer.0.0);
        timer.into_iter().chain(self.deadline).min()
    }

    pub fn waited_for(&self, index: Index) -> Option<Wait> {
        Some(self.calls.get(index as usize)?.waited_for)
    }

    pub fn reserve(&mut self, calls: usize) {
        self.calls.reserve(calls);
        self.graph.reserve(calls);
    }

    pub fn add(&mut self, world: &mut World, traits: &Traits, after: &[Index]) {
        let Some(held) = &mut self.unsealed else {
            return;
        };
        let index = self.calls.len() as Index;
        let invalid = traits.invalid || after.iter().any(|&earlier| earlier >= index);
        let read_only = traits.read_only();
        self.graph.add_call();
        if !(invalid && self.config.order == Order::Declared) {
            for &earlier in after.iter().filter(|&&earlier| earlier < index) {
                self.graph.wait_for_call(index, earlier);
            }
            let graph = &mut self.graph;
            match traits.blanket(&self.config) {
                Some(access) => self.conflicts.add_blanket(graph, index, access),
                None => self.conflicts.add(graph, index, traits.declared()),
            }
            if !read_only {
                self.graph.hold(index);
                held.push(index);
            }
        }
        let timeout_ms = traits.timeout_ms.or(self.config.call_timeout_ms);
        let lane = self.lane(traits.cap.filter(|_| !invalid));
        self.calls.push(Call {
            state: State::Waiting,
            waited_for: Wait::Nothing,
            ready_round: 0,
            lane,
            timeout_ms: timeout_ms.and_then(|ms| u32::try_from(ms.max(1)).ok()?.try_into().ok()),
            read_only,
            exclusive: traits.exclusive,
            invalid,
            needs_approval: self.config.needs_approval && !traits.preapproved && !invalid,
        });
        self.unended += 1;
        if self.graph.is_free(index) || self.halt.is_some() {
            self.decide(world, index);
        }
    }

    pub fn seal(&mut self, world: &mut World) {
        for index in self.unsealed.take().unwrap_or_default() {
            if self.graph.unhold(index) {
                if self.round > 0 {
                    self.calls[index as usize].waited_for = Wait::Seal;
                }
                self.decide(world, index);
            }
        }
    }

    pub fn reject(&mut self, world: &mut World, index: Index) {
        match self.state(index) {
            State::Waiting | State::Ready => self.calls[index as usize].invalid = true,
            State::Asking | State::Running => {
                self.resolve(world, index, Verdict::Invalid);
                if self.config.order == Order::Inferred {
                    self.apply_failure(world, index);
                }
            }
            State::Stopping(_) | State::Ended => {}
        }
    }

    pub fn approve(&mut self, index: Index) {
        if self.state(index) == State::Asking {
            self.calls[index as usize].waited_for = Wait::Approval;
            self.make_ready(index);
        }
    }

    pub fn finish(&mut self, world: &mut World, index: Index, outcome: Outcome) {
        let lost = outcome == Outcome::Lost;
        match self.state(index) {
            // A time-out has counted as a failure already, so a late success cannot undo it.
            State::Stopping(why)
                if outcome == Outcome::Stopped || why == Interruption::CallTimeout && !lost =>
            {
                self.resolve(world, index, Verdict::Interrupted(why));
            }
            State::Running | State::Stopping(_) if outcome == Outcome::Succeeded => {
                self.end(world, index, true, false);
            }
            state @ (State::Running | State::Stopping(_) | State::Asking) => {
                self.end(world, index, false, lost && state != State::Asking);
                self.apply_failure(world, index);
            }
            State::Waiting | State::Ready | State::Ended => {}
        }
    }

    /// Ends the batch early: nothing more starts, and the calls in flight are interrupted.
    pub fn abort(&mut self, world: &mut World, why: Interruption) {
        self.deadline = None;
        self.stop(world, why, true);
    }

    pub fn tick(&mut self, world: &mut World) {
        while let Some(&Reverse((at, index, grace))) = self.timers.peek() {
            if at > world.now {
                break;
            }
            self.timers.pop();
            match (self.state(index), grace) {
                (State::Running, false) => {
                    self.interrupt(world, index, Interruption::CallTimeout);
                    self.apply_failure(world, index);
                }
                (State::Stopping(why), true) => self.resolve(world, index, Verdict::Abandoned(why)),
                _ => {}
            }
        }
        if self.deadline.is_some_and(|at| at <= world.now) {
            self.abort(world, Interruption::BatchTimeout);
        }
    }

    /// Starts all that can start. It runs after a whole group of events, so that a failure
    /// anywhere in the group is known first.
    pub fn dispatch(&mut self, world: &mut World) {
        loop {
            while let Some(index) = self.freed.pop_front() {
                self.decide(world, index);
            }
            if !self.start_next(world) {
                break;
            }
        }
        for index in self.unasked.drain(..) {
            if self.calls[index as usize].state == State::Asking {
                let batch = self.id;
                world.commands.push(Command::Ask(CallId { batch, index }));
            }
        }
        self.round = self.round.wrapping_add(1);
    }

    /// Settles the fate of a waiting call whose predecessors have ended, or whose batch has halted.
    #[inline]
    fn decide(&mut self, world: &mut World, index: Index) {
        let call = &mut self.calls[index as usize];
        if call.state != State::Waiting {
            return;
        }
        if call.invalid && self.config.order == Order::Inferred && self.halt.is_none() {
            // It queues like any other, so that its failure cannot overtake earlier calls.
            self.make_ready(index);
        } else if let Some(verdict) = self.objection(index) {
            self.resolve(world, index, verdict);
        } else if self.calls[index as usize].needs_approval {
            self.calls[index as usize].state = State::Asking;
            self.unasked.push(index);
        } else {
            self.make_ready(index);
        }
    }

    fn objection(&self, index: Index) -> Option<Verdict> {
        let call = &self.calls[index as usize];
        let stopped_by = match self.halt {
            _ if call.invalid => return Some(Verdict::Invalid),
            Some(Interruption::Failure(failed)) => Some(failed),
            Some(why) => return Some(Verdict::NeverStarted(why)),
            None => None,
        };
        let trouble = self.graph.trouble(index);
        let protected = self.config.on_failure == OnFailure::Protect && !call.read_only;
        let skip = |why, cause: Option<Index>| Some(Verdict::Skipped(why, cause?));
        skip(Skip::After, self.graph.failed_after(index))
            .or_else(|| skip(Skip::Stopped, stopped_by))
            .or_else(|| skip(Skip::Conflict, trouble.failed.get().filter(|_| protected)))
            .or_else(|| skip(Skip::Unsettled, trouble.unsettled.get()))
    }

    fn make_ready(&mut self, index: Index) {
        let call = &mut self.calls[index as usize];
        call.state = State::Ready;
        call.ready_round = self.round;
        self.lanes[call.lane as usize].push(self.ranking.rank(index));
    }

    /// Takes the first ready call that has room to run, and says whether there was one.
    fn start_next(&mut self, world: &mut World) -> bool {
        let mut lowest: Option<Index> = None;
        for lane in &mut self.lanes {
            let Some(first) = lane.first() else { continue };
            if (lane.cap).is_some_and(|cap| !world.limits.fits_cap(self.id, cap, &self.standing)) {
                lane.held_by = Wait::Cap;
                // Nothing may wait for this batch's exclusive call while that waits for its cap.
                if let (Some(room), true) = (
                    &self.standing.room,
                    self.calls[self.ranking.call(first) as usize].exclusive,
                ) {
                    world.limits.withdraw(self.id, room);
                }
            } else if self.running >= self.config.max_parallel.max(1) {
                lane.held_by = Wait::Slot;
            } else if lowest.is_none_or(|lowest| first < lowest) {
                lowest = Some(first);
            }
        }
        let Some(rank) = lowest else { return false };
        let index = self.ranking.call(rank);
        let call = &mut self.calls[index as usize];
        let lane = &mut self.lanes[call.lane as usize];
        if call.invalid {
            lane.remove_first();
            self.resolve(world, index, Verdict::Invalid);
            self.apply_failure(world, index);
            return true;
        }
        let room = self.standing.room.as_ref();
        if room.is_some_and(|room| !world.limits.try_enter(self.id, room, call.exclusive)) {
            lane.held_by = Wait::Session;
            return false;
        }
        lane.remove_first();
        if let Some(cap) = lane.cap {
            world.limits.take_cap(cap);
        }
        if call.ready_round != self.round {
            call.waited_for = lane.held_by;
        }
        if let Some(timeout_ms) = call.timeout_ms {
            let at = world.now.saturating_add(timeout_ms.get().into());
            self.timers.push(Reverse((at, index, false)));
        }
        call.state = State::Running;
        self.running += 1;
        world.commands.push(Command::Start(self.call_id(index)));
        true
    }

    fn apply_failure(&mut self, world: &mut World, index: Index) {
        let policy = self.config.on_failure;
        if matches!(policy, OnFailure::Stop | OnFailure::Cancel) && self.halt.is_none() {
            let interrupt = policy == OnFailure::Cancel;
            self.stop(world, Interruption::Failure(index), interrupt);
        }
    }

    fn stop(&mut self, world: &mut World, why: Interruption, interrupt: bool) {
        self.halt.get_or_insert(why);
        self.lanes.iter_mut().for_each(Lane::clear);
        if let Some(room) = &self.standing.room {
            world.limits.withdraw(self.id, room);
        }
        for index in 0..self.calls.len() as Index {
            match self.state(index) {
                State::Waiting | State::Asking | State::Ready => {
                    self.calls[index as usize].state = State::Waiting;
                    self.decide(world, index);
                }
                State::Running if interrupt => self.interrupt(world, index, why),
                _ => {}
            }
        }
    }

    fn interrupt(&mut self, world: &mut World, index: Index, why: Interruption) {
        self.calls[index as usize].state = State::Stopping(why);
        let at = world.now.saturating_add(self.config.stop_grace_ms);
        self.timers.push(Reverse((at, index, true)));
        world.commands.push(Command::Interrupt(self.call_id(index)));
    }

    fn resolve(&mut self, world: &mut World, index: Index, verdict: Verdict) {
        let command = Command::Resolve(self.call_id(index), verdict);
        world.commands.push(command);
        self.end(
            world,
            index,
            false,
            matches!(verdict, Verdict::Abandoned(_)),
        );
    }

    fn end(&mut self, world: &mut World, index: Index, succeeded: bool, unsettled: bool) {
        if self.is_in_flight(index) {
            self.running -= 1;
            self.release_limits(world, index);
        }
        self.calls[index as usize].state = State::Ended;
        self.unended -= 1;
        let ending = Ending {
            succeeded,
            read_only: self.calls[index as usize].read_only,
            unsettled,
        };
        self.graph.end(index, ending, |freed, waited_for| {
            self.calls[freed as usize].waited_for = waited_for;
            self.freed.push_back(freed);
        });
    }

    fn lane(&mut self, cap: Option<Cap>) -> u32 {
        let known = self.lanes.iter().position(|lane| lane.cap == cap);
        known.unwrap_or_else(|| {
            self.lanes.push(Lane::new(cap));
            self.lanes.len() - 1
        }) as u32
    }

    fn state(&self, index: Index) -> State {
        let call = self.calls.get(index as usize);
        call.map_or(State::Ended, |call| call.state)
    }

    fn is_in_flight(&self, index: Index) -> bool {
        matches!(self.state(index), State::Running | State::Stopping(_))
    }

    fn call_id(&self, index: Index) -> CallId {
        let batch = self.id;
        CallId { batch, index }
    }
}
