//! Runs random batches on a virtual clock, and checks the scheduler against plain O(n²) rules.
//!
//! A failure prints its seed. `SEED=n cargo test` runs that seed alone.

mod model;
mod world;

use fastrand::Rng;
use toolwave_scheduler::*;

use model::{BatchSpec, Weather};
use world::{Ended, simulate};

fn for_seeds(count: u64, check: impl Fn(u64) + std::panic::RefUnwindSafe) {
    let only = std::env::var("SEED").ok().map(|seed| seed.parse().unwrap());
    for seed in only.map_or(0..count, |seed: u64| seed..seed + 1) {
        let passed = std::panic::catch_unwind(|| check(seed)).is_ok();
        assert!(passed, "failed with SEED={seed}");
    }
}

fn batches(seed: u64, weather: Weather) -> Vec<BatchSpec> {
    let mut rng = Rng::with_seed(seed);
    (0..rng.usize(1..5))
        .map(|_| BatchSpec::random(&mut rng, weather, 0))
        .collect()
}

#[test]
fn every_call_ends_once_and_limits_hold() {
    for_seeds(20_000, |seed| {
        let batches = batches(seed, Weather::Stormy);
        let results = simulate(&batches, seed);
        assert_eq!(results, simulate(&batches, seed), "a replay differs");
    });
}

/// What one-at-a-time execution would give, with no time-outs or cancels.
fn reference(batch: &BatchSpec) -> Vec<Ended> {
    let mut ended: Vec<Ended> = Vec::new();
    for (index, call) in batch.calls.iter().enumerate() {
        let failed = |earlier: &Index| ended[*earlier as usize] != Ended::Succeeded;
        let protects = |&earlier: &Index| {
            batch.config.on_failure == OnFailure::Protect
                && !call.traits.read_only()
                && !batch.calls[earlier as usize].traits.read_only()
                && batch.conflict(earlier as usize, index)
        };
        ended.push(if call.traits.invalid {
            Ended::Resolved(Verdict::Invalid)
        } else if let Some(cause) = call.after.iter().copied().filter(failed).min() {
            Ended::Resolved(Verdict::Skipped(Skip::After, cause))
        } else if let Some(cause) = (0..index as Index).filter(failed).find(protects) {
            Ended::Resolved(Verdict::Skipped(Skip::Conflict, cause))
        } else if call.fails || call.denied && batch.config.needs_approval {
            Ended::Failed
        } else {
            Ended::Succeeded
        });
    }
    ended
}

#[test]
fn protect_and_continue_give_the_serial_outcome_under_any_timing() {
    for_seeds(5_000, |seed| {
        let batches = batches(seed, Weather::Calm);
        let expected: Vec<_> = batches.iter().map(reference).collect();
        for timing in 0..4 {
            assert_eq!(simulate(&batches, seed * 4 + timing), expected);
        }
    });
}

#[test]
fn a_plan_puts_each_call_one_wave_after_its_last_predecessor() {
    for_seeds(3_000, |seed| {
        let mut batch = BatchSpec::random(&mut Rng::with_seed(seed), Weather::Calm, 0);
        batch.config.max_parallel = u32::MAX;
        for call in &mut batch.calls {
            (call.traits.cap, call.traits.invalid) = (None, false);
        }
        let calls: Vec<_> = batch
            .calls
            .iter()
            .map(|c| (&c.traits, &c.after[..]))
            .collect();
        let mut waves: Vec<u32> = Vec::new();
        for (index, planned) in plan(&batch.config, &calls).into_iter().enumerate() {
            let Planned::Runs {
                wave,
                waits_for,
                resource,
            } = planned
            else {
                panic!("never runs")
            };
            let before = (0..index).filter(|&earlier| batch.precedes(earlier, index));
            assert_eq!(
                wave,
                before.map(|earlier| waves[earlier] + 1).max().unwrap_or(0)
            );
            match waits_for {
                Wait::After(earlier) | Wait::Conflict(earlier) => {
                    assert_eq!(waves[earlier as usize] + 1, wave);
                    assert_eq!(resource.is_some(), matches!(waits_for, Wait::Conflict(_)));
                }
                other => assert_eq!((other, wave), (Wait::Nothing, 0)),
            }
            waves.push(wave);
        }
    });
}

#[test]
fn a_long_chain_of_skips_needs_no_stack() {
    let mut batch = BatchSpec::random(&mut Rng::with_seed(0), Weather::Calm, 0);
    (batch.config.order, batch.config.on_failure) = (Order::Inferred, OnFailure::Protect);
    let (opaque, invalid) = (
        Traits::default(),
        Traits {
            invalid: true,
            ..Traits::default()
        },
    );
    let mut calls = vec![(&opaque, &[][..]); 300_000];
    calls[0].0 = &invalid;
    let planned = plan(&batch.config, &calls);
    let skipped = Planned::Never(Verdict::Skipped(Skip::Conflict, 0));
    assert!(planned[1..].iter().all(|call| *call == skipped));
}
