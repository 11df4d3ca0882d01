//! Pins what format 1 events mean. The expected values are those of Berth 0.1.0, and never change.

use berth_api::v1::*;

use super::*;
use crate::block;

/// A session in its first turn, built from format 1 events.
struct OldLog(State);

impl OldLog {
    fn new(agent: Agent, options: TurnOptions) -> Self {
        let skills = vec![Skill { skill_id: "pdf".into(), ..Default::default() }];
        let agent = Some(Agent { toolset: agent.toolset.or(Some(Toolset::default())), ..agent });
        let mut log = Self(State::new("s"));
        log.add(Kind::SessionCreated(SessionCreated { agent, skills, ..Default::default() }));
        log.add(Kind::MessageReceived(MessageReceived {
            options: Some(options),
            ..Default::default()
        }));
        log.add(Kind::TurnStarted(TurnStarted { turn: 1, ..Default::default() }));
        log
    }

    fn with_override(chosen: ToolOverride) -> Self {
        let toolset = Some(Toolset { overrides: vec![chosen], ..Default::default() });
        Self::new(Agent { toolset, ..Default::default() }, TurnOptions::default())
    }

    fn plain() -> Self {
        Self::new(Agent::default(), TurnOptions::default())
    }

    /// Applies an event, and returns it as the machine saw it.
    fn add(&mut self, kind: Kind) -> Kind {
        self.add_in_format(kind, 0)
    }

    fn add_in_format(&mut self, kind: Kind, format: i32) -> Kind {
        let time = Some(Time(100).into());
        let event = Event { sequence: self.0.head() + 1, time, kind: Some(kind), format };
        let seen = upgrade(&mut self.0.clone(), &event).unwrap_or(event.clone());
        self.0.apply(&event);
        seen.kind.unwrap()
    }

    /// Each call's id is its tool's name. Returns those that may run concurrently.
    fn calls(&mut self, tools: &[&str], arguments_json: &str) -> Vec<String> {
        let call = |name: &&str| {
            block(Block::ToolCall(ToolCall {
                call_id: name.to_string(),
                name: name.to_string(),
                arguments_json: arguments_json.into(),
                ..Default::default()
            }))
        };
        let content = tools.iter().map(call).collect();
        match self.add(Kind::ModelCallFinished(ModelCallFinished { content, ..Default::default() }))
        {
            Kind::ModelCallFinished(reply) => reply.concurrent_call_ids,
            other => panic!("{other:?}"),
        }
    }

    fn finish(&mut self, call_id: &str, is_error: bool, whole_text: &str) -> ToolCallFinished {
        let result = Some(ToolResult { call_id: call_id.into(), is_error, ..Default::default() });
        let finished =
            ToolCallFinished { result, whole_text: whole_text.into(), ..Default::default() };
        match self.add(Kind::ToolCallFinished(finished)) {
            Kind::ToolCallFinished(finished) => finished,
            other => panic!("{other:?}"),
        }
    }

    /// The back-off in milliseconds.
    fn fail(&mut self, attempt: i32, failure: ModelFailure, asked_seconds: i64) -> Option<u128> {
        self.add(Kind::ModelCallStarted(ModelCallStarted { step: 1, attempt }));
        let retry_after = Some(prost_types::Duration { seconds: asked_seconds, nanos: 0 });
        let failed = ModelCallFailed { failure: failure.into(), retry_after, ..Default::default() };
        match self.add(Kind::ModelCallFailed(failed)) {
            Kind::ModelCallFailed(failed) => {
                Some(Duration::try_from(failed.backoff?).ok()?.as_millis())
            }
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn read_only_client_delegated_and_unknown_tools_ran_concurrently() {
    let server = McpServer { name: "db".into(), ..Default::default() };
    let agent = Agent {
        mcp_servers: vec![server],
        client_tools: vec![ClientTool { name: "lookup".into(), ..Default::default() }],
        ..Default::default()
    };
    let mut log = OldLog::new(agent, TurnOptions::default());
    let tool = |name: &str, read_only| McpTool {
        definition: Some(ToolDefinition { name: name.into(), ..Default::default() }),
        read_only,
        ..Default::default()
    };
    let tools = vec![tool("a.find", true), tool("drop", false)];
    let listed = McpListingFinished { server: "db".into(), tools, ..Default::default() };
    // A listing in the current format counts too, since one log may mix formats.
    log.add_in_format(Kind::McpListingFinished(listed), 2);
    let concurrent = ["read", "lookup", "spawn_agent", "db__a_find", "no_such_tool"];
    let all = [&["bash", "write", "db__drop"], &concurrent[..]].concat();
    assert_eq!(log.calls(&all, "{}"), concurrent);
}

#[test]
fn only_the_three_file_readers_left_the_files_unchanged() {
    for (name, only_reads_files, delegated) in
        [("grep", true, false), ("bash", false, false), ("check_agent", false, true)]
    {
        let started = ToolCallStarted { name: name.into(), ..Default::default() };
        assert_eq!(
            OldLog::plain().add(Kind::ToolCallStarted(started.clone())),
            Kind::ToolCallStarted(ToolCallStarted { only_reads_files, delegated, ..started })
        );
    }
}

#[test]
fn back_off_doubled_from_half_a_second_up_to_a_minute() {
    let mut log = OldLog::plain();
    assert_eq!(log.fail(1, ModelFailure::Transient, 0), Some(550));
    assert_eq!(log.fail(3, ModelFailure::Transient, 0), Some(2_200));
    assert_eq!(log.fail(1, ModelFailure::Transient, 7), Some(7_000));
    assert_eq!(log.fail(1, ModelFailure::Transient, 600), Some(60_000));
    assert_eq!(log.fail(1, ModelFailure::Abandoned, 7), None);
}

#[test]
fn a_successful_call_to_a_tool_that_ends_the_turn_was_the_answer() {
    for (tool, is_error, ends_turn) in
        [("bash", false, true), ("bash", true, false), ("read", false, false)]
    {
        let chosen = ToolOverride { name: "bash".into(), ends_turn: true, ..Default::default() };
        let mut log = OldLog::with_override(chosen);
        log.calls(&[tool], "{}");
        assert_eq!(log.finish(tool, is_error, "").ends_turn, ends_turn);
    }
}

#[test]
fn a_result_names_the_skill_that_it_loaded_and_the_file_with_its_full_text() {
    let mut log = OldLog::plain();
    log.calls(&["load_skill", "bash"], r#"{"name":"pdf"}"#);
    assert_eq!(log.finish("load_skill", false, "").record, "pdf");
    assert_eq!(
        log.finish("bash", false, "all").whole_text_path,
        "/home/user/.berth/results/bash.txt"
    );
}

#[test]
fn a_hook_saw_the_arguments_with_pins_and_caps_applied() {
    let mut log = OldLog::with_override(ToolOverride {
        name: "bash".into(),
        pinned_arguments_json: r#"{"restart":true}"#.into(),
        max_arguments: [("timeout_ms".into(), 5.0)].into(),
        ..Default::default()
    });
    log.calls(&["bash"], r#"{"command": "ls", "timeout_ms": "9"}"#);
    let point = HookPoint::BeforeTool.into();
    let called = HookCalled { point, subject: "bash".into(), ..Default::default() };
    let arguments_json = r#"{"command":"ls","timeout_ms":5,"restart":true}"#.into();
    assert_eq!(
        log.add(Kind::HookCalled(called.clone())),
        Kind::HookCalled(HookCalled { arguments_json, ..called })
    );
}

#[test]
fn a_sub_agent_got_the_tools_that_its_scope_left_of_the_turns() {
    let allowed_tools = vec!["spawn_agent".into(), "g*".into(), "bash".into()];
    for (scope, expected) in [
        ("full", &["bash", "glob", "grep", "spawn_agent", "check_agent"][..]),
        ("read_only", &["glob", "grep"]),
    ] {
        let options = TurnOptions { allowed_tools: allowed_tools.clone(), ..Default::default() };
        let arguments_json = format!(r#"{{"prompt":"Count","tools":"{scope}"}}"#);
        let started = ThreadStarted { thread: 1, arguments_json, ..Default::default() };
        let seen = OldLog::new(Agent::default(), options).add(Kind::ThreadStarted(started));
        let Kind::ThreadStarted(ThreadStarted { task: Some(task), .. }) = seen else { panic!() };
        assert_eq!((task.prompt.as_str(), task.tool_scope.as_str()), ("Count", scope));
        assert_eq!(task.parent.unwrap().allowed_tools, expected);
    }
}

#[test]
fn pruning_used_one_note_and_an_event_in_the_current_format_keeps_its_own() {
    let pruned = |note: &str, min_bytes| {
        Kind::ResultsPruned(ResultsPruned { through_sequence: 3, note: note.into(), min_bytes })
    };
    let mut log = OldLog::plain();
    assert_eq!(log.add(pruned("", 0)), pruned("[This old result was removed to save room.]", 200));
    assert_eq!(log.add_in_format(pruned("Gone", 1), 2), pruned("Gone", 1));
}
