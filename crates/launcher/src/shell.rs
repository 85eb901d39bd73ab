//! Starts bash on the command, in a child that confines itself first.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::Pid;
use rustix::stdio::stdin;

use crate::confine::confine;
use crate::control::Report;
use crate::options::Options;

/// Linux refuses an argument of 128 KiB, and on a small stack limits all of them together to that.
const LONGEST_ARGUMENT_BYTES: u64 = 64 * 1024;

pub fn start(options: &Options) -> io::Result<Pid> {
    let mut bash = Command::new("bash");
    // In a group of its own, the command's `kill 0` spares the launcher.
    bash.args(["-c", "--"])
        .arg(command_text(&options.script)?)
        .process_group(0);
    if let Some(rights) = options.rights.clone() {
        let (control, script) = (options.control.try_clone()?, options.script.try_clone()?);
        // Only an error number gets from the child to `spawn`, so the child reports the cause.
        let confine_child = move || {
            confine(&rights, [stdin(), script.as_fd()])
                .inspect_err(|cause| control.report(Report::Unconfinable(cause)))
        };
        // SAFETY: the launcher has one thread, so its child may allocate.
        unsafe { bash.pre_exec(confine_child) };
    }
    Ok(Pid::from_child(&bash.spawn()?))
}

fn command_text(mut script: &File) -> io::Result<OsString> {
    if script.metadata()?.len() > LONGEST_ARGUMENT_BYTES {
        fcntl_setfd(script, FdFlags::empty())?;
        return Ok(format!(". /dev/fd/{}", script.as_raw_fd()).into());
    }
    let mut text = Vec::new();
    script.read_to_end(&mut text)?;
    Ok(OsString::from_vec(text))
}
