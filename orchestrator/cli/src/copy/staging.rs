//! The hidden folder that a download is unpacked into. It is removed however the program ends.

use std::{
    io,
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

pub struct Staging {
    folder: TempDir,
    /// A shell that removes the folder when its input closes, which happens even if this process is
    /// killed. `None` on a system that has no shell.
    cleaner: Option<Child>,
}

impl Staging {
    pub fn new(parent: &Path) -> io::Result<Self> {
        let folder =
            tempfile::Builder::new().prefix(".berth-").rand_bytes(16).tempdir_in(parent)?;
        let mut cleaner = Command::new("/bin/sh");
        cleaner.args(["-c", r#"read -r _; rm -rf -- "$0""#]).arg(folder.path()).process_group(0);
        cleaner.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { folder, cleaner: cleaner.spawn().ok() })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if let Some(cleaner) = &mut self.cleaner {
            // Waiting closes its input.
            drop(cleaner.wait());
        }
    }
}
