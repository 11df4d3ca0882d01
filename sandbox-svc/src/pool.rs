//! Containers started ahead of time: a shelf of them for each tenant and environment in use.
//!
//! A container leaves the pool once and never comes back.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::error::Result;
use crate::images::Images;
use crate::launcher::{Launcher, Spare};
use crate::link::Link;
use crate::registry::Spec;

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
    failed: bool,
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
        let mut stock = self.stock.lock();
        let spares = &mut stock.shelves.get_mut(&shelf_key(tenant, spec))?.spares;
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
        let mut stock = self.stock.lock();
        let new =
            || Shelf { spec: spec.clone(), spares: VecDeque::new(), last_used, failed: false };
        let shelf = stock.shelves.entry(shelf_key(tenant, spec)).or_insert_with(new);
        (shelf.last_used, shelf.failed) = (shelf.last_used.and(last_used), false);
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
    pub async fn run(&self, stop: CancellationToken) {
        let mut checks = tokio::time::interval(self.settings.check_interval);
        checks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        while !stop.is_cancelled() {
            self.discard_unwanted().await;
            let emptiest = self.stock.lock().emptiest(self.settings.size);
            if let Some((key, spec)) = emptiest {
                if let Err(error) = self.add(&key, &spec, &stop).await {
                    tracing::warn!(tenant = key.0, %error, "cannot fill a warm pool");
                    metrics::counter!("berth_sandbox_pool_failures_total").increment(1);
                    self.stock.lock().shelves.entry(key).and_modify(|shelf| shelf.failed = true);
                }
                continue;
            }
            tokio::select! {
                _ = checks.tick() => drop(stop.run_until_cancelled(self.check()).await),
                () = self.changed.notified() => {}
                () = stop.cancelled() => {}
            }
        }
        self.set_paused(true);
        self.discard_unwanted().await;
    }

    async fn add(&self, key: &ShelfKey, spec: &Spec, stop: &CancellationToken) -> Result<()> {
        let Some(image_id) = stop.run_until_cancelled(self.current_image(key, spec)).await else {
            return Ok(());
        };
        let spare = self.launcher.spare(spec, image_id?).await?;
        let mut stock = self.stock.lock();
        match stock.shelves.get_mut(key) {
            Some(shelf) => shelf.spares.push_back(spare),
            None => stock.unwanted.push(spare),
        }
        Ok(())
    }

    /// Looks the shelf's image up again, and gives up the containers of any other.
    async fn current_image(&self, key: &ShelfKey, spec: &Spec) -> Result<String> {
        let image_id = self.images.resolve(&key.0, &spec.image, &spec.setup).await?;
        self.stock.lock().drop_spares(|shelf, spare| shelf == key && spare.image_id != image_id);
        Ok(image_id)
    }

    async fn check(&self) {
        let mut stocked = Vec::new();
        {
            let mut stock = self.stock.lock();
            stock.drop_shelves(|last_used| last_used.elapsed() > self.settings.idle_timeout);
            for (key, shelf) in &mut stock.shelves {
                shelf.failed = false;
                stocked.extend(shelf.spares.front().map(|_| (key.clone(), shelf.spec.clone())));
            }
        }
        for (key, spec) in stocked {
            let _ = self.current_image(&key, &spec).await;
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
    fn emptiest(&self, size: usize) -> Option<(ShelfKey, Spec)> {
        let short = |shelf: &Shelf| !self.paused && !shelf.failed && shelf.spares.len() < size;
        let short = self.shelves.iter().filter(|(_, shelf)| short(shelf));
        let (key, shelf) = short.min_by_key(|(_, shelf)| shelf.spares.len())?;
        Some((key.clone(), shelf.spec.clone()))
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
