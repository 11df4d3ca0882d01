//! Measures how soon another replica resumes a turn.

use std::time::{Duration, Instant};

use berth_api::v1::event::Kind;
use berth_api::v1::{CreateSessionRequest, SendMessageRequest};
use berth_tests::{Signal, WAIT_TIMEOUT, eventually};
use tokio::time::sleep;

use crate::cluster::{Cluster, REPLICAS};
use crate::load::Client;

const SESSION: &str = "takeover";
const ALLOWANCE: Duration = Duration::from_secs(1);

pub async fn run(rounds: usize, lease: Duration) {
    let mut cluster = Cluster::start(lease).await;
    let client = Client::of(&cluster);
    let mut holder = start_long_command(&cluster, &client).await;
    let mut is_in_time = true;
    for (signal, limit) in [(Signal::SIGKILL, lease + ALLOWANCE), (Signal::SIGTERM, ALLOWANCE)] {
        let mut times = Vec::new();
        for _ in 0..rounds {
            // A different point in the heartbeat's cycle each time.
            sleep(lease.mul_f64(fastrand::f64() / 3.0)).await;
            let (successor, time) = stop(&cluster, holder, signal).await;
            times.push(time);
            cluster.services[holder].wait().await;
            cluster.services[holder].restart().await;
            holder = successor;
        }
        times.sort();
        println!("resumed after {signal}, limit {limit:?}: {times:.2?}");
        is_in_time &= times.iter().all(|time| *time <= limit);
    }
    assert!(is_in_time, "a takeover was late");
}

/// Returns the replica that holds the turn.
async fn start_long_command(cluster: &Cluster, client: &Client) -> usize {
    let mut first = cluster.services[0].sessions();
    let create = CreateSessionRequest { session_id: SESSION.into(), ..Default::default() };
    first.create_session(create).await.expect("the session is created");
    let (session_id, text) = (SESSION.into(), "$ sleep infinity".into());
    let message = SendMessageRequest { session_id, text, ..Default::default() };
    first.send_message(message).await.expect("the message is stored");
    eventually("the command to start", async || {
        let events = client.events(SESSION).await;
        events
            .iter()
            .any(|event| matches!(event.kind, Some(Kind::ToolCallStarted(_))))
            .then_some(())
    })
    .await;
    eventually("a replica to hold the session", async || {
        for (index, replica) in cluster.replicas().iter().enumerate() {
            if replica.metrics().await.contains("berth_leases_acquired_total 1") {
                return Some(index);
            }
        }
        None
    })
    .await
}

/// Returns the replica that resumed the turn, and how long after the signal it did so.
async fn stop(cluster: &Cluster, holder: usize, signal: Signal) -> (usize, Duration) {
    let resumed =
        |replica: usize| cluster.services[replica].logs().matches("resuming a turn").count();
    let before: [usize; REPLICAS] = std::array::from_fn(resumed);
    let start = Instant::now();
    cluster.services[holder].signal(signal);
    loop {
        if let Some(successor) = (0..REPLICAS).find(|replica| resumed(*replica) > before[*replica])
        {
            return (successor, start.elapsed());
        }
        assert!(start.elapsed() < WAIT_TIMEOUT, "nobody resumed the turn");
        sleep(Duration::from_millis(5)).await;
    }
}
