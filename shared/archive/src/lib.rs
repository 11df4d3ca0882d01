//! The tar archives in which folders travel to and from a sandbox. The command-line client and the
//! guest both pack with this, so the two directions behave alike.

mod pack;
mod report;

use std::io::{self, Read};

pub use pack::{pack, pack_with_blanks};
pub use report::Report;

/// Makes it an error for an archive to stop before its end marker. The `tar` crate would take one
/// that is cut between two entries for a whole one.
pub struct MustNotEnd<R>(pub R);

impl<R: Read> Read for MustNotEnd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if !buffer.is_empty() => Err(io::Error::other("the archive is cut short")),
            count => Ok(count),
        }
    }
}
