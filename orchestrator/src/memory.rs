//! Memory.

use berth_machine::memory::{MemoryCall, Recall, Scope};
use berth_machine::{CallEnd, Outcome};

use crate::runtime::Job;

pub async fn recall(_: Job, _: Recall) -> Outcome {
    Outcome::Recalled {
        diagnostics: Default::default(),
        profile: String::new(),
        memories: Vec::new(),
    }
}

pub async fn remember(_: Job, _: Scope, _: String, _: String) -> Outcome {
    Outcome::Remembered(Err("memory is not available".into()))
}

pub async fn use_tool(_: Job, _: Scope, _: String, _: MemoryCall) -> Outcome {
    Outcome::ToolEnded { end: CallEnd::Unknown, fault: None }
}
