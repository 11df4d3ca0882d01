//! Runs three orchestrators, two sandbox services and PostgreSQL on loopback, breaks them on
//! purpose, and counts inside the containers what was lost or repeated.

mod cluster;
mod faults;
mod load;
mod provider;
mod rolling;
mod schedules;
mod takeover;

use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;

/// Break a Berth cluster under load. Build the workspace and the image berth-base first
#[derive(Parser)]
enum Command {
    /// Kill, freeze, cut and fail the model at random, then count lost turns, repeats and leaks
    Faults {
        /// How many faults
        #[arg(long, default_value_t = 200)]
        count: usize,
        /// How many sessions run turns at once
        #[arg(long, default_value_t = 6)]
        sessions: usize,
        /// Chooses the faults and their lengths; random unless given
        #[arg(long)]
        seed: Option<u64>,
    },
    /// Stop and start each service in turn, then make the same counts
    Rolling {
        /// How often each service is restarted
        #[arg(long, default_value_t = 4)]
        rounds: usize,
        /// How many sessions run turns at once
        #[arg(long, default_value_t = 6)]
        sessions: usize,
    },
    /// Let schedules come due under the same faults, then count their sessions and webhooks
    Schedules {
        /// How many schedules, each with four due times
        #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u8).range(1..=200))]
        schedules: u8,
        /// Chooses the faults and their lengths; random unless given
        #[arg(long)]
        seed: Option<u64>,
    },
    /// Time how soon another replica resumes a turn
    Takeover {
        /// How many kills, and how many graceful stops
        #[arg(long, default_value_t = 5)]
        rounds: usize,
        /// The orchestrators' lease, in seconds
        #[arg(long, default_value_t = 10)]
        lease: u64,
    },
}

// The cluster is driven from this thread, which may block; the load and proxies run beside it.
#[tokio::main(worker_threads = 2)]
async fn main() -> ExitCode {
    let run = async {
        match Command::parse() {
            Command::Faults { count, sessions, seed } => {
                faults::run(count, sessions, seed.unwrap_or_else(|| fastrand::u64(..))).await;
            }
            Command::Rolling { rounds, sessions } => rolling::run(rounds, sessions).await,
            Command::Schedules { schedules, seed } => {
                schedules::run(schedules.into(), seed.unwrap_or_else(|| fastrand::u64(..))).await;
            }
            Command::Takeover { rounds, lease } => {
                takeover::run(rounds, Duration::from_secs(lease)).await;
            }
        }
    };
    // A violated guarantee causes a panic, which prints the services' logs. The cluster is removed
    // either way.
    tokio::select! {
        () = run => ExitCode::SUCCESS,
        _ = tokio::signal::ctrl_c() => ExitCode::from(130),
    }
}
