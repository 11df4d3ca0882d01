//! Recreates saved entries, and removes those that were not saved.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use crate::mounts::Mounts;
use crate::open::{self, Parents, path_in};
use crate::{Entry, GUEST_FOLDER, Keep, Kind, Owner, Prune, VOLUMES, at, attributes, is_within};

/// Never removes a mount point, since each container has its own.
#[derive(Default)]
pub struct Remover {
    mounts: Option<Mounts>,
    /// The names that the next prune spares, and whether each is inherited.
    kept: HashMap<Vec<u8>, bool>,
}

impl Remover {
    pub fn remove(&mut self, parents: &mut Parents, path: &[u8]) -> io::Result<()> {
        let mounts = match &self.mounts {
            Some(mounts) => mounts,
            None => self.mounts.insert(Mounts::read()?),
        };
        if mounts.leads_to_one(path) || VOLUMES.iter().any(|it| is_within(it.as_bytes(), path)) {
            return Ok(());
        }
        let (parent, name) = parents.of(path)?;
        remove(parent, name)
    }

    pub fn keep(&mut self, Keep { name, is_inherited }: Keep) {
        self.kept.insert(name, is_inherited);
    }

    pub fn prune(&mut self, parents: &mut Parents, prune: &Prune) -> io::Result<()> {
        let mut missing = std::mem::take(&mut self.kept);
        let (parent, name) = parents.of(&prune.path)?;
        let directory = open::child(parent, name)?;
        let mut unwanted = Vec::new();
        for entry in std::fs::read_dir(path_in(directory.as_fd(), b"."))? {
            let name = entry?.file_name();
            if missing.remove(name.as_bytes()).is_none() {
                unwanted.push(Path::new(OsStr::from_bytes(&prune.path)).join(name));
            }
        }
        if prune.is_rebuilt && missing.into_values().any(|is_inherited| is_inherited) {
            return Ok(());
        }
        unwanted
            .into_iter()
            .try_for_each(|it| self.remove(parents, &it.into_os_string().into_vec()))
    }
}

fn remove(parent: BorrowedFd<'_>, name: &[u8]) -> io::Result<()> {
    match fs::unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => std::fs::remove_dir_all(path_in(parent, name)),
        // A file that the engine has mounted, such as /etc/hosts, is overwritten instead.
        Err(Errno::NOENT | Errno::BUSY) => Ok(()),
        removed => Ok(removed?),
    }
}

pub struct Writer {
    /// The owner of entries that name none.
    user: Owner,
    /// The file whose content is still arriving.
    unfinished: Option<Unfinished>,
}

struct Unfinished {
    file: File,
    entry: Entry,
    written: u64,
}

impl Writer {
    pub fn new(user: Owner) -> Self {
        Self { user, unfinished: None }
    }

    pub fn put(&mut self, parents: &mut Parents, entry: &Entry) -> io::Result<()> {
        let (parent, name) = parents.of(&entry.path)?;
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        if entry.kind() != Kind::Directory {
            remove(parent, name)?;
        }
        match entry.kind() {
            Kind::Inherited => Err(io::ErrorKind::InvalidInput.into()),
            Kind::Directory => {
                // Something else may have its name. This does not remove a directory.
                let _ = fs::unlinkat(parent, name, AtFlags::empty());
                match fs::mkdirat(parent, name, Mode::RWXU) {
                    Err(Errno::EXIST) => {}
                    made => made?,
                }
                finish(open::child(parent, name)?, entry, self.user)
            }
            Kind::Pipe => {
                make_pipe(parent, name)?;
                finish(fs::openat(parent, name, flags, Mode::empty())?, entry, self.user)
            }
            Kind::Link => {
                let (uid, gid) = ids(entry, self.user);
                fs::symlinkat(&entry.target[..], parent, name)?;
                fs::chownat(parent, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
                Ok(fs::utimensat(parent, name, &times(entry), AtFlags::SYMLINK_NOFOLLOW)?)
            }
            Kind::File if !entry.target.is_empty() => {
                let mut others = Parents::default();
                let (first_parent, first_name) = others.of(&entry.target)?;
                Ok(fs::linkat(first_parent, first_name, parent, name, AtFlags::empty())?)
            }
            Kind::File => {
                let flags = flags | OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC;
                let file = fs::openat(parent, name, flags, Mode::RUSR | Mode::WUSR)?.into();
                self.unfinished = Some(Unfinished { file, entry: entry.clone(), written: 0 });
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
        let Some(Unfinished { file, entry, written }) = &mut self.unfinished else {
            return Err(io::Error::other("content arrived for no file"));
        };
        write(file, *written).map_err(at(&entry.path))?;
        *written += length;
        if *written >= entry.size {
            finish(file, entry, self.user).map_err(at(&entry.path))?;
            self.unfinished = None;
        }
        Ok(())
    }
}

fn make_pipe(parent: BorrowedFd<'_>, name: &[u8]) -> Result<(), Errno> {
    match fs::mknodat(parent, name, FileType::Fifo, Mode::RUSR, 0) {
        // fuse-overlayfs cannot make one in a directory that has a default access control list.
        Err(Errno::NOENT) => {
            let elsewhere = format!("{GUEST_FOLDER}/pipe");
            let _ = fs::unlink(&elsewhere);
            fs::mknodat(fs::CWD, &elsewhere, FileType::Fifo, Mode::RUSR, 0)?;
            fs::renameat(fs::CWD, &elsewhere, parent, name)
        }
        made => made,
    }
}

fn finish(file: impl AsFd, entry: &Entry, user: Owner) -> io::Result<()> {
    let (uid, gid) = ids(entry, user);
    // In this order, since a change of owner clears the set-id bits and the capabilities.
    fs::fchown(&file, uid, gid)?;
    attributes::write(file.as_fd(), &entry.attributes)?;
    fs::fchmod(&file, Mode::from_raw_mode(entry.mode))?;
    Ok(fs::futimens(&file, &times(entry))?)
}

fn ids(entry: &Entry, user: Owner) -> (Option<Uid>, Option<Gid>) {
    let Owner { uid, gid } = entry.owner.unwrap_or(user);
    (Some(Uid::from_raw_unchecked(uid)), Some(Gid::from_raw_unchecked(gid)))
}

fn times(entry: &Entry) -> Timestamps {
    let time = Timespec {
        tv_sec: entry.modified.div_euclid(1_000_000_000),
        tv_nsec: entry.modified.rem_euclid(1_000_000_000),
    };
    Timestamps { last_access: time, last_modification: time }
}
