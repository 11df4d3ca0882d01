//! Terminals for people: a shell on a pseudo-terminal, kept by id with its recent output.
//!
//! A terminal belongs to no connection, so it continues if the service disconnects. Any number of
//! calls may attach to it. The newest of them sets the pace: the program is blocked while that one
//! lags, so it misses nothing, and a client that has frozen cannot block the one that replaces it.

mod attach;
mod launch;
mod scrollback;
mod table;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;
use std::rc::Rc;

pub use attach::attach;
use berth_wire::message::TerminalInfo;
use nix::sys::signal::Signal;
use scrollback::Scrollback;
pub use table::Terminals;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

use crate::process::Child;
use crate::process::family::Family;

/// How far the newest client may lag. The rest of the scrollback is for what is still in the
/// terminal when its program ends.
const MAX_LAG: u64 = scrollback::CAPACITY as u64 / 4;
/// More than a terminal buffers.
const MAX_DRAINED: usize = 128 << 10;
const READ_BYTES: usize = 16 << 10;
const MAX_WRITERS: usize = 256;

/// A count of bytes, shared between a terminal and a call.
type Offset = Rc<Cell<u64>>;

struct Terminal {
    info: TerminalInfo,
    child: Child,
    family: Family,
    state: RefCell<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// `None` once the program has ended. Closing it hangs up on whatever the program left behind.
    master: Option<Rc<AsyncFd<File>>>,
    output: Scrollback,
    exit_code: Option<i32>,
    /// How much output each attached call has sent, oldest call first.
    readers: Vec<Offset>,
    /// How much of each writer's input has been typed, with the latest to attach last.
    writers: VecDeque<(String, Offset)>,
}

impl Terminal {
    /// Keeps the program's output until it ends.
    async fn run(&self) {
        let Some(master) = self.master() else { return };
        let mut buffer = vec![0; READ_BYTES];
        let pump = async {
            loop {
                self.wait_for(|state| (state.lag() <= MAX_LAG).then_some(())).await;
                match master.async_io(Interest::READABLE, |mut it| it.read(&mut buffer)).await {
                    Ok(count @ 1..) => self.update(|state| state.output.append(&buffer[..count])),
                    _ => break,
                }
                // A program that never stops writing must not starve the guest's other work.
                tokio::task::yield_now().await;
            }
            self.child.exited().await
        };
        let exit_code = tokio::select! {
            exit_code = self.child.exited() => exit_code,
            exit_code = pump => exit_code,
        };
        let mut last = Vec::new();
        // This ends with an error as soon as there is nothing to read.
        let _ = master.get_ref().take(MAX_DRAINED as u64).read_to_end(&mut last);
        self.update(|state| {
            state.output.append(&last);
            state.master = None;
            state.exit_code = Some(exit_code);
        });
    }

    /// Kills everything that was started from it.
    async fn close(&self) {
        self.child.signal(Signal::SIGSTOP);
        self.family.kill();
        self.child.signal(Signal::SIGKILL);
        self.family.kill_and_wait().await;
        self.ended().await;
    }

    fn info(&self) -> TerminalInfo {
        TerminalInfo { attachments: self.state.borrow().readers.len() as i32, ..self.info.clone() }
    }

    fn master(&self) -> Option<Rc<AsyncFd<File>>> {
        self.state.borrow().master.clone()
    }

    fn is_running(&self) -> bool {
        self.state.borrow().exit_code.is_none()
    }

    async fn ended(&self) {
        self.wait_for(|state| state.exit_code).await;
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.borrow_mut());
        self.changed.notify_waiters();
    }

    async fn wait_for<T>(&self, check: impl Fn(&State) -> Option<T>) -> T {
        loop {
            if let Some(found) = check(&self.state.borrow()) {
                return found;
            }
            self.changed.notified().await;
        }
    }
}

impl State {
    fn lag(&self) -> u64 {
        self.readers.last().map_or(0, |sent| self.output.end().saturating_sub(sent.get()))
    }

    /// How much of this writer's input has been typed.
    fn writer(&mut self, id: &str) -> Offset {
        let known = self.writers.iter().position(|(known, _)| known == id);
        let known = known.and_then(|index| self.writers.remove(index));
        let typed = known.map(|(_, typed)| typed).unwrap_or_default();
        if self.writers.len() == MAX_WRITERS {
            self.writers.pop_front();
        }
        self.writers.push_back((id.into(), typed.clone()));
        typed
    }
}
