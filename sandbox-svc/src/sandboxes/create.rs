//! Creates a sandbox, from the warm pool if it can. One that fails or is cancelled leaves nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Instant, SystemTime};

use berth_api::sandbox::v1::BootCause;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Sandbox, Sandboxes, Turn, Variables};
use crate::error::{Error, Result};
use crate::ids::Key;
use crate::launcher::Spare;
use crate::link::{Secrets, Settings};
use crate::registry::{Record, Spec};

pub struct NewSandbox {
    pub spec: Spec,
    /// Use exactly this image, whatever the spec's name for it now means.
    pub image_id: Option<String>,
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
        let hung_up = CancellationToken::new();
        let _on_drop = hung_up.clone().drop_guard();
        self.in_turn(key, async move |this, turn| {
            if let Ok(existing) = this.get(turn.key()) {
                let link = this.make_ready(&turn).await?;
                // The boot that the first try gave them to may have ended.
                if existing.record().needs_secrets && !secrets.is_empty() {
                    this.set_variables(&existing, &link, None, Some(secrets)).await?;
                }
                return Ok(existing.record());
            }
            this.create_new(&turn, new, secrets, &hung_up).await
        })
        .await
    }

    pub(super) fn check_room(&self) -> Result<()> {
        if self.draining.load(Ordering::Relaxed) {
            return Err(Error::Draining);
        }
        self.parts.free_space.check()
    }

    async fn create_new(
        self: &Arc<Self>,
        turn: &Turn,
        new: NewSandbox,
        secrets: Variables,
        hung_up: &CancellationToken,
    ) -> Result<Arc<Record>> {
        let (key, started) = (turn.key(), Instant::now());
        self.check_room()?;
        let reservation = self.parts.capacity.reserve(new.spec.memory())?;
        let contents = match &new.snapshot_id {
            Some(id) => {
                let (ticket, snapshot) =
                    (self.parts.store.in_flight.register(key, None), key.sibling(id));
                let contents =
                    ticket.unless_cancelled(self.contents_that_fit(&snapshot, &new.spec));
                Some((contents.await??, ticket))
            }
            None => None,
        };
        let needs_secrets = !secrets.is_empty();
        let settings = Settings {
            secrets: needs_secrets.then_some(Secrets { env: secrets }),
            needs_secrets,
            ..self.parts.launcher.settings(&new.spec)
        };
        let (spare, source) = self.obtain_spare(key, &new, settings, hung_up).await?;

        let record = Record {
            tenant: key.tenant.clone(),
            sandbox_id: key.id.clone(),
            spec: new.spec,
            image_id: spare.image_id.clone(),
            labels: new.labels,
            create_time: SystemTime::now().into(),
            lifetime_end: new.lifetime_end.map(Into::into),
            boot_id: spare.guest.link.boot_id().into(),
            boot_cause: BootCause::Created.into(),
            quarantine_end: None,
            leases: Vec::new(),
            restoring: new.snapshot_id,
            forked_from: new.forked_from,
            files_lost: false,
            needs_secrets,
        };
        if let Err(error) = self.commit(&spare, record.clone()).await {
            self.parts.launcher.discard(spare).await;
            return Err(error);
        }
        // The hold outlasts the insert, so a sweep always finds one of the two.
        let Spare { hold, guest, .. } = spare;
        let (container, link) = (guest.container.clone(), guest.link.clone());
        let registry = self.parts.launcher.registry.clone();
        let sandbox = Sandbox::new(registry, hold.files, record, Some(reservation));
        sandbox.connect(guest, &self.parts.launcher.egress);
        self.table.write().insert(key.clone(), sandbox.clone());

        let filling = async {
            match contents {
                Some((contents, ticket)) => {
                    self.put_files_back(&sandbox, &link, contents, &ticket).await
                }
                None => Ok(()),
            }
        };
        if let Err(error) =
            hung_up.run_until_cancelled(filling).await.unwrap_or(Err(Error::Cancelled))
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

    async fn obtain_spare(
        &self,
        key: &Key,
        new: &NewSandbox,
        settings: Settings,
        hung_up: &CancellationToken,
    ) -> Result<(Spare, &'static str)> {
        let NewSandbox { spec, image_id, .. } = new;
        if let Some(spare) = self.parts.pool.take(&key.tenant, spec, image_id.as_deref()) {
            if settings == Settings::default()
                || spare.guest.link.configure(settings.clone()).await.is_ok()
            {
                return Ok((spare, "warm"));
            }
            self.parts.launcher.discard(spare).await;
        }
        let image = self.image_for(&key.tenant, spec, image_id.as_deref());
        let image_id = hung_up.run_until_cancelled(image).await.ok_or(Error::Cancelled)??;
        Ok((self.parts.launcher.spare(spec, image_id, settings).await?, "cold"))
    }

    /// The preferred image if the engine still has it, or else whatever the spec now means.
    pub(super) async fn image_for(
        &self,
        tenant: &str,
        spec: &Spec,
        preferred: Option<&str>,
    ) -> Result<String> {
        if let Some(id) = preferred
            && let Some(image) = self.parts.launcher.engine.image(id).await?
        {
            return Ok(image.id);
        }
        Ok(self.parts.images.resolve(tenant, &spec.image, &spec.setup).await?)
    }

    async fn commit(&self, spare: &Spare, record: Record) -> Result<()> {
        self.parts.free_space.measure_if_unknown(&spare.guest.link).await;
        self.check_room()?;
        let files = spare.hold.files;
        Ok(self.parts.launcher.registry.with(move |registry| registry.save(files, &record)).await?)
    }

    /// What needs the engine, and so waits until the caller has its answer.
    async fn after_create(self: Arc<Self>, sandbox: Arc<Sandbox>, container: String) {
        if let Err(error) = self.parts.launcher.engine.mark_used(&container, sandbox.files).await {
            tracing::debug!(%error, "renaming a container is left to the next sweep");
        }
        self.parts.pool.note_use(&sandbox.key.tenant, &sandbox.record().spec);
    }
}
