//! Converts between Python values and the scheduler's. `_native.pyi` documents this module.

/// The system's allocator hands large blocks back at once, and faulting them in again took more
/// than half the time of a large batch.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pyo3::pymodule]
mod _native {
    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;
    use pyo3::types::PyList;

    use crate::{
        BatchConfig, BatchId, CallId, Cap, Command, Event, Index, Interruption, Millis, OnFailure,
        Order, Outcome, Planned, Skip, Verdict, Wait,
    };

    /// In Python a call is one integer, its batch's plus its index, which is cheap to pass.
    const INDEX_BITS: u32 = 24;

    #[pymodule_export]
    const MAX_CALLS: u64 = 1 << INDEX_BITS;

    fn call_id(key: u64) -> CallId {
        CallId {
            batch: BatchId(key >> INDEX_BITS),
            index: (key % MAX_CALLS) as Index,
        }
    }

    fn batch_key(batch: BatchId) -> u64 {
        batch.0 << INDEX_BITS
    }

    fn call_key(call: CallId) -> u64 {
        batch_key(call.batch) | u64::from(call.index)
    }

    fn unknown(what: &str, name: &str) -> PyErr {
        PyValueError::new_err(format!("unknown {what}: {name:?}"))
    }

    /// A name, and the index of the call that it points to.
    type Cause = (&'static str, Option<Index>);

    fn wait_cause(wait: Wait) -> Cause {
        match wait {
            Wait::Nothing => ("nothing", None),
            Wait::After(index) => ("after", Some(index)),
            Wait::Conflict(index) => ("conflict", Some(index)),
            Wait::Seal => ("seal", None),
            Wait::Approval => ("approval", None),
            Wait::Slot => ("slot", None),
            Wait::Cap => ("cap", None),
            Wait::Session => ("session", None),
        }
    }

    fn verdict_parts(verdict: Verdict) -> (&'static str, Cause) {
        let interruption = |why| match why {
            Interruption::CallTimeout => ("call_timeout", None),
            Interruption::BatchTimeout => ("batch_timeout", None),
            Interruption::Cancel => ("cancel", None),
            Interruption::Failure(index) => ("failure", Some(index)),
        };
        let skip = |why| match why {
            Skip::After => "after",
            Skip::Conflict => "conflict",
            Skip::Unsettled => "unsettled",
            Skip::Stopped => "stopped",
        };
        match verdict {
            Verdict::Invalid => ("invalid", ("", None)),
            Verdict::Skipped(why, index) => ("skipped", (skip(why), Some(index))),
            Verdict::NeverStarted(why) => ("never_started", interruption(why)),
            Verdict::Interrupted(why) => ("interrupted", interruption(why)),
            Verdict::Abandoned(why) => ("abandoned", interruption(why)),
        }
    }

    #[pyclass(frozen, module = "toolwave.scheduler._native")]
    struct Traits(crate::Traits);

    #[pymethods]
    impl Traits {
        #[new]
        #[pyo3(signature = (
            reads, writes, exclusive=false, cap=None, timeout_ms=None,
            *, invalid=false, preapproved=false,
        ))]
        fn new(
            reads: Vec<String>,
            writes: Vec<String>,
            exclusive: bool,
            cap: Option<(u64, u32)>,
            timeout_ms: Option<Millis>,
            invalid: bool,
            preapproved: bool,
        ) -> Self {
            let cap = cap.map(|(tool, limit)| Cap { tool, limit });
            Self(crate::Traits {
                reads,
                writes,
                exclusive,
                invalid,
                cap,
                timeout_ms,
                preapproved,
            })
        }
    }

    #[pyclass(frozen, module = "toolwave.scheduler._native")]
    struct Config(BatchConfig);

    #[pymethods]
    impl Config {
        #[new]
        #[pyo3(signature = (
            order, on_failure, max_parallel, call_timeout_ms=None, total_timeout_ms=None,
            stop_grace_ms=0, needs_approval=false, session=None, parent=None,
        ))]
        #[expect(clippy::too_many_arguments, reason = "one for each field")]
        fn new(
            order: &str,
            on_failure: &str,
            max_parallel: u32,
            call_timeout_ms: Option<Millis>,
            total_timeout_ms: Option<Millis>,
            stop_grace_ms: Millis,
            needs_approval: bool,
            session: Option<String>,
            parent: Option<u64>,
        ) -> PyResult<Self> {
            Ok(Self(BatchConfig {
                order: match order {
                    "inferred" => Order::Inferred,
                    "declared" => Order::Declared,
                    name => return Err(unknown("order", name)),
                },
                on_failure: match on_failure {
                    "protect" => OnFailure::Protect,
                    "stop" => OnFailure::Stop,
                    "cancel" => OnFailure::Cancel,
                    "continue" => OnFailure::Continue,
                    name => return Err(unknown("failure policy", name)),
                },
                max_parallel,
                call_timeout_ms,
                total_timeout_ms,
                stop_grace_ms,
                needs_approval,
                session,
                parent: parent.map(call_id),
            }))
        }
    }

    type Notice = (&'static str, u64, Cause);

    #[pyclass(module = "toolwave.scheduler._native")]
    #[derive(Default)]
    struct Scheduler {
        core: crate::Scheduler,
        starts: Vec<u64>,
    }

    #[pymethods]
    impl Scheduler {
        #[new]
        fn new() -> Self {
            Self::default()
        }

        fn open(&mut self, now_ms: Millis, config: &Config) -> u64 {
            batch_key(self.core.open(now_ms, config.0.clone()))
        }

        #[pyo3(signature = (now_ms, batch, calls, after=None, seal=true))]
        fn add(
            &mut self,
            now_ms: Millis,
            batch: u64,
            calls: &Bound<PyList>,
            after: Option<&Bound<PyList>>,
            seal: bool,
        ) -> PyResult<()> {
            let Some((batch, world)) = self.core.wake(now_ms, call_id(batch).batch) else {
                return Ok(());
            };
            batch.reserve(calls.len());
            let mut earlier = Vec::new();
            for (nth, traits) in calls.iter().enumerate() {
                if let Some(after) = after {
                    earlier.clear();
                    for index in after.get_item(nth)?.cast::<PyList>()? {
                        earlier.push(index.extract()?);
                    }
                }
                batch.add(world, &traits.cast::<Traits>()?.get().0, &earlier);
            }
            if seal {
                batch.seal(world);
            }
            Ok(())
        }

        fn expect(&mut self, now_ms: Millis, batch: u64, durations_ms: Vec<u32>) {
            let event = Event::Expect(call_id(batch).batch, &durations_ms);
            self.core.handle(now_ms, event);
        }

        fn reject(&mut self, now_ms: Millis, call: u64) {
            self.core.handle(now_ms, Event::Reject(call_id(call)));
        }

        #[pyo3(signature = (now_ms, succeeded, events=None, /))]
        fn advance<'py>(
            &mut self,
            now_ms: Millis,
            succeeded: &Bound<'py, PyList>,
            events: Option<Vec<(String, u64)>>,
        ) -> PyResult<(Bound<'py, PyList>, Option<Vec<Notice>>)> {
            let (mut id, mut open) = (None, None);
            for key in succeeded {
                let call = call_id(key.extract()?);
                if id.replace(call.batch) != Some(call.batch) {
                    open = self.core.wake(now_ms, call.batch);
                }
                if let Some((batch, world)) = &mut open {
                    batch.finish(world, call.index, Outcome::Succeeded);
                }
            }
            for (name, key) in events.unwrap_or_default() {
                let call = call_id(key);
                let event = match name.as_str() {
                    "failed" => Event::Finished(call, Outcome::Failed),
                    "stopped" => Event::Finished(call, Outcome::Stopped),
                    "lost" => Event::Finished(call, Outcome::Lost),
                    "approved" => Event::Approved(call),
                    "cancel" => Event::Cancel(call.batch),
                    name => return Err(unknown("event", name)),
                };
                self.core.handle(now_ms, event);
            }
            let mut notices = Vec::new();
            self.starts.clear();
            for command in self.core.commands(now_ms) {
                notices.push(match command {
                    Command::Start(call) => {
                        self.starts.push(call_key(call));
                        continue;
                    }
                    Command::Ask(call) => ("ask", call_key(call), ("", None)),
                    Command::Interrupt(call) => ("interrupt", call_key(call), ("", None)),
                    Command::Done(batch) => ("done", batch_key(batch), ("", None)),
                    Command::Resolve(call, verdict) => {
                        let (name, cause) = verdict_parts(verdict);
                        (name, call_key(call), cause)
                    }
                });
            }
            let starts = PyList::new(succeeded.py(), &self.starts)?;
            Ok((starts, (!notices.is_empty()).then_some(notices)))
        }

        fn next_wake_ms(&self) -> Option<Millis> {
            self.core.next_wake()
        }

        fn waited_for(&self, call: u64) -> Cause {
            wait_cause(self.core.waited_for(call_id(call)).unwrap_or(Wait::Nothing))
        }

        fn is_idle(&self) -> bool {
            self.core.is_idle()
        }
    }

    #[pyfunction]
    fn plan(
        config: &Config,
        calls: Vec<Bound<Traits>>,
        after: Vec<Vec<Index>>,
    ) -> Vec<(Option<u32>, Cause, Option<String>)> {
        let calls = calls.iter().zip(&after);
        let calls: Vec<_> = calls
            .map(|(call, after)| (&call.get().0, &after[..]))
            .collect();
        let convert = |planned| match planned {
            Planned::Runs {
                wave,
                waits_for,
                resource,
            } => (Some(wave), wait_cause(waits_for), resource),
            Planned::Never(verdict) => (None, verdict_parts(verdict).1, None),
        };
        crate::plan(&config.0, &calls)
            .into_iter()
            .map(convert)
            .collect()
    }
}
