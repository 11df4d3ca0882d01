//! Tests what due times start: after outages and crashes, beside other sessions, and on errors.

use std::time::{Duration, SystemTime};

use berth_api::v1::ScheduleRunState::{Failed, Missed, Overlapped, Paused, Pending, Started};
use berth_api::v1::vault_service_client::VaultServiceClient;
use berth_api::v1::*;
use berth_tests::model::{Barrier, Model, Reply};
use berth_tests::{Postgres, eventually};

use super::{DAY_SECONDS, Server, daily};
use crate::sessions::{Stack, create_key, obey, operate};

fn overlapping(id: &str) -> Schedule {
    Schedule { overlap: Overlap::Allow.into(), ..daily(id, "Report") }
}

#[tokio::test]
async fn a_due_time_starts_a_session_that_names_its_schedule() {
    let server = Server::start().await;
    server.create(daily("other", "Report")).await.unwrap();
    server.run_now("other", "").await.unwrap();
    let mut schedule = daily("soon", "Report");
    let soon = prost_types::Timestamp::from(SystemTime::now() + Duration::from_secs(2));
    schedule.cron = Some(Cron {
        expression: format!("{} * * * * *", soon.seconds % 60),
        time_zone: "Asia/Kolkata".into(),
    });
    let due = server.create(schedule).await.unwrap().upcoming_times[0];

    let run = server.until("soon", &[Started]).await.remove(0);
    assert_eq!(run.due_time, Some(due));
    assert!(run.create_time.unwrap().seconds >= due.seconds, "{run:?}");
    assert_eq!(server.chat(&run).turn(1).await.output, "Report");
    assert!(server.get("soon").await.last_run_time.is_some());
    assert!(server.get("other").await.last_run_time.is_none());

    let session_id = run.session_id.clone();
    let fork = ForkSessionRequest { session_id, ..Default::default() };
    server.berth.sessions().fork_session(fork).await.unwrap();
    let sessions = server.sessions("soon").await;
    assert_eq!(Vec::from_iter(sessions.iter().map(|it| &it.schedule_run_id)), [&run.run_id]);
}

async fn outages_pauses_and_crashes(mut server: Server) {
    server.create(overlapping("all")).await.unwrap();
    server.create(overlapping("paused")).await.unwrap();
    server
        .api()
        .pause_schedule(PauseScheduleRequest { schedule_id: "paused".into() })
        .await
        .unwrap();
    server.after_outage(10).await;

    let runs = server.until("all", &[&[Missed][..], &[Started; 7]].concat()).await;
    let days = |from: &ScheduleRun, to: Option<prost_types::Timestamp>| {
        (to.unwrap().seconds - from.due_time.unwrap().seconds) / DAY_SECONDS
    };
    assert_eq!((days(&runs[0], runs[0].last_due_time), days(&runs[0], runs[1].due_time)), (2, 3));
    server
        .api()
        .resume_schedule(ResumeScheduleRequest { schedule_id: "paused".into() })
        .await
        .unwrap();
    let pause = server.until("paused", &[Paused]).await.remove(0);
    assert_eq!(days(&pause, pause.last_due_time), 9);
    assert!(server.sessions("paused").await.is_empty());

    // As if each run's replica had died just before it could record the start.
    server.chat(&runs[1]).delete().await;
    let copy = "(SELECT sealed_template FROM schedules WHERE id = 'all')";
    let undo = format!(
        "UPDATE schedule_runs SET state = 1, try_at = 0, sealed_template = {copy} WHERE state = 2"
    );
    server.after_crash(&undo).await;
    let pending = ListScheduleRunsRequest { states: vec![Pending.into()], ..Default::default() };
    eventually("the runs to be finished", async || {
        let page = server.api().list_schedule_runs(pending.clone()).await.unwrap();
        page.into_inner().runs.is_empty().then_some(())
    })
    .await;
    server.until("all", &[&[Missed][..], &[Started; 7]].concat()).await;
    assert_eq!(server.sessions("all").await.len(), 6);
    for run in &runs[2..] {
        server.chat(run).turn(1).await;
        let session = server.chat(run).get().await;
        assert_eq!((session.turns, session.state()), (1, SessionState::Idle));
    }

    let first = ListSchedulesRequest { page_size: 1, ..Default::default() };
    let page = server.api().list_schedules(first.clone()).await.unwrap().into_inner();
    let second = ListSchedulesRequest { page_token: page.next_page_token, ..first };
    let last = server.api().list_schedules(second).await.unwrap().into_inner();
    let ids = page.schedules.iter().chain(&last.schedules).map(|it| &*it.schedule_id);
    assert_eq!((Vec::from_iter(ids), &*last.next_page_token), (vec!["paused", "all"], ""));
}

#[tokio::test]
async fn each_time_of_an_outage_starts_one_session_or_is_recorded_on_sqlite() {
    outages_pauses_and_crashes(Server::start().await).await;
}

#[tokio::test]
async fn each_time_of_an_outage_starts_one_session_or_is_recorded_on_postgres() {
    let server = Server::with(Model::start(obey).await, Some(Postgres::start().await)).await;
    outages_pauses_and_crashes(server).await;
}

#[tokio::test]
async fn by_default_a_due_time_starts_nothing_while_a_session_works() {
    let barrier = Barrier::new();
    let held = barrier.clone();
    let model = Model::start(move |request| match request.last_user_text() == "Slow" {
        true => Reply::text("Done.").held(&held),
        false => Reply::text("Done."),
    });
    let mut server = Server::with(model.await, None).await;
    server.create(daily("slow", "Slow")).await.unwrap();
    server.create(daily("quick", "Quick")).await.unwrap();
    let quick = server.run_now("quick", "").await.unwrap();
    server.chat(&quick).turn(1).await;
    server.run_now("slow", "").await.unwrap();
    barrier.arrived().await;

    server.after_outage(1).await;
    server.until("slow", &[Started, Overlapped]).await;
    server.until("quick", &[Started, Started]).await;
    assert_eq!(server.run_now("slow", "").await.unwrap().state(), Started);
}

#[tokio::test]
async fn a_lasting_error_pauses_the_schedule_unless_the_run_was_by_hand() {
    let mut server = Server::start().await;
    let mut vaults = VaultServiceClient::new(server.berth.channel());
    vaults
        .create_vault(CreateVaultRequest { vault_id: "v".into(), ..Default::default() })
        .await
        .unwrap();
    let mut schedule = daily("s", "Report");
    schedule.template.as_mut().unwrap().vault_ids = vec!["v".into()];
    server.create(schedule).await.unwrap();
    vaults.delete_vault(DeleteVaultRequest { vault_id: "v".into() }).await.unwrap();

    let error = server.run_now("s", "").await.unwrap().error.unwrap();
    assert_eq!(error.reason, "VAULT_NOT_FOUND");
    assert_eq!(server.get("s").await.state(), ScheduleState::Active);
    server.after_outage(1).await;
    server.until("s", &[Failed, Failed]).await;
    let paused = server.get("s").await;
    assert_eq!((paused.state(), paused.pause_error), (ScheduleState::Paused, Some(error)));
}

#[tokio::test]
async fn a_tenant_at_its_quota_is_retried_and_holds_up_no_other() {
    let mut server = Server::start().await;
    operate(&server.berth, "tenants set default --max-sessions 1");
    for index in 0..20 {
        server.create(overlapping(&format!("s{index}"))).await.unwrap();
    }
    let first = server.run_now("s0", "").await.unwrap();
    assert_eq!(server.run_now("s0", "").await.unwrap().error.unwrap().reason, "QUOTA_EXCEEDED");
    let keys = ["default", "other"].map(|tenant| create_key(&server.berth, tenant, "admin"));
    server.key = Some(keys[1].clone());
    server.create(overlapping("theirs")).await.unwrap();

    server.after_outage(2).await;
    server.until("theirs", &[Started, Started]).await;
    server.key = Some(keys[0].clone());
    eventually("a try to be refused", async || {
        let run = server.runs("s19").await.pop()?;
        (run.state() == Pending && run.error?.reason == "QUOTA_EXCEEDED").then_some(())
    })
    .await;
    assert_eq!(server.get("s19").await.state(), ScheduleState::Active);

    operate(&server.berth, "tenants set default --max-sessions 0");
    server.after_crash("UPDATE schedule_runs SET try_at = 0").await;
    let runs = server.until("s19", &[Started, Started]).await;
    assert!(runs[0].error.is_none() && runs[0].session_id != first.session_id);
}

#[tokio::test]
async fn a_scheduled_session_can_have_a_sub_agent() {
    let Stack { berth, sandbox: _sandbox, model } = Stack::start().await;
    let server = Server { berth, postgres: None, key: None, _model: model };
    server.create(daily("s", r#"!spawn_agent {"prompt": "Count the stars"}"#)).await.unwrap();
    let run = server.run_now("s", "").await.unwrap();
    server.chat(&run).turn(1).await;
    let request = ListSessionsRequest { parent_session_id: run.session_id, ..Default::default() };
    let children = server.berth.sessions().list_sessions(request).await.unwrap().into_inner();
    assert_eq!(Vec::from_iter(children.sessions.iter().map(|it| &*it.schedule_id)), [""]);
}
