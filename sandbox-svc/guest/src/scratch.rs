//! Scratch directories, through which the guest and the programs that it starts exchange code,
//! output and state.
//!
//! They are under `/dev`, which is in memory and belongs to root. So they work on a full disk, and
//! any other user can use the files in them but cannot remove or replace any. Root can, so the
//! guest follows no link here and never waits on a file, and recreates what is missing.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, fchown, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use nix::sys::stat::Mode;
use tokio::net::unix::pipe;

use crate::account::Account;
use crate::container;

const ROOT: &str = "/dev/.berth";
pub const BASH_DRIVER: &str = "/dev/.berth/driver.bash";
pub const SH_DRIVER: &str = "/dev/.berth/driver.sh";
const PYTHON_DRIVER: &str = "/dev/.berth/driver.py";
pub const PYTHON_LAUNCHER: &str = "/dev/.berth/launcher.py";

/// Writes the drivers that are missing.
pub fn prepare() -> io::Result<()> {
    fs::create_dir_all(ROOT)?;
    for (path, text) in [
        (BASH_DRIVER, include_str!("interpreter/driver.bash")),
        (SH_DRIVER, include_str!("interpreter/driver.sh")),
        (PYTHON_DRIVER, include_str!("interpreter/driver.py")),
        (PYTHON_LAUNCHER, include_str!("interpreter/launcher.py")),
    ] {
        match File::create_new(path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            created => created?.write_all(text.as_bytes())?,
        }
    }
    Ok(())
}

/// Writes a file that every user can read, in place of any with that name, and returns its path.
pub fn publish(name: &str, content: &str) -> io::Result<PathBuf> {
    let path = Path::new(ROOT).join(name);
    let draft = path.with_extension("draft");
    fs::create_dir_all(ROOT)?;
    let _ = fs::remove_file(&draft);
    File::create_new(&draft)?.write_all(content.as_bytes())?;
    fs::rename(draft, &path)?;
    Ok(path)
}

/// A directory that is removed when this is dropped. Its files are private to one account.
pub struct Scratch {
    path: PathBuf,
    uid: u32,
    gid: u32,
}

impl Scratch {
    pub fn new() -> io::Result<Self> {
        Self::for_account(container::user())
    }

    pub fn for_account(&Account { uid, gid, .. }: &Account) -> io::Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let path = Path::new(ROOT).join(NEXT.fetch_add(1, Ordering::Relaxed).to_string());
        fs::create_dir_all(&path)?;
        Ok(Self { path, uid, gid })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Creates an empty file, in place of any with that name.
    pub fn file(&self, name: &str) -> io::Result<File> {
        let path = self.path.join(name);
        if fs::remove_file(&path).is_err() {
            fs::create_dir_all(&self.path)?;
        }
        self.give(File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?)
    }

    pub fn write(&self, name: &str, content: &[u8]) -> io::Result<()> {
        self.file(name)?.write_all(content)
    }

    /// Fails for a file that is longer than `max_bytes`.
    pub fn read(&self, name: &str, max_bytes: u64) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        let file = non_blocking().read(true).open(self.path.join(name))?;
        if file.take(max_bytes + 1).read_to_end(&mut content)? as u64 > max_bytes {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        Ok(content)
    }

    /// Creates or replaces a symbolic link.
    pub fn link(&self, name: &str, target: &str) -> io::Result<()> {
        let path = self.path.join(name);
        let _ = fs::remove_file(&path);
        symlink(target, path)
    }

    /// Creates a named pipe. It is opened for both reading and writing, so that
    /// no other `open` of it blocks. A process that holds an earlier pipe of that name is not
    /// connected to this one.
    pub fn fifo(&self, name: &str) -> io::Result<File> {
        let path = self.path.join(name);
        let _ = fs::remove_file(&path);
        nix::unistd::mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR)?;
        self.give(non_blocking().read(true).write(true).open(path)?)
    }

    /// Creates a named pipe to read from. The reader sees no end of file until the returned file is
    /// closed.
    pub fn output(&self, name: &str) -> io::Result<(pipe::Receiver, File)> {
        let keep_open = self.fifo(name)?;
        let reader = non_blocking().read(true).open(self.path.join(name))?;
        Ok((pipe::Receiver::from_file_unchecked(reader)?, keep_open))
    }

    fn give(&self, file: File) -> io::Result<File> {
        fchown(&file, Some(self.uid), Some(self.gid))?;
        Ok(file)
    }
}

fn non_blocking() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.custom_flags(O_NONBLOCK | O_NOFOLLOW);
    options
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}
