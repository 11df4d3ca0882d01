//! Tests of what a client gets when a guest sends bad answers or none.

use std::time::Duration;

use berth_api::sandbox::v1::{ExecRequest, GlobRequest, RunPythonRequest};
use berth_shared::status;
use berth_wire::Sender;
use berth_wire::message::{Chunk, Display, Event, Hit, Update};

use super::{exec, glob, run_python};
use crate::link::LinkError;
use crate::link::fake_guest::{self, LONG_TIMEOUT, never_answer, repeat_forever};

#[tokio::test]
async fn invalid_answers_close_the_link_and_leave_the_outcome_unknown() {
    async fn check<F: Future<Output = ()> + Send + 'static>(
        answer: fn(Sender) -> F,
        violation: &'static str,
    ) {
        let (link, _guest) = fake_guest::start(LONG_TIMEOUT, answer).await;
        let error = run_python(&link, RunPythonRequest::default()).await.unwrap_err();
        assert_eq!(status::reason(&error).as_deref(), Some("OUTCOME_UNKNOWN"));
        assert_eq!(link.closed().await, LinkError::Misbehaved(violation));
    }
    fn update(event: Event) -> Update {
        Update { event: Some(event) }
    }
    check(
        |to| async move { drop(to.send_bytes(&vec![0; 18 << 20]).await) },
        "an oversized message",
    )
    .await;
    check(
        |to| async move { drop(to.send_bytes(&[0xFF; 20]).await) },
        "a message that does not decode",
    )
    .await;
    check(|to| repeat_forever(to, Update::default()), "an update that makes no sense").await;
    let output = |to| repeat_forever(to, update(Event::Stdout(Chunk::default())));
    check(output, "output that nobody asked for").await;
    let displays = |to| repeat_forever(to, update(Event::Display(Display::default())));
    check(displays, "more rich results than a cell may have").await;
}

#[tokio::test]
async fn an_endless_list_is_truncated() {
    let (link, _guest) =
        fake_guest::start(LONG_TIMEOUT, |to| repeat_forever(to, Hit::default())).await;
    let request = GlobRequest { pattern: "*".into(), ..GlobRequest::default() };
    let found = glob(&link, request).await.unwrap();
    assert_eq!((found.paths.len(), found.truncated), (1000, true));
}

#[tokio::test]
async fn an_unresponsive_guest_closes_the_link_and_fails_its_calls() {
    let (link, take_over) = fake_guest::start(Duration::from_secs(2), never_answer).await;
    let _still_open = take_over.await;
    let error = exec(&link, ExecRequest::default()).await.unwrap_err();
    assert_eq!(status::reason(&error).as_deref(), Some("OUTCOME_UNKNOWN"));
    assert_eq!(link.closed().await, LinkError::Silent);

    let error = exec(&link, ExecRequest::default()).await.unwrap_err();
    assert_eq!((error.code(), status::reason(&error)), (tonic::Code::Unavailable, None));
}
