//! Containers and volumes that have no record and are wanted all the same: spares, builds, and
//! creates under way. The sweep leaves them alone.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::ids::FilesId;

#[derive(Clone, Default)]
pub struct Holds(Arc<Mutex<BTreeSet<FilesId>>>);

/// Lasts until it is dropped.
pub struct Hold {
    pub files: FilesId,
    holds: Holds,
}

impl Holds {
    pub fn mint(&self) -> Hold {
        let files = FilesId::mint();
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
