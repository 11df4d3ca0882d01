//! Ends the HTTP calls of clients that send or read too slowly. Only time spent waiting for the
//! client counts, so a quiet stream or a slow handler is never cut off.
//!
//! gRPC calls, and calls that stream both ways, are left alone: a terminal may be silent for days,
//! and its program is promised that it waits for a slow reader.

use std::{
    cell::Cell,
    future::poll_fn,
    io,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use axum::{
    BoxError,
    body::{Body, Bytes, HttpBody},
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use futures::{StreamExt, stream};
use http_body::{Frame, SizeHint};
use tokio::time::{Instant, sleep_until};

use super::methods::Methods;

/// How much a client must send or read within each timeout, so that a trickle does not pass.
const STEP_BYTES: usize = 16 << 10;

tokio::task_local! {
    /// When hyper took a piece of this task's response, if it has not asked for the next one yet.
    static UNREAD_SINCE: Cell<Option<Instant>>;
}

pub async fn enforce(
    State((methods, timeout)): State<(Methods, Duration)>,
    request: Request,
    next: Next,
) -> Response {
    if methods.streams_both_ways(request.uri().path()) {
        return next.run(request).await;
    }
    let response = next.run(request.map(|body| timed_request(body, timeout))).await;
    response.map(|body| Body::new(WatchedResponse { body, rest: Bytes::new() }))
}

fn timed_request(body: Body, timeout: Duration) -> Body {
    if body.is_end_stream() {
        return body;
    }
    let start = (body.into_data_stream(), timeout, 0);
    Body::from_stream(stream::try_unfold(
        start,
        move |(mut pieces, time_left, received)| async move {
            let asked = Instant::now();
            let Ok(piece) = tokio::time::timeout(time_left, pieces.next()).await else {
                let message = format!(
                    "it arrived too slowly: send {} KiB in every {}, or raise --client-timeout",
                    STEP_BYTES >> 10,
                    humantime::format_duration(timeout)
                );
                return Err(BoxError::from(io::Error::new(io::ErrorKind::TimedOut, message)));
            };
            let Some(piece) = piece.transpose()? else { return Ok(None) };
            let state = match received + piece.len() {
                STEP_BYTES.. => (pieces, timeout, 0),
                received => (pieces, time_left.saturating_sub(asked.elapsed()), received),
            };
            Ok(Some((piece, state)))
        },
    ))
}

/// Hands a response to hyper in small pieces, and notes when it stops asking for them.
struct WatchedResponse {
    body: Body,
    rest: Bytes,
}

impl HttpBody for WatchedResponse {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        set_unread_since(None);
        if self.rest.is_empty() {
            match ready!(Pin::new(&mut self.body).poll_frame(context)) {
                Some(Ok(frame)) if frame.is_data() => {
                    self.rest = frame.into_data().unwrap_or_default()
                }
                end => return Poll::Ready(end),
            }
        }
        set_unread_since(Some(Instant::now()));
        let size = self.rest.len().min(STEP_BYTES);
        Poll::Ready(Some(Ok(Frame::data(self.rest.split_to(size)))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let size = self.body.size_hint().exact();
        size.map(|size| SizeHint::with_exact(size + self.rest.len() as u64)).unwrap_or_default()
    }
}

impl Drop for WatchedResponse {
    fn drop(&mut self) {
        set_unread_since(None);
    }
}

fn set_unread_since(time: Option<Instant>) {
    // A body may be dropped after its task has left the scope.
    let _ = UNREAD_SINCE.try_with(|since| since.set(time));
}

/// Runs an HTTP/1.1 connection or an HTTP/2 stream, and drops it if its response goes unread for
/// `timeout`. The body cannot time that itself, since hyper does not poll it meanwhile.
pub async fn until_reader_stalls(task: impl Future<Output = ()>, timeout: Option<Duration>) {
    let (mut task, mut timer) = (pin!(task), pin!(None));
    let watched = poll_fn(|context| {
        if task.as_mut().poll(context).is_ready() {
            return Poll::Ready(());
        }
        let deadline = UNREAD_SINCE.with(Cell::get).zip(timeout);
        timer.set(deadline.map(|(since, timeout)| sleep_until(since + timeout)));
        timer.as_mut().as_pin_mut().map_or(Poll::Pending, |timer| timer.poll(context))
    });
    UNREAD_SINCE.scope(Cell::new(None), watched).await;
}

/// Runs each HTTP/2 stream in a task of its own, so that a slow reader loses only that stream.
#[derive(Clone)]
pub struct Executor(pub Option<Duration>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, stream: F) {
        tokio::spawn(until_reader_stalls(stream, self.0));
    }
}
