//! Tests rounds of create, run and delete, with calls cancelled and the service killed at random.
//!
//! `BERTH_CHURN_ROUNDS=300 tests/run churn --nocapture` is the full-length run, and
//! `BERTH_CHURN_SEED` sets the random seed.

use std::time::{Duration, Instant};

use berth_api::sandbox::v1 as pb;
use berth_tests::{Sandbox, Service};
use futures::future::join_all;
use tokio::time::{sleep, timeout};
use tonic::Code;

use super::{node, nothing_is_left, sweeping, wait_for_sweep};

const AT_ONCE: u64 = 3;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Returns whether every call succeeded.
async fn round(sandbox: Sandbox, park: bool) -> bool {
    let calls = async {
        sandbox.try_create(Default::default()).await?;
        let command = format!("ls -A; echo {} | tee mark", sandbox.id);
        let ran = sandbox.try_exec(pb::ExecRequest { command, ..Default::default() }).await?;
        assert_eq!(ran.stdout.trim(), sandbox.id, "the workspace was not fresh");
        if park {
            sandbox.try_park(Default::default()).await?;
            let read = pb::ExecRequest { command: "cat mark".into(), ..Default::default() };
            assert_eq!(sandbox.try_exec(read).await?.stdout.trim(), sandbox.id);
        }
        sandbox.try_delete().await
    };
    calls.await.is_ok()
}

/// Cleans up as a client would that does not know which of its calls took effect.
async fn delete_if_there(service: &Service, id: &str) {
    if let Err(status) = service.sandbox(id).try_delete().await {
        assert_eq!(status.code(), Code::NotFound, "{status}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn churn_leaves_nothing_behind_and_does_not_affect_a_second_instance() {
    let (rounds, seed) = (setting("BERTH_CHURN_ROUNDS", 18), setting("BERTH_CHURN_SEED", 1));
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut service, neighbour) =
        tokio::join!(sweeping().flag("warm", 1).start(), sweeping().start());
    let (running, parked) =
        tokio::join!(neighbour.sandbox("r0").create(), neighbour.sandbox("r1").create());
    running.sh("KEPT=yes").await;
    parked.sh("echo yes > kept").await;
    parked.park().await;
    let theirs = (neighbour.containers(), neighbour.volumes());
    service.sandbox("resident").create().await.sh("KEPT=yes").await;

    // Faults are spread over the measured duration of rounds without faults.
    let started = Instant::now();
    let calm =
        join_all((0..AT_ONCE).map(|n| round(service.sandbox(&format!("calm{n}")), n == 0))).await;
    assert!(calm.iter().all(|whole| *whole));
    let usual = started.elapsed();
    let (mut whole, mut cancelled, mut kills) = (0, 0, 0);
    for batch in 0..rounds.div_ceil(AT_ONCE) {
        let ids: Vec<_> = (0..AT_ONCE).map(|n| format!("r{}", batch * AT_ONCE + n)).collect();
        let work = join_all(ids.iter().map(|id| {
            let time_limit =
                if random.bool() { usual.mul_f64(random.f64() * 0.7) } else { Duration::MAX };
            timeout(time_limit, round(service.sandbox(id), random.u8(..4) == 0))
        }));
        let kill_after = (batch % 2 == 0).then(|| usual.mul_f64(random.f64() * 0.7));
        let (outcomes, ()) = tokio::join!(work, async {
            if let Some(delay) = kill_after {
                sleep(delay).await;
                service.restart().await;
                kills += 1;
            }
        });
        for (id, outcome) in ids.iter().zip(outcomes) {
            assert!(kill_after.is_some() || outcome != Ok(false), "{id} failed with no fault");
            whole += u64::from(outcome == Ok(true));
            cancelled += u64::from(outcome.is_err());
            delete_if_there(&service, id).await;
        }
    }
    println!("{rounds} rounds, seed {seed}: {whole} whole, {cancelled} cancelled, {kills} kills");

    assert_eq!(service.sandbox("resident").sh("echo $KEPT").await, "yes");
    service.sandbox("resident").delete().await;
    service.sandboxes().drain_node(pb::DrainNodeRequest::default()).await.unwrap();
    nothing_is_left(&service).await;
    wait_for_sweep(&service).await;
    let node = node(&service).await;
    assert_eq!((node.running_sandboxes, node.reserved_memory_bytes, node.tenants), (0, 0, vec![]));
    for directory in ["sandboxes", "doomed", "unclaimed", "baselines"] {
        let left: Vec<_> = std::fs::read_dir(service.data_dir().join(directory)).unwrap().collect();
        assert!(left.is_empty(), "{left:?}");
    }

    assert_eq!((neighbour.containers(), neighbour.volumes().len()), (theirs.0, theirs.1.len()));
    assert_eq!(running.sh("echo $KEPT").await, "yes");
    assert_eq!(parked.sh("cat kept").await, "yes");
}
