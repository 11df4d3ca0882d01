//! Tests deleting sessions when the database's disk is completely full.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use berth_tests::model::{Model, Reply};
use berth_tests::{Launch, Process, binary, reason, run};
use tempfile::TempDir;

use crate::sessions::Chat;

/// A small file system in a mount namespace of its own, which needs no privileges.
struct Disk {
    holder: Process,
    folder: TempDir,
}

impl Disk {
    async fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let mount =
            "mkdir disk && mount -t tmpfs -o size=48m tmpfs disk && echo mounted && exec sleep 1h";
        let mut unshare = Command::new("unshare");
        let holder = Process::spawn(unshare.args(["-rm", "sh", "-c", mount]).current_dir(&folder));
        holder.wait_for_log("mounted").await;
        Self { holder, folder }
    }

    /// An orchestrator with its database on the disk.
    fn orchestrator(&self) -> Launch {
        let (wrapper, pid) = (self.folder.path().join("berth"), self.holder.pid());
        let script = format!(
            "#!/bin/sh\nexec nsenter -t {pid} -U -m --preserve-credentials '{}' \"$@\"\n",
            binary("berth").display()
        );
        // Another process writes the script. If this one did, a child forked by another test could
        // hold the file open and keep it from being executed.
        run(Command::new("sh").args(["-c", "printf %s \"$1\" > \"$0\""]).arg(&wrapper).arg(script));
        fs::set_permissions(&wrapper, PermissionsExt::from_mode(0o755)).unwrap();
        let database = format!("sqlite://{}/disk/berth.db", self.folder.path().display());
        Launch::orchestrator_alone().program(&wrapper).flag("database", database)
    }

    fn fill(&self) {
        let path = format!("/proc/{}/cwd/disk/filler", self.holder.pid());
        let mut filler = File::options().append(true).create(true).open(path).unwrap();
        let error = io::copy(&mut io::repeat(1), &mut filler).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
    }
}

/// Uses up the free space inside the database's own files.
async fn write_until_refused(chat: &Chat) {
    loop {
        if let Err(refusal) = chat.try_create().await {
            return assert_eq!(reason(Err::<(), _>(refusal)), "DATABASE_UNAVAILABLE");
        }
    }
}

#[tokio::test]
async fn deleting_sessions_on_a_full_disk_frees_space_even_after_a_restart() {
    let (disk, model) = tokio::join!(Disk::new(), Model::start(|_| Reply::text("Noted.")));
    let launch = disk.orchestrator().model(&model).flag("context-window", 100_000_000);
    let mut berth = launch.start().await;
    let [unnamed, large, a, b, c] = ["", "large", "a", "b", "c"].map(|id| Chat::new(&berth, id));
    // Larger than the reserve, so it cannot be deleted in one transaction.
    for _ in 0..10 {
        large.ask(&"x".repeat(1_000_000)).await;
    }
    for chat in [&a, &b, &c] {
        chat.ask("Hello").await;
    }

    disk.fill();
    write_until_refused(&unnamed).await;
    a.delete().await;

    disk.fill();
    write_until_refused(&unnamed).await;
    berth.restart().await;
    disk.fill();
    b.delete().await;

    assert!(berth.terminate().await.success());
    disk.fill();
    berth.restart().await;
    disk.fill();
    write_until_refused(&unnamed).await;
    large.delete().await;

    assert_eq!(c.ask(&"y".repeat(1_000_000)).await, "Noted.");
    for chat in [a, b, large] {
        assert_eq!(reason(chat.try_get().await), "SESSION_NOT_FOUND");
    }
}
