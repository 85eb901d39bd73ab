//! Which ready call gets a free slot: the first in the model's order, or on the longest path.

use std::cmp::Reverse;

use super::{Batch, State};
use crate::protocol::{Index, OnFailure};
use crate::ready::Lane;

/// While it is empty, a call's rank is its index.
#[derive(Default)]
pub struct Ranking {
    ranks: Vec<Index>,
    calls: Vec<Index>,
}

impl Ranking {
    pub fn rank(&self, call: Index) -> Index {
        *self.ranks.get(call as usize).unwrap_or(&call)
    }

    pub fn call(&self, rank: Index) -> Index {
        *self.calls.get(rank as usize).unwrap_or(&rank)
    }
}

impl Batch {
    pub fn expect(&mut self, durations: &[u32]) {
        // Where a failure stops the batch, the order of starts decides which calls are skipped.
        let stops = matches!(self.config.on_failure, OnFailure::Stop | OnFailure::Cancel);
        if stops || self.unsealed.is_some() || self.round > 0 {
            return;
        }
        let lengths = self.graph.path_lengths(durations);
        let mut calls: Vec<Index> = (0..self.calls.len() as Index).collect();
        calls.sort_by_key(|&index| Reverse(lengths[index as usize]));
        let mut ranks = calls.clone();
        self.lanes.iter_mut().for_each(Lane::clear);
        for (rank, &index) in (0..).zip(&calls) {
            ranks[index as usize] = rank;
            let call = &self.calls[index as usize];
            if call.state == State::Ready {
                self.lanes[call.lane as usize].push(rank);
            }
        }
        self.ranking = Ranking { ranks, calls };
    }
}
