//! One schedule: a storm of random faults and commands, then a calm without any, in which the
//! session has to settle.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use berth_machine::State;

use crate::flaws::Flaw;
use crate::invariants::Invariant;
use crate::shell::{Exit, Shell};
use crate::world::{World, blank_state, pick};
use crate::{client, forks, outages, subagents};

const MAX_STORM_STEPS: u32 = 400;
const MAX_CALM_STEPS: u32 = 3_000;

struct Schedule {
    world: World,
    /// Each with the step until which it is frozen. At most one holds the lease.
    drivers: Vec<(Shell, u32)>,
    /// The state that a replica caches after it releases the session.
    cached: Option<State>,
    /// Chances per step. They vary by schedule, because a frequent fault hides the others.
    driver_faults: f64,
    sandbox_faults: f64,
    interference: f64,
}

pub fn run(seed: u64, flaw: Option<Flaw>) -> World {
    let mut world = World::new(seed, flaw);
    let mut schedule = Schedule {
        driver_faults: pick(&mut world.rng, [0.005, 0.03, 0.1]),
        sandbox_faults: pick(&mut world.rng, [0.0, 0.01, 0.04]),
        interference: pick(&mut world.rng, [0.01, 0.05, 0.15]),
        drivers: Vec::new(),
        cached: None,
        world,
    };
    let has_returned = catch_unwind(AssertUnwindSafe(|| schedule.play())).is_ok();
    schedule.world.audit.require(Invariant::NothingPanics, has_returned, || "see above".into());
    schedule.world
}

impl Schedule {
    fn play(&mut self) {
        self.storm_and_settle();
        let world = &mut self.world;
        if world.audit.violation().is_none()
            && !world.is_subagent
            && world.chance(0.2)
            && forks::fork(world)
        {
            self.drivers.clear();
            self.cached = None;
            self.storm_and_settle();
        }
    }

    fn storm_and_settle(&mut self) {
        let storm = self.world.rng.u32(10..MAX_STORM_STEPS);
        for step in 0..storm + MAX_CALM_STEPS {
            self.world.is_calm = step >= storm;
            self.step(step);
            let World { store, audit, is_calm, subagents, .. } = &mut self.world;
            if audit.violation().is_some() {
                return;
            }
            let is_quiet = !store.has_work() && subagents.are_quiet();
            if *is_calm && is_quiet && store.summary.pending_actions.is_empty() {
                return audit.settled(store);
            }
        }
        self.world.audit.require(Invariant::SessionSettles, false, || {
            format!("it still has work after {MAX_CALM_STEPS} calm steps")
        });
    }

    fn step(&mut self, step: u32) {
        let world = &mut self.world;
        let longest = if world.chance(0.02) { 5_000_000 } else { 100_000 };
        world.now = world.now + Duration::from_micros(world.rng.u64(0..longest));
        outages::pass_time(world);
        client::use_session(world);
        subagents::step(world);
        if world.risk(self.interference) {
            client::interfere(world);
        }
        if world.risk(self.sandbox_faults) {
            disturb_sandbox(world);
        }
        if world.risk(self.sandbox_faults / 2.0) {
            world.is_store_down = !world.is_store_down;
        }
        if world.chance(0.05) {
            world.sandboxes.executions().for_each(|execution| execution.advance());
        }
        if world.risk(self.driver_faults) {
            self.disturb_driver(step);
        }
        self.claim();
        self.drive(step);
    }

    fn claim(&mut self) {
        let world = &mut self.world;
        let Some(lease) = world.rng.bool().then(|| world.store.claim()).flatten() else { return };
        let state = self.cached.take_if(|_| world.chance(0.8));
        let state = state.unwrap_or_else(blank_state);
        self.drivers.push((Shell::new(world, lease, state), 0));
    }

    fn drive(&mut self, step: u32) {
        let awake = (0..self.drivers.len()).filter(|index| self.drivers[*index].1 <= step);
        let Some(index) = self.world.rng.choice(awake.collect::<Vec<_>>()) else { return };
        if let ControlFlow::Break(exit) = self.drivers[index].0.step(&mut self.world) {
            let (driver, _) = self.drivers.remove(index);
            if matches!(exit, Exit::Released) {
                self.cached = Some(driver.into_state());
            }
        }
    }

    fn disturb_driver(&mut self, step: u32) {
        let world = &mut self.world;
        let Some(index) = world.rng.choice(0..self.drivers.len()) else { return };
        let (driver, frozen_until) = &mut self.drivers[index];
        match world.rng.u32(0..22) {
            0..11 => self.drivers.remove(index).0.crash(world),
            11..16 => {
                world.note("a lease expires");
                world.store.expire(&driver.lease);
                *frozen_until = step + pick(&mut world.rng, [0, 5, 20, 80]);
            }
            16..19 => driver.stop(),
            19 => driver.panic_in_driver(world),
            _ => driver.panic_in_task(world),
        }
    }
}

fn disturb_sandbox(world: &mut World) {
    let Some(current) = &world.store.summary.sandbox else { return };
    let Ok(sandbox) = world.sandboxes.find(&current.sandbox_id) else { return };
    if world.rng.f64() < 0.7 {
        sandbox.stop();
        world.note("the sandbox restarts");
    } else {
        sandbox.lose();
        world.note("the sandbox is lost");
    }
}
