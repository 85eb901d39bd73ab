//! Finds a process's descendants in `/proc`.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

pub fn descendants(root: Pid) -> Vec<Pid> {
    // The lists of children are a kernel option. Without them, every process has to be read.
    if Path::new("/proc/thread-self/children").exists() {
        walk(root, listed_children)
    } else {
        let mut children = scan_children();
        walk(root, |parent| children.remove(&parent).unwrap_or_default())
    }
}

fn walk(root: Pid, mut children: impl FnMut(Pid) -> Vec<Pid>) -> Vec<Pid> {
    let mut found = children(root);
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        found.extend(children(parent));
        next += 1;
    }
    found
}

fn listed_children(parent: Pid) -> Vec<Pid> {
    let mut children = Vec::new();
    for thread in entries(&format!("/proc/{}/task", parent.as_raw_nonzero())) {
        let list = fs::read_to_string(thread.join("children")).unwrap_or_default();
        children.extend(list.split_whitespace().filter_map(parse_pid));
    }
    children
}

fn scan_children() -> HashMap<Pid, Vec<Pid>> {
    let mut children: HashMap<_, Vec<_>> = HashMap::new();
    for (parent, child) in entries("/proc").filter_map(|entry| parent_and_child(&entry)) {
        children.entry(parent).or_default().push(child);
    }
    children
}

fn parent_and_child(entry: &Path) -> Option<(Pid, Pid)> {
    let child = parse_pid(entry.file_name()?.to_str()?)?;
    let stat = fs::read(entry.join("stat")).ok()?;
    // The line is `PID (NAME) STATE PARENT ...`, and a name may hold any bytes.
    let stat = String::from_utf8_lossy(&stat);
    let (_, fields) = stat.rsplit_once(')')?;
    Some((parse_pid(fields.split_whitespace().nth(1)?)?, child))
}

fn entries(folder: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.flatten().map(|entry| entry.path())
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok()?)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn the_scan_finds_grandchildren_as_the_lists_do() {
        let mut shell = Command::new("sh")
            .args(["-c", "exec 3<&0; (cat <&3 & echo; wait); true"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        shell.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let root = Pid::from_child(&shell);

        let mut children = scan_children();
        let scanned = walk(root, |parent| children.remove(&parent).unwrap_or_default());
        let listed = descendants(root);
        shell.wait().unwrap();

        assert_eq!(scanned.len(), 2);
        assert_eq!(scanned, listed);
    }
}
