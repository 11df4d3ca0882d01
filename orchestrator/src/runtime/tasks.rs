//! The Tokio tasks that carry out a session's pending effects.
//!
//! Dropping [`Tasks`] aborts them all and cleans nothing up, as a crash would: commands keep
//! running in their sandbox, and the session's next driver re-attaches to them.

use std::collections::BTreeMap;

use berth_machine::driver::{Task, TaskAction};
use berth_machine::{EffectId, EffectResult, Work};
use tokio::task::{AbortHandle, JoinSet};
use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub struct Tasks {
    handles: BTreeMap<EffectId, (AbortHandle, CancellationToken)>,
    running: JoinSet<(EffectId, EffectResult)>,
}

/// What a task is asked to do.
pub struct Assignment {
    pub id: EffectId,
    pub work: Work,
    /// Whether no earlier task can have started this effect.
    pub is_first: bool,
    pub cancel: CancellationToken,
}

#[derive(Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "boxing would add an allocation to every step")]
pub enum Ended {
    Returned(EffectId, EffectResult),
    Panicked(EffectId),
}

impl Tasks {
    /// `perform` is called if the action starts a task.
    pub fn apply<F>(&mut self, action: TaskAction, perform: impl FnOnce(Assignment) -> F)
    where
        F: Future<Output = EffectResult> + Send + 'static,
    {
        match action {
            TaskAction::Start(Task { id, work, is_first, is_cancelled }) => {
                let cancel = CancellationToken::new();
                if is_cancelled {
                    cancel.cancel();
                }
                let result = perform(Assignment { id, work, is_first, cancel: cancel.clone() });
                let task = self.running.spawn(async move { (id, result.await) });
                self.handles.insert(id, (task, cancel));
            }
            TaskAction::Cancel(id) => {
                if let Some((_, cancel)) = self.handles.get(&id) {
                    cancel.cancel();
                }
            }
            TaskAction::Abort(id) => {
                if let Some((task, _)) = self.handles.remove(&id) {
                    task.abort();
                }
            }
        }
    }

    /// Waits for a task to end. Never returns while there is none.
    pub async fn next(&mut self) -> Ended {
        while let Some(joined) = self.running.join_next().await {
            match joined {
                Ok((id, result)) => return Ended::Returned(id, result),
                Err(error) if error.is_panic() => {
                    // A task that was aborted is no longer listed, and its effect is settled.
                    let mut found =
                        self.handles.extract_if(.., |_, (task, _)| task.id() == error.id());
                    if let Some((id, _)) = found.next() {
                        return Ended::Panicked(id);
                    }
                }
                Err(_aborted) => {}
            }
        }
        std::future::pending().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: EffectId = EffectId(5);

    fn start(id: EffectId, is_cancelled: bool) -> TaskAction {
        TaskAction::Start(Task { id, work: Work::CallModel, is_first: true, is_cancelled })
    }

    fn result() -> EffectResult {
        EffectResult::CellStopped { confirmed: true }
    }

    async fn until_cancelled(assignment: Assignment) -> EffectResult {
        assignment.cancel.cancelled().await;
        result()
    }

    #[tokio::test]
    async fn a_panic_in_a_task_is_reported() {
        let mut tasks = Tasks::default();
        tasks.apply(start(ID, false), |_| async { panic!("on purpose") });
        assert_eq!(tasks.next().await, Ended::Panicked(ID));
    }

    #[tokio::test]
    async fn a_cancelled_task_still_returns_its_result() {
        let mut tasks = Tasks::default();
        tasks.apply(start(ID, false), until_cancelled);
        tasks.apply(TaskAction::Cancel(ID), until_cancelled);
        assert_eq!(tasks.next().await, Ended::Returned(ID, result()));
    }

    #[tokio::test]
    async fn an_aborted_task_returns_nothing() {
        let mut tasks = Tasks::default();
        tasks.apply(start(EffectId(1), true), until_cancelled);
        tasks.apply(TaskAction::Abort(EffectId(1)), until_cancelled);
        tasks.apply(start(ID, true), until_cancelled);
        assert_eq!(tasks.next().await, Ended::Returned(ID, result()));
    }
}
