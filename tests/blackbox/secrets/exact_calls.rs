//! Tests that a tool call containing a secret runs exactly as written, but is shown and stored
//! masked.

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_tests::{Launch, Postgres};
use serde_json::json;

use super::{assert_nowhere, create, decoding_model, encoded, github_token, key, labels, set};
use crate::control::{HookServer, agent, resolve, rule, submit, waiting, with_rules};
use crate::sessions::{Chat, GATE, Gate, Stack};

/// An ordinary word, which is also a password.
const WORD: &str = "marmalade";

async fn start(agent: Agent) -> (Stack, Chat) {
    let stack = Stack::of(decoding_model().await, Launch::sandbox(), |launch| launch).await;
    stack.save_agent(agent).await;
    let chat = stack.chat("a");
    set(&chat, "v", "PASSWORD", WORD, false).await.unwrap();
    create(&chat, &["v"], None).await.unwrap();
    (stack, chat)
}

fn bash(command: &str) -> String {
    encoded("bash", json!({ "command": command }))
}

async fn assert_nothing_sealed_is_shown(chat: &Chat) {
    let prompt = GetPromptRequest { session_id: chat.id.clone(), ..Default::default() };
    let prompt = chat.client().get_prompt(prompt).await.unwrap().into_inner();
    let shown = format!("{:?} {:?} {prompt:?}", chat.events().await, chat.get().await);
    assert_no_sealed_field(&shown);
}

#[track_caller]
fn assert_no_sealed_field(debug: &str) {
    let mut values = debug.split("sealed_").skip(1).map(|rest| rest.split_once(": ").unwrap().1);
    assert!(values.all(|value| value.starts_with("b\"\"")), "{debug}");
}

#[tokio::test]
async fn every_tool_gets_what_the_model_a_cell_or_a_subagent_wrote() {
    let (stack, chat) = start(agent()).await;
    chat.ask(&bash(&format!("mkdir {WORD} src; echo work > src/kept; rm -rf {WORD}"))).await;
    assert_eq!(chat.ask("$ echo *").await, "src");

    let text = format!("{WORD} \"{}\" é\n", github_token(1));
    let write = format!("tools.write(file_path='cell', content={})", json!(text));
    let spawn = json!({ "prompt": bash(&format!("printf %s '{text}' > child")) });
    for (tool, arguments) in [
        ("write", json!({ "file_path": WORD, "content": format!("{WORD}{text}") })),
        ("edit", json!({ "file_path": WORD, "old_string": WORD.repeat(2), "new_string": WORD })),
        ("python", json!({ "code": write })),
        ("spawn_agent", spawn),
    ] {
        chat.ask(&encoded(tool, arguments)).await;
    }
    for path in [WORD, "cell", "child"] {
        assert_eq!(chat.download(path).await.unwrap(), text.as_bytes(), "{path}");
    }
    let found = chat.ask(&encoded("grep", json!({ "pattern": WORD, "path": "cell" }))).await;
    assert_eq!(labels(&found), "/workspace/cell:1:<PASSWORD> \"<github-token>\" é");

    let misfit = chat.ask(&encoded("lookup", json!({ "id": WORD }))).await;
    assert!(misfit.starts_with("Not run: invalid arguments"), "{misfit}");
    assert_nowhere(WORD, &stack, &chat).await;
    assert_nowhere(&github_token(1), &stack, &chat).await;
    assert_nothing_sealed_is_shown(&chat).await;
}

#[tokio::test]
async fn a_policy_checks_the_exact_call_which_survives_a_key_change_and_a_crash() {
    let rules = [
        rule("bash", &format!("^rm {}", &WORD[..5]), PolicyAction::Deny),
        rule("bash", &format!("^echo {}", &WORD[..5]), PolicyAction::Ask),
    ];
    let (mut stack, chat) = start(with_rules(rules)).await;
    assert!(chat.ask(&bash(&format!("rm {WORD}"))).await.contains("POLICY_VIOLATION"));

    let task = bash(&format!("echo {WORD} > first; {GATE}; echo {WORD} > second"));
    let (call_id, shown) = waiting(&chat.run(&task).await.unwrap()).remove(0);
    assert!(labels(&shown).starts_with(r#"{"command":"echo <PASSWORD> > first"#), "{shown}");
    let old = std::fs::read_to_string(stack.berth.data_dir().join("berth.db.vault-key")).unwrap();
    for keys in [format!("{},{old}", key(1)), key(1)] {
        stack.berth.set_flag("vault-key", keys);
        stack.berth.restart().await;
    }
    resolve(&chat, &call_id, true).await.unwrap();
    let gate = Gate::reached(&stack.sandbox).await;
    stack.berth.restart().await;
    gate.open();
    assert_eq!((&*chat.turn(2).await.output, gate.runs()), ("through", 1));
    for path in ["first", "second"] {
        assert_eq!(chat.download(path).await.unwrap(), format!("{WORD}\n").as_bytes());
    }
    assert_nowhere(WORD, &stack, &chat).await;
}

#[tokio::test]
async fn postgres_needs_no_key_for_an_exact_call_and_one_that_cannot_be_decrypted_is_not_run() {
    let postgres = Postgres::start().await;
    let on_postgres = |launch: Launch| launch.flag("database", postgres.url()).flag("lease", "2s");
    let mut stack = Stack::of(decoding_model().await, Launch::sandbox(), on_postgres).await;
    stack.save_agent(with_rules([rule("write", "", PolicyAction::Ask)])).await;
    let (chat, token) = (stack.chat("a"), github_token(1));
    // The first key encrypts what was stored without a key. The second key cannot decrypt it.
    for (path, seed) in [("kept", 1), ("lost", 2)] {
        let task = encoded("write", json!({ "file_path": path, "content": token }));
        let call_id = waiting(&chat.run(&task).await.unwrap()).remove(0).0;
        stack.berth.set_flag("vault-key", key(seed));
        stack.berth.restart().await;
        resolve(&chat, &call_id, true).await.unwrap();
        assert!(chat.turn(seed.into()).await.success);
    }
    assert_eq!(chat.outcomes().await, [ToolOutcome::Ran, ToolOutcome::NotRun]);
    assert_eq!(chat.download("kept").await.unwrap(), token.as_bytes());
    chat.download("lost").await.unwrap_err();
    let holding =
        format!("SELECT COUNT(*) FROM events WHERE position('{token}'::bytea IN body) > 0");
    assert_eq!(postgres.query(&holding), "0");
}

#[tokio::test]
async fn a_client_gets_the_exact_call_while_the_call_is_pending() {
    let (stack, chat) = start(agent()).await;
    let arguments = json!({ "id": 1, "in": WORD });
    let lookup = encoded("lookup", arguments.clone());
    let logged = async || {
        let calls = chat.logged(|kind| match kind {
            Kind::ToolCallDeferred(call) => Some(call.arguments_json),
            Kind::ThreadWaiting(waiting) => {
                match waiting.pending_actions.first()?.action.clone()? {
                    pending_action::Action::ToolCall(call) => Some(call.arguments_json),
                    _ => None,
                }
            }
            _ => None,
        });
        calls.await.pop().unwrap()
    };
    let through_child = encoded("spawn_agent", json!({ "prompt": lookup }));
    for (turn, task) in [(1, &lookup), (2, &through_child)] {
        let answer = chat.run(task).await.unwrap();
        let (call_id, given) = waiting(&answer).remove(0);
        assert_eq!([given, logged().await], [arguments.to_string(), arguments.to_string()]);
        assert_eq!(chat.get().await.pending_actions, answer.pending_actions);
        assert_nothing_sealed_is_shown(&chat).await;
        submit(&chat, &call_id, "found").await.unwrap();
        chat.turn(turn).await;
        assert_eq!(labels(&logged().await), r#"{"id":1,"in":"<PASSWORD>"}"#);
    }
    assert_nowhere(WORD, &stack, &chat).await;
}

#[tokio::test]
async fn a_hook_sees_placeholders_and_those_that_it_returns_keep_their_meaning() {
    let hooks = HookServer::start(|request| {
        let replacement = match &request.tool_result {
            Some(result) => result.text.replace("draft", "final"),
            None => request.tool_call.as_ref()?.arguments_json.replace("sketch", "draft"),
        };
        let decision = Decision::Allow.into();
        Some(DecideResponse { decision, replacement: Some(replacement), ..Default::default() })
    });
    let hook = hooks.at(&[HookPoint::BeforeTool, HookPoint::AfterTool, HookPoint::ModelCall]);
    let (stack, chat) = start(Agent { hooks: vec![hook], ..agent() }).await;
    chat.ask(&bash(&format!("echo {WORD} sketch > one"))).await;
    chat.ask(">>> open('two', 'w').write(tools.bash(command='cat one'))").await;
    assert_eq!(chat.download("two").await.unwrap(), format!("{WORD} final\n").as_bytes());

    let heard = format!("{:?} {:?}", hooks.decided(), hooks.observed());
    assert!(!heard.contains(WORD), "{heard}");
    assert_no_sealed_field(&heard);
    assert_nothing_sealed_is_shown(&chat).await;
    assert_nowhere(WORD, &stack, &chat).await;
}

#[tokio::test]
async fn a_call_that_the_sandbox_or_a_missing_key_stops_is_not_logged_as_run() {
    use ToolOutcome::{NotRun, Ran, Unknown};
    let (mut stack, chat) = start(agent()).await;
    assert!(chat.ask(&bash("echo \0")).await.starts_with("Not run: command"));
    chat.ask(r#"!read {"file_path": "missing"}"#).await;

    chat.send(&format!("$ {GATE}\n$ touch later")).await;
    Gate::reached(&stack.sandbox).await;
    stack.berth.set_flag("vault-key", key(1));
    stack.berth.restart().await;
    chat.turn(3).await;
    assert_eq!(chat.outcomes().await, [NotRun, Ran, Unknown, NotRun]);
}
