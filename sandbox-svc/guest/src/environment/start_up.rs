//! Reads the image's start-up files, such as `~/.bashrc`, and keeps the variables and functions
//! that they define.
//!
//! The files run in an interactive shell of their own, since most do nothing in any other kind. So
//! one that prints, changes options, hangs or exits cannot harm the shell that runs commands.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use tokio::sync::Mutex;

use super::Variables;
use crate::account::Account;
use crate::interpreter::Language;
use crate::process::{Child, Launch};
use crate::scratch::Scratch;
use crate::{Guest, container};

const SYSTEM_FILES: [&str; 2] = ["/etc/profile", "/etc/profile.d"];
const HOME_FILES: [&str; 4] = [".bash_profile", ".bash_login", ".profile", ".bashrc"];
/// These describe the shell that read the files.
const SHELLS_OWN: [&str; 6] = ["_", "BASHOPTS", "OLDPWD", "PWD", "SHELLOPTS", "SHLVL"];
const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_BYTES: u64 = 1 << 20;

pub struct StartUp {
    pub variables: Variables,
    /// A script that defines the functions, and the variables that are not exported.
    pub functions: Vec<u8>,
    /// Whether the files could not be read to their end, and so were ignored.
    pub has_failed: bool,
}

#[derive(Default)]
pub struct Cache {
    of_user: Latest,
    /// For whichever other account ran the latest one-shot command.
    of_other: Latest,
    generation: Cell<u64>,
}

type Latest = Mutex<Option<(Version, Rc<StartUp>)>>;

#[derive(PartialEq)]
struct Version {
    generation: u64,
    uid: u32,
    /// The inode and change time of each file.
    files: Vec<Option<(u64, i64, i64)>>,
}

impl Cache {
    /// Makes the next caller read the files again.
    pub fn forget(&self) {
        self.generation.set(self.generation.get() + 1);
    }

    pub async fn get(&self, guest: &Guest) -> Rc<StartUp> {
        self.get_for(guest, &container::user_with_current_groups()).await
    }

    pub async fn get_for(&self, guest: &Guest, account: &Account) -> Rc<StartUp> {
        let uid = account.uid;
        let latest = if uid == container::user().uid { &self.of_user } else { &self.of_other };
        let mut latest = latest.lock().await;
        let files = files(account).map(|path| stamp(&path)).collect();
        let version = Version { generation: self.generation.get(), uid, files };
        if let Some((_, start_up)) = latest.as_ref().filter(|(known, _)| *known == version) {
            return start_up.clone();
        }
        let variables = guest.environment.variables(account);
        let plain = |has_failed| StartUp {
            variables: variables.clone(),
            functions: Vec::new(),
            has_failed,
        };
        let start_up = if version.files.iter().all(Option::is_none) {
            plain(false)
        } else {
            read(guest, account, &variables).await.unwrap_or_else(|_| plain(true))
        };
        latest.insert((version, Rc::new(start_up))).1.clone()
    }
}

impl StartUp {
    pub const WARNING: &str = "berth: the start-up files (/etc/profile, ~/.profile, ~/.bashrc) \
        exited or took over 20 s, so this shell has none of their settings\n";
}

fn files(account: &Account) -> impl Iterator<Item = PathBuf> {
    let home = Path::new(&account.home);
    SYSTEM_FILES.map(PathBuf::from).into_iter().chain(HOME_FILES.map(|name| home.join(name)))
}

fn stamp(path: &Path) -> Option<(u64, i64, i64)> {
    path.metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()))
}

async fn read(guest: &Guest, account: &Account, before: &Variables) -> io::Result<StartUp> {
    let (language, shell) = Language::shell().map_err(|_| io::ErrorKind::NotFound)?;
    let scratch = Scratch::for_account(account)?;
    scratch.write("script", include_bytes!("start_up.sh"))?;
    scratch.file("variables")?;
    scratch.file("functions")?;
    let mut command =
        Launch { account, variables: before, cwd: None, tag: None }.command(guest, &shell)?;
    if language == Language::Bash {
        command.arg("--norc");
    }
    command.args(["-i", "-c", r#". "$1/script""#, language.program()]).arg(scratch.path());
    let shell = KillOnDrop(guest.children.spawn(command)?);
    tokio::time::timeout(TIMEOUT, shell.0.exited()).await?;

    let mut variables = parse(&scratch.read("variables", MAX_BYTES)?);
    let functions = scratch.read("functions", MAX_BYTES)?;
    if variables.is_empty() {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    // A shell drops the variables whose names it cannot spell.
    let is_name =
        |name: &OsStr| name.as_bytes().iter().all(|it| it.is_ascii_alphanumeric() || *it == b'_');
    variables.extend(before.clone().into_iter().filter(|(name, _)| !is_name(name)));
    variables.retain(|name, _| SHELLS_OWN.iter().all(|own| name != own));
    // The files have seen a chosen `PATH`, and added to it.
    let path = variables.remove_entry(OsStr::new("PATH"));
    guest.environment.apply_chosen(&mut variables);
    variables.extend(path);
    Ok(StartUp { variables, functions, has_failed: false })
}

/// Ends a shell that has hung, with whatever it is waiting for.
struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if self.0.is_alive() {
            let _ = killpg(self.0.pid, Signal::SIGKILL);
        }
    }
}

fn parse(environ: &[u8]) -> Variables {
    let assignments = environ.split(|&byte| byte == 0).filter_map(|assignment| {
        let (name, value) = assignment.split_at(memchr::memchr(b'=', assignment)?);
        Some((OsStr::from_bytes(name).into(), OsStr::from_bytes(&value[1..]).into()))
    });
    assignments.collect()
}
