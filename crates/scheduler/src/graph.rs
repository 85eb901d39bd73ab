//! Who waits for whom, and which failures each waiter must hear of.
//!
//! A call never waits on a conflicting call directly, but on a *join* that stands for a whole set
//! of earlier calls. Joins are cumulative (the previous join, and more calls), so N reads followed
//! by N writes take 2N edges rather than N², and a call that is skipped early hides nothing.

use crate::protocol::{Index, Wait};

const NONE: u32 = u32::MAX;

/// The lowest index of a set of calls, which does not depend on the order that they ended in.
#[derive(Clone, Copy, Debug)]
pub struct Lowest(u32);

impl Lowest {
    const EMPTY: Self = Self(NONE);

    pub fn get(self) -> Option<Index> {
        (self.0 != NONE).then_some(self.0)
    }

    fn merge(&mut self, other: Self) {
        self.0 = self.0.min(other.0);
    }

    fn only_if(condition: bool, index: Index) -> Self {
        Self(if condition { index } else { NONE })
    }
}

/// What went wrong among the calls that something waited for.
#[derive(Clone, Copy, Debug)]
pub struct Trouble {
    /// Calls that are not read-only and did not succeed.
    pub failed: Lowest,
    /// Calls that may still be changing the resource.
    pub unsettled: Lowest,
}

/// How a call ended, as far as its waiters care.
#[derive(Clone, Copy, Debug)]
pub struct Ending {
    pub succeeded: bool,
    pub read_only: bool,
    pub unsettled: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct JoinId(u32);

#[derive(Clone, Copy)]
enum Target {
    /// A call that names the source in its `after`.
    Dependent(Index),
    /// A call that conflicts with the source join's calls.
    Rival(Index),
    Join {
        id: JoinId,
        may_change: bool,
    },
}

struct Edge {
    target: Target,
    next: u32,
}

struct Node {
    pending: u32,
    trouble: Trouble,
    first_edge: u32,
    last_edge: u32,
}

impl Node {
    const NEW: Self = Self {
        pending: 0,
        trouble: Trouble {
            failed: Lowest::EMPTY,
            unsettled: Lowest::EMPTY,
        },
        first_edge: NONE,
        last_edge: NONE,
    };

    /// Edges stay in the order added, so that calls are mostly released in index order.
    fn link(&mut self, edges: &mut Vec<Edge>, target: Target) {
        let id = edges.len() as u32;
        edges.push(Edge { target, next: NONE });
        match self.first_edge {
            NONE => self.first_edge = id,
            _ => edges[self.last_edge as usize].next = id,
        }
        self.last_edge = id;
    }

    fn hear(&mut self, trouble: Trouble) {
        self.trouble.failed.merge(trouble.failed);
        self.trouble.unsettled.merge(trouble.unsettled);
    }

    /// Whether that was the last thing that it waited for.
    fn release(&mut self) -> bool {
        self.pending -= 1;
        self.pending == 0
    }
}

struct CallNode {
    node: Node,
    failed_after: Lowest,
    succeeded: Option<bool>,
}

#[derive(Default)]
pub struct Graph {
    calls: Vec<CallNode>,
    joins: Vec<Node>,
    edges: Vec<Edge>,
    /// Edge lists still to follow. Chains can be a million long, so there is no recursion.
    unvisited: Vec<(u32, Trouble)>,
}

impl Graph {
    pub fn reserve(&mut self, calls: usize) {
        self.calls.reserve(calls);
        self.edges.reserve(calls);
    }

    pub fn add_call(&mut self) {
        self.calls.push(CallNode {
            node: Node::NEW,
            failed_after: Lowest::EMPTY,
            succeeded: None,
        });
    }

    pub fn is_free(&self, call: Index) -> bool {
        self.calls[call as usize].node.pending == 0
    }

    pub fn trouble(&self, call: Index) -> Trouble {
        self.calls[call as usize].node.trouble
    }

    pub fn failed_after(&self, call: Index) -> Option<Index> {
        self.calls[call as usize].failed_after.get()
    }

    /// Makes a call wait for something outside the graph, until `unhold`.
    pub fn hold(&mut self, call: Index) {
        self.calls[call as usize].node.pending += 1;
    }

    pub fn unhold(&mut self, call: Index) -> bool {
        self.calls[call as usize].node.release()
    }

    pub fn wait_for_call(&mut self, call: Index, earlier: Index) {
        let source = &mut self.calls[earlier as usize];
        if let Some(succeeded) = source.succeeded {
            let failed = Lowest::only_if(!succeeded, earlier);
            self.calls[call as usize].failed_after.merge(failed);
        } else {
            source.node.link(&mut self.edges, Target::Dependent(call));
            self.hold(call);
        }
    }

    pub fn wait_for_join(&mut self, call: Index, join: JoinId) {
        let join = &mut self.joins[join.0 as usize];
        if join.pending == 0 {
            self.calls[call as usize].node.hear(join.trouble);
        } else {
            join.link(&mut self.edges, Target::Rival(call));
            self.hold(call);
        }
    }

    /// Returns a join of `previous`'s calls and `call`, which has not ended.
    pub fn extend(&mut self, previous: Option<JoinId>, call: Index, may_change: bool) -> JoinId {
        let id = match previous {
            // Nothing waits on it, so it can grow in place.
            Some(id) if self.joins[id.0 as usize].first_edge == NONE => id,
            _ => {
                let id = JoinId(self.joins.len() as u32);
                self.joins.push(Node::NEW);
                if let Some(previous) = previous {
                    let target = Target::Join {
                        id,
                        may_change: true,
                    };
                    self.joins[previous.0 as usize].link(&mut self.edges, target);
                    self.joins[id.0 as usize].pending += 1;
                }
                id
            }
        };
        self.joins[id.0 as usize].pending += 1;
        let node = &mut self.calls[call as usize].node;
        node.link(&mut self.edges, Target::Join { id, may_change });
        id
    }

    /// For each call, the time from its start to the end of all that waits for it.
    pub fn path_lengths(&self, durations: &[u32]) -> Vec<u64> {
        let mut calls = vec![0; self.calls.len()];
        let mut joins: Vec<Option<u64>> = vec![None; self.joins.len()];
        let mut open = Vec::new();
        // The longest path over a node's edges, or a join on them that is not known yet.
        let longest = |node: &Node, calls: &[u64], joins: &[Option<u64>]| {
            let (mut next, mut length) = (node.first_edge, 0);
            while let Some(edge) = self.edges.get(next as usize) {
                next = edge.next;
                length = length.max(match edge.target {
                    Target::Dependent(index) | Target::Rival(index) => calls[index as usize],
                    Target::Join { id, .. } => joins[id.0 as usize].ok_or(id.0 as usize)?,
                });
            }
            Ok::<u64, usize>(length)
        };
        // Whatever waits for a call comes after it.
        for (index, call) in self.calls.iter().enumerate().rev() {
            let mut next = call.node.first_edge;
            while let Some(edge) = self.edges.get(next as usize) {
                next = edge.next;
                if let Target::Join { id, .. } = edge.target {
                    open.push(id.0 as usize);
                }
            }
            while let Some(&id) = open.last() {
                match joins[id].map_or_else(|| longest(&self.joins[id], &calls, &joins), Ok) {
                    Ok(length) => joins[open.pop().unwrap_or(id)] = Some(length),
                    Err(later) => open.push(later),
                }
            }
            let own = durations.get(index).copied().unwrap_or(0);
            calls[index] = u64::from(own) + longest(&call.node, &calls, &joins).unwrap_or(0);
        }
        calls
    }

    /// Records a call's end, and reports each call that now waits for nothing.
    pub fn end(&mut self, call: Index, ending: Ending, mut freed: impl FnMut(Index, Wait)) {
        let source = &mut self.calls[call as usize];
        source.succeeded = Some(ending.succeeded);
        let trouble = Trouble {
            failed: Lowest::only_if(!ending.succeeded && !ending.read_only, call),
            unsettled: Lowest::only_if(ending.unsettled, call),
        };
        let mut list = Some((source.node.first_edge, trouble));
        while let Some((mut next, trouble)) = list {
            while let Some(edge) = self.edges.get(next as usize) {
                next = edge.next;
                match edge.target {
                    Target::Dependent(index) => {
                        let waiter = &mut self.calls[index as usize];
                        let failed = Lowest::only_if(!ending.succeeded, call);
                        waiter.failed_after.merge(failed);
                        if waiter.node.release() {
                            freed(index, Wait::After(call));
                        }
                    }
                    Target::Rival(index) => {
                        let waiter = &mut self.calls[index as usize].node;
                        waiter.hear(trouble);
                        if waiter.release() {
                            freed(index, Wait::Conflict(call));
                        }
                    }
                    Target::Join { id, may_change } => {
                        let join = &mut self.joins[id.0 as usize];
                        let mut trouble = trouble;
                        if !may_change {
                            trouble.unsettled = Lowest::EMPTY;
                        }
                        join.hear(trouble);
                        if join.release() && join.first_edge != NONE {
                            let edges = std::mem::replace(&mut join.first_edge, NONE);
                            self.unvisited.push((edges, join.trouble));
                        }
                    }
                }
            }
            list = self.unvisited.pop();
        }
    }
}
