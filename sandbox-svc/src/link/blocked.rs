//! Remembers which of a guest's network requests were blocked while each execution ran.
//!
//! The proxy cannot tell which program made a request, so it counts for every execution that is
//! running.

use std::collections::VecDeque;

use berth_api::sandbox::v1::BlockedRequest;
use parking_lot::Mutex;

const MAX_REQUESTS: usize = 8;
const MAX_EXECUTIONS: usize = 128;

#[derive(Default)]
pub struct Blocked(Mutex<VecDeque<Execution>>);

struct Execution {
    id: String,
    has_ended: bool,
    requests: Vec<BlockedRequest>,
}

impl Blocked {
    /// Starts collecting for an execution, unless it is known.
    pub fn begin(&self, id: &str) {
        let mut executions = self.0.lock();
        if executions.iter().any(|known| known.id == id) {
            return;
        }
        if executions.len() == MAX_EXECUTIONS {
            let oldest_ended = executions.iter().position(|known| known.has_ended);
            executions.remove(oldest_ended.unwrap_or(0));
        }
        executions.push_back(Execution { id: id.into(), has_ended: false, requests: Vec::new() });
    }

    pub fn record(&self, request: &BlockedRequest) {
        for Execution { has_ended, requests, .. } in self.0.lock().iter_mut() {
            if !*has_ended && requests.len() < MAX_REQUESTS && !requests.contains(request) {
                requests.push(request.clone());
            }
        }
    }

    pub fn so_far(&self, id: &str) -> Vec<BlockedRequest> {
        let executions = self.0.lock();
        let execution = executions.iter().rfind(|known| known.id == id);
        execution.map(|known| known.requests.clone()).unwrap_or_default()
    }

    /// What was blocked while the execution ran. A repeated call gives the same answer.
    pub fn end(&self, id: &str) -> Vec<BlockedRequest> {
        let mut executions = self.0.lock();
        let Some(execution) = executions.iter_mut().rfind(|known| known.id == id) else {
            return Vec::new();
        };
        execution.has_ended = true;
        execution.requests.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(port: i32) -> BlockedRequest {
        BlockedRequest { host: "a.test".into(), port, private: false }
    }

    #[test]
    fn an_execution_gets_each_request_of_its_own_time_once() {
        let blocked = Blocked::default();
        blocked.record(&request(1));
        for _attachment in 0..2 {
            blocked.begin("a");
            blocked.record(&request(2));
        }
        assert_eq!(blocked.end("a"), [request(2)]);
        blocked.begin("a");
        blocked.record(&request(3));
        assert_eq!(blocked.end("a"), [request(2)]);
    }

    #[test]
    fn a_long_execution_outlasts_many_short_ones_and_keeps_a_bounded_list() {
        let blocked = Blocked::default();
        blocked.begin("long");
        for index in 0..1_000 {
            blocked.begin(&index.to_string());
            blocked.record(&request(index));
            blocked.end(&index.to_string());
        }
        assert_eq!(blocked.end("long"), Vec::from_iter((0..8).map(request)));
        assert_eq!(blocked.0.lock().len(), MAX_EXECUTIONS);
    }
}
