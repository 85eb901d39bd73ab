//! The socket between the dispatcher and the launcher. Its other end is in `shell/launch.py`.
//!
//! The launcher sends one line for each [`Report`]. The dispatcher sends one byte when it has
//! stopped reading the output. It asks for a stop by ending the stream, which its death does too.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

pub enum Report<'a> {
    /// The shell exited with this status.
    Exited(i32),
    /// This signal killed the shell.
    Killed(i32),
    /// The command did not start, because it could not be confined.
    Unconfinable(&'a io::Error),
    /// The command did not start, for another reason.
    Unstarted(&'a io::Error),
    /// The launcher can't go on, and may leave processes behind.
    Failed(&'a io::Error),
    /// No process is left. Always the last line of a launcher that did its job.
    Empty,
}

pub enum Request {
    DiscardOutput,
    Stop,
}

pub struct Control(UnixStream);

impl Control {
    pub fn new(socket: OwnedFd) -> Self {
        Self(socket.into())
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    pub fn report(&self, report: Report) {
        let line = match report {
            Report::Exited(status) => format!("exited {status}"),
            Report::Killed(signal) => format!("killed {signal}"),
            Report::Unconfinable(cause) => format!("unconfinable {cause}"),
            Report::Unstarted(cause) => format!("unstarted {cause}"),
            Report::Failed(cause) => format!("failed {cause}"),
            Report::Empty => "empty".to_owned(),
        };
        // This fails only when the dispatcher is gone, and the next `receive` says that.
        let _ = (&self.0).write_all((line.replace('\n', " ") + "\n").as_bytes());
    }

    pub fn receive(&self) -> Request {
        match (&self.0).read_exact(&mut [0]) {
            Ok(()) => Request::DiscardOutput,
            Err(_) => Request::Stop,
        }
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
