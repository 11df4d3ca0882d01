//! Starts a terminal's program, with variables that suit a person.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs::File;
use std::path::Path;
use std::rc::Rc;
use std::time::{SystemTime, UNIX_EPOCH};

use berth_wire::message::{Attach, Fault, Size, TerminalInfo};
use tokio::sync::Notify;

use super::{State, Terminal};
use crate::environment::{StartUp, Variables, find_program};
use crate::interpreter::Language;
use crate::process::family::{Family, Tag};
use crate::process::pty::{self, DEFAULT_TERM, Pty};
use crate::process::{Launch, with_functions};
use crate::scratch::Scratch;
use crate::{Guest, container};

const DEFAULT_SIZE: Size = Size { rows: 24, columns: 80 };
const MAX_LISTED_COMMAND: usize = 1024;
/// Far above the number of any execution.
const FIRST_TAG: u64 = 1 << 40;
const TERMINFO: [&str; 3] = ["/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo"];

/// What must stay open while the program runs.
pub type InUse = (File, Scratch);

/// `number` counts the terminals of this boot.
pub fn launch(
    guest: &Guest,
    start_up: &StartUp,
    request: &Attach,
    number: u64,
) -> Result<(Terminal, InUse), Fault> {
    let (_, shell) = Language::shell()?;
    let failed = |error| Fault::io("cannot start the terminal", &error);
    let mut variables = start_up.variables.clone();
    attend(&mut variables);
    variables.insert("TERM".into(), known_term(&request.term).into());
    variables.entry("SHELL".into()).or_insert_with(|| shell.clone().into());

    let tag = Tag::nth(FIRST_TAG + number);
    let account = &container::user_with_current_groups();
    let launch = Launch { account, variables: &variables, cwd: None, tag: Some(tag) };
    let mut command = launch.command(guest, &shell).map_err(failed)?;
    let scratch = Scratch::new().map_err(failed)?;
    if request.command.is_empty() {
        command.arg("-i");
    } else {
        let source = with_functions(&scratch, start_up, &request.command).map_err(failed)?;
        command.args(["-c", &source]);
    }
    let size = request.size.unwrap_or(DEFAULT_SIZE);
    let Pty { master, slave } = Pty::attach(&mut command, account, size).map_err(failed)?;
    let master = Rc::new(pty::register(master).map_err(failed)?);
    let child = guest.children.spawn(command).map_err(failed)?;

    let started = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let info = TerminalInfo {
        id: request.id.clone(),
        run_id: format!("{}-{number}", guest.boot_id),
        command: request.command[..request.command.floor_char_boundary(MAX_LISTED_COMMAND)].into(),
        started_ms: started.as_millis() as u64,
        attachments: 0,
    };
    let terminal = Terminal {
        info,
        family: Family::under(child.pid, tag),
        child,
        state: RefCell::new(State { master: Some(master), ..State::default() }),
        changed: Notify::new(),
    };
    Ok((terminal, (slave, scratch)))
}

/// Undoes the settings that keep an agent's commands from waiting for an editor, pager or prompt.
fn attend(variables: &mut Variables) {
    let unattended =
        [("EDITOR", "true"), ("PAGER", "cat"), ("GIT_PAGER", "cat"), ("GIT_TERMINAL_PROMPT", "0")];
    for (name, value) in unattended {
        if variables.get(OsStr::new(name)).is_some_and(|it| it == value) {
            variables.remove(OsStr::new(name));
            variables.extend(std::env::var_os(name).map(|of_image| (name.into(), of_image)));
        }
    }
    // Git is set to skip the editor unless this names one.
    let editors = ["editor", "nano", "vim"];
    let editor = editors.into_iter().find(|name| find_program(variables, name).is_some());
    variables.entry("EDITOR".into()).or_insert(editor.unwrap_or("vi").into());
}

/// Full-screen programs refuse to run on a terminal that the image has no description of.
fn known_term(term: &str) -> &str {
    let Some(initial) = term.get(..1) else { return DEFAULT_TERM };
    let is_known = TERMINFO.iter().any(|root| Path::new(root).join(initial).join(term).is_file());
    if is_known { term } else { DEFAULT_TERM }
}
