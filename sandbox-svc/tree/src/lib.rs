//! Reads and writes a sandbox's whole file tree, for snapshots and for measuring disk use.
//!
//! [`serve`] runs in the guest and answers the [`Request`]s of the service, which has no other
//! access to the container's files. It runs as root, so that a file of mode 000 is saved like any
//! other. For that reason it never follows a link that the user could have made.

mod frames;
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

pub use frames::{Entry, Kind, Reply, ReplyFrame, Request, RequestFrame};
pub use processes::{ProcessStat, list_processes};

/// The directories that outlive a container, and that a snapshot holds.
pub const ROOTS: [&str; 2] = ["/workspace", "/home/user"];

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

/// The user and group that own a sandbox's files.
const OWNER: u32 = 1000;

/// Answers requests in order until the input ends.
///
/// After a request fails, the rest are read and discarded. Otherwise a service that is still
/// writing would block, and never read the error.
pub fn serve(input: impl Read, output: impl Write) -> io::Result<()> {
    let mut input = BufReader::with_capacity(MAX_DATA_BYTES, input);
    let mut replies = Replies(BufWriter::with_capacity(MAX_DATA_BYTES / 2, output));
    if let Err(error) = answer_all(&mut input, &mut replies) {
        replies.send(Reply::Failed(error.to_string()))?;
        replies.0.flush()?;
        io::copy(&mut input, &mut io::sink())?;
    }
    Ok(())
}

fn answer_all(input: &mut BufReader<impl Read>, out: &mut Replies<impl Write>) -> io::Result<()> {
    let mut parents = open::Parents::default();
    let mut writer = write::Writer::default();
    let mut pause = None;
    while let Some(request) = receive(input)? {
        match request {
            Request::Scan(()) => read::scan(out)?,
            Request::Read(path) => read::file(&mut parents, &path, out).map_err(at(&path))?,
            Request::Remove(path) => write::remove(&mut parents, &path).map_err(at(&path))?,
            Request::Put(entry) => writer.put(&mut parents, &entry).map_err(at(&entry.path))?,
            Request::Data(data) => writer.append(&data)?,
            Request::Hole(length) => writer.skip(length)?,
            Request::Space(()) => out.send(Reply::Space(usage::bytes_free()?))?,
            Request::Usage(()) => out.send(Reply::Usage(usage::bytes_used()?))?,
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
