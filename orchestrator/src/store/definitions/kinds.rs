//! The kinds of resource that are stored as definitions.

use berth_api::v1::{Agent, Environment, Pack};
use prost_types::Timestamp;

use super::Definitions;
use crate::store::Store;
use crate::store::webhooks::EventType;

/// What webhooks are told of each change to a definition.
pub struct Events {
    pub created: EventType,
    pub updated: EventType,
    pub archived: EventType,
    pub deleted: EventType,
}

/// A kind of resource that is stored as numbered versions under a name.
pub trait Definition: prost::Message + Clone + Default + PartialEq + 'static {
    /// The value of the `kind` column.
    const KIND: &str;
    const EVENTS: Option<Events> = None;
    fn handle(store: &Store) -> &Definitions<Self>;
    fn name(&self) -> &str;
    fn version(&self) -> i32;
    /// Returns the same content with the output-only fields replaced.
    fn stamped(self, version: i32, update_time: Option<Timestamp>) -> Self;
    fn update_time(&self) -> Option<Timestamp>;
    /// Sets the times that all versions share, in a kind that shows them.
    fn dated(self, _create_time: Option<Timestamp>, _archive_time: Option<Timestamp>) -> Self {
        self
    }
}

/// The agent `default`, until a tenant saves its own.
pub fn default_agent() -> Agent {
    Agent {
        agent_id: crate::ids::DEFAULT.into(),
        description: "The server's model with every built-in tool.".into(),
        toolset: Some(berth_api::v1::Toolset::default()),
        ..Agent::default()
    }
}

/// The methods that differ only in the store's handle and the field that has the name.
macro_rules! accessors {
    ($handle:ident, $name:ident) => {
        fn handle(store: &Store) -> &Definitions<Self> {
            store.$handle()
        }

        fn name(&self) -> &str {
            &self.$name
        }

        fn version(&self) -> i32 {
            self.version
        }

        fn stamped(self, version: i32, update_time: Option<Timestamp>) -> Self {
            Self { version, update_time, ..self }
        }

        fn update_time(&self) -> Option<Timestamp> {
            self.update_time
        }
    };
}

impl Definition for Agent {
    const KIND: &str = "agent";
    const EVENTS: Option<Events> = Some(Events {
        created: EventType::AgentCreated,
        updated: EventType::AgentUpdated,
        archived: EventType::AgentArchived,
        deleted: EventType::AgentDeleted,
    });

    accessors!(agents, agent_id);

    fn dated(self, create_time: Option<Timestamp>, archive_time: Option<Timestamp>) -> Self {
        Self { create_time, archive_time, ..self }
    }
}

impl Definition for Environment {
    const KIND: &str = "environment";
    const EVENTS: Option<Events> = Some(Events {
        created: EventType::EnvironmentCreated,
        updated: EventType::EnvironmentUpdated,
        archived: EventType::EnvironmentArchived,
        deleted: EventType::EnvironmentDeleted,
    });

    accessors!(environments, environment_id);

    fn dated(self, create_time: Option<Timestamp>, archive_time: Option<Timestamp>) -> Self {
        Self { create_time, archive_time, ..self }
    }
}

impl Definition for Pack {
    const KIND: &str = "pack";

    accessors!(packs, pack_id);
}
