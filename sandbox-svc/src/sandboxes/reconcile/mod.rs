//! The sweep: compares the service's records with what the backend has, and fixes the differences
//! in both directions.
//!
//! [`plan()`] decides what to do, and this module gathers its input and carries it out. If the
//! backend cannot be listed, nothing is changed.

mod plan;

use std::collections::BTreeSet;
use std::time::{Instant, SystemTime};

use futures::{StreamExt, stream};

pub use plan::GracePeriods;
use plan::{Action, Claim, Wanted, plan};

use crate::backend::FilesStatus;
use crate::sandboxes::error::Result;
use crate::sandboxes::{Parts, Sandboxes};

const CONCURRENT_ACTIONS: usize = 8;

/// Runs one sweep. An action that fails does not stop the others, and the next sweep retries it.
#[tracing::instrument(skip_all)]
pub async fn sweep(sandboxes: &Sandboxes, grace_periods: GracePeriods) {
    let started = Instant::now();
    let swept = try_sweep(sandboxes, grace_periods).await;
    if let Err(error) = &swept {
        tracing::warn!(%error, "a sweep failed");
    }
    metrics::histogram!("berth_sandbox_sweep_seconds", "outcome" => result_label(&swept))
        .record(started.elapsed());
}

async fn try_sweep(sandboxes: &Sandboxes, grace_periods: GracePeriods) -> Result<()> {
    let observed = sandboxes.parts.backend.list().await?;
    let wanted = wanted(sandboxes).await?;
    let now = SystemTime::now();
    metrics::gauge!("berth_sandbox_unclaimed_files").set(wanted.unclaimed.len() as f64);

    let actions = stream::iter(plan(&wanted, &observed, grace_periods, now));
    actions.for_each_concurrent(CONCURRENT_ACTIONS, |action| act(sandboxes, action)).await;

    let in_use: BTreeSet<_> =
        sandboxes.all().iter().map(|sandbox| sandbox.record().image()).collect();
    let cutoff = now.checked_sub(grace_periods.quarantine).unwrap_or(SystemTime::UNIX_EPOCH);
    Ok(sandboxes.parts.images.delete_unused(&in_use, cutoff).await?)
}

/// Files go from held to claimed to pending delete. Reading in that order means that none is missed
/// while it moves.
async fn wanted(sandboxes: &Sandboxes) -> Result<Wanted> {
    let launcher = &sandboxes.parts.launcher;
    let held = launcher.holds.all();
    let claims = sandboxes.all().into_iter().map(|sandbox| {
        let key = sandbox.key.clone();
        let record = sandbox.record();
        let ready = sandbox.ready_link().is_some();
        let keeps_container = !record.layer_pending;
        (
            sandbox.files,
            Claim {
                key,
                parked: record.is_parked(),
                keeps_container,
                ready,
                expiry: record.expiry(),
            },
        )
    });
    let sandboxes = claims.collect();
    let (pending_delete, unclaimed) = launcher
        .registry
        .with(|registry| Ok((registry.pending_deletes()?, registry.unclaimed()?)))
        .await?;
    Ok(Wanted { sandboxes, held, pending_delete, unclaimed })
}

async fn act(sandboxes: &Sandboxes, action: Action) {
    let done = carry_out(sandboxes, &action).await;
    let Some(done) = done.transpose() else { return };
    match &done {
        Ok(()) => tracing::info!(?action, "the sweep acted"),
        Err(error) => tracing::warn!(?action, %error, "the sweep could not act"),
    }
    let labels = [("action", name(&action)), ("outcome", result_label(&done))];
    metrics::counter!("berth_sandbox_sweep_actions_total", &labels).increment(1);
}

/// Returns `None` if the action is no longer needed.
async fn carry_out(sandboxes: &Sandboxes, action: &Action) -> Result<Option<()>> {
    let Parts { backend, registry, launcher, .. } = &sandboxes.parts;
    match *action {
        Action::Expire(ref key) | Action::Revive(ref key) | Action::Stop(ref key) => {
            // The plan may be out of date, so check again under the sandbox's lock.
            let Some(guard) = sandboxes.locks.try_lock(key) else { return Ok(None) };
            let Ok(sandbox) = sandboxes.get(key) else { return Ok(None) };
            let record = sandbox.record();
            let expired = record.expiry().is_some_and(|expiry| expiry <= SystemTime::now());
            match action {
                Action::Expire(_) if expired => sandboxes.delete_locked(&guard).await?,
                Action::Stop(_) if record.is_parked() => sandboxes.stop_parked(&sandbox).await?,
                Action::Revive(_) if !record.is_parked() => {
                    drop(sandboxes.make_ready(&guard).await?)
                }
                _ => return Ok(None),
            }
        }
        Action::MarkUsed(ref container, files) => backend.mark_used(container, files).await?,
        Action::RemoveOrphan(ref container) => backend.remove_container(container).await?,
        Action::Purge(files) => launcher.purge(files).await?,
        Action::Quarantine(files) => {
            // A delete may have finished since the listing. Then there is nothing to quarantine.
            if backend.files_status(files).await? == FilesStatus::Missing {
                return Ok(None);
            }
            registry.with(move |registry| registry.set_unclaimed(files, true)).await?;
        }
        Action::Release(files) => {
            registry.with(move |registry| registry.set_unclaimed(files, false)).await?;
        }
    }
    Ok(Some(()))
}

fn name(action: &Action) -> &'static str {
    match action {
        Action::Expire(_) => "expire",
        Action::Revive(_) => "revive",
        Action::Stop(_) => "stop",
        Action::MarkUsed(..) => "mark_used",
        Action::RemoveOrphan(_) => "remove_orphan",
        Action::Purge(_) => "purge",
        Action::Quarantine(_) => "quarantine",
        Action::Release(_) => "release",
    }
}

fn result_label<T>(result: &Result<T>) -> &'static str {
    if result.is_ok() { "ok" } else { "failed" }
}
