//! Background processes. Each starts with the working directory and variables of a named shell, but
//! runs outside it. Its output can be followed for as long as it runs.

use std::io;
use std::rc::Rc;
use std::time::{SystemTime, UNIX_EPOCH};

use berth_wire::message::{Cause, ExecutionResult, Fault, Input, Process, Program, Signal, Size};
use nix::errno::Errno;
use nix::sys::signal;
use nix::unistd::{self, Pid};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;

use super::check_cwd;
use super::command::{Launch, with_functions};
use super::pty::{DEFAULT_TERM, Pty};
use super::supervise::{input_pipe, supervise};
use crate::execution::{Capture, Done, Execution, Kind, WorkResult};
use crate::interpreter::Language;
use crate::scratch::Scratch;
use crate::{Guest, container};

const MAX_LISTED_COMMAND: usize = 1024;
const TTY_SIZE: Size = Size { rows: 40, columns: 120 };
const CTRL_D: u8 = 4;

/// This `exec`s the command's shell, so that signals reach the command and not a wrapper.
const LAUNCH: &str = r#". "$1/state" 2>/dev/null; cd -- "$PWD" 2>/dev/null
[ -z "$3" ] || cd -P -- "$3" || exit; exec "$0" -c "$2""#;

pub async fn run(guest: &Guest, execution: &Execution, program: Program) -> WorkResult {
    let (language, shell) = Language::shell()?;
    check_cwd(&program.cwd).await?;
    let start_up = guest.environment.start_up.get(guest).await;
    let mut state = guest.interpreters.saved_state(&program.interpreter);
    if program.tty {
        // A shell with no terminal calls it `dumb`.
        let term = format!("\n[ \"${{TERM:-dumb}}\" != dumb ] || export TERM={DEFAULT_TERM}\n");
        state.extend(term.bytes());
    }
    let failed = |error| Fault::io("cannot start the process", &error);
    let scratch = Scratch::new().map_err(failed)?;
    scratch.write("state", &state).map_err(failed)?;
    let source = with_functions(&scratch, &start_up, &program.source).map_err(failed)?;

    let account = &container::user_with_current_groups();
    let launch =
        Launch { account, variables: &start_up.variables, cwd: None, tag: Some(execution.tag) };
    let mut command = launch.command(guest, &shell).map_err(failed)?;
    command.args(["-c", LAUNCH, language.program()]).arg(scratch.path());
    command.args([&source, &program.cwd]);
    let (capture, input) = if program.tty {
        let Pty { master, .. } = Pty::attach(&mut command, account, TTY_SIZE).map_err(failed)?;
        let input = master.try_clone().and_then(pipe::Sender::from_file_unchecked);
        (Capture::of_terminal(master), Some(input))
    } else {
        let input = program.open_stdin.then(|| input_pipe(&mut command, account));
        (Capture::attach(&mut command, account), input)
    };
    let capture = capture.map_err(failed)?;
    *execution.input.lock().await = input.transpose().map_err(failed)?;
    execution.has_tty.set(program.tty);
    let before = guest.limits.counts();
    let child = guest.children.spawn(command).map_err(failed)?;

    let mut command = program.source;
    command.truncate(command.floor_char_boundary(MAX_LISTED_COMMAND));
    let started = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    execution.set_process(Process {
        id: execution.id.clone(),
        command,
        pid: child.pid.as_raw(),
        started_ms: started.as_millis() as u64,
        exit_code: None,
    });

    let exit_code = supervise(execution, &child, capture).await;
    let mut result = ExecutionResult { exit_code, ..ExecutionResult::default() };
    // Blame a limit only on failure. The process may have run for days, while other commands hit
    // limits.
    if exit_code != 0 {
        result.set_exceeded(guest.limits.exceeded_since(before));
    }
    Ok(result.into())
}

/// Signals the process's group, as a terminal would.
pub fn signal(guest: &Guest, request: &Signal) -> Result<(), Fault> {
    let name = request.name.to_ascii_uppercase();
    let name = format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name));
    let signal: signal::Signal = name.parse().map_err(|_| {
        Fault::invalid("signal", format!("{:?} is not a signal's name, such as TERM", request.name))
    })?;
    let (_, process) = running(guest, &request.id)?;
    signal::killpg(Pid::from_raw(process.pid), signal)
        .map_err(|error| Fault::io("cannot signal the process", &error.into()))
}

pub async fn write_input(guest: &Guest, request: Input) -> Result<(), Fault> {
    let (execution, _) = running(guest, &request.id)?;
    write(&execution, as_typed(&execution, request)).await
}

/// A terminal's input cannot be closed, so a person would press Ctrl-D.
fn as_typed(execution: &Execution, request: Input) -> Input {
    if !(request.close && execution.has_tty.get()) {
        return request;
    }
    // In the middle of a line, the first one only sends that line.
    let count = if request.data.last().is_some_and(|last| !b"\r\n".contains(last)) { 2 } else { 1 };
    Input {
        data: [&request.data[..], &[CTRL_D; 2][..count]].concat().into(),
        close: false,
        ..request
    }
}

/// Writes what fits in the pipe now, and the rest as the process reads it.
pub fn queue_input(guest: &Guest, request: Input) -> WorkResult {
    let (execution, _) = running(guest, &request.id)?;
    let mut request = as_typed(&execution, request);
    let unread = "the process has not read its earlier input yet; let it catch up, and write again";
    let mut input = execution.input.try_lock().map_err(|_| Fault::new(Cause::Unready, unread))?;
    let written = match unistd::write(input.as_ref().ok_or_else(input_is_closed)?, &request.data) {
        Ok(count) => count,
        Err(Errno::EAGAIN) => 0,
        Err(error) => return Err(no_longer_reads(&error.into())),
    };
    request.data = request.data.slice(written..);
    if !request.data.is_empty() {
        drop(input);
        // This fails only if the process ends or closes its input without reading the rest.
        tokio::task::spawn_local(async move { write(&execution, request).await });
    } else if request.close {
        *input = None;
    }
    Ok(Done::default())
}

async fn write(execution: &Execution, request: Input) -> Result<(), Fault> {
    let mut input = execution.input.lock().await;
    let written = input.as_mut().ok_or_else(input_is_closed)?.write_all(&request.data);
    // A full terminal does not fail its writer when the process ends, as a pipe does.
    let written = tokio::select! {
        biased;
        written = written => written,
        () = execution.finished(), if execution.has_tty.get() => Err(io::ErrorKind::BrokenPipe.into()),
    };
    if request.close || (written.is_err() && execution.has_tty.get()) {
        *input = None;
    }
    written.map_err(|error| no_longer_reads(&error))
}

fn input_is_closed() -> Fault {
    Fault::new(Cause::Unready, "the process's input is closed, or it was started with none")
}

fn no_longer_reads(error: &io::Error) -> Fault {
    Fault::io("the process no longer reads its input", error)
}

fn running(guest: &Guest, id: &str) -> Result<(Rc<Execution>, Process), Fault> {
    let execution = guest.executions.find(id)?;
    if execution.kind != Kind::Process {
        return Err(Fault::invalid("execution_id", format!("{id} is not a background process")));
    }
    match execution.process() {
        Some(process) if process.exit_code.is_none() => Ok((execution, process)),
        _ => Err(Fault::new(Cause::Unready, format!("the process {id} is not running"))),
    }
}
