//! How long a command or cell may run, and how long its call waits before it yields.

use std::time::Duration;

use super::{Call, Run, job};
use crate::core::tools::{Invocation, JobAction, MAX_TIMEOUT, MAX_WAIT};
use crate::core::{State, Time, limits, time};

/// Long enough to show a program that fails as it starts, or its answer to a line of input.
const BRIEF_WAIT: Duration = Duration::from_secs(1);

/// When the command or cell is killed. `None` if it has no limit, or the call cannot know it.
pub fn timeout(state: &State, invocation: &Invocation) -> Option<Duration> {
    if invocation.continues_earlier() {
        return time::span(job::addressed(state, invocation)?.record.timeout);
    }
    invocation.timeout().or(limits::command_timeout(state)).or_else(|| cap(state, invocation))
}

/// The agent's cap on `timeout_ms`. Leaving that argument out must not lift it.
fn cap(state: &State, invocation: &Invocation) -> Option<Duration> {
    let tool = state.turn.as_ref()?.catalog(state).get(invocation.tool().name())?;
    let millis = tool.settings.max_arguments.get("timeout_ms")?;
    Some(Duration::from_millis(millis.max(1.0) as u64).min(MAX_TIMEOUT))
}

/// A model that sets a time limit expects to wait that long, unless the agent says otherwise.
fn default_wait(state: &State, invocation: &Invocation) -> Duration {
    let usual = limits::cell_yield_time(state);
    match invocation.timeout() {
        Some(limit) if limits::of(state).cell_yield_time.is_none() => limit.clamp(usual, MAX_WAIT),
        _ => usual,
    }
}

/// Whether it starts a command, and gives no sign of expecting that command to outlast the call.
pub fn expects_command_to_end(invocation: &Invocation) -> bool {
    matches!(invocation, Invocation::Bash(_))
        && !(invocation.continues_earlier() || expects_to_yield(invocation))
        && invocation.wait().is_none()
}

/// `None` if the call's work ends by then in any case.
pub fn yield_at(state: &State, call: &Call, invocation: &Invocation, run: &Run) -> Option<Time> {
    let wait = match invocation {
        Invocation::File(_) => return None,
        _ if needs_final_result(call, invocation) => invocation.wait().unwrap_or(MAX_WAIT),
        _ if expects_to_yield(invocation) => invocation.wait().unwrap_or(BRIEF_WAIT),
        _ => invocation.wait().unwrap_or_else(|| default_wait(state, invocation)),
    };
    let may_outlast = invocation.continues_earlier()
        || timeout(state, invocation).is_none_or(|limit| limit > wait);
    may_outlast.then(|| run.start_time + wait)
}

/// Whether a yield must be an error, because it would otherwise be taken for the finished result:
/// by a cell, or as the turn's answer.
pub fn needs_final_result(call: &Call, invocation: &Invocation) -> bool {
    let may_be_partial = expects_to_yield(invocation) || invocation.wait().is_some();
    call.tool.settings.ends_turn || (call.open.parent.is_some() && !may_be_partial)
}

fn expects_to_yield(invocation: &Invocation) -> bool {
    let Invocation::Bash(bash) = invocation else { return false };
    bash.is_background() || bash.action() == JobAction::Type
}
