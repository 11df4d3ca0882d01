//! Lets schedules come due under faults, then counts their sessions and webhooks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use axum::http::StatusCode;
use berth_api::v1::schedule_service_client::ScheduleServiceClient;
use berth_api::v1::webhook_service_client::WebhookServiceClient;
use berth_api::v1::*;
use berth_tests::WAIT_TIMEOUT;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::faults;
use crate::load::{Client, NO_TOOLS};

const DUE_TIMES_EACH: usize = 4;
/// Each schedule is due every 10 seconds.
const PERIOD: Duration = Duration::from_secs(10 * DUE_TIMES_EACH as u64);
const RUN_EVENTS: [&str; 2] = ["deployment_run.started", "deployment_run.succeeded"];
const SESSION_EVENTS: [&str; 2] = ["session.created", "session.status_idled"];

pub async fn run(schedules: usize, seed: u64) {
    let due_times = schedules * DUE_TIMES_EACH;
    println!("{due_times} due times of {schedules} schedules, seed {seed}");
    let mut cluster = Cluster::start(faults::LEASE).await;
    let receiver = Receiver::start(&cluster).await;
    let start = create_schedules(&cluster, schedules).await;
    sleep(start.duration_since(SystemTime::now()).unwrap_or_default()).await;
    faults::inflict(&mut cluster, seed, |_| SystemTime::now() < start + PERIOD).await;

    let (client, deadline) = (Client::of(&cluster), Instant::now() + WAIT_TIMEOUT);
    let broken = loop {
        let broken = count(&client, &receiver, due_times).await;
        if broken.iter().all(|(_, count)| *count == 0) || Instant::now() > deadline {
            break broken;
        }
        sleep(Duration::from_secs(1)).await;
    };
    let logs = String::from_iter(cluster.services.iter().map(|service| service.logs()));
    let panics = ("panics", logs.matches("panicked at").count());
    let sessions = ("sessions", sessions(&client).await.len());
    let received = receiver.0.lock();
    let webhooks = ("webhooks", received.events.values().map(BTreeSet::len).sum());
    let done = [sessions, webhooks, ("posts that the receiver failed", received.failed)];
    for (what, count) in done.iter().chain(&broken).chain([&panics]) {
        println!("{count:>6} {what}");
    }
    assert!(broken.iter().chain([&panics]).all(|(_, count)| *count == 0), "a promise was broken");
}

/// Returns the start of their period. Every schedule needs its times before then, so how far ahead it
/// lies depends on how long this machine took to create them.
async fn create_schedules(cluster: &Cluster, count: usize) -> SystemTime {
    let mut client = ScheduleServiceClient::new(cluster.services[0].channel());
    let message = SendMessageRequest { text: NO_TOOLS.into(), ..Default::default() };
    let template = CreateSessionRequest { initial_messages: vec![message], ..Default::default() };
    let named = |index: usize| Schedule { schedule_id: format!("s{index}"), ..Default::default() };
    let began = Instant::now();
    for index in 0..count {
        let (template, overlap) = (Some(template.clone()), Overlap::Allow.into());
        let schedule = Some(Schedule { template, overlap, ..named(index) });
        let request = CreateScheduleRequest { schedule, ..Default::default() };
        client.create_schedule(request).await.expect("the schedule is saved");
    }

    let start = SystemTime::now() + 2 * began.elapsed() + Duration::from_secs(3);
    let period =
        Some(TimeRange { start_time: Some(start.into()), end_time: Some((start + PERIOD).into()) });
    for index in 0..count {
        let expression = format!("{}-59/10 * * * * *", index % 10);
        let cron = Some(Cron { expression, ..Default::default() });
        let schedule = Some(Schedule { cron, period, ..named(index) });
        let request = UpdateScheduleRequest { schedule, ..Default::default() };
        client.update_schedule(request).await.expect("the schedule gets its times");
    }
    assert!(SystemTime::now() < start, "the machine slowed down, and some times have passed");
    start
}

/// What is wrong so far.
async fn count(
    client: &Client,
    receiver: &Receiver,
    due_times: usize,
) -> [(&'static str, usize); 5] {
    let (runs, sessions) = (runs(client).await, sessions(client).await);
    let due_time_of = |session: &Session| {
        let run = runs.iter().find(|run| run.run_id == session.schedule_run_id)?;
        let is_started =
            run.state() == ScheduleRunState::Started && run.session_id == session.session_id;
        is_started.then_some((&run.schedule_id, run.due_time?.seconds))
    };
    let served = BTreeSet::from_iter(sessions.iter().filter_map(due_time_of)).len();
    let is_done = |session: &&Session| {
        session.turns == 1
            && session.state() == SessionState::Idle
            && session.last_stop_reason() == StopReason::Completed
    };
    let of_runs = runs.iter().flat_map(|run| RUN_EVENTS.map(|kind| (kind, &run.run_id)));
    let of_sessions =
        sessions.iter().flat_map(|it| SESSION_EVENTS.map(|kind| (kind, &it.session_id)));
    let received = &receiver.0.lock().events;
    let has_arrived = |(kind, id): &(&str, &String)| received.contains_key(&format!("{kind} {id}"));
    [
        ("due times without a session", due_times.saturating_sub(served)),
        ("sessions too many", sessions.len() - served.min(due_times)),
        (
            "sessions without exactly one finished turn",
            sessions.len() - sessions.iter().filter(is_done).count(),
        ),
        ("webhooks missing", of_runs.chain(of_sessions).filter(|it| !has_arrived(it)).count()),
        ("webhooks sent under two ids", received.values().filter(|ids| ids.len() > 1).count()),
    ]
}

async fn sessions(client: &Client) -> Vec<Session> {
    let request = &ListSessionsRequest { page_size: 1_000, ..Default::default() };
    let page = client.call(|mut client| async move { client.list_sessions(request.clone()).await });
    page.await.expect("the sessions can be listed").sessions
}

async fn runs(client: &Client) -> Vec<ScheduleRun> {
    let request = &ListScheduleRunsRequest { page_size: 1_000, ..Default::default() };
    let page = client.call_on(|channel| async move {
        ScheduleServiceClient::new(channel).list_schedule_runs(request.clone()).await
    });
    page.await.expect("the runs can be listed").runs
}

/// Takes webhooks on loopback, and fails every tenth new one.
struct Receiver(Arc<Mutex<Received>>);

#[derive(Default)]
struct Received {
    /// The ids under which each event was accepted, by its type and subject.
    events: BTreeMap<String, BTreeSet<String>>,
    seen: BTreeSet<String>,
    failed: usize,
}

impl Received {
    fn take(&mut self, body: &str) -> StatusCode {
        let event: serde_json::Value = serde_json::from_str(body).expect("a webhook is JSON");
        let text =
            |path| event.pointer(path).and_then(|it| it.as_str()).expect("it has this field");
        if self.seen.insert(text("/id").into()) && self.seen.len().is_multiple_of(10) {
            self.failed += 1;
            return StatusCode::INTERNAL_SERVER_ERROR;
        }
        let subject = format!("{} {}", text("/data/type"), text("/data/id"));
        self.events.entry(subject).or_default().insert(text("/id").into());
        StatusCode::OK
    }
}

impl Receiver {
    async fn start(cluster: &Cluster) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
        let request = CreateWebhookRequest {
            webhook_id: "receiver".into(),
            url: format!("http://{}/", listener.local_addr().expect("it has an address")),
            event_types: RUN_EVENTS.into_iter().chain(SESSION_EVENTS).map(Into::into).collect(),
            ..Default::default()
        };
        let received = Arc::new(Mutex::new(Received::default()));
        let shared = received.clone();
        let take = move |body: String| async move { shared.lock().take(&body) };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(take)).into_future());
        let mut client = WebhookServiceClient::new(cluster.services[0].channel());
        client.create_webhook(request).await.expect("the webhook is saved");
        Self(received)
    }
}
