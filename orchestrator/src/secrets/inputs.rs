//! Lists the texts to mask in each command and effect result. Events are built only from these, so
//! the log, the model, hooks and clients all get masked text. Tool call arguments are masked in
//! [`super::sealing`], which also keeps their exact form.

use berth_api::v1::content_block::Block;
use berth_api::v1::{ContentBlock, HookAnswered};
use berth_machine::features::{
    file_delivery, hooks, mcp, memory, outcomes, resources, subagents, surroundings,
};
use berth_machine::{CallEnd, Command, EffectResult, FeatureResult, SandboxFault};

pub fn needs_masking(command: &mut Command) -> bool {
    !of_command(command).is_empty()
}

pub fn of_command(command: &mut Command) -> Vec<&mut String> {
    match command {
        Command::Send(send) => of_content(&mut send.message.content),
        Command::SetContext(context) => vec![&mut context.text],
        Command::Compact(request) => vec![&mut request.instructions],
        Command::ChangeGoal(change) => {
            change.goal.iter_mut().flat_map(|goal| [&mut goal.objective, &mut goal.note]).collect()
        }
        Command::Update(update) => update.title.iter_mut().collect(),
        Command::SubmitResult(result) => vec![&mut result.text],
        Command::ResolveApproval(approval) => vec![&mut approval.reason],
        Command::AnswerInput(answer) => vec![&mut answer.content_json],
        // The service has masked the name of the file, as it does for a new session.
        Command::ChangeResource(_) => Vec::new(),
        Command::Withdraw(_)
        | Command::Interrupt(_)
        | Command::CancelCall(_)
        | Command::Archive(_)
        | Command::Expire(_)
        | Command::Park(_)
        | Command::Move(_)
        | Command::OpenWorkspace(_)
        | Command::SetModel(_)
        | Command::Rewind(_)
        | Command::Report(_)
        | Command::Save(_)
        | Command::HoldWorkspace(_)
        | Command::ReleaseWorkspace(_) => Vec::new(),
        Command::ChangeWorkspace(change) => {
            change.uploaded_files.iter_mut().map(|file| &mut file.path).collect()
        }
    }
}

pub fn of_result(result: &mut EffectResult) -> Vec<&mut String> {
    match result {
        EffectResult::Replied(reply) => of_content(&mut reply.content),
        EffectResult::ModelFailed(failed) => vec![&mut failed.error],
        EffectResult::ToolEnded { end, fault } => {
            of_end(end).into_iter().chain(fault.as_mut().and_then(of_fault)).collect()
        }
        EffectResult::NotStarted(fault) | EffectResult::Checkpointed(Err(fault)) => {
            Vec::from_iter(of_fault(fault))
        }
        EffectResult::Checkpointed(Ok(saved)) => saved.left_out.iter_mut().collect(),
        EffectResult::Parked { lost_paths, .. } => lost_paths.iter_mut().collect(),
        // A feature's result is listed in `of_feature_result`.
        EffectResult::CellStopped { .. }
        | EffectResult::Placed(_)
        | EffectResult::Started(_)
        | EffectResult::WithFinding(..)
        | EffectResult::Feature(_) => Vec::new(),
    }
}

pub fn of_feature_result(result: &mut FeatureResult) -> Vec<&mut String> {
    match result {
        FeatureResult::FileDelivery(file_delivery::WorkResult { error }) => Vec::from_iter(error),
        FeatureResult::Hooks(hooks::WorkResult(HookAnswered {
            reason,
            error,
            replacement,
            ..
        })) => [reason, error].into_iter().chain(replacement).collect(),
        FeatureResult::Mcp(mcp::WorkResult::Listed(listing)) => {
            let tools = listing.tools.iter_mut().filter_map(|tool| tool.definition.as_mut());
            let texts = tools.map(|tool| &mut tool.description).chain(&mut listing.problems);
            texts.chain([&mut listing.instructions]).collect()
        }
        FeatureResult::Mcp(mcp::WorkResult::NotListed { error })
        | FeatureResult::Subagents(subagents::WorkResult::NotSent { error }) => vec![error],
        FeatureResult::Memory(memory::WorkResult::Recalled(recalled)) => {
            let memories = recalled.memories.iter_mut().map(|memory| &mut memory.text);
            memories.chain([&mut recalled.profile]).collect()
        }
        FeatureResult::MemoryStores(synced) => synced.0.problems.iter_mut().collect(),
        FeatureResult::Outcomes(outcomes::WorkResult(found)) => {
            let outputs = found.checks.iter_mut().map(|check| &mut check.output);
            outputs.chain([&mut found.changes, &mut found.error]).collect()
        }
        FeatureResult::Resources(resources::WorkResult(mounted)) => {
            mounted.moved.iter_mut().chain([&mut mounted.error]).collect()
        }
        FeatureResult::Surroundings(surroundings::WorkResult(survey)) => {
            let files = survey.instructions.iter_mut();
            let texts = files.flat_map(|file| [&mut file.path, &mut file.text]);
            texts.chain([&mut survey.system, &mut survey.error]).collect()
        }
        FeatureResult::Memory(
            memory::WorkResult::Remembered { .. } | memory::WorkResult::NotRemembered { .. },
        )
        | FeatureResult::Skills(_)
        | FeatureResult::Subagents(subagents::WorkResult::Sent) => Vec::new(),
    }
}

fn of_content(content: &mut [ContentBlock]) -> Vec<&mut String> {
    let texts = content.iter_mut().filter_map(|part| match part.block.as_mut()? {
        Block::Text(text) => Some(text),
        // A provider rejects signed reasoning that has been changed.
        Block::Reasoning(_) if part.provider_json.contains(r#""signature":"#) => None,
        Block::Reasoning(reasoning) => Some(&mut reasoning.text),
        Block::ToolResult(result) => Some(&mut result.text),
        Block::Document(document) => Some(&mut document.name),
        Block::ToolCall(_) | Block::Image(_) => None,
    });
    texts.collect()
}

fn of_end(end: &mut CallEnd) -> Vec<&mut String> {
    match end {
        CallEnd::Ran(output) | CallEnd::Cancelled(output) | CallEnd::Yielded { output, .. } => {
            vec![&mut output.text]
        }
        CallEnd::NotRun(text) | CallEnd::Unanswered(text) => vec![text],
        CallEnd::NeedsInput(question) => vec![&mut question.message, &mut question.url],
        CallEnd::Asked { .. }
        | CallEnd::CancelUnconfirmed
        | CallEnd::Undelivered
        | CallEnd::Unknown => Vec::new(),
    }
}

fn of_fault(fault: &mut SandboxFault) -> Option<&mut String> {
    match fault {
        SandboxFault::Gone(error) | SandboxFault::Broken(error) => Some(error),
        SandboxFault::Reset => None,
    }
}
