//! A bounded account of the paths that an upload wrote.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use berth_wire::message::{MAX_STORED_BYTES, MAX_STORED_PATHS, Stored};

/// When there are too many, the deepest give way to their folders, so every path stays covered.
#[derive(Default)]
pub struct Written {
    paths: BTreeSet<String>,
    bytes: usize,
    /// How many components a path keeps, once there has been a need to limit that.
    depth: Option<usize>,
}

impl Written {
    pub fn add(&mut self, path: &Path) {
        self.insert(path);
        while self.paths.len() > MAX_STORED_PATHS || self.bytes > MAX_STORED_BYTES {
            let paths = std::mem::take(&mut self.paths);
            let deepest = paths.iter().map(|path| Path::new(path).iter().count()).max();
            self.depth = deepest.map(|depth| depth - 1);
            self.bytes = 0;
            for path in paths {
                self.insert(path.as_ref());
            }
        }
    }

    fn insert(&mut self, path: &Path) {
        let kept: PathBuf = path.iter().take(self.depth.unwrap_or(usize::MAX)).collect();
        let kept = kept.to_string_lossy().into_owned();
        let bytes = kept.len() + 1;
        if self.paths.insert(kept) {
            self.bytes += bytes;
        }
    }
}

impl From<Written> for Stored {
    fn from(written: Written) -> Self {
        Self { paths: Vec::from_iter(written.paths).join("\0") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_many_paths_give_way_to_their_folders() {
        let mut written = Written::default();
        written.add("/workspace/top".as_ref());
        for n in 0..3 * MAX_STORED_PATHS {
            written.add(format!("/workspace/many/{}/{n}", n % 2).as_ref());
        }
        let expected = ["/workspace/many/0", "/workspace/many/1", "/workspace/top"];
        assert_eq!(Vec::from_iter(written.paths), expected);
    }
}
