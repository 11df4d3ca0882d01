//! Packs folders into tar archives for transfer to and from a sandbox. The command-line client and
//! the guest both use this crate, so uploads and downloads behave the same.

mod pack;
mod report;

use std::io::{self, Read};

pub use pack::{pack, pack_with_blanks};
pub use report::Report;

/// Turns end of input into an error, so that an archive must reach its end marker. The `tar` crate
/// would otherwise accept an archive that was truncated between two entries.
pub struct MustNotEnd<R>(pub R);

impl<R: Read> Read for MustNotEnd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if !buffer.is_empty() => Err(io::Error::other("the archive is cut short")),
            count => Ok(count),
        }
    }
}
