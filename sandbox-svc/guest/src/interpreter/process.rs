//! One interpreter process, which runs one of the `driver` scripts, and the protocol for talking to
//! it.
//!
//! For each program, the guest writes the file `source`, creates new pipes `stdout` and `stderr`,
//! and writes `NUMBER STDIN_PATH` to the pipe `go`. The driver answers on the pipe `reports`.
//!
//! For a command with a directory of its own, the link `cwd` leads there, and the line has a third
//! word.
//!
//! For a cell with tools, their names are in the file `tools`, and the line has a third word. To
//! call one, the driver reports `call` with a name and arguments. The guest then writes the file
//! `answer`, and writes `NUMBER INDEX IS_ERROR` to the pipe `answers`.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use berth_wire::message::{Cause, Fault, Program};
use nix::sys::signal::{Signal, killpg};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::reports::Reports;
use super::{INTERRUPT, Language, cannot_start};
use crate::Guest;
use crate::environment::StartUp;
use crate::execution::{Capture, Done, Execution};
use crate::process::family::Family;
use crate::process::{Child, user_command};
use crate::scratch::{self, BASH_DRIVER, PYTHON_LAUNCHER, SH_DRIVER, Scratch};

/// How long an interpreter has to abandon a program before it is killed and its variables are lost.
const INTERRUPT_GRACE: Duration = Duration::from_secs(3);
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(250);
/// The status of `launcher.py` under a Python that cannot run the driver.
const TOO_OLD: i32 = 86;

pub struct InterpreterProcess {
    language: Language,
    program: PathBuf,
    start_up: Rc<StartUp>,
    child: Child,
    source: File,
    go: File,
    answers: File,
    reports: Reports,
    programs_run: u64,
}

impl InterpreterProcess {
    pub fn start(
        guest: &Guest,
        scratch: &Scratch,
        python: bool,
        start_up: Rc<StartUp>,
    ) -> Result<Self, Fault> {
        let (language, program) =
            if python { Language::python(&start_up) } else { Language::shell() }?;
        Self::spawn(guest, scratch, language, program, start_up).map_err(cannot_start)
    }

    fn spawn(
        guest: &Guest,
        scratch: &Scratch,
        language: Language,
        program: PathBuf,
        start_up: Rc<StartUp>,
    ) -> io::Result<Self> {
        scratch::prepare()?;
        scratch.write("functions", &start_up.functions)?;
        let source = scratch.file("source")?;
        let go = scratch.fifo("go")?;
        let answers = scratch.fifo("answers")?;
        let reports = Reports::new(scratch.fifo("reports")?)?;
        let mut command = user_command(guest, &program, &start_up.variables)?;
        match language {
            // On one line, so that errors give the line numbers that `bash -c` would.
            Language::Bash => command
                .arg0("bash")
                .args(["-c", &format!(". {BASH_DRIVER}; eval \"$__berth_loop\"")]),
            Language::Sh => command.arg0("sh").args(["-c", &format!(". {SH_DRIVER}")]),
            Language::Python => command.arg(PYTHON_LAUNCHER),
        };
        command.env("__berth_scratch", scratch.path());
        let child = guest.children.spawn(command)?;
        Ok(Self {
            language,
            program,
            start_up,
            child,
            source,
            go,
            answers,
            reports,
            programs_run: 0,
        })
    }

    pub fn started_from(&self, start_up: &Rc<StartUp>) -> bool {
        Rc::ptr_eq(&self.start_up, start_up)
    }

    /// Why the program was not run, if this Python is too old.
    pub fn refusal(&self, done: &Done) -> Option<Fault> {
        let is_too_old = self.language == Language::Python
            && self.programs_run == 1
            && done.result.exit_code == TOO_OLD;
        is_too_old.then(|| {
            let program = self.program.display();
            let problem =
                format!("cells need Python 3.8, and {program} is older; run it in a shell");
            Fault::new(Cause::Unready, problem)
        })
    }

    pub fn is_alive(&self) -> bool {
        self.child.is_alive()
    }

    pub async fn kill_with_jobs(self) {
        if self.is_alive() {
            let _ = killpg(self.child.pid, Signal::SIGKILL);
            self.child.exited().await;
        }
    }

    pub async fn run(
        &mut self,
        scratch: &Scratch,
        execution: &Execution,
        program: &Program,
    ) -> io::Result<Done> {
        self.programs_run += 1;
        self.source.write_all_at(program.source.as_bytes(), 0)?;
        self.source.set_len(program.source.len() as u64)?;
        let capture = Capture::new(scratch)?;
        let (stdin, stdin_path) = if program.stdin.is_empty() {
            (None, "/dev/null".into())
        } else {
            let pipe = pipe::Sender::from_file_unchecked(scratch.fifo("stdin")?)?;
            (Some(pipe), scratch.path().join("stdin"))
        };
        let family = Family::start(self.child.pid, execution.tag);
        let number = self.programs_run;
        let mut line = format!("{number} {}", stdin_path.display());
        if !program.tools.is_empty() {
            scratch.write("tools", program.tools.join("\n").as_bytes())?;
            line += " tools";
        }
        if !program.cwd.is_empty() {
            scratch.link("cwd", &program.cwd)?;
            line += " cwd";
        }
        self.go.write_all((line + "\n").as_bytes())?;

        let call_tool = async |call: String| {
            let offered = call
                .split_once('\n')
                .filter(|(name, _)| program.tools.iter().any(|tool| tool == name));
            let (name, arguments) = offered.ok_or(io::ErrorKind::InvalidData)?;
            let answer = execution.ask(name.into(), arguments.into()).await;
            scratch.write("answer", answer.text.as_bytes())?;
            self.answers.write_all(
                format!("{number} {} {}\n", answer.index, u8::from(answer.is_error)).as_bytes(),
            )
        };

        let stdin_opened = Notify::new();
        let feed = async {
            if let Some(mut pipe) = stdin {
                let _ = pipe.write_all(&program.stdin).await;
                // Keep the pipe open until the driver has opened it, or its content would be lost.
                stdin_opened.notified().await;
            }
            std::future::pending().await
        };
        let supervise = async {
            let mut done = Done::default();
            let reported = tokio::select! {
                biased;
                read = self.reports.read(number, &mut done, &stdin_opened, call_tool) => read.is_ok(),
                _ = self.child.exited() => false,
                () = interrupt_on_stop(self.language, &self.child, execution, &family) => false,
                never = feed => never,
            };
            if !reported {
                self.child.signal(Signal::SIGKILL);
                done.result.exit_code = self.child.exited().await;
                if self.language == Language::Python && !execution.is_stopped() {
                    super::reports::report_interpreter_exit(&mut done);
                }
            }
            if execution.is_stopped() {
                family.kill_and_wait().await;
            }
            done
        };
        Ok(capture.during(execution, supervise).await)
    }
}

/// Waits for a stop or the timeout, and then keeps interrupting the program. Returns if the grace
/// period ends, and then the interpreter itself must be killed.
async fn interrupt_on_stop(
    language: Language,
    interpreter: &Child,
    execution: &Execution,
    family: &Family,
) {
    execution.stopped_or_timed_out().await;
    // Let the capture see the stop before any process dies.
    tokio::task::yield_now().await;
    // A POSIX shell has no way to abandon a command.
    let deadline =
        Instant::now() + if language == Language::Sh { Duration::ZERO } else { INTERRUPT_GRACE };
    while Instant::now() < deadline {
        // Stop the interpreter, so that it cannot start another step between the interrupt and the
        // kills.
        interpreter.signal(Signal::SIGSTOP);
        interpreter.signal(INTERRUPT);
        family.kill();
        interpreter.signal(Signal::SIGCONT);
        sleep(INTERRUPT_INTERVAL).await;
    }
    interpreter.signal(Signal::SIGSTOP);
    family.kill();
}

impl Drop for InterpreterProcess {
    fn drop(&mut self) {
        self.child.signal(Signal::SIGKILL);
    }
}
