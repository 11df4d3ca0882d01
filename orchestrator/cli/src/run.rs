//! `berth run`: one turn, shown live.

use anyhow::{Context, Result, bail, ensure};
use berth_api::v1::{
    Event, SendMessageRequest, Session, SessionState, TurnResult, WithdrawMessageRequest,
    event::Kind, stream_events_response::Update,
};
use futures::TryStreamExt;

use crate::{
    client::{Client, Connection, Updates},
    ctrl_c::CtrlC,
    exit, input,
    schema::{self, Unset},
    start::Start,
    view::{self, Transcript},
};

const MAX_TASK_MIB: u64 = 1;
const TITLE_CHARACTERS: usize = 60;

#[derive(clap::Args)]
pub struct Run {
    /// What to do, or - to read that from standard input
    task: String,
    #[command(flatten)]
    start: Start,
    /// Show no progress, and print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Run {
    pub async fn run(self) -> Result<u8> {
        let task = match self.task.as_str() {
            "-" => input::text(std::io::stdin(), MAX_TASK_MIB).context("cannot read the task")?,
            _ => self.task,
        };
        ensure!(!task.trim().is_empty(), "the task is blank; say what the agent is to do");
        let client = self.connection.open()?;
        let mut started = self.start.session(&client, view::gist(&task, TITLE_CHARACTERS)).await?;
        let message = started.message(&task);
        let session_id = &message.session_id;
        let updates = client.follow(&started.session).await?;
        let ctrl_c = CtrlC::catch(session_id)?;
        let send = async || client.sessions().send_message(message.clone()).await;
        if let Err(error) = client.call(send).await {
            if !error.is_refusal() {
                return Err(error).context(format!("session {session_id} may have the task"));
            }
            started.abandon(&client).await;
            return Err(error.into());
        }

        let mut transcript = Transcript::new(!self.json);
        transcript.remark(&format!("session {session_id}"));
        let watching =
            watch(&client, &started.session, updates, &message, &ctrl_c, &mut transcript);
        let Some(result) = watching.await.context(format!("session {session_id}"))? else {
            view::note("[withdrawn before it started]");
            return Ok(exit::INTERRUPTED);
        };
        if self.json {
            let mut json = schema::json(&result, Unset::Shown)?;
            json["session_id"] = session_id.as_str().into();
            view::print_json(&json)?;
        } else if result.success && !view::stdout_is_stderr() {
            view::print(&result.output)?;
        }
        Ok(exit::of_turn(&result))
    }
}

/// Shows the turn that `message` starts. `None` means that the message was withdrawn.
async fn watch(
    client: &Client,
    session: &Session,
    mut updates: Updates<'_>,
    message: &SendMessageRequest,
    ctrl_c: &CtrlC,
    transcript: &mut Transcript,
) -> Result<Option<TurnResult>> {
    let busy = session.state() == SessionState::Running;
    let (mut turn, mut stop_wanted) = (None, false);
    loop {
        if stop_wanted && let Some(turn) = turn {
            client.interrupt(&session.session_id, turn).await?;
            stop_wanted = false;
        }
        let update = tokio::select! {
            update = updates.try_next() => update?.context("the event stream ended")?,
            () = ctrl_c.pressed() => {
                transcript.remark("interrupting; press Ctrl-C again to leave at once");
                if turn.is_none() && withdraw(client, message).await? {
                    return Ok(None);
                }
                stop_wanted = true;
                continue;
            }
        };
        if turn.is_some() {
            transcript.show(&update);
        }
        let Update::Event(Event { kind: Some(kind), .. }) = update else { continue };
        match kind {
            Kind::MessageReceived(ours) if ours.request_id == message.request_id && busy => {
                transcript.remark("queued behind the running turn");
            }
            Kind::TurnStarted(ours) if ours.request_id == message.request_id => {
                turn = Some(ours.turn);
            }
            Kind::TurnEnded(ours) if ours.request_id == message.request_id => {
                return Ok(Some(ours));
            }
            Kind::MessageDropped(ours) if ours.request_id == message.request_id => return Ok(None),
            Kind::SessionClosed(_) => bail!("it was closed before the task ran; start a new one"),
            _ => {}
        }
    }
}

/// False if it is too late, because the message has begun its turn.
async fn withdraw(client: &Client, message: &SendMessageRequest) -> Result<bool> {
    let request = WithdrawMessageRequest {
        session_id: message.session_id.clone(),
        message_request_id: message.request_id.clone(),
    };
    match client.call(async || client.sessions().withdraw_message(request.clone()).await).await {
        Ok(_) => Ok(true),
        Err(error) if error.is_refusal() => Ok(false),
        Err(error) => Err(error.into()),
    }
}
