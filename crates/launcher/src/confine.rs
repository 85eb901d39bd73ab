//! Confines a process with Landlock, and takes away the capabilities that get round it.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetStatus,
};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, fstat, openat2};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::options::Rights;

/// Version 2 adds moves between folders, 3 truncation, and 5 device `ioctl`s. Later ones govern
/// sockets and signals, which stay open: one command has to reach the server that another started.
const NEWEST_ABI: ABI = ABI::V5;

/// What root needs for ordinary work. Of the rest, `SYS_ADMIN` and `PERFMON` would each open
/// `/proc/PID/environ` of the dispatcher, in spite of Landlock.
const KEPT_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID);

/// Confines the calling process, which must have one thread, and all that it starts.
///
/// `inputs` stay readable by name, as `/dev/stdin` or `/dev/fd/N`, though they are in no folder.
pub fn confine(rights: &Rights, inputs: [BorrowedFd; 2]) -> io::Result<()> {
    let all = AccessFs::from_all(NEWEST_ABI);
    let mut ruleset = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(ABI::V1))
        .map_err(|_| unavailable())?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(all)
        .and_then(Ruleset::create)
        .map_err(io::Error::other)?;
    // A device node in a writable folder would be a way to the disk.
    let write = all & !(AccessFs::MakeBlock | AccessFs::MakeChar);
    for path in &rights.write {
        ruleset = allow(ruleset, path, write)?;
    }
    for path in &rights.read {
        ruleset = allow(ruleset, path, AccessFs::from_read(NEWEST_ABI))?;
    }
    for input in inputs {
        ruleset = ruleset
            .add_rule(PathBeneath::new(input, AccessFs::ReadFile))
            .map_err(io::Error::other)?;
    }
    let status = ruleset.restrict_self().map_err(io::Error::other)?;
    if status.ruleset == RulesetStatus::NotEnforced || !status.no_new_privs {
        return Err(unavailable());
    }

    // Under `no_new_privs`, `exec` does not give these back, even to root.
    let mut sets = capabilities(None)?;
    sets.effective &= KEPT_CAPABILITIES;
    sets.permitted &= KEPT_CAPABILITIES;
    sets.inheritable &= KEPT_CAPABILITIES;
    Ok(set_capabilities(None, sets)?)
}

fn allow(
    ruleset: RulesetCreated,
    path: &Path,
    mut access: BitFlags<AccessFs>,
) -> io::Result<RulesetCreated> {
    // An earlier command may have put a symlink in the folder's place, to widen this one's rights.
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let fd = match openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        Ok(fd) => fd,
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS) => return Ok(ruleset),
        Err(error) => return Err(io::Error::other(format!("{}: {error}", path.display()))),
    };
    if !FileType::from_raw_mode(fstat(&fd)?.st_mode).is_dir() {
        access &= AccessFs::from_file(NEWEST_ABI);
    }
    ruleset
        .add_rule(PathBeneath::new(fd, access))
        .map_err(io::Error::other)
}

fn unavailable() -> io::Error {
    io::Error::other("the kernel has no Landlock, or it is switched off or blocked")
}
