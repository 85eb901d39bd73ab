//! Runs each file in `scenarios/`. Lines that start with `>` are a group of events, split by `;`,
//! and the lines below are the commands that follow. `UPDATE=1` rewrites those: read the diff.

use std::fmt::Write;
use std::fs;

use toolwave_scheduler::*;

/// `b2` is call 2 of the second batch.
fn call(name: &str) -> CallId {
    CallId {
        batch: BatchId(u64::from(name.as_bytes()[0] - b'a')),
        index: name[1..].parse().unwrap_or(0),
    }
}

fn name(call: CallId) -> String {
    format!("{}{}", char::from(b'a' + call.batch.0 as u8), call.index)
}

fn apply(scheduler: &mut Scheduler, now: &mut Millis, event: &str) {
    let words: Vec<_> = event.split_whitespace().collect();
    let values = |key: &'static str| words.iter().filter_map(move |word| word.strip_prefix(key));
    let number = |key| {
        values(key)
            .next()
            .map(|value| value.parse::<u32>().unwrap())
    };
    let flag = |flag| words.contains(&flag);
    let finished = |outcome| Event::Finished(call(words[1]), outcome);
    let traits = Traits {
        reads: values("r=").map(String::from).collect(),
        writes: values("w=").map(String::from).collect(),
        exclusive: flag("exclusive"),
        invalid: flag("invalid"),
        cap: number("cap=").map(|limit| Cap { tool: 0, limit }),
        timeout_ms: number("timeout=").map(Millis::from),
        preapproved: false,
    };
    let after: Vec<_> = values("after=")
        .map(|index| index.parse().unwrap())
        .collect();
    let durations: Vec<_> = values("ms=").map(|ms| ms.parse().unwrap()).collect();
    let event = match words[0] {
        "at" => return *now = words[1].parse().unwrap(),
        "open" => {
            let config = BatchConfig {
                order: if flag("declared") {
                    Order::Declared
                } else {
                    Order::Inferred
                },
                on_failure: match words[2] {
                    "protect" => OnFailure::Protect,
                    "stop" => OnFailure::Stop,
                    "cancel" => OnFailure::Cancel,
                    _ => OnFailure::Continue,
                },
                max_parallel: number("slots=").unwrap_or(8),
                call_timeout_ms: None,
                total_timeout_ms: number("total=").map(Millis::from),
                stop_grace_ms: 2000,
                needs_approval: flag("approval"),
                session: values("session=").next().map(String::from),
                parent: values("parent=").next().map(call),
            };
            scheduler.open(*now, config);
            return;
        }
        "add" => Event::Add {
            batch: call(words[1]).batch,
            traits: &traits,
            after: &after,
        },
        "seal" => Event::Seal(call(words[1]).batch),
        "cancel" => Event::Cancel(call(words[1]).batch),
        "expect" => Event::Expect(call(words[1]).batch, &durations),
        "reject" => Event::Reject(call(words[1])),
        "approve" => Event::Approved(call(words[1])),
        "ok" => finished(Outcome::Succeeded),
        "fail" => finished(Outcome::Failed),
        "stopped" => finished(Outcome::Stopped),
        "lost" => finished(Outcome::Lost),
        other => panic!("unknown event {other}"),
    };
    scheduler.handle(*now, event);
}

fn transcript(scenario: &str) -> String {
    let (mut scheduler, mut now, mut out) = (Scheduler::default(), 0, String::new());
    for line in scenario.lines().filter(|line| line.starts_with(['#', '>'])) {
        writeln!(out, "{line}").unwrap();
        let Some(events) = line.strip_prefix('>') else {
            continue;
        };
        for event in events.split(';') {
            apply(&mut scheduler, &mut now, event);
        }
        for command in scheduler.commands(now).collect::<Vec<_>>() {
            let line = match command {
                Command::Ask(call) => format!("ask {}", name(call)),
                Command::Start(call) => {
                    format!(
                        "start {} {:?}",
                        name(call),
                        scheduler.waited_for(call).unwrap()
                    )
                }
                Command::Interrupt(call) => format!("interrupt {}", name(call)),
                Command::Resolve(call, verdict) => format!("resolve {} {verdict:?}", name(call)),
                Command::Done(batch) => format!("done {}", &name(CallId { batch, index: 0 })[..1]),
            };
            writeln!(out, "{}", line.trim_end_matches(" Nothing")).unwrap();
        }
    }
    assert!(
        scheduler.is_idle(),
        "the scenario leaves something open:\n{out}"
    );
    out
}

#[test]
fn scenarios() {
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scenarios")).unwrap();
    for path in files.map(|entry| entry.unwrap().path()) {
        let expected = fs::read_to_string(&path).unwrap();
        let actual = transcript(&expected);
        if std::env::var_os("UPDATE").is_some() {
            fs::write(&path, actual).unwrap();
        } else {
            assert!(actual == expected, "{} gave:\n{actual}", path.display());
        }
    }
}
