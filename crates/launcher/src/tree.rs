//! Every process that the command started.
//!
//! On Linux these are the launcher's descendants, since it adopts their orphans. Elsewhere only
//! the shell's process group can be found.

use std::collections::HashSet;
use std::io;

use rustix::process::{self, Pid, Signal, WaitOptions};

use crate::control::{Control, Report};
use crate::descendants::descendants;

const ADOPTS_ORPHANS: bool = cfg!(target_os = "linux");

/// Leaves the dispatcher's session, and with it the terminal and its Ctrl-C, and adopts orphans.
pub fn take_charge() -> io::Result<()> {
    if process::getsid(None)? != process::getpid() {
        process::setsid()?;
    }
    #[cfg(target_os = "linux")]
    process::set_child_subreaper(Some(process::getpid()))?;
    Ok(())
}

pub struct Tree<'a> {
    shell: Pid,
    control: &'a Control,
}

impl<'a> Tree<'a> {
    pub fn new(shell: Pid, control: &'a Control) -> Self {
        Self { shell, control }
    }

    /// Collects the processes that have ended, reports the shell's end, and says if any are left.
    pub fn reap(&self) -> bool {
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.shell => {
                    let killed = status.terminating_signal().map(Report::Killed);
                    if let Some(report) = status.exit_status().map(Report::Exited).or(killed) {
                        self.control.report(report);
                    }
                }
                Ok(Some(_)) => {}
                Ok(None) => return true,
                Err(_) => {
                    return !ADOPTS_ORPHANS && process::test_kill_process_group(self.shell).is_ok();
                }
            }
        }
    }

    pub fn terminate(&self) {
        // A stopped process acts on `SIGTERM` only once it runs again.
        self.signal(&[Signal::TERM, Signal::CONT]);
    }

    pub fn kill(&self) {
        self.signal(&[Signal::KILL]);
    }

    /// Signals whole groups, which also catches a child that is being forked at that moment.
    fn signal(&self, signals: &[Signal]) {
        for group in self.groups() {
            for &signal in signals {
                // A group that has just ended is no error.
                let _ = process::kill_process_group(group, signal);
            }
        }
    }

    /// The launcher leads a session, and a group can't span sessions: these hold no outsider.
    fn groups(&self) -> HashSet<Pid> {
        if !ADOPTS_ORPHANS {
            return HashSet::from([self.shell]);
        }
        let own = process::getpgrp();
        descendants(process::getpid())
            .into_iter()
            .filter_map(|pid| process::getpgid(Some(pid)).ok())
            .filter(|&group| group != own)
            .collect()
    }
}
