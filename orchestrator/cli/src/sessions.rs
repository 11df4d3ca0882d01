//! `berth sessions`: lists, shows, forks, rewinds, compacts, interrupts, archives and deletes
//! sessions.

use std::{collections::HashSet, num::NonZeroUsize};

use anyhow::{Result, ensure};
use berth_api::v1::{
    ArchiveSessionRequest, CompactRequest, DeleteSessionRequest, Event, ForkSessionRequest,
    ListEventsRequest, ListMessagesRequest, ListSessionsRequest, Message, RewindRequest,
    RewindScope, Session, SessionState, StopReason, content_block::Block, event::Kind,
};
use berth_shared::id::ClientId;

use crate::{
    client::{CallError, Client, Connection, pages},
    pending::Pending,
    requests,
    schema::{self, Unset},
    start, view, watch,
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
        /// Only those that this schedule started
        #[arg(long, value_name = "ID")]
        schedule: Option<String>,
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
    /// List a session's requests to hosts that have secrets, and those that were refused
    Requests {
        session: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Start a session from another's conversation and files, and print its id
    Fork {
        session: String,
        /// The new session's id [default: a generated one]
        new_session: Option<String>,
        /// Copy it as it was after this turn, or for 0 before the first [default: as it is]
        #[arg(long, value_name = "N")]
        turn: Option<i32>,
    },
    /// Take an idle session's conversation and files back to the end of a turn
    Rewind {
        session: String,
        /// The turn, or 0 for before the first
        #[arg(long, value_name = "N", required_unless_present = "undo")]
        turn: Option<i32>,
        /// Go back to just before an earlier rewind, by the number that it printed
        #[arg(long, value_name = "SEQUENCE", conflicts_with = "turn")]
        undo: Option<i64>,
        /// Take back only this
        #[arg(long, value_parser = ["conversation", "files"])]
        only: Option<String>,
    },
    /// Replace what the model sees of a conversation with a summary
    Compact {
        session: String,
        /// What the summary should take care to keep
        instructions: Option<String>,
    },
    /// Stop a session's running turn
    Interrupt { session: String },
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
            Action::List { label, state, schedule, limit, json } => {
                let state = state.map(|state| format!("SESSION_STATE_{}", state.to_uppercase()));
                let state = state.as_deref().and_then(SessionState::from_str_name);
                let filter = ListSessionsRequest {
                    labels: label.into_iter().collect(),
                    state: state.unwrap_or_default().into(),
                    schedule_id: schedule.unwrap_or_default(),
                    ..Default::default()
                };
                list(&client, filter, limit.get(), json).await
            }
            Action::Show { session, json } => show(&client, &session, json).await,
            Action::Requests { session, json } => requests::print(&client, &session, json).await,
            Action::Fork { session, new_session, turn } => {
                let request = ForkSessionRequest {
                    session_id: session,
                    new_session_id: new_session.unwrap_or_else(|| ClientId::generate().into()),
                    turn,
                    request_id: ClientId::generate().into(),
                };
                client.call(async || client.sessions().fork_session(request.clone()).await).await?;
                view::print(&request.new_session_id)
            }
            Action::Rewind { session, turn, undo, only } => {
                let scope = match only.as_deref() {
                    Some("conversation") => RewindScope::Conversation,
                    Some(_) => RewindScope::Files,
                    None => RewindScope::Both,
                };
                let request = RewindRequest {
                    session_id: session,
                    turn,
                    undo_sequence: undo.unwrap_or_default(),
                    scope: scope.into(),
                    request_id: ClientId::generate().into(),
                };
                let rewind = async || client.sessions().rewind(request.clone()).await;
                let sequence = client.call(rewind).await?.sequence;
                eprintln!(
                    "To undo this: berth sessions rewind {} --undo {sequence}",
                    request.session_id
                );
                view::print(
                    &turn.map_or("Undid the rewind.".into(), |turn| view::rewound(scope, turn)),
                )
            }
            Action::Compact { session, instructions } => {
                let request = CompactRequest {
                    session_id: session,
                    instructions: instructions.unwrap_or_default(),
                    request_id: ClientId::generate().into(),
                };
                let compact = async || client.sessions().compact(request.clone()).await;
                let saved = client.call(compact).await?;
                view::print(&view::compacted(saved.tokens_before, saved.tokens_after))
            }
            Action::Interrupt { session } => {
                let found = client.session(&session).await?;
                ensure!(watch::has_turn(&found), "session {session} has no running turn");
                client.interrupt(&session, found.turns).await?;
                view::print(&format!("interrupted turn {}", found.turns))
            }
            Action::Archive { sessions } => {
                let archive = async |session_id| {
                    let request = ArchiveSessionRequest { session_id };
                    client.sessions().archive_session(request).await.map(drop)
                };
                for_each_id(&client, sessions, "archived", archive).await
            }
            Action::Delete { sessions } => {
                let delete = async |session_id| {
                    let request = DeleteSessionRequest { session_id };
                    client.sessions().delete_session(request).await.map(drop)
                };
                for_each_id(&client, sessions, "deleted", delete).await
            }
        }
    }
}

/// Calls `act` for every id, even after one has failed.
pub async fn for_each_id(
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
    let fields = [
        ("session", session.session_id.clone()),
        ("title", session.title.clone()),
        ("labels", labels.join(", ")),
        ("state", state(&session)),
        ("model wait", session.model_wait.as_ref().map(view::model_wait).unwrap_or_default()),
        ("agent", format!("{}, version {}", session.agent_id, session.agent_version)),
        ("environment", session.environment_id.clone()),
        ("policy", session.policy.clone()),
        ("user", session.user_id.clone()),
        ("parent", session.parent_session_id.clone()),
        ("turns", session.turns.to_string()),
        ("last turn", last_stop.map(view::stop_reason).unwrap_or_default()),
        ("tokens", view::tokens(session.usage)),
        ("budget", session.budget.map(|it| format!("${}", it.max_cost)).unwrap_or_default()),
        ("created", view::time(session.create_time)),
        ("last active", view::time(session.active_time)),
    ];
    let fields = fields.into_iter().filter(|(_, value)| !value.is_empty());
    view::print_table(fields.map(|(name, value)| [name.to_owned(), value]).collect())?;
    let turns = messages.iter().map(|message| message.turn).collect();
    let mut parts = milestones(client, session_id, &turns).await?;
    parts.extend(messages.iter().map(|message| (message.sequence, describe(message))));
    parts.sort();
    parts.iter().try_for_each(|(_, part)| view::print(part))?;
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

/// The session's milestones, each with its sequence number. Those in a rewound turn are left out.
async fn milestones(
    client: &Client,
    session_id: &str,
    turns: &HashSet<i32>,
) -> Result<Vec<(i64, String)>, CallError> {
    let mut request = ListEventsRequest { session_id: session_id.into(), ..Default::default() };
    let (mut lines, mut is_rewound) = (Vec::new(), false);
    loop {
        let list = async || client.sessions().list_events(request.clone()).await;
        let page = client.call(list).await?;
        for Event { sequence, kind, .. } in page.events {
            match kind {
                Some(Kind::TurnStarted(started)) => is_rewound = !turns.contains(&started.turn),
                Some(Kind::TurnEnded(result)) => {
                    if !std::mem::take(&mut is_rewound) && !result.error.is_empty() {
                        let reason = view::stop_reason(result.stop_reason());
                        lines.push((sequence, format!("[{reason}: {}]", result.error)));
                    }
                }
                // Each message names its speaker.
                Some(Kind::SpeechStarted(_)) | None => {}
                Some(_) if is_rewound => {}
                Some(kind) => lines.extend(view::milestone(&kind).map(|line| (sequence, line))),
            }
        }
        if page.next_page_token.is_empty() {
            return Ok(lines);
        }
        request.page_token = page.next_page_token;
    }
}

fn describe(message: &Message) -> String {
    // Attachments come first in a message, but belong under the line that names its author.
    let mut blocks = Vec::from_iter(message.content.iter().filter_map(|it| it.block.as_ref()));
    blocks.sort_by_key(|block| matches!(block, Block::Image(_) | Block::Document(_)));
    let parts = blocks.into_iter().filter_map(|block| match block {
        Block::Text(text) => {
            let is_users = message.author == "user";
            let turn = if is_users { format!(" (turn {})", message.turn) } else { String::new() };
            Some(format!("\n{}{turn}:\n{}", message.author, view::indent("  ", text)))
        }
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
