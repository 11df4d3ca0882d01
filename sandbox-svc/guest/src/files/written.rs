//! A record, of bounded size, of the files that an upload wrote.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use berth_wire::message::{MAX_REPLACED_PATHS, MAX_STORED_BYTES, MAX_STORED_PATHS, Stored};

/// When there are too many paths, the deepest are replaced by their folders, so every file stays
/// covered.
#[derive(Default)]
pub struct Written {
    /// Each path and its digest, which is empty if it has none.
    paths: BTreeMap<String, String>,
    bytes: usize,
    /// How many components of a path are kept, once that has had to be limited.
    depth: Option<usize>,
    replaced_paths: Vec<String>,
    replaced_count: i64,
}

impl Written {
    pub fn add(&mut self, path: &Path, digest: String) {
        self.insert(path, digest);
        while self.paths.len() > MAX_STORED_PATHS || self.bytes > MAX_STORED_BYTES {
            let paths = std::mem::take(&mut self.paths);
            let deepest = paths.keys().map(|path| Path::new(path).iter().count()).max();
            self.depth = deepest.map(|depth| depth - 1);
            self.bytes = 0;
            for (path, digest) in paths {
                self.insert(path.as_ref(), digest);
            }
        }
    }

    /// Records that the file had different content before.
    pub fn replaced(&mut self, path: &Path) {
        self.replaced_count += 1;
        if self.replaced_paths.len() < MAX_REPLACED_PATHS {
            self.replaced_paths.push(path.to_string_lossy().into_owned());
        }
    }

    pub fn digest(&self, path: &Path) -> String {
        self.paths.get(&*path.to_string_lossy()).cloned().unwrap_or_default()
    }

    fn insert(&mut self, path: &Path, digest: String) {
        let kept: PathBuf = path.iter().take(self.depth.unwrap_or(usize::MAX)).collect();
        let digest = if kept == path { digest } else { String::new() };
        let kept = kept.to_string_lossy().into_owned();
        let bytes = kept.len() + 1;
        if self.paths.insert(kept, digest).is_none() {
            self.bytes += bytes;
        }
    }
}

impl From<Written> for Stored {
    fn from(written: Written) -> Self {
        let (paths, digests): (Vec<_>, Vec<_>) = written.paths.into_iter().unzip();
        Self {
            paths: paths.join("\0"),
            digests: digests.join("\0"),
            replaced_paths: written.replaced_paths.join("\0"),
            replaced_count: written.replaced_count,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_many_paths_are_replaced_by_their_folders() {
        let mut written = Written::default();
        written.add("/workspace/top".as_ref(), "top's".into());
        for n in 0..3 * MAX_STORED_PATHS {
            written.add(format!("/workspace/many/{}/{n}", n % 2).as_ref(), n.to_string());
        }
        let expected = ["/workspace/many/0", "/workspace/many/1", "/workspace/top"];
        assert_eq!(Vec::from_iter(written.paths.keys()), expected);
        assert_eq!(Vec::from_iter(written.paths.values()), ["", "", "top's"]);
    }
}
