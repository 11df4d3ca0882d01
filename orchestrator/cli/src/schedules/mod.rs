//! `berth schedules`: manages schedules, and shows their runs.

mod definition;

use std::num::NonZeroUsize;

use anyhow::{Result, bail};
use berth_api::v1::*;
use berth_shared::id::ClientId;

use self::definition::Definition;
use crate::{
    client::{Client, Connection, pages},
    schema::{self, Unset},
    sessions::for_each_id,
    view,
};

#[derive(clap::Args)]
pub struct Schedules {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Give a task to a new session at set times
    Create(Box<Definition>),
    /// Replace a schedule's task, times and session flags; its history stays
    Replace(Box<Definition>),
    /// List schedules, newest first
    List {
        /// Include archived ones
        #[arg(long)]
        archived: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a schedule as JSON, with its next due times
    Show { schedule: String },
    /// Start a schedule's session now, and print its id
    Run { schedule: String },
    /// List what became of a schedule's due times, newest first
    Runs {
        schedule: String,
        /// The most to list
        #[arg(long, default_value = "100")]
        limit: NonZeroUsize,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Stop due times from starting sessions
    Pause(Ids),
    /// End a pause; the times that passed meanwhile start nothing
    Resume(Ids),
    /// Stop schedules for good, and keep their history
    Archive(Ids),
    /// Remove schedules and their history; their sessions stay
    Delete(Ids),
}

#[derive(clap::Args)]
struct Ids {
    #[arg(required = true)]
    schedules: Vec<String>,
}

impl Schedules {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.open()?;
        match self.action {
            Action::Create(definition) => {
                let schedule = Some(definition.parse(&client).await?);
                let request =
                    CreateScheduleRequest { schedule, request_id: ClientId::generate().into() };
                let create = async || client.schedules().create_schedule(request.clone()).await;
                print_saved("created", client.call(create).await?.schedule)
            }
            Action::Replace(definition) => {
                let paths = Definition::FIELDS.map(String::from).into();
                let request = UpdateScheduleRequest {
                    schedule: Some(definition.parse(&client).await?),
                    update_mask: Some(prost_types::FieldMask { paths }),
                    ..Default::default()
                };
                let update = async || client.schedules().update_schedule(request.clone()).await;
                print_saved("replaced", client.call(update).await?.schedule)
            }
            Action::List { archived, json } => list(&client, archived, json).await,
            Action::Show { schedule } => {
                view::print_json(&schema::json(&get(&client, schedule).await?, Unset::Hidden)?)
            }
            Action::Run { schedule } => run_now(&client, schedule).await,
            Action::Runs { schedule, limit, json } => {
                runs(&client, schedule, limit.get(), json).await
            }
            Action::Pause(Ids { schedules }) => {
                let pause = async |schedule_id| {
                    let request = PauseScheduleRequest { schedule_id };
                    client.schedules().pause_schedule(request).await.map(drop)
                };
                for_each_id(&client, schedules, "paused", pause).await
            }
            Action::Resume(Ids { schedules }) => {
                let resume = async |schedule_id| {
                    let request = ResumeScheduleRequest { schedule_id };
                    client.schedules().resume_schedule(request).await.map(drop)
                };
                for_each_id(&client, schedules, "resumed", resume).await
            }
            Action::Archive(Ids { schedules }) => {
                let archive = async |schedule_id| {
                    let request = ArchiveScheduleRequest { schedule_id };
                    client.schedules().archive_schedule(request).await.map(drop)
                };
                for_each_id(&client, schedules, "archived", archive).await
            }
            Action::Delete(Ids { schedules }) => {
                let delete = async |schedule_id| {
                    let request = DeleteScheduleRequest { schedule_id };
                    client.schedules().delete_schedule(request).await.map(drop)
                };
                for_each_id(&client, schedules, "deleted", delete).await
            }
        }
    }
}

fn print_saved(done: &str, schedule: Option<Schedule>) -> Result<()> {
    let schedule = schedule.unwrap_or_default();
    let next = match (schedule.state(), schedule.upcoming_times.first()) {
        (ScheduleState::Paused, _) => "it is paused".into(),
        (_, Some(due)) => format!("it is next due at {}", view::time(Some(*due))),
        (_, None) => "only `berth schedules run` starts it".into(),
    };
    view::print(&format!("{done} {}; {next}", schedule.schedule_id))
}

async fn get(client: &Client, schedule_id: String) -> Result<Schedule> {
    let request = GetScheduleRequest { schedule_id };
    let found = client.call(async || client.schedules().get_schedule(request.clone()).await);
    Ok(found.await?.schedule.unwrap_or_default())
}

async fn list(client: &Client, archived: bool, json: bool) -> Result<()> {
    let mut states = vec![ScheduleState::Active.into(), ScheduleState::Paused.into()];
    if archived {
        states.push(ScheduleState::Archived.into());
    }
    let schedules = pages(usize::MAX, async |page_token| {
        let request =
            ListSchedulesRequest { page_token, states: states.clone(), ..Default::default() };
        let list = async || client.schedules().list_schedules(request.clone()).await;
        client.call(list).await.map(|page| (page.schedules, page.next_page_token))
    });
    let header = ["SCHEDULE", "STATE", "CRON", "NEXT", "LAST RUN", "PAUSED BY"];
    view::print_list(&schedules.await?, json, header, |it| {
        let cron = it.cron.clone().unwrap_or_default();
        let is_active = it.state() == ScheduleState::Active;
        [
            it.schedule_id.clone(),
            schema::short_name("ScheduleState", it.state().as_str_name()),
            format!("{} {}", cron.expression, cron.time_zone),
            view::time(if is_active { it.upcoming_times.first().copied() } else { None }),
            view::time(it.last_run_time),
            it.pause_error.clone().unwrap_or_default().message,
        ]
    })
}

async fn run_now(client: &Client, schedule_id: String) -> Result<()> {
    let request = RunScheduleRequest { schedule_id, request_id: ClientId::generate().into() };
    let ran = client.call(async || client.schedules().run_schedule(request.clone()).await).await?;
    let run = ran.run.unwrap_or_default();
    if let Some(error) = run.error {
        bail!("the run failed: {}", error.message);
    }
    view::print(&run.session_id)
}

async fn runs(client: &Client, schedule_id: String, limit: usize, json: bool) -> Result<()> {
    let schedule_id = get(client, schedule_id).await?.schedule_id;
    let runs = pages(limit, async |page_token| {
        let schedule_id = schedule_id.clone();
        let request = ListScheduleRunsRequest { page_token, schedule_id, ..Default::default() };
        let list = async || client.schedules().list_schedule_runs(request.clone()).await;
        client.call(list).await.map(|page| (page.runs, page.next_page_token))
    });
    view::print_list(&runs.await?, json, ["DUE", "STATE", "SESSION", "ERROR"], |run| {
        let due = match (run.due_time, run.last_due_time) {
            (None, _) => format!("{} (by hand)", view::time(run.create_time)),
            (first, None) => view::time(first),
            (first, last) => format!("{} to {}", view::time(first), view::time(last)),
        };
        let state = schema::short_name("ScheduleRunState", run.state().as_str_name());
        [due, state, run.session_id.clone(), run.error.clone().unwrap_or_default().message]
    })
}
