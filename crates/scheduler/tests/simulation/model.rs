//! Random batches, and the ordering rules written the slow, obvious way.

use fastrand::Rng;
use toolwave_scheduler::*;

const RESOURCES: [&str; 8] = ["*", "f", "f/a", "f/a/x", "f/a/y", "f/b", "f/ab", "db"];

#[derive(Clone, Copy, PartialEq)]
pub enum Weather {
    /// Only what must not depend on timing: `protect` or `continue`, failures and denials.
    Calm,
    /// Also `stop`, `cancel`, time-outs, cancels, lost hosts and nested batches.
    Stormy,
}

pub struct CallSpec {
    pub traits: Traits,
    pub after: Vec<Index>,
    pub fails: bool,
    pub denied: bool,
    pub lost: bool,
    /// It ignores an interrupt.
    pub deaf: bool,
    pub nested: Option<BatchSpec>,
}

pub struct BatchSpec {
    pub config: BatchConfig,
    pub calls: Vec<CallSpec>,
    pub streamed: bool,
    pub cancel_after_ms: Option<Millis>,
}

fn overlap(a: &str, b: &str) -> bool {
    let covers = |a: &str, b: &str| a == "*" || a == b || b.starts_with(&format!("{a}/"));
    covers(a, b) || covers(b, a)
}

fn any_overlap(a: &[&str], b: &[&str]) -> bool {
    a.iter().any(|a| b.iter().any(|b| overlap(a, b)))
}

fn resources(rng: &mut Rng) -> Vec<String> {
    let count = rng.choice([0, 0, 1, 1, 2]).unwrap();
    (0..count)
        .map(|_| rng.choice(RESOURCES).unwrap().into())
        .collect()
}

impl BatchSpec {
    pub fn random(rng: &mut Rng, weather: Weather, depth: u32) -> Self {
        let stormy = weather == Weather::Stormy;
        let one_in = |rng: &mut Rng, n: u32| rng.u32(..n) == 0;
        let policies = [
            OnFailure::Protect,
            OnFailure::Continue,
            OnFailure::Stop,
            OnFailure::Cancel,
        ];
        let config = BatchConfig {
            order: rng.choice([Order::Inferred, Order::Declared]).unwrap(),
            on_failure: policies[rng.usize(..if stormy { 4 } else { 2 })],
            max_parallel: rng.u32(1..6),
            call_timeout_ms: (stormy && one_in(rng, 3)).then(|| rng.u64(10..60)),
            total_timeout_ms: (stormy && one_in(rng, 6)).then(|| rng.u64(1..200)),
            stop_grace_ms: 10,
            needs_approval: one_in(rng, 4),
            session: rng
                .choice([None, Some("s"), Some("s"), Some("t")])
                .unwrap()
                .map(String::from),
            parent: None,
        };
        let calls = (0..rng.u32(..14 >> depth)).map(|index| {
            let exclusive = one_in(rng, 15);
            let tool = rng.u64(1..3);
            CallSpec {
                traits: Traits {
                    reads: resources(rng),
                    writes: resources(rng),
                    exclusive,
                    invalid: one_in(rng, 20),
                    cap: one_in(rng, 4).then_some(Cap {
                        tool,
                        limit: tool as u32,
                    }),
                    ..Traits::default()
                },
                after: (0..index).filter(|_| one_in(rng, 10)).collect(),
                fails: one_in(rng, 8),
                denied: one_in(rng, 10),
                lost: stormy && one_in(rng, 30),
                deaf: one_in(rng, 3),
                nested: (stormy && depth < 2 && one_in(rng, 8))
                    .then(|| Self::random(rng, weather, depth + 1)),
            }
        });
        Self {
            calls: calls.collect(),
            config,
            streamed: one_in(rng, 4),
            cancel_after_ms: (stormy && one_in(rng, 6)).then(|| rng.u64(..150)),
        }
    }

    /// The reads and writes by which a call is ordered.
    fn effect(&self, index: usize) -> (Vec<&str>, Vec<&str>) {
        let traits = &self.calls[index].traits;
        let opaque = traits.reads.is_empty() && traits.writes.is_empty();
        let strict = matches!(self.config.on_failure, OnFailure::Stop | OnFailure::Cancel);
        match self.config.order {
            Order::Declared if traits.invalid => (vec![], vec![]),
            _ if traits.exclusive => (vec![], vec!["*"]),
            Order::Inferred if opaque || strict && !traits.read_only() => (vec![], vec!["*"]),
            Order::Declared if opaque => (vec!["*"], vec![]),
            _ => (
                traits.reads.iter().map(String::as_str).collect(),
                traits.writes.iter().map(String::as_str).collect(),
            ),
        }
    }

    pub fn touches_writes_of(&self, call: usize, writer: usize) -> bool {
        let ((reads, writes), (_, written)) = (self.effect(call), self.effect(writer));
        any_overlap(&reads, &written) || any_overlap(&writes, &written)
    }

    pub fn conflict(&self, a: usize, b: usize) -> bool {
        self.touches_writes_of(a, b) || self.touches_writes_of(b, a)
    }

    pub fn precedes(&self, earlier: usize, call: usize) -> bool {
        self.conflict(earlier, call) || self.calls[call].after.contains(&(earlier as Index))
    }
}
