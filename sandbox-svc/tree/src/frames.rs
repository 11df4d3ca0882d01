//! The requests and replies that the service and the guest exchange about the file tree.

use prost::bytes::Bytes;
use prost::{Enumeration, Message, Oneof};

#[derive(Clone, PartialEq, Message)]
pub struct RequestFrame {
    #[prost(oneof = "Request", tags = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12")]
    pub request: Option<Request>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Request {
    /// Answered by an `Entry` or `LeftOut` for everything in the volumes and each change in the
    /// layer, in any order, and then `End`. `Missed` may come before `End`.
    #[prost(message, tag = "1")]
    Scan(Scan),
    /// Answered by the file's `Entry`, its `Data` and `Hole`s, and `End`; or by `End` alone if the
    /// file no longer exists. `LeftOut` may end the answer at any point.
    #[prost(bytes, tag = "2")]
    Read(Vec<u8>),
    /// Removes a file, a link or a directory. Not answered.
    #[prost(bytes, tag = "3")]
    Remove(Vec<u8>),
    /// Creates the entry, or gives a directory that exists its metadata. A file's content
    /// follows as `Data` and `Hole`s, unless it is a hard link. Not answered.
    #[prost(message, tag = "4")]
    Put(Entry),
    #[prost(bytes = "bytes", tag = "5")]
    Data(Bytes),
    /// Answered by `Space`.
    #[prost(message, tag = "6")]
    Space(()),
    /// Answered by `Usage`.
    #[prost(message, tag = "7")]
    Usage(()),
    #[prost(uint64, tag = "8")]
    Hole(u64),
    /// Stops the user's processes until `Resume`, a failure or the end of the input. Not answered.
    #[prost(message, tag = "9")]
    Pause(()),
    #[prost(message, tag = "10")]
    Resume(()),
    /// Spares a name in the next `Prune`. Not answered.
    #[prost(message, tag = "11")]
    Keep(Keep),
    /// Removes everything else from a directory. Not answered.
    #[prost(message, tag = "12")]
    Prune(Prune),
}

#[derive(Clone, PartialEq, Message)]
pub struct Scan {
    /// A directory to list in full, even where it is as the image has it.
    #[prost(bytes, optional, tag = "1")]
    pub whole: Option<Vec<u8>>,
    /// List only what goes with the container.
    #[prost(bool, tag = "2")]
    pub skip_volumes: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Keep {
    #[prost(bytes, tag = "1")]
    pub name: Vec<u8>,
    #[prost(bool, tag = "2")]
    pub is_inherited: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Prune {
    #[prost(bytes, tag = "1")]
    pub path: Vec<u8>,
    /// The image was built again. If an inherited name is missing, the directory came out
    /// differently, so nothing is removed: an unknown name may be the missing one's newer version.
    #[prost(bool, tag = "2")]
    pub is_rebuilt: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct ReplyFrame {
    #[prost(oneof = "Reply", tags = "1, 2, 3, 4, 5, 6, 7, 8, 9")]
    pub reply: Option<Reply>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Reply {
    #[prost(message, tag = "1")]
    Entry(Entry),
    #[prost(bytes = "bytes", tag = "2")]
    Data(Bytes),
    #[prost(message, tag = "3")]
    End(()),
    /// The bytes free on the file system that holds the workspace.
    #[prost(uint64, tag = "4")]
    Space(u64),
    /// The bytes of disk that the user's files take up.
    #[prost(uint64, tag = "5")]
    Usage(u64),
    /// Why a request failed. Nothing follows.
    #[prost(string, tag = "6")]
    Failed(String),
    /// This many bytes of the file are zeros that take no disk.
    #[prost(uint64, tag = "7")]
    Hole(u64),
    /// A path that cannot be read, and why.
    #[prost(string, tag = "8")]
    LeftOut(String),
    /// Names changed during the scan, so a file that was only moved may be missing from it.
    #[prost(message, tag = "9")]
    Missed(()),
}

/// One path in a listing. Snapshots store this message, so its tags are permanent.
#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    /// Absolute, and not necessarily UTF-8.
    #[prost(bytes, tag = "1")]
    pub path: Vec<u8>,
    #[prost(enumeration = "Kind", tag = "2")]
    pub kind: i32,
    /// The permission bits.
    #[prost(uint32, tag = "3")]
    pub mode: u32,
    /// A file's length.
    #[prost(uint64, tag = "4")]
    pub size: u64,
    /// Nanoseconds since 1970.
    #[prost(int64, tag = "5")]
    pub modified: i64,
    /// Where a symbolic link points. For a stored file that is a hard link, its first name.
    #[prost(bytes, tag = "6")]
    pub target: Vec<u8>,
    /// A number that changes whenever a file is written or replaced, even if its size and
    /// modification time are restored. Zero if the file changed too recently to guarantee that.
    #[prost(fixed64, tag = "7")]
    pub version: u64,
    /// The bytes of disk that it takes. Unset by an older guest, which supports neither holes nor
    /// hard links.
    #[prost(uint64, optional, tag = "8")]
    pub allocated: Option<u64>,
    /// The same for all names of a file that has several, and otherwise zero.
    #[prost(fixed64, tag = "9")]
    pub inode: u64,
    /// Unset for the sandbox's user and group within the volumes, so that those files can be
    /// restored for any user.
    #[prost(message, optional, tag = "10")]
    pub owner: Option<Owner>,
    /// The extended attributes, encoded. A scan has them only for directories and pipes.
    #[prost(bytes, tag = "11")]
    pub attributes: Vec<u8>,
    /// It is a temporary folder that is empty in the image, so emptying it undoes every change.
    #[prost(bool, tag = "12")]
    pub was_empty: bool,
    /// It is a directory that must exist, but whose unlisted names are inherited. Or it is an
    /// inherited name that the image may lack.
    #[prost(bool, tag = "13")]
    pub is_partial: bool,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Owner {
    #[prost(uint32, tag = "1")]
    pub uid: u32,
    #[prost(uint32, tag = "2")]
    pub gid: u32,
}

impl Owner {
    pub const ROOT: Self = Self { uid: 0, gid: 0 };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub enum Kind {
    File = 0,
    /// Every name in it is listed, so any other that the image has there was deleted.
    Directory = 1,
    Link = 2,
    /// As the image has it, except for what is listed below it. A path with no listed ancestor is
    /// inherited too.
    Inherited = 3,
    Pipe = 4,
}
