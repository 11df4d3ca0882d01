//! Tries both sides of each limit, collects the failures, and reports them all when the test ends.

use serde_json::Value;

use crate::client::Client;
use crate::rows::{Row, with};

/// The value over a limit is always tried first, because the accepted value may use up a quota.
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

    /// Checks that `attempt` succeeds at `limit`, and fails one past it with an error that contains
    /// all of `words`.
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

    /// Checks a limit that truncates instead of failing.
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
