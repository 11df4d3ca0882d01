//! Tests saving schedules, and what becomes of the secrets in them.

use berth_api::sandbox::v1::{Network, NetworkMode};
use berth_api::v1::agent_service_client::AgentServiceClient;
use berth_api::v1::vault_service_client::VaultServiceClient;
use berth_api::v1::*;
use berth_shared::status;
use berth_tests::reason;
use prost_types::FieldMask;

use super::{Server, daily};
use crate::operating::database::sql;
use crate::sessions::create_key;

fn changed(change: impl FnOnce(&mut CreateSessionRequest)) -> Schedule {
    let mut schedule = daily("s", "Report");
    change(schedule.template.as_mut().unwrap());
    schedule
}

#[tokio::test]
async fn a_schedule_is_checked_when_saved_and_its_calls_can_be_retried() {
    let server = Server::start().await;
    let never = Some(Cron { expression: "0 0 31 4 *".into(), ..Default::default() });
    let past = Some(TimeRange { start_time: None, end_time: Some(Default::default()) });
    for (schedule, field) in [
        (Schedule { cron: never, ..daily("s", "Report") }, "schedule.cron.expression"),
        (Schedule { period: past, ..daily("s", "Report") }, "schedule.period"),
        (daily("s", " "), "schedule.template.initial_messages[0].text"),
        (changed(|it| it.initial_messages.clear()), "schedule.template.initial_messages"),
        (changed(|it| it.session_id = "mine".into()), "schedule.template.session_id"),
    ] {
        let refusal = server.create(schedule).await.unwrap_err();
        assert_eq!(status::field(&refusal).as_deref(), Some(field), "{refusal}");
    }
    assert_eq!(
        reason(server.create(changed(|it| it.agent_id = "no".into())).await),
        "AGENT_NOT_FOUND"
    );

    let request =
        CreateScheduleRequest { schedule: Some(daily("", "Report")), request_id: "r".into() };
    let create = async || server.api().create_schedule(request.clone()).await.unwrap().into_inner();
    let created = create().await;
    assert_eq!(create().await, created);
    let id = created.schedule.unwrap().schedule_id;
    assert_eq!(reason(server.create(daily(&id, "Report")).await), "SCHEDULE_EXISTS");

    let (first, second) = tokio::join!(server.run_now(&id, "r"), server.run_now(&id, "r"));
    let run = first.unwrap();
    assert_eq!(second.unwrap(), run);
    server.chat(&run).delete().await;
    assert_eq!(server.run_now(&id, "r").await.unwrap(), run);
    assert!(server.sessions(&id).await.is_empty());

    let values = Schedule { schedule_id: id.clone(), ..changed(|it| it.title = "New".into()) };
    let update = |path: &str| UpdateScheduleRequest {
        schedule: Some(Schedule { cron: None, ..values.clone() }),
        update_mask: Some(FieldMask { paths: vec![path.into(), "cron".into()] }),
        ..Default::default()
    };
    let refusal = server.api().update_schedule(update("state")).await.unwrap_err();
    assert_eq!(status::field(&refusal).unwrap(), "update_mask");
    server.api().update_schedule(update("template.title")).await.unwrap();
    assert!(server.get(&id).await.upcoming_times.is_empty());
    assert_eq!(server.chat(&server.run_now(&id, "").await.unwrap()).get().await.title, "New");

    server
        .api()
        .archive_schedule(ArchiveScheduleRequest { schedule_id: id.clone() })
        .await
        .unwrap();
    assert_eq!(reason(server.run_now(&id, "").await), "SCHEDULE_ARCHIVED");
    assert_eq!(reason(server.api().update_schedule(update("name")).await), "SCHEDULE_ARCHIVED");
    server.api().delete_schedule(DeleteScheduleRequest { schedule_id: id.clone() }).await.unwrap();
    assert_eq!((server.runs(&id).await.len(), server.sessions(&id).await.len()), (0, 1));
}

#[tokio::test]
async fn a_run_key_starts_only_a_session_that_it_could_create_itself() {
    let mut server = Server::start().await;
    let open = Network { mode: NetworkMode::Open.into(), ..Default::default() };
    server.create(changed(|it| it.network = Some(open))).await.unwrap();
    server.create(daily("plain", "Report")).await.unwrap();
    server.key = Some(create_key(&server.berth, "default", "run"));
    assert_eq!(reason(server.run_now("s", "").await), "ROLE_TOO_LOW");
    assert_eq!(server.run_now("plain", "").await.unwrap().state(), ScheduleRunState::Started);
    server.after_outage(1).await;
    server.until("s", &[ScheduleRunState::Started]).await;
}

#[tokio::test]
async fn secrets_and_guarded_text_are_neither_shown_nor_stored_in_plain_text() {
    const SECRET: &str = "kept-in-the-vault-4711";
    const TOKEN: &str = "of-the-repository-4711";
    const NUMBER: &str = "078-05-1120";
    let server = Server::start().await;
    let mut vaults = VaultServiceClient::new(server.berth.channel());
    vaults
        .create_vault(CreateVaultRequest { vault_id: "v".into(), ..Default::default() })
        .await
        .unwrap();
    let (vault_id, name, value) = ("v".into(), "KEY".into(), SECRET.into());
    vaults
        .set_secret(SetSecretRequest { vault_id, name, value, ..Default::default() })
        .await
        .unwrap();
    let guardrail = |pattern: &str, replacement: Option<&str>| Guardrail {
        pattern: pattern.into(),
        replacement: replacement.map(Into::into),
        reason: "not allowed".into(),
    };
    let input_guardrails =
        vec![guardrail(r"\d{3}-\d\d-\d{4}", Some("NUMBER")), guardrail("rm -rf", None)];
    let agent = Some(Agent { agent_id: "default".into(), input_guardrails, ..Default::default() });
    let request = UpdateAgentRequest { agent, allow_missing: true };
    AgentServiceClient::new(server.berth.channel()).update_agent(request).await.unwrap();

    assert_eq!(reason(server.create(daily("s", "rm -rf /")).await), "POLICY_VIOLATION");
    let schedule = changed(|it| {
        it.vault_ids = vec!["v".into()];
        it.initial_messages[0].text = format!("Use {SECRET} for {NUMBER}");
    });
    let shown =
        server.create(schedule).await.unwrap().template.unwrap().initial_messages.remove(0).text;
    assert!(shown.starts_with("Use ") && shown.ends_with(" for NUMBER"), "{shown}");
    let run = server.run_now("s", "").await.unwrap();
    assert_eq!(server.chat(&run).turn(1).await.output, shown);

    let mut private = changed(|it| {
        it.repository = Some(Repository { url: "https://git.test/r".into(), ..Default::default() });
        it.repository_tokens = vec![RepositoryToken { repository_index: 0, token: TOKEN.into() }];
        it.initial_messages[0].text = format!("Use {TOKEN}");
    });
    private.schedule_id = "private".into();
    assert!(!format!("{:?}", server.create(private.clone()).await.unwrap()).contains(TOKEN));
    let update_mask = Some(FieldMask { paths: vec!["template.title".into()] });
    let request =
        UpdateScheduleRequest { schedule: Some(private), update_mask, ..Default::default() };
    server.api().update_schedule(request).await.unwrap();
    let run = server.run_now("private", "").await.unwrap();
    let token_name = |kind| match kind {
        event::Kind::SessionCreated(created) => Some(created.repository?.token_secret),
        _ => None,
    };
    assert_ne!(server.chat(&run).until("its first event", token_name).await, "");

    for file in ["berth.db", "berth.db-wal"] {
        let bytes = std::fs::read(server.berth.data_dir().join(file)).unwrap();
        let stored = String::from_utf8_lossy(&bytes);
        assert!(![SECRET, NUMBER, TOKEN].iter().any(|it| stored.contains(it)), "{file}");
    }

    let archive = ArchiveScheduleRequest { schedule_id: "private".into() };
    server.api().archive_schedule(archive).await.unwrap();
    let sealed = "SELECT group_concat(id) FROM schedules WHERE LENGTH(sealed_template) > 0";
    assert_eq!(sql(&server.berth.data_dir().join("berth.db"), sealed).trim(), "s");
}
