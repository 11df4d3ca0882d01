//! Stops and starts each service in turn under load, as an upgrade does.

use std::time::Duration;

use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::load::Load;

/// Long enough that a turn continues only if its replica hands it over.
const LEASE: Duration = Duration::from_secs(3_600);
const PAUSE: Duration = Duration::from_secs(1);

pub async fn run(rounds: usize, sessions: usize) {
    let mut cluster = Cluster::start(LEASE).await;
    println!("{} restarts under {sessions} sessions", rounds * cluster.services.len());
    let load = Load::start(&cluster, sessions);
    for _ in 0..rounds {
        for service in &mut cluster.services {
            sleep(PAUSE).await;
            assert!(service.terminate().await.success(), "it exits cleanly");
            service.restart().await;
        }
    }
    load.finish(&cluster).await;
}
