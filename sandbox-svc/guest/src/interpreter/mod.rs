//! Persistent shells and Python interpreters, by name. Each runs one program at a time, in order.
//!
//! A command need not wait for a busy shell: a copy of the shell takes over the name, and the
//! running command finishes in the old one. That happens if the new command asks for it, or if the
//! running one is stalled by a slow reader.

mod process;
mod reports;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use berth_wire::message::{Cause, Fault, Limit, Program};
use nix::sys::signal::Signal;
use process::InterpreterProcess;
use tokio::sync::{Mutex, Notify};

use crate::environment::{StartUp, find_program, find_program_in_image};
use crate::execution::{Done, Execution, Kind, WorkResult};
use crate::process::check_cwd;
use crate::scratch::Scratch;
use crate::{Guest, limits};

/// Makes a driver abandon its program. Unlike SIGINT, programs rarely trap or ignore it, and it
/// does nothing to a process that has no handler.
pub const INTERRUPT: Signal = Signal::SIGURG;
const MAX_INTERPRETERS: usize = 64;
const MAX_STATE_BYTES: u64 = 4 << 20;
/// How long a command may wait for its reader before others stop waiting for its shell.
const MAX_STALL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Language {
    Bash,
    Sh,
    Python,
}

#[derive(Default)]
pub struct Interpreters {
    by_name: RefCell<HashMap<Key, Rc<Named>>>,
    /// Whether the sandbox had an earlier boot, whose interpreters' state callers may still expect.
    pub had_earlier_boot: Cell<bool>,
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    python: bool,
    name: String,
}

struct Named {
    /// Keeps waiting programs in order, whichever interpreter each ends up running in.
    queue: Mutex<()>,
    current: RefCell<Rc<Interpreter>>,
}

struct Interpreter {
    /// Outlives each process, so that a shell's saved state does too.
    scratch: Scratch,
    process: Mutex<Option<InterpreterProcess>>,
    used: Cell<bool>,
    /// Notified each time that its program has been stalled for another [`MAX_STALL`].
    stalled: Notify,
    /// Set if a restart replaced it while it was busy. It is then killed, with its jobs, after its
    /// program ends.
    kill_when_done: Cell<bool>,
}

impl Language {
    /// Finds the shell. It is always the image's own: if a broken shell of the user's were used, no
    /// command could remove it.
    pub fn shell() -> Result<(Self, PathBuf), Fault> {
        let missing = "the image has neither bash nor sh, so it cannot run commands";
        let find = |shell: Self| Some((shell, find_program_in_image(shell.program())?));
        let found = find(Self::Bash).or_else(|| find(Self::Sh));
        found.ok_or_else(|| Fault::new(Cause::Unready, missing))
    }

    /// The one that a new shell would run.
    fn python(start_up: &StartUp) -> Result<(Self, PathBuf), Fault> {
        let missing = "the image has no python3 on its PATH; use an image that has, or add it \
                       to the sandbox's apt packages";
        let variables = &start_up.variables;
        let found =
            ["python3", "python"].into_iter().find_map(|name| find_program(variables, name));
        Ok((Self::Python, found.ok_or_else(|| Fault::new(Cause::Unready, missing))?))
    }

    pub fn program(self) -> &'static str {
        match self {
            Self::Bash => "bash",
            Self::Sh => "sh",
            Self::Python => "python3",
        }
    }
}

impl Interpreters {
    /// A script that restores the named shell's directory and exported variables.
    pub fn saved_state(&self, name: &str) -> Vec<u8> {
        let key = Key { python: false, name: name.to_owned() };
        self.by_name
            .borrow()
            .get(&key)
            .map(|named| named.current().saved_state())
            .unwrap_or_default()
    }

    fn get(&self, key: Key) -> Result<Rc<Named>, Fault> {
        let mut interpreters = self.by_name.borrow_mut();
        if let Some(interpreter) = interpreters.get(&key) {
            return Ok(interpreter.clone());
        }
        if interpreters.len() >= MAX_INTERPRETERS {
            interpreters.retain(|_, each| Rc::strong_count(each) > 1 || each.current().is_alive());
        }
        if interpreters.len() >= MAX_INTERPRETERS {
            let problem = format!(
                "{MAX_INTERPRETERS} shells and Python interpreters are open; run `exit` in one"
            );
            return Err(Fault::new(Cause::Exhausted, problem));
        }
        let current = RefCell::new(Rc::new(Interpreter::new(&[])?));
        let named = Rc::new(Named { queue: Mutex::default(), current });
        interpreters.insert(key, named.clone());
        Ok(named)
    }
}

impl Named {
    fn current(&self) -> Rc<Interpreter> {
        self.current.borrow().clone()
    }
}

impl Interpreter {
    fn new(state: &[u8]) -> Result<Self, Fault> {
        let scratch = Scratch::new().map_err(cannot_start)?;
        scratch.write("state", state).map_err(cannot_start)?;
        Ok(Self {
            scratch,
            process: Mutex::default(),
            used: Cell::new(false),
            stalled: Notify::new(),
            kill_when_done: Cell::new(false),
        })
    }

    fn saved_state(&self) -> Vec<u8> {
        self.scratch.read("state", MAX_STATE_BYTES).unwrap_or_default()
    }

    async fn notify_stalls(&self, execution: &Execution) -> Infallible {
        let mut limit = Duration::ZERO;
        loop {
            limit += MAX_STALL;
            execution.stalled_for(limit).await;
            self.stalled.notify_waiters();
        }
    }

    fn is_alive(&self) -> bool {
        self.process
            .try_lock()
            .is_ok_and(|process| process.as_ref().is_some_and(InterpreterProcess::is_alive))
    }
}

/// Starts the default shell ahead of its first command. If that fails, so will the command.
pub async fn prepare_default_shell(guest: &Guest) {
    let start_up = guest.environment.start_up.get(guest).await;
    if let Ok(shell) = guest
        .interpreters
        .get(Key { python: false, name: String::new() })
        .map(|named| named.current())
        && let Ok(mut process) = shell.process.try_lock()
        && !shell.used.get()
    {
        *process = None;
        *process = InterpreterProcess::start(guest, &shell.scratch, false, start_up).ok();
    }
}

pub async fn run(guest: &Guest, execution: &Execution, mut program: Program) -> WorkResult {
    let python = execution.kind == Kind::Cell;
    let name = std::mem::take(&mut program.interpreter);
    let named = guest.interpreters.get(Key { python, name })?;
    let queue_guard = tokio::select! {
        biased;
        () = execution.stopped() => return Ok(Done::default()),
        queue_guard = named.queue.lock() => queue_guard,
    };
    check_cwd(&program.cwd).await?;
    let current = named.current();
    let may_take_over = async {
        if !program.take_over {
            current.stalled.notified().await;
        }
    };
    let copy = OnceCell::new();
    let mut slot = tokio::select! {
        biased;
        () = execution.stopped() => return Ok(Done::default()),
        slot = current.process.lock() => slot,
        () = may_take_over, if !python => {
            let new = Rc::new(Interpreter::new(&current.saved_state())?);
            new.used.set(true);
            current.kill_when_done.set(program.restart);
            named.current.replace(new.clone());
            copy.get_or_init(|| new).process.lock().await
        }
    };
    drop(queue_guard);

    let interpreter = copy.get().unwrap_or(&current);
    let lost_state = copy.get().is_some() && !program.restart;
    let mut result = tokio::select! {
        biased;
        result = run_in(guest, interpreter, &mut slot, execution, program) => result,
        never = interpreter.notify_stalls(execution) => match never {},
    };
    if let Ok(done) = &mut result {
        done.result.restarted |= lost_state;
        done.result.took_over = lost_state;
    }
    if let Some(process) = slot.take_if(|_| interpreter.kill_when_done.get()) {
        process.kill_with_jobs().await;
    }
    result
}

async fn run_in(
    guest: &Guest,
    interpreter: &Interpreter,
    slot: &mut Option<InterpreterProcess>,
    execution: &Execution,
    program: Program,
) -> WorkResult {
    let python = execution.kind == Kind::Cell;
    if program.restart {
        if let Some(old) = slot.take() {
            old.kill_with_jobs().await;
        }
        interpreter.scratch.file("state").map_err(cannot_start)?;
        guest.environment.start_up.forget();
    }

    guest.children.reap_now();
    let is_running = slot.as_ref().is_some_and(InterpreterProcess::is_alive);
    let mut start_up = None;
    if !is_running || !interpreter.used.get() {
        start_up = tokio::select! {
            biased;
            () = execution.stopped() => return Ok(Done::default()),
            start_up = guest.environment.start_up.get(guest) => Some(start_up),
        };
    }
    let died_since_last = if interpreter.used.replace(true) {
        slot.as_ref().is_some_and(|last| !last.is_alive())
    } else {
        guest.interpreters.had_earlier_boot.get() && !program.restart
    };
    if let Some(start_up) = start_up {
        if start_up.has_failed {
            execution.write_error(StartUp::WARNING);
        }
        // The files or the variables may have changed since a shell was started ahead of time.
        if !slot.as_ref().is_some_and(|it| it.is_alive() && it.started_from(&start_up)) {
            *slot = None;
            *slot = Some(start(guest, &interpreter.scratch, python, start_up).await?);
        }
    }
    let Some(process) = slot else { return Err(Fault::new(Cause::Internal, "no interpreter")) };
    let before = guest.limits.counts();
    let ran = process.run(&interpreter.scratch, execution, &program).await;
    let mut done = ran.map_err(|error| Fault::io("cannot pass the code on", &error))?;
    if let Some(fault) = process.refusal(&done) {
        *slot = None;
        return Err(fault);
    }
    done.result.set_exceeded(guest.limits.exceeded_since(before));
    if done.result.exceeded() == Limit::Processes {
        free_process_slots(guest).await;
    }
    done.result.restarted = died_since_last || !process.is_alive();
    if !process.is_alive() {
        *slot = None;
    }
    Ok(done)
}

async fn start(
    guest: &Guest,
    scratch: &Scratch,
    python: bool,
    start_up: Rc<StartUp>,
) -> Result<InterpreterProcess, Fault> {
    match InterpreterProcess::start(guest, scratch, python, start_up.clone()) {
        Err(fault) if fault.cause() == Cause::Exhausted => {
            free_process_slots(guest).await;
            InterpreterProcess::start(guest, scratch, python, start_up)
        }
        started => started,
    }
}

async fn free_process_slots(guest: &Guest) {
    limits::free_process_slots(guest);
    // A killed process keeps its slot until it has died and been reaped.
    tokio::time::sleep(Duration::from_millis(250)).await;
}

fn cannot_start(error: std::io::Error) -> Fault {
    Fault::io("cannot start the interpreter", &error)
}
