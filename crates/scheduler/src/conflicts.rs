//! Finds the earlier calls that a call conflicts with, at a cost linear in its path segments.

use std::collections::HashMap;

use crate::call::Access;
use crate::graph::{Graph, JoinId};
use crate::protocol::Index;
use crate::resource::segments;

/// The calls so far that read something, and those that write it.
#[derive(Clone, Copy, Default)]
struct Users {
    readers: Option<JoinId>,
    writers: Option<JoinId>,
}

impl Users {
    fn precede(self, graph: &mut Graph, call: Index, access: Access) {
        if let Some(join) = self.writers {
            graph.wait_for_join(call, join);
        }
        if let (Some(join), true) = (self.readers, access.write) {
            graph.wait_for_join(call, join);
        }
    }

    #[inline(always)]
    fn include(&mut self, graph: &mut Graph, call: Index, access: Access) {
        let join = match access.write {
            true => &mut self.writers,
            false => &mut self.readers,
        };
        *join = Some(graph.extend(*join, call, access.may_change));
    }
}

#[derive(Clone, Copy, Default)]
struct Place {
    here: Users,
    below: Users,
    parent: Option<u32>,
}

/// A trie of resources, with `*` at its root.
pub struct Conflicts {
    places: Vec<Place>,
    names: HashMap<Box<str>, u32>,
    children: HashMap<(u32, u32), u32>,
    /// Where each access of the call being added led.
    found: Vec<u32>,
}

impl Conflicts {
    pub fn new() -> Self {
        Self {
            places: vec![Place::default()],
            names: HashMap::new(),
            children: HashMap::new(),
            found: Vec::new(),
        }
    }

    /// Orders `call` after its earlier rivals, and before its later ones.
    pub fn add<'a>(
        &mut self,
        graph: &mut Graph,
        call: Index,
        accesses: impl Iterator<Item = Access<'a>> + Clone,
    ) {
        // All the waits come first, or a call that reads and writes a file would wait for itself.
        self.found.clear();
        accesses.clone().for_each(|access| {
            let mut at = 0;
            if access.resource != "*" {
                for segment in segments(access.resource) {
                    self.places[at as usize].here.precede(graph, call, access);
                    at = self.child(at, segment);
                }
            }
            let place = &self.places[at as usize];
            place.here.precede(graph, call, access);
            place.below.precede(graph, call, access);
            self.found.push(at);
        });
        accesses.enumerate().for_each(|(nth, access)| {
            let mut place = &mut self.places[self.found[nth] as usize];
            place.here.include(graph, call, access);
            while let Some(parent) = place.parent {
                place = &mut self.places[parent as usize];
                place.below.include(graph, call, access);
            }
        });
    }

    /// As `add`, for one access to `*`.
    pub fn add_blanket(&mut self, graph: &mut Graph, call: Index, access: Access) {
        let root = &mut self.places[0];
        root.here.precede(graph, call, access);
        root.below.precede(graph, call, access);
        root.here.include(graph, call, access);
    }

    fn child(&mut self, parent: u32, segment: &str) -> u32 {
        let name = self.names.get(segment).copied().unwrap_or_else(|| {
            let name = self.names.len() as u32;
            self.names.insert(segment.into(), name);
            name
        });
        *self.children.entry((parent, name)).or_insert_with(|| {
            self.places.push(Place {
                parent: Some(parent),
                ..Place::default()
            });
            self.places.len() as u32 - 1
        })
    }
}
