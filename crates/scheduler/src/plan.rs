//! Shows what a batch would do, by running the scheduler on calls that take one step and succeed.

use crate::call::Traits;
use crate::protocol::{BatchConfig, Command, Event, Index, Outcome, Verdict, Wait};
use crate::resource::overlap;
use crate::scheduler::Scheduler;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Planned {
    Runs {
        wave: u32,
        waits_for: Wait,
        /// For a conflict, a resource that the two calls share.
        resource: Option<String>,
    },
    /// It is invalid, or is skipped because another call is.
    Never(Verdict),
}

/// Plans each of `calls`, given as its traits and its `after`.
pub fn plan(config: &BatchConfig, calls: &[(&Traits, &[Index])]) -> Vec<Planned> {
    let mut scheduler = Scheduler::default();
    let unattended = BatchConfig {
        needs_approval: false,
        ..config.clone()
    };
    let id = scheduler.open(0, unattended);
    let (batch, world) = scheduler.wake(0, id).expect("it was just opened");
    batch.reserve(calls.len());
    for &(traits, after) in calls {
        batch.add(world, traits, after);
    }
    batch.seal(world);

    let mut planned = vec![Planned::Never(Verdict::Invalid); calls.len()];
    for wave in 0.. {
        let mut started = Vec::new();
        for command in scheduler.commands(0) {
            match command {
                Command::Start(call) => started.push(call),
                Command::Resolve(call, why) => planned[call.index as usize] = Planned::Never(why),
                _ => {}
            }
        }
        if started.is_empty() {
            break;
        }
        for call in started {
            let waits_for = scheduler.waited_for(call).unwrap_or(Wait::Nothing);
            let resource = match waits_for {
                Wait::Conflict(earlier) => {
                    let traits = |index: Index| calls[index as usize].0;
                    contested(config, traits(call.index), traits(earlier))
                }
                _ => None,
            };
            planned[call.index as usize] = Planned::Runs {
                wave,
                waits_for,
                resource,
            };
            scheduler.handle(0, Event::Finished(call, Outcome::Succeeded));
        }
    }
    planned
}

fn contested(config: &BatchConfig, call: &Traits, earlier: &Traits) -> Option<String> {
    let [mine, theirs] = [call, earlier].map(|traits| match traits.blanket(config) {
        Some(access) => vec![access],
        None => traits.declared().collect(),
    });
    mine.iter().find_map(|mine| {
        let mut rivals = theirs.iter().filter(|theirs| mine.write || theirs.write);
        rivals.find_map(|theirs| overlap(mine.resource, theirs.resource).map(str::to_owned))
    })
}
