//! The calls that the service makes to a guest, and their answers.
//!
//! These are protobuf messages, so that a newer service can talk to an older guest that is still
//! running. Never reuse a tag. A call that fails closes its stream with a [`Fault`].
//!
//! No answer has a repeated field, which could decode to many times its size. A list is sent as one
//! message for each item, and then the stream finishes.

mod execution;
mod fault;
mod files;
mod output;
mod port;
mod project;
mod terminal;

use std::collections::BTreeMap;

pub use execution::*;
pub use fault::*;
pub use files::*;
pub use output::*;
pub use port::*;
pub use project::*;
use prost::{Enumeration, Message, Oneof};
pub use terminal::*;

/// The largest message in either direction: the largest gRPC request, plus a margin for wrapping
/// it.
pub const MAX_MESSAGE: usize = 17 << 20;

/// The first message of every stream.
#[derive(Clone, PartialEq, Message)]
pub struct Request {
    #[prost(
        oneof = "Call",
        tags = "1, 2, 3, 4, 5, 6, 10, 11, 12, 13, 14, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 40, 60, 61, 62, 63, 64"
    )]
    pub call: Option<Call>,
}

/// Each is answered with one `()`, unless it says otherwise.
#[derive(Clone, PartialEq, Oneof)]
pub enum Call {
    /// Answered with [`Boot`].
    #[prost(message, tag = "1")]
    Configure(Settings),
    #[prost(message, tag = "2")]
    Ping(()),
    /// Becomes a byte pipe to `berth_tree::serve`.
    #[prost(message, tag = "3")]
    OpenTree(()),
    /// Answered when a program connects to the proxy, and then becomes a byte pipe to it.
    #[prost(message, tag = "4")]
    AcceptProxyConnection(()),
    #[prost(message, tag = "5")]
    KillAll(()),
    #[prost(message, tag = "6")]
    StopWriters(()),

    /// Answered with [`Update`]s.
    #[prost(message, tag = "10")]
    Execute(Execute),
    /// Cancels the execution with this id.
    #[prost(string, tag = "11")]
    Cancel(String),
    /// Answered with a list of [`Process`].
    #[prost(message, tag = "12")]
    ListProcesses(Page),
    #[prost(message, tag = "13")]
    Signal(Signal),
    #[prost(message, tag = "14")]
    WriteInput(Input),
    /// Answered with [`Condensed`].
    #[prost(message, tag = "19")]
    Condense(Condense),

    /// Answered with [`Content`].
    #[prost(message, tag = "20")]
    Read(Read),
    /// Describes the file at this path. Answered with [`FileInfo`].
    #[prost(string, tag = "21")]
    Stat(String),
    /// Answered with a list of [`FileInfo`].
    #[prost(message, tag = "22")]
    List(List),
    #[prost(message, tag = "23")]
    Move(Move),
    #[prost(message, tag = "24")]
    Remove(Remove),
    /// Answered with a list of [`Hit`].
    #[prost(message, tag = "25")]
    Glob(Search),
    /// Answered with a list of [`Hit`].
    #[prost(message, tag = "26")]
    Grep(Search),
    /// Followed by raw messages, and answered with [`Stored`] once they are finished.
    #[prost(message, tag = "27")]
    Upload(Transfer),
    /// Answered with raw messages. If there are warnings, an empty one and [`Packed`] follow.
    #[prost(message, tag = "28")]
    Download(Transfer),
    /// Answered with a list of [`ProjectFile`].
    #[prost(message, tag = "40")]
    ReadProjectFiles(ProjectSearch),

    /// Followed by [`Keys`]. Answered with [`TerminalInfo`], and then [`TerminalUpdate`]s.
    #[prost(message, tag = "60")]
    AttachTerminal(Attach),
    /// Answered with a list of [`TerminalInfo`].
    #[prost(message, tag = "61")]
    ListTerminals(Page),
    /// Kills the terminal with this id.
    #[prost(string, tag = "62")]
    CloseTerminal(String),
    /// Answered once connected, and then carries raw messages both ways. The service closes its
    /// side by finishing, and the guest with an empty message. The guest finishes once both have.
    #[prost(uint32, tag = "63")]
    ForwardPort(u32),
    /// Answered with a list of [`Listener`].
    #[prost(message, tag = "64")]
    ListPorts(Page),
}

/// How a guest starts the user's programs.
#[derive(Clone, PartialEq, Message)]
pub struct Settings {
    /// Added to the container's own variables.
    #[prost(btree_map = "string, string", tag = "1")]
    pub env: BTreeMap<String, String>,
    /// Offer an HTTP proxy on the container's loopback, and name it in the usual variables.
    #[prost(bool, tag = "2")]
    pub proxy: bool,
    /// The sandbox had an earlier boot, so each interpreter's first result reports a restart.
    #[prost(bool, tag = "3")]
    pub restarted: bool,
    /// Added to `env`. If unset, the guest keeps the secrets that it has, since the service keeps
    /// no copy.
    #[prost(message, optional, tag = "4")]
    pub secrets: Option<Secrets>,
    /// Start no program until this boot has been given secrets.
    #[prost(bool, tag = "5")]
    pub needs_secrets: bool,
    /// A name or uid, and optionally `:` and a group. Empty means the default user. This and the
    /// fields below are read once in each boot.
    #[prost(string, tag = "6")]
    pub user: String,
    /// Empty means the default.
    #[prost(string, tag = "7")]
    pub workdir: String,
    /// Run nothing as uid 0.
    #[prost(bool, tag = "8")]
    pub refuse_root: bool,
    #[prost(enumeration = "Start", tag = "9")]
    pub start: i32,
    /// Set if the proxy adds secrets to some of the sandbox's requests.
    #[prost(message, optional, tag = "10")]
    pub interception: Option<Interception>,
}

/// What programs need in order to reach hosts whose connections the proxy ends.
#[derive(Clone, PartialEq, Message)]
pub struct Interception {
    /// The certificate of the proxy's authority, in PEM.
    #[prost(string, tag = "1")]
    pub authority: String,
    /// Root certificates in PEM, for an image that has none.
    #[prost(string, tag = "2")]
    pub roots: String,
    #[prost(message, repeated, tag = "3")]
    pub hosts: Vec<HostAndPort>,
}

#[derive(Clone, PartialEq, Message)]
pub struct HostAndPort {
    /// A name in lower case, which may start with `*.`, or an address.
    #[prost(string, tag = "1")]
    pub host: String,
    #[prost(uint32, tag = "2")]
    pub port: u32,
}

/// What is new in this boot, and so must be prepared.
#[derive(Clone, Copy, Debug, PartialEq, Enumeration)]
pub enum Start {
    SameContainer = 0,
    NewContainer = 1,
    /// The container and its volumes.
    NewFiles = 2,
}

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct Secrets {
    #[prost(btree_map = "string, string", tag = "1")]
    pub env: BTreeMap<String, String>,
}

impl std::fmt::Debug for Secrets {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_set().entries(self.env.keys()).finish()
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct Boot {
    /// Different for each start of the guest.
    #[prost(string, tag = "1")]
    pub id: String,
    /// Whether the guest reads [`Settings::secrets`]. One that 0.1.0 started does not.
    #[prost(bool, tag = "2")]
    pub takes_secrets: bool,
    /// Whether the guest reads [`Program::cwd`]. An older one would run in the wrong directory.
    #[prost(bool, tag = "3")]
    pub takes_cwd: bool,
    /// Unset by an older guest, which has the default user and work folder, saves only its volumes,
    /// and cannot run a [`Job::OneShot`].
    #[prost(message, optional, tag = "4")]
    pub layout: Option<Layout>,
    /// Whether the guest reads [`Program::tty`].
    #[prost(bool, tag = "10")]
    pub takes_tty: bool,
}

/// Where a sandbox's files are. The paths have no symbolic links in them.
#[derive(Clone, PartialEq, Message)]
pub struct Layout {
    #[prost(string, tag = "1")]
    pub workdir: String,
    #[prost(string, tag = "2")]
    pub home: String,
    /// Whether the work folder had anything in it when the boot began.
    #[prost(bool, tag = "3")]
    pub has_work: bool,
    /// The image's own volumes, separated by NULs. They go with the container.
    #[prost(bytes, tag = "4")]
    pub image_volumes: Vec<u8>,
}

/// Selects up to `size` items whose names sort after `after`.
#[derive(Clone, PartialEq, Message)]
pub struct Page {
    #[prost(string, tag = "1")]
    pub after: String,
    #[prost(uint32, tag = "2")]
    pub size: u32,
}
