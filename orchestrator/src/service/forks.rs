//! Fork and rewind.

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_machine::Command;
use berth_machine::history::{Search, Target};
use berth_shared::status::{invalid, with_reason};
use tonic::Code;

use super::commands::request_key;
use super::repeats::Fingerprint;
use super::{Api, Result, blueprint, checks, moments, repeats, sessions};
use crate::ids::SessionKey;
use crate::service::access::Caller;
use crate::store::{self, Ticket};
use crate::{clock, secrets};

pub async fn fork(
    api: &Api,
    Caller { tenant, .. }: Caller,
    request: ForkSessionRequest,
) -> Result<ForkSessionResponse> {
    let ForkSessionRequest { session_id, new_session_id, turn, request_id } = request;
    checks::within("turn", turn, 0..=i32::MAX)?;
    let scope = format!("{tenant}/fork/{session_id}");
    let name = blueprint::name(&scope, "new_session_id", &new_session_id, &request_id)?;
    let source = sessions::find(api, &tenant, &session_id).await?.key;
    let mut created = None;
    if api.store().find_session(&tenant, &name).await?.is_none() {
        let target = turn.map_or(Target::Present, Target::Turn);
        let SessionRewound { turn, through_sequence, checkpoint, .. } =
            moment(moments::search(api, &source, target).await?, target, RewindScope::Files)?;
        let forked =
            SessionForked { source_session_id: session_id, turn, checkpoint, keeps_baseline: true };
        created = api
            .store()
            .fork_session(
                &source,
                first_event(api, &source, &name).await?,
                request_id.clone(),
                through_sequence,
                forked,
                clock::now(),
            )
            .await?;
    }
    let session = match created {
        Some(session) => session,
        None => {
            let first = sessions::find(api, &tenant, &name).await?;
            let first = sessions::repeated(first, "new_session_id", &request_id)?;
            repeats::check_fork(api, &first.key, &source, turn).await?;
            first
        }
    };
    Ok(ForkSessionResponse { session: Some(session.summary) })
}

/// A sub-agent's limits and rights were for one task, so its fork has those of its root.
async fn first_event(api: &Api, source: &SessionKey, name: &str) -> Result<SessionCreated> {
    let mut created = secrets::created(&api.runtime, &source.id).await?;
    if created.parent.as_ref().is_some_and(|parent| parent.sandbox.is_some()) {
        let message =
            "session_id: this sub-agent has no files of its own; fork its parent_session_id";
        return Err(with_reason(Code::FailedPrecondition, "SUB_AGENT", message));
    }
    while let Some(parent) = created.parent {
        let parent = sessions::find(api, &source.tenant, &parent.session_id).await?.key;
        created = secrets::created(&api.runtime, &parent.id).await?;
    }
    Ok(SessionCreated { session_id: name.into(), ..created })
}

pub async fn rewind(api: &Api, caller: Caller, request: RewindRequest) -> Result<RewindResponse> {
    let scope = checks::known::<RewindScope>("scope", request.scope)?.max(RewindScope::Both);
    checks::within("turn", request.turn, 0..=i32::MAX)?;
    let target = match (request.turn, request.undo_sequence) {
        (Some(turn), 0) => Target::TurnAsLeft(turn),
        (None, 0) => return Err(invalid("turn", "is missing; name the turn to go back to, or 0")),
        (None, sequence) => Target::BeforeRewind(sequence),
        (Some(_), _) => return Err(invalid("undo_sequence", "cannot be used with turn")),
    };
    let key = request_key("rewind", &request.request_id)?;
    let session = sessions::find(api, &caller.tenant, &request.session_id).await?.key;
    let mut command = Command::Rewind(Box::default());
    // A repeat changes nothing, and its turn's files may be gone by now.
    if api.store().receipt(&Ticket::new(&session, key.clone(), &command)).await?.is_none() {
        command = Command::Rewind(Box::new(prepare(api, &session, target, scope).await?));
    }
    let fingerprint = Fingerprint::default()
        .with("turn", format!("{}/{}", request.turn.unwrap_or_default(), request.undo_sequence))
        .with("scope", scope.as_str_name());
    let mut submitted = api.submit_in(None, &session, key, command, fingerprint).await?;
    let taken_at = submitted.taken().await?.taken_at.unwrap_or_default();
    // Only the release of the sandbox can come before the rewind's own event.
    let next = api.store().events(&session.id, taken_at, 1).await?;
    let released = next.iter().filter(|it| matches!(it.kind, Some(Kind::SandboxReleased(_))));
    let sequence = taken_at + 1 + released.count() as i64;
    Ok(RewindResponse { session: Some(api.store().summary(&session.id).await?), sequence })
}

/// Sees that the files to go back to are whole, and that the present ones are saved.
async fn prepare(
    api: &Api,
    session: &SessionKey,
    target: Target,
    scope: RewindScope,
) -> Result<SessionRewound> {
    if scope == RewindScope::Conversation {
        return moment(moments::read(api, session, target).await?, target, scope);
    }
    let rewound = moment(moments::search(api, session, target).await?, target, scope)?;
    if let Some(checkpoint) = &rewound.checkpoint {
        moments::check(api, session, checkpoint).await?;
    }
    let present = moments::read(api, session, Target::Present).await?;
    moments::save_for_release(api, session, present).await?;
    // A checkpoint that ended meanwhile may have taken its place.
    if let Some(checkpoint) = &rewound.checkpoint {
        api.store().check_kept(&session.id, checkpoint).await?;
    }
    Ok(rewound)
}

fn moment(search: Search, target: Target, scope: RewindScope) -> Result<SessionRewound> {
    let moment = search.moment().ok_or_else(|| match target {
        Target::BeforeRewind(sequence) => {
            invalid("undo_sequence", format!("is {sequence}, and that event is not a rewind"))
        }
        Target::Turn(turn) | Target::TurnAsLeft(turn) => {
            invalid("turn", format!("is {turn}, and no such turn has ended"))
        }
        Target::Present => store::Error::NoSession.into(),
    })?;
    if !moment.has_files() && scope != RewindScope::Conversation {
        let message = "turn: the files of that time were not saved; choose another turn, or rewind the conversation alone";
        return Err(with_reason(Code::FailedPrecondition, "CHECKPOINT_GONE", message));
    }
    Ok(moment.rewind(scope))
}
