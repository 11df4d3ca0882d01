//! Reads and writes a sandbox's files, for snapshots and for measuring disk use. Those are all that
//! is in its [`VOLUMES`], and whatever has changed in the container's [`Layer`] over the image.
//!
//! [`serve`] runs in the guest and answers the [`Request`]s of the service, which has no other
//! access to the container's files. It runs as root, so that a file of mode 000 is saved like any
//! other. For that reason it never follows a link that the user could have made.

mod attributes;
mod frames;
mod holes;
mod layer;
mod mounts;
mod open;
mod pause;
mod processes;
mod read;
mod usage;
mod walk;
mod write;

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

use prost::Message;

pub use frames::{Entry, Keep, Kind, Owner, Prune, Reply, ReplyFrame, Request, RequestFrame, Scan};
pub use layer::Layer;
pub use mounts::image_volumes;
pub use processes::{ProcessStat, as_owner_of, list_processes};

/// The directories that outlive a container, and that a snapshot holds whole.
pub const VOLUMES: [&str; 2] = ["/workspace", "/home/user"];

/// Where ordinary images let any user write.
pub const TEMPORARY_FOLDERS: [&str; 3] = ["/tmp", "/var/tmp", "/run/lock"];

/// The guest's own files. No snapshot holds them.
pub const GUEST_FOLDER: &str = "/.berth";

/// The most file content that one frame carries.
pub const MAX_DATA_BYTES: usize = 128 * 1024;

/// The largest frame. Each is preceded by its length, as four bytes in network order.
pub const MAX_FRAME_BYTES: usize = MAX_DATA_BYTES + 1024;

/// The longest path, which is three times what the kernel accepts in one call. With a higher limit,
/// one runaway chain of folders could fill a whole listing.
pub const MAX_PATH_BYTES: usize = 3 * 4096;

/// How many of the paths that were left out are named.
pub const MAX_LEFT_OUT: usize = 20;

/// The unit of `st_blocks`.
const BLOCK_BYTES: u64 = 512;

/// Whether `path` is `folder` or is inside it. Both are absolute and normalized.
pub fn is_within(path: &[u8], folder: &[u8]) -> bool {
    path.strip_prefix(folder)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with(b"/") || folder == b"/")
}

pub fn is_in_volumes(path: &[u8]) -> bool {
    VOLUMES.iter().any(|volume| is_within(path, volume.as_bytes()))
}

/// Answers requests in order until the input ends.
///
/// After a request fails, the rest are read and discarded. Otherwise a service that is still
/// writing would block, and never read the error.
pub fn serve(layer: &Layer, user: Owner, input: impl Read, output: impl Write) -> io::Result<()> {
    let mut input = BufReader::with_capacity(MAX_DATA_BYTES, input);
    let mut replies = Replies(BufWriter::with_capacity(MAX_DATA_BYTES / 2, output));
    if let Err(error) = answer_all(layer, user, &mut input, &mut replies) {
        replies.send(Reply::Failed(error.to_string()))?;
        replies.0.flush()?;
        io::copy(&mut input, &mut io::sink())?;
    }
    Ok(())
}

fn answer_all(
    layer: &Layer,
    user: Owner,
    input: &mut BufReader<impl Read>,
    out: &mut Replies<impl Write>,
) -> io::Result<()> {
    let mut parents = open::Parents::default();
    let mut writer = write::Writer::new(user);
    let mut remover = write::Remover::default();
    let mut pause = None;
    while let Some(request) = receive(input)? {
        match request {
            Request::Scan(scan) => read::scan(layer, user, &scan, out)?,
            Request::Read(path) => read::file(&mut parents, user, &path, out).map_err(at(&path))?,
            Request::Remove(path) => remover.remove(&mut parents, &path).map_err(at(&path))?,
            Request::Keep(keep) => remover.keep(keep),
            Request::Prune(prune) => {
                remover.prune(&mut parents, &prune).map_err(at(&prune.path))?
            }
            Request::Put(entry) => writer.put(&mut parents, &entry).map_err(at(&entry.path))?,
            Request::Data(data) => writer.append(&data)?,
            Request::Hole(length) => writer.skip(length)?,
            Request::Space(()) => out.send(Reply::Space(usage::bytes_free()?))?,
            Request::Usage(()) => out.send(Reply::Usage(usage::bytes_used(layer)?))?,
            Request::Pause(()) => {
                drop(pause.take());
                pause = Some(pause::Pause::begin()?);
            }
            Request::Resume(()) => drop(pause.take()),
        }
        if input.buffer().is_empty() {
            out.0.flush()?;
        }
    }
    out.0.flush()
}

fn receive(input: &mut impl BufRead) -> io::Result<Option<Request>> {
    if input.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    input.read_exact(&mut frame)?;
    Ok(RequestFrame::decode(prost::bytes::Bytes::from(frame))?.request)
}

struct Replies<W: Write>(BufWriter<W>);

impl<W: Write> Replies<W> {
    fn send(&mut self, reply: Reply) -> io::Result<()> {
        let frame = ReplyFrame { reply: Some(reply) }.encode_to_vec();
        self.0.write_all(&(frame.len() as u32).to_be_bytes())?;
        self.0.write_all(&frame)
    }
}

/// Adds the path to an error's message.
fn at(path: &[u8]) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), describe_error(path, error))
}

fn describe_error(path: &[u8], cause: impl Display) -> String {
    format!("{}: {cause}", String::from_utf8_lossy(&path[..path.len().min(200)]))
}
