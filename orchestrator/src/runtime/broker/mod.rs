//! Answers the sandbox services' questions about requests: which secrets to add, and what a push
//! may do.
//!
//! Every replica connects to every node, and any may be asked. Each answer is read from the
//! database, so a change to a vault holds from the next request and nothing needs to be recovered.

mod decide;
mod endpoint;
mod records;
mod subjects;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use berth_api::sandbox::v1::{
    Decision, ProxiedRequest, RequestOutcome, ServeBrokerRequest, ServeBrokerResponse,
};
use futures::stream::FuturesUnordered;
use futures::{SinkExt, StreamExt, TryStreamExt, channel::mpsc, stream};
use tokio::time::sleep;
use tonic::{Code, Status};

use self::records::Records;
use self::subjects::{Subject, Subjects};
use super::Runtime;
use crate::secrets::{self, Keyring, SecretLoader};
use crate::store::{self, Remotes};

const MAX_OPEN_QUESTIONS: usize = 4_096;
const RECONNECT_DELAY: Duration = Duration::from_millis(100);
/// For a node that is too old to have the call, or refuses it.
const REFUSED_DELAY: Duration = Duration::from_secs(10);

struct Broker {
    keyring: Arc<Keyring>,
    secrets: SecretLoader,
    remotes: Remotes,
    subjects: Subjects,
    records: Records,
}

pub async fn run(runtime: &Runtime) {
    let store = &runtime.store;
    let (records, writer) = Records::new(store.network_requests(), &runtime.secrets);
    let broker = Broker {
        keyring: runtime.keyring.clone(),
        secrets: runtime.secrets.clone(),
        remotes: store.remotes().clone(),
        subjects: Subjects::new(store),
        records,
    };
    tokio::join!(writer, serve_all(runtime, &broker));
}

async fn serve_all(runtime: &Runtime, broker: &Broker) {
    let (mut served, mut calls) = (BTreeSet::new(), FuturesUnordered::new());
    loop {
        for node in runtime.fleet.up() {
            if served.insert(node.status.instance.clone()) {
                calls.push(serve(runtime, broker, node.status.instance));
            }
        }
        tokio::select! {
            Some(node) = calls.next() => drop(served.remove(&node)),
            () = runtime.fleet.polled() => {}
        }
    }
}

/// Answers one node's questions until the call breaks. Returns the node's name.
async fn serve(runtime: &Runtime, broker: &Broker, node: String) -> String {
    let (answers, sent) = mpsc::channel(0);
    let first = ServeBrokerRequest { name: runtime.deployment.clone(), ..Default::default() };
    let call = async {
        let mut client = runtime.fleet.reach_alone(&node).await;
        let questions = client.serve_broker(stream::iter([first]).chain(sent)).await?.into_inner();
        let answer = async |question| {
            let answer = broker.answer(question).await;
            answers.clone().send(answer).await.map_err(|_| Status::cancelled("the call ended"))
        };
        questions.try_for_each_concurrent(MAX_OPEN_QUESTIONS, answer).await
    };
    let ended = call.await;
    let is_refused = ended.as_ref().is_err_and(|status| {
        matches!(
            status.code(),
            Code::Unimplemented | Code::Unauthenticated | Code::ResourceExhausted
        )
    });
    tracing::debug!(node, ?ended, "stopped answering a sandbox service's proxy");
    sleep(if is_refused { REFUSED_DELAY } else { RECONNECT_DELAY }).await;
    node
}

impl Broker {
    async fn answer(&self, question: ServeBrokerResponse) -> ServeBrokerRequest {
        let question_id = question.question_id;
        let decision = match self.try_answer(question).await {
            Ok(decision) => Some(decision),
            // The session's sandbox is about to be removed.
            Err(secrets::Error::Store(store::Error::NoSession)) => Some(Decision::default()),
            Err(error) => {
                tracing::warn!(%error, "cannot answer a sandbox service's proxy");
                None
            }
        };
        ServeBrokerRequest {
            question_id,
            failed: decision.is_none(),
            decision,
            ..Default::default()
        }
    }

    async fn try_answer(&self, question: ServeBrokerResponse) -> Result<Decision, secrets::Error> {
        let subject = self.subjects.find(&question.tenant, &question.subject).await?;
        let request = question.request.unwrap_or_default();
        if let Some(outcome) = question.outcome {
            self.store_outcome(subject, request, outcome).await?;
            return Ok(Decision::default());
        }
        let decision = self.decide(&subject, &request).await?;
        let sent = decision.secrets.iter().filter(|it| it.substitute || !it.login_user.is_empty());
        let names = Vec::from_iter(sent.map(|secret| secret.name.clone()));
        if !names.is_empty() {
            // So it is on record even if the node is killed before it reports the outcome.
            self.records.begin(subject, request, names).await;
        }
        Ok(decision)
    }

    async fn store_outcome(
        &self,
        subject: Arc<Subject>,
        request: ProxiedRequest,
        mut outcome: RequestOutcome,
    ) -> store::Result<()> {
        let branches = std::mem::take(&mut outcome.created_branches);
        if !branches.is_empty()
            && let Some(endpoint) = endpoint::parse(&request)
        {
            self.remotes.add_branches(&subject.session.id, endpoint.repository, branches).await?;
        }
        self.records.end(subject, request, outcome).await;
        Ok(())
    }
}
