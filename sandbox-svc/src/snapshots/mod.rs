//! Snapshots of a sandbox's files, in a directory or an S3 bucket. A snapshot holds the volumes
//! whole, and the container's *layer*: what has changed since the image.
//!
//! Files are split into *chunks*, identified by their hash. A snapshot stores only the chunks that
//! its *baseline* lacks. The baseline is the snapshot last taken of the sandbox or restored into
//! it. New chunks are gathered into *packs*, so thousands of small files cost a few writes. The
//! listing of files is stored the same way, in *pages*, so an unchanged part of it costs nothing
//! either. The *root* object is written last, and a snapshot exists only once that has happened.

mod backlog;
mod baseline;
mod capture;
mod check;
mod collect;
mod commit;
mod compare;
mod compose;
mod delete;
mod erase;
mod error;
mod extents;
mod format;
mod in_flight;
mod listing;
mod memory;
mod notes;
mod origin;
mod packs;
mod reserve;
mod restore;
mod save;
mod scan;
mod store;

pub use backlog::Selector;
pub use baseline::Baseline;
pub use check::Contents;
pub use collect::Scope;
pub use compare::{CompareError, Comparison};
pub use compose::Composition;
use error::Result;
pub use error::{Damage, FilesProblem, SnapshotError};
pub use format::Root;
pub use in_flight::CopyHandle;
pub use origin::Origin;
pub use restore::{RestoreOptions, Restored};
pub use save::{Extent, SaveOptions, SaveRequest, fail_if_left_out};
pub use store::{Location, PRIVATE, Store};
