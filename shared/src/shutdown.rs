//! Graceful shutdown. The first SIGTERM or SIGINT requests it and starts a deadline for work in
//! flight. A second signal exits the process immediately.

use std::{io, time::Duration};

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

#[derive(Clone, Debug)]
pub struct Shutdown {
    requested: CancellationToken,
    overdue: CancellationToken,
}

impl Shutdown {
    /// Installs handlers for both signals. `timeout` is how long work in flight gets after the
    /// first.
    pub fn on_signals(timeout: Duration) -> io::Result<Self> {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let requested = CancellationToken::new();
        let overdue = CancellationToken::new();
        let shutdown = Self { requested: requested.clone(), overdue: overdue.clone() };

        let started = requested.clone();
        tokio::spawn(async move {
            started.cancelled().await;
            tokio::time::sleep(timeout).await;
            overdue.cancel();
        });
        tokio::spawn(async move {
            loop {
                let kind = tokio::select! {
                    _ = terminate.recv() => SignalKind::terminate(),
                    _ = interrupt.recv() => SignalKind::interrupt(),
                };
                if requested.is_cancelled() {
                    tracing::warn!("second signal: exiting now");
                    std::process::exit(128 + kind.as_raw_value());
                }
                tracing::info!(?timeout, "shutting down");
                requested.cancel();
            }
        });
        Ok(shutdown)
    }

    /// Cancelled when it is time to stop. Cancelling it starts a shutdown.
    pub fn token(&self) -> CancellationToken {
        self.requested.clone()
    }

    pub async fn requested(&self) {
        self.requested.cancelled().await;
    }

    /// Runs `work` to completion, or returns `None` if the shutdown deadline passes first.
    pub async fn within_deadline<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.overdue.run_until_cancelled(work).await
    }
}
