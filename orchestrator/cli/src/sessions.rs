//! `berth sessions`.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use berth_api::v1::{
    ArchiveSessionRequest, DeleteSessionRequest, ListMessagesRequest, ListSessionsRequest, Message,
    Session, SessionState, StopReason, content_block::Block,
};

use crate::{
    client::{CallError, Client, Connection, pages},
    pending::Pending,
    schema::{self, Unset},
    start, view,
};

#[derive(clap::Args)]
pub struct Sessions {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List sessions, newest first
    List {
        /// Only those with this label (may be repeated)
        #[arg(long, short, value_name = "KEY=VALUE", value_parser = start::label)]
        label: Vec<(String, String)>,
        /// Only those in this state
        #[arg(long, value_parser = ["idle", "running", "waiting", "archived", "expired"])]
        state: Option<String>,
        /// The most to list
        #[arg(long, default_value = "100")]
        limit: NonZeroUsize,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show a session and its conversation
    Show {
        session: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Close sessions to new messages and remove their sandboxes; their logs stay
    Archive {
        #[arg(required = true)]
        sessions: Vec<String>,
    },
    /// Remove sessions with their logs and files
    Delete {
        #[arg(required = true)]
        sessions: Vec<String>,
    },
}

impl Sessions {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.open()?;
        match self.action {
            Action::List { label, state, limit, json } => {
                let state = state.map(|state| format!("SESSION_STATE_{}", state.to_uppercase()));
                let state = state.as_deref().and_then(SessionState::from_str_name);
                let filter = ListSessionsRequest {
                    labels: label.into_iter().collect(),
                    state: state.unwrap_or_default().into(),
                    ..Default::default()
                };
                list(&client, filter, limit.get(), json).await
            }
            Action::Show { session, json } => show(&client, &session, json).await,
            Action::Archive { sessions } => {
                let archive = async |session_id| {
                    let request = ArchiveSessionRequest { session_id };
                    client.sessions().archive_session(request).await.map(drop)
                };
                each(&client, sessions, "archived", archive).await
            }
            Action::Delete { sessions } => {
                let delete = async |session_id| {
                    let request = DeleteSessionRequest { session_id };
                    client.sessions().delete_session(request).await.map(drop)
                };
                each(&client, sessions, "deleted", delete).await
            }
        }
    }
}

/// Acts on every id, even after one has failed.
pub async fn each(
    client: &Client,
    ids: Vec<String>,
    done: &str,
    act: impl AsyncFn(String) -> Result<(), tonic::Status>,
) -> Result<()> {
    let mut failed = Vec::new();
    for id in ids {
        match act(id.clone()).await {
            Ok(()) => view::print(&format!("{done} {id}"))?,
            Err(status) => {
                view::note(format!("{id}: {}", client.explain(status)));
                failed.push(id);
            }
        }
    }
    ensure!(failed.is_empty(), "not {done}: {}", failed.join(", "));
    Ok(())
}

async fn list(
    client: &Client,
    filter: ListSessionsRequest,
    limit: usize,
    json: bool,
) -> Result<()> {
    let mut sessions = pages(limit.saturating_add(1), async |page_token| {
        let request = ListSessionsRequest { page_token, ..filter.clone() };
        let page = client.call(async || client.sessions().list_sessions(request.clone()).await);
        page.await.map(|page| (page.sessions, page.next_page_token))
    })
    .await?;
    if sessions.len() > limit {
        sessions.pop();
        view::note(format!("[these are the newest {limit}; raise --limit for more]"));
    }
    let header = ["SESSION", "STATE", "AGENT", "TURNS", "LAST ACTIVE", "TITLE"];
    view::print_list(&sessions, json, header, |session| {
        [
            session.session_id.clone(),
            state(session),
            session.agent_id.clone(),
            session.turns.to_string(),
            view::time(session.active_time),
            session.title.clone(),
        ]
    })
}

fn state(session: &Session) -> String {
    schema::short_name("SessionState", session.state().as_str_name())
}

async fn show(client: &Client, session_id: &str, json: bool) -> Result<()> {
    let session = client.session(session_id).await?;
    let messages = messages(client, session_id).await?;
    if json {
        let mut whole = schema::json(&session, Unset::Shown)?;
        let messages = messages.iter().map(|message| schema::json(message, Unset::Shown));
        whole["messages"] = messages.collect::<Result<_>>()?;
        return view::print_json(&whole);
    }
    let labels: Vec<_> = session.labels.iter().map(|(key, text)| format!("{key}={text}")).collect();
    let last_stop = Some(session.last_stop_reason()).filter(|it| *it != StopReason::Unspecified);
    let facts = [
        ("session", session.session_id.clone()),
        ("title", session.title.clone()),
        ("labels", labels.join(", ")),
        ("state", state(&session)),
        ("agent", format!("{}, version {}", session.agent_id, session.agent_version)),
        ("environment", session.environment_id.clone()),
        ("policy", session.policy.clone()),
        ("turns", session.turns.to_string()),
        ("last turn", last_stop.map(view::stop_reason).unwrap_or_default()),
        ("tokens", view::tokens(session.usage)),
        ("created", view::time(session.create_time)),
        ("last active", view::time(session.active_time)),
    ];
    let facts = facts.into_iter().filter(|(_, fact)| !fact.is_empty());
    view::print_table(facts.map(|(name, fact)| [name.to_owned(), fact]).collect())?;
    messages.iter().try_for_each(|message| view::print(&describe(message)))?;
    if !session.pending_actions.is_empty() {
        Pending::of(&session).explain();
    }
    Ok(())
}

async fn messages(client: &Client, session_id: &str) -> Result<Vec<Message>, CallError> {
    pages(usize::MAX, async |page_token| {
        let request =
            ListMessagesRequest { session_id: session_id.into(), page_token, page_size: 0 };
        let page = client.call(async || client.sessions().list_messages(request.clone()).await);
        page.await.map(|page| (page.messages, page.next_page_token))
    })
    .await
}

fn describe(message: &Message) -> String {
    let parts = message.content.iter().filter_map(|content| match content.block.as_ref()? {
        Block::Text(text) => Some(format!("\n{}:\n{}", message.author, view::indent("  ", text))),
        Block::Image(image) => Some(view::image(image)),
        Block::ToolCall(call) => Some(view::tool_call(call)),
        Block::ToolResult(result) => {
            let lines = result.text.lines().map(|line| format!("{}{line}", view::OUTPUT_MARGIN));
            Some(lines.chain(result.images.iter().map(view::image)).collect::<Vec<_>>().join("\n"))
        }
        Block::Document(document) => Some(format!("[{}]", document.name)),
        Block::Reasoning(_) => None,
    });
    parts.collect::<Vec<_>>().join("\n")
}
