//! Tests hooks against a real `HookService`.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use berth_api::v1::HookPoint::*;
use berth_api::v1::event::Kind;
use berth_api::v1::stream_events_response::Update;
use berth_api::v1::*;
use berth_shared::{duration, status};
use berth_tests::model::Reply;
use berth_tests::{Port, WAIT_TIMEOUT, eventually};

use super::{HookServer, agent, resolve, rule, submit, visible, waiting, with_rules};
use crate::sessions::Stack;

fn say(decision: Decision, reason: &str, replacement: Option<&str>) -> Option<DecideResponse> {
    Some(DecideResponse {
        decision: decision.into(),
        reason: reason.into(),
        replacement: replacement.map(Into::into),
    })
}

#[tokio::test]
async fn hooks_rewrite_at_each_point_and_are_not_asked_again_after_a_crash() {
    let hooks = HookServer::start(|request| match request.point() {
        Input => say(Decision::Allow, "", Some(r#"!lookup {"id":1}"#)),
        BeforeTool => say(Decision::Ask, "check this", Some(r#"{"id":2}"#)),
        AfterTool => say(Decision::Allow, "", Some("scrubbed")),
        _ => say(Decision::Allow, "", Some(&request.text.to_uppercase())),
    });
    let mut stack = Stack::start().await;
    stack
        .save_agent(Agent {
            hooks: vec![hooks.at(&[Input, BeforeTool, AfterTool, Output])],
            ..agent()
        })
        .await;
    let chat = stack.chat("s");
    let (call_id, arguments) = waiting(&chat.run_as("r", "go").await.unwrap()).remove(0);
    assert_eq!(arguments, r#"{"id":2}"#);
    stack.berth.restart().await;
    resolve(&chat, &call_id, true).await.unwrap();
    submit(&chat, &call_id, "a raw record").await.unwrap();

    assert_eq!(chat.run_as("r", "go").await.unwrap().output, "SCRUBBED");
    let decided = hooks.decided();
    assert_eq!(
        Vec::from_iter(decided.iter().map(DecideRequest::point)),
        [Input, BeforeTool, AfterTool, Output]
    );
    assert_eq!(decided[2].tool_result.as_ref().unwrap().text, "a raw record");
    assert!(!visible(&chat).await.contains("a raw record"));
}

#[tokio::test]
async fn a_deciding_hook_that_does_not_answer_denies() {
    let hooks = HookServer::start(|_| None);
    let stack = Stack::start().await;
    let run = async |point: HookPoint, task: &str| {
        let hook = Hook {
            timeout: Some(duration::to_proto(Duration::from_millis(100))),
            ..hooks.at(&[point])
        };
        stack.save_agent(Agent { hooks: vec![hook], ..agent() }).await;
        stack.chat(point.as_str_name()).run(task).await
    };
    assert_eq!(status::reason(&run(Input, "hi").await.unwrap_err()).unwrap(), "POLICY_VIOLATION");
    let output = run(BeforeTool, "$ true").await.unwrap().output;
    assert!(
        output.starts_with(r#"Not run (POLICY_VIOLATION): the hook "test" gave no answer"#),
        "{output}"
    );
    let output = run(AfterTool, "$ echo $((6*7))x").await.unwrap().output;
    assert!(output.contains("withheld") && !output.contains("42x"), "{output}");
    for point in [Output, Completion] {
        assert_eq!(run(point, "hi").await.unwrap().stop_reason(), StopReason::PolicyViolation);
    }
}

#[tokio::test]
async fn a_completion_gate_sends_the_model_back_and_a_failing_observer_is_only_recorded() {
    let hooks = HookServer::start(|request| match request.text.as_str() {
        "done" => say(Decision::Deny, "add tests", None),
        _ => say(Decision::Allow, "", None),
    });
    let stack = Stack::replying([Reply::text("done"), Reply::text("done, with tests")]).await;
    stack
        .save_agent(Agent { hooks: vec![hooks.at(&[Completion, ModelCall, TurnEnded])], ..agent() })
        .await;
    let chat = stack.chat("s");
    assert_eq!(chat.ask("go").await, "done, with tests");
    assert!(stack.model.last_request().last_user_text().contains("add tests"));

    let failed = |kind| {
        matches!(kind, Kind::HookAnswered(answer) if answer.error.contains("out of ink"))
            .then_some(())
    };
    eventually("three observations", async || (chat.logged(failed).await.len() == 3).then_some(()))
        .await;
    let kinds = Vec::from_iter(hooks.observed().into_iter().filter_map(|event| event.kind));
    assert!(matches!(
        kinds[..],
        [Kind::ModelCallFinished(_), Kind::ModelCallFinished(_), Kind::TurnEnded(_)]
    ));
}

#[tokio::test]
async fn a_decision_interrupted_by_a_crash_is_requested_again_with_the_same_id() {
    static ASKED: AtomicBool = AtomicBool::new(false);
    let hooks =
        HookServer::start(|_| say(Decision::Allow, "", None).filter(|_| ASKED.swap(true, SeqCst)));
    let mut stack = Stack::with(|launch| launch.flag("lease", "2s")).await;
    let timeout = Some(duration::to_proto(WAIT_TIMEOUT));
    stack
        .save_agent(Agent { hooks: vec![Hook { timeout, ..hooks.at(&[Output]) }], ..agent() })
        .await;
    let chat = stack.chat("s").create().await;
    chat.send("hello").await;
    eventually("the hook to be asked", async || ASKED.load(SeqCst).then_some(())).await;
    stack.berth.restart().await;
    assert_eq!(chat.turn(1).await.output, "hello");
    let [first, second] = &hooks.decided()[..] else { panic!("{:?}", hooks.decided()) };
    assert_eq!(first, second);
    let caller = first.caller.clone().unwrap();
    assert_eq!([caller.tenant, caller.session_id], ["default", "s"]);
}

#[tokio::test]
async fn hooks_run_in_order_and_the_policy_checks_their_rewrites_even_in_a_cell() {
    let doubling = HookServer::start(|request| {
        let arguments = &request.tool_call.as_ref()?.arguments_json;
        say(Decision::Allow, "", Some(&arguments.replace('x', "xx")))
    });
    let stack = Stack::start().await;
    let named =
        |name: &str| Hook { name: name.into(), tool: "ba*".into(), ..doubling.at(&[BeforeTool]) };
    let (hooks, rules) =
        (vec![named("first"), named("second")], [rule("bash", "x{8}", PolicyAction::Deny)]);
    stack.save_agent(Agent { hooks, ..with_rules(rules) }).await;
    let chat = stack.chat("s");
    assert_eq!(chat.ask(">>> print(tools.bash(command='echo x'))").await, "xxxx");
    assert_eq!(chat.ask("$ echo xx").await, "Not run (POLICY_VIOLATION): house rule");
    assert!(doubling.decided().iter().all(|it| it.tool_call.as_ref().unwrap().name == "bash"));
}

#[tokio::test]
async fn a_hook_that_is_down_withholds_a_result_from_watchers_too() {
    let (stack, closed) = (Stack::start().await, Port::reserve());
    let url = format!("http://{}", closed.address());
    let hook =
        Hook { name: "down".into(), url, points: vec![AfterTool.into()], ..Default::default() };
    stack.save_agent(Agent { hooks: vec![hook], ..agent() }).await;
    let chat = stack.chat("s").create().await;
    let mut watcher = chat.watch(0).await;
    assert!(chat.ask("$ echo answer=$((6*7))").await.contains("withheld"));
    loop {
        let update = watcher.next().await.unwrap();
        assert!(!format!("{update:?}").contains("answer=42"), "{update:?}");
        if matches!(update, Update::Event(Event { kind: Some(Kind::TurnEnded(_)), .. })) {
            break;
        }
    }
}
