//! Scratch directories, through which the guest and the programs that it starts exchange code,
//! output and state.
//!
//! They are under `/dev`, which is in memory and belongs to root. So they work on a full disk, and
//! the user can use the files in them but cannot remove or replace any.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, fchown, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::stat::Mode;
use tokio::net::unix::pipe;

use crate::account;

const ROOT: &str = "/dev/.berth";
pub const BASH_DRIVER: &str = "/dev/.berth/driver.bash";
pub const SH_DRIVER: &str = "/dev/.berth/driver.sh";
pub const PYTHON_DRIVER: &str = "/dev/.berth/driver.py";

pub fn prepare() -> io::Result<()> {
    fs::create_dir_all(ROOT)?;
    fs::write(BASH_DRIVER, include_str!("interpreter/driver.bash"))?;
    fs::write(SH_DRIVER, include_str!("interpreter/driver.sh"))?;
    fs::write(PYTHON_DRIVER, include_str!("interpreter/driver.py"))
}

/// A directory that is removed when this is dropped.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn new() -> io::Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let path = Path::new(ROOT).join(NEXT.fetch_add(1, Ordering::Relaxed).to_string());
        fs::create_dir(&path)?;
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Creates an empty file that the user owns.
    pub fn file(&self, name: &str) -> io::Result<File> {
        let file = File::create(self.0.join(name))?;
        fchown(&file, Some(account::ID), Some(account::ID))?;
        Ok(file)
    }

    /// Creates or replaces a symbolic link.
    pub fn link(&self, name: &str, target: &str) -> io::Result<()> {
        let path = self.0.join(name);
        let _ = fs::remove_file(&path);
        symlink(target, path)
    }

    /// Creates a named pipe that the user owns. It is opened for both reading and writing, so that
    /// no other `open` of it blocks. A process that holds an earlier pipe of that name is not
    /// connected to this one.
    pub fn fifo(&self, name: &str) -> io::Result<File> {
        let path = self.0.join(name);
        let _ = fs::remove_file(&path);
        nix::unistd::mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR)?;
        let fifo = non_blocking().read(true).write(true).open(path)?;
        fchown(&fifo, Some(account::ID), Some(account::ID))?;
        Ok(fifo)
    }

    /// Creates a named pipe to read from. The reader sees no end of file until the returned file is
    /// closed.
    pub fn output(&self, name: &str) -> io::Result<(pipe::Receiver, File)> {
        let keep_open = self.fifo(name)?;
        let reader = non_blocking().read(true).open(self.0.join(name))?;
        Ok((pipe::Receiver::from_file_unchecked(reader)?, keep_open))
    }
}

fn non_blocking() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.custom_flags(nix::libc::O_NONBLOCK);
    options
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
