//! Deals with the body of an HTTP/1.1 request that is refused before it has been read. hyper would
//! close the connection without saying so, and the client's next request on it would fail.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use axum::{
    body::{Body, Bytes, HttpBody},
    extract::Request,
    middleware::Next,
    response::Response,
};
use http::{
    HeaderValue, Version,
    header::{CONNECTION, EXPECT},
};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::sync::oneshot;

use crate::MAX_MESSAGE_BYTES;

/// Discards what is left of a small body, and otherwise announces that the connection will close.
pub async fn settle(request: Request, next: Next) -> Response {
    if request.version() == Version::HTTP_2 {
        return next.run(request).await;
    }
    let waits_to_send = request.headers().contains_key(EXPECT);
    let (owner, mut returned) = oneshot::channel();
    let request = request.map(|body| Body::new(Lent { body, owner: Some(owner) }));
    let mut response = next.run(request).await;
    let Ok(mut rest) = returned.try_recv() else { return response };
    let is_small = rest.size_hint().exact().is_some_and(|size| size <= MAX_MESSAGE_BYTES as u64);
    if is_small && !waits_to_send {
        // The connection counts as idle meanwhile, which bounds the wait.
        tokio::spawn(async move { while let Some(Ok(_)) = rest.frame().await {} });
    } else {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// A body that goes back to its owner if it is dropped before its end.
struct Lent {
    body: Body,
    owner: Option<oneshot::Sender<Body>>,
}

impl HttpBody for Lent {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if frame.is_none() {
            self.owner = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.take()
            && !self.body.is_end_stream()
        {
            // If the response has already begun, hyper closes the connection after it.
            let _ = owner.send(std::mem::take(&mut self.body));
        }
    }
}
