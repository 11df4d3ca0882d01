//! Finds the holes in a sparse file.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use rustix::fs::{SeekFrom, fstat, seek};
use rustix::io::Errno;

/// The smallest hole that usual file systems can have.
const PAGE_BYTES: usize = 4096;

/// The first range of data at or after `position`. If only holes remain, an empty range at the end.
/// A file system that cannot say where holes are, such as fuse-overlayfs, gives all the rest.
pub fn next_data(file: &OwnedFd, position: u64, size: u64) -> io::Result<Range<u64>> {
    let start = match seek(file, SeekFrom::Data(position)) {
        Ok(start) => start.clamp(position, size),
        Err(Errno::NXIO) => {
            let end = (fstat(file)?.st_size as u64).clamp(position, size);
            return Ok(end..end);
        }
        Err(_) => return Ok(position..size),
    };
    let end = seek(file, SeekFrom::Hole(start)).unwrap_or(size);
    Ok(start..end.max(start + 1).min(size))
}

/// Splits data into its pages of zeros at the start, the other pages after those, and the rest.
pub fn split_zeros(data: &[u8]) -> (usize, &[u8], &[u8]) {
    let run = |data: &[u8], of_zeros: bool| -> usize {
        let is_alike = |page: &&[u8]| (**page == [0; PAGE_BYTES][..page.len()]) == of_zeros;
        data.chunks(PAGE_BYTES).take_while(is_alike).map(<[u8]>::len).sum()
    };
    let zeros = run(data, true);
    let (others, rest) = data[zeros..].split_at(run(&data[zeros..], false));
    (zeros, others, rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_pages_of_zeros_and_the_files_end_are_holes() {
        let mut data = vec![0; 3 * PAGE_BYTES + 5];
        data[2 * PAGE_BYTES - 1] = 1;
        let (zeros, others, rest) = split_zeros(&data);
        assert_eq!((zeros, others), (PAGE_BYTES, &data[PAGE_BYTES..2 * PAGE_BYTES]));
        assert_eq!(split_zeros(rest), (PAGE_BYTES + 5, &[][..], &[][..]));
    }
}
