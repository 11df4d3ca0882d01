//! `berth chat`: a line typed at the prompt starts a turn, and one typed during a turn steers it.

use std::{
    collections::HashMap,
    io::{self, BufRead, IsTerminal},
};

use anyhow::{Context, Result, bail};
use berth_api::v1::{
    Delivery, DropReason, Event, MessageState, SessionState, event::Kind,
    stream_events_response::Update,
};
use futures::TryStreamExt;
use tokio::sync::mpsc;

use crate::{
    client::{Client, Connection},
    ctrl_c::CtrlC,
    exit,
    start::{Start, Started},
    view::{self, Transcript},
};

/// What the server takes, and a line ending.
const MAX_LINE_BYTES: u64 = (1 << 20) + 2;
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
            running: (session.state() == SessionState::Running).then_some(session.turns),
            undelivered: HashMap::new(),
            exit: exit::SUCCESS,
        };
        chat.transcript.remark(&format!("session {}", session.session_id));
        chat.transcript.remark(HELP);

        let (mut updates, mut typed) = (client.follow(&session).await?, typed_messages());
        let (mut typing, mut stop_wanted, mut prompted) = (true, false, false);
        while typing || chat.is_busy() {
            if stop_wanted && let Some(turn) = chat.running {
                client.interrupt(&session.session_id, turn).await?;
                stop_wanted = false;
                ctrl_c.rearm();
            }
            if !chat.is_busy() && !prompted && io::stdin().is_terminal() {
                view::write_stderr("> ");
            }
            prompted = !chat.is_busy();
            tokio::select! {
                update = updates.try_next() => {
                    chat.observe(update?.context("the event stream ended")?).await?;
                }
                text = typed.recv(), if typing => {
                    prompted = false;
                    match text.transpose().context("cannot read standard input")? {
                        Some(text) => chat.say(&text).await?,
                        None => typing = false,
                    }
                }
                () = ctrl_c.pressed() => {
                    if !chat.is_busy() {
                        view::note(format!("\n[leaving session {}]", session.session_id));
                        return Ok(exit::INTERRUPTED);
                    }
                    chat.transcript.remark("interrupting; press Ctrl-C again to leave at once");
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
            _ if text.trim().is_empty() => Ok(()),
            Some(text) => self.send(text, None).await,
            None => self.send(text, self.running).await,
        }
    }

    /// Steers the turn given. With none, or if it has ended, the text gets a turn of its own.
    async fn send(&mut self, text: &str, steered: Option<i32>) -> Result<()> {
        let mut message = self.started.message(text);
        if let Some(turn) = steered {
            message.set_delivery(Delivery::Steer);
            (message.turn, message.model) = (turn, None);
        }
        let client = self.client;
        let send = async || client.sessions().send_message(message.clone()).await;
        match client.call(send).await.map(|response| response.message.unwrap_or_default().state()) {
            Ok(MessageState::MissedTurn) => return Box::pin(self.resend(&message.text)).await,
            Ok(_) => {
                if self.is_busy() {
                    let fate = if steered.is_some() { "next step" } else { "next turn" };
                    self.transcript.remark(&format!("queued for the {fate}"));
                }
                self.undelivered.insert(message.request_id, message.text);
            }
            Err(error) if error.is_refusal() => {
                self.transcript.remark(&format!("not sent: {error}"));
                self.exit = exit::FAILED;
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    async fn resend(&mut self, text: &str) -> Result<()> {
        self.transcript.remark("too late to steer that turn; your message starts the next");
        self.send(text, None).await
    }

    async fn observe(&mut self, update: Update) -> Result<()> {
        self.transcript.show(&update);
        let Update::Event(Event { kind: Some(kind), .. }) = update else { return Ok(()) };
        match kind {
            Kind::TurnStarted(started) => {
                self.running = Some(started.turn);
                self.undelivered.remove(&started.request_id);
            }
            Kind::MessageSteered(steered) => drop(self.undelivered.remove(&steered.request_id)),
            Kind::MessageDropped(dropped) => {
                if let Some(text) = self.undelivered.remove(&dropped.request_id)
                    && dropped.reason() == DropReason::MissedTurn
                {
                    self.resend(&text).await?;
                }
            }
            Kind::TurnEnded(result) => {
                (self.running, self.exit) = (None, exit::of_turn(&result));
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

/// Reads on a plain thread, since the runtime would wait at exit for a blocked task of its own.
fn typed_messages() -> mpsc::Receiver<io::Result<String>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        while let Some(message) = read_message(io::stdin().lock()).transpose() {
            if sender.blocking_send(message).is_err() {
                break;
            }
        }
    });
    receiver
}

/// One line, or several that end in a backslash.
fn read_message(input: impl BufRead) -> io::Result<Option<String>> {
    let (mut input, mut message) = (input.take(MAX_LINE_BYTES), String::new());
    loop {
        if input.read_line(&mut message)? == 0 {
            return Ok(Some(message).filter(|message| !message.is_empty()));
        }
        if input.limit() == 0 {
            return Err(io::Error::other("a message is over the limit of 1 MiB"));
        }
        let line = message.strip_suffix('\n').unwrap_or(&message);
        message.truncate(line.strip_suffix('\r').unwrap_or(line).len());
        if !message.ends_with('\\') {
            return Ok(Some(message));
        }
        message.pop();
        message.push('\n');
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backslash_joins_lines_whatever_their_ending() {
        let mut input = "one\\\r\ntwo\r\n\nlast".as_bytes();
        let messages = std::iter::from_fn(|| read_message(&mut input).unwrap());
        assert_eq!(messages.collect::<Vec<_>>(), ["one\ntwo", "", "last"]);
    }

    #[test]
    fn an_endless_line_is_refused() {
        assert!(read_message(io::BufReader::new(io::repeat(b'x'))).is_err());
    }
}
