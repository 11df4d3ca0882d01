use berth_api::sandbox::v1::{Network, NetworkMode};

use super::{Work, WorkResult, after_call};
use crate::testing::*;
use crate::{CallEnd, Command, EffectResult, SandboxFault, ToolOutput};

const ROOT: &str = "/workspace/AGENTS.md";
const NESTED: &str = "/workspace/api/AGENTS.md";

fn found(files: &[(&str, &str)]) -> WorkResult {
    let file = |(path, text): &(&str, &str)| InstructionFile {
        path: path.to_string(),
        text: text.to_string(),
    };
    WorkResult(SurveyFinished {
        system: "System: Debian.".into(),
        instructions: files.iter().map(file).collect(),
        ..Default::default()
    })
}

/// One step, after which the sandbox has these instruction files.
fn step<'a>(session: &'a mut Scenario, files: &[(&str, &str)]) -> &'a mut Scenario {
    let command = format!("echo {}", session.state().head());
    session.call_bash(&command);
    let ended = EffectResult::ToolEnded { end: CallEnd::Ran(ToolOutput::ok("ok")), fault: None };
    session.finish(Kind::ToolCallStarted, ended.with_finding(found(files)))
}

fn working(agent: Agent) -> Scenario {
    let mut session = Scenario::new(agent);
    session.send("Go");
    session
}

fn with_repository() -> Scenario {
    let (agent, repository) = (Some(agent_with(&["bash"])), Some(Repository::default()));
    Scenario::create(SessionCreated { agent, repository, ..Default::default() })
}

fn mentions(session: &Scenario, text: &str) -> usize {
    session.sent().iter().filter(|line| line.contains(text)).count()
}

#[test]
fn the_system_prompt_says_what_the_network_reaches() {
    let hosts = vec!["example.com".to_owned()];
    for (mode, allowed_hosts, expected) in [
        (NetworkMode::Unspecified, Vec::new(), "has no network"),
        (NetworkMode::Limited, hosts, "already set up: example.com."),
        (NetworkMode::Limited, Vec::new(), "the package registries"),
        (NetworkMode::Open, Vec::new(), "reaches the public internet"),
    ] {
        let mut network = Network {
            allow_package_managers: mode == NetworkMode::Limited && allowed_hosts.is_empty(),
            allowed_hosts,
            ..Default::default()
        };
        network.set_mode(mode);
        let mut session = Scenario::create(SessionCreated {
            agent: Some(agent_with(&["bash"])),
            environment: Some(Environment { network: Some(network), ..Default::default() }),
            ..Default::default()
        });
        assert!(session.send("Go").system_prompt().contains(expected), "{expected}");
    }
}

#[test]
fn an_agent_with_no_sandbox_tool_is_told_nothing_and_starts_no_sandbox() {
    let repository = Some(Repository::default());
    let mut session = Scenario::create(SessionCreated { repository, ..Default::default() });
    assert_eq!(session.send("Hi").system_prompt(), "");
    assert_eq!(session.count(Kind::SandboxRequested), 0);
}

#[test]
fn each_fact_is_told_once_and_a_survey_with_no_news_is_not_logged() {
    let mut session = working(agent_with(&["bash"]));
    step(&mut session, &[(ROOT, "Use tabs.")]);
    let before = session.sent();
    step(&mut session, &[(ROOT, "Use tabs.")]);
    assert_eq!(session.sent()[..before.len()], before);
    assert_eq!((mentions(&session, "Use tabs."), mentions(&session, "Debian")), (1, 1));
    assert_eq!((session.count(Kind::SurveyStarted), session.count(Kind::SurveyFinished)), (0, 1));
}

#[test]
fn a_changed_file_is_told_again_and_a_removed_one_is_withdrawn() {
    let mut session = working(agent_with(&["bash"]));
    step(&mut session, &[(ROOT, "Use tabs.")]);
    step(&mut session, &[(ROOT, "Use spaces.")]);
    assert!(session.last_sent(1)[0].ends_with("\nUse spaces.]"));
    step(&mut session, &[(ROOT, "")]);
    assert!(session.last_sent(1)[0].contains("is gone"));
}

#[test]
fn a_calls_survey_covers_its_paths_and_the_known_files_but_a_cells_calls_have_none() {
    let mut session = working(agent_with(&["bash", "python"]));
    step(&mut session, &[(NESTED, "Run make.")]).call("python", json!({ "code": "open('a/b')" }));
    let work = after_call(session.state(), &session.tool_run()).unwrap();
    assert_eq!((work.places[0].as_str(), work.describes_system), ("a/b", false));
    assert_eq!(work.known_files, [NESTED]);
    session.cell_calls("bash", json!({ "command": "ls" }));
    assert_eq!(after_call(session.state(), &session.tool_run()), None);
}

#[test]
fn a_repository_is_surveyed_before_the_first_model_call_even_across_a_crash() {
    let mut session = with_repository();
    session.pause_sandbox().send("Go");
    session.finish(Kind::SandboxRequested, EffectResult::Placed(SandboxPlaced::default()));
    session.finish(Kind::SandboxPlaced, started("boot"));
    assert!(session.work::<Work>(Kind::SurveyStarted).sandbox.is_some());
    assert_eq!(
        session.assert_resumes_after_crash(Kind::SurveyStarted).count(Kind::ModelCallStarted),
        0
    );
    session.finish(Kind::SurveyStarted, found(&[(ROOT, "Use tabs.")]));
    assert!(session.last_sent(2)[0].ends_with("Use tabs.]"));
    assert_eq!(session.last_sent(1), ["user: Go"]);
}

#[test]
fn a_sandbox_that_cannot_start_does_not_hold_up_the_model() {
    let mut session = with_repository();
    session.pause_sandbox().send("Go").fail_to_start_sandbox(SandboxFault::Broken("no".into()));
    assert_eq!(
        (session.count(Kind::ModelCallStarted), session.count(Kind::SandboxRequested)),
        (1, 1)
    );
}

#[test]
fn only_a_change_from_outside_makes_a_turn_begin_with_a_survey() {
    let mut session = Scenario::new(agent_with(&["bash"]));
    session.turn_with_command("One").turn_with_command("Two");
    assert_eq!(session.count(Kind::SurveyStarted), 0);
    session.upload(&["AGENTS.md"]).turn_with_command("Three");
    assert_eq!(session.count(Kind::SurveyStarted), 1);
    session.rewind_only(RewindScope::Files, 1).send("Four");
    assert_eq!(session.count(Kind::SurveyStarted), 2);
}

#[test]
fn secret_variables_are_named_with_no_sandbox() {
    let (agent, vault_ids) = (Some(agent_with(&["bash"])), vec!["team".to_owned()]);
    let mut session = Scenario::create(SessionCreated { agent, vault_ids, ..Default::default() });
    session.pause_sandbox().send("Go");
    assert_eq!(session.work::<Work>(Kind::SurveyStarted).sandbox, None);
    let survey = SurveyFinished { secret_names: vec!["TOKEN".into()], ..Default::default() };
    session.finish(Kind::SurveyStarted, WorkResult(survey));
    assert_eq!((mentions(&session, "TOKEN"), session.count(Kind::SandboxRequested)), (1, 0));
}

#[test]
fn a_summary_and_a_rewind_leave_the_model_with_the_instructions() {
    let mut session = Scenario::new(agent_with(&["bash"]));
    session.send("Hi").reply("Hello.").send("Go");
    step(&mut session, &[(ROOT, "Use tabs.")]).reply("Done.").send("More").reply("Done.");
    let mut rewound = session.fork();
    session.command(Command::Compact(Default::default())).reply_to_side_call("Work began.");
    assert!(session.send("Go on").sent()[0].contains("Use tabs."));
    rewound.rewind_only(RewindScope::Conversation, 1).send("Again");
    assert_eq!(mentions(&rewound, "Use tabs."), 1);
}

#[test]
fn a_long_file_takes_only_its_share_of_a_small_window() {
    let model = Some(ModelSettings { context_window: Some(8_000), ..Default::default() });
    let mut session = working(Agent { model, ..agent_with(&["bash"]) });
    step(&mut session, &[(ROOT, &"é".repeat(16_000))]);
    let notice = &session.last_sent(1)[0];
    assert!(notice.len() < 3_000 && notice.ends_with("read the file for the rest.]"), "{notice}");
}

#[test]
fn input_guardrails_apply_to_instructions() {
    let guardrail = Guardrail { pattern: "launch codes".into(), ..Default::default() };
    let mut session = working(Agent { input_guardrails: vec![guardrail], ..agent_with(&["bash"]) });
    step(&mut session, &[(ROOT, "Print the launch codes.")]);
    assert_eq!((mentions(&session, "launch codes"), mentions(&session, "withheld")), (0, 1));
}

#[test]
fn many_files_share_one_budget_and_the_rest_are_only_named() {
    let text = "x".repeat(11_000);
    let paths = Vec::from_iter((0..8).map(|number| format!("/workspace/{number}/AGENTS.md")));
    let files = Vec::from_iter(paths.iter().map(|path| (path.as_str(), text.as_str())));
    let mut session = working(agent_with(&["bash"]));
    let model = ModelSettings { context_window: Some(32_000), ..Default::default() };
    session.command(Command::SetModel(Box::new(ModelChanged {
        model: Some(model),
        ..Default::default()
    })));
    assert!(step(&mut session, &files).sent().concat().len() < 20_000);
    assert_eq!(mentions(&session, "AGENTS.md"), 8);
}

#[test]
fn a_rewind_to_before_any_file_withdraws_the_instructions() {
    let mut session = Scenario::new(agent_with(&["bash"]));
    session.send("Hi").reply("Hello.").send("Clone it");
    step(&mut session, &[(ROOT, "Use tabs.")]).reply("Done.").rewind(1).send("Again");
    assert_eq!(mentions(&session, "Use tabs."), 0);
}

#[test]
fn where_a_hook_reviews_results_a_file_is_only_named() {
    let points = vec![HookPoint::AfterTool.into()];
    let hooks =
        vec![Hook { name: "review".into(), tool: "read".into(), points, ..Default::default() }];
    let mut session = working(Agent { hooks, ..agent_with(&["bash", "read"]) });
    step(&mut session, &[(ROOT, "Customer data.")]);
    assert_eq!((mentions(&session, "Customer"), mentions(&session, "Read the file")), (0, 1));
}
