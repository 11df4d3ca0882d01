//! Budgets, and a client's updates to the session.

use berth_api::v1::event::Kind;
use berth_api::v1::{Agent, ClientTool, SessionBudget};
use berth_machine::{Command, UpdateSession};
use fastrand::Rng;

use crate::world::World;

/// Enough for a few model calls.
pub fn budget(rng: &mut Rng, spent: f64) -> SessionBudget {
    SessionBudget { max_cost: spent + rng.f64() * 0.04 }
}

pub fn random(world: &mut World) -> Command {
    let mut update = UpdateSession::default();
    let has_budget = world.store.summary.budget.is_some();
    match world.rng.u32(0..8) {
        0..5 if has_budget => {
            let spent = world.store.summary.usage.unwrap_or_default().cost;
            update.budget = Some(budget(&mut world.rng, spent));
        }
        0 | 5 => update.remove_budget = true,
        1 | 6 => update.title = Some(world.name("title")),
        _ => update.agent = retooled(world),
    }
    Command::Update(Box::new(update))
}

/// The first agent, with a tool that the model never calls.
fn retooled(world: &mut World) -> Option<Agent> {
    let Kind::SessionCreated(created) = world.store.log.first()?.kind.clone()? else { return None };
    let mut agent = created.agent?;
    agent.client_tools.push(ClientTool { name: world.name("tool"), ..Default::default() });
    Some(agent)
}
