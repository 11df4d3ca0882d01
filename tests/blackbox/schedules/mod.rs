//! Tests schedules. Time is moved by editing the database, so that no test waits for a due time
//! longer than a few seconds.

mod api;
mod starting;

use berth_api::v1::schedule_service_client::ScheduleServiceClient;
use berth_api::v1::*;
use berth_shared::client::{Channel, Credentials};
use berth_tests::model::Model;
use berth_tests::{Launch, Postgres, Service, eventually, isolated, run, tool};
use tonic::Status;

use crate::sessions::{Chat, obey};

const DAY_SECONDS: i64 = 24 * 60 * 60;

/// An orchestrator with no sandbox service.
struct Server {
    berth: Service,
    postgres: Option<Postgres>,
    /// The API key of the next calls.
    key: Option<String>,
    _model: Model,
}

/// Due once a day, 12 hours from now, with a catch-up window of a week.
fn daily(id: &str, task: &str) -> Schedule {
    let now = prost_types::Timestamp::from(std::time::SystemTime::now());
    let hour = (now.seconds / 3_600 + 12) % 24;
    let message = SendMessageRequest { text: task.into(), ..Default::default() };
    Schedule {
        schedule_id: id.into(),
        template: Some(CreateSessionRequest {
            initial_messages: vec![message],
            ..Default::default()
        }),
        cron: Some(Cron { expression: format!("0 {hour} * * *"), ..Default::default() }),
        catch_up_window: Some(prost_types::Duration { seconds: 7 * DAY_SECONDS, nanos: 0 }),
        ..Default::default()
    }
}

impl Server {
    async fn start() -> Self {
        Self::with(Model::start(obey).await, None).await
    }

    async fn with(model: Model, postgres: Option<Postgres>) -> Self {
        let mut launch = Launch::orchestrator_alone().model(&model).flag("lease", "2s");
        if let Some(postgres) = &postgres {
            launch = launch.flag("database", postgres.url());
        }
        Self { berth: launch.start().await, postgres, key: None, _model: model }
    }

    fn api(&self) -> ScheduleServiceClient<Channel> {
        let credentials = Credentials { token: self.key.clone(), ..Default::default() };
        ScheduleServiceClient::new(self.berth.channel_as(&credentials))
    }

    async fn create(&self, schedule: Schedule) -> Result<Schedule, Status> {
        let request = CreateScheduleRequest { schedule: Some(schedule), ..Default::default() };
        Ok(self.api().create_schedule(request).await?.into_inner().schedule.unwrap())
    }

    async fn get(&self, id: &str) -> Schedule {
        let found = self.api().get_schedule(GetScheduleRequest { schedule_id: id.into() }).await;
        found.unwrap().into_inner().schedule.unwrap()
    }

    async fn run_now(&self, id: &str, request_id: &str) -> Result<ScheduleRun, Status> {
        let request = RunScheduleRequest { schedule_id: id.into(), request_id: request_id.into() };
        Ok(self.api().run_schedule(request).await?.into_inner().run.unwrap())
    }

    /// Oldest first.
    async fn runs(&self, id: &str) -> Vec<ScheduleRun> {
        let request = ListScheduleRunsRequest { schedule_id: id.into(), ..Default::default() };
        let page = self.api().list_schedule_runs(request).await.unwrap().into_inner();
        page.runs.into_iter().rev().collect()
    }

    /// Waits until the schedule's runs are in these states.
    async fn until(&self, id: &str, states: &[ScheduleRunState]) -> Vec<ScheduleRun> {
        eventually(&format!("the runs of {id} to be {states:?}"), async || {
            let runs = self.runs(id).await;
            runs.iter().map(ScheduleRun::state).eq(states.iter().copied()).then_some(runs)
        })
        .await
    }

    async fn sessions(&self, id: &str) -> Vec<Session> {
        let request = ListSessionsRequest { schedule_id: id.into(), ..Default::default() };
        self.berth.sessions().list_sessions(request).await.unwrap().into_inner().sessions
    }

    fn chat(&self, run: &ScheduleRun) -> Chat {
        Chat::new(&self.berth, &run.session_id)
    }

    /// Kills the server, changes its database, and starts it again.
    async fn after_crash(&mut self, sql: &str) {
        self.berth.kill();
        if let Some(postgres) = &self.postgres {
            postgres.query(sql);
        } else {
            let script =
                "import sqlite3, sys; sqlite3.connect(sys.argv[1], 60).executescript(sys.argv[2])";
            let file = self.berth.data_dir().join("berth.db");
            run(isolated(tool("python3")).args(["-c", script]).arg(file).arg(sql));
        }
        self.berth.restart().await;
    }

    /// Makes it as if the server had been down for this many due times of each `daily` schedule.
    async fn after_outage(&mut self, days: i64) {
        let micros = days * DAY_SECONDS * 1_000_000;
        self.after_crash(&format!("UPDATE schedules SET next_due_at = next_due_at - {micros}"))
            .await;
    }
}
