//! Zeroes the unused middle of the pages of tables and indexes.
//!
//! `secure_delete` zeroes a row where it is. But when SQLite moves rows between pages it can leave
//! copies in the gap between a page's cell pointers and its cells, and deleting the row later does
//! not find those. No statement clears them short of `VACUUM`, which stops all writes while it
//! copies the whole database. SQLite never reads a gap, so this clears them in the file.
//!
//! The layout is that of <https://sqlite.org/fileformat2.html>, "B-tree Pages" and "Pointer Map".

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

const PAGE_BYTES: usize = 4_096;
const ZEROS: [u8; PAGE_BYTES] = [0; PAGE_BYTES];
/// Page 2 is the first pointer map. Each says, in five bytes a page, what the pages after it hold.
const FIRST_MAP: u64 = 2;
const MAP_ENTRY_BYTES: u64 = 5;
const PAGES_PER_MAP: u64 = PAGE_BYTES as u64 / MAP_ENTRY_BYTES + 1;
/// The pointer map's entry types for a B-tree's root page and for its other pages.
const TREE_PAGES: [u8; 2] = [1, 5];

/// Whether the file has pointer maps, which come with `auto_vacuum`, and pages of the usual size.
pub fn is_mapped(file: &File) -> io::Result<bool> {
    let mut header = [0; 56];
    file.read_exact_at(&mut header, 0)?;
    let page_size = &header[16..18];
    let reserved_bytes = header[20];
    let last_root = &header[52..];
    Ok(number(page_size) == PAGE_BYTES && reserved_bytes == 0 && last_root != [0; 4])
}

/// Lists the pages whose gap is not all zeros. It takes no lock, so [`clear`] checks each again.
pub fn find(file: &File) -> io::Result<Vec<u64>> {
    let mut pages = Vec::new();
    if is_mapped(file)? {
        for page in FIRST_MAP..=file.metadata()?.len() / PAGE_BYTES as u64 {
            pages.extend(used_gap(file, page)?.map(|_| page));
        }
    }
    Ok(pages)
}

/// Zeroes the gaps of `pages`. The caller must hold SQLite's write lock with the WAL empty, so that
/// nothing else writes to the file.
pub fn clear(file: &File, pages: &[u64]) -> io::Result<()> {
    if is_mapped(file)? {
        for &page in pages {
            if let Some(gap) = used_gap(file, page)? {
                file.write_all_at(&ZEROS[..gap.len()], start_of(page) + gap.start as u64)?;
            }
        }
    }
    Ok(())
}

fn used_gap(file: &File, page: u64) -> io::Result<Option<Range<usize>>> {
    let map = page - (page - FIRST_MAP) % PAGES_PER_MAP;
    let mut kind = [0];
    let mut bytes = ZEROS;
    let is_in_tree = page != map
        && read(file, &mut kind, start_of(map) + (page - map - 1) * MAP_ENTRY_BYTES)?
        && TREE_PAGES.contains(&kind[0]);
    if !is_in_tree || !read(file, &mut bytes, start_of(page))? {
        return Ok(None);
    }
    let header_bytes = match bytes[0] {
        2 | 5 => 12,
        10 | 13 => 8,
        _ => return Ok(None),
    };
    let cells = number(&bytes[3..5]);
    let first_cell = number(&bytes[5..7]);
    let gap = header_bytes + 2 * cells..first_cell;
    let is_used = bytes.get(gap.clone()).is_some_and(|gap| *gap != ZEROS[..gap.len()]);
    Ok(is_used.then_some(gap))
}

/// Returns false if the file has shrunk and no longer has these bytes.
fn read(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<bool> {
    match file.read_exact_at(bytes, offset) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        read => read.map(|()| true),
    }
}

fn start_of(page: u64) -> u64 {
    (page - 1) * PAGE_BYTES as u64
}

fn number(big_endian: &[u8]) -> usize {
    big_endian.iter().fold(0, |number, byte| number << 8 | usize::from(*byte))
}
