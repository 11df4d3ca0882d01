//! `berth chat`: an interactive session. A line typed at the prompt starts a turn, and a line typed
//! during a turn steers it.

use std::{
    collections::HashMap,
    io::{self, IsTerminal},
};

use anyhow::{Context, Result, bail};
use berth_api::v1::{
    Delivery, DropReason, Event, MessageState, event::Kind, stream_events_response::Update,
};
use futures::TryStreamExt;

use crate::{
    client::{Client, Connection},
    ctrl_c::CtrlC,
    exit,
    pending::Pending,
    start::{Start, Started},
    typed_input::TypedInput,
    view::{self, Transcript},
    watch,
};

const HELP: &str = "type while the agent works to steer it, or /queue TEXT for its next turn; \
                    end a line with \\ to go on; Ctrl-C interrupts; Ctrl-D leaves";

#[derive(clap::Args)]
pub struct Chat {
    #[command(flatten)]
    start: Start,
    #[command(flatten)]
    connection: Connection,
}

struct Conversation<'a> {
    client: &'a Client,
    started: Started,
    transcript: Transcript,
    running: Option<i32>,
    pending: Pending,
    /// The text of our messages that the model has not seen yet, by request id.
    undelivered: HashMap<String, String>,
    exit: u8,
}

impl Chat {
    pub async fn run(self) -> Result<u8> {
        let client = self.connection.open()?;
        let started = self.start.session(&client, "Chat".into()).await?;
        let session = started.session.clone();
        let ctrl_c = CtrlC::catch(&session.session_id)?;
        let mut chat = Conversation {
            client: &client,
            started,
            transcript: Transcript::new(true),
            running: watch::has_turn(&session).then_some(session.turns),
            pending: Pending::of(&session),
            undelivered: HashMap::new(),
            exit: exit::SUCCESS,
        };
        chat.transcript.note(&format!("session {}", session.session_id));
        chat.transcript.note(HELP);

        let mut updates = client.follow(&session).await?;
        let mut typed = TypedInput::default();
        let mut input_is_open = true;
        let mut stop_wanted = false;
        let mut prompted = false;
        while input_is_open || chat.is_busy() {
            if stop_wanted && let Some(turn) = chat.running {
                client.interrupt(&session.session_id, turn).await?;
                stop_wanted = false;
                ctrl_c.reset();
            } else if input_is_open {
                chat.pending.ask();
            } else if !chat.pending.is_empty() {
                let now = Pending::of(&client.session(&session.session_id).await?);
                if !now.is_empty() {
                    now.explain();
                    return Ok(exit::WAITING);
                }
            }
            if !chat.is_busy() && !prompted && io::stdin().is_terminal() {
                view::write_stderr("> ");
            }
            prompted = !chat.is_busy();
            tokio::select! {
                update = updates.try_next() => {
                    chat.observe(update?.context("the event stream ended")?).await?;
                }
                text = typed.next(), if input_is_open => {
                    prompted = false;
                    match text? {
                        Some(text) => chat.say(&text).await?,
                        None => input_is_open = false,
                    }
                }
                () = ctrl_c.pressed() => {
                    if !chat.is_busy() {
                        view::note(format!("\n[leaving session {}]", session.session_id));
                        return Ok(exit::INTERRUPTED);
                    }
                    chat.transcript.note("interrupting; press Ctrl-C again to leave at once");
                    stop_wanted = true;
                }
            }
        }
        Ok(chat.exit)
    }
}

impl Conversation<'_> {
    fn is_busy(&self) -> bool {
        self.running.is_some() || !self.undelivered.is_empty()
    }

    async fn say(&mut self, text: &str) -> Result<()> {
        match text.strip_prefix("/queue ") {
            None if self.pending.is_asking() => self.pending.reply(self.client, text).await,
            _ if text.trim().is_empty() => Ok(()),
            Some(text) => self.send(text, None).await,
            None => self.send(text, self.running).await,
        }
    }

    /// Steers the given turn. If none is given, or it has ended, the text starts a new turn.
    async fn send(&mut self, text: &str, steered: Option<i32>) -> Result<()> {
        let mut message = self.started.message(text);
        // A steer that misses its turn is sent again as text alone, which would lose the files.
        let steered = if message.attachments.is_empty() { steered } else { None };
        if let Some(turn) = steered {
            message.set_delivery(Delivery::Steer);
            message.turn = turn;
            message.model = None;
            message.options = None;
        }
        let client = self.client;
        let send = async || client.sessions().send_message(message.clone()).await;
        match client.call(send).await.map(|response| response.message.unwrap_or_default().state()) {
            Ok(MessageState::MissedTurn) => return Box::pin(self.resend(&message.text)).await,
            Ok(_) => {
                if self.is_busy() {
                    let delivery = if steered.is_some() { "next step" } else { "next turn" };
                    self.transcript.note(&format!("queued for the {delivery}"));
                }
                self.undelivered.insert(message.request_id, message.text);
            }
            Err(error) if error.is_rejection() => {
                self.rejected(&error.to_string());
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn rejected(&mut self, why: &str) {
        self.transcript.note(&format!("not sent: {why}"));
        self.exit = exit::FAILED;
    }

    async fn resend(&mut self, text: &str) -> Result<()> {
        self.transcript.note("too late to steer that turn; your message starts the next");
        self.send(text, None).await
    }

    async fn observe(&mut self, update: Update) -> Result<()> {
        self.transcript.show(&update);
        let Update::Event(Event { kind: Some(kind), .. }) = update else { return Ok(()) };
        self.pending.observe(&kind);
        match kind {
            Kind::TurnStarted(started) => {
                self.running = Some(started.turn);
                self.undelivered.remove(&started.request_id);
            }
            Kind::MessageSteered(steered) => drop(self.undelivered.remove(&steered.request_id)),
            Kind::MessageDropped(dropped) => {
                match (self.undelivered.remove(&dropped.request_id), dropped.reason()) {
                    (Some(text), DropReason::MissedTurn) => self.resend(&text).await?,
                    (Some(_), DropReason::PolicyViolation) => {
                        self.rejected(&format!("POLICY_VIOLATION: {}", dropped.detail));
                    }
                    _ => {}
                }
            }
            Kind::TurnEnded(result) => {
                self.running = None;
                self.exit = exit::of_turn(&result);
                if result.success && !view::stdout_is_stderr() {
                    view::print(&result.output)?;
                }
            }
            Kind::SessionClosed(_) => bail!("the session was closed; start a new one"),
            _ => {}
        }
        Ok(())
    }
}
