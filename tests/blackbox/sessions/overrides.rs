//! Tests what a session may be created with and changed to: its own agent, and its first messages.

use berth_api::v1::event::Kind;
use berth_api::v1::mcp_server::Transport;
use berth_api::v1::*;
use berth_shared::status;
use berth_tests::{eventually, reason};

use super::{Stack, create_key};

fn guardrail(pattern: &str, replacement: Option<&str>) -> Guardrail {
    Guardrail {
        pattern: pattern.into(),
        replacement: replacement.map(Into::into),
        reason: "no".into(),
    }
}

fn server(url: &str) -> McpServer {
    let transport = Some(Transport::Url(url.into()));
    McpServer {
        name: "crm".into(),
        transport,
        default_requires_approval: true,
        ..Default::default()
    }
}

fn switched(name: &str, enabled: bool) -> ToolOverride {
    ToolOverride { name: name.into(), enabled: Some(enabled), ..Default::default() }
}

fn rule(tool: &str, action: PolicyAction) -> PolicyRule {
    PolicyRule { tool: tool.into(), action: action.into(), ..Default::default() }
}

fn guarded() -> Agent {
    let pinned_arguments_json = r#"{"timeout_ms": 1000}"#.into();
    let pinned = ToolOverride { name: "bash".into(), pinned_arguments_json, ..Default::default() };
    let approved = ToolOverride { requires_approval: Some(true), ..switched("edit", true) };
    let overrides =
        vec![pinned, switched("write", false), switched("crm__files.delete", false), approved];
    let rules = vec![rule("read", PolicyAction::Allow), rule("python", PolicyAction::Deny)];
    let policy = Policy { default_action: PolicyAction::Ask.into(), rules };
    Agent {
        agent_id: "default".into(),
        toolset: Some(Toolset { overrides, ..Default::default() }),
        mcp_servers: vec![server("https://crm.invalid")],
        policies: [("default".into(), policy)].into(),
        input_guardrails: vec![guardrail("forbidden", None), guardrail("rude", Some("kind"))],
        ..Default::default()
    }
}

fn overrides(agent: &mut Agent) -> &mut Vec<ToolOverride> {
    &mut agent.toolset.as_mut().unwrap().overrides
}

fn policy(agent: &mut Agent) -> &mut Policy {
    agent.policies.get_mut("default").unwrap()
}

type Change = fn(&mut Agent);

/// Each with a word of its refusal.
const WIDER: &[(&str, Change)] = &[
    ("crm", |it| it.mcp_servers = vec![server("https://other.invalid")]),
    ("write", |it| drop(overrides(it).remove(1))),
    ("crm", |it| it.mcp_servers[0].default_requires_approval = false),
    ("crm__files.delete", |it| drop(overrides(it).remove(2))),
    ("crm__files_delete", |it| overrides(it).push(switched("crm__files_delete", true))),
    ("edit", |it| overrides(it)[3].requires_approval = None),
    ("ask_user", |it| overrides(it).push(switched("ask_user", true))),
    ("bash", |it| overrides(it)[0].pinned_arguments_json.clear()),
    ("policy", |it| it.policies.clear()),
    ("policy", |it| policy(it).default_action = 0),
    ("policy", |it| drop(policy(it).rules.pop())),
    ("policy", |it| policy(it).rules.push(rule("bash", PolicyAction::Allow))),
    ("lax", |it| drop(it.policies.insert("lax".into(), Policy::default()))),
];

const NARROWER: &[Change] = &[
    |it| overrides(it).push(switched("grep", false)),
    |it| policy(it).rules[0] = rule("read", PolicyAction::Deny),
    |it| it.client_tools.push(ClientTool { name: "lookup".into(), ..Default::default() }),
    |it| it.toolset.as_mut().unwrap().default_requires_approval = Some(true),
    |it| (it.toolset, it.mcp_servers) = Default::default(),
];

#[tokio::test]
async fn only_an_admin_gives_a_session_more_rights_than_its_agent_has() {
    let stack = Stack::start().await;
    let saved = stack.save_agent(guarded()).await;
    let [admin, runner] = ["admin", "run"].map(|role| create_key(&stack.berth, "default", role));
    let changed = |change: Change| {
        let mut agent = saved.clone();
        change(&mut agent);
        Some(agent)
    };
    let create = async |key: &str, change: Change| {
        let request = CreateSessionRequest { agent: changed(change), ..Default::default() };
        let created = stack.chat("").with_key(key).client().create_session(request).await;
        created.map(|it| it.into_inner().session.unwrap())
    };
    let update = async |key: &str, change: Change| {
        let session_id = create(key, |_| {}).await.unwrap().session_id;
        let request =
            UpdateSessionRequest { session_id, agent: changed(change), ..Default::default() };
        let updated = stack.chat("").with_key(key).client().update_session(request).await;
        updated.map(|it| it.into_inner().session.unwrap())
    };

    for &(word, change) in WIDER {
        for refused in [create(&runner, change).await, update(&runner, change).await] {
            let refusal = refused.expect_err(word);
            assert_eq!(status::reason(&refusal).as_deref(), Some("ROLE_TOO_LOW"), "{refusal}");
            assert!(refusal.message().contains(word), "{refusal}");
        }
        assert_eq!(update(&admin, change).await.unwrap().agent, changed(change));
    }
    for &change in NARROWER {
        assert_eq!(create(&runner, change).await.unwrap().agent, changed(change));
        assert_eq!(update(&runner, change).await.unwrap().agent, changed(change));
    }

    let unguarded: Change = |it| it.input_guardrails.clear();
    assert_eq!(reason(create(&runner, unguarded).await), "ROLE_TOO_LOW");
    assert_eq!(create(&admin, unguarded).await.unwrap().agent, changed(unguarded));
    let refusal = update(&admin, unguarded).await.unwrap_err();
    assert_eq!(status::field(&refusal).as_deref(), Some("agent"));

    let prompted = create(&runner, |it| it.system_prompt = "Be rude".into()).await.unwrap();
    assert_eq!(prompted.agent.unwrap().system_prompt, "Be kind");
    let retitle = async |title: &str| {
        let (session_id, title) = (prompted.session_id.clone(), Some(title.into()));
        let request = UpdateSessionRequest { session_id, title, ..Default::default() };
        stack.chat("").with_key(&runner).client().update_session(request).await
    };
    assert_eq!(
        retitle("A rude one").await.unwrap().into_inner().session.unwrap().title,
        "A kind one"
    );
    assert_eq!(reason(retitle("forbidden").await), "POLICY_VIOLATION");
}

#[tokio::test]
async fn initial_messages_are_checked_first_and_a_retry_stores_only_what_is_missing() {
    let mut stack = Stack::start().await;
    let input_guardrails = vec![guardrail("forbidden", None)];
    stack
        .save_agent(Agent { agent_id: "default".into(), input_guardrails, ..Default::default() })
        .await;
    let chat = stack.chat("started");
    let create = async |texts: &[&str]| {
        let message =
            |text: &&str| SendMessageRequest { text: (*text).into(), ..Default::default() };
        let request = CreateSessionRequest {
            session_id: chat.id.clone(),
            request_id: "once".into(),
            initial_messages: texts.iter().map(message).collect(),
            ..Default::default()
        };
        chat.client().create_session(request).await
    };
    let refusal = create(&["One", " "]).await.unwrap_err();
    assert_eq!(status::field(&refusal).as_deref(), Some("initial_messages[1].text"));
    assert_eq!(reason(create(&["One", "forbidden"]).await), "POLICY_VIOLATION");
    assert_eq!(reason(chat.try_get().await), "SESSION_NOT_FOUND");

    // This leaves what a crash after the first message would.
    create(&["One"]).await.unwrap();
    stack.berth.restart().await;
    let (first, second) = tokio::join!(create(&["One", "Two"]), create(&["One", "Two"]));
    first.and(second).unwrap();
    assert_eq!(reason(create(&["Other"]).await), "REQUEST_ID_REUSED");

    let is_idle = async || (chat.get().await.state() == SessionState::Idle).then_some(());
    eventually("both turns to end", is_idle).await;
    let request = ListEventsRequest { session_id: chat.id.clone(), ..Default::default() };
    let events = chat.client().list_events(request).await.unwrap().into_inner().events;
    let outputs = events.into_iter().filter_map(|event| match event.kind? {
        Kind::TurnEnded(result) => Some(result.output),
        _ => None,
    });
    assert_eq!(Vec::from_iter(outputs), ["One", "Two"]);
}
