//! Every execution of this boot. Results are kept within a memory budget, but an id is never
//! forgotten, so nothing runs twice however late its request is repeated.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;

use berth_wire::message::{Cause, Fault, Page, Process};

use super::{Done, Execution, Kind, Stop, cancelled_before_start};
use crate::process::family::{Family, Tag};

const MAX_RUNNING: usize = 256;
const MAX_KEPT: usize = 1024;
const MAX_KEPT_BYTES: usize = 32 << 20;
/// Each remembered id takes about 30 bytes.
const MAX_IDS: usize = 4_000_000;

#[derive(Default)]
pub struct Executions(RefCell<Table>);

#[derive(Default)]
struct Table {
    running: BTreeMap<String, Rc<Execution>>,
    kept: BTreeMap<String, Rc<Execution>>,
    /// The ids and sizes of the kept results, oldest first.
    ages: VecDeque<(String, usize)>,
    kept_bytes: usize,
    expired: BTreeSet<Fingerprint>,
    cancelled_early: BTreeSet<Fingerprint>,
    hasher: RandomState,
    started: u64,
}

type Fingerprint = [u64; 2];

impl Executions {
    /// Returns the execution with this id, and runs `work` for it if there was none.
    pub fn start<F: Future<Output = ()> + 'static>(
        &'static self,
        id: &str,
        kind: Kind,
        timeout_ms: u64,
        work: impl FnOnce(Rc<Execution>) -> F,
    ) -> Result<Rc<Execution>, Fault> {
        let mut table = self.0.borrow_mut();
        match table.find(id)? {
            Some(earlier) if earlier.kind == kind => return Ok(earlier),
            Some(_) => {
                let problem = format!("{id} was already used for another kind of call");
                return Err(Fault::invalid("execution_id", problem));
            }
            None => table.started += 1,
        }
        let execution = Rc::new(Execution::new(id, kind, Tag::nth(table.started), timeout_ms));
        if table.cancelled_early.contains(&table.fingerprint(id)) {
            execution.stop(Stop::Cancelled);
            execution.finish(match kind {
                Kind::Command | Kind::Cell | Kind::Process => Ok(Done::default()),
                Kind::Input | Kind::Write | Kind::Edit => Err(cancelled_before_start(id)),
            });
            return Ok(execution);
        }
        table.check_id_limit()?;
        if table.running.len() >= MAX_RUNNING {
            let problem = format!("{MAX_RUNNING} executions are running or queued; let some end");
            return Err(Fault::new(Cause::Exhausted, problem));
        }
        table.running.insert(id.to_owned(), execution.clone());
        let work = work(execution.clone());
        let finished = execution.clone();
        tokio::task::spawn_local(async move {
            work.await;
            self.0.borrow_mut().keep(finished);
        });
        Ok(execution)
    }

    pub fn find(&self, id: &str) -> Result<Rc<Execution>, Fault> {
        let unknown = || Fault::new(Cause::NotFound, format!("this boot has no execution {id}"));
        self.0.borrow().find(id)?.ok_or_else(unknown)
    }

    /// Returns once the execution has ended, or can never start.
    pub async fn cancel(&self, id: &str) -> Result<(), Fault> {
        let found = self.0.borrow().find(id);
        match found {
            Ok(Some(execution)) => {
                execution.stop(Stop::Cancelled);
                execution.finished().await;
                // A process that ended by itself may have left children.
                if execution.kind == Kind::Process {
                    Family::left_by(execution.tag).kill_and_wait().await;
                }
            }
            Ok(None) => {
                let mut table = self.0.borrow_mut();
                table.check_id_limit()?;
                let fingerprint = table.fingerprint(id);
                table.cancelled_early.insert(fingerprint);
            }
            Err(_expired) => {}
        }
        Ok(())
    }

    pub fn running(&self) -> Vec<Rc<Execution>> {
        self.0.borrow().running.values().cloned().collect()
    }

    pub fn processes(&self, page: &Page) -> Vec<Process> {
        let table = self.0.borrow();
        let all = table.running.values().chain(table.kept.values());
        let mut processes: Vec<_> =
            all.filter(|each| each.id > page.after).filter_map(|each| each.process()).collect();
        processes.sort_by(|a, b| a.id.cmp(&b.id));
        processes.truncate(page.size as usize);
        processes
    }
}

impl Table {
    fn find(&self, id: &str) -> Result<Option<Rc<Execution>>, Fault> {
        if self.expired.contains(&self.fingerprint(id)) {
            let problem = format!("the execution {id} has run, but its result is no longer kept");
            return Err(Fault::new(Cause::Expired, problem));
        }
        Ok(self.running.get(id).or_else(|| self.kept.get(id)).cloned())
    }

    fn keep(&mut self, execution: Rc<Execution>) {
        let id = execution.id.clone();
        let size = execution.size();
        self.running.remove(&id);
        self.kept.insert(id.clone(), execution);
        self.ages.push_back((id, size));
        self.kept_bytes += size;
        while (self.ages.len() > MAX_KEPT || self.kept_bytes > MAX_KEPT_BYTES)
            && let Some((oldest, size)) = self.ages.pop_front()
        {
            self.kept.remove(&oldest);
            self.kept_bytes -= size;
            self.expired.insert(self.fingerprint(&oldest));
        }
    }

    fn check_id_limit(&self) -> Result<(), Fault> {
        if self.expired.len() + self.cancelled_early.len() < MAX_IDS {
            return Ok(());
        }
        let problem = format!("this boot has had {MAX_IDS} executions; park the sandbox to go on");
        Err(Fault::new(Cause::Exhausted, problem))
    }

    fn fingerprint(&self, id: &str) -> Fingerprint {
        [0u8, 1].map(|half| self.hasher.hash_one((half, id)))
    }
}
