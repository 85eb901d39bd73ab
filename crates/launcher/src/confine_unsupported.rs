//! Stands in for `confine.rs` on systems other than Linux.

use std::io;
use std::os::fd::BorrowedFd;

use crate::options::Rights;

pub fn confine(_: &Rights, _: [BorrowedFd; 2]) -> io::Result<()> {
    Err(io::Error::other("only Linux has Landlock"))
}
