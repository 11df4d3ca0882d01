//! Policies: rules that allow, deny or ask about each tool call.
//!
//! A session is bound by one profile of its agent's, and by the policies of every session above it.
//! The agent's toolset may also require approval. The strictest answer wins.
//! A rule or a profile that cannot be applied allows nothing.

mod profiles;
mod rules;
#[cfg(test)]
mod tests;

use berth_api::v1::Session;

pub use self::profiles::{UnknownProfile, UnknownScope, check_profile};
pub(super) use self::profiles::{approvals, binding, choose_for_saved_agent};
use self::rules::Rules;
use crate::core::calls::{Call, OpenCall};
use crate::core::feature::Verdict;
use crate::core::{Feature, State, Turn};

pub(crate) struct Policies;

struct Compiled(Vec<Rules>);

impl Feature for Policies {
    fn gate(&self, state: &State, turn: &Turn, open: &OpenCall, arguments_json: &str) -> Verdict {
        // No such session can be created, but one may be in the database.
        if let Err(problem) = check_profile(&state.agent, &state.created.policy) {
            return Verdict::Deny(format!(
                "this session may call no tool, since {problem} in a new session"
            ));
        }
        let compiled = state.compiled.get(|| Compiled(binding(state).map(Rules::new).collect()));
        let name = &open.call.name;
        let asks = turn.catalog(state).get(name).is_some_and(|tool| tool.requires_approval);
        if compiled.0.is_empty() && !asks {
            return Verdict::Allow;
        }
        let whose = match state.created.parent {
            Some(_) => "your policy".into(),
            None => format!("the policy {:?}", profiles::chosen(state)),
        };
        let arguments = serde_json::from_str(arguments_json).unwrap_or_default();
        let invocation = Call::check(state, turn, open).ok().and_then(|call| call.invocation());
        let is_new = !invocation.is_some_and(|invocation| invocation.only_waits_or_stops());
        let verdicts =
            compiled.0.iter().map(|it| it.judge(state, &whose, name, &arguments, is_new));
        let own = (asks && is_new).then(|| Verdict::Ask(format!("{name} requires approval")));
        Verdict::strictest(verdicts.chain(own))
    }

    fn describe(&self, state: &State, session: &mut Session) {
        session.policy = profiles::chosen(state).into();
    }
}
