//! The launcher's command line.

use std::fs::File;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::path::PathBuf;

use lexopt::{Arg::Long, Error, Parser, ValueExt};

use crate::control::Control;

pub const USAGE: &str = "The toolwave dispatcher starts this program, as:
  toolwave-launcher --control FD --script FD --output FD
                    [--unconfined | [--write PATH]... [--read PATH]...]";

pub struct Options {
    pub control: Control,
    /// Holds the command. As an argument, it would make `pkill -f` match the launcher.
    pub script: File,
    /// The reading end of the pipe that is the launcher's stdout and stderr.
    pub output: File,
    pub rights: Option<Rights>,
}

/// What a confined command may reach. A path that is missing or has a symlink in it gives no right.
#[derive(Clone, Default)]
pub struct Rights {
    pub write: Vec<PathBuf>,
    pub read: Vec<PathBuf>,
}

impl Options {
    pub fn from_arguments() -> Result<Self, Error> {
        let (mut control, mut script, mut output) = (None, None, None);
        let mut rights = Rights::default();
        let mut confined = true;
        let mut parser = Parser::from_env();
        while let Some(argument) = parser.next()? {
            match argument {
                Long("control") => control = Some(inherit(&mut parser)?),
                Long("script") => script = Some(inherit(&mut parser)?),
                Long("output") => output = Some(inherit(&mut parser)?),
                Long("write") => rights.write.push(parser.value()?.into()),
                Long("read") => rights.read.push(parser.value()?.into()),
                Long("unconfined") => confined = false,
                _ => return Err(argument.unexpected()),
            }
        }
        Ok(Self {
            control: Control::new(control.ok_or("--control is missing")?),
            script: script.ok_or("--script is missing")?.into(),
            output: output.ok_or("--output is missing")?.into(),
            rights: confined.then_some(rights),
        })
    }
}

/// Takes over a descriptor that the dispatcher left open, and keeps it from the command.
fn inherit(parser: &mut Parser) -> Result<OwnedFd, Error> {
    let fd: RawFd = parser.value()?.parse()?;
    // SAFETY: `fcntl` accepts any number. A descriptor that came through `exec` has no flags, and
    // it has one from here on, so it gets only one owner.
    unsafe {
        if fd <= libc::STDERR_FILENO || libc::fcntl(fd, libc::F_GETFD) != 0 {
            return Err(format!("{fd} is not an inherited descriptor of its own").into());
        }
        libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
        Ok(OwnedFd::from_raw_fd(fd))
    }
}
