//! Injects overlapping faults on a seeded schedule.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tokio::time::sleep;

use crate::cluster::{Cluster, NODES, REPLICAS};
use crate::load::Load;
use crate::provider::Trouble;

/// Shorter than many faults, so that sessions move between replicas.
pub const LEASE: Duration = Duration::from_secs(1);
const MAX_AT_ONCE: usize = 3;
const MAX_PAUSE_MILLIS: u64 = 900;

/// Each names a service or a link by its index in the cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill(usize),
    Freeze(usize),
    Cut(usize),
    StopDatabase,
    Provider(Trouble),
}

impl Fault {
    /// The provider's troubles take turns, so that a short run has them all.
    fn choose(random: &mut fastrand::Rng, troubles: &mut impl Iterator<Item = Trouble>) -> Self {
        match random.u8(..14) {
            0..3 => Self::Kill(random.usize(..REPLICAS + NODES)),
            3..6 => Self::Freeze(random.usize(..REPLICAS + NODES)),
            6..9 => Self::Cut(random.usize(..REPLICAS * (1 + NODES))),
            9 => Self::StopDatabase,
            _ => Self::Provider(troubles.next().expect("they repeat")),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Kill(0..REPLICAS) => "kills of an orchestrator",
            Self::Kill(_) => "kills of a sandbox service",
            Self::Freeze(0..REPLICAS) => "freezes of an orchestrator",
            Self::Freeze(_) => "freezes of a sandbox service",
            Self::Cut(link) if link % (1 + NODES) == 0 => "cut connections to the database",
            Self::Cut(_) => "cut connections to a sandbox service",
            Self::StopDatabase => "crashes of the database",
            Self::Provider(trouble) => trouble.name(),
        }
    }

    /// Faults are repaired in order, and an orchestrator cannot start without its database.
    fn clashes_with(self, earlier: Self) -> bool {
        match (earlier, self) {
            (Self::Kill(0..REPLICAS), Self::StopDatabase) => true,
            (Self::Kill(replica), Self::Cut(link)) => link == replica * (1 + NODES),
            (Self::Kill(a) | Self::Freeze(a), Self::Kill(b) | Self::Freeze(b)) => a == b,
            (Self::Provider(_), Self::Provider(_)) => true,
            _ => self == earlier,
        }
    }

    fn inject(self, cluster: &mut Cluster) {
        match self {
            Self::Kill(service) => cluster.services[service].kill(),
            Self::Freeze(service) => cluster.services[service].freeze(),
            Self::Cut(link) => cluster.links[link].cut(),
            Self::StopDatabase => cluster.postgres.stop(),
            Self::Provider(trouble) => cluster.provider.set_trouble(Some(trouble)),
        }
    }

    async fn repair(self, cluster: &mut Cluster) {
        match self {
            Self::Kill(service) => cluster.services[service].restart().await,
            Self::Freeze(service) => cluster.services[service].thaw(),
            Self::Cut(link) => cluster.links[link].repair(),
            Self::StopDatabase => cluster.postgres.restart().await,
            Self::Provider(_) => cluster.provider.set_trouble(None),
        }
    }
}

pub async fn run(count: usize, sessions: usize, seed: u64) {
    println!("{count} faults under {sessions} sessions, seed {seed}");
    let mut cluster = Cluster::start(LEASE).await;
    let load = Load::start(&cluster, sessions);
    inflict(&mut cluster, seed, |done| done < count).await;
    load.finish(&cluster).await;
}

/// Injects faults for as long as `wants_more` says, given how many there have been. Then repairs
/// them all, and prints their counts.
pub async fn inflict(cluster: &mut Cluster, seed: u64, wants_more: impl Fn(usize) -> bool) {
    let (mut random, mut active) = (fastrand::Rng::with_seed(seed), VecDeque::<Fault>::new());
    let mut inflicted = BTreeMap::<_, usize>::new();
    let mut troubles = Trouble::ALL.iter().copied().cycle();
    while wants_more(inflicted.values().sum()) {
        let (fault, kept) =
            (Fault::choose(&mut random, &mut troubles), random.usize(..MAX_AT_ONCE));
        while active.len() > kept || active.iter().any(|earlier| fault.clashes_with(*earlier)) {
            active.pop_front().expect("there is one").repair(cluster).await;
        }
        sleep(Duration::from_millis(random.u64(..MAX_PAUSE_MILLIS / 3))).await;
        fault.inject(cluster);
        active.push_back(fault);
        *inflicted.entry(fault.name()).or_default() += 1;
        sleep(Duration::from_millis(random.u64(..MAX_PAUSE_MILLIS))).await;
    }
    for fault in active {
        fault.repair(cluster).await;
    }
    for (name, count) in inflicted {
        println!("{count:>6} {name}");
    }
}
