//! Creates a sandbox, from a warm pool if possible. A create that fails or is cancelled leaves
//! nothing behind, and repeating one returns the sandbox that exists.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Instant, SystemTime};

use berth_api::sandbox::v1::BootCause;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::error::{Error, Result};
use super::launcher::Spare;
use super::registry::{Record, Spec};
use super::{Changes, Sandbox, SandboxGuard, Sandboxes, Variables};
use crate::backend::{ContainerId, ImageId};
use crate::ids::Key;
use crate::link::{Secrets, Settings};
use crate::snapshots::Origin;

pub struct NewSandbox {
    pub spec: Spec,
    /// Whether the request named an image or a setup. If not, a snapshot's are used.
    pub names_image: bool,
    pub names_workdir: bool,
    pub labels: BTreeMap<String, String>,
    pub lifetime_end: Option<SystemTime>,
    pub snapshot_id: Option<String>,
    pub forked_from: Option<String>,
}

impl Sandboxes {
    /// Returns the sandbox of this name, running: the one that exists, or else a new one.
    pub async fn create(self: &Arc<Self>, key: &Key, new: NewSandbox) -> Result<Arc<Record>> {
        self.create_with(key, new, Variables::new()).await
    }

    pub async fn create_with(
        self: &Arc<Self>,
        key: &Key,
        new: NewSandbox,
        secrets: Variables,
    ) -> Result<Arc<Record>> {
        let caller_gone = CancellationToken::new();
        let _on_drop = caller_gone.clone().drop_guard();
        self.with_lock(key, async move |this, guard| {
            if let Ok(existing) = this.get(guard.key()) {
                let link = this.make_ready(&guard).await?;
                // This is a retry, and the boot that the first attempt gave the secrets to may have
                // ended.
                if existing.record().needs_secrets && !secrets.is_empty() {
                    let changes = Changes { secrets: Some(secrets), ..Default::default() };
                    this.apply(&existing, &link, changes).await?;
                }
                return Ok(existing.record());
            }
            this.create_new(&guard, new, secrets, &caller_gone).await
        })
        .await
    }

    /// Fails if the node is draining or short of disk.
    pub(super) fn check_accepting(&self) -> Result<()> {
        if self.draining.load(Ordering::Relaxed) {
            return Err(Error::Draining);
        }
        self.parts.free_space.check()
    }

    async fn create_new(
        self: &Arc<Self>,
        guard: &SandboxGuard,
        mut new: NewSandbox,
        secrets: Variables,
        caller_gone: &CancellationToken,
    ) -> Result<Arc<Record>> {
        let key = guard.key();
        let started = Instant::now();
        self.check_accepting()?;
        let reservation = self.parts.capacity.reserve(new.spec.memory())?;
        let contents = match &new.snapshot_id {
            Some(id) => {
                let copy = self.parts.store.in_flight.register(key, None);
                let snapshot = key.sibling(id);
                let contents = copy.unless_cancelled(self.contents_that_fit(&snapshot, &new.spec));
                Some((contents.await??, copy))
            }
            None => None,
        };
        let origin = contents.as_ref().and_then(|(contents, _)| contents.origin());
        if let Some(origin) = origin {
            self.inherit(&mut new, origin)?;
        }
        let needs_secrets = !secrets.is_empty();
        let settings = Settings {
            secrets: needs_secrets.then_some(Secrets { env: secrets }),
            needs_secrets,
            ..self.parts.launcher.settings(&new.spec)
        };
        let (spare, source) =
            self.obtain_spare(key, &new.spec, origin, settings, caller_gone).await?;

        let record = Record {
            tenant: key.tenant.clone(),
            sandbox_id: key.id.clone(),
            spec: new.spec,
            image_id: spare.image_id.as_str().into(),
            labels: new.labels,
            create_time: SystemTime::now().into(),
            lifetime_end: new.lifetime_end.map(Into::into),
            boot_id: spare.guest.link.boot_id().into(),
            boot_cause: BootCause::Created.into(),
            quarantine_end: None,
            leases: Vec::new(),
            layout: Some(spare.guest.link.layout().clone()),
            checkpoints: Vec::new(),
            layer_pending: contents.is_some(),
            container_lost: false,
            setup_rebuilt: false,
            layer_time: None,
            is_new: contents.is_some(),
            restoring: new.snapshot_id,
            forked_from: new.forked_from,
            files_lost: false,
            needs_secrets,
        };
        if let Err(error) = self.save_record(&spare, record.clone(), origin).await {
            self.parts.launcher.discard(spare).await;
            return Err(error);
        }
        // The hold is kept until after the insert, so a sweep always sees one or the other.
        let Spare { hold, guest, .. } = spare;
        let container = guest.container.clone();
        let link = guest.link.clone();
        let registry = self.parts.registry.clone();
        let sandbox = Sandbox::new(registry, hold.files, record, Some(reservation));
        sandbox.connect(guest, &self.parts.launcher.egress);
        self.table.write().insert(key.clone(), sandbox.clone());

        let restoring = async {
            match contents {
                Some((contents, copy)) => {
                    self.restore_files(&sandbox, link, &contents, &copy).await
                }
                None => Ok(()),
            }
        };
        if let Err(error) =
            caller_gone.run_until_cancelled(restoring).await.unwrap_or(Err(Error::Cancelled))
        {
            sandbox.disconnect();
            self.remove(&sandbox).await?;
            return Err(error);
        }

        let record = sandbox.record();
        self.changes.spawn(self.clone().after_create(sandbox, container).in_current_span());
        tracing::info!(files = %hold.files, source, "created a sandbox");
        metrics::histogram!("berth_sandbox_create_seconds", "source" => source)
            .record(started.elapsed());
        Ok(record)
    }

    /// A spare with `settings` applied, and whether it was `warm` or `cold`.
    async fn obtain_spare(
        &self,
        key: &Key,
        spec: &Spec,
        snapshot: Option<&Origin>,
        settings: Settings,
        caller_gone: &CancellationToken,
    ) -> Result<(Spare, &'static str)> {
        let snapshot = snapshot.filter(|origin| self.names_image_of(spec, origin));
        let image_id = snapshot.map(|origin| ImageId::from(origin.image_id.clone()));
        if let Some(spare) = self.parts.pools.take(&key.tenant, spec, image_id.as_ref()) {
            if settings == self.parts.launcher.spare_settings(spec)
                || spare.guest.link.configure(settings.clone()).await.is_ok()
            {
                return Ok((spare, "warm"));
            }
            self.parts.launcher.discard(spare).await;
        }
        let image = async {
            match snapshot {
                Some(origin) => self.image_of(&key.tenant, origin).await,
                None => self.parts.images.resolve(&key.tenant, &spec.image, &spec.setup).await,
            }
        };
        let image_id = caller_gone.run_until_cancelled(image).await.ok_or(Error::Cancelled)??;
        Ok((self.parts.launcher.start_spare(spec, image_id, settings).await?, "cold"))
    }

    async fn save_record(
        &self,
        spare: &Spare,
        record: Record,
        snapshot: Option<&Origin>,
    ) -> Result<()> {
        self.check_fits(snapshot, &record).await?;
        self.parts.free_space.measure_if_unknown(&spare.guest.link).await;
        self.check_accepting()?;
        let files = spare.hold.files;
        Ok(self.parts.registry.with(move |registry| registry.save(files, &record)).await?)
    }

    /// The part of a create that calls the backend. It runs in the background, to keep a warm
    /// create fast.
    async fn after_create(self: Arc<Self>, sandbox: Arc<Sandbox>, container: ContainerId) {
        if let Err(error) = self.parts.backend.mark_used(&container, sandbox.files).await {
            tracing::debug!(%error, "marking a container as used is left to the next sweep");
        }
        self.parts.pools.record_use(&sandbox.key.tenant, &sandbox.record().spec);
    }
}
