//! Tracks which pending effects have a task, and says which tasks to start, cancel and abort.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use crate::core::{Effect, EffectId, Time, Work};

/// Keeps a task that panics every time from spinning.
const RESTART_DELAY: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "boxing would add an allocation to every step")]
pub enum TaskAction {
    Start(Task),
    /// Ask the task to finish early. It still ends with a result.
    Cancel(EffectId),
    /// The effect is settled. Drop its task, which may already have ended.
    Abort(EffectId),
}

/// An effect to carry out.
#[derive(Debug, PartialEq)]
pub struct Task {
    pub id: EffectId,
    pub work: Work,
    /// Whether no earlier task can have started this effect.
    pub is_first: bool,
    /// Whether the effect was cancelled before this task started.
    pub is_cancelled: bool,
}

pub(super) struct Tasks {
    /// The head of the log when this driver took over. Effects up to it may have been started.
    inherited: i64,
    /// For each effect that has a task, whether the task has been cancelled.
    started: BTreeMap<EffectId, bool>,
    /// For each pending effect whose task has panicked, when a new task may start.
    panicked: BTreeMap<EffectId, Time>,
}

impl Tasks {
    pub fn new(inherited: i64) -> Self {
        Self { inherited, started: BTreeMap::new(), panicked: BTreeMap::new() }
    }

    /// Returns whether this is the effect's first panic.
    pub fn panicked(&mut self, id: EffectId, now: Time) -> bool {
        self.started.remove(&id);
        self.panicked.insert(id, now + RESTART_DELAY).is_none()
    }

    pub fn next_restart(&self) -> Option<Time> {
        let waiting = self.panicked.iter().filter(|(id, _)| !self.started.contains_key(id));
        waiting.map(|(_, time)| *time).min()
    }

    pub fn reconcile(&mut self, pending: BTreeMap<EffectId, Effect>, now: Time) -> Vec<TaskAction> {
        self.panicked.retain(|id, _| pending.contains_key(id));
        let settled = self.started.extract_if(.., |id, _| !pending.contains_key(id));
        let mut actions: Vec<_> = settled.map(|(id, _)| TaskAction::Abort(id)).collect();
        for (id, Effect { work, cancelled }) in pending {
            let restart_time = self.panicked.get(&id);
            match self.started.entry(id) {
                Entry::Vacant(_) if restart_time.is_some_and(|time| *time > now) => {}
                Entry::Vacant(entry) => {
                    entry.insert(cancelled);
                    let is_first = id.0 > self.inherited && restart_time.is_none();
                    let task = Task { id, work, is_first, is_cancelled: cancelled };
                    actions.push(TaskAction::Start(task));
                }
                Entry::Occupied(mut entry) if cancelled && !entry.get() => {
                    entry.insert(true);
                    actions.push(TaskAction::Cancel(id));
                }
                Entry::Occupied(_) => {}
            }
        }
        actions
    }
}
