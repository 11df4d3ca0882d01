//! What a search has found and what it has left out, within its limits of size and time.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use berth_wire::Sender;
use berth_wire::message::{Cause, Fault, Hit, MAX_NOTED_PATHS, Problem};

const TIME_LIMIT: Duration = Duration::from_secs(60);

pub struct Findings<'a> {
    hits: Vec<Hit>,
    limit: usize,
    /// The first few paths with each problem, and how many there are.
    notes: BTreeMap<Problem, (Vec<String>, u64)>,
    caller: &'a Sender,
    deadline: Instant,
}

impl<'a> Findings<'a> {
    pub fn new(limit: u32, caller: &'a Sender) -> Self {
        let deadline = Instant::now() + TIME_LIMIT;
        Self { hits: Vec::new(), limit: limit as usize, notes: BTreeMap::new(), caller, deadline }
    }

    /// For a separate, short search that ends at its first hit.
    pub fn probe(&self, time_limit: Duration) -> Self {
        Self { deadline: Instant::now() + time_limit, ..Self::new(1, self.caller) }
    }

    pub fn add(&mut self, path: &Path, hit: Hit) {
        if self.hits.len() < self.limit {
            self.hits.push(Hit { path: path.to_string_lossy().into(), ..hit });
        }
    }

    pub fn note(&mut self, problem: Problem, path: &Path) {
        let (paths, count) = self.notes.entry(problem).or_default();
        *count += 1;
        if paths.len() < MAX_NOTED_PATHS {
            paths.push(path.to_string_lossy().into());
        }
    }

    pub fn first_path(&self) -> Option<&Path> {
        self.hits.first().map(|hit| hit.path.as_ref())
    }

    pub fn is_empty(&self) -> bool {
        self.hits.is_empty()
    }

    pub fn should_stop(&self) -> bool {
        self.hits.len() >= self.limit || self.is_late()
    }

    fn is_late(&self) -> bool {
        self.caller.is_abandoned() || Instant::now() > self.deadline
    }

    pub fn finish(self) -> Result<Vec<Hit>, Fault> {
        if self.is_late() {
            let problem = format!("the search took over {TIME_LIMIT:?}; give a narrower path");
            return Err(Fault::new(Cause::Exhausted, problem));
        }
        let notes = self.notes.into_iter().flat_map(|(problem, (paths, count))| {
            let problem = Some(problem.into());
            paths.into_iter().map(move |path| Hit { path, count, problem, ..Hit::default() })
        });
        Ok(notes.chain(self.hits).collect())
    }
}
