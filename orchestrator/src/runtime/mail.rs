//! Carries letters between a session and its sub-agents, through the recipient's inbox.

use berth_api::v1::{Agent, SessionCreated};
use berth_machine::{Mail, Outcome, Spawn, inbound};
use tokio::time::sleep;
use tonic::{Code, Status};

use super::{DATABASE_PAUSE, Job};
use crate::store::{self, Ticket};
use crate::{clock, ids, skills};

pub async fn post(job: Job, to: String, mail: Mail) -> Outcome {
    loop {
        match deliver(&job, &to, &mail).await {
            Err(status) if status.code() == Code::Unavailable => sleep(DATABASE_PAUSE).await,
            delivered => {
                return Outcome::Posted(delivered.map_err(|status| status.message().into()));
            }
        }
    }
}

/// A full pool refuses no letter: its recipient is driven as soon as there is room.
async fn deliver(job: &Job, to: &str, mail: &Mail) -> Result<(), Status> {
    let store = &job.runtime.store;
    let find = || store.find_session(&job.session.tenant, to);
    let (request_id, mut command) = match mail {
        Mail::Command(command) => (format!("{}-{}", job.session.id, job.id.0), command.clone()),
        Mail::Spawn(spawn) => {
            if job.is_first || find().await?.is_none() {
                create(job, spawn).await?;
            }
            let (request_id, task) = spawn.task();
            (request_id.into(), task)
        }
    };
    let recipient = find().await?.ok_or(store::Error::NoSession)?.key;
    // A client's answer was screened for its reader when it arrived.
    if matches!(mail, Mail::Spawn(_)) {
        job.runtime.screen(&recipient, &mut command, Vec::new()).await?;
    }
    match store.enqueue(&Ticket::new(&recipient, request_id, &command), &command).await {
        Err(full @ store::Error::InboxFull(_)) => {
            return Err(Status::unavailable(full.to_string()));
        }
        enqueued => enqueued?,
    }
    job.runtime.wake(&recipient.id, None);
    Ok(())
}

async fn create(job: &Job, spawn: &Spawn) -> Result<(), Status> {
    let (store, tenant) = (&job.runtime.store, &job.session.tenant);
    let mut created = spawn.session(None);
    if let Some(name) = spawn.agent_id() {
        // Packs are merged first, so that the caller's rights bound what they bring too.
        created.agent = Some(find_agent(job, name).await?);
        skills::pin(store, tenant, &mut created).await?;
        let SessionCreated { agent, skills, knowledge, .. } = created;
        created = SessionCreated { skills, knowledge, ..spawn.session(agent) };
        spawn.choose_profile(&mut created).map_err(Status::invalid_argument)?;
    }
    // The title is the start of the task, whose refusal the child reports.
    let guardrails = created.agent.as_ref().map_or(&[][..], |agent| &agent.input_guardrails);
    if inbound::screen_title(guardrails, &mut created.title).is_err() {
        created.title.clear();
    }
    let model = created.agent.as_ref().and_then(|agent| agent.model.clone()).unwrap_or_default();
    let checked = job.runtime.providers.check(&model);
    checked.map_err(|fault| Status::invalid_argument(format!("model: {}", fault.problem)))?;
    Ok(store.create_thread(&job.session, created, clock::now()).await?)
}

async fn find_agent(job: &Job, name: &str) -> Result<Agent, Status> {
    berth_shared::id::ClientId::parse("agent", name)?;
    let saved = job.runtime.store.definition(&job.session.tenant, name, 0).await?;
    saved.or_else(|| (name == ids::DEFAULT).then(store::default_agent)).ok_or_else(|| {
        Status::not_found(format!(
            "there is no agent {name:?}; leave `agent` out for a copy of yourself"
        ))
    })
}
