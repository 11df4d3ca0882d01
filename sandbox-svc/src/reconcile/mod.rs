//! The sweep: compares the records with the engine, in both directions, and mends the difference.

mod plan;

use std::collections::BTreeSet;
use std::time::{Instant, SystemTime};

use futures::{StreamExt, stream};

pub use plan::Patience;
use plan::{Action, Claim, Observed, Wanted, plan};

use crate::error::Result;
use crate::sandboxes::Sandboxes;

const CONCURRENT_ACTIONS: usize = 8;

/// One action's failure does not stop the rest; the next sweep tries it again.
#[tracing::instrument(skip_all)]
pub async fn sweep(sandboxes: &Sandboxes, patience: Patience) {
    let started = Instant::now();
    let swept = try_sweep(sandboxes, patience).await;
    if let Err(error) = &swept {
        tracing::warn!(%error, "a sweep failed");
    }
    metrics::histogram!("berth_sandbox_sweep_seconds", "outcome" => outcome(&swept))
        .record(started.elapsed());
}

async fn try_sweep(sandboxes: &Sandboxes, patience: Patience) -> Result<()> {
    let engine = &sandboxes.parts.launcher.engine;
    // Volumes first: a container that was being created along with one is then likelier to be seen.
    let volumes = engine.volumes().await?;
    let observed = Observed { containers: engine.containers(None).await?, volumes };
    let (wanted, now) = (wanted(sandboxes).await?, SystemTime::now());
    metrics::gauge!("berth_sandbox_unclaimed_files").set(wanted.unclaimed.len() as f64);

    let actions = stream::iter(plan(&wanted, &observed, patience, now));
    actions.for_each_concurrent(CONCURRENT_ACTIONS, |action| act(sandboxes, action)).await;

    let in_use: BTreeSet<_> =
        sandboxes.all().iter().map(|sandbox| sandbox.record().image_id.clone()).collect();
    let cutoff = now.checked_sub(patience.quarantine).unwrap_or(SystemTime::UNIX_EPOCH);
    Ok(sandboxes.parts.images.remove_unused(&in_use, cutoff).await?)
}

/// Reads in the order that files move in, held to claimed to doomed, so that none is missed.
async fn wanted(sandboxes: &Sandboxes) -> Result<Wanted> {
    let launcher = &sandboxes.parts.launcher;
    let held = launcher.holds.all();
    let claims = sandboxes.all().into_iter().map(|sandbox| {
        let (key, record, ready) =
            (sandbox.key.clone(), sandbox.record(), sandbox.ready_link().is_some());
        (sandbox.files, Claim { key, parked: record.is_parked(), ready, expiry: record.expiry() })
    });
    let sandboxes = claims.collect();
    let (doomed, unclaimed) =
        launcher.registry.with(|registry| Ok((registry.doomed()?, registry.unclaimed()?))).await?;
    Ok(Wanted { sandboxes, held, doomed, unclaimed })
}

async fn act(sandboxes: &Sandboxes, action: Action) {
    let done = carry_out(sandboxes, &action).await;
    let Some(done) = done.transpose() else { return };
    match &done {
        Ok(()) => tracing::info!(?action, "the sweep acted"),
        Err(error) => tracing::warn!(?action, %error, "the sweep could not act"),
    }
    let labels = [("action", name(&action)), ("outcome", outcome(&done))];
    metrics::counter!("berth_sandbox_sweep_actions_total", &labels).increment(1);
}

/// `None` if the action is no longer called for.
async fn carry_out(sandboxes: &Sandboxes, action: &Action) -> Result<Option<()>> {
    let launcher = &sandboxes.parts.launcher;
    match *action {
        Action::Expire(ref key) | Action::Revive(ref key) | Action::Stop(ref key) => {
            // The plan is a moment old, so each of these looks again, in the sandbox's turn.
            let Some(turn) = sandboxes.free_turn(key) else { return Ok(None) };
            let Ok(sandbox) = sandboxes.get(key) else { return Ok(None) };
            let record = sandbox.record();
            let expired = record.expiry().is_some_and(|expiry| expiry <= SystemTime::now());
            match action {
                Action::Expire(_) if expired => sandboxes.delete_in(&turn).await?,
                Action::Stop(_) if record.is_parked() => sandboxes.stop(&sandbox).await?,
                Action::Revive(_) if !record.is_parked() => {
                    drop(sandboxes.make_ready(&turn).await?)
                }
                _ => return Ok(None),
            }
        }
        Action::MarkUsed(ref container, files) => {
            launcher.engine.mark_used(container, files).await?
        }
        Action::RemoveOrphan(ref container) => launcher.engine.remove_container(container).await?,
        Action::Purge(files) => launcher.purge(files).await?,
        Action::Quarantine(files) => {
            // A delete may have finished since the listing, which is no cause for alarm.
            if !launcher.engine.has_any_volume(files).await? {
                return Ok(None);
            }
            launcher.registry.with(move |registry| registry.set_unclaimed(files, true)).await?;
        }
        Action::Release(files) => {
            launcher.registry.with(move |registry| registry.set_unclaimed(files, false)).await?;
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

fn outcome<T>(result: &Result<T>) -> &'static str {
    if result.is_ok() { "ok" } else { "failed" }
}
