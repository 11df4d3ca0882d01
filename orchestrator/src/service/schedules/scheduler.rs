//! The loop that records due times and starts their runs. Every replica runs it, and none leads.
//!
//! It sleeps until the next due time. Each job is a task of its own and each tenant has a few at a
//! time, so a tenant whose runs are slow or many delays nobody else's.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{self, JoinSet};
use tokio::time::sleep;

use super::{due, start};
use crate::ids::Tenant;
use crate::service::{Access, Result, Service};

/// How soon this replica learns of a schedule that another saved, in case that one dies.
const MAX_SLEEP: Duration = Duration::from_secs(5);
/// The wait after a failure, and while all the work that is due is held back by a limit.
const RETRY_DELAY: Duration = Duration::from_millis(500);
/// For each kind of job.
const MAX_JOBS_PER_TENANT: usize = 4;
const MAX_JOBS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Record a schedule's due times.
    Advance,
    /// Start a pending run.
    Start,
}

#[derive(Clone, PartialEq)]
struct Job {
    kind: Kind,
    tenant: Tenant,
    id: String,
}

struct Scheduler {
    service: Service,
    access: Arc<Access>,
    tasks: JoinSet<()>,
    jobs: HashMap<task::Id, Job>,
}

/// Runs until it is dropped, which is safe at any point.
pub async fn run_scheduler(service: Service, access: Arc<Access>) {
    let mut scheduler = Scheduler { service, access, tasks: JoinSet::new(), jobs: HashMap::new() };
    loop {
        let wait = scheduler.spawn_jobs().await.unwrap_or_else(|error| {
            tracing::debug!(%error, "could not look for due schedules");
            RETRY_DELAY
        });
        let mut ended = tokio::select! {
            () = sleep(wait) => None,
            () = scheduler.service.store.schedules().changed() => None,
            Some(ended) = scheduler.tasks.join_next_with_id() => Some(ended),
        };
        while let Some(result) = ended.take().or_else(|| scheduler.tasks.try_join_next_with_id()) {
            scheduler.jobs.remove(&result.map_or_else(|panic| panic.id(), |(id, ())| id));
        }
    }
}

impl Scheduler {
    /// Returns how long to wait before looking again.
    async fn spawn_jobs(&mut self) -> crate::store::Result<Duration> {
        let schedules = self.service.store.schedules().clone();
        let wait = schedules.time_to_work().await?.unwrap_or(MAX_SLEEP);
        if !wait.is_zero() {
            return Ok(wait.min(MAX_SLEEP));
        }
        for (tenant, id) in schedules.due(MAX_JOBS_PER_TENANT).await? {
            self.spawn(Job { kind: Kind::Advance, tenant, id });
        }
        for (tenant, id) in schedules.ready(MAX_JOBS_PER_TENANT).await? {
            self.spawn(Job { kind: Kind::Start, tenant, id });
        }
        Ok(RETRY_DELAY)
    }

    /// Does nothing if the job is running already, or would be over a limit.
    fn spawn(&mut self, job: Job) {
        let same_kind = self.jobs.values().filter(|other| other.kind == job.kind);
        let same_tenant = same_kind.clone().filter(|other| other.tenant == job.tenant);
        if same_kind.count() >= MAX_JOBS
            || same_tenant.count() >= MAX_JOBS_PER_TENANT
            || self.jobs.values().any(|other| *other == job)
        {
            return;
        }
        let (service, access, work) = (self.service.clone(), self.access.clone(), job.clone());
        let task = self.tasks.spawn(async move {
            if let Err(error) = perform(&service, &access, &work).await {
                tracing::debug!(%error, id = work.id, "a schedule's work will be tried again");
                sleep(RETRY_DELAY).await;
            }
        });
        self.jobs.insert(task.id(), job);
    }
}

async fn perform(service: &Service, access: &Arc<Access>, job: &Job) -> Result<()> {
    let schedules = service.store.schedules();
    match job.kind {
        Kind::Advance => _ = schedules.change(&job.tenant, &job.id, due::record).await?,
        Kind::Start if schedules.claim(&job.id, start::CLAIM_TIME).await? => {
            start::try_run(service, access, &job.tenant, &job.id).await?;
        }
        Kind::Start => {}
    }
    Ok(())
}
