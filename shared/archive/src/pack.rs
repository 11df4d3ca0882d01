//! Packs files that other programs may be changing.
//!
//! A file that grows, shrinks, vanishes or cannot be read is reported, and does not affect the
//! other files.
//!
//! A tar entry's size is written before its content. A small file is read first, so the two always
//! agree. A large file is streamed. If it ends early, its entry is padded with zeros and followed
//! by a second entry of the same name, made from a temporary copy. Tar readers keep the later
//! entry.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::libc;
use tar::{Builder, Header};

use crate::Report;

const MAX_BUFFERED_BYTES: u64 = 1 << 20;

/// Writes an archive whose top entry is `root` under the name `top`. Links are not followed.
///
/// `wanted` is called depth first with each path below `root` and whether it is a folder. Nothing
/// is read below a folder that it rejects. After an error the archive has no end marker.
pub fn pack(
    root: &Path,
    top: &Path,
    output: impl Write,
    wanted: impl FnMut(&Path, bool) -> io::Result<bool>,
) -> io::Result<Report> {
    pack_opened(root, top, output, wanted, open)
}

/// Like [`pack`], but a file or folder without read permission is packed as an empty one, also
/// without read permission.
pub fn pack_with_blanks(root: &Path, top: &Path, output: impl Write) -> io::Result<Report> {
    pack_opened(root, top, output, |_, _| Ok(true), open_or_blank)
}

fn pack_opened(
    root: &Path,
    top: &Path,
    output: impl Write,
    wanted: impl FnMut(&Path, bool) -> io::Result<bool>,
    open: Open,
) -> io::Result<Report> {
    let archive = Builder::new(Output { to: output, failed: false });
    let mut packer = Packer { archive, report: Report::default(), open };
    if let Err(error) = packer.tree(root, top, wanted) {
        packer.archive.get_mut().failed = true;
        return Err(error);
    }
    packer.archive.into_inner()?.flush()?;
    Ok(packer.report)
}

type Open = fn(&Path) -> io::Result<(Metadata, Opened)>;

struct Packer<W: Write> {
    open: Open,
    archive: Builder<Output<W>>,
    report: Report,
}

/// What was read from a path before any of its entry is written.
enum Opened {
    /// Holds the folder's children, sorted by name.
    Folder(Vec<fs::DirEntry>),
    Link(PathBuf),
    Small(File, Vec<u8>),
    Large(File),
    Blank,
}

impl<W: Write> Packer<W> {
    fn tree(
        &mut self,
        root: &Path,
        top: &Path,
        mut wanted: impl FnMut(&Path, bool) -> io::Result<bool>,
    ) -> io::Result<()> {
        let children = self.append(root, top, (self.open)(root)?)?;
        let mut folders = vec![(top.to_owned(), children.into_iter())];
        while let Some((folder, children)) = folders.last_mut() {
            let Some(child) = children.next() else {
                folders.pop();
                continue;
            };
            let (path, name) = (child.path(), folder.join(child.file_name()));
            if !wanted(&path, child.file_type().is_ok_and(|kind| kind.is_dir()))? {
                continue;
            }
            match (self.open)(&path) {
                Ok(opened) => {
                    let children = self.append(&path, &name, opened)?;
                    folders.push((name, children.into_iter()));
                }
                Err(error) => self.report.left_out(&path, &error),
            }
        }
        Ok(())
    }

    /// Returns the children of a folder.
    fn append(
        &mut self,
        path: &Path,
        name: &Path,
        (metadata, opened): (Metadata, Opened),
    ) -> io::Result<Vec<fs::DirEntry>> {
        let mut header = Header::new_gnu();
        header.set_metadata(&metadata);
        match opened {
            Opened::Folder(children) => {
                self.archive.append_data(&mut header, name, io::empty())?;
                return Ok(children);
            }
            Opened::Blank => {
                header.set_size(0);
                header.set_mode(metadata.mode() & 0o333);
                self.archive.append_data(&mut header, name, io::empty())?;
            }
            Opened::Link(target) => self.archive.append_link(&mut header, name, target)?,
            Opened::Small(file, content) => {
                self.report.check_unchanged(path, &file, &metadata);
                header.set_size(content.len() as u64);
                self.archive.append_data(&mut header, name, &content[..])?;
            }
            Opened::Large(file) => {
                let mut content = (&file).take(metadata.len());
                let padded = (&mut content).chain(io::repeat(0)).take(metadata.len());
                self.archive.append_data(&mut header, name, padded).map_err(with_path(path))?;
                if content.limit() == 0 {
                    self.report.check_unchanged(path, &file, &metadata);
                } else {
                    self.append_again(name, &file, metadata.len()).map_err(with_path(path))?;
                    self.report.changed(path);
                }
            }
        }
        Ok(Vec::new())
    }

    fn append_again(&mut self, name: &Path, mut file: &File, max_bytes: u64) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_metadata(&file.metadata()?);
        let mut copy = tempfile::tempfile()?;
        file.rewind()?;
        header.set_size(io::copy(&mut file.take(max_bytes), &mut copy)?);
        copy.rewind()?;
        self.archive.append_data(&mut header, name, copy)
    }
}

fn open(path: &Path) -> io::Result<(Metadata, Opened)> {
    let special = || io::Error::new(ErrorKind::Unsupported, "it is a pipe, socket or device");
    let metadata = path.symlink_metadata()?;
    if metadata.is_dir() {
        let mut children = fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()?;
        children.sort_by_cached_key(fs::DirEntry::file_name);
        return Ok((metadata, Opened::Folder(children)));
    }
    if metadata.is_symlink() {
        return Ok((metadata, Opened::Link(path.read_link()?)));
    }
    if !metadata.is_file() {
        return Err(special());
    }
    // The path may have been replaced since the check above.
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(special());
    }
    if metadata.len() > MAX_BUFFERED_BYTES {
        return Ok((metadata, Opened::Large(file)));
    }
    let mut content = Vec::with_capacity(metadata.len() as usize);
    (&file).take(MAX_BUFFERED_BYTES).read_to_end(&mut content)?;
    Ok((metadata, Opened::Small(file, content)))
}

fn open_or_blank(path: &Path) -> io::Result<(Metadata, Opened)> {
    let opened = open(path).and_then(|(metadata, opened)| {
        // Without execute permission a folder can be listed, but its children cannot be read.
        if metadata.is_dir() {
            path.join(".").metadata()?;
        }
        Ok((metadata, opened))
    });
    match opened {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            Ok((path.symlink_metadata()?, Opened::Blank))
        }
        opened => opened,
    }
}

fn with_path(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// Blocks writes after a failure. A dropped [`Builder`] writes the end marker, which would make a
/// failed archive look complete.
struct Output<W> {
    to: W,
    failed: bool,
}

impl<W: Write> Write for Output<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.failed { Err(ErrorKind::BrokenPipe.into()) } else { self.to.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.to.flush()
    }
}

#[cfg(test)]
mod tests;
