//! Sets of byte ranges within packs, with union, difference and intersection. The collector uses
//! them to work out which data is unused.

use std::collections::BTreeMap;
use std::ops::Range;

use prost::Message;

use super::format::Chunk;

#[derive(Clone, PartialEq, Message)]
pub struct Extents {
    /// A pack with no ranges has no entry.
    #[prost(btree_map = "fixed64, message", tag = "1")]
    packs: BTreeMap<u64, Ranges>,
}

#[derive(Clone, PartialEq, Message)]
struct Ranges {
    /// Alternating starts and ends, strictly increasing.
    #[prost(uint32, repeated, tag = "1")]
    bounds: Vec<u32>,
}

const WHOLE: [u32; 2] = [0, u32::MAX];

impl Extents {
    pub fn whole(packs: impl IntoIterator<Item = u64>) -> Self {
        Self {
            packs: packs.into_iter().map(|pack| (pack, Ranges { bounds: WHOLE.into() })).collect(),
        }
    }

    pub fn of_chunks<'a>(chunks: impl IntoIterator<Item = &'a Chunk>) -> Self {
        let spans = chunks.into_iter().filter(|chunk| chunk.length > 0);
        let mut spans: Vec<_> =
            spans.map(|chunk| (chunk.pack, chunk.offset, chunk.end() as u32)).collect();
        spans.sort_unstable();
        let mut packs = BTreeMap::<u64, Ranges>::new();
        for (pack, start, end) in spans {
            let bounds = &mut packs.entry(pack).or_default().bounds;
            match bounds.last_mut() {
                Some(last) if start <= *last => *last = end.max(*last),
                _ => bounds.extend([start, end]),
            }
        }
        Self { packs }
    }

    pub fn is_empty(&self) -> bool {
        self.packs.is_empty()
    }

    pub fn packs(&self) -> impl Iterator<Item = u64> {
        self.packs.keys().copied()
    }

    pub fn touches(&self, pack: u64) -> bool {
        self.packs.contains_key(&pack)
    }

    pub fn has_all_of(&self, pack: u64) -> bool {
        self.bounds(pack) == WHOLE
    }

    pub fn ranges(&self, pack: u64) -> impl Iterator<Item = Range<u32>> {
        self.bounds(pack).chunks_exact(2).map(|bounds| bounds[0]..bounds[1])
    }

    pub fn add(&mut self, other: &Self) {
        for (pack, theirs) in &other.packs {
            let bounds = combine(self.bounds(*pack), &theirs.bounds, |a, b| a || b);
            self.packs.insert(*pack, Ranges { bounds });
        }
    }

    pub fn without(&self, other: &Self) -> Self {
        self.filter(other, |ours, theirs| ours && !theirs)
    }

    pub fn within(&self, other: &Self) -> Self {
        self.filter(other, |ours, theirs| ours && theirs)
    }

    fn filter(&self, other: &Self, keep: fn(bool, bool) -> bool) -> Self {
        let packs = self.packs.iter().map(|(pack, ours)| {
            (*pack, Ranges { bounds: combine(&ours.bounds, other.bounds(*pack), keep) })
        });
        Self { packs: packs.filter(|(_, ranges)| !ranges.bounds.is_empty()).collect() }
    }

    fn bounds(&self, pack: u64) -> &[u32] {
        self.packs.get(&pack).map_or(&[], |ranges| &ranges.bounds)
    }
}

/// A position is inside a set when an odd number of its bounds have been passed.
fn combine(a: &[u32], b: &[u32], keep: fn(bool, bool) -> bool) -> Vec<u32> {
    let mut passed_a = 0;
    let mut passed_b = 0;
    let mut bounds = Vec::new();
    while let Some(&next) = a.get(passed_a).into_iter().chain(b.get(passed_b)).min() {
        passed_a += usize::from(a.get(passed_a) == Some(&next));
        passed_b += usize::from(b.get(passed_b) == Some(&next));
        if keep(passed_a % 2 == 1, passed_b % 2 == 1) != (bounds.len() % 2 == 1) {
            bounds.push(next);
        }
    }
    bounds
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes of pack 1 whose bits are set.
    fn of_bits(bits: u32) -> Extents {
        let byte = |offset| Chunk { pack: 1, offset, length: 1, ..Default::default() };
        Extents::of_chunks(&Vec::from_iter((0..6).filter(|bit| (bits >> bit) & 1 == 1).map(byte)))
    }

    #[test]
    fn extents_behave_as_sets_of_bytes() {
        for (a, b) in (0..64).flat_map(|a| (0..64).map(move |b| (a, b))) {
            let mut both = of_bits(a);
            both.add(&of_bits(b));
            assert_eq!(both, of_bits(a | b));
            assert_eq!(of_bits(a).without(&of_bits(b)), of_bits(a & !b));
            assert_eq!(of_bits(a).within(&of_bits(b)), of_bits(a & b));
        }
    }
}
