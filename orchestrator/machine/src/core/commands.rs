//! Turns a command from the inbox into events, or rejects it. Features are asked first.

use berth_api::v1::event::Kind;
use berth_api::v1::{CheckpointPurpose, CloseReason, SessionClosed};

use super::workspace::{self, checkpoints, holds};
use super::{Events, State, Time, calls, history, inbox, turn, updates};
use crate::command::{Command, IdleSince, Rejection};

pub fn handle(state: &State, command: Command) -> Result<Events, Rejection> {
    if state.session.closed.is_some() {
        if let Command::Archive(_) | Command::Expire(_) = command {
            return Ok(Vec::new());
        }
        if command.needs_open_session() {
            return Err(Rejection::Closed);
        }
    }
    if let Some(handled) = state.features().find_map(|feature| feature.command(state, &command)) {
        return handled;
    }
    let workspace = &state.workspace;
    match command {
        Command::Send(mut send) => {
            let reset =
                send.sandbox_status.take().map(|status| workspace::check_boot(state, &status));
            Ok([reset.unwrap_or_default(), inbox::receive(state, send)].concat())
        }
        Command::Withdraw(withdraw) => inbox::withdraw(state, &withdraw.request_id),
        Command::Interrupt(interrupt) if state.turn.is_none() && interrupt.turn == 0 => {
            Ok(inbox::withdraw_first(state))
        }
        Command::Interrupt(interrupt) => Ok(turn::interrupt(state, interrupt.turn)),
        Command::CancelCall(cancel) => calls::cancel(state, &cancel.call_id),
        Command::SubmitResult(result) => calls::submit_result(state, result),
        Command::ResolveApproval(answer) => calls::resolve_approval(state, answer),
        Command::AnswerInput(answer) => calls::input::answer(state, answer),
        Command::Archive(_) if !state.has_turns_to_run() => close(state, CloseReason::Archived),
        // Save the files first. A later sweep sends the command again.
        Command::Expire(_) if workspace.files.have_failed() => {
            checkpoints::save(state, CheckpointPurpose::Unspecified)
        }
        Command::Expire(since) if is_idle(state, &since) && !state.has_turns_to_run() => {
            close(state, CloseReason::Expired)
        }
        Command::Park(since) if is_idle(state, &since) && workspace.holds.is_empty() => {
            Ok(checkpoints::save_and_park(state))
        }
        Command::Archive(_) | Command::Expire(_) | Command::Park(_) => Err(Rejection::Busy),
        Command::Move(from) => Ok(workspace.leave(&from.node)),
        Command::Save(request) => checkpoints::save(state, request.purpose()),
        Command::OpenWorkspace(open) => holds::open(state, open.hold),
        Command::HoldWorkspace(hold) => Ok(vec![holds::hold(hold)]),
        Command::ReleaseWorkspace(release) => Ok(workspace.holds.release(&release.hold_id)),
        Command::ChangeWorkspace(change) => holds::changed(state, change),
        Command::SetModel(changed) => Ok(vec![Kind::ModelChanged(*changed)]),
        Command::Update(update) => updates::handle(state, *update),
        Command::Rewind(rewound) => history::rewind(state, *rewound),
        // The command belongs to a feature that the session does not list.
        _ => Err(Rejection::Internal),
    }
}

fn is_idle(state: &State, since: &IdleSince) -> bool {
    !state.is_busy() && state.is_at_rest() && state.session.active_time <= Time(since.micros)
}

fn close(state: &State, reason: CloseReason) -> Result<Events, Rejection> {
    state.workspace.check_releasable()?;
    Ok(vec![Kind::SessionClosed(SessionClosed { reason: reason.into() })])
}
