//! Containers started ahead of time: a shelf of them for each tenant and environment in use.
//!
//! A container leaves the pool once and never comes back. Until then neither it nor its shelf knows
//! any sandbox's variables, secrets or hosts.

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

use crate::error::{Error, Result};
use crate::images::{ImageError, Images};
use crate::launcher::{Launcher, Spare};
use crate::link::{Link, Settings};
use crate::registry::Spec;

/// The longest wait before an image that keeps failing is tried again.
const MAX_CHECKS_TO_WAIT: u32 = 32;

pub struct PoolSettings {
    /// Containers on each shelf.
    pub size: usize,
    pub max_shelves: usize,
    pub idle_timeout: Duration,
    /// How often to look for dead containers and moved image tags, and to retry what failed.
    pub check_interval: Duration,
}

type ShelfKey = (String, Vec<u8>);

struct Shelf {
    spec: Spec,
    spares: VecDeque<Spare>,
    /// `None` for the default environment's, which is always kept.
    last_used: Option<Instant>,
    /// Whether its image is to be looked up even if it is full.
    needs_check: bool,
    retry: Retry,
}

/// When a shelf that could not be filled is tried again, in checks.
#[derive(Default)]
struct Retry {
    last_wait: u32,
    left: u32,
}

impl Retry {
    /// A pull or a build is dear, so each that fails doubles the wait.
    fn put_off(&mut self, error: &Error) {
        let dear = matches!(
            error,
            Error::Image(
                ImageError::Unavailable { .. }
                    | ImageError::Denied { .. }
                    | ImageError::Setup { .. }
            )
        );
        self.last_wait = if dear { (self.last_wait * 2).clamp(1, MAX_CHECKS_TO_WAIT) } else { 1 };
        self.left = self.last_wait;
    }
}

#[derive(Default)]
struct Stock {
    shelves: HashMap<ShelfKey, Shelf>,
    unwanted: Vec<Spare>,
    paused: bool,
}

pub struct Pool {
    launcher: Arc<Launcher>,
    images: Arc<Images>,
    settings: PoolSettings,
    stock: Mutex<Stock>,
    changed: Notify,
}

impl Pool {
    pub fn new(launcher: Arc<Launcher>, images: Arc<Images>, settings: PoolSettings) -> Self {
        Self { launcher, images, settings, stock: Mutex::default(), changed: Notify::new() }
    }

    /// A waiting container, of the given image if one is given.
    pub fn take(&self, tenant: &str, spec: &Spec, image_id: Option<&str>) -> Option<Spare> {
        let key = shelf_key(tenant, &self.launcher.container_spec(spec));
        let mut stock = self.stock.lock();
        let spares = &mut stock.shelves.get_mut(&key)?.spares;
        let fits = |spare: &Spare| {
            !spare.guest.link.is_closed() && image_id.is_none_or(|id| id == spare.image_id)
        };
        spares.remove(spares.iter().position(fits)?)
    }

    /// Keeps containers of this kind ready from now on, whether or not they are used.
    pub fn keep(&self, tenant: &str, spec: &Spec) {
        self.stock_up(tenant, spec, None);
    }

    /// Keeps containers of this kind ready for as long as they are used.
    pub fn note_use(&self, tenant: &str, spec: &Spec) {
        self.stock_up(tenant, spec, Some(Instant::now()));
    }

    fn stock_up(&self, tenant: &str, spec: &Spec, last_used: Option<Instant>) {
        if self.settings.size == 0 {
            return;
        }
        let spec = &self.launcher.container_spec(spec);
        let mut stock = self.stock.lock();
        let new = || Shelf {
            spec: spec.clone(),
            spares: VecDeque::new(),
            last_used,
            needs_check: false,
            retry: Retry::default(),
        };
        let shelf = stock.shelves.entry(shelf_key(tenant, spec)).or_insert_with(new);
        (shelf.last_used, shelf.retry) = (shelf.last_used.and(last_used), Retry::default());
        if stock.shelves.len() > self.settings.max_shelves {
            let oldest = stock.shelves.values().filter_map(|shelf| shelf.last_used).min();
            stock.drop_shelves(|last_used| Some(last_used) == oldest);
        }
        self.changed.notify_one();
    }

    /// While paused, the pool holds no containers.
    pub fn set_paused(&self, paused: bool) {
        self.stock.lock().paused = paused;
        self.changed.notify_one();
    }

    pub fn links(&self) -> Vec<Link> {
        let stock = self.stock.lock();
        let spares = stock.shelves.values().flat_map(|shelf| &shelf.spares);
        spares.map(|spare| spare.guest.link.clone()).filter(|link| !link.is_closed()).collect()
    }

    pub fn shelf_count(&self) -> usize {
        self.stock.lock().shelves.len()
    }

    /// Refills the pool, one container at a time, until `stop`; then empties it.
    ///
    /// Looking an image up may mean a pull or a build, so each shelf waits for its own apart.
    pub async fn run(&self, stop: CancellationToken) {
        let mut checks = tokio::time::interval(self.settings.check_interval);
        checks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let (mut lookups, mut waiting) = (FuturesUnordered::new(), HashSet::new());
        while !stop.is_cancelled() {
            self.discard_unwanted().await;
            let due = self.stock.lock().due(self.settings.size);
            for (key, spec) in due {
                if waiting.insert(key.clone()) {
                    lookups.push(self.look_up(key, spec));
                }
            }
            tokio::select! {
                Some((key, spec, image_id)) = lookups.next() => {
                    waiting.remove(&key);
                    let refilled = async { self.refill(&key, &spec, image_id?).await }.await;
                    self.note_outcome(&key, refilled);
                }
                _ = checks.tick() => self.check(),
                () = self.changed.notified() => {}
                () = stop.cancelled() => {}
            }
        }
        self.set_paused(true);
        self.discard_unwanted().await;
    }

    async fn look_up(&self, key: ShelfKey, spec: Spec) -> (ShelfKey, Spec, Result<String>) {
        let image_id = self.images.resolve(&key.0, &spec.image, &spec.setup).await;
        (key, spec, image_id.map_err(Error::from))
    }

    /// Gives up the shelf's containers of any other image, and adds one if there is room.
    async fn refill(&self, key: &ShelfKey, spec: &Spec, image_id: String) -> Result<()> {
        let has_room = {
            let mut stock = self.stock.lock();
            stock.drop_spares(|shelf, spare| shelf == key && spare.image_id != image_id);
            let is_short = |shelf: &Shelf| shelf.spares.len() < self.settings.size;
            !stock.paused && stock.shelves.get(key).is_some_and(is_short)
        };
        if has_room {
            let spare = self.launcher.spare(spec, image_id, Settings::default()).await?;
            let mut stock = self.stock.lock();
            match stock.shelves.get_mut(key) {
                Some(shelf) => shelf.spares.push_back(spare),
                None => stock.unwanted.push(spare),
            }
        }
        Ok(())
    }

    fn note_outcome(&self, key: &ShelfKey, refilled: Result<()>) {
        if let Err(error) = &refilled {
            tracing::warn!(tenant = key.0, %error, "cannot fill a warm pool");
            metrics::counter!("berth_sandbox_pool_failures_total").increment(1);
        }
        if let Some(shelf) = self.stock.lock().shelves.get_mut(key) {
            shelf.needs_check = false;
            match refilled {
                Ok(()) => shelf.retry = Retry::default(),
                Err(error) => shelf.retry.put_off(&error),
            }
        }
    }

    fn check(&self) {
        let mut stock = self.stock.lock();
        stock.drop_shelves(|last_used| last_used.elapsed() > self.settings.idle_timeout);
        for shelf in stock.shelves.values_mut() {
            shelf.needs_check = true;
            shelf.retry.left = shelf.retry.left.saturating_sub(1);
        }
    }

    async fn discard_unwanted(&self) {
        let unwanted = {
            let mut stock = self.stock.lock();
            let paused = stock.paused;
            stock.drop_spares(|_, spare| paused || spare.guest.link.is_closed());
            std::mem::take(&mut stock.unwanted)
        };
        join_all(unwanted.into_iter().map(|spare| self.launcher.discard(spare))).await;
    }
}

impl Stock {
    fn due(&self, size: usize) -> Vec<(ShelfKey, Spec)> {
        let is_due = |shelf: &Shelf| {
            !self.paused
                && shelf.retry.left == 0
                && (shelf.needs_check || shelf.spares.len() < size)
        };
        let due = self.shelves.iter().filter(|(_, shelf)| is_due(shelf));
        due.map(|(key, shelf)| (key.clone(), shelf.spec.clone())).collect()
    }

    fn drop_shelves(&mut self, unwanted: impl Fn(Instant) -> bool) {
        let dropped = self.shelves.extract_if(|_, shelf| shelf.last_used.is_some_and(&unwanted));
        self.unwanted.extend(dropped.flat_map(|(_, shelf)| shelf.spares));
    }

    fn drop_spares(&mut self, unwanted: impl Fn(&ShelfKey, &Spare) -> bool) {
        for (key, shelf) in &mut self.shelves {
            let (dropped, kept) = shelf.spares.drain(..).partition(|spare| unwanted(key, spare));
            shelf.spares = kept;
            self.unwanted.extend::<VecDeque<_>>(dropped);
        }
    }
}

fn shelf_key(tenant: &str, spec: &Spec) -> ShelfKey {
    (tenant.into(), spec.encode_to_vec())
}
