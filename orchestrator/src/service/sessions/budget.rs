//! Checks a session's budget. The machine enforces it, and checks the prices again before each call.

use std::collections::BTreeSet;

use berth_api::v1::{Agent, SessionBudget};
use berth_provider::Wait;

use crate::service::checks::{self, Checked};
use crate::service::{Error, Result, Service};

pub fn check(budget: Option<SessionBudget>) -> Checked {
    checks::within("budget.max_cost", budget.map(|budget| budget.max_cost), 1e-6..=1e12)
}

/// Fails if a model of the agent or of its roster has no price, since its turns would stop at once.
pub async fn check_prices(service: &Service, agent: &Agent) -> Result<()> {
    let default = service.default_model.name.as_deref().unwrap_or_default();
    let members = agent.roster.iter().flat_map(|roster| &roster.members);
    let mut names = unpriced_models(agent, default);
    // A member with no model of its own has its coordinator's.
    names.extend(members.flat_map(|it| &it.definition).flat_map(|it| unpriced_models(it, "")));
    for name in names {
        let facts = service.providers.describe(&name, Wait::Briefly).await.facts;
        if facts.is_none_or(|facts| facts.prices.is_none()) {
            return Err(Error::ModelUnpriced(name));
        }
    }
    Ok(())
}

/// The agent's models whose settings give no prices.
fn unpriced_models(agent: &Agent, default: &str) -> BTreeSet<String> {
    let mut own = agent.model.clone().unwrap_or_default();
    if own.name.is_empty() {
        own.name = default.into();
    }
    let summariser = agent.compaction.as_ref().and_then(|compaction| compaction.model.as_ref());
    let others = agent.fallback_models.iter().chain(summariser).filter(|it| it.name != own.name);
    let unpriced = others.chain([&own]).filter(|it| !it.name.is_empty() && it.prices.is_none());
    unpriced.map(|model| model.name.clone()).collect()
}
