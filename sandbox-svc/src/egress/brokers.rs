//! Asks a sandbox's broker about its requests.
//!
//! The service stores no secret. A broker connects to it, and gets a question for each request to a
//! host that has one. So a change holds from the next request, and a restart loses nothing.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use berth_api::sandbox::v1::{Decision, ServeBrokerRequest, ServeBrokerResponse};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};

pub const MAX_BROKER_CALLS: usize = 1_024;
const MAX_QUEUED: usize = 256;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(250);

pub type Question = ServeBrokerResponse;

/// The connected brokers. Of those with one name, the first is asked.
#[derive(Default)]
pub struct Brokers(watch::Sender<Vec<Arc<Connected>>>);

struct Connected {
    name: String,
    questions: mpsc::Sender<Question>,
    /// `None` once the broker has gone.
    waiting: Mutex<Option<HashMap<i64, oneshot::Sender<Decision>>>>,
    next_id: AtomicI64,
}

/// One broker's call. Dropping it fails the questions that it has not answered.
pub struct BrokerCall {
    brokers: Arc<Brokers>,
    connected: Arc<Connected>,
}

impl Brokers {
    /// `None` if too many are connected.
    pub fn connect(
        self: &Arc<Self>,
        name: String,
    ) -> Option<(BrokerCall, mpsc::Receiver<Question>)> {
        let (questions, asked) = mpsc::channel(MAX_QUEUED);
        let waiting = Mutex::new(Some(HashMap::new()));
        let connected = Arc::new(Connected { name, questions, waiting, next_id: 1.into() });
        let is_added = self.0.send_if_modified(|all| {
            let has_room = all.len() < MAX_BROKER_CALLS;
            if has_room {
                all.push(connected.clone());
            }
            has_room
        });
        is_added.then(|| (BrokerCall { brokers: self.clone(), connected }, asked))
    }

    /// Asks until a broker of this name answers, however long that takes.
    pub(super) async fn ask(&self, name: &str, question: &Question) -> Decision {
        loop {
            if let Some(decision) = self.ask_once(name, question).await {
                return decision;
            }
            sleep(RETRY_DELAY).await;
            drop(self.0.subscribe().wait_for(|all| all.iter().any(|it| it.name == name)).await);
        }
    }

    /// `None` if no broker of this name is connected, or the first does not answer.
    pub(super) async fn ask_once(&self, name: &str, question: &Question) -> Option<Decision> {
        let connected = self.0.borrow().iter().find(|it| it.name == name)?.clone();
        let answer = timeout(ANSWER_TIMEOUT, connected.ask(question.clone())).await.ok().flatten();
        if answer.is_none() {
            // Another replica may still work.
            self.0.send_modify(|all| all.sort_by_key(|it| Arc::ptr_eq(it, &connected)));
        }
        answer
    }
}

impl Connected {
    async fn ask(&self, mut question: Question) -> Option<Decision> {
        question.question_id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (sender, answer) = oneshot::channel();
        self.waiting.lock().as_mut()?.insert(question.question_id, sender);
        let _waiting = Waiting(self, question.question_id);
        self.questions.send(question).await.ok()?;
        answer.await.ok()
    }

    fn take(&self, question_id: i64) -> Option<oneshot::Sender<Decision>> {
        self.waiting.lock().as_mut()?.remove(&question_id)
    }
}

/// Forgets a question that is given up.
struct Waiting<'a>(&'a Connected, i64);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.take(self.1);
    }
}

impl BrokerCall {
    pub fn answer(&self, answer: ServeBrokerRequest) {
        if let Some(asker) = self.connected.take(answer.question_id)
            && !answer.failed
        {
            drop(asker.send(answer.decision.unwrap_or_default()));
        }
    }
}

impl Drop for BrokerCall {
    fn drop(&mut self) {
        self.brokers.0.send_modify(|all| all.retain(|it| !Arc::ptr_eq(it, &self.connected)));
        self.connected.waiting.lock().take();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allow(question: &Question) -> ServeBrokerRequest {
        let decision = Some(Decision { allow: true, ..Default::default() });
        ServeBrokerRequest { question_id: question.question_id, decision, ..Default::default() }
    }

    #[tokio::test]
    async fn a_question_waits_for_its_broker_and_is_asked_again_if_that_goes() {
        let brokers = Arc::new(Brokers::default());
        let (_other, mut not_asked) = brokers.connect("other".into()).unwrap();
        let question = Question::default();
        let serve = async {
            let (first, mut asked) = brokers.connect("ours".into()).unwrap();
            asked.recv().await.unwrap();
            drop(first);
            let (second, mut asked) = brokers.connect("ours".into()).unwrap();
            second.answer(allow(&asked.recv().await.unwrap()));
            second
        };
        let (decision, _call) = tokio::join!(brokers.ask("ours", &question), serve);
        assert!(decision.allow && not_asked.try_recv().is_err());
    }

    #[tokio::test]
    async fn a_broker_that_fails_gives_way_to_the_next_of_its_name() {
        let brokers = Arc::new(Brokers::default());
        let (failing, mut asked_first) = brokers.connect("ours".into()).unwrap();
        let (working, mut asked_second) = brokers.connect("ours".into()).unwrap();
        let question = Question::default();
        let serve = async {
            let answer = allow(&asked_first.recv().await.unwrap());
            failing.answer(ServeBrokerRequest { failed: true, ..answer });
            working.answer(allow(&asked_second.recv().await.unwrap()));
        };
        assert!(tokio::join!(brokers.ask("ours", &question), serve).0.allow);
    }
}
