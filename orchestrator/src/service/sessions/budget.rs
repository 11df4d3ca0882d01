//! Checks a session's budget. The machine enforces it, and checks the prices again before each call.

use berth_api::v1::{Agent, ModelSettings, SessionBudget};
use berth_provider::Wait;

use crate::service::checks::{self, Checked};
use crate::service::{Error, Result, Service};

pub fn check(budget: Option<SessionBudget>) -> Checked {
    checks::within("budget.max_cost", budget.map(|budget| budget.max_cost), 1e-6..=1e12)
}

/// Fails if one of the agent's models has no price, since every turn would then stop at once.
pub async fn check_prices(service: &Service, agent: &Agent) -> Result<()> {
    let mut own = agent.model.clone().unwrap_or_default();
    if own.name.is_empty() {
        own.name = service.default_model.name.as_deref().unwrap_or_default().into();
    }
    let summariser = agent.compaction.as_ref().and_then(|compaction| compaction.model.as_ref());
    let others = agent.fallback_models.iter().chain(summariser).filter(|it| it.name != own.name);
    for ModelSettings { name, prices, .. } in Vec::from_iter(others.chain([&own])) {
        if name.is_empty() || prices.is_some() {
            continue;
        }
        let facts = service.providers.describe(name, Wait::Briefly).await.facts;
        if facts.is_none_or(|facts| facts.prices.is_none()) {
            return Err(Error::ModelUnpriced(name.clone()));
        }
    }
    Ok(())
}
