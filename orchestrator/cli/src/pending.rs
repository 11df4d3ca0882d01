//! Tracks and prompts for what a turn needs from a person: approvals, answers to `ask_user` and to
//! MCP servers, and the results of client tools. A typed line answers only the prompt that is showing.

use anyhow::{Context, Result};
use berth_api::v1::{
    AnswerInputRequest, PendingAction, ResolveApprovalRequest, Session, SubmitToolResultRequest,
    event::Kind, pending_action::Action,
};
use berth_shared::id::ClientId;
use serde_json::Value;

use crate::{
    client::{CallError, Client},
    question, view,
};

const ASK_USER: &str = "ask_user";
const HOW_TO_DECIDE: &str = "answer yes, or no with an optional reason";

/// A session's pending actions, oldest first, kept current from its events.
pub struct Pending {
    session_id: String,
    actions: Vec<Action>,
    /// The action whose prompt is on the screen. A typed line answers no other.
    asked: Option<Action>,
    /// Actions that this client answered in this turn. A sub-agent's list may lag and still have
    /// them.
    answered: Vec<Action>,
}

impl Pending {
    pub fn of(session: &Session) -> Self {
        let actions = session.pending_actions.iter().filter_map(|it| it.action.clone()).collect();
        Self { session_id: session.session_id.clone(), actions, asked: None, answered: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.actions.is_empty()
    }

    pub fn is_asking(&self) -> bool {
        self.asked.is_some()
    }

    pub fn observe(&mut self, kind: &Kind) {
        let resolved = match kind {
            Kind::InputRequested(it) => {
                // The server may have withdrawn the call's last question.
                self.resolve(&it.call_id);
                return self.actions.push(Action::Input(it.clone()));
            }
            Kind::InputAnswered(it) => Some(&it.input_id),
            Kind::ApprovalRequested(it) => return self.actions.push(Action::Approval(it.clone())),
            Kind::ToolCallDeferred(it) => return self.actions.push(Action::ToolCall(it.clone())),
            Kind::TurnStopping(_) | Kind::TurnEnded(_) => {
                self.asked = None;
                self.answered.clear();
                return self.actions.clear();
            }
            Kind::ThreadWaiting(it) => return self.replace(it.thread, &it.pending_actions),
            Kind::ThreadStopping(it) => return self.replace(it.thread, &[]),
            Kind::ThreadEnded(it) => return self.replace(it.thread, &[]),
            Kind::ThreadAnswered(it) => Some(&it.call_id),
            Kind::ApprovalGranted(it) => Some(&it.call_id),
            Kind::ToolCallReturned(it) => it.result.as_ref().map(|it| &it.call_id),
            Kind::ToolCallFinished(it) => it.result.as_ref().map(|it| &it.call_id),
            _ => None,
        };
        if let Some(resolved) = resolved {
            self.resolve(resolved);
        }
    }

    /// Drops the actions of a call, or one question.
    fn resolve(&mut self, id: &str) {
        let is_resolved = |action: &Action| {
            call_id(action) == id || matches!(action, Action::Input(it) if it.call_id == id)
        };
        self.actions.retain(|action| !is_resolved(action));
        if self.asked.take_if(|action| is_resolved(action)).is_some() {
            view::note("\n[answered elsewhere]");
        }
    }

    /// Replaces the pending actions of one sub-agent.
    fn replace(&mut self, subagent: i32, waiting: &[PendingAction]) {
        let prefix = format!("t{subagent}-");
        self.actions.retain(|action| !call_id(action).starts_with(&prefix));
        let waiting = waiting.iter().filter_map(|it| it.action.clone());
        self.actions.extend(waiting.filter(|action| !self.answered.contains(action)));
        if self.asked.take_if(|action| !self.actions.contains(action)).is_some() {
            view::note("\n[no longer needed]");
        }
    }

    /// Shows the oldest action's prompt, unless one is showing.
    pub fn ask(&mut self) {
        if let (None, Some(action)) = (&self.asked, self.actions.first()) {
            let prompt = match action {
                Action::Approval(_) => "allow it? (yes, or no with an optional reason)",
                Action::ToolCall(call) if call.name == ASK_USER => "your answer:",
                Action::ToolCall(_) => "its result:",
                Action::Input(it) => &format!("your answer ({}):", question::choices(it)),
            };
            view::write_stderr(&format!("{}\n{prompt} ", describe(action)));
            self.asked = Some(action.clone());
        }
    }

    /// Answers the prompt that is showing. After an invalid answer, the prompt is shown again.
    pub async fn reply(&mut self, client: &Client, line: &str) -> Result<()> {
        let Some(action) = self.asked.take() else { return Ok(()) };
        if line.trim().is_empty() {
            return Ok(());
        }
        match self.answer(client, call_id(&action), line).await {
            Err(error) if error.downcast_ref().is_none_or(CallError::is_rejection) => {
                view::note(format!("[not sent: {error}]"));
                Ok(())
            }
            answered => answered,
        }
    }

    pub async fn answer(&mut self, client: &Client, call: &str, text: &str) -> Result<()> {
        let position = self.actions.iter().position(|action| call_id(action) == call);
        let position = position.with_context(|| {
            let session = &self.session_id;
            format!("the call {call} waits for nothing; `berth answer {session}` shows what does")
        })?;
        let (session_id, call_id) = (self.session_id.clone(), call.to_owned());
        let request_id = ClientId::generate().into();
        if let Action::Approval(_) = self.actions[position] {
            let (approve, reason) = decision(text).context(HOW_TO_DECIDE)?;
            let reason = reason.into();
            let request =
                ResolveApprovalRequest { session_id, call_id, approve, reason, request_id };
            client.call(async || client.sessions().resolve_approval(request.clone()).await).await?;
        } else if let Action::Input(asked) = &self.actions[position] {
            let (action, content_json) = question::parse(asked, text)?;
            let (input_id, action) = (call_id, action.into());
            let request =
                AnswerInputRequest { session_id, input_id, action, content_json, request_id };
            client.call(async || client.sessions().answer_input(request.clone()).await).await?;
        } else {
            let (text, is_error) = (text.into(), false);
            let request =
                SubmitToolResultRequest { session_id, call_id, text, is_error, request_id };
            let submit = async || client.sessions().submit_tool_result(request.clone()).await;
            client.call(submit).await?;
        }
        self.answered.push(self.actions.remove(position));
        Ok(())
    }

    /// Prints what the session is waiting for and how to answer, for when nobody can be prompted.
    pub fn explain(&self) {
        let session = &self.session_id;
        view::note(format!("[session {session} is waiting]"));
        for action in &self.actions {
            let answer = match action {
                Action::Approval(_) => "yes|no",
                Action::ToolCall(_) => "TEXT",
                Action::Input(it) => question::choices(it),
            };
            let (what, call) = (describe(action), call_id(action));
            view::note(format!("{what}\nto go on: berth answer {session} {call} {answer}"));
        }
    }
}

/// The id by which an action is answered.
fn call_id(action: &Action) -> &str {
    match action {
        Action::Approval(approval) => &approval.call_id,
        Action::ToolCall(call) => &call.call_id,
        Action::Input(question) => &question.input_id,
    }
}

/// Names the sub-agent that made a call: `t2-t1-call_7_0` is from the second sub-agent's first
/// sub-agent.
fn asker(call_id: &str) -> String {
    let numbers = call_id.split('-').map_while(|part| part.strip_prefix('t')?.parse::<u32>().ok());
    match numbers.map(|number| number.to_string()).collect::<Vec<_>>().join(".") {
        path if path.is_empty() => path,
        path => format!("sub-agent {path}: "),
    }
}

fn describe(action: &Action) -> String {
    let asker = asker(call_id(action));
    match action {
        Action::Approval(it) => {
            let reason = if it.reason.is_empty() { "" } else { ": " }.to_owned() + &it.reason;
            format!("? {asker}{} needs approval{reason}{}", it.name, arguments(&it.arguments_json))
        }
        Action::Input(it) => format!("? {asker}{}", question::describe(it)),
        Action::ToolCall(it) if it.name == ASK_USER => {
            let arguments: Value = serde_json::from_str(&it.arguments_json).unwrap_or_default();
            let question = arguments["question"].as_str().unwrap_or(&it.arguments_json);
            format!("? {asker}the agent asks:\n{}", view::indent("  ", question))
        }
        Action::ToolCall(it) => {
            format!("? {asker}{} is a client's tool{}", it.name, arguments(&it.arguments_json))
        }
    }
}

/// Formats the arguments in full, since a person must see everything that they approve.
fn arguments(json: &str) -> String {
    let Ok(Value::Object(arguments)) = serde_json::from_str(json) else {
        return format!("\n  {json}");
    };
    let argument = |(name, value): (&String, &Value)| {
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        format!("\n  {name}: {}", text.replace('\r', "␍").replace('\n', "\n    "))
    };
    arguments.iter().map(argument).collect()
}

/// Parses an answer into whether to approve and the reason for a denial. A yes followed by more
/// words may carry conditions, so it is not accepted.
fn decision(text: &str) -> Option<(bool, &str)> {
    let (word, rest) = text.trim().split_once([' ', ',', ':', '\n']).unwrap_or((text.trim(), ""));
    match (word.to_lowercase().as_str(), rest.trim()) {
        ("y" | "yes", "") => Some((true, "")),
        ("n" | "no", reason) => Some((false, reason)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use berth_api::v1::{ApprovalRequested, ThreadWaiting};

    use super::*;

    #[test]
    fn only_a_plain_yes_allows() {
        assert_eq!(decision(" Y\r"), Some((true, "")));
        assert_eq!(decision("No, use staging"), Some((false, "use staging")));
        assert_eq!(["", "yes but only one", "yesterday", "note this"].map(decision), [None; 4]);
    }

    #[test]
    fn a_subagents_list_replaces_only_its_own_actions() {
        let waiting = |thread, calls: &[&str]| {
            let action = |call: &&str| {
                let call_id = (*call).into();
                let action = Action::Approval(ApprovalRequested { call_id, ..Default::default() });
                PendingAction { action: Some(action) }
            };
            let pending_actions = calls.iter().map(action).collect();
            Kind::ThreadWaiting(ThreadWaiting { thread, pending_actions })
        };
        let mut pending = Pending::of(&Session::default());
        pending.observe(&waiting(11, &["t11-t2-a"]));
        pending.observe(&waiting(1, &["t1-a", "t1-b"]));
        pending.observe(&waiting(1, &["t1-b"]));
        assert_eq!(Vec::from_iter(pending.actions.iter().map(call_id)), ["t11-t2-a", "t1-b"]);
        assert_eq!(["t11-t2-a", "call_1_0"].map(asker), ["sub-agent 11.2: ", ""]);
    }

    #[test]
    fn an_approval_shows_every_character() {
        let command = format!("{}\nrm x\r", "a".repeat(5000));
        let shown = arguments(&serde_json::json!({ "command": command }).to_string());
        assert_eq!(shown, format!("\n  command: {}\n    rm x␍", "a".repeat(5000)));
    }
}
