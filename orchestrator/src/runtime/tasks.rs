//! The tasks that carry out a session's pending effects. Dropping them leaves the world as a crash
//! would: commands run on in their sandbox, for a successor to re-attach.

use std::collections::BTreeMap;

use berth_machine::{Effect, EffectId, Input, Outcome, Work};
use tokio::task::{AbortHandle, JoinSet};
use tokio_util::sync::CancellationToken;

pub struct Tasks {
    /// The head of the log when this driver took over.
    inherited: i64,
    running: BTreeMap<EffectId, (AbortHandle, CancellationToken)>,
    outcomes: JoinSet<Input>,
}

pub struct Assignment {
    pub id: EffectId,
    pub work: Work,
    /// Whether no earlier driver can have dispatched this effect.
    pub is_first: bool,
    pub cancel: CancellationToken,
}

impl Tasks {
    pub fn new(inherited: i64) -> Self {
        Self { inherited, running: BTreeMap::new(), outcomes: JoinSet::new() }
    }

    /// Starts what is pending and not running, and stops what is running and not pending.
    pub fn sync<F>(
        &mut self,
        pending: BTreeMap<EffectId, Effect>,
        perform: impl Fn(Assignment) -> F,
    ) where
        F: Future<Output = Outcome> + Send + 'static,
    {
        self.running
            .extract_if(.., |id, _| !pending.contains_key(id))
            .for_each(|(_, (task, _))| task.abort());
        for (id, Effect { work, cancelled }) in pending {
            let cancel =
                self.running.get(&id).map(|(_, cancel)| cancel.clone()).unwrap_or_default();
            if cancelled {
                cancel.cancel();
            }
            self.running.entry(id).or_insert_with(|| {
                let outcome = perform(Assignment {
                    id,
                    work,
                    is_first: id.0 > self.inherited,
                    cancel: cancel.clone(),
                });
                (self.outcomes.spawn(async move { Input::Outcome(id, outcome.await) }), cancel)
            });
        }
    }

    /// The next outcome. A task's panic is an input like any other.
    pub async fn next(&mut self) -> Input {
        while let Some(joined) = self.outcomes.join_next().await {
            match joined {
                Ok(input) => return input,
                Err(error) if error.is_panic() => return Input::Panicked,
                Err(_aborted) => {}
            }
        }
        std::future::pending().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pending(id: i64, cancelled: bool) -> BTreeMap<EffectId, Effect> {
        [(EffectId(id), Effect { work: Work::CallModel, cancelled })].into()
    }

    #[tokio::test]
    async fn a_panic_in_a_task_reaches_the_machine() {
        let mut tasks = Tasks::new(0);
        tasks.sync(pending(1, false), |_| async { panic!("on purpose") });
        assert_eq!(tasks.next().await, Input::Panicked);
    }

    #[tokio::test]
    async fn an_inherited_effect_is_started_once_and_then_told_to_stop() {
        let mut tasks = Tasks::new(5);
        tasks.sync(pending(5, false), |job| async move {
            job.cancel.cancelled().await;
            Outcome::Parked { confirmed: job.is_first, lost_paths: Vec::new() }
        });
        tasks.sync(pending(5, true), |_| async { panic!("started twice") });
        assert_eq!(
            tasks.next().await,
            Input::Outcome(
                EffectId(5),
                Outcome::Parked { confirmed: false, lost_paths: Vec::new() }
            )
        );
    }
}
