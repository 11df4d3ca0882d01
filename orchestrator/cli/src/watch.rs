//! Shows one turn until it ends. It also stops if the turn needs an answer and there is no terminal
//! to prompt on.

use std::{
    io::{self, IsTerminal},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use berth_api::v1::{
    DropReason, Event, Session, SessionState, StopReason, TurnResult, WithdrawMessageRequest,
    event::Kind, stream_events_response::Update,
};
use futures::TryStreamExt;

use crate::{
    client::{Client, Updates},
    ctrl_c::CtrlC,
    exit,
    output::Output,
    pending::Pending,
    schema::{self, Unset},
    typed_input::TypedInput,
    view::{self, Transcript},
};

const SLOW_START: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Subject<'a> {
    /// The turn that the message with this request id starts.
    Message(&'a str),
    RunningTurn,
}

pub struct Watch<'a> {
    pub client: &'a Client,
    pub session: &'a Session,
    pub ctrl_c: Arc<CtrlC>,
    pub pending: Pending,
    pub json: bool,
    pub output: Option<Output>,
}

enum End {
    Turn(Box<TurnResult>),
    Waiting(Box<Session>),
    Withdrawn,
}

pub fn has_turn(session: &Session) -> bool {
    matches!(session.state(), SessionState::Running | SessionState::Waiting)
}

impl Watch<'_> {
    /// Prints the result, and returns the exit code.
    pub async fn until_it_ends(mut self, subject: Subject<'_>, updates: Updates<'_>) -> Result<u8> {
        let session_id = self.session.session_id.clone();
        let end = self.follow(subject, updates).await.context(format!("session {session_id}"))?;
        let (result, actions) = match end {
            End::Turn(result) => (*result, Vec::new()),
            End::Waiting(session) => {
                if !self.json {
                    Pending::of(&session).explain();
                }
                let stop_reason = StopReason::Waiting.into();
                let result = TurnResult { turn: session.turns, stop_reason, ..Default::default() };
                (result, session.pending_actions)
            }
            End::Withdrawn => {
                view::note("[withdrawn before it started]");
                return Ok(exit::INTERRUPTED);
            }
        };
        let mut code = exit::of_turn(&result);
        let mut report = None;
        if let Some(output) = &self.output {
            if code == exit::WAITING {
                view::note("[--output has no files yet; give it to `berth answer` too]");
            } else {
                let fetched = tokio::select! {
                    fetched = output.fetch(self.client, &session_id, result.turn) => fetched,
                    () = self.ctrl_c.pressed() => return Ok(exit::INTERRUPTED),
                };
                if !self.json || !fetched.is_complete() {
                    fetched.show(&session_id);
                }
                if code == exit::SUCCESS && !fetched.is_complete() {
                    code = exit::FILES_MISSING;
                }
                report = Some(fetched);
            }
        }
        if self.json {
            let mut json = schema::json(&result, Unset::Shown)?;
            if let Some(report) = report {
                report.add_to(&mut json);
            }
            json["session_id"] = session_id.into();
            let actions = actions.iter().map(|action| schema::json(action, Unset::Shown));
            json["pending_actions"] = actions.collect::<Result<_>>()?;
            view::print_json(&json)?;
        } else if result.success && !view::stdout_is_stderr() {
            view::print(&result.output)?;
        }
        Ok(code)
    }

    async fn follow(&mut self, subject: Subject<'_>, mut updates: Updates<'_>) -> Result<End> {
        let client = self.client;
        let session = self.session;
        let mut transcript = Transcript::new(!self.json);
        transcript.note(&format!("session {}", session.session_id));
        if subject != Subject::RunningTurn && has_turn(session) {
            transcript.note("queued behind the running turn");
        }
        let mut interactive = !self.json && io::stdin().is_terminal() && io::stderr().is_terminal();
        let mut turn = (subject == Subject::RunningTurn).then_some(session.turns);
        let mut typed = TypedInput::default();
        let mut stop_wanted = false;
        let mut awaits_sandbox = false;
        let is_ours = |request_id: &str| subject == Subject::Message(request_id);
        loop {
            if stop_wanted && let Some(turn) = turn {
                client.interrupt(&session.session_id, turn).await?;
                stop_wanted = false;
            } else if interactive {
                self.pending.ask();
            } else if !self.pending.is_empty() {
                // The events may lag: more may be pending, or another client may have answered.
                let now = client.session(&session.session_id).await?;
                if !now.pending_actions.is_empty() {
                    if turn.is_none() {
                        transcript.note("your task stays queued, and runs after this turn");
                    }
                    return Ok(End::Waiting(Box::new(now)));
                }
            }
            let update = tokio::select! {
                update = updates.try_next() => update?.context("the event stream ended")?,
                line = typed.next(), if interactive && self.pending.is_asking() => {
                    match line? {
                        Some(line) => self.pending.reply(client, &line).await?,
                        None => interactive = false,
                    }
                    continue;
                }
                () = tokio::time::sleep(SLOW_START), if awaits_sandbox => {
                    transcript.note("still waiting for its sandbox; `berth doctor` checks the service");
                    awaits_sandbox = false;
                    continue;
                }
                () = self.ctrl_c.pressed() => {
                    transcript.note("interrupting; press Ctrl-C again to leave at once");
                    if let (None, Subject::Message(request_id)) = (turn, subject)
                        && self.withdraw(request_id).await?
                    {
                        return Ok(End::Withdrawn);
                    }
                    stop_wanted = true;
                    continue;
                }
            };
            if turn.is_some() {
                transcript.show(&update);
            }
            let Update::Event(Event { kind: Some(kind), .. }) = update else { continue };
            self.pending.observe(&kind);
            awaits_sandbox = matches!(kind, Kind::SandboxRequested(_) | Kind::SandboxPlaced(_));
            match kind {
                Kind::TurnStarted(it) if is_ours(&it.request_id) => turn = Some(it.turn),
                Kind::TurnEnded(it) if turn == Some(it.turn) => return Ok(End::Turn(it.into())),
                Kind::MessageDropped(it) if is_ours(&it.request_id) => match it.reason() {
                    DropReason::PolicyViolation => bail!("POLICY_VIOLATION: {}", it.detail),
                    _ => return Ok(End::Withdrawn),
                },
                Kind::SessionClosed(_) => {
                    bail!("it was closed before the task ran; start a new one")
                }
                _ => {}
            }
        }
    }

    /// Returns false if the message has already started its turn.
    async fn withdraw(&self, request_id: &str) -> Result<bool> {
        let request = WithdrawMessageRequest {
            session_id: self.session.session_id.clone(),
            message_request_id: request_id.into(),
        };
        let withdraw = async || self.client.sessions().withdraw_message(request.clone()).await;
        match self.client.call(withdraw).await {
            Ok(_) => Ok(true),
            Err(error) if error.is_rejection() => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}
