//! The tools' part in a scenario: which ones an agent has, and how their calls end.

use serde_json::Value;

use super::*;
use crate::tools::{BashCall, Invocation};
use crate::{CallEnd, SandboxFault, ToolOutput, ToolRun};

/// What the model is told of a call that may or may not have run.
pub const UNKNOWN_RESULT: &str = "The outcome is unknown: contact was lost while this call was in \
    flight. It may have run in whole, in part or not at all, and it was not run again. Check \
    before repeating it.";
/// What the model is told of a cancelled call that may still be running.
pub const UNCONFIRMED_RESULT: &str = "This call was cancelled, but there was no confirmation that \
    it stopped. Its outcome is unknown.";

/// An agent whose toolset turns on only these built-in tools.
pub fn agent_with(tools: &[&str]) -> Agent {
    let enable = |name: &&str| ToolOverride {
        name: name.to_string(),
        enabled: Some(true),
        ..Default::default()
    };
    let overrides = tools.iter().map(enable).collect();
    Agent {
        toolset: Some(Toolset { default_enabled: Some(false), overrides, ..Default::default() }),
        ..Default::default()
    }
}

/// A call to `bash` with only a command.
pub fn bash_invocation(command: &str) -> Invocation {
    Invocation::Bash(BashCall { command: Some(command.into()), ..Default::default() })
}

pub fn client_tool(name: &str) -> ClientTool {
    ClientTool { name: name.into(), ..Default::default() }
}

impl Scenario {
    /// The model calls `bash`.
    #[track_caller]
    pub fn call_bash(&mut self, command: &str) -> &mut Self {
        self.call("bash", json!({ "command": command }))
    }

    /// The names of the tools whose calls are running, oldest first.
    pub fn running_tools(&self) -> Vec<String> {
        self.effects(Kind::ToolCallStarted)
            .iter()
            .filter_map(|(id, _)| match self.start_of(*id) {
                Kind::ToolCallStarted(started) => Some(started.name.clone()),
                _ => None,
            })
            .collect()
    }

    /// The oldest call that is running in the sandbox.
    #[track_caller]
    pub fn tool_run(&self) -> ToolRun {
        match self.tool_effect().1.work {
            Work::RunTool(run) => run,
            other => panic!("the call does not run in the sandbox: {other:?}"),
        }
    }

    /// Ends the oldest running call.
    #[track_caller]
    pub fn tool_returns(&mut self, result: &str) -> &mut Self {
        self.end_tool(CallEnd::Ran(ToolOutput::ok(result)))
    }

    #[track_caller]
    pub fn tool_fails(&mut self, error: &str) -> &mut Self {
        self.end_tool(CallEnd::Ran(ToolOutput::error(error)))
    }

    #[track_caller]
    pub fn end_tool(&mut self, end: CallEnd) -> &mut Self {
        self.finish_effect(self.tool_effect().0, EffectResult::ToolEnded { end, fault: None })
    }

    #[track_caller]
    pub fn end_tool_with_fault(&mut self, end: CallEnd, fault: SandboxFault) -> &mut Self {
        self.finish_effect(
            self.tool_effect().0,
            EffectResult::ToolEnded { end, fault: Some(fault) },
        )
    }

    /// The running Python cell calls a tool, and waits.
    #[track_caller]
    pub fn cell_calls(&mut self, tool: &str, arguments: Value) -> &mut Self {
        self.end_tool(CallEnd::Asked {
            index: self.count(Kind::CellCalledTool) as i32 + 1,
            name: tool.into(),
            arguments_json: arguments.to_string(),
            sealed: Default::default(),
            streamed: OutputMark::default(),
        })
    }

    /// The running Python cell or command outlasts its call, having printed `output`.
    #[track_caller]
    pub fn cell_yields(&mut self, output: &str) -> &mut Self {
        let shown = OutputMark { stdout: output.len() as i64, stderr: 0 };
        self.end_tool(CallEnd::Yielded { output: ToolOutput::ok(output), shown })
    }

    #[track_caller]
    pub fn cell_stops(&mut self, confirmed: bool) -> &mut Self {
        self.finish(Kind::CellStopping, EffectResult::CellStopped { confirmed })
    }

    /// The status of every call that has its result, in the order in which they finished.
    pub fn call_statuses(&self) -> Vec<CallStatus> {
        self.events(Kind::ToolCallFinished).iter().map(ToolCallFinished::outcome).collect()
    }

    /// The result of the call that finished last.
    #[track_caller]
    pub fn tool_result(&self) -> ToolResult {
        self.last(Kind::ToolCallFinished).result.unwrap()
    }

    #[track_caller]
    pub fn assert_tool_result(&self, status: CallStatus, text: &str) {
        let actual = (self.last(Kind::ToolCallFinished).outcome(), self.tool_result().text);
        assert_eq!(actual, (status, text.to_owned()));
    }

    #[track_caller]
    fn tool_effect(&self) -> (EffectId, Effect) {
        if self.is_pending(Kind::CellResumed) {
            return self.first_effect(Kind::CellResumed);
        }
        self.first_effect(Kind::ToolCallStarted)
    }
}
