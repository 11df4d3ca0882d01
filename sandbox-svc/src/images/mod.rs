//! Turns an image's name and an environment's set-up into an image that the engine has.
//!
//! Callers that want the same thing share one job, which goes on if they all hang up.

mod access;
mod build;
mod names;
mod pull;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use berth_api::sandbox::v1::Setup;
use berth_api::sandbox::v1::prepare_image_response::Update;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{Semaphore, broadcast};
use tracing::Instrument;

pub use self::access::Grant;
use crate::egress::Egress;
use crate::engine::{Engine, EngineError};
use crate::holds::Holds;

const MAX_JOBS: usize = 256;
const CONCURRENT_BUILDS: usize = 2;
const PROGRESS_BACKLOG: usize = 256;

#[derive(Clone, Debug, thiserror::Error)]
pub enum ImageError {
    #[error("the image '{image}' is not on the Docker engine: {advice}")]
    Unavailable { image: String, advice: String },
    #[error(
        "the tenant '{tenant}' may not use the image '{image}'; check its name, or ask the operator \
         for --grant-image {tenant}=PREFIX"
    )]
    Denied { tenant: String, image: String },
    #[error("the set-up's {step} step {outcome}. Its log ends:\n{log}")]
    Setup { step: &'static str, outcome: String, log: String },
    #[error("{MAX_JOBS} images are already being prepared; try again when some are ready")]
    Busy,
    #[error(transparent)]
    Engine(#[from] EngineError),
}

pub struct ImageSettings {
    /// Every tenant may use it.
    pub default_image: String,
    pub grants: Vec<Grant>,
    pub may_pull: bool,
    pub registry_auth_file: Option<PathBuf>,
    pub build_egress: Arc<Egress>,
    pub build_variables: Vec<String>,
    pub build_timeout: Duration,
    pub runtime: Option<String>,
}

pub struct Images {
    engine: Arc<Engine>,
    holds: Holds,
    settings: ImageSettings,
    jobs: Mutex<HashMap<String, (Outcome, Progress)>>,
    build_slots: Semaphore,
    last_used: Mutex<HashMap<String, SystemTime>>,
    /// The names and ids of images that their registries serve without credentials.
    known_public: Mutex<HashSet<(String, String)>>,
}

/// The id of the finished image.
pub type Outcome = Shared<BoxFuture<'static, Result<String, ImageError>>>;
type Progress = broadcast::Sender<Update>;

impl Images {
    pub fn new(engine: Arc<Engine>, holds: Holds, settings: ImageSettings) -> Arc<Self> {
        let build_slots = Semaphore::new(CONCURRENT_BUILDS);
        let (jobs, last_used, known_public) = Default::default();
        Arc::new(Self { engine, holds, settings, jobs, build_slots, last_used, known_public })
    }

    pub async fn resolve(
        self: &Arc<Self>,
        tenant: &str,
        image: &str,
        setup: &Setup,
    ) -> Result<String, ImageError> {
        let (outcome, _) = self.prepare(tenant, image, setup)?;
        outcome.await
    }

    /// Starts the job, or joins it and reports its progress from here on.
    pub fn prepare(
        self: &Arc<Self>,
        tenant: &str,
        image: &str,
        setup: &Setup,
    ) -> Result<(Outcome, broadcast::Receiver<Update>), ImageError> {
        let key = self.fingerprint(tenant, image, setup);
        let mut jobs = self.jobs.lock();
        if let Some((outcome, progress)) = jobs.get(&key) {
            return Ok((outcome.clone(), progress.subscribe()));
        }
        if jobs.len() >= MAX_JOBS {
            return Err(ImageError::Busy);
        }
        let (progress, updates) = broadcast::channel(PROGRESS_BACKLOG);
        let job = {
            let (images, key, progress) = (self.clone(), key.clone(), progress.clone());
            let (tenant, image, setup) = (tenant.to_owned(), image.to_owned(), setup.clone());
            async move {
                let outcome = images.run(&tenant, &image, &setup, &progress).await;
                images.jobs.lock().remove(&key);
                outcome
            }
        };
        let outcome = job.in_current_span().boxed().shared();
        jobs.insert(key, (outcome.clone(), progress));
        tokio::spawn(outcome.clone());
        Ok((outcome, updates))
    }

    async fn run(
        &self,
        tenant: &str,
        image: &str,
        setup: &Setup,
        progress: &Progress,
    ) -> Result<String, ImageError> {
        let base = match self.engine.image(image).await? {
            Some(base) => base,
            None => self.pull(tenant, image, progress).await?,
        };
        if !self.may_use(tenant, image, &base).await? {
            return Err(denied(tenant, image));
        }
        if *setup == Setup::default() {
            return Ok(base.id);
        }
        let tag = self.fingerprint(tenant, &base.id, setup);
        let id = match self.engine.built_image(&tag).await? {
            Some(built) => built.id,
            None => self.build(tenant, &base.id, setup, &tag, progress).await?,
        };
        self.last_used.lock().insert(id.clone(), SystemTime::now());
        Ok(id)
    }

    /// Removes the built images that no sandbox has and nobody has asked for since `cutoff`.
    pub async fn remove_unused(
        &self,
        in_use: &BTreeSet<String>,
        cutoff: SystemTime,
    ) -> Result<(), EngineError> {
        self.last_used.lock().retain(|_, used| *used > cutoff);
        for (id, name, created) in self.engine.built_images().await? {
            if created > cutoff || in_use.contains(&id) || self.last_used.lock().contains_key(&id) {
                continue;
            }
            match self.engine.remove_image(&name).await {
                Ok(()) => tracing::info!(image = name, "removed an unused built image"),
                Err(error) if error.is_conflict() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn fingerprint(&self, tenant: &str, image: &str, setup: &Setup) -> String {
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{}\0{tenant}\0{image}\0", self.engine.instance()).as_bytes());
        hasher.update(&setup.encode_to_vec()).finalize().to_hex()[..32].to_owned()
    }
}

fn denied(tenant: &str, image: &str) -> ImageError {
    ImageError::Denied { tenant: tenant.into(), image: image.into() }
}

fn unavailable(image: &str, advice: impl Into<String>) -> ImageError {
    ImageError::Unavailable { image: image.into(), advice: advice.into() }
}
