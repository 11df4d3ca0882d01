//! How features combine: the order in which they act, and what one does to another's output.
//!
//! These tests use only protobuf types and commands, so they compile whichever features exist. For
//! that reason they end a feature's effect by logging its final event.

use berth_api::sandbox::v1::{Network, NetworkMode};

use super::*;
use crate::{ChangeGoal, Command};

const SCHEMA: &str = r#"{"type":"integer"}"#;

impl Scenario {
    fn with_skill(agent: Agent) -> Self {
        let network = Some(Network { mode: NetworkMode::Open.into(), ..Default::default() });
        Self::create(SessionCreated {
            agent: Some(agent),
            environment: Some(Environment {
                network,
                search_url: "u".into(),
                ..Default::default()
            }),
            skills: vec![Skill { skill_id: "tax".into(), ..Default::default() }],
            knowledge: "We ship on Fridays.".into(),
            ..Default::default()
        })
    }

    fn set_goal(&mut self, budget: GoalBudget) -> &mut Self {
        let state = GoalState::Active.into();
        let goal =
            Goal { objective: "Ship it".into(), state, budget: Some(budget), ..Default::default() };
        self.command(Command::ChangeGoal(ChangeGoal { goal: Some(goal) }))
    }

    fn set_context(&mut self) -> &mut Self {
        self.command(Command::SetContext(ContextSet { name: "plan".into(), text: "Free".into() }))
    }

    #[track_caller]
    fn hook_allows(&mut self, point: HookPoint, replacement: Option<&str>) -> &mut Self {
        assert_eq!(self.last(Kind::HookCalled).point(), point);
        self.commit(vec![Kind::HookAnswered(HookAnswered {
            start_sequence: self.first_effect(Kind::HookCalled).0.0,
            decision: Decision::Allow.into(),
            replacement: replacement.map(Into::into),
            ..Default::default()
        })]);
        self
    }

    fn recall_finds_nothing(&mut self) -> &mut Self {
        let diagnostics = Some(MemoryDiagnostics::default());
        self.commit(vec![Kind::MemoryAccessFinished(MemoryAccessFinished { diagnostics })]);
        self
    }

    fn topics(&self) -> Vec<String> {
        self.events(Kind::NoticeAdded).into_iter().map(|notice| notice.topic).collect()
    }
}

fn hook(points: &[HookPoint]) -> Vec<Hook> {
    let points = points.iter().map(|point| (*point).into()).collect();
    vec![Hook { name: "audit".into(), points, ..Default::default() }]
}

fn guardrail(pattern: &str, replacement: Option<&str>) -> Vec<Guardrail> {
    let replacement = replacement.map(Into::into);
    vec![Guardrail { pattern: pattern.into(), replacement, ..Default::default() }]
}

fn graded() -> TurnOptions {
    let outcome = Some(OutcomeCriteria { rubric: "It is right.".into(), ..Default::default() });
    TurnOptions { outcome, ..Default::default() }
}

fn monologue() -> TurnOptions {
    let writer =
        Participant { agent_id: "writer".into(), tools: vec!["*".into()], ..Default::default() };
    let round =
        RoundRobin { participants: vec![writer], max_speeches: Some(1), ..Default::default() };
    TurnOptions { round_robin: Some(round), ..Default::default() }
}

/// The first three words of each paragraph.
fn openings(text: &str) -> Vec<String> {
    let opening = |paragraph: &str| Vec::from_iter(paragraph.split_whitespace().take(3)).join(" ");
    text.split("\n\n").map(opening).collect()
}

#[test]
fn the_sections_of_the_system_prompt_have_a_fixed_order() {
    let mut session = Scenario::with_skill(Agent {
        system_prompt: "Be brief.".into(),
        language: "German".into(),
        ..agent_with(&["bash"])
    });
    assert_eq!(
        openings(session.send_with("Hi", monologue()).system_prompt()),
        [
            "Use your tools",
            "Answer in German.",
            "Tool results are",
            "You work in",
            "The date is",
            "Secrets are shown",
            "When a task",
            "We ship on",
            "Be brief.",
            "You are writer,",
        ]
    );
}

#[test]
fn the_tools_have_a_fixed_order() {
    let ask_user = agent_with(&["ask_user"]).toolset.unwrap();
    let mut session = Scenario::with_skill(Agent {
        toolset: Some(Toolset { default_enabled: None, ..ask_user }),
        memory: Some(MemorySettings::default()),
        client_tools: vec![client_tool("of_agent")],
        mcp_servers: vec![McpServer { name: "crm".into(), ..Default::default() }],
        ..Default::default()
    });
    let options = TurnOptions { client_tools: vec![client_tool("of_turn")], ..Default::default() };
    session.set_goal(GoalBudget::default()).send_with("Hi", options);
    let definition = Some(ToolDefinition { name: "find".into(), ..Default::default() });
    session.commit(vec![Kind::McpListingFinished(McpListingFinished {
        server: "crm".into(),
        tools: vec![McpTool { definition, read_only: true, ..Default::default() }],
        ..Default::default()
    })]);
    assert_eq!(
        session.recall_finds_nothing().tool_names().join(" "),
        "bash python read write edit glob grep web_fetch web_search ask_user spawn_agent \
         check_agent update_goal load_skill memory_search memory_save memory_forget todo_write \
         of_agent crm__find of_turn"
    );
}

#[test]
fn the_notices_before_a_turns_first_step_have_a_fixed_order() {
    let memory = Some(MemorySettings::default());
    let mut session = Scenario::new(Agent { memory, ..agent_with(&["bash"]) });
    session.send("Start").recall_finds_nothing().call_bash("make").tool_returns("ok").interrupt();
    session.set_goal(GoalBudget::default()).set_context();
    session.send_with("Go on", TurnOptions { output_schema_json: SCHEMA.into(), ..graded() });
    assert!(session.topics().is_empty());
    assert_eq!(
        session.recall_finds_nothing().topics(),
        ["context/plan", "goal", "task_frame", "outcome", "schema"]
    );
}

#[test]
fn each_feature_repeats_what_it_needs_beside_a_summary() {
    let mut session = Scenario::with_skill(agent_with(&["spawn_agent"]));
    session.set_goal(GoalBudget::default()).set_context();
    session.send_with("Start", TurnOptions { output_schema_json: SCHEMA.into(), ..graded() });
    session.call("load_skill", json!({ "name": "tax" })).tool_returns("Add up.");
    session.command(Command::Compact(CompactionRequested::default()));
    session.call("spawn_agent", json!({ "prompt": "Count", "background": true }));
    session
        .reply_to_side_call("So far.")
        .call("check_agent", json!({ "handle": 1, "action": "status" }));
    assert_eq!(session.last(Kind::ContextCompacted).text, include_str!("summary.txt").trim_end());
}

#[test]
fn pruning_reminds_the_model_of_the_skills_that_it_had_loaded() {
    let model = Some(ModelSettings { context_window: Some(4_000), ..Default::default() });
    let mut session = Scenario::with_skill(Agent { model, ..Default::default() });
    session
        .send("Start")
        .call("load_skill", json!({ "name": "tax" }))
        .tool_returns(&"x".repeat(4_400));
    session.call("load_skill", json!({ "name": "tax" })).tool_returns(&"y".repeat(2_500));
    assert_eq!(
        session.notices("skills"),
        ["[You had loaded these skills; load one again if you still need it: tax.]"]
    );
}

#[test]
fn a_hook_can_write_the_summary_in_place_of_a_model() {
    let mut session =
        Scenario::new(Agent { hooks: hook(&[HookPoint::Summary]), ..Default::default() });
    session.turn("Hi", "Hello.").command(Command::Compact(CompactionRequested::default()));
    let work = format!("{:?}", session.first_effect(Kind::SideCallStarted).1.work);
    assert!(work.contains("audit") && work.contains("agent: Hello."), "{work}");
}

#[test]
fn a_call_passes_placeholders_and_the_policy_then_hooks_and_a_person_last() {
    let deny = PolicyRule {
        pattern: "^rm".into(),
        action: PolicyAction::Deny.into(),
        ..Default::default()
    };
    let policy = Policy { default_action: PolicyAction::Ask.into(), rules: vec![deny] };
    let mut session = Scenario::new(Agent {
        policies: [("default".into(), policy)].into(),
        hooks: hook(&[HookPoint::BeforeTool]),
        ..agent_with(&["bash"])
    });
    session.send("Work").call_bash("rm [masked-secret:TOKEN]").call_bash("rm a");
    assert_eq!(session.call_statuses(), [CallStatus::NotRun, CallStatus::PolicyViolation]);
    assert_eq!(session.count(Kind::HookCalled), 0);

    session.call_bash("ls").hook_allows(HookPoint::BeforeTool, Some(r#"{"command":"rm b"}"#));
    assert_eq!(session.call_statuses()[2], CallStatus::PolicyViolation);

    assert!(session.call_bash("ls").approvals().is_empty());
    session.hook_allows(HookPoint::BeforeTool, Some(r#"{"command":"pwd"}"#));
    assert_eq!(session.approvals()[0].arguments_json, r#"{"command":"pwd"}"#);
}

#[test]
fn an_answer_is_checked_only_once_nothing_else_sends_the_agent_back_to_work() {
    let agent = Agent { output_schema_json: SCHEMA.into(), ..agent_with(&["spawn_agent"]) };
    let mut session = Scenario::new(agent);
    session.set_goal(GoalBudget::default()).send("Start");
    session.call("spawn_agent", json!({ "prompt": "Count", "background": true }));
    session.steer("Hurry").reply("Let me check.").reply("Let me check.").reply("Done.");
    let ended =
        ThreadReport { thread: 1, result: Some(TurnResult::default()), ..Default::default() };
    session.command(Command::Report(Box::new(ended))).reply("Done.");
    session.call("update_goal", json!({ "status": "completed" })).reply("Done.");
    assert_eq!(
        session.topics()[2..],
        ["follow_up", "threads", "goal_continuation", "schema_retry"]
    );
}

#[test]
fn an_answer_passes_the_schema_completion_hooks_the_outcome_output_hooks_and_guardrails() {
    let mut session = Scenario::new(Agent {
        output_schema_json: SCHEMA.into(),
        hooks: hook(&[HookPoint::Output, HookPoint::Completion]),
        output_guardrails: guardrail("2", Some("3")),
        ..Default::default()
    });
    assert_eq!(session.send_with("Count", graded()).reply("One").count(Kind::HookCalled), 0);
    assert_eq!(session.reply("1").count(Kind::EvaluationStarted), 0);
    session
        .hook_allows(HookPoint::Completion, None)
        .reply_to_side_call(r#"{"verdict":"satisfied"}"#);
    session.hook_allows(HookPoint::Output, Some("2")).assert_completed("3");
}

#[test]
fn an_answer_must_still_fit_its_schema_after_it_is_rewritten() {
    let output_guardrails = guardrail("1", Some("one"));
    let agent =
        Agent { output_schema_json: SCHEMA.into(), output_guardrails, ..Default::default() };
    let result = Scenario::new(agent).send("Count").reply("1").turn_result();
    assert_eq!((result.stop_reason(), &*result.output), (StopReason::InvalidOutput, ""));
}

#[test]
fn feedback_on_an_answer_that_a_guardrail_would_block_is_for_the_model_alone() {
    let output_guardrails = guardrail("secret", None);
    let mut session = Scenario::new(Agent { output_guardrails, ..Default::default() });
    session.send_with("Tell me", graded()).reply("The secret");
    session.reply_to_side_call(r#"{"verdict":"needs_revision","feedback":"A paraphrase."}"#);
    assert_eq!(session.last_sent(1), ["berth: [The work needs revising. A paraphrase.]"]);
    assert!(!session.can_clients_read("paraphrase"));
}

#[test]
fn a_held_answer_does_not_leak_through_a_goals_note_a_summary_or_a_candidate_skill() {
    let output_guardrails = guardrail(r"hunter\d", Some("[password]"));
    let mut session =
        Scenario::new(Agent { output_guardrails, learn_skills: true, ..agent_with(&["bash"]) });
    session.set_goal(GoalBudget::default()).send("Start").call_bash("make").tool_returns("ok");
    session
        .call("update_goal", json!({ "status": "completed", "note": "hunter2" }))
        .reply("hunter2");
    assert!(!session.side_prompt().1.contains("hunter2"));
    session.fail_side_call(ModelFailure::Permanent, "bad key");
    session.command(Command::Compact(CompactionRequested::default())).reply_to_side_call("hunter2");
    assert_eq!(session.last(Kind::GoalChanged).goal.unwrap().note, "[password]");
    assert!(!session.can_clients_read("hunter2"));
}

#[test]
fn a_goal_does_not_prolong_a_round() {
    let mut session = Scenario::new(Agent::default());
    session.set_goal(GoalBudget::default()).send_with("Speak", monologue());
    session.reply("Tea").assert_completed("Tea");
}

#[test]
fn a_subagent_gets_no_more_tokens_than_the_goal_has_left() {
    let mut session = Scenario::new(agent_with(&["spawn_agent"]));
    session
        .set_goal(GoalBudget { max_total_tokens: Some(500), ..Default::default() })
        .send("Start");
    session.reply_with(vec![tool_call("spawn_agent", json!({ "prompt": "Count" }))], tokens(100));
    assert_eq!(session.last(Kind::ThreadStarted).limits.unwrap().max_total_tokens, Some(400));
}

#[test]
fn a_summary_right_after_a_turn_does_not_empty_the_transcript_that_is_learned_from() {
    let mut session = Scenario::new(Agent { learn_skills: true, ..agent_with(&["bash"]) });
    session.send("Build").call_bash("a").tool_returns("").call_bash("b").tool_returns("");
    session.reply("Built.").command(Command::Compact(CompactionRequested::default()));
    let (summary, _) = session.effects(Kind::SideCallStarted).pop().unwrap();
    let reply = ModelCallFinished { content: vec![text("It was built.")], ..Default::default() };
    session.finish_effect(summary, EffectResult::Replied(reply));
    assert_eq!(session.count(Kind::ContextCompacted), 1);
    let asked = session.state().side_prompt(SideCallPurpose::Skill);
    assert!(crate::text_of(&asked.messages[0].content).contains("user: Build"));
}
