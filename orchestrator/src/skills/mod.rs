//! Skills: checking an uploaded one, finding those that a tenant has, and pinning their versions to
//! a new session.

pub mod admission;
mod archive;
mod bundle;
mod library;
mod manifest;
mod pinning;
pub mod requirements;

pub use self::bundle::{Bundle, BundleError, Contents, zip};
pub use self::library::{Library, SkillDeleted, built_in};
pub use self::pinning::{MAX_MERGED_BYTES, MAX_SKILLS, PinError, PinRefusal, Pinner};
