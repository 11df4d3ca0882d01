//! File operations. They run on threads that have the permissions of the sandbox's user, so the
//! kernel decides what each may access, and the user owns what they create.

mod content;
mod draft;
mod entries;
mod search;
mod text;
mod transfer;
mod unpack;
mod written;

use std::io;
use std::path::Path;

use berth_wire::message::Fault;
pub use content::{add, open, read, write};
pub use entries::{list, remove, rename, stat};
pub use search::{glob, grep};
pub use text::edit;
pub use transfer::{download, upload};

/// Adds the path to an I/O error.
trait At<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T, Fault>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T, Fault> {
        self.map_err(|error| Fault::io(path.as_ref().display(), &error))
    }
}
