//! [`Store`], which opens every handle on one database and hands them out.

use std::sync::Arc;

use berth_api::v1::{Agent, Environment, Pack};

use super::*;

/// All of the store's handles. Code that needs only one or two should take those instead.
#[derive(Clone)]
pub struct Store {
    handles: Arc<Handles>,
}

struct Handles {
    db: Database,
    bus: Arc<Bus>,
    log: Log,
    inbox: Inbox,
    leases: Leases,
    sessions: Sessions,
    turns: Turns,
    usage: ModelUsage,
    attempts: Attempts,
    blobs: Blobs,
    files: Files,
    checkpoints: Checkpoints,
    schedules: Schedules,
    sweeps: Sweeps,
    cleanup: Cleanup,
    agents: Definitions<Agent>,
    environments: Definitions<Environment>,
    packs: Definitions<Pack>,
    vaults: Vaults,
    webhooks: Webhooks,
    masking_keys: MaskingKeys,
    network_requests: NetworkRequests,
    remotes: Remotes,
    memories: Memories,
    memory_stores: MemoryStores,
    skills: Skills,
    skill_candidates: SkillCandidates,
    api_keys: ApiKeys,
    tenants: Tenants,
    maintenance: Maintenance,
}

impl Store {
    pub fn new(db: Database) -> Self {
        let bus = bus::connect(&db);
        let log = Log { db: db.clone(), bus: bus.clone() };
        let memories = Memories { db: db.clone() };
        let sessions = Sessions {
            db: db.clone(),
            bus: bus.clone(),
            log: log.clone(),
            memories: memories.clone(),
        };
        let usage = ModelUsage { db: db.clone(), log: log.clone() };
        let handles = Handles {
            inbox: Inbox { db: db.clone(), bus: bus.clone() },
            leases: Leases { db: db.clone() },
            turns: Turns { db: db.clone() },
            attempts: Attempts { db: db.clone() },
            blobs: Blobs { db: db.clone() },
            files: Files { db: db.clone() },
            checkpoints: Checkpoints { db: db.clone() },
            schedules: Schedules::new(db.clone()),
            sweeps: Sweeps { db: db.clone() },
            cleanup: Cleanup { db: db.clone() },
            agents: Definitions::new(db.clone()),
            environments: Definitions::new(db.clone()),
            packs: Definitions::new(db.clone()),
            vaults: Vaults { db: db.clone() },
            webhooks: Webhooks { db: db.clone() },
            masking_keys: MaskingKeys { db: db.clone() },
            network_requests: NetworkRequests { db: db.clone() },
            remotes: Remotes { db: db.clone() },
            memory_stores: MemoryStores { db: db.clone() },
            skills: Skills { db: db.clone() },
            skill_candidates: SkillCandidates { db: db.clone() },
            api_keys: ApiKeys { db: db.clone() },
            tenants: Tenants { db: db.clone() },
            maintenance: Maintenance {
                db: db.clone(),
                sessions: sessions.clone(),
                usage: usage.clone(),
            },
            usage,
            log,
            sessions,
            memories,
            bus,
            db,
        };
        Self { handles: Arc::new(handles) }
    }

    pub fn database(&self) -> &Database {
        &self.handles.db
    }

    pub fn bus(&self) -> &Arc<Bus> {
        &self.handles.bus
    }

    pub fn log(&self) -> &Log {
        &self.handles.log
    }

    pub fn inbox(&self) -> &Inbox {
        &self.handles.inbox
    }

    pub fn leases(&self) -> &Leases {
        &self.handles.leases
    }

    pub fn sessions(&self) -> &Sessions {
        &self.handles.sessions
    }

    pub fn turns(&self) -> &Turns {
        &self.handles.turns
    }

    pub fn usage(&self) -> &ModelUsage {
        &self.handles.usage
    }

    pub fn attempts(&self) -> &Attempts {
        &self.handles.attempts
    }

    pub fn blobs(&self) -> &Blobs {
        &self.handles.blobs
    }

    pub fn files(&self) -> &Files {
        &self.handles.files
    }

    pub fn checkpoints(&self) -> &Checkpoints {
        &self.handles.checkpoints
    }

    pub fn schedules(&self) -> &Schedules {
        &self.handles.schedules
    }

    pub fn sweeps(&self) -> &Sweeps {
        &self.handles.sweeps
    }

    pub fn cleanup(&self) -> &Cleanup {
        &self.handles.cleanup
    }

    pub fn agents(&self) -> &Definitions<Agent> {
        &self.handles.agents
    }

    pub fn environments(&self) -> &Definitions<Environment> {
        &self.handles.environments
    }

    pub fn packs(&self) -> &Definitions<Pack> {
        &self.handles.packs
    }

    pub fn vaults(&self) -> &Vaults {
        &self.handles.vaults
    }

    pub fn webhooks(&self) -> &Webhooks {
        &self.handles.webhooks
    }

    pub fn masking_keys(&self) -> &MaskingKeys {
        &self.handles.masking_keys
    }

    pub fn network_requests(&self) -> &NetworkRequests {
        &self.handles.network_requests
    }

    pub fn remotes(&self) -> &Remotes {
        &self.handles.remotes
    }

    pub fn memories(&self) -> &Memories {
        &self.handles.memories
    }

    pub fn memory_stores(&self) -> &MemoryStores {
        &self.handles.memory_stores
    }

    pub fn skills(&self) -> &Skills {
        &self.handles.skills
    }

    pub fn skill_candidates(&self) -> &SkillCandidates {
        &self.handles.skill_candidates
    }

    pub fn api_keys(&self) -> &ApiKeys {
        &self.handles.api_keys
    }

    pub fn tenants(&self) -> &Tenants {
        &self.handles.tenants
    }

    pub fn maintenance(&self) -> &Maintenance {
        &self.handles.maintenance
    }

    /// The agents, environments or packs, for code that is generic over the kind.
    pub fn definitions<D: Definition>(&self) -> &Definitions<D> {
        D::handle(self)
    }
}
