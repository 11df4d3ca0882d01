//! Fork and rewind.

use berth_api::v1::*;
use berth_machine::Command;
use berth_machine::history::Search;
use berth_shared::status::{invalid, with_reason};
use tonic::Code;

use super::commands::request_key;
use super::{Api, Result, blueprint, checks, sessions};
use crate::access::Caller;
use crate::ids::SessionKey;
use crate::store::Ticket;
use crate::{clock, secrets};

pub async fn fork(
    api: &Api,
    Caller { tenant, .. }: Caller,
    request: ForkSessionRequest,
) -> Result<ForkSessionResponse> {
    let ForkSessionRequest { session_id, new_session_id, turn, request_id } = request;
    let scope = format!("{tenant}/fork/{session_id}");
    let name = blueprint::name(&scope, "new_session_id", &new_session_id, &request_id)?;
    let source = sessions::find(api, &tenant, &session_id).await?.key;
    let mut created = None;
    if api.store().find_session(&tenant, &name).await?.is_none() {
        let SessionRewound { turn, through_sequence, checkpoint, .. } =
            moment(api, &source, turn, RewindScope::Files).await?;
        let forked = SessionForked { source_session_id: session_id, turn, checkpoint };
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
        None => sessions::repeated(
            sessions::find(api, &tenant, &name).await?,
            "new_session_id",
            &request_id,
        )?,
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
    request.turn.ok_or_else(|| invalid("turn", "is missing; name the turn to go back to, or 0"))?;
    let key = request_key("rewind", &request.request_id)?;
    let session = sessions::find(api, &caller.tenant, &request.session_id).await?.key;
    let mut command = Command::Rewind(Box::default());
    // A repeat changes nothing, and its turn's files may be gone by now.
    if api.store().receipt(&Ticket::new(&session, key.clone(), &command)).await?.is_none() {
        let rewound = moment(api, &session, request.turn, scope).await?;
        if let Some(checkpoint) = &rewound.checkpoint {
            api.store().check_kept(&session.id, checkpoint).await?;
        }
        command = Command::Rewind(Box::new(rewound));
    }
    api.submit(&session, key, command).await?.taken().await?;
    Ok(RewindResponse { session: Some(api.store().summary(&session.id).await?) })
}

/// Waits for an upload's checkpoint, so that the present includes it.
async fn moment(
    api: &Api,
    session: &SessionKey,
    turn: Option<i32>,
    scope: RewindScope,
) -> Result<SessionRewound> {
    checks::within("turn", turn, 0..=i32::MAX)?;
    let (mut search, mut updates) =
        (Search::new(turn), api.store().bus.watch_session(&session.id, false));
    loop {
        api.store().replay(&session.id, search.head(), |event| search.apply(event)).await?;
        if !search.is_settling() {
            break;
        }
        // Fails if the session has been deleted.
        api.store().summary(&session.id).await?;
        api.while_serving(updates.next()).await?;
    }
    let moment = search.moment().ok_or_else(|| {
        invalid("turn", format!("is {}, and no such turn has ended", turn.unwrap_or_default()))
    })?;
    if !moment.has_files && scope != RewindScope::Conversation {
        let message = "turn: the files of that time were not saved; choose another turn, or rewind the conversation alone";
        return Err(with_reason(Code::FailedPrecondition, "CHECKPOINT_GONE", message));
    }
    Ok(moment.rewind(scope))
}
