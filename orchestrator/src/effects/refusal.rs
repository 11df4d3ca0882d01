//! How work ends when the session's secrets cannot be loaded, so that its result could not be masked.

use berth_api::v1::{ModelCallFailed, ModelFailure};
use berth_machine::features::{mcp, memory, skills};
use berth_machine::{CallEnd, EffectResult, FeatureWork, SandboxFault, Work};

/// `None` for work that cannot reveal a secret, which goes ahead. Every kind is listed, so that
/// a new one does not go ahead by default.
pub fn result(work: &Work, is_first: bool, error: String) -> Option<EffectResult> {
    match work {
        Work::CallModel => {
            let failure = ModelFailure::Permanent.into();
            Some(EffectResult::ModelFailed(ModelCallFailed {
                failure,
                error,
                ..Default::default()
            }))
        }
        Work::RunTool(_) => Some(tool_call(is_first, error)),
        Work::CreateSandbox(_) => Some(EffectResult::NotStarted(SandboxFault::Broken(error))),
        Work::SideCall(_) => work.failure(error),
        Work::StopExecution { .. }
        | Work::PlaceSandbox { .. }
        | Work::WakeSandbox(_)
        | Work::ParkSandbox(_)
        | Work::LeaveSandbox(_)
        | Work::Checkpoint { .. } => None,
        Work::Feature(feature) => match FeatureWork::from(feature) {
            FeatureWork::Mcp(mcp::Work::Call(_))
            | FeatureWork::Memory(memory::Work::Call { .. })
            | FeatureWork::Web(_) => Some(tool_call(is_first, error)),
            FeatureWork::Skills(skills::Work::Load { .. }) => Some(tool_call(true, error)),
            FeatureWork::Mcp(mcp::Work::List { .. }) => {
                Some(mcp::WorkResult::NotListed { error }.into())
            }
            FeatureWork::FileDelivery(_)
            | FeatureWork::Hooks(_)
            | FeatureWork::Memory(memory::Work::Recall(_) | memory::Work::Remember { .. })
            | FeatureWork::MemoryStores(_)
            | FeatureWork::Outcomes(_)
            | FeatureWork::Resources(_)
            | FeatureWork::Surroundings(_)
            | FeatureWork::Skills(skills::Work::Propose { .. }) => work.failure(error),
            FeatureWork::Subagents(_) => None,
        },
    }
}

fn tool_call(had_no_effect: bool, error: String) -> EffectResult {
    let end = if had_no_effect { CallEnd::not_run(error) } else { CallEnd::Unknown };
    EffectResult::ToolEnded { end, fault: None }
}
