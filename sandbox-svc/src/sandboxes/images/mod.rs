//! Resolves an image's name and an environment's setup to an image that the backend can start.
//!
//! Callers that ask for the same thing share one job, which continues even if they all disconnect.
//! A setup is built once for each tenant and base image, and its result is reused.

mod setup;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use berth_api::sandbox::v1::Setup;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{Semaphore, broadcast};
use tracing::Instrument;

use super::error::{Error, Result};
use super::holds::Holds;
use crate::backend::{
    Backend, BackendError, ImageDigests, ImageId, Progress, ProgressSender, Variable,
};
use crate::egress::Egress;

const MAX_JOBS: usize = 256;
const MAX_CACHED_DIGESTS: usize = 4096;
const CONCURRENT_BUILDS: usize = 2;
const PROGRESS_BACKLOG: usize = 256;

/// How setups are run.
pub struct BuildSettings {
    pub egress: Arc<Egress>,
    pub variables: Vec<Variable>,
    pub timeout: Duration,
}

pub struct Images {
    backend: Arc<Backend>,
    holds: Holds,
    settings: BuildSettings,
    /// The jobs in progress, by fingerprint.
    jobs: Mutex<HashMap<String, (Job, ProgressSender)>>,
    build_slots: Semaphore,
    /// When each built image was last asked for.
    last_used: Mutex<HashMap<ImageId, SystemTime>>,
    digests: Mutex<HashMap<ImageId, ImageDigests>>,
}

/// Resolves to the finished image.
pub type Job = Shared<BoxFuture<'static, Result<ImageId, BackendError>>>;

impl Images {
    pub fn new(backend: Arc<Backend>, holds: Holds, settings: BuildSettings) -> Arc<Self> {
        Arc::new(Self {
            backend,
            holds,
            settings,
            jobs: Mutex::default(),
            build_slots: Semaphore::new(CONCURRENT_BUILDS),
            last_used: Mutex::default(),
            digests: Mutex::default(),
        })
    }

    pub async fn resolve(
        self: &Arc<Self>,
        tenant: &str,
        image: &str,
        setup: &Setup,
    ) -> Result<ImageId> {
        let (job, _) = self.prepare(tenant, image, setup)?;
        Ok(job.await?)
    }

    /// Cached, so that a snapshot makes no call to the backend.
    pub async fn digests(&self, image: &ImageId) -> Result<ImageDigests> {
        if let Some(known) = self.digests.lock().get(image) {
            return Ok(known.clone());
        }
        let digests = self.backend.digests(image).await?;
        let mut cache = self.digests.lock();
        if cache.len() >= MAX_CACHED_DIGESTS {
            cache.clear();
        }
        cache.insert(image.clone(), digests.clone());
        Ok(digests)
    }

    /// Starts the job or joins the one in progress. The receiver gets its progress from now on.
    pub fn prepare(
        self: &Arc<Self>,
        tenant: &str,
        image: &str,
        setup: &Setup,
    ) -> Result<(Job, broadcast::Receiver<Progress>)> {
        let key = self.fingerprint(tenant, image, setup);
        let mut jobs = self.jobs.lock();
        if let Some((job, progress)) = jobs.get(&key) {
            return Ok((job.clone(), progress.subscribe()));
        }
        if jobs.len() >= MAX_JOBS {
            return Err(Error::TooManyImageJobs { limit: MAX_JOBS });
        }
        let (progress, updates) = broadcast::channel(PROGRESS_BACKLOG);
        let work = {
            let images = self.clone();
            let key = key.clone();
            let progress = progress.clone();
            let tenant = tenant.to_owned();
            let image = image.to_owned();
            let setup = setup.clone();
            async move {
                let result = images.run(&tenant, &image, &setup, &progress).await;
                images.jobs.lock().remove(&key);
                result
            }
        };
        let job = work.in_current_span().boxed().shared();
        jobs.insert(key, (job.clone(), progress));
        tokio::spawn(job.clone());
        Ok((job, updates))
    }

    async fn run(
        &self,
        tenant: &str,
        image: &str,
        setup: &Setup,
        progress: &ProgressSender,
    ) -> Result<ImageId, BackendError> {
        let base = self.backend.obtain_image(tenant, image, progress).await?;
        if *setup == Setup::default() {
            return Ok(base);
        }
        let fingerprint = self.fingerprint(tenant, base.as_str(), setup);
        let built = match self.backend.find_built_image(&fingerprint).await? {
            Some(built) => built,
            None => self.build(tenant, &base, setup, &fingerprint, progress).await?,
        };
        self.last_used.lock().insert(built.clone(), SystemTime::now());
        Ok(built)
    }

    /// Deletes the built images that no sandbox uses and nobody has asked for since `cutoff`.
    pub async fn delete_unused(
        &self,
        in_use: &BTreeSet<ImageId>,
        cutoff: SystemTime,
    ) -> Result<(), BackendError> {
        self.last_used.lock().retain(|_, used| *used > cutoff);
        let is_unused = |id: &ImageId, created| {
            created <= cutoff && !in_use.contains(id) && !self.last_used.lock().contains_key(id)
        };
        self.backend.delete_built_images(is_unused).await
    }

    fn fingerprint(&self, tenant: &str, image: &str, setup: &Setup) -> String {
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{}\0{tenant}\0{image}\0", self.backend.instance()).as_bytes());
        hasher.update(&setup.encode_to_vec()).finalize().to_hex()[..32].to_owned()
    }
}
