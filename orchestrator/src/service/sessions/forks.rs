//! Fork and rewind. Both take a session's conversation and files as they were at the end of a turn,
//! and both are safe to retry with the same request id.

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_machine::Command;
use berth_machine::history::{Search, Target};

use super::config::session_name;
use super::{check_is_retry, checkpoints};
use crate::clock;
use crate::ids::SessionKey;
use crate::service::checks::{self, Checked};
use crate::service::error::invalid;
use crate::service::idempotency::{Fingerprint, RequestId};
use crate::service::{Caller, Error, Result, Role, Service, client_view, inbox};
use crate::store::{StoredSession, Ticket};

pub async fn fork(
    service: &Service,
    caller: Caller,
    request: ForkSessionRequest,
) -> Result<ForkSessionResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let ForkSessionRequest { session_id, new_session_id, turn, request_id } = request;
    checks::within("turn", turn, 0..=i32::MAX)?;
    let new_session_id = checks::optional_id("new_session_id", &new_session_id)?;
    let request_id = RequestId::parse(&request_id)?;
    let name = session_name(new_session_id, &format!("{tenant}/fork/{session_id}"), &request_id);
    let source = service.find_session(&tenant, &session_id).await?.key;
    let session = match create_fork(service, &source, turn, &name, &request_id).await? {
        Some(session) => session,
        None => {
            let existing = service.find_session(&tenant, &name).await?;
            check_is_retry(&existing, "new_session_id", &request_id)?;
            check_same_fork(service, &existing.key, &source, turn).await?;
            existing
        }
    };
    let session = client_view::full_session(service, &session.key.id, session.summary).await?;
    Ok(ForkSessionResponse { session: Some(session) })
}

/// `None` if the name is taken.
async fn create_fork(
    service: &Service,
    source: &SessionKey,
    turn: Option<i32>,
    name: &str,
    request_id: &RequestId,
) -> Result<Option<StoredSession>> {
    let sessions = service.store.sessions();
    if sessions.find(&source.tenant, name).await?.is_some() {
        return Ok(None);
    }
    let target = turn.map_or(Target::Present, Target::Turn);
    let search = checkpoints::search_and_save(service, source, target).await?;
    let SessionRewound { turn, through_sequence, checkpoint, .. } =
        rewind_event(search, target, RewindScope::Files)?;
    let source_session_id = source.name.to_string();
    let forked = SessionForked { source_session_id, turn, checkpoint, keeps_baseline: true };
    let created = first_event(service, source, name).await?;
    let request_id = request_id.given().unwrap_or_default().into();
    Ok(sessions.fork(source, created, request_id, through_sequence, forked, clock::now()).await?)
}

/// A sub-agent's limits and permissions were for one task, so its fork gets those of its root session.
async fn first_event(service: &Service, source: &SessionKey, name: &str) -> Result<SessionCreated> {
    let mut created = service.store.log().created(&source.id).await?;
    if created.parent.as_ref().is_some_and(|parent| parent.sandbox.is_some()) {
        return Err(Error::SubagentHasNoFiles);
    }
    while let Some(parent) = created.parent {
        let parent = service.find_session(&source.tenant, &parent.session_id).await?.key;
        created = service.store.log().created(&parent.id).await?;
    }
    // A run has one session, which its forks are not.
    created.schedule_id.clear();
    created.schedule_run_id.clear();
    Ok(SessionCreated { session_id: name.into(), ..created })
}

/// Fails unless `existing`, which was created with this request id, is the fork that is asked for.
async fn check_same_fork(
    service: &Service,
    existing: &SessionKey,
    source: &SessionKey,
    turn: Option<i32>,
) -> Result<()> {
    let forked = client_view::find_last(service, &existing.id, 0, |kind| match kind {
        Kind::SessionForked(forked) => Some(forked),
        _ => None,
    });
    let part = match forked.await? {
        None => "kind of call",
        Some(forked) if forked.source_session_id != *source.name => "session_id",
        Some(forked) if turn.is_some_and(|turn| turn != forked.turn) => "turn",
        Some(_) => return Ok(()),
    };
    Err(Error::RequestIdReused { part })
}

pub async fn rewind(
    service: &Service,
    caller: Caller,
    request: RewindRequest,
) -> Result<RewindResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let rewind = Rewind::parse(&request)?;
    let request_id = RequestId::parse(&request.request_id)?.scoped("rewind");
    let session = service.find_session(&tenant, &request.session_id).await?.key;

    // A retry is not prepared again: it changes nothing, and its checkpoint may be gone by now.
    let mut command = Command::Rewind(Box::default());
    let ticket = Ticket::new(&session, request_id.clone(), &command);
    if service.store.inbox().receipt(&ticket).await?.is_none() {
        command = Command::Rewind(Box::new(rewind.prepare(service, &session).await?));
    }
    let mut submitted =
        inbox::submit_with(service, &session, request_id, command, rewind.fingerprint, None)
            .await?;
    let accepted_at = submitted.accepted().await?.taken_at.unwrap_or_default();

    // Only the release of the sandbox can come before the rewind's own event.
    let next = client_view::events(service, &session.id, accepted_at, 1).await?;
    let was_released = next.iter().any(|it| matches!(it.kind, Some(Kind::SandboxReleased(_))));
    let sequence = accepted_at + 1 + i64::from(was_released);
    let session = client_view::current_session(service, &session.id).await?;
    Ok(RewindResponse { session: Some(session), sequence })
}

/// A checked request to rewind.
struct Rewind {
    target: Target,
    scope: RewindScope,
    fingerprint: Fingerprint,
}

impl Rewind {
    fn parse(request: &RewindRequest) -> Checked<Self> {
        let RewindRequest { turn, undo_sequence, scope, .. } = *request;
        let scope = match checks::known("scope", scope)? {
            RewindScope::Unspecified => RewindScope::Both,
            scope => scope,
        };
        checks::within("turn", turn, 0..=i32::MAX)?;
        let target = match (turn, undo_sequence) {
            (Some(turn), 0) => Target::TurnAsLeft(turn),
            (None, 0) => {
                return Err(invalid("turn", "is missing; name the turn to go back to, or 0"));
            }
            (None, sequence) => Target::BeforeRewind(sequence),
            (Some(_), _) => return Err(invalid("undo_sequence", "cannot be used with turn")),
        };
        let fingerprint = Fingerprint::default()
            .with("turn", format!("{}/{undo_sequence}", turn.unwrap_or_default()))
            .with("scope", scope.as_str_name());
        Ok(Self { target, scope, fingerprint })
    }

    /// Returns the event to log, once the files to restore are verified and the current ones saved.
    async fn prepare(&self, service: &Service, session: &SessionKey) -> Result<SessionRewound> {
        let Self { target, scope, .. } = *self;
        if scope == RewindScope::Conversation {
            let search = checkpoints::search(service, session, target).await?;
            return rewind_event(search, target, scope);
        }
        let search = checkpoints::search_and_save(service, session, target).await?;
        let rewound = rewind_event(search, target, scope)?;
        if let Some(checkpoint) = &rewound.checkpoint {
            checkpoints::verify(service, session, checkpoint).await?;
        }
        let present = checkpoints::search(service, session, Target::Present).await?;
        checkpoints::save_for_release(service, session, present).await?;
        // A session keeps a limited number of checkpoints, and a new one may have evicted this one.
        if let Some(checkpoint) = &rewound.checkpoint {
            service.store.checkpoints().check_kept(&session.id, checkpoint).await?;
        }
        Ok(rewound)
    }
}

/// The event that would take a session back to what `search` found.
fn rewind_event(search: Search, target: Target, scope: RewindScope) -> Result<SessionRewound> {
    let moment = search.moment().ok_or_else(|| match target {
        Target::BeforeRewind(sequence) => {
            invalid("undo_sequence", format!("is {sequence}, and that event is not a rewind"))
                .into()
        }
        Target::Turn(turn) | Target::TurnAsLeft(turn) | Target::TurnStart(turn) => {
            invalid("turn", format!("is {turn}, and no such turn has ended")).into()
        }
        Target::Present => Error::SessionGone,
    })?;
    if !moment.has_files() && scope != RewindScope::Conversation {
        return Err(Error::CheckpointNeverSaved);
    }
    Ok(moment.rewind(scope))
}
