//! Providers that are down, limit their rate or garble replies for a while, each model on its own.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_api::v1::{ModelCallFailed, ModelFailure};
use berth_machine::{EffectResult, Time};

use crate::world::{World, pick};

/// Every simulated model has this address.
pub const ADDRESS_ID: u64 = 1;

/// For each model, its trouble and when that ends.
#[derive(Default)]
pub struct Outages(BTreeMap<String, (Trouble, Time)>);

#[derive(Clone, Copy)]
enum Trouble {
    Overload,
    RateLimit,
    NoConnection,
    BadReplies,
}

/// Steps are short, so without a jump no outage would last for minutes.
pub fn pass_time(world: &mut World) {
    if world.store.summary.model_wait.is_some() && world.risk(0.02) {
        world.now = world.now + Duration::from_secs(pick(&mut world.rng, [20, 300, 900]));
    }
}

/// How a call to `model` fails, if it is in trouble.
pub fn strike(world: &mut World, model: &str) -> Option<EffectResult> {
    use Trouble::{BadReplies, NoConnection, Overload, RateLimit};
    if world.fails() && world.chance(0.3) {
        let trouble = pick(&mut world.rng, [Overload, RateLimit, NoConnection, BadReplies]);
        let length = Duration::from_secs(pick(&mut world.rng, [1, 3, 15, 2_000]));
        world.outages.0.insert(model.into(), (trouble, world.now + length));
    }
    let (trouble, end) = *world.outages.0.get(model)?;
    if world.is_calm || world.now >= end {
        return None;
    }
    let asked = Some(end.since(world.now).min(Duration::from_secs(12)));
    let (failure, asked) = match trouble {
        Overload => (ModelFailure::Transient, None),
        RateLimit => (pick(&mut world.rng, [ModelFailure::Transient, ModelFailure::Queued]), asked),
        NoConnection => (ModelFailure::Unreachable, None),
        BadReplies => (ModelFailure::BadReply, None),
    };
    Some(EffectResult::ModelFailed(ModelCallFailed {
        failure: failure.into(),
        error: "the provider is in trouble".into(),
        retry_after: asked.and_then(|wait| wait.try_into().ok()),
        address_id: ADDRESS_ID,
        ..Default::default()
    }))
}
