//! What a running call holds of the shared limits, as batches open and close inside it.
//!
//! A parent gives up its place in the room for that time. An exclusive call nested in it, or in
//! one of its siblings, would otherwise wait for it for ever.

use super::{Batch, World};
use crate::call::Cap;
use crate::limits::{Room, Standing};
use crate::protocol::Index;

impl Batch {
    /// The standing of a new batch inside this call, if the call is still in flight.
    pub fn open_nested(&mut self, world: &mut World, index: Index) -> Option<Standing> {
        if !self.is_in_flight(index) {
            return None;
        }
        let open = self.nested.entry(index).or_default();
        *open += 1;
        if *open == 1 {
            self.set_parent(world, index, true);
        }
        let caps = self.standing.caps.iter().copied();
        Some(Standing {
            room: match self.calls[index as usize].exclusive {
                true => Some(Room::Inside(self.call_id(index))),
                false => self.standing.room.clone(),
            },
            caps: caps.chain(self.cap(index)).collect(),
        })
    }

    pub fn close_nested(&mut self, world: &mut World, index: Index) {
        match self.nested.remove(&index) {
            Some(1) => self.set_parent(world, index, false),
            Some(open) => drop(self.nested.insert(index, open - 1)),
            None => {}
        }
    }

    pub(super) fn release_limits(&mut self, world: &mut World, index: Index) {
        if self.nested.remove(&index).is_some() {
            self.set_parent(world, index, false);
        }
        if let Some(cap) = self.cap(index) {
            world.limits.free_cap(cap);
        }
        if let Some(room) = &self.standing.room {
            world
                .limits
                .leave(room, self.calls[index as usize].exclusive);
        }
    }

    fn set_parent(&self, world: &mut World, index: Index, is_parent: bool) {
        if let Some(cap) = self.cap(index) {
            world.limits.count_parent(cap, is_parent);
        }
        match &self.standing.room {
            _ if self.calls[index as usize].exclusive => {}
            Some(room) if is_parent => world.limits.leave(room, false),
            Some(room) => world.limits.reenter(room),
            None => {}
        }
    }

    fn cap(&self, index: Index) -> Option<Cap> {
        self.lanes[self.calls[index as usize].lane as usize].cap
    }
}
