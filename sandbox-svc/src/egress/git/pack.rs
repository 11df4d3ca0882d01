//! Reads the commits at the start of a pack, as `gitformat-pack(5)` defines it, to learn their
//! parents.
//!
//! Git writes commits first. Whatever is not understood ends the reading, which can only leave an
//! ancestor unknown and so refuse a push. A commit's id is computed here, so it cannot be forged.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;

use flate2::bufread::ZlibDecoder;
use sha2::Digest;

use super::commands::is_id;

const HEADER_BYTES: usize = 12;
/// For all commits together, once they are decompressed. Each also counts [`OVERHEAD_BYTES`].
const MAX_COMMIT_BYTES: usize = 16 << 20;
const OVERHEAD_BYTES: usize = 256;
const SHA1_DIGITS: usize = 40;

const COMMIT: u8 = 1;
const TAG: u8 = 4;
const OFFSET_DELTA: u8 = 6;
const REF_DELTA: u8 = 7;

pub struct Commits {
    /// The length of an id in hexadecimal, which tells the hash.
    id_digits: usize,
    by_id: HashMap<String, Vec<u8>>,
    id_at_offset: HashMap<usize, String>,
    objects_read: u32,
    next_offset: usize,
    budget: usize,
}

enum Stop {
    NeedsMore,
    Done,
}

impl Commits {
    pub fn new(id_digits: usize) -> Self {
        Self {
            id_digits,
            by_id: HashMap::new(),
            id_at_offset: HashMap::new(),
            objects_read: 0,
            next_offset: HEADER_BYTES,
            budget: MAX_COMMIT_BYTES,
        }
    }

    /// Reads on in `pack`, which is all of it that has arrived. Returns whether it needs no more.
    pub fn read(&mut self, pack: &[u8]) -> bool {
        let Some(&[.., a, b, c, d]) = pack.first_chunk::<HEADER_BYTES>() else { return false };
        while self.objects_read < u32::from_be_bytes([a, b, c, d]) {
            let mut input = &pack[self.next_offset..];
            match self.read_object(&mut input) {
                Ok(()) => self.next_offset = pack.len() - input.len(),
                Err(stop) => return matches!(stop, Stop::Done),
            }
            self.objects_read += 1;
        }
        true
    }

    pub fn contains(&self, id: &str) -> bool {
        self.by_id.contains_key(id)
    }

    /// `tip` and its ancestors, as far as the first on each line that is not in the pack. It
    /// stops early once `steps` are used up.
    pub fn ancestry<'a>(&'a self, tip: &'a str, steps: &mut usize) -> BTreeSet<&'a str> {
        let (mut found, mut unvisited) = (BTreeSet::new(), vec![tip]);
        while let Some(id) = unvisited.pop() {
            if found.insert(id)
                && let Some(commit) = self.by_id.get(id)
            {
                let before = unvisited.len();
                unvisited.extend(parents(commit).take(*steps));
                *steps -= unvisited.len() - before;
            }
        }
        found
    }

    fn read_object(&mut self, input: &mut &[u8]) -> Result<(), Stop> {
        let first = byte(input)?;
        let mut more = first;
        // The size follows, which the compressed data also gives.
        while more & 0x80 != 0 {
            more = byte(input)?;
        }
        let kind = first >> 4 & 7;
        let base_id = match kind {
            COMMIT | TAG => None,
            OFFSET_DELTA => {
                let offset = self.next_offset.checked_sub(distance(input)?).ok_or(Stop::Done)?;
                Some(self.id_at_offset.get(&offset).ok_or(Stop::Done)?.clone())
            }
            REF_DELTA => {
                Some(hex::encode(input.split_off(..self.id_digits / 2).ok_or(Stop::NeedsMore)?))
            }
            _ => return Err(Stop::Done),
        };
        let base = base_id.map(|id| self.by_id.get(&id).ok_or(Stop::Done)).transpose()?;
        let mut content = inflate(input, self.budget)?;
        let inflated = content.len();
        if let Some(base) = base {
            content = apply_delta(base, &content, self.budget).ok_or(Stop::Done)?;
        }
        let cost = inflated.max(content.len()) + OVERHEAD_BYTES;
        self.budget = self.budget.checked_sub(cost).ok_or(Stop::Done)?;
        if kind != TAG {
            let id = self.id_of(&content);
            self.id_at_offset.insert(self.next_offset, id.clone());
            self.by_id.insert(id, content);
        }
        Ok(())
    }

    fn id_of(&self, commit: &[u8]) -> String {
        let object = [format!("commit {}\0", commit.len()).as_bytes(), commit].concat();
        if self.id_digits == SHA1_DIGITS {
            hex::encode(sha1::Sha1::digest(object))
        } else {
            hex::encode(sha2::Sha256::digest(object))
        }
    }
}

/// Git reads parents only from the lines that directly follow the tree.
fn parents(commit: &[u8]) -> impl Iterator<Item = &str> {
    commit.split(|byte| *byte == b'\n').skip(1).map_while(|line| {
        str::from_utf8(line.strip_prefix(b"parent ")?).ok().filter(|id| is_id(id))
    })
}

fn byte(input: &mut &[u8]) -> Result<u8, Stop> {
    input.split_off_first().copied().ok_or(Stop::NeedsMore)
}

/// How far back a delta's base is.
fn distance(input: &mut &[u8]) -> Result<usize, Stop> {
    let mut digit = byte(input)?;
    let mut distance = usize::from(digit & 0x7f);
    while digit & 0x80 != 0 {
        digit = byte(input)?;
        let shifted = distance.checked_add(1).and_then(|it| it.checked_mul(0x80));
        distance = shifted.ok_or(Stop::Done)? | usize::from(digit & 0x7f);
    }
    Ok(distance)
}

fn inflate(input: &mut &[u8], max_bytes: usize) -> Result<Vec<u8>, Stop> {
    let mut content = Vec::new();
    let read = ZlibDecoder::new(&mut *input).take(max_bytes as u64 + 1).read_to_end(&mut content);
    // A checksum follows the last object, so none ends with the input.
    if input.is_empty() {
        return Err(Stop::NeedsMore);
    }
    if read.is_err() || content.len() > max_bytes { Err(Stop::Done) } else { Ok(content) }
}

fn apply_delta(base: &[u8], mut delta: &[u8], max_bytes: usize) -> Option<Vec<u8>> {
    // The sizes of the base and of the result.
    for _ in 0..2 {
        while delta.split_off_first()? & 0x80 != 0 {}
    }
    let mut result = Vec::new();
    while let Some(&instruction) = delta.split_off_first() {
        let part = if instruction & 0x80 == 0 {
            delta.split_off(..usize::from(instruction))?
        } else {
            // Each of the low bits says that one byte of the offset or of the size follows.
            let mut bytes = [0; 8];
            for bit in (0..7).filter(|bit| instruction >> bit & 1 != 0) {
                bytes[bit] = *delta.split_off_first()?;
            }
            let fields = u64::from_le_bytes(bytes);
            let (offset, size) = (fields as u32 as usize, (fields >> 32) as usize);
            base.get(offset..)?.get(..if size == 0 { 0x10000 } else { size })?
        };
        if result.len() + part.len() > max_bytes {
            return None;
        }
        result.extend(part);
    }
    Some(result)
}
