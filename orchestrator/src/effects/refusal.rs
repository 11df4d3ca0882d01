//! How work ends when the session's secrets cannot be loaded, so that its result could not be masked.

use berth_api::v1::{ModelCallFailed, ModelFailure};
use berth_machine::features::{mcp, memory, skills};
use berth_machine::{CallEnd, EffectResult, FeatureWork, SandboxFault, Work};

/// `None` for work that cannot reveal a secret, which goes ahead.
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
        Work::Checkpoint { .. } => None,
        Work::Feature(feature) => match FeatureWork::from(feature) {
            FeatureWork::Mcp(mcp::Work::Call(_))
            | FeatureWork::Memory(memory::Work::Call { .. })
            | FeatureWork::Web(_) => Some(tool_call(is_first, error)),
            FeatureWork::Skills(skills::Work::Load { .. }) => Some(tool_call(true, error)),
            FeatureWork::Mcp(mcp::Work::List { .. }) => {
                Some(mcp::WorkResult::NotListed { error }.into())
            }
            _ => work.failure(error),
        },
        _ => work.failure(error),
    }
}

fn tool_call(had_no_effect: bool, error: String) -> EffectResult {
    let end = if had_no_effect { CallEnd::not_run(error) } else { CallEnd::Unknown };
    EffectResult::ToolEnded { end, fault: None }
}
