//! Every terminal that is running, and the last few that ended, whose clients may not have heard.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use berth_wire::message::{Attach, Cause, Fault, Page, TerminalInfo};

use super::Terminal;
use super::launch::launch;
use crate::{Guest, container};

const MAX_RUNNING: usize = 16;
const MAX_ENDED: usize = 8;

#[derive(Default)]
pub struct Terminals {
    /// Those that have ended are in the order of their ends.
    all: RefCell<Vec<Rc<Terminal>>>,
    started: Cell<u64>,
}

impl Terminals {
    pub(super) async fn find_or_start(
        &'static self,
        guest: &Guest,
        request: &Attach,
    ) -> Result<Rc<Terminal>, Fault> {
        if !request.run_id.is_empty() {
            let all = self.all.borrow();
            let mut named = all.iter().filter(|it| it.info.id == request.id);
            let run = named.find(|it| it.info.run_id == request.run_id);
            return run.cloned().ok_or_else(|| gone(&request.id));
        }
        guest.environment.check_secrets()?;
        container::user().check_allowed(guest.refuse_root.get())?;
        let start_up = guest.environment.start_up.get(guest).await;
        // Nothing waits from here on, so two calls cannot both start it.
        if let Some(terminal) = self.running(&request.id) {
            return Ok(terminal);
        }
        if self.all.borrow().iter().filter(|it| it.is_running()).count() >= MAX_RUNNING {
            let problem =
                format!("the sandbox has its limit of {MAX_RUNNING} terminals; close one");
            return Err(Fault::new(Cause::Exhausted, problem));
        }
        self.started.set(self.started.get() + 1);
        let (terminal, in_use) = launch(guest, &start_up, request, self.started.get())?;
        let terminal = Rc::new(terminal);
        self.all.borrow_mut().push(terminal.clone());
        let running = terminal.clone();
        tokio::task::spawn_local(async move {
            running.run().await;
            drop(in_use);
            self.retire(running);
        });
        Ok(terminal)
    }

    pub fn list(&self, page: &Page) -> Vec<TerminalInfo> {
        let all = self.all.borrow();
        let wanted = all.iter().filter(|it| it.is_running() && it.info.id > page.after);
        let mut terminals = Vec::from_iter(wanted.map(|it| it.info()));
        terminals.sort_by(|a, b| a.id.cmp(&b.id));
        terminals.truncate(page.size as usize);
        terminals
    }

    pub async fn close(&self, id: &str) -> Result<(), Fault> {
        self.running(id).ok_or_else(|| gone(id))?.close().await;
        Ok(())
    }

    fn running(&self, id: &str) -> Option<Rc<Terminal>> {
        self.all.borrow().iter().find(|it| it.info.id == id && it.is_running()).cloned()
    }

    fn retire(&self, terminal: Rc<Terminal>) {
        let mut all = self.all.borrow_mut();
        all.retain(|other| !Rc::ptr_eq(other, &terminal));
        all.push(terminal);
        if all.iter().filter(|it| !it.is_running()).count() > MAX_ENDED
            && let Some(oldest) = all.iter().position(|it| !it.is_running())
        {
            all.remove(oldest);
        }
    }
}

fn gone(id: &str) -> Fault {
    let problem = format!("the terminal {id} is gone: its program ended, or the sandbox stopped");
    Fault::new(Cause::NotFound, problem)
}
