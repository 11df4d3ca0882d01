//! Performs the work that the machine asks for: model calls, tools, sandbox lifecycle and the rest.
//!
//! Each kind of effect is a struct that holds only the dependencies it uses. [`Effects::perform`]
//! is the one entry point. It loads the session's secrets, runs the effect and masks the result, so
//! no secret reaches the event log. An effect may be dropped at any point and started again by
//! another driver; the variants of [`Work`] say how each one recovers.

mod address_policy;
mod hooks;
pub mod images;
mod job;
mod live;
mod mcp;
mod memory;
mod memory_stores;
mod model;
mod outcomes;
mod refusal;
mod retry;
mod sandbox;
mod skills;
mod subagents;
mod terminal;
mod tool_calls;
mod web;
pub mod webhooks;

use std::sync::Arc;

use berth_api::v1::{GrantCredentials, ValidateCredentialResponse};
use berth_machine::{EffectResult, FeatureWork, State, Work, features};
use berth_provider::Providers;
use futures::FutureExt;
use futures::future::BoxFuture;

pub use self::address_policy::AddressPolicy;
use self::hooks::Hooks;
use self::images::Images;
use self::job::Job;
pub use self::job::Start;
use self::mcp::Mcp;
use self::memory::Memory;
use self::memory_stores::MemorySync;
use self::model::Model;
use self::outcomes::{Outcomes, RemoveSandbox};
use self::sandbox::{
    Checkpoints, Deliveries, FreeCapacity, Lifecycle, Mounts, SandboxClient, Surveys, Tools,
};
use self::skills::Skills;
use self::subagents::{Subagents, WakeDriver};
use self::web::Web;
use crate::fleet::Fleet;
use crate::secrets::{self, HookSubject, SecretLoader};
use crate::skills::Library;
use crate::store::{Store, StoredGrant};

/// What effects need from the runtime above them. Each callback goes only to the effects that use it.
pub struct Callbacks {
    pub wake_driver: WakeDriver,
    pub free_capacity: FreeCapacity,
    pub remove_sandbox: RemoveSandbox,
}

pub struct Effects {
    secrets: SecretLoader,
    model: Model,
    lifecycle: Lifecycle,
    tools: Tools,
    checkpoints: Checkpoints,
    deliveries: Deliveries,
    mounts: Mounts,
    surveys: Surveys,
    hooks: Hooks,
    mcp: Mcp,
    memory: Memory,
    memory_sync: MemorySync,
    outcomes: Outcomes,
    skills: Skills,
    subagents: Subagents,
    web: Web,
}

/// An effect that has copied what it needs from the session's state, and only lacks its [`Job`].
type Task = Box<dyn for<'a> FnOnce(&'a Effects, &'a Job) -> BoxFuture<'a, EffectResult> + Send>;

impl Effects {
    /// `deployment` is the id that labels this deployment's sandboxes.
    pub fn new(
        store: &Store,
        fleet: Arc<Fleet>,
        providers: Arc<Providers>,
        secrets: SecretLoader,
        addresses: AddressPolicy,
        deployment: String,
        callbacks: Callbacks,
    ) -> Self {
        let sandboxes = SandboxClient::new(fleet, callbacks.free_capacity);
        let images = Images::new(store.blobs());
        let library = Library::new(store.skills());
        Self {
            model: Model::new(providers.clone(), store.blobs(), store.bus()),
            lifecycle: Lifecycle::new(&sandboxes, &secrets, deployment),
            tools: Tools::new(&sandboxes, &images, store.bus()),
            checkpoints: Checkpoints::new(&sandboxes),
            deliveries: Deliveries::new(&sandboxes, store.log(), &library),
            mounts: Mounts::new(&sandboxes, store.files()),
            surveys: Surveys::new(&sandboxes),
            hooks: Hooks::new(&addresses),
            mcp: Mcp::new(&sandboxes, &secrets, &addresses, &images),
            memory: Memory::new(store.memories()),
            memory_sync: MemorySync::new(&sandboxes, store.memory_stores()),
            outcomes: Outcomes::new(&sandboxes, store.sessions(), callbacks.remove_sandbox),
            skills: Skills::new(&library, store.skill_candidates()),
            subagents: Subagents::new(store, providers, callbacks.wake_driver),
            web: Web::new(&addresses, &images),
            secrets,
        }
    }

    /// Waits for background work whose result a shutdown must not lose.
    pub async fn finish(&self) {
        self.mcp.finish().await;
    }

    /// For a client, outside any session.
    pub async fn validate_grant(
        &self,
        stored: StoredGrant,
        tokens: GrantCredentials,
    ) -> ValidateCredentialResponse {
        self.mcp.validate(mcp::OpenGrant { stored, credentials: tokens }).await
    }

    /// Returns a future that performs `work` and yields its result with secrets masked.
    pub fn perform(
        self: &Arc<Self>,
        start: Start,
        mut work: Work,
        state: &State,
    ) -> impl Future<Output = EffectResult> + use<> {
        let effects = self.clone();
        let vault_ids = state.created().vault_ids.clone();
        let sources = secrets::own_tokens::sources(state.created());
        let own_keys = state.created().own_key_providers.clone();
        let token_names = secrets::token_names(state.created());
        let shares_sandbox = state.shares_sandbox();
        // Only a session with vaults or tokens has secrets that can fail to load.
        let refusable = (!sources.is_empty()).then(|| work.clone());
        let subject = HookSubject::take(&mut work);
        let task = dispatch(work, state);
        async move {
            let loader = &effects.secrets;
            let load = || loader.load(&start.session, &sources);
            let secrets = match retry::during_outage(load, secrets::Error::is_outage).await {
                Ok(secrets) => secrets,
                Err(error) => {
                    let refuse = |work| refusal::result(&work, start.is_first, error.to_string());
                    match refusable.and_then(refuse) {
                        Some(refused) => return refused,
                        None => loader.none(&start.session.tenant),
                    }
                }
            };
            let secrets = secrets.requiring_keys_for(own_keys);
            let job = Job::new(start, secrets, vault_ids, token_names, shares_sandbox);
            let result = task(&effects, &job).await;
            job.secrets.mask_result(result, subject)
        }
    }
}

/// Routes each kind of work to its effect.
fn dispatch(work: Work, state: &State) -> Task {
    match work {
        Work::CallModel => {
            let prompt = state.prompt();
            Box::new(|to, job| to.model.call(job, prompt).boxed())
        }
        Work::SideCall(purpose) => {
            let prompt = state.side_prompt(purpose);
            Box::new(|to, job| to.model.call(job, prompt).boxed())
        }

        Work::PlaceSandbox { checkpoint } => {
            Box::new(|to, _| to.lifecycle.place(checkpoint).boxed())
        }
        Work::CreateSandbox(placed) => {
            let environment = state.environment().clone();
            let created = state.created().clone();
            Box::new(|to, job| to.lifecycle.create(job, placed, environment, created).boxed())
        }
        Work::WakeSandbox(sandbox) => Box::new(|to, job| to.lifecycle.wake(job, sandbox).boxed()),
        Work::ParkSandbox(sandbox) => Box::new(|to, job| to.lifecycle.park(job, sandbox).boxed()),
        Work::LeaveSandbox(sandbox) => Box::new(|to, job| to.lifecycle.leave(job, sandbox).boxed()),
        Work::RunTool(run) => {
            let survey = features::surroundings::after_call(state, &run);
            Box::new(|to, job| {
                to.tools.run(job, run).then(|result| to.surveys.follow(job, result, survey)).boxed()
            })
        }
        Work::StopExecution { boot, execution_id } => {
            Box::new(|to, job| to.tools.stop_execution(job, boot, execution_id).boxed())
        }
        Work::Checkpoint { sandbox, snapshot_id, previous, purpose } => Box::new(move |to, job| {
            to.checkpoints.save(job, sandbox, snapshot_id, previous, purpose).boxed()
        }),
        Work::Feature(work) => dispatch_feature(FeatureWork::from(&work), state),
    }
}

fn dispatch_feature(work: FeatureWork, state: &State) -> Task {
    match work {
        FeatureWork::FileDelivery(features::file_delivery::Work { sandbox, files }) => {
            Box::new(|to, job| to.deliveries.deliver(job, sandbox, files).boxed())
        }
        FeatureWork::Hooks(work) => Box::new(|to, job| to.hooks.perform(job, work).boxed()),
        FeatureWork::Mcp(work) => Box::new(|to, job| to.mcp.perform(job, work).boxed()),
        FeatureWork::Memory(work) => Box::new(|to, job| to.memory.perform(job, work).boxed()),
        FeatureWork::MemoryStores(work) => {
            Box::new(|to, job| to.memory_sync.perform(job, work).boxed())
        }
        FeatureWork::Outcomes(work) => {
            let environment = state.environment().clone();
            Box::new(|to, job| to.outcomes.inspect(job, work, environment).boxed())
        }
        FeatureWork::Resources(work) => Box::new(|to, job| to.mounts.perform(job, work).boxed()),
        FeatureWork::Skills(work) => Box::new(|to, job| to.skills.perform(job, work).boxed()),
        FeatureWork::Subagents(work) => {
            Box::new(|to, job| to.subagents.send(job, work.to, work.message).boxed())
        }
        FeatureWork::Surroundings(work) => {
            Box::new(|to, job| to.surveys.perform(job, work).boxed())
        }
        FeatureWork::Web(features::web::Work { call_id, call, timeout }) => {
            let environment = state.environment().clone();
            Box::new(move |to, job| to.web.run(job, call_id, call, timeout, environment).boxed())
        }
    }
}
