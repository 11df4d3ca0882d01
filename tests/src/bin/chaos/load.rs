//! Clients that run turns continuously, and count what their commands did.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use berth_api::v1::event::Kind;
use berth_api::v1::session_service_client::SessionServiceClient;
use berth_api::v1::*;
use berth_shared::client::Channel;
use berth_tests::model::{Message as Sent, Reply, Request};
use berth_tests::{Service, WAIT_TIMEOUT, docker};
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use crate::cluster::Cluster;

const TURNS_PER_SESSION: usize = 20;
/// Each of a turn's calls appends `TASK.STEP` to a file.
const STEPS: usize = 3;
const MARKS: [&str; 2] = ["/workspace/marks", "/etc/marks"];
/// A client gives up on a replica that may be frozen, and repeats its request to another.
const ATTEMPT: Duration = Duration::from_secs(3);
/// Comes with each answer, so that the history has something for the provider to reject.
pub const REASONING: &str = "The marks are made.";
/// A task that is answered with no command.
pub const NO_TOOLS: &str = "Say hello.";

/// Every other session is root, and has its marks outside its work folder and its volumes.
pub fn environments() -> [Environment; 2] {
    let environment = |id: &str, user: &str, workdir: &str, marks: &str| Environment {
        environment_id: id.into(),
        user: user.into(),
        workdir: workdir.into(),
        variables: [("MARKS".into(), marks.into())].into(),
        ..Default::default()
    };
    [environment("default", "", "", MARKS[0]), environment("root", "root", "/app", MARKS[1])]
}

/// A model script that runs a task starting with `$ ` as a command. For any other task it writes a
/// mark in each of three steps.
pub fn script(request: &Request) -> Reply {
    let (task, timeout_ms) = (request.last_user_text(), 3_600_000);
    let bash = |command: &str| json!({ "command": command, "timeout_ms": timeout_ms });
    let this_turn =
        request.messages.iter().rev().take_while(|message| !matches!(message, Sent::User(_)));
    let results = this_turn.filter(|message| matches!(message, Sent::Result(_))).count();
    match (task.strip_prefix("$ "), results) {
        _ if task == NO_TOOLS => Reply::text("Hello."),
        (Some(command), 0) => Reply::call("bash", bash(command)),
        (None, 0) => {
            let code = format!(
                "import os; print('{task}.1', file=open(os.environ['MARKS'], 'a'), flush=True)"
            );
            Reply::call("bash", bash(&format!("echo {task}.0 >> $MARKS; sleep 0.3")))
                .and_call("python", json!({ "code": code, "timeout_ms": timeout_ms }))
        }
        (None, 2) => Reply::call("bash", bash(&format!("sleep 0.1; echo {task}.2 >> $MARKS"))),
        _ => Reply::reasoning(REASONING).and_text(task),
    }
}

/// Spreads calls over the replicas, and repeats those that got no answer.
#[derive(Clone)]
pub struct Client(Arc<[Channel]>);

impl Client {
    pub fn of(cluster: &Cluster) -> Self {
        Self(cluster.replicas().iter().map(Service::channel).collect())
    }

    pub async fn call<T, F>(
        &self,
        rpc: impl Fn(SessionServiceClient<Channel>) -> F,
    ) -> Result<T, Status>
    where
        F: Future<Output = Result<tonic::Response<T>, Status>>,
    {
        self.call_on(|channel| rpc(SessionServiceClient::new(channel))).await
    }

    pub async fn call_on<T, F>(&self, rpc: impl Fn(Channel) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<tonic::Response<T>, Status>>,
    {
        let start = Instant::now();
        while start.elapsed() < WAIT_TIMEOUT {
            match timeout(ATTEMPT, rpc(self.0[fastrand::usize(..self.0.len())].clone())).await {
                Ok(Ok(response)) => return Ok(response.into_inner()),
                Ok(Err(status)) if !is_unanswered(&status) => return Err(status),
                _ => sleep(Duration::from_millis(50)).await,
            }
        }
        Err(Status::deadline_exceeded("no replica answered"))
    }

    pub async fn events(&self, session_id: &str) -> Vec<Event> {
        let mut events = Vec::new();
        let mut request = ListEventsRequest { session_id: session_id.into(), ..Default::default() };
        loop {
            let asked = &request;
            let page =
                self.call(|mut client| async move { client.list_events(asked.clone()).await });
            let page = page.await.expect("the log can be read");
            events.extend(page.events);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                return events;
            }
        }
    }
}

fn is_unanswered(status: &Status) -> bool {
    std::error::Error::source(status).is_some()
        || matches!(status.code(), Code::Unavailable | Code::Cancelled)
}

#[derive(Debug, Default)]
pub struct Tally {
    turns: usize,
    /// Not answered, answered wrongly, or not logged exactly once.
    turns_lost: usize,
    turns_failed: usize,
    commands: usize,
    run_twice: usize,
    /// Reported to the model as run, but its mark is missing.
    without_effect: usize,
    outcomes_unknown: usize,
    model_calls_repeated: usize,
    repairs: usize,
}

pub struct Load {
    stop: Arc<AtomicBool>,
    workers: JoinSet<Tally>,
}

impl Load {
    pub fn start(cluster: &Cluster, sessions: usize) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let workers = (0..sessions).map(|worker| work(Client::of(cluster), worker, stop.clone()));
        Self { workers: workers.collect(), stop }
    }

    /// Lets the turns in flight end, prints the counts, and panics if a guarantee was violated.
    pub async fn finish(self, cluster: &Cluster) {
        self.stop.store(true, Ordering::Relaxed);
        let tallies = self.workers.join_all().await;
        let sum = |count: fn(&Tally) -> usize| tallies.iter().map(count).sum::<usize>();
        let left = |node: &Service| node.containers().len() + node.volumes().len();
        let (start, mut leaked) = (Instant::now(), usize::MAX);
        while leaked > 0 && start.elapsed() < WAIT_TIMEOUT {
            leaked = cluster.nodes().iter().map(left).sum();
            sleep(Duration::from_millis(200)).await;
        }
        let logs = String::from_iter(cluster.services.iter().map(|service| service.logs()));
        let broken = [
            ("turns lost", sum(|tally| tally.turns_lost)),
            ("turns failed", sum(|tally| tally.turns_failed)),
            ("commands run twice", sum(|tally| tally.run_twice)),
            ("commands reported but not run", sum(|tally| tally.without_effect)),
            ("containers and volumes leaked", leaked),
            ("panics", logs.matches("panicked at").count()),
        ];
        let done = [
            ("turns", sum(|tally| tally.turns)),
            ("turns resumed from the log", logs.matches("resuming a turn").count()),
            ("commands counted in containers", sum(|tally| tally.commands)),
            ("outcomes reported as unknown", sum(|tally| tally.outcomes_unknown)),
            ("model calls that the provider failed", cluster.provider.failed_calls()),
            ("model calls made again", sum(|tally| tally.model_calls_repeated)),
            ("requests repaired", sum(|tally| tally.repairs)),
        ];
        for (what, count) in done.iter().chain(&broken) {
            println!("{count:>6} {what}");
        }
        assert!(sum(|tally| tally.commands) > 0, "nothing ran");
        assert!(broken.iter().all(|(_, count)| *count == 0), "a promise was broken");
    }
}

/// Runs one session after another, so that creating and deleting them are exposed to faults too.
async fn work(client: Client, worker: usize, stop: Arc<AtomicBool>) -> Tally {
    let mut tally = Tally::default();
    for generation in 0.. {
        let (session_id, mut tasks) = (format!("s{worker}-{generation}"), Vec::new());
        let create = &CreateSessionRequest {
            session_id: session_id.clone(),
            environment_id: environments()[(worker + generation) % 2].environment_id.clone(),
            ..Default::default()
        };
        let created =
            client.call(|mut client| async move { client.create_session(create.clone()).await });
        if let Err(status) = created.await {
            assert_eq!(status.code(), Code::AlreadyExists, "{status}");
        }
        // Sessions of different lengths, so that they do not all end together.
        while tasks.is_empty()
            || (tasks.len() < TURNS_PER_SESSION + worker && !stop.load(Ordering::Relaxed))
        {
            tasks.push(format!("{session_id}-t{}", tasks.len() + 1));
            run_turn(&client, &session_id, &tasks[tasks.len() - 1], &mut tally).await;
        }
        count(&client, &session_id, &tasks, &mut tally).await;
        let request = &DeleteSessionRequest { session_id };
        let deleted =
            client.call(|mut client| async move { client.delete_session(request.clone()).await });
        if let Err(status) = deleted.await {
            assert_eq!(status.code(), Code::NotFound, "{status}");
        }
        if stop.load(Ordering::Relaxed) {
            break;
        }
    }
    tally
}

async fn run_turn(client: &Client, session_id: &str, task: &str, tally: &mut Tally) {
    let (session_id, task, request_id) = (session_id.into(), task.into(), task.into());
    let request = &RunTaskRequest { session_id, task, request_id, ..Default::default() };
    tally.turns += 1;
    let answer =
        client.call(|mut client| async move { client.run_task(request.clone()).await }).await;
    match &answer {
        Ok(answer) if answer.success && answer.output == request.task => return,
        Ok(answer) if !answer.success => tally.turns_failed += 1,
        _ => tally.turns_lost += 1,
    }
    println!("{} {}: {answer:?}", request.session_id, request.task);
}

/// Compares the session's log with the marks in its container, read without Berth's help.
async fn count(client: &Client, session_id: &str, tasks: &[String], tally: &mut Tally) {
    let (mut ended, mut ran, mut task, mut step, mut node) =
        (Vec::new(), Vec::new(), String::new(), 0, String::new());
    for kind in client.events(session_id).await.into_iter().filter_map(|event| event.kind) {
        match kind {
            Kind::SandboxPlaced(placed) => node = placed.node,
            Kind::TurnStarted(started) => (task, step) = (started.request_id, 0),
            Kind::TurnEnded(result) => ended.push(result.request_id),
            Kind::ModelCallFailed(_) => tally.model_calls_repeated += 1,
            Kind::RequestRepaired(_) => tally.repairs += 1,
            Kind::ToolCallFinished(finished) => {
                match finished.outcome() {
                    ToolOutcome::Ran => ran.push(format!("{task}.{step}")),
                    _ => tally.outcomes_unknown += 1,
                }
                step += 1;
                assert!(step <= STEPS, "{session_id} {task} has a result too many");
            }
            _ => {}
        }
    }
    let times_ended = |task: &String| ended.iter().filter(|id| *id == task).count();
    tally.turns_lost += tasks.iter().filter(|task| times_ended(task) != 1).count();

    let name = session_id.to_owned();
    let marks = tokio::task::spawn_blocking(move || marks(&node, &name))
        .await
        .expect("the marks can be read");
    tally.commands += marks.values().sum::<usize>();
    tally.run_twice += marks.values().filter(|times| **times > 1).count();
    tally.without_effect += ran.iter().filter(|mark| !marks.contains_key(*mark)).count();
}

/// How often each of the session's marks was made, in any of the node's containers.
fn marks(node: &str, session_id: &str) -> BTreeMap<String, usize> {
    let (mut marks, prefix) = (BTreeMap::new(), format!("{session_id}-"));
    for container in
        docker(&["ps", "--quiet", "--filter", &format!("label=berth.instance={node}")]).lines()
    {
        // Another session's container may be being removed, or have no marks yet.
        let read = ["exec", container, "cat", MARKS[0], MARKS[1]];
        let output = std::process::Command::new("docker").args(read).output().expect("docker runs");
        for mark in
            String::from_utf8_lossy(&output.stdout).lines().filter(|mark| mark.starts_with(&prefix))
        {
            *marks.entry(mark.to_owned()).or_default() += 1;
        }
    }
    marks
}
