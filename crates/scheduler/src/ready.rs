//! The calls that wait only for room to run, lowest rank first.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::call::Cap;
use crate::protocol::{Index, Wait};

/// The ready calls under one cap, or under none. A full lane holds up no other.
pub struct Lane {
    pub cap: Option<Cap>,
    /// Why its calls were last left waiting.
    pub held_by: Wait,
    /// One bit for each rank. Neighbours are mostly ready together, and so share a heap entry.
    words: Vec<u64>,
    occupied: BinaryHeap<Reverse<Index>>,
}

impl Lane {
    pub fn new(cap: Option<Cap>) -> Self {
        Self {
            cap,
            held_by: Wait::Slot,
            words: Vec::new(),
            occupied: BinaryHeap::new(),
        }
    }

    #[inline]
    pub fn push(&mut self, rank: Index) {
        let at = rank / u64::BITS;
        if self.words.len() <= at as usize {
            self.words.resize(at as usize + 1, 0);
        }
        let word = &mut self.words[at as usize];
        if *word == 0 {
            self.occupied.push(Reverse(at));
        }
        *word |= 1 << (rank % u64::BITS);
    }

    pub fn first(&self) -> Option<Index> {
        let &Reverse(at) = self.occupied.peek()?;
        Some(at * u64::BITS + self.words[at as usize].trailing_zeros())
    }

    #[inline]
    pub fn remove_first(&mut self) {
        if let Some(&Reverse(at)) = self.occupied.peek() {
            let word = &mut self.words[at as usize];
            *word &= *word - 1;
            if *word == 0 {
                self.occupied.pop();
            }
        }
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.cap);
    }
}
