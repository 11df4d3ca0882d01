//! Tracks files that have no record but are in use: those of spares, builds and creates in
//! progress. The sweep leaves held files and their containers alone.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::ids::FilesId;

#[derive(Clone, Default)]
pub struct Holds(Arc<Mutex<BTreeSet<FilesId>>>);

/// Protects `files` from the sweep until it is dropped.
pub struct Hold {
    pub files: FilesId,
    holds: Holds,
}

impl Holds {
    /// Generates a new id and holds it.
    pub fn hold_new(&self) -> Hold {
        let files = FilesId::generate();
        self.0.lock().insert(files);
        Hold { files, holds: self.clone() }
    }

    pub fn all(&self) -> BTreeSet<FilesId> {
        self.0.lock().clone()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.holds.0.lock().remove(&self.files);
    }
}
