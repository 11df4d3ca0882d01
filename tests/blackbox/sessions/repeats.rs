//! Tests idempotency. A repeated request gets the first response, and a different request with the
//! same id is refused.

use berth_api::v1::vault_service_client::VaultServiceClient;
use berth_api::v1::*;
use berth_tests::model::Model;
use berth_tests::{Launch, Postgres, Service, reason};

use super::{Chat, obey};
use crate::operating::database::sql;

const REUSED: &str = "REQUEST_ID_REUSED";
const KEYS: [&str; 2] = [
    "AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=",
    "AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgI=",
];

async fn start(flags: impl FnOnce(Launch) -> Launch) -> (Service, Chat, Model) {
    let model = Model::start(obey).await;
    let berth = flags(Launch::orchestrator_alone().model(&model)).start().await;
    let chat = Chat::new(&berth, "a");
    (berth, chat, model)
}

async fn assert_one_task_for_each_id(chat: &Chat, model: &Model) {
    let first = chat.run_as("r", "One").await.unwrap();
    assert_eq!(reason(chat.run_as("r", "Two").await), REUSED);
    assert_eq!(reason(chat.try_send("r", "Two", Delivery::NextTurn).await), REUSED);
    let same = RunTaskRequest { request_id: "r".into(), task: "One".into(), ..Default::default() };
    let file = Attachment { name: "a".into(), data: "a".into() };
    let options = TurnOptions { output_schema_json: "{}".into(), ..Default::default() };
    let settings = ModelSettings { max_output_tokens: Some(9), ..Default::default() };
    for other in [
        RunTaskRequest { attachments: vec![file], ..same.clone() },
        RunTaskRequest { options: Some(options), ..same.clone() },
        RunTaskRequest { model: Some(settings), ..same.clone() },
    ] {
        assert_eq!(reason(chat.run_with(other).await), REUSED);
    }

    for task in ["One", ""] {
        assert_eq!(chat.run_as("r", task).await.unwrap(), first);
        let message = chat.try_send("r", task, Delivery::NextTurn).await.unwrap();
        assert_eq!((message.state(), message.turn), (MessageState::Delivered, 1));
    }
    assert!(chat.run_as("new", "").await.unwrap_err().message().starts_with("task"));
    let blank = chat.try_send("new", "", Delivery::NextTurn).await;
    assert!(blank.unwrap_err().message().starts_with("text"));

    let (one, two) = tokio::join!(chat.run_as("race", "One"), chat.run_as("race", "Two"));
    let (won, task, lost) = if one.is_ok() { (one, "One", two) } else { (two, "Two", one) };
    assert_eq!((&*won.unwrap().output, &*reason(lost)), (task, REUSED));
    assert_eq!(model.requests().len(), 2);
}

#[tokio::test]
async fn a_different_task_with_a_used_id_is_refused_and_not_queued_on_sqlite() {
    let (_berth, chat, model) = start(|launch| launch).await;
    assert_one_task_for_each_id(&chat, &model).await;
}

#[tokio::test]
async fn a_different_task_with_a_used_id_is_refused_and_not_queued_on_postgres_with_no_vault_key() {
    let postgres = Postgres::start().await;
    let (_berth, chat, model) = start(|launch| launch.flag("database", postgres.url())).await;
    assert_one_task_for_each_id(&chat, &model).await;
}

#[tokio::test]
async fn a_repeat_is_recognised_after_the_vault_the_key_and_the_defaults_have_changed() {
    let (mut berth, chat, _model) = start(|launch| launch.flag("vault-key", KEYS[0])).await;
    let mut vaults = VaultServiceClient::new(berth.channel());
    vaults
        .create_vault(CreateVaultRequest { vault_id: "v".into(), ..Default::default() })
        .await
        .unwrap();
    let mut set = async |value: &str| {
        let (vault_id, name, value) = ("v".into(), "WORD".into(), value.into());
        let secret = SetSecretRequest { vault_id, name, value, ..Default::default() };
        vaults.set_secret(secret).await.unwrap();
    };
    set("open-sesame").await;
    let request = RunTaskRequest {
        request_id: "r".into(),
        task: "Say open-sesame, then abracadabra".into(),
        vault_ids: vec!["v".into()],
        ..Default::default()
    };
    let first = chat.run_with(request.clone()).await.unwrap();
    set("abracadabra").await;

    berth.set_flag("context-window", 50_000);
    berth.set_flag("vault-key", format!("{},{}", KEYS[1], KEYS[0]));
    berth.restart().await;
    assert_eq!(chat.run_with(request.clone()).await.unwrap(), first);
    berth.set_flag("vault-key", KEYS[1]);
    berth.restart().await;
    let guess = async || chat.run_as("r", "Say open-barley, then abracadabra").await;
    assert_eq!(reason(guess().await), REUSED);

    // Without the vault key, the database does not reveal whether a guess at the secret is right.
    berth.set_flag("vault-key", KEYS[0]);
    berth.restart().await;
    assert_eq!(guess().await.unwrap(), first);

    // Store the request as the first release did.
    sql(&berth.data_dir().join("berth.db"), "UPDATE inbox SET fingerprint = ''");
    assert_eq!(chat.run_with(request).await.unwrap(), first);
}

#[tokio::test]
async fn other_calls_also_refuse_a_different_request_with_a_used_id() {
    let (berth, chat, _model) = start(|launch| launch).await;
    chat.ask("One").await;
    chat.ask("Two").await;
    let ids = || (chat.id.clone(), "r".to_owned());
    let call = async |method: &str, n: i32| {
        let ((session_id, request_id), mut client) = (ids(), berth.sessions());
        match method {
            "fork" => {
                let request = ForkSessionRequest {
                    session_id,
                    request_id,
                    turn: Some(n),
                    ..Default::default()
                };
                client.fork_session(request).await.map(drop)
            }
            "rewind" => {
                let request =
                    RewindRequest { session_id, request_id, turn: Some(n), ..Default::default() };
                client.rewind(request).await.map(drop)
            }
            "interrupt" => client
                .interrupt(InterruptRequest { session_id, request_id, turn: n })
                .await
                .map(drop),
            "compact" => {
                let request =
                    CompactRequest { session_id, request_id, instructions: n.to_string() };
                client.compact(request).await.map(drop)
            }
            "approval" => {
                let (call_id, approve, reason) = ("c".into(), n == 1, String::new());
                let request =
                    ResolveApprovalRequest { session_id, request_id, call_id, approve, reason };
                client.resolve_approval(request).await.map(drop)
            }
            "result" => {
                let (call_id, text, is_error) = ("c".into(), n.to_string(), false);
                let request =
                    SubmitToolResultRequest { session_id, request_id, call_id, text, is_error };
                client.submit_tool_result(request).await.map(drop)
            }
            _ => {
                let request = SetGoalRequest {
                    session_id,
                    request_id,
                    objective: n.to_string(),
                    budget: None,
                };
                client.set_goal(request).await.map(drop)
            }
        }
    };
    for method in ["fork", "rewind", "interrupt", "compact", "approval", "result", "goal"] {
        let first = call(method, 1).await.map_err(|refusal| refusal.code());
        assert_eq!(reason(call(method, 2).await), REUSED, "{method}");
        assert_eq!(call(method, 1).await.map_err(|refusal| refusal.code()), first, "{method}");
    }

    let create = async |user_id: &str| {
        let (request_id, user_id) = ("r".into(), user_id.into());
        let request = CreateSessionRequest { request_id, user_id, ..Default::default() };
        berth.sessions().create_session(request).await
    };
    create("ann").await.unwrap();
    assert_eq!(reason(create("bob").await), "SESSION_PINNED");
}
