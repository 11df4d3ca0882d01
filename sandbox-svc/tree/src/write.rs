//! Recreates saved entries, owned by the sandbox's user.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use crate::open::Parents;
use crate::{Entry, Kind, OWNER, at};

const USER: Option<Uid> = Some(Uid::from_raw_unchecked(OWNER));
const GROUP: Option<Gid> = Some(Gid::from_raw_unchecked(OWNER));

pub fn remove(parents: &mut Parents, path: &[u8]) -> io::Result<()> {
    let (parent, name) = parents.of(path)?;
    match fs::unlinkat(parent, name, AtFlags::empty()) {
        // A scan leaves out sockets and pipes, so the directory may not be empty yet.
        Err(Errno::ISDIR) => {
            // Go through the open parent, since the full path may be too long for the kernel.
            let parent = format!("/proc/self/fd/{}", parent.as_raw_fd());
            std::fs::remove_dir_all(Path::new(&parent).join(OsStr::from_bytes(name)))
        }
        Err(Errno::NOENT) => Ok(()),
        removed => Ok(removed?),
    }
}

/// Holds the file whose content is still arriving.
#[derive(Default)]
pub struct Writer(Option<Unfinished>);

struct Unfinished {
    file: File,
    entry: Entry,
    written: u64,
}

impl Writer {
    pub fn put(&mut self, parents: &mut Parents, entry: &Entry) -> io::Result<()> {
        let (parent, name) = parents.of(&entry.path)?;
        let flags = OFlags::NOFOLLOW | OFlags::CLOEXEC;
        // Remove anything but a directory that has this name, such as a socket or pipe that the
        // scan left out.
        let _ = fs::unlinkat(parent, name, AtFlags::empty());
        match entry.kind() {
            Kind::Directory => {
                match fs::mkdirat(parent, name, Mode::RWXU) {
                    Err(Errno::EXIST) => {}
                    made => made?,
                }
                finish(fs::openat(parent, name, flags | OFlags::DIRECTORY, Mode::empty())?, entry)
            }
            Kind::Link => {
                fs::symlinkat(&entry.target[..], parent, name)?;
                fs::chownat(parent, name, USER, GROUP, AtFlags::SYMLINK_NOFOLLOW)?;
                Ok(fs::utimensat(parent, name, &times(entry), AtFlags::SYMLINK_NOFOLLOW)?)
            }
            Kind::File if !entry.target.is_empty() => {
                let mut others = Parents::default();
                let (first_parent, first_name) = others.of(&entry.target)?;
                Ok(fs::linkat(first_parent, first_name, parent, name, AtFlags::empty())?)
            }
            Kind::File => {
                let flags = flags | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
                let file = fs::openat(parent, name, flags, Mode::RUSR | Mode::WUSR)?.into();
                self.0 = Some(Unfinished { file, entry: entry.clone(), written: 0 });
                self.append(&[])
            }
        }
    }

    pub fn append(&mut self, data: &[u8]) -> io::Result<()> {
        self.extend(data.len() as u64, |file, end| file.write_all_at(data, end))
    }

    /// Leaves a hole.
    pub fn skip(&mut self, length: u64) -> io::Result<()> {
        self.extend(length, |file, end| file.set_len(end.saturating_add(length)))
    }

    fn extend(
        &mut self,
        length: u64,
        write: impl FnOnce(&File, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let Some(Unfinished { file, entry, written }) = &mut self.0 else {
            return Err(io::Error::other("content arrived for no file"));
        };
        write(file, *written).map_err(at(&entry.path))?;
        *written += length;
        if *written >= entry.size {
            finish(file, entry).map_err(at(&entry.path))?;
            self.0 = None;
        }
        Ok(())
    }
}

fn finish(file: impl AsFd, entry: &Entry) -> io::Result<()> {
    // In this order, since a change of owner clears the set-id bits.
    fs::fchown(&file, USER, GROUP)?;
    fs::fchmod(&file, Mode::from_raw_mode(entry.mode))?;
    Ok(fs::futimens(&file, &times(entry))?)
}

fn times(entry: &Entry) -> Timestamps {
    let time = Timespec {
        tv_sec: entry.modified.div_euclid(1_000_000_000),
        tv_nsec: entry.modified.rem_euclid(1_000_000_000),
    };
    Timestamps { last_access: time, last_modification: time }
}
