//! Waiting for a condition, never for a length of time.

use std::time::Duration;

/// How long anything may take. Only a failing test waits this long, so it suits a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Asks `probe` until it answers. `what` completes "gave up waiting for ...".
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let answer = tokio::time::timeout(PATIENCE, async {
        let mut pause = Duration::from_millis(5);
        loop {
            if let Some(answer) = probe().await {
                return answer;
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 3 / 2).min(Duration::from_millis(200));
        }
    });
    answer.await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}
