//! Starts a pending run: creates its session, with the template's messages.
//!
//! Any number of replicas may try one run, at once or after a crash. The store lets a run create one
//! session only, and each message has a fixed request id.

use std::sync::Arc;
use std::time::Duration;

use berth_api::v1::*;

use super::{due, template};
use crate::ids::Tenant;
use crate::service::access::RunOrigin;
use crate::service::{Access, Caller, Error, ErrorKind, Resource, Result, Service, sessions};
use crate::store::schedules::{Locked, PendingRun};

/// How long a replica has a run to itself, which is also the wait before another try.
pub const CLAIM_TIME: Duration = Duration::from_secs(10);

const MAX_ERROR_BYTES: usize = 2_048;

/// Tries the run once, if it is still pending. Fails if it has to be tried again.
pub async fn try_run(
    service: &Service,
    access: &Arc<Access>,
    tenant: &Tenant,
    run_id: &str,
) -> Result<()> {
    let schedules = service.store.schedules();
    let Some(PendingRun { mut run, sealed_template, is_past_deadline }) =
        schedules.pending(run_id).await?
    else {
        return Ok(());
    };
    let origin = RunOrigin { schedule_id: run.schedule_id.clone(), run_id: run_id.into() };
    let caller = access.for_run(tenant.clone(), origin);
    let error = match start(service, caller, tenant, &mut run, &sealed_template).await {
        Ok(()) => {
            run.set_state(ScheduleRunState::Started);
            run.error = None;
            return Ok(schedules.settle(tenant, run, |_| {}).await?);
        }
        Err(error) => error,
    };

    let (kind, reason) = match (&error, error.classify()) {
        (_, Some(class)) => class,
        (Error::Invalid(_), None) => (ErrorKind::InvalidArgument, "INVALID_ARGUMENT"),
        (_, None) => (ErrorKind::Internal, "INTERNAL"),
    };
    let mut message = error.to_string();
    message.truncate(message.floor_char_boundary(MAX_ERROR_BYTES));
    run.error = Some(ScheduleRunError { reason: reason.into(), message });
    let may_pass =
        matches!(kind, ErrorKind::ResourceExhausted | ErrorKind::Aborted | ErrorKind::Internal);
    if kind == ErrorKind::Unavailable || (may_pass && !is_past_deadline) {
        schedules.settle(tenant, run, |_| {}).await?;
        return Err(error);
    }

    tracing::warn!(%tenant, schedule_id = run.schedule_id, reason, "a schedule's run failed");
    run.set_state(ScheduleRunState::Failed);
    // A hook or a limit may let the next run through. Anything else needs someone to fix it.
    let pauses = run.due_time.is_some() && !may_pass && kind != ErrorKind::InvalidArgument;
    let pause_error = run.error.clone();
    let pause = move |locked: &mut Locked| {
        if pauses && locked.schedule.state() == ScheduleState::Active {
            locked.schedule.set_state(ScheduleState::Paused);
            due::change(locked, |schedule| schedule.pause_error = pause_error);
        }
    };
    Ok(schedules.settle(tenant, run, pause).await?)
}

async fn start(
    service: &Service,
    caller: Caller,
    tenant: &Tenant,
    run: &mut ScheduleRun,
    sealed_template: &[u8],
) -> Result<()> {
    let session_id = run.run_id.replacen("drun_", "sesn_", 1);
    let has_session = !run.session_id.is_empty();
    if has_session && service.store.sessions().find(tenant, &session_id).await?.is_none() {
        return Ok(());
    }
    let template = template::open(service, sealed_template)?;
    let request = CreateSessionRequest { session_id, request_id: run.run_id.clone(), ..template };
    match sessions::create(service, caller, request).await {
        Ok(created) => run.agent_version = created.session.unwrap_or_default().agent_version,
        // A client has deleted or archived the session, and may have used its name again.
        Err(
            Error::SessionGone
            | Error::SessionClosed
            | Error::SessionExists { .. }
            | Error::NotFound { resource: Resource::Session, .. },
        ) => {}
        Err(error) => return Err(error),
    }
    Ok(())
}
