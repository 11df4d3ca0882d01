//! Tries both sides of each limit, and fails the test at its end with all that went wrong.

use serde_json::Value;

use crate::client::Client;
use crate::rows::{Row, with};

/// The side past a limit is always tried first, since the other may use something up.
#[derive(Default)]
pub struct Tally(Vec<String>);

impl Tally {
    /// Each row changes one field of `request`, and is refused with `INVALID_ARGUMENT`.
    pub async fn fields(
        &mut self,
        client: &Client,
        method: &str,
        request: Value,
        rows: impl IntoIterator<Item = Row>,
    ) {
        for Row { path, field, limit, accepted, refused } in rows {
            let past = client.call(method, with(&request, path, refused)).await;
            let at = client.call(method, with(&request, path, accepted)).await;
            let words = ["InvalidArgument", &format!(": {field}: "), &limit];
            self.judge(&format!("{method} {path}, {limit}"), at.map(drop), past.map(drop), &words);
        }
    }

    /// `attempt` works at `limit`, and one past it fails with all of `words`.
    pub async fn refuses<T>(
        &mut self,
        what: &str,
        limit: usize,
        words: &[&str],
        attempt: impl AsyncFn(usize) -> Result<T, String>,
    ) {
        let past = attempt(limit + 1).await.map(drop);
        self.judge(what, attempt(limit).await.map(drop), past, words);
    }

    /// For a limit past which something is left out, and nothing fails.
    pub async fn cuts(&mut self, what: &str, limit: usize, is_whole: impl AsyncFn(usize) -> bool) {
        let attempt = async |size| is_whole(size).await.then_some(()).ok_or("it is cut".to_owned());
        self.refuses(what, limit, &[], attempt).await;
    }

    fn judge(
        &mut self,
        what: &str,
        at: Result<(), String>,
        past: Result<(), String>,
        words: &[&str],
    ) {
        if let Err(refusal) = at {
            self.0.push(format!("{what}: at the limit, {refusal:.500}"));
        }
        match past {
            Ok(()) => self.0.push(format!("{what}: nothing happens past the limit")),
            Err(refusal) if words.iter().all(|word| refusal.contains(word)) => {}
            Err(refusal) => self.0.push(format!("{what}: expected {words:?} in {refusal:.500}")),
        }
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.0.iter().for_each(|fault| eprintln!("{fault}"));
        assert!(self.0.is_empty() || std::thread::panicking(), "{} sides are wrong", self.0.len());
    }
}
