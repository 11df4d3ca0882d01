//! Builds the commands that start the user's programs, with none of the guest's privileges.

use std::ffi::{CString, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use nix::unistd::{self, Gid, Uid};

use super::family::Tag;
use crate::account::Account;
use crate::environment::{StartUp, Variables};
use crate::scratch::Scratch;
use crate::{Guest, container, privileges};

/// A child can report only a number, so this is added to the error of a failed `chdir`.
const CHDIR_ERRORS: i32 = 1 << 16;

pub struct Launch<'a> {
    pub account: &'a Account,
    pub variables: &'a Variables,
    /// The program does not start unless it can enter this. The default is the work folder.
    pub cwd: Option<&'a Path>,
    /// Makes the program itself a member of an execution's family.
    pub tag: Option<Tag>,
}

/// A command that runs as the sandbox's user, in the work folder.
pub fn user_command(guest: &Guest, program: &Path, variables: &Variables) -> io::Result<Command> {
    let account = &container::user_with_current_groups();
    Launch { account, variables, cwd: None, tag: None }.command(guest, program)
}

impl Launch<'_> {
    /// The command runs in its own Unix session, with its standard streams on /dev/null.
    #[allow(unsafe_code, reason = "the steps between fork and exec")]
    pub fn command(&self, guest: &Guest, program: impl AsRef<OsStr>) -> io::Result<Command> {
        let mut command = Command::new(program);
        command.env_clear().envs(self.variables);
        let null = || guest.null.try_clone();
        command.stdin(null()?).stdout(null()?).stderr(null()?);

        let Account { uid, gid, .. } = *self.account;
        let groups = Vec::from_iter(self.account.groups.iter().copied().map(Gid::from_raw));
        let cwd = CString::new(self.cwd.unwrap_or(container::workdir()).as_os_str().as_bytes())?;
        let needs_cwd = self.cwd.is_some();
        let tag = self.tag;
        let drop_privileges = move || {
            // When memory runs out, the kernel must kill the user's processes before the guest.
            let score =
                nix::fcntl::open(c"/proc/self/oom_score_adj", OFlag::O_WRONLY, Mode::empty());
            let _ = score.and_then(|score| unistd::write(score, b"1000"));
            tag.inspect(|tag| tag.set_on_this_process());
            privileges::stop_ignoring_signals();
            unistd::setsid()?;
            unistd::setgroups(&groups)?;
            unistd::setgid(Gid::from_raw(gid))?;
            unistd::setuid(Uid::from_raw(uid))?;
            let mut entered = unistd::chdir(&*cwd);
            // Otherwise a command that was meant for the work folder would act on `/`.
            if entered == Err(Errno::ENOENT) && !needs_cwd {
                let _ = unistd::mkdir(&*cwd, Mode::from_bits_truncate(0o777));
                entered = unistd::chdir(&*cwd);
            }
            match entered {
                Err(error) if needs_cwd => {
                    Err(io::Error::from_raw_os_error(CHDIR_ERRORS + error as i32))
                }
                // The user may have lost access to the work folder, and needs a shell to restore it.
                _ => Ok(()),
            }
        };
        // SAFETY: the closure makes only system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(drop_privileges) };
        Ok(command)
    }
}

/// The cause, if spawning failed because [`Launch::cwd`] could not be entered.
pub fn chdir_error(error: &io::Error) -> Option<io::Error> {
    let code = error.raw_os_error().filter(|code| *code > CHDIR_ERRORS)?;
    Some(io::Error::from_raw_os_error(code - CHDIR_ERRORS))
}

/// `source`, for `bash -c`, after a line's start that defines the start-up files' functions.
pub fn with_functions(scratch: &Scratch, start_up: &StartUp, source: &str) -> io::Result<String> {
    if start_up.functions.is_empty() {
        return Ok(source.into());
    }
    scratch.write("functions", &start_up.functions)?;
    let path = scratch.path().display();
    Ok(format!(". {path}/functions; {source}"))
}
