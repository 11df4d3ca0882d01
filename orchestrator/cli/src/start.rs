//! What `run` and `chat` both do first: find or create the session, and bring the files.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Result, ensure};
use berth_api::v1::{
    CreateSessionRequest, DeleteSessionRequest, Delivery, ModelSettings, SendMessageRequest,
    Session,
};
use berth_shared::id::ClientId;
use tonic::Code;

use crate::{client::Client, copy::Source, view};

#[derive(clap::Args)]
pub struct Start {
    /// The session to continue or create [default: a new one]
    #[arg(long, short, value_name = "ID")]
    session: Option<String>,
    /// A new session's agent
    #[arg(long, short, value_name = "ID")]
    agent: Option<String>,
    /// A new session's environment
    #[arg(long, short, value_name = "ID")]
    environment: Option<String>,
    /// A model to use in place of the agent's
    // BERTH_MODEL is the server's fallback, which must not override an agent's choice.
    #[arg(long, short, value_name = "PROVIDER/MODEL", env = "BERTH_TURN_MODEL")]
    model: Option<String>,
    /// A file or folder to put in /workspace first (may be repeated)
    #[arg(long, short, value_name = "PATH")]
    file: Vec<PathBuf>,
    /// A label for a new session (may be repeated)
    #[arg(long, short, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
}

pub fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

/// A session that is ready for messages.
pub struct Started {
    pub session: Session,
    created: bool,
    model: Option<ModelSettings>,
    /// The files that the model has not been told about yet.
    attached: Vec<String>,
}

impl Start {
    pub async fn session(self, client: &Client, title: String) -> Result<Started> {
        let mut sources = BTreeMap::new();
        for path in &self.file {
            let source = Source::new(path)?;
            let name = source.name().to_string_lossy().into_owned();
            ensure!(
                sources.insert(name.clone(), source).is_none(),
                "--file names two things called {name}, and one would replace the other; \
                 rename one, or name the folders that hold them"
            );
        }
        let request = CreateSessionRequest {
            session_id: self.session.unwrap_or_else(|| ClientId::mint().into()),
            request_id: ClientId::mint().into(),
            agent_id: self.agent.unwrap_or_default(),
            environment_id: self.environment.unwrap_or_default(),
            labels: self.label.into_iter().collect(),
            title,
            ..Default::default()
        };
        let create = async || client.sessions().create_session(request.clone()).await;
        let (session, created) = match client.call(create).await {
            Ok(response) => (response.session.unwrap_or_default(), true),
            Err(error) if error.status.code() == Code::AlreadyExists => {
                (existing(client, &request).await?, false)
            }
            Err(error) => return Err(error.into()),
        };
        let started = Started {
            session,
            created,
            model: self.model.map(|name| ModelSettings { name, ..Default::default() }),
            attached: sources.keys().cloned().collect(),
        };
        for source in sources.values() {
            let upload = source.upload(client, &request.session_id, ".", source.name());
            if let Err(error) = upload.await {
                started.abandon(client).await;
                return Err(error);
            }
        }
        Ok(started)
    }
}

async fn existing(client: &Client, request: &CreateSessionRequest) -> Result<Session> {
    let session = client.session(&request.session_id).await?;
    for (kind, wanted, pinned) in [
        ("agent", &request.agent_id, &session.agent_id),
        ("environment", &request.environment_id, &session.environment_id),
    ] {
        ensure!(
            wanted.is_empty() || wanted == pinned,
            "session {} has the {kind} {pinned}, not {wanted}; \
             leave out --{kind}, or start a new session",
            session.session_id
        );
    }
    Ok(session)
}

impl Started {
    pub fn message(&mut self, text: &str) -> SendMessageRequest {
        let mut text = text.to_owned();
        if !self.attached.is_empty() {
            let names = std::mem::take(&mut self.attached).join(", ");
            text += &format!("\n\nAttached in /workspace: {names}");
        }
        SendMessageRequest {
            session_id: self.session.session_id.clone(),
            text,
            request_id: ClientId::mint().into(),
            delivery: Delivery::NextTurn.into(),
            model: self.model.clone(),
            ..Default::default()
        }
    }

    /// Removes the session if this command made it and nobody has used it.
    pub async fn abandon(&self, client: &Client) {
        let session_id = self.session.session_id.clone();
        if self.created
            && client.session(&session_id).await.is_ok_and(|session| session.turns == 0)
            && let Err(status) =
                client.sessions().delete_session(DeleteSessionRequest { session_id }).await
        {
            view::note(format!("[an empty session is left: {}]", client.explain(status)));
        }
    }
}
