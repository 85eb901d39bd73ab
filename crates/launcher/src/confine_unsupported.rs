//! Stands in for `confine.rs` on systems other than Linux.

use std::io;

use crate::options::Rights;

pub fn confine(_: &Rights) -> io::Result<()> {
    Err(io::Error::other("only Linux has Landlock"))
}
