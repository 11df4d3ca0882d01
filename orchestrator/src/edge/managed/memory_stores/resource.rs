//! A memory store among a session's `resources`.

use berth_api::v1::MemoryStoreMount;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::edge::managed::values;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Params {
    memory_store_id: String,
    access: Option<Access>,
    instructions: Option<String>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Access {
    ReadWrite,
    ReadOnly,
}

impl From<Params> for MemoryStoreMount {
    fn from(params: Params) -> Self {
        Self {
            memory_store_id: params.memory_store_id,
            read_only: params.access == Some(Access::ReadOnly),
            instructions: params.instructions.unwrap_or_default(),
            ..Default::default()
        }
    }
}

pub fn render(mount: &MemoryStoreMount) -> Value {
    json!({
        "type": "memory_store",
        "memory_store_id": mount.memory_store_id,
        "access": if mount.read_only { "read_only" } else { "read_write" },
        "instructions": values::non_empty(&mount.instructions),
        "name": mount.display_name,
        "description": mount.description,
        "mount_path": mount.path,
    })
}
