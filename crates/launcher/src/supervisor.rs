//! Waits for the command's processes, and ends them on request.

use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use crate::control::{Report, Request};
use crate::options::Options;
use crate::shell;
use crate::tree::{self, Tree};

/// Time to clean up after `SIGTERM`. A quarter of what the dispatcher gives a call to stop.
const TERM_GRACE: Duration = Duration::from_millis(500);

pub fn run(options: &Options) -> io::Result<()> {
    let started = Signals::catch().and_then(|signals| {
        tree::take_charge()?;
        Ok((signals, shell::start(options)?))
    });
    let (signals, shell) = match started {
        Ok(started) => started,
        Err(cause) => {
            options.control.report(Report::Unstarted(&cause));
            return Ok(());
        }
    };
    let tree = Tree::new(shell, &options.control);
    let watched = release_streams().and_then(|()| watch(&tree, &signals, options));
    stop(&tree);
    watched
}

/// Leaves the output pipe to the command, so that it closes when the last real writer does.
fn release_streams() -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null)?;
    dup2_stdout(&null)?;
    Ok(dup2_stderr(&null)?)
}

/// Returns when no process is left, or when they have to be stopped.
fn watch(tree: &Tree, signals: &Signals, options: &Options) -> io::Result<()> {
    let mut discarding = false;
    let mut scrap = vec![0; 64 * 1024];
    loop {
        let mut fds = [
            PollFd::new(&signals.stop, PollFlags::IN),
            PollFd::new(&signals.child, PollFlags::IN),
            PollFd::new(&options.control, PollFlags::IN),
            PollFd::new(&options.output, PollFlags::IN),
        ];
        let watched = fds.len() - usize::from(!discarding);
        retry_on_intr(|| poll(&mut fds[..watched], None))?;
        let [stop, child, request, output] = fds.map(|fd| !fd.revents().is_empty());
        if stop {
            return Ok(());
        }
        if child && (&signals.child).read(&mut scrap)? > 0 && !tree.reap() {
            return Ok(());
        }
        if request {
            match options.control.receive() {
                Request::DiscardOutput => discarding = true,
                Request::Stop => return Ok(()),
            }
        }
        // Unread, the pipe would fill and block a background process; closed, it would kill it.
        if output && matches!((&options.output).read(&mut scrap), Ok(0)) {
            discarding = false;
        }
    }
}

fn stop(tree: &Tree) {
    if !tree.reap() {
        return;
    }
    let began = Instant::now();
    tree.terminate();
    while tree.reap() {
        let waited = began.elapsed();
        // Again and again, since a process may fork between being listed and being killed.
        if waited >= TERM_GRACE {
            tree.kill();
        }
        thread::sleep((waited / 16).clamp(Duration::from_millis(1), Duration::from_secs(1)));
    }
}

/// Sockets that become readable when a signal arrives.
struct Signals {
    child: UnixStream,
    stop: UnixStream,
}

impl Signals {
    fn catch() -> io::Result<Self> {
        let signals = Self {
            child: Self::socket(&[SIGCHLD])?,
            stop: Self::socket(&[SIGHUP, SIGINT, SIGQUIT, SIGTERM])?,
        };
        // The mask comes from the dispatcher's thread, and would go on to the command.
        let mut none = MaybeUninit::uninit();
        // SAFETY: `sigemptyset` initialises the set before it is read.
        unsafe {
            libc::sigemptyset(none.as_mut_ptr());
            libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), ptr::null_mut());
        }
        Ok(signals)
    }

    fn socket(signals: &[i32]) -> io::Result<UnixStream> {
        let (reader, writer) = UnixStream::pair()?;
        for &signal in signals {
            signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
        }
        Ok(reader)
    }
}
