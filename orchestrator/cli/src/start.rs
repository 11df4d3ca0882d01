//! The first steps of both `berth run` and `berth chat`: find or create the session, upload the
//! files and set the goal. If a step fails, a session that was just created is deleted again.

use std::{
    collections::BTreeMap,
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use berth_api::v1::{
    Attachment, CreateSessionRequest, DeleteSessionRequest, Delivery, ListEventsRequest,
    ModelSettings, SendMessageRequest, Session, SessionBudget, SessionState, SetGoalRequest,
    TurnOptions, UploadResponse, event::Kind,
};
use berth_shared::id::ClientId;
use tonic::Code;

use crate::{
    client::Client,
    copy::Source,
    input,
    network::NetworkFlags,
    outcome::Outcome,
    repositories::{self, RepositoryFlags},
    view,
};

/// The most that fits in one request together with a task.
const MAX_ATTACHMENTS_MIB: u64 = 14;
const MAX_SCHEMA_MIB: u64 = 1;
/// How many replaced files a note names.
const MAX_NAMED: usize = 20;

#[derive(clap::Args)]
pub struct Start {
    /// The session to continue or create [default: a new one]
    #[arg(long, short, value_name = "ID")]
    session: Option<String>,
    /// A new session's agent
    #[arg(long, short, value_name = "ID")]
    agent: Option<String>,
    /// The version of that agent [default: the latest]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
    agent_version: Option<i32>,
    /// A new session's environment
    #[arg(long, short, value_name = "ID")]
    environment: Option<String>,
    #[command(flatten)]
    network: NetworkFlags,
    /// A model to use in place of the agent's
    // BERTH_MODEL is the server's fallback, which must not override an agent's choice.
    #[arg(long, short, value_name = "PROVIDER/MODEL", env = "BERTH_TURN_MODEL")]
    model: Option<String>,
    /// A file or folder to put in the work folder first, without what git ignores (may be repeated)
    #[arg(long, short, value_name = "PATH")]
    pub file: Vec<PathBuf>,
    /// Include what git ignores, in a --file folder and in --output
    #[arg(long)]
    pub no_ignore: bool,
    /// A label for a new session (may be repeated)
    #[arg(long, short, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
    /// The most that a new session may spend, in US dollars, over all of its turns and sub-agents
    #[arg(long, value_name = "DOLLARS")]
    budget: Option<f64>,
    /// Which of the agent's policy profiles a new session uses
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
    /// A vault that supplies a new session's secrets (may be repeated)
    #[arg(long, value_name = "ID")]
    vault: Vec<String>,
    #[command(flatten)]
    repositories: RepositoryFlags,
    /// An image or PDF to show the model, or another file for its workspace (may be repeated)
    #[arg(long, value_name = "FILE")]
    attach: Vec<PathBuf>,
    /// A JSON Schema that the answer must fit
    #[arg(long, value_name = "FILE")]
    output_schema: Option<PathBuf>,
    /// Whom a new session works for, which decides its memories and profile
    // BERTH_USER is too likely to be set for something else.
    #[arg(long, value_name = "ID", env = "BERTH_USER_ID")]
    user: Option<String>,
    /// A goal for the session, which keeps the agent working until it is achieved
    #[arg(long, value_name = "TEXT")]
    goal: Option<String>,
    #[command(flatten)]
    outcome: Outcome,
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
    options: TurnOptions,
    /// These go with the first message.
    attachments: Vec<Attachment>,
    /// The files that the model has not been told about yet.
    attached: Vec<String>,
    /// Where those are.
    workdir: String,
}

impl Start {
    pub async fn session(self, client: &Client, title: String) -> Result<Started> {
        let mut sources = BTreeMap::new();
        for path in &self.file {
            let source = Source::new(path)?;
            let source = if self.no_ignore { source } else { source.without_ignored() };
            let name = source.name().to_string_lossy().into_owned();
            ensure!(
                sources.insert(name.clone(), source).is_none(),
                "--file names two things called {name}, and one would replace the other; \
                 rename one, or name the folders that hold them"
            );
        }
        let attachments = attachments(&self.attach)?;
        let schema = self.output_schema.as_deref().map(output_schema).transpose()?;
        let options = TurnOptions {
            output_schema_json: schema.unwrap_or_default(),
            outcome: self.outcome.criteria()?,
            ..Default::default()
        };
        let mut repositories = self.repositories.parse()?;
        let network = self.network.for_new_session(client, self.environment.as_deref()).await?;
        let request = CreateSessionRequest {
            session_id: self.session.unwrap_or_else(|| ClientId::generate().into()),
            request_id: ClientId::generate().into(),
            agent_id: self.agent.unwrap_or_default(),
            environment_id: self.environment.unwrap_or_default(),
            agent_version: self.agent_version.unwrap_or_default(),
            network,
            labels: self.label.into_iter().collect(),
            title,
            policy: self.policy.unwrap_or_default(),
            vault_ids: self.vault,
            budget: self.budget.map(|max_cost| SessionBudget { max_cost }),
            user_id: self.user.unwrap_or_default(),
            // An error then names the field as the docs do for one repository.
            repository: if repositories.len() == 1 { repositories.pop() } else { None },
            repositories,
            ..Default::default()
        };
        let create = async || client.sessions().create_session(request.clone()).await;
        let (session, created) = match client.call(create).await {
            Ok(response) => (response.session.unwrap_or_default(), true),
            Err(error) if is_taken(client, &request, error.status.code()).await => {
                (existing(client, &request, &self.network).await?, false)
            }
            Err(error) => return Err(error.into()),
        };
        let mut started = Started {
            session,
            created,
            model: self.model.map(|name| ModelSettings { name, ..Default::default() }),
            options,
            attachments,
            attached: sources.keys().map(|name| upload_description(name).into()).collect(),
            workdir: String::new(),
        };
        let prepare = async {
            for source in sources.values() {
                let uploaded = source.upload(client, &request.session_id, ".", source.name()).await;
                let recovery_hint = recovery_hint(&started.session);
                match &uploaded {
                    Ok((_, response)) => note_replaced(response, &recovery_hint),
                    Err(_) if !created => {
                        view::note(format!("[--file may have replaced files{recovery_hint}]"))
                    }
                    Err(_) => {}
                }
                started.workdir = uploaded?.1.path;
            }
            match self.goal {
                Some(objective) => set_goal(client, &request.session_id, objective).await,
                None => Ok(()),
            }
        };
        if let Err(error) = prepare.await {
            started.delete_if_unused(client).await;
            return Err(error);
        }
        Ok(started)
    }
}

/// Names the files that an upload replaced. Otherwise a command repeated from the shell's history
/// would silently undo the agent's work.
fn note_replaced(uploaded: &UploadResponse, recovery_hint: &str) {
    if uploaded.replaced_count == 0 {
        return;
    }
    let named = uploaded.replaced_paths.iter().take(MAX_NAMED);
    let folder = format!("{}/", uploaded.path);
    let named = Vec::from_iter(named.map(|path| path.strip_prefix(&folder).unwrap_or(path)));
    let others = match uploaded.replaced_count - named.len() as i64 {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    let named = named.join(", ");
    view::note(format!("[--file replaced the session's different {named}{others}{recovery_hint}]"));
}

/// The end of a sentence that says how to recover replaced files. Empty if no turn has ended.
fn recovery_hint(session: &Session) -> String {
    let is_in_turn = matches!(session.state(), SessionState::Running | SessionState::Waiting);
    match session.turns - i32::from(is_in_turn) {
        ..=0 => String::new(),
        turn => format!(
            "; `berth sessions fork {} --turn {turn}` has the files as that turn left them",
            session.session_id
        ),
    }
}

/// How an upload is described to the model.
fn upload_description(name: &str) -> &str {
    if name == "." { "the contents of the user's folder" } else { name }
}

async fn set_goal(client: &Client, session_id: &str, objective: String) -> Result<()> {
    let (session_id, request_id) = (session_id.into(), ClientId::generate().into());
    let request = SetGoalRequest { session_id, objective, budget: None, request_id };
    let set = client.call(async || client.sessions().set_goal(request.clone()).await);
    set.await.map(drop).context("cannot set the goal")
}

fn attachments(paths: &[PathBuf]) -> Result<Vec<Attachment>> {
    let mut attachments = Vec::new();
    let mut total = 0;
    for path in paths {
        let read = || input::bytes(File::open(path)?, MAX_ATTACHMENTS_MIB);
        let data = read().with_context(|| {
            format!("cannot attach {} (--file takes folders and large files)", path.display())
        })?;
        total += data.len() as u64;
        ensure!(
            total <= MAX_ATTACHMENTS_MIB << 20,
            "the attachments are over the limit of {MAX_ATTACHMENTS_MIB} MiB in all; use --file"
        );
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        attachments.push(Attachment { name, data: data.into() });
    }
    Ok(attachments)
}

fn output_schema(path: &Path) -> Result<String> {
    let read = || -> Result<serde_json::Value> {
        serde_json::from_str(&input::text(File::open(path)?, MAX_SCHEMA_MIB)?)
            .context("it is not JSON")
    };
    let schema = read().with_context(|| format!("cannot read the schema {}", path.display()))?;
    Ok(schema.to_string())
}

/// Whether a create that failed with `code` names a session that exists. The server first looks
/// for the agent, and without --agent that is the default one, which may lack --agent-version.
async fn is_taken(client: &Client, request: &CreateSessionRequest, code: Code) -> bool {
    match code {
        Code::AlreadyExists => true,
        Code::NotFound | Code::PermissionDenied => {
            client.session(&request.session_id).await.is_ok()
        }
        _ => false,
    }
}

/// Fetches an existing session. Fails if a flag differs from what the session was created with.
async fn existing(
    client: &Client,
    request: &CreateSessionRequest,
    network: &NetworkFlags,
) -> Result<Session> {
    let session = client.session(&request.session_id).await?;
    let session_id = request.session_id.clone();
    let first = ListEventsRequest { session_id, page_size: 1, ..Default::default() };
    let first = client.call(async || client.sessions().list_events(first.clone()).await).await?;
    let origin = match first.events.into_iter().next().and_then(|event| event.kind) {
        Some(Kind::SessionCreated(created)) => created,
        _ => Default::default(),
    };
    let policy = if origin.policy.is_empty() { "default".into() } else { origin.policy.clone() };
    let version = match request.agent_version {
        0 => String::new(),
        version => version.to_string(),
    };
    let dollars = |budget: Option<SessionBudget>| {
        budget.map(|budget| budget.max_cost.to_string()).unwrap_or_default()
    };
    for (kind, wanted, pinned) in [
        ("budget", &dollars(request.budget), &dollars(session.budget)),
        ("agent", &request.agent_id, &session.agent_id),
        ("agent-version", &version, &session.agent_version.to_string()),
        ("environment", &request.environment_id, &session.environment_id),
        ("policy", &request.policy, &policy),
        ("user", &request.user_id, &session.user_id),
        ("vault", &request.vault_ids.join(", "), &origin.vault_ids.join(", ")),
    ] {
        let has = if pinned.is_empty() { "(none)" } else { pinned };
        ensure!(
            wanted.is_empty() || wanted == pinned,
            "session {} has the {kind} {has}, not {wanted}; \
             leave out --{kind}, or start a new session",
            session.session_id
        );
    }
    repositories::check_matches(request, &origin)?;
    let own = origin.environment.and_then(|environment| environment.network);
    network.check_matches(&session.session_id, &own.unwrap_or_default())?;
    Ok(session)
}

impl Started {
    pub fn message(&mut self, text: &str) -> SendMessageRequest {
        let mut text = text.to_owned();
        if !self.attached.is_empty() {
            let names = std::mem::take(&mut self.attached).join(", ");
            text += &format!("\n\nAttached in {}: {names}", self.workdir);
        }
        SendMessageRequest {
            session_id: self.session.session_id.clone(),
            text,
            request_id: ClientId::generate().into(),
            delivery: Delivery::NextTurn.into(),
            model: self.model.clone(),
            options: Some(self.options.clone()),
            attachments: std::mem::take(&mut self.attachments),
            ..Default::default()
        }
    }

    /// Removes the session if this command made it and nobody has used it.
    pub async fn delete_if_unused(&self, client: &Client) {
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
