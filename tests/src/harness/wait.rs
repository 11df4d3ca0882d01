//! Waits for a condition, so that tests need not sleep for a fixed time.

use std::time::Duration;

/// The timeout for any wait. Only a failing test waits this long, so it is generous enough for a
/// busy machine.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// Polls `probe` until it returns a value. `what` completes the message "gave up waiting for ...".
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let answer = tokio::time::timeout(WAIT_TIMEOUT, async {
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
