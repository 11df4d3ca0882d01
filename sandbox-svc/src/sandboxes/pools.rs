//! Warm pools: spare containers, started ahead of time, for each tenant and environment in use.
//!
//! A spare leaves its pool once and never returns. Until then neither it nor its pool knows any
//! sandbox's variables, secrets or allowed hosts. Taking a spare does no I/O.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::error::{Error, Result};
use super::images::Images;
use super::launcher::{Launcher, Spare};
use super::registry::Spec;
use crate::backend::{BackendError, ImageId};
use crate::link::Link;

/// The longest back-off for an image that keeps failing, in check intervals.
const MAX_CHECKS_TO_WAIT: u32 = 32;

pub struct PoolSettings {
    /// The number of spares in each pool.
    pub size: usize,
    pub max_pools: usize,
    pub idle_timeout: Duration,
    /// How often to look for dead containers and moved image tags, and to retry what failed.
    pub check_interval: Duration,
}

type PoolKey = (String, Vec<u8>);

struct Pool {
    spec: Spec,
    spares: VecDeque<Spare>,
    /// `None` for the default environment's pool, which is always kept.
    last_used: Option<Instant>,
    /// Whether to resolve its image again even if the pool is full, in case the tag has moved.
    needs_check: bool,
    retry: Retry,
}

/// The back-off of a pool that could not be filled, counted in check intervals.
#[derive(Default)]
struct Retry {
    last_wait: u32,
    left: u32,
}

impl Retry {
    /// Pulls and builds are expensive, so each failure of one doubles the wait.
    fn back_off(&mut self, error: &Error) {
        let is_expensive = matches!(
            error,
            Error::Backend(BackendError::ImageUnavailable(_) | BackendError::SetupFailed { .. })
        );
        self.last_wait =
            if is_expensive { (self.last_wait * 2).clamp(1, MAX_CHECKS_TO_WAIT) } else { 1 };
        self.left = self.last_wait;
    }
}

#[derive(Default)]
struct State {
    pools: HashMap<PoolKey, Pool>,
    unwanted: Vec<Spare>,
    paused: bool,
}

pub struct WarmPools {
    launcher: Arc<Launcher>,
    images: Arc<Images>,
    settings: PoolSettings,
    state: Mutex<State>,
    changed: Notify,
}

impl WarmPools {
    pub fn new(launcher: Arc<Launcher>, images: Arc<Images>, settings: PoolSettings) -> Self {
        Self { launcher, images, settings, state: Mutex::default(), changed: Notify::new() }
    }

    /// Takes a spare for this spec. If `image_id` is given, the spare must run that image.
    pub fn take(&self, tenant: &str, spec: &Spec, image_id: Option<&ImageId>) -> Option<Spare> {
        let key = pool_key(tenant, &self.launcher.fixed_part(spec));
        let mut state = self.state.lock();
        let spares = &mut state.pools.get_mut(&key)?.spares;
        let fits = |spare: &Spare| {
            !spare.guest.link.is_closed() && image_id.is_none_or(|id| *id == spare.image_id)
        };
        spares.remove(spares.iter().position(fits)?)
    }

    /// Keeps a pool for this spec permanently, whether or not it is used.
    pub fn keep(&self, tenant: &str, spec: &Spec) {
        self.ensure_pool(tenant, spec, None);
    }

    /// Keeps a pool for this spec until it has been unused for the idle timeout.
    pub fn record_use(&self, tenant: &str, spec: &Spec) {
        self.ensure_pool(tenant, spec, Some(Instant::now()));
    }

    fn ensure_pool(&self, tenant: &str, spec: &Spec, last_used: Option<Instant>) {
        if self.settings.size == 0 {
            return;
        }
        let spec = &self.launcher.fixed_part(spec);
        let mut state = self.state.lock();
        let new = || Pool {
            spec: spec.clone(),
            spares: VecDeque::new(),
            last_used,
            needs_check: false,
            retry: Retry::default(),
        };
        let pool = state.pools.entry(pool_key(tenant, spec)).or_insert_with(new);
        pool.last_used = pool.last_used.and(last_used);
        pool.retry = Retry::default();
        if state.pools.len() > self.settings.max_pools {
            let oldest = state.pools.values().filter_map(|pool| pool.last_used).min();
            state.drop_pools(|last_used| Some(last_used) == oldest);
        }
        self.changed.notify_one();
    }

    /// While paused, all pools are kept empty.
    pub fn set_paused(&self, paused: bool) {
        self.state.lock().paused = paused;
        self.changed.notify_one();
    }

    pub fn links(&self) -> Vec<Link> {
        let state = self.state.lock();
        let spares = state.pools.values().flat_map(|pool| &pool.spares);
        spares.map(|spare| spare.guest.link.clone()).filter(|link| !link.is_closed()).collect()
    }

    pub fn count(&self) -> usize {
        self.state.lock().pools.len()
    }

    /// Refills the pools, one container at a time, until `stop` is cancelled, and then empties
    /// them.
    ///
    /// Resolving an image may need a pull or a build, so pools resolve theirs concurrently.
    pub async fn run(&self, stop: CancellationToken) {
        let mut checks = tokio::time::interval(self.settings.check_interval);
        checks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut lookups = FuturesUnordered::new();
        let mut waiting = HashSet::new();
        while !stop.is_cancelled() {
            self.discard_unwanted().await;
            let due = self.state.lock().due(self.settings.size);
            for (key, spec) in due {
                if waiting.insert(key.clone()) {
                    lookups.push(self.resolve_image(key, spec));
                }
            }
            tokio::select! {
                Some((key, spec, image_id)) = lookups.next() => {
                    waiting.remove(&key);
                    let refilled = async { self.refill(&key, &spec, image_id?).await }.await;
                    self.record_result(&key, refilled);
                }
                _ = checks.tick() => self.check(),
                () = self.changed.notified() => {}
                () = stop.cancelled() => {}
            }
        }
        self.set_paused(true);
        self.discard_unwanted().await;
    }

    async fn resolve_image(&self, key: PoolKey, spec: Spec) -> (PoolKey, Spec, Result<ImageId>) {
        let image_id = self.images.resolve(&key.0, &spec.image, &spec.setup).await;
        (key, spec, image_id)
    }

    /// Discards the pool's spares of any other image, and adds one spare if the pool is not full.
    async fn refill(&self, key: &PoolKey, spec: &Spec, image_id: ImageId) -> Result<()> {
        let needs_spare = {
            let mut state = self.state.lock();
            state.drop_spares(|pool, spare| pool == key && spare.image_id != image_id);
            let is_below_size = |pool: &Pool| pool.spares.len() < self.settings.size;
            !state.paused && state.pools.get(key).is_some_and(is_below_size)
        };
        if needs_spare {
            let settings = self.launcher.spare_settings(spec);
            let spare = self.launcher.start_spare(spec, image_id, settings).await?;
            let mut state = self.state.lock();
            match state.pools.get_mut(key) {
                Some(pool) => pool.spares.push_back(spare),
                None => state.unwanted.push(spare),
            }
        }
        Ok(())
    }

    fn record_result(&self, key: &PoolKey, refilled: Result<()>) {
        if let Err(error) = &refilled {
            tracing::warn!(tenant = key.0, %error, "cannot fill a warm pool");
            metrics::counter!("berth_sandbox_pool_failures_total").increment(1);
        }
        if let Some(pool) = self.state.lock().pools.get_mut(key) {
            pool.needs_check = false;
            match refilled {
                Ok(()) => pool.retry = Retry::default(),
                Err(error) => pool.retry.back_off(&error),
            }
        }
    }

    fn check(&self) {
        let mut state = self.state.lock();
        state.drop_pools(|last_used| last_used.elapsed() > self.settings.idle_timeout);
        for pool in state.pools.values_mut() {
            pool.needs_check = true;
            pool.retry.left = pool.retry.left.saturating_sub(1);
        }
    }

    async fn discard_unwanted(&self) {
        let unwanted = {
            let mut state = self.state.lock();
            let paused = state.paused;
            state.drop_spares(|_, spare| paused || spare.guest.link.is_closed());
            std::mem::take(&mut state.unwanted)
        };
        join_all(unwanted.into_iter().map(|spare| self.launcher.discard(spare))).await;
    }
}

impl State {
    fn due(&self, size: usize) -> Vec<(PoolKey, Spec)> {
        let is_due = |pool: &Pool| {
            !self.paused && pool.retry.left == 0 && (pool.needs_check || pool.spares.len() < size)
        };
        let due = self.pools.iter().filter(|(_, pool)| is_due(pool));
        due.map(|(key, pool)| (key.clone(), pool.spec.clone())).collect()
    }

    fn drop_pools(&mut self, unwanted: impl Fn(Instant) -> bool) {
        let dropped = self.pools.extract_if(|_, pool| pool.last_used.is_some_and(&unwanted));
        self.unwanted.extend(dropped.flat_map(|(_, pool)| pool.spares));
    }

    fn drop_spares(&mut self, unwanted: impl Fn(&PoolKey, &Spare) -> bool) {
        for (key, pool) in &mut self.pools {
            let (dropped, kept) = pool.spares.drain(..).partition(|spare| unwanted(key, spare));
            pool.spares = kept;
            self.unwanted.extend::<VecDeque<_>>(dropped);
        }
    }
}

fn pool_key(tenant: &str, spec: &Spec) -> PoolKey {
    (tenant.into(), spec.encode_to_vec())
}
