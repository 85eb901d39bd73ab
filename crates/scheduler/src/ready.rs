//! The calls that wait only for room to run, lowest rank first.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use crate::call::Cap;
use crate::protocol::{Index, Wait};

/// The ready calls under one cap, or under none. A full lane holds up no other.
pub struct Lane {
    pub cap: Option<Cap>,
    /// Why its calls were last left waiting.
    pub held_by: Wait,
    /// Most calls arrive in order, and those need no heap.
    in_order: VecDeque<Index>,
    out_of_order: BinaryHeap<Reverse<Index>>,
}

impl Lane {
    pub fn new(cap: Option<Cap>) -> Self {
        Self {
            cap,
            held_by: Wait::Slot,
            in_order: VecDeque::new(),
            out_of_order: BinaryHeap::new(),
        }
    }

    pub fn push(&mut self, call: Index) {
        match self.in_order.back() {
            Some(&last) if last > call => self.out_of_order.push(Reverse(call)),
            _ => self.in_order.push_back(call),
        }
    }

    /// The heap's calls are all below the queue's last, so the heap empties first.
    pub fn first(&self) -> Option<Index> {
        let &queued = self.in_order.front()?;
        Some(self.out_of_order.peek().map_or(queued, |x| x.0.min(queued)))
    }

    pub fn remove_first(&mut self) {
        if self.first() == self.in_order.front().copied() {
            self.in_order.pop_front();
        } else {
            self.out_of_order.pop();
        }
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.cap);
    }
}
