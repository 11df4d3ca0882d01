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

/// As it was asked for, such as in a deployment.
pub fn render_request(mount: &MemoryStoreMount) -> Value {
    json!({
        "type": "memory_store",
        "memory_store_id": mount.memory_store_id,
        "access": if mount.read_only { "read_only" } else { "read_write" },
        "instructions": values::non_empty(&mount.instructions),
    })
}

pub fn render(mount: &MemoryStoreMount) -> Value {
    let mut value = render_request(mount);
    value["name"] = json!(mount.display_name);
    value["description"] = json!(mount.description);
    value["mount_path"] = json!(mount.path);
    value
}
